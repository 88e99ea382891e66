"""Keeps what each step of a function saw and made."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Case
from checks.core.words import Quantity
from checks.frameworks.model import Model
from checks.frameworks.steps import Hook, Step
from checks.truth.rounding import Draws, Rounding
from refops.toolkit import is_key

Arrays = list[np.ndarray]
Link = tuple[int, int]  # an event, and which of its outputs


class Unsure(NamedTuple):
    """How far rounding can move one array."""

    wobble: np.ndarray
    exact: bool


@dataclasses.dataclass(eq=False)
class Event:
    """One executed step, with host copies of its arrays. One without a step is an argument, or the result."""

    name: str
    inputs: Arrays
    outputs: Arrays
    sources: list[Link | None]  # where each input came from; None for a constant
    step: Step | None = None
    unsure: Sequence[Unsure] = ()  # for each output, if that was asked for
    keys: Sequence[Any] = ()  # for each input, the random key that it really was, or None

    def rerun(self, arrays: Arrays) -> Arrays:
        assert self.step
        return _visible(self.step.run([x if key is None else key for x, key in zip(arrays, self.keys, strict=True)]))


class _Value(NamedTuple):
    array: Any  # in NumPy, unless it is a random key
    source: Link | None
    draws: Draws | None


def _visible(arrays: Sequence[Any]) -> Arrays:
    return [np.zeros(x.shape, bool) if is_key(x) else x for x in arrays]


class _Recorder(Hook[_Value]):
    def __init__(self, rounding: Rounding | None) -> None:
        self._rounding = rounding
        self.events: list[Event] = []

    def argument(self, name: str, x: np.ndarray) -> _Value:
        draws = [self._rounding.argument(x)] if self._rounding else []
        return self._note(Event(name, [], [x], []), [x], draws)[0]

    def constant(self, x: Any) -> _Value:
        return _Value(x, None, self._rounding.constant(x) if self._rounding else None)

    def integer(self, value: _Value) -> int:
        return int(value.array)

    def step(self, step: Step, inputs: list[_Value]) -> list[_Value]:
        arrays = [x.array for x in inputs]
        results, keys = step.results(arrays), [x if is_key(x) else None for x in arrays]
        event = Event(step.name, _visible(arrays), _visible(results), [x.source for x in inputs], step, keys=keys)
        draws = self._rounding.step(step, [x.draws for x in inputs if x.draws]) if self._rounding else []
        return self._note(event, results, draws)

    def _note(self, event: Event, results: Sequence[Any], draws: Sequence[Draws]) -> list[_Value]:
        event.unsure = [Unsure(np.zeros(()) if is_key(y.stack) else y.wobble(), y.exact) for y in draws]
        self.events.append(event)
        return [_Value(y, (len(self.events) - 1, i), draws[i] if draws else None) for i, y in enumerate(results)]


def record(model: Model, case: Case, quantity: Quantity, rounding: Rounding | None = None) -> list[Event]:
    """The last event takes the function's values, and then any gradients."""
    recorder, operands = _Recorder(rounding), case.operands(quantity)
    values = [recorder.argument(leaf.name, x) for leaf, x in zip(model.call.arrays, operands.arrays, strict=True)]
    values += [recorder.argument("cotangent", g) for g in operands.cotangents]
    with np.errstate(all="ignore"):
        outputs = model.walk(recorder, quantity, operands, values, whole=True)
    return [*recorder.events, Event("output", _visible([y.array for y in outputs]), [], [y.source for y in outputs])]
