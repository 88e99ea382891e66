"""JAX's devices, and the settings under which refops' own programs run."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax

from checks.core.devices import device_name, host_memory, is_gpu, missing, split
from checks.core.errors import UsageError, first_line, needing_a_live_device
from refops.toolkit import enable_x64, standard_promotion

_NO_BACKEND = RuntimeError, AssertionError  # JAX asserts if JAX_PLATFORMS names only a GPU, and there is none
# XLA's default code generator takes longer over each fusion than its older one does, whatever LLVM is asked to do.
_HASTY_ON_A_CPU: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_HASTY_ON_A_CPU["xla_cpu_parallel_codegen_split_count"] = 1
_MOST_FOR_HASTY_CODE = 2**21  # elements, in all runs of a program. With more, slow code costs what its haste saves.
_NO_MESH = jax.sharding.AbstractMesh((), ())


def devices_of(kind: str) -> list[Any]:
    try:
        return jax.local_devices(backend=kind)
    except _NO_BACKEND:
        return []


def jax_device(device: str) -> Any:
    kind, index = split(device)
    found = devices_of(kind)
    if kind == "cpu" and not found:
        raise UsageError("JAX has no CPU backend, which the truth needs. Add cpu to JAX_PLATFORMS.")
    if index >= len(found):
        raise missing(device, "JAX", len(found), 'With an NVIDIA driver, run: pip install "jax[cuda13]" (or cuda12)')
    return found[index]


@functools.cache
def _name_of(device: Any) -> str:
    return device_name(device.platform, devices_of(device.platform).index(device))


def place_of(x: jax.Array) -> str:
    return " and ".join(sorted(map(_name_of, x.sharding.device_set)))


def first_place(place: str) -> str:
    """The device that stands for a sharded array's, in a report and for the truth."""
    return place.partition(" and ")[0]


def free_memory(device: str) -> float:
    """In bytes, within JAX's own limit. What other frameworks and processes hold of a GPU is not known to it."""
    stats = jax_device(device).memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else host_memory()


def start_jax_frugally() -> None:
    """Start JAX, unless it has started already, so that it leaves GPU memory for the subject's framework."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    was_set = name in os.environ
    os.environ.setdefault(name, "false")
    try:
        jax.devices()
    except _NO_BACKEND as error:
        raise UsageError(
            f"JAX could not start: {first_line(error)}\n"
            "If the GPU is full, free some of its memory. With JAX_PLATFORMS=cpu, JAX does without the GPU."
        ) from error
    finally:
        if not was_set:
            os.environ.pop(name, None)


def quick_compilation(device: str) -> Any:
    """Options for refops' own programs, which run too few times to repay tuning.

    Untuned, XLA's own products take eight times as long in float64 as those of cuBLAS.
    """
    return {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False} if is_gpu(device) else None


def hasty_compilation(device: str, elements: int) -> Any:
    """Options for a program that gets so many elements in all its runs. On a CPU it compiles four times as fast."""
    if is_gpu(device) or elements > _MOST_FOR_HASTY_CODE:
        return quick_compilation(device)
    return _hasty_options()


@functools.cache
def _hasty_options() -> dict[str, Any]:
    known = {}
    for name, value in _HASTY_ON_A_CPU.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA refuses an option that it has retired
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known


def judging_device(device: str) -> str:
    """Where large results of this device are judged. JAX may be a build without CUDA."""
    kind, index = split(device)
    return device if index < len(devices_of(kind)) else "cpu"


def keep_jax_off_the_gpu() -> None:
    """For a worker process of our own, before JAX has started in it."""
    jax.config.update("jax_platforms", "cpu")


def require_alive(device: str) -> None:
    """Refuses a GPU that a kernel has killed, where the next one would be blamed for the same error."""
    if is_gpu(device := judging_device(device)):
        with needing_a_live_device(), plain_settings(jax_device(device)):
            jax.device_get(jax.device_put(0, jax_device(device)))


def mesh_in_force() -> Any:
    """The one that `jax.set_mesh` has set, or None."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


@contextlib.contextmanager
def in_mesh(mesh: Any) -> Iterator[None]:
    """As `jax.set_mesh`, but also inside a trace, where only the mesh's axes count. None sets the caller's aside."""
    with contextlib.ExitStack() as stack:
        if mesh is not None or not jax.sharding.get_abstract_mesh().empty:
            try:
                stack.enter_context(jax.set_mesh(mesh))
            except ValueError:  # JAX has no public way to ask whether it is tracing
                stack.enter_context(jax.sharding.use_abstract_mesh(_NO_MESH if mesh is None else mesh.abstract_mesh))
        yield


_is_plain = contextvars.ContextVar("is_plain", default=False)


def plain_settings(device: Any, x64: bool = True) -> contextlib.AbstractContextManager[None]:
    """JAX as the truth needs it, whatever the caller has switched on. Most calls come from inside another."""
    is_as_asked = jax.enable_x64.value == x64 and jax.default_device.value is device
    if _is_plain.get() and is_as_asked and jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return _plain_settings(device, x64)


@contextlib.contextmanager
def _plain_settings(device: Any, x64: bool) -> Iterator[None]:
    with enable_x64(x64), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        with standard_promotion(), jax.transfer_guard("allow"), jax.default_device(device), in_mesh(None):
            outside = _is_plain.set(True)
            try:
                yield
            finally:
                _is_plain.reset(outside)


def callers_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a way back from `plain_settings` to those that are in force now, which the caller's own code needs."""
    options = (jax.enable_x64, jax.default_device, jax.numpy_dtype_promotion, jax.numpy_rank_promotion)
    settings: list[tuple[Any, Any]] = [(option, option.value) for option in options]
    settings += [(in_mesh, mesh_in_force()), (jax.disable_jit, jax.config.values["jax_disable_jit"])]

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if _is_plain.get():
                stack.callback(_is_plain.reset, _is_plain.set(False))
                for option, value in settings:
                    stack.enter_context(option(value))
            yield

    return restored
