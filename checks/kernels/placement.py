"""Where a case is made and judged: a small one on the host, a large one where the kernel runs."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases.blocks import Repeated, repeat
from checks.core.case import Case, Operands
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

# Up to these, NumPy is done before a GPU has compiled. XLA on a CPU is no quicker, but it works in slices.
HOST_BESIDE_A_GPU = Cost(work=2**25, largest=5 * 2**18, turns=2**13)
HOST_ALONE = Cost(work=2**30, largest=2**22, turns=2**14)


def _is_within(cost: Cost, limit: Cost) -> bool:
    return all(own <= most for own, most in zip(cost, limit, strict=True))


def backend_of(job: Job, case: Case, device: str) -> Backend:
    if job.truth.survey(case.arrays).branches:  # only the host looks inside a branch
        return HOST
    cost = job.truth.cost(case.arrays)
    if _is_within(cost, HOST_BESIDE_A_GPU) or (_is_within(cost, HOST_ALONE) and not job.is_judged_on_a_gpu(device)):
        return HOST
    return Device(judging_device(device))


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


def rehearse(job: Job, case: Case, device: Device) -> None:
    """Starts compiling what a sound kernel's result will need. Other threads do that while the small cases run."""
    value = prepared(job, case, Rehearsal(device.name))
    for quantity in [Quantity.VALUE, Quantity.GRAD] if job.order and case.cotangents else [Quantity.VALUE]:
        with contextlib.suppress(Unsupported, TypeError, ValueError):  # the real run reports these
            expected = slices.first(value.of(quantity))
            tally_all(expected.like, expected)
