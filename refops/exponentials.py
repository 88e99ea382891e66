"""Exponentials, logarithms and powers."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops import _complex
from refops._exact import constant, exact_form, ln2
from refops._float64 import exp_minus_one, float64_form, log_of_one_plus
from refops._inputs import POSITIVE, REAL, Arg, elementwise
from refops._numerics import (
    LN2,
    NO_SECOND_ORDER,
    NO_THIRD_ORDER,
    TEXTBOOK,
    barrier,
    exp_to_the_last_bit,
    lifted,
    saturating,
    single_rounding_of,
    times_power_of_two,
)
from refops._op import Point, op
from refops._outputs import Convention
from refops._product import times
from refops._rules import with_partials
from refops.arithmetic import divide, reciprocal

_PAST_ANY_EXPONENT = 4096  # two to this power is infinite in every dtype, and its inverse is zero
_ln10 = constant(math.log(10), lambda: lax.log(10.0))
_ANY = elementwise(x=REAL, c99=True)
_POSITIVE = elementwise(x=POSITIVE, c99=True)
_LOG_POINTS = [Point(1, 0), Point(0, -inf), Point(-1, nan), Point(inf, inf, 0)]


@op(
    inputs=elementwise(x=REAL, complex=True, c99=True),
    partials=lambda x: exp(x),
    points=[Point(0, 1, 1), Point(-inf, 0, 0), Point(inf, inf)],
)
def exp(x: Array) -> Array:
    """eˣ. It is 0 at -inf."""
    return _complex.exp(x) if jnp.iscomplexobj(x) else exp_to_the_last_bit(x)


@op(inputs=_ANY, partials=lambda x: ln2() * exp2(x), points=[Point(10, 1024), Point(127, 2.0**127), Point(-inf, 0, 0)])
@exact_form(lambda x: lax.pow(jnp.full_like(x, 2), x))
def exp2(x: Array) -> Array:
    """2ˣ, exact at whole numbers."""
    x = jnp.clip(x, -_PAST_ANY_EXPONENT, _PAST_ANY_EXPONENT)
    whole = jnp.round(x)
    return times_power_of_two(jnp.exp((x - whole) * LN2), whole)


@op(inputs=_ANY, partials=exp, points=[Point(1e-20, 1e-20, 1), Point(-40, -1, math.exp(-40)), Point(-0.0, -0.0, 1)])
@exact_form(lax.expm1)
def expm1(x: Array) -> Array:
    """eˣ - 1, accurate near zero."""
    return jnp.where(jnp.abs(x) < NO_SECOND_ORDER, x, exp_minus_one(x))


@op(
    inputs=elementwise(x=POSITIVE, complex=True, c99=True),
    partials=reciprocal,
    points=[*_LOG_POINTS, Point(complex(-1, -0.0), complex(0, -math.pi))],
)
def log(x: Array) -> Array:
    """ln x. Negative reals give NaN; the complex cut lies along them, and the sign of zero picks the side."""
    if jnp.iscomplexobj(x):
        return _complex.log(x)
    x, shift = lifted(x)
    return jnp.log(x) + shift * LN2


@op(inputs=_POSITIVE, partials=lambda x: reciprocal(x) / ln2(), points=[*_LOG_POINTS, Point(2.0**29, 29)])
def log2(x: Array) -> Array:
    """The base-2 logarithm, exact at powers of two. It is -inf at zero and NaN below."""
    x, shift = lifted(x)
    rough = jnp.log(x) / LN2
    whole = jnp.where(jnp.isfinite(rough), jnp.round(rough), 0)
    return (whole + shift) + jnp.log(times_power_of_two(x, -whole)) / ln2()


@op(inputs=_POSITIVE, partials=lambda x: reciprocal(x) / _ln10(), points=[*_LOG_POINTS, Point(1000, 3)])
def log10(x: Array) -> Array:
    """The base-10 logarithm. It is -inf at zero and NaN below."""
    return log(x) / _ln10()


@op(
    inputs=elementwise(x=Arg(low=-1), c99=True),
    partials=lambda x: reciprocal(1 + x),
    points=[Point(1e-20, 1e-20, 1), Point(-1, -inf), Point(-2, nan), Point(-0.0, -0.0, 1)],
)
@exact_form(lax.log1p)
def log1p(x: Array) -> Array:
    """ln(1 + x), accurate near zero. It is -inf at -1 and NaN below."""
    return jnp.where(jnp.abs(x) < NO_SECOND_ORDER, x, log_of_one_plus(x))


@with_partials(lambda c, x, y: (pow(x, y), _monomial(c * y, x, y - 1), times(_monomial(c, x, y), log(x))))
def _monomial(c: Array, x: Array, y: Array) -> Array:
    """c · xʸ, also where xʸ alone overflows. It is 0 wherever c is."""
    power = pow(x, y)
    if jnp.iscomplexobj(power):
        return times(c, power)
    root = pow(jnp.abs(x), y / 2)
    return jnp.where(jnp.isinf(power), jnp.sign(power) * times(times(c, root), root), times(c, power))


def _without_lowering(rough: Array, x: Array, y: Array) -> Array:
    """The rounding of y - 1 would cost |ln x| ULP for a small y. For a huge one, it would be even where it is odd."""
    is_rounded = jnp.where(x > 0, jnp.abs(y) < 0.5, jnp.abs(y) >= 2.0**53)
    return jnp.where(is_rounded & (x != 0) & jnp.isfinite(x) & jnp.isfinite(y), divide(y * pow(x, y), x), rough)


@float64_form(_without_lowering)
def _slope_by_base(x: Array, y: Array) -> Array:
    return _monomial(y, x, y - 1)


def _pow_partials(x: Array, y: Array) -> tuple[Array, Array]:
    by_exponent = times(pow(x, y), log(x))  # a negative base has no power between the whole exponents
    return _slope_by_base(x, y), by_exponent if jnp.iscomplexobj(x) else jnp.where(x < 0, nan, by_exponent)


def _complex_nan(actual: Any, x: Any, y: Any) -> Any:
    return np.iscomplexobj(actual) & np.isnan(actual) & (np.isnan(x) | np.isnan(y))


@op(
    inputs=elementwise(x=REAL, y=REAL, complex=True, c99=True, power=True),
    partials=_pow_partials,
    conventions=[Convention("every complex NaN gives NaN, since C99 makes no exceptions for cpow", _complex_nan)],
    points=[
        Point((-0.0078125, 2), 2.0**-14, (-0.015625, nan)),
        Point((0, 0), 1, (0, -inf)),
        Point((0, 2), 0, (0, 0)),
        Point((nan, 0), 1),
        Point((1, nan), 1),
        Point((-8, 0.5), nan),
    ],
)
def pow(x: Array, y: Array) -> Array:
    """xʸ by the rules of C99: a negative base needs a whole exponent, and x⁰ and 1ʸ are 1 even for NaN."""
    x, y = barrier(jnp.broadcast_arrays(x, y))  # XLA turns a constant 0.5 into sqrt, wrong at -inf
    if not jnp.iscomplexobj(x):
        return lax.pow(x, y)
    return jnp.where((y == 0) | (x == 1), 1, jnp.where((x == 0) & (y.real > 0), 0, _complex.exp(y * _complex.log(x))))


@exact_form(lax.tanh)
def _real_tanh(x: Array) -> Array:
    shortfall = exp_minus_one(-2 * jnp.abs(x))
    return jnp.where(jnp.abs(x) < NO_THIRD_ORDER, x, jnp.sign(x) * -shortfall / (2 + shortfall))


@with_partials(lambda x: -2 * times(tanh(x), sech_squared(x)))
def sech_squared(x: Array) -> Array:
    """The slope of tanh. 1 - tanh² would cancel in the tails."""
    x = jnp.where(x.real < 0, x, -x)
    decay = exp(x) * exp(x) if jnp.iscomplexobj(x) else exp(2 * x)  # twice the imaginary part may overflow
    return saturating(4 * decay / ((1 + decay) * (1 + decay)))


@op(
    inputs=elementwise(x=REAL, complex=True, c99=True),
    partials=sech_squared,
    points=[Point(20, 1, 4 * math.exp(-40)), Point(-inf, -1, 0), Point(-0.0, -0.0, 1)],
)
def tanh(x: Array) -> Array:
    """The hyperbolic tangent. Its derivative keeps full relative accuracy in the tails."""
    return _complex.tanh(x) if jnp.iscomplexobj(x) else _real_tanh(x)


@with_partials(lambda x: sech_squared(x / 2) / 4)
@exact_form(lax.logistic)
def logistic(x: Array) -> Array:
    decay = jnp.exp(-jnp.abs(x))
    return saturating(jnp.where(x >= 0, 1, decay) / (1 + decay))


def _gap(x: Array, y: Array) -> Array:
    return jnp.where(jnp.isinf(x) & (x == y), 0, x - y)


def _share(x: Array, y: Array) -> Array:
    share = jnp.where(x == -inf, 0, logistic(_gap(x, y)))
    return share * (1 + single_rounding_of(jnp.clip(x, -1e4, 1e4))) if TEXTBOOK.value else share  # as exp(x - value)


@op(
    inputs=elementwise(x=REAL, y=REAL, maskable=True),
    partials=lambda x, y: (_share(x, y), _share(y, x)),
    absolute=True,
    points=[Point((0, 0), LN2, (0.5, 0.5)), Point((-inf, -inf), -inf, (0, 0)), Point((-inf, 2), 2, (0, 1))],
)
def logaddexp(x: Array, y: Array) -> Array:
    """ln(eˣ + eʸ) without overflow. An argument of -inf adds nothing to value or gradient."""
    return jnp.maximum(x, y) + jnp.log1p(jnp.exp(-jnp.abs(_gap(x, y))))


def _ratio(x: Array, y: Array) -> Array:
    """x / y, and 0 for 0 / 0."""
    return divide(x, jnp.where((x == 0) & (y == 0), 1, y))


@op(
    inputs=elementwise(x=REAL, y=POSITIVE),
    partials=lambda x, y: (log(y), _ratio(x, y)),
    points=[Point((0, 0), 0, (-inf, 0)), Point((0, nan), nan), Point((2, 1), 0, (0, 2))],
)
def xlogy(x: Array, y: Array) -> Array:
    """x · ln y, and 0 where x is 0 unless y is NaN."""
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log(y))


@op(
    inputs=elementwise(x=REAL, y=Arg(low=-1)),
    partials=lambda x, y: (log1p(y), _ratio(x, 1 + y)),
    points=[Point((0, -1), 0, (-inf, 0)), Point((0, nan), nan), Point((2, 1e-20), 2e-20, (1e-20, 2))],
)
def xlog1py(x: Array, y: Array) -> Array:
    """x · ln(1 + y), and 0 where x is 0 unless y is NaN."""
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * log1p(y))
