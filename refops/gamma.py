"""The logarithm of the gamma function and its derivatives."""

import math
from math import inf, nan, pi

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._exact import exact_form, half_turn
from refops._float64 import float64_form, log_of_one_plus, multiple_of
from refops._inputs import REAL, elementwise
from refops._numerics import NO_SECOND_ORDER, polynomial, sin_cos_pi, terms
from refops._op import Point, op
from refops._rules import with_partials

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}

_ROOT, _DIGAMMA_AT_ROOT = 1.4616321449683622, -9.241265521729427e-17  # the float64 nearest to digamma's positive zero


def _zeta(s: int, first: float) -> float:
    """The sum of k⁻ˢ for k from `first` up: 18 terms, and the rest by Euler and Maclaurin."""
    end = first + 18.0
    rest = [b * math.perm(s + j - 2, j - 1) / math.factorial(j) * end ** (1 - s - j) for j, b in _BERNOULLI.items()]
    return math.fsum([*((first + k) ** -s for k in range(18)), end ** (1 - s) / (s - 1), end**-s / 2, *rest])


# lgamma(2 + z) / z. For |z| ≤ 1/2 the terms shrink fourfold.
_AROUND_TWO = [1 - np.euler_gamma, *((-1) ** k * _zeta(k, 2) / k for k in range(2, 28))]
# lgamma(3/2 + z), which begins with ln(√π / 2) and ψ(3/2). For |z| ≤ 1/4 the terms shrink sixfold.
_AROUND_THE_LEAST = [-0.12078223763524522, 0.03648997397857652, *((-1) ** k * _zeta(k, 1.5) / k for k in range(2, 22))]


def _asymptotic_from(x: Array) -> int:
    """Where the Bernoulli series reach the last place."""
    return terms(x, 5, 10)


def _near_its_minimum(rough: Array, x: Array) -> Array:
    """Halfway between 1 and 2, the series around either cancels."""
    return jnp.where(jnp.abs(x - 1.5) < 0.25, polynomial(x - 1.5, _AROUND_THE_LEAST), rough)


@float64_form(_near_its_minimum)
def _lgamma_positive(x: Array) -> Array:
    whole = jnp.round(jnp.minimum(x, _asymptotic_from(x)))
    z = x - whole  # exact, so the zeros at 1 and 2 keep their relative accuracy
    factors = jnp.ones_like(x)
    for k in range(2, _asymptotic_from(x)):
        factors = jnp.where(whole > k, factors * (z + k), factors)
    below_two = jnp.where(whole < 2, log_of_one_plus(z), 0) + jnp.where(whole < 1, jnp.log(x), 0)
    small = z * polynomial(z, _AROUND_TWO[: terms(x, 12, 27)]) + jnp.log(factors) - below_two
    series = polynomial(1 / (x * x), [b / (j * (j - 1)) for j, b in _BERNOULLI.items()]) / x
    stirling = (x - 0.5) * (jnp.log(x) - 1) + (math.log(2 * pi) - 1) / 2 + series
    return jnp.where(x < _asymptotic_from(x), small, stirling)


def _digamma_from_its_root(rough: Array, x: Array, *, order: int) -> Array:
    """ψ(x) - ψ(root), term by term. All the differences have the sign of x - root, so nothing cancels."""
    if order:
        return rough
    shift, away = _asymptotic_from(x), x - _ROOT
    inverse, at_root = 1 / (x + shift), 1 / (_ROOT + shift)
    # Far out, ψ(y) is ln y less this polynomial in 1 / y.
    series = np.polynomial.Polynomial([0, 0.5, *(_BERNOULLI.get(j, 0) / j for j in range(2, max(_BERNOULLI) + 1))])
    quotient = series // np.polynomial.Polynomial([-at_root, 1])
    slope = polynomial(inverse, quotient.coef.astype(float).tolist()) * inverse * at_root
    steps = sum((1 / (_ROOT + k) / (x + k) for k in reversed(range(shift))), slope)
    return jnp.where(x < shift, away * steps + log_of_one_plus(away * at_root) + _DIGAMMA_AT_ROOT, rough)


