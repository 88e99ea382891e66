"""The pytest plugin: `--refops-device`, the `refops_device` fixture and the `gpu` marker.

It is loaded into every pytest run of an environment. So it lies outside the package, whose import starts JAX, and it
imports that only for the tests that use it.
"""

import functools
import inspect
import re
import subprocess
import sys
from typing import Any

import pytest

_OUR_MARKER = "gpu: needs a GPU, and is skipped without one"
_PACKAGES = ("checks", "refops")
_COUNT_GPUS = """
import ctypes
for library, start, count_of in (
    ("libcuda.so.1", "cuInit", "cuDeviceGetCount"),
    ("libamdhip64.so", "hipInit", "hipGetDeviceCount"),
):
    try:
        driver, count = ctypes.CDLL(library), ctypes.c_int()
    except OSError:
        continue
    if getattr(driver, start)(0) == 0 and getattr(driver, count_of)(ctypes.byref(count)) == 0 and count.value:
        print("found")
"""


@functools.cache
def _has_gpu() -> bool:
    """Asks the driver, since any one framework may be a CPU build.

    That is done in another process, because one that has started CUDA can neither fork nor choose its devices.
    """
    return "found" in subprocess.run([sys.executable, "-I", "-c", _COUNT_GPUS], capture_output=True, text=True).stdout


def _devices() -> Any:
    """Raises ImportError if a module of the user's hides the package."""
    from refops._entry import import_checks

    return import_checks("core.devices")


def _chosen(config: pytest.Config) -> str | None:
    given = config.getoption("--refops-device")
    if given in (None, "cpu", "gpu"):
        return given
    return _devices().parse_device(given)


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the device for the refops_device fixture: cpu or gpu. Default: a GPU if there is one."
    parser.getgroup("refops").addoption("--refops-device", help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _OUR_MARKER)
    try:
        device = _chosen(config)
    except (ImportError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    if device and device.startswith("gpu") and not _has_gpu():
        raise pytest.UsageError(f"--refops-device {device}: this machine has no GPU. Use cpu, or leave the option out.")


def _has_its_own_marker(config: pytest.Config) -> bool:
    return any(re.match(r"\s*gpu\s*([:(]|$)", line) for line in config.getini("markers") if line is not _OUR_MARKER)


def _uses_refops(item: pytest.Item) -> bool:
    """Through the fixture, or through an import of its module."""
    if "refops_device" in getattr(item, "fixturenames", ()):
        return True
    if "refops" not in sys.modules or not hasattr(item, "module"):
        return False
    for thing in vars(item.module).values():
        name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
        if str(name).partition(".")[0] in _PACKAGES:
            return True
    return False


@pytest.hookimpl(trylast=True)  # after -m and -k, so that the driver is asked only for tests that will run
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    marked, device = [item for item in items if item.get_closest_marker("gpu")], _chosen(config)
    if device is None and _has_its_own_marker(config):
        marked = list(filter(_uses_refops, marked))
    on_cpu = device is not None and device.startswith("cpu")
    if marked and (on_cpu or not _has_gpu()):
        skip = pytest.mark.skip(reason="needs a GPU, and " + ("the device is cpu" if on_cpu else "there is none"))
        for item in marked:
            item.add_marker(skip)


@pytest.fixture
def refops_device(request: pytest.FixtureRequest) -> str:
    """The device to pass to `verify` and `assert_matches`."""
    _devices()
    return _chosen(request.config) or ("gpu" if _has_gpu() else "cpu")
