"""Rotary position embedding, over [..., length, dim] arrays."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import broadcast_shape, require
from refops._exact import exact_form
from refops._inputs import REAL, TARGET, Arg, Inputs, Params
from refops._op import Point, op


def _inputs(tables: dict[str, Arg], **traits: Any) -> Inputs:
    return Inputs(
        {"x": REAL.over("B H L E"), **tables},
        {"B": 2, "H": 2, "L": 16, "E": 16} | ({"R": 8} if tables else {}),
        batch="B",
        along="L",
        others="H",
        widths="E",
        tiles=lambda params: [{"L": 300, "E": 64}, {"L": 512, "E": 128}],
        longest=4099,
        **traits,
    )


def _halves(x: Array, interleaved: bool) -> list[Array]:
    return [x[..., 0::2], x[..., 1::2]] if interleaved else jnp.split(x, 2, -1)


def _turned(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """The tables have a number for each pair, or one for each element."""
    a, b = _halves(x, interleaved)
    (cos_a, cos_b), (sin_a, sin_b) = (
        _halves(t, interleaved) if t.shape[-1] == x.shape[-1] else (t, t) for t in (cos, sin)
    )
    return jnp.stack([a * cos_a - b * sin_a, a * sin_b + b * cos_b], -1 if interleaved else -2).reshape(x.shape)


@exact_form(lambda base, dim, dtype: base ** (-jnp.arange(0, dim, 2).astype(dtype) / max(dim, 1)))
def _rates(base: float, dim: int, dtype: np.dtype) -> Array:
    return jnp.asarray(base ** (-np.arange(0, dim, 2) / max(dim, 1)), dtype)


@op(
    inputs=_inputs({}),
    variants=[{}, {"interleaved": True, "offset": 5, "base": 500.0}],
    points=[Point([[1, 2], [1, 0]], [[1, 2], [math.cos(1), math.sin(1)]])],
)
def rope(x: Array, *, base: float = 10000.0, interleaved: bool = False, offset: int = 0) -> Array:
    """Rotary embedding of x [..., L, E]: pair i at position p is rotated by (p + offset) · base^(-2i/E).

    Pair i is the elements i and i + E/2, or if `interleaved` the elements 2i and 2i + 1.
    """
    require(x.ndim >= 2 and x.shape[-1] % 2 == 0, f"`x` must be [..., length, dim] with an even dim, not {x.shape}")
    require(base > 0, f"`base` must be positive, not {base}")
    length, dim = x.shape[-2:]
    angles = (jnp.arange(length, dtype=x.dtype) + offset)[:, None] * _rates(base, dim, x.dtype)
    return _turned(x, jnp.cos(angles), jnp.sin(angles), interleaved)


def _of_angles(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """A table as wide as x has each angle twice, and kernels read either."""
    shape = arrays[1].shape
    angles = rng.uniform(-math.pi, math.pi, shape)
    if shape[-1] == arrays[0].shape[-1]:
        angles = angles[..., : shape[-1] // 2]
        angles = angles.repeat(2, -1) if params["interleaved"] else np.concatenate([angles, angles], -1)
    return {1: np.cos(angles), 2: np.sin(angles)}


@op(
    inputs=_inputs({"cos": TARGET.over("L R"), "sin": TARGET.over("L R")}, blocks={"R": "E"}, arrange=_of_angles),
    variants=[{}, {"interleaved": True}],
    points=[
        Point(([[1, 2]], [[0]], [[1]]), [[-2, 1]], ([[1, -1]], [[3]], [[-1]])),
        Point(([[1, 2, 3, 4]], [[0]], [[1]]), [[-2, 1, 3, 4]]),
        Point(([[1, 2]], [[0, 0]], [[1, 1]]), [[-2, 1]]),
    ],
)
def apply_rope(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Each pair of x, as in `rope`, rotated by the angle whose cosine and sine are given.

    The leading axes of the tables broadcast to those of x. Tables with R ≤ E/2 columns rotate the first 2R elements of
    x, and leave the rest as they are. Tables with E columns hold each angle twice, once for each element of its pair.
    """
    fits = x.ndim and cos.ndim and cos.shape == sin.shape
    require(fits, f"`cos` {cos.shape} and `sin` {sin.shape} must have one shape, and like `x` at least one axis")
    leading = broadcast_shape(x=x.shape[:-1], cos=cos.shape[:-1])
    width = x.shape[-1] if cos.shape[-1] == x.shape[-1] else 2 * cos.shape[-1]
    fits = leading == x.shape[:-1] and width <= x.shape[-1] and width % 2 == 0
    require(fits, f"`cos` {cos.shape} must broadcast to `x` {x.shape}, with an even dim of columns or at most dim/2")
    return jnp.concatenate([_turned(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)
