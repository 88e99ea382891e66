"""Pooling over [N, C, ...] arrays. `stride` defaults to the kernel size."""

import dataclasses
from math import inf, nan

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import per_axis, require
from refops._inputs import REAL, Inputs
from refops._op import Point, op
from refops._windows import Size, largest, longest, room_for, spatial, windows
from refops.reductions import max, mean

_VARIANTS = [{"kernel": 3, "stride": 2, "padding": 1}, {"kernel": 2}]
_AVERAGES = [*_VARIANTS, {"kernel": 3, "padding": 1, "count_include_pad": False}]


def _inputs(lengths: str, **sizes: int) -> Inputs:
    *leading, last = lengths.split()
    return Inputs(
        {"x": REAL.over(f"N C {lengths}")},
        {"N": 2, "C": 4, **sizes},
        batch="N",
        along=last,
        others=" ".join(["C", *leading]),
        longest=longest(1 + len(leading)),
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
    inputs=_inputs("D H W", C=2, D=3, H=4, W=6),
    variants=_VARIANTS,
    points=[Point([[[[[1]], [[1]]]]], [[[[[1]]]]], [[[[[0.5]], [[0.5]]]]], {"kernel": (2, 1, 1)})],
)
def max_pool3d(x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0) -> Array:
    """The maximum of each window of x [N, C, D, H, W], padded with -inf. NaN wins, and ties share the gradient."""
    return max(_pools(x, 3, kernel, stride, padding, -inf), axis=2)


def _average(x: Array, rank: int, kernel: Size, stride: Size | None, padding: Size, count_include_pad: bool) -> Array:
    average = mean(_pools(x, rank, kernel, stride, padding, 0), axis=2)
    if count_include_pad:
        return average
    return average / mean(_pools(jnp.ones((1, 1, *x.shape[2:]), x.dtype), rank, kernel, stride, padding, 0), axis=2)


@op(
    inputs=_inputs("L", L=32),
    variants=_AVERAGES,
    points=[Point([[[8]]], [[[4]]], [[[0.5]]], {"kernel": 2, "padding": 1})],
)
def avg_pool1d(
    x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0, count_include_pad: bool = True
) -> Array:
    """The mean of each window of x [N, C, L]. Padding counts as zeros unless `count_include_pad` is False."""
    return _average(x, 1, kernel, stride, padding, count_include_pad)


@op(
    inputs=_inputs("H W", H=6, W=8),
    variants=_AVERAGES,
    points=[Point([[[[8]]]], [[[[2]]]], [[[[0.25]]]], {"kernel": 2, "padding": 1})],
)
def avg_pool2d(
    x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0, count_include_pad: bool = True
) -> Array:
    """The mean of each window of x [N, C, H, W]. Padding counts as zeros unless `count_include_pad` is False."""
    return _average(x, 2, kernel, stride, padding, count_include_pad)


@op(
    inputs=_inputs("D H W", C=2, D=3, H=4, W=6),
    variants=_AVERAGES,
    points=[Point([[[[[8]]]]], [[[[[1]]]]], [[[[[0.125]]]]], {"kernel": 2, "padding": 1})],
)
def avg_pool3d(
    x: Array, *, kernel: Size, stride: Size | None = None, padding: Size = 0, count_include_pad: bool = True
) -> Array:
    """The mean of each window of x [N, C, D, H, W]. Padding counts as zeros unless `count_include_pad` is False."""
    return _average(x, 3, kernel, stride, padding, count_include_pad)


def _in_bins(x: Array, axis: int, count: int) -> Array:
    """The means of so many bins along an axis."""
    length = x.shape[axis]
    starts, stops = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    places = starts[:, None] + np.arange((stops - starts).max())
    bins = jnp.moveaxis(x, axis, -1)[..., places.clip(max=length - 1)]
    totals = jnp.where(places < stops[:, None], bins, 0).sum(-1)
    return jnp.moveaxis(totals / (stops - starts).astype(x.dtype), -1, axis)


@op(
    inputs=dataclasses.replace(_inputs("H W", H=6, W=8), fit=None),
    variants=[{"size": (4, 3)}, {"size": 1}, {"size": 7}],
    points=[
        Point([[[[2, 4, 8]]]], [[[[3, 6]]]], [[[[0.5, 1, 0.5]]]], {"size": (1, 2)}),
        Point([[[[nan, 4, 8]]]], [[[[nan, 6]]]], params={"size": (1, 2)}),
    ],
)
def adaptive_avg_pool2d(x: Array, *, size: Size) -> Array:
    """The means of x [N, C, H, W] over a grid of `size` bins. Of n bins, bin i runs from ⌊i·H/n⌋ to ⌈(i+1)·H/n⌉."""
    spatial(x, 2)
    require(x.shape[2] and x.shape[3], f"`x` has shape {x.shape}; there is no mean of an empty image")
    height, width = per_axis("size", size, 2, 1)
    return _in_bins(_in_bins(x, 3, width), 2, height)
