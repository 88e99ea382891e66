"""`prepare`, and the gate that it gives: one reference with its cases and truths, for any number of kernels."""

import contextlib
import dataclasses
import functools
import numbers
import threading
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from checks.core.arguments import checked_order, checked_seed, deadline_after, parse_configs, parse_effort, several
from checks.core.call import name_of
from checks.core.case import parse_cases
from checks.core.devices import GIB, parse_device
from checks.core.errors import UsageError, needing_a_live_device
from checks.core.formats import parse_dtype, parse_precision
from checks.core.result import FATAL, REMARK, Observation, Result, Topic
from checks.core.words import Quantity
from checks.frameworks.jax.devices import mesh_in_force, require_alive, start_jax_frugally
from checks.frameworks.jax.shards import sharding_of
from checks.frameworks.registry import parse_framework
from checks.kernels import closeness
from checks.kernels.binding import Given, example_of, require_usable, with_copies
from checks.kernels.isolation import WarmWorker, sealed, unsealed
from checks.kernels.job import Job
from checks.kernels.progress import shown_as_found
from checks.kernels.reproduce import names_in_the_caller
from checks.kernels.request import Request, choices, usual_device, usual_framework
from checks.kernels.selection import NO_SUCH_FAMILY
from checks.kernels.session import DeviceLost, Site, Work
from checks.kernels.store import Store, usual_limit
from checks.report.report import Report, any_abandoned, require_ok
from checks.truth.reading import as_an_op

_INTERRUPTED = "Interrupted, so the remaining cases were not run."
_MOST_GIB = 2**14  # no machine has so much, so a larger `memory` was meant as bytes
_RECEIVED = 2  # gates from other processes that stay prepared in this one


def prepare(
    reference: Callable[..., Any],
    *example_args: Any,
    memory: float | None = None,
    framework: str | None = None,
    device: Any = None,
    dtypes: Any = None,
    params: Mapping[str, Any] | None = None,
    shapes: Any = None,
    skip: Iterable[str] = (),
    cases: Iterable[str] = (),
    order: int = 1,
    strict: bool = False,
    precision: str | float | None = None,
    seed: int = 0,
    effort: str = "default",
    kwargs: Mapping[str, Any] | None = None,
    writes: Any = (),
    sizes: Mapping[str, Any] | None = None,
    canonical: Callable[[Any], Any] | None = None,
    isolate: bool | float = False,
    budget: float | None = None,
    configs: Any = None,
) -> "Gate":
    """Return a Gate that holds any number of kernels to `reference`, and makes each case and truth only once.

    `gate(kernel)` gives the Report that `verify` would, and `gate.check(result)` judges a result on the examples.

    Args:
      memory: the GiB that the gate may keep, on the device and the host together. What does not fit is made again for
        each kernel. Default: a quarter of the device's free memory, and at most a quarter of the host's memory.

    The other arguments are those of `verify`. A `budget` counts for each kernel.
    """
    deadline_after(budget)  # says what is wrong with it
    if canonical is not None and not callable(canonical):
        raise UsageError(f"`canonical` must be a function of a result, not {type(canonical).__name__}.")
    if isolate and (not isinstance(isolate, int | float) or isolate < 0):
        raise UsageError(f"`isolate` is True, or the seconds that one call may take, not {isolate!r}.")
    if memory is not None and not (isinstance(memory, numbers.Real) and 0 <= memory <= _MOST_GIB):
        raise UsageError(f"`memory` is a number of GiB, such as 8 or 0.5, not {memory!r}.")
    start_jax_frugally()
    reference, params = as_an_op(reference, params)
    given = Given(args=example_args, kwargs=kwargs or {}, params=params or {}, canonical=canonical)
    require_usable(reference, given)
    job = Job(
        reference=reference,
        framework="" if framework is None else parse_framework(framework),
        devices=() if device is None else tuple(dict.fromkeys(map(parse_device, several(device, "device")))),
        shapes=shapes,
        only=parse_cases(cases),
        skip=parse_cases(skip, extra=["extreme"]),
        order=checked_order(order),
        precision=parse_precision(precision),
        seed=checked_seed(seed),
        effort=parse_effort(effort),
        writes=() if writes in (None, (), []) else tuple(several(writes, "writes")),
        sizes=sizes,
        configs=parse_configs(configs),
    )
    names = [] if dtypes is None else list(dict.fromkeys(map(parse_dtype, several(dtypes, "dtypes"))))
    return Gate(_Terms(job, given if memory == 0 else with_copies(given), names, strict, isolate, budget, memory))


@dataclasses.dataclass(frozen=True)
class _Terms:
    """All that `prepare` was told. The job has no kernel, and a framework and devices only if these were named."""

    job: Job
    given: Given
    dtypes: Sequence[str]
    strict: bool
    isolate: bool | float
    budget: float | None
    memory: float | None
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)  # tells equal gates apart in another process


