"""The statistics of many calls at one shape. In a half type, one loss cannot tell an error of 1% from its rounding."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Case
from checks.core.result import Observation
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Outcome
from checks.judge.judgement import Judgement
from checks.kernels.attempt import Attempt
from checks.kernels.placement import backend_of, prepared
from checks.kernels.subject import Subject
from checks.truth.expected import Expected
from checks.truth.rows import Axes, Rows, axes_of_cotangents, axes_of_outputs, independent_rows

_ELEMENTS, _MOST_CALLS = 512, 64  # a result is pooled over calls until it has about so many elements
_IN_ALL, _FEWEST_CALLS = 2**20, 8  # there are fewer calls if their largest arrays have more elements than this
_JOINED_ON_A_CPU = 2**17  # elements. The draws of more would leave the cache, and be slower than those of each call.


class Run(NamedTuple):
    """What a kernel has returned, and what it should have."""

    outcome: Outcome
    expected: Expected


def pooled(subject: Subject, case: Case, quantity: Quantity) -> Observation | None:
    """None if one call's result is large enough by itself.

    Calls are judged together where they can be. Unless they pass so, they are judged again one by one, so that a
    finding shows arrays that the kernel has really had.
    """
    job, runs = subject.job, []
    backend = backend_of(job, case, subject.device)
    count = _calls_for(prepared(job, case, backend))
    if count < 2:
        return None
    for draw in range(count):
        value = prepared(job, job.suite.redrawn(case, draw + 1), backend)
        outcome = subject.run(value.case, quantity)
        if isinstance(outcome, Observation):
            return outcome
        runs.append(Run(outcome, value.of(quantity)))
    if joined := _in_groups(subject, runs):
        seen = _judged(subject, joined)
        if seen and seen.verdict is Verdict.PASS:
            return seen
    return _judged(subject, runs)


def _calls_for(value: Expected) -> int:
    if not value.precision.has_statistics:
        return 0
    sizes = [math.prod(y.shape) for y in value.like]  # one rounding of a loss's cotangent moves its whole gradient
    count = min(_ELEMENTS // max(min(sizes), 1), _MOST_CALLS)
    return min(count, max(_IN_ALL // max(value.largest, 1), _FEWEST_CALLS))


def _judged(subject: Subject, runs: Sequence[Run]) -> Observation | None:
    attempts = [Attempt.of(subject, run.outcome, run.expected) for run in runs]
    shown = max(attempts, key=lambda attempt: (attempt.judgement.worst, attempt.judgement.units))
    if shown.judgement.verdict is Verdict.FAIL or shown.judgement.is_misshapen:
        return shown.judgement.observation({subject.device: shown.arrays})
    each_output = zip(*(attempt.judgement.summaries for attempt in attempts), strict=True)
    summaries = [
        functools.reduce(operator.add, group).at_the_place_of(own)
        for group, own in zip(each_output, shown.judgement.summaries, strict=True)
    ]
    seen = Judgement(shown.judgement.expected, summaries).observation({subject.device: shown.arrays})
    return seen.but(message=f"Over {len(runs)} calls: {seen.message}") if seen and seen.message else seen


def _in_groups(subject: Subject, runs: Sequence[Run]) -> list[Run]:
    """Fewer runs of more rows. There are none unless every argument and result has rows that are independent."""
    job, first = subject.job, runs[0].expected
    size = len(runs) if job.is_judged_on_a_gpu(subject.device) else _JOINED_ON_A_CPU // max(first.largest, 1)
    if size < 2 or first.backend is not HOST or not all(map(_has_its_form, runs)):
        return []
    rows = independent_rows(job.truth, first.case.arrays, only_first=True)
    if rows is None or None in (*rows.arguments, *rows.values):
        return []
    groups = [runs[start : start + size] for start in range(0, len(runs), size)]
    cases = [_joined_case([run.expected for run in group], rows) for group in groups]
    if not all(job.suite.accepts(tuple(x.shape for x in case.arrays)) for case in cases):
        return []
    outcomes = [_joined_outcome(group, rows) for group in groups]
    return [Run(outcome, first.for_case(case)) for outcome, case in zip(outcomes, cases, strict=True)]


def _has_its_form(run: Run) -> bool:
    """Whether it has each array that is due, in its shape."""
    given = [*run.outcome.values, *run.outcome.of(run.expected.quantity)]
    due = [*run.expected.value.like, *run.expected.like]
    return [None if y is None else y.shape for y in given] == [y.shape for y in due]


def _joined_case(group: Sequence[Expected], rows: Rows) -> Case:
    first = group[0]
    arrays = _joined([own.case.arrays for own in group], rows.arguments)
    cotangents = _joined([own.case.cotangents for own in group], axes_of_cotangents(rows, first))
    return Case(first.case.name, arrays, cotangents).on(first.case.shelf.part("joined", len(group)))


def _joined_outcome(group: Sequence[Run], rows: Rows) -> Outcome:
    values = _joined([run.outcome.values for run in group], rows.values)
    derivatives = _joined([run.outcome.derivatives for run in group], axes_of_outputs(rows, group[0].expected))
    return dataclasses.replace(group[0].outcome, values=list(values), derivatives=derivatives)


def _joined(calls: Sequence[Sequence[Any]], axes: Axes) -> tuple[np.ndarray, ...]:
    """Each array of all these calls, along its rows."""
    return tuple(map(np.concatenate, zip(*calls, strict=True), axes))
