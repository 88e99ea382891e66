"""Where a case is made and judged: a small one on the host, a large one where the kernel runs."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases.blocks import Repeated, repeat
from checks.core.case import Case, Operands
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported
from checks.core.formats import is_floating
from checks.core.spec import Cost
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.backend import Device, Rehearsal
from checks.frameworks.jax.devices import judging_device
from checks.judge import slices
from checks.judge.marking import tally_all
from checks.kernels.job import Job
from checks.truth.expected import Expected

# Up to these, NumPy is done before a device has compiled. They hold every shape that is not meant to be large.
HOST_BESIDE_A_GPU, HOST_ALONE = 2**18, 2**20  # elements in the largest array
_HOST_TURNS = 2**12  # steps inside loops, which the host takes one by one


def backend_for(cost: Cost, device: str) -> Backend:
    judging = judging_device(device) if cost.largest > HOST_BESIDE_A_GPU or cost.turns > _HOST_TURNS else None
    if judging is None or (not is_gpu(judging) and cost.largest <= HOST_ALONE and cost.turns <= _HOST_TURNS):
        return HOST
    return Device(judging)


def backend_of(job: Job, case: Case, device: str) -> Backend:
    if job.truth.survey(case.arrays).branches:  # only the host looks inside a branch
        return HOST
    return backend_for(job.truth.cost(case.arrays), device)


def _repeat(backend: Backend, shape: tuple[int, ...], block: Any) -> Any:
    return repeat(backend.xp, block, shape)


def placed(case: Case, backend: Backend, with_tangents: bool) -> Case:
    def place(x: Any) -> Any:
        return backend.run(_repeat, x.shape, x.block) if isinstance(x, Repeated) else backend.put(x)

    return case.with_operands(Operands(case.arrays, case.cotangents, case.tangents if with_tangents else ()).map(place))


def _without_masked(backend: Backend, settings: None, values: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    xp, values = backend.xp, [y for y in values if is_floating(y)]
    kept = [xp.where(y == -np.inf, xp.zeros_like(g), g) for y, g in zip(values, cotangents, strict=True)]
    return kept, xp.stack([xp.isnan(y).any() for y in values]).any()


def prepared(job: Job, case: Case, backend: Backend = HOST) -> Expected:
    """The expected value of a case. Its `case` is the one to run."""
    case = placed(case, backend, with_tangents=backend is HOST or bool(job.suite.pinned))
    value = Expected(job.truth, case, Quantity.VALUE, job.precision, backend)
    is_whole = backend is HOST or not slices.is_too_large(value)
    if "masked" in case.families and not value.elementwise and case.cotangents and is_whole:
        # A masked output takes no cotangent. And where -inf makes NaN, it was no mask.
        cotangents, has_nan = backend.run(_without_masked, None, value.truth, case.cotangents)
        no_mask = not value.spec.declared and not isinstance(backend, Rehearsal) and bool(has_nan)
        value.case = dataclasses.replace(case, cotangents=tuple(cotangents), extreme=case.extreme or no_mask)
    return value


def rehearse(job: Job, case: Case, device: Device, quantities: Sequence[Quantity]) -> None:
    """Starts compiling what a sound kernel's result will need. Other threads do that while the small cases run."""
    value = prepared(job, case, Rehearsal(device.name))
    for quantity in quantities:
        with contextlib.suppress(Unsupported, TypeError, ValueError):  # the real run reports these
            expected = slices.first(value if quantity is Quantity.VALUE else value.of(quantity))
            tally_all(expected.like, expected)
