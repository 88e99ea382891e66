"""`assert_close`: judging a result that the user already has."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.case import GIVEN, Case
from checks.core.devices import is_gpu
from checks.core.errors import UsageError
from checks.core.formats import FLOAT64, Format, coarsest, formats_of, parse_precision
from checks.core.result import Observation, Result, Topic
from checks.core.shelf import NOWHERE, Shelf
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import flatten
from checks.frameworks.jax import shards
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import first_place, judging_device, start_jax_frugally
from checks.frameworks.registry import framework_of, place_of
from checks.judge.backends import needs_the_host
from checks.judge.causes import missing_sum
from checks.judge.given import observe
from checks.kernels import expected_arrays
from checks.kernels.binding import HOST_LIMIT, Binding, Given, binding_of, shared
from checks.report.report import Report, require_ok
from checks.truth.reading import as_an_op
from checks.truth.reference import Reference
from refops.toolkit import is_array, to_numpy


def assert_close(
    actual: Any,
    reference: Any,
    *args: Any,
    params: Mapping[str, Any] | None = None,
    strict: bool = False,
    precision: str | float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    canonical: Callable[[Any], Any] | None = None,
) -> Report:
    """Raise AssertionError unless `actual` is `reference(*args, **kwargs, **params)` to within rounding.

    The arrays may come from any supported framework, and large ones are judged on their own device. `strict` counts
    notes as failures, and the reference, its arguments, `precision` and `canonical` are as for `verify`.

    With no `args`, `reference` may be what is expected: an array, a number, a list, or a pytree like `actual`. Each
    element is then held to the rounding of the coarser dtype, at its own size and that of a usual one in its row.
    """
    __tracebackhide__ = True
    start_jax_frugally()
    declared = parse_precision(precision)
    if not (args or kwargs or params or isinstance(reference, str | None)) and _is_a_value(reference):
        actual, expected = map(canonical, (actual, reference)) if canonical else (actual, reference)
        return require_ok(Report(_against_arrays(actual, expected, declared), strict))
    reference, params = as_an_op(reference, params)
    given = Given(args=args, kwargs=kwargs or {}, params=params or {}, canonical=canonical)
    outputs = outputs_of(actual, given)
    if not outputs or not args:
        raise UsageError(
            "Call it as assert_close(result, reference, *arguments) or assert_close(result, expected), "
            "with an array as the result."
        )
    return require_ok(Report(judged(outputs, binding_for(outputs[0], reference, given), declared), strict))


def _is_a_value(thing: Any) -> bool:
    """A module of Equinox or Flax can be called, and is a pytree of arrays too."""
    return not callable(thing) or (dataclasses.is_dataclass(thing) and any(map(is_array, jax.tree.leaves(thing))))


def _against_arrays(actual: Any, expected: Any, declared: Format | None) -> list[Result]:
    """Each pair is judged by itself, since each has dtypes of its own."""
    try:
        pairs = list(expected_arrays.pairs_of(actual, expected))
    except expected_arrays.Unlike as error:
        seen = Observation(Verdict.FAIL, Kind.SHAPE, str(error))
        return [Topic("expected", "array", "").result(GIVEN, Quantity.VALUE, "cpu", seen)]
    if not pairs:
        raise UsageError("The result has no array, so nothing would be compared.")
    found = []
    for path, *pair in pairs:
        x, y = expected_arrays.in_one_kind(*pair)
        found += judged(
            [x], expected_arrays.bound(x, y, first_place(place_of(x) or "cpu"), f"expected{path}"), declared
        )
    return found


def outputs_of(result: Any, given: Given) -> list[Any]:
    """Its arrays. There are none if it is not made of arrays."""
    try:
        return flatten(given.canonical(result) if given.canonical else result, is_array)
    except TypeError:
        return []


def binding_for(result: Any, reference: Any, given: Given, shelf: Shelf = NOWHERE) -> Binding:
    """The reference's call, for the framework and the device of a result."""
    framework, device = framework_of(result) or "numpy", first_place(place_of(result) or "cpu")
    with np.errstate(all="ignore"):
        return shelf.get((framework, device), lambda: binding_of(None, reference, given, framework, device, shelf))


@np.errstate(all="ignore")
def judged(outputs: Sequence[Any], binding: Binding, declared: Format | None, is_measured: bool = True) -> list[Result]:
    """With `is_measured`, they also say how small an error would have failed."""
    truth, arrays = binding.reference, binding.examples
    subject, device = framework_of(outputs[0]) or "array", place_of(outputs[0]) or "cpu"
    truth.outputs(arrays)  # says why, if the reference refuses them
    backend = _backend_for(truth, outputs, arrays, device)
    with backend.scope():  # once for all the steps, since entering it takes as long as one of them
        found: list[Any] = [shared(y, backend) if isinstance(backend, Device) else to_numpy(y) for y in outputs]
        if truth.call and truth.call.returns == len(found):  # the arguments that it also writes are not at hand
            found += [None] * len(truth.call.written)
        case = Case(GIVEN, _placed(binding, backend), may_be_measured=is_measured).on(binding.shelf)
        seen = observe(found, truth, case, declared, backend, device, shards.mesh_sizes_of(outputs))
    if any(one.verdict is Verdict.FAIL for one in seen) and (cause := missing_sum(shards.unequal_copies(outputs))):
        seen = [one.but(cause=cause) if one.verdict is Verdict.FAIL else one for one in seen]
    topic = Topic(truth.name, subject, found[0].dtype.name, truth.params)
    sizes = truth.spec.sizes_or_axes(truth.argument_names(len(arrays)), arrays)
    seen = [one.but(sizes=sizes) for one in seen]
    seen += map(Observation.remark, truth.remarks(False, coarsest(formats_of(found[: len(outputs)])) == FLOAT64))
    return [topic.result(GIVEN, Quantity.VALUE, device, one) for one in seen]


def _placed(binding: Binding, backend: Backend) -> tuple[Any, ...]:
    """Its examples. Large ones lie on the device already, and a gate keeps the others there."""
    found = []
    for i, x in enumerate(binding.examples):
        is_to_be_sent = backend is not HOST and isinstance(x, np.ndarray)
        shelf = binding.shelf if is_to_be_sent else NOWHERE
        found.append(shelf.get((i, backend), functools.partial(backend.put, x)))
    return tuple(found)


def _backend_for(truth: Reference, outputs: Sequence[Any], arrays: Sequence[Any], device: str) -> Backend:
    largest = max(math.prod(x.shape) for x in (*outputs, *arrays))
    if not truth.is_traced:
        largest = max(largest, truth.survey(arrays).largest)
    if largest <= HOST_LIMIT or " and " in device or needs_the_host(truth, arrays, is_gpu(judging_device(device))):
        return HOST
    return Device(judging_device(device))
