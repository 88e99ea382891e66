"""Misses that are no faults. Each is marked again, as a note or as not held."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import FLOAT32, Format, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.judge import conventions, jumps, kinks
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected

# This near the end of the range, it matters whether the cotangent (up to 1.5) is applied first or last.
_NEAR_THE_END = 1 / 4
# Autodiff through a shift or scale, as in x - max(x), adds the rounding of a whole row to one element's gradient.
_SHIFTS_IN_A_ROW = 2
_BLOCK = 128  # an online softmax shifts by the maximum of each block, so one more element for each so many
# The elements whose rounding one may carry. Without an end, a lost gradient would pass in a long enough row.
_MOST_CARRIED = 2**14
_STAND_INS = (0.5, -30.0, 30.0)  # for a NaN: one on each side of any usual threshold, and one between them


def excuse(marked: Sequence[Marked], expected: Expected) -> bool:
    """Returns whether a miss lies at a kink."""
    if not _any_fails(marked):
        return False
    _excuse_rounded_settings(marked, expected)
    if expected.quantity is Quantity.VALUE:
        _excuse_values(marked, expected)
    else:
        _excuse_structural_zeros(marked, expected)
        _excuse_derivatives(marked, expected)
    at_kink = expected.quantity is not Quantity.VALUE and expected.backend is HOST and _excuse_kinks(marked, expected)
    jumps.excuse(dict(enumerate(marked)), expected)
    if expected.spec.outputs.quantised:
        jumps.excuse_integers(dict(enumerate(marked)), expected)
    return at_kink


def _excuse_rounded_settings(marked: Sequence[Marked], expected: Expected) -> None:
    """A kernel gets a Python float as a float32. In 1 - beta, that rounding is magnified a thousandfold."""
    other = expected.reference.with_single_settings
    if other is None or expected.is_assembled or expected.precision.compute != FLOAT32:
        return
    truths = expected.for_reference(other).truth
    for m, truth, moved in zip(marked, expected.truth, truths, strict=True):
        if is_floating(truth) and moved.shape == truth.shape:
            m.remark(m.having(Mark.INACCURATE) & (abs(m.actual - truth) <= m.allowed + abs(moved - truth)), Mark.LOOSE)


def _excuse_kinks(marked: Sequence[Marked], expected: Expected) -> bool:
    if expected.quantity is Quantity.GRAD2 and _any_fails(marked):
        no_derivative = kinks.jumps(expected.of(Quantity.GRAD))
        for m in marked:
            m.remark(m.failing & no_derivative, Mark.NOT_HELD)
    return _any_fails(marked) and kinks.review(marked, expected)


def _excuse_structural_zeros(marked: Sequence[Marked], expected: Expected) -> None:
    """Where a derivative is zero because a factor is, another formula leaves noise on the scale of the whole array.

    A position that is masked stays exact. It is told apart by giving 0 even for a cotangent or tangent of NaN.
    """
    if expected.elementwise or expected.is_assembled:
        return
    xp, truths = expected.backend.xp, expected.truth
    suspects = [m.having(Mark.INACCURATE) & (truth == 0) for m, truth in zip(marked, truths, strict=True)]
    if not any(own.any() for own in suspects):
        return
    arrays, cotangents, tangents = expected.wide
    tainted = expected.at(arrays, [t if t is None else t * np.nan for t in tangents], [g * np.nan for g in cotangents])
    for index, (m, truth) in enumerate(zip(marked, truths, strict=True)):
        is_reached = xp.isnan(tainted[index])
        if expected.positions:
            is_reached &= xp.isfinite(arrays[expected.positions[index]])
        scale = abs(xp.where(xp.isfinite(truth), truth, 0)).max(initial=0)
        is_noise = abs(m.actual) <= expected.precision.limit * expected.precision.eps * scale
        m.remark(suspects[index] & is_reached & is_noise, Mark.NOT_HELD)


def _any_fails(marked: Sequence[Marked]) -> bool:
    return any(m.failing.any() for m in marked)


def _may_leak(expected: Expected) -> bool:
    """A NaN that reaches no result is in none of a cache's tokens. It was there before, and must do no harm."""
    xp, arrays = expected.backend.xp, expected.case.arrays
    if not _has_masks(expected) or not any(xp.isnan(x).any() for x in arrays if is_floating(x)):
        return False
    return not expected.survey.reads_a_cache(arrays) or any(xp.isnan(y).any() for y in expected.truth)


