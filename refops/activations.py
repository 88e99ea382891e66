"""Smooth activations, and the gated units built from them."""

import math
from math import inf
from typing import Any

import jax.numpy as jnp
from jax import Array

from refops._arguments import axis_of, require
from refops._exact import exact_form, half_turn, root_of, unrounded
from refops._float64 import float64_form
from refops._inputs import REAL, elementwise, rows
from refops._numerics import LN2, saturating
from refops._op import Point, op
from refops._product import times
from refops.arithmetic import abs, multiply, reciprocal, square
from refops.exponentials import logistic, sech_squared, tanh
from refops.special import ndtr, normal_density

_ANY = elementwise(x=REAL)
_SATURATION = 1000  # past this size every gate is 0 or 1 to the last place. Stopping there avoids inf · 0.
_GATE_POINTS = [Point(-inf, -0.0, 0), Point(inf, inf, 1)]


@exact_form(lambda x: jnp.where(jnp.isinf(x), jnp.sign(x) * _SATURATION, x))
def _saturated(x: Array) -> Array:
    return jnp.where(x < -_SATURATION, -_SATURATION, jnp.where(x > _SATURATION, _SATURATION, x))


@exact_form(lambda x, gate: jnp.where(x == -inf, -0.0, x * gate))
def _gated(x: Array, gate: Array) -> Array:
    return jnp.where(x < -_SATURATION, -_SATURATION, x) * gate


@op(inputs=_ANY, absolute=True, points=[Point(0, 0.5, 0.25), Point(40, 1, math.exp(-40)), Point(-inf, 0, 0)])
def sigmoid(x: Array) -> Array:
    """1 / (1 + e⁻ˣ). Value and derivative keep their relative accuracy in the tails."""
    return logistic(x)


@op(
    inputs=_ANY,
    partials=lambda x, beta: logistic(beta * x),
    variants=[{}, {"beta": 2.0}],
    absolute=True,
    points=[Point(0, LN2, 0.5), Point(100, 100, 1), Point(-inf, 0, 0)],
)
def softplus(x: Array, *, beta: float = 1.0) -> Array:
    """ln(1 + exp(beta · x)) / beta without overflow. It is smooth at zero."""
    require(beta > 0, f"`beta` must be positive, not {beta}")
    return jnp.where(x > 0, x, 0) + saturating(jnp.log1p(jnp.exp(-beta * jnp.abs(x)))) / beta


@op(inputs=_ANY, absolute=True, points=[Point(0, -LN2, 0.5), Point(-100, -100, 1), Point(inf, -0.0, 0)])
def log_sigmoid(x: Array) -> Array:
    """ln sigmoid(x) = -softplus(-x). It is smooth at zero."""
    return -softplus(-x)


@op(
    inputs=_ANY,
    partials=lambda x: logistic(x) + times(x, sech_squared(x / 2) / 4),
    absolute=True,
    points=[Point(0, 0, 0.5), *_GATE_POINTS],
)
def silu(x: Array) -> Array:
    """x · sigmoid(x). It is -0 at -inf."""
    return _gated(x, logistic(x))


def _cubic() -> Any:
    return unrounded(44715) / 1_000_000


def _steepness() -> Any:
    return 2 * root_of(2 / half_turn())


def _gelu_logit(x: Array) -> Array:
    return _steepness() * x * (1 + _cubic() * x * x)  # (1 + tanh u) / 2 cancels; sigmoid(2u) does not


def _finite_gelu_slope(x: Array, approximate: bool) -> Array:
    if not approximate:
        return ndtr(x) + x * normal_density(x)
    z = _gelu_logit(x)
    return logistic(z) + sech_squared(z / 2) / 4 * (_steepness() * x * (1 + 3 * _cubic() * x * x))


@exact_form(lambda x, approximate: jnp.where(jnp.isinf(x), x > 0, _finite_gelu_slope(_saturated(x), approximate)))
def _gelu_slope(x: Array, *, approximate: bool) -> Array:
    return _finite_gelu_slope(_saturated(x), approximate)


@op(
    inputs=_ANY,
    partials=_gelu_slope,
    variants=[{}, {"approximate": True}],
    absolute=True,
    points=[Point(0, 0, 0.5), *_GATE_POINTS],
)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """x · Φ(x), or if `approximate` x · (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2. It is -0 at -inf."""
    return _gated(x, logistic(_gelu_logit(_saturated(x))) if approximate else ndtr(x))


def _as_one_fraction(rough: Array, x: Array) -> Array:
    """Below zero the two terms of the slope cancel. Here only x + 1 does, which is exact."""
    power = jnp.exp(x)
    above = 4 * (x + 1) + power * (4 * x + 6 + power * (4 + power))
    below = 4 + power * (8 + power * (8 + power * (4 + power)))
    return jnp.where((x < 0) & (x > -_SATURATION), power * above / below, rough)


@float64_form(_as_one_fraction)
def _mish_slope(x: Array) -> Array:
    return tanh(softplus(x)) + times(x, sech_squared(softplus(x)) * logistic(x))


@op(
    inputs=_ANY,
    partials=_mish_slope,
    absolute=True,
    points=[Point(0, 0, 0.6), *_GATE_POINTS],
)
def mish(x: Array) -> Array:
    """x · tanh(softplus(x)). It is -0 at -inf."""
    return _gated(x, tanh(softplus(x)))


@op(
    inputs=_ANY,
    partials=lambda x: square(reciprocal(1 + abs(x))),
    absolute=True,
    points=[Point(0, 0, 1), Point(-inf, -1, 0)],
)
@exact_form(lambda x: jnp.where(jnp.isinf(x), jnp.sign(x), x / (1 + jnp.abs(x))))
def softsign(x: Array) -> Array:
    """x / (1 + |x|), and ±1 at the infinities."""
    return jnp.where(jnp.abs(x) > 1e17, jnp.sign(x), x / (1 + jnp.abs(x)))


def _even(sizes: dict[str, int], params: object) -> dict[str, int]:
    return {name: size + size % 2 for name, size in sizes.items()}


@op(
    inputs=rows(fit=_even),
    variants=[{}, {"axis": 0}],
    absolute=True,
    points=[Point([3, 0], [1.5], [0.5, 0.75])],
)
def glu(x: Array, *, axis: int = -1) -> Array:
    """a · sigmoid(b), where a and b are the first and second half of x along `axis`."""
    require(x.shape[axis_of(x, axis)] % 2 == 0, f"`x` has shape {x.shape}; axis {axis} must have an even length")
    first, second = jnp.split(x, 2, axis)
    return multiply(first, logistic(second))


@op(inputs=elementwise(gate=REAL, up=REAL), absolute=True, points=[Point((0, 2), 0, (1, 0)), Point((-inf, 2), -0.0)])
def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) · up. The halves are separate arrays, since libraries pack them in either order."""
    return multiply(silu(gate), up)


@op(
    inputs=elementwise(gate=REAL, up=REAL),
    variants=[{}, {"approximate": True}],
    absolute=True,
    points=[Point((0, 2), 0, (1, 0)), Point((-inf, 2), -0.0)],
)
def geglu(gate: Array, up: Array, *, approximate: bool = False) -> Array:
    """gelu(gate) · up. The halves are separate arrays, since libraries pack them in either order."""
    return multiply(gelu(gate, approximate=approximate), up)
