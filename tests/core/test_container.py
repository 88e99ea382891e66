"""A container's limits, from made-up control groups."""

import math

import pytest

from checks.cli.running import usable_cores
from checks.core import container, devices

GIB = 2**30
VERSION_1 = {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": GIB}


@pytest.fixture
def inside(tmp_path, monkeypatch):
    def inside(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    for name in ("cpu_limit", "memory_limit"):
        monkeypatch.setattr(container, name, getattr(container, name).__wrapped__)
    return inside


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 3, GIB),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": GIB}, 2, GIB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, math.inf),
        ("4:cpu,cpuacct:/docker/1\n3:memory:/docker/1", VERSION_1, 1, GIB),
        ("4:cpu,cpuacct:/", VERSION_1 | {"cpu/cpu.cfs_quota_us": -1}, 64, math.inf),
        ("", {}, 64, math.inf),
    ],
)
def test_the_limits_are_read(inside, membership, files, cores, memory):
    inside(membership, files)
    assert (devices.cores(), container.memory_limit()) == (cores, memory)


def test_workers_and_sizes_keep_to_them(inside):
    inside("0::/", {"memory.max": 4 * GIB})
    assert usable_cores() == 2
    with pytest.raises(ValueError, match="there is 4.0 GiB"):
        devices.require_room(2**25)
