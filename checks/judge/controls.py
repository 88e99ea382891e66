"""The allowances that rest on a *control*: what the reference itself has given, as it is run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.formats import Precision
from checks.core.words import Quantity
from checks.frameworks.function import Function, Outcome, zeros_for_missing
from checks.judge import agreement
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.marks import Mark, Marked
from checks.judge.statistics import amount, explained_alone
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from checks.truth.variants import library_sums
from refops.toolkit import widen

_AS_FAR = 1.5  # times the other's error. Two sums of one kind round at different places, but equally much.
_BY_CHANCE = 4  # standard deviations of a slope
# Roundings that are granted to a kernel which cannot be seen into. Fused attention needs 2 in a half type.
_UNSEEN_IN_HALF, _UNSEEN_IN_WIDER = 4, 64


class AsWritten:
    """A user's own reference, run on a device as a kernel would be."""

    def __init__(self, reference: Reference, device: str) -> None:
        self._reference, self._device = reference, device
        self._function: Function | None = None  # it is kept for what it has compiled

    def run(self, case: Case, quantity: Quantity) -> Outcome:
        self._function = self._function or self._reference.as_written(self._device, len(case.arrays))
        with self._function:
            return self._function.run(case, quantity)

    def __call__(self, expected: Expected) -> Sequence[Any] | None:
        """What it gives for each output. None if it does not run."""
        try:
            given: Any = self.run(expected.case, expected.quantity).of(expected.quantity)
        except Exception:
            return None
        return zeros_for_missing(given, expected.like) if len(given) == len(expected.like) else None


def _error_and_slope(x: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Both are relative."""
    is_finite = np.isfinite(truth)
    error, truth = (widen(x) - truth)[is_finite], truth[is_finite]
    size = np.linalg.norm(truth)
    return float(np.linalg.norm(error) / size), float(np.vdot(truth, error).real / size**2)


def _is_no_worse(actual: np.ndarray, other: Any, truth: np.ndarray, precision: Precision) -> bool:
    """It is no further off, overall or in one element, and no more to one side."""
    (error, slope), (its_error, its_slope) = _error_and_slope(actual, truth), _error_and_slope(other, truth)
    chance = _BY_CHANCE * its_error / math.sqrt(max(int(np.count_nonzero(truth)), 1))
    steepest = _AS_FAR * abs(its_slope) + explained_alone(precision) + chance
    worst, its_worst = (np.nanmax(abs(widen(x) - truth)) for x in (actual, other))
    return error <= _AS_FAR * its_error and abs(slope) <= steepest and worst <= 2 * _AS_FAR * its_worst


def does_as_the_reference(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.control is None:
        return
    for index, (m, own) in enumerate(zip(marked, expected.control.results, strict=True)):
        if own is not None and m.failing.any():
            apart = agreement.marks_between(own, m.actual, expected.tolerances[index], expected.units(index))
            m.remark(mark(own, expected, index).failing & (apart < Mark.INACCURATE), Mark.NOT_HELD)


def _waived_where(found: Judgement, reason: str, holds: Callable[[int, np.ndarray, np.ndarray], bool]) -> Judgement:
    """`holds` gets the position of an inaccurate output, its numbers and its truth."""
    for index in found.inaccurate_outputs:
        actual, truth = found.marked[index].actual, found.expected.truth[index]
        if truth.dtype.kind in "fc" and holds(index, actual, truth):
            found = found.waiving(index, f"Off by {amount(_error_and_slope(actual, truth)[0])}, {reason}.")
    return found


def as_far_as_the_reference(found: Judgement) -> Judgement:
    control, precision = found.expected.control, found.expected.precision
    if control is None:
        return found

    def holds(index: int, actual: np.ndarray, truth: np.ndarray) -> bool:
        return control.results[index] is not None and _is_no_worse(actual, control.results[index], truth, precision)

    return _waived_where(found, "but the reference itself is as far from exact", holds)


def as_the_library(found: Judgement) -> Judgement:
    expected, control, precision = found.expected, found.expected.control, found.expected.precision
    if control is None or not control.is_of_gradients or not precision.has_statistics:
        return found
    backend = expected.reference.backend_for(expected.backend, expected.case.arrays)
    try:
        others = expected.as_variant(library_sums, lambda x: backend.cast(x, precision.compute.name))
    except (RuntimeError, TypeError, ValueError):  # it has none for that dtype
        return found
    reason = f"as the library's own kernel is, which adds it up in {precision.compute.name}"
    return _waived_where(found, reason, lambda i, actual, truth: _is_no_worse(actual, others[i], truth, precision))


def unseen_kernel(found: Judgement) -> Judgement:
    control, precision = found.expected.control, found.expected.precision
    if control is None or not control.has_unseen_steps:
        return found
    granted = precision.eps * (_UNSEEN_IN_HALF if precision.is_half else _UNSEEN_IN_WIDER)

    def holds(index: int, actual: np.ndarray, truth: np.ndarray) -> bool:
        error, slope = _error_and_slope(actual, truth)
        return error <= granted and abs(slope) <= 2 * explained_alone(precision)

    reason = "which may be the rounding inside a kernel of the reference that cannot be seen into"
    return _waived_where(found, reason, holds)


def misses_as_far(control: Judgement, found: Judgement) -> bool:
    """Whether a control fails each output that a kernel fails, in the same way and about as far."""
    if control.is_misshapen or len(control.summaries) != len(found.summaries):
        return False
    pairs = [(control.of_output(index), found.of_output(index)) for index in range(len(found.summaries))]
    return all(own.worst < Mark.INACCURATE or _output_misses_as_far(other, own) for other, own in pairs)


def _output_misses_as_far(control: Judgement, found: Judgement) -> bool:
    (its,), (own,) = control.summaries, found.summaries
    if control.worst < Mark.INACCURATE:
        return False
    for worse in (one for one in Mark if one > Mark.INACCURATE and own.counts[one]):
        if own.counts[worse] > its.counts[worse]:
            return False
        if found.marked and control.marked and (found.marked[0].having(worse) & ~control.marked[0].failing).any():
            return False
    if found.pattern and (pattern := found.pattern[1]).is_fault:
        other = control.pattern[1] if control.pattern else None
        if not (other and other.is_fault) or pattern.excess > _AS_FAR * other.excess:
            return False
        if found.only_a_pattern and pattern.way != other.way:
            return False
    count, its_count = own.counts[Mark.INACCURATE], its.counts[Mark.INACCURATE :].sum()
    return not count or (own.units <= _AS_FAR * its.units and count <= _AS_FAR * its_count + _BY_CHANCE)
