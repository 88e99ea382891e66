"""Device names: `cpu` or `gpu`, with `:n` for any but the first."""

import contextlib
import os
import pathlib
import platform
import re
from typing import Any

import jax

from checks.errors import UsageError


def parse_device(given: Any) -> str:
    text = f"{given.platform}:{given.id}" if isinstance(given, jax.Device) else str(given)
    match = re.fullmatch(r"/?(?:device:)?(cpu|gpu|cuda|rocm)(?::(\d+))?", text.strip().lower())
    if not match:
        raise UsageError(f"Unknown device {given!r}. Use cpu, gpu, or gpu:1 for a second GPU.")
    return device_name("cpu" if match[1] == "cpu" else "gpu", int(match[2] or 0))


def device_name(kind: str, index: int | None) -> str:
    return f"{kind}:{index}" if index else kind


def split(device: str) -> tuple[str, int]:
    kind, _, index = device.partition(":")
    return kind, int(index or 0)


def missing(device: str, library: str, found: int, remedy: str) -> UsageError:
    kind = split(device)[0].upper()
    if found:
        return UsageError(f"There is no device {device}: {library} sees {found} {kind}(s), numbered from 0.")
    return UsageError(f"{library} sees no {kind} on this machine. {remedy}, or use the device cpu.")


def jax_device(device: str) -> Any:
    kind, index = split(device)
    try:
        found = jax.local_devices(backend=kind)
    except RuntimeError:
        found = []
    if index >= len(found):
        if kind == "cpu" and not found:
            raise UsageError("JAX has no CPU backend, which the truth needs. Add cpu to JAX_PLATFORMS.")
        raise missing(device, "JAX", len(found), 'With an NVIDIA driver, run: pip install "jax[cuda13]" (or cuda12)')
    return found[index]


def start_jax_frugally() -> None:
    """Start JAX, unless it has started already, so that it leaves GPU memory for the subject's framework."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    was_set = name in os.environ
    os.environ.setdefault(name, "false")
    try:
        jax.devices()
    finally:
        if not was_set:
            del os.environ[name]


def cpu_description() -> tuple[str, str]:
    """The processor's name and its instruction sets."""
    with contextlib.suppress(OSError):
        fields = dict(
            re.findall(r"(?m)^(model name|flags|Features)\s*: (.+)", pathlib.Path("/proc/cpuinfo").read_text())
        )
        return fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", "")
    return platform.processor() or platform.machine(), ""


def host_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")


def require_room(elements: int) -> None:
    """The host's judge holds some 30 float64 copies of the largest array at once."""
    if (needed := 240 * elements) > host_memory():
        raise UsageError(
            f"Judging arrays of {elements:,} elements would need {needed / 2**30:.1f} GiB of host memory, and there "
            f"is {host_memory() / 2**30:.1f} GiB. Use smaller shapes, or judge a slice of the batch at a time."
        )
