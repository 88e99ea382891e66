"""Matrix products, always at full precision: never TF32."""

from math import inf, nan

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import broadcast_shape, require
from refops._inputs import REAL, WEIGHT, Arg, Inputs
from refops._op import Point, op


def _inputs(**args: Arg) -> Inputs:
    sizes = {"M": 16, "K": 64, "N": 32}
    return Inputs(args, sizes, batch="M", along="K", others="N", hollow=True, longest=4099, complex=True)


@op(
    inputs=_inputs(a=REAL.over("M K"), b=REAL.over("K N")),
    points=[Point(([1024.5], [[1]]), [1024.5], ([1], [[1024.5]])), Point(([], []), 0), Point(([0, 1], [inf, 1]), nan)],
)
def matmul(a: Array, b: Array) -> Array:
    """a @ b, with leading axes broadcast. An empty inner axis gives zeros."""
    fits = a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]
    require(fits, f"the inner lengths of `a` {a.shape} and `b` {b.shape} must match")
    broadcast_shape(a=a.shape[:-2], b=b.shape[:-2])
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@op(
    inputs=_inputs(x=REAL.over("M K"), weight=WEIGHT.over("N K"), bias=WEIGHT.over("N")),
    points=[Point(([1, 2], [[3, 4]], [5]), [16], ([3, 4], [[1, 2]], [1]))],
)
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weightᵀ + bias, where weight is [out, in]. An empty batch gives zero gradients."""
    fits = x.ndim and weight.ndim == 2 and weight.shape[1] == x.shape[-1]
    require(fits, f"`weight` must be [out, in] and `x` [..., in], not {weight.shape} and {x.shape}")
    if bias is None:
        return matmul(x, weight.T)
    require(bias.shape == weight.shape[:1], f"`bias` must have shape {weight.shape[:1]}, not {bias.shape}")
    return matmul(x, weight.T) + bias
