"""The interpreter for `blame`: each sample takes its first steps as the framework does, and the rest exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flint import arb

from checks.balls.arrays import Balls, is_special, of_numbers
from checks.core.formats import Format
from checks.frameworks.backend import Backend
from checks.program.step import Step, StepKind
from checks.truth.exact import NOTHING_ROUNDS
from checks.truth.in_balls import InBalls
from refops.toolkit import to_numpy, widen


class Taken(NamedTuple):
    """A step that may round, with what it got and gave."""

    step: Step
    inputs: list[Balls]
    results: list[Balls]


class Hybrid(InBalls):
    """`cuts` has for each sample the number of steps that it takes from `as_run`. That list grows as it is needed."""

    wants_frames = True

    def __init__(self, cuts: np.ndarray, as_run: list[list[Balls]], backend: Backend) -> None:
        super().__init__(len(cuts), backend, NOTHING_ROUNDS)
        self._cuts, self._as_run, self._counts = cuts, as_run, np.zeros(len(cuts), int)
        self._is_inside_a_step = False  # which is taken apart for its exact form
        self.taken: list[Taken] = []

    def step(self, step: Step, inputs: list[Balls]) -> list[Balls]:
        if self._is_inside_a_step or not (step.op and step.format) or step.kind is StepKind.EXACT:
            return super().step(step, inputs)
        self._is_inside_a_step = True
        results = super().step(step, inputs)
        self._is_inside_a_step = False
        is_as_run = self._counts[self.samples] < self._cuts[self.samples]
        if is_as_run.any():  # these samples have all come the same way
            first = int(is_as_run.argmax())
            number = self._counts[self.samples[first]]
            if number == len(self._as_run):
                arrays = [self._backend.put(np.array(x.near[first % len(x.near)])) for x in inputs]
                self._as_run.append([of_numbers(widen(to_numpy(y))[None]) for y in step.op.run_as_written(arrays)])
            results = self.among(is_as_run, lambda _: self._as_run[number], [], results)
        self._counts[self.samples] += 1
        self.taken.append(Taken(step, inputs, results))
        return results


def relative_gap(these: Sequence[Balls], those: Sequence[Balls]) -> float:
    """The largest between two arrays of a pair, as a share of their largest number. At most 2."""
    gaps = [0.0]
    for a, b in zip(these, those, strict=True):
        if a.balls is None or a.near.shape != b.near.shape:
            continue
        if (is_special(a) != is_special(b)).any():
            return 1.0
        pairs = [(x, y) for x, y in zip(a.balls.flat, b.balls.flat, strict=True) if x.is_finite() and y.is_finite()]
        gap = max(((x - y).abs_lower() for x, y in pairs), default=arb(0))
        if gap > 0:
            gaps.append(float(gap / max(z.abs_upper() for pair in pairs for z in pair)))
    return max(gaps)


def leaves_the_range(exact: Balls, rounded: Any, format: Format) -> str:
    """How a step's result does so: "overflows" or "underflows". Empty if it does not."""
    if exact.balls is None:
        return ""
    if (format.overflows(np, exact.near) & ~is_special(exact) & ~np.isfinite(rounded.near)).any():
        return "overflows"
    largest = max((z.abs_upper() for z in exact.balls.flat), default=arb(0))
    return "underflows" if 0 < largest < format.tiny else ""
