"""One quantity of one case on one device: run, judged and explained."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.formats import is_floating
from checks.core.result import Observation
from checks.core.words import Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.judge.agreement import are_identical
from checks.judge.verdict import Judgement, judge
from checks.kernels.job import Job
from checks.kernels.subject import Subject
from checks.truth.expected import Expected


def prepared(job: Job, case: Case) -> Expected:
    """The expected value of a case. Its `case` is the one to run."""
    value = Expected(job.truth, case, Quantity.VALUE, job.precision)
    if "masked" in case.families and not value.elementwise and case.cotangents:
        outputs = [y for y in value.truth if is_floating(y)]
        # A masked output takes no cotangent. And where -inf makes NaN, it was no mask.
        pairs = zip(outputs, case.cotangents, strict=True)
        cotangents = tuple(np.where(y == -np.inf, np.zeros_like(g), g) for y, g in pairs)
        no_mask = not value.spec.declared and any(np.isnan(y).any() for y in outputs)
        value.case = dataclasses.replace(case, cotangents=cotangents, extreme=case.extreme or no_mask)
    return value


@dataclasses.dataclass
class Attempt:
    outcome: Outcome
    arrays: Sequence[Any]  # what was judged; None for a result that the kernel need not give
    judgement: Judgement
    faults: list[Observation]  # all but those of the numbers

    @classmethod
    def of(cls, subject: Subject, outcome: Outcome, expected: Expected) -> "Attempt":
        is_value = expected.quantity is Quantity.VALUE
        arrays = subject.values(outcome, expected) if is_value else subject.derivatives(outcome, expected)
        judgement = judge(arrays, expected.allowing(outcome.values))
        return cls(outcome, arrays, judgement, [*subject.side_effects(outcome, expected), *judgement.faults])

    @property
    def has_derivatives(self) -> bool:
        """Of a value. Derivatives of a result that is misshapen, or not floating, would say nothing new."""
        if self.judgement.is_misshapen:
            return False
        pairs = zip(self.arrays, self.judgement.expected.like, strict=True)
        return all(x is None or is_floating(x) == is_floating(y) for x, y in pairs)

    def is_news(self, seen: Observation) -> bool:
        """Whether something seen in another quantity or mode of the same case is not just this again."""
        return all((seen.kind, seen.symptom) != (fault.kind, fault.symptom) for fault in self.faults)


def value_in_mode(subject: Subject, plain: Attempt, outcome: Outcome, value: Expected, mode: Mode) -> list[Observation]:
    """What is wrong with the value that a kernel gives in another mode, beyond what is wrong with the `plain` one."""
    if are_identical(outcome.values, plain.outcome.values) and outcome.overwritten == plain.outcome.overwritten:
        return []
    other = Attempt.of(subject, outcome, value)
    found = [fault for fault in other.faults if plain.is_news(fault)]
    numbers, before = other.judgement.observation({subject.device: other.arrays}), plain.judgement
    if numbers and numbers.verdict in (Verdict.NOTE, Verdict.FAIL):
        is_another_fault = numbers.verdict is Verdict.FAIL and other.judgement.worst != before.worst
        if is_another_fault or before.verdict is Verdict.PASS:
            found.append(numbers)
    return [seen.in_mode(mode) for seen in found]
