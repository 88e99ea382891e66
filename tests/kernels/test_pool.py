"""The many calls of the case `pooled` are judged together where their rows are independent."""

import numpy as np
import pytest

import checks
import refops
from checks.kernels import pool
from checks.kernels.attempt import Attempt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.full_effort

CALLS = 64


def losses(x, labels):
    return torch.nn.functional.cross_entropy(x.float(), labels, reduction="none").to(x.dtype)


def examples(classes=64):
    rng = np.random.default_rng(0)
    return torch.tensor(rng.normal(size=(8, classes))).bfloat16(), torch.tensor(rng.integers(classes, size=8))


@pytest.fixture
def judged_rows(monkeypatch):
    """Of each case that the pool has judged."""
    rows = []

    class Watched(Attempt):
        @classmethod
        def of(cls, subject, outcome, expected):
            rows.append(len(expected.case.arrays[0]))
            return Attempt.of(subject, outcome, expected)

    monkeypatch.setattr(pool, "Attempt", Watched)
    return rows


@pytest.mark.parametrize("reference", [losses, refops.cross_entropy])
def test_sound_calls_are_judged_as_one_case_though_the_kernel_gets_each_alone(judged_rows, reference):
    given = set()

    def kernel(x, labels):
        given.add(len(x))
        return losses(x, labels)

    report = checks.verify(kernel, reference, *examples(), cases=["pooled"])
    assert report.ok and given == {8} and judged_rows == [8 * CALLS] * 2
    assert [result.elements for result in report.results] == [8 * CALLS, 8 * CALLS * 64]


def test_larger_calls_are_judged_in_groups_and_none_is_left_out(judged_rows):
    report = checks.verify(losses, losses, *examples(classes=700), cases=["pooled"], order=0)
    assert report.ok and len(judged_rows) == 3 and sum(judged_rows) == report.results[0].elements == 8 * CALLS


@pytest.mark.parametrize("classes", [64, 700])
def test_an_error_of_one_per_cent_is_found_and_shown_in_one_of_the_calls(classes):
    def kernel(x, labels):
        return (1.01 * losses(x.float(), labels)).to(x.dtype)

    report = checks.verify(kernel, losses, *examples(classes), cases=["pooled"], order=0)
    assert [finding.case for finding in report.failures] == ["pooled"]
    assert "On average" in report.failures[0].message and report.failures[0].at[1] < 8


def test_a_fault_in_one_row_of_one_call_is_not_lost_among_the_others():
    calls = []

    def kernel(x, labels):
        calls.append(None)
        y = losses(x, labels)
        y[3] *= 1.25 if len(calls) == CALLS // 2 else 1
        return y

    report = checks.verify(kernel, losses, *examples(), cases=["pooled"], order=0)
    assert [(result.verdict, result.at) for result in report.results] == [("fail", (0, 3))]


@pytest.mark.parametrize("function", [torch.nn.functional.cross_entropy, lambda x, labels: x.sum(-1).cumsum(0)])
def test_calls_whose_rows_are_not_independent_are_judged_one_by_one(judged_rows, function):
    assert checks.verify(function, function, *examples(), cases=["pooled"], order=0).ok
    assert judged_rows == [8] * CALLS


def test_a_gate_keeps_the_truth_of_each_group_apart():
    with checks.prepare(losses, *examples(classes=700), cases=["pooled"]) as gate:
        assert gate(losses).ok and gate(lambda x, labels: losses(x, labels)).ok
        assert not gate(lambda x, labels: (1.01 * losses(x.float(), labels)).to(x.dtype)).ok
