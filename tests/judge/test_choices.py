"""Signs, bases and optional outputs are the kernel's to choose. What follows from them is not."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.fft import fft  # these stay in float32, where NumPy would widen
from scipy.linalg import solve

import checks
import refops
from tests.helpers import is_close, normal


def with_eigenvalues(values):
    basis = np.linalg.qr(np.float64(normal(len(values), len(values))))[0]
    return np.float32(values), np.float32(basis), np.float32(basis * values @ basis.T)


@pytest.mark.parametrize("order", [6, 256])
def test_any_basis_of_repeated_eigenvalues_passes_if_it_is_orthogonal(order):
    values, vectors, a = with_eigenvalues(np.arange(order) // 3 + 1.0)
    assert is_close((values, -vectors), refops.eigh, a)
    assert not is_close((values * np.float32(1.002), vectors), refops.eigh, a)
    assert not is_close((values[::-1], vectors[:, ::-1]), refops.eigh, a)
    vectors[:, 0] += 0.002 * vectors[:, 1]
    with pytest.raises(AssertionError, match="In V"):
        checks.assert_close((values, vectors), refops.eigh, a)


def test_the_signs_of_singular_vectors_must_agree():
    a = normal(7, 5)
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    assert is_close((-u, values, -vh), refops.svd, a) and not is_close((-u, values, vh), refops.svd, a)


def test_r_must_be_triangular():
    a = normal(5, 5)
    u, values, vh = np.linalg.svd(a)
    assert is_close(tuple(np.linalg.qr(a)), refops.qr, a) and not is_close((u, values[:, None] * vh), refops.qr, a)


@pytest.mark.parametrize("op", ["eigh", "svd", "qr"])
@pytest.mark.parametrize("gain", [1, 1.001])
def test_derivatives_follow_the_kernels_signs(torch, op, gain):
    def kernel(a):
        a = gain * a - (gain - 1) * a.detach()
        return torch.linalg.svd(a, full_matrices=False) if op == "svd" else getattr(torch.linalg, op)(a)

    report = checks.verify(kernel, refops.OPS[op], framework="torch", cases=["random", "ties"], order=2)
    assert [one.quantity for one in report.failures] == ["grad"] * (gain != 1), report


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_the_references_pass_at_second_order_where_values_repeat(name):
    report = checks.verify(refops.OPS[name], refops.OPS[name], cases=["ties.spectrum", "zeros.all"], order=2)
    assert not report.failures and any(one.verdict == "pass" for one in report.results)


@pytest.mark.parametrize("order", [8, 128])
def test_an_error_is_judged_by_the_condition(order):
    _, _, a = with_eigenvalues(np.geomspace(1, 1e-3, order))
    b = a @ normal(order, 4, seed=1)
    assert is_close(solve(a, b), refops.solve, a, b)
    assert not is_close(solve(a.T @ a, a.T @ b), refops.solve, a, b)


@pytest.mark.parametrize("length", [64, 76_801])
def test_a_transform_in_float32_passes_and_one_with_an_error_of_float16_does_not(length):
    x = normal(2, length) + np.linspace(-6, 6, length, dtype="float32")
    assert is_close(fft(x), refops.fft, x) and not is_close(fft(np.float32(np.float16(x))), refops.fft, x)


def fft_in_bfloat16(x):
    def rounded(z):
        return np.float32(z.real.astype("bfloat16")) + 1j * np.float32(z.imag.astype("bfloat16"))

    n = x.shape[-1]
    if n == 1:
        return x
    even, odd = fft_in_bfloat16(np.stack([x[..., ::2], x[..., 1::2]]))
    odd = rounded(odd * rounded(np.exp(-2j * np.pi * np.arange(n // 2) / n)))
    return rounded(np.concatenate([even + odd, even - odd], -1))


@pytest.mark.parametrize("length", [256, 16_384])
def test_a_transform_that_rounds_each_pass_to_bfloat16_passes_and_one_percent_more_does_not(length, judged_on):
    x = normal(8, length).astype("bfloat16")
    y = fft_in_bfloat16(np.complex64(x))
    assert is_close(y, refops.fft, x)
    assert not is_close(y * np.float32(1.01), refops.fft, x)


def test_an_example_that_is_not_symmetric_gets_a_message():
    with pytest.raises(ValueError, match="must be a symmetric matrix"):
        checks.verify(jnp.linalg.eigh, refops.eigh, normal(4, 4))


@pytest.mark.parametrize("gain", [1, 1.01])
@pytest.mark.parametrize("total", ["given", "detached", "left out"])
def test_an_optional_output_may_be_left_out_or_have_no_gradient(torch, total, gain):
    def kernel(x, residual):
        both = x + gain * residual - (gain - 1) * residual.detach()
        y = torch.rms_norm(both, both.shape[-1:], eps=1e-6)
        return {"given": (y, both), "detached": (y, both.detach()), "left out": (y, None)}[total]

    report = checks.verify(kernel, refops.add_rms_norm, framework="torch", cases=["random", "twice", "repeated"])
    assert [one.quantity for one in report.failures] == ["grad"] * (gain != 1), report


def test_singular_values_may_come_alone():
    report = checks.verify(jnp.linalg.svdvals, refops.svd, cases=["random"])
    assert report.ok and report.coverage.gradients == ("a",)


def test_a_router_may_choose_among_equal_scores_only():
    logits, weights = np.float32([[3, 1, 1, 0.99]]), np.float32([[1, np.exp(-2)]] / (1 + np.exp(-2)))
    assert is_close((weights, np.array([[0, 2]])), refops.topk_routing, logits)
    assert not is_close((weights, np.array([[0, 3]])), refops.topk_routing, logits)
    assert not is_close((weights, np.array([[1, 0]])), refops.topk_routing, logits)
