"""The function that a subject is held to: an op with its parameters, or any JAX function."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import refops
from checks.derivatives import measure
from checks.devices import jax_device
from checks.errors import UsageError, describe, unknown
from checks.truth.walker import Program
from refops._numerics import TEXTBOOK, standard_promotion

_KEEPS_MASKS = {
    "add",
    "sub",
    "mul",
    "div",
    "select_n",
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
    "transpose",
}


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """JAX as the truth needs it, whatever the caller has switched on."""
    token = TEXTBOOK.set(True)
    try:
        with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
            with standard_promotion(), jax.transfer_guard("allow"):
                yield
    finally:
        TEXTBOOK.reset(token)


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    with float64_scope(), jax.default_device(jax_device("cpu")):
        yield


def find_op(name: str) -> refops.Op:
    key = name.strip().lower().removeprefix("refops.").replace("-", "_")
    if key not in refops.OPS:
        raise unknown("op", name, refops.OPS, "`refops --list` shows them all")
    return refops.OPS[key]


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", None) or type(function).__name__


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def signature_of(tree: Any) -> tuple[Any, ...]:
    return tuple(x if x is None else (x.shape, x.dtype) for x in jax.tree.leaves(tree, lambda x: x is None))


@functools.lru_cache(maxsize=16)
def _shared(name: str, params: str) -> "Reference":
    return Reference(name, {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(params).items()})


def reference_for(
    function: Callable[..., Any] | str, params: Mapping[str, Any] | None, elementwise: bool = False
) -> "Reference":
    """An op's traced programs are shared between calls. Other functions may read state, so they are traced anew."""
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f'`params` must be a dict such as {{"axis": -1}}, not {type(params).__name__}.')
    if isinstance(function, str | refops.Op):
        with contextlib.suppress(TypeError):  # a value that is no plain number
            return _shared(getattr(function, "name", function), json.dumps(dict(params or {})))
    return Reference(function, params, elementwise)


class Reference:
    def __init__(
        self, function: Callable[..., Any] | str, params: Mapping[str, Any] | None = None, elementwise: bool = False
    ) -> None:
        self.params = dict(params or {})
        if isinstance(function, functools.partial) and isinstance(function.func, refops.Op) and not function.args:
            self.params, function = function.keywords | self.params, function.func
        function = find_op(function) if isinstance(function, str) else function
        if not callable(function):
            raise UsageError(f"The reference must be a refops op or a JAX function, not {type(function).__name__}.")
        self.source = function
        self.op = function if isinstance(function, refops.Op) else None
        self.name = name_of(function)
        self.settings = self._settings()
        unreduced = self.settings.get("reduction", "none") == "none"
        self.elementwise = self.op._declared.inputs.elementwise and unreduced if self.op else elementwise
        self._programs: dict[Any, Program] = {}
        self._outputs: dict[Any, Any] = {}

    def _settings(self) -> dict[str, Any]:
        """The parameters with their defaults."""
        if self.op is None:
            return self.params
        defaults = self.op._declared.defaults
        for name in self.params.keys() - defaults.keys():
            raise unknown(f"parameter of {self.name}", name, defaults, f"The call is {self.op!r}")
        for name, value in (settings := {**defaults, **self.params}).items():
            if value is inspect.Parameter.empty:
                raise UsageError(f"{self.name} needs its parameter {name!r}. Give it in `params`.")
        return settings

    def __call__(self, *arrays: Any) -> Any:
        return self.source(*arrays, **self.params)

    def argument_names(self, count: int) -> list[str]:
        try:
            found = inspect.signature(self.source).parameters.values()
            names = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        except (TypeError, ValueError):
            names = []
        return [names[i] if i < len(names) else f"arg{i}" for i in range(count)]

    def outputs(self, arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes that the reference returns for arguments like these."""
        if self._same_for_every_shape(arrays) and arrays[0].shape:
            scalars = self.outputs([np.empty((), x.dtype) for x in arrays])
            return [jax.ShapeDtypeStruct(arrays[0].shape, y.dtype) for y in scalars]
        if signature_of(arrays) not in self._outputs:
            wide = any(x.dtype.name in ("float64", "complex128") for x in arrays)
            try:
                with on_the_host(), jax.enable_x64(wide):
                    shapes = jax.eval_shape(lambda xs: self(*xs), _abstract(list(arrays)))
            except Exception as error:
                given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
                raise UsageError(
                    f"The reference {self.name} cannot be traced on ({given}). It must be a JAX function that "
                    f"accepts these arguments.\n{describe(error)}"
                ) from error
            self._outputs[signature_of(arrays)] = jax.tree.leaves(shapes)
        return self._outputs[signature_of(arrays)]

    def program(self, quantity: str, arrays: Any, cotangents: Any = (), tangents: Any = ()) -> Program:
        """The steps that compute a quantity from the leaves of the three lists, which are float64."""
        operands = list(arrays), list(cotangents), list(tangents)
        if self._same_for_every_shape(arrays):
            operands = jax.tree.map(lambda x: np.empty((), x.dtype), operands)
        key = (quantity, signature_of(operands))
        if key not in self._programs:
            with on_the_host():
                traced = jax.make_jaxpr(functools.partial(measure, self, quantity))(*_abstract(operands))
            self._programs[key] = Program(traced, merge=True)
        return self._programs[key]

    def _same_for_every_shape(self, arrays: Sequence[Any]) -> bool:
        """The steps of an elementwise op, traced for scalars, run on arrays of any one shape."""
        return self.elementwise and len({x.shape for x in arrays}) == 1

    def primitives(self, arrays: Sequence[np.ndarray]) -> set[str]:
        return {step.name for step in self.program("value", arrays).steps}

    def logits(self, arrays: Sequence[np.ndarray]) -> list[bool]:
        """For each argument, whether it is added into the scores of a softmax, so that -inf in it is a mask."""
        steps, found = self.program("value", arrays).steps, []
        for position in range(len(arrays)):
            reached = {position}
            for step in steps:
                if step.name in _KEEPS_MASKS and reached.intersection(step.inputs):
                    reached.update(step.outputs)
            found.append({"reduce_max", "exp"} <= {step.name for step in steps if reached.intersection(step.inputs)})
        return found

    @property
    def absolute(self) -> bool:
        """Whether values get a floor of eps. In a composition the wobble stands in for it."""
        return bool(self.op and self.op._declared.absolute)
