"""Activations with kinks. At a kink the gradient is the subgradient of least norm."""

import math
from math import inf, nan

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import require
from refops._exact import exact_form, half_turn, root_of
from refops._inputs import REAL, WEIGHT, Inputs, elementwise
from refops._numerics import saturating
from refops._op import Point, op
from refops._rules import with_partials
from refops.exponentials import exp, expm1
from refops.selection import clip

_ANY = elementwise(x=REAL)
_NAN = Point(nan, nan, nan)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934, 1.6732632423543772848


@op(inputs=_ANY, partials=lambda x: x > 0, points=[Point(0, 0, 0), Point(-inf, 0, 0), _NAN])
def relu(x: Array) -> Array:
    """max(x, 0). NaN stays NaN, and the gradient at 0 is 0."""
    return jnp.where(x <= 0, 0, x)


@op(inputs=_ANY, points=[Point(0, 0, 0), Point(6, 6, 0), _NAN])
def relu6(x: Array) -> Array:
    """min(max(x, 0), 6). NaN stays NaN, and the gradient at 0 and 6 is 0."""
    return clip(relu(x), max=6)


@op(inputs=_ANY, variants=[{}, {"min_val": -0.5, "max_val": 2.0}], points=[Point(1, 1, 0), Point(-1, -1, 0), _NAN])
def hardtanh(x: Array, *, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """x limited to [min_val, max_val]. NaN stays NaN, and the gradient at a bound is 0."""
    require(min_val <= max_val, f"`min_val` ({min_val}) must not be above `max_val` ({max_val})")
    return clip(x, min=min_val, max=max_val)


def _leaky_partials(x: Array, slope: Array) -> tuple[Array, Array]:
    return jnp.where(x > 0, 1, jnp.where(x < 0, slope, clip(slope, min=0, max=1))), -relu(-x)


@with_partials(_leaky_partials)
def _leaky(x: Array, slope: Array) -> Array:
    return jnp.where(x < 0, jnp.where(slope == 0, 0, slope * x), x)


@op(
    inputs=_ANY,
    variants=[{}, {"negative_slope": 0.2}],
    absolute=True,
    points=[Point(0, 0, 0.01), Point(-inf, -inf), _NAN],
)
def leaky_relu(x: Array, *, negative_slope: float = 0.01) -> Array:
    """x above zero and negative_slope · x below. The gradient at 0 is negative_slope, limited to [0, 1]."""
    return _leaky(x, jnp.asarray(negative_slope, x.dtype))


@op(
    inputs=Inputs({"x": REAL.over("N C"), "weight": WEIGHT.over("C")}, {"N": 8, "C": 64}, batch="N", along="C"),
    absolute=True,
    points=[Point(([[0, -2]], [0.25, 0.5]), [[0, -1]], ([[0.25, 0.5]], [0, -2]))],
)
def prelu(x: Array, weight: Array) -> Array:
    """leaky_relu with a learned slope: one for all, or one for each channel on axis 1."""
    if weight.size == 1:
        return _leaky(x, weight.reshape(()))
    fits = x.ndim >= 2 and weight.shape == x.shape[1:2]
    require(fits, f"`weight` has shape {weight.shape}; it needs 1 element, or one per channel of `x` {x.shape}")
    return _leaky(x, weight.reshape(-1, *[1] * (x.ndim - 2)))


def _elu_slope(x: Array, *, alpha: float, width: float) -> Array:
    at_zero = min(max(alpha / width, 0.0), 1.0)
    return jnp.where(x > 0, 1, jnp.where(x < 0, alpha / width * saturating(exp(x / width)), at_zero))


@with_partials(_elu_slope)
def _elu(x: Array, *, alpha: float, width: float) -> Array:
    return jnp.where(x > 0, x, alpha * saturating(expm1(x / width)))


@op(
    inputs=_ANY,
    variants=[{}, {"alpha": 0.5}],
    absolute=True,
    points=[Point(0, 0, 1), Point(100, 100, 1), Point(-40, -1, math.exp(-40)), Point(-inf, -1, 0)],
)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    """x above zero and alpha · (eˣ - 1) below. The gradient at 0 is alpha, limited to [0, 1]."""
    return _elu(x, alpha=alpha, width=1.0)


@op(inputs=_ANY, variants=[{}, {"alpha": 0.5}], absolute=True, points=[Point(0, 0, 1), Point(-inf, -1, 0)])
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    """x above zero and alpha · (exp(x / alpha) - 1) below. The gradient at 0 is 1."""
    require(alpha != 0, "`alpha` must not be 0")
    return _elu(x, alpha=alpha, width=alpha)


def _exact_selu(x: Array) -> Array:
    """Its two constants are those that give a standard normal x a result with mean 0 and variance 1."""
    first, second = (lax.exp(k * k / 2) * lax.erfc(k * root_of(0.5)) / 2 for k in (1.0, 2.0))  # means of eᵏˣ · (x < 0)
    alpha = 1 / root_of(2 * half_turn()) / (0.5 - first)
    scale = lax.rsqrt(0.5 + alpha * alpha * (second - 2 * first + 0.5))
    return scale * _leaky(_elu(x, alpha=1.0, width=1.0), alpha.astype(x.dtype))


@op(inputs=_ANY, absolute=True, points=[Point(0, 0, _SELU_SCALE), Point(-inf, -_SELU_SCALE * _SELU_ALPHA, 0)])
@exact_form(_exact_selu)
def selu(x: Array) -> Array:
    """1.0507 · elu(x, alpha=1.6733), with the constants in full. The gradient at 0 is 1.0507."""
    return _SELU_SCALE * _elu(x, alpha=_SELU_ALPHA, width=1.0)


@op(inputs=_ANY, absolute=True, points=[Point(-3, 0, 0), Point(3, 1, 0), Point(0, 0.5, 1 / 6), _NAN])
def hardsigmoid(x: Array) -> Array:
    """relu6(x + 3) / 6. The gradient at ±3 is 0."""
    return (clip(x, min=-3, max=3) + 3) / 6


@op(
    inputs=_ANY,
    partials=lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) / 3)),
    absolute=True,
    points=[Point(-3, -0.0, 0), Point(3, 3, 1), Point(-inf, -0.0, 0), _NAN],
)
def hardswish(x: Array) -> Array:
    """x · hardsigmoid(x). The gradient is 0 at -3 and 1 at 3."""
    return jnp.where(x >= 3, x, clip(x, min=-3) * hardsigmoid(x))
