"""Runs a traced model one step at a time, shows its steps and ports, and writes down how each array came about."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import formats_of, is_floating, narrow
from checks.frameworks.backend import HOST
from checks.frameworks.jax.shards import without_shards
from checks.frameworks.jax.steps import Walk
from checks.frameworks.layers import Crossing
from checks.frameworks.steps import Hook, Step, Value
from checks.frameworks.watching import Opaque, Plan, Segment, Tagged, leading_to
from refops.toolkit import is_key

_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Entry:
    """A step, or else the `contents` of an array that none has made."""

    step: Step | None = None
    inputs: Sequence["Source"] = ()
    contents: Any = None
    is_constant: bool = False
    size: int = 1
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))


class Source(NamedTuple):
    entry: Entry
    output: int = 0

    @classmethod
    def of(cls, contents: Any, is_constant: bool = False) -> "Source":
        return cls(Entry(contents=contents, is_constant=is_constant, size=contents.size))

    @classmethod
    def opaque(cls, contents: Any) -> "Source":
        return cls(Entry(Opaque(), [cls.of(contents)])) if is_floating(contents) else cls.of(contents)


class _Array(NamedTuple):
    tagged: Tagged
    source: Source | None


def visible(x: Any) -> Any:
    """A random key has no numbers to look at."""
    return np.zeros(x.shape, bool) if is_key(x) else x


class _WithKeys(Step):
    """A step whose operands include random keys, as it is shown to one who cannot supply those."""

    def __init__(self, step: Step, operands: Sequence[Any]) -> None:
        self._step, self._operands = step, operands
        self.name, self.kind, self.frames = step.name, step.kind, step.frames
        self.module, self.backward = step.module, step.backward

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        operands = [own if is_key(own) else x for x, own in zip(arrays, self._operands, strict=True)]
        return list(map(visible, self._step.run(operands)))

    def run_wide(self, stacks: Sequence[Any], xp: Any) -> list[Any]:
        raise NotImplementedError


class Stepping(Hook[_Array]):
    def __init__(self, plan: Plan, crossing_at: Callable[[Step], Crossing | None]) -> None:
        self._plan, self._crossing_at = plan, crossing_at
        self._shown: set[Crossing] = set()

    def named(self, x: Any, name: str) -> _Array:
        """An array without a name is a constant of the function."""
        return _Array(Tagged(x, name=name), Source.of(x, is_constant=not name) if self._plan.taped else None)

    def constant(self, x: Any) -> _Array:
        return self.named(x, "")

    def integer(self, value: _Array) -> int:
        return int(value.tagged.array)

    def step(self, step: Step, inputs: list[_Array]) -> list[_Array]:
        if crossing := self._crossing_at(step):
            return [self._cross(crossing, inputs[0])]
        operands = [x.tagged.array for x in inputs]
        results = step.results(operands)
        tags = [None] * len(results)
        if self._plan.observer and self._plan.sees_steps:
            shown = _WithKeys(step, operands) if any(map(is_key, (*operands, *results))) else step
            given = [x.tagged._replace(array=visible(x.tagged.array)) for x in inputs]
            tags = self._plan.observer.step(shown, given, list(map(visible, results)))
        entry = None
        if self._plan.taped:
            entry = Entry(step, [x.source for x in inputs if x.source], size=max(y.size for y in results))
        return [_Array(Tagged(y, tags[i]), Source(entry, i) if entry else None) for i, y in enumerate(results)]

    def _cross(self, crossing: Crossing, x: _Array) -> _Array:
        """A layer that is computed again for the backward pass counts once."""
        if self._plan.cross is None or crossing in self._shown:
            return x
        self._shown.add(crossing)
        given = self._plan.cross(crossing, x.tagged.array, x.source)
        if given is None:
            return x
        return _Array(Tagged(narrow(given, x.tagged.array.dtype)), Source.of(given) if self._plan.taped else None)


class NamingWalk(Walk[_Array]):
    """`names` are those of the user's arrays, by their identities."""

    def __init__(self, hook: Stepping, device: Any, names: Mapping[int, str]) -> None:
        super().__init__(hook, device)
        self._stepping, self._names = hook, names

    def constant(self, value: Any, aval: Any) -> _Array:
        array = value if is_key(aval) else np.asarray(value, aval.dtype)
        return self._stepping.named(array, self._names.get(id(value), ""))

    def apply(self, equation: Any, inputs: list[_Array]) -> Sequence[_Array]:
        if equation.primitive == "shard_map" and (program := without_shards(equation)):
            return program.run(inputs, self)
        return super().apply(equation, inputs)


class JaxSegment(Segment):
    backend = HOST

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        ends = [source.entry for source in sources]
        found = self._entries = leading_to(ends, lambda entry: [source.entry for source in entry.inputs])
        steps = [entry.step for entry in found if entry.step]
        self.names = {step.name for step in steps}
        self.kinds = frozenset(step.kind for step in steps)
        given = [entry.contents for entry in found if not (entry.step or entry.is_constant or is_key(entry.contents))]
        self.formats = {*(step.format for step in steps if step.format), *formats_of(given)}
        self.largest = max(entry.size for entry in found)
        self.has_unseen_steps = any(isinstance(step, Opaque) for step in steps)

    def walk(self, hook: Hook[Value], argument: Callable[[Any], Value]) -> Iterator[tuple[int, Value]]:
        last_use = {source.entry: entry for entry in self._entries for source in entry.inputs}
        values: dict[Entry, list[Value]] = {}
        for entry in self._entries:
            if entry.step:
                values[entry] = hook.step(entry.step, [values[one.entry][one.output] for one in entry.inputs])
            else:
                values[entry] = [hook.constant(entry.contents) if entry.is_constant else argument(entry.contents)]
            for index, source in enumerate(self._sources):
                if source.entry is entry:
                    yield index, values[entry][source.output]
            for earlier in {entry, *(source.entry for source in entry.inputs)}:
                if last_use.get(earlier, entry) is entry:
                    del values[earlier]
