"""The one judge: a subject's arrays in, a judgement out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from checks.core.case import CONFIDENT, GIVEN
from checks.core.formats import Format, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.judge import accuracy, allowances, assertions, choices, evidence, slices, temperature
from checks.judge.judgement import Judgement
from checks.judge.marking import is_measured, mark_all, may_do_without_draws, summarise, tally_all
from checks.judge.marks import Mark
from checks.judge.summary import Summary
from checks.truth.expected import Expected

_MOST_FETCHED = 2**23  # elements of a case that the host takes over from a device, to test subgradients


def judge(actual: Sequence[Any | None], expected: Expected, values: Sequence[Any | None] = ()) -> Judgement:
    """None stands for an output that the subject need not give, and does not. A wrong dtype hides no wrong number.

    `values` are what it returned along with a derivative. They show what it chose, where it is free to choose.
    """
    faults = _faults_of_form(actual, expected)
    if len(actual) != len(expected.like):
        return Judgement(expected, [], faults=faults, actual=actual)
    expected = expected.allowing([x for x in actual if x is not None])
    actual = [None if x is None or x.shape != y.shape else x for x, y in zip(actual, expected.like, strict=True)]
    expected = _as_exact_as_its_loss(expected, values)
    with expected.backend.scope():
        faults += choices.faults(actual, expected)
        actual, expected = choices.followed(actual, expected, actual if expected.quantity is Quantity.VALUE else values)
        if expected.backend is HOST:
            found = _on_the_host(actual, expected)
        else:
            found = _passing_at_once(actual, expected) or slices.judge(actual, expected, _on_a_device)
    return dataclasses.replace(found, faults=faults, actual=actual)


def _as_exact_as_its_loss(expected: Expected, values: Sequence[Any | None]) -> Expected:
    """On a confident row, a label's gradient is p - 1. Rounding p to a half type first loses all of it.

    Code that rounds after every step loses the row's loss in the same way. A kernel that has kept the loss has its
    softmax in float32, and has no reason to lose the gradient.
    """
    case, has_labels = expected.case, expected.spec.labels is not None or expected.survey.indices
    if CONFIDENT not in case.families or expected.quantity is not Quantity.GRAD or case.float32_softmax:
        return expected
    if not (has_labels and expected.precision.is_half and len(values)):
        return expected
    strict = expected.for_case(dataclasses.replace(case, float32_softmax=True).on(case.shelf))
    return strict if judge(values, strict.value).verdict is Verdict.PASS else expected


def _as_a_whole(found: Judgement) -> Judgement:
    return accuracy.measured(allowances.grant_to_arrays(temperature.tested(found)))


def _on_the_host(actual: Sequence[Any | None], expected: Expected) -> Judgement:
    marked = mark_all(actual, expected)
    needed = allowances.grant_to_elements(marked, expected)
    return _as_a_whole(Judgement.of(expected, marked, actual=actual).needing(needed))


def _has_failures(summaries: Sequence[Summary]) -> bool:
    return any(summary.counts[Mark.INACCURATE :].any() for summary in summaries)


def _in_one_program(actual: Sequence[Any | None], expected: Expected) -> list[Summary]:
    """A result that is rounded only once needs no draws."""
    for with_draws in (False, True) if may_do_without_draws(expected) and not is_measured(expected) else (True,):
        tallies = tally_all(actual, expected, with_draws)
        summaries = [
            Summary.all_marked(Mark.NOT_HELD, math.prod(y.shape)) if found is None else Summary.of(found, y.shape)
            for found, y in zip(tallies, expected.like, strict=True)
        ]
        if not _has_failures(summaries):
            break
    return summaries


def _passing_at_once(actual: Sequence[Any | None], expected: Expected) -> Judgement | None:
    """Of a result that a gate would else judge in slices. None unless it passes with nothing left to look into."""
    is_for_a_gate = expected.case.name == GIVEN and not expected.case.may_be_measured
    whole = slices.joined(expected) if is_for_a_gate else None
    if whole is None:
        return None
    found = Judgement(expected, _in_one_program(actual, whole), actual=actual)
    return found if found.verdict is Verdict.PASS and not temperature.suspects(found) else None


def _on_a_device(actual: Sequence[Any | None], expected: Expected) -> Judgement:
    """One fused program settles a result in which no element fails."""
    summaries = _in_one_program(actual, expected)
    if not _has_failures(summaries):
        return _as_a_whole(Judgement(expected, summaries, actual=actual))
    marked = mark_all(actual, expected)
    before = [m.marks for m in marked]
    needed = allowances.grant_to_elements(marked, expected)
    if marked[0].at_kink and expected.largest <= _MOST_FETCHED:
        with HOST.scope():
            return _on_the_host([None if x is None else HOST.put(x) for x in actual], expected.on_the_host())
    for index, m in enumerate(marked):
        if m.marks is not before[index]:
            summaries[index] = summarise(m, expected, index)
    return _as_a_whole(Judgement(expected, summaries, marked, actual=actual).needing(needed))


def _faults_of_form(actual: Sequence[Any | None], expected: Expected) -> list[Observation]:
    due = expected.like
    given: Sequence[Any] = (
        actual if len(actual) != len(due) else [y if x is None else x for x, y in zip(actual, due, strict=True)]
    )
    problems = {Kind.SHAPE: assertions.wrong_shape([x for x in given if x is not None], due)}
    if len(given) != len(due):
        return [fault_of_form(Kind.SHAPE, problems[Kind.SHAPE], expected)]
    allowed = [_allowed_dtypes(y.dtype, expected) for y in due]
    for index, (x, y) in enumerate(zip(given, due, strict=True)):
        is_free = index in expected.spec.outputs.any_dtype and not expected.positions
        if is_free and (expected.spec.outputs.quantised or is_floating(x) == is_floating(y)):
            allowed[index].append(x.dtype)
    wider = [[x.dtype] if _is_wider(x, y, expected) else [] for x, y in zip(given, due, strict=True)]
    problems[Kind.DTYPE] = assertions.wrong_dtype(given, [own + more for own, more in zip(allowed, wider, strict=True)])
    found = [fault_of_form(kind, message, expected) for kind, message in problems.items() if message]
    if not problems[Kind.DTYPE] and (message := assertions.wrong_dtype(given, allowed)):
        found.append(fault_of_form(Kind.DTYPE, message, expected).but(verdict=Verdict.NOTE))
    return found


def _is_wider(actual: Any, due: Any, expected: Expected) -> bool:
    """As a float32 loss from bfloat16 logits is. A gradient must have its argument's dtype."""
    if expected.positions or not (is_floating(actual) and is_floating(due)):
        return False
    own, usual = Format.of(actual.dtype), Format.of(due.dtype)
    is_alike = (actual.dtype.kind == "c") == (due.dtype.kind == "c")
    return is_alike and own.eps < usual.eps and own.tiny <= usual.tiny


def fault_of_form(kind: Kind, message: str, expected: Expected) -> Observation:
    return Observation(Verdict.FAIL, kind, message, evidence=(evidence.shapes_of(expected),))


def _allowed_dtypes(due: Any, expected: Expected) -> list[Any]:
    """With arguments of mixed dtypes, libraries return either the promoted dtype or an argument's."""
    given = {x.dtype for x in expected.case.arrays if is_floating(x)}
    return [due, *given] if len(given) > 1 and expected.spec.declared and not expected.positions else [due]