class Gate:
    """A reference with its cases, truths and tolerances. `prepare` makes one.

    Each of these is made when the first kernel needs it. A gate can be pickled: the other process then makes its own,
    once, however often it gets the gate.
    """

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms
        if terms.memory is None:
            devices = terms.job.devices or [usual_device(None, terms.given, terms.job.framework or "jax")]
            self._store = Store(usual_limit(devices[0]))
        else:
            self._store = Store(terms.memory * GIB)
        self._worker = WarmWorker(None if terms.isolate is True else terms.isolate)
        self._one_at_a_time = threading.RLock()

    @property
    def memory(self) -> float:
        """The GiB that it may keep."""
        return self._store.limit / GIB

    @property
    def kept(self) -> float:
        """The GiB that it keeps in this process."""
        return self._store.size / GIB

    def __repr__(self) -> str:
        return f"<Gate for {name_of(self._terms.job.reference)}: keeps {self.kept:.2f} of {self.memory:.2f} GiB>"

    def __call__(self, kernel: Callable[..., Any]) -> Report:
        """Check a kernel as `verify` does, and return the Report. Ctrl-C is passed on, so that it ends a loop."""
        return unless_interrupted(self._report_on(kernel))

    def _report_on(self, kernel: Callable[..., Any]) -> Report:
        if not callable(kernel):
            raise UsageError(
                f"The kernel must be a function, not {type(kernel).__name__}. "
                "To judge a result, use assert_close or a gate's `check`."
            )
        with self._one_at_a_time:
            job = self._job_for(kernel)
            found = self._in_the_worker(job) if self._terms.isolate else self._results(job, Site())
            report = _collected(found, self._terms.strict)
        has_a_case = any(result.case or result.symptom not in (REMARK, NO_SUCH_FAMILY) for result in report.results)
        if report.complete and not has_a_case:
            raise UsageError("No case is left to run. Check `cases` and `skip`.")
        return report

    def check(self, result: Any) -> None:
        """Raise AssertionError unless `result` is the reference's value on the examples, to within rounding."""
        __tracebackhide__ = True
        outputs = closeness.outputs_of(result, self._given_once)
        if not outputs:
            raise UsageError(f"`check` takes the arrays that a kernel has returned, not {type(result).__name__}.")
        with self._one_at_a_time, needing_a_live_device():
            report = self._judged(outputs)
            if not report.ok and self._store.drop_if_damaged():
                report = self._judged(outputs)
        require_ok(report)

    def close(self) -> None:
        """Give its memory back, and end its worker. If it is used again, it prepares anew."""
        with self._one_at_a_time:
            self._worker.stop()
            self._store.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._sealed,)

    @functools.cached_property
    def _sealed(self) -> bytes:
        return sealed(self._terms)

    @functools.cached_property
    def _given_once(self) -> Given:
        """The one call that `check` is about."""
        (given, _), *others = choices(self._terms.job.reference, self._terms.given)
        if others or not (given.args or given.kwargs):
            raise UsageError("`check` judges the result of one call. Give `prepare` its arguments, with no `one_of`.")
        return given

    def _judged(self, outputs: Sequence[Any]) -> Report:
        job = self._terms.job
        binding = closeness.binding_for(outputs[0], job.reference, self._given_once, self._store.part(0))
        return Report(closeness.judged(outputs, binding, job.precision, is_measured=False), self._terms.strict)

    def _job_for(self, kernel: Callable[..., Any]) -> Job:
        job, given = self._terms.job, self._terms.given
        deadline = deadline_after(self._terms.budget)
        framework = job.framework or usual_framework(kernel, given)
        devices = job.devices or (usual_device(kernel, given, framework),)
        return dataclasses.replace(job, kernel=kernel, framework=framework, devices=devices, deadline=deadline)

    def _results(self, job: Job, site: Site) -> Generator[Result, None, None]:
        for device in job.devices:
            require_alive(device)
        self._store.drop_if_damaged()
        return Request(job, self._terms.given, self._terms.dtypes, self._store).results(site)

    def _in_the_worker(self, job: Job) -> Generator[Result, None, None]:
        terms = self._terms
        examples = map(example_of, jax.tree.leaves((terms.given.args, terms.given.kwargs)))
        if mesh_in_force() is not None or any(map(sharding_of, examples)):
            raise UsageError(
                "A mesh cannot be sent to another process, so the kernel would run there without it. Leave out "
                "`isolate`, or pass plain examples and make the mesh inside the kernel."
            )
        topic = Topic(name_of(job.reference), job.framework, next(iter(terms.dtypes), ""))
        opening = *names_in_the_caller(job), f"isolate={terms.isolate}"
        job = dataclasses.replace(job, reference="", opening=opening)  # the gate brings the reference
        return self._worker.results(_Isolated(self._sealed, sealed(job), topic))


@functools.lru_cache(maxsize=_RECEIVED)
def _received(terms: bytes) -> Gate:
    start_jax_frugally()
    return Gate(unsealed(terms))


@dataclasses.dataclass(frozen=True)
class _Isolated(Work):
    """One kernel for a gate, on its way to the worker."""

    gate: bytes
    job: bytes
    known_topic: Topic

    @property
    def topic(self) -> Topic:
        return self.known_topic

    def results(self, site: Site) -> Iterator[Result]:
        gate = _received(self.gate)
        return gate._results(dataclasses.replace(unsealed(self.job), reference=gate._terms.job.reference), site)


def unless_interrupted(report: Report) -> Report:
    """Raises KeyboardInterrupt, with the findings so far."""
    if report.results and report.results[-1].message == _INTERRUPTED:
        raise KeyboardInterrupt(str(report))
    return report


def _collected(found: Generator[Result, None, None], strict: bool) -> Report:
    """Whatever ends the run, the findings before it are not lost."""
    results: list[Result] = []
    try:
        with contextlib.closing(found):
            for result in shown_as_found(found):
                results.append(result)
    except DeviceLost:
        return Report(results, strict, complete=False)
    except KeyboardInterrupt:
        like = results[0] if results else Topic("", "", "")
        stop = Topic(like.op, like.subject, like.dtype).result("", Quantity.VALUE, "", Observation.remark(_INTERRUPTED))
        return Report([*results, stop], strict, complete=False)
    except Exception as error:
        if any(result.symptom == FATAL for result in results):  # whatever touches that device now fails
            return Report(results, strict, complete=False)
        if any(result._is_fault for result in results):
            error.add_note(f"Until then:\n{Report(results, strict, complete=False)}")
        raise
    return Report(results, strict, complete=not any_abandoned(results))
