"""The function that a subject is held to: an op with its parameters, any JAX function, or a model itself."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import threadpoolctl

import refops
from checks.core.arguments import find_op
from checks.core.call import Call, Role, argument_names, name_of, the_reference
from checks.core.case import Like, Operands
from checks.core.domains import Structure
from checks.core.errors import UsageError, describe, unknown
from checks.core.formats import Format
from checks.core.spec import Cost, Spec
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.function import Function
from checks.frameworks.jax.devices import judging_device
from checks.frameworks.jax.function import JaxFunction
from checks.frameworks.jax.traced import TracedFunction
from checks.program.survey import Survey
from checks.truth import specs
from checks.truth.draws import Draws
from checks.truth.rounding import InFloat64
from refops.toolkit import TEXTBOOK, Outputs, declaration_of


class Reference(abc.ABC):
    """What the truth is computed from."""

    name: str
    spec: Spec
    source: Any = None  # as the user gave it
    op: refops.Op | None = None
    params: Mapping[str, Any] = {}
    settings: Mapping[str, Any] = {}  # the params, with an op's defaults
    call: Call | None = None  # None if it takes positional arrays and nothing else
    can_be_walked_in_threads = False
    is_traced = True  # if so, a device can compile its walks
    shows_its_steps = True  # if not, nothing can be said of its formula, and it has no exact form
    needs_the_host = False  # whatever the size of a case
    # Of a black box: the largest slope on its examples. A kernel's derivative may cancel terms of that size.
    usual_slope: float | None = None
    is_a_model = False  # see Rules.as_a_model

    def argument_names(self, count: int) -> list[str]:
        return self.call.names if self.call else argument_names(self.source, count, "arg{}")

    def constants(self, arrays: Sequence[Any]) -> list[int]:
        """The floating arguments by which it refuses to be differentiated."""
        return []

    def as_written(self, device: str, count: int) -> Function:
        """A user's own, as a kernel of so many arrays."""
        raise NotImplementedError

    @abc.abstractmethod
    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Things with the shapes and dtypes that it returns for arguments like these."""

    @abc.abstractmethod
    def survey(self, arrays: Sequence[Any]) -> Survey: ...

    def is_differentiated(self, quantity: Quantity) -> bool:
        """Whether the steps of this quantity include those of a derivative."""
        return quantity is not Quantity.VALUE

    def require(self, quantity: Quantity, operands: Operands) -> None:
        """Raises if it has no such derivative, where that can be known without computing it."""
        return None

    def with_a_truth(self, arrays: Sequence[Any], truth: Any) -> Any:
        """The elements of one of its values that a kernel is held to."""
        return True

    def is_sharper_than(self, format: Format, quantity: Quantity) -> bool:
        """Whether its truth is so much better than this format that a kernel's error can be measured in ULP."""
        return True

    def remarks(self, has_derivatives: bool, is_in_float64: bool) -> Iterator[str]:
        """What a report says of the scope of a check against it."""
        return iter(())

    @property
    def projected(self) -> Mapping[int, Structure]:
        """The arguments of whose gradients only the part with this structure has a meaning."""
        return self.call.projected if self.call else {}

    def cost(self, arrays: Sequence[Any]) -> Cost:
        return cost_of(self.survey(arrays), arrays)

    @functools.cached_property
    def with_single_settings(self) -> "Reference | None":
        """The same with its plain floats rounded to float32, if it has any that this changes."""
        call = self.call.in_float32() if self.call else None
        return self._with_call(call) if call else None

    def _with_call(self, call: Call) -> "Reference":
        raise NotImplementedError

    def on_one_thread(self) -> contextlib.AbstractContextManager[Any]:
        """For a small case. A library's threads spin while they wait, which is ruinous beside other runs."""
        return contextlib.nullcontext()

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        """The one that it is walked on, for arguments like these."""
        return judge

    @abc.abstractmethod
    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]: ...


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def cost_of(survey: Survey, arrays: Sequence[Any], times: int = 1) -> Cost:
    sizes = [x.size for x in arrays]
    return Cost(times * survey.work + sum(sizes), max(survey.largest, *sizes), survey.turns)


