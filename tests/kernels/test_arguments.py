"""Calls as their authors write them: pytrees, plain values, keywords, work in place, and contracts."""

import json
import math
import os
import re
import time
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, kinds, normal
from tests.judge.test_float8 import on_hopper, operands

FEW = ["random", "example"]


@pytest.fixture(params=["jax", "torch"])
def array(request):
    return jnp.asarray if request.param == "jax" else pytest.importorskip("torch").tensor


def pasted(report):
    """The keywords that it advises."""
    lines = re.findall(r"^To paste, .*?: (\w+=.*)$", str(report), re.M)
    return eval(f"dict({', '.join(lines)})")


def test_pytrees_plain_values_and_keywords(array):
    def reference(layer, x, mode, *, shift, unused=None):
        assert mode == "plain" and type(layer["gain"]) is float and unused is None
        return {"y": layer["gain"] * x * layer["w"][0] + shift, "z": (x + layer["w"][1],)}

    def kernel(layer, x, mode, *, shift, unused=None):
        return reference(layer | {"w": layer["w"][::-1]}, x, mode, shift=shift)

    args = {"w": [array(normal(8)), array(normal(8, seed=1))], "gain": 0.5}, array(normal(4, 8)), "plain"
    options = {"kwargs": {"shift": array(normal(4, 8, seed=2)), "unused": None}, "cases": [*FEW, "ragged.7"]}
    report = checks.verify(reference, reference, *args, **options)
    assert report.ok and set(report.coverage.gradients) == {"layer['w'][0]", "layer['w'][1]", "x", "shift"}, report
    assert not checks.verify(kernel, reference, *args, **options).ok


def test_a_number_beside_arrays_stays_a_number(torch):
    reference = lambda x, scale: refops.multiply(x, scale)
    assert checks.verify(lambda x, scale: x * math.sqrt(scale**2), reference, torch.ones(4), 2.0, cases=FEW).ok
    kernel = lambda x, scale: x * scale.to(x.dtype)
    assert "no attribute 'to'" in checks.verify(kernel, reference, torch.ones(4), 2.0, cases=FEW).failures[0].message
    assert checks.verify(kernel, reference, torch.ones(4), torch.tensor(2.0), cases=FEW).ok


def test_an_op_takes_the_calls_plain_values_as_its_parameters(torch):
    x, weight = torch.tensor(normal(4, 8)), torch.tensor(normal(8))
    kernel = lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps)
    assert checks.verify(kernel, refops.rms_norm, x, weight, 0.5, cases=FEW).ok
    assert checks.verify(kernel, refops.rms_norm, kwargs={"eps": 0.5}, framework="torch", cases=["random"]).ok
    assert not checks.verify(lambda x, w, eps: kernel(x, w, 1e-6), refops.rms_norm, x, weight, 0.5, cases=FEW).ok


def test_one_of_finds_a_scalar_that_the_first_call_bakes_in(array):
    first = {}
    kernel = lambda x, position: x + first.setdefault(x.shape, position)
    x, reference = array(normal(4, 8)), lambda x, position: x + position
    assert checks.verify(kernel, reference, x, 7, cases=FEW).ok
    (finding,) = checks.verify(kernel, reference, x, checks.one_of(7, 8), cases=FEW, order=0).failures
    assert finding.params == {"position": 8}


def adam_(p, g, v, beta):
    v.mul_(beta).add_((1 - beta) * g * g)
    p.sub_(0.1 * g / (v.sqrt() + 1e-8))


def test_what_the_reference_writes_is_compared(torch):
    p, g, v = (torch.tensor(normal(64, seed=seed)) for seed in range(3))
    args, before = (p, g, v.abs(), 0.9), p.clone()
    assert checks.verify(adam_, adam_, *args, cases=FEW).ok and torch.equal(p, before)
    assert not checks.verify(lambda p, g, v, beta: adam_(p, g, v.clone(), beta), adam_, *args, cases=FEW).ok
    (finding,) = checks.verify(
        lambda *args: (adam_(*args), args[1].zero_())[0], adam_, *args, cases=FEW, order=0
    ).failures
    assert (finding.kind, finding.symptom) == ("overwritten", "g")


@pytest.mark.parametrize("writes", ["x", ["x"], [0]])
def test_a_kernel_that_returns_nothing_is_judged_by_what_it_writes(torch, writes):
    def check(gain):
        def kernel(x, y):
            x.detach().add_(y.detach(), alpha=gain)

        return checks.verify(
            kernel, lambda x, y: torch.add(x, y), *map(torch.tensor, normal(2, 8)), writes=writes, cases=FEW
        )

    assert check(1).ok and not check(1.01).ok


