"""Runs work here, or in workers. After a crash or a hang in a worker, the work goes on from the next case."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from checks.core.result import ABANDONED, REMARK, Observation, Result, Topic
from checks.core.spec import Shapes
from checks.core.words import Quantity, Verdict
from checks.kernels.job import Job
from checks.kernels.progress import progress_line
from checks.kernels.reproduce import reproducer, with_configs
from checks.kernels.runner import Runner
from checks.kernels.subject import Announce, shapes_line
from checks.kernels.workers import News, Pool, Send, Task


class DeviceLost(Exception):
    """Every later CUDA call in this process would fail."""


class Site:
    """Where jobs run: this process."""

    is_spent = False  # the work has left something behind that could change the verdict on other work

    def run(self, job: Job, if_lost: Result | None = None) -> Iterator[Result]:
        """Raises DeviceLost after the result that says why. `if_lost` stands for a crash that is no fault."""
        with progress_line(f"{job.topic.op}, {job.topic.dtype}") as progress:
            yield from self._results(Runner(job, progress=progress), ())

    def _results(self, runner: Runner, done: Sequence[str]) -> Iterator[Result]:
        yield from runner.results(done)
        if runner.has_lost_a_device:
            self.is_spent = True
            raise DeviceLost


@contextlib.contextmanager
def loading(send: Send, address: str) -> Iterator[None]:
    """In a worker: the user's code has as long to load as it has for one call."""
    send(News.LOADING, address)
    yield
    send(News.LOADED, None)


class WorkerSite(Site):
    """A worker. Before each call of the kernel, it sends the result that a crash would be."""

    def __init__(self, send: Send, done: Collection[tuple[int, str]]) -> None:
        self.send, self.done, self._number = send, done, 0

    def announcer(self, job: Job, if_lost: Result | None = None) -> Announce:
        number, line_for = self._number, functools.cache(functools.partial(reproducer, job))
        self._number += 1

        def announce(
            case: str, quantity: Quantity, device: str, shapes: Shapes = (), configs: Mapping[str, str] | None = None
        ) -> None:
            seen = Observation(Verdict.ERROR)
            if shapes:
                names = job.call.names
                sizes = job.suite.spec.sizes_or_axes(names, job.suite.abstract(shapes))
                seen = seen.but(evidence=(shapes_line(names, shapes),), sizes=sizes)
            lost = if_lost or with_configs(
                job, job.topic.result(case, quantity, device, seen, line_for(case)), configs or {}
            )
            self.send(News.RUNNING, ((number, case), lost))

        return announce

    def run(self, job: Job, if_lost: Result | None = None) -> Iterator[Result]:
        done = [case for number, case in self.done if number == self._number]
        return self._results(Runner(job, self.announcer(job, if_lost)), done)


class Work(abc.ABC):
    """It is sent to a worker, where it loads whatever it needs."""

    most_crashes = 6  # each costs a new process
    limit = math.inf  # seconds for all of it
    is_alone = False  # its worker does no work of another family afterwards

    @property
    def is_short(self) -> bool:
        """Such pieces come last, so that all workers end at about the same time."""
        return False

    @property
    @abc.abstractmethod
    def topic(self) -> Topic:
        """As far as it is known without loading anything."""

    @property
    def family(self) -> object:
        """Pieces of one family share what they prepare, so they go to one worker."""
        return self.topic.op

    @abc.abstractmethod
    def results(self, site: Any) -> Iterator[Result]: ...

    def lost(self, seen: Observation) -> Result:
        """For a worker that ended before it called the kernel."""
        return self.topic.result("", Quantity.VALUE, "", seen)


def _check(send: Send, work: Work, done: Collection[tuple[int, str]]) -> bool:
    """The worker's side."""
    site = WorkerSite(send, done)
    try:
        for result in work.results(site):
            send(News.RESULT, result)
    except DeviceLost:
        send(News.POISONED, None)
    return site.is_spent


@dataclasses.dataclass
class _Progress:
    work: Work
    if_lost: Result | None = None
    done: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    crashes: int = 0

    def task(self) -> Task:
        work = self.work
        return Task(_check, (work, frozenset(self.done)), work.family, work.limit, work.is_alone)


def run(pool: Pool, works: Sequence[Work]) -> Iterator[Result | None]:
    """Yields results as they come, and None for each piece of work that has ended."""
    progress = {id(work): _Progress(work) for work in works}
    for task, news, value in pool.run([state.task() for state in progress.values()]):
        state = progress[id(task.args[0])]
        if news is News.RUNNING:
            state.done.add(value[0])
            state.if_lost = value[1]
        elif news is News.RESULT:
            yield value
        elif news is News.FINISHED:
            yield None
        elif news in (News.LOST, News.POISONED):
            yield from _recover(pool, state, value)


def _recover(pool: Pool, state: _Progress, seen: Observation | None) -> Iterator[Result | None]:
    last = state.if_lost
    if last and last.symptom == REMARK:
        yield from [last, None] if seen else [None]
        return
    if seen:
        yield dataclasses.replace(last, kind=seen.kind, message=seen.message) if last else state.work.lost(seen)
    state.crashes += 1
    if last is None or state.crashes >= state.work.most_crashes:
        gap = Observation.unsupported("The subject took its process down, so the remaining cases were not run.")
        gap = gap.but(symptom=ABANDONED)
        like = last or state.work.lost(gap)
        yield Topic(like.op, like.subject, like.dtype, like.params, like.kernel).result(
            "", Quantity.VALUE, like.device, gap
        )
        yield None
        return
    state.if_lost = None
    pool.waiting.appendleft(state.task())
