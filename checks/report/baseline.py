"""What has changed since an earlier report."""

import dataclasses
from typing import Any

from checks.core.result import Result
from checks.core.words import Verdict
from checks.report.findings import fold
from checks.report.report import Report


@dataclasses.dataclass(frozen=True)
class Change:
    report: Report  # failures that the baseline has too are marked as known
    fixed: list[Result]
    not_rerun: list[Result]


def _check(r: Result) -> tuple[Any, ...]:
    return r.subject, r.op, repr(sorted(r.params.items())), r.dtype, r.device, r.case, r.quantity


def compare(report: Report, baseline: Report) -> Change:
    """A failure is old only if the same check failed in the same way, and it is fixed only if that check ran."""
    old = {(_check(r), r.verdict, r.kind): r for r in baseline.results if report._fails(r)}
    results = [
        dataclasses.replace(r, known=r.known or "unchanged since the baseline")
        if (_check(r), r.verdict, r.kind) in old
        else r
        for r in report.results
    ]
    ran = {_check(r) for r in report.results if r.verdict != Verdict.UNSUPPORTED}
    sound = ran - {_check(r) for r in report.results if report._fails(r)}
    fixed = [r for r in old.values() if _check(r) in sound]
    not_rerun = [r for r in old.values() if _check(r) not in ran]
    return Change(dataclasses.replace(report, results=results), fold(fixed), fold(not_rerun))
