"""A float64 kernel is judged in its own ULP."""

import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import checks
import refops
from tests.helpers import is_close

OFF = 400 * 2.0**-52
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [8, 2**20 + 1])
def test_a_few_hundred_ulp_fail_and_are_told_in_ulp(size):
    x = np.linspace(0.1, 1, size)
    assert is_close(np.log1p(x), refops.log1p, x)
    with pytest.raises(AssertionError, match=r"Off by \d+ ULP at the worst element, which has 13.\d right digits"):
        checks.assert_close(np.log1p(x) * (1 + OFF), refops.log1p, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_product_in_another_order(dtype):
    a, b = torch.randn(2, 32, 32, dtype=dtype, generator=torch.Generator().manual_seed(0))
    result = (a[:, :, None] * b).flip(1).cumsum(1)[:, -1]
    assert is_close(result, torch.matmul, a, b)
    assert not is_close(result * (1 + OFF), torch.matmul, a, b)


def test_log_ndtr_is_held_in_its_upper_tail():
    x = np.linspace(5, 6, 16)
    assert is_close(scipy.special.log_ndtr(x), refops.log_ndtr, x)
    assert not is_close(np.log(scipy.special.ndtr(x)), refops.log_ndtr, x)
    assert is_close(np.log(scipy.special.ndtr(x)).astype("float32"), refops.log_ndtr, x.astype("float32"))


def test_a_slightly_wrong_gradient_is_no_subgradient():
    def kernel(x, off=0.0):
        y = torch.softmax(x, -1)
        return y + off * (y - y.detach())

    x = torch.tensor(RNG.normal(size=(4, 16)))
    assert checks.verify(kernel, refops.softmax, x, cases=["example"]).ok
    report = checks.verify(lambda x: kernel(x, OFF), refops.softmax, x, cases=["example"])
    assert [(r.quantity, r.kind) for r in report.failures] == [("grad", "inaccurate")]


@pytest.mark.parametrize("size", [100, 5000])
def test_a_librarys_error_in_the_truth_is_not_the_kernels(size):
    """PyTorch's bessel_j0 has only six digits beyond 5, and so is a truth that is computed with it."""
    x = np.linspace(5.05, 5.3, size)
    right = np.array([float(mpmath.j0(one)) for one in x])
    assert is_close(torch.tensor(right), torch.special.bessel_j0, torch.tensor(x))
    right[size // 7] *= 1 + 100 * OFF
    assert not is_close(torch.tensor(right), torch.special.bessel_j0, torch.tensor(x))
