"""Runs jobs in workers. After a crash or a hang, the job goes on from the next case."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from checks.cli.workers import Pool, Send, Task
from checks.job import OWN, Job
from checks.reproduce import reproducer
from checks.result import Result
from checks.runner import Runner
from checks.sweeps import driver

_MOST_CRASHES = 6  # in one job; each costs a new process
_POISON = (
    "cuda error",
    "cuda_error",
    "cudaerror",
    "illegal memory",
    "device-side assert",
    "[cuda]",
    "cudnn_status_exec",
)


def check(send: Send, job: Job, done: Sequence[str]) -> None:
    """The worker's side."""

    def announce(*where: str) -> None:
        send("running", where)

    uses_jax_gpu = job.framework.startswith((OWN, "jax")) or job.sweep or "giant" in job.only
    if not uses_jax_gpu:
        jax.config.update("jax_platforms", "cpu")  # a second GPU context in each worker would be wasted
    if job.sweep:
        devices = driver.every_device(job.devices[0], job.framework) if job.devices[0].isalpha() else job.devices
        results = (
            () if done else driver.run(dataclasses.replace(job, devices=devices), announce=announce).report.results
        )
    for result in results if job.sweep else Runner(job, announce).results(done):
        send("result", result)
        if result.kind == "raised" and any(sign in result.message.lower() for sign in _POISON):
            send("poisoned", None)  # every later CUDA call in this process would fail too
            return


@dataclasses.dataclass
class _Progress:
    job: Job
    at: tuple[str, str, str] | None = None
    done: list[str] = dataclasses.field(default_factory=list)
    crashes: int = 0


def run(pool: Pool, jobs: Sequence[Job]) -> Iterator[Result | None]:
    """Yields results as they come, and None for each finished job."""
    tasks = [Task(check, (job, ()), job.reference) for job in jobs]
    progress = {id(job): _Progress(job) for job in jobs}
    for task, kind, value in pool.run(tasks):
        state = progress[id(task.args[0])]
        if kind == "running":
            state.at = value
            if value[0] not in state.done:
                state.done.append(value[0])
        elif kind == "result":
            yield value
        elif kind == "finished":
            yield None
        elif kind in ("lost", "poisoned"):
            yield from _recover(pool, state, value)


def _recover(pool: Pool, state: _Progress, reason: str | None) -> Iterator[Result | None]:
    job = state.job
    case, quantity, device = state.at or ("", "value", job.devices[0])
    if reason is not None:
        kind = "hung" if reason.startswith("No answer") else "internal" if reason.startswith("refops") else "crashed"
        yield job.result(
            case, quantity, device, "error", kind=kind, message=reason, reproduce=reproducer(job, case or "random")
        )
    state.crashes += 1
    if state.at is None or state.crashes >= _MOST_CRASHES:
        message = "The subject kept taking its process down, so the remaining cases were not run."
        yield from (job.result("", "value", device, "unsupported", message=message), None)
        return
    state.at = None
    pool.waiting.appendleft(Task(check, (job, tuple(state.done))))
