"""The truth as it would be if matrix products rounded their factors, to test whether a kernel's do."""

import functools
from typing import Any

from checks.core.case import Operands
from checks.core.formats import BFLOAT16, TF32, Format, is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.steps import Step, StepKind
from checks.truth.expected import Expected
from checks.truth.program import TruthProgram
from checks.truth.rounding import Draws, Rounding, Rules

# A name, the format of the factors, and whether they are cut off. Tensor cores do that to what was not rounded first.
REDUCED_PRODUCTS = [("TF32", TF32, False), ("TF32", TF32, True), ("bfloat16", BFLOAT16, False)]


class _ReducedProducts(Rounding):
    def __init__(self, format: Format, truncates: bool, backend: Backend, rules: Rules) -> None:
        super().__init__(backend, rules)
        self._steps, self._whole = 2 / format.eps, backend.xp.trunc if truncates else backend.xp.round

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        if step.kind is StepKind.PRODUCT:
            inputs = [x._replace(stack=self._shortened(x.stack)) if self._is_real(x) else x for x in inputs]
        return super().step(step, inputs)

    def _is_real(self, x: Draws) -> bool:
        return is_floating(x.stack) and not self._xp.iscomplexobj(x.stack)

    def _shortened(self, x: Any) -> Any:
        fraction, exponent = self._xp.frexp(x)
        return self._xp.ldexp(self._whole(fraction * self._steps) / self._steps, exponent)


def _truth(backend: Backend, settings: tuple[TruthProgram, Format, bool], operands: Operands) -> list[Any]:
    program, format, truncates = settings
    return program.truth(backend, operands, rounding=functools.partial(_ReducedProducts, format, truncates)).arrays


def with_reduced_products(expected: Expected, format: Format, truncates: bool) -> list[Any]:
    return expected.run(_truth, (expected.program, format, truncates), expected.operands)
