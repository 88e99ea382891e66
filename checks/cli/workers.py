"""Worker processes. A subject that aborts or hangs takes down only its worker, which is replaced."""

import collections
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from checks.errors import UsageError

Send = Callable[..., None]


@dataclasses.dataclass(eq=False)
class Task:
    """`work(send, *args)` runs in a worker. Each `send(kind, value)` reaches the parent, and restarts the clock."""

    work: Callable[..., None]
    args: tuple[Any, ...]
    topic: object = None  # tasks on one topic share traced programs, so a worker keeps to its topic


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    try:
        while True:
            task = pipe.recv()
            pipe.send(("started", None))
            try:
                task.work(lambda *message: pipe.send(message), *task.args)
                pipe.send(("finished", None))
            except UsageError as error:
                pipe.send(("refused", str(error)))
            except Exception:
                pipe.send(("lost", f"refops itself failed:\n{traceback.format_exc(-3)}"))
    except (EOFError, OSError):
        os._exit(0)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()
        self.task: Task | None = None
        self.topic: object = None
        self.deadline = 0.0

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def last_words(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        return (
            f"The process was killed by {signal.Signals(-code).name}."
            if code < 0
            else f"The process exited with status {code}."
        )


class Pool:
    """Yields (task, kind, value). A task ends with the kind `finished`, or `lost` with the reason."""

    _SETUP = 600.0  # seconds for work that is not the subject's: importing, and computing the truth

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self._timeout = size, timeout
        self.waiting: collections.deque[Task] = collections.deque()
        self._workers: list[_Worker] = []

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *details: object) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.stop()

    def warm_up(self, count: int) -> None:
        self._workers += [_Worker() for _ in range(min(count, self.size) - len(self._workers))]

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, str, Any]]:
        self.waiting.extend(tasks)
        while busy := self._assign():
            patience = max(min(worker.deadline for worker in busy) - time.monotonic(), 0)
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], patience)
            for worker in busy:
                if worker.pipe in ready or (worker.deadline <= time.monotonic() and not worker.pipe.poll()):
                    yield self._hear(worker, worker.pipe in ready)

    def _assign(self) -> list[_Worker]:
        self.warm_up(len(self.waiting) + sum(worker.task is not None for worker in self._workers))
        for worker in self._workers:
            if worker.task is None and self.waiting:
                taken = [other.topic for other in self._workers if other is not worker]
                worker.task = min(self.waiting, key=lambda task: (task.topic != worker.topic) + (task.topic in taken))
                worker.topic, worker.deadline = worker.task.topic, time.monotonic() + self._SETUP
                self.waiting.remove(worker.task)
                try:
                    worker.pipe.send(worker.task)
                except OSError:
                    continue  # it has died; the next read says how
        return [worker for worker in self._workers if worker.task is not None]

    def _hear(self, worker: _Worker, spoke: bool) -> tuple[Task, str, Any]:
        task = worker.task
        assert task is not None
        try:
            kind, value = (
                worker.pipe.recv() if spoke else ("lost", f"No answer within {self._timeout:g} s (--timeout).")
            )
        except (EOFError, OSError):
            kind, value = "lost", worker.last_words()
        worker.deadline = time.monotonic() + (self._timeout if kind == "running" else max(self._SETUP, self._timeout))
        if kind == "refused":
            raise UsageError(value)
        if kind in ("lost", "poisoned"):
            worker.stop()
            self._workers.remove(worker)
        elif kind == "finished":
            worker.task = None
        return task, kind, value
