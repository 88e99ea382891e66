"""A Report, and its forms as text, files and pages."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from checks.findings import fold
from checks.report import page
from checks.result import VERDICTS, Result


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results of a run. It is true if it is `ok`."""

    results: Sequence[Result]
    strict: bool = False
    environment: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    complete: bool = True

    def _fails(self, result: Result) -> bool:
        return result.verdict in ("fail", "error") or (self.strict and result.verdict == "note")

    @functools.cached_property
    def failures(self) -> list[Result]:
        """One Result for each fault. With `strict`, notes are among them."""
        return fold(r for r in self.results if self._fails(r) and not r.known)

    @functools.cached_property
    def notes(self) -> list[Result]:
        """One Result for each difference that is no fault."""
        return fold(r for r in self.results if r.verdict == "note")

    @property
    def ok(self) -> bool:
        """Something was checked, the run finished, and nothing failed."""
        return self._executed > 0 and self.complete and not self.failures

    @property
    def _executed(self) -> int:
        return sum(r.verdict != "unsupported" and r.kind != "swamped" for r in self.results)

    @functools.cached_property
    def _known(self) -> list[Result]:
        return fold(r for r in self.results if r.known)

    def _gaps(self) -> list[str]:
        """What was not checked, in sentences."""
        ops: dict[tuple[str, str], dict[str, None]] = {}
        for r in self.results:
            if r.verdict == "unsupported":
                what = {"value": "values", "grad": "gradients", "jvp": "forward mode", "grad2": "second derivatives"}
                topic = "devices against each other" if " vs " in r.device else what.get(r.quantity, r.quantity)
                ops.setdefault((topic, r.message), {})[r.op] = None
        lines = [f"Not checked: {topic} of {', '.join(names)}. {why}" for (topic, why), names in ops.items()]
        if unjudged := sum(r.unjudged for r in self.results):
            total = sum(r.elements for r in self.results if " vs " not in r.device)
            lines.append(f"Not judged: {unjudged:,} of {total:,} elements, which have no defined or stable truth.")
        return lines

    def _counts(self) -> dict[tuple[str, str], collections.Counter[str]]:
        """Verdicts by device and dtype."""
        counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for r in self.results:
            counts[r.device, r.dtype][r.verdict] += 1
        return dict(sorted(counts.items(), key=lambda item: (" vs " in item[0][0], item[0])))

    def _headline(self) -> str:
        counts = collections.Counter(r.verdict for r in self.results)
        status = "OK" if self.ok else "NOTHING CHECKED" if self.complete else "INCOMPLETE"
        if self.failures:
            status = f"{len(self.failures)} finding{'s' * (len(self.failures) > 1)}{'' if self.complete else ' so far'}"
        known = [f"{len(self._known)} known"] if self._known else []
        checks = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])
        return f"{', '.join([status, *known])} ({checks or 'no checks'})"

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        notes = [] if self.strict else [f"NOTE {r._title}: {r.message}" for r in self.notes]
        return "\n".join([*map(str, self.failures), *notes, *self._gaps(), self._headline()])

    def __repr__(self) -> str:
        return f"<Report: {self._headline()}>"