def test_the_report_advises_writes_and_they_hide_no_wrong_number(torch):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.slope = x.exp()
            if x.is_contiguous():
                x.data.zero_()
            else:
                context.slope = x.clone()
            return x.exp() if not x.is_contiguous() else context.slope.clone()

        backward = staticmethod(
            lambda context, g: g.data.mul_(context.slope) if g.is_contiguous() else g * context.slope
        )

    x, cases = torch.tensor(normal(4, 8)), ["random", "strided.transposed"]
    report = checks.verify(Exp.apply, lambda x: torch.exp(x), x, cases=cases)
    assert kinds(report.failures) == {"overwritten", "inaccurate"} and pasted(report) == {"writes": ["x", "cotangent"]}
    report = checks.verify(Exp.apply, lambda x: torch.exp(x), x, cases=cases, **pasted(report))
    assert [(one.case, one.quantity) for one in report.failures] == [("strided.transposed", "grad")]


def test_the_advised_sizes_make_a_kernel_with_a_contract_pass(torch):
    kernel = lambda x: torch.tanh(x.view(len(x), x.shape[1] // 16, 16)).view(x.shape) if x.is_contiguous() else x.tanh()
    x = torch.tensor(normal(4, 64))
    report = checks.verify(kernel, torch.tanh, checks.arg(x, "N D"), order=0)
    assert not report.ok and list(pasted(report)["sizes"]) == ["D"], report
    report = checks.verify(kernel, torch.tanh, checks.arg(x, "N D"), order=0, **pasted(report))
    assert report.ok and len(report.coverage.sizes["D"]) > 1 and len(report.coverage.sizes["N"]) > 3


def test_no_sizes_are_advised_that_would_hide_a_narrow_accumulator():
    def kernel(x):
        return np.float32(np.cumsum(x, -1, dtype="float16" if x.shape[-1] > 1000 else "float64")[:, -1])

    report = checks.verify(kernel, refops.sum, framework="numpy", params={"axis": -1}, cases=["random", "long"])
    assert any("accumulator" in result.cause for result in report.results), report
    assert "To paste" not in str(report)


def test_no_sizes_are_advised_beside_fast_accumulation():
    kernel, cases = lambda *given: on_hopper(*given, fast=True), ["example", "long+one_sign"]
    report = checks.verify(kernel, refops.scaled_matmul, *operands(32), framework="numpy", cases=cases)
    assert any("fast_accum" in finding.cause for finding in report.failures), report
    assert "sizes=" not in str(report)


def test_every_listed_size_is_tried_and_binds_the_shrinker(array):
    seen = set()

    def kernel(x):
        seen.add(x.shape)
        return x * (1.5 if x.shape[1] == 96 else 2)

    x, sizes = checks.arg(array(normal(16, 64)), "T K"), {"K": (64, 96, 128), "T": range(16, 257, 16)}
    report = checks.verify(kernel, lambda x: 2 * x, x, sizes=sizes, order=0)
    assert not report.ok and report.coverage.batch_invariant and "To paste" not in str(report)
    assert {k for _, k in seen} == {64, 96, 128} and all(t in sizes["T"] for t, _ in seen) and len(seen) > 4


def test_an_ops_dimensions_have_names(torch):
    report = checks.verify(lambda x: x.softmax(-1), refops.softmax, framework="torch", sizes={"D": 32}, order=0)
    assert report.ok and report.coverage.sizes["D"] == (32,)


STRUCTURES = {
    "symmetric": lambda x: np.array_equal(x, x.T),
    "positive_definite": lambda x: np.linalg.eigvalsh(x).min() > 0,
    "lower": lambda x: not np.triu(x, 1).any(),
    "upper": lambda x: not np.tril(x, -1).any(),
    "unit_rows": lambda x: np.allclose(np.linalg.norm(x, axis=-1), 1),
    "probabilities": lambda x: x.min() >= 0 and np.allclose(x.sum(-1), 1),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_generated_inputs_have_their_structure(structure):
    seen = []
    x = checks.arg(np.eye(6, dtype="float32"), structure=structure)
    assert checks.verify(lambda x: seen.append(x.copy()) or 2 * x, lambda x: 2 * x, x, framework="numpy").ok
    assert len({x.tobytes() for x in seen}) > 10 and all(STRUCTURES[structure](x) for x in seen if x.size)


def test_generated_inputs_keep_their_bounds():
    seen = []
    x = checks.arg(np.full((4, 6), -1, "float16"), low=-2.7, high=-0.1)
    assert checks.verify(lambda x: seen.append(x.astype(float)) or 2 * x, lambda x: 2 * x, x, framework="numpy").ok
    values = np.concatenate([x.ravel() for x in seen])
    assert -2.7 <= values.min() < -2 and -0.2 < values.max() <= -0.1


@pytest.mark.parametrize("gain", [1, 1.01])
def test_canonical_removes_a_free_sign_and_nothing_else(torch, gain):
    def kernel(a):
        values, vectors = torch.linalg.eigh(a)
        return values, -gain * vectors

    a = torch.tensor(normal(5, 5))
    args, canonical = (torch.linalg.eigh, checks.arg(a + a.T, structure="symmetric")), lambda y: (y[0], abs(y[1]))
    assert not checks.verify(kernel, *args, cases=FEW).ok
    assert checks.verify(kernel, *args, cases=FEW, canonical=canonical).ok == (gain == 1)
    assert is_close(kernel(a + a.T), torch.linalg.eigh, a + a.T, canonical=canonical) == (gain == 1)


def test_an_isolated_crash_or_hang_is_an_error_that_names_its_input():
    def kernel(x):
        if len(x) == 0:
            os.abort()
        if len(x) == 33:
            time.sleep(600)
        return np.maximum(x, 0)

    report = checks.verify(kernel, refops.relu, framework="numpy", cases=["empty", "ragged"], isolate=2)
    assert [(one.kind, one.evidence) for one in report.failures] == [
        ("hung", ("x: shape (33,)",)),
        ("crashed", ("x: shape (0,)",)),
    ]
    assert any(one.verdict == "pass" for one in report.results) and "isolate=2" in report.failures[0].reproduce


def test_a_report_is_saved_in_three_forms(tmp_path):
    kernel = lambda x, label: jnp.abs(x)
    report = checks.verify(kernel, lambda x, label: x, normal(8), checks.one_of("<b>&"), cases=["random"], order=0)
    for suffix in ("json", "html", "xml"):
        report.save(tmp_path / f"out.{suffix}")
    assert json.loads((tmp_path / "out.json").read_text())["failures"][0]["params"] == {"label": "<b>&"}
    assert ElementTree.parse(tmp_path / "out.xml").find(".//failure") is not None
    assert "<b>&" not in (page := (tmp_path / "out.html").read_text()) and "&lt;b&gt;&amp;" in page
    with pytest.raises(ValueError, match=r"\.html, \.json or \.xml"):
        report.save(tmp_path / "out.txt")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: checks.arg(x, "B"), "names 1 dimension"),
        (lambda x: checks.arg(x, low=1, high=0), "No number lies between"),
        (lambda x: checks.arg(x, structure="symetric"), "Did you mean 'symmetric'"),
        (lambda x: checks.arg(x, structure="symmetric"), "cannot be 'symmetric'"),
        (lambda x: checks.arg(3), "use `one_of`"),
        (lambda x: checks.one_of(), "at least one value"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, checks.arg(x, "N N")), r"sizes \[4, 8\]"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, checks.arg(x, "N D"), sizes={"K": 4}), "one of N, D"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, checks.arg(x, "N D"), sizes={"D": [0.5]}), "whole numbers"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, x, writes=["y"]), "array in `writes`"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, x, kwargs=[1]), "dict of keywords"),
        (lambda x: checks.verify(jnp.exp, jnp.exp, x, isolate="yes"), "True, or the seconds"),
    ],
)
def test_a_contract_that_cannot_be_meant_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(jax.numpy.asarray(normal(4, 8)))


def test_no_sizes_are_advised_where_the_values_are_at_fault():
    square_of_positive = lambda x: np.exp2(2 * np.log2(x))
    cases = ["random", "one_sign", "nan", "zeros", "empty", "single", "ragged"]
    report = checks.verify(square_of_positive, refops.square, framework="numpy", cases=cases)
    assert not report.ok and not pasted(report)


@pytest.mark.parametrize("writes", [False, True])
def test_a_write_to_an_argument_that_is_kept_on_the_cpu_is_noticed(torch, monkeypatch, writes):
    def kernel(x, scale, counts):
        y = x * scale * counts
        if writes:
            counts += 1
        return y

    monkeypatch.setattr("checks.kernels.binding._on_the_host", lambda arrays: (1, 2))
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # as from a GPU
    examples = torch.randn(8, 16), torch.tensor(0.5), torch.arange(16) % 5 + 2
    report = checks.verify(
        kernel, lambda x, scale, counts: x * scale * counts, *examples, cases=["example"], order=1 - writes
    )
    assert [one.kind for one in report.failures] == ["overwritten"] * writes
