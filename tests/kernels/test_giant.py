"""How the giant case reads an exception, on a stand-in size. The real size is in test_gpu.py."""

import pytest

import checks
import refops
from checks.kernels import giant


@pytest.fixture
def verify_raising(monkeypatch):
    monkeypatch.setattr(giant, "ELEMENTS", 2**12)

    def run(error):
        def kernel(x):
            raise error

        return checks.verify(kernel, refops.relu, cases="giant")

    return run


def test_an_illegal_access_is_the_kernels_fault(verify_raising):
    (finding,) = verify_raising(RuntimeError("CUDA error: an illegal memory access was encountered")).failures
    assert (finding.case, finding.verdict) == ("giant", "error") and "32 bits" in finding.cause


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory"),
        RuntimeError("RESOURCE_EXHAUSTED: the allocator gave up"),
        RuntimeError("failed to allocate memory"),
        MemoryError(),
    ],
)
def test_a_full_device_is_refused_with_the_size(verify_raising, error):
    with pytest.raises(ValueError, match="GiB of free GPU memory"):
        verify_raising(error)
