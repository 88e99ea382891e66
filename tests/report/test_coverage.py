"""Every verdict has a scope: what ran, what was refused, and where a run had to stop."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.report import json_file, page
from tests.helpers import normal


def softmax(x):
    return refops.oracle(refops.softmax)(x).astype(x.dtype)


def verify(kernel, *examples, **options):
    return checks.verify(kernel, refops.softmax, *examples, framework="numpy", **options)


def test_it_is_printed_and_stored(torch, tmp_path):
    kernel = lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)
    report = checks.verify(kernel, refops.rms_norm, framework="torch", cases=["random", "tall", "repeated"])
    coverage = report.coverage
    assert coverage.sizes == {"N": (8, 4099), "D": (8, 64)} and coverage.gradients == ("x", "weight")
    assert coverage.dtypes == ("float32",) and 1e-6 < coverage.sensitivity < 1e-4 and coverage.deterministic
    line = "Covered: float32; N 8 to 4,099, D 8 to 64; gradients of x, weight."
    assert line in str(report) and line in report._repr_html_() and line in page.document(report)
    (tmp_path / "r.json").write_text(json_file.dumps(report))
    assert json.loads(json_file.dumps(report))["coverage"]["gradients"] == ["x", "weight"]
    assert json_file.load(tmp_path / "r.json").coverage == coverage
    gain = 1 + coverage.sensitivity
    assert not checks.verify(lambda x, w: gain * kernel(x, w), refops.rms_norm, framework="torch", cases=["random"]).ok


def test_a_refused_shape_is_a_gap_but_an_accident_and_an_empty_batch_are_errors():
    def strict(x):
        assert x.shape[-1] % 64 == 0, "rows must be whole blocks"
        return softmax(x)

    report = verify(strict)
    assert (
        report.ok and "whole blocks" in report.coverage.refused["ragged.all"] and "Refused by the kernel" in str(report)
    )
    assert 257 not in report.coverage.sizes["D"]
    assert not verify(lambda x: softmax(x.reshape(len(x), -1, 64).reshape(x.shape)), cases=["ragged"]).ok

    def needs_a_row(x):
        if not len(x):
            raise ValueError("no rows")
        return softmax(x)

    assert [finding.case for finding in verify(needs_a_row).failures] == ["empty.batch"]


def test_a_kernel_that_refuses_everything_or_some_values_has_failed():
    def never(x):
        raise ValueError("unsupported shape")

    def no_nan(x):
        assert not np.isnan(x).any()
        return softmax(x)

    assert verify(never).failures and verify(never, normal(4, 64)).failures and verify(no_nan, cases=["nan"]).failures


@pytest.mark.parametrize(("error", "is_fatal"), [("an illegal memory access", True), ("invalid argument", False)])
def test_the_input_that_killed_the_device_is_named_even_if_the_shrinker_made_it(error, is_fatal):
    calls_after = []

    def kernel(x):
        if x.shape[-1] == 1 or (calls_after and is_fatal):
            calls_after.append(x.shape)
            raise RuntimeError(f"CUDA error: {error}")
        return softmax(x) + 1

    report = verify(kernel, skip=["single"])
    assert report.complete != is_fatal
    if is_fatal:
        (finding,) = [finding for finding in report.failures if finding.verdict == "error"]
        assert len(calls_after) == 1 and f"shape {calls_after[0]}" in finding.evidence[0] and "so far" in str(report)


def test_tf32_is_named_only_if_it_explains_the_error():
    x, w = normal(8, 64), normal(64, 256, seed=1) / 8
    layer = lambda approximate: lambda x, w: jax.nn.gelu(x @ w, approximate=approximate) + 1
    cut = lambda x: jnp.asarray(x.view("uint32") & 0xFFFFE000).view("float32")
    for actual, is_named in ((layer(True)(x, w), False), (layer(False)(cut(x), cut(w)), True)):
        with pytest.raises(AssertionError) as caught:
            checks.assert_close(actual, layer(False), x, w)
        assert ("TF32" in str(caught.value)) == is_named


def test_a_fault_that_only_looks_like_padding_is_not_blamed_on_it():
    (finding,) = verify(lambda x: softmax(x) + np.float32(len(x) != 8) / 10 * (x > 1), cases=["ragged.33"]).failures
    assert finding.cause == ""
    padded = lambda x: softmax(np.pad(x, ((0, 0), (0, -x.shape[1] % 32))))[:, : x.shape[1]]
    assert "partial block" in verify(padded, cases=["ragged.33"]).failures[0].cause


def test_progress_is_shown_in_a_terminal_and_then_wiped(monkeypatch, capsys):
    verify(softmax, cases=["random"])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("checks.kernels.progress._PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    verify(softmax, cases=["random"])
    shown = capsys.readouterr().err
    assert "softmax, float32: case 1 of 2, random" in shown and shown.endswith(" \r")
