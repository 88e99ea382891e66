"""Convolutions (cross-correlations, as in PyTorch) over [N, C, ...] arrays."""

import itertools
import math
from collections.abc import Mapping
from math import nan
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import per_axis, require
from refops._inputs import REAL, WEIGHT, Inputs
from refops._op import Point, op
from refops._windows import Size, largest, spatial, windows

_VARIANTS = [{"padding": 1}, {}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}]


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
    return Inputs(args, {"N": 2, "S": 3, **sizes}, batch="N", along=lengths[-1], others=others, longest=1031, fit=fit)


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
    """x [N, C, L] correlated with w [O, C / groups, K]. A NaN reaches only the windows that hold it."""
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
    inputs=_inputs("N C H W", "C O/G S S", C=4, O=8, H=6, W=8),
    variants=[{"stride": 2, "padding": 1, "output_padding": 1}, {}, {"dilation": 2, "groups": 2}],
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
    _check(x, w, 2, groups)
    require(len(w) == x.shape[1], f"axis 0 of `w` {w.shape} must match the channels of `x` {x.shape}")
    strides, dilations = per_axis("stride", stride, 2, 1), per_axis("dilation", dilation, 2, 1)
    cut, extra = per_axis("padding", padding, 2, 0), per_axis("output_padding", output_padding, 2, 0)
    spans = [(k - 1) * d for k, d in zip(w.shape[2:], dilations, strict=True)]
    lengths = [(x.shape[2 + i] - 1) * strides[i] + spans[i] + 1 + extra[i] for i in range(2)]
    require(all(lengths[i] > 2 * cut[i] for i in range(2)), f"`padding` of {padding} leaves no output")
    stamps = jnp.einsum(
        "ngchw,gcoij->ijngohw",
        x.reshape(len(x), groups, len(w) // groups, *x.shape[2:]),
        w.reshape(groups, len(w) // groups, *w.shape[1:]),
        precision=lax.Precision.HIGHEST,
    ).reshape(*w.shape[2:], len(x), groups * w.shape[1], *x.shape[2:])
    y = jnp.zeros((len(x), groups * w.shape[1], *lengths), x.dtype)
    for tap in itertools.product(*map(range, w.shape[2:])):
        widths = [(tap[i] * dilations[i], spans[i] - tap[i] * dilations[i] + extra[i], strides[i] - 1) for i in (0, 1)]
        y = y + lax.pad(stamps[tap], jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths])
    return y[:, :, cut[0] : lengths[0] - cut[0], cut[1] : lengths[1] - cut[1]]
