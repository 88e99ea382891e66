import pytest

from checks.core.spec import Cost


@pytest.fixture
def sliced(monkeypatch):
    """Sends small cases down the path of large ones: made on a device from blocks, and judged in slices."""
    for limit in ("HOST_BESIDE_A_GPU", "HOST_ALONE"):
        monkeypatch.setattr(f"checks.judge.backends.{limit}", Cost(2**30, 2**13, 2**6))
    monkeypatch.setattr("checks.judge.slices.LARGEST_ON_A_CPU", 2**13)
    monkeypatch.setattr("checks.cases.blocks.LARGEST_BLOCK", 2**12)
