"""Equinox and Flax modules, and JAX code that asks for its own dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import normal, with_gradient

X = jnp.asarray(normal(4, 3))
pytestmark = pytest.mark.filterwarnings("error:.*case given")


def scaled(x, factor):
    return with_gradient(lambda x: x, lambda x, g: (factor * g,))(x)


def in_equinox(factor):
    class Gain(pytest.importorskip("equinox").Module):
        gain: jax.Array

        def __call__(self, x):
            return x * scaled(self.gain, factor)

    return Gain(X[0])


def in_linen(factor):
    linen = pytest.importorskip("flax.linen")

    class Gain(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x * scaled(self.param("gain", lambda key: X[0]), factor)

    return Gain().bind({"params": {"gain": X[0]}})


def in_nnx(factor):
    nnx = pytest.importorskip("flax.nnx")

    class Gain(nnx.Module):
        def __init__(self):
            self.gain, self.total = nnx.Param(X[0]), nnx.BatchStat(jnp.zeros(3))

        def __call__(self, x):
            self.total[...] += jax.lax.stop_gradient(x.sum(0)).astype("float32")
            return x * scaled(self.gain[...], factor)

    return Gain()


WAYS = {
    "function": lambda net: (net, X),
    "argument": lambda net: (lambda m, x: m(x), net, X),
    "closure": lambda net: (lambda x: net(x), X),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [in_equinox, in_linen, in_nnx])
def test_parameters_are_covered_wherever_they_are(make, way, monkeypatch):
    monkeypatch.setattr(
        "checks.gradients.culprit.guilty_rule", lambda *details: ((), "")
    )  # which takes most of the time
    with pytest.raises(AssertionError, match=r"(?s)grad of \S*gain.*1\.02 times"):
        checks.assert_gradients(*WAYS[way](make(1.02)))


def test_a_module_in_training_is_left_as_it_was():
    net = in_nnx(1)
    assert checks.assert_gradients(lambda x: net(x), X).coverage.gradients == ("x", "net.gain")
    assert not net.total[...].any() and isinstance(net.gain[...], jax.Array)


def test_what_is_not_covered_is_named():
    net, mask = in_equinox(2), X + 1
    compiled = jax.jit(lambda x: net(x))
    with pytest.warns(UserWarning, match="gradients of net.gain were not checked"):
        report = checks.assert_gradients(lambda x, *, w: compiled(x) * mask * w, X, kwargs={"w": X}, skip="w")
    assert report.coverage.gradients == ("x",) and "not checked: mask" in str(report)


def recurrence(x, factor=1):
    turn = lambda state, row: (jnp.tanh(scaled(state, factor) + row), None)
    return jax.lax.scan(turn, jnp.zeros(3, jnp.float32), x)[0]


def test_a_float32_state_is_checked_in_float64():
    assert not checks.assert_gradients(recurrence, X).notes
    with pytest.raises(AssertionError, match="disagrees"):
        checks.assert_gradients(lambda x: recurrence(x, 1.001), X)


def test_casts_in_branches_and_loops_are_checked_in_float64():
    def doubled(x):
        x = jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x.astype("float32"))
        return jax.lax.while_loop(lambda y: jnp.abs(y).max() < 5, lambda y: 2 * y, x)

    assert [r.verdict for r in checks.assert_gradients(doubled, X, laws=False).results if r.symptom != "remark"] == [
        "unsupported",
        "pass",
    ]


def test_the_oracle_takes_a_float32_state_beside_float64_arguments():
    x, state = np.random.default_rng(0).normal(size=(4, 3)), np.zeros(3)
    for row in x:
        state = np.tanh(state + row)
    np.testing.assert_allclose(refops.oracle(recurrence)(x), state, rtol=1e-14)


def test_constants_in_a_half_type_are_no_fault_and_hide_no_two_percent():
    layer = lambda factor: lambda x: jax.lax.erf(scaled(x.astype("bfloat16"), factor))
    assert "error below 0.8% did not count" in str(checks.assert_gradients(layer(1), X))
    with pytest.raises(AssertionError, match="disagrees"):
        checks.assert_gradients(layer(1.02), X)
