"""The allowances for what a NaN or an infinity spoils. Each is limited to the results that it could reach."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import EXAMPLE, GIVEN
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.judge import rules
from checks.judge.held import Holding
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark, Marked
from checks.program.step import StepKind, Tag
from checks.truth.expected import Expected
from checks.truth.rows import in_the_rows_of

_STAND_INS = (0.5, -30.0, 30.0)  # for a NaN: one on each side of any usual threshold, and one between them
_SAME = 1e-9  # two truths that are computed from the same numbers agree far more closely


def _has_masks(expected: Expected) -> bool:
    spec = expected.spec
    if not spec.declared:  # the parallel form of a recurrence masks the future
        return Tag.SELECTS in expected.survey.tags or expected.survey.scans
    has_a_mask = not expected.elementwise and any(x.dtype == bool for x in expected.case.arrays)
    has_a_mask |= spec.adds_a_mask(expected.case.arrays)
    return has_a_mask or spec.implicit_mask or spec.recurrent or spec.labels is not None


def _nans_in(xp: Any, arrays: Sequence[Any]) -> list[Any]:
    return [xp.isnan(x) if is_floating(x) else None for x in arrays]


def _is_any(places: Sequence[Any]) -> bool:
    return any(where is not None and where.any() for where in places)


def _with_stand_ins(expected: Expected) -> list[tuple[Any, ...]]:
    """For each output, its truth with each of a few numbers in the place of every NaN argument."""
    xp, arrays = expected.backend.xp, expected.wide.arrays
    truths = [
        expected.at([xp.where(xp.isnan(x), own, x) if is_floating(x) else x for x in arrays]) for own in _STAND_INS
    ]
    return list(zip(*truths, strict=True))


def leak(marked: Sequence[Marked], expected: Expected) -> None:
    xp, case = expected.backend.xp, expected.case
    if expected.quantity is not Quantity.VALUE or not any(m.having(Mark.NAN).any() for m in marked):
        return
    sources, spoiled = _nans_in(xp, case.arrays), _nans_in(xp, expected.truth)
    if not _has_masks(expected) or not _is_any(sources):
        return
    # A NaN that was there before and reaches no result is padding, which must do no harm.
    was_there = bool(case.families & {EXAMPLE, GIVEN}) or expected.survey.reads_a_cache(case.arrays)
    if was_there and not _is_any(spoiled):
        return
    reached = in_the_rows_of(expected, sources, spoiled if was_there else ())
    if not expected.is_assembled:  # if no number could stand in for it, then removing the NaN is the function's job
        for i, (truth, others) in enumerate(zip(expected.truth, _with_stand_ins(expected), strict=True)):
            reached[i] = reached[i] & xp.stack([xp.isclose(other, truth, _SAME, 0) for other in others]).any(0)
    for m, where in zip(marked, reached, strict=True):
        m.remark(m.having(Mark.NAN) & where, Mark.LEAK)


def unread_nan(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.quantity is not Quantity.VALUE or expected.spec.declared or expected.is_assembled:
        return
    multiplies_by_zero = _has_masks(expected) or StepKind.PRODUCT in expected.survey.kinds  # as by a sparse matrix
    if StepKind.COMPARISON in expected.survey.kinds and not all(map(is_floating, expected.case.arrays)):
        multiplies_by_zero = True  # by a mask that it makes of ids
    if not multiplies_by_zero or not any(m.having(Mark.NAN_DROPPED).any() for m in marked):
        return
    for m, (first, *others) in zip(marked, _with_stand_ins(expected), strict=True):
        is_unread = expected.backend.xp.stack([first == other for other in others]).all(0)
        m.remark(m.having(Mark.NAN_DROPPED) & is_unread, Mark.NOT_HELD)


def _rows_beside_a_nan(expected: Expected) -> list[Any]:
    """For each derivative, those that have a NaN or an infinity among their arguments. Empty if there are none."""
    if expected.quantity is Quantity.VALUE or expected.elementwise:
        return []
    xp, maskable = expected.backend.xp, Holding.of(expected).maskable
    sources = [rules.spoils_derivatives(xp, [x], maskable)[0] if is_floating(x) else None for x in expected.wide.arrays]
    return in_the_rows_of(expected, sources) if _is_any(sources) else []


def beside_a_nan(marked: Sequence[Marked], expected: Expected) -> None:
    for m, where in zip(marked, _rows_beside_a_nan(expected), strict=False):
        _set_aside(m, where)
    if expected.quantity.takes_cotangents and not expected.elementwise and any(m.failing.any() for m in marked):
        _behind_spoiled_values(marked, expected)


def without_rows_beside_a_nan(found: Judgement) -> Judgement:
    """The draws lose their way at a NaN, so they set no limit to the statistics of such a row."""
    rows = _rows_beside_a_nan(found.expected) if found.only_a_pattern else []
    return found.without(rows) if rows else found


def _behind_spoiled_values(marked: Sequence[Marked], expected: Expected) -> None:
    """A cotangent of NaN shows where they lead. If theirs is zero, the others' gradient is there unless it is NaN."""
    xp, cotangents = expected.backend.xp, expected.wide.cotangents
    spoiled = Holding.of(expected).spoiled(xp, expected.value.truth)
    has_a_cotangent = _is_any([where & (g != 0) for where, g in zip(spoiled, cotangents, strict=True)])
    if not _is_any(spoiled) or ("masked" in expected.case.families and not has_a_cotangent):
        return
    reached: Sequence[Any] = [True] * len(marked)
    if not expected.is_assembled:
        tainted = [xp.where(where, np.nan, g) for where, g in zip(spoiled, cotangents, strict=True)]
        reached = [xp.isnan(y) for y in expected.at(expected.wide.arrays, cotangents=tainted)]
    for m, where in zip(marked, reached, strict=True):
        _set_aside(m, where & (has_a_cotangent | ~xp.isfinite(m.actual)))


def _set_aside(m: Marked, where: Any) -> None:
    """All of them if any fails, since the others would upset the statistics."""
    if (m.failing & where).any():
        m.remark(where, Mark.NOT_HELD)
