"""A second look at the small elements of an expected array. Their tolerance is that of their larger neighbours.

That is right for the result of a sum, whose errors are noise. These rules find errors that are not.
"""

import math
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.judge.judgement import Judgement
from checks.judge.marking import mark_all
from checks.judge.marks import Mark, Marked
from checks.judge.scatter import FEWEST_ONE_SIDED, FEWEST_STEADY, is_one_sided
from checks.truth.stored import sample_of
from refops.toolkit import widen

_SAMPLE = 2**16  # elements, to see how the small ones are off
_AMONG_NOISE = 256  # times their median error. The noise of a transform or a long sum has such outliers.
_DROWNS = 16  # times the truth
_FOLLOWS = 4  # a result within this factor of its truth is no noise, if nearly all are
_NEARLY_ALL = 0.95


def reviewed(found: Judgement) -> Judgement:
    expected = found.expected
    if expected.stated_error or found.is_misshapen or found.worst > Mark.LOOSE:
        return found
    format = expected.precision.compute
    with expected.backend.scope():
        pairs = zip(found.actual, expected.case.arrays, strict=True)
        wrong_tails = [_has_a_wrong_tail(actual, truth, format) for actual, truth in pairs]
        if found.worst is not Mark.LOOSE and not any(wrong_tails):
            return found
        marked = found.marked or mark_all(found.actual, expected)
        for m, truth, has_a_wrong_tail in zip(marked, expected.truth, wrong_tails, strict=True):
            if has_a_wrong_tail:
                m.remark(_lacks_digits(m.actual, truth, format), Mark.INACCURATE)
            _fail_lone_notes(m, truth)
        return Judgement.of(expected, marked, actual=found.actual, faults=found.faults)


def _sample(x: Any) -> np.ndarray:
    return widen(np.asarray(sample_of(x, _SAMPLE)))


def _lacks_digits(actual: Any, truth: Any, format: Format) -> Any:
    """Where it has fewer than half of them. A zero is left out, since that is what cancellation leaves."""
    is_normal = (abs(truth) >= format.tiny) & (abs(truth) < math.inf)
    return is_normal & (actual != 0) & (abs(actual - truth) > math.sqrt(format.eps) * abs(truth))


def _has_a_wrong_tail(actual: Any, truth: Any, format: Format) -> bool:
    """Whether the elements that lack digits follow their truths, all on one side of them."""
    if actual is None or not is_floating(truth) or not truth.size:
        return False
    actual, truth = _sample(actual), _sample(truth)
    off = _lacks_digits(actual, truth, format)
    ratios = (actual[off] / truth[off]).real
    if len(np.unique(truth[off])) < FEWEST_ONE_SIDED:  # equal numbers round alike
        return False
    return is_one_sided(ratios - 1) and bool(np.mean((ratios > 1 / _FOLLOWS) & (ratios < _FOLLOWS)) >= _NEARLY_ALL)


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
