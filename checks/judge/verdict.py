"""The one judge: a subject's arrays in, marks and a verdict out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import Format, coarsest, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.backend import Backend
from checks.judge import assertions, evidence, rules
from checks.judge.excuses import excuse
from checks.judge.held import held
from checks.judge.marks import MESSAGES, Mark, Marked
from checks.truth.expected import Expected
from checks.truth.tolerance import Tolerance, Units

_LARGEST_STORED = 1e300  # JSON has no infinity


@dataclasses.dataclass
class Judgement:
    expected: Expected
    marked: Sequence[Marked]  # for each output
    faults: Sequence[Observation] = ()  # of shape and dtype
    at_kink: bool = False
    first_output: int = 0  # which output `marked` begins with

    def __post_init__(self) -> None:
        tallies = [self.expected.backend.run(_tally, None, m.marks, m.units) for m in self.marked]
        self.counts = sum((np.asarray(counts) for counts, _ in tallies), np.zeros(len(Mark), int))  # for each mark
        self.units = max((float(units) for _, units in tallies), default=0.0)

    @property
    def worst(self) -> Mark:
        return Mark(int(np.flatnonzero(self.counts).max(initial=0)))

    @property
    def is_misshapen(self) -> bool:
        return any(fault.kind is Kind.SHAPE for fault in self.faults)

    @property
    def verdict(self) -> Verdict | None:
        """Of the numbers. With no truth at all, there is no check."""
        if self.worst > Mark.SWAMPED:
            return self.worst.verdict
        if self.counts[Mark.PASS]:
            return Verdict.PASS
        if self.counts[Mark.SWAMPED]:
            return Verdict.NOTE
        if self.counts[Mark.NOT_HELD] or self.is_misshapen:
            return None
        # No element was compared, which is enough only where an empty result is what the case is about.
        return Verdict.PASS if "empty" in self.expected.case.families else Verdict.UNSUPPORTED

    def worst_place(self) -> tuple[int, tuple[int, ...]]:
        """The output and the element that show the verdict best."""
        best = [self.expected.backend.run(_best, self.worst, m.marks, m.units) for m in self.marked]
        index = int(np.argmax([float(score) for score, _ in best]))
        return index, tuple(map(int, np.unravel_index(int(best[index][1]), self.marked[index].marks.shape)))

    def observation(self, returned: Mapping[str, Sequence[Any]]) -> Observation | None:
        """Of the numbers. `returned` holds what each device gave, for the evidence."""
        verdict, expected = self.verdict, self.expected
        if verdict is None:
            return None
        if verdict is Verdict.UNSUPPORTED:
            return Observation.unsupported("The result has no elements, so nothing was compared.")
        seen = Observation(
            verdict,
            elements=int(self.counts.sum()),
            unjudged=int(self.counts[Mark.NOT_HELD] + self.counts[Mark.SWAMPED]),
            units=float(f"{min(self.units, _LARGEST_STORED):.3g}"),
        )
        if verdict is Verdict.PASS:
            return seen
        index, place = self.worst_place()
        index += self.first_output
        names = expected.reference.argument_names(len(expected.case.arrays))
        seen = seen.but(
            kind=self.worst.kind,
            message=self._message(),
            argument=names[expected.positions[index]] if len(expected.positions) > 1 else "",
            at=(index, *place),
            wrong=int(self.counts[Mark.INACCURATE :].sum() if verdict is Verdict.FAIL else self.counts[self.worst]),
            evidence=evidence.show(expected, index, place, returned),
        )
        return seen.on_an_extreme_input() if expected.case.extreme else seen

    def _message(self) -> str:
        convention, limit = self.expected.spec.convention, self.expected.precision.limit
        if self.worst is Mark.CONVENTION and convention:
            return f"{MESSAGES[Mark.CONVENTION]} {convention.text}."
        if self.worst is Mark.INACCURATE and self.units > limit:
            return f"Off by {self.units:.3g} units, where rounding explains {limit}."
        return MESSAGES[self.worst]


def _tally(backend: Backend, settings: None, marks: Any, units: Any) -> tuple[Any, Any]:
    return backend.count(marks, len(Mark)), units.max(initial=0)


def _best(backend: Backend, mark: Mark, marks: Any, units: Any) -> tuple[Any, Any]:
    """The largest error among the elements with this mark, counted from 1, and its flat position."""
    scores = backend.xp.where(marks == int(mark), 1 + backend.xp.minimum(units, _LARGEST_STORED), 0)
    return scores.max(initial=0), scores.argmax() if scores.size else 0


def _marks(
    backend: Backend, tolerance: Tolerance, actual: Any, truth: Any, units: Units | None, where: Any
) -> tuple[Any, ...]:
    xp, actual = backend.xp, backend.widen(actual)
    found = rules.marks(xp, tolerance, actual, truth, units, where)
    unit = xp.broadcast_to(tolerance.rounding(truth) if units is None else units.loose, truth.shape)
    return actual, found, tolerance.limit * unit, rules.error_in_units(xp, actual, truth, unit, found)


def mark(actual: Any, expected: Expected, index: int, where: Any = True) -> Marked:
    """One output, held to the truth `where` that says. The wobble is paid for only if it is needed."""
    backend, tolerance, truth = expected.backend, expected.tolerances[index], expected.truth[index]
    if tolerance.format and is_floating(actual):  # with a wrong dtype, it is held to what that can hold
        tolerance = dataclasses.replace(tolerance, format=coarsest([tolerance.format, Format.of(actual.dtype)]))
    marked = Marked(backend, *backend.run(_marks, tolerance, actual, truth, None, where))
    if marked.failing.any():
        marked = Marked(backend, *backend.run(_marks, tolerance, actual, truth, expected.units(index), where))
    return marked


def judge(actual: Sequence[Any | None], expected: Expected) -> Judgement:
    """None stands for an output that the subject need not give, and does not. A wrong dtype hides no wrong number."""
    faults = _faults_of_form(actual, expected)
    if len(actual) != len(expected.like):
        return Judgement(expected, [], faults)
    expected = expected.allowing([x for x in actual if x is not None])
    with expected.backend.scope():
        marked = []
        for index, (x, where) in enumerate(zip(actual, held(expected), strict=True)):
            if x is None or x.shape != expected.like[index].shape:
                x, where = expected.truth[index], False
            marked.append(mark(x, expected, index, where))
        at_kink = excuse(marked, expected)
        return Judgement(expected, marked, faults, at_kink)


def _faults_of_form(actual: Sequence[Any | None], expected: Expected) -> list[Observation]:
    due = expected.like
    given = actual if len(actual) != len(due) else [y if x is None else x for x, y in zip(actual, due, strict=True)]
    problems = {Kind.SHAPE: assertions.wrong_shape([x for x in given if x is not None], due)}
    if len(given) == len(due):
        problems[Kind.DTYPE] = assertions.wrong_dtype(given, [_allowed_dtypes(y.dtype, expected) for y in due])
    return [fault_of_form(kind, message, expected) for kind, message in problems.items() if message]


def fault_of_form(kind: Kind, message: str, expected: Expected) -> Observation:
    return Observation(Verdict.FAIL, kind, message, evidence=(evidence.shapes_of(expected),))


def _allowed_dtypes(due: Any, expected: Expected) -> list[Any]:
    """With arguments of mixed dtypes, libraries return either the promoted dtype or an argument's."""
    given = {x.dtype for x in expected.case.arrays if is_floating(x)}
    return [due, *given] if len(given) > 1 and expected.spec.declared and not expected.positions else [due]
