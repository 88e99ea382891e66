"""Finite differences that know their own error."""

import dataclasses
from collections.abc import Callable

import numpy as np

from checks.core.formats import FLOAT32, FLOAT64, Format

Vector = np.ndarray
ROUNDINGS = 64  # a bound on the roundings that one number of a function gathers, as a multiple of its eps
_SAFETY = 4  # an error estimate is itself uncertain by about this factor
_CONTRADICTION = 16  # a finer estimate that is this many errors away rules out a coarser one
_WILD, _WILDEST = 1e6, 0.1  # a change of so many roundings, or of this share, at the finest step is no rounding
# At so many of the finest steps a kink's bend must last. A deep model's rounding mimics one at float64's last three.
_FINEST_STEPS, _FINEST_STEPS_IN_FLOAT64 = 3, 5
_OTHER_LADDERS = (0.37, 0.61, 1.43)  # factors of the steps, with no simple ratio to each other


@dataclasses.dataclass(frozen=True)
class Slope:
    """A directional derivative of <cotangent, f>."""

    value: float
    error: float
    kink: float = 0.0  # how far the slopes forwards and backwards differ, beyond that error


def _steps_for(format: Format) -> np.ndarray:
    """Falling step sizes, from where truncation dominates to where rounding does."""
    if format == FLOAT64:
        return 2.0 ** -np.arange(7, 32, 3)
    return 2.0 ** -np.arange(2, 14, 1.5) if format == FLOAT32 else 2.0 ** -np.arange(2, 7)


def _grain(ahead: Vector, behind: Vector, eps: float) -> Vector:
    """After cancellation, as in 1 - cos(x), an output moves in whole roundings of its terms and ignores fine steps."""
    stands_still, grain = (ahead[-1] == 0) | (behind[-1] == 0), np.zeros(ahead.shape[1])
    moves = np.abs(np.concatenate([ahead[:, stands_still], behind[:, stands_still]]))
    least = moves.min(0, where=moves > 0, initial=np.inf)
    grain[stands_still] = np.where(least < ROUNDINGS * eps, least, 0)
    return grain


def _errors(estimates: np.ndarray, rounding: np.ndarray, ratio: float) -> np.ndarray:
    """Of each estimate but the first, from how it differs from its neighbours."""
    change = np.abs(np.diff(estimates, axis=0))
    # Rounding grows by `ratio` at each step, so the change to the next estimate, scaled back, also bounds this one's.
    noise = np.concatenate([change[1:] / ratio, change[-1:]])
    error = np.nan_to_num(np.maximum(np.minimum(change, noise * ratio), noise) + rounding[1:], nan=np.inf)
    # Coarse steps can agree by chance, having stepped over a feature. No finer estimate may contradict the choice.
    for k in range(len(error) - 1):
        gaps = np.abs(estimates[k + 2 :] - estimates[k + 1])
        error[k] = np.where((gaps > _CONTRADICTION * (error[k + 1 :] + error[k])).any(0), np.inf, error[k])
    return error


def slope(f: Callable[[float], Vector], centre: Vector, cotangent: Vector, format: Format, floor: float) -> Slope:
    """`f(s)` is the output at s times the direction, and `floor` an output that is mere rounding.

    Each output takes the step at which its estimates agree best.
    """
    steps, eps = _steps_for(format)[:, None], format.eps
    ratio = (steps[0] / steps[1]).item()
    ahead, behind = (np.stack([f(sign * h) for h in steps.ravel()]) for sign in (1, -1))
    moved = (cotangent != 0) & ((ahead != centre) | (behind != centre)).any(0)
    if not moved.any():
        return Slope(0.0, 0.0)
    ahead, behind = ahead.compress(moved, 1), behind.compress(moved, 1)  # `[:, moved]` would lay them out by columns
    centre, cotangent = centre[moved], cotangent[moved]
    size = np.abs(centre) + np.sqrt(np.mean(centre**2))
    central, bend = (ahead - behind) / (2 * steps), (ahead + behind - 2 * centre) / steps
    better = central[1:] + (central[1:] - central[:-1]) / (ratio**2 - 1)  # Richardson's step removes the h² term
    rounding = (eps * size + _grain(ahead - centre, behind - centre, eps) + floor / ROUNDINGS) / steps[1:]
    # An output that still jumps about at the finest step has features that no step resolves.
    wild = np.abs(better[-1] - better[-2]) * steps[-1] > min(_WILD * eps, _WILDEST) * (size + np.abs(ahead[0])) + floor
    errors = np.where(wild, np.inf, _errors(better, rounding, ratio))
    best = errors.argmin(0)[None]
    value, error = np.take_along_axis(better[1:], best, 0)[0], np.take_along_axis(errors, best, 0)[0]
    # A smooth function's bend shrinks with the step; a kink's does not.
    lasting = np.abs(bend[1:] * ratio - bend[:-1]) / (ratio - 1) - ROUNDINGS * rounding
    finest = _FINEST_STEPS_IN_FLOAT64 if format == FLOAT64 else _FINEST_STEPS
    kink = np.nan_to_num(lasting[-finest:], nan=np.inf).min(0).clip(0)
    total = _SAFETY * float(np.linalg.norm(cotangent * error)) if np.isfinite(value).all() else np.inf
    return Slope(float(np.sum(cotangent * value)), total, float(np.abs(cotangent) @ kink))


def confirmed(estimate: Callable[[Vector], Slope], line: Vector) -> Slope:
    """Rounding that cancellation magnifies can agree with itself over one ladder of steps, but not over several."""
    first = estimate(line)
    spread = max(abs(estimate(factor * line).value / factor - first.value) for factor in _OTHER_LADDERS)
    return dataclasses.replace(first, error=max(first.error, float(np.nan_to_num(_SAFETY * spread, nan=np.inf))))
