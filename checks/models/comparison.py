"""What `compare` returns."""

import dataclasses
import math
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

from checks.core.errors import UsageError
from checks.core.result import Topic
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import Side
from checks.judge.statistics import amount
from checks.models import blame
from checks.models.alignment import Alignment
from checks.models.comparing import Compared
from checks.models.forcing import Finding
from checks.models.owed import results_of
from checks.program.origin import Origin
from checks.report import files, layer_views
from checks.report.layer_views import Layer
from checks.report.report import Report

_WORST_LAST = (Verdict.PASS, Verdict.NOTE, Verdict.UNSUPPORTED, Verdict.FAIL)
_MOST_LISTED = 6  # names in one sentence


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Two models, layer by layer. It is true if it is `ok`.

    `origin` is the first layer that is wrong by itself, or None. `layers` has a row for each aligned layer, in the
    order in which they finish. `unaligned` has the paths of either side's layers that were judged only as part of their
    callers. `notes` say in sentences what was compared and what was not.
    """

    ok: bool
    origin: Origin | None
    layers: Sequence[Layer]
    unaligned: Sequence[str]
    notes: Sequence[str]
    _title: str
    _warning: str = ""  # the one among the notes that is to be read before all else

    def _headline(self) -> str:
        others = sum(layer.verdict == Verdict.FAIL and not layer.compiled for layer in self.layers) - 1
        if self.origin:
            more = f" (and in {others} more of {len(self.layers)} layers)" if others > 0 else ""
            return f"BUG in {self.origin.module or 'the top level'}, in the {self.origin.phase} pass{more}"
        if self.ok:
            if self._warning:
                return "OK: rounding only, from end to end (no layer could be aligned)"
            return f"OK: rounding only ({len(self.layers)} {'layer' if len(self.layers) == 1 else 'layers'})"
        return "INCOMPLETE: not all that was asked for could be compared"

    def _views(self) -> layer_views.Views:
        return layer_views.Views(
            self._title, self._headline(), self.ok, str(self.origin or ""), self.layers, self.notes, self._warning
        )

    def plot(self) -> Any:
        """A matplotlib figure of each layer's error, beside what rounding explains."""
        return self._views().figure()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a self-contained page."""
        if pathlib.Path(path).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"A comparison is saved as a page, so {path} should end with .html.")
        files.check_writable(os.fspath(path))
        files.write_atomically(path, self._views().page())

    def _repr_html_(self) -> str:
        return self._views().fragment()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._views().text()

    def __repr__(self) -> str:
        return f"<Comparison: {self._headline()}>"


def _excess(finding: Finding) -> float:
    error, explained = finding.measured.error, finding.measured.explained
    return error / explained if explained else math.inf if error else 0.0


def _layer(findings: Sequence[Finding], alignment: Alignment, is_compiled: bool) -> Layer:
    """Its first fault stands for it, or else the array that comes nearest to its limit.

    One array that is all rounding, as the gradient of a key's bias is, says nothing about the others.
    """
    judged = [one for one in findings if one.measured.seen.kind is not Kind.SWAMPED] or findings
    verdict = max((one.verdict for one in judged), key=_WORST_LAST.index)
    alike = [one for one in judged if one.verdict is verdict]
    shown = alike[0] if verdict is Verdict.FAIL else max(alike, key=_excess)
    message = "" if verdict is Verdict.PASS else blame.message_of(shown)
    if verdict is Verdict.PASS and (settings := blame.settings_that_differ(shown.visit, alignment)):
        verdict, message = Verdict.NOTE, f"On this input it makes no difference that {settings}."
    phase = "backward" if shown.crossing.passes else "forward"
    measured = shown.measured
    return Layer(shown.visit.path, measured.error, measured.explained, verdict, phase, is_compiled, message)


def _layers(findings: Iterable[Finding], alignment: Alignment, is_compiled: bool) -> list[Layer]:
    by_path: dict[str, list[Finding]] = {}
    finished: dict[str, int] = {}
    for position, finding in enumerate(findings):
        by_path.setdefault(finding.visit.path, []).append(finding)
        if not finding.crossing.passes or finding.visit.path not in finished:
            finished[finding.visit.path] = position
    return [_layer(by_path[path], alignment, is_compiled) for path in sorted(by_path, key=finished.__getitem__)]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(name or "result" for name in names[:_MOST_LISTED]) + more


def _left_over(alignment: Alignment) -> tuple[list[str], list[str]]:
    """The paths of unaligned layers, and sentences on all that is unaligned."""
    paths, notes = [], []
    shared = alignment.candidate.visits.whole.on(Side.OUTPUT).keys() & alignment.reference.visits.whole.on(Side.OUTPUT)
    sides = {
        "candidate": (alignment.candidate, set(alignment.visits), set(alignment.partnered())),
        "reference": (alignment.reference, set(alignment.visits.values()), set(alignment.ports)),
    }
    for role, (run, visits, ports) in sides.items():
        known = {key[0] for key in visits}
        layers = list(dict.fromkeys(key[0] for key in run.visits.by_key if key[0] not in known))
        paired = {port.name for port in ports if port.side is Side.LEAF}
        leaves = [leaf.name for leaf in run.leaves if leaf.is_trained and leaf.name not in paired]
        results = [port.name for port in run.visits.whole.ports if port not in ports and port.name not in shared]
        paths += layers
        if layers:
            notes.append(f"Not aligned, and judged as part of their callers: the {role}'s {_listed(layers)}.")
        if leaves and alignment.candidate.passes:
            notes.append(f"Not compared, for want of a partner: the gradients of the {role}'s {_listed(leaves)}.")
        if results:
            notes.append(f"Not compared, for want of a partner: the {role}'s {_listed(results)}.")
    return list(dict.fromkeys(paths)), notes


def _gaps(report: Report) -> list[str]:
    """What keeps a comparison without a fault from being ok."""
    said = list(dict.fromkeys(result.message for result in report._unjudged))
    if len(said) > _MOST_LISTED:
        return [*said[:_MOST_LISTED], f"{len(said) - _MOST_LISTED} more could not be judged."]
    if report.ok or report.failures or said:
        return said
    return ["Nothing could be judged: rounding alone can move the results by as much as their size."]


def comparison_of(outcome: Compared, title: str) -> Comparison:
    report = Report([result for _, result in results_of(outcome, Topic(title, "", ""), "")])
    alignment, gaps = outcome.alignment, _gaps(report)
    layers = _layers(outcome.findings, alignment, False) + _layers(outcome.compiled, alignment, True)
    unaligned, notes = _left_over(alignment)
    if outcome.whole:
        differences = ", ".join(
            f"{name or 'the result'} by {amount(error)}" for name, error in list(outcome.whole.items())[:_MOST_LISTED]
        )
        notes.insert(0, f"From end to end, with no layer corrected, they differ: {differences}.")
    if not any(one.crossing.passes for one in outcome.findings) and not gaps:
        notes.append("Only values were compared.")
    notes = list(dict.fromkeys(filter(None, [outcome.warning, *gaps, *notes, *outcome.remarks])))
    return Comparison(report.ok, outcome.origin, layers, unaligned, notes, title, outcome.warning)
