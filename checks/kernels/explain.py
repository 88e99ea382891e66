"""Runs a failing kernel again, to find a likely cause and a smaller input."""

import contextlib
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from checks.cases.shrink import in_whole_blocks, shrink
from checks.core.case import Case
from checks.core.devices import is_gpu
from checks.core.errors import OutsideDomain, Unsupported
from checks.core.result import WHILE_TUNING, Observation
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.judge.causes import likely_cause, missing_sum
from checks.judge.marks import Mark
from checks.kernels.attempt import Attempt
from checks.kernels.domain import require_inside
from checks.kernels.placement import backend_of, prepared
from checks.kernels.subject import Subject
from checks.report.findings import trigger_of

# Further runs of the kernel, for one smaller input. A GPU's kernel may take many seconds to compile for each.
_SHRINKING_TRIALS, _TRIALS_IF_EACH_COMPILES, _TRIALS_ON_A_GPU = 40, 8, 3
_MENDED = 1 / 4  # of the error may be left when its cause has been taken away
_ONE_ROUNDING = 1 / 2  # units, which are left in any case
MOST_TURNS = 2**11  # of a loop in Python. With more, each further run of a failing case would take seconds.
_MOST_TESTED = 3  # failures of one kind for which a cause is looked for, until one has been found
_TIMING_ADDS_UP = (
    "only the call in which Triton's tuner times its configurations is wrong. That call launches the kernel many "
    "times, so name what the kernel adds to or overwrites in reset_to_zero or restore_value."
)


def attempt_at(subject: Subject, case: Case, quantity: Quantity) -> Attempt | None:
    """A further run. None if the kernel or the reference has no result for it."""
    if not subject.can_run_again:
        return None
    try:
        value = prepared(subject.job, case, backend_of(subject.job, case, subject.device))
        require_inside(value)
        outcome = subject.run(value.case, quantity)
        return None if isinstance(outcome, Observation) else Attempt.of(subject, outcome, value.of(quantity))
    except (OutsideDomain, Unsupported):
        return None


@dataclasses.dataclass(frozen=True)
class _Trials:
    subject: Subject
    case: Case
    quantity: Quantity
    units: float  # of the failure's error; infinite for a NaN or an infinity

    def again(self, case: Case) -> Attempt | None:
        return attempt_at(self.subject, case, self.quantity)

    def passes(self, case: Case) -> bool:
        again = self.again(case)
        if again is None or again.judgement.verdict not in (Verdict.PASS, Verdict.NOTE):
            return False
        return again.judgement.has_power and again.judgement.units < max(self.units * _MENDED, _ONE_ROUNDING)

    def passes_when_plain(self) -> bool:
        plain = self.subject.plain_case
        return isinstance(plain.arrays[0], np.ndarray) and self.passes(plain)

    def passes_in_whole_blocks(self) -> bool:
        job = self.subject.job
        cut = in_whole_blocks(job.suite, self.case)
        return cut is not None and self.passes(cut)


def _heading(shrunk: Observation, index: int, index_at_first: int) -> str:
    """The smaller input may show the fault best in another result than the one that the finding names."""
    if index == index_at_first:
        return "Shrunk to:"
    result = f"the gradient of {shrunk.argument}" if shrunk.argument else f"output {index}"
    return f"Shrunk to this, where it shows in {result}:"


def _cause_of(attempt: Attempt, trials: _Trials, may_run_again: bool) -> str:
    function, operands = trials.subject.function, trials.case.operands(trials.quantity)
    mesh = function.mesh_sizes(operands.arrays) if trials.subject.can_run_again else {}
    if mesh and (cause := missing_sum(function.unsummed_axes(trials.quantity, operands))):
        return cause
    return likely_cause(attempt.judgement, trials if may_run_again else None, mesh)


class _Kind(NamedTuple):
    """Of a failure."""

    is_of_a_value: bool
    worst: Mark
    trigger: str = ""


class Explainer:
    def __init__(self) -> None:
        self._shrunk: set[_Kind] = set()
        self._tested: list[_Kind] = []
        self._explained: set[_Kind] = set()

    def explained(self, subject: Subject, attempt: Attempt, seen: Observation) -> Observation:
        """A kind of failure that has been explained is left as it is."""
        expected = attempt.judgement.expected
        kind = _Kind(expected.quantity is Quantity.VALUE, attempt.judgement.worst, trigger_of(expected.case.name))
        units = attempt.judgement.units if attempt.judgement.worst is Mark.INACCURATE else math.inf
        trials = _Trials(subject, attempt.asked.case, expected.quantity, units)
        if subject.tuning.turn.has_timed and trials.passes(trials.case):
            return seen.but(cause=_TIMING_ADDS_UP, symptom=WHILE_TUNING)
        if kind in self._explained or self._tested.count(kind) >= _MOST_TESTED:
            return seen
        self._tested.append(kind)
        is_slow = not expected.reference.is_traced and expected.survey.turns > MOST_TURNS
        if cause := _cause_of(attempt, trials, subject.can_run_again and not is_slow):
            self._explained.add(kind)
        return seen.but(
            cause=cause, evidence=self._smallest(trials, attempt, kind._replace(trigger="")) or seen.evidence
        )

    def _smallest(self, trials: _Trials, attempt: Attempt, kind: _Kind) -> tuple[str, ...]:
        """Evidence from a smaller input that fails in the same way. Only the first failure of each kind is shrunk."""
        subject, expected, worst = trials.subject, attempt.judgement.expected, attempt.judgement.worst
        was_shrunk = kind in self._shrunk or _Kind(True, worst) in self._shrunk  # a value's input serves its gradient
        if expected.elementwise or was_shrunk or attempt.judgement.only_a_pattern:
            return ()
        self._shrunk.add(kind)
        shown: list[tuple[str, ...]] = [()]
        index, place = attempt.judgement.worst_place()

        def fails(candidate: Case) -> bool:
            again = trials.again(candidate)
            if again is None or again.judgement.worst != worst:
                return False
            seen = again.judgement.observation({subject.device: again.arrays})
            assert seen
            shown.append((_heading(seen, again.judgement.worst_place()[0], index), *seen.evidence))
            return True

        def is_small(like: Case) -> bool:
            return backend_of(subject.job, like, subject.device) is HOST

        count = _TRIALS_IF_EACH_COMPILES if subject.function.compiles else _SHRINKING_TRIALS
        count = _TRIALS_ON_A_GPU if is_gpu(subject.device) else count
        places = dict(zip(expected.like[index].shape, place, strict=True))
        with contextlib.suppress(OutsideDomain):
            shrink(subject.job.suite, trials.case, fails, is_small, places, count)
        return shown[-1]
