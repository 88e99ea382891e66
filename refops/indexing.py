"""Gathering and scattering. Repeated indices accumulate, and an index out of range gives NaN."""

from collections.abc import Mapping
from math import nan
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import axis_of, require
from refops._inputs import REAL, Arg, Inputs
from refops._op import Point, op


def _room_for_padding(sizes: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
    return {"V": max(sizes["V"], abs(params["padding_idx"] or 0) + 1)}


@op(
    inputs=Inputs(
        {"indices": Arg("N", role="index", bound=(1, 0)), "weight": REAL.over("V D")},
        {"N": 32, "V": 12, "D": 16},
        batch="N",
        along="D",
        others="V",
        longest=1031,
        fit=_room_for_padding,
    ),
    variants=[{}, {"padding_idx": 1}],
    points=[Point(([1, 1], [[5], [7]]), [[7], [7]], [[0], [2]]), Point(([2, -1], [[5], [7]]), [[nan], [nan]])],
)
def embedding(indices: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    """The rows of weight [V, D] that `indices` pick.

    The row `padding_idx` is returned but gets no gradient. An index that is negative or too large gives NaN.
    """
    require(weight.ndim == 2 and len(weight), f"`weight` must be [V, D] with V above 0, but has shape {weight.shape}")
    indices = indices.astype(int)
    valid = (indices >= 0) & (indices < len(weight))
    picked = weight[jnp.where(valid, indices, 0)]
    if padding_idx is not None:
        inside = isinstance(padding_idx, int) and -len(weight) <= padding_idx < len(weight)
        require(inside, f"`padding_idx` is {padding_idx}, but `weight` has {len(weight)} rows")
        picked = jnp.where((indices == padding_idx % len(weight))[..., None], lax.stop_gradient(picked), picked)
    return jnp.where(valid[..., None], picked, nan)


def _same_rows(sizes: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
    return {} if params["axis"] in (0, -2) else {"V": sizes["N"]}


@op(
    inputs=Inputs(
        {"x": REAL.over("V D"), "index": Arg("N D", role="index", bound=(0, None)), "src": REAL.over("N D")},
        {"N": 32, "V": 6, "D": 16},
        batch="N",
        along="D",
        others="V",
        longest=1031,
        fit=_same_rows,
    ),
    variants=[{}, {"axis": 1}],
    points=[Point(([1, 1], [0, 0], [2, 3]), [6, 1], ([1, 1], [1, 1])), Point(([1, 1], [2], [5]), [nan, nan])],
)
def scatter_add(x: Array, index: Array, src: Array, *, axis: int = 0) -> Array:
    """x with each element of src added at the place along `axis` that `index` gives.

    An index that is negative or too large turns its whole line along `axis` into NaN.
    """
    axis = axis_of(x, axis)
    require(index.shape == src.shape, f"`index` {index.shape} and `src` {src.shape} must have the same shape")
    fits = src.ndim == x.ndim and all(src.shape[i] == x.shape[i] for i in range(x.ndim) if i != axis)
    require(fits, f"`src` {src.shape} must match `x` {x.shape} on every axis but {axis}")
    index = index.astype(int)
    places = list(jnp.indices(src.shape, sparse=True))
    places[axis] = index
    invalid = ((index < 0) | (index >= x.shape[axis])).any(axis, keepdims=True)
    return jnp.where(invalid, nan, x.at[tuple(places)].add(src) if x.size else x)
