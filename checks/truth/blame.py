"""Finds the step that loses a result's digits: the one whose own error, times its gain, is largest.

A *hybrid* run takes its first steps as the framework does, and the rest in exact arithmetic. Two hybrids that differ by
one step then differ by just what that step's error does to the result. These shares add up to the whole error.
"""

import inspect
import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Operands
from checks.core.errors import NoExactForm, TooLarge
from checks.core.formats import FLOAT64
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function
from checks.program.origin import Origin, origin_in, origin_of
from checks.program.step import Frame, Step, StepKind, Tag
from checks.truth.exact import settled
from refops.toolkit import to_numpy

_HYBRIDS_AT_ONCE = 64  # a longer program is narrowed down in several rounds
_ERRS_BY_ITSELF = 8  # ULP. No sound step is further off.
_MAGNIFIES = 8  # a step that multiplies a relative error by less is not worth naming
_BY_LUCK = 2.0**-10  # two runs that round at different places hardly differ by more in their errors
_MOST_OPERANDS = 4  # that are shown


class Seen(NamedTuple):
    """One element as the function has given it, and as it should be."""

    actual: complex
    truth: complex


def blame(
    function: Function,
    quantity: Quantity,
    operands: Operands,
    output: int,
    index: tuple[int, ...],
    seen: Seen | None = None,
) -> Origin | None:
    """For the element `index` of the result numbered `output`. None if a step has no exact form, or none errs.

    `function` is walked in the user's own dtypes. With `seen`, an error that no step's rounding explains is put down
    to the compiler or to the formula.
    """
    try:
        return _Hybrids(function, quantity, operands, output, index).origin(seen)
    except (NoExactForm, TooLarge):
        return None


class _Hybrids:
    def __init__(
        self, function: Function, quantity: Quantity, operands: Operands, output: int, index: tuple[int, ...]
    ) -> None:
        self._function, self._quantity, self._operands = function, quantity, operands
        self._output, self._index, self._backend = output, index, function.backend_for(HOST)
        self._as_run: list[Any] = []  # the results of each step that rounds, as the framework gives them
        self._call = _the_users_call()

    def _run(self, cuts: Sequence[float]) -> tuple[np.ndarray, Any]:
        """The element from each hybrid that takes so many steps as the framework does, and the last interpreter."""
        from checks.truth.hybrid import Hybrid

        made, stacks = [], [np.repeat(to_numpy(x)[None], len(cuts), 0) for x in self._operands.flat()]

        def interpreter_for(samples: np.ndarray) -> Hybrid:
            made.append(Hybrid(np.asarray(cuts)[samples], self._as_run, self._backend))
            return made[-1]

        def walk(interpreter: Any, values: list[Any]) -> list[Any]:
            result = self._function.walk(interpreter, self._quantity, self._operands, values)[self._output]
            return [result.map(lambda own: own[(slice(None), *self._index)])]

        (found,) = settled(interpreter_for, walk, stacks)
        return np.stack([found.nearest, found.rest], 1), made[-1]

    def origin(self, seen: Seen | None) -> Origin | None:
        (stepwise,), as_run = self._run([math.inf])
        cuts, results = self._between(0, len(as_run.taken))
        if seen and (of_no_step := self._of_no_step(seen, stepwise, results[0])):
            return of_no_step
        if not _distance(stepwise, results[0]):
            return None
        while True:
            largest = int(np.argmax([_distance(a, b) for a, b in zip(results, results[1:], strict=False)]))
            if cuts[largest + 1] - cuts[largest] == 1:
                return self._of_the_step(cuts[largest])
            cuts, results = self._between(cuts[largest], cuts[largest + 1])

    def _between(self, first: int, last: int) -> tuple[list[int], np.ndarray]:
        """Cuts from the one to the other, and the element from the hybrid of each. That of the cut 0 is exact."""
        cuts = np.unique(np.linspace(first, last, _HYBRIDS_AT_ONCE).astype(int)).tolist()
        return cuts, self._run(cuts)[0]

    def _of_no_step(self, seen: Seen, stepwise: np.ndarray, exact: np.ndarray) -> Origin | None:
        phase = "forward" if self._quantity is Quantity.VALUE else "backward"
        error, of_rounding = min(_distance([seen.actual], [seen.truth]), FLOAT64.largest), _distance(stepwise, exact)
        if _distance(exact, [seen.truth]) >= error / 2:
            message = "Its steps give this in exact arithmetic too, so a series, a threshold or a constant is off."
            return Origin("formula", *self._call, phase, (), message)
        if of_rounding < _BY_LUCK * error:
            message = (
                "The digits are lost only in the whole call, as it is compiled or vectorised, and not step by step."
            )
            return Origin("fusion", *self._call, phase, (), message)
        return None

    def _of_the_step(self, number: int) -> Origin:
        before, after = (self._run([cut])[1].taken for cut in (number, number + 1))
        step, exact, rounded = before[number].step, before[number], after[number]
        operands = [x.near.item() for x in exact.inputs[:_MOST_OPERANDS] if x.near.size == 1]
        return self._origin_of(step, self._message(exact, rounded, before[number + 1 :], after[number + 1 :]), operands)

    def _origin_of(self, step: Step, message: str, operands: Sequence[Any] = ()) -> Origin:
        """Where the function is a framework's own, that is the line in its file, or else the line of the call."""
        source = _source_of(self._function.fn)
        otherwise = next((frame for frame in step.place.frames if frame[0] == source), self._call)
        return origin_of(step, message, otherwise, operands)

    def _message(self, exact: Any, rounded: Any, later: Sequence[Any], later_rounded: Sequence[Any]) -> str:
        from checks.truth.hybrid import leaves_the_range, relative_gap

        format = exact.step.format
        if way := leaves_the_range(exact.results[0], rounded.results[0], format):
            return f"Its result {way} {format.name}, though that of the whole function does not."
        ulp = relative_gap(exact.results[:1], rounded.results[:1]) / format.eps
        if ulp > _ERRS_BY_ITSELF:
            return f"This step itself is off by about {ulp:.2g} ULP."
        growths = []
        for one, other in zip(later, later_rounded, strict=False):
            if one.step.name != other.step.name:  # they have taken different branches
                break
            if given := relative_gap(one.inputs, other.inputs):
                growths.append((relative_gap(one.results, other.results) / given, one.step))
        growth, step = max(growths, key=lambda pair: pair[0], default=(0.0, exact.step))
        if growth < _MAGNIFIES:
            return f"Its rounding to {format.name} does most to the result."
        line = self._origin_of(step, "").line
        verb = "cancels, which magnifies" if _adds(step) else "magnifies"
        return f"It rounds to {format.name}, and {step.name} in line {line} {verb} that error {growth:.1g} times."


def _adds(step: Step) -> bool:
    return step.kind.adds_up or step.kind is StepKind.SCATTERED_SUM or bool(step.tags & {Tag.ADDS, Tag.SUBTRACTS})


def _distance(a: Any, b: Any) -> float:
    """Between two numbers, each given as parts that add up to it. From a finite one to any other, it is infinite."""
    if not (np.isfinite(a[0]) and np.isfinite(b[0])):
        return math.inf if np.isfinite(a[0]) or np.isfinite(b[0]) else 0.0
    with np.errstate(over="ignore"):
        return float(abs((a[0] - b[0]) + (sum(a[1:]) - sum(b[1:]))))


def _source_of(function: Any) -> str:
    """The file that defines it. Empty for a built-in one."""
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return code.co_filename if code else ""


def _the_users_call() -> Frame:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    origin = origin_in("", frames, False, "", ("", 0))
    return origin.file, origin.line
