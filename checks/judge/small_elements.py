"""A second look at the small elements of an expected array. Their tolerance is that of their larger neighbours.

That is right for the result of a sum, whose errors are noise. These rules find errors that are not.
"""

import math
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.frameworks.backend import Backend
from checks.judge.judgement import Judgement
from checks.judge.marking import mark_all
from checks.judge.marks import Mark, Marked
from checks.judge.scatter import FEWEST_ONE_SIDED, FEWEST_STEADY, is_one_sided
from checks.truth.draws import finite_part
from checks.truth.expected import Expected
from checks.truth.stored import sample_of
from refops.toolkit import widen

_SAMPLE = 2**16  # elements, to see how the small ones are off
_AMONG_NOISE = 256  # times their median error. The noise of a transform or a long sum has such outliers.
_DROWNS = 16  # times the truth
_FOLLOWS = 4  # a result within this factor of its truth is no noise, if nearly all are
_NEARLY_ALL = 0.95
_ABRUPT = 64  # between the last right number and the first lost one. Cancellation is coarse over a far wider range.


def reviewed(found: Judgement) -> Judgement:
    expected = found.expected
    if expected.stated_error or found.is_misshapen or found.worst > Mark.LOOSE:
        return found
    with expected.backend.scope():
        pairs = zip(found.actual, expected.case.arrays, strict=True)
        tails = [_wrong_tail(expected, actual, truth) for actual, truth in pairs]
        if found.worst is not Mark.LOOSE and all(tail is None for tail in tails):
            return found
        marked = found.marked or mark_all(found.actual, expected)
        for m, truth, tail in zip(marked, expected.truth, tails, strict=True):
            if tail is not None:
                m.remark(tail, Mark.INACCURATE)
            _fail_lone_notes(m, truth)
        return Judgement.of(expected, marked, actual=found.actual, faults=found.faults)


def _sample(x: Any) -> np.ndarray:
    return widen(np.asarray(sample_of(x, _SAMPLE)))


def _lack_digits(backend: Backend, format: Format, actual: Any, truth: Any) -> Any:
    """The elements that have fewer than half of them.

    Cancellation leaves zeros too, but only after ever fewer digits. So zeros count where right numbers end abruptly.
    """
    xp, actual, truth = backend.xp, backend.widen(actual), backend.widen(truth)
    size = finite_part(xp, abs(truth))
    are_coarse = (size >= format.tiny) & (actual != 0) & (abs(actual - truth) > math.sqrt(format.eps) * size)
    are_zero = (size >= format.tiny / format.eps) & (actual == 0)  # a step on the way to a smaller one may underflow
    least_kept, most_lost = xp.where(abs(actual) > 0, size, math.inf).min(), xp.where(are_zero, size, 0).max()
    ends_abruptly = ~are_coarse.any() & (least_kept <= _ABRUPT * most_lost) & (most_lost <= _ABRUPT * least_kept)
    return are_coarse | (are_zero & ends_abruptly)


def _wrong_tail(expected: Expected, actual: Any, truth: Any) -> Any:
    """The elements that lack digits, if they are cut off, or follow their truths all on one side. Else None."""
    if actual is None or not is_floating(truth) or not truth.size:
        return None
    tail = expected.backend.run(_lack_digits, expected.precision.compute, actual, truth)
    if tail.sum() < FEWEST_ONE_SIDED:
        return None
    positions = sample_of(np.flatnonzero(tail), _SAMPLE)
    actual, truth = (widen(np.asarray(x.ravel()[positions])) for x in (actual, truth))
    if len(np.unique(truth)) < FEWEST_ONE_SIDED:  # equal numbers round alike
        return None
    ratios = (actual / truth).real
    follows = np.mean((ratios > 1 / _FOLLOWS) & (ratios < _FOLLOWS)) >= _NEARLY_ALL
    return tail if not actual.any() or (follows and is_one_sided(ratios - 1)) else None


def _fail_lone_notes(m: Marked, truth: Any) -> None:
    """An element may share the rounding of its row's largest ones only if other small ones show that noise too."""
    loose, errors = m.having(Mark.LOOSE), m.actual - truth
    if loose.any() and not _is_noise(np.asarray(errors[loose]), np.asarray(truth[loose])):
        usual = _usual_error_of_small_ones(*map(_sample, (errors, truth, loose)))
        m.remark(loose & (abs(errors) > _AMONG_NOISE * usual), Mark.INACCURATE)


def _is_noise(errors: np.ndarray, truths: np.ndarray) -> bool:
    """Whether there are several errors, and they have either sign or drown their truths, as the size of noise does."""
    if len(errors) < FEWEST_STEADY:
        return False
    is_drowned = np.median(abs(errors) / abs(truths)) > _DROWNS
    return bool(is_drowned) or not (is_one_sided(errors.real) or is_one_sided((errors / truths).real))


def _usual_error_of_small_ones(errors: np.ndarray, truths: np.ndarray, left_out: np.ndarray) -> float:
    """The median in the half of an array that is nearer to zero. It is 0 if no element of that is left."""
    chosen = (abs(truths) <= np.nanmedian(abs(truths))) & np.isfinite(errors) & ~left_out
    return float(np.median(abs(errors[chosen]))) if chosen.any() else 0.0
