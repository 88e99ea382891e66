"""Faulty kernels, each with a sound twin, for measuring missed faults and false alarms.

The kernels and their labels are model-written and model-labelled. They were written from the verdict rules alone,
without reading or running the judge. They imitate faults of real kernels, but are no sample of them.
"""

from corpus import (
    activations,
    complex_valued,
    decompositions,
    dropout,
    elementary,
    fused,
    half_types,
    layout,
    linear,
    losses,
    normalization,
    quantized,
    recurrences,
    reductions,
    selection,
    sequence,
    serving,
    sizes,
    softmax,
    spatial,
    state,
    stepwise,
    training,
)
from corpus.entry import Entry

_FAMILIES = (
    elementary,
    activations,
    selection,
    complex_valued,
    reductions,
    softmax,
    normalization,
    losses,
    linear,
    sequence,
    fused,
    layout,
    half_types,
    stepwise,
    sizes,
    state,
    quantized,
    serving,
    recurrences,
    training,
    dropout,
    spatial,
    decompositions,
)

ENTRIES = [value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Entry)]

__all__ = ["ENTRIES", "Entry"]
