"""assert_devices_agree, and where two devices part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import assert_blames, on_second_device

X = np.float32([-1, 0, 4])


TWO = ("cpu", "cpu:1")


def model_with(activation, product=jnp.matmul):
    def model(params, x):
        h = refops.batch_norm(product(x, params["w"]))
        return activation(h).T @ x

    rng = np.random.default_rng(0)
    return model, {"w": np.float32(rng.normal(size=(32, 32)))}, np.float32(rng.normal(size=(64, 32)))


def test_devices_that_differ_in_rounding_agree():
    def product(a, b):
        return a[:, ::-1] @ b[::-1] if on_second_device() else a @ b

    assert checks.assert_devices_agree(*model_with(jax.nn.relu, product), devices=TWO).ok
    assert checks.locate(*model_with(jax.nn.relu, product), devices=TWO) is None


def test_a_nan_dropping_relu_after_batch_norm_is_traced_to_the_relu():
    def relu(h):
        return jnp.fmax(h, 0) if on_second_device() else refops.relu(h)  # guilty

    model, params, x = model_with(relu)
    params["w"][3, 5] = np.nan
    assert_blames(checks.locate(model, params, x, devices=TWO))
    with pytest.raises(AssertionError, match=r"(?s)first part at .*# guilty"):
        checks.assert_devices_agree(model, params, x, devices=TWO)


def test_reduced_precision_on_one_device_fails_unless_declared():
    def product(a, b):
        return (jax.lax.reduce_precision(a, 8, 10) if on_second_device() else a) @ b  # guilty

    with pytest.raises(AssertionError, match="# guilty"):
        checks.assert_devices_agree(*model_with(jnp.tanh, product), devices=TWO)
    assert checks.assert_devices_agree(*model_with(jnp.tanh, product), devices=TWO, precision="tf32").ok


def test_different_subgradients_do_not_agree():
    with pytest.raises(AssertionError, match="grad of x"):
        checks.assert_devices_agree(lambda x: jnp.abs(x) if on_second_device() else refops.abs(x), X, devices=TWO)


@pytest.mark.parametrize(("devices", "said"), [(("cpu", "gpu:7"), "GPU"), (("cpu", "cpu"), "two different")])
def test_a_missing_device_is_an_error(devices, said):
    with pytest.raises(ValueError, match=said):
        checks.assert_devices_agree(jnp.sin, X, devices=devices)
