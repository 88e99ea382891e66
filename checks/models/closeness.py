"""How far an array is from another, and whether that is so little that the judge need not be asked.

These limits lie inside the judge's own. They only clear an array, where it lies, and never fail one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import Format, Precision, is_floating
from checks.frameworks.numbers import Numbers
from checks.judge.statistics import explained_alone
from checks.truth.tolerance import USUAL_MASK

_FAINTEST_MASK = -0.99e4  # libraries that must fit float16 mask a score by adding -1e4, as any format rounds it
# A draw's size, in the errors of sound code that it stands for: what clears an array here, and what the judge allows.
_DRAWS_IN_HALF, _DRAWS_IN_WIDER = 0.7, 8
_JUDGED_IN_HALF, _JUDGED_IN_WIDER = 0.85, 32
_ONE_ROW = 1.8  # times the limit of the whole array


class Closeness(NamedTuple):
    error: float  # the norm of the difference, over that of the truth
    explained: float  # the same, of what rounding explains
    is_close: bool
    rows: np.ndarray  # for each, its error over its limit
    slope: float  # the regression of the difference on the truth


def least_seen(near: Closeness, precision: Precision) -> float:
    """About the smallest relative error, scattered over an array, that fails it. `near` has been taken with a draw."""
    return near.explained * (
        _JUDGED_IN_HALF / _DRAWS_IN_HALF if precision.is_half else _JUDGED_IN_WIDER / _DRAWS_IN_WIDER
    )


def as_rows(x: Any) -> Any:
    """Those of a 1 x 1 filter run along its channels."""
    shape = list(x.shape)
    while len(shape) > 2 and shape[-1] == 1:
        shape.pop()
    return x.reshape(-1, shape[-1] if shape else 1)


def both_mask(xp: Any, a: Any, b: Any) -> Any:
    return (xp.maximum(a.real, b.real) <= _FAINTEST_MASK) & (xp.minimum(a.real, b.real) <= USUAL_MASK)


def may_hold_a_mask(numbers: Numbers, x: Any) -> bool:
    return not numbers.is_finite(x) or numbers.extremes(x.real)[0] <= _FAINTEST_MASK


def _sums(numbers: Numbers, precision: Precision, floor: float, actual: Any, truth: Any, drawn: Any) -> Any:
    """For each row: the squares of error, truth and the draw's move, error · truth, and its elements that are far."""
    xp, actual, truth = numbers.xp, numbers.wide(actual), numbers.wide(truth)
    error, drawn = actual - truth, None if drawn is None else numbers.wide(drawn)
    if numbers.traces or not numbers.is_finite(error) or may_hold_a_mask(numbers, truth):
        is_mask = both_mask(xp, actual, truth)
        error = xp.where((actual == truth) | (xp.isnan(actual) & xp.isnan(truth)) | is_mask, 0, error)
        drawn = None if drawn is None else xp.where(xp.isfinite(drawn - truth) & ~is_mask, drawn, 0)
        truth = xp.where(xp.isfinite(truth) & ~is_mask, truth, 0)
    size, miss = abs(truth), abs(error)
    unit, moved = precision.eps * size + floor, 0 * size[:, 0]
    if drawn is not None:
        move = xp.where(xp.isfinite(drawn), abs(drawn - truth), 0)
        unit, moved = unit + move, (move * move).sum(-1)
    far = (~(miss <= precision.limit * (unit + unit.mean(-1)[:, None]))).sum(-1)
    found = [(miss * miss).sum(-1), (size * size).sum(-1), moved, (error * truth.conj()).real.sum(-1), far]
    return xp.stack([numbers.wide(x) for x in found])


def closeness(numbers: Numbers, precision: Precision, actual: Any, truth: Any, drawn: Any = None) -> Closeness:
    """`drawn` is the truth as one draw of the rounding model gives it."""
    if not math.prod(actual.shape):
        return Closeness(0.0, 0.0, True, np.zeros(0), 0.0)
    if not is_floating(actual):
        wrong = numbers.on_the_host(as_rows(actual != truth).sum(-1))
        return Closeness(float(wrong.sum()) / math.prod(actual.shape), 0.0, not wrong.any(), wrong, 0.0)
    floor = max(Format.of(numbers.dtype_of(actual)).subnormal, precision.compute.subnormal)
    arrays = [None if x is None else as_rows(x) for x in (actual, truth, drawn)]
    count, length = as_rows(actual).shape
    step, parts = max(numbers.at_once(actual) // length, 1), []
    for first in range(0, count, step):
        some = [None if x is None else x[first : first + step] for x in arrays]
        parts.append(numbers.on_the_host(numbers.fused(_sums, precision, floor)(*some)))
    errors, truths, moves, products, far = np.concatenate(parts, 1)
    draws = _DRAWS_IN_HALF if precision.is_half else _DRAWS_IN_WIDER
    limits = explained_alone(precision) ** 2 * truths + draws**2 * moves + length * floor**2
    rows = np.where(far > 0, np.inf, np.sqrt(errors / np.maximum(limits, np.finfo(float).tiny)))
    total = truths.sum()
    slope = products.sum() / total if total else 0.0
    is_close = errors.sum() <= limits.sum() and rows.max() <= _ONE_ROW and abs(slope) <= explained_alone(precision)
    if not total:
        return Closeness(math.inf if errors.any() else 0.0, 0.0, bool(is_close), rows, 0.0)
    error = math.sqrt(errors.sum() / total)
    error = math.inf if math.isnan(error) else error
    return Closeness(error, math.sqrt(limits.sum() / total), bool(is_close), rows, float(slope))
