"""Misses that are no faults. Each is marked again, as a note or as not held."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import FLOAT32, Format, is_floating
from checks.core.words import Quantity
from checks.judge import kinks
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected

# This near the end of the range, it matters whether the cotangent (up to 1.5) is applied first or last.
_NEAR_THE_END = 1 / 4
# Autodiff through a shift or scale, as in x - max(x), adds the rounding of a whole row to one element's gradient.
_SHIFTS_IN_A_ROW = 2
_BLOCK = 128  # an online softmax shifts by the maximum of each block, so one more element for each so many
# The elements whose rounding one may carry. Without an end, a lost gradient would pass in a long enough row.
_MOST_CARRIED = 2**14


def excuse(marked: Sequence[Marked], expected: Expected) -> bool:
    """Returns whether a miss lies at a kink."""
    if not _any_fails(marked):
        return False
    if expected.quantity is Quantity.VALUE:
        _excuse_values(marked, expected)
        return False
    _excuse_derivatives(marked, expected)
    if expected.quantity is Quantity.GRAD2 and _any_fails(marked):
        no_derivative = kinks.jumps(expected.of(Quantity.GRAD))
        for m in marked:
            m.remark(m.failing & no_derivative, Mark.NOT_HELD)
    return _any_fails(marked) and kinks.review(marked, expected)


def _any_fails(marked: Sequence[Marked]) -> bool:
    return any(m.failing.any() for m in marked)


def _excuse_values(marked: Sequence[Marked], expected: Expected) -> None:
    xp = expected.backend.xp
    may_leak = _has_masks(expected) and any(xp.isnan(x).any() for x in expected.case.arrays if is_floating(x))
    for m in marked:
        if expected.elementwise:
            m.remark(m.failing & _as_if_flushed(m.actual, expected), Mark.FLUSHED)
        if expected.spec.convention:
            m.remark(m.failing & _open_by_convention(m.actual, expected), Mark.CONVENTION)
        if may_leak:
            m.remark(m.having(Mark.NAN), Mark.LEAK)


def _excuse_derivatives(marked: Sequence[Marked], expected: Expected) -> None:
    value = expected.value
    for index, m in enumerate(marked):
        if expected.positions and not expected.elementwise and m.having(Mark.INACCURATE).any():
            m.remark(_carries_a_row(m, expected, index), Mark.LOOSE)
        m.remark(m.failing & _at_the_ends(expected, index), Mark.STEEP)
    if expected.spec.convention and is_floating(value.truth[0]):
        # Where the value is a matter of convention, so is its derivative.
        unsettled = _open_by_convention(np.nan_to_num(value.truth[0]), value)
        for m in marked:
            m.remark(m.failing & (unsettled if expected.elementwise else unsettled.any()), Mark.CONVENTION)


def _open_by_convention(actual: Any, value: Expected) -> np.ndarray:
    assert value.spec.convention
    return np.asarray(value.spec.convention.accepts(np.asarray(actual), *map(np.asarray, value.wide.arrays)))


def _is_subnormal(x: Any, dtype: Any) -> Any:
    return (x != 0) & (abs(x) < Format.of(dtype).tiny)


def _as_if_flushed(actual: Any, expected: Expected) -> Any:
    """Where the result is what zero would give in place of a subnormal argument."""
    xp, flushed, any_small = expected.backend.xp, [], False
    for x, given in zip(expected.wide.arrays, expected.case.arrays, strict=True):
        if is_floating(x):
            small = _is_subnormal(x, given.dtype)
            x, any_small = xp.where(small, 0 * x, x), any_small or bool(small.any())
        flushed.append(x)
    if not any_small:
        return False
    return xp.isclose(actual, expected.at(flushed)[0], expected.precision.limit * expected.precision.eps, 0, True)


def _has_masks(expected: Expected) -> bool:
    spec = expected.spec
    if not spec.declared:
        return expected.survey.selects
    has_a_mask = not expected.elementwise and any(x.dtype == bool for x in expected.case.arrays)
    return has_a_mask or spec.implicit_mask or spec.labels is not None


def _at_the_ends(expected: Expected, index: int) -> np.ndarray:
    format = Format.of(expected.like[index].dtype)
    found = np.abs(expected.truth[index]) > _NEAR_THE_END * format.largest
    if expected.elementwise:
        for x in (expected.value.truth[0], *expected.wide.arrays):
            found = found | (np.abs(x) > _NEAR_THE_END * format.largest)
        for x in expected.wide.arrays:
            found = found | (x != 0) & (np.abs(x) < 2 * format.tiny)
    return found


def _rows(expected: Expected, rank: int) -> list[tuple[int, ...]]:
    """The axes along which the reference may have summed. Nothing says which they are in a composition."""
    if expected.spec.declared:
        return [expected.spec.axes_of_a_row(rank)] if not expected.spec.pointwise else []
    if not any(kind.adds_up for kind in expected.survey.kinds):
        return []
    return [tuple(range(rank)), *((axis,) for axis in range(rank))]


def _carries_a_row(m: Marked, expected: Expected, index: int) -> np.ndarray:
    """The few elements of a row whose errors are within the rounding of the whole row, summed in float32."""
    wrong = m.having(Mark.INACCURATE)
    error = np.where(wrong, np.abs(m.actual - expected.truth[index]), 0)
    unit = expected.units(index).tight * min(FLOAT32.eps / expected.precision.eps, 1)
    unit, excused = np.where(np.isfinite(unit), unit, 0), np.zeros(wrong.shape, bool)
    for axes in _rows(expected, wrong.ndim):
        count, total, allowed = (x.sum(axes, keepdims=True) for x in (wrong, error, unit))
        length = wrong.size // count.size
        few = count <= _SHIFTS_IN_A_ROW + length // _BLOCK
        excused |= few & (total <= allowed * min(_MOST_CARRIED / length, 1))
    return wrong & excused
