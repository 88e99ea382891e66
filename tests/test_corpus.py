"""A slice of the corpus, and the causes that findings name. `benchmarks/catch_rate.py` runs all of it."""

import pytest

pytest.importorskip("torch")

from corpus import ENTRIES  # noqa: E402

BY_NAME = {entry.name: entry for entry in ENTRIES}


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.framework != "jax"][::6], ids=lambda entry: entry.name)
def test_the_fault_is_caught_and_its_twin_passes(entry):
    assert entry.check(entry.faulty).failures
    report = entry.check(entry.sound)
    assert report.ok, str(report)
