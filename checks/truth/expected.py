"""What one quantity of one case should be, with the units that its error is measured in."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from checks.cases.case import Case
from checks.devices import require_room
from checks.dtypes import Accuracy, is_floating, limits
from checks.truth.reference import Reference, on_the_host
from checks.truth.wobble import DRAWS, Draws, Wobbler
from refops._oracle import widen

_STACK_BUDGET = 2**24  # elements in one stack of draws


class Expected:
    """Each attribute is a list with one entry per output of the quantity. The wobble is computed only on demand."""

    def __init__(self, reference: Reference, case: Case, quantity: str, precision: str | None = None) -> None:
        self.reference, self.case, self.quantity, self.precision = reference, case, quantity, precision
        self.arrays = [widen(x) for x in case.arrays]
        self.cotangents = [widen(g) for g in case.cotangents] if quantity in ("grad", "grad2") else []
        forward = quantity in ("jvp", "grad2")
        self.tangents = [widen(t) if forward and t is not None else None for t in case.tangents or case.arrays]
        outputs = reference.outputs(case.arrays)
        self.accuracy = Accuracy.of([x.dtype for x in case.arrays] + [y.dtype for y in outputs], precision)
        self.elementwise = reference.elementwise and all(x.shape == outputs[0].shape for x in case.arrays)
        # The arguments that the entries belong to, if they are derivatives with respect to arguments.
        self.positions = [
            i
            for i, (x, t) in enumerate(zip(case.arrays, self.tangents, strict=True))
            if (is_floating(x) if quantity == "grad" else quantity == "grad2" and t is not None)
        ]
        kept = [y for y in outputs if quantity == "value" or is_floating(y)]
        self.dtypes = [x.dtype for x in [case.arrays[i] for i in self.positions] or kept]
        self._program = reference.program(quantity, self.arrays, self.cotangents, self.tangents if forward else ())
        require_room(max(self._program.largest, *(x.size for x in self.arrays)))
        plain = self._run(Wobbler(0), self.arrays)
        self.truth = [np.asarray(y.stack[0]) for y in plain]
        self.exact = [y.exact and quantity == "value" and not self.accuracy.reduced for y in plain]

    def _run(self, wobbler: Wobbler, arrays: Sequence[np.ndarray], nudge_inputs: bool = True) -> list[Draws]:
        with on_the_host():
            found = wobbler(self._program, jax.tree.leaves([arrays, self.cotangents, self.tangents]), nudge_inputs)
        if not self.elementwise:
            return found
        shape = self.arrays[0].shape  # a constant result of a program for scalars has no axes yet
        return [y._replace(stack=np.broadcast_to(y.stack.T, (*shape[::-1], len(y.stack))).T) for y in found]

    def at(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The truth at other arguments of the same shapes."""
        return [np.asarray(y.stack[0]) for y in self._run(Wobbler(0), arrays)]

    def _spread(self, nudge_inputs: bool) -> list[np.ndarray]:
        largest = max(self._program.largest, *(x.size for x in self.arrays))
        draws = DRAWS if largest * DRAWS <= _STACK_BUDGET else 2
        op = self.reference.op
        alone = op is not None and self.elementwise and len(self.arrays) == 1  # then its floor makes such errors notes
        spread = [np.zeros(y.shape) for y in self.truth]
        for seed in range(DRAWS // draws):
            wobbler = Wobbler(self.accuracy.eps, blur=op is None, saturate=not alone, draws=draws, seed=seed)
            for i, y in enumerate(self._run(wobbler, self.arrays, nudge_inputs)):
                if is_floating(y.stack):
                    spread[i] = np.maximum(spread[i], y.spread())
        return spread

    @functools.cached_property
    def wobble(self) -> list[np.ndarray]:
        spread = self._spread(nudge_inputs=True)
        op = self.reference.op
        if op and op._declared.inputs.c99 and self.quantity == "value" and not np.iscomplexobj(self.arrays[0]):
            # A C99 function must treat its argument as exact where one ulp of it decides the result, as in sin(1e9).
            swamped = ~(self.accuracy.limit * spread[0] <= np.maximum(np.abs(self.truth[0]), 1) / 4)
            if (swamped & np.isfinite(self.truth[0])).any():
                spread[0] = np.where(swamped, self._spread(nudge_inputs=False)[0], spread[0])
        return spread

    def rounding(self, index: int) -> np.ndarray:
        """The part of the tight unit that needs no wobble."""
        return self.accuracy.eps * np.abs(self.truth[index]) + limits(self.dtypes[index])[0]

    def floor(self, index: int) -> np.ndarray | float:
        """The absolute error that the loose unit allows."""
        eps = self.accuracy.eps
        if self.quantity == "value":
            return eps * self.reference.absolute
        op, first = self.reference.op, self.arrays[0]
        if not self.elementwise and not (op and op._declared.inputs.elementwise):
            return 0.0
        groups = [[np.abs(x) for x in group if x is not None] for group in (self.cotangents, self.tangents)]
        if self.elementwise:
            return eps * functools.reduce(np.multiply, [sum(group) for group in groups if group])
        share = max(first.size, 1) if self.reference.settings.get("reduction") == "mean" else 1
        return eps * np.prod([max(x.max(initial=0) for x in group) for group in groups if group]) / share
