"""The laws of a kernel, on a small case, and the hand-written rules of its reference."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from checks.core.case import LAWS, RULES, Case, families_of, matches
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.core.result import Observation
from checks.core.words import Law, Quantity, Verdict
from checks.differences.orders import Maps
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function
from checks.frameworks.model import Model
from checks.frameworks.registry import transforms_of
from checks.frameworks.subjects import model_of
from checks.kernels.domain import require_inside
from checks.kernels.placement import backend_of, prepared
from checks.kernels.subject import Subject
from checks.laws import floats, modes, of_a_model, trusted
from checks.laws.check import Laws
from checks.laws.findings import Found
from checks.laws.trial import ITEMS, Trial

FAMILIES = {*LAWS, RULES}


def _model_of(function: Function, case: Case) -> Model:
    """The same call, as `assert_gradients` would see it."""
    return model_of(function.fn, *function.call.rebuild(list(map(function.put, case.arrays))))


class KernelLaws:
    """Of one subject. Its laws share their cases, and as much of their compilation as they can."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._job = subject, subject.job
        self._laws: Laws | None = None

    def _trial(self, function: Function, case: Case) -> Trial:
        job, subject, transforms = self._job, self._subject, transforms_of(function)
        assert transforms
        values = [prepared(job, job.suite.redrawn(case, draw)) for draw in range(ITEMS)]
        for value in values:
            require_inside(value)
        moved = [i for i, x in enumerate(case.arrays) if is_floating(x) and subject.differentiates(i)]
        cases = [_moving(value.case, moved) for value in values]
        quantities = []
        if job.order and not subject.lacks_derivatives and not subject.has_only_a_forward_pass:
            quantities += [Quantity.GRAD] if subject.has_a_gradient else []
            quantities += [Quantity.JVP] if subject.works(Quantity.JVP) else []
        own = [i for i in moved if i in job.wanted]
        return Trial(transforms, cases, moved, own, job.truth, job.precision, has_a_truth=True, quantities=quantities)

    def observe(self, case: Case) -> Iterator[tuple[Quantity, Observation]]:
        subject, (family,) = self._subject, case.families & FAMILIES
        if family == RULES:
            yield from ((Quantity.GRAD, seen) for seen in self._rules_of_the_reference(case))
        elif subject.works(Quantity.VALUE):
            if backend_of(self._job, case, subject.device) is not HOST:
                yield Quantity.VALUE, Observation.remark("Not checked: the laws, which need a smaller case.")
                return
            found = subject.attempt(case, Quantity.VALUE, lambda: list(self._results(Law(family), case)))
            if not isinstance(found, Observation):
                yield from ((one.quantity, one.seen) for one in found)
            elif found.verdict.is_fault:  # of a plain call
                yield Quantity.VALUE, found
            else:
                yield Quantity.VALUE, Observation.remark(f"Not checked: the laws. {found.message}")

    def _asked(self) -> list[Law]:
        job = self._job
        names = [entry.name for entry in job.suite.plan.by_law()]
        names = [name for name in names if matches(name, job.only or names) and not matches(name, job.skip)]
        return [law for law in Law if any(law in families_of(name) for name in names)]

    def _results(self, law: Law, case: Case) -> Iterator[Found]:
        job, function = self._job, self._subject.function
        self._laws = self._laws or Laws(self._trial(function, case), self._asked())
        trial = self._laws.trial
        for found in self._laws.results(law):
            if found.has_several_suspects:
                with _unless_it_is_no_model(), _model_of(function, trial.case) as model:
                    found = of_a_model.narrowed(found, model, job.precision, job.seed)
            if law is Law.WANTED and found.seen.symptom == law:  # it is one finding with what "frozen" has seen of it
                found = found._replace(seen=found.seen.but(symptom=""))
            yield self._beside_the_reference(found, case) if law is Law.LINEARITY else found
        if self._needs_a_model(law, trial):
            with _unless_it_is_no_model(), _model_of(function, trial.case) as model:
                yield from self._of_its_model(law, model)

    def _needs_a_model(self, law: Law, trial: Trial) -> bool:
        """Whether this law has a part that is no other way of calling the kernel."""
        if law is Law.MODES:
            return trial.has(Quantity.JVP)
        if self._job.kernel is None or not (trial.transforms.compiles and trial.hand_written):
            return False
        return law is Law.WANTED or (law is Law.LINEARITY and not self._subject.works(Quantity.GRAD))

    def _of_its_model(self, law: Law, model: Model) -> Iterable[Found]:
        job = self._job
        if law is Law.MODES:
            return modes.results(Maps(model, declared=job.precision), job.seed, over_reverse_mode=True)
        if law is Law.WANTED:
            return floats.results(model, model.floats()[0], job.precision, job.seed)
        return filter(None, [of_a_model.untransposable(model)])

    def _beside_the_reference(self, found: Found, case: Case) -> Found:
        """The control. A reference may clip its gradients on purpose, and then its kernel has to."""
        if not found.seen.verdict.is_fault or self._job.truth.op or not self._job.truth.shows_its_steps:
            return found
        with self._job.truth.as_written(self._subject.device, len(case.arrays)) as reference:
            own = Laws(dataclasses.replace(self._trial(reference, case), has_a_truth=False), [found.law])
            if not any(one.seen.verdict.is_fault for one in own.results(found.law)):
                return found
        message = f"{found.seen.message} The reference itself does the same."
        return found._replace(seen=found.seen.but(verdict=Verdict.NOTE, message=message))

    def _rules_of_the_reference(self, case: Case) -> list[Observation]:
        job, device = self._job, self._subject.device
        if job.truth.op or not self._subject.has_a_gradient or backend_of(job, case, device) is not HOST:
            return []

        def check() -> list[Observation]:
            plain = prepared(job, case).case
            with _unless_it_is_no_model(), job.truth.as_written(device, len(case.arrays)) as reference:
                transforms = transforms_of(reference)
                if written := transforms.hand_written(plain) if transforms else []:
                    with _model_of(reference, plain) as model:
                        return list(trusted.observations(model, written, job.seed))
            return []

        return case.shelf.get(RULES, check)


def _moving(case: Case, moved: list[int]) -> Case:
    """With a tangent for these arrays alone."""
    tangents: list[Any] = [None] * len(case.arrays)
    for i in moved:
        given = case.tangents[i] if case.tangents else None
        tangents[i] = np.zeros_like(case.arrays[i]) if given is None else given
    return dataclasses.replace(case, tangents=tuple(tangents))


@contextlib.contextmanager
def _unless_it_is_no_model() -> Iterator[None]:
    """A function that returns nothing, or that cannot be traced, cannot be taken apart."""
    with contextlib.suppress(UsageError):
        yield
