"""Linear systems, inverses and determinants, over [..., N, N] arrays."""

import math
from math import inf, nan
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import broadcast_shape, require
from refops._inputs import WEIGHT, Arg, Params
from refops._matrices import (
    ILL_CONDITIONED,
    SQUARE,
    conditioned,
    finite_part,
    matrices,
    sign_of,
    square,
    symmetric_part,
    with_small_pivots,
)
from refops._numerics import TEXTBOOK, in_float32, roundings, times_power_of_two
from refops._op import Point, op
from refops._rules import with_jvp
from refops.linalg import matmul
from refops.reductions import prod

_RIGHT_SIDES = WEIGHT.over("B N R", "N R", "N")
_RECIPES = ("zeros.diagonal", ILL_CONDITIONED)
_SINGULAR = "zeros.spectrum"
_EXPLICIT = 2  # the order of the block whose determinant is written out. Derivatives up to this order need no pivot.


def _invertible(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    return {0: with_small_pivots(arrays[0]) if "diagonal" in recipe else conditioned(recipe, arrays[0])}


def _broadcast(a: Array, b: Array) -> tuple[Array, Array]:
    """Both with the same leading axes. A vector becomes one column."""
    square("a", a)
    columns = b[:, None] if b.ndim == 1 else b
    require(b.ndim and columns.shape[-2] == a.shape[-1], f"`b` {b.shape} must be [N] or [..., N, R] for `a` {a.shape}")
    leading = broadcast_shape(a=a.shape[:-2], b=columns.shape[:-2])
    return jnp.broadcast_to(a, leading + a.shape[-2:]), jnp.broadcast_to(columns, leading + columns.shape[-2:])


def _substituted(a: Array, b: Array, **options: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, **options) if b.size else b


@op(
    inputs=matrices(
        {
            "a": Arg("B N N", also=("N N",), structure=lambda params: "upper" if params["upper"] else "lower"),
            "b": _RIGHT_SIDES,
        },
        None,
        (),
        R=3,
    ),
    variants=[{}, {"upper": True}],
    points=[Point(([[2, nan], [1, 1]], [4, 5]), [2, 3], ([[0, 0], [-2, -3]], [0, 1]))],
)
def solve_triangular(a: Array, b: Array, *, upper: bool = False) -> Array:
    """The x with a x = b, where only the lower (or `upper`) triangle of a is read. b is [N] or [..., N, R]."""
    a, columns = _broadcast(a, b)
    with in_float32():
        x = _substituted(jnp.triu(a) if upper else jnp.tril(a), columns, lower=not upper)
    return x[..., 0] if b.ndim == 1 else x


@op(
    inputs=matrices({"a": SQUARE, "b": _RIGHT_SIDES}, _invertible, _RECIPES, R=3),
    points=[Point(([[0, 2], [1, 0]], [4, 5]), [5, 2], ([[-2.5, -1], [-5, -2]], [0.5, 1]))],
)
def solve(a: Array, b: Array) -> Array:
    """The x with a x = b, by elimination with pivoting. b is [N] or [..., N, R]."""
    a, x = _broadcast(a, b)
    if x.size:
        with in_float32():
            factors, _, order = lax.linalg.lu(a)
            x = _substituted(factors, jnp.take_along_axis(x, order[..., None], -2), lower=True, unit_diagonal=True)
            x = _substituted(factors, x, lower=False)
    return x[..., 0] if b.ndim == 1 else x


@op(
    inputs=matrices({"a": SQUARE}, _invertible, _RECIPES),
    points=[Point([[0, 2], [1, 0]], [[0, 1], [0.5, 0]], [[-0.5, -0.25], [-1, -0.5]]), Point([[0]], [[inf]])],
)
def inv(a: Array) -> Array:
    """The inverse of each matrix. A pivot of zero gives infinities or NaN."""
    square("a", a)
    return solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


def _positive_definite(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """Its rows and columns are scaled over a wide range, which a sound factorisation does not mind."""
    if ILL_CONDITIONED not in recipe:
        return {}
    scales = np.geomspace(1, 1 / 32, arrays[0].shape[-1])
    return {0: arrays[0] * scales * scales[:, None]}


@op(
    inputs=matrices(
        {"a": Arg("B N N", also=("N N",), structure="positive_definite")}, _positive_definite, (ILL_CONDITIONED,)
    ),
    variants=[{}, {"upper": True}],
    points=[Point([[4, 2], [2, 2]], [[2, 0], [1, 1]], [[0.25, 0], [0, 0.5]]), Point([[-1]], [[nan]])],
)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    """The lower triangular L with L Lᵀ = (a + aᵀ) / 2, or its transpose if `upper`.

    The result is NaN if that matrix is not positive definite.
    """
    square("a", a)
    with in_float32():
        lower = lax.linalg.cholesky(symmetric_part(a), symmetrize_input=False) if a.size else a
    return lower.mT if upper else lower


def _pivots(a: Array) -> Array:
    """Their product is the determinant."""
    if not a.size:
        return jnp.ones(a.shape[:-1], a.dtype)
    factors, swaps, _ = lax.linalg.lu(a)
    pivots = jnp.where(jnp.eye(a.shape[-1], dtype=bool), factors, 0).sum(-1)
    is_singular = (pivots == 0).any(-1, keepdims=True) & jnp.isfinite(a).all((-2, -1))[..., None]
    return jnp.where(is_singular, 0, jnp.where(swaps == jnp.arange(a.shape[-1]), pivots, -pivots))


def _polynomial(a: Array) -> Array:
    """The determinant, by steps that can be differentiated at a singular matrix.

    In the fixed bases of its singular vectors, only the last pivots are small. These are never divided by.
    """
    order = a.shape[-1]
    if order <= _EXPLICIT:
        return a[..., 0, 0] if order == 1 else a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    u, values, vh = lax.linalg.svd(finite_part(lax.stop_gradient(a))[0])
    b, split = matmul(matmul(u.mT, a), vh.mT), order - _EXPLICIT
    # With a third singular value of zero, the first and second derivatives are zero too.
    is_flat = values[..., split - 1] <= jnp.finfo(a.dtype).eps * values[..., 0]
    head = jnp.where(is_flat[..., None, None], jnp.eye(split, dtype=a.dtype), b[..., :split, :split])
    rest = b[..., split:, split:] - matmul(b[..., split:, :split], solve(head, b[..., :split, split:]))
    turn = sign_of(prod(_pivots(matmul(u, vh)), axis=-1))
    return jnp.where(is_flat, 0, turn * prod(_pivots(head), axis=-1) * _polynomial(rest))


def _balanced_polynomial(a: Array) -> Array:
    """Rows and then columns are scaled by powers of two, so that a small singular value means a lack of rank."""
    if TEXTBOOK.value:  # a kernel's factors are those of a matrix nearby, whose zeros are gone
        a = a + roundings(a, 1) * jnp.abs(lax.stop_gradient(a)).max((-2, -1), keepdims=True)
    exponent = jnp.zeros((), int)
    for axis in (-1, -2):
        shifts = jnp.frexp(jnp.abs(lax.stop_gradient(a)).max(axis, keepdims=True))[1]
        a, exponent = a * times_power_of_two(jnp.ones((), a.dtype), -shifts), exponent + shifts.sum((-2, -1))
    return _polynomial(a) * times_power_of_two(jnp.ones((), a.dtype), exponent)


@with_jvp(lambda a, value, t: jax.jvp(_balanced_polynomial, (a,), (t,))[1])
def _det(a: Array) -> Array:
    return prod(_pivots(a), axis=-1)


def _of_moderate_volume(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """Scaled so that the determinant is in range at any order. Some recipes then take rank away."""
    a = _invertible(recipe, arrays, rng, params)[0]
    u, values, vh = np.linalg.svd(a)
    if "spectrum" in recipe:
        a = a - u[..., -1:] * values[..., None, -1:] @ vh[..., -1:, :]
    if recipe == "zeros.rows":
        a = a * (np.arange(a.shape[-1]) >= _EXPLICIT)[:, None]
    if recipe == "zeros.all":
        a = arrays[0]
    return {0: a / np.exp(np.log(values).mean(-1))[..., None, None]}


@op(
    inputs=matrices({"a": SQUARE}, _of_moderate_volume, (*_RECIPES, _SINGULAR)),
    points=[Point([[1, 2], [2, 4]], 0, [[4, -2], [-2, 1]]), Point([[0, 2], [1, 0]], -2, [[0, -1], [-2, 0]])],
)
def det(a: Array) -> Array:
    """The determinant. Its first and second derivatives are right at a singular matrix too."""
    square("a", a)
    with in_float32():
        return _det(a) if a.size else jnp.ones(a.shape[:-2], a.dtype)


@with_jvp(lambda a, value, t: (inv(a).mT * t).sum((-2, -1)))
def _log_volume(a: Array) -> Array:
    return jnp.log(jnp.abs(_pivots(a))).sum(-1)


@op(
    inputs=matrices({"a": SQUARE}, _invertible, _RECIPES),
    absolute=True,
    points=[Point([[0, 1e30], [1e30, 0]], (-1, 60 * math.log(10))), Point([[1, 2], [2, 4]], (0, -inf))],
)
def slogdet(a: Array) -> tuple[Array, Array]:
    """The sign of the determinant, and the logarithm of its size. A pivot of zero gives (0, -inf)."""
    square("a", a)
    with in_float32():
        pivots = _pivots(lax.stop_gradient(a))
        sign = jnp.prod(jnp.where(jnp.abs(pivots) > 0, sign_of(pivots), pivots), -1)
        return sign, _log_volume(a)