class OwnReference(Reference):
    """A function that has no other reference than its own steps, computed exactly."""

    def __init__(self, function: Function) -> None:
        self._function, self.name, self.spec = function, function.name, Spec()

    def argument_names(self, count: int) -> list[str]:
        return [leaf.name for leaf in self._function.call.arrays]

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return self._function.outputs(arrays)

    def survey(self, arrays: Sequence[Any]) -> Survey:
        return self._function.survey(arrays)

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        return self._function.backend_for(judge)

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        interpreter.narrow_steps = set()  # it gives a tolerance for two runs of the function, and no truth for another
        return self._function.walk(interpreter, quantity, operands, values)


class JaxReference(Reference):
    """A refops op or any JAX function, with `params` as its keywords. `elementwise` vouches that a function is.

    `changes` are further fields of its Call.
    """

    can_be_walked_in_threads = True

    def __init__(
        self,
        function: Callable[..., Any] | str,
        params: Mapping[str, Any] | None = None,
        elementwise: bool = False,
        call: Call | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        self.call, self._changes = call, changes or {}
        self.params = {name: x.item() if isinstance(x, np.generic) else x for name, x in (params or {}).items()}
        if isinstance(function, functools.partial) and isinstance(function.func, refops.Op) and not function.args:
            self.params, function = function.keywords | self.params, function.func
        function = find_op(function) if isinstance(function, str) else function
        if not callable(function):
            raise UsageError(f"The reference must be a refops op, a function or a module, not {name_of(function)}.")
        self.source, self.name = function, name_of(function)
        self.op = function if isinstance(function, refops.Op) else None
        self.settings = _with_defaults(self.op, self.params) if self.op else self.params
        self.spec = _spec_of(self.op, self.settings) if self.op else Spec(elementwise=elementwise)
        if self._changes.get("canonical"):  # its results may have any form
            outputs = Outputs(quantised=self.spec.outputs.quantised, no_derivative=self.spec.outputs.no_derivative)
            self.spec = dataclasses.replace(self.spec, elementwise=False, outputs=outputs, conventions=())
        self._functions: dict[int, tuple[TracedFunction, TracedFunction]] = {}

    @property
    def projected(self) -> Mapping[int, Structure]:
        own = {i: domain.structure for i, domain in self.spec.domains.items() if domain.structure}
        matrices = {i: structure for i, structure in own.items() if structure.is_of_a_matrix}
        return {**matrices, **self._changes.get("projected", super().projected)}

    @functools.cached_property
    def in_invariants(self) -> "JaxReference":
        """For an op whose bases are free: what is the same for all of them takes the place of its results."""
        invariants = self.spec.outputs.invariants
        assert invariants
        changes = {**self._changes, "canonical": lambda results: list(invariants(*results).values())}
        found = JaxReference(self.source, self.params, changes=changes)
        names = invariants(*[np.eye(1)] * len(inspect.signature(invariants).parameters))
        found.spec = dataclasses.replace(found.spec, output_names=tuple(names))
        return found

    def _with_call(self, call: Call) -> Reference:
        return JaxReference(self.source, self.params, self.spec.elementwise, call)

    def as_written(self, device: str, count: int) -> Function:
        return JaxFunction(self.source, self._own_and_wide(count)[0].call, judging_device(device))

    def on_one_thread(self) -> contextlib.AbstractContextManager[Any]:
        return _thread_pools().limit(limits=1, user_api="blas")

    def __call__(self, *arrays: Any) -> Any:
        return self.source(*arrays, **self.params)

    def _own_and_wide(self, count: int) -> tuple[TracedFunction, TracedFunction]:
        """For `count` arrays: the function as it is in their own dtypes, and as it is in float64."""
        if count not in self._functions:
            call = self.call or Call.of_arrays({str(i): Role.DATA for i in range(count)})
            call = call.but(**self._changes).with_keywords(self.params)
            if self.spec.draws_a_mask(count):  # it keeps all, and the judge applies the kernel's mask
                call = call.with_keywords({name: True for name, arg in self.spec.args.items() if arg.drawn})
            own = TracedFunction(self.source, call, "cpu", x64=False)
            self._functions[count] = own, own.widened()
        return self._functions[count]

    def _in_float64(self, arrays: Sequence[Any]) -> TracedFunction:
        """The trace whose steps, run on float64 values, are the same function. `refops.oracle` chooses alike."""
        own, wide = self._own_and_wide(len(arrays))
        with TEXTBOOK(False):
            return wide if self.op or own.is_the_same_as(wide, arrays) else own

    def _on_scalars(self, arrays: Sequence[Any]) -> bool:
        """The steps of an elementwise op, traced for scalars, run on arrays of any one shape."""
        return self.spec.declared and self.spec.elementwise and len({x.shape for x in arrays}) == 1

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if self._on_scalars(arrays) and arrays[0].shape:
            return [Like(arrays[0].shape, y.dtype) for y in self.outputs(list(map(_scalar, arrays)))]
        try:
            return self._own_and_wide(len(arrays))[0].outputs(arrays)
        except Exception as error:
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
            raise UsageError(
                f"{the_reference(self.name)} cannot be traced on ({given}). It must be a JAX or PyTorch function "
                f"that accepts these arguments.\n{describe(error)}"
            ) from error

    def survey(self, arrays: Sequence[Any]) -> Survey:
        like = list(map(_scalar, arrays)) if self._on_scalars(arrays) else arrays
        found = self._in_float64(like).survey(like)
        if self.op or not found.turns:
            return found
        # A trace in float64 no longer shows which loops are narrow.
        return dataclasses.replace(found, loops_in_half=self._own_and_wide(len(like))[0].survey(like).loops_in_half)

    def cost(self, arrays: Sequence[Any]) -> Cost:
        return cost_of(self.survey(arrays), arrays, max(x.size for x in arrays) if self._on_scalars(arrays) else 1)

    def require(self, quantity: Quantity, operands: Operands) -> None:
        if not self.op:  # each has every derivative
            self._in_float64(operands.arrays).require(quantity, operands)

    def walk(
        self, backend: Backend, interpreter: InFloat64, quantity: Quantity, operands: Operands, values: Sequence[Draws]
    ) -> list[Draws]:
        like = operands.map(_scalar) if self._on_scalars(operands.arrays) else operands
        return self._in_float64(like.arrays).walk(interpreter, quantity, like, values)


def op_of(reference: Any) -> refops.Op | None:
    """If it is an op, the name of one, or one with keywords bound."""
    if isinstance(reference, functools.partial) and not reference.args:
        reference = reference.func
    if isinstance(reference, str):
        return find_op(reference)
    return reference if isinstance(reference, refops.Op) else None


def _spec_of(op: refops.Op, settings: Mapping[str, Any]) -> Spec:
    try:
        return specs.declared(declaration_of(op), settings)
    except ValueError as error:  # its sizes may follow a parameter
        raise UsageError(f"{op.name}: {error}.") from None


def _scalar(x: Any) -> Like:
    return Like((), x.dtype)


def _with_defaults(op: refops.Op, params: Mapping[str, Any]) -> dict[str, Any]:
    defaults = declaration_of(op).defaults
    for name in params:
        if name not in defaults:
            raise unknown(f"parameter of {op.name}", name, defaults, f"The call is {op!r}")
    settings = {**defaults, **params}
    for name, value in settings.items():
        if value is inspect.Parameter.empty:
            raise UsageError(f"{op.name} needs its parameter {name!r}. Give it in `params`.")
    return settings


@functools.lru_cache(maxsize=16)
def _shared(name: str, params: str) -> JaxReference:
    return JaxReference(name, {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(params).items()})


def reference_for(
    function: Callable[..., Any] | str, params: Mapping[str, Any] | None, elementwise: bool = False
) -> JaxReference:
    """An op's traced programs are shared between calls. Other functions may read state, so they are traced anew."""
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f"`params` must be a dict of the reference's keywords, not {type(params).__name__}.")
    if isinstance(function, str | refops.Op):
        with contextlib.suppress(TypeError):  # a value that is no plain number
            return _shared(getattr(function, "name", function), json.dumps(dict(params or {})))
    return JaxReference(function, params, elementwise)