def _excuse_values(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.elementwise:
        for m in marked:
            m.remark(m.failing & _as_if_flushed(m.actual, expected), Mark.FLUSHED)
    conventions.excuse_values(marked, expected)
    if _may_leak(expected):
        for m in marked:
            m.remark(m.having(Mark.NAN), Mark.LEAK)
    if _has_masks(expected) and not expected.spec.declared and not expected.is_assembled:
        _excuse_unread_inputs(marked, expected)


def _excuse_unread_inputs(marked: Sequence[Marked], expected: Expected) -> None:
    """A recurrence multiplies its first gate by a state of zeros. Its parallel form need not read that gate at all.
    Nor need a kernel read a value that a plain reference multiplies by a masked weight of zero.

    So a NaN may be dropped from an element that is the same whatever number stands in the NaN's place.
    """
    if not any(m.having(Mark.NAN_DROPPED).any() for m in marked):
        return
    xp, arrays = expected.backend.xp, expected.wide.arrays
    truths = [
        expected.at([xp.where(xp.isnan(x), own, x) if is_floating(x) else x for x in arrays]) for own in _STAND_INS
    ]
    for m, (first, *others) in zip(marked, zip(*truths, strict=True), strict=True):
        is_unread = xp.stack([first == other for other in others]).all(0)
        m.remark(m.having(Mark.NAN_DROPPED) & is_unread, Mark.NOT_HELD)


def _excuse_derivatives(marked: Sequence[Marked], expected: Expected) -> None:
    for index, m in enumerate(marked):
        if expected.positions and not expected.elementwise and m.having(Mark.INACCURATE).any():
            m.remark(_carries_a_row(m, expected, index), Mark.LOOSE)
        m.remark(m.failing & _at_the_ends(expected, index), Mark.STEEP)
    conventions.excuse_derivatives(marked, expected)


def _as_if_flushed(actual: Any, expected: Expected) -> Any:
    """Where the result is what zero would give in place of a subnormal argument."""
    xp, flushed, any_small = expected.backend.xp, [], False
    for x, given in zip(expected.wide.arrays, expected.case.arrays, strict=True):
        if is_floating(x):
            small = Format.of(given.dtype).is_subnormal(x)
            x, any_small = xp.where(small, 0 * x, x), any_small or bool(small.any())
        flushed.append(x)
    if not any_small:
        return False
    return xp.isclose(actual, expected.at(flushed)[0], expected.precision.limit * expected.precision.eps, 0, True)


def _has_masks(expected: Expected) -> bool:
    spec = expected.spec
    if not spec.declared:  # the parallel form of a recurrence masks the future
        return expected.survey.selects or expected.survey.scans
    has_a_mask = not expected.elementwise and any(x.dtype == bool for x in expected.case.arrays)
    has_a_mask |= spec.adds_a_mask(expected.case.arrays)
    return has_a_mask or spec.implicit_mask or spec.recurrent or spec.labels is not None


def _at_the_ends(expected: Expected, index: int) -> np.ndarray:
    """Where a derivative is infinite or nearly overflows, or an elementwise op is at either end of the range."""
    format = Format.of(expected.like[index].dtype)
    found = abs(expected.truth[index]) > _NEAR_THE_END * format.largest
    if expected.elementwise:
        for x in (expected.value.truth[0], *expected.wide.arrays):
            found = found | (abs(x) > _NEAR_THE_END * format.largest)
        for x in expected.wide.arrays:
            found = found | (x != 0) & (abs(x) < 2 * format.tiny)
    return found


def _rows(expected: Expected, rank: int) -> list[tuple[int, ...]]:
    """The axes along which the reference may have summed. Nothing says which they are in a composition."""
    if expected.spec.declared:
        return [expected.spec.axes_of_a_row(rank)] if not expected.spec.pointwise else []
    if not any(kind.adds_up for kind in expected.survey.kinds):
        return []
    return [tuple(range(rank)), *((axis,) for axis in range(rank))]


def _carries_a_row(m: Marked, expected: Expected, index: int) -> np.ndarray:
    """The few elements of a row whose errors together are within the rounding of the whole row in float32."""
    xp, wrong = expected.backend.xp, m.having(Mark.INACCURATE)
    error = xp.where(wrong, abs(m.actual - expected.truth[index]), 0)
    unit = expected.units(index).tight * min(FLOAT32.eps / expected.precision.eps, 1)
    unit, excused = xp.where(xp.isfinite(unit), unit, 0), xp.zeros(wrong.shape, bool)
    for axes in _rows(expected, wrong.ndim):
        count, total, allowed = (x.sum(axes, keepdims=True) for x in (wrong, error, unit))
        length = wrong.size // count.size
        few = count <= _SHIFTS_IN_A_ROW + length // _BLOCK
        excused |= few & (total <= allowed * min(_MOST_CARRIED / length, 1))
    return wrong & excused
