"""Judges a value that is already there, of any size. A large elementwise one is taken a piece at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Case, Operands
from checks.core.formats import Format
from checks.core.result import Observation
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST, Backend
from checks.judge import rules
from checks.judge.causes import likely_cause
from checks.judge.marks import Mark
from checks.judge.verdict import Judgement, judge
from checks.truth.expected import Expected, truth_program
from checks.truth.program import TruthProgram
from checks.truth.reference import Reference

_PIECE = 2**22  # elements: enough to fill a GPU, and a few hundred MB with all that the judge keeps of them


def observe(
    actual: Sequence[Any], reference: Reference, case: Case, declared: Format | None, backend: Backend, device: str
) -> list[Observation]:
    """`device` is where the value was computed."""
    program, due = truth_program(reference, Quantity.VALUE, case.arrays, declared), reference.outputs(case.arrays)
    is_elementwise = program.elementwise and [y.shape for y in actual] == [y.shape for y in due]
    if backend is HOST or not is_elementwise or not actual[0].size:
        expected = Expected(reference, case, Quantity.VALUE, declared, backend)
        judgement, judged, start = judge(actual, expected), actual, 0
    else:
        screen = program if actual[0].dtype == due[0].dtype else None
        worst = _worst_piece(actual[0], reference, case, declared, backend, screen)
        if worst is None:
            return [Observation(Verdict.PASS, elements=actual[0].size)]
        judgement, judged, start = worst
    numbers = judgement.observation({device: judged})
    if numbers is None or (judgement.faults and numbers.verdict is Verdict.PASS):
        return list(judgement.faults)
    if is_elementwise and numbers.at:
        flat = start + np.ravel_multi_index(numbers.at[1:], judged[0].shape) if judged[0].shape else 0
        place = [int(n) for n in np.unravel_index(flat, actual[0].shape)]
        numbers = numbers.but(at=(0, *place), evidence=(f"at {place}   {numbers.evidence[0]}",))
    return [*judgement.faults, numbers.but(cause=likely_cause(judgement, True))]


def _passes(backend: Backend, program: TruthProgram, actual: Any, arrays: Sequence[Any]) -> Any:
    """Whether the rules that need no wobble pass every element. A device fuses this into one pass over its memory."""
    (truth,), (exact,) = program.truth(backend, Operands(arrays))
    marks = rules.marks(backend.xp, program.tolerance(actual, exact), backend.widen(actual), truth, None)
    return (marks == int(Mark.PASS)).all()


def _cut(backend: Backend, size: int, start: Any, arrays: Sequence[Any]) -> list[Any]:
    return [backend.piece(x, start, size) if x.shape else x for x in arrays]


def _worst_piece(
    actual: Any,
    reference: Reference,
    case: Case,
    declared: Format | None,
    backend: Backend,
    screen: TruthProgram | None,
) -> tuple[Judgement, list[Any], int] | None:
    """Its judgement, which has the counts of all pieces; its elements; and where it starts. None if all pass."""
    if screen and backend.fuses and backend.run(_passes, screen, actual, case.arrays):
        return None
    worst, counts = None, np.zeros(len(Mark), int)
    for number in range(math.ceil(actual.size / _PIECE)):
        start = number * _PIECE
        piece, *arrays = backend.run(_cut, min(_PIECE, actual.size - start), start, [actual, *case.arrays])
        if screen and backend.run(_passes, screen, piece, arrays):
            counts[Mark.PASS] += piece.size
            continue
        expected = Expected(reference, Case(case.name, tuple(arrays)), Quantity.VALUE, declared, backend)
        judgement = judge([piece], expected)
        counts += judgement.counts
        if worst is None or (judgement.worst, judgement.units) > (worst[0].worst, worst[0].units):
            worst = judgement, [piece], start
    if worst:
        worst[0].counts = counts
    return worst
