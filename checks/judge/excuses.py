"""The allowances for roundings that the draws cannot show. `allowances.py` gives the reason for each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import FLOAT32, Format, is_floating
from checks.core.words import Quantity
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.marks import Mark, Marked
from checks.program.step import StepKind, Tag
from checks.truth import variants
from checks.truth.draws import finite_part
from checks.truth.expected import Expected

ROUNDING_OF_FLOAT64 = 2.0**-45  # of the largest element
# This near the end of the range, it matters whether the cotangent (up to 1.5) is applied first or last.
_NEAR_THE_END = 1 / 4
# Autodiff through a shift or scale, as in x - max(x), adds the rounding of a whole row to one element's gradient.
_SHIFTS_IN_A_ROW = 2
_BLOCK = 128  # an online softmax shifts by the maximum of each block, so one more element for each so many
# The elements whose rounding one may carry. Without an end, a lost gradient would pass in a long enough row.
_MOST_CARRIED = 2**14


def float32_setting(marked: Sequence[Marked], expected: Expected) -> None:
    other = expected.reference.with_single_settings
    if other is None or expected.is_assembled or expected.precision.compute != FLOAT32:
        return
    truths = expected.for_reference(other).truth
    for m, truth, moved in zip(marked, expected.truth, truths, strict=True):
        if is_floating(truth) and moved.shape == truth.shape:
            m.remark(m.having(Mark.INACCURATE) & (abs(m.actual - truth) <= m.allowed + abs(moved - truth)), Mark.LOOSE)


def _is_zero(expected: Expected, index: int) -> Any:
    """Inside a fused op, float64 may leave its own rounding in place of a zero. Each draw then leaves another."""
    size = finite_part(expected.backend.xp, abs(expected.truth[index]))
    is_noise = (size < ROUNDING_OF_FLOAT64 * size.max(initial=0)) & (size <= expected.wobble[index])
    return (expected.truth[index] == 0) | (is_noise & (size > 0))


def structural_zero(marked: Sequence[Marked], expected: Expected) -> None:
    """A position that is masked stays exact."""
    if expected.quantity is Quantity.VALUE or expected.elementwise:
        return
    xp, truths = expected.backend.xp, expected.truth
    suspects = [m.having(Mark.INACCURATE) & _is_zero(expected, i) for i, m in enumerate(marked)]
    if not any(own.any() for own in suspects):
        return
    for index, (m, truth, is_reached) in enumerate(zip(marked, truths, expected.reached(), strict=True)):
        if expected.positions:
            is_reached = is_reached & xp.isfinite(expected.wide.arrays[expected.positions[index]])
        scale = abs(xp.where(xp.isfinite(truth), truth, 0)).max(initial=0)
        is_noise = abs(m.actual) <= expected.precision.limit * expected.precision.eps * scale
        m.remark(suspects[index] & is_reached & is_noise, Mark.NOT_HELD)


def flushed_argument(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.quantity is Quantity.VALUE and expected.elementwise:
        for m in marked:
            m.remark(m.failing & _as_if_flushed(m.actual, expected), Mark.FLUSHED)


def carried_row(marked: Sequence[Marked], expected: Expected) -> None:
    for index, m in enumerate(marked):
        if expected.positions and not expected.elementwise and m.having(Mark.INACCURATE).any():
            m.remark(_carries_a_row(m, expected, index), Mark.LOOSE)


def steep(marked: Sequence[Marked], expected: Expected) -> None:
    for index, m in enumerate(marked if expected.quantity is not Quantity.VALUE else ()):
        m.remark(m.failing & _at_the_ends(expected, index), Mark.STEEP)


def equal_terms(found: Judgement) -> Judgement:
    """Each element is judged again, after it was moved towards the truth by what its sums can lose."""
    expected, xp, tags = found.expected, found.expected.backend.xp, found.expected.survey.tags
    has_sums = expected.survey.kinds & {StepKind.SUM, StepKind.SCATTERED_SUM} or Tag.SUMS_INSIDE in tags
    if expected.precision.is_half or expected.elementwise or expected.is_assembled or not found.marked:
        return found
    if not has_sums and expected.quantity is Quantity.VALUE:
        return found
    marked, others = list(found.marked), expected.as_variant(variants.equal_terms, expected.precision.eps)
    for index in (i for i in found.inaccurate_outputs if expected.truth[i].dtype.kind == "f"):
        m, truth = marked[index], expected.truth[index]
        loss = finite_part(xp, abs(others[index] - truth))
        if loss.any():
            moved = mark(m.actual - xp.clip(finite_part(xp, m.actual - truth), -loss, loss), expected, index)
            marks = xp.where(m.having(Mark.INACCURATE) & ~moved.failing, xp.int8(Mark.LOOSE), m.marks)
            marked[index] = dataclasses.replace(m, actual=moved.actual, marks=marks)
    other = Judgement.of(expected, marked)
    return found if other.inaccurate_outputs == found.inaccurate_outputs else other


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
