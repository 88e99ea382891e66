"""Circular and hyperbolic functions and their inverses."""

import math
from math import inf, nan, pi

import jax.numpy as jnp
from jax import Array, lax

from refops import _complex
from refops._exact import exact_form, half_turn
from refops._float64 import float64_form
from refops._inputs import REAL, SIGNED_UNIT, Arg, elementwise
from refops._numerics import LN2, NO_THIRD_ORDER, polynomial, sin_cos_pi, terms, with_sign_of
from refops._op import Point, op
from refops._product import times
from refops._rules import with_partials
from refops.arithmetic import reciprocal, square
from refops.exponentials import log1p
from refops.roots import direction, over_length, rsqrt

_ANY = elementwise(x=REAL, c99=True)
_COMPLEX = elementwise(x=REAL, complex=True, c99=True)
_BOUNDED = elementwise(x=SIGNED_UNIT, c99=True)
_ODD = Point(-0.0, -0.0, 1)
_WELL_IN_RANGE = 1e280  # of float64: a term that is too small for its range is lost in such a sum anyway
_DWARFS_ONE = 1e9  # from here on, x² ± 1 is x² to float64's last place


@exact_form(lambda x, y: y)
def _exact_near_zero(x: Array, y: Array) -> Array:
    """For y = x + O(x³). Returning x itself keeps subnormal numbers, which arithmetic on the CPU would flush."""
    return jnp.where(jnp.abs(x) < NO_THIRD_ORDER, x, y)


@op(inputs=_COMPLEX, partials=lambda x: cos(x), points=[_ODD, Point(inf, nan)])
def sin(x: Array) -> Array:
    """The sine, with exact range reduction. Infinities give NaN."""
    return _complex.sin(x) if jnp.iscomplexobj(x) else _exact_near_zero(x, jnp.sin(x))


@op(inputs=_COMPLEX, partials=lambda x: -sin(x), points=[Point(0, 1, 0), Point(inf, nan)])
def cos(x: Array) -> Array:
    """The cosine, with exact range reduction. Infinities give NaN."""
    return _complex.cos(x) if jnp.iscomplexobj(x) else jnp.cos(x)


@op(inputs=_ANY, partials=lambda x: 1 + square(tan(x)), points=[_ODD, Point(inf, nan)])
def tan(x: Array) -> Array:
    """sin x / cos x. Infinities give NaN."""
    return _exact_near_zero(x, jnp.tan(x))


@with_partials(lambda x: -2 * x)
def _one_minus_square(x: Array) -> Array:
    return (1 - x) * (1 + x)  # the product is accurate near ±1, and its own rule near 0


@op(
    inputs=_BOUNDED,
    partials=lambda x: rsqrt(_one_minus_square(x)),
    points=[_ODD, Point(1, pi / 2, inf), Point(2, nan)],
)
def asin(x: Array) -> Array:
    """The inverse sine. NaN outside [-1, 1], and infinitely steep at the ends."""
    return _exact_near_zero(x, jnp.arctan2(x, jnp.sqrt(_one_minus_square(x))))


@op(
    inputs=_BOUNDED,
    partials=lambda x: -rsqrt(_one_minus_square(x)),
    points=[Point(1, 0, -inf), Point(-1, pi), Point(2, nan)],
)
def acos(x: Array) -> Array:
    """The inverse cosine. NaN outside [-1, 1], and infinitely steep at the ends."""
    return jnp.arctan2(jnp.sqrt(_one_minus_square(x)), x)


def _by_one_division(rough: Array, x: Array, y: Array, *, of_x: bool) -> Array:
    part, squares = x if of_x else y, x * x + y * y
    return jnp.where((squares > 1 / _WELL_IN_RANGE) & (squares < _WELL_IN_RANGE), part / squares, rough)


@float64_form(_by_one_division)
def _over_squares(x: Array, y: Array, *, of_x: bool) -> Array:
    """x or y, over x² + y², also where the squares overflow or vanish."""
    return over_length(direction(x, y) if of_x else direction(y, x), x, y)


def _atan2_partials(y: Array, x: Array) -> tuple[Array, Array]:
    return _over_squares(x, y, of_x=True), -_over_squares(x, y, of_x=False)


@op(inputs=_ANY, partials=lambda x: _atan2_partials(x, jnp.ones_like(x))[0], points=[_ODD, Point(inf, pi / 2, 0)])
def atan(x: Array) -> Array:
    """The inverse tangent, ±π/2 at the infinities."""
    return _exact_near_zero(x, jnp.arctan(x))


@op(
    inputs=elementwise(y=REAL, x=REAL, c99=True),
    partials=_atan2_partials,
    points=[Point((0, 0), 0, (0, 0)), Point((-0.0, -1), -pi, (-1, 0)), Point((inf, inf), pi / 4)],
)
def atan2(y: Array, x: Array) -> Array:
    """The angle of the point (x, y), in [-π, π]. The gradient at the origin is (0, 0)."""
    return jnp.arctan2(y, x)


