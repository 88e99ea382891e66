"""A loop that adds one number again and again rounds the same way each time, so its errors do not average out.

A mean over tokens gives them all the same gradient, and the library's kernels add those up for a bias or an embedding.
"""

from typing import Any

import numpy as np

from checks.core.case import Operands
from checks.core.formats import Precision, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.steps import Stack, Step
from checks.models.allowances import adds_up
from checks.models.sample import Sampled
from checks.truth.rounding import Draws, Rounding, Rules

_PER_TERM = 1 / 4  # eps of the total: each addition is off by up to eps / 2 of a partial sum, which is half as large
# Of the total: a rounding of bfloat16, reached at 131,072 float32 terms. A longer loop can lose more, and that matters.
_MOST_LOST = 2**-8


def _repeated(xp: Any, terms: Stack) -> Stack:
    """1 where a term equals the one before it along some axis, and otherwise 0. Zeros are added exactly."""
    found = xp.zeros_like(terms, dtype=xp.bool)
    for axis in range(1, terms.ndim):
        before = (slice(None),) * axis
        found[*before, 1:] |= terms[*before, 1:] == terms[*before, :-1]
    return xp.where(found & (terms != 0), xp.ones_like(terms), 0)


class _EqualTerms(Rounding):
    """The truth, and behind it a layer in which each sum has lost the most that it can in this way."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        super().__init__(backend, Rules(precision))

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        results = super().step(step, inputs)
        if adds_up(step):
            for position, x in enumerate(inputs):
                if is_floating(x.stack) and (repeated := _repeated(self._xp, x.stack[:1])).any():
                    counts = self._sums(step, inputs, position, repeated)
                    sizes = self._sums(step, inputs, position, repeated * abs(x.stack[:1]))
                    results = list(map(self._moved, results, counts, sizes))
        return results

    def _sums(self, step: Step, inputs: list[Draws], position: int, terms: Stack) -> list[Stack]:
        """With its other numbers at zero, a step only adds these up. What it multiplies by those is no equal term."""
        stacks = [self._xp.zeros_like(x.stack[:1]) if is_floating(x.stack) else x.stack[:1] for x in inputs]
        stacks[position] = terms
        return step.run_wide(stacks, self._xp)

    def _moved(self, y: Draws, counts: Stack, sizes: Stack) -> Draws:
        if not is_floating(y.stack):
            return y
        share = self._xp.clip(_PER_TERM * self._rules.precision.eps * abs(counts), 0, _MOST_LOST)
        loss = share * abs(sizes)
        loss = self._xp.where(self._xp.isfinite(loss), loss, 0)
        return y._replace(stack=self._xp.concatenate([y.stack[:1], y.stack[-1:] + loss]))


def lost_to_equal_terms(sampled: Sampled, precision: Precision) -> list[np.ndarray]:
    """For each element of each sample, the most that this can cost it."""
    backend = sampled.segment.backend
    found = sampled.walk(backend, _EqualTerms(backend, precision), Quantity.VALUE, Operands(()), ())
    return [np.nan_to_num(backend.hand_over(abs(y.stack[-1] - y.stack[0])), posinf=0) for y in found]
