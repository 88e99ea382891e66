"""Gaussian elimination in NumPy, on one draw. It goes column by column, through a whole batch at once."""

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


def triangular_solve(
    a: np.ndarray, b: np.ndarray, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, **params: Any
) -> Any:
    a = a.conj() if conjugate_a else a
    if transpose_a == left_side:  # x a = b is aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    x, order = (b if left_side else b.mT).copy(), a.shape[-1]
    for i in range(order) if lower else reversed(range(order)):
        known = slice(i) if lower else slice(i + 1, None)
        x[..., i : i + 1, :] -= a[..., i : i + 1, known] @ x[..., known, :]
        if not params["unit_diagonal"]:
            x[..., i, :] /= a[..., i, i, None]
    return [x if left_side else x.mT]
