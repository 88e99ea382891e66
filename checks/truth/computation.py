"""The computation of one quantity's truth and wobble, for operands of given shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from checks.core.case import Operands
from checks.core.formats import FLOAT64, Format, Precision, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.truth.draws import Draws, Rules
from checks.truth.noise import DRAWS, Noise
from checks.truth.reference import Reference
from checks.truth.rounding import InFloat64, Rounding
from checks.truth.tolerance import Floor, Tolerance
from checks.truth.variants import Variant, as_a_parallel_recurrence
from refops.toolkit import TEXTBOOK

_DECISIVE = 1 / 4  # a wobble of this share of the result means that one rounding of the argument decides it
Drawing = Callable[[Backend, Rules, Noise], Rounding]  # makes the interpreter of some draws


@jax.tree_util.register_static
class Flags(tuple[bool, ...]):
    """Known as soon as a device's program is traced."""


class Pace(NamedTuple):
    at_once: int  # draws that share one walk
    threads: int


class Truth(NamedTuple):
    arrays: list[Any]
    exact: Flags  # for each, whether no step rounds


@dataclasses.dataclass(frozen=True)
class Computation:
    """It holds no array, so a device compiles its methods once for all operands of the same shapes."""

    reference: Reference
    quantity: Quantity
    precision: Precision
    elementwise: bool
    is_a_tail: bool = False  # its one computing step is of that kind
    slices: float = 1  # the whole case has this many times as many rows
    has_float8: bool = False  # among its arguments, or on their way
    loops_in_half: bool = False
    squares: int = 0  # if it is a norm, the terms of its longest sum
    float32_softmax: bool = False
    has_constants: bool = False  # its value may hold some of any size. Those of an op are zeros and masks.

    @property
    def rules(self) -> Rules:
        """An op says exactly where its thresholds are. A unary one has a floor instead of gates, which gives notes."""
        spec = self.reference.spec
        is_unary_op = spec.declared and self.elementwise and len(spec.args) == 1
        has_gates = not (is_unary_op or self.is_a_tail)
        return Rules(
            self.precision,
            either_way=not spec.declared or spec.outputs.quantised,
            breaks_exact_ties=not spec.declared and not self.reference.is_differentiated(self.quantity),
            gates=has_gates,
            elementwise=self.elementwise,
            slices=self.slices,
            float8=self.has_float8,
            fused_softmax=not spec.declared and self.reference.is_differentiated(self.quantity),
            reorders_chains=self.precision.is_half and not spec.declared and not self.reference.is_a_model,
            narrow_loops=spec.declared or self.loops_in_half,
            as_a_model=self.reference.is_a_model,
            float32_softmax=self.float32_softmax,
        )

    def _walk(
        self, backend: Backend, interpreter: InFloat64, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        found = self.reference.walk(backend, interpreter, self.quantity, operands, values)
        if not self.elementwise or not self.reference.is_traced:
            return found
        shape = max((x.shape for x in operands.arrays), key=len)  # a constant result for scalars has no axes yet
        return [y._replace(stack=backend.xp.broadcast_to(y.stack.T, (*shape[::-1], len(y.stack))).T) for y in found]

    def truth(
        self, backend: Backend, operands: Operands, moved: Operands | None = None, variant: Variant = ()
    ) -> Truth:
        """`moved` are other values, in float64, that take the place of the operands' own.

        The references are computed as `refops.oracle` computes them, which is what mpmath certifies. On a device, an
        elementwise one leaves out its guards for the ends of float64's range, which narrower numbers cannot reach.
        """
        own = self.reference.backend_for(backend, operands.arrays)
        interpreter = InFloat64(own, self.rules, variant)
        given = operands if moved is None else moved
        with TEXTBOOK(backend is not HOST and self.elementwise and self.precision.input != FLOAT64):
            found = self._walk(own, interpreter, operands, list(map(interpreter.argument, given.flat())))
        return Truth([own.hand_over(y.truth) for y in found], Flags(y.exact for y in found))

    def departures(self, backend: Backend, operands: Operands, truth: list[Any], noise: Noise, pace: Pace) -> list[Any]:
        """For each output, each draw's departure from the truth."""
        found, xp = self.draw(backend, operands, noise, pace, Rounding), backend.xp
        if self.reference.spec.c99 and self.quantity is Quantity.VALUE and not xp.iscomplexobj(operands.arrays[0]):
            # A C99 function must treat its argument as exact where one ulp of it decides the result, as in sin(1e9).
            reach = self.precision.limit * abs(found[0][:DRAWS]).max(0)
            decided = ~(reach <= _DECISIVE * xp.maximum(abs(truth[0]), 1)) & xp.isfinite(truth[0])
            if backend is not HOST or decided.any():
                unmoved = functools.partial(Rounding, moves_arguments=False)
                found[0] = xp.where(decided, self.draw(backend, operands, noise, pace, unmoved)[0], found[0])
        if self.quantity is Quantity.GRAD and self.reference.survey(operands.arrays).scans:
            arguments = [backend.widen(x) for x in operands.arrays if is_floating(x)]
            return as_a_parallel_recurrence(xp, self.precision, arguments, truth, found)
        return found

    def draw(self, backend: Backend, operands: Operands, noise: Noise, pace: Pace, drawing: Drawing) -> list[Any]:
        """The draws follow the textbook formulas that sound kernels use."""
        own = self.reference.backend_for(backend, operands.arrays)
        xp, noise = own.xp, noise.on(own)

        def group(first: Any, count: int) -> list[Any]:
            interpreter = drawing(own, self.rules, noise.some(own, first, count))
            with TEXTBOOK(True):
                values = list(map(interpreter.argument, operands.flat()))
                found = [y.departures(xp, count) for y in self._walk(own, interpreter, operands, values)]
            return [y if xp.iscomplexobj(y) else xp.astype(y, self.dtype_of_departures(backend)) for y in found]

        return list(map(own.hand_over, own.concatenated(noise.draws, group, *pace)))

    def dtype_of_departures(self, backend: Backend) -> str:
        """For a half type, float32 has digits and range enough. What it loses of a float32 result, a flush would too.

        Only a reference that is not traced needs that saving, since all its draws lie in memory.
        """
        is_spared = not (self.reference.is_traced or self.elementwise) and self.precision.compute != FLOAT64
        return "float32" if backend is not HOST and (self.precision.is_half or is_spared) else "float64"

    def tolerance(self, like: Any, exact: bool) -> Tolerance:
        """For an output of this dtype."""
        is_value = self.quantity is Quantity.VALUE
        exact = bool(exact) and is_value and not self.precision.is_reduced
        format = Format.of(like.dtype) if is_floating(like) else None
        counts_steps, squares = like.dtype in (np.int8, np.uint8), self.squares if is_value else 0
        has_constants = self.has_constants and is_value
        return Tolerance(
            self.precision, format, exact, self.elementwise, is_value, counts_steps, squares, has_constants
        )

    @property
    def floor(self) -> Floor:
        spec, eps = self.reference.spec, self.precision.eps
        if spec.tails and self.precision.compute == FLOAT64:
            return Floor(0.0)
        if self.quantity is Quantity.VALUE:
            return Floor(eps if spec.absolute else 0.0)
        if (slope := self.reference.usual_slope) is not None:
            return Floor(eps * slope, True, self.elementwise)
        if not (self.elementwise or spec.pointwise):
            return Floor(0.0)
        has_leverage = self.precision.is_half and spec.absolute and not self.rules.gates
        return Floor(eps, True, self.elementwise, spec.averaged, has_leverage)
