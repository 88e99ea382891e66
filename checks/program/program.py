"""The recorded steps of a call, which can be looked through, or be given to any interpreter again."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from checks.core.case import Like
from checks.core.formats import Format, formats_of, is_floating
from checks.program.step import UNSEEN_KERNEL, Interpreter, Step, StepKind, Tag, Turn, Value, unchanged

_numbers = itertools.count()
_ITEM = Step("scan", StepKind.EXACT, unchanged, tags=frozenset([Tag.VIEW, Tag.SLICES]))
_STACKED = Step("scan", StepKind.EXACT, unchanged, tags=frozenset([Tag.VIEW]))


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A step with the sources of its operands, or else the `contents` of an array that no step has made."""

    step: Step | None = None
    inputs: Sequence["Source"] = ()
    contents: Any = None
    is_constant: bool = False  # if not, the contents are an argument or a parameter
    turns: int = 1  # how often it runs, inside loops that are still rolled
    is_in_a_scan: bool = False  # even in one of a single turn
    number: int = dataclasses.field(default_factory=_numbers.__next__)  # later nodes have higher ones


class Source(NamedTuple):
    """One array of a program."""

    node: Node
    output: int = 0

    @property
    def like(self) -> Any:
        """Something with its shape and dtype."""
        return self.node.step.outputs[self.output] if self.node.step else self.node.contents


class Recording(Interpreter[Source]):
    """Writes each step down. `reads` are the arrays that Python has looked at."""

    unrolls = False

    def __init__(self) -> None:
        self.reads: list[Source] = []
        self.carried: list[Source] = []  # a loop's next turn needs these, whether or not its caller does
        self._lengths: list[int] = []  # of the scans that are being recorded

    def constant(self, x: Any) -> Source:
        return Source(Node(contents=x, is_constant=True))

    def argument(self, x: Any) -> Source:
        return Source(Node(contents=x))

    def step(self, step: Step, inputs: list[Source]) -> list[Source]:
        node = Node(step, inputs, turns=math.prod(self._lengths), is_in_a_scan=bool(self._lengths))
        return [Source(node, i) for i in range(len(step.outputs))]

    def read(self, value: Source) -> None:
        self.reads.append(value)

    def scan(
        self, turn: Turn[Source], state: list[Source], items: list[Source], length: int, reverse: bool
    ) -> list[Source]:
        """The loop stays rolled: its body is there once. Such a program can be surveyed, but not run."""
        self._lengths.append(length)
        results = turn(state, [self._reshaped(_ITEM, x, x.like.shape[1:]) for x in items])
        self._lengths.pop()
        self.carried += results[: len(state)]
        rows = [self._reshaped(_STACKED, y, (length, *y.like.shape)) for y in results[len(state) :]]
        return [*results[: len(state)], *rows]

    def _reshaped(self, step: Step, x: Source, shape: tuple[int, ...]) -> Source:
        return self.step(step._replace(outputs=[Like(shape, x.like.dtype)]), [x])[0]

    def branch(self, step: Step, inputs: list[Source], bodies: Callable[[], list[Source]]) -> list[Source]:
        return self.step(step, [*inputs, *bodies()])


def unseen(interpreter: Interpreter[Value], contents: Any) -> Value:
    """An array that was computed out of sight."""
    value = interpreter.argument(contents)
    if not is_floating(contents):
        return value
    return interpreter.step(UNSEEN_KERNEL._replace(outputs=[Like(contents.shape, contents.dtype)]), [value])[0]


class Program:
    """The nodes that lead to `outputs`, or to any `others`, in the order in which they were recorded."""

    def __init__(self, outputs: Sequence[Source], others: Sequence[Source] = ()) -> None:
        found: set[Node] = set()
        waiting = [source.node for source in (*outputs, *others)]
        while waiting:
            node = waiting.pop()
            if node not in found:
                found.add(node)
                waiting += [source.node for source in node.inputs]
        self.outputs, self.nodes = outputs, sorted(found, key=lambda node: node.number)
        self.steps = [node.step for node in self.nodes if node.step]

    @functools.cached_property
    def kinds(self) -> frozenset[StepKind]:
        return frozenset(step.kind for step in self.steps)

    @functools.cached_property
    def tags(self) -> frozenset[Tag]:
        return frozenset[Tag]().union(*(step.tags for step in self.steps))

    @property
    def arguments(self) -> list[Node]:
        return [node for node in self.nodes if not (node.step or node.is_constant)]

    @property
    def formats(self) -> set[Format]:
        """Of its arguments, and of what its steps make."""
        given = formats_of(node.contents for node in self.arguments)
        return {*given, *(step.format for step in self.steps if step.format)}

    @functools.cached_property
    def largest(self) -> int:
        """The elements of its largest array."""
        sizes = [node.step.size if node.step else math.prod(node.contents.shape) for node in self.nodes]
        return max(sizes, default=0)

    def with_contents(self, contents: dict[Node, Any]) -> "Program":
        """The same steps, with these arrays in the places of some arguments and constants."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = [Source(new[one.node], one.output) for one in node.inputs]
            new[node] = dataclasses.replace(node, inputs=inputs, contents=contents.get(node, node.contents))
        return Program([Source(new[one.node], one.output) for one in self.outputs])

    @functools.cached_property
    def _spent_after(self) -> dict[Node, list[Node]]:
        """For each node, those whose values no later one reads."""
        last_use = {node: node for node in self.nodes} | {one.node: node for node in self.nodes for one in node.inputs}
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for earlier, node in last_use.items():
            found[node].append(earlier)
        return found

    def stream(
        self, interpreter: Interpreter[Value], given: dict[Node, Value] | None = None
    ) -> Iterator[tuple[int, Value]]:
        """Each output with its position, as soon as it is made. `given` has values for some of the arguments."""
        values: dict[Node, list[Value]] = {}
        for node in self.nodes:
            if node.step:
                values[node] = interpreter.step(node.step, [values[one.node][one.output] for one in node.inputs])
            elif node.is_constant:
                values[node] = [interpreter.constant(node.contents)]
            else:
                values[node] = [given[node] if given and node in given else interpreter.argument(node.contents)]
            for position, source in enumerate(self.outputs):
                if source.node is node:
                    yield position, values[node][source.output]
            for earlier in self._spent_after[node]:
                del values[earlier]


class Formula(NamedTuple):
    """The steps that a kernel takes for a fused op."""

    program: Program
    operands: Sequence[Node]  # they stand for the op's own
    positions: Sequence[int]  # of the program's outputs, among the op's

    def run(self, interpreter: Interpreter[Value], inputs: Sequence[Value]) -> dict[int, Value]:
        """Those of the op's outputs that it gives, by position."""
        found = self.program.stream(interpreter, dict(zip(self.operands, inputs, strict=True)))
        return {self.positions[number]: value for number, value in found}
