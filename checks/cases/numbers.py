"""Random numbers of a given magnitude, inside a given domain."""

import numpy as np

from checks.core.formats import Format, join
from refops.toolkit import Arg

Shape = tuple[int, ...] | int
SMALLEST, LARGEST = 1e-8, 1e4  # the ordinary magnitudes


def signs(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.where(rng.random(shape) < 0.5, -1.0, 1.0)


def magnitudes(rng: np.random.Generator, shape: Shape, low: float, high: float) -> np.ndarray:
    """Uniform in the exponent, with either sign."""
    return signs(rng, shape) * np.exp2(rng.uniform(np.log2(low), np.log2(high), shape)).clip(low, high)


def smallest_ordinary(dtype: np.dtype) -> float:
    return max(SMALLEST, Format.of(dtype).tiny)


def ordinary(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """x with its finite, non-zero magnitudes brought into the ordinary range."""
    bounded = np.copysign(np.abs(x).clip(smallest_ordinary(dtype), min(LARGEST, Format.of(dtype).largest)), x)
    return np.where(np.isfinite(x) & (x != 0), bounded, x)


def into_domain(x: np.ndarray, arg: Arg) -> np.ndarray:
    """Values outside the domain are folded into it, large ones landing near its edge."""
    with np.errstate(all="ignore"):
        x = np.where(x < arg.low, arg.low + (np.abs(x) if arg.low >= 0 else 1 / np.abs(x)), x)
        return np.where(x > arg.high, arg.high - 1 / x, x)


def direction(rng: np.random.Generator, shape: Shape, dtype: np.dtype, positive: bool = False) -> np.ndarray:
    """A cotangent or tangent. No element is small, so none can hide a wrong derivative."""

    def part() -> np.ndarray:
        return rng.uniform(0.5, 1.5, shape) * (1 if positive else signs(rng, shape))

    return np.asarray(join(part(), part()) if dtype.kind == "c" else part()).astype(dtype)
