"""What the ops of linear algebra share: checks, signs, and matrices to test them on."""

from collections.abc import Mapping
from math import nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import require
from refops._inputs import Arg, Arrange, Inputs
from refops._numerics import TEXTBOOK

USUAL_CONDITION = 30  # at most, so that a result is held closely
ILL_CONDITION = 3000  # its square is beyond float32, which shows a kernel that solves the normal equations
ILL_CONDITIONED = "ill_conditioned"
SQUARE = Arg("B N N", also=("N N",), finite=True)


def matrices(args: Mapping[str, Arg], arrange: Arrange | None, recipes: tuple[str, ...], **sizes: int) -> Inputs:
    """Libraries change their algorithm with the order N, at 32 and again at a few hundred."""
    return Inputs(
        args,
        {"B": 2, "N": 6, **sizes},
        batch="B",
        others=" ".join(["N", *sizes]),
        tiles=lambda params: [{"B": 1, "N": n, **dict.fromkeys(sizes, n + more)} for n, more in ((136, 8), (256, 0))],
        longest=263,
        arrange=arrange,
        recipes=recipes,
        whole="M N",
    )


def square(name: str, a: Array) -> None:
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], f"`{name}` must be [..., N, N], but has shape {a.shape}")


def symmetric_part(a: Array) -> Array:
    return a / 2 + a.mT / 2


def sign_of(x: Array) -> Array:
    """±1, and 1 for a zero. A draw's factorisation may have other signs than the truth's, so it divides by its own."""
    if TEXTBOOK.value:
        return jnp.where(x == 0, 1, x / jnp.abs(x))
    return jnp.where(x < 0, -1, 1).astype(x.dtype)


def finite_part(a: Array) -> tuple[Array, Array]:
    """With zeros for each matrix that holds NaN or an infinity, on which a library may hang. And which these are."""
    is_spoilt = ~jnp.isfinite(a).all((-2, -1), keepdims=True)
    return jnp.where(is_spoilt, 0, a), is_spoilt


def spoilt(y: Array, a: Array, is_spoilt: Array) -> Array:
    """NaN for the result of each such matrix, and for its gradient."""
    poison = (jnp.where(is_spoilt, a, 0) * jnp.where(is_spoilt, nan, 0).astype(a.dtype)).sum((-2, -1), keepdims=True)
    shape = is_spoilt.shape[: y.ndim]
    return jnp.where(is_spoilt.reshape(shape), poison.reshape(shape), y)


def spectrum_of(recipe: str, values: np.ndarray) -> np.ndarray:
    """Falling singular values like these, with the condition that the recipe asks for. Zeros become ones."""
    top = np.where(values[..., :1] > 0, values[..., :1], 1)
    if ILL_CONDITIONED in recipe:
        return top * np.geomspace(1, 1 / ILL_CONDITION, values.shape[-1])
    return np.maximum(values, top / USUAL_CONDITION)


def conditioned(recipe: str, a: np.ndarray) -> np.ndarray:
    """A matrix that is good enough stays as it is, with its zeros."""
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    wanted = spectrum_of(recipe, values)
    return np.where((wanted == values).all(-1)[..., None, None], a, u * wanted[..., None, :] @ vh)


def with_small_pivots(a: np.ndarray) -> Any:
    """A well-conditioned matrix whose diagonal is zero, which elimination without pivoting divides by."""
    eye = np.eye(a.shape[-1])
    if len(eye) < 2:
        return a
    return (np.roll(eye, 1, 0) + a / (4 * np.sqrt(len(eye)))) * (1 - eye)
