"""Refinements that bring float64 results to their last place, where the plain formula or XLA's function falls short.

They rest on the four operations, exp and log. None needs a rounding error to survive: XLA folds (x + 1) - 1, and
may fuse a product with a sum. A number is split by `round` instead, so that the steps on its leading part are exact.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from refops._exact import EXACT, Function
from refops._numerics import TEXTBOOK, polynomial

_EXPM1_SERIES = [1 / math.factorial(k) for k in range(2, 16)]  # (eˣ - 1 - x) / x², for |x| up to 1/2
_BELL_IS_ZERO = 64.0  # from here on. Below it, a multiple of 2⁻²⁰ has 26 bits, and so an exact square.
_SPACING = 7 / 16  # of the midpoint rule for erfc, which errs by exp(-π² / spacing²) = 4e-23
_NODES = [(k + 0.5) * _SPACING for k in range(15)]  # the next would have a weight of 1e-20


def is_refined(x: Array) -> bool:
    """Narrower dtypes keep their speed, and neither a textbook formula nor an exact form wants a refinement."""
    return x.dtype == "float64" and not TEXTBOOK.value and not EXACT.value


@jax.custom_jvp
def _replaced(rough: Array, better: Array) -> Array:
    return better


_replaced.defjvp(lambda arrays, tangents: (_replaced(*arrays), tangents[0]))


def float64_form(formula: Function) -> Callable[[Function], Function]:
    """Give a function a better value in float64: `formula(rough, *arrays, **params)`, where `rough` is its own.

    Its derivatives stay as they are.
    """

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arrays: Array, **params: Any) -> Array:
            rough = function(*arrays, **params)
            if not is_refined(rough):
                return rough
            return _replaced(rough, formula(*map(lax.stop_gradient, (rough, *arrays)), **params))

        return call

    return declare


def multiple_of(unit: float, x: Array) -> Array:
    """x rounded to a multiple of a power of two. Both this and its difference from x are exact."""
    return jnp.round(x * (1 / unit)) * unit


def _better_log1p(rough: Array, x: Array) -> Array:
    leading = multiple_of(2.0**-52, x)
    return jnp.where((x > -0.5) & (x < 0), jnp.log(1 + leading) + (x - leading) / (1 + leading), rough)


@float64_form(_better_log1p)
def log_of_one_plus(x: Array) -> Array:
    """ln(1 + x). On the CPU, XLA's is up to 129 ULP off between -1/2 and 0."""
    return jnp.log1p(x)


def _better_expm1(rough: Array, x: Array) -> Array:
    return jnp.where((jnp.abs(x) < 0.5) & (x != 0), x + x * x * polynomial(x, _EXPM1_SERIES), rough)


@float64_form(_better_expm1)
def exp_minus_one(x: Array) -> Array:
    """eˣ - 1. On the CPU, XLA's is up to 4 ULP off between -1/2 and 1/2."""
    return jnp.expm1(x)


def bell(x: Array, rate: float, factor: Any = 1.0) -> Array:
    """factor · exp(-rate · x²), where the rate is a power of two. A rounded x² would cost x² ULP."""
    x = jnp.clip(x, -_BELL_IS_ZERO, _BELL_IS_ZERO)
    leading = multiple_of(2.0**-20, x)
    rest = rate * (leading - x) * (leading + x)  # below 1e-4, so three terms give its exponential
    return jnp.exp(-rate * leading * leading) * (factor + factor * rest * polynomial(rest, [1, 1 / 2, 1 / 6]))


def scaled_tail(size: Array, rate: float) -> Array:
    """erfc(z) · exp(z²) for z = √rate · size ≥ 0, where the rate is a power of two.

    It is z/π times the integral of exp(-t²) / (t² + z²). The midpoint rule gives that to the last place, together with
    a term for the poles at ±iz where these are near. Every term is positive.
    """
    size, root = jnp.minimum(size, _BELL_IS_ZERO), math.sqrt(rate)
    weights = [2 * _SPACING / math.pi / root * math.exp(-t * t) for t in _NODES]
    total = sum(weight / (t * t / rate + size * size) for t, weight in zip(_NODES[::-1], weights[::-1], strict=True))
    exponent = 2 * math.pi * root / _SPACING * size
    poles = 2 * jnp.exp(rate * size * size - exponent) / (1 + jnp.exp(-exponent))
    return size * total + jnp.where(size < math.pi / _SPACING / root, poles, 0)


def tail(x: Array, rate: float) -> Array:
    """erfc(√rate · x) for x ≥ 0. XLA's and SciPy's are hundreds of ULP off far out."""
    return bell(x, rate, scaled_tail(x, rate))
