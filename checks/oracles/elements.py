"""Chosen elements of an elementwise program, as a program of their own whose samples are those elements."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Like
from checks.core.formats import is_floating
from checks.frameworks.backend import Backend
from checks.program.program import Formula, Node, Program, Recording, Source
from checks.program.step import Interpreter, Stack, Step, StepKind, Tag, Value, aligned
from checks.truth.rounding import InFloat64
from refops.toolkit import is_key, to_numpy, widen

_ONLY_MOVE = frozenset([Tag.ARRANGES, Tag.SELECTS, Tag.VIEW])
_MOST_NEIGHBOURS = 32  # of one array, that an element may need. In a loop over a stencil, they grow without end.


class NotElementwise(Exception):
    """An element is computed from many of one array, or by steps that its values choose."""


class Unrolled(Recording):
    """Records each turn of a loop, and each fused op as the steps of its exact form."""

    unrolls = True

    def __init__(self, plain: InFloat64) -> None:
        super().__init__()
        self.plain = plain
        self.rounded: set[Node] = set()  # those that float64 may not have right
        self._varying: set[Node] = set()
        self._random: set[Node] = set()

    def argument(self, x: Any) -> Source:
        source = super().argument(x)
        if is_floating(x):
            self._varying.add(source.node)
        return source

    def constant(self, x: Any) -> Source:
        """A function may write to a tensor afterwards."""
        return super().constant(x.clone() if hasattr(x, "clone") else x)

    def step(self, step: Step, inputs: list[Source]) -> list[Source]:
        if not step.outputs:
            raise NotElementwise
        if Tag.POINTWISE in step.tags and step.exact and isinstance(formula := step.exact(), Formula):
            parts = formula.run(self, inputs)
            whole = self._noted(step, inputs)
            return [parts.get(i, y) for i, y in enumerate(whole)]
        return self._noted(step, inputs)

    def _noted(self, step: Step, inputs: list[Source]) -> list[Source]:
        results = super().step(step, inputs)
        node, nodes = results[0].node, {x.node for x in inputs}
        if nodes & self._varying:
            self._varying.add(node)
        elif (
            nodes & self._random
            or Tag.RANDOM in step.tags
            or any("key" in str(x.like.dtype) and is_key(x.like) for x in inputs)
        ):
            self._random.add(node)
            return results
        if step.kind.computes or nodes & self.rounded:
            self.rounded.add(node)
        return results

    def read(self, value: Source) -> Any:
        if value.node in self.rounded:
            raise NotElementwise
        return self.numbers(value)

    def numbers(self, source: Source) -> Any:
        """In float64."""
        return next(Program([source]).stream(self.plain))[1].truth


class Elements:
    """The steps that make one output's elements at these flat positions, each step for a single number.

    `stacks` hold what these steps begin with, for each element.
    """

    def __init__(self, recorded: Unrolled, backend: Backend, output: Source, positions: np.ndarray) -> None:
        self._recorded, self._backend, self._own = recorded, backend, Recording()
        self._count = len(positions)
        self._leaves: list[Node] = []
        self.stacks: list[np.ndarray] = []
        self._made: dict[tuple[Source, bytes], Source] = {}
        self.program = Program([self._build(output, positions)])

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        return [y for _, y in self.program.stream(interpreter, dict(zip(self._leaves, values, strict=True)))]

    def _build(self, output: Source, positions: np.ndarray) -> Source:
        """From the output backwards. A long loop is too deep for recursion."""
        first = output, positions.astype(np.int64).tobytes()
        waiting, plans, neighbours = [first], {}, collections.Counter[Source]()
        while waiting:
            source, where = wanted = waiting[-1]
            if wanted in self._made:
                waiting.pop()
            elif source.node not in self._recorded.rounded:
                numbers = widen(to_numpy(self._recorded.numbers(source)))
                self._made[wanted] = self._leaf(numbers.flat[np.frombuffer(where, np.int64)])
            elif wanted not in plans:
                neighbours[source] += 1
                if neighbours[source] > _MOST_NEIGHBOURS:
                    raise NotElementwise
                plans[wanted] = self._plan(source, where)
                waiting += plans[wanted][1]
            else:
                step, needed, extra = plans.pop(wanted)
                inputs = [*extra, *(self._made[one] for one in needed)]
                self._made[wanted] = self._own.step(step, inputs)[source.output] if step else inputs[0]
        return self._made[first]

    def _leaf(self, numbers: np.ndarray) -> Source:
        source = self._own.argument(Like((), numbers.dtype))
        self._leaves.append(source.node)
        self.stacks.append(numbers)
        return source

    def _plan(self, source: Source, where: bytes) -> tuple[Step | None, list[tuple[Source, bytes]], list[Source]]:
        """The step for single numbers, the elements that it needs, and any operands before these."""
        step, inputs, shape = source.node.step, source.node.inputs, tuple(source.like.shape)
        assert step
        if Tag.POINTWISE in step.tags:
            single = step._replace(outputs=[Like((), y.dtype) for y in step.outputs])
            if step.kind is StepKind.CAST:  # PyTorch's own would broadcast too
                dtype = "complex128" if "complex" in str(source.like.dtype) else "float64"
                single = single._replace(run_wide=functools.partial(_cast, dtype))
            return single, [(x, _broadcast_from(tuple(x.like.shape), shape, where)) for x in inputs], []
        if step.kind is not StepKind.EXACT or not step.tags & _ONLY_MOVE:
            raise NotElementwise
        return self._moved(source, np.frombuffer(where, np.int64))

    def _moved(self, source: Source, where: np.ndarray) -> tuple[Step | None, list[tuple[Source, bytes]], list[Source]]:
        """The step is run on labels, to see where each element comes from."""
        step, inputs = source.node.step, source.node.inputs
        assert step
        moved = [i for i, x in enumerate(inputs) if is_floating(x.like) or len(inputs) == 1]
        if any(x.node in self._recorded.rounded for i, x in enumerate(inputs) if i not in moved):
            raise NotElementwise
        starts = np.cumsum([1, *(math.prod(inputs[i].like.shape) for i in moved)])
        unit = 1 + 1j if "complex" in str(source.like.dtype) else 1.0
        # A label is no whole number, so that it differs from what a step fills in by itself.
        labels = {
            i: (np.arange(a, b) + 2.0**-10).reshape(1, *inputs[i].like.shape) * unit
            for i, a, b in zip(moved, starts, starts[1:], strict=False)
        }
        stacks = [
            self._backend.share(labels[i]) if i in labels else self._recorded.numbers(x)[None]
            for i, x in enumerate(inputs)
        ]
        found = to_numpy(step.run_wide(stacks, self._backend.xp)[source.output]).flat[where]
        if not (np.array_equal(found, found.real * unit) and (found.real % 1 == 2.0**-10).all()):
            raise NotElementwise
        numbers = found.real.astype(np.int64)
        which = np.searchsorted(starts, numbers, "right") - 1
        used, choices = np.unique(which, return_inverse=True)
        needed = [(inputs[moved[i]], np.where(which == i, numbers - starts[i], 0).tobytes()) for i in used]
        if len(used) == 1:
            return None, needed, []
        outputs = [Like((), source.like.dtype)] * len(step.outputs)
        chooses = functools.partial(_chosen, len(outputs))
        return Step(step.name, StepKind.EXACT, chooses, outputs, tags=_ONLY_MOVE), needed, [self._leaf(choices)]


def _broadcast_from(own: tuple[int, ...], shape: tuple[int, ...], where: bytes) -> bytes:
    """The positions in an operand that lie under these of the result. A single number has one for all."""
    if math.prod(own) == 1:
        return bytes(8)
    if own == shape:
        return where
    places = np.unravel_index(np.frombuffer(where, np.int64), shape)[len(shape) - len(own) :]
    return np.ravel_multi_index(places, own, mode="clip").astype(np.int64).tobytes()


def _cast(dtype: str, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    return [xp.astype(stacks[-1] if dtype == "complex128" else stacks[-1].real, dtype)]


def _chosen(count: int, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    choices, found, *others = aligned(stacks)
    for number, other in enumerate(others, 1):
        found = xp.where(choices == number, other, found)
    return [found] * count
