"""Runs a traced model one step at a time, shows its steps and ports, and records how each array came about."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Like
from checks.core.formats import narrow
from checks.frameworks.jax.record import JaxRecorder
from checks.frameworks.layers import Crossing
from checks.frameworks.watching import Plan, Tagged
from checks.program.program import Recording, Source
from checks.program.step import Interpreter, Step, Tag
from refops.toolkit import is_key


class _Array(NamedTuple):
    tagged: Tagged
    source: Any = None  # if the run is recorded


def _visible(x: Any) -> Any:
    """A random key has no numbers to look at."""
    return np.zeros(x.shape, bool) if is_key(x) else x


class Stepping(Interpreter[_Array]):
    def __init__(self, plan: Plan, crossing_at: Callable[[Any], Crossing | None]) -> None:
        self._plan, self._crossing_at, self._recording = plan, crossing_at, Recording()
        self._shown: set[Crossing] = set()

    def named(self, x: Any, name: str) -> _Array:
        """An array without a name is a constant of the function."""
        source = self._recording.argument(x) if name else self._recording.constant(x)
        return _Array(Tagged(x, name=name), source if self._plan.recorded else None)

    def constant(self, x: Any) -> _Array:
        return self.named(x, "")

    def read(self, value: _Array) -> Any:
        return value.tagged.array

    def step(self, step: Step, inputs: list[_Array]) -> list[_Array]:
        if crossing := self._crossing_at(step.op):
            return [self._cross(crossing, inputs[0])]
        operands = [x.tagged.array for x in inputs]
        results = step.run(operands)
        step = step._replace(outputs=[Like(y.shape, y.dtype) for y in results])
        tags: list[Any] = [None] * len(results)
        if self._plan.observer and self._plan.sees_steps:
            shown = step._replace(tags=step.tags | {Tag.RANDOM}) if any(map(is_key, (*operands, *results))) else step
            given = [x.tagged._replace(array=_visible(x.tagged.array)) for x in inputs]
            tags = self._plan.observer.step(shown, given, list(map(_visible, results)))
        sources: Sequence[Source | None] = [None] * len(results)
        if self._plan.recorded:
            sources = self._recording.step(step, [x.source for x in inputs])
        return list(map(_Array, map(Tagged, results, tags), sources))

    def _cross(self, crossing: Crossing, x: _Array) -> _Array:
        """A layer that is computed again for the backward pass counts once."""
        if self._plan.cross is None or crossing in self._shown:
            return x
        self._shown.add(crossing)
        given = self._plan.cross(crossing, x.tagged.array, x.source)
        if given is None:
            return x
        return _Array(Tagged(narrow(given, x.tagged.array.dtype)), self._recording.argument(given))


class SteppingRecorder(JaxRecorder[_Array]):
    """`names` are those of the user's arrays, by their identities."""

    def __init__(self, stepping: Stepping, device: Any, names: Mapping[int, str]) -> None:
        super().__init__(stepping, device)
        self._stepping, self._names = stepping, names

    def constant(self, value: Any, aval: Any) -> _Array:
        array = value if is_key(aval) else np.asarray(value, aval.dtype)
        return self._stepping.named(array, self._names.get(id(value), ""))
