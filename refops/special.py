"""The error function and its relatives, logit and entropy."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import require
from refops._exact import exact_form, half_turn, root_of
from refops._float64 import bell, float64_form, is_refined, log_of_one_plus, scaled_tail, tail
from refops._inputs import POSITIVE, REAL, SIGNED_UNIT, UNIT, elementwise
from refops._numerics import LN2, NO_THIRD_ORDER, saturating, with_sign_of
from refops._op import Point, op
from refops._product import times
from refops._rules import with_partials
from refops.arithmetic import reciprocal, square
from refops.exponentials import exp, log
from refops.selection import clip

_TAIL_FROM = 0.5  # below this, erfc is 1 - erf with little to cancel


def _erf_slope() -> Any:
    """At zero."""
    return 2 / root_of(half_turn())


def _density() -> Any:
    """Of the standard normal distribution, at zero."""
    return 1 / root_of(2 * half_turn())


@with_partials(lambda x, rate: times(-2 * rate * x, _bell(x, rate=rate)))
@float64_form(lambda rough, x, rate: bell(x, rate))
def _bell(x: Array, *, rate: float) -> Array:
    return jnp.exp(-rate * x * x)


@float64_form(lambda rough, x: bell(x, 0.5, _density()))
def normal_density(x: Array) -> Array:
    return _density() * _bell(x, rate=0.5)


@op(
    inputs=elementwise(x=REAL, c99=True),
    partials=lambda x: _erf_slope() * _bell(x, rate=1.0),
    points=[Point(-0.0, -0.0, _erf_slope()), Point(inf, 1, 0)],
)
@exact_form(lax.erf)
def erf(x: Array) -> Array:
    """2/√π times the integral of exp(-t²) from 0 to x. It is ±1 at the infinities."""
    return jnp.where(jnp.abs(x) < NO_THIRD_ORDER, _erf_slope() * x, lax.erf(x))


@op(
    inputs=elementwise(x=REAL, c99=True),
    partials=lambda x: -_erf_slope() * _bell(x, rate=1.0),
    points=[Point(8, math.erfc(8)), Point(-inf, 2, 0), Point(inf, 0, 0)],
)
@float64_form(lambda rough, x: jnp.where(x < _TAIL_FROM, rough, tail(x, 1.0)))
def erfc(x: Array) -> Array:
    """1 - erf(x), accurate in the upper tail."""
    return lax.erfc(x)


def _from_the_tail(rough: Array, x: Array) -> Array:
    """exp(y²) would magnify the rounding of y = erfinv(x). But erfc(|y|) is known exactly: it is 1 - |x|."""
    size = jnp.abs(x)
    return jnp.where((size > 0.5) & (size < 1), scaled_tail(jnp.abs(erfinv(x)), 1.0) / (1 - size) / _erf_slope(), rough)


@float64_form(_from_the_tail)
def _erfinv_slope(x: Array) -> Array:
    return exp(square(erfinv(x))) / _erf_slope()


@op(
    inputs=elementwise(x=SIGNED_UNIT),
    partials=_erfinv_slope,
    points=[Point(0, 0, 1 / _erf_slope()), Point(1, inf), Point(2, nan)],
)
@exact_form(lambda x: with_sign_of(x, lax.erf_inv(jnp.abs(x))))
def erfinv(x: Array) -> Array:
    """The inverse of erf. Infinite at ±1 and NaN beyond."""
    size = jnp.abs(x)
    y = lax.erf_inv(size)
    for upper in (lax.erfc, erfc):  # Newton steps; near 1 the residual goes through erfc, where 1 - size is exact
        residual = jnp.where(size < 0.5, lax.erf(y) - size, (1 - size) - upper(y))
        y = y - residual * jnp.exp(y * y) / _erf_slope()
    return with_sign_of(x, jnp.where(size == 1, inf, jnp.where(size < NO_THIRD_ORDER, size / _erf_slope(), y)))


@op(
    inputs=elementwise(x=REAL),
    partials=normal_density,
    absolute=True,
    tails=True,
    points=[Point(0, 0.5, _density()), Point(-2, math.erfc(2**0.5) / 2), Point(-inf, 0, 0)],
)
@float64_form(lambda rough, x: jnp.where(-x < _TAIL_FROM, rough, tail(-x, 0.5) / 2))
def ndtr(x: Array) -> Array:
    """Φ(x), the standard normal distribution function, accurate in the lower tail."""
    return saturating(lax.erfc(x * -root_of(0.5)) / 2)


def _tail_from(x: Array) -> float:
    """Where the continued fraction reaches the last place."""
    return -3.0 if x.dtype == "float64" else -1.5


def _tail_excess(x: Array) -> Array:
    """x + φ(x)/Φ(x) in the lower tail, by Laplace's continued fraction. The sum itself would cancel."""
    depth = -jnp.minimum(x, _tail_from(x))
    fraction = jnp.zeros_like(x)
    for k in range(52 if is_refined(x) else 40, 0, -1):
        fraction = k / (depth + fraction)
    return fraction


