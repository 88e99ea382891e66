"""The limits that Linux's control groups put on this process, as in a container or a CI job."""

import functools
import math
import pathlib

_GROUPS, _MEMBERSHIP = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")


def _words(path: pathlib.Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _folders(controller: str) -> list[pathlib.Path]:
    """Our group and those above it, since each may set a limit. Inside a container only the topmost may exist."""
    found = []
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # version 2 has one tree for all
            own = pathlib.Path(group.lstrip("/"))
            found += [_GROUPS / (controller if controllers else "") / folder for folder in (own, *own.parents)]
    return found


@functools.cache
def cpu_limit() -> float:
    """In cores. A group may run for a quota of time in each period; "max" and -1 stand for no limit."""
    limits = []
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=math.inf)


@functools.cache
def memory_limit() -> float:
    """In bytes."""
    files = [folder / name for folder in _folders("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min((int(word) for file in files for word in _words(file) if word.isdecimal()), default=math.inf)
