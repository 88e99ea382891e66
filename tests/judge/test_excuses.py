"""Misses that are no faults, each with the nearest fault that still fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import with_gradient


def test_c99_excuses_nan_in_real_powers_only():
    assert checks.verify(np.power, refops.pow, framework="numpy", dtypes="complex64", cases="nan").ok
    spoiled = lambda x, y: x**y + 0 * (x + y)
    assert not checks.verify(spoiled, refops.pow, framework="numpy", cases="nan").ok


def shifted_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def shifted_variance(x):
    return (x - x[:, :1]).var(-1)


@pytest.mark.parametrize(("kernel", "op"), [(shifted_softmax, refops.softmax), (shifted_variance, refops.var)])
def test_autodiff_through_a_shift_is_sound(kernel, op):
    checks.assert_matches(kernel, op, params={"axis": -1}, cases="long")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lost_gradient_at_the_row_maximum_is_no_rounding(dtype):
    def kernel(x):
        return jax.nn.logsumexp(jnp.where(x == x.max(-1, keepdims=True), jax.lax.stop_gradient(x), x).astype("f"), -1)

    report = checks.verify(
        lambda x: kernel(x).astype(dtype), refops.logsumexp, params={"axis": -1}, cases="long", dtypes=dtype
    )
    assert [finding.quantity for finding in report.failures] == ["grad"]


@pytest.mark.parametrize(("length", "share"), [(64, 1e-3), (2**13, 0.1), (2**20, 0.1)])
def test_the_element_that_carries_a_row_may_not_be_off_by_more_than_its_rounding(length, share):
    def gradient(x, g):
        (exact,) = jax.vjp(refops.layer_norm, x)[1](g)
        return (exact.at[0, 0].add(share),)

    report = checks.verify(
        with_gradient(refops.layer_norm, gradient), refops.layer_norm, shapes=(1, length), cases="random"
    )
    assert [(finding.quantity, finding.at) for finding in report.failures] == [("grad", (0, 0, 0))]


@pytest.mark.parametrize(("gain", "ok"), [(1, True), (1.02, False)])
def test_a_convention_for_a_masked_row_is_no_noise_in_the_gradient(gain, ok):
    @jax.custom_vjp
    def scaled_gradient(v):
        return v

    scaled_gradient.defvjp(lambda v: (v, None), lambda _, g: (g * gain,))

    def mean_if_masked(q, k, v, mask):
        q, k, wide = (x.astype("float32") for x in (q, k, v))
        weights = jax.nn.softmax(jnp.where(mask, q @ k.mT / q.shape[-1] ** 0.5, -1e30))
        return (weights @ scaled_gradient(wide)).astype(v.dtype)

    report = checks.verify(mean_if_masked, refops.attention, dtypes="bfloat16", cases=["masked.all", "random"], order=1)
    assert [r.verdict for r in report.results if (r.case, r.quantity) == ("masked.all", "grad")] == ["note"]
    assert report.ok == ok, report
