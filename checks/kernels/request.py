"""What a user asks of `verify`, and the jobs that it comes to."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role
from checks.core.markers import OneOf
from checks.core.result import Result
from checks.core.shelf import NOWHERE, Shelf
from checks.frameworks.jax.devices import first_place, in_mesh
from checks.frameworks.numpy.function import NumpyFunction
from checks.frameworks.registry import adapter, framework_of, place_of
from checks.kernels import selection
from checks.kernels.binding import Given, binding_of, example_of, names_of
from checks.kernels.job import Job
from checks.kernels.session import Site
from refops.toolkit import is_array


@dataclasses.dataclass(frozen=True)
class Request:
    """`job` has all but the arguments. Each value of a `one_of`, and each dtype, makes a job of its own."""

    job: Job
    given: Given
    dtypes: Sequence[str] = ()
    shelf: Shelf = NOWHERE  # for this reference and these arguments

    def jobs(self) -> list[Job]:
        found = []
        for number, (given, chosen) in enumerate(choices(self.job.reference, self.given)):
            job = dataclasses.replace(self._bound(given, self.shelf.part(number)), chosen=chosen)
            found += [dataclasses.replace(job, dtype=name) for name in self.dtypes] or [job]
        return found

    def results(self, site: Site) -> Generator[Result, None, None]:
        with self.job.adapter.bound_class(self.job.kernel, {}).attributes_kept(), np.errstate(all="ignore"):
            jobs = self.jobs()
            with in_mesh(None):  # each job has the caller's mesh, for its kernel alone
                gaps = [gap for job in jobs for gap in selection.gaps(job)]
                for job in jobs:
                    yield from site.run(job)
            yield from gaps

    def _bound(self, given: Given, shelf: Shelf) -> Job:
        job = self.job
        binding = binding_of(job.callable(), job.reference, given, job.framework, job.devices[0], shelf)
        gaps = [f"Not checked: the gradient of {name}. The reference has none." for name in binding.constants]
        return dataclasses.replace(
            self.job,
            binding=binding,
            examples=binding.examples,
            wanted=() if self.job.is_a_solution else binding.wanted,
            dtype=None if binding.examples else "float32",
            kwargs=given.kwargs,
            remarks=(*self.job.remarks, *(gaps if self.job.order else ())),
        )


def choices(reference: Any, given: Given) -> Iterator[tuple[Given, dict[str, Any]]]:
    """Every combination of the values of its `one_of`s, and these values by name."""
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


def usual_device(fn: Callable[..., Any] | None, given: Given, framework: str) -> str:
    places = filter(None, map(place_of, _things(fn, given)))
    return max(map(first_place, places), default=adapter(framework).device_kinds[0])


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
