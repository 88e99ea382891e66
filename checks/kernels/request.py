"""What a user asks of `verify`, and the jobs that it comes to."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role, name_of
from checks.core.case import EXAMPLE, PLAIN, Case
from checks.core.errors import UsageError
from checks.core.markers import OneOf
from checks.core.result import Result, Topic
from checks.core.words import Quantity
from checks.frameworks.numpy.function import NumpyFunction
from checks.frameworks.registry import adapter, framework_of, place_of
from checks.kernels import selection
from checks.kernels.binding import Binding, Given, bindings, example_of, is_number, names_of
from checks.kernels.job import Job
from checks.kernels.runner import Runner
from checks.kernels.session import Site, Work
from checks.report.report import Report
from checks.truth.reference import op_of
from refops.toolkit import is_array

READ_AS_JAX = (
    "The reference runs in JAX and in PyTorch, with other results. It was read as JAX, since the kernel agrees only "
    "with that. If PyTorch is meant, the kernel is wrong: write the reference with `torch.` functions to see how."
)


@dataclasses.dataclass(frozen=True)
class Request(Work):
    """`job` has all but the arguments. Each value of a `one_of`, and each dtype, makes a job of its own."""

    job: Job
    given: Given
    dtypes: Sequence[str] = ()

    @property
    def topic(self) -> Topic:
        return Topic(name_of(self.job.reference), self.job.framework, next(iter(self.dtypes), ""))

    def jobs(self) -> list[Job]:
        found = []
        for given, chosen in _choices(self.job.reference, self.given):
            job = dataclasses.replace(self._bound(given), chosen=chosen) if chosen else self._bound(given)
            found += [dataclasses.replace(job, dtype=name) for name in self.dtypes] or [job]
        return found

    def results(self, site: Site) -> Iterator[Result]:
        with self.job.adapter.attributes_kept(self.job.kernel), np.errstate(all="ignore"):
            jobs = self.jobs()
            gaps = [gap for job in jobs for gap in selection.gaps(job)]
            for job in jobs:
                yield from site.run(job)
            yield from gaps

    def _readings(self, given: Given) -> list[Job]:
        job = self.job
        found = bindings(job.callable(), job.reference, given, job.framework, job.devices[0])
        return [self._with(binding, given) for binding in found]

    def _with(self, binding: Binding, given: Given) -> Job:
        return dataclasses.replace(
            self.job,
            binding=binding,
            examples=binding.examples,
            wanted=() if self.job.is_a_solution else binding.wanted,
            dtype=None if binding.examples else "float32",
            kwargs=given.kwargs,
        )

    def _bound(self, given: Given) -> Job:
        """Python numbers become arrays only if they must, and the reference is read as JAX if only that fits."""
        has_numbers = any(map(is_number, given.args)) and not op_of(self.job.reference) and not given.kwargs
        try:
            jobs = self._readings(given)
        except UsageError:
            if has_numbers and (other := self._with_numbers_as_arrays(given)):
                return other
            raise
        if has_numbers and not _runs(jobs[0]) and (other := self._with_numbers_as_arrays(given)):
            return other
        if len(jobs) > 1 and not _passes(jobs[0]) and _passes(jobs[1]):
            return dataclasses.replace(jobs[1], remarks=(*jobs[1].remarks, READ_AS_JAX))
        return jobs[0]

    def _with_numbers_as_arrays(self, given: Given) -> Job | None:
        try:
            job = self._readings(dataclasses.replace(given, numbers_as_arrays=True))[-1]
            return job if _runs(job) else None
        except UsageError:
            return None


def _runs(job: Job) -> bool:
    """Whether the kernel takes its Python numbers. One that is handed a number for an array fails in these ways."""
    with job.function(job.devices[0]) as function:
        try:
            function.run(Case(EXAMPLE, job.examples), Quantity.VALUE)
        except (TypeError, AttributeError, IndexError):
            return False
        except Exception:  # the run itself will report it
            return True
    return True


def _passes(job: Job) -> bool:
    return Report(list(Runner(dataclasses.replace(job, only=(PLAIN,), skip=(), order=0)).results())).ok


def _choices(reference: Any, given: Given) -> Iterator[tuple[Given, dict[str, Any]]]:
    """Every combination of the values of its `one_of`s, and these values by name."""
    if not isinstance(given.kwargs, Mapping):
        raise UsageError(f"`kwargs` must be a dict of keywords, not {type(given.kwargs).__name__}.")
    call = Call.of(
        names_of(reference, len(given.args)),
        given.args,
        given.kwargs,
        lambda x: Role.DATA if isinstance(x, OneOf) else Role.SETTING,
    )
    if not call.arrays:
        yield given, {}
        return
    for values in itertools.product(*(leaf.value.values for leaf in call.arrays)):
        args, kwargs = call.rebuild(values)
        shown = [x if x is None or isinstance(x, int | float | str) else repr(x) for x in values]
        yield dataclasses.replace(given, args=args, kwargs=kwargs), dict(zip(call.names, shown, strict=True))


def _things(fn: Any, given: Given) -> list[Any]:
    """Its arrays and modules, and the first parameter of a PyTorch module."""
    things = [example_of(x) for x in jax.tree.leaves((given.args, given.kwargs))]
    for module in (*things, getattr(fn, "__self__", fn)):
        if hasattr(module, "named_parameters"):
            things += itertools.islice(module.parameters(), 1)
    return [x for x in things if is_array(x)]


def usual_device(fn: Callable[..., Any], given: Given, framework: str) -> str:
    return max(filter(None, map(place_of, _things(fn, given))), default=adapter(framework).device_kinds[0])


def usual_framework(fn: Callable[..., Any], given: Given) -> str:
    """A PyTorch module's is its own, whatever the examples are."""
    if framework_of(getattr(fn, "__self__", fn)) == "torch":
        return "torch"
    found = [name for name in map(framework_of, _things(fn, given)) if name]
    if set(found) != {"numpy"}:
        return next((name for name in found if name != "numpy"), "jax")

    def plain(x: Any) -> Any:
        return x.values[0] if isinstance(x, OneOf) else np.array(example_of(x)) if is_array(example_of(x)) else x

    try:  # JAX functions are often given NumPy arrays
        with NumpyFunction(fn, Call.of_arrays({}), "cpu") as function, function.scope():
            args, kwargs = jax.tree.map(plain, (given.args, given.kwargs))
            result = fn(*args, **kwargs)
    except Exception:
        return "numpy"
    return "jax" if any(framework_of(y) == "jax" for y in jax.tree.leaves(result)) else "numpy"
