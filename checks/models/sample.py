"""Some rows of a segment's arrays, in the terms of the judge: as a reference, and what is expected of it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.formats import FLOAT32, TF32, Precision, is_floating
from checks.core.spec import Spec
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.numbers import Numbers
from checks.models.closeness import Closeness, as_rows, both_mask
from checks.models.measured import Suspect
from checks.program.program import Program
from checks.program.step import StepKind, Tag
from checks.program.survey import Survey, squares_in
from checks.truth.computation import Pace
from checks.truth.draws import Draws
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from checks.truth.rounding import InFloat64
from refops.toolkit import widen

_SAMPLE = 2**17  # elements of one array that the judge gets. A slope of 0.5 eps shows in a hundredth of that.
_FEWEST_ROWS = 2
_WORST_SHARE = 1 / 8  # of those rows. The others are evenly spaced, or their statistics would not be the array's.
_STACK = 2**24  # elements in the draws of one array that are computed together


@dataclasses.dataclass
class Segment:
    """The part of a model's program that led to some arrays, and where it can be run again."""

    program: Program
    backend: Backend
    narrow_steps: set[str] = dataclasses.field(default_factory=set)  # they have turned out to have no float64 form

    @property
    def is_differentiated(self) -> bool:
        return any(step.place.backward for step in self.program.steps)

    @property
    def has_unseen_steps(self) -> bool:
        return Tag.UNSEEN in self.program.tags or bool(self.narrow_steps)

    def stream(self, interpreter: InFloat64) -> Iterator[tuple[int, Draws]]:
        interpreter.narrow_steps = self.narrow_steps
        return self.program.stream(interpreter)


class Sample:
    """The chosen rows of one suspect, on the host. Where both sides hold a mask, these hold zero."""

    def __init__(self, suspect: Suspect, near: Closeness, numbers: Numbers) -> None:
        self.suspect, self.near, self.shape = suspect, near, tuple(suspect.actual.shape)
        total, length = as_rows(suspect.actual).shape
        count = min(max(_SAMPLE // length, _FEWEST_ROWS), total)
        worst = np.argsort(-np.nan_to_num(near.rows, nan=np.inf), kind="stable")[: math.ceil(count * _WORST_SHARE)]
        self.rows = np.union1d(worst, np.linspace(0, total - 1, count).astype(int))
        self.actual = numbers.on_the_host(as_rows(suspect.actual)[self.rows])
        self.own, self.masks = None, np.zeros(self.actual.shape, bool)
        if not is_floating(self.actual):
            return
        if suspect.own is not None:
            self.own = widen(numbers.on_the_host(as_rows(suspect.own)[self.rows]))
        wide = widen(self.actual)
        self.masks = both_mask(np, wide, wide if self.own is None else self.own)
        self.actual = np.where(self.masks, 0, wide).astype(self.actual.dtype)
        self.own = None if self.own is None else np.where(self.masks, 0, self.own)

    def place_in_the_whole(self, row: int, column: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.rows[row] * self.actual.shape[1] + column, self.shape)))


class Sampled(Reference):
    """`samples` are by their positions among the segment's arrays."""

    is_traced, is_a_model, name, spec = False, True, "the reference", Spec()

    def __init__(self, segment: Segment, samples: Mapping[int, Sample]) -> None:
        self.segment, self._samples = segment, samples

    def argument_names(self, count: int) -> list[str]:
        return [""] * count

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [Like(sample.actual.shape, sample.actual.dtype) for sample in self._samples.values()]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        program, are_values = self.segment.program, all(one.suspect.is_value for one in self._samples.values())
        may_be_a_norm = Tag.UNSEEN in program.tags and StepKind.PRODUCT not in program.kinds
        squares = max(squares_in(program.steps), int(may_be_a_norm))
        return Survey(program.kinds, program.tags, squares=squares if are_values else 0)

    def is_differentiated(self, quantity: Quantity) -> bool:
        return self.segment.is_differentiated

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        return self.segment.backend

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        found = {}
        for index, draws in self.segment.stream(interpreter):
            if sample := self._samples.get(index):
                stack = draws.stack if sample.suspect.place is ... else draws.stack[:, *sample.suspect.place]
                stack = stack.reshape(len(stack), -1, sample.actual.shape[1])[:, sample.rows]
                if sample.masks.any():
                    stack = backend.xp.where(backend.put(sample.masks), 0, stack)
                found[index] = draws._replace(stack=stack, exact=sample.suspect.must_be_exact(self.segment.program))
        return [found[index] for index in self._samples]


class ExpectedOfSamples(Expected):
    def __init__(self, sampled: Sampled, precision: Precision) -> None:
        """A segment has no arguments, so one number of its precision stands in for them."""
        dtype = FLOAT32.name if precision.compute == TF32 else precision.compute.name
        super().__init__(sampled, Case(GIVEN, (np.zeros((), dtype),)), Quantity.VALUE, precision.compute)
        self._at_once = max(_STACK // max(sampled.segment.program.largest, 1), 1)

    def _pace(self, draws: int) -> Pace:
        return Pace(self._at_once, 1)
