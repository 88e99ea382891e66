"""Holding a kernel to a reference."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from checks.cases.case import parse_cases
from checks.derivatives import QUANTITIES
from checks.devices import parse_device, start_jax_frugally
from checks.dtypes import is_floating, parse_dtype, parse_precision
from checks.errors import UsageError
from checks.job import Job
from checks.report import Report
from checks.runner import Runner
from checks.subjects import adapter, framework_of, parse_framework, place_of
from refops._oracle import is_array, to_numpy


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
    """
    if not callable(fn):
        raise UsageError(
            f"The kernel must be a function, not {type(fn).__name__}. To judge a result, use assert_close."
        )
    start_jax_frugally()
    examples = host_arrays(example_args)
    framework = parse_framework(framework) if framework is not None else _infer_framework(fn, example_args)
    if device is None:
        device = max(filter(None, map(place_of, example_args)), default=adapter(framework).kinds[0])
    wants = [bool(getattr(x, "requires_grad", False)) for x in example_args]
    job = Job(
        kernel=fn,
        reference=reference,
        framework=framework,
        params=params or {},
        devices=tuple(dict.fromkeys(map(parse_device, several(device, "device")))),
        examples=examples,
        fixed=tuple(i for i, wanted in enumerate(wants) if any(wants) and not wanted),
        shapes=shapes,
        only=parse_cases(cases),
        skip=parse_cases(skip, extra=["extreme"]),
        order=checked_order(order),
        precision=parse_precision(precision),
        seed=checked_seed(seed),
    )
    default = [None if examples else "float32"]
    names = default if dtypes is None else list(dict.fromkeys(map(parse_dtype, several(dtypes, "dtypes"))))
    results = [result for name in names for result in Runner(dataclasses.replace(job, dtype=name)).results()]
    if not results:
        raise UsageError("No case is left to run. Check `cases` and `skip`.")
    return Report(results, strict)


def assert_matches(fn: Callable[..., Any], reference: Callable[..., Any], *example_args: Any, **options: Any) -> Report:
    """Like `verify`, but raises AssertionError unless the report is ok."""
    __tracebackhide__ = True
    return demand(verify(fn, reference, *example_args, **options))


def demand(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(str(report))
    return report


def several(given: Any, name: str) -> list[Any]:
    given = given.split(",") if isinstance(given, str) else given
    items = list(given) if isinstance(given, list | tuple | set) else [given]
    if not items:
        raise UsageError(f"`{name}` is empty, so nothing would be checked.")
    return items


def checked_order(order: int) -> int:
    if order not in QUANTITIES:
        raise UsageError(f"The order must be 0 (values), 1 or 2, not {order!r}.")
    return order


def checked_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"The seed must be a whole number, 0 or above, not {seed!r}.")
    return int(seed)


def host_arrays(given: Iterable[Any]) -> tuple[np.ndarray, ...]:
    """Python floats take the dtype of the first floating array."""
    given = list(given)
    for x in given:
        if not is_array(x) and not isinstance(x, int | float | complex):
            raise UsageError(f"Arguments must be arrays, not {type(x).__name__}. Bind anything else with a lambda.")
    like = next((x.dtype for x in map(to_numpy, filter(is_array, given)) if is_floating(x)), "float32")
    arrays = tuple(np.asarray(x, like) if type(x) is float else to_numpy(x) for x in given)
    if arrays and not any(map(is_floating, arrays)):
        raise UsageError("No argument is a floating-point array. Convert the data to float32 or another float dtype.")
    return arrays


def _infer_framework(fn: Callable[..., Any], examples: tuple[Any, ...]) -> str:
    found = [name for name in map(framework_of, examples) if name]
    if set(found) != {"numpy"}:
        return next((name for name in found if name != "numpy"), "jax")
    try:  # JAX functions are often given NumPy arrays
        with np.errstate(all="ignore"):
            result = fn(*(np.array(x) for x in examples))
    except Exception:
        return "numpy"
    return "jax" if any(isinstance(y, jax.Array) for y in jax.tree.leaves(result)) else "numpy"
