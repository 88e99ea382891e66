"""Expected arrays in the place of a reference. They are its arguments, and it returns them as they are.

Nothing says how they were computed. So each element may be off by a few roundings of itself and of a usual element
of its row, as the result of a sum or a product is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import Like, Operands
from checks.core.formats import Precision, is_floating
from checks.core.spec import Spec
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.program.step import Step, StepKind, unchanged
from checks.program.survey import Survey
from checks.truth.draws import Draws
from checks.truth.reference import Reference
from checks.truth.rounding import InFloat64, Rounding
from checks.truth.tolerance import is_a_mask
from refops.toolkit import widen

_SHORTEST_ROW = 16  # in a shorter one, all elements may have cancelled by chance
_SAMPLE = 2**16  # elements, from which the usual size of a whole array is taken
# Roundings of the usual size. A long float32 sum has several, and a half type is summed in float32.
_ROUNDINGS, _ROUNDINGS_IN_HALF = 4, 1
_STEP = Step("expected", StepKind.ROUNDED, unchanged)


def usual_size(xp: Any, x: Any) -> Any:
    """The geometric mean of each row, which no single large element dominates. Zeros and masks do not count."""
    counts = xp.isfinite(x) & (x != 0) & ~is_a_mask(x)
    logs, count = xp.log(xp.where(counts, abs(x), 1)), counts.sum(-1, keepdims=True)
    return xp.where(count > 0, xp.exp(logs.sum(-1, keepdims=True) / count.clip(min=1)), 0)


def sample_of(x: Any, most: int) -> Any:
    """Elements from all over an array. The odd stride keeps them from lying in a few columns."""
    return x.reshape(-1)[:: math.ceil(math.prod(x.shape) / most) | 1]


def _has_rows(x: Any) -> bool:
    return len(x.shape) > 1 and x.shape[-1] >= _SHORTEST_ROW


def _of_the_whole(x: Any) -> float:
    if not is_floating(x) or not x.size:
        return 0.0
    return float(usual_size(np, widen(np.asarray(sample_of(x, _SAMPLE))))[0])


class StoredReference(Reference):
    """`dtypes` are those that are due of the results, and `names` those of the `expected` arrays."""

    name, spec, shows_its_steps = "expected", Spec(), False

    def __init__(self, expected: Sequence[Any], dtypes: Sequence[np.dtype], names: Sequence[str]) -> None:
        self._dtypes, self._names = dtypes, list(names)
        self._sizes, self._have_rows = list(map(_of_the_whole, expected)), list(map(_has_rows, expected))
        self._precision = Precision.of(expected, self.outputs(expected))

    def argument_names(self, count: int) -> list[str]:
        return self._names

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [Like(x.shape, dtype) for x, dtype in zip(arrays, self._dtypes, strict=True)]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        sizes = [x.size for x in arrays]
        return Survey(frozenset([StepKind.ROUNDED]), largest=max(sizes), work=sum(sizes))

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        if any(self._sizes):
            yield (
                f"Held to an expected array, within the rounding of {self._precision.compute.name} at the size of each "
                "element and of a usual one in its row, so a far smaller element is hardly judged."
            )

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        found = []
        for x, of_the_whole, has_rows in zip(values, self._sizes, self._have_rows, strict=True):
            if not is_floating(x.stack):
                found.append(x)
                continue
            (y,) = interpreter.step(_STEP, [x._replace(stack=x.stack[:1])])
            if isinstance(interpreter, Rounding):
                precision, xp = interpreter.precision, backend.xp
                usual = usual_size(xp, x.truth) if has_rows else xp.asarray(of_the_whole)
                roundings = _ROUNDINGS_IN_HALF if precision.is_half else _ROUNDINGS
                y = interpreter.blurred(y, xp.broadcast_to(roundings * precision.eps * usual, x.truth.shape))
            found.append(y)
        return found
