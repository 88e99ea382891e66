"""Factorisations, solutions and Fourier transforms of arrays of balls, along their last axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flint import acb, arb

from checks.balls.arrays import each


def conjugate(x: np.ndarray) -> np.ndarray:
    return each(lambda z: z.conjugate() if isinstance(z, acb) else z, x)


def for_each_matrix(function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    arrays = tuple(np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in arrays)
    found = [function(*(x[place].copy() for x in arrays)) for place in np.ndindex(batch)]
    return [np.stack(own).reshape(*batch, *own[0].shape) for own in zip(*found, strict=True)]


def _lu(a: np.ndarray) -> Any:
    rows, columns = a.shape
    swaps, order = np.zeros(min(rows, columns), "int32"), np.arange(rows, dtype="int32")
    for i in range(len(swaps)):
        swaps[i] = best = i + int(each(lambda z: z.abs_lower(), a[i:, i]).argmax())
        a[[i, best]], order[[i, best]] = a[[best, i]], order[[best, i]]
        if a[i, i] != 0 or not a[i, i].is_exact():
            a[i + 1 :, i] /= a[i, i]
        a[i + 1 :, i + 1 :] -= a[i + 1 :, i, None] * a[i, None, i + 1 :]
    return a, swaps, order


def lu(a: np.ndarray) -> list[np.ndarray]:
    """The two factors in one matrix, the row that each was exchanged with, and the order of the rows."""
    return for_each_matrix(_lu, a)


def from_lu(factors: np.ndarray, swaps: np.ndarray) -> np.ndarray:
    """The square matrix that has these."""

    def product(factors: np.ndarray, swaps: np.ndarray) -> Any:
        a = (np.tril(factors, -1) + np.eye(len(factors), dtype=object)) @ np.triu(factors)
        for i, other in reversed(list(enumerate(swaps[0]))):
            a[[i, other]] = a[[other, i]]
        return [a]

    return for_each_matrix(product, factors, swaps[..., None, :])[0]


def triangular_solve(a: np.ndarray, b: np.ndarray, lower: bool, has_a_unit_diagonal: bool = False) -> np.ndarray:
    """The x with a x = b."""

    def solve(a: np.ndarray, x: np.ndarray) -> Any:
        for i in range(len(a)) if lower else reversed(range(len(a))):
            known = slice(i) if lower else slice(i + 1, None)
            x[i] -= (a[i, known, None] * x[known]).sum(0)
            if not has_a_unit_diagonal:
                x[i] /= a[i, i]
        return [x]

    return for_each_matrix(solve, a, b)[0]


def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def one(a: np.ndarray, b: np.ndarray) -> Any:
        factors, _, order = _lu(a)
        return [triangular_solve(factors, triangular_solve(factors, b[order], True, True), False)]

    return for_each_matrix(one, a, b)[0]


def determinant(a: np.ndarray) -> np.ndarray:
    factors, swaps, _ = lu(a)
    exchanges = (swaps != np.arange(swaps.shape[-1])).sum(-1)
    return np.diagonal(factors, 0, -2, -1).prod(-1) * (1 - 2 * (exchanges % 2)).astype(object)


def cholesky(a: np.ndarray) -> np.ndarray:
    """The lower factor, from the lower half."""

    def factor(a: np.ndarray) -> Any:
        lower = np.full(a.shape, arb(0))
        for i in range(len(a)):
            column = a[i:, i] - (lower[i:, :i] * conjugate(lower[i, :i])).sum(1)
            lower[i:, i] = column / column[0].real.sqrt()
        return [lower]

    return for_each_matrix(factor, a)[0]


def fourier(x: np.ndarray, axes: Sequence[int], inverse: bool = False) -> np.ndarray:
    """The inverse divides by the length."""
    for axis in axes:
        rows = np.moveaxis(x, axis, -1).copy()
        for place in np.ndindex(rows.shape[:-1]):
            rows[place] = acb.dft(list(rows[place]), inverse)
        x = np.moveaxis(rows, -1, axis)
    return x


def fourier_to_real(x: np.ndarray, axes: Sequence[int], length: int) -> np.ndarray:
    """The inverse transform of a spectrum of which the last of the axes holds only the first half."""
    half = np.moveaxis(fourier(x, axes[:-1], True), axes[-1], -1)[..., : length // 2 + 1]
    whole = np.concatenate([half, conjugate(half[..., 1 : (length + 1) // 2][..., ::-1])], -1)
    return np.moveaxis(each(lambda z: z.real, fourier(whole, [-1], True)), -1, axes[-1])
