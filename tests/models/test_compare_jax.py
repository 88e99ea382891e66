"""Two JAX models, and one of each framework."""

import random

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import checks
from tests.helpers import assert_blames, normal
from tests.models.jax_transformers import FAULTS, TOKENS, in_equinox, in_linen, path_of


@pytest.mark.parametrize(("library", "fault"), [("equinox", "backward"), ("equinox", "eps"), ("linen", "mask")])
def test_a_fault_is_named_by_its_module(library, fault):
    make = in_equinox if library == "equinox" else in_linen
    found = checks.compare(make(fault, depth=1), make(depth=1), TOKENS, order=int(fault == "backward"))
    assert [layer.path for layer in found.layers if layer.verdict == "fail"] == [path_of(library, 0, FAULTS[fault])]
    assert found.origin.phase == ("backward" if fault == "backward" else "forward")


def test_a_jitted_bfloat16_copy_is_rounding_only():
    found = checks.compare(jax.jit(in_linen(dtype="bfloat16", depth=1)), in_linen(depth=1), TOKENS, order=0)
    assert found.ok and len(found.layers) > 8, str(found)


def test_a_program_that_jit_traced_earlier_is_judged_as_it_runs():
    factor = [1.01]
    stale = jax.jit(lambda x: factor[0] * jnp.sin(x))
    stale(normal(8))
    factor[0] = 1.0
    assert checks.compare(stale, jnp.sin, normal(8)).origin.primitive == "fusion"


def test_a_function_that_branches_on_values_is_one_step():
    branching = lambda x: jnp.sin(x) if x.sum() > 0 else jnp.cos(x)
    assert checks.compare(lambda x: branching(x) * 1, branching, normal(8)).ok
    assert not checks.compare(lambda x: branching(x) * 1.001, branching, normal(8)).ok


class Port(nnx.Module):
    def __init__(self, original, approximate=False):
        self.up, self.down = nnx.Linear(16, 32, rngs=nnx.Rngs(0)), nnx.Linear(32, 16, rngs=nnx.Rngs(0))
        self.norm, self.approximate = nnx.LayerNorm(16, epsilon=1e-5, rngs=nnx.Rngs(0)), approximate
        for own, theirs in ((self.up, original[0]), (self.down, original[2])):
            own.kernel[...], own.bias[...] = (jnp.asarray(x.detach().numpy().T) for x in theirs.parameters())

    def __call__(self, x):
        hidden = jax.nn.gelu(self.up(x), self.approximate)  # guilty
        return self.norm(self.down(hidden))


@jax.default_matmul_precision("float32")  # on a GPU, JAX would multiply in TF32
def test_a_port_from_pytorch(mlp):
    for pair in ((Port(mlp()), mlp()), (mlp(), Port(mlp()))):
        found = checks.compare(*pair, mlp.x)
        assert found.ok and found.unaligned == ["1"] and "Not compared" not in str(found)
    assert_blames(checks.compare(Port(mlp(), approximate=True), mlp(), mlp.x).origin)
    port = Port(mlp())
    port.norm.epsilon = 1e-6
    assert checks.compare(port, mlp(), mlp.x.numpy()).origin.module == "norm"


def test_a_module_in_training_is_left_as_it_was():
    norm, x = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), normal(3, 4) + 1
    assert checks.locate(norm, x) is None and checks.locate(lambda x: norm(x), x) is None
    jitted = nnx.jit(lambda module, x: module(x))
    assert checks.locate(lambda x: jitted(norm, x), x) is None
    assert not np.any(norm.mean[...])


def test_an_argument_gets_the_dtype_of_each_sides_parameters(torch):
    conv, x = equinox.nn.Conv1d(3, 4, 3, key=jax.random.key(0)), normal(3, 8)
    assert checks.compare(jax.tree.map(lambda w: w.astype("bfloat16"), conv), conv, x, order=0).ok
    port = torch.nn.Conv1d(3, 4, 3)
    port.load_state_dict(
        {"weight": torch.tensor(np.array(conv.weight)), "bias": torch.tensor(np.array(conv.bias))[:, 0]}
    )
    assert checks.compare(port.bfloat16(), conv, x, order=0).ok


def test_a_flax_layer_is_judged_in_the_dtype_that_it_declares():
    half, plain = (nnx.LoRALinear(8, 8, lora_rank=2, dtype=dtype, rngs=nnx.Rngs(0)) for dtype in (jnp.bfloat16, None))
    assert half(normal(64, 8)).dtype == "float32" and checks.compare(half, plain, normal(64, 8), order=0).ok
    half.kernel[...] *= 1.02
    assert not checks.compare(half, plain, normal(64, 8), order=0).ok


def test_one_array_passed_twice_against_two_equal_ones():
    cell = equinox.nn.GRUCell(4, 4, key=jax.random.key(0))
    assert checks.compare(lambda x: cell(x, x), lambda x: cell(x + 0, x + 0), normal(4)).ok


def test_every_run_draws_the_same_host_random_numbers_and_leaves_them_to_the_caller():
    noisy = lambda x: x * np.random.rand() * random.random()
    before = random.getstate(), np.random.get_state()[2]
    assert checks.compare(noisy, noisy, normal(4), order=0).ok
    assert checks.locate(noisy, normal(4)) is None
    assert (random.getstate(), np.random.get_state()[2]) == before
