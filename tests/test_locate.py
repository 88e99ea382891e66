import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops

X = np.float32([-1, 0, 4])
TWO = ("cpu", "cpu:1")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_blames(origin, primitive=None, phase=None):
    assert origin.file == __file__ and "# guilty" in linecache.getline(origin.file, origin.line), str(origin)
    assert primitive in (None, origin.primitive) and phase in (None, origin.phase), str(origin)


def test_the_where_trap():
    def trap(x):
        root = jnp.sqrt(x)  # guilty
        return jnp.where(x <= 0, 0, root).sum()

    assert checks.locate(trap, X) is None
    assert_blames(checks.locate(jax.grad(trap), X))


def test_the_norm_at_zero():
    def loss(a, v):
        scaled = a * v
        return jnp.linalg.norm(scaled)  # guilty

    assert_blames(checks.locate(jax.grad(loss), 1.3, jnp.zeros(2)), "div", "backward")


def test_the_masked_atan2():
    def loss(x, y):
        angles = jnp.arctan2(y, x)  # guilty
        return angles[np.array([0, 2, 3])].mean()

    assert_blames(checks.locate(jax.grad(loss), np.float32([1, 0, 2, 3]), np.float32([2, 0, 0, 0])), phase="backward")


def test_a_discarded_nan_is_passed_over_for_the_one_that_arrives():
    def f(x):
        harmless = jnp.where(x > 0, jnp.log(x), 0)
        grown = jnp.exp(30 * x)  # guilty
        return harmless + grown / grown.sum()

    origin = checks.locate(f, X)
    assert_blames(origin, "exp", "forward")
    assert origin.operands == (120,)


def test_a_mask_is_innocent():
    def f(x):
        masked = jnp.where(x > 9, x, -jnp.inf)
        return jax.nn.softmax(masked)  # guilty

    assert_blames(checks.locate(f, X), "sub")


def test_sees_through_control_flow_and_custom_rules():
    @jax.custom_vjp
    def rule(x):
        return x

    def backward(x, g):
        return (g / (x - x[0]),)

    rule.defvjp(lambda x: (x, x), backward)

    def model(x):
        inner = jax.checkpoint(lambda h: rule(h) * h)  # guilty
        branch = lambda h: jax.lax.cond(h.sum() > 0, inner, jnp.sin, h)
        return jax.lax.scan(lambda h, _: (jax.jit(branch)(h), h), x, length=3)[1].sum()

    assert_blames(checks.locate(jax.grad(model), X), "div", "backward")

    def body(state):
        return state[0] + 1, jnp.log(state[1])  # guilty

    assert_blames(checks.locate(lambda x: jax.lax.while_loop(lambda s: s[0] < 5, body, (0, x)), jnp.float32(9)), "log")


def test_a_nan_argument_is_named():
    origin = checks.locate(lambda batch: batch["x"] * 2, {"x": np.float32([1, np.nan])})
    assert origin.primitive == "input" and "batch['x']" in origin.message


def test_a_fault_of_the_fused_program_is_called_that():
    # Fused, the product is contracted into an FMA, which keeps the rounding error that the difference should cancel.
    def f(a, b):
        return jnp.sqrt(a * a - b)

    a = np.float32(np.linspace(1, 2, 64))
    if np.isfinite(jax.jit(f)(a, a * a)).all():
        pytest.skip("this processor does not contract")
    assert checks.locate(f, a, a * a).primitive == "fusion"


def test_pytorch_forward_and_backward(torch):
    def trap(x):
        root = x.sqrt()  # guilty
        return torch.where(x <= 0, 0, root).sum()

    assert checks.locate(trap, torch.from_numpy(X)) is None
    assert_blames(checks.locate(trap, torch.tensor([0.0, 4.0], requires_grad=True)), "aten.div", "backward")


def test_pytorch_writes_through_a_view(torch):
    def f(x):
        y = x.clone()
        y[:2].log_()  # guilty
        return y.t() * 2

    assert_blames(checks.locate(f, torch.from_numpy(X)), "aten.log_", "forward")


def test_a_fault_inside_a_transformer_layer(torch):
    def activation(h):
        return h * torch.log(h + 1)  # guilty

    torch.manual_seed(0)
    assert checks.locate(torch.nn.TransformerEncoderLayer(16, 2, 32), torch.randn(5, 2, 16)) is None
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation)
    assert_blames(checks.locate(layer, torch.randn(5, 2, 16)), "aten.log", "forward")


def on_second_device():
    return jax.config.jax_default_device.id == 1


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
