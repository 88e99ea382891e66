"""What one quantity of one case should be, with the units that its error is measured in."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from checks.core.call import the_reference
from checks.core.case import Case, Operands
from checks.core.devices import cores, require_room
from checks.core.errors import OutsideDomain
from checks.core.formats import Format, Precision, coarsest, formats_of, is_floating
from checks.core.shelf import NOWHERE, Thing
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.program.step import StepKind, Tag
from checks.truth.computation import Computation, Drawing, Pace, Truth
from checks.truth.noise import DRAWS, Noise, noise_for
from checks.truth.reference import Reference
from checks.truth.tolerance import Tolerance, Units
from checks.truth.variants import Variant

_STACK_BUDGET = 2**24  # elements in the draws of one array; larger arrays take their draws a few at a time
_ON_A_DEVICE = 2  # times as many, for a reference that is not traced
_FEW_DRAWS = 2
_FIRST_DRAWS = 3  # of a sound float32 kernel's million elements, hardly one is further off than these allow
_ROOM_TO_SPARE = 64  # times their size, so that the draws for faulty kernels crowd out nothing that all kernels need
_WORTH_A_THREAD = 2**15  # elements for each. With fewer, the time goes into Python, which runs one thread at a time.


def computation_of(
    reference: Reference,
    quantity: Quantity,
    arrays: Sequence[Any],
    declared: Format | None = None,
    returned: Format | None = None,
) -> Computation:
    """`declared` is what the subject is said to compute in, and `returned` a coarser format of its results."""
    outputs, survey, is_an_op = reference.outputs(arrays), reference.survey(arrays), reference.spec.declared
    shapes = {x.shape for x in arrays if x.shape or quantity is not Quantity.VALUE}  # a value may meet scalars
    elementwise = reference.spec.elementwise and shapes <= {outputs[0].shape}
    inside = [declared] if is_an_op else [declared, survey.computed]
    precision, computing = Precision.of(arrays, outputs, *inside, returned), {k for k in survey.kinds if k.computes}
    has_float8 = precision.input.only_stores or bool(survey.stored and survey.stored.only_stores)
    is_a_product = computing - {StepKind.ARITHMETIC} == {StepKind.PRODUCT}
    has_only_a_half_result = precision.is_half and not Precision.of(arrays, (), *inside).is_half
    # The backward pass of such a product starts from a cotangent in the half type, and so computes in that.
    if has_float8 and is_a_product and has_only_a_half_result and not quantity.takes_cotangents:
        precision = dataclasses.replace(precision, only_stores_half=True)
    is_a_tail = not is_an_op and computing == {StepKind.TAIL}
    return Computation(
        reference,
        quantity,
        precision,
        elementwise,
        is_a_tail,
        1,
        has_float8,
        survey.loops_in_half,
        survey.squares,
        has_constants=survey.may_return_constants and not is_an_op,
    )


def _truth(backend: Backend, computation: Computation, operands: Operands, moved: Operands | None) -> Truth:
    return computation.truth(backend, operands, moved)


def _other_truth(backend: Backend, settings: tuple[Computation, Variant], operands: Operands) -> list[Any]:
    computation, variant = settings
    return computation.truth(backend, operands, variant=variant).arrays


def _departures(
    backend: Backend, settings: tuple[Computation, Pace], operands: Operands, truth: list[Any], noise: Noise
) -> list[Any]:
    computation, pace = settings
    return computation.departures(backend, operands, truth, noise, pace)


def _other_departures(
    backend: Backend, settings: tuple[Computation, Pace, Drawing], operands: Operands, noise: Noise
) -> list[Any]:
    computation, pace, drawing = settings
    return computation.draw(backend, operands, noise, pace, drawing)


def wobble_of(departures: Any) -> Any:
    return abs(departures[:DRAWS]).max(0).astype(float)


class Control(NamedTuple):
    """What a reference has given as it is run, and not in float64."""

    results: Sequence[Any]  # for each output; None for one of integers
    is_of_gradients: bool
    has_unseen_steps: bool


class Expected:
    """Each list has one entry per output of the quantity. Truth and draws are computed when they are first needed.

    The case's arrays, and all that is computed from them, are those of `backend`. `declared` is what the user says
    that the subject computes in, and `returned` a coarser format than is due in which it gave its results.
    """

    control: Control | None = None

    def __init__(
        self,
        reference: Reference,
        case: Case,
        quantity: Quantity = Quantity.VALUE,
        declared: Format | None = None,
        backend: Backend = HOST,
        returned: Format | None = None,
    ) -> None:
        self.reference, self.spec, self.case, self.quantity = reference, reference.spec, case, quantity
        self.declared, self.backend, self.returned = declared, backend, returned
        self.computation = computation_of(reference, quantity, case.arrays, declared, returned)
        self.precision, self.elementwise = self.computation.precision, self.computation.elementwise
        self.operands = case.operands(quantity)
        self.survey = reference.survey(case.arrays)
        if case.float32_softmax:
            self.computation = dataclasses.replace(self.computation, float32_softmax=True)
        self.largest = max(self.survey.largest, *(x.size for x in case.arrays))
        if backend is HOST:
            require_room(self.largest)
        self._assemble_departures: Callable[[], list[Any]] | None = None
        self._assemble_reached: Callable[[], list[Any]] | None = None
        self._made: dict[Hashable, Any] = {}
        self._value: Expected | None = None

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """Like the backend's own, for a function that walks the reference. Only one that is traced can be compiled."""
        if self.backend is HOST:
            with self.reference.on_one_thread():
                return HOST.run(function, settings, *arrays)
        if self.reference.is_traced:
            return self.backend.run(function, settings, *arrays)
        with self.backend.scope():
            return function(self.backend, settings, *arrays)

    @property
    def is_assembled(self) -> bool:
        return self._assemble_departures is not None

    def once(self, label: Hashable, make: Callable[[], Thing]) -> Thing:
        """It follows from the case and the computation alone, so it is made once: by a gate, for all kernels."""
        if label not in self._made:
            shelf = NOWHERE if self.is_assembled else self.case.shelf
            self._made[label] = shelf.get((label, self.computation, self.backend), make)
        return self._made[label]

    @property
    def stated_error(self) -> float:
        """The relative error that the subject is meant to have, or 0."""
        return self.declared.stated_error if self.declared else 0.0

    @functools.cached_property
    def _computed(self) -> Truth:
        return self.once("truth", lambda: self.run(_truth, self.computation, self.operands, None))

    @functools.cached_property
    def truth(self) -> list[Any]:
        found = self._computed.arrays
        if not self.reference.is_traced and [y.shape for y in found] != [tuple(y.shape) for y in self.like]:
            raise OutsideDomain(f"{the_reference(self.reference.name)} gives a result of another length in float64.")
        return found

    @functools.cached_property
    def tolerances(self) -> list[Tolerance]:
        return list(map(self.computation.tolerance, self.like, self._computed.exact))

    @functools.cached_property
    def positions(self) -> list[int]:
        """The arguments that the outputs belong to, if these are derivatives with respect to arguments."""
        if self.quantity is Quantity.GRAD:
            return [i for i, x in enumerate(self.case.arrays) if is_floating(x)]
        if self.quantity is Quantity.GRAD2:
            return [i for i, t in enumerate(self.case.tangents) if t is not None]
        return []

    @functools.cached_property
    def like(self) -> Sequence[Any]:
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
        """Any quantity of the same case."""
        if quantity is self.quantity:
            return self
        other = Expected(self.reference, self.case, quantity, self.declared, self.backend, self.returned)
        if self.quantity is Quantity.VALUE:
            other._value = self
        return other

    def for_case(self, case: Case, backend: Backend | None = None) -> "Expected":
        """The same quantity of another case."""
        return Expected(self.reference, case, self.quantity, self.declared, backend or self.backend, self.returned)

    def for_reference(self, reference: Reference) -> "Expected":
        return Expected(reference, self.case, self.quantity, self.declared, self.backend, self.returned)

    def on_the_host(self) -> "Expected":
        return self.for_case(self.case.map(HOST.put), HOST)

    def knowing(
        self,
        truth: list[Any],
        departures: Callable[[], list[Any]],
        tolerances: list[Tolerance],
        reached: Callable[[], list[Any]] | None = None,
    ) -> "Expected":
        """With results that were put together from slices, or masked. The reference cannot be asked about them."""
        other = self.for_case(self.case)
        other.truth, other._assemble_departures, other.tolerances = truth, departures, tolerances
        other._assemble_reached, other._value = reached, self._value
        return other

    def with_truth(self, truth: list[Any]) -> "Expected":
        """With a better truth for some elements. What follows from that is kept from a gate's other kernels."""
        other = copy.copy(self)
        other.truth, other.case, other._made = truth, self.case.on(NOWHERE), dict(self._made)
        return other

    def allowing(self, returned: Sequence[Any]) -> "Expected":
        """For a subject that returned a coarser dtype than is due. That is one finding, and should not cause others."""
        format = coarsest(own for own in formats_of(returned) if not own.only_stores)
        if format is None or format.eps <= self.precision.compute.eps:
            return self
        return Expected(self.reference, self.case, self.quantity, self.declared, self.backend, format)

    def at(
        self, arrays: Sequence[Any], tangents: Sequence[Any] | None = None, cotangents: Sequence[Any] | None = None
    ) -> list[Any]:
        """The truth at other float64 operands of the same shapes."""
        own = self.operands
        moved = Operands(arrays, cotangents or own.cotangents, own.tangents if tangents is None else tangents)
        try:
            return self.run(_truth, self.computation, own, moved).arrays
        except OutsideDomain:
            return [self.backend.xp.full(y.shape, math.nan) for y in self.truth]

    def reached(self) -> list[Any]:
        """The elements of a derivative that are known not to be masked: a cotangent or tangent of NaN shows in them."""
        if self.is_assembled:
            return self._assemble_reached() if self._assemble_reached else [False] * len(self.like)
        arrays, cotangents, tangents = self.wide
        tainted = self.at(
            arrays, [t if t is None else t * math.nan for t in tangents], [g * math.nan for g in cotangents]
        )
        return list(map(self.backend.xp.isnan, tainted))

    def as_variant(self, rewrite: Callable[..., Any], *settings: Any) -> list[Any]:
        """The truth if its steps were done otherwise, by one of the rewrites of `variants`."""
        return self.run(_other_truth, (self.computation, (rewrite, *settings)), self.operands)

    def draw(self, gain: float = 1, seed: int = 0) -> list[Any]:
        """Each draw's departure from the truth, with the noise times `gain`. Another `seed` gives other draws.

        Sound kernels need stronger draws only in an extreme case. A gate keeps the others if it has room to spare.
        """
        draw = functools.partial(self._drawn_with, noise_for(self.precision, self.backend, gain, seed))
        is_kept = gain == 1 or self.case.extreme or self.once("has room to spare", self._has_room_to_spare)
        return self.once(("draws", gain, seed), draw) if is_kept else draw()

    def wobble_by(self, drawing: Drawing, gain: float = 1) -> list[Any]:
        """The wobble of the draws that another interpreter makes."""

        def make() -> list[Any]:
            noise = noise_for(self.precision, self.backend, gain)
            settings = self.computation, self._pace(noise.draws), drawing
            return list(map(wobble_of, self.run(_other_departures, settings, self.operands, noise)))

        return self.once(("wobble", drawing, gain), make)

    def _has_room_to_spare(self) -> bool:
        if self.backend is not HOST:
            return False
        return self.case.shelf.has_room(_ROOM_TO_SPARE * DRAWS * sum(y.nbytes for y in self.truth))

    def _drawn_with(self, noise: Noise) -> list[Any]:
        return self.run(_departures, (self.computation, self._pace(noise.draws)), self.operands, self.truth, noise)

    def _pace(self, draws: int) -> Pace:
        """Each walk computes the truth again beside its draws, so small arrays take them all at once."""
        if self.backend is not HOST:
            at_once = 1 if self.reference.is_traced else _ON_A_DEVICE * _STACK_BUDGET // max(self.largest, 1)
            return Pace(max(at_once, 1), 1)
        room = max(_STACK_BUDGET // max(self.largest, 1), _FEW_DRAWS)
        threads = max(min(cores(), draws, room // _FEW_DRAWS, self.largest // _WORTH_A_THREAD), 1)
        # In XLA on a CPU, two calls of LAPACK at once can each wait for the other's thread.
        if self.survey.turns or Tag.FACTORISES in self.survey.tags or not self.reference.can_be_walked_in_threads:
            threads = 1
        return Pace(min(math.ceil(draws / threads), room // threads), threads)

    @functools.cached_property
    def departures(self) -> list[Any]:
        return self._assemble_departures() if self._assemble_departures else self.draw()

    @property
    def has_drawn(self) -> bool:
        return "departures" in vars(self)

    @functools.cached_property
    def first_departures(self) -> list[Any]:
        """Those of the first few draws, whose wobble is a lower bound."""
        if self.has_drawn:
            return [own[:_FIRST_DRAWS] for own in self.departures]
        noise = noise_for(self.precision, self.backend)
        return self.once("first draws", lambda: self._drawn_with(noise.some(self.backend, 0, _FIRST_DRAWS)))

    @functools.cached_property
    def wobble(self) -> list[Any]:
        with self.backend.scope():
            return list(map(wobble_of, self.departures))

    def units(self, index: int) -> Units:
        def make() -> Units:
            tolerance = self.tolerances[index]
            with self.backend.scope():
                wobble = 0.0 if tolerance.exact else self.wobble[index]
                floor = self.computation.floor.at(self.backend, self.operands)
                return tolerance.units(self.backend.xp, self.truth[index], wobble, floor)

        return self.once(("units", index), make)
