"""A norm and an MLP, divided among the devices of a mesh in several ways, with a fault if that is asked for."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, HIDDEN, AXIS = 16, 32, "devices"
X = np.random.default_rng(0).normal(size=(4, 8, WIDTH)).astype("float32")


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((len(jax.devices("cpu")),), (AXIS,), (kind,), devices=jax.devices("cpu"))


class Norm(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weight


class Linear(eqx.Module):
    weight: jax.Array
    bias: jax.Array
    finish: object = eqx.field(static=True, default=None)  # gives the result from the product and the bias

    def __call__(self, x):
        return self.finish(x @ self.weight, self.bias) if self.finish else x @ self.weight + self.bias


class Block(eqx.Module):
    norm: Norm
    up: Linear
    down: Linear

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(self.norm(x))))


def block(dtype="float32", finish=None):
    rng = np.random.default_rng(1)
    shapes = [(WIDTH,), (WIDTH, HIDDEN), (HIDDEN,), (HIDDEN, WIDTH), (WIDTH,)]
    scale, *weights = (jnp.asarray(rng.normal(size=shape) / 4, dtype) for shape in shapes)
    return Block(Norm(1 + scale), Linear(*weights[:2]), Linear(*weights[2:], finish))


def column_and_row(model):
    """The specs of tensor parallelism."""
    return jax.tree.unflatten(jax.tree.structure(model), [P(), P(None, AXIS), P(AXIS), P(AXIS, None), P()])


FINISHES = {
    "": lambda y, bias: jax.lax.psum(y, AXIS) + bias,
    "missing psum": lambda y, bias: y + bias,
    "doubled psum": lambda y, bias: jax.lax.psum(jax.lax.psum(y, AXIS), AXIS) + bias,
    "bias on each": lambda y, bias: jax.lax.psum(y + bias, AXIS),
    "pmean": lambda y, bias: jax.lax.pmean(y, AXIS) + bias,
}


def with_a_wrong_shard(model):
    """The last device has the first one's columns."""
    columns = HIDDEN // mesh_of().size
    wrong = model.up.weight.at[:, -columns:].set(model.up.weight[:, :columns])
    return eqx.tree_at(lambda model: model.up.weight, model, wrong)


def tensor_parallel(dtype="float32", fault="", check_vma=True):
    """Its layers are inside a `shard_map`."""
    model = block(dtype, FINISHES.get(fault, FINISHES[""]))
    model = with_a_wrong_shard(model) if fault == "wrong shard" else model
    specs = {"in_specs": (column_and_row(model), P()), "out_specs": P(), "check_vma": check_vma}
    mapped = jax.shard_map(lambda model, x: model(x), mesh=mesh_of(), **specs)
    return lambda x: jax.jit(mapped)(model, x)


def over_tokens(spec, dtype="float32", check_vma=True):
    """Data or sequence parallelism, as `spec` says."""
    model = block(dtype)
    return jax.shard_map(lambda x: model(x), mesh=mesh_of(), in_specs=spec, out_specs=spec, check_vma=check_vma)


def by_the_compiler(dtype="float32", fault="", kind=AxisType.Auto):
    """Its weights are sharded, and `jit` does the rest. An explicit axis has to be told where a sum goes."""
    model, mesh = block(dtype), mesh_of(kind)
    model = with_a_wrong_shard(model) if fault == "wrong shard" else model
    specs = column_and_row(model)
    if kind is AxisType.Explicit:
        specs = eqx.tree_at(lambda specs: specs.down.weight, specs, P())
    model = jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), model, specs)
    return lambda x: jax.jit(lambda model, x: model(x))(model, x)


def loss_of(model, x):
    return (model(x).astype("float32") ** 2).sum() / X.size


def summed_gradients(model, x, unsummed=False):
    """Sequence parallelism, in which each device takes the gradient for its own tokens."""

    def on_a_device(model, x):
        own = jax.grad(loss_of)(model, x)
        total = jax.lax.psum(own, AXIS)
        return eqx.tree_at(lambda model: model.norm, total, own.norm) if unsummed else total

    specs = {"in_specs": (P(), P(None, AXIS)), "out_specs": P(), "check_vma": False}
    return jax.shard_map(on_a_device, mesh=mesh_of(), **specs)(model, x)


class RowParallel(eqx.Module):
    """It has a `shard_map` inside, so its own ports have whole arrays."""

    weight: jax.Array
    bias: jax.Array
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        def on_a_device(x, weight, bias):
            return FINISHES[self.fault](x @ weight, bias)

        specs = {"in_specs": (P(None, None, AXIS), P(AXIS), P()), "out_specs": P(), "check_vma": not self.fault}
        return jax.shard_map(on_a_device, mesh=mesh_of(), **specs)(x, self.weight, self.bias)


def with_a_parallel_layer(dtype="float32", fault=""):
    model = block(dtype)
    return Block(model.norm, model.up, RowParallel(model.down.weight, model.down.bias, fault))
