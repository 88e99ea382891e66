"""Where a case is made and judged: a small one on the host, a large one where the kernel runs."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.case import EXAMPLE, PLAIN, STALE, Case
from checks.core.devices import GIB, is_gpu
from checks.core.errors import Unsupported
from checks.core.formats import is_floating
from checks.core.shelf import NOWHERE
from checks.core.spec import Meaning, Shapes
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import Function
from checks.frameworks.jax.backend import Device, Rehearsal
from checks.judge import accuracy, slices
from checks.judge.backends import backend_for, needs_the_host, placed
from checks.judge.marking import is_measured, may_do_without_draws, tally_all
from checks.kernels.domain import leaves_the_numbers
from checks.kernels.job import Job
from checks.program.step import StepKind
from checks.truth.expected import Expected
from checks.truth.noise import noise_for
from checks.truth.rows import independent_rows
from refops.toolkit import widen

# Of its arguments and outputs: the case's own, the kernel's, their gradients, and those of a second way of calling it.
_COPIES_OF_A_GIANT = 5
_WORK_FOR_AN_ELEMENT = 64  # of a giant case, which is then a few seconds for a GPU. Quadratic work would never end.


def backend_of(job: Job, case: Case, device: str) -> Backend:
    return backend_for(job.truth, case.arrays, device, job.is_judged_on_a_gpu(device))


def _bytes_for(job: Job, shapes: Shapes) -> int:
    arrays = job.suite.abstract(shapes)
    return _COPIES_OF_A_GIANT * sum(x.size * x.dtype.itemsize for x in (*arrays, *job.suite.outputs(arrays)))


def why_not_giant(job: Job, shapes: Shapes, function: Function) -> str:
    """Empty if a default run can afford the case of these shapes."""
    arrays, needed = job.suite.abstract(shapes), _bytes_for(job, shapes)
    if needed * job.sharers > function.free_gpu_memory():
        each = f" for each of {job.sharers} workers" if job.sharers > 1 else ""
        return f"That takes about {needed / GIB:.0f} GiB of free memory on the GPU{each}."
    if not has_rows_to_judge(job, arrays) and not _may_be_run_unjudged(job, shapes):
        return "The reference's rows cannot be judged apart."
    return ""


def has_rows_to_judge(job: Job, arrays: Sequence[Any]) -> bool:
    """Whether the last rows of a giant case have a truth by themselves."""
    usual = next(job.suite.cases([PLAIN])).arrays
    if needs_the_host(job.truth, arrays, on_a_gpu=True) or not job.suite.spec.batch:
        return False
    return independent_rows(job.truth, usual, only_first=True) is not None


def _may_be_run_unjudged(job: Job, shapes: Shapes) -> bool:
    """The reference never sees such a case. So its integers must be valid by their kind, and its work be bounded."""
    spec, cost = job.suite.spec, job.suite.cost(shapes)
    integers = [i for i, arg in enumerate(spec.arg_list) if not arg.floating and i not in spec.stored]
    are_valid = all(spec.meanings.get(i) in (Meaning.IDS, Meaning.MASK) for i in integers)
    return are_valid and cost is not None and cost.work <= _WORK_FOR_AN_ELEMENT * max(map(math.prod, shapes))


def _without_masked(backend: Backend, settings: None, values: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    xp, values = backend.xp, [y for y in values if is_floating(y)]
    kept = [xp.where(xp.isinf(y), xp.zeros_like(g), g) for y, g in zip(values, cotangents, strict=True)]
    return kept, xp.stack([xp.isnan(y).any() for y in values]).any()


def _with_stale_slots(value: Expected) -> tuple[Any, ...]:
    """The arguments, with NaN in each row that no result reads. Not even a cotangent of NaN reaches such a row."""
    gradient, arrays, xp = value.of(Quantity.GRAD), list(value.case.arrays), value.backend.xp
    with value.backend.scope(), contextlib.suppress(Unsupported):
        for i, is_reached in zip(gradient.positions, gradient.reached(), strict=True):
            is_unread = ~is_reached.any(-1, keepdims=True) if is_reached.ndim > 1 else np.False_
            if not is_unread.all():  # if it were, the reference would only have no gradient for it
                arrays[i] = xp.where(is_unread, np.nan, gradient.wide.arrays[i]).astype(arrays[i].dtype)
    return tuple(arrays)


def prepared(job: Job, case: Case, backend: Backend = HOST) -> Expected:
    """The expected value of a case. Its `case` is the one to run."""
    case = placed(case, backend, with_tangents=backend is HOST or job.has_large_tangents)
    if case.name == EXAMPLE and backend is not HOST and job.runs_its_whole_plan:  # others are cheaper to measure
        case = dataclasses.replace(case, may_be_measured=False).on(case.shelf)
    value = Expected(job.truth, case, Quantity.VALUE, job.precision, backend)
    is_whole = backend is HOST or not slices.is_too_large(value)
    if STALE in case.families and is_whole and not isinstance(backend, Rehearsal):
        arrays = case.shelf.get(("stale arrays", backend), lambda: _with_stale_slots(value))
        return value.for_case(dataclasses.replace(case, arrays=arrays).on(case.shelf.part(STALE)))
    is_masked = "masked" in case.families
    if (is_masked or backend is HOST) and not value.elementwise and case.cotangents and is_whole:
        # An infinite output takes no cotangent, so that the others' gradient can be judged. And where -inf makes NaN,
        # it was no mask.
        cotangents, has_nan = backend.run(_without_masked, None, value.truth, case.cotangents)
        no_mask = is_masked and not value.spec.declared and not isinstance(backend, Rehearsal) and bool(has_nan)
        unmasked = dataclasses.replace(case, cotangents=tuple(cotangents), extreme=case.extreme or no_mask)
        value.case = unmasked.on(case.shelf)  # no derivative has been kept for the cotangents as they were
    return value


def _with_shapes_for_a_truth(expected: Expected) -> None:
    """A reference that is not traced has no program to compile, so only the form of its results is filled in."""
    computation, draws = expected.computation, noise_for(expected.precision).draws
    for own in (expected, expected.value):
        own.truth = [jax.ShapeDtypeStruct(y.shape, widen(np.empty(0, y.dtype)).dtype) for y in own.like]
    is_exact = not any(kind.computes or kind is StepKind.CAST for kind in expected.survey.kinds)
    dtype = computation.dtype_of_departures(expected.backend)
    expected.departures = [jax.ShapeDtypeStruct((draws, *y.shape), dtype) for y in expected.like]
    expected.tolerances = [computation.tolerance(y, is_exact) for y in expected.like]


def rehearse(job: Job, case: Case, device: Device, rounded_once: Collection[Quantity]) -> None:
    """Starts compiling what a sound kernel's result will need. Other threads do that while the small cases run.

    The quantities that the kernel has `rounded_once` on the examples will hardly need the draws elsewhere.
    """
    if not job.truth.is_traced and ("masked" in case.families or job.truth.survey(case.arrays).reads_values):
        return
    value = prepared(job, case.on(NOWHERE), Rehearsal(device.name))
    for quantity in [Quantity.VALUE, Quantity.GRAD] if job.order and case.cotangents else [Quantity.VALUE]:
        with contextlib.suppress(Unsupported, TypeError, ValueError):  # the real run reports these
            whole = value.of(quantity)
            expected = slices.first(whole)
            if not job.truth.is_traced:
                _with_shapes_for_a_truth(expected)
            for outputs in slices.judged_together(whole):
                actual = [y if i in outputs else None for i, y in enumerate(expected.like)]
                _rehearse_the_judge(actual, expected, expected is not whole, quantity in rounded_once)


def _rehearse_the_judge(actual: Sequence[Any], expected: Expected, is_a_slice: bool, is_rounded_once: bool) -> None:
    """Only the first slice is measured."""
    if may_do_without_draws(expected) and (is_a_slice or not is_measured(expected)):
        tally_all(actual, expected, with_draws=False)
    if expected.quantity is Quantity.VALUE and not expected.spec.declared:
        leaves_the_numbers(expected)
    if expected.case.name in accuracy.CASES:
        for index in [i for i, y in enumerate(actual) if y is not None and is_floating(y)]:
            accuracy.squares_of(actual[index], expected, index)
    if is_measured(expected) or not (is_rounded_once and may_do_without_draws(expected)):
        tally_all(actual, expected)


def is_short_of_memory(job: Job, shapes: Shapes, function: Function) -> bool:
    """Whether a GPU has little more room than the case of these shapes takes."""
    return not is_gpu(function.device) or 2 * _bytes_for(job, shapes) * job.sharers > function.free_gpu_memory()
