"""Numbers that are right, but a step away from trouble: those near overflow, and infinities that were swallowed."""

from collections.abc import Sequence
from typing import Any

from checks.core.formats import Format, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import Tagged
from checks.models.births import Birth, Lineage
from checks.program.step import Step, StepKind, Tag

_HEADROOM = 4  # two doublings. With more, the -1e4 that masks float16 scores would count.
_WRITTEN_DOWN = (1, 1 / 2)  # of the largest number: masks and clamps are made of these


def _share_of_the_range(numbers: Numbers, x: Any) -> float:
    if not is_floating(x):
        return 0.0
    least, largest = numbers.extremes(x)
    return max(-least, largest, 0) / Format.of(x.dtype).largest


def near_overflow(numbers: Numbers, step: Step, inputs: Sequence[Any], y: Any) -> Observation | None:
    """Only where it first comes about. A float8 array is scaled to fill its range."""
    is_computed = step.kind.computes or step.kind is StepKind.CAST
    if not is_computed or Tag.UNSEEN in step.tags or not is_floating(y) or Format.of(y.dtype).only_stores:
        return None
    share, format = _share_of_the_range(numbers, y), Format.of(y.dtype)
    if share * _HEADROOM < 1 or share in _WRITTEN_DOWN:
        return None
    if any(_share_of_the_range(numbers, x) * _HEADROOM >= 1 for x in inputs):
        return None
    message = f"Near overflow: it reaches {share * format.largest:.5g}, and {format.name} ends at {format.largest:.5g}."
    return Observation(Verdict.NOTE, Kind.NEAR_OVERFLOW, message)


def swallowed(numbers: Numbers, lineage: Lineage, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Birth]:
    """The infinities that went into a step whose results are finite. Masks are meant to end so."""
    tagged = [x for x in inputs if x.tag is not None and is_floating(x.array)]
    floating = list(filter(is_floating, outputs))
    if not tagged or not floating or not all(map(numbers.is_finite, floating)):
        return []
    infinite = [x for x in tagged if (numbers.not_finite(x.array) & ~numbers.is_nan(x.array)).any()]
    births = [lineage.births[number] for x in infinite for number in lineage.births_in(x)]
    return [birth for birth in births if birth.is_infinite and not birth.is_meant]
