"""Arithmetic on quantised arrays. Their elements are exact, and their scales may cover blocks of any axis."""

import math
from math import nan

import jax.numpy as jnp
from jax import Array

from refops._arguments import require
from refops._inputs import Arg, Inputs
from refops._op import Point, op
from refops._outputs import Outputs
from refops.linalg import matmul

_ELEMENTS = Arg(dtype="float8_e4m3fn")
_SCALES = Arg(role="target", low=0)
# Multiples of 16, as tensor cores need. Over the longest sum, an accumulator that truncates loses 6%.
_TILES = [{"M": 272, "K": 304, "N": 288}, {"M": 256, "K": 512, "N": 256}, {"M": 32, "K": 4112, "N": 48}]
_ANY_DTYPE = Outputs(any_dtype=(0,))


def block_size(length: int, count: int) -> int | None:
    """Of so many blocks, the last of which may be short. It is a power of two if one fits. None if nothing does."""
    if not 0 < count <= length:
        return None
    power = 1 << (math.ceil(length / count) - 1).bit_length()
    if math.ceil(length / power) == count:
        return power
    return length // count if length % count == 0 else None


def _spread(name: str, scales: Array, shape: tuple[int, ...]) -> Array:
    """So that they broadcast to `shape`."""
    problem = f"`{name}` {scales.shape} must have one number, or one for each block, along every axis of {shape}"
    require(scales.ndim <= len(shape), problem)
    for axis in range(-scales.ndim, 0):
        if scales.shape[axis] not in (1, shape[axis]):
            size = block_size(shape[axis], scales.shape[axis]) or 0
            require(size, problem)
            scales = jnp.moveaxis(jnp.moveaxis(scales, axis, 0).repeat(size, 0)[: shape[axis]], 0, axis)
    return scales


@op(
    inputs=Inputs(
        {"elements": _ELEMENTS.over("N D"), "scales": _SCALES.over("n d", "", "d")},
        {"N": 8, "D": 64, "n": 8, "d": 2},
        batch="N",
        along="D",
        blocks={"n": "N", "d": "D"},
        longest=4099,
    ),
    outputs=_ANY_DTYPE,
    points=[Point(([1, 2, 3], [10, 100]), [10, 20, 300], ([10, 10, 100], [3, 3])), Point(([0], [nan]), [nan])],
)
def dequantize(elements: Array, scales: Array) -> Array:
    """Each element times the scale of its block, in the dtype of the scales (float32 for E8M0). It undoes `quantize`.

    The length of a block follows from the shapes: it is the power of two that gives as many blocks as there are scales,
    or else the length of the axis divided by their number.
    """
    return elements * _spread("scales", scales, elements.shape)


@op(
    inputs=Inputs(
        {
            "a": _ELEMENTS.over("M K"),
            "b": _ELEMENTS.over("K N"),
            "a_scales": _SCALES.over("m k", "", "k"),
            "b_scales": _SCALES.over("j n", "", "n"),
        },
        {"M": 16, "K": 64, "N": 32, "m": 16, "k": 1, "j": 1, "n": 32},
        batch="M",
        along="K",
        others="N",
        blocks={"m": "M", "k": "K", "j": "K", "n": "N"},
        tiles=lambda params: _TILES,
        longest=4099,
        recipes=("one_sign.positive",),
    ),
    outputs=_ANY_DTYPE,
    points=[
        Point(([[448, 448]], [[448], [448]], 2, 0.5), [[401408]], ([[448, 448]], [[448], [448]], 200704, 802816)),
        Point(([[1, 1, 1]], [[1], [2], [4]], [[1, 10]], [[1], [100]]), [[4003]]),
    ],
)
def scaled_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array) -> Array:
    """dequantize(a [M, K], a_scales) @ dequantize(b [K, N], b_scales), in the dtype of the scales.

    Scales are scalars, [M, 1] and [1, N], or one for each block along either axis.
    """
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    require(fits, f"`a` must be [M, K] and `b` [K, N], not {a.shape} and {b.shape}")
    left = jnp.atleast_2d(_spread("a_scales", a_scales, a.shape))
    right = jnp.atleast_2d(_spread("b_scales", b_scales, b.shape))
    if left.shape[1] == len(right) == 1:  # as kernels do, so that the factors of the product stay exact
        return matmul(a, b) * left * right
    return matmul(a * left, b * right)
