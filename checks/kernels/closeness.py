"""`assert_close`: judging a result that the user already has."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import as_arrays, host_arrays
from checks.core.case import GIVEN, Case
from checks.core.errors import UsageError
from checks.core.formats import parse_precision
from checks.core.result import Topic
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import flatten
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import judging_device, start_jax_frugally
from checks.frameworks.registry import adapter, framework_of, place_of
from checks.judge.given import observe
from checks.report.report import Report, require_ok
from checks.truth.reference import JaxReference, reference_for
from refops.toolkit import is_array, to_numpy

HOST_LIMIT = 2**20  # up to this many elements, a copy to the host is quicker than compiling


def assert_close(
    actual: Any,
    reference: Callable[..., Any],
    *args: Any,
    params: Mapping[str, Any] | None = None,
    strict: bool = False,
    precision: str | None = None,
) -> Report:
    """Raise AssertionError unless `actual` is `reference(*args, **params)` to within rounding.

    The arrays may come from any supported framework, and large ones are judged on their own device. `strict` counts
    notes as failures, and `precision` ("tf32", "float16", "bfloat16") declares that reduced precision is meant.
    """
    __tracebackhide__ = True
    start_jax_frugally()
    truth, declared = reference_for(reference, params), parse_precision(precision)
    try:
        outputs = flatten(actual, is_array)
    except TypeError:
        outputs = []
    if not outputs or not args:
        raise UsageError("Call it as assert_close(result, reference, *arguments), with an array as the result.")
    subject, device = framework_of(outputs[0]) or "array", place_of(outputs[0]) or "cpu"
    with np.errstate(all="ignore"):
        backend, outputs, arrays = _placed(truth, outputs, args, device)
        found = observe(outputs, truth, Case(GIVEN, arrays), declared, backend, device)
    topic = Topic(truth.name, subject, outputs[0].dtype.name, truth.params)
    sizes = truth.spec.sizes_or_axes(truth.argument_names(len(arrays)), arrays)
    results = [topic.result(GIVEN, Quantity.VALUE, device, seen.but(sizes=sizes)) for seen in found]
    return require_ok(Report(results, strict))


def _placed(
    truth: JaxReference, outputs: Sequence[Any], args: Sequence[Any], device: str
) -> tuple[Backend, list[Any], tuple[Any, ...]]:
    """Where to judge, and the results and arguments there."""
    largest = max(math.prod(x.shape) for x in (*outputs, *args) if is_array(x))
    if largest > HOST_LIMIT and " and " not in device:
        backend = Device(judging_device(device))
        arrays = as_arrays(shared(x, backend) if is_array(x) else x for x in args)
        truth.outputs(arrays)  # says why, if the reference refuses them
        if not truth.survey(arrays).branches:  # only the host looks inside a branch
            return backend, [shared(y, backend) for y in outputs], tuple(map(backend.put, arrays))
    return HOST, list(map(to_numpy, outputs)), host_arrays(args)


def shared(x: Any, backend: Device) -> Any:
    """Any framework's array as one of the backend's, without a copy if it is there already."""
    framework = framework_of(x)
    with backend.scope():
        is_there = framework is not None and place_of(x) == backend.name
        return backend.put(adapter(str(framework)).to_jax(x) if is_there else to_numpy(x))
