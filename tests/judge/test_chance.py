"""Dropout: the mask is read from the result, and is tested for its rate and its independence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import checks
import refops
from checks.judge import chance
from tests.helpers import is_close, kinds, normal

SHAPE = (4, 128, 512)  # calls, rows and columns


def masks(shape=SHAPE, rate=0.1, seed=0):
    return np.random.default_rng(seed).random(shape) >= rate


@pytest.mark.parametrize("rate", [0, 0.001, 0.1, 0.5, 1])
@pytest.mark.parametrize("shape", [SHAPE, (8, 4096), (2, 3, 5, 7), (3, 1)])
def test_random_masks_pass(shape, rate):
    assert all(chance.observe(masks(shape, rate, seed), rate).verdict == "pass" for seed in range(5))


@pytest.mark.parametrize(
    ("faulty", "named"),
    [
        (np.broadcast_to(masks()[:1], SHAPE), "two calls"),
        (np.stack([masks()[0].ravel()[4 * i : 4 * i + 60_000] for i in range(4)]), "two calls"),
        (np.tile(masks()[:, :64], (1, 2, 1)), "two rows"),
        (masks()[..., ::2].repeat(2, -1), "two columns"),
        (masks() | (np.arange(512) == 511), "every column"),
        (masks(rate=0.105), "It keeps"),
    ],
)
def test_each_fault_is_named(faulty, named):
    seen = chance.observe(faulty, 0.1)
    assert seen.verdict == "fail" and named in seen.message


@pytest.mark.parametrize("total", [7, 1024, 2**20])
def test_the_chance_of_a_false_alarm_is_what_it_is_said_to_be(total):
    """It is summed over the tails, from the counts at which the test first fails."""
    low, high = binom.ppf(1e-11, total, 0.9), binom.isf(1e-11, total, 0.9)
    counts = {*range(int(low) - 1, int(low) + 150), *range(int(high) - 150, int(high) + 2)} & set(range(total + 1))
    passing = [kept for kept in counts if not chance.of_the_rate(kept, total, 0.1)]
    assert binom.cdf(min(passing) - 1, total, 0.9) + binom.sf(max(passing), total, 0.9) < chance.FALSE_ALARMS


def test_a_result_must_be_scaled_and_cannot_be_all_zeros(judged_on):
    x, keep, params = normal(128, 512), masks()[0], {"p": 0.1}
    assert is_close(x * keep / np.float32(0.9), refops.dropout, x, params=params)
    assert not is_close(x * keep, refops.dropout, x, params=params)
    assert not is_close(0 * x, refops.dropout, x, params=params)
    assert not is_close(x / np.float32(0.9), refops.dropout, x, params=params)


@pytest.mark.parametrize("fault", [None, "mask", "scale"])
def test_the_gradient_must_have_the_mask_of_its_own_call(torch, fault):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.keep = torch.rand(x.shape) >= 0.5
            return x * context.keep * 2

        @staticmethod
        def backward(context, g):
            keep = torch.rand(g.shape) >= 0.5 if fault == "mask" else context.keep
            return g * keep * (1 if fault == "scale" else 2)

    report = checks.verify(Dropout, refops.dropout, framework="torch", cases=["random", "zeros", "nan", "overlapped"])
    assert [one.quantity for one in report.failures] == ["grad"] * bool(fault), report


@pytest.mark.parametrize("fixed_seed", [False, True])
def test_pytorchs_dropout_may_be_the_reference(torch, fixed_seed):
    def kernel(x):
        generator = torch.Generator().manual_seed(1) if fixed_seed else None
        return x * (torch.rand(x.shape, generator=generator) >= 0.1) / 0.9

    for reference in (functools.partial(torch.nn.functional.dropout, p=0.1), torch.nn.Dropout(0.1)):
        report = checks.verify(kernel, reference, torch.randn(16, 64), cases=["random", "independent"])
        assert kinds(report.failures) == ({"not_random"} if fixed_seed else set()), report


def test_a_pure_function_cannot_differ_between_calls_and_the_report_says_so():
    kernel = lambda x: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), 2 * x, 0)
    report = checks.verify(kernel, refops.dropout, cases=["random", "independent"])
    assert report.ok and "Whether calls differ was not checked" in str(report)


def test_a_kernel_that_is_given_its_mask_must_use_that():
    options = {"framework": "numpy", "cases": ["random"]}
    assert checks.verify(lambda x, keep: 2 * x * keep, refops.dropout, **options).ok
    assert not checks.verify(lambda x, keep: 2 * x * ~keep, refops.dropout, **options).ok
