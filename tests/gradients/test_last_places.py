"""A rule that lacks digits in float64, and a gradient that only the user's own dtype loses."""

import math

import jax
import jax.numpy as jnp
import pytest
import scipy.special
import torch

import checks
from tests.gradients.rules import torch_rule

X = torch.linspace(0.1, 1, 8, dtype=torch.float64)
SLOPE = 2 / math.sqrt(math.pi)
IN_FLOAT32 = torch.tensor(SLOPE, dtype=torch.float32).item()


def erf(constant, function=torch.erf):
    return torch_rule(function, lambda x: constant * torch.exp(-x * x))


def out_of_sight(x):
    return torch.from_numpy(scipy.special.erf(x.detach().numpy()))


@pytest.mark.parametrize(
    ("function", "x"),
    [(torch.erf, X), (out_of_sight, X), (torch.erf, X.repeat(5000))],
    ids=["small", "unseen", "large"],
)
def test_a_float32_constant_fails_with_a_figure(function, x):
    assert checks.assert_gradients(erf(SLOPE, function), x, laws=False).ok
    with pytest.raises(AssertionError, match=r"(?s)7\.\d right digits.*ULP.*Located in Rule"):
        checks.assert_gradients(lambda x: x * erf(IN_FLOAT32, function)(x), x, laws=False)


def test_a_constant_of_eleven_digits_fails_unless_that_is_declared():
    with pytest.raises(AssertionError, match=r"11\.\d right digits"):
        checks.assert_gradients(erf(1.1283791671), X, laws=False)
    assert checks.assert_gradients(erf(1.1283791671), X, laws=False, precision=1e-9).ok
    assert checks.assert_gradients(erf(1.1283791671), X.float(), laws=False).ok


def test_in_jax():
    f = jax.custom_jvp(jax.scipy.special.erf)
    f.defjvp(lambda p, t: (f(p[0]), t[0] * IN_FLOAT32 * jnp.exp(-(p[0] ** 2))))
    with jax.enable_x64(True), pytest.raises(AssertionError, match="right digits"):
        checks.assert_gradients(f, jnp.asarray(X.numpy()), laws=False)


@pytest.mark.parametrize(
    ("function", "slope", "x"),
    [
        (lambda x: x.sin() / x, lambda x: x.cos() / x - x.sin() / x**2, X / 100),
        (torch.digamma, lambda x: torch.polygamma(1, x), X),
        (torch.nn.functional.elu, lambda x: x.clamp(max=0).exp(), X - X[3]),
        (torch.relu, lambda x: (x > 0).double(), X - X[3]),
        (torch.sin, lambda x: x.cos().conj(), X * (1 + 2j)),
    ],
    ids=["unstable", "library of ten digits", "bend", "kink", "complex"],
)
def test_a_right_formula_passes(function, slope, x):
    assert checks.assert_gradients(torch_rule(function, slope), x, laws=False).ok


def test_a_gradient_that_float32_loses_is_said_to_be_right_in_float64():
    def ratio(x):
        large = 1e25 * x
        return (large * x) / large

    with pytest.raises(AssertionError, match=r"(?s)right in float64, and lost in float32.*Lost in .*/ large") as raised:
        checks.assert_gradients(ratio, jnp.array([1.5, 2.5]), laws=False)
    assert "stop_gradient" not in str(raised.value)
    assert "Look for" not in str(raised.value)
