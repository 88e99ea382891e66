"""Small random arguments, which are drawn when a subject is built."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Example:
    """How to draw an argument, and the options of `checks.arg` that a user would give it."""

    draw: Callable
    declared: dict = dataclasses.field(default_factory=dict)

    def array(self, rng):
        x = np.asarray(self.draw(rng))
        return x.astype({"f": np.float32, "i": np.int32, "b": bool}[x.dtype.kind])


def given(values, **declared):
    return Example(lambda rng: values, declared)


def normal(*shape, scale=1.0):
    return Example(lambda rng: scale * rng.standard_normal(shape))


def between(low, high, *shape):
    return Example(lambda rng: rng.uniform(low, high, shape))


def positive(*shape):
    return between(0.5, 3, *shape)


def fraction(*shape):
    """Numbers that are declared to lie between 0 and 1."""
    return Example(lambda rng: rng.uniform(0.1, 0.9, shape), {"low": 0, "high": 1})


def integers(low, high, *shape):
    return Example(lambda rng: rng.integers(low, high, shape))


def rising(size):
    return Example(lambda rng: rng.uniform(0.3, 1, size).cumsum())


def probabilities(*shape):
    def draw(rng):
        x = rng.uniform(0.3, 1, shape)
        return x / x.sum(-1, keepdims=True)

    return Example(draw, {"structure": "probabilities"})


def log_probabilities(*shape):
    return Example(lambda rng: np.log(probabilities(*shape).draw(rng)))


def one_hot(rows, classes):
    return Example(lambda rng: np.eye(classes)[rng.integers(0, classes, rows)])


def unit_rows(*shape):
    def draw(rng):
        x = rng.standard_normal(shape)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    return Example(draw, {"structure": "unit_rows"})


def orthonormal(rng, rows, columns):
    return np.linalg.qr(rng.standard_normal((rows, columns)))[0]


def full_rank(rows, columns):
    """A matrix whose singular values are well apart, between 1 and 3."""
    rank = min(rows, columns)
    return Example(
        lambda rng: orthonormal(rng, rows, rank) * np.linspace(1, 3, rank) @ orthonormal(rng, columns, rank).T
    )


def with_eigenvalues(values, structure):
    def draw(rng):
        q = orthonormal(rng, len(values), len(values))
        a = q * values @ q.T
        return (a + a.T) / 2

    return Example(draw, {"structure": structure})


def symmetric(size):
    return with_eigenvalues(np.linspace(-2, 3, size), "symmetric")


def positive_definite(size):
    return with_eigenvalues(np.linspace(1, 4, size), "positive_definite")


def dominant(size):
    """A matrix that is near twice the identity."""
    return Example(lambda rng: 2 * np.eye(size) + 0.3 * rng.standard_normal((size, size)))


def triangular(size, side):
    """An invertible matrix that is "lower" or "upper"."""
    part = np.tril if side == "lower" else np.triu
    return Example(lambda rng: part(dominant(size).draw(rng)), {"structure": side})
