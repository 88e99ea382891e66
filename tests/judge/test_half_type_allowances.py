"""Each thing that a sound bfloat16 kernel may do, beside the nearest thing that it may not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import half, is_close, kinds, normal, with_gradient

BF16 = jnp.bfloat16
SIZES = pytest.mark.parametrize("rows", [32, 2048])


def with_bits(x, bits):
    """bfloat16 has 7."""
    return jax.lax.reduce_precision(x.astype("float32"), 8, bits)


@SIZES
def test_the_factors_of_a_product_may_be_rounded_but_not_to_float8(rows):
    def layer(x, w, bits=None):
        gate = refops.tanh(x if bits is None else x.astype("float32"))
        return (gate @ w if bits is None else with_bits(gate, bits) @ w.astype("float32")).astype(x.dtype)

    x, w = jnp.asarray(half(rows, 256)), jnp.asarray(half(256, 64, seed=1))
    reference = lambda x, w: layer(x, w)
    assert is_close(layer(x, w, 7), reference, x, w)
    assert not is_close(layer(x, w, 3), reference, x, w)


@SIZES
def test_a_loss_may_keep_the_logarithm_of_its_total_in_its_dtype_but_not_in_fewer_bits(rows):
    def passes(bits):
        def gradients(x, labels, g):
            total = with_bits(jax.nn.logsumexp(x.astype("float32"), -1, keepdims=True), bits)
            slopes = jnp.exp(x.astype("float32") - total) - jax.nn.one_hot(labels, x.shape[1])
            return (slopes * g[:, None]).astype(x.dtype), None

        kernel = with_gradient(refops.cross_entropy, gradients)
        given = jnp.asarray(3 * half(rows, 128)), jnp.arange(rows) % 128
        return checks.verify(kernel, refops.cross_entropy, *given, cases=["example"]).ok

    assert passes(7) and not passes(4)


@SIZES
def test_a_gate_may_round_to_one_but_may_not_be_taken_for_one_sooner(rows):
    def passes(saturated_from):
        def gradients(x, g):
            wide = x.astype("float32")
            gate = jnp.where(wide > saturated_from, 1, with_bits(jax.nn.sigmoid(wide), 7))
            return ((g * gate * (1 + wide * (1 - gate))).astype(x.dtype),)

        kernel = with_gradient(refops.silu, gradients)
        x = jnp.linspace(-8, 8, rows * 64).astype(BF16)
        return checks.verify(kernel, refops.silu, x, cases=["example"]).ok

    assert passes(np.inf) and not passes(3)


@SIZES
def test_a_sum_that_cancels_may_be_truncated_but_not_lost(rows):
    a, b = np.array(half(rows, 128)), np.array(half(128, 64, seed=1))
    a[0, 64:], b[64:, 0] = a[0, :64], -b[:64, 0]
    y = refops.oracle(refops.matmul)(a, b).astype(BF16)

    def with_remainder(size):
        y[0, 0] = size
        return y

    assert checks.assert_close(with_remainder(1e-3), refops.matmul, a, b, strict=True).ok
    assert kinds(checks.assert_close(with_remainder(0.03), refops.matmul, a, b).notes) == {"loose"}
    assert not is_close(with_remainder(1), refops.matmul, a, b)


@SIZES
def test_a_result_that_is_too_noisy_for_statistics_is_still_judged_by_element(rows):
    x = (100 + normal(rows, 64)).astype(BF16)
    centred = lambda x: x * x - 10_000
    truth = refops.oracle(centred)(x)
    assert is_close(centred(jnp.asarray(x)), centred, x)
    assert not is_close((truth + 1000).astype(BF16), centred, x)


@SIZES
def test_one_value_that_is_repeated_has_no_rms_but_many_values_do(rows):
    def stepwise(x):
        return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    x = jnp.resize(jnp.array([-3.09375, -3.09375, 0.25], BF16), rows * 64)
    options = {"params": {"approximate": True}, "cases": ["example"]}
    assert checks.verify(stepwise, refops.gelu, x, **options).ok
    x = half(rows * 64)
    noisy = refops.oracle(refops.tanh)(x) * (1 + 0.02 * np.sign(normal(rows * 64, seed=1)))
    with pytest.raises(AssertionError, match="overall"):
        checks.assert_close(noisy.astype(BF16), refops.tanh, x)
