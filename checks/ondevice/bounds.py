"""The part of the judge that runs on the device. It only clears elements; the others are looked at again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from checks.devices import host_memory
from checks.dtypes import Accuracy, limits
from checks.errors import UsageError


def widened(x: Array, flushes: bool) -> Array:
    """x as float64, exactly. On a device that flushes subnormals they are rebuilt from their bits."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    if not flushes or x.dtype.name not in ("float32", "bfloat16"):
        return x.astype(complex if jnp.iscomplexobj(x) else float)
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    steps = bits & (2 ** (info.bits - 1) - 1)
    small = steps.astype(float) * limits(x.dtype)[0]
    return jnp.where(steps < 2**info.nmant, jnp.where(bits < 0, -small, small), x.astype(float))


@dataclasses.dataclass(frozen=True)
class Bound:
    """The tolerance without its wobble, which can only add to it."""

    dtype: Any
    accuracy: Accuracy
    exact: bool = False
    floor: float = 0.0

    def tight(self, truth: Array) -> Array:
        return (self.accuracy.eps * jnp.abs(truth) + limits(self.dtype)[0]) * (not self.exact)

    def same(self, actual: Array, truth: Array) -> Array:
        """Equal, both NaN, or an infinity where the truth overflows."""
        overflows = jnp.abs(truth) > limits(self.dtype)[2]
        same_side = jnp.iscomplexobj(truth) or (actual > 0) == (truth > 0)
        return (actual == truth) | jnp.isnan(actual) & jnp.isnan(truth) | jnp.isinf(actual) & overflows & same_side

    def clears(self, actual: Array, truth: Array, unit: Array) -> Array:
        return self.same(actual, truth) | (jnp.abs(actual - truth) <= self.accuracy.limit * unit) & jnp.isfinite(truth)


def wrong_zero(actual: Array, truth: Array) -> Array:
    return (actual == 0) & (truth == 0) & (jnp.signbit(actual.real) != jnp.signbit(truth.real))


def free_memory(device: Any) -> float:
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return host_memory()


def compile_if_it_fits(function: Any, device: Any, *arguments: Any) -> Any:
    compiled = jax.jit(function).lower(*arguments).compile()
    analysis = compiled.memory_analysis()
    needed = analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0
    if needed > free_memory(device):
        raise UsageError(
            f"The float64 truth would need {needed / 2**30:.1f} GiB on {device}, which has "
            f"{free_memory(device) / 2**30:.1f} GiB free. Judge a slice of the batch at a time."
        )
    return compiled
