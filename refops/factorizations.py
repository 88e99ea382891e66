"""Orthogonal factorisations. A kernel may choose other signs, and another basis where values repeat."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import require
from refops._inputs import Arg, Params
from refops._matrices import (
    ILL_CONDITIONED,
    conditioned,
    finite_part,
    matrices,
    sign_of,
    spectrum_of,
    spoilt,
    square,
    symmetric_part,
)
from refops._numerics import TEXTBOOK, in_float32, roundings, standard_promotion
from refops._op import Point, op
from refops._outputs import Outputs
from refops._spectra import Factors, inverse, inverse_gaps, moved_apart, resolution, with_derivatives
from refops.linalg import matmul
from refops.solving import solve_triangular

_ANY_MATRIX = Arg("B M N", also=("M N",), finite=True)
_REPEATED = "ties.spectrum"
_CLEARLY_APART = 2.0**-16  # of the largest value. Across a smaller gap, float32 has no digit of a derivative.
_ROTATIONS_PER_ROUNDING = 4  # at the limit, 8 roundings for each row. cuSOLVER has 3, and LAPACK's tests allow 30.
_AS_GENERATED = ("zeros", "constant", "ties")  # these recipes keep their rank and their repeated values


def _leaning_forward(vectors: Array) -> Array:
    """The sign for each column that makes it lean towards a fixed vector, to which no usual one is at right angles."""
    weights = 1 / np.sqrt(np.arange(vectors.shape[-2]) + np.pi)
    return sign_of((vectors * weights.astype(vectors.dtype)[:, None]).sum(-2, keepdims=True))


def _orthogonal(q: Array, growth: float = 1) -> Array:
    """Each element of a computed basis is off by a rounding of its vector's length, however small it is itself."""
    return q + roundings(q, growth) if TEXTBOOK.value else q


def _iterated(a: Array, values: Array, *bases: Array) -> Factors:
    """GPUs use Jacobi's method, whose many rotations leave an error that grows with the order."""
    if not TEXTBOOK.value:
        return values, *bases
    growth = max(max(a.shape[-2:]) / _ROTATIONS_PER_ROUNDING, 1)
    return values * (1 + roundings(values, growth)), *(_orthogonal(q, growth) for q in bases)


