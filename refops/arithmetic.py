"""Arithmetic."""

import dataclasses
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops import _complex
from refops._float64 import float64_form
from refops._inputs import REAL, UNIT, elementwise
from refops._numerics import barrier
from refops._op import Point, op
from refops._outputs import Convention
from refops._rules import with_partials
from refops.roots import direction, hypot

_UNARY = elementwise(x=REAL, complex=True)
_BINARY = elementwise(x=REAL, y=REAL, complex=True)


@op(inputs=_BINARY, partials=lambda x, y: (1, 1), points=[Point((1, 2), 3, (1, 1)), Point((inf, -inf), nan)])
def add(x: Array, y: Array) -> Array:
    """x + y. Opposite infinities give NaN."""
    return x + y


@op(inputs=_BINARY, partials=lambda x, y: (1, -1), points=[Point((1, 1), 0, (1, -1)), Point((inf, inf), nan)])
def subtract(x: Array, y: Array) -> Array:
    """x - y. Equal infinities give NaN."""
    return x - y


@op(inputs=_BINARY, partials=lambda x, y: (y, x), points=[Point((0, 3), 0, (3, 0)), Point((inf, 0), nan)])
def multiply(x: Array, y: Array) -> Array:
    """x · y. Zero times infinity or NaN is NaN."""
    return x * y


@float64_form(lambda rough, x: jnp.where(jnp.isnan(x), nan, x))
def _kept_apart(x: Array) -> Array:
    """x. A program that has been walked has lost its barriers, but XLA does not regroup across a `where` either."""
    return x


@op(
    inputs=_BINARY,
    partials=lambda x, y: (reciprocal(y), -divide(_kept_apart(divide(x, y)), y)),  # y² would overflow first
    points=[Point((1, 0), inf), Point((0, 0), nan), Point((0, 2), 0, (0.5, 0))],
)
def divide(x: Array, y: Array) -> Array:
    """x / y. Division by zero gives an infinity, and 0 / 0 is NaN."""
    # Behind the barrier XLA cannot regroup (x / y) / y as x / y², nor multiply by a rounded 1 / y.
    return lax.div(*barrier(jnp.broadcast_arrays(x, y)))


@op(inputs=_UNARY, partials=lambda x: -1, points=[Point(0, -0.0, -1)])
def negative(x: Array) -> Array:
    """-x. The sign of zero flips too."""
    return -x


@op(inputs=_UNARY, partials=lambda x: -square(reciprocal(x)), points=[Point(0, inf), Point(-inf, -0.0, 0)])
def reciprocal(x: Array) -> Array:
    """1 / x. A zero gives the infinity of its sign."""
    return 1 / x


@op(
    inputs=dataclasses.replace(_UNARY, power=True),
    partials=lambda x: 2 * x,
    points=[Point(-0.0078125, 2.0**-14, -0.015625), Point(-inf, inf)],
)
def square(x: Array) -> Array:
    """x², for x of either sign."""
    return x * x


@with_partials(lambda x: sign(x))
def _real_abs(x: Array) -> Array:
    return jnp.abs(x)


@op(
    inputs=elementwise(x=REAL, complex=True, c99=True),
    points=[Point(0, 0, 0), Point(-0.0, 0, 0), Point(0j, 0, 0), Point(complex(inf, 0), inf, 1)],
)
def abs(x: Array) -> Array:
    """|x|, real or complex, without overflow. The gradient at zero is 0."""
    return hypot(x.real, x.imag) if jnp.iscomplexobj(x) else _real_abs(x)


@with_partials(lambda x: 0)
def _real_sign(x: Array) -> Array:
    return jnp.sign(x)


def _zero_for_nan(actual: Any, x: Any) -> Any:
    return np.isnan(x) & (actual == 0)


@op(inputs=_UNARY, points=[Point(0, 0, 0), Point(nan, nan)], conventions=[Convention("sign(nan) is 0", _zero_for_nan)])
def sign(x: Array) -> Array:
    """x / |x|, and 0 at zero. NaN stays NaN."""
    if jnp.iscomplexobj(x):
        return _complex.join(direction(x.real, x.imag), direction(x.imag, x.real))
    return _real_sign(x)


@op(
    inputs=elementwise(x=REAL, y=REAL, c99=True),
    partials=lambda x, y: (jnp.where(jnp.signbit(y), -sign(x), sign(x)), 0),
    points=[Point((2, -0.0), -2, (-1, 0)), Point((0, -1), -0.0, (0, 0))],
)
def copysign(x: Array, y: Array) -> Array:
    """|x| with the sign bit of y. The gradient at x = 0 is 0."""
    return jnp.copysign(x, y)


@op(
    inputs=elementwise(start=REAL, end=REAL, weight=UNIT, complex=True),
    partials=lambda start, end, weight: (1 - weight, weight, end - start),
    points=[Point((2.0**60, 1, 1), 1), Point((1, 3, 0), 1, (1, 0, 2))],
)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """start + weight · (end - start), exact at both ends."""
    gap = end - start
    nearer = jnp.where(weight.real < 0.5, start + weight * gap, end - (1 - weight) * gap)
    return jnp.where(jnp.isfinite(gap), nearer, (1 - weight) * start + weight * end)
