"""The control: the user's own reference, run as it is written, in the kernel's place.

Where it fails a generated case as the kernel does, that case says nothing against the kernel.
"""

import dataclasses
from typing import Any

from checks.core.case import EXAMPLE, Case
from checks.core.words import Quantity, Verdict
from checks.frameworks.function import zeros_for_missing
from checks.judge import controls, unstable
from checks.judge.judgement import Judgement
from checks.judge.verdict import judge
from checks.kernels.job import Job


class Control:
    def __init__(self, job: Job, device: str) -> None:
        self._job, self._as_written = job, controls.AsWritten(job.truth, device)

    def _applies_to(self, case: Case) -> bool:
        """The examples always count in full. And an op is right in every dtype, so it excuses nothing."""
        return EXAMPLE not in case.families and not case.extreme and self._job.truth.op is None

    def raises_too(self, case: Case, quantity: Quantity, error: BaseException) -> bool:
        """On a layout, as `view` does. The truth is computed from dense arrays, and so does not show that."""
        if not self._applies_to(case) or not case.layouts:
            return False
        try:
            self._as_written.run(case, quantity)
        except Exception as its_error:
            return type(its_error) is type(error)
        return False

    def applied(self, found: Judgement) -> Judgement:
        return unstable.reviewed(self._excused(found), self._as_written)

    def _excused(self, found: Judgement) -> Judgement:
        """A failure becomes a note if the reference misses in the same way, and about as far."""
        expected = found.expected
        if found.verdict is not Verdict.FAIL or found.is_misshapen or not self._applies_to(expected.case):
            return found
        try:
            outcome = self._as_written.run(expected.case, expected.quantity)
        except Exception:  # then there is no control, and the failure stands
            return found
        given: Any = outcome.of(expected.quantity)
        if len(given) != len(found.actual):
            return found
        pairs = zip(zeros_for_missing(given, expected.like), found.actual, strict=True)
        own = judge([None if x is None else y for y, x in pairs], expected, outcome.values)
        return dataclasses.replace(found, is_as_the_reference=controls.misses_as_far(own, found))
