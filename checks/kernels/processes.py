"""A child process that cannot outlive its parent, and neither can the processes that it starts."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import types
from collections.abc import Callable
from typing import Any

_TIME_TO_DIE = 5  # seconds between a closed pipe and the exit status
# Its input ends when the parent closes it or dies, even by SIGKILL. It then kills the process group that it leads.
_GUARD = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


def _run(serve: Callable[[Any], None], pipe: Any, group: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if group is not None:
        try:
            os.setpgid(0, group)
        except OSError:  # the group has ended, so the parent has too
            return
        os.set_inheritable(pipe.fileno(), False)  # a grandchild that held it open would make a crash look like a hang
    serve(pipe)


class Child:
    """Runs `serve(pipe)` in a new interpreter. `self.pipe` is the other end."""

    def __init__(self, serve: Callable[[Any], None]) -> None:
        self._guard = None
        if os.name == "posix":
            self._guard = subprocess.Popen([sys.executable, "-I", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(serve, theirs, self._guard.pid if self._guard else None))
        # A new process would run the user's script again, unless that is hidden from it.
        script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        method = multiprocessing.get_start_method(allow_none=True)  # a start would settle it for the user's program
        try:
            self._process.start()
        finally:
            multiprocessing.set_start_method(method, force=True)
            sys.modules["__main__"] = script
        theirs.close()

    def kill(self) -> None:
        self._process.kill()
        if self._guard and self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.join()
        self.pipe.close()
        if self._guard:
            self._guard.communicate()

    def last_words(self) -> str:
        self._process.join(_TIME_TO_DIE)
        code = self._process.exitcode or 0
        if code >= 0:
            return f"The process exited with status {code}."
        names = {int(one): one.name for one in signal.Signals}
        return f"The process was killed by {names.get(-code, f'signal {-code}')}."
