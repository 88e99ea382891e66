"""The summary on the terminal. Everything is printed as Text, so that nothing in a name or message is markup."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from checks.core.result import Result
from checks.core.text import printable
from checks.core.words import Verdict
from checks.report.report import Report

_STYLES: dict[str, str] = {
    Verdict.PASS: "green",
    Verdict.NOTE: "yellow",
    Verdict.FAIL: "bold red",
    Verdict.ERROR: "bold magenta",
    Verdict.UNSUPPORTED: "dim",
}
_FEW = 6  # notes, or ops in a line; more than these are summed up


class _Lasting:
    """A stream whose reader may go away, as after a hang-up. The run goes on, so that its reports are written."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def _console(stderr: bool = False, soft_wrap: bool = False) -> Console:
    stream: Any = _Lasting(sys.stderr if stderr else sys.stdout)
    return Console(file=stream, soft_wrap=soft_wrap)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    console = _console(stderr, soft_wrap=True)
    console.print(Text(printable(text).encode(console.encoding, "replace").decode(console.encoding), style))


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Callable[[], None]]:
    console = _console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        yield lambda: progress.advance(task)


def show_finding(result: Result) -> None:
    say(f"{result.verdict.upper()} {result._title}", _STYLES[result.verdict])
    say("\n".join(f"  {line}" for line in result._details))


def show_briefly(label: str, results: Sequence[Result]) -> None:
    for result in results:
        say(f"{label} {result._title}: {result.known or result.message.partition(chr(10))[0]}", "dim")


def _show_notes(notes: Sequence[Result], in_full: bool) -> None:
    if in_full or len(notes) <= _FEW:
        for note in notes:
            show_finding(note)
        return
    ops: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for note in notes:
        ops["A miss on an extreme input." if note.extreme else note.message][note.op] = None
    for message, names in ops.items():
        listed = ", ".join(list(names)[:_FEW]) + (f" and {len(names) - _FEW} more" if len(names) > _FEW else "")
        say(f"NOTE {message} ({listed})", _STYLES[Verdict.NOTE])
    say("--notes shows each note in full.", "dim")


def _show_each_subject(report: Report) -> None:
    """Where a run has several, as one over a folder of solutions does."""
    subjects: dict[tuple[str, str], list[Result]] = collections.defaultdict(list)
    for result in report.results:
        subjects[result.subject, result.op].append(result)
    if len({subject for subject, _ in subjects}) == len(subjects) > 1:
        for (subject, op), results in subjects.items():
            own = Report(results, report.strict)
            say(f"{op} · {subject}: {own._headline()}", "green" if own.ok else "red")


def show(report: Report, notes_in_full: bool) -> None:
    for line in report._opening():
        say(line, "bold")
    for result in report.failures:
        show_finding(result)
    for result in report.results:
        if result.case == "sweep" and result.evidence:
            say(f"{result.op} · {result.quantity} · {result.dtype}: {result.evidence[-1].removeprefix('Swept: ')}")
    _show_notes([] if report.strict else report.notes, notes_in_full)
    show_briefly("KNOWN", report._known)
    for line in report._scope():
        say(line, "dim")
    _show_each_subject(report)
    table = Table("device", "dtype", box=None, pad_edge=False)
    for verdict in Verdict:
        table.add_column(str(verdict), justify="right")
    for place, counts in report._counts().items():
        cells = [Text(f"{counts[v]:,}", _STYLES[v] if counts[v] else "dim") for v in Verdict]
        table.add_row(*(Text(printable(name)) for name in place), *cells)
    _console().print(table)
