"""A black box whose results may mix the elements of its arguments, as a sum or a factorisation does."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.call import the_reference
from checks.core.case import Like, Operands
from checks.core.errors import TooLarge, UsageError
from checks.core.formats import Precision, is_floating
from checks.core.spec import Cost, Spec
from checks.core.words import Quantity
from checks.program.step import Stack, StepKind, Tag, depth_of, draw
from checks.program.survey import Survey
from checks.truth.boxes.box import BlackBox, Most, due_dtype, seed_of, spread_over
from checks.truth.boxes.calls import Arrays, quietly
from checks.truth.boxes.derivatives import Whole, gradient_of, largest_slope, pushed_by
from checks.truth.draws import Draws, finite_part
from checks.truth.eager import TOO_COSTLY
from checks.truth.rounding import Rounding
from checks.truth.stand_ins import cut_or_repeated
from checks.truth.tolerance import is_a_mask
from refops.toolkit import widen

# It may pair each element with a whole row, so its work is counted as if it did, and with a row this much longer.
_LEAST_ROW = 64
_MOST_WORK, _BEYOND_THE_EXAMPLES = 2**26, 16  # of a call that only tries a shape; or so many times the examples'
_SLOWER_IN_MPMATH = 2**8
_WORK_FOR_A_GRADIENT = Most(2**25, 2**19)
_MOST_DIFFERENCED, _FEWEST_DIFFERENCED = Most(2**10, 2**4), 4  # elements of one gradient


class MixingBox(BlackBox):
    """`returned` are its results for the examples."""

    def __init__(self, *details: Any, returned: Arrays) -> None:
        super().__init__(*details)
        self.spec = Spec()
        self._by_form: dict[Any, list[Like] | str] = {}
        self._by_form[self._form(self._examples)] = [Like(y.shape, y.dtype) for y in returned]

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        yield from super().remarks(has_derivatives, is_in_float64)
        if has_derivatives:
            given, other = self._most_differenced(self._examples)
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
        return [Like(y.shape, due_dtype(y.dtype, arrays)) for y in found]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        """It may sum, and it may factorise."""
        largest = max(y.size for y in self.outputs(arrays))
        kinds, tags = frozenset([StepKind.ROUNDED, StepKind.SUM]), frozenset([Tag.MIXES, Tag.FACTORISES])
        return Survey(kinds, tags, largest=largest, work=self._work(arrays))

    def cost(self, arrays: Sequence[Any]) -> Cost:
        return TOO_COSTLY if self._is_too_costly(arrays) else super().cost(arrays)

    def _moved(self, interpreter: Rounding, x: Draws) -> Draws:
        """The error of a factorisation follows the norm of its matrix, and a square one is the likeliest to get one.

        Zeros stay, and so does the sign of every other element, except in a square matrix that has both signs.
        """
        if not is_floating(x.stack) or not x.truth.size:
            return x
        sizes, precision = np.where(np.isfinite(x.truth) & ~is_a_mask(x.truth), abs(x.truth), 0), interpreter.precision
        most = sizes / (2 * precision.limit + 4)  # even the judge's stronger draws then keep its sign
        norm = sizes.mean(-1, keepdims=True) if sizes.ndim else sizes
        if sizes.ndim > 1 and sizes.shape[-1] == sizes.shape[-2]:
            norm = np.sqrt((sizes**2).sum(-1, keepdims=True).mean(-2, keepdims=True))
            if (x.truth.real < 0).any() and (x.truth.real > 0).any():
                most = np.where(sizes > 0, np.inf, 0)
        elif sizes.ndim > 1:
            norm = norm * math.sqrt(min(sizes.shape[-2:]))
        size = precision.of_float32_steps * norm + (precision.eps * sizes if precision.is_half else 0)
        return interpreter.blurred(x, finite_part(np, np.minimum(size, most)))

    def _most_differenced(self, arrays: Sequence[Any]) -> Most:
        affordable = (work // max(self._work(arrays), 1) for work in _WORK_FOR_A_GRADIENT)
        pairs = zip(affordable, _MOST_DIFFERENCED, strict=True)
        return Most(*(max(min(pair), _FEWEST_DIFFERENCED) for pair in pairs))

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
            count = self._limit_for(like.arrays, self._most_differenced(like.arrays))
            cotangents, seed = [own.cotangents for own in layers], seed_of(like.flat())
            moved = [(i, spread_over(x.size, count, seed + i)) for i, x in enumerate(like.arrays) if is_floating(x)]
            found = [gradient_of(points, i, elements, cotangents) for i, elements in moved]
        return [stack for stack, _ in found], [error for _, error in found]
