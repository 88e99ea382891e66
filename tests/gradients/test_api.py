import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.gradients.rules import torch_rule
from tests.helpers import normal

torch = pytest.importorskip("torch")


def with_rule(function, slope):
    @jax.custom_vjp
    def wrapped(x):
        return function(x)

    wrapped.defvjp(lambda x: (function(x), x), lambda x, g: (g * slope(x),))
    return wrapped


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize(
    ("slope", "named"),
    [
        (jnp.zeros_like, r"x\[\d+\]"),
        (lambda x: 1.001 * jnp.cos(x), "1.001 times"),
        (lambda x: jnp.cos(x).at[61_234].multiply(1.01), r"x\[61234\]"),
    ],
)
def test_keeps_its_power_at_size(slope, named, reduced):
    rule = with_rule(jnp.sin, slope)
    with pytest.raises(AssertionError, match=named):
        checks.assert_gradients(lambda x: rule(x).sum() if reduced else rule(x), normal(100_000))


def test_one_wrong_element_in_pytorch():
    rule = torch_rule(torch.sin, lambda x: torch.cos(x) * (torch.arange(len(x)) != 777))
    with pytest.raises(AssertionError, match=r"(?s)x\[777\].*Rule at .*test_api.py"):
        checks.assert_gradients(lambda x: rule(x), torch.from_numpy(normal(100_000)))


@pytest.mark.parametrize("seed", range(3))
def test_sound_functions_pass_without_a_warning(seed):
    def model(params, batch, activation, depth):
        h = batch["x"]
        for _ in range(depth):
            h = refops.layer_norm(activation(h @ params["w"] + params["b"]))
        return refops.cross_entropy(h, batch["labels"], reduction="mean"), {"h": h}

    params = {"w": normal(32, 32, seed=seed) / 6, "b": np.zeros(32, "float32")}
    with warnings.catch_warnings(action="error"):
        report = checks.assert_gradients(
            model, params, {"x": normal(16, 32), "labels": np.arange(16)}, jax.nn.relu, 2, order=2, seed=seed
        )
    assert {r.quantity for r in report.results if r.verdict == "pass"} == {"grad", "jvp", "grad2", "jvp2"}


def test_forward_mode_is_held_to_reverse_mode():
    class Split(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)
        jvp = staticmethod(lambda ctx, t: 3 * t)

    with pytest.raises(AssertionError, match="forward-mode rule disagrees with the reverse"):
        checks.assert_gradients(Split.apply, torch.ones(5))


def test_a_rule_that_is_wrong_at_second_order_only():
    frozen = with_rule(jnp.exp, lambda x: jax.lax.stop_gradient(jnp.exp(x)))
    checks.assert_gradients(frozen, normal(8))
    with pytest.raises(AssertionError, match="grad2"):
        checks.assert_gradients(frozen, normal(8), order=2)


def test_a_missing_derivative_is_no_pass():
    with pytest.raises(AssertionError, match="could not be checked"):
        checks.assert_gradients(lambda x: x.detach() * 2, torch.ones(3))


def test_forward_mode_alone_is_enough():
    doubled = lambda x: jax.lax.while_loop(lambda y: y.sum() < 100, lambda y: y * y + 1, x)
    assert checks.assert_gradients(doubled, np.float32([0.3, 0.4])).ok


def test_complex_arguments():
    z = np.complex64(normal(6) + 1j * normal(6, seed=1))
    assert checks.assert_gradients(lambda z: (jnp.exp(z), jnp.abs(z)), z, order=2).ok
    assert checks.assert_gradients(lambda z: z.exp() * z.conj(), torch.from_numpy(z)).ok
    with pytest.raises(AssertionError, match=r"\]\.(real|imag)"):
        checks.assert_gradients(torch_rule(torch.exp, torch.exp), torch.from_numpy(z))


@pytest.mark.parametrize(
    "function",
    [
        jnp.abs,
        jax.nn.relu,
        jnp.max,
        jnp.sort,
        jnp.floor,
        refops.vector_norm,
        refops.std,
        refops.sqrt,
        jax.nn.softmax,
        lambda x: refops.hypot(x, x[::-1]),
        lambda x: x * x,
        lambda x: x**3,
        lambda x: jax.nn.relu(jax.nn.relu(x) @ normal(12, 12)).sum(),
    ],
)
def test_valid_subgradients_pass_at_the_edges(function):
    assert checks.assert_gradients(function, np.abs(normal(12)), edges=True).ok


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (jnp.linalg.norm, r"(?s)NaN.*Born in"),
        (with_rule(jnp.abs, lambda x: jnp.where(x == 0, 1.5, jnp.sign(x))), "between -"),
        (with_rule(jnp.max, lambda x: (x == x.max()) * 1.0), "tied"),
        (with_rule(refops.vector_norm, lambda x: jnp.where(x.any(), x / refops.vector_norm(x), 0.9)), "shorter|tied"),
        (lambda x: jax.nn.relu(x) + jnp.log1p(jnp.exp(-refops.abs(x))), "disagrees"),
        (with_rule(jax.nn.elu, lambda x: jnp.exp(x) / jnp.maximum(jnp.exp(x), 1)), "own dtype"),
    ],
)
def test_faults_that_live_at_the_edges(function, found):
    checks.assert_gradients(function, normal(12))
    with pytest.raises(AssertionError, match=found):
        checks.assert_gradients(function, normal(12), edges=True)


def test_a_function_that_stays_in_float32_says_so():
    outside = lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, "float32"), x.astype("float32"))
    with pytest.warns(UserWarning, match="not run wholly in float64"):
        checks.assert_gradients(with_rule(outside, jnp.cos), normal(1000))
    with pytest.raises(AssertionError, match="disagrees"):
        checks.assert_gradients(with_rule(outside, lambda x: 1.01 * jnp.cos(x)), normal(1000))


def test_an_unreliable_estimate_is_no_pass():
    with pytest.raises(AssertionError, match="unreliable"):
        checks.assert_gradients(lambda x: jnp.sin(1e13 * x), normal(8))


def test_a_transformer_layer_passes_and_is_left_untouched():
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 5, 16)
    state = torch.get_rng_state()
    assert checks.assert_gradients(layer, x).ok
    assert checks.assert_gradients(lambda x: layer(x).square().mean(), x).ok
    assert torch.equal(state, torch.get_rng_state())
    assert all(p.dtype == torch.float32 and p.grad is None for p in layer.parameters())


def test_a_wrong_rule_deep_inside_is_located():
    rule = with_rule(jnp.tanh, lambda x: 1 - jnp.tanh(x))

    def model(w, x):
        step = lambda h, _: (rule(jax.nn.relu(h) @ w), None)
        return jax.lax.scan(jax.checkpoint(step), x, length=2)[0].sum()

    with pytest.raises(AssertionError, match=rf"Located in .*test_api.py:{model.__code__.co_firstlineno + 1}"):
        checks.assert_gradients(model, np.abs(normal(4, 4)) / 4, normal(3, 4))
