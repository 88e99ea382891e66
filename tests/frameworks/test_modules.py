"""Modules of PyTorch, Flax and Equinox, as kernel and as reference."""

import jax
import jax.numpy as jnp
import pytest

import checks
from tests.helpers import is_close, normal

torch = pytest.importorskip("torch")
nn = torch.nn
FEW = ["random", "example", "parameters"]
X = normal(6, 8)


class Mlp(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(8, 8), nn.Linear(8, 4), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def equinox_mlp(activation=jnp.tanh):
    eqx = pytest.importorskip("equinox")

    class Module(eqx.Module):
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            return jax.vmap(self.down)(activation(jax.vmap(self.up)(x)))

    return Module(eqx.nn.Linear(8, 8, key=jax.random.key(0)), eqx.nn.Linear(8, 4, key=jax.random.key(1)))


def nnx_mlp(activation=jnp.tanh):
    nnx = pytest.importorskip("flax.nnx")

    class Module(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)

        def __call__(self, x):
            return self.down(activation(self.up(x)))

    return Module(nnx.Rngs(0))


def linen_mlp(activation=jnp.tanh):
    linen = pytest.importorskip("flax.linen")

    class Module(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, name="down")(activation(linen.Dense(8, name="up")(x)))

    return Module().bind(Module().init(jax.random.key(0), X))


@pytest.mark.parametrize("make", [equinox_mlp, nnx_mlp, linen_mlp])
def test_jax_modules_are_held_to_their_own_kind_and_to_pytorch(make):
    """The first weight is square, so only the right transposition passes."""
    x, steeper = jnp.asarray(X), lambda y: jnp.tanh(1.01 * y - jax.lax.stop_gradient(0.01 * y))
    for reference in (make(), Mlp()):
        report = checks.verify(make(), reference, x, cases=FEW)
        assert report.ok and len(report.coverage.gradients) == 5, report
        assert "grad" in {one.quantity for one in checks.verify(make(steeper), reference, x, cases=["random"]).failures}
    assert checks.verify(Mlp(), make(), torch.tensor(X), cases=FEW).ok
    assert not checks.verify(Mlp(torch.sigmoid), make(), torch.tensor(X), cases=["random"]).ok


def test_parameters_are_matched_by_order_and_nothing_of_the_users_changes():
    kernel, reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), Mlp()
    parameters = [*kernel.parameters(), *reference.parameters()]
    before = [p.clone() for p in parameters]
    report = checks.verify(kernel, reference, torch.tensor(X))
    assert report.ok and set(report.coverage.gradients) == {"x", *dict(reference.named_parameters())}, report
    after = [*kernel.parameters(), *reference.parameters()]
    assert all(
        p is q and torch.equal(p, old) and p.grad is None for p, q, old in zip(parameters, after, before, strict=True)
    )


def test_a_parameter_without_its_gradient_fails():
    class Forgetful(Mlp):
        def forward(self, x):
            return nn.functional.linear(self.up(x).tanh(), self.down.weight, self.down.bias.detach())

    (finding,) = checks.verify(Forgetful(), Mlp(), torch.tensor(X), cases=FEW).failures
    assert (finding.quantity, finding.argument) == ("grad", "down.bias")


def test_a_weight_of_ones_does_not_hide_that_it_is_ignored():
    class Unweighted(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.layer_norm(x, (8,))

    assert not checks.verify(Unweighted(8), nn.LayerNorm(8), torch.tensor(X), cases=FEW, order=0).ok


@pytest.mark.parametrize("momentum", [0.1, 0.11])
def test_running_statistics_are_results(momentum):
    kernel, reference = nn.BatchNorm1d(8, momentum=momentum), nn.BatchNorm1d(8)
    assert checks.verify(kernel, reference, torch.tensor(X), cases=FEW).ok == (momentum == 0.1)
    assert not any(module.running_mean.any() or module.num_batches_tracked for module in (kernel, reference))


def test_a_module_beside_a_function_keeps_its_own_parameters():
    module, x = Mlp(), torch.tensor(X)
    assert checks.verify(lambda x: module(x), module, x, cases=["random"]).ok
    assert is_close(module(x), module, x) and not is_close(Mlp()(x), module, x)


def test_parameters_that_cannot_be_matched_are_named():
    with pytest.raises(ValueError, match=r"Left over are up\.weight \[8, 8\], up\.bias \[8\] in the reference"):
        checks.verify(nn.Linear(8, 4), Mlp(), torch.tensor(X))
