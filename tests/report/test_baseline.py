"""What a baseline calls new."""

import dataclasses

import numpy as np
import pytest

import checks
import refops
from checks.report import baseline, json_file


def result(**fields):
    usual = {"op": "sin", "subject": "torch", "device": "cpu", "dtype": "float32", "case": "random"}
    return checks.Result(**usual | {"quantity": "value", "verdict": "pass"} | fields)


def run_of(results, **flags):
    return checks.Report(results, environment={"run": {"shard": "1/1"} | flags})


def news(now, before):
    return checks.Report(baseline.compare(now, before).results).failures


@pytest.mark.parametrize(
    ("op", "dtype", "old", "alike", "worse"),
    [
        ("tanh", "float32", 1.00002, 1.00003, -1),
        ("tanh", "float32", 1.0001, 1.0002, 1.0003),
        ("relu", "float32", 1.00002, 1.00003, 1.001),  # exact, so it has no units
        ("tanh", "bfloat16", 1.012, 1.015, 1.04),  # within a few units
    ],
)
def test_an_error_that_grew_severalfold_is_new(tmp_path, op, dtype, old, alike, worse):
    def scaled(factor):
        plain = np.tanh if op == "tanh" else lambda x: np.maximum(x, 0)
        kernel = lambda x: (plain(x.astype(float)) * factor).astype(x.dtype)
        return checks.verify(kernel, refops.OPS[op], framework="numpy", dtypes=[dtype], cases=["random"])

    scaled(old).save(tmp_path / "old.json")
    before = json_file.load(tmp_path / "old.json")
    assert before.failures and not news(scaled(alike), before)
    (found,) = news(scaled(worse), before)
    assert "Worse than in the baseline" in str(found)


@pytest.mark.parametrize(
    ("changes", "is_new"),
    [
        ({"wrong": 3, "units": 20}, False),
        ({"wrong": 900}, True),
        ({"units": 1e4}, True),
        ({"symptom": "with gradients switched off"}, False),  # the first release stored none
    ],
)
def test_a_misplaced_nan_hides_nothing_beside_it(changes, is_new):
    old = result(verdict="fail", kind="nan", wrong=1, elements=1024, units=0.5)
    assert bool(news(run_of([dataclasses.replace(old, **changes)]), run_of([old]))) == is_new


def test_another_exception_is_new():
    raised = lambda name: run_of([result(verdict="error", kind="raised", symptom=name)])
    assert news(raised("IndexError"), raised("ValueError")) and not news(raised("ValueError"), raised("ValueError"))


def test_a_gradient_that_has_gone_is_new(torch):
    def check(kernel):
        return checks.verify(kernel, refops.mse_loss, params={"reduction": "none"}, framework="torch", cases=["random"])

    loss = lambda x, y: (x - y).square()
    before = check(loss)
    assert not news(check(lambda a, b: loss(a, b)), before)
    for kernel in (lambda x, y: loss(x, y).detach(), lambda x, y: loss(x, y.detach())):
        assert check(kernel).ok
        assert any("no longer" in found.message for found in news(check(kernel), before))


@pytest.mark.parametrize(
    ("gone", "flag"),
    [
        ({"op": "cos"}, "op"),
        ({"op": "cos"}, "shard"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"device": "gpu"}, "device"),
        ({"case": "nan"}, "skip"),
        ({"case": "huge.n"}, "effort"),
        ({"quantity": "grad"}, "order"),
    ],
)
def test_a_check_is_lost_unless_a_flag_left_it_out(gone, flag):
    before = run_of([result(), result(**gone)])
    (found,) = news(run_of([result()], seed=1), before)
    assert (found.verdict, found.kind) == ("error", "missing") and "no longer made" in found.message
    narrower = run_of([result()], **{flag: "other"})
    assert not news(narrower, before) and baseline.compare(narrower, before).not_asked_for == 1


def test_a_narrower_run_still_loses_what_it_asked_for():
    before = run_of([result(), result(quantity="grad"), result(case="nan")])
    lacking = result(case="", verdict="unsupported", message="It has no such op.")
    assert news(run_of([result()], case=["random"]), before)[0].quantity == "grad"
    assert "It has no such op." in news(run_of([lacking], case=["random"]), before)[0].message


def test_a_crash_or_an_interruption_is_not_told_twice():
    before = run_of([result(), result(quantity="grad")])
    assert [found.kind for found in news(run_of([result(verdict="error", kind="crashed")]), before)] == ["crashed"]
    assert not news(dataclasses.replace(run_of([result()]), complete=False), before)


@pytest.mark.parametrize(("units", "is_new"), [(11, False), (60, True)])
def test_another_release_had_other_cases_but_the_same_unit(units, is_new):
    dtype = "bfloat16"
    failing = lambda units: result(verdict="fail", kind="inaccurate", dtype=dtype, units=units)
    before = run_of([failing(10), result(dtype=dtype, case="retired")])
    before.environment["versions"] = {"refops": "0.1.0"}
    assert [found.kind for found in news(run_of([failing(units)]), before)] == ["inaccurate"] * is_new
