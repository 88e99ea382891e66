import os

import pytest

# Two CPU devices let the tests compare devices without a GPU.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Inductor would first build and load a trial program for each instruction set that the CPU reports.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

pytest_plugins = ["refops._pytest", "pytester", "tests.economy", "tests.sample"]


@pytest.fixture(autouse=True)
def light_effort(request, monkeypatch):
    """Large sizes and thousands of launches take most of a run's time. Only tests marked `full_effort` have them."""
    if not any(map(request.node.get_closest_marker, ("full_effort", "gpu"))):
        monkeypatch.setattr("checks.cases.sizes.Sizer.huge", lambda sizer, names=(): [])
        monkeypatch.setattr("checks.cases.sizes.Sizer.tiled", lambda sizer: [])
        monkeypatch.setattr("checks.kernels.launches.LAUNCHES", 4)
        monkeypatch.setattr("checks.kernels.pool._MOST_CALLS", 2)


def pytest_configure(config):
    config.addinivalue_line("markers", "full_effort: `verify` runs all its default cases")
    config.addinivalue_line("markers", "four_ranks: a test in tests/ranks that runs on four processes")


@pytest.fixture
def torch(request):
    module = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not module.cuda.is_available():
        pytest.skip("this is a CPU build of PyTorch")
    return module


@pytest.fixture(params=["host", "device"])
def judged_on(request, monkeypatch):
    """Sends `assert_close` down one of its two paths, whatever the size."""
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 2**40 if request.param == "host" else -1)
