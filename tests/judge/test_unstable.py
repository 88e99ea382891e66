"""A reference that cancels does not blunt the check, and a kernel that cancels alike is no fault."""

import linecache
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import checks
from checks.judge.judgement import AS_THE_REFERENCE
from tests.helpers import is_close, normal

SMALL = ["small.1e-3", "small.1e-7"]


def textbook(x):
    difference = 1 - torch.cos(x)  # guilty
    return difference / x**2


def in_jax(x):
    difference = 1 - jnp.cos(x)  # guilty
    return difference / x**2


def taylor(x, first=0.5, second=1 / 24, below=1e-3):
    """Right with its defaults."""
    series = 0.5 - x**2 / 24 + x**4 / 720 - x**6 / 40320 + x**8 / 3628800
    series = series + (abs(x) < below) * (first - 0.5 + (1 / 24 - second) * x**2)
    return torch.where(abs(x) < 0.05, series, 2 * (torch.sin(x / 2) / x.where(abs(x) >= 0.05, 1)) ** 2)


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2  # guilty


def blames_the_guilty_line(report):
    file, line = re.search(r"The reference is unstable: \S+ at (\S+):(\d+)", str(report)).groups()
    return "# guilty" in linecache.getline(file, int(line))


def is_as_the_reference(report):
    return report.ok and any(AS_THE_REFERENCE in note.allowances for note in report.notes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [100, 5000])
def test_a_taylor_branch_is_held_to_the_problem(dtype, count):
    x = torch.logspace(-9, 1, count, dtype=dtype)
    report = checks.assert_close(taylor(x), textbook, x)
    assert not report.notes and blames_the_guilty_line(report)
    assert not is_close(taylor(x, first=1.0), textbook, x)
    assert not is_close(taylor(x, first=0.505, below=1e-5), textbook, x)


def test_a_step_that_is_exact_in_float64_still_leads_to_the_guilty_line():
    def reference(x):
        logarithm = jnp.log(1 + x)  # guilty
        return logarithm / x

    x = jnp.logspace(-8, 0, 60)
    assert blames_the_guilty_line(checks.assert_close(jnp.log1p(x) / x, reference, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_kernel_that_cancels_too_gets_the_note(dtype):
    kernels = [
        textbook,
        lambda x: 1 / (x * x) - torch.cos(x) / (x * x),
        lambda x: 2 * (((1 + torch.sin(x / 2)) - 1) / x) ** 2,
    ]
    for x in (torch.logspace(-9, 1, 200, dtype=dtype), torch.linspace(-2e-3, 2e-3, 1000, dtype=dtype)):
        assert all(is_as_the_reference(checks.assert_close(kernel(x), textbook, x)) for kernel in kernels)


def test_a_kernel_that_cancels_far_more_fails():
    x = torch.linspace(0.01, 0.02, 200)
    assert not is_close(((40 + 1 - torch.cos(x) * 1.0) - 40) / x**2, textbook, x)


def test_zeros_do_not_pass_where_the_reference_gives_them_too():
    x = torch.logspace(-8, -5, 20)
    assert not is_close(torch.zeros(20), textbook, x) and is_close(taylor(x), textbook, x)


def test_a_gate_judges_values_and_gradients():
    gate = checks.prepare(textbook, torch.tensor([1e-4, *normal(15)]), cases=["example", *SMALL])
    report = gate(taylor)
    assert report.ok and not report.notes and blames_the_guilty_line(report)
    assert is_as_the_reference(gate(textbook))
    assert {r.quantity for r in gate(lambda x: taylor(x, first=0.505, below=1e-5)).failures} == {"value"}
    assert {r.quantity for r in gate(lambda x: taylor(x, second=1 / 12)).failures} == {"grad"}


def test_a_few_wrong_elements_are_found_on_a_device():
    x = np.resize(np.linspace(0.5, 2, 1000, dtype="float32"), 2**20 + 5)
    x[700_000:700_020] = np.logspace(-7, -5, 20)
    result = taylor(torch.tensor(x), first=0.505).numpy()
    with pytest.raises(AssertionError, match=r"at \[7000[01]\d\]   expected 0.5 "):
        checks.assert_close(jnp.asarray(result), in_jax, jnp.asarray(x))


def test_a_limit_may_stand_for_zero_over_zero():
    x = torch.linspace(-1, 1, 5)
    assert is_close(taylor(x), textbook, x)
    assert not is_close(taylor(x, first=1.0), textbook, x)
    assert not is_close(x.sign(), lambda x: x / x.abs(), x)  # it has none


def test_a_reference_that_goes_by_position_keeps_its_truth():
    def weighted(x):
        return textbook(x) * torch.arange(1, len(x) + 1)

    x, weights = torch.logspace(-9, -3, 20, dtype=torch.float64), torch.arange(1, 21)
    assert is_close(taylor(x) * weights, weighted, x)
    assert not is_close(taylor(x, first=0.505) * weights, weighted, x)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e3), (torch.float64, 1e7)])
def test_a_variance(dtype, mean):
    x = mean + torch.tensor(normal(16, 64)).to(dtype)
    report = checks.assert_close(x.var(-1, correction=0), variance, x)
    assert not report.notes and blames_the_guilty_line(report)
    assert is_as_the_reference(checks.assert_close(((x * x).sum(-1) - x.sum(-1) ** 2 / 64) / 64, variance, x))
    assert not is_close(x.var(-1, correction=1), variance, x)


def test_the_tail_of_a_gate_keeps_its_absolute_error():
    x = torch.linspace(-30, 30, 500)
    report = checks.assert_close(x * (1 + torch.tanh(x / 2)) / 2, lambda x: x * torch.sigmoid(x), x)
    assert "unstable" not in str(report)


def test_a_sweep_blames_the_reference_and_not_the_right_kernel():
    def kernel(x):
        found = jnp.sinc(x.astype("float32") / (2 * jnp.pi)) ** 2 / 2
        return jnp.where(jnp.isinf(x), jnp.nan, found).astype(x.dtype)  # JAX's releases differ at infinity

    found = checks.sweep(kernel, in_jax, dtype="bfloat16", order=0)
    assert found.ok and blames_the_guilty_line(found.report) and not found.value.wrong_nan
    starts, ulps = found.value.by_binade.T
    assert ulps[abs(starts) < 1].max() <= 1
