"""The pytest plugin: `--refops-device`, the `refops_device` fixture and the `gpu` marker.

It is loaded into every pytest run, so `checks` is imported only by those that use it.
"""

import ctypes
import functools
from typing import Any

import pytest

from refops._entry import import_checks


@functools.cache
def _has_gpu() -> bool:
    """Asks the driver, since any one framework may be a CPU build."""
    for library, start, count_of in (
        ("libcuda.so.1", "cuInit", "cuDeviceGetCount"),
        ("libamdhip64.so", "hipInit", "hipGetDeviceCount"),
    ):
        try:
            driver, count = ctypes.CDLL(library), ctypes.c_int()
        except OSError:
            continue
        if getattr(driver, start)(0) == 0 and getattr(driver, count_of)(ctypes.byref(count)) == 0 and count.value:
            return True
    return False


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the device for the refops_device fixture: cpu or gpu. Default: a GPU if there is one."
    parser.getgroup("refops").addoption("--refops-device", help=text)


def _chosen(config: pytest.Config) -> str | None:
    given = config.getoption("--refops-device")
    return None if given is None else import_checks("core.devices").parse_device(given)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    try:
        device = _chosen(config)
    except (ImportError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    if device and device.startswith("gpu") and not _has_gpu():
        raise pytest.UsageError(f"--refops-device {device}: this machine has no GPU. Use cpu, or leave the option out.")


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    marked = [item for item in items if item.get_closest_marker("gpu")]
    on_cpu = (_chosen(config) or "").startswith("cpu")
    if marked and (on_cpu or not _has_gpu()):
        for item in marked:
            item.add_marker(
                pytest.mark.skip(reason="needs a GPU, and " + ("the device is cpu" if on_cpu else "there is none"))
            )


@pytest.fixture
def refops_device(request: pytest.FixtureRequest) -> str:
    """The device to pass to `verify` and `assert_matches`."""
    import_checks("core.devices")  # says so if another module hides the package
    return _chosen(request.config) or ("gpu" if _has_gpu() else "cpu")
