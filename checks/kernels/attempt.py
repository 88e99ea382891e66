"""One quantity of one case on one device, run and judged."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from checks.core.formats import is_floating
from checks.core.result import Observation
from checks.core.words import Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.judge import choices
from checks.judge.judgement import Judgement
from checks.judge.verdict import judge
from checks.kernels import outcomes
from checks.kernels.subject import Subject
from checks.truth.expected import Expected


@dataclasses.dataclass
class Attempt:
    outcome: Outcome
    asked: Expected  # the judgement's own may follow what the kernel chose
    judgement: Judgement
    faults: list[Observation]  # all but those of the numbers

    @classmethod
    def of(cls, subject: Subject, outcome: Outcome, expected: Expected) -> "Attempt":
        values, due = outcomes.values_of(outcome, expected.value), expected.allowing(outcome.values)
        if expected.quantity.takes_cotangents:
            left_out = outcomes.without_gradient(subject, values, due.value)
            due = choices.with_cotangents_times(due, dict.fromkeys(left_out, 0))
            due = choices.with_cotangents_as(due, values)
        arrays = values if expected.quantity is Quantity.VALUE else outcomes.derivatives_of(subject, outcome, expected)
        judgement = subject.control.applied(judge(arrays, due, values))
        faults = [*outcomes.side_effects(subject, outcome, expected), *judgement.faults]
        return cls(outcome, expected, judgement, faults)

    @property
    def arrays(self) -> Sequence[Any]:
        """What was judged; None for a result that the kernel need not give."""
        return self.judgement.actual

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

    def in_mode(self, subject: Subject, outcome: Outcome, mode: Mode) -> list[Observation]:
        """What is wrong with the same quantity as the kernel gives it in another mode, beyond what is wrong here."""
        before, own = self.judgement, self.outcome
        quantity = before.expected.quantity
        is_same = subject.function.are_identical(outcome.of(quantity), own.of(quantity))
        if is_same and outcome.overwritten == own.overwritten and not outcome.overruns:
            return []
        other = Attempt.of(subject, outcome, self.asked)
        found = [fault for fault in other.faults if self.is_news(fault)]
        numbers = other.judgement.observation({subject.device: other.arrays})
        if numbers and numbers.verdict in (Verdict.NOTE, Verdict.FAIL):
            is_another_fault = numbers.verdict is Verdict.FAIL and other.judgement.worst != before.worst
            # What is never written, or is read from the wrong place, is other garbage in each run.
            if mode is Mode.POISONED or before.expected.case.families & {"strided", "broadcast"}:
                is_another_fault &= before.verdict is not Verdict.FAIL
            if is_another_fault or before.verdict is Verdict.PASS:
                found.append(numbers)
        return [seen.in_mode(mode) for seen in found]
