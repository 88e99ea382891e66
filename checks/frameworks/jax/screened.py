"""A function that `refops.oracle` has traced, as steps for the screen and for exact arithmetic."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

import refops
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import in_mesh, mesh_in_force, place_of, plain_settings, quick_compilation
from checks.frameworks.jax.record import JaxOp, JaxRecorder
from checks.program.step import Interpreter, Step, StepKind, Tag, Value
from refops.toolkit import EXACT, FlatJaxpr, Trace, TracedWalker, is_key, to_numpy

_MOST_TURNS, _MOST_ELEMENTS = 2**10, 2**31  # a loop is cut short once it is past both, in all its turns
_APPROXIMATES = str(pathlib.Path(refops.__file__).with_name("_exact.py"))  # it calls all that has an exact form
_TERMS_OF_A_SOLVER = 2**14  # enough to count as a large sum


class Carrier(Protocol):
    """An interpreter whose values can be carried through the loops and branches of a trace."""

    turns: int  # of the loops that it is inside

    def packed(self, value: Any) -> Any:
        """As arrays. That of integers or booleans is one array."""

    def unpacked(self, arrays: Any, sources: Sequence[Any]) -> Any:
        """The value, which may have been made of any of these."""


class _Op(JaxOp):
    @functools.cached_property
    def step(self) -> Step:
        step = super().step
        if self.primitive == "custom_linear_solve":
            return step._replace(kind=StepKind.SUM, terms=_TERMS_OF_A_SOLVER, tags=step.tags | {Tag.ITERATES})
        is_a_choice = step.format and Tag.SELECTS in step.tags and Tag.POINTWISE in step.tags
        if is_a_choice and any(file == _APPROXIMATES for file, _ in self.frames):  # a shortcut is a rounding too
            return step._replace(kind=StepKind.ROUNDED)
        return step


class _Rolled(TracedWalker):
    """Like a JaxRecorder, but loops and branches stay JAX's own."""

    def __init__(self, interpreter: Any, device: Any) -> None:
        self._carrier: Carrier = interpreter
        self._recorder: JaxRecorder[Any] = JaxRecorder(interpreter, device)
        self._sources: list[Any] = []

    def constant(self, value: Any, aval: Any) -> Any:
        return self._recorder.constant(value, aval)

    def primitive(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        return self._recorder.primitive(equation, inputs)

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if not equation.bodies:
            return self.primitive(equation, inputs)
        outside = self._sources, self._carrier.turns
        self._sources = list(inputs)
        self._carrier.turns *= equation.eqn.params.get("length", 1)
        found = super().apply(equation, list(map(self._carrier.packed, inputs)))
        results = [self._carrier.unpacked(y, self._sources) for y in found]
        self._sources, self._carrier.turns = outside
        return results

    def loop(self, goes_on: Callable[[Any], Any], turn: Callable[[Any], Any], state: list[Any]) -> list[Any]:
        """One that waits for the last bit to settle might never end here, where XLA rounds a little otherwise."""
        most = max(_MOST_ELEMENTS // (_MOST_TURNS + sum(x.size for x in jax.tree.leaves(state))), _MOST_TURNS)
        return jax.lax.while_loop(
            lambda own: goes_on(own[1]) & (own[0] < most), lambda own: (own[0] + 1, turn(own[1])), (0, state)
        )[1]

    def inside(self, body: FlatJaxpr, operands: Sequence[Any]) -> list[Any]:
        results = body.run([self._carrier.unpacked(x, self._sources) for x in operands], self)
        self._sources += results
        return list(map(self._carrier.packed, results))


def _default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


class Shared:
    """What the traces of one form have in common. Its program takes a trace's constants before its arguments."""

    def __init__(self, trace: Trace, device: Any) -> None:
        self._device = device
        self._program = FlatJaxpr(trace.jaxpr, merge=True, opened=True, takes_constants=True, equation=_Op)
        equations = [equation for part in self._program.everything() for equation in part.equations]
        self.steps: list[Step] = [equation.step for equation in equations if not equation.bodies]
        self.loops = any(equation.primitive in ("scan", "while") for equation in equations)
        self.waits = any(equation.primitive == "while" for equation in equations)  # until its values end a loop
        self.calls_out = any(equation.calls_out for equation in equations)

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        return self._program.run(values, JaxRecorder(interpreter, self._device))

    def walk_rolled(self, carrier: Carrier, values: Sequence[Any]) -> list[Any]:
        return self._program.run(values, _Rolled(carrier, self._device))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(backend, *arrays)` as a function of the arrays, on the default device."""
    backend = Device(place_of(jnp.zeros(())))
    return jax.jit(functools.partial(function, backend), compiler_options=quick_compilation(backend.name))


class TracedCall:
    """One call, with its arguments in float64."""

    def __init__(self, trace: Trace, arrays: Sequence[Any]) -> None:
        self._trace, self._device, self.arrays = trace, _default_device(), list(arrays)
        self._mesh = mesh_in_force()

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return plain_settings(self._device)

    @property
    def form(self) -> Hashable:
        """Calls of one form can share a program."""
        return self._trace.form, self._trace.eps, self._device

    def shared(self) -> Shared:
        return Shared(self._trace, self._device)

    def operands(self, on_the_host: bool) -> list[Any]:
        """Those of the shared program. An array of the user's that lies on a mesh goes through the host."""

        def placed(x: Any) -> Any:
            if not isinstance(x, jax.Array):
                return to_numpy(x)
            if is_key(x):
                return x if x.devices() == {self._device} else jax.device_put(x, self._device)
            return to_numpy(x) if on_the_host or x.devices() != {self._device} else x

        return [*map(placed, self._trace.constants), *self.arrays]

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        """Its steps have this call's own source lines."""
        program = FlatJaxpr(self._trace.jaxpr, merge=True, opened=True, equation=_Op)
        return program.run(values, JaxRecorder(interpreter, self._device))

    @functools.cached_property
    def _in_exact_forms(self) -> FlatJaxpr:
        with in_mesh(self._mesh), EXACT(True):
            return FlatJaxpr(self._trace.again(), merge=True, equation=JaxOp)

    def walk_exactly(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        return self._in_exact_forms.run(values, JaxRecorder(interpreter, self._device))
