"""Layers that standardise their input. They take two passes, so a large mean costs no accuracy."""

import math
from collections.abc import Mapping
from math import nan
from typing import Any

import jax.numpy as jnp
from jax import Array

from refops._arguments import require
from refops._exact import root_of, unrounded
from refops._inputs import REAL, WEIGHT, Arg, Inputs, rows
from refops._numerics import centred, scale_of
from refops._op import Point, op
from refops._outputs import Outputs
from refops.norms import var
from refops.reductions import mean

_EPS = [{}, {"eps": 0.01}]


def _unit_rms(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    """x / √(mean(x²) + eps). The result does not depend on the scale, so holding that fixed is exact at every order."""
    require(eps >= 0, f"`eps` must not be negative, not {eps}")
    if x.size == 0:
        return x
    scale = scale_of(x, axes, math.sqrt(eps))
    scaled = x / scale
    return scaled / jnp.sqrt(jnp.mean(scaled * scaled, axes, keepdims=True) + (root_of(eps) / scale) ** 2)


def _standardised(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    return _unit_rms(centred(x, axes), axes, eps)


def _affine(y: Array, weight: Array | None, bias: Array | None, axis: int) -> Array:
    shape = [-1 if one == axis % y.ndim else 1 for one in range(y.ndim)]
    for name, given in (("weight", weight), ("bias", bias)):
        if given is not None:
            require(given.shape == (y.shape[axis],), f"`{name}` must have shape ({y.shape[axis]},), not {given.shape}")
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _needs_axes(x: Array, least: int, layout: str) -> None:
    require(x.ndim >= least, f"`x` must be {layout}, but has shape {x.shape}")


@op(
    inputs=rows(extra={"weight": WEIGHT.over("D"), "bias": WEIGHT.over("D")}),
    variants=_EPS,
    points=[Point([1234.5] * 3, [0, 0, 0]), Point([1e30, -1e30], [1, -1]), Point([1, nan], [nan, nan])],
)
def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """(x - mean) / √(var + eps) · weight + bias over the last axis. A constant row gives the bias."""
    _needs_axes(x, 1, "[..., features]")
    return _affine(_standardised(x, (x.ndim - 1,), eps), weight, bias, -1)


@op(
    inputs=rows(extra={"weight": WEIGHT.over("D")}),
    variants=_EPS,
    points=[Point([0, 0], [0, 0], [1000, 1000]), Point([1e30, -1e30], [1, -1])],
)
def rms_norm(x: Array, weight: Array | None = None, *, eps: float = 1e-6) -> Array:
    """x / √(mean(x²) + eps) · weight over the last axis, without overflow."""
    _needs_axes(x, 1, "[..., features]")
    return _affine(_unit_rms(x, (x.ndim - 1,), eps), weight, None, -1)


@op(
    inputs=rows(extra={"residual": REAL.over("N D"), "weight": WEIGHT.over("D")}),
    outputs=Outputs(optional=(1,)),
    variants=_EPS,
    points=[Point(([1, -2], [-1, 2]), ([0, 0], [0, 0]), ([1000, 1000], [1000, 1000]))],
)
def add_rms_norm(x: Array, residual: Array, weight: Array | None = None, *, eps: float = 1e-6) -> tuple[Array, Array]:
    """Returns rms_norm(x + residual), and then the sum x + residual, which is the next residual."""
    require(residual.shape == x.shape, f"`residual` {residual.shape} must have the shape of `x` {x.shape}")
    total = x + residual
    return rms_norm(total, weight, eps=eps), total


def _channels(dims: str, sizes: dict[str, int], **traits: Any) -> Inputs:
    args = {"x": REAL.over(dims), "weight": WEIGHT.over("C"), "bias": WEIGHT.over("C")}
    return Inputs(args, sizes, batch="N", longest=4099, **traits)


def _two_or_none(name: str) -> Any:
    """Libraries refuse statistics of a single value."""
    return lambda sizes, params: {name: 2} if sizes[name] == 1 else {}


@op(
    inputs=_channels("N C", {"N": 32, "C": 16}, along="N", others="C", rows=(0,), fit=_two_or_none("N")),
    variants=_EPS,
    points=[Point([[7, nan], [7, 1]], [[0, nan], [0, nan]])],
)
def batch_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Each channel (axis 1) standardised by the statistics of this batch. An empty batch gives zero gradients."""
    _needs_axes(x, 2, "[batch, channels, ...]")
    return _affine(_standardised(x, (0, *range(2, x.ndim)), eps), weight, bias, 1)


@op(
    inputs=Inputs(
        {
            "x": REAL.over("N C", "N C H", "N C H W"),
            "running_mean": WEIGHT.over("C"),
            "running_var": Arg("C", "weight", low=0),
        },
        {"N": 32, "C": 16},
        along="N",
        others="C H W",
        rows=(0,),
        longest=4099,
        fit=_two_or_none("N"),
    ),
    variants=[{}, {"momentum": 0.9, "correction": 0}],
    points=[
        Point(([[1], [3]], [0], [4]), ([1], [3]), ([[0.25], [0.25]], [0.5], [0]), {"momentum": 0.5}),
        Point(([[1e6], [1e6 + 2]], [0], [0]), ([1e6 + 1], [2]), params={"momentum": 1.0}),
    ],
)
def batch_norm_update(
    x: Array, running_mean: Array, running_var: Array, *, momentum: float = 0.1, correction: float = 1
) -> tuple[Array, Array]:
    """The running mean and variance of each channel (axis 1), moved by `momentum` towards those of this batch.

    The batch's variance divides by n - correction, as PyTorch's does. An empty batch leaves both as they are.
    """
    _needs_axes(x, 2, "[batch, channels, ...]")
    for name, given in (("running_mean", running_mean), ("running_var", running_var)):
        require(given.shape == x.shape[1:2], f"`{name}` must have shape {x.shape[1:2]}, not {given.shape}")
    if x.size == 0:
        return running_mean, running_var
    axes, rest = (0, *range(2, x.ndim)), 1 - unrounded(momentum)
    return (
        rest * running_mean + momentum * mean(x, axis=axes),
        rest * running_var + momentum * var(x, axis=axes, correction=correction),
    )


def _whole_groups(sizes: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
    return {"C": sizes["C"] + -sizes["C"] % max(params["num_groups"], 1), "L": max(sizes["L"], 2)}


@op(
    inputs=_channels("N C L", {"N": 4, "C": 8, "L": 16}, along="L", others="C", rows=(1, 2), fit=_whole_groups),
    variants=[{"num_groups": 2}, {"eps": 0.01}],
    points=[Point([[5, 5, -1e9, 1e9]], [[0, 0, -1, 1]], params={"num_groups": 2})],
)
def group_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, num_groups: int = 1, eps: float = 1e-5
) -> Array:
    """Each sample standardised over each group of channels (axis 1). A constant group gives the bias."""
    _needs_axes(x, 2, "[batch, channels, ...]")
    divides = isinstance(num_groups, int) and num_groups > 0 and x.shape[1] % num_groups == 0
    require(divides, f"`num_groups` is {num_groups}, which does not divide {x.shape[1]} channels")
    grouped = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    return _affine(_standardised(grouped, (2,), eps).reshape(x.shape), weight, bias, 1)


@op(
    inputs=_channels("N C L", {"N": 4, "C": 4, "L": 32}, along="L", others="C", fit=_two_or_none("L")),
    variants=_EPS,
    points=[Point([[[5, 5], [-1e9, 1e9]]], [[[0, 0], [-1, 1]]])],
)
def instance_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Each channel (axis 1) of each sample standardised over the remaining axes."""
    _needs_axes(x, 3, "[batch, channels, length, ...]")
    return _affine(_standardised(x, tuple(range(2, x.ndim)), eps), weight, bias, 1)
