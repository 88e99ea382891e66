"""`verify` and `assert_matches`."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.arguments import as_arrays, checked_order, checked_seed, parse_effort, several
from checks.core.call import Call
from checks.core.case import parse_cases
from checks.core.devices import parse_device
from checks.core.errors import UsageError
from checks.core.formats import is_floating_dtype, parse_dtype, parse_precision
from checks.core.result import Result
from checks.core.words import Quantity, Verdict
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import judging_device, start_jax_frugally
from checks.frameworks.numpy.function import NumpyFunction
from checks.frameworks.registry import adapter, framework_of, parse_framework, place_of
from checks.kernels import selection
from checks.kernels.closeness import HOST_LIMIT, shared
from checks.kernels.job import Job
from checks.kernels.progress import progress_line
from checks.kernels.runner import Runner
from checks.report.report import Report, require_ok
from refops.toolkit import is_array, to_numpy


def verify(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *example_args: Any,
    framework: str | None = None,
    device: Any = None,
    dtypes: Any = None,
    params: Mapping[str, Any] | None = None,
    shapes: Any = None,
    skip: Iterable[str] = (),
    cases: Iterable[str] = (),
    order: int = 1,
    strict: bool = False,
    precision: str | None = None,
    seed: int = 0,
    effort: str = "default",
) -> Report:
    """Check `fn` against `reference` on generated inputs, in value and gradient, and return a Report.

    Args:
      fn: the kernel. It receives arrays only, as many as it has positional parameters.
      reference: a refops op, or any JAX function if `example_args` are given.
      example_args: arrays that fix the rank, dtypes and framework. Sizes and values are varied from them.
      framework: jax, jax.eager, torch, torch.compile, numpy, cupy or tensorflow. Default: the examples', else jax.
      device: cpu or gpu, or a list to compare. A GPU is also compared with the CPU if `fn` runs there.
        Default: where the examples are, else the CPU (the GPU for CuPy).
      dtypes: one or several. Default: the examples', else float32.
      params: the reference's keyword parameters, such as {"axis": -1}. They are not passed to `fn`.
      shapes: the only shapes to use: the first argument's, one per argument, or a list of such sets.
      skip: case families that the kernel does not claim, such as "empty" or "strided".
      cases: run only these families or named cases.
      order: 0 for values, 1 for first derivatives too, 2 for second derivatives too.
      strict: count notes as failures.
      precision: "tf32", "float16" or "bfloat16", if the kernel is meant to work below its dtype's precision.
      seed: for the generated inputs.
      effort: "quick" tries three shapes, for kernels that compile or tune at each. "thorough" adds offsets and sizes
        above 2^31.
    """
    if not callable(fn):
        raise UsageError(
            f"The kernel must be a function, not {type(fn).__name__}. To judge a result, use assert_close."
        )
    start_jax_frugally()
    framework = _infer_framework(fn, example_args) if framework is None else parse_framework(framework)
    if device is None:
        device = max(filter(None, map(place_of, example_args)), default=adapter(framework).device_kinds[0])
    devices = tuple(dict.fromkeys(map(parse_device, several(device, "device"))))
    job = Job(
        kernel=fn,
        reference=reference,
        framework=framework,
        params=params or {},
        dtype=None if example_args else "float32",
        devices=devices,
        examples=as_arrays(_example(x, devices[0]) if is_array(x) else x for x in example_args),
        wanted=tuple(i for i, x in enumerate(example_args) if adapter(framework).wants_gradient(x)),
        shapes=shapes,
        only=parse_cases(cases),
        skip=parse_cases(skip, extra=["extreme"]),
        order=checked_order(order),
        precision=parse_precision(precision),
        seed=checked_seed(seed),
        effort=parse_effort(effort),
    )
    jobs = [job]
    if dtypes is not None:
        names = dict.fromkeys(map(parse_dtype, several(dtypes, "dtypes")))
        jobs = [dataclasses.replace(job, dtype=name) for name in names]
    with np.errstate(all="ignore"):
        gaps = [gap for job in jobs for gap in selection.gaps(job)]
        results, complete = _run(jobs)
    if not results:
        raise UsageError("No case is left to run. Check `cases` and `skip`.")
    return Report([*results, *gaps], strict, complete=complete)


def _example(x: Any, device: str) -> Any:
    """A large one stays on its device. Integers are read by the host, which infers their meaning."""
    if math.prod(x.shape) > HOST_LIMIT and is_floating_dtype(str(x.dtype).rpartition(".")[2]):
        return shared(x, Device(judging_device(device)))
    return to_numpy(x)


def _run(jobs: Sequence[Job]) -> tuple[list[Result], bool]:
    """The results, and whether they are all: after an error that kills a device, nothing more can run."""
    results: list[Result] = []
    for job in jobs:
        with progress_line(f"{job.topic.op}, {job.topic.dtype}") as progress:
            runner = Runner(job, progress=progress)
            results += runner.results()
        if runner.has_lost_a_device:
            return results, False
    return results, True


def assert_matches(fn: Callable[..., Any], reference: Callable[..., Any], *example_args: Any, **options: Any) -> Report:
    """Like `verify`, but raises AssertionError unless the report is ok. It warns if the kernel gave no gradient."""
    __tracebackhide__ = True
    report = require_ok(verify(fn, reference, *example_args, **options))
    gradients = [r for r in report.results if r.quantity == Quantity.GRAD]
    if gradients and all(r.verdict == Verdict.UNSUPPORTED for r in gradients):
        first = gradients[0]
        if adapter(first.subject).differentiable:
            remedy = "Pass order=0 if that is meant."
            warnings.warn(f"Only the values of {first.op} were checked: {first.message}\n{remedy}", stacklevel=2)
    return report


def _infer_framework(fn: Callable[..., Any], examples: Sequence[Any]) -> str:
    found = [name for name in map(framework_of, examples) if name]
    if set(found) != {"numpy"}:
        return next((name for name in found if name != "numpy"), "jax")
    try:  # JAX functions are often given NumPy arrays
        with NumpyFunction(fn, Call.of_arrays({}), "cpu") as function, function.scope():
            result = fn(*(np.array(x) for x in examples))
    except Exception:
        return "numpy"
    return "jax" if any(framework_of(y) == "jax" for y in jax.tree.leaves(result)) else "numpy"
