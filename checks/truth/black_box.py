"""A reference that can only be called: a function of NumPy, SciPy, mpmath or plain Python.

Its truth is what it returns for float64 arrays. Its steps cannot be seen, so its tolerance comes from moving its
arguments, and its derivatives from differences.
"""

import abc
import copy
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from checks.core.call import Call, name_of, the_reference
from checks.core.case import Like, Operands
from checks.core.errors import OutsideDomain, TooLarge, Unsupported, UsageError, describe, first_line
from checks.core.formats import FLOAT32, FLOAT64, Format, Precision, is_floating, only_stores
from checks.core.spec import Cost, Spec
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import Function
from checks.frameworks.numpy.function import NumpyFunction
from checks.program.step import Stack, Step, StepKind, Tag, depth_of, draw
from checks.program.survey import Survey
from checks.truth import box_noise
from checks.truth.box_calls import Arrays, Calls, CallsByElement, points_of, quietly
from checks.truth.box_derivatives import ByElement, Whole, gradient_of, largest_slope, pushed_by
from checks.truth.draws import Draws, finite_part
from checks.truth.eager import TOO_COSTLY
from checks.truth.reference import Reference
from checks.truth.rounding import InFloat64, Rounding
from checks.truth.stand_ins import cut_or_repeated
from checks.truth.tolerance import is_a_mask
from refops.toolkit import widen

# Roundings of float64 that a library's function is granted, which the judge's limit makes about 250 ULP.
_OWN_ROUNDINGS = 8
_INNER_ROUNDINGS = 1  # of the kernel's dtype, beside the last: for the steps that cannot be seen
_FLUSHED_FACTOR = 1e4  # by which a kernel may multiply a number that it has flushed to zero
_FOR_THE_SLOPE = 16  # elements of the examples

# The work for one element, as a Cost counts it: of a function of arrays, of plain Python, and of mpmath.
_WORK, _WORK_IN_PYTHON, _WORK_IN_MPMATH = 2**5, 2**9, 2**12
# Elements that are given to a function one at a time, of the examples and of any other case.
_ASKED_IN_PYTHON, _ASKED_IN_MPMATH = (2**16, 2**10), (2**10, 2**5)
# The generated numbers that mpmath is given. A large one among several is often a parameter of a series.
_SMALLEST_IN_MPMATH, _LARGEST_IN_MPMATH, _LARGEST_AMONG_SEVERAL = 1e-30, 1e6, 1e3
# A function that mixes its elements may pair each with a whole row, so its work is counted as if it did.
_LEAST_ROW = 64
_MOST_WORK, _BEYOND_THE_EXAMPLES = 2**26, 16  # of a call that only tries a shape; or so many times the examples'
_SLOWER_IN_MPMATH = 2**8
# The work that one gradient may take, and its most elements, for the examples and for any other case.
_WORK_FOR_A_GRADIENT, _MOST_DIFFERENCED, _FEWEST_DIFFERENCED = (2**25, 2**19), (2**10, 2**4), 4


def spread_over(size: int, count: int, seed: int) -> np.ndarray:
    """So many of the positions below `size`, the first and the last among them."""
    if size <= count:
        return np.arange(size)
    inner = 1 + np.random.default_rng(seed).choice(size - 2, count - 2, replace=False)
    return np.concatenate([[0], np.sort(inner), [size - 1]])


def _seed_of(arrays: Sequence[Any]) -> int:
    """Each case has other elements chosen, and the same ones whenever it is judged."""
    return zlib.crc32(b"".join(np.asarray(x).flat[:64].tobytes() for x in arrays))


def _due_dtype(returned: np.dtype, arrays: Sequence[Any]) -> np.dtype:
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
        pairs = zip(filter(is_floating, centre), box_noise.scatter(self._calls, arrays, centre), strict=True)
        return [np.maximum(_OWN_ROUNDINGS * FLOAT64.eps * abs(y), scatter) for y, scatter in pairs]


