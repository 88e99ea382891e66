"""A reference that is run, and not traced: a PyTorch function or module."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from checks.core.call import Call, Role, name_of, the_reference
from checks.core.case import Like, Operands
from checks.core.devices import is_gpu
from checks.core.errors import OutsideDomain, TooLarge, Unsupported, UsageError, describe, first_line, is_out_of_memory
from checks.core.formats import is_floating
from checks.core.spec import Cost, Shapes, Spec
from checks.core.words import Quantity
from checks.frameworks import registry
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import Function, Probed
from checks.program.survey import Survey
from checks.truth.draws import Draws
from checks.truth.reference import Reference, cost_of
from checks.truth.rounding import InFloat64
from refops.toolkit import is_array

if TYPE_CHECKING:
    from checks.frameworks.torch.reference import TorchAsReference

_PATIENCE = 2**14  # steps of a probe for a generated shape. One that takes more is too costly to be a case.
TOO_COSTLY = Cost(work=2**32, largest=2**28, turns=2**17)  # beyond any budget
_LARGEST_ON_THE_CPU = 2**21  # elements of an argument. With a larger one, it is probed on the kernel's device.
_WORTH_A_GPU = 2**20  # of work. Below it, the CPU is done before the launches would be.
_LAUNCHES = 2**8  # steps of a loop, each a launch of its own, that need as much work again
_RECENT = 4  # probes that are kept with their arrays
# Which of its arguments a function reads the values of. Each level is tried only if the one before has failed.
_NONE, _INTEGERS, _ALL = range(3)


class EagerReference(Reference):
    """`home` is the device of the kernel. `stand_in(position, shapes)` makes up an array that it may read."""

    is_traced = False
    stand_in: Callable[[int, Shapes], Any]

    def __init__(
        self, source: Callable[..., Any], params: Mapping[str, Any], call: Call | None, home: str, elementwise: bool
    ) -> None:
        self.source, self.name, self.params, self.call = source, name_of(source), dict(params), call
        self.settings, self.spec, self._home = self.params, Spec(elementwise=elementwise), home
        self._functions: dict[int, TorchAsReference] = {}
        self._reads = _NONE
        self._scans: bool | None = None
        self._stays_home = False  # it cannot be run on the CPU
        self._by_form: dict[Any, Probed | Exception] = {}
        self._recent: collections.deque[tuple[Sequence[Any], Probed]] = collections.deque(maxlen=_RECENT)
        if call:  # now, while its modules hold their own tensors
            self.function(len(call.arrays))

    def function(self, count: int) -> "TorchAsReference":
        if count not in self._functions:
            call = self.call or Call.of_arrays({str(i): Role.DATA for i in range(count)})
            kind = registry.part_of("torch", "reference").TorchAsReference
            self._functions[count] = kind(self.source, call.with_keywords(self.params), self._home)
        return self._functions[count]

    def as_written(self, device: str, count: int) -> Function:
        return registry.adapter("torch")(self.source, self.function(count).call, device)

    def _with_call(self, call: Call) -> Reference:
        other = copy.copy(self)
        other.call, other._functions = call, {n: own.with_call(call) for n, own in self._functions.items()}
        return other

    def probed(self, arrays: Sequence[Any], patience: float = math.inf) -> Probed:
        form = tuple((tuple(x.shape), x.dtype) for x in arrays)
        if self._reads != _NONE and all(map(is_array, arrays)):
            return self._on_these_values(arrays)
        if form not in self._by_form:
            try:
                self._by_form[form] = self._probe(arrays, patience)
            except UsageError as error:
                self._by_form[form] = copy.copy(error)  # a copy has no frames, which would keep arrays in memory
                if not isinstance(error, TooLarge):
                    raise
        found = self._by_form[form]
        if isinstance(found, TooLarge) and patience == math.inf and all(map(is_array, arrays)):
            found = self._by_form[form] = self._probe(arrays, patience)
        if isinstance(found, Exception):
            raise copy.copy(found)
        return found

    @property
    def reads_its_arguments(self) -> bool:
        """Whether the steps that it has taken so far, or their shapes, follow its arguments' values."""
        return self._reads != _NONE

    def _on_these_values(self, arrays: Sequence[Any]) -> Probed:
        """Even the shapes of its results may follow them."""
        for known, found in self._recent:
            if len(known) == len(arrays) and all(x is y for x, y in zip(known, arrays, strict=True)):
                return found
        found = self._probe(arrays, math.inf)
        self._recent.append((arrays, found))
        return found

    def _probe(self, arrays: Sequence[Any], patience: float) -> Probed:
        for reads in range(self._reads, _ALL + 1):
            given, backend = self._for_a_probe(arrays, reads)
            try:
                found = self.function(len(arrays)).probe(given, backend, patience)
            except UsageError:
                raise
            except Exception as error:
                if self._only_runs_at_home(arrays):
                    return self._probe(arrays, patience)
                raise self._refusal(arrays, error, reads) from error
            if found:
                self._reads = reads
                return found
        raise TooLarge("The reference reads values, and these arrays are too large to make up.")

    def _for_a_probe(self, arrays: Sequence[Any], reads: int) -> tuple[list[Any], Backend]:
        shapes = tuple(tuple(x.shape) for x in arrays)
        is_large = max(map(math.prod, shapes), default=0) > _LARGEST_ON_THE_CPU
        backend = self.function(len(arrays)).backend_on(self._home if is_large or self._stays_home else "cpu", HOST)
        return [self._as_needed(x, i, shapes, reads) for i, x in enumerate(arrays)], backend

    def constants(self, arrays: Sequence[Any]) -> list[int]:
        return self.function(len(arrays)).constants(*self._for_a_probe(arrays, self._reads))

    def _only_runs_at_home(self, arrays: Sequence[Any]) -> bool:
        """Whether it takes its examples on its own GPU, where it has just refused them on the CPU."""
        if (
            self._stays_home
            or self._by_form
            or self._recent
            or not is_gpu(self._home)
            or not all(map(is_array, arrays))
        ):
            return False
        self._stays_home, self._reads = True, _ALL
        return True

    def _as_needed(self, x: Any, position: int, shapes: Shapes, reads: int) -> Any:
        like = Like(shapes[position], x.dtype)
        if reads == _NONE or (reads == _INTEGERS and is_floating(x)):
            return like
        return x if is_array(x) else self._made_up(position, shapes, like)

    def _made_up(self, position: int, shapes: Shapes, like: Like) -> Any:
        found = self.stand_in(position, shapes) if hasattr(self, "stand_in") else None
        return like if found is None else found.astype(like.dtype, copy=False)

    def _refusal(self, arrays: Sequence[Any], error: Exception, reads: int) -> UsageError:
        if reads != _NONE and all(map(is_array, arrays)):
            return OutsideDomain(f"{the_reference(self.name)} raises {first_line(error)}")
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        return UsageError(f"{the_reference(self.name)} cannot be run on ({given}).\n{describe(error)}")

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.probed(arrays).outputs

    def survey(self, arrays: Sequence[Any]) -> Survey:
        """A recurrence stays one at a length that is too short to show its loop. The examples are surveyed first."""
        found = self.probed(arrays).survey
        self._scans = found.scans if self._scans is None else self._scans
        return dataclasses.replace(found, scans=True) if self._scans else found

    def cost(self, arrays: Sequence[Any]) -> Cost:
        try:
            return cost_of(self.probed(arrays, _PATIENCE).survey, arrays)
        except TooLarge:
            return TOO_COSTLY

    def on_one_thread(self) -> contextlib.AbstractContextManager[Any]:
        return registry.part_of("torch", "function").on_one_thread()

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        survey = self.survey(arrays)
        is_worth_it = survey.work > _WORTH_A_GPU * max(1, survey.turns // _LAUNCHES) or judge is not HOST
        is_worth_it |= self._stays_home
        return self.function(len(arrays)).backend_on(self._home if is_worth_it and is_gpu(self._home) else "cpu", judge)

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        walk = functools.partial(
            self.function(len(operands.arrays)).walk_on, backend, interpreter, quantity, operands, values
        )
        try:
            return walk()
        except (UsageError, Unsupported):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if quantity is Quantity.VALUE:
                raise OutsideDomain(f"{the_reference(self.name)} raises {first_line(error)}") from error
            raise Unsupported(first_line(error)) from error
