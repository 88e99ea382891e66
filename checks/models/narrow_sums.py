"""What the library itself makes of a gradient in a half type.

Some of its kernels keep a running sum in that type: on the CPU, those for an embedding's gradient and for a layer
norm's. That is rounding, though more of it than the judge allows a kernel, so a copy of a model is not blamed for it.
"""

import math
from typing import Any

import numpy as np

from checks.core.formats import Precision, is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.numbers import Numbers
from checks.frameworks.steps import Step, StepKind
from checks.models.closeness import explained_alone
from checks.truth.rounding import Draws, Rounding, Rules

_SUMMING = ("backward", "scatter", "index")  # in the names of other steps that add terms up
_AS_FAR = 1.5  # times the library's error. Two such sums round at different places, but equally much.
_BY_CHANCE = 4  # standard deviations of a slope


class NarrowSums(Rounding):
    """Runs each sum with the library's own kernel for the precision's dtype, and all else in float64."""

    def __init__(self, backend: Backend, numbers: Numbers, precision: Precision) -> None:
        super().__init__(backend, Rules(precision))
        self._numbers, self._dtype = numbers, precision.compute.name

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        adds_up = step.kind is StepKind.ROUNDED and any(word in step.name for word in _SUMMING)
        if not adds_up and step.kind is not StepKind.SUM:
            return super().step(step, inputs)
        narrowed = [self._numbers.cast(x.truth, self._dtype) if is_floating(x.truth) else x.truth for x in inputs]
        return [Draws(self._backend.widen(y)[None], False, True) for y in step.run(narrowed)]


def is_as_the_library_does(precision: Precision, truth: Any, actual: Any, library: Any) -> bool:
    """It is no further off, and no more to one side."""
    is_finite = np.isfinite(truth)
    errors = [(x - truth)[is_finite] for x in (actual, library)]
    truth = truth[is_finite]
    size = np.linalg.norm(truth)
    error, its_error = (np.linalg.norm(x) / size for x in errors)
    slope, its_slope = (np.vdot(truth, x).real / size**2 for x in errors)
    chance = _BY_CHANCE * its_error / math.sqrt(max(np.count_nonzero(truth), 1))
    return bool(
        error <= _AS_FAR * its_error and abs(slope) <= _AS_FAR * abs(its_slope) + explained_alone(precision) + chance
    )
