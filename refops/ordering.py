"""Sorting. Tied elements share their gradients evenly, and NaN sorts as the largest value."""

from collections.abc import Mapping
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import axis_of, require
from refops._inputs import rows
from refops._op import Point, op
from refops._outputs import Convention, Outputs
from refops._rules import with_jvp


def _sorted_jvp(x: Array, value: Array, t: Array) -> Array:
    width = x.shape[-1]
    fresh = jnp.concatenate([jnp.ones_like(value[..., :1], bool), value[..., 1:] != value[..., :-1]], -1)
    group = jnp.cumsum(fresh.ravel()) - 1
    moved = jnp.take_along_axis(t, jnp.argsort(lax.stop_gradient(x), -1), -1).ravel()
    members = jnp.zeros(x.size, x.dtype).at[group].add(1)
    return (jnp.zeros(x.size, t.dtype).at[group].add(moved)[group] / members[group]).reshape(*x.shape[:-1], width)


@with_jvp(_sorted_jvp)
def _sorted(x: Array) -> Array:
    return jnp.sort(x, -1)


@op(
    inputs=rows(maskable=True, longest=4099),
    variants=[{}, {"axis": 0, "descending": True}],
    points=[Point([2, nan, -inf], [-inf, 2, nan]), Point([1, 1], [1, 1], [1, 1])],
)
def sort(x: Array, *, axis: int = -1, descending: bool = False) -> Array:
    """The elements in order along `axis`. NaN counts as largest, and ties share their gradients evenly."""
    axis = axis_of(x, axis)
    if x.size == 0:
        return x
    rising = _sorted(jnp.moveaxis(x, axis, -1))
    return jnp.moveaxis(rising[..., ::-1] if descending else rising, -1, axis)


def _room_for_k(sizes: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
    name = "N" if params["axis"] in (0, -2) else "D"
    return {name: max(sizes[name], params["k"])}


def _tied_positions(actual: Any, x: Any, *, k: int, axis: int, largest: bool) -> Any:
    if actual.dtype.kind == "f":
        return np.zeros(actual.shape, bool)
    rising = np.sort(x, axis)
    best = np.take(np.flip(rising, axis) if largest else rising, range(k), axis)
    found = np.take_along_axis(x, actual.clip(0, x.shape[axis] - 1), axis)
    right = ((found == best) | (np.isnan(found) & np.isnan(best))) & (actual >= 0) & (actual < x.shape[axis])
    return right & (np.diff(np.sort(actual, axis), axis=axis) != 0).all(axis, keepdims=True)


@op(
    inputs=rows(maskable=True, longest=4099, fit=_room_for_k),
    outputs=Outputs(optional=(1,)),
    variants=[{"k": 3}, {"k": 2, "axis": 0, "largest": False}],
    points=[Point([1, 3, 3], ([3], [1]), [0, 0.5, 0.5]), Point([inf, nan], ([nan], [1]))],
    conventions=[Convention("other tied positions are returned", _tied_positions)],
)
def topk(x: Array, *, k: int = 1, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The k largest (or smallest) elements in order, and their positions. Among ties the earliest come first."""
    axis = axis_of(x, axis)
    require(isinstance(k, int) and 0 <= k <= x.shape[axis], f"`k` must be from 0 to {x.shape[axis]}, not {k}")
    positions = jnp.argsort(lax.stop_gradient(x), axis, descending=largest, stable=True)
    values = sort(x, axis=axis, descending=largest)
    return lax.slice_in_dim(values, 0, k, axis=axis), lax.slice_in_dim(positions, 0, k, axis=axis)