def _spread(recipe: str, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Falling values with the largest of these, and gaps that leave their vectors well defined."""
    if ILL_CONDITIONED in recipe:
        return spectrum_of(recipe, values)
    count = values.shape[-1]
    steps = count - np.arange(count) - rng.uniform(0, 0.5, values.shape)
    return values[..., :1] * (np.ceil(steps / 3) * 3 if "spectrum" in recipe else steps) / count


def _is_kept(recipe: str) -> bool:
    return recipe.startswith(_AS_GENERATED) and "spectrum" not in recipe


def _are_repeated(values: np.ndarray) -> np.ndarray:
    return (np.diff(np.sort(values)) <= _CLEARLY_APART * abs(values).max(-1, keepdims=True, initial=0)).any(-1)


def _eigh(a: Array) -> Factors:
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return _iterated(a, values, vectors * _leaning_forward(vectors))


def _eigh_tangents(values: Array, vectors: Array, t: Array) -> Factors:
    turned = matmul(matmul(vectors.mT, t), vectors)
    return jnp.diagonal(turned, 0, -2, -1), matmul(vectors, inverse_gaps(values) * turned)


_smooth_eigh = with_derivatives(
    _eigh, _eigh_tangents, lambda values, vectors: (moved_apart(values, from_zero=False), vectors)
)


def _with_eigenvalues(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    if _is_kept(recipe):
        return {}
    values, vectors = np.linalg.eigh(arrays[0])
    values = _spread(recipe, -np.sort(-abs(values)), rng)
    values = values if ILL_CONDITIONED in recipe else values - values[..., :1] / np.e  # of both signs
    a = vectors * values[..., None, :] @ vectors.mT
    return {0: (a + a.mT) / 2}


@op(
    inputs=matrices(
        {"a": Arg("B N N", also=("N N",), structure="symmetric")}, _with_eigenvalues, (_REPEATED, ILL_CONDITIONED)
    ),
    outputs=Outputs(
        optional=(1,),
        signs={1: -2},
        invariants=lambda w, v: {"the eigenvalues": w, "V diag(w) Vᵀ": v * w[..., None, :] @ v.mT, "Vᵀ V": v.mT @ v},
        no_derivative=lambda a, eps: _are_repeated(np.linalg.eigvalsh(a)),
    ),
    points=[Point([[3, 0], [0, 1]], ([1, 3], [[0, 1], [1, 0]]), [[1, 0], [0, 1]])],
)
def eigh(a: Array) -> tuple[Array, Array]:
    """The eigenvalues w of (a + aᵀ) / 2 in ascending order, and the orthogonal V with their vectors as columns.

    A symmetric function of w has the right first and second derivatives even where eigenvalues repeat.
    """
    square("a", a)
    if not a.size:
        return a.sum(-1), a
    with in_float32():
        finite, is_spoilt = finite_part(a)
        values, vectors = _smooth_eigh(symmetric_part(finite))
    return spoilt(values, a, is_spoilt), spoilt(vectors, a, is_spoilt)


def _svd(a: Array) -> Factors:
    """A GPU's default, Jacobi's method, is less accurate."""
    u, values, vh = lax.linalg.svd(a, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
    signs = _leaning_forward(u)
    values, u, vh = _iterated(a, values, u * signs, vh * signs.mT)
    return u, values, vh


def _svd_tangents(u: Array, values: Array, vh: Array, t: Array) -> Factors:
    """The symmetric part of the move turns both bases alike, and the rest turns them against each other."""
    right, left, least = matmul(t, vh.mT), matmul(u.mT, t), resolution(values)[..., None]
    turned = matmul(u.mT, right)
    together = symmetric_part(turned) * inverse_gaps(values)
    against = (turned - turned.mT) / 2 * inverse(values[..., None, :] + values[..., None], least)
    du, dvh = matmul(u, together + against), matmul((together - against).mT, vh)
    if u.shape[-2] > u.shape[-1]:
        du += (right - matmul(u, turned)) * inverse(values[..., None, :], least)
    if vh.shape[-1] > vh.shape[-2]:
        dvh += (left - matmul(turned, vh)) * inverse(values[..., None], least)
    return du, jnp.diagonal(turned, 0, -2, -1), dvh


_smooth_svd = with_derivatives(
    _svd, _svd_tangents, lambda u, s, vh: (u, moved_apart(s[..., ::-1], from_zero=True)[..., ::-1], vh)
)


def _with_singular_values(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    if _is_kept(recipe):
        return {}
    u, values, vh = np.linalg.svd(arrays[0], full_matrices=False)
    return {0: u * _spread(recipe, values, rng)[..., None, :] @ vh}


def _with_a_zero(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], -1)


def _any_shape(a: Array) -> None:
    require(a.ndim >= 2, f"`a` must be [..., M, N], but has shape {a.shape}")


@op(
    inputs=matrices({"a": _ANY_MATRIX}, _with_singular_values, (_REPEATED, ILL_CONDITIONED), M=8),
    outputs=Outputs(
        optional=(0, 2),
        signs={0: -2, 2: -1},
        invariants=lambda u, s, vh: {
            "the singular values": s,
            "U diag(s) Vh": u * s[..., None, :] @ vh,
            "Uᵀ U": u.mT @ u,
            "Vh Vhᵀ": vh @ vh.mT,
        },
        no_derivative=lambda a, eps: _are_repeated(_with_a_zero(np.linalg.svd(a, compute_uv=False))),
    ),
    points=[Point([[0, -2]], ([[1]], [2], [[0, -1]]))],
)
def svd(a: Array) -> tuple[Array, Array, Array]:
    """The reduced decomposition a = U diag(s) Vh, with U [..., M, K], Vh [..., K, N] and K = min(M, N).

    The singular values s are in descending order. A symmetric function of s has the right first and second derivatives
    even where singular values repeat.
    """
    _any_shape(a)
    if not a.size:
        count = min(a.shape[-2:])
        return a[..., :count], a.sum(-2)[..., :count], a[..., :count, :]
    with in_float32():
        finite, is_spoilt = finite_part(a)
        u, values, vh = _smooth_svd(finite)
    return spoilt(u, a, is_spoilt), spoilt(values, a, is_spoilt), spoilt(vh, a, is_spoilt)


@jax.custom_jvp
def _qr(a: Array) -> Factors:
    """Of a matrix that is square or tall."""
    q, r = lax.linalg.qr(a, full_matrices=False)
    if not TEXTBOOK.value:  # where a lacks rank, a GPU's reflections underflow, and its Q is not quite orthogonal
        q, correction = lax.linalg.qr(q, full_matrices=False)
        r = matmul(correction, r)
    signs = sign_of(jnp.diagonal(r, 0, -2, -1))[..., None]
    return _orthogonal(q * signs.mT), jnp.triu(r * signs)


@_qr.defjvp
def _qr_rule(primals: tuple[Array], moves: tuple[Array]) -> tuple[Factors, Factors]:
    with standard_promotion():
        q, r = _qr(*primals)
        move = solve_triangular(r.mT, moves[0].mT).mT
        turned = matmul(q.mT, move)
        upper = jnp.triu(turned) + jnp.tril(turned, -1).mT
        return (q, r), (move - matmul(q, upper), jnp.triu(matmul(upper, r)))


def _of_full_rank(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """Of a wide matrix, the first columns decide Q."""
    a = arrays[0]
    head, rest = a[..., : a.shape[-2]], a[..., a.shape[-2] :]
    return {} if _is_kept(recipe) else {0: np.concatenate([conditioned(recipe, head), rest], -1)}


def _lacks_rank(a: np.ndarray, eps: float) -> np.ndarray:
    values = np.linalg.svd(a[..., : a.shape[-2]], compute_uv=False)
    return values[..., -1] <= _CLEARLY_APART * values[..., 0]


@op(
    inputs=matrices({"a": _ANY_MATRIX}, _of_full_rank, (ILL_CONDITIONED,), M=8),
    outputs=Outputs(
        signs={0: -2, 1: -1},
        invariants=lambda q, r: {
            "Q R": q @ r,
            "Qᵀ Q": q.mT @ q,
            "R below its diagonal": r.__array_namespace__().tril(r, -1),
        },
        no_derivative=_lacks_rank,
    ),
    points=[Point([[-3], [4]], ([[-0.6], [0.8]], [[5]]), [[0.224], [0.168]])],
)
def qr(a: Array) -> tuple[Array, Array]:
    """The reduced decomposition a = Q R, with Q [..., M, K], R [..., K, N] and K = min(M, N).

    Q has orthonormal columns. R is upper triangular, and its diagonal is not negative.
    """
    _any_shape(a)
    count = min(a.shape[-2:])
    if not a.size:
        return a[..., :count], a[..., :count, :]
    with in_float32():
        q, r = _qr(a[..., :count])
        return q, jnp.concatenate([r, matmul(q.mT, a[..., count:])], -1)
