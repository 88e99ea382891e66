"""The device on which large truths are computed and judged."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from checks.core.devices import GIB, host_memory
from checks.core.errors import UsageError
from checks.core.formats import BFLOAT16, FLOAT32, Format, is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.jax.devices import jax_device, plain_settings


class Device(Backend):
    xp = jnp

    def __init__(self, name: str) -> None:
        self.name, self.device = name, jax_device(name)
        self.fuses = self.device.platform != "cpu"

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.name == other.name

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return plain_settings(self.device)

    def put(self, x: Any) -> Any:
        with self.scope():
            return jax.device_put(x, self.device)

    def free_memory(self) -> float:
        stats = self.device.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else host_memory()

    def widen(self, x: Any) -> Any:
        if not is_floating(x):
            return x
        if jnp.iscomplexobj(x):
            return lax.complex(self.widen(x.real), self.widen(x.imag))
        format = Format.of(x.dtype)
        if self.device.platform != "cpu" or format not in (FLOAT32, BFLOAT16):
            return x.astype(float)
        # The CPU flushes subnormals, so they are rebuilt from their bits.
        bits = lax.bitcast_convert_type(x, f"int{format.bits}")
        steps = bits & (2 ** (format.bits - 1) - 1)
        small = steps.astype(float) * format.subnormal
        return jnp.where(steps < 2**format.fraction_bits, jnp.where(bits < 0, -small, small), x.astype(float))

    def round(self, x: Any, format: Format) -> Any:
        """The barrier keeps XLA from dropping a pair of casts."""
        if jnp.iscomplexobj(x):
            return lax.complex(self.round(x.real, format), self.round(x.imag, format))
        return self.widen(lax.optimization_barrier(x.astype(format.name)))

    def join(self, real: Any, imag: Any) -> Any:
        return lax.complex(real, imag)

    def piece(self, x: Any, start: Any, size: int) -> Any:
        return lax.dynamic_slice(x.ravel(), [start], [size])

    def count(self, x: Any, length: int) -> Any:
        return jnp.stack([(x == value).sum() for value in range(length)])

    def largest_over(self, count: int, function: Callable[[Any], list[Any]]) -> list[Any]:
        start = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), jax.eval_shape(function, 0))
        return lax.fori_loop(0, count, lambda i, so_far: list(map(jnp.maximum, so_far, function(i))), start)

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        with self.scope():
            leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, arrays))
            like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
            return _compiled(self, function, settings, tree, like)(*leaves)


@functools.lru_cache(maxsize=64)
def _compiled(backend: Device, function: Callable[..., Any], settings: Any, tree: Any, like: tuple[Any, ...]) -> Any:
    """What cannot fit is refused before it runs."""
    flat = jax.jit(lambda *leaves: function(backend, settings, *jax.tree.unflatten(tree, leaves)))
    compiled = flat.lower(*like).compile()
    analysis = compiled.memory_analysis()
    needed = analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0
    if needed > backend.free_memory():
        raise UsageError(
            f"The float64 truth would need {needed / GIB:.1f} GiB on {backend.name}, which has "
            f"{backend.free_memory() / GIB:.1f} GiB free. Judge a slice of the batch at a time."
        )
    return compiled
