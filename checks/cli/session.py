"""Runs jobs in workers. After a crash or a hang, the job goes on from the next case."""

import dataclasses
from collections.abc import Iterator, Sequence

from checks.cli.workers import News, Pool, Send, Task
from checks.core.devices import is_gpu
from checks.core.result import Observation, Result
from checks.core.words import Quantity
from checks.frameworks.jax.devices import keep_jax_off_the_gpu
from checks.kernels.job import OWN, Job
from checks.kernels.reproduce import reported
from checks.kernels.runner import Runner
from checks.sweeps import driver

_MOST_CRASHES = 6  # in one job; each costs a new process


def check(send: Send, job: Job, done: Sequence[str]) -> None:
    """The worker's side."""

    def announce(*where: str) -> None:
        send(News.RUNNING, where)

    if not (job.framework.startswith((OWN, "jax")) or job.sweep or any(map(is_gpu, job.devices))):
        keep_jax_off_the_gpu()
    if job.sweep:
        if not done:
            _sweep(send, job, announce)
        return
    runner = Runner(job, announce)
    for result in runner.results(done):
        send(News.RESULT, result)
    if runner.has_lost_a_device:
        send(News.POISONED, None)


def _sweep(send: Send, job: Job, announce: Send) -> None:
    if job.devices[0].isalpha():
        job = dataclasses.replace(job, devices=driver.every_device(job.devices[0], job.adapter))
    swept = driver.run(job, announce=announce)
    for result in swept.report.results:
        send(News.RESULT, result)
    if swept.value is None and swept.failures:  # it raised, which may have cost the process its device
        send(News.POISONED, None)


@dataclasses.dataclass
class _Progress:
    job: Job
    at: tuple[str, Quantity, str] | None = None
    done: list[str] = dataclasses.field(default_factory=list)
    crashes: int = 0


def run(pool: Pool, jobs: Sequence[Job]) -> Iterator[Result | None]:
    """Yields results as they come, and None for each finished job."""
    tasks = [Task(check, (job, ()), job.reference) for job in jobs]
    progress = {id(job): _Progress(job) for job in jobs}
    for task, news, value in pool.run(tasks):
        state = progress[id(task.args[0])]
        if news is News.RUNNING:
            state.at = value
            if value[0] not in state.done:
                state.done.append(value[0])
        elif news is News.RESULT:
            yield value
        elif news is News.FINISHED:
            yield None
        elif news in (News.LOST, News.POISONED):
            yield from _recover(pool, state, value)


def _recover(pool: Pool, state: _Progress, seen: Observation | None) -> Iterator[Result | None]:
    job = state.job
    case, quantity, device = state.at or ("", Quantity.VALUE, job.devices[0])
    if seen is not None:
        yield reported(job, case, quantity, device, seen)
    state.crashes += 1
    if state.at is None or state.crashes >= _MOST_CRASHES:
        message = "The subject kept taking its process down, so the remaining cases were not run."
        yield reported(job, "", Quantity.VALUE, device, Observation.unsupported(message))
        yield None
        return
    state.at = None
    pool.waiting.appendleft(Task(check, (job, tuple(state.done))))
