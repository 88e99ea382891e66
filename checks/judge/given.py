"""Judges a value that is already there, of any size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from checks.core.case import Case, Operands
from checks.core.formats import Format
from checks.core.result import Observation
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.devices import first_place
from checks.judge import due, slices, small_elements, unstable
from checks.judge.causes import likely_cause
from checks.judge.controls import AsWritten
from checks.judge.judgement import Judgement
from checks.judge.marking import marked_without_draws
from checks.judge.marks import Mark
from checks.judge.verdict import judge
from checks.truth.computation import Computation
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from checks.truth.stored import StoredReference

_SAMPLE = 256  # elements of a result that a device has cleared, on which the judge measures its power


def observe(
    actual: Sequence[Any],
    reference: Reference,
    case: Case,
    declared: Format | None,
    backend: Backend,
    device: str,
    mesh: Mapping[str, int],
) -> list[Observation]:
    """`device` is where the value was computed, and `mesh` has the sizes of its mesh axes."""
    expected = Expected(reference, case, Quantity.VALUE, declared, backend)
    if _is_cleared(actual, expected):
        sensitivity = _sensitivity(actual[0], expected) if case.may_be_measured else 0.0
        return [Observation(Verdict.PASS, elements=actual[0].size, sensitivity=sensitivity)]
    judgement = unstable.reviewed(judge(actual, expected), AsWritten(reference, first_place(device)))
    if isinstance(reference, StoredReference):
        judgement = small_elements.reviewed(judgement)
    return [*_observations(judgement, device, mesh), *filter(None, [unstable.remark_on(judgement)])]


def _observations(judgement: Judgement, device: str, mesh: Mapping[str, int]) -> list[Observation]:
    expected = judgement.expected
    numbers = judgement.observation({device: judgement.actual})
    is_faulty = any(fault.verdict.is_fault for fault in judgement.faults)
    if numbers is None or (is_faulty and numbers.verdict is Verdict.PASS):
        return list(judgement.faults)
    if numbers.verdict is not Verdict.FAIL:
        return [*judgement.faults, _with_its_place(numbers, expected), *_left_unjudged(judgement)]
    return [*judgement.faults, _with_its_place(numbers, expected).but(cause=likely_cause(judgement, mesh=mesh))]


def _left_unjudged(judgement: Judgement) -> list[Observation]:
    """Each output that was given is due."""
    items = due.outputs(len(judgement.summaries))
    given = [i for i, actual in enumerate(judgement.actual) if actual is not None]
    owed = due.Due(items[i] for i in given)
    for i in given:
        owed.note(items[i], judgement.summaries[i], judgement.expected.precision.eps)
    return [seen for _, seen in owed.left()]


def _with_its_place(numbers: Observation, expected: Expected) -> Observation:
    if expected.elementwise and numbers.at:
        first, *others = numbers.evidence
        numbers = numbers.but(evidence=(f"at {list(numbers.at[1:])}   {first}", *others))
    return numbers


def _passes(backend: Backend, computation: Computation, actual: Any, arrays: Sequence[Any]) -> Any:
    (truth,), (exact,) = computation.truth(backend, Operands(arrays))
    marked, is_settled = marked_without_draws(backend, computation.tolerance(actual, exact), actual, truth, True)
    return is_settled & marked.having(Mark.PASS).all()


def _is_cleared(actual: Sequence[Any], expected: Expected) -> bool:
    """Whether an elementwise result passes with no need of the draws. A GPU fuses this into one pass over memory."""
    backend, form = expected.backend, [(y.shape, y.dtype) for y in expected.like]
    if backend is HOST or not expected.elementwise or not expected.reference.is_traced:
        return False
    if expected.spec.drop_rate is not None:
        return False
    if [(y.shape, y.dtype) for y in actual] != form:
        return False
    if not actual[0].size or (slices.is_too_large(expected) and not backend.fuses):
        return False
    return bool(backend.run(_passes, expected.computation, actual[0], expected.case.arrays))


def _first(backend: Backend, settings: None, arrays: Sequence[Any]) -> list[Any]:
    return [x.ravel()[:_SAMPLE] if x.shape else x for x in arrays]


def _sensitivity(actual: Any, expected: Expected) -> float:
    sample, *arrays = expected.backend.fetch(expected.backend.run(_first, None, [actual, *expected.case.arrays]))
    case = dataclasses.replace(expected.case, arrays=tuple(arrays))
    seen = judge([sample], expected.for_case(case, HOST)).observation({})
    return seen.sensitivity if seen else 0.0
