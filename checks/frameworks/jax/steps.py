"""The equations of a jaxpr as steps, and the walk that gives them to a hook."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.formats import Format, coarsest, formats_of, is_floating, only_stores
from checks.frameworks.jax import in_numpy
from checks.frameworks.jax.devices import plain_settings
from checks.frameworks.steps import Frame, Hook, Stack, Step, StepKind, Value, depth_of, draw
from refops.toolkit import IN_FLOAT32, SATURATING, Equation, Interpreter, Program, bind_wide, is_key

LAYER_SCOPE = "refops layer "  # before its path, in the name of a scope
_NAMES = {
    StepKind.EXACT: """abs neg max min clamp select_n real imag conj complex iota sort top_k argmax argmin reduce_max
        reduce_min cummax cummin reduce_window_max reduce_window_min broadcast_in_dim reshape transpose squeeze rev
        concatenate stack unstack split tile slice dynamic_slice dynamic_update_slice pad gather scatter device_put
        name""",
    StepKind.COMPARISON: "eq ne lt le gt ge",
    StepKind.JUMP: "floor ceil round sign rem bitcast_convert_type nextafter reduce_precision refops_jump",
    StepKind.CAST: "convert_element_type",
    StepKind.ARITHMETIC: "add add_any sub mul refops_times",
    StepKind.SUM: "reduce_sum cumsum",
    StepKind.PRODUCT: "dot_general conv_general_dilated",
    StepKind.GATE: "logistic",
    StepKind.TAIL: "erfc",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_FACTORISATIONS = {"cholesky", "lu", "qr", "geqrf", "householder_product", "eigh", "svd", "triangular_solve"}


class JaxStep(Equation, Step):
    """Each attribute is worked out when it is first read, since a program is walked many times."""

    device: Any  # of the walk

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return self.primitive

    @functools.cached_property
    def format(self) -> Format | None:  # type: ignore[override]
        return coarsest(formats_of(v.aval for v in self.eqn.outvars))

    @functools.cached_property
    def kind(self) -> StepKind:  # type: ignore[override]
        kind = _KINDS.get(self.name, StepKind.ROUNDED)
        if self.eqn.params.get("name") == SATURATING:
            return StepKind.GATE
        if self.format is None and kind not in (StepKind.EXACT, StepKind.COMPARISON):
            return StepKind.JUMP  # its results are integers
        return kind

    @functools.cached_property
    def narrows(self) -> bool:  # type: ignore[override]
        old = self.eqn.invars[0].aval
        return self.format is not None and is_floating(old) and self.format.eps > Format.of(old.dtype).eps

    @functools.cached_property
    def by_norm(self) -> bool:  # type: ignore[override]
        return self.name in _FACTORISATIONS

    @functools.cached_property
    def takes_float8(self) -> bool:  # type: ignore[override]
        return any(only_stores(v.aval.dtype) for v in self.eqn.invars)

    @functools.cached_property
    def in_float32(self) -> bool:  # type: ignore[override]
        return IN_FLOAT32 in self._scopes

    @functools.cached_property
    def summed_axes(self) -> Sequence[int]:  # type: ignore[override]
        params = self.eqn.params
        if self.name == "conv_general_dilated":
            return ()
        if self.name == "dot_general":
            return params["dimension_numbers"][0][0]
        return params["axes"] if "axes" in params else [params["axis"]]

    @functools.cached_property
    def terms(self) -> int:  # type: ignore[override]
        if self.name == "conv_general_dilated":
            kernel = self.eqn.invars[1].aval.shape
            return math.prod(kernel[axis] for axis in self.eqn.params["dimension_numbers"].rhs_spec[1:])
        return math.prod(self.eqn.invars[0].aval.shape[axis] for axis in self.summed_axes)

    @functools.cached_property
    def frames(self) -> Sequence[Frame]:  # type: ignore[override]
        """A jitted function is traced once, so each equation's stack is good only up to where its trace began."""
        frames = []
        for eqn in (self.eqn, *reversed(self.callers)):
            stack = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
            own = itertools.takewhile(lambda frame: not frame.function_name.startswith("trace_to_jaxpr"), stack)
            frames += [(frame.file_name, frame.line_num) for frame in own]
        return frames

    @property
    def _scopes(self) -> list[str]:
        entries = [entry for eqn in (*self.callers, self.eqn) for entry in eqn.source_info.name_stack.stack]
        return [entry.name for entry in entries if type(entry).__name__ == "Scope"]

    @functools.cached_property
    def module(self) -> str:  # type: ignore[override]
        """The layer that refops saw being called, or else the user's own named scopes."""
        scopes = self._scopes
        layers = [name.removeprefix(LAYER_SCOPE) for name in scopes if name.startswith(LAYER_SCOPE)]
        return layers[-1] if layers else ".".join(scopes)

    @property
    def is_transposed(self) -> bool:
        return any("transpose(" in str(eqn.source_info.name_stack) for eqn in (self.eqn, *self.callers))

    def call_text(self, count: int) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.eqn.params.items() if value is not None)
        return f"{super().call_text(count).removesuffix(')')}{settings})"

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        wide = any(v.aval.dtype in (np.float64, np.complex128, np.int64) for v in (*self.eqn.invars, *self.eqn.outvars))
        with plain_settings(self.device, wide):
            operands = list(arrays) if self.name == "shard_map" else jax.device_put(list(arrays), self.device)
            return [y if is_key(y) else np.asarray(y) for y in self.bind(operands)]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        if xp is np and all(isinstance(x, np.ndarray) for x in stacks):
            results = in_numpy.evaluate(self, stacks)
            if results is not None:
                return results
        if xp is jnp:  # the device's own settings are in force
            return self._bind_each_draw(stacks, xp)
        with plain_settings(self.device):
            return self._bind_each_draw(stacks, xp)

    def _bind_each_draw(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        draws = [[draw(x, number) for x in stacks] for number in range(depth_of(stacks))]
        if len({x.shape[1:] for x in stacks}) > 1 and not any(v.aval.shape for v in self.eqn.invars):
            draws = [jnp.broadcast_arrays(*operands) for operands in draws]  # it was traced for scalars
        draws = [bind_wide(self, operands) for operands in draws]
        return [_stack(each, 0, xp) for each in zip(*draws, strict=True)]


def _stack(arrays: Sequence[Any], axis: int, xp: Any) -> Any:
    return (jnp if is_key(arrays[0]) else xp).stack(list(arrays), axis)


class _ScanStep(Step):
    """What a scan does between its turns: take one item of an operand, or stack the results."""

    name, kind = "scan", StepKind.EXACT

    def __init__(self, arrange: Callable[[Sequence[Stack]], Stack]) -> None:
        self._arrange = arrange

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._arrange([x[None] for x in arrays])[0, ...]]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return [self._arrange(stacks)]


