"""What one quantity of one case should be, with the units that its error is measured in."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from checks.core.case import Case, Operands
from checks.core.devices import require_room
from checks.core.formats import Format, Precision, coarsest, formats_of, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.truth.program import Truth, TruthProgram
from checks.truth.reference import Reference
from checks.truth.rounding import DRAWS
from checks.truth.tolerance import Tolerance, Units

_STACK_BUDGET = 2**24  # elements in one stack of draws; larger arrays take their draws a few at a time
_FEW_DRAWS = 2
_DECISIVE = 1 / 4  # a wobble of this share of the result means that one rounding of the argument decides it


def truth_program(
    reference: Reference, quantity: Quantity, arrays: Sequence[Any], declared: Format | None = None
) -> TruthProgram:
    """`declared` is a format that the subject computes in, below that of its arrays."""
    outputs = reference.outputs(arrays)
    shapes = {x.shape for x in arrays if x.shape or quantity is not Quantity.VALUE}  # a value may meet scalars
    elementwise = reference.spec.elementwise and shapes <= {outputs[0].shape}
    computed = None if reference.spec.declared else reference.survey(arrays).computed
    return TruthProgram(reference, quantity, Precision.of(arrays, outputs, declared, computed), elementwise)


def _truth(backend: Backend, program: TruthProgram, operands: Operands, moved: Operands | None) -> Truth:
    return program.truth(backend, operands, moved)


def _wobble(backend: Backend, settings: tuple[TruthProgram, int, bool], operands: Operands) -> list[Any]:
    program, at_once, nudge_inputs = settings
    return program.wobble(backend, operands, at_once, nudge_inputs)


def _units(backend: Backend, tolerance: Tolerance, truth: Any, wobble: Any, floor: Any) -> Units:
    return tolerance.units(backend.xp, truth, wobble, floor)


class Expected:
    """Each list has one entry per output of the quantity. The wobble is computed only on demand.

    The case's arrays, and all that is computed from them, are those of `backend`.
    """

    def __init__(
        self,
        reference: Reference,
        case: Case,
        quantity: Quantity = Quantity.VALUE,
        declared: Format | None = None,
        backend: Backend = HOST,
    ) -> None:
        self.reference, self.spec, self.case, self.quantity = reference, reference.spec, case, quantity
        self.declared, self.backend = declared, backend
        self.program = truth_program(reference, quantity, case.arrays, declared)
        self.precision, self.elementwise = self.program.precision, self.program.elementwise
        self.operands = case.operands(quantity)
        self.survey = reference.survey(case.arrays)
        self._largest = max(self.survey.largest, *(x.size for x in case.arrays))
        if backend is HOST:
            require_room(self._largest)
        self.truth, exact = backend.run(_truth, self.program, self.operands, None)
        self.like = self._like()
        self.tolerances = list(map(self.program.tolerance, self.like, exact))
        self._units: dict[int, Units] = {}
        self._value: Expected | None = None

    @functools.cached_property
    def positions(self) -> list[int]:
        """The arguments that the outputs belong to, if these are derivatives with respect to arguments."""
        if self.quantity is Quantity.GRAD:
            return [i for i, x in enumerate(self.case.arrays) if is_floating(x)]
        if self.quantity is Quantity.GRAD2:
            return [i for i, t in enumerate(self.case.tangents) if t is not None]
        return []

    def _like(self) -> Sequence[Any]:
        """Things with the shapes and dtypes that are due."""
        if self.quantity.takes_cotangents:
            return [self.case.arrays[i] for i in self.positions]
        return [
            y for y in self.reference.outputs(self.case.arrays) if self.quantity is Quantity.VALUE or is_floating(y)
        ]

    @functools.cached_property
    def wide(self) -> Operands:
        """The operands in float64."""
        return self.operands.map(self.backend.widen)

    @property
    def value(self) -> "Expected":
        """Of the same case."""
        if self.quantity is Quantity.VALUE:
            return self
        self._value = self._value or self.of(Quantity.VALUE)
        return self._value

    def of(self, quantity: Quantity) -> "Expected":
        """Another quantity of the same case."""
        other = Expected(self.reference, self.case, quantity, self.declared, self.backend)
        if self.quantity is Quantity.VALUE:
            other._value = self
        return other

    def allowing(self, returned: Sequence[Any]) -> "Expected":
        """For a subject that returned a coarser dtype than is due. That is one finding, and should not cause others."""
        format = coarsest(formats_of(returned))
        if format is None or format.eps <= self.precision.compute.eps or format.only_stores:
            return self
        return Expected(self.reference, self.case, self.quantity, format, self.backend)

    def at(self, arrays: Sequence[Any], tangents: Sequence[Any] | None = None) -> list[Any]:
        """The truth at other float64 arguments, or tangents, of the same shapes."""
        moved = Operands(arrays, self.operands.cotangents, self.operands.tangents if tangents is None else tangents)
        return self.backend.run(_truth, self.program, self.operands, moved).arrays

    def _spread(self, nudge_inputs: bool) -> list[Any]:
        at_once = 1  # a device's loop keeps one draw in memory
        if self.backend is HOST:
            at_once = DRAWS if self._largest * DRAWS <= _STACK_BUDGET else _FEW_DRAWS
        return self.backend.run(_wobble, (self.program, at_once, nudge_inputs), self.operands)

    @functools.cached_property
    def wobble(self) -> list[Any]:
        wobble, xp = self._spread(nudge_inputs=True), self.backend.xp
        if self.spec.c99 and self.quantity is Quantity.VALUE and not xp.iscomplexobj(self.case.arrays[0]):
            # A C99 function must treat its argument as exact where one ulp of it decides the result, as in sin(1e9).
            with self.backend.scope():
                decided = ~(self.precision.limit * wobble[0] <= _DECISIVE * xp.maximum(abs(self.truth[0]), 1))
                if (decided & xp.isfinite(self.truth[0])).any():
                    wobble[0] = xp.where(decided, self._spread(nudge_inputs=False)[0], wobble[0])
        return wobble

    def _weight(self) -> Any:
        """The size that the cotangents and tangents give to a derivative of 1."""
        groups = [[abs(x) for x in group if x is not None] for group in (self.wide.cotangents, self.wide.tangents)]
        groups = [group for group in groups if group]
        if self.elementwise:
            return math.prod(sum(group) for group in groups)
        share = max(self.case.arrays[0].size, 1) if self.spec.averaged else 1
        return math.prod(max(x.max(initial=0) for x in group) for group in groups) / share

    def units(self, index: int) -> Units:
        if index not in self._units:
            tolerance = self.tolerances[index]
            wobble = 0.0 if tolerance.exact else self.wobble[index]
            floor = self.program.floor(1.0 if self.quantity is Quantity.VALUE else self._weight())
            self._units[index] = self.backend.run(_units, tolerance, self.truth[index], wobble, floor)
        return self._units[index]
