"""The first step at which two devices part.

The two runs need not consist of the same steps, so they are aligned like two versions of a text.
"""

import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.formats import FLOAT32, TF32, Format, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.model import Model
from checks.frameworks.steps import Frame, StepKind
from checks.judge import rules
from checks.judge.agreement import marks_between
from checks.judge.evidence import number
from checks.judge.marks import Mark
from checks.models.origin import Origin, blame
from checks.models.recording import Event, Link, Unsure, record
from checks.truth.expected import truth_program
from checks.truth.noise import noise_for
from checks.truth.program import TruthProgram
from checks.truth.reference import OwnReference
from checks.truth.rounding import Rounding
from refops.toolkit import widen

_TF32_ERRORS = (0.01, 3)  # in TF32's roundings: less in a long sum, in which they average out


@dataclasses.dataclass(frozen=True)
class _Gap:
    """One array on the two devices."""

    first: np.ndarray
    second: np.ndarray
    worst: Mark
    place: tuple[int, ...] = ()
    units: float = 0.0


def _gap(program: TruthProgram, a: np.ndarray, b: np.ndarray, unsure: Unsure) -> _Gap:
    if a.shape != b.shape:
        return _Gap(a, b, max(Mark))
    if a.tobytes() == b.tobytes():
        return _Gap(a, b, Mark.PASS)
    tolerance, first, second = program.tolerance(a, unsure.exact), widen(a), widen(b)
    units = tolerance.units(np, first, unsure.wobble, 0.0)
    marks = marks_between(first, second, tolerance, units)
    errors = rules.error_in_units(np, second, first, units.loose, marks)
    place = np.unravel_index(np.argmax(np.where(marks == marks.max(), 1 + errors, 0)), marks.shape)
    return _Gap(a, b, Mark(int(marks.max())), tuple(map(int, place)), float(errors.max()))


def _key(event: Event) -> tuple[Any, ...]:
    where = (event.step.backward, *event.step.frames[-1:]) if event.step else ()
    return event.name, *where, *(y.shape for y in (*event.inputs, *event.outputs))


def _aligned(first: Sequence[Event], second: Sequence[Event]) -> Iterator[tuple[int, int]]:
    """The positions of the events that both runs have."""
    ours, theirs = list(map(_key, first[:-1])), list(map(_key, second[:-1]))
    blocks: Any = [(0, 0, len(ours))]
    if ours != theirs:
        blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    for i, j, length in blocks:
        yield from ((i + k, j + k) for k in range(length))
    yield len(ours), len(theirs)


def _arrays(first: Sequence[Event], second: Sequence[Event]) -> Iterator[tuple[Any, ...]]:
    """Each array that both runs have, in order: its two values, and where each came from."""
    for i, j in _aligned(first, second):
        a, b = first[i], second[j]
        found = list(zip(a.inputs, b.inputs, a.sources, b.sources, strict=False))
        found += [(x, y, (i, k), (j, k)) for k, (x, y) in enumerate(zip(a.outputs, b.outputs, strict=True))]
        # Inside, integers differ harmlessly, as the positions of a tie do.
        yield from (each for each in found if is_floating(each[0]) or a is first[-1])


def find(models: Sequence[Model], case: Case, quantity: Quantity, declared: Format | None) -> Origin | None:
    """None if, run one step at a time, the devices agree."""
    program = truth_program(OwnReference(models[0]), Quantity.VALUE, case.arrays, declared)
    first = record(models[0], case, quantity, Rounding(HOST, program.rules, noise_for(program.precision)))
    second = record(models[1], case, quantity)

    def gap(a: np.ndarray, b: np.ndarray, source: Link | None) -> _Gap:
        return _gap(program, a, b, first[source[0]].unsure[source[1]] if source else Unsure(np.zeros(()), False))

    worst = max(
        (gap(*each).worst for each in zip(first[-1].inputs, second[-1].inputs, first[-1].sources, strict=False)),
        default=0,
    )
    if worst < Mark.INACCURATE:
        return None
    # If the outputs differ in a NaN or an infinity, an earlier difference in a finite number is not the cause.
    least = Mark.INFINITY if worst >= Mark.INFINITY else Mark.INACCURATE
    for a, b, ours, theirs in _arrays(first, second):
        if theirs and (found := gap(a, b, ours)).worst >= least:
            devices = [model.device for model in models]
            return _describe(_maker(second, theirs), found, program, devices, models[0].definition)
    return None


def _maker(events: Sequence[Event], link: Link) -> Event:
    """The step that computed an array, looking through those that only rearrange one."""
    event = events[link[0]]
    while len(event.inputs) == 1 and event.sources[0] and _same_elements(event.inputs[0], event.outputs[0]):
        event = events[event.sources[0][0]]
    return event


def _same_elements(x: np.ndarray, y: np.ndarray) -> bool:
    return x.size == y.size and np.array_equal(np.sort(widen(x), None), np.sort(widen(y), None), equal_nan=True)


def _is_as_small_as_tf32(program: TruthProgram, gap: _Gap) -> bool:
    least, most = _TF32_ERRORS
    return program.precision.compute == FLOAT32 and least < gap.units * FLOAT32.eps / TF32.eps < most


def _describe(event: Event, gap: _Gap, program: TruthProgram, devices: Sequence[str], otherwise: Frame) -> Origin:
    a, b, place = gap.first, gap.second, gap.place
    if a.shape != b.shape:
        return blame(event, f"It gives shape {a.shape} on {devices[0]} and {b.shape} on {devices[1]}.", otherwise)
    shown = [number(x[place], x.dtype) for x in (a, b)]
    message = f"At {list(place)} it gives {shown[0]} on {devices[0]} and {shown[1]} on {devices[1]}."
    if np.isnan(a[place]) != np.isnan(b[place]) and (not event.inputs or any(np.isnan(x).any() for x in event.inputs)):
        message += " Likely cause: one device drops a NaN, as an fmax-style maximum does."
    elif event.step and event.step.kind is StepKind.PRODUCT and _is_as_small_as_tf32(program, gap):
        message += ' Likely cause: TF32 in this product. If that is meant, declare it: precision="tf32".'
    return blame(event, message, otherwise, place, a.shape)
