"""Steps that are linear, such as a scattered sum or a convolution. Their coefficients are read off runs in float64."""

import fractions
import functools
import math
from collections.abc import Iterator

import numpy as np
from flint import arb

from checks.balls.arrays import Balls, each
from checks.balls.forms import Task, completed
from checks.core.errors import NoExactForm
from checks.core.formats import FLOAT64

_MOST_COEFFICIENTS = 2**24  # of a step's whole matrix, zeros included
_LARGEST_DIVISOR = 2**24  # of a mean


def linear(task: Task, inputs: list[Balls]) -> list[Balls]:
    """For a step with one result that is linear in all its floating operands together, with rational coefficients."""
    results = []
    for operands in _with_one_set_of_integers(inputs):
        floating = [x for x in operands if x.balls is not None]
        samples, sizes = max(len(x.near) for x in floating), [x.near[0].size for x in floating]
        _require_room(task, sum(sizes))
        pieces = iter(np.split(np.eye(sum(sizes)), np.cumsum(sizes[:-1], dtype=int), 1))
        units = [x.near if x.balls is None else _shaped_like(x, next(pieces)) for x in operands]
        matrix = task.in_float64(units)[0].real.reshape(sum(sizes), -1)
        terms = np.concatenate(
            [
                np.broadcast_to(x.balls.reshape(len(x.near), -1), (samples, n))
                for x, n in zip(floating, sizes, strict=True)
            ],
            1,
        )
        sources, targets = np.nonzero(matrix)
        total = np.full((samples, matrix.shape[1]), arb(0))
        np.add.at(total.T, targets, (terms[:, sources] * each(_rational, matrix[sources, targets])).T)
        results.append(total.reshape(samples, *task.step.outputs[0].shape))
    return completed(task, inputs, [np.concatenate(results)])


def bilinear(task: Task, inputs: list[Balls]) -> list[Balls]:
    """For a step that adds up products of its two operands, each element of the second at most once in a result."""
    a, b = inputs
    weights, shape = b.near[0].size, task.step.outputs[0].shape
    _require_room(task, weights)
    places = np.arange(1, a.near[0].size + 1)[None]  # 0 is left for the padding
    (partners,) = task.in_float64([_shaped_like(a, places), _shaped_like(b, np.eye(weights))])
    partners = np.rint(partners.real).astype(int).reshape(weights, -1)
    left, right = a.balls.reshape(len(a.near), -1), b.balls.reshape(len(b.near), -1)
    sources, targets = np.nonzero(partners)
    total = np.full((max(len(left), len(right)), partners.shape[1]), arb(0))
    np.add.at(total.T, targets, (left[:, partners[sources, targets] - 1] * right[:, sources]).T)
    return completed(task, inputs, [total.reshape(len(total), *shape)])


def _shaped_like(x: Balls, rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *x.near.shape[1:]).astype(x.near.dtype)


def _require_room(task: Task, runs: int) -> None:
    if runs * max(runs, task.step.size) > _MOST_COEFFICIENTS:
        raise NoExactForm(task.step)


def _with_one_set_of_integers(inputs: list[Balls]) -> Iterator[list[Balls]]:
    """All samples at once if they have the same indices, and else one at a time."""
    if all((x.near == x.near[:1]).all() for x in inputs if x.balls is None):
        yield [Balls(x.near[:1]) if x.balls is None else x for x in inputs]
        return
    for sample in range(max(len(x.near) for x in inputs)):
        yield [x.map(functools.partial(np.take, indices=[sample % len(x.near)], axis=0)) for x in inputs]


def _rational(coefficient: float) -> arb:
    """The fraction that float64 has rounded to it. If there is none, it is right only to its last place."""
    if coefficient == round(coefficient):
        return arb(coefficient)
    fraction = fractions.Fraction(coefficient).limit_denominator(_LARGEST_DIVISOR)
    if math.isclose(fraction, coefficient, rel_tol=2 * FLOAT64.eps):
        return arb(fraction.numerator) / fraction.denominator
    return arb(coefficient, abs(coefficient) * FLOAT64.eps)
