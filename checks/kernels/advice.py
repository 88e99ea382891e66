"""Watches a run for what its user should be told besides the findings, and for the `arg` to paste."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from checks.cases.suite import Suite
from checks.core.case import EXAMPLE, NOISE, PLAIN, SHAPE_FAMILIES, families_of
from checks.core.domains import Domain
from checks.core.formats import FLOAT64, Format, coarsest, is_floating_dtype
from checks.core.result import Result
from checks.core.spec import Meaning
from checks.core.words import Kind, Quantity, Verdict
from checks.judge.causes import precision_option
from checks.judge.statistics import percent
from checks.kernels.domain import Domains, widest_that_works
from checks.kernels.explain import attempt_at
from checks.kernels.job import Job
from checks.kernels.subject import Subject
from checks.report.advice import TO_PASTE
from checks.report.findings import OF_THE_NUMBERS
from checks.truth.variants import REDUCED_PRODUCTS

_NOT_ABOUT_VALUES = {*SHAPE_FAMILIES, "nan", "masked", "parameters", "buffers", "shuffled", "shifted", "shortened"}
_FIXED = Domain(declared=True, fixed=True)
_FROM_ONE = Domain(low=1, declared=True)
_CUT_FACTORS = (
    "PyTorch's settings let the reference's own float32 products run in TF32 on this GPU, so the kernel's may too. "
    "To hold them to float32, set torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32 to False."
)


class Adviser:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._job = subject, subject.job
        self._first_fault: Result | None = None  # of the numbers, at the usual shape
        self._example_passes: bool | None = None
        self._mending: Domains | None = None  # in which that fault does not come up. Empty if there are none.
        self._blamed: Format | None = None  # for a failure, as the one that the kernel's products run in

    def note(self, result: Result) -> None:
        is_wrong = result._is_fault and result.kind in (*OF_THE_NUMBERS, Kind.RAISED)
        for _, format, _ in REDUCED_PRODUCTS:
            if is_wrong and precision_option(format) in result.cause:
                self._blamed = format
        if result.case == EXAMPLE:
            self._example_passes = self._example_passes is not False and not is_wrong
        elif is_wrong and not self._first_fault and not families_of(result.case) & _NOT_ABOUT_VALUES:
            self._first_fault = result

    def look_for_a_contract(self) -> None:
        """After each case, since a later one may kill the device."""
        if self._first_fault and self._example_passes and not self._job.is_a_solution and self._mending is None:
            is_about_labels = "ignored" in families_of(self._first_fault.case) and self._job.suite.spec.marks
            self._mending = {} if is_about_labels else self._domains_that_mend(self._first_fault) or {}

    def remarks(self) -> Iterator[str]:
        job, fault = self._job, self._first_fault
        yield from job.remarks
        dtypes = [job.dtype] if job.dtype else [x.dtype for x in job.examples]
        is_in_float64 = coarsest(map(Format.of, filter(is_floating_dtype, map(np.dtype, dtypes)))) == FLOAT64
        yield from job.truth.remarks(job.order > 0 and job.adapter.differentiable, is_in_float64)
        if job.examples and not job.precision and job.truth.survey(job.examples).cuts_factors:
            yield _CUT_FACTORS
        if job.precision and job.precision.stated_error:
            yield f"Held only to the relative error that `precision` states: {percent(job.precision.stated_error)}."
        if not fault or not self._example_passes or job.is_a_solution:
            return
        if "ignored" in families_of(fault.case) and job.suite.spec.marks:
            lines = ", ".join(f"checks.arg({job.call.names[i]}, low=0)" for i in job.suite.spec.marks)
            yield f"{TO_PASTE}, if the kernel is not meant to ignore labels as its reference does: {lines}"
        elif self._mending:
            yield f"{TO_PASTE}, if the kernel is meant only for such values as the examples have: {self._arguments()}"

    def _arguments(self) -> str:
        names = self._job.call.names
        return ", ".join(
            f"checks.arg({names[i]}, {own.keywords()})" for i, own in sorted((self._mending or {}).items())
        )

    def with_the_line_pasted(self) -> Job | None:
        """The same job with the contract that mends its plain case, if there is one. Its results say so."""
        if not self._mending:
            return None
        job = self._within(self._mending)
        return dataclasses.replace(job, chosen={**job.chosen, "given": self._arguments()}, remarks=())

    def with_the_precision_declared(self) -> Job | None:
        """The same job with the precision that its failures point to, so that these hide no other fault."""
        job, found = self._job, self._blamed
        if not found or job.precision or job.kernel is None or job.is_a_solution:
            return None
        remark = f"After the first cases, the others were checked with {precision_option(found)}."
        chosen = {**job.chosen, "given": precision_option(found)}
        return dataclasses.replace(job, precision=found, chosen=chosen, remarks=(remark,))

    def _domains_that_mend(self, fault: Result) -> Domains | None:
        def passes(suite: Suite) -> bool:
            entry = next(suite.entries([fault.case]), None)
            case = suite.case(self._subject.fitter.fitted(entry)) if entry else None
            attempt = attempt_at(self._subject, case, Quantity(fault.quantity)) if case else None
            return bool(attempt and attempt.judgement.has_power and attempt.judgement.verdict is not Verdict.FAIL)

        found = widest_that_works(self._job.suite, passes, or_the_span=False)
        found = found or next((own for own in self._without_the_id_zero() if passes(self._within(own).suite)), None)
        if found or fault.case not in (PLAIN, NOISE):  # on hard values, keeping an argument would only avoid them
            return found
        kept = self._may_be_kept()
        if not kept or not passes(self._keeping(kept)):
            return None
        for position in list(kept):
            if len(kept) > 1 and passes(self._keeping(kept - {position})):
                kept.remove(position)
        return dict.fromkeys(kept, _FIXED)

    def _without_the_id_zero(self) -> Iterator[Domains]:
        """Where no example has it, it may stand for padding or a blank."""
        spec = self._job.suite.spec
        for i, meaning in spec.meanings.items():
            if meaning is Meaning.IDS and i not in spec.domains and self._job.examples[i].min(initial=1) > 0:
                yield {i: _FROM_ONE}

    def _may_be_kept(self) -> set[int]:
        """Not the first argument, and none that is trained."""
        job, spec = self._job, self._job.suite.spec
        return {i for i in range(1, len(job.examples)) if i not in (*spec.stored, *spec.domains, *job.wanted)}

    def _keeping(self, positions: Collection[int]) -> Suite:
        """The cases that the line would give, whose dimensions may be other ones."""
        return self._within(dict.fromkeys(positions, _FIXED)).suite

    def _within(self, domains: Domains) -> Job:
        job, binding = self._job, self._job.binding
        assert binding
        return dataclasses.replace(job, binding=dataclasses.replace(binding, domains={**binding.domains, **domains}))
