"""The computation of one quantity's truth and wobble, for operands of given shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from checks.core.case import Operands
from checks.core.formats import FLOAT64, Format, Precision, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.truth.reference import Reference
from checks.truth.rounding import DRAWS, Draws, Rounding, Rules
from checks.truth.tolerance import Tolerance
from refops.toolkit import TEXTBOOK


class Truth(NamedTuple):
    arrays: list[Any]
    exact: list[Any]  # for each, whether no step rounds


@dataclasses.dataclass(frozen=True)
class TruthProgram:
    """It holds no array, so a device compiles its methods once for all operands of the same shapes."""

    reference: Reference
    quantity: Quantity
    precision: Precision
    elementwise: bool

    @property
    def rules(self) -> Rules:
        """An op says exactly where its thresholds are. A unary one has a floor instead of gates, which gives notes."""
        spec = self.reference.spec
        is_unary_op = spec.declared and self.elementwise and len(spec.args) == 1
        return Rules(self.precision, not spec.declared, not is_unary_op, self.elementwise)

    def _walk(self, backend: Backend, hook: Rounding, operands: Operands, values: Sequence[Draws]) -> list[Draws]:
        found = self.reference.walk(hook, self.quantity, operands, values)
        if not self.elementwise:
            return found
        shape = max((x.shape for x in operands.arrays), key=len)  # a constant result for scalars has no axes yet
        return [y._replace(stack=backend.xp.broadcast_to(y.stack.T, (*shape[::-1], len(y.stack))).T) for y in found]

    def truth(self, backend: Backend, operands: Operands, moved: Operands | None = None) -> Truth:
        """`moved` are other values, in float64, that take the place of the operands' own.

        The references are computed as `refops.oracle` computes them, which is what mpmath certifies. On a device, an
        elementwise one leaves out its guards for the ends of float64's range, which narrower numbers cannot reach.
        """
        hook = Rounding(backend, self.rules)
        given = operands if moved is None else moved
        with TEXTBOOK(backend is not HOST and self.elementwise and self.precision.input != FLOAT64):
            found = self._walk(backend, hook, operands, list(map(hook.argument, given.flat())))
        return Truth([y.truth for y in found], [y.exact for y in found])

    def wobble(self, backend: Backend, operands: Operands, at_once: int, nudge_inputs: bool) -> list[Any]:
        """The draws follow the textbook formulas that sound kernels use. `at_once` of them share one walk."""

        def group(number: Any) -> list[Any]:
            hook = Rounding(backend, self.rules, number * at_once, at_once)
            with TEXTBOOK(True):
                values = [hook.argument(x, nudge_inputs) for x in operands.flat()]
                return [y.wobble() for y in self._walk(backend, hook, operands, values)]

        return backend.largest_over(DRAWS // at_once, group)

    def tolerance(self, like: Any, exact: bool) -> Tolerance:
        """For an output of this dtype."""
        is_value = self.quantity is Quantity.VALUE
        exact = bool(exact) and is_value and not self.precision.is_reduced
        format = Format.of(like.dtype) if is_floating(like) else None
        return Tolerance(self.precision, format, exact, self.elementwise, is_value)

    def floor(self, weight: Any) -> Any:
        """The absolute error that the loose unit allows. `weight` is the size of the cotangents and tangents."""
        spec = self.reference.spec
        if self.quantity is Quantity.VALUE:
            return self.precision.eps if spec.absolute else 0.0
        return self.precision.eps * weight if self.elementwise or spec.pointwise else 0.0
