"""Gaussian elimination in NumPy, on one draw. It goes column by column, through a whole batch at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def lu(a: np.ndarray) -> Any:
    """The two factors in one matrix, the row that each was exchanged with, and the order of the rows."""
    rows, columns = a.shape[-2:]
    factors = a.reshape(-1, rows, columns).copy()
    each, swaps = np.arange(len(factors)), np.zeros((len(factors), min(rows, columns)), "int32")
    order = np.tile(np.arange(rows, dtype="int32"), (len(factors), 1))
    for i in range(min(rows, columns)):
        swaps[:, i] = best = i + abs(factors[:, i:, i]).argmax(1)
        for x in (factors, order):
            x[each, i], x[each, best] = x[each, best], x[each, i]
        pivots = factors[:, i, i, None]
        factors[:, i + 1 :, i] /= np.where(pivots == 0, 1, pivots)
        factors[:, i + 1 :, i + 1 :] -= factors[:, i + 1 :, i, None] * factors[:, i, None, i + 1 :]
    return [factors.reshape(a.shape), swaps.reshape(*a.shape[:-2], -1), order.reshape(a.shape[:-1])]


def _substitution(a: np.ndarray, b: np.ndarray, lower: bool, has_a_unit_diagonal: bool) -> np.ndarray:
    """The x with a x = b."""
    x, order = b.copy(), a.shape[-1]
    for i in range(order) if lower else reversed(range(order)):
        known = slice(i) if lower else slice(i + 1, None)
        x[..., i : i + 1, :] -= a[..., i : i + 1, known] @ x[..., known, :]
        if not has_a_unit_diagonal:
            x[..., i, :] /= a[..., i, i, None]
    return x


def solved_by(solve: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray, params: Mapping[str, Any]) -> np.ndarray:
    """JAX's `triangular_solve` on either side, by one for the left side. `a` is conjugated already if it is to be."""
    left_side, lower = params["left_side"], params["lower"]
    if params["transpose_a"] == left_side:  # x a = b is aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    x = solve(a, b if left_side else b.mT, lower, params["unit_diagonal"])
    return x if left_side else x.mT


def triangular_solve(a: np.ndarray, b: np.ndarray, **params: Any) -> Any:
    return [solved_by(_substitution, a.conj() if params["conjugate_a"] else a, b, params)]