class ElementwiseBox(BlackBox):
    """Each element of its results depends on the arguments at that position alone. `dtypes` are its results'.

    With `is_whole`, it is asked for every element of a case, however slow it is.
    """

    def __init__(self, *details: Any, dtypes: Sequence[np.dtype], is_whole: bool) -> None:
        super().__init__(*details)
        self.spec, self._dtypes, self._is_whole = Spec(elementwise=True), dtypes, is_whole
        self.is_called_by_element = isinstance(self._calls, CallsByElement)

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        yield from super().remarks(has_derivatives, is_in_float64)
        if self.is_called_by_element and not self._is_whole:
            of_the_examples, of_others = self._most_asked
            yield (
                f"It is called for one element at a time, so at most {of_the_examples:,} of the given elements were "
                f"judged, and {of_others:,} of any generated case."
            )

    def _some_examples(self) -> Arrays:
        """With numbers near 1 too. The examples may all lie in a tail, where the slope is what has cancelled."""
        arrays = np.broadcast_arrays(*self._examples)
        some = [x.flat[spread_over(x.size, _FOR_THE_SLOPE, 0)] for x in arrays]
        return [np.concatenate([x, np.sign(x) * np.linspace(0.5, 1, len(x)) if is_floating(x) else x]) for x in some]

    @functools.cached_property
    def usual_slope(self) -> float:  # type: ignore[override]
        """No more than 1, which is what any other elementwise reference is granted."""
        with quietly():
            return min(largest_slope(self._calls, self._some_examples()), 1.0)

    @property
    def _most_asked(self) -> tuple[int, int]:
        return _ASKED_IN_MPMATH if self._calls.uses_mpmath else _ASKED_IN_PYTHON

    def _shape_for(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*(tuple(x.shape) for x in arrays))
        except ValueError as error:
            raise self._refusal(arrays, error) from None

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [Like(self._shape_for(arrays), _due_dtype(dtype, arrays)) for dtype in self._dtypes]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        size, work = math.prod(self._shape_for(arrays)), _WORK
        if self.is_called_by_element:
            work = _WORK_IN_MPMATH if self._calls.uses_mpmath else _WORK_IN_PYTHON
        return Survey(frozenset([StepKind.ROUNDED]), largest=size, work=work * size, mixes=False)

    def _asked(self, arrays: Sequence[Any]) -> np.ndarray | slice:
        """The elements that it is called for, in the flattened result."""
        size = math.prod(self._shape_for(arrays))
        if not self.is_called_by_element or self._is_whole or size <= min(self._most_asked):
            return slice(None)
        return spread_over(size, self._most_asked[not self._are_the_examples(arrays)], _seed_of(arrays))

    def with_a_truth(self, arrays: Sequence[Any], truth: Any) -> Any:
        """One that is called by element has none where it raises, or where it was not asked."""
        if not self.is_called_by_element:
            return True
        found = np.zeros(truth.size, bool)
        found[self._asked(arrays)] = True
        has_a_nan = functools.reduce(np.logical_or, (np.isnan(widen(np.asarray(x))) for x in arrays))
        return found.reshape(truth.shape) & (~np.isnan(truth) | has_a_nan & (len(arrays) == 1))

    def _stacks(
        self, quantity: Quantity, like: Operands, stacks: Operands, precision: Precision | None
    ) -> tuple[list[Stack], list[np.ndarray]]:
        shape, asked = self._shape_for(like.arrays), self._asked(like.arrays)
        flat = stacks.map(lambda x: np.broadcast_to(x[0], shape).ravel()[asked])

        def whole(y: np.ndarray, others: float) -> np.ndarray:
            found = np.full(math.prod(shape), others, y.dtype)
            found[asked] = y
            return found.reshape(shape)

        if not math.prod(shape) and quantity is not Quantity.GRAD:
            found = [np.zeros((1, *shape), dtype) for dtype in self._dtypes]
            found = found if quantity is Quantity.VALUE else list(filter(is_floating, found))
            return found, [y[0].real for y in found if is_floating(y)]
        if not math.prod(shape):
            found = [np.zeros_like(x[:1]) for x in stacks.arrays if is_floating(x)]
            return found, [y[0].real for y in found]
        if isinstance(self._calls, CallsByElement) and not (self._is_whole or self._are_the_examples(like.arrays)):
            self._require_inside(self._calls, [widen(np.asarray(x)) for x in like.arrays], asked)
        point = ByElement(self._calls, flat.arrays)
        if quantity is Quantity.VALUE:
            doubts = self._doubts_in_values(point, precision) if precision else []
            return [whole(y, 0)[None] for y in point.centre], [whole(own, 0) for own in doubts]
        found, doubts = self._derivatives(point, quantity, flat, precision)
        found, doubts = [whole(y, np.nan) for y in found], [whole(own, 0) for own in doubts]
        if quantity is Quantity.GRAD:
            shapes = [x.shape for x in like.arrays if is_floating(x)]
            found, doubts = (list(map(_summed_to, group, shapes)) for group in (found, doubts))
        return [y[None] for y in found], doubts

    def _require_inside(self, calls: CallsByElement, arrays: Arrays, asked: np.ndarray | slice) -> None:
        """Of a generated case. It ends at the first element that has no truth, since each may take seconds."""
        if calls.uses_mpmath:
            usual = _LARGEST_IN_MPMATH if len(arrays) == 1 else _LARGEST_AMONG_SEVERAL
            for x, example in zip(arrays, self._examples, strict=True):
                given, sizes = finite_part(np, abs(example)), abs(x[x != 0])
                least = given.min(initial=_SMALLEST_IN_MPMATH, where=given > 0) / _BEYOND_THE_EXAMPLES
                if not ((least <= sizes) & (sizes <= max(usual, 2 * given.max(initial=0)))).all():
                    raise OutsideDomain(
                        f"{the_reference(self.name)} is not given NaN, or numbers of these sizes: "
                        "mpmath may take very long over them."
                    )
        for point in points_of([x.ravel()[asked] for x in np.broadcast_arrays(*arrays)]):
            if all(math.isfinite(abs(x)) for x in point) and not calls.is_defined_at(point):
                raise OutsideDomain(f"{the_reference(self.name)} raises, or has no real result, for some elements.")

    def _doubts_in_values(self, point: ByElement, precision: Precision) -> list[np.ndarray]:
        parts = [point.moves_of_the_values(precision.eps), self._own_errors(point.arrays, point.centre, precision)]
        if not self.is_called_by_element:
            parts.append(box_noise.lost_beside_long_double(self._calls, point.arrays, point.centre))
        flushed = _FLUSHED_FACTOR * min(precision.compute.tiny, FLOAT32.tiny) / precision.limit
        return [np.sum(own, 0) + flushed for own in zip(*parts, strict=True)]

    @staticmethod
    def _derivatives(
        point: ByElement, quantity: Quantity, flat: Operands, precision: Precision | None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A derivative adds up partial ones, each times a cotangent or a tangent. Each of these terms is rounded."""
        if quantity is Quantity.GRAD:
            owners = [i for i, x in enumerate(flat.arrays) if is_floating(x)]
            found = [point.gradient(i, flat.cotangents) for i in owners]
        else:
            owners = list(range(sum(map(is_floating, point.centre))))
            found = [point.pushed(i, flat.tangents) for i in owners]
        if not precision:
            return found, []
        doubts = {i: np.zeros(len(flat.arrays[0])) for i in owners}
        for one in point.partials:
            is_reverse = quantity is Quantity.GRAD
            factor = flat.cotangents[one.output] if is_reverse else flat.tangents[one.position]
            if factor is not None:
                doubt = point.doubt_in(one, precision.eps) + precision.eps * abs(one.slopes.value)
                doubts[one.position if is_reverse else one.output] += abs(factor) * doubt
        return found, list(doubts.values())


def _summed_to(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The gradient of an argument that was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return np.asarray(x.sum(tuple(axis for axis, n in enumerate(padded) if n == 1))).reshape(shape)


class ArrayBox(BlackBox):
    """Any other: its results may mix the elements of its arguments. `returned` are those for the examples."""

    def __init__(self, *details: Any, returned: Arrays) -> None:
        super().__init__(*details)
        self.spec = Spec()
        self._by_form: dict[Any, list[Like] | str] = {}
        self._by_form[self._form(self._examples)] = [Like(y.shape, y.dtype) for y in returned]

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        yield from super().remarks(has_derivatives, is_in_float64)
        if has_derivatives:
            given, other = (self._most_differenced(self._examples, is_generated) for is_generated in (False, True))
            yield f"Of each gradient, at most {given:,} elements were judged on the examples, and {other} elsewhere."

    @functools.cached_property
    def usual_slope(self) -> float:  # type: ignore[override]
        with quietly():
            return largest_slope(self._calls, self._examples)

    @staticmethod
    def _form(arrays: Sequence[Any]) -> Any:
        return tuple((tuple(x.shape), x.dtype.kind == "c") for x in arrays)

    def _work(self, arrays: Sequence[Any]) -> int:
        longest = max((n for x in arrays for n in x.shape), default=1)
        work = sum(math.prod(x.shape) for x in arrays) * (longest + _LEAST_ROW) // 2
        return work * _SLOWER_IN_MPMATH if self._calls.uses_mpmath else work

    def _is_too_costly(self, arrays: Sequence[Any]) -> bool:
        return self._work(arrays) > max(_MOST_WORK, _BEYOND_THE_EXAMPLES * self._work(self._examples))

    def _stand_ins(self, arrays: Sequence[Any]) -> Iterator[list[np.ndarray]]:
        """Arrays of these shapes, until it takes some. The last have matrices that every factorisation takes."""
        pairs = list(zip(self._examples, arrays, strict=True))
        repeated = [cut_or_repeated(own, x.shape).astype(widen(np.empty(0, x.dtype)).dtype) for own, x in pairs]
        yield repeated
        is_a_matrix = [is_floating(x) and x.ndim > 1 for x in repeated]
        yield [0 * x + np.eye(*x.shape[-2:]) if own else x for x, own in zip(repeated, is_a_matrix, strict=True)]

    def _tried(self, arrays: Sequence[Any]) -> list[Like] | str:
        """Its results for arrays of these shapes, or why it refuses them."""
        problem = ""
        for given in self._stand_ins(arrays):
            try:
                with quietly():
                    return [Like(y.shape, y.dtype) for y in self._calls.values(given)]
            except Exception as error:
                problem = problem or str(self._refusal(arrays, error))
        return problem

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if (form := self._form(arrays)) not in self._by_form:
            if self._is_too_costly(arrays):
                raise TooLarge(f"{the_reference(self.name)} is a black box, and may take too long at these shapes.")
            self._by_form[form] = self._tried(arrays)
        found = self._by_form[form]
        if isinstance(found, str):
            raise UsageError(found)
        return [Like(y.shape, _due_dtype(y.dtype, arrays)) for y in found]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        """It may sum, and it may factorise."""
        largest = max(y.size for y in self.outputs(arrays))
        kinds, tags = frozenset([StepKind.ROUNDED, StepKind.SUM]), frozenset([Tag.MIXES, Tag.FACTORISES])
        return Survey(kinds, tags, largest=largest, work=self._work(arrays))

    def cost(self, arrays: Sequence[Any]) -> Cost:
        return TOO_COSTLY if self._is_too_costly(arrays) else super().cost(arrays)

    def _moved(self, interpreter: Rounding, x: Draws) -> Draws:
        """The error of a factorisation follows the size of a whole row. But no element changes its sign."""
        if not is_floating(x.stack) or not x.truth.size:
            return x
        sizes = np.where(np.isfinite(x.truth) & ~is_a_mask(x.truth), abs(x.truth), 0)
        row = sizes.mean(-1, keepdims=True) if sizes.ndim else sizes
        precision = interpreter.precision
        size = precision.of_float32_steps * row + (precision.eps * sizes if precision.is_half else 0)
        return interpreter.blurred(x, np.minimum(size, sizes / (2 * precision.limit + 4)))

    def _most_differenced(self, arrays: Sequence[Any], is_generated: bool) -> int:
        affordable = _WORK_FOR_A_GRADIENT[is_generated] // max(self._work(arrays), 1)
        return max(min(affordable, _MOST_DIFFERENCED[is_generated]), _FEWEST_DIFFERENCED)

    def _stacks(
        self, quantity: Quantity, like: Operands, stacks: Operands, precision: Precision | None
    ) -> tuple[list[Stack], list[np.ndarray]]:
        layers = [stacks.map(functools.partial(draw, number=n)) for n in range(depth_of(stacks.flat()))]
        centre = self._calls.values(layers[0].arrays)
        points = [Whole(self._calls, layers[0].arrays, centre), *(Whole(self._calls, own.arrays) for own in layers[1:])]
        if quantity is Quantity.VALUE:
            shapes = [y.shape for y in centre]
            drawn = [own.centre if [y.shape for y in own.centre] == shapes else centre for own in points]
            doubts = self._own_errors(layers[0].arrays, centre, precision) if precision else []
            return list(map(np.stack, zip(*drawn, strict=True))), doubts
        if quantity is Quantity.JVP:
            found = pushed_by(points, [own.tangents for own in layers])
        else:
            count = self._most_differenced(like.arrays, not self._are_the_examples(like.arrays))
            cotangents, seed = [own.cotangents for own in layers], _seed_of(like.flat())
            moved = [(i, spread_over(x.size, count, seed + i)) for i, x in enumerate(like.arrays) if is_floating(x)]
            found = [gradient_of(points, i, elements, cotangents) for i, elements in moved]
        return [stack for stack, _ in found], [error for _, error in found]
