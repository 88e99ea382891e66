"""A reference that can only be called: a function of NumPy, SciPy, mpmath or plain Python.

Its truth is what it returns for float64 arrays. Its steps cannot be seen, so its tolerance comes from moving its
arguments, and its derivatives from differences.
"""

import abc
import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from checks.core.call import Call, name_of, the_reference
from checks.core.case import Operands
from checks.core.errors import OutsideDomain, Unsupported, UsageError, describe, first_line
from checks.core.formats import FLOAT32, FLOAT64, Format, Precision, is_floating, only_stores
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import Function
from checks.frameworks.numpy.function import NumpyFunction
from checks.program.step import Stack, Step, StepKind
from checks.truth.boxes import noise
from checks.truth.boxes.calls import Arrays, Calls, quietly
from checks.truth.draws import Draws, finite_part
from checks.truth.reference import Reference
from checks.truth.rounding import InFloat64, Rounding
from refops.toolkit import widen

# Roundings of float64 that a library's function is granted, which the judge's limit makes about 300 ULP.
_OWN_ROUNDINGS = 8
_INNER_ROUNDINGS = 1  # of the kernel's dtype, beside the last: for the steps that cannot be seen


class Most(NamedTuple):
    """A limit on what is judged."""

    of_the_examples: int
    of_other_cases: int


def spread_over(size: int, count: int, seed: int) -> np.ndarray:
    """So many of the positions below `size`, the first and the last among them."""
    if size <= count:
        return np.arange(size)
    inner = 1 + np.random.default_rng(seed).choice(size - 2, count - 2, replace=False)
    return np.concatenate([[0], np.sort(inner), [size - 1]])


def seed_of(arrays: Sequence[Any]) -> int:
    """Each case has other elements chosen, and the same ones whenever it is judged."""
    return zlib.crc32(b"".join(np.asarray(x).flat[:64].tobytes() for x in arrays))


def due_dtype(returned: np.dtype, arrays: Sequence[Any]) -> np.dtype:
    """It always returns float64, where a kernel returns the dtype of its arguments."""
    if returned.kind not in "fc":
        return returned
    floating = [x for x in arrays if is_floating(x) and not only_stores(x.dtype)]
    dtypes = [x.dtype for x in floating if x.shape] or [x.dtype for x in floating] or [np.dtype("float32")]
    parts = {jnp.finfo(dtype).dtype for dtype in dtypes}
    real = parts.pop() if len(parts) == 1 else np.dtype(f"float{max(32, *(8 * own.itemsize for own in parts))}")
    return real if returned.kind == "f" else np.dtype("complex128" if real == np.float64 else "complex64")


