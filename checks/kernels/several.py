"""Judges the cases that are about more than one call."""

import dataclasses
from collections.abc import Iterator

from checks.cases.plan import REPEATED_RAGGED
from checks.core.case import Case
from checks.core.result import Observation
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Outcome
from checks.judge.backends import placed
from checks.kernels import launches, pool, state
from checks.kernels.attempt import Attempt
from checks.kernels.domain import require_inside
from checks.kernels.placement import backend_of, prepared
from checks.kernels.state import Stage
from checks.kernels.subject import Subject

FAMILIES = {*state.FAMILIES, "repeated", "pooled", "alone", "independent"}


def observe(subject: Subject, case: Case) -> Iterator[tuple[Quantity, Observation]]:
    if not subject.works(Quantity.VALUE):
        if subject.job.examples:  # it may take these alone. Any other kernel has been reported for this.
            yield (
                Quantity.VALUE,
                Observation.unsupported("State and races are checked on the usual shape, which did not run."),
            )
        return
    backend = backend_of(subject.job, case, subject.device)
    if "independent" in case.families:
        yield from ((Quantity.VALUE, seen) for seen in launches.independence(subject, placed(case, backend, False)))
        return
    if backend is not HOST and "alone" in case.families:  # it gives a fact, and no verdict
        return
    case, quantities = placed(case, backend, with_tangents=backend is HOST), [Quantity.VALUE]
    if case.cotangents and subject.has_a_gradient:
        quantities.append(Quantity.GRAD)
    if case.families & state.FAMILIES:
        yield from _in_sequence(subject, case, quantities[-1])
    elif "alone" in case.families:
        if (is_invariant := launches.is_batch_invariant(subject, case)) is not None:
            yield Quantity.VALUE, Observation(Verdict.PASS, facts={"batch_invariant": is_invariant})
    else:
        observe_one = pool.pooled if "pooled" in case.families else _repeated
        for quantity in quantities:
            if subject.can_run_again and (seen := observe_one(subject, case, quantity)):
                yield quantity, seen


def _is_misshapen(subject: Subject, case: Case) -> bool:
    """Whether a result has the wrong shape, so that no cotangent fits it. The case of its sizes has said so."""
    outcome = subject.run(case, Quantity.VALUE) if subject.can_run_again else None
    if not isinstance(outcome, Outcome):
        return False
    value = prepared(subject.job, case, backend_of(subject.job, case, subject.device))
    return Attempt.of(subject, outcome, value).judgement.is_misshapen


def _judged(subject: Subject, step: Stage) -> Observation | None:
    """Faults of form are those of any call, and are reported there."""
    value = prepared(subject.job, step.case, backend_of(subject.job, step.case, subject.device))
    require_inside(value)
    expected = value.of(step.quantity)
    attempt = Attempt.of(subject, dataclasses.replace(step.outcome, left_out=step.left_out), expected)
    seen = attempt.judgement.observation({subject.device: attempt.arrays})
    return seen.but(message=f"{step.how}: {seen.message}") if seen and seen.message else seen


def _in_sequence(subject: Subject, case: Case, quantity: Quantity) -> Iterator[tuple[Quantity, Observation]]:
    steps = subject.attempt(case, quantity, lambda: state.steps(subject, case))
    if isinstance(steps, Observation):
        yield quantity, steps
        return
    found = [(step.quantity, _judged(subject, step)) for step in steps]
    for own in dict.fromkeys(step.quantity for step in steps):
        if seen := [one for of, one in found if of is own and one]:
            yield own, max(seen, key=lambda one: (one.verdict.is_fault, one.verdict is Verdict.NOTE))


def _repeated(subject: Subject, case: Case, quantity: Quantity) -> Observation | None:
    launched = subject.attempt(case, quantity, lambda: launches.launch(subject, case, quantity))
    if isinstance(launched, Observation):
        return None if quantity is Quantity.GRAD and _is_misshapen(subject, case) else launched
    how = f"{launched.differing:,} of {launched.launches:,} launches on one input gave other bits. In the farthest"
    facts = {"deterministic": not launched.differing, "launches": launched.launches}
    if not launched.differing and case.name == REPEATED_RAGGED and not subject.job.only:
        return Observation(Verdict.PASS, facts=facts)  # these arrays have been judged
    if not launched.differing:
        how = "At every launch"
    found = [
        _judged(subject, Stage(how, case, own, launched.oddest)) for own in dict.fromkeys([quantity, Quantity.VALUE])
    ]
    seen = next((one for one in found if one and one.verdict.is_fault), found[0])
    return seen and seen.but(facts=facts)
