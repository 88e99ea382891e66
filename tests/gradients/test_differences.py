"""Sound functions on which finite differences mislead: cancellation, saturation, jumps and constants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops


def one_pass_norm(a, b):
    mean = a.mean(-1, keepdims=True)
    return b * (a - mean) * jax.lax.rsqrt((a * a).mean(-1, keepdims=True) - mean**2 + 1e-5)


SOUND = {
    "log_cosh": lambda a, b: jnp.logaddexp(a - b, b - a) - np.log(2),
    "cosine_distance": lambda a, b: 1 - refops.cosine_similarity(a + 3, b + 3),
    "selected_by_labels": lambda a, b: jnp.where(b, jax.nn.softplus(a), a * a),
    "one_pass_norm": one_pass_norm,
    "one_minus_cos": lambda a, b: 1 - jnp.cos(1e-3 * a * b),
    "attention": lambda a, b: jax.nn.softmax(a @ b.T) @ b,
    "identity": lambda a, b: jnp.sin(a) ** 2 + jnp.cos(a) ** 2 + b,
    "log_softmax": lambda a, b: (jax.nn.log_softmax(a) * b).sum(),
    "saturated": lambda a, b: jnp.tanh(a) * jax.nn.sigmoid(b),
}


def arguments(seed):
    return np.random.default_rng(seed).normal(size=(2, 4, 6)).astype("float32")


@pytest.mark.filterwarnings("ignore:.*unreliable")
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert checks.assert_gradients(SOUND[name], *arguments(0), order=2, edges=True).ok


@pytest.mark.filterwarnings("ignore:.*unreliable")
def test_rounding_in_a_saturated_forward_rule_is_no_fault():
    assert checks.assert_gradients(SOUND["attention"], *arguments(4), order=2, edges=True, seed=9).ok


def test_a_function_that_is_all_rounding_has_no_finding():
    zero = lambda a: jnp.log(jnp.exp(a)) - a
    with pytest.raises(AssertionError, match="could not be checked"):
        checks.assert_gradients(zero, arguments(0)[0], order=2)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("order", [1, 2])
def test_the_size_of_the_output_hides_no_fault(size, order):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvp(lambda x, t: (sine(*x), 1.001 * jnp.cos(*x) * t[0]))

    @jax.custom_jvp
    def cosine(x):
        return jnp.cos(x)

    cosine.defjvp(lambda x, t: (cosine(*x), -sine(*x) * t[0]))
    with pytest.raises(AssertionError, match="1.001 times"):
        checks.assert_gradients(lambda x: size * (sine, cosine)[order - 1](x), arguments(0)[0], order=order)
