"""Norms and spreads. All are scaled by the largest element, so squares neither overflow nor vanish."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import Axis, axes_of, axis_of, broadcast_shape, require
from refops._exact import root_of, unrounded
from refops._inputs import REAL, VERY_LONG, Inputs, rows
from refops._numerics import barrier, centred, scale_of
from refops._op import Point, op
from refops._outputs import Convention
from refops._product import times
from refops._rules import with_jvp
from refops.arithmetic import abs, divide, reciprocal, sign
from refops.exponentials import pow
from refops.reductions import AXES, count, drop, extreme
from refops.selection import clip

Axes = tuple[int, ...]


def _dot(a: Array, b: Array, axes: Axes) -> Array:
    return jnp.sum(times(a, b), axes, keepdims=True)


def _unit_jvp(x: Array, unit: Array, t: Array, *, axes: Axes) -> Array:
    length = _length(x, axes=axes)
    return times(t - times(unit, _dot(unit, t, axes)), jnp.where(length == 0, 0, reciprocal(length)))


@with_jvp(_unit_jvp)
def _unit(x: Array, *, axes: Axes) -> Array:
    """x / ‖x‖: 0 for the zero vector, and the limit where x has infinite elements."""
    x = jnp.where(jnp.isinf(x).any(axes, keepdims=True), jnp.where(jnp.isfinite(x), 0, jnp.sign(x)), x)
    scaled = x / scale_of(x, axes)
    length = jnp.sqrt(jnp.sum(scaled * scaled, axes, keepdims=True))
    return scaled / jnp.where(length == 0, 1, length)


@with_jvp(lambda x, value, t, axes: _dot(_unit(x, axes=axes), t, axes))
def _length(x: Array, *, axes: Axes) -> Array:
    scale = scale_of(x, axes)
    return scale * jnp.sqrt(jnp.sum((x / scale) ** 2, axes, keepdims=True))


def _power_norm_jvp(x: Array, norm: Array, t: Array, *, axes: Axes, ord: float) -> Array:
    slope = times(sign(x), pow(divide(abs(x), jnp.where(norm == 0, 1, norm)), unrounded(ord) - 1))
    return _dot(jnp.where(norm == 0, 0, slope), t, axes)


@with_jvp(_power_norm_jvp)
def _power_norm(x: Array, *, axes: Axes, ord: float) -> Array:
    size = jnp.abs(x)
    scale = scale_of(x if ord > 0 else jnp.min(size, axes, keepdims=True, initial=inf), axes)
    return scale * jnp.sum((size / scale) ** ord, axes, keepdims=True) ** (1 / unrounded(ord))


def _norm(x: Array, axes: Axes, ord: float) -> Array:
    require(ord is not None and ord == ord, f"`ord` must be a number, not {ord}")
    if ord == 2:
        if jnp.iscomplexobj(x):  # by its parts: |z| has a kink at 0 that the norm does not have
            return _length(jnp.stack([x.real, x.imag], -1), axes=(*axes, x.ndim))[..., 0]
        return _length(x, axes=axes)
    if ord in (0, 1) or (ord == inf and count(x, axes) == 0):
        return jnp.sum(sign(abs(x)) if ord == 0 else abs(x), axes, keepdims=True)
    if math.isinf(ord):
        return extreme(abs(x), axes=axes, largest=ord > 0)
    return _power_norm(abs(x) if jnp.iscomplexobj(x) else x, axes=axes, ord=ord)


@op(
    inputs=rows(complex=True, longest=VERY_LONG),
    variants=[*AXES, *({"axis": -1, "ord": ord} for ord in (1, 3, inf))],
    points=[Point([0, 0], 0, [0, 0]), Point([1e20, 1], 1e20, [1, 1e-20]), Point([inf, 1], inf, [1, 0]), Point([], 0)],
)
def vector_norm(x: Array, *, axis: Axis = None, ord: float = 2, keepdims: bool = False) -> Array:
    """(Σ |x|^ord)^(1/ord) without overflow; `ord` may be 0 or ±inf. The gradient at the zero vector is 0."""
    axes = axes_of(x, axis)
    return drop(_norm(x, axes, ord), axes, keepdims)


def _freedom(x: Array, axes: Axes, correction: float) -> float:
    require(correction is not None, "`correction` must be a number, not None")
    return count(x, axes) - correction if count(x, axes) > correction else nan


@with_jvp(lambda x, value, t, axes, freedom: _dot(x * (2 / unrounded(freedom)), t, axes))
def _mean_square(x: Array, *, axes: Axes, freedom: float) -> Array:
    scale = scale_of(x, axes)
    return barrier(jnp.sum((x / scale) ** 2, axes, keepdims=True) / freedom * scale) * scale


_SPREADS = [*AXES, {"axis": -1, "correction": 1}]


@op(inputs=rows(longest=VERY_LONG), variants=_SPREADS, points=[Point([4096, 4097], 0.25, [-0.5, 0.5]), Point([], nan)])
def var(x: Array, *, axis: Axis = None, correction: float = 0, keepdims: bool = False) -> Array:
    """Σ (x - mean)² / (n - correction), accurate under a large mean. NaN unless n exceeds `correction`."""
    axes = axes_of(x, axis)
    return drop(_mean_square(centred(x, axes), axes=axes, freedom=_freedom(x, axes, correction)), axes, keepdims)


@op(
    inputs=rows(longest=VERY_LONG),
    variants=_SPREADS,
    points=[Point([0.1, 0.1, 0.1], 0, [0, 0, 0]), Point([1e30, -1e30], 1e30)],
)
def std(x: Array, *, axis: Axis = None, correction: float = 0, keepdims: bool = False) -> Array:
    """√var, without overflow. The gradient at a constant row is 0."""
    axes = axes_of(x, axis)
    return drop(_length(centred(x, axes) / root_of(_freedom(x, axes, correction)), axes=axes), axes, keepdims)


@op(
    inputs=rows(),
    variants=[{}, {"axis": 0, "ord": 1}],
    points=[Point([0, 0], [0, 0]), Point([3e30, 4e30], [0.6, 0.8])],
)
def normalize(x: Array, *, axis: Axis = -1, ord: float = 2, eps: float = 1e-12) -> Array:
    """x / max(‖x‖, eps), without overflow. The zero vector stays zero."""
    require(eps >= 0, f"`eps` must not be negative, not {eps}")
    axes = axes_of(x, axis)
    norm = _norm(x, axes, ord)
    if ord == 2:
        return jnp.where((norm < eps) | (norm == 0), divide(x, eps), _unit(x, axes=axes))
    return divide(x, clip(norm, min=eps))


def _near_eps(actual: Any, a: Any, b: Any, *, axis: int, eps: float) -> Any:
    first, second = (np.linalg.norm(x, axis=axis) for x in np.broadcast_arrays(a, b))
    return (np.minimum(np.minimum(first, second), first * second) < eps) & np.isfinite(actual)


@op(
    inputs=Inputs({"a": REAL.over("N D"), "b": REAL.over("N D")}, {"N": 8, "D": 64}, batch="N", along="D"),
    variants=[{}, {"axis": 0}],
    absolute=True,
    points=[Point(([0, 0], [1, 2]), 0), Point(([1e30, 0], [3e30, 4e30]), 0.6)],
    conventions=[Convention("eps bounds the product of the norms, not each norm", _near_eps)],
)
def cosine_similarity(a: Array, b: Array, *, axis: int = -1, eps: float = 1e-8) -> Array:
    """Σ a·b / (max(‖a‖, eps) · max(‖b‖, eps)), without overflow. It is 0 if either vector is zero."""
    broadcast_shape(a=a.shape, b=b.shape)
    a, b = jnp.broadcast_arrays(a, b)
    return jnp.sum(normalize(a, axis=axis, eps=eps) * normalize(b, axis=axis, eps=eps), axis_of(a, axis))


@op(
    inputs=Inputs(
        {"a": REAL.over("M D"), "b": REAL.over("N D")},
        {"M": 32, "N": 4, "D": 16},
        batch="M",
        along="D",
        others="N",
        longest=1031,
    ),
    variants=[{}, {"p": 1.0}],
    points=[Point(([[1, 2]], [[1, 2]]), [[0]], ([[0, 0]], [[0, 0]])), Point(([[4096.5]], [[4096]]), [[0.5]])],
)
def cdist(a: Array, b: Array, *, p: float = 2.0) -> Array:
    """The p-norm of aᵢ - bⱼ for every pair of rows, from the differences. The gradient at zero distance is 0."""
    fits = a.ndim >= 2 and b.ndim >= 2 and a.shape[-1] == b.shape[-1]
    require(fits, f"`a` {a.shape} and `b` {b.shape} must be [..., rows, dim] with the same dim")
    require(p >= 0, f"`p` must not be negative, not {p}")
    broadcast_shape(a=a.shape[:-2], b=b.shape[:-2])
    return vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)
