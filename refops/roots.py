"""Roots."""

from math import inf, nan

import jax.numpy as jnp
from jax import Array, lax

from refops import _complex
from refops._exact import exact_form, unrounded
from refops._inputs import POSITIVE, REAL, elementwise
from refops._numerics import barrier, lifted, times_power_of_two
from refops._op import Point, op
from refops._product import times
from refops._rules import with_partials


@with_partials(lambda x: times(-0.5 / x, _inverse_root(x)))
def _inverse_root(x: Array) -> Array:
    return 1 / barrier(sqrt(x))  # or XLA substitutes its approximate rsqrt


@op(
    inputs=elementwise(x=POSITIVE, complex=True, c99=True),
    partials=lambda x: 0.5 * _inverse_root(x),
    points=[Point(0, 0, inf), Point(-0.0, -0.0), Point(-1, nan), Point(complex(-4, -0.0), complex(0, -2))],
)
def sqrt(x: Array) -> Array:
    """√x. Negative reals give NaN; the complex cut lies along them, and the sign of zero picks the side."""
    if jnp.iscomplexobj(x):
        return _complex.sqrt(x)
    x, shift = lifted(x)
    return times_power_of_two(jnp.sqrt(x), shift / 2)


@op(inputs=elementwise(x=POSITIVE, c99=True), points=[Point(0, inf), Point(inf, 0, 0), Point(4, 0.5, -0.0625)])
def rsqrt(x: Array) -> Array:
    """1 / √x. Infinite at zero, NaN below."""
    return _inverse_root(x)


@with_partials(lambda x: times(unrounded(-2) / 3 / x, _cbrt_slope(x)))
def _cbrt_slope(x: Array) -> Array:
    return 1 / (3 * cbrt(x) ** 2)


@op(inputs=elementwise(x=REAL, c99=True), partials=_cbrt_slope, points=[Point(-8, -2, 1 / 12), Point(0, 0, inf)])
@exact_form(lax.cbrt)
def cbrt(x: Array) -> Array:
    """The real cube root, negative for negative x."""
    x, shift = lifted(x)
    rough = jnp.cbrt(x)  # may be a power with a rounded 1/3; one Newton step mends that
    root = jnp.where((x == 0) | jnp.isinf(x), x, rough + (x / (rough * rough) - rough) / 3)
    return times_power_of_two(root, jnp.round(shift / 3))


def over_length(numerator: Array, x: Array, y: Array) -> Array:
    """numerator / hypot(x, y), and 0 at the origin."""
    return times(numerator, _inverse_length(x, y))


def _inverse_length_partials(x: Array, y: Array) -> tuple[Array, Array]:
    inverse = _inverse_length(x, y)
    return times(-times(direction(x, y), inverse), inverse), times(-times(direction(y, x), inverse), inverse)


@with_partials(_inverse_length_partials)
def _inverse_length(x: Array, y: Array) -> Array:
    length = _complex.modulus(x, y)
    return jnp.where(length == 0, 0, 1 / length)


def _direction_partials(x: Array, y: Array) -> tuple[Array, Array]:
    across = over_length(direction(y, x), x, y)  # 1 - (x/h)² would cancel
    return direction(y, x) * across, -direction(x, y) * across


@with_partials(_direction_partials)
def direction(x: Array, y: Array) -> Array:
    """x / hypot(x, y): 0 at the origin, and the limit at infinity."""
    unbounded = jnp.isinf(x) | jnp.isinf(y)
    x, y = (jnp.where(unbounded, jnp.where(jnp.isinf(v), jnp.sign(v), 0), v) for v in (x, y))
    scale = jnp.where(jnp.maximum(jnp.abs(x), jnp.abs(y)) > 1e30, 0.125, 1).astype(x.dtype)  # the length may overflow
    length = _complex.modulus(x * scale, y * scale)
    return x * scale / jnp.where(length == 0, 1, length)


@op(
    inputs=elementwise(x=REAL, y=REAL, c99=True),
    partials=lambda x, y: (direction(x, y), direction(y, x)),
    points=[
        Point((0, 0), 0, (0, 0)),
        Point((inf, nan), inf),
        Point((3 * 2.0**100, 2.0**102), 5 * 2.0**100, (0.6, 0.8)),
    ],
)
def hypot(x: Array, y: Array) -> Array:
    """√(x² + y²) without overflow. The gradient at the origin is (0, 0). An infinity gives inf, even beside NaN."""
    return _complex.modulus(x, y)
