"""A kernel may take a chain of products in another order, but not lose more than that costs."""

import jax
import jax.numpy as jnp
import pytest

import checks
from tests.helpers import normal, with_gradient


def wide(x):
    return x.astype("float32")


def stored(x, dtype="bfloat16"):
    return wide(x.astype(dtype))


def gated_attention(q, k, v, gates):
    return with_totals(q, k, v, jax.nn.log_sigmoid(wide(gates)).cumsum(-1))


def with_totals(q, k, v, totals):
    is_past = jnp.tri(totals.shape[-1], dtype=bool)
    decay = jnp.exp(jnp.where(is_past, totals[:, :, None] - totals[:, None, :], -jnp.inf))
    return (wide(q) @ wide(k).mT * decay @ wide(v)).astype(q.dtype)


def with_the_gates_gradient_from_the_others(factor=1.0):
    def gradient(q, k, v, gates, cotangent):
        dq, dk, dv, _ = jax.vjp(gated_attention, q, k, v, gates)[1](cotangent)
        of_totals = (wide(q) * wide(dq) - wide(k) * wide(dk)).sum(-1)
        of_gates = factor * jax.nn.sigmoid(-wide(gates)) * jax.lax.cumsum(of_totals, 1, reverse=True)
        return dq, dk, dv, of_gates.astype(gates.dtype)

    return with_gradient(gated_attention, gradient)


def failures(kernel, reference, *arrays, **options):
    return checks.verify(kernel, reference, *arrays, cases="example", **options).failures


def halves(*shapes, dtype="bfloat16"):
    return [jnp.asarray(normal(*shape, seed=seed), dtype) for seed, shape in enumerate(shapes)]


def sequences(batch, length):
    return halves(*[(batch, length, 32)] * 3, (batch, length))


@pytest.mark.parametrize("length", [1, 2])
def test_a_gates_gradient_may_come_from_the_stored_gradients_of_queries_and_keys(length):
    assert not failures(with_the_gates_gradient_from_the_others(), gated_attention, *sequences(512, length))


@pytest.mark.parametrize(("batch", "length"), [(512, 2), (4, 256)])
def test_a_gates_gradient_that_is_too_large_still_fails(batch, length):
    (found,) = failures(with_the_gates_gradient_from_the_others(1.05), gated_attention, *sequences(batch, length))
    assert found.argument == "gates"


def test_gates_may_be_rounded_to_a_half_type_but_not_their_running_sum():
    def kernel(of_gates, of_totals):
        return lambda q, k, v, gates: with_totals(
            q, k, v, of_totals(of_gates(jax.nn.log_sigmoid(wide(gates))).cumsum(-1))
        )

    assert not failures(kernel(stored, wide), gated_attention, *sequences(4, 256), order=0)
    assert failures(kernel(wide, stored), gated_attention, *sequences(4, 256), order=0)


@pytest.mark.parametrize("rows", [256, 8192])
def test_two_products_may_change_places_but_not_be_one_percent_off(rows):
    reference = lambda q, k, v: (wide(q) @ wide(k).T @ wide(v)).astype(q.dtype)
    kernel = lambda factor: lambda q, k, v: (factor * wide(q) @ stored(wide(k).T @ wide(v))).astype(q.dtype)
    assert not failures(kernel(1), reference, *halves((rows, 64), (1, 64), (1, 64)), order=0)
    assert failures(kernel(1.01), reference, *halves((rows, 64), (64, 64), (64, 64)), order=0)


@pytest.mark.parametrize("keys", [16, 4096])
def test_weights_that_are_divided_first_may_be_subnormal_in_float16_but_not_flushed(keys):
    weights = lambda scores: jnp.exp(wide(scores))
    reference = lambda scores, v, totals: (weights(scores) @ wide(v) / weights(totals)).astype(v.dtype)

    def kernel(least):
        def attention(scores, v, totals):
            shares = stored(weights(scores) / weights(totals), "float16")
            return (jnp.where(shares < least, 0, shares) @ wide(v)).astype(v.dtype)

        return attention

    scores, v, totals = halves((32, keys), (keys, 64), (32, 1), dtype="float16")
    arrays = scores / 4, 1000 * v, totals / 4 + 14
    assert not failures(kernel(0), reference, *arrays, order=0)
    assert failures(kernel(2**-14), reference, *arrays, order=0)


@pytest.mark.parametrize("terms", [2**14, 2**16])
def test_tensor_cores_may_truncate_a_long_product_but_not_keep_it_in_a_half_type(terms):
    reference = lambda a, b: (wide(a) @ wide(b)).astype(a.dtype)

    def kernel(kept):
        def product(a, b):
            def add(total, parts):
                return kept(total + parts[0] @ parts[1]), None

            parts = wide(a).reshape(len(a), -1, 16).swapaxes(0, 1), wide(b).reshape(-1, 16, b.shape[1])
            return jax.lax.scan(add, jnp.zeros((len(a), b.shape[1])), parts)[0].astype(a.dtype)

        return product

    a, b = halves((4, terms), (terms, 16))
    arrays = (a + jnp.linspace(-6, 6, terms)).astype(a.dtype), b + 6
    assert not failures(kernel(lambda total: jnp.nextafter(total, 0)), reference, *arrays, order=0)
    assert failures(kernel(lambda total: jax.lax.reduce_precision(total, 8, 7)), reference, *arrays, order=0)


@pytest.mark.parametrize("rows", [512, 8192])
def test_a_rounded_argument_may_land_on_a_gates_slope_but_a_wrong_slope_still_fails(rows):
    def gate(kept=wide, factor=1):
        def function(x, bias):
            y = jax.nn.sigmoid(kept(0.7 * wide(x)) + wide(bias))
            return (factor * y - (factor - 1) * jax.lax.stop_gradient(y)).astype(x.dtype)

        return function

    x, bias = halves((rows, 8), (rows, 8))
    far = 10_000 * x, (-7_000 * wide(x)).astype(x.dtype)
    assert not failures(gate(lambda y: jax.lax.reduce_precision(y, 8, 7)), gate(), *far)
    assert failures(gate(factor=1.02), gate(), 30 * x, bias)
