"""The rounding inside a black box, as far as its results show it: they scatter about a smooth curve."""

import math

import numpy as np

from checks.core.formats import FLOAT16, is_floating
from checks.truth.boxes.calls import Arrays, Calls
from checks.truth.boxes.slopes import power_of_two_near

# Of an argument. It is a little over half a gap of float32, so that rounding to that falls differently at each step.
_SHORT = 11 * 2.0**-27
_MEDIUM = 17 * _SHORT  # a result that hardly follows its argument crosses such gaps only with these
_LONG = 2.0**-6  # a step that even float16 sees
_STEPS = 6
_ORDER = 4  # of the differences, in which nothing is left of a smooth function over such short steps
_NOISY = 2.0**-34  # of a result and its slope. Rounding to float32 is a hundred times more.
_SOME, _MOSTLY = (
    1 / 3,
    3 / 4,
)  # shares of the elements: these must follow their arguments, and so many of those be coarse


def _moved(arrays: Arrays, share: float) -> list[np.ndarray]:
    """Towards zero, by steps that are added without rounding."""
    return [x - share * np.sign(x.real) * power_of_two_near(abs(x)) if is_floating(x) else x for x in arrays]


def _rises(calls: Calls, arrays: Arrays, centre: Arrays, step: float = _SHORT) -> list[np.ndarray]:
    """For each floating result, its rise after each of the steps."""
    found = [calls.rises(arrays, centre, _moved(arrays, n * step)) for n in range(1, _STEPS + 1)]
    return list(map(np.stack, zip(*found, strict=True)))


def _deviation(rises: np.ndarray) -> np.ndarray:
    return abs(np.diff(rises, _ORDER, 0, prepend=0)).mean(0) / math.sqrt(math.comb(2 * _ORDER, _ORDER))


def scatter(calls: Calls, arrays: Arrays, centre: Arrays) -> list[np.ndarray]:
    """An estimate of the rounding error in each element of each floating result. `centre` are the results."""
    return [np.nan_to_num(_deviation(own), posinf=0) for own in _rises(calls, arrays, centre)]


def lost_beside_long_double(calls: Calls, arrays: Arrays, centre: Arrays) -> list[np.ndarray]:
    """The same, from a run with more digits. That shows a formula that cancels, but only NumPy's own ops take it."""
    longer = [x.astype(np.result_type(x, np.longdouble)) if is_floating(x) else x for x in arrays]
    return [np.nan_to_num(abs(y), posinf=0) for y in calls.rises(arrays, centre, longer)]


def _is_in_float16(y: np.ndarray) -> bool:
    """Whole numbers are no sign of it."""
    y = y[np.isfinite(y)].real
    return bool((FLOAT16.round(y) == y).all() and (y != np.round(y)).any())


def has_few_digits(calls: Calls, arrays: Arrays) -> bool:
    """Whether most elements of some result scatter as float32 does, or move in the steps of float16."""
    centre = calls.values(arrays)
    long_rises = calls.rises(arrays, centre, _moved(arrays, _LONG))
    each = zip(*(_rises(calls, arrays, centre, step) for step in (_SHORT, _MEDIUM)), long_rises, strict=True)
    for y, (rises, medium, long) in zip(filter(is_floating, centre), each, strict=True):
        least = _NOISY * (abs(y) + abs(long) / _LONG)
        is_gentle = abs(rises).max(0) < _MEDIUM * _STEPS * abs(y)  # if not, medium steps would show its curvature
        is_coarse = (_deviation(rises) > least) | is_gentle & (_deviation(medium) > least)
        is_coarse |= (rises == 0).all(0) & _is_in_float16(y)
        follows = np.isfinite(rises).all(0) & (abs(long) > _LONG**2 * abs(y))
        if follows.sum() > _SOME * (y != 0).sum() and is_coarse[follows].mean() > _MOSTLY:
            return True
    return False
