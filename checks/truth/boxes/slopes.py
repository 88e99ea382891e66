"""The slopes of a black box: central differences with Richardson's extrapolation, each with its own error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from checks.core.formats import FLOAT64

# How far some numbers move, which are chosen by their positions, if each one's argument moves by its own step.
Rise = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The longest of three steps, as a share of the argument. Shorter ones are tried while they may do better.
_STEPS = (2.0**-8, 2.0**-12, 2.0**-16, 2.0**-20)
_STEPS_WITH_MORE_DIGITS = (2.0**-20, 2.0**-36)
# Of the three steps. They have few bits, but no simple ratio, or all could be multiples of a function's period.
_RATIOS = np.array([15731, 9719, 4349]) / 2**14
_ROUNDINGS = 16  # that a library's function is taken to have, at least
_ENOUGH = 2.0**20  # times eps: a relative error that no other step need improve on
_CONTRADICTION = 16  # errors by which a long step may miss a short one, and still count
# A slope is good enough if its error is within the first share of it. Even 32 such errors are then well below 1%.
# One that is about zero will do if its error is within the second share of the slope that the function's size suggests.
_RESOLVED, _FLAT = 2.0**-14, 2.0**-32


class Slopes(NamedTuple):
    value: np.ndarray  # NaN where the differences are not good enough, as at a kink
    error: np.ndarray
    step: np.ndarray  # the shortest of those that gave it


def power_of_two_near(size: np.ndarray) -> np.ndarray:
    """Small multiples of it can be added to a number of this size without rounding. It is 1 for zero."""
    return np.where(size > 0, np.ldexp(0.5, np.frexp(size)[1]), 1.0)


def _at_zero(powers: tuple[int, ...]) -> np.ndarray:
    """The weights that take a series with these powers of the step from the shortest steps to a step of zero."""
    return np.linalg.inv(_RATIOS[-len(powers) :, None] ** np.array(powers))[0]


# A central difference has only even powers. A smooth function's bend has only odd ones, so a constant is a kink.
_BY_THREE, _BY_TWO, _OF_A_KINK = _at_zero((0, 2, 4)), _at_zero((0, 2)), _at_zero((0, 1, 3))


def _estimated(rise: Rise, chosen: np.ndarray, longest: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slopes, what their estimates and the two sides differ by, and where nothing has moved at all."""
    steps = _RATIOS[:, None] * longest
    ahead, behind = (np.stack([rise(chosen, sign * h) for h in steps]) for sign in (1, -1))
    central, bend = (ahead - behind) / (2 * steps), (ahead + behind) / steps
    rough = _BY_TWO[0] * central[1] + _BY_TWO[1] * central[2]
    best = central[2] + _BY_THREE[0] * (central[0] - central[2]) + _BY_THREE[1] * (central[1] - central[2])
    error = abs(best - rough) + abs(sum(weight * own for weight, own in zip(_OF_A_KINK, bend, strict=True)))
    return best, np.nan_to_num(error, nan=np.inf, posinf=np.inf), ((ahead == 0) & (behind == 0)).all(0)


def slopes_of(rise: Rise, sizes: np.ndarray, reach: np.ndarray, eps: float, usual: float = 0.0) -> Slopes:
    """Of numbers with these `sizes`, which are rounded by `eps`.

    `reach` is the size of each one's argument, and `usual` that of the other elements which it is computed with.
    """
    reach = np.maximum(reach, usual)
    value, error, step = np.zeros(len(sizes), complex), np.full(len(sizes), np.inf), np.zeros(len(sizes))
    shares, enough = _STEPS if eps >= FLOAT64.eps else _STEPS_WITH_MORE_DIGITS, max(_ENOUGH * eps, FLOAT64.eps)
    is_real = True

    def improve(chosen: np.ndarray, longest: np.ndarray, is_first: bool, is_longer: bool = False) -> np.ndarray:
        """Keeps each estimate that is better. Returns those of the chosen for which a shorter step may help."""
        nonlocal is_real
        new, spread, is_flat = _estimated(rise, chosen, longest)
        shortest = _RATIOS[-1] * longest
        rounding = _ROUNDINGS * eps * (sizes[chosen] + np.nan_to_num(abs(new)) * reach[chosen]) / shortest
        # A result that has cancelled moves in whole roundings of its terms, and so ignores a short step.
        is_better = (spread + rounding < error[chosen]) & (~is_flat | is_first | is_longer)
        if is_longer:  # it may have stepped over something
            is_better &= abs(new - value[chosen]) <= _CONTRADICTION * error[chosen]
        kept, is_real = chosen[is_better], is_real and new.dtype.kind != "c"
        value[kept], error[kept], step[kept] = new[is_better], (spread + rounding)[is_better], shortest[is_better]
        return chosen[~(spread <= rounding) & ~(error[chosen] <= enough * abs(value[chosen]))]

    scale, is_defined = power_of_two_near(reach), np.isfinite(sizes) & np.isfinite(reach)
    chosen = np.flatnonzero(is_defined)
    for share in shares:
        if len(chosen):
            chosen = improve(chosen, share * scale[chosen], is_first=share == shares[0])
    # Near zero, a share of the argument may hardly move the result.
    chosen = np.flatnonzero(is_defined & (scale < 1) & ~(error <= enough * abs(value)))
    for share in shares[:2]:
        chosen = chosen[share > shares[0] * scale[chosen]]
        if len(chosen):
            chosen = improve(chosen, np.full(len(chosen), share), is_first=False, is_longer=True)
    is_good = is_defined & (error <= np.maximum(_RESOLVED * abs(value), _FLAT * sizes / np.maximum(scale, 1)))
    return Slopes(np.where(is_good, value.real if is_real else value, np.nan), np.where(is_good, error, 0), step)
