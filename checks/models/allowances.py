"""Errors that the judge fails in a kernel, and that are no difference between two models. Each becomes a note."""

import functools
import math
from typing import Any

import numpy as np

from checks.core.case import Operands
from checks.core.formats import Precision, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.numbers import Numbers
from checks.frameworks.steps import Step, StepKind
from checks.judge.statistics import percent
from checks.models.closeness import explained_alone
from checks.models.sample import Sample, Sampled
from checks.truth.noise import noise_for
from checks.truth.rounding import Draws, Rounding, Rules
from refops.toolkit import widen

# In the names of other steps that add terms up.
_SUMMING = ("norm_backward", "dense_backward", "convolution_backward", "pool", "upsample", "scatter", "index", "_pad")
_AS_FAR = 1.5  # times the other's error. Two sums of one kind round at different places, but equally much.
_BY_CHANCE = 4  # standard deviations of a slope
_LEVELS = 3  # roundings of each term. A tree of equal terms, which round alike, loses about as much at its levels.
# Roundings that are granted to a kernel which cannot be seen into. Fused attention needs 2 in a half type.
_UNSEEN_IN_HALF, _UNSEEN_IN_WIDER = 4, 64


def error_and_slope(x: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Both are relative."""
    is_finite = np.isfinite(truth)
    error, truth = (widen(x) - truth)[is_finite], truth[is_finite]
    size = np.linalg.norm(truth)
    return float(np.linalg.norm(error) / size), float(np.vdot(truth, error).real / size**2)


def adds_up(step: Step) -> bool:
    return step.kind is StepKind.SUM or (step.kind.computes and any(word in step.name for word in _SUMMING))


class _RoundedTerms(Rounding):
    """One draw, in which nothing is rounded but what a sum adds up."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        super().__init__(backend, Rules(precision), noise_for(precision).on(backend).some(backend, 0, 1))

    def argument(self, x: Any, nudged: bool = True) -> Draws:
        return super().argument(x, nudged=False)

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        if adds_up(step):
            inputs = [x._replace(stack=self._nudge(x.stack, _LEVELS * self._eps)) for x in inputs]
        return [Draws(y, False, True) for y in self._run(step, inputs)]


class _NarrowSums(Rounding):
    """Runs each sum with the library's own kernel for the precision's dtype, and all else in float64."""

    def __init__(self, backend: Backend, numbers: Numbers, precision: Precision) -> None:
        super().__init__(backend, Rules(precision))
        self._numbers, self._dtype = numbers, precision.compute.name

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        if not adds_up(step):
            return super().step(step, inputs)
        narrowed = [self._numbers.cast(x.truth, self._dtype) if is_floating(x.truth) else x.truth for x in inputs]
        return [Draws(self._backend.widen(y)[None], False, True) for y in step.run(narrowed)]


class Allowances:
    """`truths` are those of the samples."""

    def __init__(self, sampled: Sampled, truths: list[np.ndarray], precision: Precision, numbers: Numbers) -> None:
        self._sampled, self._truths, self._precision, self._numbers = sampled, truths, precision, numbers

    @functools.cached_property
    def _as_the_library_sums(self) -> list[np.ndarray]:
        """Some of its kernels keep a running sum in a half type: on the CPU, an embedding's and a layer norm's."""
        backend = self._sampled.segment.backend
        hook = _NarrowSums(backend, self._numbers, self._precision)
        try:
            found = self._sampled.walk(backend, hook, Quantity.VALUE, Operands(()), ())
        except (RuntimeError, TypeError):  # it has none for that dtype
            return self._truths
        return [backend.hand_over(y.truth) for y in found]

    @functools.cached_property
    def _with_partial_sums_rounded(self) -> list[np.ndarray]:
        """Others add up in a tree, and keep its nodes in that type: on a GPU, a batch norm's."""
        backend = self._sampled.segment.backend
        found = self._sampled.walk(backend, _RoundedTerms(backend, self._precision), Quantity.VALUE, Operands(()), ())
        return [backend.hand_over(y.stack[-1]) for y in found]

    def _is_no_worse(self, actual: np.ndarray, other: Any, truth: np.ndarray) -> bool:
        """It is no further off, overall or in one element, and no more to one side."""
        (error, slope), (its_error, its_slope) = error_and_slope(actual, truth), error_and_slope(other, truth)
        chance = _BY_CHANCE * its_error / math.sqrt(max(int(np.count_nonzero(truth)), 1))
        steepest = _AS_FAR * abs(its_slope) + explained_alone(self._precision) + chance
        worst, its_worst = (np.nanmax(abs(widen(x) - truth)) for x in (actual, other))
        return error <= _AS_FAR * its_error and abs(slope) <= steepest and worst <= 2 * _AS_FAR * its_worst

    def reason_for(self, position: int, sample: Sample) -> str:
        """Why an inaccurate sample is no fault, or nothing. Without the reference's own, it is the library's op."""
        truth, precision, off = self._truths[position], self._precision, f"Off by {percent(sample.near.error)}"
        is_no_worse = functools.partial(self._is_no_worse, sample.actual, truth=truth)
        is_a_half_gradient = precision.has_statistics and not sample.suspect.is_value
        if sample.own is not None and is_no_worse(sample.own):
            return f"{off}, but the reference itself is as far from exact."
        if is_a_half_gradient and is_no_worse(self._with_partial_sums_rounded[position]):
            return f"{off}, as when partial sums are kept in {precision.compute.name}."
        if is_a_half_gradient and sample.own is not None and is_no_worse(self._as_the_library_sums[position]):
            return f"{off}, as the library's own kernel is, which adds it up in {precision.compute.name}."
        error, slope = error_and_slope(sample.actual, truth)
        granted = precision.eps * (_UNSEEN_IN_HALF if precision.is_half else _UNSEEN_IN_WIDER)
        if self._sampled.segment.has_unseen_steps and error <= granted and abs(slope) <= 2 * explained_alone(precision):
            return f"{off}, which may be the rounding inside a kernel of the reference that cannot be seen into."
        return ""
