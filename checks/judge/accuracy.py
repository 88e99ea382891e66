"""How far a result is from the best that its dtype allows, and from a precision that its author has stated."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from checks.core.case import EXAMPLE, PLAIN
from checks.core.formats import Format, is_floating
from checks.core.words import Verdict
from checks.frameworks.backend import Backend
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark
from checks.truth.expected import Expected
from checks.truth.tolerance import is_a_mask

CASES = (EXAMPLE, PLAIN)  # those that `Report.accuracy` is about
_UNIFORM = 1 / 12  # the mean square of a rounding, in gaps between neighbours
_USUAL_MAGNIFICATION = 4  # of one rounding, in the wobble of a well-conditioned result
_FAR_OFF = 0.2  # the relative error, of a whole result
_WORST_ELEMENT = 8  # times the stated error, of the element's size plus the array's rms


def _squares(backend: Backend, format: Format, actual: Any, truth: Any) -> Any:
    """Σ error², and the same of one rounding to the format."""
    xp, error = backend.xp, abs(backend.widen(actual) - truth)
    counts = xp.isfinite(error) & ~is_a_mask(truth) & (truth != 0)
    gap = format.gap(xp, xp.where(counts, abs(truth), 0))
    return xp.stack([(xp.where(counts, x, 0) ** 2).sum() for x in (error, gap * math.sqrt(_UNIFORM))])


def squares_of(actual: Any, expected: Expected, index: int) -> Any:
    return expected.backend.run(_squares, Format.of(expected.like[index].dtype), actual, expected.truth[index])


def measured(found: Judgement) -> Judgement:
    expected, summaries = found.expected, list(found.summaries)
    if expected.case.name not in CASES:
        return found
    for index, (actual, like) in enumerate(zip(found.actual, expected.like, strict=False)):
        if (
            actual is not None
            and is_floating(actual)
            and is_floating(like)
            and actual.shape == expected.truth[index].shape
        ):
            squares = expected.backend.fetch(squares_of(actual, expected, index))
            summaries[index] = dataclasses.replace(summaries[index], squares=tuple(map(float, squares)))
    return dataclasses.replace(found, summaries=summaries)


def is_far_off(found: Judgement) -> bool:
    """Of the plain case: whether every result is so wrong that no other input could show another fault in it."""
    if found.verdict is not Verdict.FAIL:
        return False
    given = zip(found.summaries, found.expected.like, found.actual, strict=True)
    judged = [(own, Format.of(like.dtype)) for own, like, actual in given if actual is not None and is_floating(like)]
    return bool(judged) and all(
        own.squares[0] * format.eps**2 * _UNIFORM > _FAR_OFF**2 * own.squares[1] for own, format in judged
    )


def within_the_stated_error(found: Judgement) -> Judgement:
    """The error is taken of a whole array. It may be larger where the input magnifies every error."""
    expected, summaries = found.expected, list(found.summaries)
    if not expected.stated_error:
        return found
    for index in found.inaccurate_outputs:
        if is_floating(expected.like[index]) and _is_within(found, index):
            summaries[index] = summaries[index].accepted()
    if all(new is old for new, old in zip(summaries, found.summaries, strict=True)):
        return found
    return dataclasses.replace(found, summaries=summaries)


def _is_within(found: Judgement, index: int) -> bool:
    expected = found.expected
    xp, truth = expected.backend.xp, expected.truth[index]
    counts = xp.isfinite(truth) & xp.isfinite(expected.wobble[index]) & ~is_a_mask(truth)
    if found.marked:
        counts = counts & ~found.marked[index].having(Mark.NOT_HELD)
    arrays: Sequence[Any] = (expected.backend.widen(found.actual[index]) - truth, truth, expected.wobble[index])
    error, size, wobble = (xp.where(counts, abs(x), 0) for x in arrays)
    error_norm, norm, wobble_norm = (math.sqrt((x**2).sum()) for x in (error, size, wobble))
    if not norm:
        return False
    limit = expected.stated_error * max(wobble_norm / (_USUAL_MAGNIFICATION * expected.precision.eps * norm), 1)
    typical = norm / math.sqrt(counts.sum())
    return error_norm <= limit * norm + wobble_norm and bool((error <= _WORST_ELEMENT * limit * (size + typical)).all())
