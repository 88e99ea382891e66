"""Finite differences that know their own error."""

import dataclasses
from collections.abc import Callable

import numpy as np

Vector = np.ndarray
_SAFETY = 4


@dataclasses.dataclass(frozen=True)
class Slope:
    """A directional derivative of <cotangent, f>."""

    value: float
    error: float
    kink: float = 0.0  # how far the slopes forwards and backwards differ, beyond that error


def steps_for(eps: float) -> np.ndarray:
    """Falling step sizes, from where truncation dominates to where rounding does."""
    return (
        2.0 ** -np.arange(7, 32, 3)
        if eps < 1e-12
        else 2.0 ** -np.arange(2, 14 if eps < 1e-5 else 7, 1.5 if eps < 1e-5 else 1)
    )


def _grain(ahead: Vector, behind: Vector, eps: float) -> Vector:
    """After cancellation, as in 1 - cos(x), an output moves in whole roundings of its terms and ignores fine steps."""
    moves = np.abs(np.concatenate([ahead, behind]))
    least = moves.min(0, where=moves > 0, initial=np.inf)
    return np.where(((ahead[-1] == 0) | (behind[-1] == 0)) & (least < 64 * eps), least, 0)


def slope(f: Callable[[float], Vector], centre: Vector, cotangent: Vector, eps: float, floor: float) -> Slope:
    """`f(s)` is the output at s times the direction, and `floor` an output that is mere rounding.

    Each output takes the step at which its estimates agree best.
    """
    steps = steps_for(eps)[:, None]
    ratio = (steps[0] / steps[1]).item()
    ahead, behind = (np.stack([f(sign * h) for h in steps.ravel()]) for sign in (1, -1))
    moved = (cotangent != 0) & ((ahead != centre) | (behind != centre)).any(0)
    if not moved.any():
        return Slope(0.0, 0.0)
    typical = np.sqrt(np.mean(centre[moved] ** 2))
    ahead, behind, centre, cotangent = ahead[:, moved], behind[:, moved], centre[moved], cotangent[moved]
    central, bend = (ahead - behind) / (2 * steps), (ahead + behind - 2 * centre) / steps
    better = central[1:] + (central[1:] - central[:-1]) / (ratio**2 - 1)  # Richardson's step removes the h² term
    grain = _grain(ahead - centre, behind - centre, eps) + floor / 64
    rounding = (eps * (np.abs(centre) + typical) + grain) / steps[1:]
    change = np.abs(np.diff(better, axis=0))
    # Rounding grows by `ratio` at each step, so the change to the next estimate, scaled back, also bounds this one's.
    noise = np.concatenate([change[1:] / ratio, change[-1:]])
    error = np.nan_to_num(np.maximum(np.minimum(change, noise * ratio), noise) + rounding[1:], nan=np.inf)
    # Coarse steps can agree by chance, having stepped over a feature. No finer estimate may contradict the choice.
    for k in range(len(error) - 1):
        contradicted = (np.abs(better[k + 2 :] - better[k + 1]) > 16 * (error[k + 1 :] + error[k])).any(0)
        error[k] = np.where(contradicted, np.inf, error[k])
    # An output that still jumps about at the finest step has features that no step resolves.
    wild = change[-1] * steps[-1] > min(1e6 * eps, 0.1) * (np.abs(centre) + np.abs(ahead[0]) + typical) + floor
    error = np.where(wild, np.inf, error)
    best = error.argmin(0)[None]
    value, error = np.take_along_axis(better[1:], best, 0)[0], np.take_along_axis(error, best, 0)[0]
    # A smooth function's bend shrinks with the step; a kink's does not.
    lasting = np.abs(bend[1:] * ratio - bend[:-1]) / (ratio - 1) - 64 * rounding
    kink = np.nan_to_num(lasting[-3:], nan=np.inf).min(0).clip(0)
    total = _SAFETY * float(np.linalg.norm(cotangent * error))
    return Slope(
        float(np.sum(cotangent * value)), total if np.isfinite(value).all() else np.inf, float(np.abs(cotangent) @ kink)
    )


def confirmed(estimate: Callable[[Vector], Slope], line: Vector) -> Slope:
    """Rounding that cancellation magnifies can agree with itself over one ladder of steps, but not over several."""
    first = estimate(line)
    spread = max(abs(estimate(factor * line).value / factor - first.value) for factor in (0.37, 0.61, 1.43))
    return dataclasses.replace(first, error=max(first.error, float(np.nan_to_num(_SAFETY * spread, nan=np.inf))))
