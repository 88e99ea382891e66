"""Every printed reproducer reproduces, and shrinking shrinks."""

import re
import shlex

import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.run import main
from tests.helpers import normal, stored, with_gradient

NUMPY = {"framework": "numpy", "cases": ["random"]}
CALLS = {
    "a note": (lambda x: x * (x > 0), refops.relu, (), NUMPY),
    "an infinite parameter": (lambda x: x.sum(), refops.vector_norm, (), NUMPY | {"params": {"ord": -np.inf}}),
    "a NumPy parameter": (lambda x: x, refops.softmax, (), NUMPY | {"params": {"axis": np.int64(0)}}),
    "NumPy shapes": (lambda x: x, refops.relu, (), NUMPY | {"shapes": np.array([2, 3])}),
    "named shapes": (lambda x: x, refops.softmax, (), NUMPY | {"shapes": {"x": (2, 3)}}),
    "a complex NaN": (lambda x: x, refops.exp, (np.array([complex(1, np.nan)], "c8"),), NUMPY),
    "half examples": (lambda x: x, refops.exp, (np.array([0.1, -np.inf], jnp.bfloat16),), {"cases": ["example"]}),
    "large examples": (lambda x: x, lambda x: 2 * x, (normal(8, 8),), {"cases": ["small"], "seed": 3}),
    "a precision": (lambda x: 1.1 * x, lambda x: x + 0.0, (normal(4),), {"cases": ["random"], "precision": "tf32"}),
    "an exception": (lambda x: x[0] * x, refops.square, (), {"framework": "numpy", "cases": ["empty"]}),
    "second order": (
        with_gradient(jnp.exp, lambda x, g: (g * jnp.exp(jnp.round(x * 2**22) / 2**22),)),
        refops.exp,
        (),
        {"cases": ["random"], "order": 2},
    ),
}


def assert_reproduces(finding, **names):
    scope = {"checks": checks, "refops": refops, "np": np, **names}
    with pytest.raises(AssertionError) as raised:
        eval(finding.reproduce, scope)
    assert f"{finding._title}\n  {finding._details[0]}" in str(raised.value)


@pytest.mark.parametrize("name", CALLS)
def test_a_printed_call(name):
    kernel, reference, examples, options = CALLS[name]
    report = checks.verify(kernel, reference, *examples, **options)
    assert report.failures or report.notes
    for finding in (*report.failures, *report.notes):
        assert_reproduces(finding, kernel=kernel, reference=reference, examples=examples)


def test_a_call_names_what_the_caller_has_named():
    def naive(x, y):
        return jnp.log(jnp.exp(x * y) + 1)

    def fused(x, y):
        return refops.softplus(x * y)

    x, y = jnp.array([1.0, -2.0]), jnp.array([3.0, -4.0])
    (finding,) = checks.verify(naive, fused, x, y, cases=["random", "large"], order=0).failures
    assert_reproduces(finding, naive=naive, fused=fused)


def test_a_function_of_a_library(torch):
    (finding,) = checks.verify(torch.nn.functional.gelu, refops.relu, framework="torch", cases=["random"]).failures
    assert_reproduces(finding, torch=torch)


def test_a_sweep():
    kernel, reference = lambda x: x, lambda x: jnp.abs(x)
    (finding,) = checks.sweep(kernel, reference, dtype="bfloat16", order=0).failures
    again = eval(finding.reproduce, {"checks": checks, "kernel": kernel, "reference": reference})
    assert [(one.kind, one.wrong) for one in again.failures] == [(finding.kind, finding.wrong)]


@pytest.mark.parametrize(
    "flags",
    [
        "--subject numpy:fabs --op relu --case random --shapes 2x3 --seed 2",
        "--subject numpy:sum --op vector_norm --case random --params ord=-inf",
        "--subject jax --op relu --case subnormal --dtype float32 --order 0",
        "--subject numpy:sin --op tanh --sweep --dtype float16 --precision bfloat16",
    ],
)
def test_a_printed_command(flags, tmp_path, monkeypatch):
    def findings(words):
        status = main([*words, "--json", str(tmp_path / "report.json"), "--workers", "1"])
        report = stored(tmp_path / "report.json")
        return status, report["failures"] or report["notes"]

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    first = findings(flags.split())[1][0]
    status, again = findings(shlex.split(first["reproduce"])[3:])
    assert status == 1 and first in again


def without_the_last_of_a_long_row(x):
    return x[:, :32].sum(-1)


@pytest.mark.parametrize(
    ("kernel", "op", "case", "most"),
    [
        (lambda x: np.nanmax(x, -1), refops.max, "nan.last", 4),
        (lambda x: x.sum(-1) * np.float32(1.01), refops.sum, "random", 1),
        (without_the_last_of_a_long_row, refops.sum, "ragged.257", 128),
    ],
)
def test_shrinking_shrinks(kernel, op, case, most):
    sizes = []

    def watched(x):
        sizes.append(x.size)
        return kernel(x)

    (finding,) = checks.verify(watched, op, framework="numpy", params={"axis": -1}, cases=[case]).failures
    assert finding.evidence[0] == "Shrunk to:"
    shape = re.search(r"shape \((\d+), (\d+)\)", finding.evidence[1])
    shown = int(shape[1]) * int(shape[2]) if shape else finding.evidence[1].count(",") + 1
    assert shown <= most < sizes[0] and shown in sizes


def test_a_shrunk_input_says_if_it_shows_another_gradient():
    def kernel(a, b):
        """The gradient of b is further off, but only for a long sum."""
        gain = 2 if a.shape[-1] > 4 else 1
        return with_gradient(jnp.matmul, lambda a, b, g: (1.01 * g @ b.T, gain * a.T @ g))(a, b)

    (finding,) = checks.verify(kernel, refops.matmul, framework="jax", dtypes="float32", cases=["random"]).failures
    assert finding.argument == "b"
    assert finding.evidence[0] == "Shrunk to this, where it shows in the gradient of a:"
