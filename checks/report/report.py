"""The results of a run, and what they add up to."""

import collections
import dataclasses
import functools
import importlib
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from checks.core.case import families_of
from checks.core.errors import UsageError
from checks.core.result import ABANDONED, OUTSIDE, REFUSED, REMARK, UNJUDGED, Result
from checks.core.text import printable
from checks.core.words import Kind, Quantity, Verdict
from checks.report import advice, files, fragments, opening
from checks.report.coverage import Coverage
from checks.report.findings import fold

_WRITERS = {".html": ("page", "document"), ".json": ("json_file", "dumps"), ".xml": ("junit", "dumps")}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results of a run. It is true if it is `ok`."""

    results: Sequence[Result]
    strict: bool = False
    environment: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    complete: bool = True

    def _fails(self, result: Result) -> bool:
        return result._is_fault or (self.strict and result.verdict == Verdict.NOTE)

    @functools.cached_property
    def failures(self) -> list[Result]:
        """One Result for each fault, in the order of their `reach`. With `strict`, notes are among them."""
        return fold(r for r in self.results if self._fails(r) and not r.known)

    @functools.cached_property
    def notes(self) -> list[Result]:
        """One Result for each difference that is no fault."""
        return fold(r for r in self.results if r.verdict == Verdict.NOTE)

    @functools.cached_property
    def coverage(self) -> Coverage:
        """What was checked, and how closely."""
        return Coverage._of(self.results)

    @functools.cached_property
    def accuracy(self) -> dict[str, float]:
        """For the value and for each gradient, the rms error over that of one final rounding to its dtype."""
        return opening.accuracy_of(self.results)

    def _opening(self) -> list[str]:
        """Only for the run of one kernel."""
        if len({(r.op, r.subject) for r in self.results}) != 1:
            return []
        return [*opening.on_the_examples(self.results), *opening.accuracy_line(self.accuracy)]

    @property
    def ok(self) -> bool:
        """Something was checked, the run finished, all that was due was judged, and nothing failed."""
        return self._executed > 0 and self.complete and not self._unjudged and not self.failures

    @functools.cached_property
    def _unjudged(self) -> list[Result]:
        return [r for r in self.results if r.symptom == UNJUDGED and r.verdict == Verdict.UNSUPPORTED]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a page (.html), as JSON (.json) or as JUnit XML (.xml)."""
        suffix = pathlib.Path(path).suffix.lower()
        if suffix not in _WRITERS:
            raise UsageError(f"Cannot tell how to write {path}. End its name with .html, .json or .xml.")
        writer = importlib.import_module(f"checks.report.{_WRITERS[suffix][0]}")  # these import this module
        files.check_writable(os.fspath(path))
        files.write_atomically(path, getattr(writer, _WRITERS[suffix][1])(self))

    @functools.cached_property
    def _executed(self) -> int:
        """A library may return from an empty batch before it looks at the dtype, which it refuses everywhere else."""
        gaps = [r for r in self.results if r.verdict == Verdict.UNSUPPORTED and not r.symptom]
        lacking = {(r.op, r.dtype, r.device) for r in gaps if r.quantity == Quantity.VALUE}
        checks = filter(is_a_check, self.results)
        return sum((r.op, r.dtype, r.device) not in lacking or "empty" not in families_of(r.case) for r in checks)

    @functools.cached_property
    def _known(self) -> list[Result]:
        return fold(r for r in self.results if r.known)

    def _scope(self) -> list[str]:
        """What was checked and what was not, in sentences."""
        ops: dict[tuple[str, str], dict[str, None]] = {}
        for r in self.results:
            if r.verdict == Verdict.UNSUPPORTED and r.symptom not in (REFUSED, OUTSIDE, REMARK, UNJUDGED):
                topic = (
                    "devices against each other"
                    if r._compares_devices
                    else opening.QUANTITIES.get(r.quantity, r.quantity)
                )
                ops.setdefault((topic, r.message), {})[r.kernel or r.op] = None
        lines = [f"Not checked: {topic} of {', '.join(names)}. {why}" for (topic, why), names in ops.items()]
        if unjudged := sum(r.unjudged for r in self.results):
            total = sum(r.elements for r in self.results if not r._compares_devices)
            lines.append(f"Not judged: {unjudged:,} of {total:,} elements, which have no defined or stable truth.")
        has_several = len({r.op for r in self.results}) > 1
        said = [*self._unjudged, *(r for r in self.results if r.symptom == REMARK)]
        remarks = [f"{r.op}: {r.message}" if has_several else r.message for r in said]
        return [*lines, *self.coverage._lines(), *dict.fromkeys(remarks), *advice.lines(self.results)]

    @property
    def _rows(self) -> list[Result]:
        """Those that are about a check."""
        return [r for r in self.results if r.symptom != REMARK]

    def _counts(self) -> dict[tuple[str, str], collections.Counter[str]]:
        """Verdicts by device and dtype."""
        counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for r in self._rows:
            counts[r.device, r.dtype][r.verdict] += 1
        return dict(sorted(counts.items(), key=lambda item: (" vs " in item[0][0], item[0])))

    def _status(self) -> str:
        if self.failures:
            found = "1 finding" if len(self.failures) == 1 else f"{len(self.failures)} findings"
            return found if self.complete else f"{found} so far"
        if not self.complete or (self._unjudged and self._executed):
            return "INCOMPLETE"
        return "OK" if self.ok else "NOTHING CHECKED"

    def _headline(self) -> str:
        counts = collections.Counter(r.verdict for r in self._rows)
        known = [f"{len(self._known)} known"] if self._known else []
        checks = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in Verdict if counts[verdict])
        return f"{', '.join([self._status(), *known])} ({checks or 'no checks'})"

    def _repr_html_(self) -> str:
        return self._fragment(self._counts())

    def _fragment(self, counts: fragments.Counts) -> str:
        notes = [] if self.strict else self.notes
        return fragments.report([*self._opening(), self._headline()], counts, self.failures, notes, self._scope())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        notes = [] if self.strict else [f"NOTE {r._title}: {r.message}" for r in self.notes]
        return printable(
            "\n".join([*self._opening(), *map(str, self.failures), *notes, *self._scope(), self._headline()])
        )

    def __repr__(self) -> str:
        return f"<Report: {self._headline()}>"


def is_a_check(result: Result) -> bool:
    """Whether something was really compared, or found. An exception that an extreme input excuses is neither."""
    if result.verdict == Verdict.NOTE:
        return result.kind not in (Kind.SWAMPED, Kind.RAISED)
    return result.verdict != Verdict.UNSUPPORTED and "batch_invariant" not in result.facts


def any_abandoned(results: Sequence[Result]) -> bool:
    """Whether cases were left because the subject kept crashing. The run is then not complete."""
    return any(r.symptom == ABANDONED for r in results)


def require_ok(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(str(report))
    return report
