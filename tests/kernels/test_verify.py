"""The arguments of verify."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops


def test_parameters_with_defaults_are_not_taken_for_arrays():
    def kernel(x, weight=None, eps=1e-6):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weight

    checks.assert_matches(kernel, refops.rms_norm, framework="numpy", cases=["random"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dtypes": ["float31"]}, "Did you mean 'float3"),
        ({"dtypes": []}, "empty"),
        ({"device": "tpu"}, "cpu, gpu"),
        ({"device": "gpu:7"}, "GPU"),
        ({"framework": "troch"}, "'torch'"),
        ({"skip": ["emtpy"]}, "'empty'"),
        ({"cases": ["ignored"]}, "No case is left"),
        ({"params": {"dim": 0}}, "axis"),
        ({"params": {"axis": 5}}, "out of range"),
        ({"shapes": "big"}, "Cannot read shapes"),
        ({"precision": "low"}, "tf32"),
        ({"order": 3}, "order"),
        ({"shapes": (10**6, 10**6)}, "would need"),
    ],
)
def test_bad_arguments_name_cause_and_remedy(options, said):
    with pytest.raises(ValueError, match=said):
        checks.verify(jax.nn.softmax, refops.softmax, **options)


def test_a_composition_needs_examples():
    with pytest.raises(ValueError, match="example arrays"):
        checks.verify(jnp.exp, lambda x: refops.exp(x))


def test_a_forward_only_kernel_says_that_gradients_were_not_checked():
    kernel = lambda x: jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    report = checks.verify(kernel, refops.exp, cases=["random"])
    assert report.ok and "Not checked: gradients of exp" in str(report)


def test_eager_jax():
    def kernel(x):
        return x.at[x < 0].set(0)

    assert checks.verify(kernel, refops.relu, framework="jax.eager", cases=["random", "nan"]).ok
