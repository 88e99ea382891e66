"""Runs a jaxpr one primitive at a time, and keeps what each one saw and made."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from checks.functions.base import Arrays, Disturb, Event, Frame, Link
from checks.truth.control import Interpreter
from checks.truth.primitives import bind, is_key
from checks.truth.walker import Program, Step


class _Value(NamedTuple):
    array: Any  # in NumPy, unless it is a random key
    source: Link | None


def _frames(step: Step) -> list[Frame]:
    """A jitted function is traced once, so each equation's stack is good only up to where its trace began."""
    frames = []
    for eqn in (step.eqn, *reversed(step.callers)):
        stack = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
        own = itertools.takewhile(lambda frame: not frame.function_name.startswith("trace_to_jaxpr"), stack)
        frames += [(frame.file_name, frame.line_num) for frame in own]
    return frames


def _backward_steps(program: Program) -> set[Step]:
    """The transposed steps, and those that only prepare factors for them."""
    backward, needed_forward, needed_backward = set(), set(program.outputs), set[int]()
    for step in reversed(program.steps):
        transposed = any("transpose(" in str(eqn.source_info.name_stack) for eqn in (step.eqn, *step.callers))
        if transposed or (needed_backward.intersection(step.outputs) and not needed_forward.intersection(step.outputs)):
            backward.add(step)
        (needed_backward if step in backward else needed_forward).update(step.inputs)
    return backward


def _visible(arrays: Sequence[Any]) -> Arrays:
    return [np.zeros(x.shape, bool) if is_key(x) else x for x in arrays]


class Recorder(Interpreter[_Value]):
    def __init__(self, device: Any, disturb: Disturb | None) -> None:
        self._device, self._disturb = device, disturb
        self._events: list[Event] = []
        self.custom: list[tuple[Step, Event]] = []
        self._backward: dict[Program, set[Step]] = {}

    def record(self, program: Program, names: Sequence[str], arrays: Arrays) -> list[Event]:
        arguments = [self._note(f"input {name}", [], [x])[0] for name, x in zip(names, arrays, strict=True)]
        outputs = self.run(program, arguments)
        return [*self._events, Event("output", _visible([y.array for y in outputs]), [], [y.source for y in outputs])]

    def run(self, program: Program, arguments: Sequence[_Value]) -> list[_Value]:
        if program not in self._backward:
            self._backward[program] = _backward_steps(program)
        return super().run(program, arguments)

    def _note(self, name: str, inputs: Sequence[_Value], outputs: Sequence[Any], **details: Any) -> list[_Value]:
        seen = _visible([x.array for x in inputs])
        if self._disturb:
            moved = self._disturb.after(name, seen, _visible(outputs))
            return [_Value(y if is_key(y) else new, None) for y, new in zip(outputs, moved, strict=True)]
        self._events.append(Event(name, seen, _visible(outputs), [x.source for x in inputs], **details))
        return [_Value(y, (len(self._events) - 1, i)) for i, y in enumerate(outputs)]

    def _bind(self, step: Step, originals: Sequence[Any], arrays: Arrays) -> list[Any]:
        operands = [old if is_key(old) else new for old, new in zip(originals, arrays, strict=True)]
        with jax.default_device(self._device), jax.debug_nans(False), jax.debug_infs(False):
            with jax.enable_x64(jax.enable_x64.value or any(x.dtype in (float, int) for x in arrays)):
                return [y if is_key(y) else np.asarray(y) for y in bind(step, jax.device_put(operands, self._device))]

    def primitive(self, step: Step, inputs: list[_Value]) -> list[_Value]:
        if step.eqn.effects and not step.outputs:  # printing once is enough
            return []
        rerun = functools.partial(self._bind, step, [x.array for x in inputs])
        arrays = _visible([x.array for x in inputs])
        if self._disturb:
            return self._note(step.name, inputs, rerun(self._disturb.before(step.name, arrays)))
        backward = any(step in steps for steps in self._backward.values())
        results = self._note(step.name, inputs, rerun(arrays), frames=_frames(step), backward=backward, rerun=rerun)
        if step.name.startswith("custom_"):
            self.custom.append((step, self._events[-1]))
        return results

    def constant(self, value: Any, aval: Any) -> _Value:
        return _Value(value if is_key(aval) else np.asarray(value, aval.dtype), None)

    def integer(self, value: _Value) -> int:
        return int(value.array)

    def item(self, value: _Value, index: int) -> _Value:
        if is_key(value.array):
            return _Value(value.array[index], None)
        return self._note(
            "scan", [value], [np.asarray(value.array[index])], rerun=lambda xs: [np.asarray(xs[0][index])]
        )[0]

    def stack(self, items: Sequence[_Value]) -> _Value:
        if is_key(items[0].array):
            return _Value(jax.numpy.stack([x.array for x in items]), None)
        return self._note("scan", items, [np.stack([x.array for x in items])], rerun=lambda xs: [np.stack(xs)])[0]
