"""The device on which large truths are computed and judged."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from checks.core.case import Like
from checks.core.devices import GIB, cores
from checks.core.errors import TooLarge
from checks.core.formats import BFLOAT16, FLOAT32, Format, is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.jax.devices import free_memory, jax_device, judging_device, plain_settings, quick_compilation
from checks.program.step import draw

_COPIES = 3  # of an argument: its own, the kernel's and a gradient. Of an output: two values and a cotangent.
_ALWAYS_FITS = 2**20  # bytes, for which the device is not asked
_KEPT = 256  # compiled programs: those of a few runs of `verify`


class Device(Backend):
    xp = jnp
    traces = True
    is_in_host_memory = False

    def __init__(self, name: str) -> None:
        self.name, self.device = name, jax_device(name)
        self.fuses = self.device.platform != "cpu"

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and type(other) is type(self) and self.name == other.name

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return plain_settings(self.device)

    def put(self, x: Any) -> Any:
        if isinstance(x, jax.Array) and x.committed and x.device == self.device:
            return x
        with self.scope():
            return jax.device_put(x, self.device)

    def free_memory(self) -> float:
        return free_memory(self.name)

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

    def fetch(self, tree: Any) -> Any:
        with self.scope():
            return jax.device_get(tree)

    def rows(self, x: Any, axis: Any, start: Any, count: int) -> Any:
        return lax.dynamic_slice_in_dim(x, start, count, axis)

    def look_up(self, table: Any, positions: Any) -> Any:
        """The first row is that of the truth, which has no noise."""
        rows = [row.at[positions.astype("int32")].get(mode="promise_in_bounds") for row in table[1:]]
        return jnp.stack([jnp.zeros(positions.shape), *rows])

    def moved(self, stack: Any, u: Any, eps: float, size: Any | None) -> Any:
        """Layer by layer, so that XLA sees that the truth is the same in every draw."""
        layers = [draw(stack, number) for number in range(len(u))]
        pairs = zip(layers[1:], u[1:], strict=True)
        return jnp.stack([layers[0], *(x * (1 + eps * own) if size is None else x + size[0] * own for x, own in pairs)])

    def scan(self, body: Callable[..., Any], state: Any, scanned: Any, reverse: bool) -> Any:
        return lax.scan(body, state, scanned, reverse=reverse)

    def occurrences(self, x: Any, length: int) -> Any:
        return (x.ravel() == jnp.arange(length, dtype=x.dtype)[:, None]).sum(1, "int32" if x.size < 2**31 else int)

    def concatenated(
        self, total: int, function: Callable[[Any, int], list[Any]], at_once: int, threads: int
    ) -> list[Any]:
        """A loop keeps one layer's intermediate results in memory, and is compiled once."""
        return lax.map(lambda first: [y[0] for y in function(first, 1)], jnp.arange(total))

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """What cannot fit is refused before it runs."""
        with self.scope():
            leaves, tree = jax.tree.flatten(arrays)
            leaves = [x if isinstance(x, jax.Array) else np.asarray(x) for x in leaves]
            compiled, needed = self._program(function, settings, tree, leaves)[1].result()
            if needed > _ALWAYS_FITS and needed > self.free_memory():
                raise TooLarge(
                    f"The float64 truth would need {needed / GIB:.1f} GiB on {self.name}, which has "
                    f"{self.free_memory() / GIB:.1f} GiB free. Use smaller arrays."
                )
            return compiled(*leaves)

    def run_and_fetch(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """They travel as one array, since each copy from a GPU takes as long as a pass over a large result."""
        form, bits = self.run(_in_one_array, (function, settings), *arrays)
        with self.scope():
            return form.of(np.asarray(bits))

    def _program(self, function: Callable[..., Any], settings: Any, tree: Any, leaves: Sequence[Any]) -> Any:
        like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return _program(Device(self.name), function, settings, tree, like)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """Of a tree of arrays that have been joined."""

    tree: Any
    leaves: tuple[tuple[Like, np.dtype], ...]  # each with the dtype in which it travels

    def of(self, bits: np.ndarray) -> Any:
        found, start = [], 0
        for like, wide in self.leaves:
            end = start + like.size * wide.itemsize // bits.itemsize
            found.append(bits[start:end].view(wide).astype(like.dtype).reshape(like.shape))
            start = end
        return jax.tree.unflatten(self.tree, found)


def _in_one_array(backend: Device, call: tuple[Callable[..., Any], Any], *arrays: Any) -> tuple[_Form, Any]:
    function, settings = call
    leaves, tree = jax.tree.flatten(function(backend, settings, *arrays))
    leaves = list(map(jnp.asarray, leaves))
    wide = [backend.widen(x) if is_floating(x) else x.astype("int64") for x in leaves]
    form = _Form(tree, tuple((Like(x.shape, x.dtype), own.dtype) for x, own in zip(leaves, wide, strict=True)))
    return form, jnp.concatenate([np.zeros(0, "int64"), *(x.ravel().view("int64") for x in wide)])


class Rehearsal(Device):
    """Runs nothing, and returns only shapes. The programs are compiled meanwhile, for the Device of the same name."""

    def put(self, x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        with self.scope():
            leaves, tree = jax.tree.flatten(arrays)
            leaves = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
            return self._program(function, settings, tree, leaves)[0]

    def run_and_fetch(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> None:
        self.run(_in_one_array, (function, settings), *arrays)


def require_room_for(arrays: Sequence[Any], outputs: Sequence[Any], device: str) -> None:
    """Refuses shapes with which no kernel could even be run."""
    backend = Device(judging_device(device))
    needed = _COPIES * sum(x.size * x.dtype.itemsize for x in (*arrays, *outputs))
    if needed > backend.free_memory():
        raise TooLarge(
            f"These arguments and their outputs would need {needed / GIB:.1f} GiB of memory on {backend.name}, "
            f"which has {backend.free_memory() / GIB:.1f} GiB free. Use smaller shapes."
        )


@functools.cache
def _compilers() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(cores())


@functools.lru_cache(maxsize=_KEPT)
def _program(backend: Device, function: Callable[..., Any], settings: Any, tree: Any, like: tuple[Any, ...]) -> Any:
    """The shapes of its results, and a future for the executable and the bytes that it needs."""
    flat = jax.jit(lambda *leaves: function(backend, settings, *jax.tree.unflatten(tree, leaves)))
    lowered = flat.lower(*like)

    def compile() -> tuple[Any, int]:
        with backend.scope():
            compiled = lowered.compile(quick_compilation(backend.name))
        analysis = compiled.memory_analysis()
        return compiled, analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0

    return lowered.out_info, _compilers().submit(compile)
