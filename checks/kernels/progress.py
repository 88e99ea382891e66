"""What a terminal or a notebook shows during a run: how far it is, and each finding as soon as it is found."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from checks.core.case import EXAMPLE
from checks.core.result import Result
from checks.core.text import printable
from checks.report.findings import is_news
from checks.report.opening import on_the_examples

_PATIENCE = 1.0  # seconds before anything is shown
_PAUSE = 0.2  # between updates, which a notebook has to send
_WIDTH = 78
_WIPE = f"\r{'':<{_WIDTH}}\r"


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


@contextlib.contextmanager
def progress_line(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Gives a function of the cases done, their total and the name of the next. The line is wiped at the end."""
    is_watched, due, was_shown = _is_watched(), time.monotonic() + _PATIENCE, False

    def show(done: int, total: int, name: str) -> None:
        nonlocal due, was_shown
        if is_watched and time.monotonic() >= due:
            due, was_shown = time.monotonic() + _PAUSE, True
            line = printable(f"{title}: case {done + 1} of {total}, {name}")[:_WIDTH]
            print(f"\r{line:<{_WIDTH}}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if was_shown:
            print(_WIPE, end="", file=sys.stderr, flush=True)


def shown_as_found(results: Iterable[Result]) -> Iterator[Result]:
    """Passes them on. A line is printed for the verdict on the examples, and for each new finding."""
    is_watched, faults, examples = _is_watched(), list[Result](), list[Result]()
    for result in results:
        if is_watched and result.case == EXAMPLE:
            examples.append(result)
        elif examples and result.case:
            _say(on_the_examples(examples))
            examples.clear()
        if is_watched and result._is_fault and is_news(result, faults):
            faults.append(result)
            _say([f"{result.verdict.upper()} {result._title}: {next(iter(result._details), '')}"])
        yield result


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(_WIPE + printable(line), file=sys.stderr, flush=True)
