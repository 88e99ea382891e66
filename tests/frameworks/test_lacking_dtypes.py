"""Each library has its own words for a dtype that one of its ops lacks."""

import numpy as np
import pytest

from checks.frameworks import registry
from checks.kernels.job import Job
from checks.kernels.runner import Runner
from checks.report.report import Report

REFUSALS = [
    "it doesn't handle types other than float",
    "the input must be float32 or float64",
    "attr 'T' of half is not in the list of allowed values",
]


@pytest.mark.parametrize("words", REFUSALS)
@pytest.mark.parametrize(("always", "verdicts"), [(True, {"unsupported"}), (False, {"pass", "error"})])
def test_a_dtype_is_lacking_only_if_the_plain_case_is_refused_too(words, always, verdicts, monkeypatch):
    def exp(x):
        if always or x.size == 0:
            raise ValueError(words)
        return np.exp(x)

    monkeypatch.setitem(registry.table("numpy"), "exp", exp)
    job = Job(reference="exp", framework="numpy", dtype="float32", only=("random", "empty"), order=0)
    assert {result.verdict for result in Runner(job).results()} == verdicts


def test_an_empty_batch_alone_is_no_pass_for_a_dtype_that_is_lacking(monkeypatch):
    def exp(x):
        if x.size:
            raise NotImplementedError("not implemented for float32")
        return x

    monkeypatch.setitem(registry.table("numpy"), "exp", exp)
    job = Job(reference="exp", framework="numpy", dtype="float32", only=("random", "empty"), order=0)
    report = Report(list(Runner(job).results()))
    assert not report.ok and "NOTHING CHECKED (1 pass" in str(report)
