"""Convolutions (cross-correlations, as in PyTorch) over [N, C, ...] arrays."""

import functools
import math
from collections.abc import Mapping
from math import nan
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import per_axis, require
from refops._inputs import REAL, WEIGHT, Inputs
from refops._op import Point, op
from refops._windows import Size, largest, longest, spatial, windows

_VARIANTS = [{"padding": 1}, {}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}]
_TRANSPOSED = [{"stride": 2, "padding": 1, "output_padding": 1}, {}, {"dilation": 2, "groups": 2}]


def _inputs(x: str, w: str, **sizes: int) -> Inputs:
    lengths = x.split()[2:]

    def fit(sizes: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
        groups = max(params["groups"], 1)
        channels = {name: sizes[name] + -sizes[name] % groups for name in "CO"}
        span = max((sizes["S"] - 1) * largest(params["dilation"]) + 1, 2 * largest(params["padding"]))
        room = {name: max(sizes[name], span) for name in lengths}
        return {**channels, **room, "C/G": channels["C"] // groups, "O/G": channels["O"] // groups}

    args = {"x": REAL.over(x), "w": WEIGHT.over(w)}
    others = " ".join(["C", "O", *lengths[:-1]])
    usual = {"N": 2, "S": 3, **sizes}
    return Inputs(args, usual, batch="N", along=lengths[-1], others=others, longest=longest(len(lengths)), fit=fit)


def _check(x: Array, w: Array, rank: int, groups: int) -> None:
    spatial(x, rank)
    require(w.ndim == x.ndim, f"`w` must have {x.ndim} axes, but has shape {w.shape}")
    divides = isinstance(groups, int) and groups > 0 and w.shape[0] % groups == 0
    require(divides, f"`groups` is {groups}, which does not divide axis 0 of `w` {w.shape}")


def _convolve(x: Array, w: Array, rank: int, stride: Size, padding: Size, dilation: Size, groups: int) -> Array:
    _check(x, w, rank, groups)
    require(w.shape[1] * groups == x.shape[1], f"`w` {w.shape} in {groups} group(s) does not fit `x` {x.shape}")
    taps = windows(x, w.shape[2:], stride, padding, dilation, 0)
    positions, depth = taps.shape[3:], math.prod(w.shape[1:])
    y = jnp.einsum(
        "ngkp,gok->ngop",
        taps.reshape(len(x), groups, depth, math.prod(positions)),
        w.reshape(groups, len(w) // groups, depth),
        precision=lax.Precision.HIGHEST,
    )
    return y.reshape(len(x), len(w), *positions)


@op(
    inputs=_inputs("N C L", "O C/G S", C=8, O=8, L=32),
    variants=_VARIANTS,
    points=[Point(([[[1, 2, 3, nan]]], [[[10, 1]]]), [[[12, 23, nan]]])],
)
def conv1d(x: Array, w: Array, *, stride: Size = 1, padding: Size = 0, dilation: Size = 1, groups: int = 1) -> Array:
    """x [N, C, L] correlated with w [O, C / groups, S]. A NaN reaches only the windows that hold it."""
    return _convolve(x, w, 1, stride, padding, dilation, groups)


@op(
    inputs=_inputs("N C H W", "O C/G S S", C=4, O=8, H=6, W=8),
    variants=_VARIANTS,
    points=[Point(([[[[1, 2]]]], [[[[10, 1]]]]), [[[[12]]]], ([[[[10, 1]]]], [[[[1, 2]]]]))],
)
def conv2d(x: Array, w: Array, *, stride: Size = 1, padding: Size = 0, dilation: Size = 1, groups: int = 1) -> Array:
    """x [N, C, H, W] correlated with w [O, C / groups, KH, KW]. An empty batch gives a zero gradient for w."""
    return _convolve(x, w, 2, stride, padding, dilation, groups)


@op(
    inputs=_inputs("N C D H W", "O C/G S S S", C=2, O=4, D=3, H=4, W=6),
    variants=_VARIANTS,
    points=[Point(([[[[[1]], [[2]]]]], [[[[[10]], [[1]]]]]), [[[[[12]]]]], ([[[[[10]], [[1]]]]], [[[[[1]], [[2]]]]]))],
)
def conv3d(x: Array, w: Array, *, stride: Size = 1, padding: Size = 0, dilation: Size = 1, groups: int = 1) -> Array:
    """x [N, C, D, H, W] correlated with w [O, C / groups, KD, KH, KW]."""
    return _convolve(x, w, 3, stride, padding, dilation, groups)


def _stamp(
    x: Array, w: Array, rank: int, stride: Size, padding: Size, output_padding: Size, dilation: Size, groups: int
) -> Array:
    """One axis at a time, each tap's products are moved to their places and added up."""
    _check(x, w, rank, groups)
    require(len(w) == x.shape[1], f"axis 0 of `w` {w.shape} must match the channels of `x` {x.shape}")
    strides, dilations = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    cut, extra = per_axis("padding", padding, rank, 0), per_axis("output_padding", output_padding, rank, 0)
    y = jnp.einsum(
        "ngcp,gcot->tngop",
        x.reshape(len(x), groups, len(w) // groups, math.prod(x.shape[2:])),
        w.reshape(groups, len(w) // groups, w.shape[1], math.prod(w.shape[2:])),
        precision=lax.Precision.HIGHEST,
    ).reshape(*w.shape[2:], len(x), groups * w.shape[1], *x.shape[2:])
    for i in range(rank):
        span, moved = (len(y) - 1) * dilations[i], []
        length = (x.shape[2 + i] - 1) * strides[i] + span + 1 + extra[i]
        require(length > 2 * cut[i], f"`padding` of {padding} leaves no output")
        for tap, products in enumerate(y):
            widths, start = [(0, 0, 0)] * products.ndim, tap * dilations[i]
            widths[i - rank] = (start, span - start + extra[i], strides[i] - 1)
            moved.append(lax.pad(products, jnp.zeros((), x.dtype), widths))
        y = lax.slice_in_dim(functools.reduce(jnp.add, moved), cut[i], length - cut[i], axis=i - rank)
    return y


@op(
    inputs=_inputs("N C L", "C O/G S", C=8, O=8, L=32),
    variants=_TRANSPOSED,
    points=[Point(([[[1, 2]]], [[[10, 1]]]), [[[10, 21, 2]]], ([[[11, 11]]], [[[3, 3]]]))],
)
def conv_transpose1d(
    x: Array,
    w: Array,
    *,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of conv1d: each element of x [N, C, L] adds its multiple of w [C, O / groups, S]."""
    return _stamp(x, w, 1, stride, padding, output_padding, dilation, groups)


@op(
    inputs=_inputs("N C H W", "C O/G S S", C=4, O=8, H=6, W=8),
    variants=_TRANSPOSED,
    points=[Point(([[[[1, 2]]]], [[[[10, 1]]]]), [[[[10, 21, 2]]]], ([[[[11, 11]]]], [[[[3, 3]]]]))],
)
def conv_transpose2d(
    x: Array,
    w: Array,
    *,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of conv2d: each element of x [N, C, H, W] adds its multiple of w [C, O / groups, KH, KW]."""
    return _stamp(x, w, 2, stride, padding, output_padding, dilation, groups)


@op(
    inputs=_inputs("N C D H W", "C O/G S S S", C=2, O=4, D=3, H=4, W=6),
    variants=_TRANSPOSED,
    points=[Point(([[[[[1, 2]]]]], [[[[[10, 1]]]]]), [[[[[10, 21, 2]]]]], ([[[[[11, 11]]]]], [[[[[3, 3]]]]]))],
)
def conv_transpose3d(
    x: Array,
    w: Array,
    *,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of conv3d: each element of x [N, C, D, H, W] adds its multiple of w [C, O / groups, KD, KH, KW]."""
    return _stamp(x, w, 3, stride, padding, output_padding, dilation, groups)
