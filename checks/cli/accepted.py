"""What the command says about the findings that the user has accepted, as known or in a baseline."""

from collections.abc import Sequence

from checks.core.errors import unknown
from checks.frameworks.registry import FRAMEWORKS
from checks.kernels.job import OWN
from checks.report import baseline, known, terminal
from checks.report.report import Report


def show_stale(entries: Sequence[known.KnownFinding]) -> None:
    for entry in entries:
        terminal.say(f"STALE {entry.where}: this run did not find it. If it is fixed, remove the entry.", "yellow")


def warn_of_unknown_subjects(entries: Sequence[known.KnownFinding], report: Report) -> None:
    """One file may serve runs of several subjects, so only a name that none can have is suspect."""
    possible = {*FRAMEWORKS, OWN, *(r.subject.lower() for r in report.results)}
    for entry in entries:
        for subject in entry.wanted.get("subject", ()):
            if subject not in possible and ":" not in subject and not subject.endswith(".py"):
                problem = unknown("subject", subject, sorted(possible))
                terminal.say(f"refops: warning: {entry.where}: {problem}", "yellow", stderr=True)


def show_change(change: baseline.Change, report: Report) -> None:
    if change.other_subjects:
        names = ", ".join(map(repr, change.other_subjects))
        problem = f"The baseline has checks of {names}, which is not this run's subject. Is it the right file?"
        terminal.say(f"refops: warning: {problem}", "yellow", stderr=True)
    terminal.show_briefly("FIXED", change.fixed)
    terminal.show_briefly("NOT RERUN", change.not_rerun)
    if change.not_asked_for:
        terminal.say(f"NOT RERUN {change.not_asked_for:,} checks that had passed: this run did not ask for them.")
    new, unchanged = len(report.failures), len(report._known)
    terminal.say(f"Since the baseline: {new} new, {len(change.fixed)} fixed, {unchanged} unchanged.")
