"""The recorder for JAX: it gives the equations of a jaxpr to an interpreter, as steps."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from checks.core.errors import NoFloat64, UsageError
from checks.frameworks.jax import by_sample, in_numpy, ops
from checks.frameworks.jax.devices import plain_settings
from checks.program.step import BySample, Frame, Interpreter, Stack, Step, StepKind, Tag, Value, depth_of, draw
from refops.toolkit import (
    IN_FLOAT32,
    Equation,
    FlatJaxpr,
    JaxprWalker,
    bind_wide,
    is_in_a_library,
    is_key,
    stays_narrow,
)

LAYER_SCOPE = "refops layer "  # before its path, in the name of a scope
TRACER = "trace_to_jaxpr"  # how the names of JAX's functions that make a trace begin


class JaxOp(Equation):
    """An equation as the op and the place of a step. What is read of it is kept, since it is walked many times."""

    device: Any  # of the walk
    stays_on_its_device = False  # if not, `run` brings its results to the host

    @functools.cached_property
    def step(self) -> Step:
        step = Step(
            run_wide=self.run_wide,
            place=self,
            op=self,
            exact=functools.cache(self._exact_form),
            **ops.facts_of(self.eqn),
        )
        return step._replace(tags=step.tags | {Tag.IN_FLOAT32}) if IN_FLOAT32 in self._scopes else step

    def _exact_form(self) -> Any:
        from checks.frameworks.jax import exact_forms  # it needs python-flint

        return exact_forms.form_of(self.eqn)

    @functools.cached_property
    def solver(self) -> FlatJaxpr:
        """Of a `custom_linear_solve`: the steps that solve it."""
        return FlatJaxpr(self.eqn.params["jaxprs"].solve, equation=JaxOp, callers=(*self.callers, self.eqn))

    @functools.cached_property
    def frames(self) -> Sequence[Frame]:
        """A jitted function is traced once, so each equation's stack is good only up to where its trace began."""
        frames = []
        for eqn in (self.eqn, *reversed(self.callers)):
            stack = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
            own = itertools.takewhile(lambda frame: not frame.function_name.startswith(TRACER), stack)
            frames += [(frame.file_name, frame.line_num) for frame in own]
        return frames

    @property
    def site(self) -> Hashable:
        """The loops with which libraries sum their series are no part of the user's function."""
        return None if is_in_a_library(self) else source_info_util.summarize(self.eqn.source_info)

    @property
    def _scopes(self) -> list[str]:
        entries = [entry for eqn in (*self.callers, self.eqn) for entry in eqn.source_info.name_stack.stack]
        return [entry.name for entry in entries if type(entry).__name__ == "Scope"]

    @functools.cached_property
    def module(self) -> str:
        """The layer that refops saw being called, or else the user's own named scopes."""
        scopes = self._scopes
        layers = [name.removeprefix(LAYER_SCOPE) for name in scopes if name.startswith(LAYER_SCOPE)]
        return layers[-1] if layers else ".".join(scopes)

    @property
    def is_transposed(self) -> bool:
        return any("transpose(" in str(eqn.source_info.name_stack) for eqn in (self.eqn, *self.callers))

    @functools.cached_property
    def backward(self) -> bool:
        """`mark_backward` sets it for some further steps."""
        return self.is_transposed

    def call_text(self, count: int) -> str:
        settings = [f"{name}={value}" for name, value in self.eqn.params.items() if value is not None]
        return f"{self.primitive}({', '.join([*(f'input{i}' for i in range(count)), *settings])})"

    def bind(self, operands: Sequence[Any], **changed: Any) -> list[Any]:
        """A `shard_map` that could not be taken apart runs on its mesh, if that names its devices."""
        if self.primitive == "shard_map" and isinstance(self.eqn.params["mesh"], jax.sharding.AbstractMesh):
            raise UsageError(
                "A shard_map has a step that refops cannot run on one device. Give that shard_map its mesh with "
                "`mesh=`, or hold the function to a reference that has no shard_map."
            )
        return super().bind(operands, **changed)

    @functools.cached_property
    def _needs_x64(self) -> bool:
        return any(v.aval.dtype in (np.float64, np.complex128, np.int64) for v in (*self.eqn.invars, *self.eqn.outvars))

    def _on_its_device(self, x: Any) -> Any:
        return x if isinstance(x, np.ndarray) else jax.device_put(x, self.device)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        with plain_settings(self.device, self._needs_x64):  # which sends NumPy's arrays to the device
            operands = arrays if self.primitive == "shard_map" else list(map(self._on_its_device, arrays))
            return [y if self.stays_on_its_device or is_key(y) else np.asarray(y) for y in self.bind(operands)]

    def run_as_written(self, arrays: Sequence[Any]) -> list[Any]:
        pairs = zip(arrays, self.eqn.invars, strict=True)
        return self.run([x if is_key(x) else np.asarray(x).astype(v.aval.dtype) for x, v in pairs])

    def run_narrow(self, stacks: Sequence[Stack]) -> list[Stack]:
        with plain_settings(self.device):
            return self._bind_each_draw(stacks, np)

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        if xp is np and all(isinstance(x, np.ndarray) for x in stacks):
            results = in_numpy.evaluate(self, stacks)
            if results is not None:
                return results
        if stays_narrow(self):
            raise NoFloat64(self.primitive)
        if xp is jnp:  # the device's own settings are in force
            return self._bind_each_draw(stacks, xp)
        return self.run_narrow(stacks)

    def _bind_each_draw(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        draws = [[draw(x, number) for x in stacks] for number in range(depth_of(stacks))]
        if len({x.shape[1:] for x in stacks}) > 1 and not any(v.aval.shape for v in self.eqn.invars):
            draws = [jnp.broadcast_arrays(*operands) for operands in draws]  # it was traced for scalars
        draws = [bind_wide(self, operands) for operands in draws]
        return [_stack(each, 0, xp) for each in zip(*draws, strict=True)]


def _stack(arrays: Sequence[Any], axis: int, xp: Any) -> Any:
    return (jnp if is_key(arrays[0]) else xp).stack(list(arrays), axis)


def _between_turns(arrange: Callable[[Sequence[Stack]], Stack]) -> Step:
    """What a scan does besides its body: take one item of an operand, or stack the results."""
    return Step("scan", StepKind.EXACT, lambda stacks, xp: [arrange(stacks)], tags=frozenset([Tag.ARRANGES]))


def _joined(stacks: Sequence[Stack]) -> Stack:
    xp = jnp if any(isinstance(x, jax.Array) for x in stacks) else np
    return _stack(stacks if is_key(stacks[0]) else xp.broadcast_arrays(*stacks), 1, xp)


class JaxRecorder(JaxprWalker[Value]):
    """It walks a FlatJaxpr whose equations are JaxOps."""

    def __init__(self, interpreter: Interpreter[Value], device: Any) -> None:
        self._interpreter, self._device = interpreter, device

    def constant(self, value: Any, aval: Any) -> Value:
        return self._interpreter.constant(value if is_key(aval) else np.asarray(value, aval.dtype))

    def apply(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(self._interpreter, BySample):
            if equation.primitive == "cond":
                return by_sample.branch(self, self._interpreter, equation, inputs)
            if equation.primitive == "while":
                return by_sample.loop(self, self._interpreter, equation, inputs)
            if equation.primitive == "custom_linear_solve":
                matvec, vecmat, solve, _ = lengths = equation.eqn.params["const_lengths"]
                return equation.solver.run([*inputs[matvec + vecmat :][:solve], *inputs[sum(lengths) :]], self)
        if self._interpreter.unrolls or not equation.bodies:
            return super().apply(equation, inputs)
        if equation.primitive != "scan":
            equation.device = self._device
            return self._interpreter.branch(equation.step, inputs, functools.partial(self._each_once, equation, inputs))
        fixed, state, scanned = self.scan_operands(equation, inputs)
        params = equation.eqn.params

        def turn(state: list[Value], items: list[Value]) -> list[Value]:
            return equation.bodies[0].run([*fixed, *state, *items], self)

        return self._interpreter.scan(turn, state, scanned, params["length"], params["reverse"])

    def _each_once(self, equation: JaxOp, inputs: list[Value]) -> list[Value]:
        """The results of a cond's branches, or of a loop's test and body."""
        if equation.primitive == "cond":
            return [y for body in equation.bodies for y in body.run(inputs[1:], self)]
        (test, body), first = equation.bodies, equation.eqn.params["cond_nconsts"]
        state = inputs[first + equation.eqn.params["body_nconsts"] :]
        return [*test.run([*inputs[:first], *state], self), *body.run(inputs[first:], self)]

    def primitive(self, equation: JaxOp, inputs: list[Value]) -> Sequence[Value]:
        if not equation.outputs:  # it only prints, and the real run has done that
            return []
        equation.device = self._device
        return self._interpreter.step(equation.step, inputs)

    def integer(self, value: Value) -> int:
        return int(self._interpreter.read(value))

    def item(self, value: Value, index: int) -> Value:
        return self._interpreter.step(_between_turns(lambda stacks: stacks[0][:, index]), [value])[0]

    def stack(self, items: Sequence[Value]) -> Value:
        return self._interpreter.step(_between_turns(_joined), list(items))[0]


def mark_backward(flat: FlatJaxpr, inside: bool = False) -> None:
    """Sets `backward` on the transposed equations, and on those that only prepare factors for them."""
    needed_forward, needed_backward = set(flat.outputs), set[int]()
    for op in reversed(flat.equations):
        only_prepares = needed_backward.intersection(op.outputs) and not needed_forward.intersection(op.outputs)
        op.backward = inside or op.is_transposed or bool(only_prepares)
        (needed_backward if op.backward else needed_forward).update(op.inputs)
        for body in op.bodies:
            mark_backward(body, op.is_transposed)
