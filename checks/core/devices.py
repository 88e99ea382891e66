"""Device names (`cpu` or `gpu`, with `:n` for any but the first), and what the host has."""

import contextlib
import math
import os
import pathlib
import platform
import re
from typing import Any

from checks.core import container
from checks.core.errors import UsageError

GIB = 2**30
_BYTES_TO_JUDGE = 240  # for each element: the host's judge holds some 30 float64 copies of the largest array at once


def parse_device(given: Any) -> str:
    """From text, or from any framework's object for a device."""
    text = f"{given.platform}:{given.id}" if hasattr(given, "platform") else str(given)
    match = re.fullmatch(r"/?(?:device:)?(cpu|gpu|cuda|rocm)(?::(\d+))?", text.strip().lower())
    if not match:
        raise UsageError(f"Unknown device {given!r}. Use cpu, gpu, or gpu:1 for a second GPU.")
    return device_name("cpu" if match[1] == "cpu" else "gpu", int(match[2] or 0))


def device_name(kind: str, index: int | None) -> str:
    return f"{kind}:{index}" if index else kind


def split(device: str) -> tuple[str, int]:
    kind, _, index = device.partition(":")
    return kind, int(index or 0)


def is_gpu(device: str) -> bool:
    return device.startswith("gpu")


def missing(device: str, library: str, found: int, remedy: str) -> UsageError:
    kind = split(device)[0].upper()
    if found:
        return UsageError(f"There is no device {device}: {library} sees {found} {kind}(s), numbered from 0.")
    return UsageError(f"{library} sees no {kind} on this machine. {remedy}, or use the device cpu.")


def cpu_description() -> tuple[str, str]:
    """The processor's name and its instruction sets."""
    with contextlib.suppress(OSError):
        text = pathlib.Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"(?m)^(model name|flags|Features)\s*: (.+)", text))
        return fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", "")
    return platform.processor() or platform.machine(), ""


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(count, container.cpu_limit()))


def host_memory() -> float:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min(installed, container.memory_limit())


def require_room(elements: int) -> None:
    needed = _BYTES_TO_JUDGE * elements
    if needed > host_memory():
        raise UsageError(
            f"Judging arrays of {elements:,} elements would need {needed / GIB:.1f} GiB of host memory, and there "
            f"is {host_memory() / GIB:.1f} GiB. Use smaller shapes, or judge a slice of the batch at a time."
        )
