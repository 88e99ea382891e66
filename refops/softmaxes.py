"""Softmax and its logarithms. An element of -inf is masked: it adds exactly zero to value and gradient."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import Axis, axes_of, require
from refops._inputs import rows
from refops._numerics import LN2, TEXTBOOK, rounding_of, single_rounding_of
from refops._op import Point, op
from refops._outputs import Convention
from refops._product import times
from refops._rules import with_jvp
from refops.exponentials import tanh
from refops.reductions import AXES, drop
from refops.scans import ONE_AXIS

Axes = tuple[int, ...]


def capped(scores: Array, softcap: float | None) -> Array:
    """Libraries write None or 0 for no cap."""
    if not softcap:
        return scores
    require(softcap > 0, f"`softcap` must be positive, or None, not {softcap}")
    return softcap * tanh(scores / softcap)


def _shifted(x: Array, axes: Axes) -> tuple[Array, Array]:
    """x minus its maximum, and that maximum. Infinite maxima give their limits, not inf - inf."""
    peak = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-inf)
    return jnp.where(x == -inf, x, jnp.where((x == inf) & (peak == inf), 0, x - peak)), peak


def unnormalised(x: Array, axes: Axes) -> tuple[Array, Array]:
    """The numerators and denominators of softmax. A fully masked row gives 0 / 1."""
    shifted, peak = _shifted(x, axes)
    powers = jnp.exp(shifted)
    total = jnp.sum(powers, axes, keepdims=True)
    if TEXTBOOK.value:  # backward passes rebuild the weights as exp(x - logsumexp)
        total = total * jnp.exp(jnp.clip(single_rounding_of(peak), -1, 1))
    return powers, jnp.where(total == 0, 1, total)


def _log_total(shifted: Array, axes: Axes) -> Array:
    if TEXTBOOK.value:
        return jnp.log(jnp.sum(jnp.exp(shifted), axes, keepdims=True))
    top = shifted == 0  # its term is exactly 1, which would swallow the small ones
    others = jnp.sum(jnp.where(top, 0, jnp.exp(shifted)), axes, keepdims=True)
    return jnp.log1p(others + (jnp.sum(top, axes, keepdims=True, dtype=shifted.dtype) - 1))


def _deviation(weights: Array, t: Array, axes: Axes) -> Array:
    """t minus its weighted mean. Measuring from a dominant element's t avoids the cancellation in 1 - weight."""
    if not TEXTBOOK.value:
        t = t - jnp.sum(jnp.where(lax.stop_gradient(weights) > 0.75, t, 0), axes, keepdims=True)
    return t - jnp.sum(times(weights, t), axes, keepdims=True)


@with_jvp(lambda x, value, t, axes: times(value, _deviation(value, t, axes)))
def weights_of(x: Array, *, axes: Axes) -> Array:
    """Softmax, with zeros for a row that is fully masked."""
    powers, total = unnormalised(x, axes)
    return powers / total


def _fully_masked(actual: Any, x: Any, *, axis: Axis) -> Any:
    return np.broadcast_to((x == -inf).all(axis, keepdims=True), actual.shape)


_UNDEFINED = Convention("a row with every element masked has no softmax", _fully_masked)


@op(
    inputs=rows(maskable=True),
    variants=ONE_AXIS,
    conventions=[_UNDEFINED],
    points=[Point([1000, 1000, -inf], [0.5, 0.5, 0]), Point([inf, 0], [1, 0]), Point([-inf, -inf], [nan, nan])],
)
def softmax(x: Array, *, axis: Axis = -1) -> Array:
    """eˣ / Σ eˣ along `axis`, without overflow. A row that is all -inf gives NaN."""
    axes = axes_of(x, axis)
    return jnp.where((x == -inf).all(axes, keepdims=True), nan, weights_of(x, axes=axes))


def _weights_from_logarithms(x: Array, axes: Axes) -> Array:
    """A function that returns a logarithm of the total may keep that in its own dtype for the backward pass."""
    weights = weights_of(x, axes=axes)
    return weights * jnp.exp(jnp.clip(rounding_of(_shifted(x, axes)[1]), -1, 1)) if TEXTBOOK.value else weights


@with_jvp(lambda x, value, t, axes: jnp.where(x == -inf, 0, _deviation(_weights_from_logarithms(x, axes), t, axes)))
def _log_softmax(x: Array, *, axes: Axes) -> Array:
    shifted, peak = _shifted(x, axes)
    return shifted - (_log_total(shifted, axes) + (rounding_of(peak) if TEXTBOOK.value else 0))


@op(
    inputs=rows(maskable=True),
    variants=ONE_AXIS,
    absolute=True,
    conventions=[_UNDEFINED],
    points=[Point([0, -40], [-math.exp(-40), -40]), Point([0, -inf], [0, -inf], [0, 0]), Point([-inf], [nan])],
)
def log_softmax(x: Array, *, axis: Axis = -1) -> Array:
    """x - logsumexp(x) along `axis`, accurate under a large mean. A row that is all -inf gives NaN."""
    return _log_softmax(x, axes=axes_of(x, axis))


@with_jvp(lambda x, value, t, axes: jnp.sum(times(_weights_from_logarithms(x, axes), t), axes, keepdims=True))
def _logsumexp(x: Array, *, axes: Axes) -> Array:
    shifted, peak = _shifted(x, axes)
    return peak + _log_total(shifted, axes)


@op(
    inputs=rows(maskable=True),
    variants=AXES,
    absolute=True,
    points=[Point([0, 0], LN2, [0.5, 0.5]), Point([-inf, -inf], -inf, [0, 0]), Point([inf, 0], inf), Point([], -inf)],
)
def logsumexp(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """ln Σ eˣ along `axis`, without overflow. An empty or fully masked row gives -inf and a zero gradient."""
    axes = axes_of(x, axis)
    return drop(_logsumexp(x, axes=axes), axes, keepdims)
