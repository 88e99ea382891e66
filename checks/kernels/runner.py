"""Runs one job: every case, on every device, against the truth and against each other."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from checks.cases.shrink import shrink
from checks.core.case import PLAIN, Case
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported, first_line
from checks.core.result import Observation, Result, between
from checks.core.words import QUANTITIES_OF_ORDER, Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.judge import agreement, assertions
from checks.judge.causes import likely_cause
from checks.judge.marks import Mark
from checks.kernels import giant
from checks.kernels.attempt import Attempt, prepared, value_in_mode
from checks.kernels.job import Job
from checks.kernels.reproduce import reported
from checks.kernels.subject import Announce, Subject
from checks.truth.expected import Expected

Seen = tuple[Quantity, str, Observation]  # what, on which device, and how it went
# Forward mode and second order share the kernels that awkward shapes test, and each shape costs a compilation.
_AWKWARD = {"long", "tall", "strided", "broadcast", "ragged", "single"}
_AWKWARD_AND_SMALL = ("ragged.33", "single.all")
_SHRINKING_TRIALS, _TRIALS_IF_EACH_COMPILES = 40, 8


class Runner:
    def __init__(self, job: Job, announce: Announce = lambda *where: None) -> None:
        self.job, self.suite, self._announce = job, job.suite, announce
        self.subjects: dict[str, Subject] = {}
        self._gaps: set[Seen] = set()  # each is reported once
        self._fails_when_plain: dict[tuple[str, Quantity], bool] = {}
        self._shrunk: set[tuple[bool, Mark]] = set()

    @property
    def has_lost_a_device(self) -> bool:
        return any(subject.has_lost_the_device for subject in self.subjects.values())

    def results(self, done: Sequence[str] = ()) -> Iterator[Result]:
        """`done` names cases that have been run already."""
        job, first = self.job, self.job.devices[0]
        with contextlib.ExitStack() as stack:
            try:
                self.subjects = {device: self._subject(device, stack) for device in job.devices}
            except Unsupported as error:
                yield reported(job, "", Quantity.VALUE, first, Observation.unsupported(f"{error}."))
                return
            if "giant" in job.only and "giant" not in done:
                yield giant.result(job, self.subjects[first].function, self._announce)
            cases = (case for case in self.suite.cases(job.only, job.skip) if case.name not in done)
            for number, case in enumerate(cases):
                if number == 0 and (gap := self._invite_cpu(stack)):
                    yield reported(job, "", Quantity.VALUE, between("cpu", first), gap)
                yield from self.check(case)

    def _subject(self, device: str, stack: contextlib.ExitStack) -> Subject:
        return Subject(self.job, stack.enter_context(self.job.function(device)), self._announce)

    def _invite_cpu(self, stack: contextlib.ExitStack) -> Observation | None:
        """A GPU is compared with the CPU as well, if the subject runs there. Returns why it does not."""
        job, (first, *others) = self.job, self.job.devices
        if others or not is_gpu(first) or "cpu" not in job.adapter.device_kinds:
            return None
        try:
            peer = self._subject("cpu", stack)
            if job.kernel is not None:
                self._announce(PLAIN, Quantity.VALUE, first)
                if not self.subjects[first].function.is_safe_on_cpu(peer.plain_case):
                    raise Unsupported("it is compiled for the GPU, or calls kernels outside its framework")
                if assertions.wrong_place(peer.function.run(peer.plain_case, Quantity.VALUE).places, "cpu"):
                    raise Unsupported("it moves its arguments to the GPU")
        except Exception as error:
            return Observation.unsupported(f"Not run on the CPU: {first_line(error)}")
        self.subjects["cpu"] = peer
        return None

    def check(self, case: Case) -> Iterator[Result]:
        for seen in self._observe(prepared(self.job, case)):
            quantity, device, observation = seen
            if observation.verdict is not Verdict.UNSUPPORTED:
                yield reported(self.job, case.name, quantity, device, observation)
            elif seen not in self._gaps:
                self._gaps.add(seen)
                yield reported(self.job, "", quantity, device, observation)

    def derivatives(self, case: Case) -> Sequence[Quantity]:
        if not case.cotangents:
            return ()
        derivatives = QUANTITIES_OF_ORDER[self.job.order][1:]
        is_awkward = case.families & _AWKWARD and not case.name.startswith(_AWKWARD_AND_SMALL)
        return derivatives[:1] if is_awkward else derivatives

    def _observe(self, value: Expected) -> Iterator[Seen]:
        values: dict[str, Attempt] = {}
        yield from self._attempt(list(self.subjects), Quantity.VALUE, value.case, lambda: value, values)
        yield from self._conclude(values, {})
        for device, plain in values.items():
            yield from self._without_gradients(self.subjects[device], plain, value)
        devices, in_training = [device for device in values if values[device].has_derivatives], set[str]()
        for quantity in self.derivatives(value.case):
            attempts: dict[str, Attempt] = {}
            expected = functools.cache(functools.partial(self._expected, value, quantity))
            yield from self._attempt(devices, quantity, value.case, expected, attempts)
            yield from self._conclude(attempts, values)
            for device in sorted(attempts.keys() - in_training):
                only_values = Outcome(attempts[device].outcome.values, overwritten=values[device].outcome.overwritten)
                for seen in value_in_mode(self.subjects[device], values[device], only_values, value, Mode.TRAINING):
                    in_training.add(device)
                    yield Quantity.VALUE, device, seen

    def _expected(self, value: Expected, quantity: Quantity) -> Expected | Observation:
        try:
            return value.of(quantity)
        except (Unsupported, TypeError, ValueError) as error:
            if value.spec.declared:
                raise
            return Observation.unsupported(f"The reference has no such derivative: {first_line(error)}")

    def _attempt(
        self,
        devices: Sequence[str],
        quantity: Quantity,
        case: Case,
        expected: Callable[[], Expected | Observation],
        attempts: dict[str, Attempt],
    ) -> Iterator[Seen]:
        """Fills in `attempts`, and yields why a device has none. The truth is computed only if a subject ran."""
        for device in devices:
            subject = self.subjects[device]
            outcome = subject.run(case, quantity)
            if isinstance(outcome, Observation):
                yield quantity, device, outcome
            elif isinstance(due := expected(), Observation):
                yield quantity, device, due
            else:
                attempts[device] = Attempt.of(subject, outcome, due)

    def _without_gradients(self, subject: Subject, plain: Attempt, value: Expected) -> Iterator[Seen]:
        if not subject.function.has_inference_mode:
            return
        outcome = subject.run(value.case, Quantity.VALUE, inference=True)
        if isinstance(outcome, Observation):
            found = [outcome.in_mode(Mode.INFERENCE)]
        else:
            found = value_in_mode(subject, plain, outcome, value, Mode.INFERENCE)
        yield from ((Quantity.VALUE, subject.device, seen) for seen in found)

    def _conclude(self, attempts: Mapping[str, Attempt], values: Mapping[str, Attempt]) -> Iterator[Seen]:
        """`values` are the attempts at the same case's value, whose faults need not be told again."""
        returned = {device: attempts[device].arrays for device in sorted(attempts)}
        for device, attempt in attempts.items():
            expected = attempt.judgement.expected
            found = [fault for fault in attempt.faults if device not in values or values[device].is_news(fault)]
            numbers = attempt.judgement.observation(returned)
            if numbers and numbers.verdict is Verdict.FAIL:
                found.append(self._explained(self.subjects[device], attempt, numbers))
            elif numbers and (numbers.verdict is not Verdict.PASS or not attempt.faults):
                found.append(numbers)
            for position, gradient in zip(expected.positions, attempt.arrays, strict=False):
                if gradient is None:
                    name = list(self.suite.spec.args)[position]
                    found.append(Observation.unsupported(f"The subject gives no gradient for {name}."))
            yield from ((expected.quantity, device, seen) for seen in found)
        yield from self._compare_devices(attempts)

    def _compare_devices(self, attempts: Mapping[str, Attempt]) -> Iterator[Seen]:
        """Two results that are each acceptable may still disagree."""
        sound = sorted(device for device, attempt in attempts.items() if _is_acceptable(attempt))
        for other in sound[1:]:
            a, b = attempts[sound[0]].judgement, attempts[other].judgement
            if seen := agreement.between_devices(a, b, {device: attempts[device].arrays for device in sound}):
                yield a.expected.quantity, between(sound[0], other), seen

    def _explained(self, subject: Subject, attempt: Attempt, seen: Observation) -> Observation:
        cause = likely_cause(attempt.judgement, self._passes_when_plain(subject, attempt))
        return seen.but(cause=cause, evidence=self._smallest(subject, attempt) or seen.evidence)

    def _again(self, subject: Subject, case: Case, quantity: Quantity) -> Attempt | None:
        if not subject.can_run_again:
            return None
        value = prepared(self.job, case)
        outcome = subject.run(value.case, quantity)
        if isinstance(outcome, Observation):
            return None
        return Attempt.of(subject, outcome, value if quantity is Quantity.VALUE else value.of(quantity))

    def _passes_when_plain(self, subject: Subject, attempt: Attempt) -> bool:
        expected = attempt.judgement.expected
        key = subject.device, expected.quantity
        if key not in self._fails_when_plain:
            is_plain = expected.case.name == PLAIN
            plain = attempt if is_plain else self._again(subject, subject.plain_case, expected.quantity)
            self._fails_when_plain[key] = plain is not None and plain.judgement.verdict is Verdict.FAIL
        return not self._fails_when_plain[key]

    def _smallest(self, subject: Subject, attempt: Attempt) -> tuple[str, ...]:
        """Evidence from a smaller input that fails in the same way. Only the first failure of each kind is shrunk."""
        expected, worst = attempt.judgement.expected, attempt.judgement.worst
        kind = (expected.quantity is Quantity.VALUE, worst)
        if expected.elementwise or kind in self._shrunk or (True, worst) in self._shrunk:
            return ()
        self._shrunk.add(kind)
        shown: list[tuple[str, ...]] = [()]

        def fails(candidate: Case) -> bool:
            again = self._again(subject, candidate, expected.quantity)
            if again is None or again.judgement.worst != worst:
                return False
            seen = again.judgement.observation({subject.device: again.arrays})
            shown.append(("Shrunk to:", *(seen.evidence if seen else ())))
            return True

        index, place = attempt.judgement.worst_place()
        trials = _TRIALS_IF_EACH_COMPILES if subject.function.compiles else _SHRINKING_TRIALS
        shrink(self.suite, expected.case, fails, dict(zip(expected.like[index].shape, place, strict=True)), trials)
        return shown[-1]


def _is_acceptable(attempt: Attempt) -> bool:
    """On an extreme input, a failure is only a note."""
    judgement = attempt.judgement
    if judgement.is_misshapen:
        return False
    if judgement.verdict is Verdict.FAIL:
        return judgement.expected.case.extreme
    return judgement.verdict in (Verdict.PASS, Verdict.NOTE)
