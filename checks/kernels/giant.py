"""The case above 2^31 elements, where 32-bit offsets wrap. Only values are checked.

A small block is repeated along the batch axis on the GPU. The least and the greatest result at each position of the
block are then judged, which covers every repeat.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import PLAIN, Case, Operands
from checks.core.devices import GIB, is_gpu
from checks.core.errors import UsageError, describe, is_out_of_memory
from checks.core.formats import is_floating
from checks.core.result import Observation, Result
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.backend import Backend
from checks.frameworks.function import Function
from checks.frameworks.jax.backend import Device
from checks.judge.verdict import judge
from checks.kernels.job import Job
from checks.kernels.reproduce import reported
from checks.kernels.subject import Announce
from checks.truth.expected import Expected

ELEMENTS = 2**31 + 2**22
_BLOCK = 251  # rows: a prime, so that a wrapped offset lands on other numbers
_ARRAYS_AT_ONCE = 3  # the argument, the result, and one more for the kernel's own use


def result(job: Job, function: Function, announce: Announce) -> Result:
    device, spec = function.device, job.suite.spec
    if not is_gpu(device) and ELEMENTS > 2**31:
        raise UsageError("The giant case needs a GPU. Choose the device gpu.")
    shapes = spec.shapes(dict.fromkeys(spec.batch, _BLOCK))
    arrays = job.suite.maker.make(PLAIN, shapes, np.random.default_rng(job.seed))
    expected = Expected(job.truth, Case("giant", tuple(arrays or ())), Quantity.VALUE, job.precision)
    batched = [tuple(arg.dims.split()[:1]) == spec.batch != () for arg in spec.arg_list]
    if _has_independent_rows(expected, batched):
        announce("giant", Quantity.VALUE, device)
        seen = _observe(function, expected, batched)
    else:
        seen = Observation.unsupported("The giant case needs one real result with independent rows.")
    if seen.verdict.is_fault:
        seen = seen.but(cause="offsets computed in 32 bits, if smaller cases pass.")
    return reported(job, "giant", Quantity.VALUE, device, seen)


def _has_independent_rows(expected: Expected, batched: Sequence[bool]) -> bool:
    """Whether the block's result stays the same when other rows follow it."""
    block = expected.truth[0]
    if len(expected.truth) > 1 or np.iscomplexobj(block) or block.shape[:1] != (_BLOCK,):
        return False
    longer = []
    for x, is_batched in zip(expected.case.arrays, batched, strict=True):
        others = 2 * x[::-1] if is_floating(x) else x[::-1]
        longer.append(np.concatenate([x, others]).astype(x.dtype) if is_batched else x)
    return np.allclose(
        Expected(expected.reference, Case("giant", tuple(longer))).truth[0][:_BLOCK], block, equal_nan=True
    )


def _observe(function: Function, expected: Expected, batched: Sequence[bool]) -> Observation:
    arrays, block, backend = expected.case.arrays, expected.truth[0], Device(function.device)
    sizes = [x.size for x, is_batched in zip(arrays, batched, strict=True) if is_batched]
    repeats = math.ceil(ELEMENTS / max(block.size, *sizes))
    try:
        given = [
            function.from_jax(backend.run(_repeated, repeats, x) if is_batched else backend.put(x))
            for x, is_batched in zip(arrays, batched, strict=True)
        ]
        whole = function.evaluate(Quantity.VALUE, Operands(given)).values[0]
        with backend.scope():
            ends = list(map(np.asarray, backend.run(_ends, (repeats, *block.shape), function.to_jax(whole))))
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UsageError):
            needed = _ARRAYS_AT_ONCE * ELEMENTS * arrays[0].itemsize / GIB
            raise UsageError(f"The giant case needs about {needed:.0f} GiB of free GPU memory.") from error
        return Observation(Verdict.ERROR, Kind.RAISED, describe(error), symptom=type(error).__name__)
    judgement, worst = max(((judge([y], expected), y) for y in ends), key=lambda pair: pair[0].worst)
    numbers = judgement.observation({function.device: [worst]})
    assert numbers
    return judgement.faults[0] if judgement.faults and not numbers.verdict.is_fault else numbers


def _repeated(backend: Backend, repeats: int, x: Any) -> Any:
    return backend.xp.tile(x, (repeats, *[1] * (x.ndim - 1)))


def _ends(backend: Backend, shape: tuple[int, ...], y: Any) -> list[Any]:
    xp, y = backend.xp, y.reshape(shape)
    return [xp.where(xp.isnan(y).any(0), xp.nan, end).astype(y.dtype) for end in (y.min(0), y.max(0))]
