"""assert_gradients checks the code that the user runs, and not only its float64 form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
from tests.helpers import normal, with_gradient


@pytest.mark.parametrize("factor", [7, 1.01])
def test_a_rule_that_is_wrong_only_in_the_arguments_own_dtype(factor):
    fused = with_gradient(jnp.tanh, lambda x, g: (factor * g / jnp.cosh(x) ** 2,))
    with pytest.raises(AssertionError, match="own dtype"):
        checks.assert_gradients(lambda x: jnp.tanh(x) if x.dtype == "float64" else fused(x), normal(64))


def test_a_gradient_that_exists_only_in_float64(torch):
    with pytest.raises(AssertionError, match="only in float64"):
        checks.assert_gradients(lambda x: x.sin() if x.dtype == torch.float64 else x.detach().sin(), torch.ones(3))


def test_random_numbers_that_differ_with_the_dtype_are_no_fault():
    noisy = lambda x: jnp.tanh(x * jax.random.normal(jax.random.key(0), x.shape, x.dtype))
    assert checks.assert_gradients(noisy, normal(64)).ok


@pytest.mark.parametrize("seed", range(20))
def test_no_direction_misses_a_uniform_error(seed):
    kernel = with_gradient(jnp.exp, lambda x, g: (g * jnp.exp(x) * (1 + 2.0**-12),))
    with pytest.raises(AssertionError, match="1.00024 times"):
        checks.assert_gradients(kernel, np.float32(np.random.default_rng(seed).uniform(0.5, 1, 256)), seed=seed)
