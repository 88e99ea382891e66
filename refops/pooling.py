"""Pooling over [N, C, ...] arrays. `stride` defaults to the kernel size."""

from math import inf, nan

import jax.numpy as jnp
from jax import Array

from refops._arguments import per_axis, require
from refops._inputs import REAL, Inputs
from refops._op import Point, op
from refops._windows import Size, largest, room_for, spatial, windows
from refops.reductions import max, mean

_VARIANTS = [{"kernel": 3, "stride": 2, "padding": 1}, {"kernel": 2}]


def _inputs(lengths: str, **sizes: int) -> Inputs:
    *leading, last = lengths.split()
    return Inputs(
        {"x": REAL.over(f"N C {lengths}")},
        {"N": 2, "C": 4, **sizes},
        batch="N",
        along=last,
        others=" ".join(["C", *leading]),
        longest=1031,
        fit=room_for(lengths, lambda params: largest(params["kernel"])),
    )


def _pools(x: Array, rank: int, kernel: Size, stride: Size | None, padding: Size, fill: float) -> Array:
    spatial(x, rank)
    sizes = per_axis("kernel", kernel, rank, 1)
    fits = all(2 * p <= k for p, k in zip(per_axis("padding", padding, rank, 0), sizes, strict=True))
    require(fits, f"`padding` ({padding}) must be at most half of `kernel` ({kernel})")
    return windows(x, sizes, sizes if stride is None else stride, padding, 1, fill)


@op(
    inputs=_inputs("L", L=32),
    variants=_VARIANTS,
    points=[
        Point([[[2, 2, -3, -4]]], [[[2, -3]]], [[[0.5, 0.5, 1, 0]]], {"kernel": 2}),
        Point([[[nan, 1]]], [[[nan]]], params={"kernel": 2}),
    ],
)
def max_pool1d(x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0) -> Array:
    """The maximum of each window of x [N, C, L], padded with -inf. NaN wins, and ties share the gradient evenly."""
    return max(_pools(x, 1, kernel, stride, padding, -inf), axis=2)


@op(
    inputs=_inputs("H W", H=6, W=8),
    variants=_VARIANTS,
    points=[Point([[[[1, 1], [1, 1]]]], [[[[1]]]], [[[[0.25, 0.25], [0.25, 0.25]]]], {"kernel": 2})],
)
def max_pool2d(x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0) -> Array:
    """The maximum of each window of x [N, C, H, W], padded with -inf. NaN wins, and ties share the gradient evenly."""
    return max(_pools(x, 2, kernel, stride, padding, -inf), axis=2)


@op(
    inputs=_inputs("H W", H=6, W=8),
    variants=[*_VARIANTS, {"kernel": 3, "padding": 1, "count_include_pad": False}],
    points=[Point([[[[8]]]], [[[[2]]]], [[[[0.25]]]], {"kernel": 2, "padding": 1})],
)
def avg_pool2d(
    x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0, count_include_pad: bool = True
) -> Array:
    """The mean of each window of x [N, C, H, W]. Padding counts as zeros unless `count_include_pad` is False."""
    average = mean(_pools(x, 2, kernel, stride, padding, 0), axis=2)
    if count_include_pad:
        return average
    return average / mean(_pools(jnp.ones((1, 1, *x.shape[2:]), x.dtype), 2, kernel, stride, padding, 0), axis=2)
