"""Where a NaN is born."""

import dataclasses
import runpy
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
from tests.helpers import assert_blames

X = np.float32([-1, 0, 4])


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


def test_pytorch_transformations_and_formats(torch):
    def log(x):
        return x.log()  # guilty

    x = torch.tensor([3.0, -1])
    assert_blames(checks.locate(lambda x: torch.cond(x.sum() > 0, log, lambda x: x.sin(), (x,)), x), "aten.log")
    assert_blames(checks.locate(lambda x: log(x.to(torch.float8_e4m3fn).float()), x), "aten.log")
    assert_blames(checks.locate(lambda x: torch.func.jvp(lambda x: 2 * x.sin(), (x,), (x,))[1] * log(x), x), "aten.log")
    assert_blames(checks.locate(lambda x: torch.vmap(log)(x), x), "aten.log")


def test_a_backward_pass_through_a_pytorch_branch(torch):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x.sin(), (x,))

    assert checks.locate(f, torch.tensor([3.0, 0], requires_grad=True)).phase == "backward"


def test_a_kernel_that_pytorch_does_not_see(torch):
    def f(x):
        y = torch.empty_like(x)  # guilty
        np.log(x.numpy(), out=y.numpy())
        return 2 * y

    assert_blames(checks.locate(f, torch.tensor([3.0, -1])), "custom kernel")


def test_a_model_that_is_closed_over_and_called_with_keywords(torch, transformer):
    model, labels = transformer(), {"labels": transformer.tokens}
    assert checks.locate(model, transformer.tokens, kwargs=labels) is None
    model.blocks[1].up.register_forward_hook(lambda module, args, y: y * 0)
    model.blocks[1].act.forward = lambda x: x.abs().sqrt()  # guilty
    origin = checks.locate(lambda tokens: model(tokens, **labels)["loss"], transformer.tokens)
    assert_blames(origin, phase="backward")
    assert origin.module == "blocks.1.act"


def test_results_that_are_no_tensors(torch):
    @dataclasses.dataclass
    class Result:
        y: object

    class Cache:
        def __init__(self, y):
            self.layers = [y]

    ends = (
        Result,
        Cache,
        lambda y: y.sum().item(),
        torch.argmax,
        lambda y: int(y.argmax()),
        lambda y: y.numpy(),
        lambda y: y.tolist(),
    )
    for end in ends:
        assert checks.locate(lambda x, end=end: end(x.log()), -torch.ones(2)).primitive == "aten.log"
        assert checks.locate(lambda x, end=end: end(x.log()), torch.ones(2)) is None


def test_code_that_guards_against_nan_is_not_blamed(torch):
    def guarded(x):
        y = x.log()
        return y.isnan().sum(), (y.nan_to_num() if y.isnan().any() else y), x.masked_fill(x < 0, -torch.inf).argmax()

    assert checks.locate(guarded, torch.from_numpy(X).clamp(max=-1).index_fill(0, torch.tensor(1), 2)) is None


def test_a_nan_that_an_optimiser_makes(torch):
    layer = torch.nn.Linear(2, 1).half()
    optimiser = torch.optim.Adam(layer.parameters())

    def step(x):
        layer(x).sum().backward()
        optimiser.step()  # guilty

    assert_blames(checks.locate(step, torch.eye(1, 2).half()))
    assert layer.weight.isfinite().all()


def test_a_framework_outside_site_packages_is_not_blamed(torch, tmp_path, monkeypatch):
    (tmp_path / "inner.py").write_text("def root(x):\n    return x.sqrt()\n")
    root = runpy.run_path(str(tmp_path / "inner.py"))["root"]
    calling = lambda x: root(x)  # guilty
    assert checks.locate(calling, -torch.ones(2)).file.endswith("inner.py")
    monkeypatch.setattr(torch, "__path__", [*torch.__path__, str(tmp_path)])
    assert_blames(checks.locate(calling, -torch.ones(2)))


def test_a_nan_that_ends_in_an_exception(torch):
    def sample(x):
        weights = x.sqrt()  # guilty
        return torch.multinomial(weights / weights.sum(), 1)

    origin = checks.locate(sample, torch.from_numpy(X))
    assert_blames(origin)
    assert "ends in RuntimeError" in origin.message
    with pytest.raises(RuntimeError, match="size"):
        checks.locate(lambda x: x.log() @ torch.ones(7), torch.ones(3))


def test_a_spoiled_buffer_is_named(torch):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.BatchNorm1d(3)).eval()
    model[1].running_mean[2] = torch.nan
    origin = checks.locate(model, torch.ones(2, 3))
    assert (origin.primitive, origin.module) == ("input", "1") and "buffer 1.running_mean" in origin.message


def test_a_nan_is_followed_through_a_kernel_that_pytorch_does_not_see(torch):
    def f(x):
        root = x.sqrt()  # guilty
        y = torch.empty_like(x)
        np.sin(root.numpy(), out=y.numpy())
        return y

    assert_blames(checks.locate(f, torch.from_numpy(X)))


def test_a_second_birth_beside_one_that_is_discarded(torch):
    def f(x):
        y = torch.zeros(6)
        y[:3] = x.sqrt()
        y[3:] = (-x).sqrt()  # guilty
        return y[1:]

    assert_blames(checks.locate(f, torch.from_numpy(X)))


def test_a_nan_of_compiled_code_alone(torch):
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: lambda x: [x * torch.nan], fullgraph=True)
    assert checks.locate(compiled, torch.ones(2)).primitive == "fusion"


def test_no_finite_array_is_kept(torch):
    alive = []

    def f(x):
        for _ in range(5):
            x = x.sin()
            alive.append(weakref.ref(x.untyped_storage()))
        assert sum(one() is not None for one in alive) == 1
        return (x - 2).log()

    assert checks.locate(f, torch.ones(4)).primitive == "aten.log"


def test_the_shards_of_a_shard_map():
    mesh, split = jax.sharding.Mesh(jax.devices("cpu")[:2], ("i",)), jax.sharding.PartitionSpec("i")

    def body(x):
        root = jnp.sqrt(x)  # guilty
        return root / jax.lax.psum(root.sum(), "i")

    sharded = jax.shard_map(body, mesh=mesh, in_specs=split, out_specs=split)
    assert checks.locate(sharded, np.float32([1, 2, 3, 4])) is None
    assert_blames(checks.locate(sharded, np.float32([1, 2, 3, -4])), "sqrt")


def test_the_module_of_an_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.negative), eqx.nn.Sequential([eqx.nn.Lambda(jnp.sqrt)])])
    assert checks.locate(eqx.filter_jit(model), X).module == "layers.1.layers.0"
