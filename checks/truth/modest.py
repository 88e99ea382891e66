"""Which dimensions of a user's reference grow only modestly.

A kernel holds a filter, a state or a head in registers, and is compiled anew for each size of it. At 65,539, that can
take minutes, and no model has such a size. A batch, a length and a row that is summed have no limit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case
from checks.core.errors import UsageError
from checks.core.spec import Spec
from checks.program.step import StepKind
from checks.program.survey import Survey
from checks.truth.dimensions import ANY_SIZE, PAST_A_CHUNK, PAST_A_TILE
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from checks.truth.stand_ins import cut_or_repeated

SMALL = 16  # up to this size, a dimension may be a filter's width, a state or a number of heads
_COORDINATES = 4  # the same for the rows of a matrix, which may as well be short
_DWARFED = 32  # it is taken for one if a dimension before it is this many times as long
_GROWTH_OF_A_SMALL_ONE, _GROWTH = 4, 2  # times the example's size


def with_modest_dimensions(spec: Spec, survey: Survey, outputs: Sequence[Any]) -> Spec:
    limits = {
        name: _limit(spec, name, survey, outputs) for name in (*spec.along, *spec.others) if name not in spec.batch
    }
    allowed, modest = dict(spec.allowed), []
    for name, limit in limits.items():
        if limit and name not in spec.partitions.values():
            sizes: Any = allowed.get(name, range(1, ANY_SIZE + 1))
            allowed[name] = range(sizes.start, min(sizes.stop, limit + 1), sizes.step)
            modest.append(name)
    return dataclasses.replace(spec, allowed=allowed, modest=tuple(modest))


def _limit(spec: Spec, name: str, survey: Survey, outputs: Sequence[Any]) -> int | None:
    size = spec.sizes[name]
    main = next((dims for arg in spec.arg_list if len(dims := arg.dims.split()) > 1), [name])
    before = main[: main.index(name)] if name in main else main
    is_dwarfed = any(spec.sizes[own] >= _DWARFED * size for own in before)
    is_inside = name not in main and all(size not in y.shape for y in outputs)  # as a filter's width is
    if size <= (_COORDINATES if main[1:] == [name] else SMALL) and (is_inside or is_dwarfed):
        return _GROWTH_OF_A_SMALL_ONE * size
    if len(main) > 2 and name == main[-1]:  # a head, unless something is summed. Rotary embeddings only rearrange.
        is_a_row = not survey.mixes or bool(survey.kinds & {StepKind.SUM, StepKind.PRODUCT})
        return None if is_a_row else max(_GROWTH * size, PAST_A_TILE)
    if name not in main and any(arg.dims.split()[3:][-1:] == [name] for arg in spec.arg_list):  # another's head
        return max(_GROWTH * size, PAST_A_CHUNK)
    is_the_length = size == max((spec.sizes[own] for own in main[1:-1]), default=size)
    if name in main[1:-1] and not is_the_length and name not in spec.along:  # heads, or channels
        return max(_GROWTH * size, PAST_A_CHUNK)
    return None


def without_unread_entries(spec: Spec, reference: Reference, examples: Sequence[Any]) -> Spec:
    """A short dimension keeps its size if the reference would pass over a further entry, as over a third coordinate."""
    floats = {name for arg in spec.arg_list if arg.floating for name in arg.dims.split()[-1:]}
    integers = {name for arg in spec.arg_list if not arg.floating for name in arg.dims.split()}
    short = [name for name in spec.modest if name in floats - integers and spec.sizes[name] <= SMALL]
    unread = [name for name in short if _passes_over_an_entry(spec, name, reference, examples)]
    kept = {name: range(spec.sizes[name], spec.sizes[name] + 1) for name in unread}
    return dataclasses.replace(spec, allowed={**spec.allowed, **kept})


def _passes_over_an_entry(spec: Spec, name: str, reference: Reference, examples: Sequence[Any]) -> bool:
    varying = {*spec.batch, *spec.along, *spec.others} - spec.shared.keys()
    small = {own: min(spec.sizes[own], SMALL) for own in varying}
    truths = []
    for shapes in (spec.shapes(small), spec.shapes(small | {name: spec.sizes[name] + 1})):
        arrays = tuple(map(cut_or_repeated, examples, shapes))
        try:
            truths.append(Expected(reference, Case(GIVEN, arrays)).truth)
        except UsageError:  # cut, the examples are no longer valid
            return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*truths, strict=True))
