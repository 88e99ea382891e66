"""One line that says how far a run is, in a terminal or a notebook."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from checks.core.text import printable

_PATIENCE = 1.0  # seconds before anything is shown
_PAUSE = 0.2  # between updates, which a notebook has to send
_WIDTH = 78


@contextlib.contextmanager
def progress_line(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Gives a function of the cases done, their total and the name of the next. The line is wiped at the end."""
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    due, was_shown = time.monotonic() + _PATIENCE, False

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
            print(f"\r{'':<{_WIDTH}}\r", end="", file=sys.stderr, flush=True)
