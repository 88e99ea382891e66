"""A black box each of whose elements depends on the arguments at that position alone."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.call import the_reference
from checks.core.case import Like, Operands
from checks.core.errors import OutsideDomain
from checks.core.formats import FLOAT32, Precision, is_floating
from checks.core.spec import Spec
from checks.core.words import Quantity
from checks.program.step import Stack, StepKind
from checks.program.survey import Survey
from checks.truth.boxes import noise
from checks.truth.boxes.box import BlackBox, Most, due_dtype, seed_of, spread_over
from checks.truth.boxes.calls import Arrays, CallsByElement, points_of, quietly
from checks.truth.boxes.derivatives import ByElement, largest_slope
from checks.truth.draws import finite_part
from refops.toolkit import widen

_FLUSHED_FACTOR = 1e4  # by which a kernel may multiply a number that it has flushed to zero
_FOR_THE_SLOPE = 16  # elements of the examples
# The work for one element, as a Cost counts it: of a function of arrays, of plain Python, and of mpmath.
_WORK, _WORK_IN_PYTHON, _WORK_IN_MPMATH = 2**5, 2**9, 2**12
_ASKED_IN_PYTHON, _ASKED_IN_MPMATH = Most(2**16, 2**10), Most(2**10, 2**5)  # elements that it gets one at a time
# The generated numbers that mpmath is given. A large one among several is often a parameter of a series.
_SMALLEST_IN_MPMATH, _LARGEST_IN_MPMATH, _LARGEST_AMONG_SEVERAL = 1e-30, 1e6, 1e3


class ElementwiseBox(BlackBox):
    """`dtypes` are those of its results.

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
    def _most_asked(self) -> Most:
        return _ASKED_IN_MPMATH if self._calls.uses_mpmath else _ASKED_IN_PYTHON

    def _shape_for(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*(tuple(x.shape) for x in arrays))
        except ValueError as error:
            raise self._refusal(arrays, error) from None

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [Like(self._shape_for(arrays), due_dtype(dtype, arrays)) for dtype in self._dtypes]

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
        return spread_over(size, self._limit_for(arrays, self._most_asked), seed_of(arrays))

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
                least = given.min(initial=_SMALLEST_IN_MPMATH, where=given > 0) / 2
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
            parts.append(noise.lost_beside_long_double(self._calls, point.arrays, point.centre))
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
