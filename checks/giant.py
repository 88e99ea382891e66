"""The case above 2^31 elements, where 32-bit offsets wrap. Only values are checked.

A small block is repeated along the batch axis on the GPU. The least and the greatest result at each position of the
block are then judged, which covers every repeat. The block's length is prime, so a wrapped offset lands elsewhere.
"""

from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from checks.cases.case import Case
from checks.cases.shapes import resolve
from checks.cases.suite import Suite
from checks.devices import jax_device
from checks.dtypes import is_floating
from checks.errors import UsageError, describe
from checks.job import Job
from checks.judge.summary import details
from checks.judge.verdict import broken, judge
from checks.reproduce import reproducer
from checks.result import Result
from checks.subjects.base import Subject, is_out_of_memory
from checks.truth.expected import Expected

ELEMENTS = 2**31 + 2**22
_BLOCK = 251


def results(
    job: Job, suite: Suite, subjects: Mapping[str, Subject], announce: Callable[[str, str, str], None]
) -> Iterator[Result]:
    device, inputs = job.devices[0], suite.maker.inputs
    if not device.startswith("gpu") and ELEMENTS > 2**31:
        raise UsageError("The giant case needs a GPU. Choose the device gpu.")
    arrays = suite.maker.make(
        "random", resolve(inputs, {inputs.batch: _BLOCK}, job.truth.settings), np.random.default_rng(job.seed)
    )
    assert arrays is not None
    batched = [arg.dims.split()[:1] == [inputs.batch] for arg in inputs.args.values()]
    expected = Expected(job.truth, Case("giant", tuple(arrays)), "value", job.precision)
    twice = [
        np.concatenate([x, x[::-1] * (1 + is_floating(x))]).astype(x.dtype) if b else x
        for x, b in zip(arrays, batched, strict=True)
    ]
    doubled, block = Expected(job.truth, Case("giant", tuple(twice)), "value").truth[0], expected.truth[0]
    if (
        len(expected.truth) > 1
        or np.iscomplexobj(block)
        or block.shape[:1] != (_BLOCK,)
        or not np.allclose(doubled[:_BLOCK], block, equal_nan=True)
    ):
        yield job.result(
            "giant",
            "value",
            device,
            "unsupported",
            message="The giant case needs one real result with independent rows.",
        )
        return
    repeats = -(-ELEMENTS // max(block.size, *(x.size for x, b in zip(arrays, batched, strict=True) if b)))
    announce("giant", "value", device)
    subject = subjects[device]
    worst: list[np.ndarray] = []
    try:
        with jax.enable_x64(True), jax.default_device(jax_device(device)):
            repeat = jax.jit(lambda x: jnp.tile(x, (repeats,) + (1,) * (x.ndim - 1)))
            given = [subject.from_jax(repeat(x) if b else jnp.asarray(x)) for x, b in zip(arrays, batched, strict=True)]
        result = subject.to_jax(subject.value(given))
        with jax.enable_x64(True):
            ends = jax.device_get(jax.jit(lambda y: _ends(y.reshape(repeats, *block.shape)))(result))
    except Exception as error:
        if is_out_of_memory(error):
            raise UsageError(
                f"The giant case needs about {3 * ELEMENTS * arrays[0].itemsize / 2**30:.0f} GiB of free GPU memory."
            ) from error
        judgement = broken("raised", describe(error), verdict="error")
    else:
        judgement, worst = max(((judge([y], expected, expected), [y]) for y in ends), key=lambda pair: pair[0].worst)
    found = details(judgement, expected, {device: worst})
    if judgement.verdict in ("fail", "error"):
        found |= {"cause": "offsets computed in 32 bits, if smaller cases pass.", "reproduce": reproducer(job, "giant")}
    yield job.result("giant", "value", device, judgement.verdict, **found)


def _ends(y: jax.Array) -> list[jax.Array]:
    undefined = jnp.isnan(y).any(0)
    return [jnp.where(undefined, jnp.nan, end).astype(y.dtype) for end in (y.min(0), y.max(0))]
