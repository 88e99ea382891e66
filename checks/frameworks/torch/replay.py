"""Walks a PyTorch reference again without running it. Watching an op costs several times what its step does."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from checks.frameworks.torch import ops
from checks.program.program import Node, Program, Recording, Source
from checks.program.step import Interpreter, Step, Value

_MOST_CONSTANTS = 2**22  # elements that a program may hold copies of


class Noted(NamedTuple, Generic[Value]):
    value: Value
    source: Source


class Noting(Interpreter[Noted[Value]]):
    """Passes each step on to an interpreter, and writes it down."""

    def __init__(self, interpreter: Interpreter[Value]) -> None:
        self._interpreter, self._recording = interpreter, Recording()
        self.unrolls, self.decides = interpreter.unrolls, interpreter.decides
        self.wants_frames = interpreter.wants_frames
        self._arguments: list[Node] = []
        self._results: list[Source] = []  # of all steps. Even one that no output needs moves the noise on.
        self._constants = 0
        self._has_only_aten = True

    def given(self, like: Any, value: Value) -> Noted[Value]:
        source = self._recording.argument(like)
        self._arguments.append(source.node)
        return Noted(value, source)

    def constant(self, x: Any) -> Noted[Value]:
        self._constants += math.prod(x.shape)
        kept = x if self._constants <= _MOST_CONSTANTS else None
        return Noted(self._interpreter.constant(x), self._recording.constant(kept))

    def step(self, step: Step, inputs: list[Noted[Value]]) -> list[Noted[Value]]:
        values = self._interpreter.step(step, [x.value for x in inputs])
        sources = self._recording.step(step, [x.source for x in inputs])
        self._results += sources
        self._has_only_aten &= step.op is None or bool(ops.plain_name(step.op.func))  # type: ignore[attr-defined]
        return list(map(Noted, values, sources))

    def read(self, value: Noted[Value]) -> Any:
        return self._interpreter.read(value.value)

    def glance(self, value: Noted[Value]) -> Any:
        return self._interpreter.glance(value.value)

    def replay(self, outputs: list[Noted[Value]]) -> "Replay | None":
        """None if it would keep too much, or would have to run an op of the user's."""
        if self._constants > _MOST_CONSTANTS or not self._has_only_aten:
            return None
        return Replay(Program([y.source for y in outputs], self._results), self._arguments)


class Replay(NamedTuple):
    """The steps of one quantity, for operands of one form."""

    program: Program
    arguments: list[Node]

    def run(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        given = dict(zip(self.arguments, values, strict=True))
        found = dict(self.program.stream(_WithIndicesInside(interpreter), given))
        return [found[position] for position in range(len(found))]


class _WithIndicesInside(Interpreter[Value]):
    def __init__(self, interpreter: Interpreter[Value]) -> None:
        self._interpreter = interpreter

    def constant(self, x: Any) -> Value:
        return self._interpreter.constant(x)

    def step(self, step: Step, inputs: list[Value]) -> list[Value]:
        if step.indexes:
            indices = [(self._interpreter.glance(inputs[i]), length) for i, length in step.indexes]
            ops.require_inside(step.op.func, indices)  # type: ignore[union-attr]
        return self._interpreter.step(step, inputs)
