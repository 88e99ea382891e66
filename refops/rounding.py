"""Rounding and remainders. At a jump the derivative is that of the side the value lies on."""

from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._inputs import REAL, elementwise
from refops._op import Point, op
from refops._outputs import Convention

_UNARY = elementwise(x=REAL, c99=True)
_BINARY = elementwise(x=REAL, y=REAL)


@op(inputs=_UNARY, partials=lambda x: 0, points=[Point(-0.5, -1, 0), Point(-0.0, -0.0, 0), Point(inf, inf)])
def floor(x: Array) -> Array:
    """The largest whole number that is not above x. The gradient is 0."""
    return jnp.floor(x)


@op(inputs=_UNARY, partials=lambda x: 0, points=[Point(-0.5, -0.0, 0), Point(1, 1, 0), Point(-inf, -inf)])
def ceil(x: Array) -> Array:
    """The smallest whole number that is not below x. The gradient is 0."""
    return jnp.ceil(x)


@op(inputs=_UNARY, partials=lambda x: 0, points=[Point(-0.5, -0.0, 0), Point(1.5, 1, 0), Point(2.0**40, 2.0**40)])
def trunc(x: Array) -> Array:
    """x rounded towards zero. The gradient is 0."""
    return jnp.trunc(x)


def _away_from_zero(actual: Any, x: Any) -> Any:
    return (np.abs(x - np.trunc(x)) == 0.5) & (actual == x + np.copysign(0.5, x))


@op(
    inputs=_UNARY,
    partials=lambda x: 0,
    points=[Point(2.5, 2, 0), Point(3.5, 4, 0), Point(-0.5, -0.0, 0), Point(2.0**23 + 1, 2.0**23 + 1)],
    conventions=[Convention("halves are rounded away from zero", _away_from_zero)],
)
def round(x: Array) -> Array:
    """The nearest whole number, halves going to the even one. The gradient is 0."""
    return jnp.round(x)


def _rem(x: Array, y: Array) -> Array:
    return lax.rem(*jnp.broadcast_arrays(x, y))


def _whole_quotient(x: Array, y: Array) -> Array:
    """trunc(x / y) of the exact quotient: the rounded one can land on a whole number that the exact one is short of."""
    return lax.stop_gradient(jnp.round((x - _rem(x, y)) / y))


def _wraps(rest: Array, y: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (y < 0))


@op(
    inputs=elementwise(x=REAL, y=REAL, c99=True),
    partials=lambda x, y: (1, -_whole_quotient(x, y)),
    points=[Point((-7, 2), -1, (1, 3)), Point((1, 0), nan), Point((3, inf), 3), Point((-4, 2), -0.0)],
)
def fmod(x: Array, y: Array) -> Array:
    """x - y · trunc(x / y), exactly. It has the sign of x."""
    return _rem(x, y)


@op(
    inputs=_BINARY,
    partials=lambda x, y: (1, -floor_divide(x, y)),
    points=[Point((-7, 2), 1, (1, 4)), Point((1, 0), nan), Point((4, -2), -0.0)],
)
def remainder(x: Array, y: Array) -> Array:
    """x - y · floor(x / y), as Python's %. It has the sign of y."""
    rest = _rem(x, y)
    return jnp.copysign(jnp.where(_wraps(rest, y), rest + y, rest), y)


@op(
    inputs=_BINARY,
    partials=lambda x, y: (0, 0),
    points=[Point((1, 0.1), 9, (0, 0)), Point((-7, 2), -4, (0, 0)), Point((1, 0), inf), Point((-1, inf), -1)],
)
def floor_divide(x: Array, y: Array) -> Array:
    """floor of the exact x / y, as Python's //. The gradient is 0."""
    quotient = _whole_quotient(x, y) - _wraps(_rem(x, y), y)
    negative = jnp.signbit(x) != jnp.signbit(y)
    return jnp.where(y == 0, x / y, jnp.where(negative, -jnp.abs(quotient), jnp.abs(quotient)))
