"""Runs one job: every case, on every device, against the truth and against each other."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from checks import giant
from checks.cases.case import Case, families_of
from checks.cases.shrink import shrink
from checks.derivatives import QUANTITIES
from checks.dtypes import is_floating
from checks.errors import Unsupported, UsageError, describe
from checks.job import OWN, Job
from checks.judge import assertions, evidence
from checks.judge.causes import likely_cause
from checks.judge.marks import Mark
from checks.judge.summary import details
from checks.judge.verdict import Judgement, broken, compare_devices, judge
from checks.reproduce import reproducer
from checks.result import Result
from checks.subjects.base import Outcome, Subject, mentions
from checks.truth.expected import Expected

_LACKS = (
    "not implemented",
    "not supported",
    "unsupported",
    "not defined for",
    "does not accept",
    "could not find device",
)
_SHAPE_FAMILIES = {"empty", "single", "ragged", "long", "tall", "strided", "broadcast"}


def prepared(job: Job, case: Case) -> tuple[Case, Expected]:
    """The case as it is run, and its expected value."""
    value = Expected(job.truth, case, "value", job.precision)
    if "masked" in families_of(case.name) and not value.elementwise and case.cotangents:
        outputs = [y for y in value.truth if is_floating(y)]
        # A masked output takes no cotangent. And where -inf makes NaN, it was no mask.
        cotangents = tuple(
            np.where(y == -np.inf, np.zeros_like(g), g) for y, g in zip(outputs, case.cotangents, strict=True)
        )
        no_mask = job.truth.op is None and any(np.isnan(y).any() for y in outputs)
        case = dataclasses.replace(case, cotangents=cotangents, extreme=case.extreme or no_mask)
    return case, value


class Runner:
    """`announce(case, quantity, device)` is called before the subject runs, so that a crash can be attributed."""

    def __init__(self, job: Job, announce: Callable[[str, str, str], None] = lambda *where: None) -> None:
        self.job, self.suite, self._announce = job, job.suite(), announce
        self.names = list(self.suite.maker.inputs.args)
        self.subjects: dict[str, Subject] = {}
        self._lacking: set[tuple[str, str]] = set()  # (device, quantity)
        self._ran: set[tuple[str, str]] = set()
        self._wrong_when_plain: set[tuple[str, str]] = set()
        self._absent: dict[str, list[int]] = {}  # device -> gradients of targets that the subject leaves out
        self._shrunk: set[tuple[bool, Mark]] = set()

    def results(self, done: Sequence[str] = ()) -> Iterator[Result]:
        """`done` names cases that have been run already."""
        job = self.job
        try:
            self.subjects = {device: job.subject(device) for device in job.devices}
        except Unsupported as error:
            yield job.result("", "value", job.devices[0], "unsupported", message=f"{error}.")
            return
        if "giant" in job.only and "giant" not in done:
            yield from giant.results(job, self.suite, self.subjects, self._announce)
        for number, case in enumerate(case for case in self.suite.cases(job.only, job.skip) if case.name not in done):
            if number == 0:
                yield from self._invite_cpu(case)
            yield from self.check(case)

    def _invite_cpu(self, case: Case) -> Iterator[Result]:
        """A GPU is compared with the CPU as well, if the subject runs there."""
        job, (first, *others) = self.job, self.job.devices
        if others or not first.startswith("gpu") or "cpu" not in job.adapter.kinds:
            return
        try:
            peer = job.subject("cpu")
            if job.kernel is not None:
                plain = next(self.suite.cases(["random"]), case)
                self._announce(plain.name, "value", first)
                if not self.subjects[first].is_safe_on_cpu(plain):
                    raise Unsupported("it calls kernels outside its framework")
                if assertions.wrong_place(peer.run(plain, "value").places, "cpu"):
                    raise Unsupported("it moves its arguments to the GPU")
            self.subjects["cpu"] = peer
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else describe(error).splitlines()[0]
            yield job.result("", "value", f"cpu vs {first}", "unsupported", message=f"Not run on the CPU: {reason}")

    def check(self, case: Case) -> Iterator[Result]:
        case, value = prepared(self.job, case)
        devices = list(self.subjects)
        for quantity in self._quantities(case):
            devices_left = [device for device in devices if (device, quantity) not in self._lacking]
            if not devices_left:
                continue
            try:
                expected = (
                    value if quantity == "value" else Expected(self.job.truth, case, quantity, self.job.precision)
                )
            except (TypeError, ValueError, NotImplementedError) as error:
                if self.job.truth.op is not None:
                    raise
                self._lacking |= {(device, quantity) for device in devices}
                message = f"The reference has no such derivative: {describe(error).splitlines()[0]}"
                yield self.job.result("", quantity, devices[0], "unsupported", message=message)
                continue
            tried = {device: self._try(device, case, expected, value) for device in devices_left}
            yield from self._conclude(case, expected, tried)
            if quantity == "value":  # derivatives of a result that is missing or misshapen say nothing new
                devices = [device for device, (judgement, _) in tried.items() if judgement.marked]

    def _quantities(self, case: Case) -> Iterable[str]:
        # Forward mode and second order share the kernels that awkward shapes test, and each shape costs a compilation.
        awkward = families_of(case.name) & {"long", "tall", "strided", "broadcast"} or (
            families_of(case.name) & {"ragged", "single"} and not case.name.startswith(("ragged.33", "single.all"))
        )
        quantities = QUANTITIES[min(self.job.order, 1) if awkward else self.job.order]
        return quantities[:1] if not case.cotangents else quantities[:2] if awkward else quantities

    def _try(self, device: str, case: Case, expected: Expected, value: Expected) -> tuple[Judgement, list[np.ndarray]]:
        key = (device, expected.quantity)
        self._announce(case.name, expected.quantity, device)
        try:
            outcome = self.subjects[device].run(case, expected.quantity)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            return self._raised(error, key, case), []
        self._ran.add(key)
        arrays, absent = self._filled(outcome, expected, device)
        if problem := assertions.wrong_place(outcome.places, device):
            return broken("device", problem), arrays
        if outcome.overwritten:
            names = [self.names[i] if i < len(self.names) else "the cotangent" for i in outcome.overwritten]
            return broken("overwritten", f"The subject wrote to {' and '.join(names)}, or just past it."), arrays
        return judge(arrays, expected, value, absent), arrays

    def _raised(self, error: BaseException, key: tuple[str, str], case: Case) -> Judgement:
        """A mode or dtype is lacking only if it never worked; failing on some inputs is an error."""
        library = self.job.kernel is None and self.job.framework != OWN
        derivative = key[1] != "value" and "translation rule" not in str(error)
        lacks = isinstance(error, NotImplementedError) and (library or derivative)
        if key not in self._ran and (isinstance(error, Unsupported) or lacks or (library and mentions(error, _LACKS))):
            self._lacking.add(key)
            reason = str(error) if isinstance(error, Unsupported) else describe(error)
            return Judgement("unsupported", message=reason.splitlines()[0][:200])
        message = str(error) if isinstance(error, Unsupported) else describe(error)
        if ("Tracer" in message or "Concretization" in message) and self.job.kernel is not None:
            message += '\nIf it is not meant for jax.jit, name its framework: "jax.eager", "torch", "numpy" and so on.'
        elif blamed := sorted(families_of(case.name) & _SHAPE_FAMILIES) if self.job.kernel is not None else []:
            message += f"\nIf the kernel does not claim such inputs, skip {blamed[0]!r} or pin its shapes."
        return broken("raised", message, case.extreme, "error")

    def _filled(self, outcome: Outcome, expected: Expected, device: str) -> tuple[list[np.ndarray], list[int]]:
        """A gradient that is left out counts as zero, except that kernels need not differentiate a target."""
        if len(outcome.arrays) != len(expected.truth):
            arrays = [x for x in outcome.arrays if x is not None]
            if expected.reference.name == "topk" and len(arrays) == 1:  # values alone
                return [*arrays, expected.truth[1]], [1]
            return arrays, []
        arrays = [
            np.zeros(y.shape, dtype) if x is None else x
            for x, y, dtype in zip(outcome.arrays, expected.truth, expected.dtypes, strict=True)
        ]
        if expected.quantity != "grad":
            return arrays, []
        targets = [n for n, i in enumerate(expected.positions) if expected.case.tangents[i] is None]
        left_out = [n for n in targets if not np.nan_to_num(arrays[n].astype(complex)).any()]
        return arrays, self._absent.setdefault(device, left_out)

    def _conclude(
        self, case: Case, expected: Expected, tried: dict[str, tuple[Judgement, list[np.ndarray]]]
    ) -> Iterator[Result]:
        returned = {device: tried[device][1] for device in sorted(tried)}
        judgements = {device: judgement for device, (judgement, _) in tried.items()}
        first, *others = sorted(tried)
        for other in others:
            if between := compare_devices(judgements[first], judgements[other], expected):
                judgements[f"{first} vs {other}"] = between
        for device, judgement in judgements.items():
            if not judgement.verdict:
                continue
            found, key = details(judgement, expected, returned), (device, expected.quantity)
            if judgement.verdict == "fail" and device in tried and judgement.marked:
                if case.name == "random":
                    self._wrong_when_plain.add(key)
                found["cause"] = likely_cause(judgement, expected, key not in self._wrong_when_plain)
                found["evidence"] = self._smallest(device, case, judgement, expected) or found["evidence"]
            if judgement.verdict not in ("pass", "unsupported"):
                found["reproduce"] = reproducer(self.job, case.name)
            name = "" if judgement.verdict == "unsupported" else case.name
            yield self.job.result(name, expected.quantity, device, judgement.verdict, **found)
            if case.name == "random" and expected.quantity == "grad":
                for n in self._absent.get(device, ()):
                    message = f"The subject gives no gradient for {self.names[expected.positions[n]]}."
                    yield self.job.result("", "grad", device, "unsupported", message=message)

    def _smallest(self, device: str, case: Case, judgement: Judgement, expected: Expected) -> tuple[str, ...]:
        """Evidence from a smaller input that fails in the same way. Only the first failure of each kind is shrunk."""
        kind = (expected.quantity == "value", judgement.worst)
        if expected.elementwise or kind in self._shrunk or (True, judgement.worst) in self._shrunk:
            return ()
        self._shrunk.add(kind)
        shown: list[tuple[str, ...]] = [()]

        def fails(candidate: Case) -> bool:
            candidate, value = prepared(self.job, candidate)
            wanted = Expected(self.job.truth, candidate, expected.quantity, self.job.precision)
            again, arrays = self._try(device, candidate, wanted, value)
            if again.worst == judgement.worst:
                shown.append(("Shrunk to:", *evidence.show(again, wanted, {device: arrays})))
            return again.worst == judgement.worst

        index, place = evidence.worst_place(judgement)
        compiles = self.job.framework in (OWN, "jax", "jax.eager", "torch.compile")
        shrink(
            self.suite, case, fails, dict(zip(expected.truth[index].shape, place, strict=True)), 8 if compiles else 40
        )
        return shown[-1]
