"""Checks one case: each quantity on every device, against the truth and against each other."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from checks.core.call import Role
from checks.core.case import EXAMPLE, LAST_ROWS, PLAIN, SHAPE_FAMILIES, Case, reach_of
from checks.core.devices import is_gpu
from checks.core.errors import TooLarge, Unsupported, UsageError, first_line, is_out_of_memory
from checks.core.result import FATAL, REFUSED, TOO_LARGE, Observation, Result, between
from checks.core.words import QUANTITIES_OF_ORDER, Kind, Mode, Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Outcome
from checks.judge import agreement, assertions, unstable
from checks.judge.accuracy import is_far_off
from checks.judge.backends import in_the_kernels_memory
from checks.kernels import giant, laws, several
from checks.kernels.attempt import Attempt
from checks.kernels.domain import require_inside, require_no_stand_in
from checks.kernels.explain import Explainer
from checks.kernels.job import Job
from checks.kernels.owed import Owed
from checks.kernels.placement import backend_of, has_rows_to_judge, prepared
from checks.kernels.reproduce import reported
from checks.kernels.subject import Announce, Subject
from checks.truth.expected import Expected

Seen = tuple[Quantity, str, Observation]  # what, on which device, and how it went
# Forward mode and second order share the kernels that awkward shapes test, and each shape costs a compilation.
_AWKWARD = {
    "long",
    "tall",
    "giant",
    "strided",
    "broadcast",
    "ragged",
    "single",
    "offset",
    "grouped",
    "tiled",
    "powers",
    "huge",
}
_AWKWARD_AND_SMALL = ("ragged.33", "single.all", "single.one_step")
_FORWARD_ONLY = Observation.unsupported("It calls a kernel that has only a forward pass.")


class Checker:
    def __init__(self, job: Job, announce: Announce = lambda *where: None) -> None:
        self.job, self.suite, self._announce = job, job.suite, announce
        self.subjects: dict[str, Subject] = {}
        self.owed: Owed | None = None
        self._laws: dict[str, laws.KernelLaws] = {}
        self._gaps: set[Seen] = set()  # each is reported once
        self._unstable: dict[bool, Observation] = {}  # remarks on the reference, by whether they are about its value
        self._invited: str | None = None  # the device that was not asked for
        self._explainer = Explainer()
        self._explains = True  # whether a failure of the case at hand gets a cause and a smaller input
        self._has_derivatives = True  # whether the case at hand has its derivatives checked
        self.far_off: set[Quantity] = set()  # on the plain case
        self.rounded_once: set[Quantity] = set()  # on the examples
        self._quantity = Quantity.VALUE  # that is being checked

    @property
    def has_lost_a_device(self) -> bool:
        return any(subject.fatal for subject in self.subjects.values())

    def start(self, stack: contextlib.ExitStack) -> None:
        self.subjects = {device: self._subject(device, stack) for device in self.job.devices}

    def left_unjudged(self) -> Iterator[Result]:
        for item, seen in self.owed.left() if self.owed else ():
            yield reported(self.job, PLAIN if seen.verdict.is_fault else "", item.quantity, item.device, seen)

    def remarks(self) -> Iterator[Observation]:
        """The derivative of an unstable value is unstable too, which goes without saying."""
        if self._unstable:
            yield self._unstable.get(True) or self._unstable[False]

    def _subject(self, device: str, stack: contextlib.ExitStack) -> Subject:
        function = stack.enter_context(self.job.function(device))
        function.advances_random_state = True
        return Subject(self.job, function, self._announce)

    def invite_the_cpu(self, stack: contextlib.ExitStack) -> Observation | None:
        """A GPU is compared with the CPU as well, if the subject runs there. Returns why it does not."""
        job, (first, *others) = self.job, self.job.devices
        if others or not is_gpu(first) or job.is_a_solution or "cpu" not in job.adapter.device_kinds:
            return None
        try:
            peer = self._subject("cpu", stack)
            peer.function.is_a_peer = True
            peer.fitter = self.subjects[first].fitter
            if job.kernel is not None:
                self._announce(PLAIN, Quantity.VALUE, first)
                if not self.subjects[first].function.is_safe_on_cpu(peer.plain_case):
                    raise Unsupported("it is compiled for the GPU, or calls kernels outside its framework")
                if assertions.wrong_place(peer.function.run(peer.plain_case, Quantity.VALUE).places, "cpu"):
                    raise Unsupported("it moves its arguments to the GPU")
        except Exception as error:
            return Observation.unsupported(f"Not run on the CPU: {first_line(error)}")
        self.subjects["cpu"], self._invited = peer, "cpu"
        return None

    def check(self, case: Case, explains: bool = True, with_derivatives: bool = True) -> Iterator[Result]:
        sizes = self.suite.spec.sizes_or_axes(list(self.suite.spec.args), case.arrays)
        reach = reach_of(case.name, [n for name, n in sizes.items() if n != self.suite.spec.sizes.get(name)])
        self._explains, self._has_derivatives = explains, with_derivatives
        for subject in self.subjects.values():
            subject.anchor = EXAMPLE if case.name == EXAMPLE else PLAIN
        for seen in self._with_fatal_errors(self._observe_if_it_fits(case)):
            quantity, device, observation = seen
            if device == self._invited:
                observation = observation.beside_a_gpu()
            if self.owed and not case.families & laws.FAMILIES:  # they judge nothing that is due
                self.owed.note_observation(quantity, device, observation)
            if observation.verdict not in (Verdict.PASS, Verdict.UNSUPPORTED):
                observation = observation.but(reach=reach)
            if observation.verdict is not Verdict.UNSUPPORTED or observation.symptom == REFUSED:
                yield reported(self.job, case.name, quantity, device, observation.but(sizes=sizes))
            elif seen not in self._gaps:
                self._gaps.add(seen)
                yield reported(self.job, "", quantity, device, observation)

    def _with_fatal_errors(self, found: Iterator[Seen]) -> Iterator[Seen]:
        """One that came of a further trial, such as the shrinker's, would otherwise go unreported."""
        told = []
        for seen in found:
            told.append(seen[2].symptom)
            yield seen
        for subject in self.subjects.values():
            if subject.fatal and FATAL not in told:
                yield subject.fatal[0], subject.device, subject.fatal[1]

    def _observe_if_it_fits(self, case: Case) -> Iterator[Seen]:
        """A case that the user gave or asked for is refused. One that refops chose is a gap."""
        self._quantity = Quantity.VALUE
        try:
            yield from self._observe_everywhere(case)
        except Exception as error:
            if not isinstance(error, TooLarge) and not is_out_of_memory(error):
                raise
            message = f"The case {case.name} could not run: {first_line(error)}"
            if (self.job.only or self.suite.pinned or case.name == EXAMPLE) and not self.job.is_a_solution:
                raise UsageError(f"{message}\nFree some memory on the device, or leave this case out.") from error
            yield self._quantity, self.job.devices[0], Observation.unsupported(message).but(symptom=TOO_LARGE)

    def _observe_everywhere(self, case: Case) -> Iterator[Seen]:
        """The CPU that refops adds beside a GPU is there for the choices that devices make, at kinks and NaN.

        So it takes part only in the small cases of one call that vary the values.
        """
        job = self.job
        if case.families & laws.FAMILIES:
            for device in job.devices:
                tried = self._laws.setdefault(device, laws.KernelLaws(self.subjects[device]))
                yield from ((quantity, device, seen) for quantity, seen in tried.observe(case))
        elif case.families & several.FAMILIES:
            for device in job.devices:
                yield from ((quantity, device, seen) for quantity, seen in several.observe(self.subjects[device], case))
        elif case.name == LAST_ROWS and not has_rows_to_judge(job, case.arrays):
            for device in job.devices:
                yield Quantity.VALUE, device, giant.without_a_truth(self.subjects[device], self._giant(case, device))
        elif all(backend_of(job, case, device) is HOST for device in job.devices):
            left_out = self._invited if case.families & SHAPE_FAMILIES else None
            devices = [device for device in self.subjects if device != left_out]
            yield from self._observe(prepared(job, case), devices)
        else:
            for device in job.devices:
                own = self._giant(case, device) if "giant" in case.families else case
                yield from self._observe(prepared(job, own, backend_of(job, case, device)), [device])

    def _giant(self, case: Case, device: str) -> Case:
        if not self.job.is_judged_on_a_gpu(device):
            raise TooLarge("The giant case needs a GPU, and JAX with CUDA.")
        return in_the_kernels_memory(case, self.subjects[device].function)

    def derivatives(self, value: Expected) -> Sequence[Quantity]:
        case = value.case
        if not case.cotangents or not self._has_derivatives or (self.job.only_plain_gradients and case.name != PLAIN):
            return ()
        derivatives = QUANTITIES_OF_ORDER[self.job.order][1:]
        is_awkward = case.families & _AWKWARD and not case.name.startswith(_AWKWARD_AND_SMALL)
        is_large = value.backend is not HOST and not self.job.has_large_tangents
        return derivatives[:1] if is_awkward or is_large or self.job.is_a_solution else derivatives

    def _observe(self, value: Expected, devices: Sequence[str]) -> Iterator[Seen]:
        require_inside(value)
        values: dict[str, Attempt] = {}
        yield from self._attempt(devices, Quantity.VALUE, value, values)
        for attempt in values.values():
            require_no_stand_in(attempt.judgement)
        yield from self._conclude(values, {})
        if value.case.name != LAST_ROWS:
            yield from self._in_mode(values, Mode.INFERENCE)
        elif any(attempt.judgement.verdict is Verdict.FAIL for attempt in values.values()):
            return  # its offsets wrap, and a further run could kill the device
        yield from self._in_mode(values, Mode.POISONED)
        devices, in_training = [device for device in values if values[device].has_derivatives], set[str]()
        for quantity in self.derivatives(value):
            attempts: dict[str, Attempt] = {}
            yield from self._attempt(devices, quantity, value, attempts)
            yield from self._conclude(attempts, values)
            if quantity is Quantity.GRAD2 and value.spec.outputs.invariants:
                continue  # repeated values have a second derivative only once they are moved apart
            for device in sorted(attempts.keys() - in_training):
                only_values = Outcome(attempts[device].outcome.values, overwritten=values[device].outcome.overwritten)
                for seen in values[device].in_mode(self.subjects[device], only_values, Mode.TRAINING):
                    in_training.add(device)
                    yield Quantity.VALUE, device, seen
            if quantity is Quantity.GRAD:
                yield from self._in_mode(attempts, Mode.POISONED)

    def _expected(self, value: Expected, quantity: Quantity) -> Expected | Observation:
        if quantity is Quantity.VALUE:
            return value
        try:
            value.reference.require(quantity, value.case.operands(quantity))
        except (Unsupported, TypeError, ValueError) as error:
            if value.spec.declared:
                raise
            return self._no_such_derivative(error)
        return value.of(quantity)

    def _attempt(
        self, devices: Sequence[str], quantity: Quantity, value: Expected, attempts: dict[str, Attempt]
    ) -> Iterator[Seen]:
        """Fills in `attempts`, and yields why a device has none. The truth is computed only if a subject ran."""
        due, self._quantity = None, quantity
        for device in devices:
            if self.has_lost_a_device:
                return
            subject = self.subjects[device]
            if subject.lacks_derivatives and quantity is not Quantity.VALUE:
                yield quantity, device, _FORWARD_ONLY
                continue
            outcome = subject.run(value.case, quantity)
            if isinstance(outcome, Observation):
                yield quantity, device, outcome
            elif isinstance(due := due or self._expected(value, quantity), Observation):
                yield quantity, device, due
            else:
                try:
                    attempt = Attempt.of(subject, outcome, due)
                except Unsupported as error:  # a reference that is not traced shows this only when it is run
                    yield quantity, device, self._no_such_derivative(error)
                    continue
                is_a_wrong_gradient = quantity is Quantity.GRAD and attempt.judgement.verdict is Verdict.FAIL
                if is_a_wrong_gradient and subject.has_only_a_forward_pass:
                    subject.lacks_derivatives = True
                    yield quantity, device, _FORWARD_ONLY
                else:
                    attempts[device] = attempt

    def _no_such_derivative(self, error: Exception) -> Observation:
        seen = Observation.unsupported(f"The reference has no such derivative: {first_line(error)}")
        return seen.but(kind=Kind.MISSING) if self.job.wants_a_gradient else seen

    def _in_mode(self, attempts: Mapping[str, Attempt], mode: Mode) -> Iterator[Seen]:
        for device, plain in attempts.items():
            subject, expected = self.subjects[device], plain.asked
            if self.has_lost_a_device or device == self._invited or not subject.has_mode(mode, expected):
                continue
            outcome = subject.run(expected.case, expected.quantity, mode)
            found = (
                [outcome.in_mode(mode)] if isinstance(outcome, Observation) else plain.in_mode(subject, outcome, mode)
            )
            yield from ((expected.quantity, device, seen) for seen in found)

    def _conclude(self, attempts: Mapping[str, Attempt], values: Mapping[str, Attempt]) -> Iterator[Seen]:
        """`values` are the attempts at the same case's value, whose faults need not be told again."""
        returned = {device: attempts[device].arrays for device in sorted(attempts)}
        for device, attempt in attempts.items():
            expected = attempt.judgement.expected
            if self.owed:
                self.owed.note_judgement(attempt.judgement, device)
            if expected.case.name == PLAIN and device == self.job.devices[0] and is_far_off(attempt.judgement):
                self.far_off.add(expected.quantity)
            if expected.case.name == EXAMPLE and attempt.judgement.is_rounded_once:
                self.rounded_once.add(expected.quantity)
            found = [fault for fault in attempt.faults if device not in values or values[device].is_news(fault)]
            numbers = attempt.judgement.observation(returned)
            follows_its_value = device in values and values[device].judgement.verdict is Verdict.FAIL
            if numbers and numbers.verdict is Verdict.FAIL and self._explains and not follows_its_value:
                try:
                    found.append(self._explainer.explained(self.subjects[device], attempt, numbers))
                except Exception:  # the finding stands, though its explanation has failed
                    yield from ((expected.quantity, device, seen) for seen in (*found, numbers))
                    raise
            elif numbers and numbers.verdict is Verdict.PASS and any(seen.verdict.is_fault for seen in found):
                # The numbers are right, but the check has failed.
                found[0] = found[0].but(accuracy=numbers.accuracy, elements=numbers.elements, unjudged=numbers.unjudged)
            elif numbers:
                found.append(numbers)
            for position, gradient in zip(expected.positions, attempt.arrays, strict=False):
                if gradient is None and self.job.call.arrays[position].role is not Role.FIXED:
                    name = list(self.suite.spec.args)[position]
                    found.append(
                        Observation.unsupported(f"The subject gives no gradient for {name}.").but(argument=name)
                    )
            is_value = expected.quantity is Quantity.VALUE
            if is_value not in self._unstable and (remark := unstable.remark_on(attempt.judgement)):
                self._unstable[is_value] = remark
            yield from ((expected.quantity, device, seen) for seen in found)
        yield from self._compare_devices(attempts)

    def _compare_devices(self, attempts: Mapping[str, Attempt]) -> Iterator[Seen]:
        """Two results that are each acceptable may still disagree."""
        sound = sorted(device for device, attempt in attempts.items() if _is_acceptable(attempt))
        for other in sound[1:]:
            a, b = attempts[sound[0]].judgement, attempts[other].judgement
            if seen := agreement.between_devices(a, b, {device: attempts[device].arrays for device in sound}):
                yield a.expected.quantity, between(sound[0], other), seen


def _is_acceptable(attempt: Attempt) -> bool:
    """On an extreme input, a failure is only a note."""
    judgement = attempt.judgement
    if judgement.is_misshapen:
        return False
    if judgement.verdict is Verdict.FAIL:
        return judgement.expected.case.extreme
    return judgement.verdict in (Verdict.PASS, Verdict.NOTE)