class BlackBox(Reference):
    """`calls` runs the `source`, and the `examples` are in float64."""

    is_traced, shows_its_steps, needs_the_host = False, False, True

    def __init__(self, source: Any, params: Mapping[str, Any], call: Call, calls: Calls, examples: Arrays) -> None:
        self.source, self.call, self._calls, self._examples = source, call, calls, examples
        self.name = name_of(source)
        self.params = self.settings = dict(params)

    @property
    def is_right_to_the_last_place(self) -> bool:
        """Whether it computes with mpmath. If not, it has the errors of float64."""
        return self._calls.uses_mpmath

    def is_sharper_than(self, format: Format, quantity: Quantity) -> bool:
        if format.eps >= FLOAT32.eps:
            return True
        return self.is_right_to_the_last_place if quantity is Quantity.VALUE else self._calls.eps < FLOAT64.eps

    def values(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Its results for every element, in float64. They are NaN where it has no truth."""
        wide = [widen(np.asarray(x)) for x in arrays]
        with quietly():
            try:
                return self._calls.values(wide)
            except Exception:
                return [np.full(y.shape, np.nan) for y in self.outputs(wide)]

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        yield f"{the_reference(self.name)} is a black box, so the tolerance comes from moving its arguments."
        if is_in_float64 and not self.is_right_to_the_last_place:
            yield "It has float64's own errors, so some 300 ULP did not count. One in mpmath would be sharper."
        if has_derivatives:
            yield "Its derivatives are differences, and were judged only where those are good enough."

    def as_written(self, device: str, count: int) -> Function:
        return NumpyFunction(self.source, self._calls.call, "cpu")

    def _with_call(self, call: Call) -> Reference:
        other = copy.copy(self)
        other.call, other._calls = call, self._calls.with_call(call.with_keywords(self.params))
        return other

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        return HOST

    def require(self, quantity: Quantity, operands: Operands) -> None:
        if quantity not in (Quantity.VALUE, Quantity.GRAD, Quantity.JVP):
            raise Unsupported("differences of a black box give only first derivatives")

    def _are_the_examples(self, arrays: Sequence[Any]) -> bool:
        pairs = zip(arrays, self._examples, strict=True)
        return all(x.shape == own.shape and np.array_equal(widen(np.asarray(x)), own, True) for x, own in pairs)

    def _limit_for(self, arrays: Sequence[Any], most: Most) -> int:
        return most.of_the_examples if self._are_the_examples(arrays) else most.of_other_cases

    def _refusal(self, arrays: Sequence[Any], error: Exception) -> UsageError:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        return UsageError(f"{the_reference(self.name)} cannot be run on ({given}).\n{describe(error)}")

    def _step(self, run: Callable[[Sequence[Stack]], list[Stack]]) -> Step:
        def run_wide(stacks: Sequence[Stack], xp: Any) -> list[Stack]:
            try:
                with quietly():
                    return run(stacks)
            except Exception as error:
                if isinstance(error, MemoryError | OutsideDomain):
                    raise
                raise OutsideDomain(f"{the_reference(self.name)} raises {first_line(error)}") from error

        return Step(self.name, StepKind.ROUNDED, run_wide)

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        """It is one step, whose draws are then moved by what that step cannot show."""
        self.require(quantity, operands)
        precision = interpreter.precision if isinstance(interpreter, Rounding) else None
        doubts: list[np.ndarray] = []

        def run(stacks: Sequence[Stack]) -> list[Stack]:
            given = iter(stacks)
            found, doubts[:] = self._stacks(quantity, operands, operands.map(lambda _: next(given)), precision)
            return found

        if not isinstance(interpreter, Rounding):
            return interpreter.step(self._step(run), list(values))
        results = interpreter.step(self._step(run), [self._moved(interpreter, x) for x in values])
        inner, own_doubts = _INNER_ROUNDINGS * interpreter.precision.eps, iter(doubts)
        for i, y in enumerate(results):
            if is_floating(y.stack):
                y = interpreter.blurred(y, finite_part(np, inner * abs(y.truth)))
                results[i] = interpreter.blurred(y, finite_part(np, next(own_doubts)))
        return results

    def _moved(self, interpreter: Rounding, x: Draws) -> Draws:
        """An operand, as its step gets it in the draws."""
        return x

    @abc.abstractmethod
    def _stacks(
        self, quantity: Quantity, like: Operands, stacks: Operands, precision: Precision | None
    ) -> tuple[list[Stack], list[np.ndarray]]:
        """The results of its step. With a `precision`, also how much further each floating one may be off."""

    def _own_errors(self, arrays: Arrays, centre: Arrays, precision: Precision) -> list[np.ndarray]:
        """Of each floating result. Only a kernel in float64 is sharp enough for these to matter."""
        if self.is_right_to_the_last_place or precision.eps >= FLOAT32.eps:
            return [np.zeros(y.shape) for y in centre if is_floating(y)]
        pairs = zip(filter(is_floating, centre), noise.scatter(self._calls, arrays, centre), strict=True)
        return [np.maximum(_OWN_ROUNDINGS * FLOAT64.eps * abs(y), scatter) for y, scatter in pairs]