@op(inputs=_ANY, partials=lambda x: cosh(x), points=[_ODD, Point(89, math.sinh(89)), Point(-inf, -inf)])
@exact_form(lax.sinh)
def sinh(x: Array) -> Array:
    """(eˣ - e⁻ˣ) / 2. It overflows only where the result does, and not already where eˣ does."""
    return _complex.times_sinh(jnp.ones_like(x), x)


@op(inputs=_ANY, partials=sinh, points=[Point(0, 1, 0), Point(-89, math.cosh(89)), Point(-inf, inf)])
@exact_form(lax.cosh)
def cosh(x: Array) -> Array:
    """(eˣ + e⁻ˣ) / 2. It overflows only where the result does, and not already where eˣ does."""
    return _complex.times_cosh(jnp.ones_like(x), x)


@op(
    inputs=_ANY,
    partials=lambda x: over_length(jnp.ones_like(x), x, jnp.ones_like(x)),
    points=[_ODD, Point(-(2.0**100), -101 * LN2, 2.0**-100), Point(inf, inf, 0)],
)
@exact_form(lax.asinh)
def asinh(x: Array) -> Array:
    """ln(x + √(x² + 1)), without overflow, and without cancellation for small or negative x."""
    size = jnp.abs(x)
    moderate = log1p(size + size * size / (1 + jnp.sqrt(1 + size * size)))
    found = jnp.where(size > _DWARFS_ONE, jnp.log(size) + LN2, jnp.where(size < NO_THIRD_ORDER, size, moderate))
    return with_sign_of(x, found)


@op(
    inputs=elementwise(x=Arg(low=1), c99=True),
    partials=lambda x: times(rsqrt(x - 1), rsqrt(x + 1)),
    points=[Point(1, 0, inf), Point(0, nan), Point(2.0**100, 101 * LN2, 2.0**-100)],
)
@exact_form(lax.acosh)
def acosh(x: Array) -> Array:
    """ln(x + √(x² - 1)) without overflow. NaN below 1."""
    excess = x - 1
    moderate = jnp.log1p(excess + jnp.sqrt(excess) * jnp.sqrt(x + 1))
    return jnp.where(x > _DWARFS_ONE, jnp.log(x) + LN2, moderate)


@op(inputs=_BOUNDED, partials=lambda x: reciprocal(_one_minus_square(x)), points=[_ODD, Point(1, inf), Point(2, nan)])
@exact_form(lax.atanh)
def atanh(x: Array) -> Array:
    """ln((1 + x) / (1 - x)) / 2. Infinite at ±1 and NaN beyond."""
    size = jnp.abs(x)
    return with_sign_of(x, jnp.where(size < NO_THIRD_ORDER, size, jnp.log1p(2 * size / (1 - size)) / 2))


def _sinc_off_zero(x: Array, order: int) -> Array:
    """A derivative of sinc, from x f⁽ⁿ⁾ + n f⁽ⁿ⁻¹⁾ = (sin(πx) / π)⁽ⁿ⁾. It cancels near zero."""
    sine, cosine = sin_cos_pi(x)
    found = jnp.zeros_like(x)
    for n in range(order + 1):
        found = (half_turn() ** (n - 1) * (sine, cosine, -sine, -cosine)[n % 4] - n * found) / x
    return jnp.where(jnp.isinf(x), 0, found if order else jnp.where(sine == 0, jnp.abs(found), found))


def _exact_sinc(x: Array, *, order: int) -> Array:
    at_zero = 0 if order % 2 else (-1) ** (order // 2) * half_turn() ** order / (order + 1)
    return jnp.where(x == 0, at_zero, _sinc_off_zero(x, order))


@with_partials(lambda x, order: _sinc(x, order=order + 1))
@exact_form(_exact_sinc)
def _sinc(x: Array, *, order: int) -> Array:
    """A derivative of sinc. Near zero it is a Taylor series."""
    powers = range(order + order % 2, order + terms(x, 18, 28), 2)
    coefficients = [(-1) ** (k // 2) * pi**k / ((k + 1) * math.factorial(k - order)) for k in powers]
    near = polynomial(x * x, coefficients) * (x if order % 2 else 1)
    return jnp.where(jnp.abs(x) < 0.625, near, _sinc_off_zero(x, order))


@op(inputs=elementwise(x=REAL), points=[Point(0, 1, 0), Point(1, 0, -1), Point(inf, 0, 0)])
def sinc(x: Array) -> Array:
    """sin(πx) / (πx). Smooth through zero at every order, and 0 at the infinities."""
    return _sinc(x, order=0)