def _joined(stacks: Sequence[Stack]) -> Stack:
    return _stack(stacks if is_key(stacks[0]) else np.broadcast_arrays(*stacks), 1, np)


class Walk(Interpreter[Value]):
    def __init__(self, hook: Hook[Value], device: Any) -> None:
        self._hook, self._device = hook, device

    def constant(self, value: Any, aval: Any) -> Value:
        return self._hook.constant(value if is_key(aval) else np.asarray(value, aval.dtype))

    def apply(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        if self._hook.sees_values:
            return super().apply(equation, inputs)
        if equation.primitive != "scan":
            return self.primitive(equation, inputs)
        fixed, state, scanned = self.scan_operands(equation, inputs)

        def turn(state: list[Value], items: list[Value]) -> list[Value]:
            return equation.bodies[0].run([*fixed, *state, *items], self)

        return self._hook.scan(turn, state, scanned, equation.eqn.params["length"], equation.eqn.params["reverse"])

    def primitive(self, equation: JaxStep, inputs: list[Value]) -> Sequence[Value]:
        if not equation.outputs:  # it only prints, and the real run has done that
            return []
        equation.device = self._device
        return self._hook.step(equation, inputs)

    def integer(self, value: Value) -> int:
        return self._hook.integer(value)

    def item(self, value: Value, index: int) -> Value:
        return self._hook.step(_ScanStep(lambda stacks: stacks[0][:, index]), [value])[0]

    def stack(self, items: Sequence[Value]) -> Value:
        return self._hook.step(_ScanStep(_joined), list(items))[0]


def mark_backward(program: Program, inside: bool = False) -> None:
    """Sets `backward` on the transposed steps, and on those that only prepare factors for them."""
    needed_forward, needed_backward = set(program.outputs), set[int]()
    for step in reversed(program.equations):
        only_prepares = needed_backward.intersection(step.outputs) and not needed_forward.intersection(step.outputs)
        step.backward = inside or step.is_transposed or bool(only_prepares)
        (needed_backward if step.backward else needed_forward).update(step.inputs)
        for body in step.bodies:
            mark_backward(body, step.is_transposed)
