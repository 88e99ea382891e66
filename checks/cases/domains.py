"""Brings generated values into an argument's domain, and reads off an example which domains it lies in."""

import math
from typing import Any

import numpy as np

from checks.core.domains import Domain, Structure
from checks.core.formats import Format, is_floating, narrow
from refops.toolkit import widen

_LEAST_EIGENVALUE = 1 / 8  # of the mean one: a matrix that stays positive definite when it is rounded to a half type
# A triangular matrix has at least this share of its largest number all along its diagonal, or its inverse explodes.
_LEAST_DIAGONAL = 1 / 2
_ROUNDINGS = 4  # by which an example may miss a structure
_FEWEST_TELLING = 4  # elements; the signs of fewer say nothing


def imposed(x: np.ndarray, domain: Domain, dtype: np.dtype) -> np.ndarray:
    """In float64, for an array that will be rounded to `dtype`."""
    with np.errstate(all="ignore"):
        if x.dtype.kind != "c" and (domain.low, domain.high) != (-math.inf, math.inf):
            x = _reflected(x, domain.low, domain.high).clip(*_held_by(dtype, domain.low, domain.high))
        return _structured(x, domain.structure) if domain.structure and x.size else x


def _reflected(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Values outside are mirrored at the bounds, so that small ones stay near a bound."""
    if math.isinf(high):
        return np.where(x < low, low + np.minimum(abs(x), low - x) if low > 0 else 2 * low - x, x)
    if math.isinf(low):
        return -_reflected(-x, -high, math.inf)
    width = high - low
    return np.where((x < low) | (x > high), high - abs((x - low) % (2 * width) - width) if width else low, x)


def _held_by(dtype: np.dtype, low: float, high: float) -> tuple[float, float]:
    """The nearest bounds inside these that the dtype holds, so that rounding carries no value outside."""
    format = Format.of(dtype)

    def raised(bound: float) -> float:
        rounded = format.round(np.asarray(bound)).item()
        above = bound + max(abs(bound) * format.eps / 2, format.subnormal / 2) * (1 + format.eps)
        return rounded if rounded >= bound else format.round(np.asarray(above)).item()

    return raised(low), -raised(-high)


def _structured(x: np.ndarray, structure: Structure) -> np.ndarray:
    if structure is Structure.UNIT_ROWS:
        x = np.where(abs(x).any(-1, keepdims=True), x, 1)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)
    if structure is Structure.PROBABILITIES:
        x = np.where(abs(x).any(-1, keepdims=True), abs(x), 1)
        return x / x.sum(-1, keepdims=True)
    diagonal, scale = np.eye(*x.shape[-2:]), abs(x).max((-2, -1), keepdims=True)
    if structure is Structure.SYMMETRIC:
        return np.tril(x, -1) + np.tril(x, -1).conj().mT + diagonal * x.real
    if structure is Structure.POSITIVE_DEFINITE:
        unit = x / np.where(scale > 0, scale, 1)
        gram = unit @ unit.conj().mT / x.shape[-1]
        gram = gram + diagonal * _LEAST_EIGENVALUE * np.maximum(abs(gram).max((-2, -1), keepdims=True), 1 / x.shape[-1])
        return _structured(
            gram / abs(gram).max((-2, -1), keepdims=True) * np.where(scale > 0, scale, 1), Structure.SYMMETRIC
        )
    beside = structure.project(np, x) * (1 - diagonal) / math.sqrt(x.shape[-1])
    return beside + diagonal * np.where(x.real < 0, -1, 1) * (abs(x) + np.where(scale > 0, scale, 1)) * _LEAST_DIAGONAL


def domains_of(example: Any) -> list[Domain]:
    """The usual domains that hold an example, from the widest to the narrowest."""
    if not is_floating(example) or not example.size:
        return []
    found = []
    if example.dtype.kind != "c":
        least, most = float(example.min()), float(example.max())
        bounds = [(0, math.inf), (-math.inf, 0), (-1, 1), (0, 1), (1, math.inf)]
        found = [Domain(low, high) for low, high in bounds if low <= least and most <= high]
    if isinstance(example, np.ndarray) and example.size >= _FEWEST_TELLING:
        found += [Domain(structure=structure) for structure in Structure if has_structure(example, structure)]
    return found


def span_of(example: Any) -> list[Domain]:
    """From its least value to its largest, if it has such."""
    if not is_floating(example) or example.dtype.kind == "c" or not example.size:
        return []
    least, most = float(example.min()), float(example.max())
    return [Domain(least, most)] if math.isfinite(most - least) else []


def has_structure(example: np.ndarray, structure: Structure) -> bool:
    if not structure.suits(example.shape, True) or example.shape[-1] < 2:
        return False
    x, slack = widen(example), _ROUNDINGS * Format.of(example.dtype).eps
    if not np.isfinite(x).all() or not x.any():
        return False
    if structure is Structure.UNIT_ROWS:
        return np.allclose(np.linalg.norm(x, axis=-1), 1, slack, 0)
    if structure is Structure.PROBABILITIES:
        return bool((x.real >= 0).all()) and np.allclose(x.sum(-1), 1, slack, 0)
    if abs(structure.project(np, x) - x).max() > slack * abs(x).max() or min(x.shape[-2:]) < 2:
        return False
    return structure is not Structure.POSITIVE_DEFINITE or bool(np.linalg.eigvalsh(x).min() > 0)


def with_structure(x: np.ndarray, domain: Domain | None) -> np.ndarray:
    """Of a part that was cut from an array. Rows have to be scaled again; a matrix keeps its form by itself."""
    if domain is None or domain.structure not in (Structure.UNIT_ROWS, Structure.PROBABILITIES):
        return x
    return narrow(imposed(widen(x), domain, x.dtype), x.dtype)
