"""Runs a traced model one step at a time, shows its steps and ports, and records how each array came about."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from checks.core.case import Like
from checks.core.formats import is_floating
from checks.frameworks.jax import in_numpy
from checks.frameworks.jax.markers import Label, label_of
from checks.frameworks.jax.ports import Reached
from checks.frameworks.jax.record import JaxOp, JaxRecorder
from checks.frameworks.layers import Crossing
from checks.frameworks.numbers import NUMPY, Numbers
from checks.frameworks.watching import Plan, Tagged
from checks.program.program import Recording, Source
from checks.program.step import Interpreter, Step, StepKind, Tag
from refops.toolkit import FlatJaxpr, is_key

# Given a marker's label and operands: its crossing, and what is to be shown there. None if it stands for none.
AtAMarker = Callable[[Label, Sequence[Any]], tuple[Crossing, Any] | None]


class _Array(NamedTuple):
    tagged: Tagged
    source: Any = None  # if the run is recorded


class _Stacked:
    """What the turns of a scan have returned. A backward pass takes it apart again, so it is joined only if needed."""

    def __init__(self, items: Sequence[Any], join: Callable[[Sequence[Any]], _Array]) -> None:
        self.items, self._join = items, join

    @functools.cached_property
    def joined(self) -> _Array:
        return self._join(list(map(_whole, self.items)))


def _whole(x: Any) -> _Array:
    return x.joined if isinstance(x, _Stacked) else x


def _visible(x: Any) -> Any:
    """A random key has no numbers to look at."""
    return np.zeros(x.shape, bool) if is_key(x) else x


def _only_moves_host_arrays(step: Step, operands: Sequence[Any]) -> bool:
    only_moves = step.kind is StepKind.EXACT and Tag.ARRANGES in step.tags and step.name in in_numpy.STRUCTURED
    return only_moves and bool(operands) and all(isinstance(x, np.ndarray) for x in operands)


def _moved_in_numpy(step: Step, operands: Sequence[Any]) -> list[Any]:
    """That gives the same bits, and spares XLA half of all that it would compile."""
    return [np.array(y[0], order="C") for y in step.run_wide([x[None] for x in operands], np)]


class Stepping(Interpreter[_Array]):
    def __init__(self, plan: Plan, at_a_marker: AtAMarker, numbers: Numbers) -> None:
        self._plan, self._at_a_marker, self.numbers, self._recording = plan, at_a_marker, numbers, Recording()
        self._given: dict[Crossing, Any] = {}  # for each that has been shown, what took its place

    def named(self, x: Any, name: str) -> _Array:
        """An array without a name is a constant of the function."""
        source = self._recording.argument(x) if name else self._recording.constant(x)
        return _Array(Tagged(x, name=name), source if self._plan.recorded else None)

    def constant(self, x: Any) -> _Array:
        return self.named(x, "")

    def read(self, value: _Array) -> Any:
        return value.tagged.array

    def step(self, step: Step, inputs: list[_Array]) -> list[_Array]:
        operands = [x.tagged.array for x in inputs]
        if isinstance(step.op, JaxOp) and (label := label_of(step.op.eqn)):
            return [self._cross(label, operands, inputs[0])]
        is_moved_in_numpy = not (self._plan.observer or self.numbers.traces) and _only_moves_host_arrays(step, operands)
        results = _moved_in_numpy(step, operands) if is_moved_in_numpy else step.run(operands)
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

    def _cross(self, label: Label, operands: Sequence[Any], x: _Array) -> _Array:
        """A layer that is computed again for the backward pass is shown once, and goes on with the same array."""
        found = self._at_a_marker(label, operands) if label.is_at_a_port else None
        if found is None or self._plan.cross is None:
            return x
        crossing, shown = found
        if crossing not in self._given:
            self._given[crossing] = self._plan.cross(crossing, shown, x.source)
        if (given := self._given[crossing]) is None:
            return x
        return _Array(Tagged(self.numbers.cast(given, x.tagged.array.dtype)), self._recording.argument(given))


class SteppingRecorder(JaxRecorder[Any]):
    """`names` are those of the user's arrays, by their identities."""

    def __init__(self, stepping: Stepping, device: Any, names: Mapping[int, str]) -> None:
        super().__init__(stepping, device)
        self._stepping, self._names = stepping, names

    def results_of(self, program: FlatJaxpr) -> list[Tagged]:
        return [_whole(y).tagged for y in program.run([], self)]

    def constant(self, value: Any, aval: Any) -> _Array:
        array = value if is_key(aval) or isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        if not is_key(aval):
            array = (self._stepping.numbers if aval.size > 1 else NUMPY).adopt(array, None)
        return self._stepping.named(array, self._names.get(id(value), ""))

    def primitive(self, equation: JaxOp, inputs: list[Any]) -> Sequence[_Array]:
        equation.stays_on_its_device = self._stepping.numbers.traces
        return super().primitive(equation, list(map(_whole, inputs)))

    def item(self, value: Any, index: int) -> Any:
        """One of the user's arrays, such as the stacked weights of all layers, is no part of a turn's own steps."""
        if isinstance(value, _Stacked):
            return value.items[index]
        if value.tagged.name and not is_key(x := value.tagged.array):
            return self._stepping.named(x[index, ...], value.tagged.name)
        return super().item(value, index)

    def stack(self, items: Sequence[Any]) -> _Stacked:
        return _Stacked(items, super().stack)


class _CountingTurns(SteppingRecorder):
    """Takes only the steps on integers, among which are those that count. Any other array is only a shape."""

    def primitive(self, equation: JaxOp, inputs: list[Any]) -> Sequence[_Array]:
        results = [v.aval for v in equation.eqn.outvars]
        is_known = all(isinstance(x, _Array) and not isinstance(x.tagged.array, Like) for x in inputs)
        if label_of(equation.eqn) or (is_known and not any(map(is_floating, results))):
            given = [
                x if isinstance(x, _Array) else _shape_of(v.aval)
                for x, v in zip(inputs, equation.eqn.invars, strict=True)
            ]
            return super().primitive(equation, given)
        return list(map(_shape_of, results))

    def item(self, value: Any, index: int) -> Any:
        if isinstance(value, _Array) and isinstance(like := value.tagged.array, Like):
            return _shape_of(Like(like.shape[1:], like.dtype))
        return super().item(value, index)


def _shape_of(x: Any) -> _Array:
    return _Array(Tagged(Like(x.shape, x.dtype)))


def markers_reached(program: FlatJaxpr, device: Any, numbers: Numbers) -> list[Reached]:
    """In order. The program is run as far as it takes to know the turns of its loops and the branches that it picks."""
    found: list[Reached] = []

    def note(label: Label, operands: Sequence[Any]) -> None:
        if label.is_at_a_port:
            found.append(Reached.of(label, operands))

    if not any(label_of(op.eqn) for part in program.everything() if part is not program for op in part.equations):
        for op in program.equations:
            if label := label_of(op.eqn):
                note(label, [atom.aval for atom in op.eqn.invars])
        return found
    branches = any(op.bodies and Tag.BRANCHES in op.step.tags for part in program.everything() for op in part.equations)
    walker = SteppingRecorder if branches else _CountingTurns
    program.run([], walker(Stepping(Plan(), note, numbers), device, {}))
    return found
