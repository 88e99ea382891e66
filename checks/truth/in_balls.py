"""The interpreter that does each step in ball arithmetic, at the precision that python-flint is set to."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flint
import numpy as np

from checks.balls import forms, moving
from checks.balls.arrays import Balls, is_special, of_numbers, stand_ins
from checks.core.errors import NoExactForm, TooLarge
from checks.frameworks.backend import HOST, Backend
from checks.program.program import Formula
from checks.program.step import WORK_OF_A_STEP, BySample, Step, StepKind, Tag, unchanged
from refops.toolkit import is_key, to_numpy, widen

_MOST_STEPS = 2**18  # about half a minute. A loop that waits for rounding to stop it may never end here.
_CHEAP_BITS = 2**10  # up to this precision, the time of an operation goes into Python
_ONLY_MOVE = frozenset([Tag.ARRANGES, Tag.SELECTS, Tag.VIEW])
# What Python does with a float is out of sight.
_READING = Step("that hands a float to Python, as `item` does", StepKind.EXACT, unchanged)


class Parted(BaseException):
    """Python code has read a value in which the samples differ. Each of these groups has to be run by itself.

    It is no Exception, so that the function cannot catch it.
    """

    def __init__(self, groups: list[np.ndarray]) -> None:
        self.groups = groups


class InBalls(BySample[Balls]):
    """It runs `count` samples at once. A step whose format is coarser than `eps` is rounded to that format."""

    decides = True
    most_turns: float = math.inf  # of one of JAX's loops. A sample that wants more is `endless`.
    most_effort: float = math.inf  # beyond this, it raises TooLarge

    def __init__(self, count: int, backend: Backend, eps: float) -> None:
        self._backend, self._eps = backend, eps
        self.samples = np.arange(count)  # those that take the present branch
        self.in_doubt, self.given_up, self.endless = np.zeros((3, count), bool)
        self.steps = self.work = 0  # the latter counts operations on balls, for all samples together

    @property
    def effort(self) -> int:
        """Its work, with what the steps themselves have cost."""
        return self.work + WORK_OF_A_STEP * self.steps

    def going_on(self, chosen: np.ndarray, turn: int) -> np.ndarray:
        self.endless[self.samples[chosen]] |= turn >= self.most_turns
        return chosen & ~self.endless[self.samples]

    def constant(self, x: Any) -> Balls:
        if self._backend is HOST and is_key(x):
            return Balls(x[None])
        return of_numbers(widen(to_numpy(x))[None].copy())

    def read(self, value: Balls) -> Any:
        numbers = self.read_each(value)
        rows = np.ascontiguousarray(numbers).reshape(len(numbers), -1).view("uint8")
        are_alike = (rows == rows[:1]).all()
        if value.balls is not None and not (are_alike and ((value.balls == value.near) | is_special(value)).all()):
            raise NoExactForm(_READING)
        if not are_alike:
            kinds = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
            raise Parted([np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)])
        return self.glance(value)

    def glance(self, value: Balls) -> Any:
        return self._backend.put(np.array(value.near[0]))

    def read_each(self, value: Balls) -> np.ndarray:
        """Of integers or booleans. A sample that has been given up reads zeros, so that it keeps no loop going."""
        numbers = np.array(np.broadcast_to(value.near, (len(self.samples), *value.near.shape[1:])))
        numbers[self.given_up[self.samples]] = 0
        return numbers

    def among(
        self,
        chosen: np.ndarray,
        run: Callable[[list[Balls]], list[Balls]],
        inputs: list[Balls],
        others: list[Balls] | None,
    ) -> list[Balls]:
        if chosen.all():
            return run(inputs)
        outside, self.samples = self.samples, self.samples[chosen]
        found = run([x if len(x.near) == 1 else x.map(lambda own: own[chosen]) for x in inputs])
        self.samples = outside
        results = []
        for y, other in zip(found, others or [y.map(lambda own: own[:1]) for y in found], strict=True):
            merged = other.map(lambda own: np.array(np.broadcast_to(own, (len(chosen), *own.shape[1:]))))
            merged.near[chosen] = y.near
            if y.balls is not None:
                merged.balls[chosen] = y.balls
            results.append(merged)
        return results

    def step(self, step: Step, inputs: list[Balls]) -> list[Balls]:
        self.steps += 1
        samples = max((len(x.near) for x in inputs), default=1)
        self.work += samples * max(step.work, 1) * max(flint.ctx.prec // _CHEAP_BITS, 1)
        if self.effort > self.most_effort:
            raise TooLarge("It takes too many operations for exact arithmetic.")
        if self.steps > _MOST_STEPS:
            raise TooLarge(f"It takes more than {_MOST_STEPS:,} steps, which is too many for exact arithmetic.")
        if step.kind is StepKind.COMPARISON and step.constant is not None:
            inputs = [*inputs, of_numbers(np.array([step.constant]))]
        form = self._form_of(step, inputs)
        if isinstance(form, Formula):
            results = self._by_formula(step, form, inputs)
        else:
            doubt, give_up = (functools.partial(self._mark, flags) for flags in (self.in_doubt, self.given_up))
            results = form(forms.Task(step, functools.partial(self._in_float64, step), doubt, give_up), inputs)
        if step.format and step.format.eps > self._eps:  # that is part of the function
            return [y if y.balls is None else of_numbers(step.format.round(stand_ins(y)[0])) for y in results]
        return results

    def _form_of(self, step: Step, inputs: list[Balls]) -> forms.Form | Formula:
        has_floats = any(x.balls is not None for x in inputs)
        if step.kind is StepKind.COMPARISON:
            return forms.compared if has_floats else forms.decided
        # PyTorch's SVD leaves its first result empty if only the second is asked for.
        is_empty = any(0 in y.shape for y in step.outputs[:1]) and not (step.size and Tag.HAS_VECTORS in step.tags)
        if not (has_floats or step.format) or is_empty:
            return forms.decided
        if step.exact and (form := step.exact()):
            return form
        if not has_floats or step.kind is StepKind.JUMP:
            return forms.decided
        if step.kind is StepKind.CAST or (step.kind is StepKind.EXACT and step.tags & _ONLY_MOVE):
            return moving.moved
        if step.kind is StepKind.EXACT:
            return moving.picked
        raise NoExactForm(step)

    def _by_formula(self, step: Step, formula: Formula, inputs: list[Balls]) -> list[Balls]:
        """The outputs that it leaves out are notes for a backward pass, or integers."""
        parts = formula.run(self, inputs)
        plain = [] if len(parts) == len(step.outputs) else self._in_float64(step, [stand_ins(x)[0] for x in inputs])
        return [
            parts[i].map(lambda own, y=y: own.reshape(len(own), *y.shape)) if i in parts else of_numbers(plain[i])  # type: ignore[misc]
            for i, y in enumerate(step.outputs)
        ]

    def _in_float64(self, step: Step, stacks: Sequence[Any]) -> list[Any]:
        if self._backend is HOST:
            found = step.run_wide(stacks, np)
            return [y if is_key(y) else np.asarray(y) for y in found]
        found = step.run_wide([self._backend.put(np.array(x)) for x in stacks], self._backend.xp)
        return list(map(to_numpy, found))

    def _mark(self, flags: np.ndarray, where: np.ndarray) -> None:
        flags[self.samples] |= where.any(tuple(range(1, where.ndim)))
