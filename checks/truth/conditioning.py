"""The interpreters that tell an unstable formula from an ill-conditioned problem."""

from typing import Any

from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.draws import Draws
from checks.truth.rounding import InFloat64, Rounding

_SATURATED = 0.99  # from here on, a result such as that of erf or tanh is a gate that is nearly open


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
