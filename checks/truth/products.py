"""The truth as it would be if matrix products rounded their factors or sums, to test whether a kernel's do."""

from typing import Any

import numpy as np

from checks.core.formats import BFLOAT16, TF32, Format, is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.steps import Step, StepKind
from checks.truth.expected import Expected
from checks.truth.rounding import Draws, Rounding, Rules

# A name, the format of the factors, and whether they are cut off. Tensor cores do that to what was not rounded first.
REDUCED_PRODUCTS = [("TF32", TF32, False), ("TF32", TF32, True), ("bfloat16", BFLOAT16, False)]
_TERMS_AT_ONCE, _SUM_BITS = 32, 13  # of Hopper's float8 tensor cores
_HANDED_ON = 128  # terms, after which the default adds the sum to one in float32. Up to here both are the same.
_CORNER = 16  # rows and columns of a product that are imitated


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


def with_reduced_products(expected: Expected, format: Format, truncates: bool) -> list[Any]:
    return expected.with_steps(_ReducedProducts, format, truncates)


def truncated_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b as the tensor cores sum it. The sum so far and the next terms are cut to the largest one's last place."""
    total = np.zeros((len(a), 1, b.shape[1]))
    for start in range(0, len(b), _TERMS_AT_ONCE):
        taken = slice(start, start + _TERMS_AT_ONCE)
        terms = np.concatenate([total, a[:, taken, None] * b[taken]], 1)
        place = np.ldexp(1.0, np.frexp(abs(terms).max(1, keepdims=True))[1] - 1 - _SUM_BITS)
        total = (np.trunc(terms / place) * place).sum(1, keepdims=True)
    return total[:, 0]


class _FastAccum(Rounding):
    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        results = super().step(step, inputs)
        if step.kind is not StepKind.PRODUCT:
            return results
        found = np.full(results[0].stack.shape, np.nan)
        a, b, *others = (self._backend.hand_over(x.truth) for x in inputs)
        if not others and a.ndim == b.ndim == 2 and list(step.summed_axes) == [1] and a.shape[1] == len(b) > _HANDED_ON:
            found[0, :_CORNER, :_CORNER] = truncated_product(a[:_CORNER], b[:, :_CORNER])
        return [results[0]._replace(stack=self._backend.put(found)), *results[1:]]


def with_fast_accum(expected: Expected) -> list[Any]:
    """On the host, and only in a corner. The rest is NaN."""
    return expected.on_the_host().with_steps(_FastAccum)
