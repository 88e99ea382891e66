"""The interpreters that tell an unstable formula from an ill-conditioned problem, and find the step to blame."""

import math
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.backend import Backend
from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.draws import Draws, Rules
from checks.truth.noise import DRAWS, Noise
from checks.truth.rounding import InFloat64, Rounding

_SATURATED = 0.99  # from here on, a result such as that of erf or tanh is a gate that is nearly open
_NO_DIGITS = 1e300  # stands for the relative departure from a truth of zero


class MovingArguments(Rounding):
    """Draws in which only the arguments move. They show the problem's own conditioning, whatever its formula is."""

    def argument(self, x: Any) -> Draws:
        found = InFloat64.argument(self, x)
        return found._replace(stack=self._nudge(found.stack, self._rules.precision.eps))

    def constant(self, x: Any) -> Draws:
        return InFloat64.constant(self, x)

    def _whole(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        return InFloat64._whole(self, step, inputs)

    def _rounded(self, step: Step, inputs: list[Draws], varying: bool) -> list[Stack]:
        return list(map(self._within_the_domain, self._run(step, inputs)))


class RoundingAsAnyKernel(MovingArguments):
    """Draws with only those roundings that a kernel has however careful it is, or that every library has.

    These are the tables that depend on no input, and an absolute error in the tail of a gate or an exponential.
    """

    def argument(self, x: Any) -> Draws:
        return InFloat64.argument(self, x)

    def _rounded(self, step: Step, inputs: list[Draws], varying: bool) -> list[Stack]:
        if not varying:
            return Rounding._rounded(self, step, inputs, varying)
        results, xp, eps = super()._rounded(step, inputs, varying), self._xp, self._rules.precision.eps
        is_a_gate = step.kind in (StepKind.GATE, StepKind.TAIL) or Tag.EXPONENTIAL in step.tags
        is_a_function = is_a_gate or (step.kind is StepKind.ROUNDED and Tag.ALGEBRAIC not in step.tags)
        if not is_a_function or len(results) != 1 or results[0].shape[1:] != inputs[0].stack.shape[1:]:
            return results
        size = abs(results[0][:1])
        in_the_tail = (abs(inputs[0].stack[:1]) > 1) & (is_a_gate | (size > _SATURATED) & (size <= 1))
        return [self._nudge(results[0], eps, xp.where(in_the_tail, xp.minimum(size, eps), 0))]


class Blaming(Rounding):
    """The usual draws. It notes the step at which their relative departure from the truth grows most."""

    wants_frames = True

    def __init__(self, backend: Backend, rules: Rules, noise: Noise) -> None:
        super().__init__(backend, rules, noise)
        self.blamed: Step | None = None
        self._growth, self._is_inside = 0.0, False

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        if self._is_inside:  # the formula of a fused op has no lines of the user's
            return super().step(step, inputs)
        before, self._is_inside = max(map(self._departure, inputs), default=0.0), True
        results = super().step(step, inputs)
        self._is_inside = False
        growth = max(map(self._departure, results), default=0.0) / max(before, self._rules.precision.eps)
        if step.kind.computes and growth > self._growth:
            self.blamed, self._growth = step, growth
        return results

    def _departure(self, x: Draws) -> float:
        """The relative one of a typical element, among those that move."""
        if len(x.stack) == 1 or not is_floating(x.stack) or not math.prod(x.stack.shape):
            return 0.0
        stack = np.asarray(self._backend.hand_over(x.stack))
        wobble = abs(stack[1 : 1 + DRAWS] - stack[0]).max(0)
        relative = np.minimum(wobble / abs(stack[0]), _NO_DIGITS)[wobble > 0]
        return float(np.median(relative)) if relative.size else 0.0