@with_partials(lambda x: 1 - times(_hazard(x), _excess(x)))
@exact_form(lambda x: jnp.where(x == -inf, 0, x + _hazard(x)))
def _excess(x: Array) -> Array:
    return jnp.where(x < _tail_from(x), _tail_excess(x), x + normal_density(x) / ndtr(x))


@exact_form(lambda x: jnp.where(x == -inf, -1, -times(_hazard(x), _excess(x))))
def _hazard_slope(x: Array) -> Array:
    x = jnp.where(x < -1e9, -1e9, x)  # the slope is -1 to the last place from here on
    return -times(_hazard(x), _excess(x))


@with_partials(_hazard_slope)
@exact_form(lambda x: jnp.where(x == -inf, inf, normal_density(x) / ndtr(x)))
def _hazard(x: Array) -> Array:
    return jnp.where(x < _tail_from(x), _tail_excess(x) - x, normal_density(x) / ndtr(x))


def _log_of_ndtr(x: Array) -> Array:
    return jnp.where(x < 0, jnp.log(ndtr(x)), log_of_one_plus(-ndtr(-x)))


@op(
    inputs=elementwise(x=REAL),
    partials=_hazard,
    absolute=True,
    tails=True,
    points=[Point(0, -LN2, 2 * _density()), Point(-1e10, -5e19, 1e10), Point(inf, -0.0, 0), Point(-inf, -inf)],
)
@exact_form(_log_of_ndtr)
def log_ndtr(x: Array) -> Array:
    """ln Φ(x), accurate in both tails."""
    far = -(x / 2) * x - jnp.log(_hazard(x)) + math.log(_density())
    return jnp.where(x < _tail_from(x), far, _log_of_ndtr(x))


@with_partials(lambda x: reciprocal(x * (1 - x)))
def _logit(x: Array) -> Array:
    return jnp.where(x < 0.25, jnp.log(x / (1 - x)), log_of_one_plus((2 * x - 1) / (1 - x)))


@op(
    inputs=elementwise(x=UNIT),
    variants=[{}, {"eps": 0.125}],
    points=[Point(0.5, 0, 4), Point(0, -inf), Point(1, inf), Point(2, nan)],
)
def logit(x: Array, *, eps: float | None = None) -> Array:
    """ln(x / (1 - x)), accurate near 1/2. NaN outside [0, 1], unless `eps` first clips x to [eps, 1 - eps]."""
    require(eps is None or 0 <= eps <= 0.5, f"`eps` must lie in [0, 0.5], not {eps}")
    return _logit(x if eps is None else clip(x, min=eps, max=1 - eps))


@op(
    inputs=elementwise(x=POSITIVE),
    partials=lambda x: -1 - log(x),
    points=[Point(0, 0, inf), Point(1, -0.0, -1), Point(-1, -inf)],
)
def entr(x: Array) -> Array:
    """-x ln x: 0 at zero and -inf below."""
    return jnp.where(x < 0, -inf, jnp.where(x == 0, 0, -x * jnp.log(x)))
