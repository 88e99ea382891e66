"""The rounding inside a black box, as far as its results show it: they scatter about a smooth curve."""

import math

import numpy as np

from checks.core.formats import is_floating
from checks.truth.box_calls import Arrays, Calls
from checks.truth.box_slopes import power_of_two_near

# Of an argument. It is a little over half a gap of float32, so that rounding to that falls differently at each step.
_SHORT = 11 * 2.0**-27
_LONG = 2.0**-9  # a step that even float16 sees
_ORDER = 6  # of the differences, in which nothing is left of a smooth function over such short steps
_NOISY = 2.0**-34  # of a result and its slope. Rounding to float32 is a hundred times more.
_MOSTLY = 0.75  # of the elements


def _moved(arrays: Arrays, share: float) -> list[np.ndarray]:
    """Towards zero, by steps that are added without rounding."""
    return [x - share * np.sign(x.real) * power_of_two_near(abs(x)) if is_floating(x) else x for x in arrays]


def _rises(calls: Calls, arrays: Arrays, centre: Arrays) -> list[np.ndarray]:
    """For each floating result, its rise after each of the steps."""
    found = [calls.rises(arrays, centre, _moved(arrays, n * _SHORT)) for n in range(1, _ORDER + 1)]
    return list(map(np.stack, zip(*found, strict=True)))


def _deviation(rises: np.ndarray) -> np.ndarray:
    return abs(np.diff(rises, _ORDER, 0, prepend=0)[0]) / math.sqrt(math.comb(2 * _ORDER, _ORDER))


def scatter(calls: Calls, arrays: Arrays, centre: Arrays) -> list[np.ndarray]:
    """An estimate of the rounding error in each element of each floating result. `centre` are the results."""
    return [np.nan_to_num(_deviation(own), posinf=0) for own in _rises(calls, arrays, centre)]


def lost_beside_long_double(calls: Calls, arrays: Arrays, centre: Arrays) -> list[np.ndarray]:
    """The same, from a run with more digits. That shows a formula that cancels, but only NumPy's own ops take it."""
    longer = [x.astype(np.result_type(x, np.longdouble)) if is_floating(x) else x for x in arrays]
    return [np.nan_to_num(abs(y), posinf=0) for y in calls.rises(arrays, centre, longer)]


def has_few_digits(calls: Calls, arrays: Arrays) -> bool:
    """Whether most elements of some result scatter as float32 does, or only follow a long step."""
    centre = calls.values(arrays)
    long_rises = calls.rises(arrays, centre, _moved(arrays, _LONG))
    for y, rises, long in zip(filter(is_floating, centre), _rises(calls, arrays, centre), long_rises, strict=True):
        size = abs(y) + abs(long) / _LONG
        is_coarse = (_deviation(rises) > _NOISY * size) | (rises == 0).all(0)
        follows = np.isfinite(rises).all(0) & (abs(long) > _LONG**2 * abs(y))
        if follows.sum() > _MOSTLY * (y != 0).sum() / 2 and is_coarse[follows].mean() > _MOSTLY:
            return True
    return False
