"""Ops that pick one of their arguments."""

from math import inf, nan

import jax.numpy as jnp
from jax import Array

from refops._arguments import require
from refops._inputs import MASK, REAL, elementwise
from refops._op import Point, op

_PAIR = elementwise(x=REAL, y=REAL)
_C99_PAIR = elementwise(x=REAL, y=REAL, c99=True)
_TIE = Point((1, 1), 1, (0.5, 0.5))


def _split(x: Array, y: Array, first_wins: Array) -> tuple[Array, Array]:
    share = jnp.where(x == y, 0.5, first_wins).astype(x.dtype)
    return share, 1 - share


@op(inputs=_PAIR, partials=lambda x, y: _split(x, y, x > y), points=[_TIE, Point((nan, 1), nan), Point((-0.0, 0), 0)])
def maximum(x: Array, y: Array) -> Array:
    """The larger of x and y. NaN wins, +0 beats -0, and a tie splits the gradient evenly."""
    return jnp.where(jnp.isnan(x) | (x > y) | ((x == y) & jnp.signbit(y)), x, y)


@op(
    inputs=_PAIR, partials=lambda x, y: _split(x, y, x < y), points=[_TIE, Point((1, nan), nan), Point((0, -0.0), -0.0)]
)
def minimum(x: Array, y: Array) -> Array:
    """The smaller of x and y. NaN wins, -0 beats +0, and a tie splits the gradient evenly."""
    return jnp.where(jnp.isnan(x) | (x < y) | ((x == y) & jnp.signbit(x)), x, y)


@op(
    inputs=_C99_PAIR,
    partials=lambda x, y: _split(x, y, (x > y) | jnp.isnan(y)),
    points=[_TIE, Point((nan, 1), 1, (0, 1))],
)
def fmax(x: Array, y: Array) -> Array:
    """The larger of x and y, passing over a NaN. A tie splits the gradient evenly."""
    return jnp.where(jnp.isnan(x), y, jnp.where(jnp.isnan(y), x, maximum(x, y)))


@op(
    inputs=_C99_PAIR,
    partials=lambda x, y: _split(x, y, (x < y) | jnp.isnan(y)),
    points=[_TIE, Point((1, nan), 1, (1, 0))],
)
def fmin(x: Array, y: Array) -> Array:
    """The smaller of x and y, passing over a NaN. A tie splits the gradient evenly."""
    return jnp.where(jnp.isnan(x), y, jnp.where(jnp.isnan(y), x, minimum(x, y)))


@op(
    inputs=elementwise(condition=MASK, x=REAL, y=REAL, complex=True),
    points=[Point((True, 1, nan), 1, (1, 0)), Point((False, inf, 2), 2, (0, 1))],
)
def where(condition: Array, x: Array, y: Array) -> Array:
    """x where the condition holds, else y. The other branch adds nothing, even if it is NaN."""
    return jnp.where(condition, x, y)


def _inside(x: Array, *, min: float | None, max: float | None) -> Array:
    return (True if min is None else x > min) & (jnp.ones_like(x, bool) if max is None else x < max)


@op(
    inputs=elementwise(x=REAL),
    partials=_inside,
    variants=[{"min": -0.5, "max": 2.0}, {"min": 0.0}, {"max": 0.1}, {}],
    points=[Point(x, y, g, {"min": 0, "max": 1}) for x, y, g in [(0, 0, 0), (1, 1, 0), (inf, 1, 0), (nan, nan, nan)]],
)
def clip(x: Array, *, min: float | None = None, max: float | None = None) -> Array:
    """x limited to [min, max]. NaN stays NaN, and the gradient at a bound is 0."""
    require(min == min and max == max, "`min` and `max` must not be NaN")
    require(min is None or max is None or min <= max, f"`min` ({min}) must not be above `max` ({max})")
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)
