"""Watches a run for what its user should be told besides the findings, and for the `arg` or `effort` to paste."""

from collections.abc import Iterator

from checks.cases.plan import Entry
from checks.cases.suite import Suite
from checks.core.case import EXAMPLE, SHAPE_FAMILIES, SIZE_FAMILIES, families_of
from checks.core.result import Result
from checks.core.spec import Shapes
from checks.core.words import Effort, Kind, Quantity, Verdict
from checks.kernels.domain import widest_that_works
from checks.kernels.explain import attempt_at
from checks.kernels.subject import Subject
from checks.report.advice import TO_PASTE

_SLOW_IN_ALL, _SLOW_FOR_EACH = 90, 8  # seconds in first calls at new shapes, from which on a kernel is spared the rest
_FEWEST_TIMED = 3  # shapes; the first call alone may only be loading a library
_TRIED_ONCE = {"full", "tiled", "powers"}  # even a slow kernel gets one shape of each of these families
_NOT_ABOUT_VALUES = {*SHAPE_FAMILIES, "nan", "masked", "parameters"}
_CUT_FACTORS = (
    "PyTorch's settings let the reference's own float32 products run in TF32 on this GPU, so the kernel's may too. "
    "To hold them to float32, set torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32 to False."
)


class Adviser:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._job = subject, subject.job
        self._spared: set[Shapes] = set()
        self._untried = set(_TRIED_ONCE)
        self._first_fault: Result | None = None  # of the numbers, at the usual shape
        self._example_passes: bool | None = None

    def spares(self, entry: Entry) -> bool:
        """Whether to leave out a new shape, for a kernel that has turned out to compile or tune at each."""
        job, waits, families = self._job, self._subject.waits, families_of(entry.name)
        if job.effort is not Effort.DEFAULT or job.only or not families & SIZE_FAMILIES:
            return False
        if untried := families & self._untried:
            self._untried -= untried
            return False
        shapes, seconds = {own for own, _ in waits}, sum(waits.values())
        is_slow = len(shapes) >= _FEWEST_TIMED and seconds > max(_SLOW_IN_ALL, _SLOW_FOR_EACH * len(shapes))
        if is_slow and entry.shapes not in shapes:
            self._spared.add(entry.shapes)
        return entry.shapes in self._spared

    def noted(self, result: Result) -> Result:
        is_wrong = result._is_fault and result.kind not in (Kind.OVERWRITTEN, Kind.DTYPE, Kind.SHAPE)
        if result.case == EXAMPLE:
            self._example_passes = self._example_passes is not False and not is_wrong
        elif is_wrong and not self._first_fault and not families_of(result.case) & _NOT_ABOUT_VALUES:
            self._first_fault = result
        return result

    def remarks(self) -> Iterator[str]:
        job, fault = self._job, self._first_fault
        yield from job.remarks
        if job.examples and not job.precision and job.truth.survey(job.examples).cuts_factors:
            yield _CUT_FACTORS
        if self._spared:
            seconds = sum(self._subject.waits.values())
            yield f"Not checked: {len(self._spared)} further shapes, since first calls had taken {seconds:.0f} s."
            yield f'{TO_PASTE}, for a kernel that compiles or tunes at each shape: effort="quick"'
        if fault and self._example_passes and "ignored" in families_of(fault.case) and job.suite.spec.marks:
            lines = ", ".join(f"checks.arg({job.call.names[i]}, low=0)" for i in job.suite.spec.marks)
            yield f"{TO_PASTE}, if the kernel is not meant to ignore labels as its reference does: {lines}"
        elif fault and self._example_passes and not job.is_a_solution:
            yield from filter(None, [_about_values(self._subject, fault.case, Quantity(fault.quantity))])


def _about_values(subject: Subject, name: str, quantity: Quantity) -> str:
    """For the case of this name, which has failed. Empty if no usual domain that holds the examples mends it."""
    job = subject.job

    def passes(suite: Suite) -> bool:
        case = next(suite.cases([name]), None)
        attempt = attempt_at(subject, case, quantity) if case else None
        return bool(attempt and attempt.judgement.has_power and attempt.judgement.verdict is not Verdict.FAIL)

    found = widest_that_works(job.suite, passes, or_the_span=False)
    if not found:
        return ""
    lines = ", ".join(f"checks.arg({job.call.names[i]}, {domain.keywords()})" for i, domain in sorted(found.items()))
    return f"{TO_PASTE}, if the kernel is meant only for such values as the examples have: {lines}"
