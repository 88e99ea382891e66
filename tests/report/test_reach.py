"""Findings come in the order of their reach, and a line to paste accepts the edges alone."""

import ast
import re

import jax.numpy as jnp
import numpy as np
import pytest

import checks
from checks.report.json_file import load
from tests.helpers import half, normal, with_gradient


def run(kernel, **options):
    return checks.verify(kernel, lambda x: jnp.maximum(x, 0) * 2, normal(8, 64), framework="numpy", **options)


def careless(x):
    """Drops NaN, and cannot take an empty batch."""
    return np.fmax(x, 0) * 2 + 0 * np.nan_to_num(x).max()


def pasted(report):
    (line,) = re.findall(r"To paste, to accept .*: skip=(.*)", str(report))
    return ast.literal_eval(line)


def test_the_line_for_the_edges_makes_the_run_green_and_leaves_it_sharp():
    report = run(careless)
    assert [r.reach for r in report.failures] == ["edge", "edge"]
    assert run(careless, skip=pasted(report)).ok
    assert not run(lambda x: np.minimum(careless(x), 500), skip=pasted(report)).ok


def test_the_line_keeps_what_was_skipped_already():
    assert set(pasted(run(careless, skip=["empty", "ties"]))) == {"empty", "ties", "nan"}


def test_wrong_numbers_on_ordinary_inputs_come_first_and_get_no_line():
    wrong_tail = lambda x: careless(x) * np.where(np.arange(x.shape[1]) >= 256, 1.1, 1).astype(x.dtype)
    report = run(wrong_tail)
    assert [r.reach for r in report.failures] == ["ordinary", "edge", "edge"] and "sizes=" not in str(report)
    assert [r.reach for r in run(wrong_tail, skip=pasted(report)).failures] == ["ordinary"]


def test_faults_of_layout_of_size_and_of_values_are_three_findings():
    def kernel(x):
        y = np.maximum(x, 0) * 2
        y = y if x.flags.c_contiguous else y * np.float32(1.2)
        y[:, 256:] *= 1.1
        return np.minimum(y, 500)

    assert sorted(re.match("[a-z]+", r.case)[0] for r in run(kernel).failures) == ["large", "ragged", "strided"]


def test_accuracy_is_one_for_the_best_that_the_dtype_allows_and_more_for_anything_else(tmp_path):
    cube = lambda x: (x.astype("float32") ** 3).astype(x.dtype)
    noisy = with_gradient(cube, lambda x, g: ((3 * x.astype("float32") ** 2 * g * 1.05).astype(x.dtype),))
    report = checks.verify(noisy, cube, jnp.asarray(half(64, 64)), cases="example")
    assert report.accuracy["value"] == pytest.approx(1, abs=0.15) and 20 < report.accuracy["x"] < 40
    assert "where 1 is the best that its dtype allows: value 1." in str(report).splitlines()[1]
    report.save(tmp_path / "report.json")
    again = load(tmp_path / "report.json")
    assert again.accuracy == pytest.approx(report.accuracy) and again.failures[0].reach == "example"


def test_a_kernel_that_works_in_place_is_told_that_its_numbers_on_the_examples_are_right(torch):
    kernel = lambda x: torch.where(x.mul_(2) > 0, x, 0)
    report = checks.verify(kernel, lambda x: 2 * x, torch.rand(8, 64).bfloat16(), order=0, effort="quick")
    assert str(report).startswith("kernel on your example: values right, but FAIL (The subject wrote to x")
    assert report.accuracy == {"value": 1}


def test_a_cotangents_ignored_strides_are_one_finding(torch):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, g: g * (2 if g.is_contiguous() else 3))

    (finding,) = checks.verify(Doubled.apply, lambda x: 2 * x, torch.randn(8, 64)).failures
    assert "strides" in finding.cause and "twice+strided" in finding.also


def test_a_write_that_has_gone_astray_gets_no_line():
    def kernel(x):
        y = np.maximum(x, 0) * 2
        if x.shape[1] % 2:
            x[0, 0] += 1
        return y

    report = run(kernel, effort="quick")
    assert report.failures[0].kind == "overwritten" and "writes=" not in str(report)


def test_sizes_that_are_all_powers_of_two_are_listed_and_not_made_a_range():
    def kernel(x):
        return (np.maximum(x, 0) * 2).reshape(len(x), 1 << x.shape[1].bit_length() - 1)

    (line,) = re.findall(r"sizes=(.*)", str(run(kernel, skip=["empty"])))
    assert all(n.bit_count() == 1 for n in ast.literal_eval(line)["x[1]"])


def test_a_kernel_that_works_in_place_is_told_which_sizes_varied_and_gets_no_broadcast_input(torch):
    report = checks.verify(lambda x: x.mul_(2), lambda x: x * 2, torch.randn(8, 64), order=0)
    assert [(finding.case, finding.kind) for finding in report.failures] == [("example", "overwritten")]
    assert report.coverage.fixed == ()


def test_an_error_of_layout_and_one_of_size_are_two_findings_though_their_class_is_the_same(torch):
    def kernel(x):
        return x.view(-1, 2).view(x.shape) * 2

    cases = ["random", "strided.transposed", "ragged.all"]
    report = checks.verify(kernel, lambda x: x * 2, torch.randn(8, 64), cases=cases, order=0)
    assert sorted(finding.case for finding in report.failures) == ["ragged.all", "strided.transposed"]
