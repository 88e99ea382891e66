"""Sums, products and extremes along axes."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import Axis, axes_of, axis_of, require
from refops._inputs import FACTOR, VERY_LONG, rows
from refops._op import Point, op
from refops._outputs import Convention
from refops._product import times
from refops._rules import with_jvp
from refops.scans import cumprod

AXES = [{"axis": -1}, {}, {"axis": 0, "keepdims": True}]


def drop(kept: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return kept if keepdims else jnp.squeeze(kept, axes)


def count(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@op(
    inputs=rows(complex=True, hollow=True, longest=VERY_LONG),
    variants=AXES,
    points=[Point([], 0), Point([inf, -inf], nan)],
)
def sum(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Σ x along `axis`. An empty sum is 0."""
    return jnp.sum(x, axes_of(x, axis), keepdims=keepdims)


@with_jvp(lambda x, value, t, axes: jnp.sum(t, axes, keepdims=True) / count(x, axes))
def _mean(x: Array, *, axes: tuple[int, ...]) -> Array:
    plain = jnp.sum(x, axes, keepdims=True) / count(x, axes)
    divided_first = jnp.sum(x / count(x, axes), axes, keepdims=True)
    return jnp.where(jnp.isfinite(plain) | (x.size == 0), plain, divided_first)


@op(
    inputs=rows(complex=True, longest=VERY_LONG),
    variants=AXES,
    points=[Point([], nan), Point([2.0**127, 2.0**127], 2.0**127, [0.5, 0.5])],
)
def mean(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Σ x / n along `axis`, also where the sum alone overflows. An empty mean is NaN."""
    axes = axes_of(x, axis)
    return drop(_mean(x, axes=axes), axes, keepdims)


def _prod_jvp(x: Array, value: Array, t: Array) -> Array:
    """Each element's cofactor is the product before it times the product after it: value / x fails at a zero."""
    if x.shape[-1] == 0:
        return jnp.sum(t, -1)
    one = jnp.ones_like(x[..., :1])
    before = cumprod(jnp.concatenate([one, x[..., :-1]], -1))
    after = cumprod(jnp.concatenate([one, x[..., :0:-1]], -1))[..., ::-1]
    return jnp.sum(times(t, times(before, after)), -1)


@with_jvp(_prod_jvp)
def _prod(x: Array) -> Array:
    return jnp.prod(x, -1)


@op(
    inputs=rows(FACTOR, complex=True, hollow=True, longest=1031),
    variants=AXES,
    points=[Point([], 1), Point([2, 0, 3, 4], 0, [0, 24, 0, 0]), Point([0, 0, 3], 0, [0, 0, 0])],
)
def prod(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Π x along `axis`. The gradient is right at zeros, and an empty product is 1."""
    axes = axes_of(x, axis)
    moved = jnp.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    product = _prod(moved.reshape(*moved.shape[: x.ndim - len(axes)], count(x, axes)))
    return jnp.expand_dims(product, axes) if keepdims else product


def _extreme_jvp(x: Array, value: Array, t: Array, *, axes: tuple[int, ...], largest: bool) -> Array:
    winners = (x == value).astype(x.dtype)
    return jnp.sum(times(t, winners / jnp.sum(winners, axes, keepdims=True)), axes, keepdims=True)


@with_jvp(_extreme_jvp)
def extreme(x: Array, *, axes: tuple[int, ...], largest: bool) -> Array:
    require(count(x, axes), f"`x` has shape {x.shape}; there is no extreme of an empty axis")
    found = (jnp.max if largest else jnp.min)(x, axes, keepdims=True)
    return jnp.where(jnp.isnan(x).any(axes, keepdims=True), nan, found)  # XLA can drop NaN from long rows


@op(
    inputs=rows(maskable=True, longest=VERY_LONG),
    variants=AXES,
    points=[Point([1, 2, 2], 2, [0, 0.5, 0.5]), Point([1, nan], nan)],
)
def max(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The largest element along `axis`. NaN wins, and ties share the gradient evenly."""
    axes = axes_of(x, axis)
    return drop(extreme(x, axes=axes, largest=True), axes, keepdims)


@op(inputs=rows(longest=VERY_LONG), variants=AXES, points=[Point([1, 1, 2], 1, [0.5, 0.5, 0]), Point([1, nan], nan)])
def min(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The smallest element along `axis`. NaN wins, and ties share the gradient evenly."""
    axes = axes_of(x, axis)
    return drop(extreme(x, axes=axes, largest=False), axes, keepdims)


def _first_extreme(x: Array, axis: int | None, keepdims: bool, largest: bool) -> Array:
    along, line = (0, x.ravel()) if axis is None else (axis_of(x, axis), x)
    best = extreme(lax.stop_gradient(line), axes=(along,), largest=largest)
    index = jnp.argmax((line == best) | jnp.isnan(line), along)
    return jnp.expand_dims(index, axes_of(x, axis)) if keepdims else index


def _another_tied_index(pick: Any) -> Convention:
    def accepts(actual: Any, x: Any, *, axis: int | None, keepdims: bool) -> Any:
        x, axis = (x.ravel(), 0) if axis is None else (x, axis)
        best = pick(x, axis, keepdims=True)
        index = actual.reshape(best.shape).astype(int)
        found = np.take_along_axis(x, index.clip(0, x.shape[axis] - 1), axis)
        return (((found == best) | np.isnan(found)) & (index >= 0) & (index < x.shape[axis])).reshape(actual.shape)

    return Convention("another of several tied positions is returned", accepts)


@op(
    inputs=rows(maskable=True, longest=VERY_LONG),
    variants=AXES,
    points=[Point([0, 2, 2], 1), Point([0, inf, nan, nan], 2)],
    conventions=[_another_tied_index(np.max)],
)
def argmax(x: Array, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first largest element, or of the first NaN."""
    return _first_extreme(x, axis, keepdims, largest=True)


@op(
    inputs=rows(longest=VERY_LONG),
    variants=AXES,
    points=[Point([1, 0, 0], 1), Point([0, -inf, nan], 2)],
    conventions=[_another_tied_index(np.min)],
)
def argmin(x: Array, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first smallest element, or of the first NaN."""
    return _first_extreme(x, axis, keepdims, largest=False)