@float64_form(_digamma_from_its_root)
@exact_form(lambda x, order: jnp.where(x == inf, 0, lax.polygamma(float(order), x)) if order else lax.digamma(x))
def _polygamma_positive(x: Array, *, order: int) -> Array:
    shift = _asymptotic_from(x) + order
    inverse = 1 / (x + shift)
    steps = sum((1 / (x + k)) ** (order + 1) for k in reversed(range(shift))) + inverse ** (order + 1) / 2
    coefficients = [b * math.factorial(j + order - 1) / math.factorial(j) for j, b in _BERNOULLI.items()]
    rest = math.factorial(order) * steps + inverse ** (order + 2) * polynomial(inverse * inverse, coefficients)
    if order == 0:
        return jnp.log(x + shift) - rest
    return (-1) ** (order + 1) * (math.factorial(order - 1) * inverse**order + rest)


@with_partials(lambda x, order: _polygamma(x, order=order + 1))
def _polygamma(x: Array, *, order: int) -> Array:
    """Below -1/2 by reflection. Each derivative of cot is a polynomial in cot."""
    in_cot = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        in_cot = in_cot.deriv() * np.polynomial.Polynomial([-1, 0, -1])
    coefficients = [whole * half_turn() ** (order + 1) for whole in in_cot.coef.astype(float).tolist()]
    sine, cosine = sin_cos_pi(x)
    direct = _polygamma_positive(jnp.where(x < -0.5, 1 - x, x), order=order)
    reflected = (-1) ** order * direct - polynomial(cosine / sine, coefficients)
    at_pole = inf if order % 2 else nan
    value = jnp.where(x < -0.5, jnp.where(sine == 0, at_pole, reflected), direct)
    return jnp.where(x == 0, (-1) ** (order + 1) / x ** (order + 1), value)


@op(inputs=elementwise(x=REAL), points=[Point(1, -np.euler_gamma, pi**2 / 6), Point(0, -inf), Point(-1, nan)])
def digamma(x: Array) -> Array:
    """ψ(x), the derivative of lgamma. It is -inf at +0 and NaN at the negative whole numbers."""
    return _polygamma(x, order=0)


def _between_its_first_zeros(rough: Array, x: Array) -> Array:
    """From -2.75 to -2.46 lgamma is small and flat, and the terms of the reflection cancel.

    There |Γ(x)| is Γ(x + 4) over the product of x, ..., x + 3. For the leading bits of x, that product is exact.
    """
    leading = multiple_of(2.0**-10, x)
    product, rest = jnp.ones_like(x), jnp.zeros_like(x)
    for k in range(4):
        product, rest = product * (leading + k), rest * (x + k) + product * (x - leading)
    better = polynomial(x + 2.5, _AROUND_THE_LEAST) - log_of_one_plus(rest / product) - jnp.log(-product)
    return jnp.where((x > -2.75) & (x < -2.5), better, rough)


def _is_pole(x: Array) -> Array:
    return jnp.isinf(x) | ((x <= 0) & (x == jnp.floor(x)))


@op(
    inputs=elementwise(x=REAL, c99=True),
    partials=digamma,
    points=[Point(1, 0, -np.euler_gamma), Point(2, 0), Point(0, inf), Point(-3, inf), Point(-inf, inf)],
)
@float64_form(_between_its_first_zeros)
@exact_form(lambda x: jnp.where(_is_pole(x), inf, lax.lgamma(x)))
def lgamma(x: Array) -> Array:
    """ln |Γ(x)|, accurate near its zeros at 1 and 2. It is +inf at the poles and at both infinities."""
    size = jnp.abs(x)
    positive = _lgamma_positive(size)
    reflected = -jnp.log(jnp.abs(sin_cos_pi(x)[0]) / pi) - jnp.log(size) - positive
    return jnp.where(_is_pole(x), inf, jnp.where(x < -NO_SECOND_ORDER, reflected, positive))
