"""A JAX model on a mesh, against the same model on one device."""

import jax
import pytest
from jax.sharding import AxisType, PartitionSpec

import checks
from tests.models.jax_parallel import (
    AXIS,
    X,
    block,
    by_the_compiler,
    loss_of,
    mesh_of,
    over_tokens,
    summed_gradients,
    tensor_parallel,
    with_a_parallel_layer,
)


@pytest.mark.parametrize("check_vma", [True, False])
def test_sound_tensor_parallelism(check_vma):
    found = checks.compare(tensor_parallel(check_vma=check_vma), block(), X)
    assert found.ok and not found.unaligned, str(found)


def test_sound_sequence_parallelism():
    found = checks.compare(jax.jit(over_tokens(PartitionSpec(None, AXIS))), block(), X, order=0)
    assert found.ok and not found.unaligned, str(found)


@pytest.mark.parametrize("fault", ["missing psum", "doubled psum", "bias on each", "pmean"])
def test_a_wrong_sum_is_named_by_its_layer(fault):
    for candidate in (tensor_parallel(fault=fault, check_vma=False), with_a_parallel_layer(fault=fault)):
        assert checks.compare(candidate, block(), X, order=0).origin.module == "down"


def test_a_wrong_shard_is_named_by_its_layer_and_its_device():
    found = [
        checks.compare(make(fault="wrong shard"), block(), X, order=0) for make in (tensor_parallel, by_the_compiler)
    ]
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found.append(checks.compare(by_the_compiler(fault="wrong shard", kind=AxisType.Explicit), block(), X))
    for one in found:
        assert one.origin.module == "up" and f"It is wrong on rank {mesh_of().size - 1}." in one.origin.message


def test_a_gradient_that_is_not_summed():
    model = block()
    found = checks.compare(
        lambda x: summed_gradients(model, x, True), lambda x: jax.grad(loss_of)(model, x), X, order=0
    )
    assert [layer.path for layer in found.layers if layer.verdict == "fail"] == ["norm"]


def test_two_models_on_a_mesh_are_compared_shard_by_shard():
    assert checks.compare(tensor_parallel(fault="pmean"), tensor_parallel(), X, order=0).origin.module == "down"
