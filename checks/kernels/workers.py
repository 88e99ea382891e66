"""Worker processes. A subject that aborts or hangs takes down only its worker, which is replaced."""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import gc
import math
import multiprocessing.connection
import os
import platform
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from checks.core.errors import UsageError
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.kernels.processes import Child

Send = Callable[..., None]
USUAL_TIMEOUT = 120.0  # seconds for one call of the subject
_SETUP = 600.0  # seconds for work that is not the subject's: starting a worker, and computing the truth


class News(enum.Enum):
    """What a worker says, and what comes with it."""

    STARTED = enum.auto()
    LOADING = enum.auto()  # the address of the user's code that is about to be imported or called
    LOADED = enum.auto()
    RUNNING = enum.auto()  # the case that the subject is about to run, and the result that a crash would be
    RESULT = enum.auto()
    FINISHED = enum.auto()  # whether it is spent
    REFUSED = enum.auto()  # the message of a UsageError
    LOST = enum.auto()  # an Observation of how the worker ended
    POISONED = enum.auto()  # every later CUDA call in its process would fail


def _lost(kind: Kind, message: str) -> tuple[News, Observation]:
    return News.LOST, Observation(Verdict.ERROR, kind, message)


@dataclasses.dataclass(eq=False)
class Task:
    """`work(send, *args)` runs in a worker. Each `send(news, value)` reaches the parent, and restarts the clock.

    It returns True if its worker is not fit for another task.
    """

    work: Callable[..., bool | None]
    args: tuple[Any, ...]
    topic: object = None  # tasks on one topic share traced programs, so a worker keeps to its topic
    limit: float = math.inf  # seconds for all of it. If there is one, single calls have none of their own.
    is_alone: bool = False  # its worker ends with the last task on its topic


def _release_memory() -> None:
    """JAX keeps every program that it has traced, and glibc keeps what the compiler's threads have freed."""
    jax.clear_caches()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _serve(pipe: Any) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    gc.freeze()  # what has been imported stays, and the collector would go through it again and again
    topic = None
    try:
        while True:
            task = pipe.recv()
            if topic not in (None, task.topic):
                _release_memory()
            topic = task.topic
            pipe.send((News.STARTED, None))
            try:
                is_spent = task.work(lambda *message: pipe.send(message), *task.args)
                pipe.send((News.FINISHED, is_spent))
            except UsageError as error:
                pipe.send((News.REFUSED, str(error)))
            except Exception:
                pipe.send(_lost(Kind.INTERNAL, f"refops itself failed:\n{traceback.format_exc(-3)}"))
    except (EOFError, OSError):
        os._exit(0)


class _Worker(Child):
    def __init__(self) -> None:
        super().__init__(_serve)
        self.task: Task | None = None
        self.topic: object = None
        self.keeps_to_its_topic = False
        self.deadline, self.if_late = 0.0, ""

    def allow(self, seconds: float, what: str, setting: str = "") -> None:
        self.deadline, self.if_late = time.monotonic() + seconds, f"{what} within {seconds:g} s{setting}."


class Pool:
    """Yields (task, news, value). A task ends as finished, lost or poisoned."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self._timeout = size, timeout
        self.waiting: collections.deque[Task] = collections.deque()
        self._workers: list[_Worker] = []

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends its workers, and forgets its tasks."""
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.stop()
        self._workers.clear()
        self.waiting.clear()

    def warm_up(self, count: int) -> None:
        self._workers += [_Worker() for _ in range(min(count, self.size) - len(self._workers))]

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, News, Any]]:
        self.waiting.extend(tasks)
        while busy := self._assign():
            patience = max(min(worker.deadline for worker in busy) - time.monotonic(), 0)
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], patience)
            for worker in busy:
                is_late = worker.deadline <= time.monotonic()
                if is_late and worker.task and (worker.task.limit < math.inf or not worker.pipe.poll()):
                    yield self._hear(worker, spoke=False)
                elif worker.pipe in ready:
                    yield self._hear(worker, spoke=True)

    def _assign(self) -> list[_Worker]:
        """Returns the workers that are then busy."""
        for worker in [own for own in self._workers if own.task is None]:
            if task := next((task for task in self.waiting if task.topic == worker.topic), None):
                self._give(worker, task)
            elif worker.keeps_to_its_topic:
                self._dismiss(worker)
        self.warm_up(len(self.waiting) + sum(worker.task is not None for worker in self._workers))
        for worker in self._workers:
            if worker.task is None and self.waiting:
                taken = [other.topic for other in self._workers]
                self._give(worker, next((task for task in self.waiting if task.topic not in taken), self.waiting[0]))
        return [worker for worker in self._workers if worker.task is not None]

    def _give(self, worker: _Worker, task: Task) -> None:
        worker.task, worker.topic, worker.keeps_to_its_topic = task, task.topic, task.is_alone
        worker.allow(_SETUP, "A worker did not start")
        self.waiting.remove(task)
        with contextlib.suppress(OSError):  # it has died; the next read says how
            worker.pipe.send(task)

    def _hear(self, worker: _Worker, spoke: bool) -> tuple[Task, News, Any]:
        task = worker.task
        assert task is not None
        try:
            news, value = worker.pipe.recv() if spoke else _lost(Kind.HUNG, worker.if_late)
        except (EOFError, OSError):
            news, value = _lost(Kind.CRASHED, worker.last_words())
        if task.limit < math.inf:
            if news is News.STARTED:
                worker.allow(task.limit, "It did not end", " (--timeout)")
        elif news is News.LOADING:
            worker.allow(self._timeout, f"{value} did not load", " (--timeout)")
        elif news is News.RUNNING:
            worker.allow(self._timeout, "No answer", " (--timeout, or `isolate=`)")
        else:
            worker.allow(max(_SETUP, self._timeout), "No answer", " (--timeout, or `isolate=`)")
        if news is News.REFUSED:
            raise UsageError(value)
        if news in (News.LOST, News.POISONED) or (news is News.FINISHED and value):
            self._dismiss(worker)
        elif news is News.FINISHED:
            worker.task = None
        return task, news, value

    def _dismiss(self, worker: _Worker) -> None:
        worker.stop()
        self._workers.remove(worker)
