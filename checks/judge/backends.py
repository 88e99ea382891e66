"""Which backend a case is judged on, and how it gets there."""

from collections.abc import Sequence
from typing import Any

from checks.cases.blocks import Repeated, repeat
from checks.core.case import Case, Operands
from checks.core.devices import is_gpu
from checks.core.formats import is_floating
from checks.core.spec import Cost
from checks.frameworks.arrays import Arrays
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import judging_device
from checks.program.step import Tag
from checks.truth.reference import Reference

# Up to these, NumPy is done before a GPU has compiled. XLA on a CPU is no quicker, but it works in slices.
HOST_BESIDE_A_GPU = Cost(work=2**25, largest=5 * 2**18, turns=2**13)
HOST_ALONE = Cost(work=2**30, largest=2**22, turns=2**14)


def is_judged_on_a_gpu(device: str) -> bool:
    return is_gpu(device) and is_gpu(judging_device(device))


def _is_within(cost: Cost, limit: Cost) -> bool:
    return all(own <= most for own, most in zip(cost, limit, strict=True))


def needs_the_host(reference: Reference, arrays: Sequence[Any], on_a_gpu: bool) -> bool:
    """Only the host looks inside a branch, and calls LAPACK one step at a time."""
    if reference.needs_the_host:
        return True
    tags = reference.survey(arrays).tags
    return reference.is_traced and (Tag.BRANCHES in tags or (Tag.FACTORISES in tags and not on_a_gpu))


def backend_for(reference: Reference, arrays: Sequence[Any], device: str, on_a_gpu: bool) -> Backend:
    if needs_the_host(reference, arrays, on_a_gpu):
        return HOST
    cost = reference.cost(arrays)
    if not reference.is_traced:  # its loops run in Python wherever it is judged
        cost = cost._replace(turns=0)
    if _is_within(cost, HOST_BESIDE_A_GPU) or (_is_within(cost, HOST_ALONE) and not on_a_gpu):
        return HOST
    return Device(judging_device(device))


def _repeat(backend: Backend, shape: tuple[int, ...], block: Any) -> Any:
    return repeat(backend.xp, block, shape)


def placed(case: Case, backend: Backend, with_tangents: bool) -> Case:
    def place(x: Any) -> Any:
        return backend.run(_repeat, x.shape, x.block) if isinstance(x, Repeated) else backend.put(x)

    operands = Operands(case.arrays, case.cotangents, case.tangents if with_tangents else ())
    return case.with_operands(operands.map(place)).on(case.shelf)


def in_the_kernels_memory(case: Case, arrays: Arrays) -> Case:
    """With its large arrays made by the kernel's framework. JAX keeps whatever memory it has once taken."""

    def made(x: Any) -> Any:
        if not isinstance(x, Repeated) or not is_floating(x) or x.dtype.kind == "c":
            return x
        with Device(arrays.device).scope():
            return arrays.to_jax(repeat(arrays.xp, arrays.put(x.block), x.shape))

    if not arrays.keeps_state:
        return case
    return case.with_operands(Operands(case.arrays, case.cotangents).map(made)).on(case.shelf)
