"""Marks again the derivatives that differ from the reference's where it has a kink."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.errors import Unsupported
from checks.core.formats import FLOAT64, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.judge import subgradients
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark, Marked
from checks.judge.subgradients import Arrays, Direction, Neighbourhood
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS, noise_for
from checks.truth.rows import in_the_rows_of

_EXACT_STEP = 2.0**-40  # of a probe where kernels compare exact numbers: far below any format's gap but float64's
_STEP_FROM_ZERO = 2.0**-30  # times the smallest magnitude in the arguments
# Over those steps, a smooth derivative would seem to jump in float64. Within a shorter one, few numbers would move.
_STEP_IN_FLOAT64 = 4 * FLOAT64.eps
_FEW_DIRECTIONS = 2
_A_JUMP = 2.0**-20  # of a derivative's size. A smooth one moves a million times less within the exact step.
_APART = 1009  # positions between the noise of one argument and the next, so that equal arguments move differently


def _neighbourhood(expected: Expected) -> Neighbourhood:
    """A probe goes one rounding far where a kernel may round before it compares, as in x + 3 < 6."""
    spec, arrays = expected.spec, expected.wide.arrays
    relative = expected.precision.eps if spec.pointwise or not spec.declared else _EXACT_STEP
    sizes = [np.abs(x * 1.0) for x in arrays]
    least = min(float(s.min(where=s > 0, initial=1)) for s, x in zip(sizes, arrays, strict=True) if is_floating(x))
    from_zero = _STEP_FROM_ZERO * least
    if expected.precision.compute == FLOAT64:
        largest = max(float(s.max(where=np.isfinite(s), initial=0)) for s in sizes)
        relative, from_zero = _STEP_IN_FLOAT64, _STEP_IN_FLOAT64 * min(largest or 1, 1)
    steps = [np.where(size == 0, from_zero, relative * size) for size in sizes]

    def slopes_along(line: Direction) -> Callable[[Arrays], Arrays]:
        case = dataclasses.replace(expected.case, tangents=tuple(map(_like, line, expected.case.arrays)))
        along = Expected(expected.reference, case, Quantity.JVP)

        def slopes(at: Arrays) -> Arrays:
            try:
                return [y * g for y, g in zip(along.at(at, line), expected.wide.cotangents, strict=True)]
            except Unsupported:  # the reference has no forward mode, so nothing is known of them
                return [np.full(g.shape, np.nan) for g in expected.wide.cotangents]

        return slopes

    owners = expected.positions if expected.quantity is Quantity.GRAD else []
    bends = expected.precision.is_half and relative > _EXACT_STEP  # its tolerance takes the inputs as exact
    return Neighbourhood(arrays, steps, expected.at, owners, expected.truth, expected.elementwise, slopes_along, bends)


def _like(direction: np.ndarray | None, x: np.ndarray) -> np.ndarray | None:
    return None if direction is None else np.zeros_like(x)


def _jumps(gradient: Expected) -> list[Any]:
    """For each argument, the rows in which a gradient jumps, so that there is no second derivative."""
    near = _neighbourhood(gradient)
    near.probe_all_round()
    found = near.jumps([gradient.precision.limit * gradient.units(i).loose for i in range(len(gradient.like))])
    if gradient.elementwise:
        return [np.any(found, 0)] * len(found)
    if not any(own.any() for own in found):
        return [False] * len(found)
    by_position = dict(zip(gradient.positions, found, strict=True))
    return in_the_rows_of(gradient, [by_position.get(i) for i in range(len(gradient.case.arrays))])


def _where_they_are(expected: Expected, directions: int = _FEW_DIRECTIONS) -> list[Any]:
    """Where a derivative jumps at the very point. This works on a device too, and fetches nothing."""
    backend, noise = expected.backend, noise_for(expected.precision, expected.backend)
    found: list[Any] = [False] * len(expected.like)
    for layer, sign in itertools.product(range(directions), (1, -1)):
        moved = []
        for number, x in enumerate(expected.wide.arrays):
            u = noise.some(backend, layer, 1).by_position(backend, number * _APART, x.shape)[1]
            moved.append(x + sign * u * _EXACT_STEP * (abs(x) + _STEP_FROM_ZERO) if is_floating(x) else x)
        for index, (beside, truth) in enumerate(zip(expected.at(moved), expected.truth, strict=True)):
            size = backend.xp.where(backend.xp.isfinite(truth), abs(truth), 0)
            found[index] |= abs(beside - truth) > _A_JUMP * (size + size.sum() / max(size.size, 1))
    return found


def _may_be_there(expected: Expected) -> bool:
    return expected.quantity is not Quantity.VALUE and not expected.is_assembled


def no_second_derivative(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.quantity is Quantity.GRAD2 and expected.backend is HOST:
        for m, is_missing in zip(marked, _jumps(expected.of(Quantity.GRAD)), strict=True):
            m.remark(m.failing & is_missing, Mark.NOT_HELD)


def without_kinks(found: Judgement) -> Judgement:
    """Another subgradient may lie within an element's tolerance, and still upset the statistics."""
    expected = found.expected
    if not found.only_a_pattern or not _may_be_there(expected):
        return found
    kinked = _where_they_are(expected)
    return found.without(kinked) if any(where.any() for where in kinked) else found


def subgradient(marked: Sequence[Marked], expected: Expected) -> None:
    """Only the host tests subgradients. In a case that is too large for it, a miss at a kink is not judged."""
    if expected.quantity is Quantity.VALUE:
        return
    if expected.backend is HOST:
        is_at_a_kink = _review(marked, expected)
    elif is_at_a_kink := _fails_at_one(marked, expected):
        for m, where in zip(marked, _where_they_are(expected, DRAWS), strict=True):
            m.remark(m.having(Mark.INACCURATE) & where, Mark.NOT_HELD)
    for m in marked:
        m.at_kink = is_at_a_kink


def _fails_at_one(marked: Sequence[Marked], expected: Expected) -> bool:
    suspects = [m.having(Mark.INACCURATE) for m in marked]
    if not _may_be_there(expected) or not any(own.any() for own in suspects):
        return False
    return any((own & where).any() for own, where in zip(suspects, _where_they_are(expected), strict=True))


def _review(marked: Sequence[Marked], expected: Expected) -> bool:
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
    if not fails_at(near.jumps([own / 2 for own in allowed])):
        return False  # most failures are nowhere near a kink, which these few probes show
    near.probe_all_round()
    kinked = near.kinks(allowed)
    if expected.quantity is Quantity.GRAD2:
        for m, where in zip(marked, kinked, strict=True):
            m.remark(where & m.failing, Mark.NOT_HELD)
        return True
    suspects = [suspect & where for suspect, where in zip(suspects, kinked, strict=True)]
    # A gradient that the kernel need not give could be any, so it takes no part in what is judged jointly.
    allowed = [np.full(m.marks.shape, np.inf) if m.having(Mark.NOT_HELD).all() else m.allowed for m in marked]
    found = subgradients.invalid(near, [m.actual for m in marked], allowed, suspects)
    is_only_steep = bool(found) and near.bends and not _fails_at_one(marked, expected)  # as a confident softmax is
    for index, m in enumerate(marked):
        m.remark(suspects[index], Mark.SUBGRADIENT)
        if found:
            m.remark(found.where[index], Mark.INACCURATE if is_only_steep else Mark.INVALID_SUBGRADIENT)
    return True
