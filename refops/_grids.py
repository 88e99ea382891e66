"""The numbers of the narrow formats, and exact rounding to them."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._numerics import lifted, times_power_of_two, with_sign_of

LARGEST_EXPONENT = 127  # of a scale that is a power of two, as E8M0 holds it. The least is its negative.


def _split(x: Array) -> tuple[Array, Array]:
    """(m, n) with |x| = m · 2ⁿ and m in [1/2, 1), also where x is subnormal."""
    raised, shift = lifted(x)
    fraction, exponent = jnp.frexp(jnp.abs(raised))
    return fraction, exponent + shift


@dataclasses.dataclass(frozen=True)
class Grid:
    fraction_bits: int
    least_exponent: int  # of a normal number. Below it, the numbers are evenly spaced.
    largest: float
    dtype: str  # that holds its numbers. PyTorch has no type of 4 or 6 bits that holds one number to an element.
    overflow: float  # what lies beyond the largest number
    has_nan: bool = False

    def saturating(self) -> "Grid":
        return dataclasses.replace(self, overflow=self.largest)

    def nearest(self, x: Array, scale: Array) -> Array:
        """To x / scale, with ties to even. A scale of zero gives zeros."""
        (top, top_exponent), (bottom, bottom_exponent) = _split(x), _split(scale)
        size = jnp.where(bottom == 0, 0, times_power_of_two(top / bottom, top_exponent - bottom_exponent))
        gap = jnp.maximum(jnp.frexp(size)[1] - 1, self.least_exponent) - self.fraction_bits
        rounded = times_power_of_two(jnp.round(times_power_of_two(size, -gap)), gap)
        return with_sign_of(x, jnp.where(rounded > self.largest, self.overflow, rounded))

    def _power_of_two(self, amax: Array, exponent: Array) -> Array:
        """2^-127 is subnormal in float32, which the CPU would flush, so that one is a constant."""
        exponent = jnp.where(jnp.isinf(amax), LARGEST_EXPONENT, jnp.minimum(exponent, LARGEST_EXPONENT))
        is_least = (exponent <= -LARGEST_EXPONENT) | (_split(amax)[0] == 0)
        power = jnp.where(is_least, 2.0**-LARGEST_EXPONENT, times_power_of_two(jnp.ones_like(amax), exponent))
        return jnp.where(jnp.isnan(amax), amax, power)

    def floor_scale(self, amax: Array) -> Array:
        """The power of two that gives amax the exponent of the largest number."""
        return self._power_of_two(amax, _split(amax)[1] - math.frexp(self.largest)[1])

    def ceil_scale(self, amax: Array) -> Array:
        """The least power of two that brings amax within the range."""
        (fraction, exponent), (top, top_exponent) = _split(amax), math.frexp(self.largest)
        return self._power_of_two(amax, exponent - top_exponent + (fraction > top))

    def gap_at(self, x: np.ndarray) -> np.ndarray:
        return np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, self.least_exponent) - self.fraction_bits)

    def ties(self) -> np.ndarray:
        """The positive numbers that lie halfway between two of its own, and then the one at which it overflows."""
        found, x = [], 0.0
        while x <= self.largest:
            gap = float(self.gap_at(np.asarray(max(x, 2.0**self.least_exponent))))
            found.append(x + gap / 2)
            x += gap
        return np.array(found)


# The methods of equal grids are unequal, and each would be compiled anew. So every grid is made once, here.
UNSATURATED = {
    "float8_e4m3fn": Grid(3, -6, 448, "float8_e4m3fn", math.nan, has_nan=True),
    "float8_e5m2": Grid(2, -14, 57344, "float8_e5m2", math.inf, has_nan=True),
    "float6_e2m3fn": Grid(3, 0, 7.5, "float8_e4m3fn", 7.5),
    "float6_e3m2fn": Grid(2, -2, 28, "float8_e4m3fn", 28),
    "float4_e2m1fn": Grid(1, 0, 6, "float8_e4m3fn", 6),
}
FLOATS = {name: grid.saturating() for name, grid in UNSATURATED.items()}
# Whole numbers are the evenly spaced part of a format. Both are symmetric, so -128 and -8 are not used.
INTEGERS = {"int8": Grid(7, 7, 127, "int8", 127), "int4": Grid(3, 3, 7, "int8", 7)}
