"""Marks again the derivatives that differ from the reference's where it has a kink."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.judge import subgradients
from checks.judge.marks import Mark, Marked
from checks.judge.subgradients import Arrays, Direction, Neighbourhood
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS, noise_for

_EXACT_STEP = 2.0**-40  # of a probe where kernels compare exact numbers: far below any format's gap but float64's
_STEP_FROM_ZERO = 2.0**-30  # times the smallest magnitude in the arguments
_APART = 1009  # positions between the noise of one argument and the next, so that equal arguments move differently


def _neighbourhood(expected: Expected) -> Neighbourhood:
    """A probe goes one rounding far where a kernel may round before it compares, as in x + 3 < 6."""
    spec, arrays = expected.spec, expected.wide.arrays
    relative = expected.precision.eps if spec.pointwise or not spec.declared else _EXACT_STEP
    sizes = [np.abs(x * 1.0) for x in arrays]
    least = min(float(s.min(where=s > 0, initial=1)) for s, x in zip(sizes, arrays, strict=True) if is_floating(x))
    steps = [np.where(size == 0, _STEP_FROM_ZERO * least, relative * size) for size in sizes]

    def slopes_along(line: Direction) -> Callable[[Arrays], Arrays]:
        case = dataclasses.replace(expected.case, tangents=tuple(map(_like, line, expected.case.arrays)))
        along = Expected(expected.reference, case, Quantity.JVP)
        return lambda at: [y * g for y, g in zip(along.at(at, line), expected.wide.cotangents, strict=True)]

    owners = expected.positions if expected.quantity is Quantity.GRAD else []
    return Neighbourhood(arrays, steps, expected.at, owners, expected.truth, expected.elementwise, slopes_along)


def _like(direction: np.ndarray | None, x: np.ndarray) -> np.ndarray | None:
    return None if direction is None else np.zeros_like(x)


def jumps(gradient: Expected) -> np.ndarray | bool:
    """Where the gradient jumps, so that there is no second derivative."""
    near = _neighbourhood(gradient)
    near.probe_all_round()
    found = [spread > gradient.precision.limit * gradient.units(i).loose for i, spread in enumerate(near.spreads())]
    return np.any(found, 0) if gradient.elementwise else any(own.any() for own in found)


def _jumps_on_a_device(marked: Sequence[Marked], expected: Expected, directions: int) -> list[Any]:
    """Where a derivative jumps right beside the point. Nothing is fetched for this."""
    backend, noise = expected.backend, noise_for(expected.precision, expected.backend)
    found: list[Any] = [False] * len(marked)
    for layer, sign in itertools.product(range(1, directions + 1), (1, -1)):
        moved = []
        for number, x in enumerate(expected.wide.arrays):
            u = noise.some(backend.xp, layer - 1, 1).by_position(backend, number * _APART, x.shape)[1]
            moved.append(x + sign * u * _EXACT_STEP * (abs(x) + _STEP_FROM_ZERO) if is_floating(x) else x)
        for index, beside in enumerate(expected.at(moved)):
            found[index] |= abs(beside - expected.truth[index]) > marked[index].allowed / 2
    return found


def are_near(marked: Sequence[Marked], expected: Expected) -> bool:
    """Whether a failing element on a device lies at a kink."""
    if not any(m.having(Mark.INACCURATE).any() for m in marked):
        return False
    return any(
        (m.failing & where).any() for m, where in zip(marked, _jumps_on_a_device(marked, expected, 2), strict=True)
    )


def leave_out(marked: Sequence[Marked], expected: Expected) -> None:
    """Subgradients are tested on the host. In a case too large for it, those that differ are not judged."""
    for m, where in zip(marked, _jumps_on_a_device(marked, expected, DRAWS), strict=True):
        m.remark(m.having(Mark.INACCURATE) & where, Mark.NOT_HELD)


def review(marked: Sequence[Marked], expected: Expected) -> bool:
    """Returns whether any failing element lies at a kink."""
    near, allowed = _neighbourhood(expected), [m.allowed for m in marked]
    suspects = [m.having(Mark.INACCURATE) for m in marked]

    def fails_at(kinked: Arrays) -> bool:
        return any((m.failing & where).any() for m, where in zip(marked, kinked, strict=True))

    aim: Direction = expected.wide.tangents
    if near.owners:
        errors = [m.actual - truth for m, truth in zip(marked, expected.truth, strict=True)]
        aim = near.direction_of([np.where(suspect, error, 0) for suspect, error in zip(suspects, errors, strict=True)])
    near.probe([aim, near.random_direction()])
    if not fails_at([spread > own / 2 for spread, own in zip(near.spreads(), allowed, strict=True)]):
        return False  # most failures are nowhere near a kink, which these few probes show
    near.probe_all_round()
    kinked = near.kinks(allowed)
    if expected.quantity is Quantity.GRAD2:
        for m, where in zip(marked, kinked, strict=True):
            m.remark(where & m.failing, Mark.NOT_HELD)
        return True
    suspects = [suspect & where for suspect, where in zip(suspects, kinked, strict=True)]
    found = subgradients.invalid(near, [m.actual for m in marked], allowed, suspects)
    for index, m in enumerate(marked):
        m.remark(suspects[index], Mark.SUBGRADIENT)
        if found:
            m.remark(found.where[index], Mark.INVALID_SUBGRADIENT)
    return True
