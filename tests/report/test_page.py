"""The heading and the title of a report's page say what was checked."""

import html
import re

import numpy as np
import pytest

import checks
import refops
from checks.core.result import REMARK
from checks.report import merging, page


def result(**fields):
    usual = {"op": "relu", "subject": "jax", "device": "cpu", "dtype": "float32", "case": "random"}
    return checks.Result(**usual | {"quantity": "value", "verdict": "pass", "sizes": {"N": 8}} | fields)


def said(report):
    """What was checked, and the verdict, once title and heading are seen to agree on both."""
    document = page.document(report)
    checked, headline = re.search(r"<h1[^>]*>refops: ([^<]*)<br> <small>([^<]*)</small></h1>", document).groups()
    verdict, _, in_the_title = re.search(r"<title>refops: ([^<]*)</title>", document)[1].partition(" · ")
    assert in_the_title == checked and headline.startswith(verdict)
    return html.unescape(checked), verdict


def test_a_kernel():
    dtypes = ["float32", "float16"]
    report = checks.verify(lambda x: np.fmax(x, 0), refops.relu, framework="numpy", dtypes=dtypes, cases="nan")
    assert said(report) == ("numpy against relu, on cpu, in float32 and float16", "1 finding")


def test_only_a_sweep_that_ran_was_at_every_input():
    def broken(x):
        raise RuntimeError("It does not run.")

    swept, stopped = (checks.sweep(fn, refops.abs, dtype="float16", framework="numpy") for fn in (np.abs, broken))
    assert said(swept.report) == ("numpy against abs, on cpu, in float16, at every input", "OK")
    assert said(stopped.report) == ("numpy against abs, on cpu, in float16", "1 finding")


def test_an_audit_has_no_reference(torch):
    def model(x):
        return x.exp().sin()

    report = checks.audit(model, torch.ones(3))
    assert {r.op for r in report.results} == {"aten.exp", "aten.sin", "aten.cos", "aten.mul"}
    assert said(report) == ("4 ops (model), on cpu, in float32", "OK")


def test_merged_shards(tmp_path):
    for number, ops in enumerate([("exp", "log"), ("sin", "cos")], 1):
        results = [result(op=op, device=device) for op in ops for device in ("gpu", "cpu", "cpu vs gpu")]
        checks.Report(results, environment={"run": {"shard": f"{number}/2"}}).save(tmp_path / f"{number}.json")
    merged = merging.merge([tmp_path / "1.json", tmp_path / "2.json"])
    assert said(merged) == ("jax against 4 references, on gpu and cpu, in float32", "OK")


@pytest.mark.parametrize(
    ("results", "checked", "verdict"),
    [
        ([], "an empty run", "NOTHING CHECKED"),
        ([result(verdict="unsupported", sizes={})], "relu (jax), on cpu, in float32", "NOTHING CHECKED"),
        (
            [result(), result(op="exp", device="gpu", dtype="complex64", verdict="unsupported")],
            "jax against relu, on cpu, in float32",
            "OK",
        ),
        (
            [result(), result(op="", verdict="unsupported", symptom=REMARK)],
            "jax against relu, on cpu, in float32",
            "OK",
        ),
        ([result(op=f"op{n}", subject="refops") for n in range(171)], "its own 171 ops, on cpu, in float32", "OK"),
        (
            [result(op=f"problem{n // 2}", subject=f"{n}.py", dtype="", verdict="fail") for n in range(6)],
            "6 subjects against problem0, problem1 and problem2, on cpu",
            "6 findings",
        ),
    ],
    ids=["empty", "nothing ran", "what did not run", "a remark", "the references", "solutions"],
)
def test_what_is_named(results, checked, verdict):
    assert said(checks.Report(results)) == (checked, verdict)


def test_names_stay_text():
    name = "</title></h1><script>&amp;$checked"
    checked, _ = said(checks.Report([result(op=name, subject=name, device=name, dtype=name)]))
    assert checked == f"{name} against {name}, on {name}, in {name}"
