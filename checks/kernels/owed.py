"""What is due of one job: every output, and the gradient of every argument that is differentiated, on each device."""

import functools
import operator
from collections.abc import Iterator, Sequence

from checks.core.call import Role
from checks.core.case import EXAMPLE, PLAIN
from checks.core.formats import is_floating
from checks.core.result import OUTSIDE, REFUSED, TOO_LARGE, Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.judge import due
from checks.judge.judgement import Judgement
from checks.kernels.job import Job

_NOT_FINITE = {"nan", "inf", "masked"}  # their NaN is no sign that a result is ever anything but zeros


class Owed:
    def __init__(self, job: Job, devices: Sequence[str]) -> None:
        self.cases: set[str] = set()  # the names of those that have been run
        arrays = job.suite.abstract(job.suite.spec.shapes())
        outputs, names = job.suite.outputs(arrays), list(job.suite.spec.args)
        has_gradients = job.order > 0 and any(map(is_floating, outputs)) and not job.suite.spec.outputs.quantised
        moved = [i for i, x in enumerate(arrays) if is_floating(x) and job.call.arrays[i].role is not Role.FIXED]
        self._outputs = {device: due.outputs(len(outputs), device) for device in devices}
        self._gradients = {
            device: {i: due.gradient_of(names[i], device) for i in moved if has_gradients} for device in devices
        }
        self._frozen = (
            job.binding.frozen
            if job.binding and not job.is_a_solution and has_gradients and job.suite.maker.trained
            else ()
        )
        self._due = due.Due(item for device in devices for item in self._of(device))

    def _of(self, device: str) -> list[due.Item]:
        return [*self._outputs.get(device, ()), *self._gradients.get(device, {}).values()]

    def note_judgement(self, judgement: Judgement, device: str) -> None:
        expected, summaries = judgement.expected, judgement.summaries
        if device not in self._outputs or expected.case.extreme or not summaries:
            return
        items: Sequence[due.Item | None] = self._outputs[device]
        if expected.quantity is Quantity.GRAD:
            items = [self._gradients[device].get(position) for position in expected.positions]
        elif expected.quantity is not Quantity.VALUE:
            return
        given = list(judgement.actual)
        if len(summaries) != len(items):  # they were judged by what is the same for every basis
            summaries, given = [functools.reduce(operator.add, summaries)] * len(items), given[:1] * len(items)
        for item, summary, actual in zip(items, summaries, given, strict=True):
            if item and actual is None:  # an optional output, or a target that the kernel never differentiates
                self._due.not_wanted(item)
            elif item and not ("empty" in expected.case.families and not summary.counts.any()):
                self._due.note(item, summary, expected.precision.eps, not expected.case.families & _NOT_FINITE)

    def note_observation(self, quantity: Quantity, device: str, seen: Observation) -> None:
        """A fault says more than any gap would. So does a kernel that lacks the whole quantity, where it may."""
        is_lacking = seen.verdict is Verdict.UNSUPPORTED and seen.symptom not in (REFUSED, OUTSIDE, TOO_LARGE)
        for item in self._of(device):
            if quantity not in (item.quantity, Quantity.VALUE):
                continue
            if seen.verdict.is_fault:
                self._due.judged(item)
            elif seen.symptom in (REFUSED, OUTSIDE, TOO_LARGE):
                self._due.unless_judged(item, seen.message)
            elif is_lacking and not seen.argument and seen.kind is not Kind.MISSING:
                self._due.not_wanted(item)
            elif is_lacking and not seen.argument:
                self._due.not_judged(item, f"{seen.message} If none is wanted, pass order=0.")

    def left(self) -> Iterator[tuple[due.Item, Observation]]:
        """With the plain case among them, having no power anywhere is a finding."""
        for name in self._frozen:  # beside others that it trains, so it is no kernel for inference alone
            message = f"The reference trains {name}, but the kernel has frozen it. Freeze it in both, or in neither."
            item = due.gradient_of(name, next(iter(self._outputs)))
            yield item, Observation(Verdict.FAIL, Kind.MISSING, message, argument=name, symptom=name)
        if not self.cases & {PLAIN, EXAMPLE}:
            self._due.forget_unreached()
        for item, seen in self._due.left():
            is_a_finding = PLAIN in self.cases and seen.message.endswith(due.NO_POWER)
            yield item, seen.but(verdict=Verdict.FAIL, kind=Kind.SWAMPED) if is_a_finding else seen
