import os

import pytest

# Two CPU devices let the tests compare devices without a GPU.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest_plugins = ["refops._pytest", "pytester"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["host", "device"])
def judged_on(request, monkeypatch):
    """Sends `assert_close` down one of its two paths, whatever the size."""
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 2**40 if request.param == "host" else -1)
