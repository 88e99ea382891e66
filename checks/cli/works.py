"""The command's work on an op or on a reference of the user's, in the form in which it goes to a worker."""

import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from checks.core.devices import is_gpu
from checks.core.errors import UsageError, describe
from checks.core.result import Observation, Result, Topic
from checks.core.words import Quantity
from checks.frameworks.jax.devices import keep_jax_off_the_gpu
from checks.kernels.binding import Given
from checks.kernels.job import OWN, Job
from checks.kernels.loading import load
from checks.kernels.reproduce import reported
from checks.kernels.request import Request
from checks.kernels.session import DeviceLost, Work, WorkerSite, loading
from checks.kernels.workers import Send
from checks.sweeps import driver

# Tracing makes millions of small objects. At Python's usual pace, the collector would take a tenth of the time.
# A user's kernel keeps that pace, since its cycles may hold large arrays.
_OBJECTS_PER_COLLECTION = 20_000


@dataclasses.dataclass(frozen=True)
class OnAnOp(Work):
    job: Job

    @property
    def topic(self) -> Topic:
        return self.job.topic

    @property
    def is_short(self) -> bool:
        return self.job.truth.spec.elementwise

    def lost(self, seen: Observation) -> Result:
        return reported(self.job, "", Quantity.VALUE, self.job.devices[0], seen)

    def results(self, site: WorkerSite) -> Iterator[Result]:
        job = self.job
        if not (job.framework.startswith((OWN, "jax")) or job.sweep or any(map(is_gpu, job.devices))):
            keep_jax_off_the_gpu()
        if job.kernel is not None:
            loaded(site.send, str(job.kernel))
        elif job.framework == OWN:
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
        if not job.sweep:
            yield from site.run(job)
        elif not site.done:
            yield from _swept(job, site)


def _swept(job: Job, site: WorkerSite) -> Iterator[Result]:
    if job.devices[0].isalpha():
        job = dataclasses.replace(job, devices=driver.every_device(job.devices[0], job.adapter))
    swept = driver.run(job, announce=site.announcer(job))
    yield from swept.report.results
    if swept.value is None and swept.failures:  # it raised, which may have cost the process its device
        raise DeviceLost


@dataclasses.dataclass(frozen=True)
class OnExamples(Work):
    """`job` names its kernel, and a reference that is no op, by their addresses."""

    job: Job
    examples: str
    dtypes: tuple[str, ...]

    @property
    def topic(self) -> Topic:
        return Topic(str(self.job.reference).rpartition(":")[2], str(self.job.kernel), next(iter(self.dtypes), ""))

    def results(self, site: WorkerSite) -> Iterator[Result]:
        job, reference = self.job, str(self.job.reference)
        given = dataclasses.replace(given_by(site.send, self.examples), params=job.params)
        job = dataclasses.replace(job, kernel=loaded(site.send, str(job.kernel)), title=self.topic)
        if ":" in reference:
            job = dataclasses.replace(job, reference=loaded(site.send, reference))
        return Request(job, given, self.dtypes).results(site)


def loaded(send: Send, address: str) -> Callable[..., Any]:
    with loading(send, address):
        return load(address)


def given_by(send: Send, address: str) -> Given:
    """What the function returns: a tuple or list of arguments, a dict of keywords, or one argument."""
    make = loaded(send, address)
    try:
        with loading(send, address):
            made: Any = make()
    except Exception as error:
        raise UsageError(
            f"--examples {address} raises {describe(error)}\nIt must take no argument, and return the kernel's."
        ) from error
    if made is None:
        raise UsageError(f"--examples {address} returns nothing. It must return the kernel's arguments.")
    if isinstance(made, Mapping):
        return Given(args=(), kwargs=made)
    return Given(args=made if isinstance(made, list | tuple) else (made,))
