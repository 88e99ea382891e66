"""A small Flax or Equinox transformer on a mesh of 2 or 4 devices, sound or with one planted fault.

The reference is the same model on one device. A rank is a position in `jax.devices()`. With x64 enabled, "float64"
works too, to confirm a case.
"""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.whole_models.scoring import Case

VOCAB, WIDTH, HEAD, HIDDEN, BATCH, TIME = 96, 64, 8, 160, 8, 12
AXIS = "devices"
COLUMNS, ROWS = ("q", "k", "v", "up"), ("out", "down")


def mesh():
    return Mesh(np.array(jax.devices()), (AXIS,))


def tokens(seed=1):
    return jnp.asarray(np.random.default_rng(seed).integers(VOCAB, size=(BATCH, TIME)), jnp.int32)


def dotted(path):
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def filled(parameters, dtype):
    """The same weights on every call, with no zero bias and no unit norm."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        name, noise = dotted(path), rng.standard_normal(leaf.shape)
        if leaf.ndim == 1:
            return jnp.asarray(0.1 * noise + (not name.endswith("bias")), dtype)
        return jnp.asarray(noise if "embed" in name else noise / (HIDDEN if "down" in name else WIDTH) ** 0.5, dtype)

    return jax.tree.map_with_path(draw, parameters)


def attend(q, k, v, start=0):
    """Causal attention over (..., time, width), for queries that begin at position `start`."""
    q, k, v = (x.reshape(*x.shape[:-1], -1, HEAD) for x in (q, k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / HEAD**0.5
    visible = start + jnp.arange(q.shape[-3])[:, None] >= jnp.arange(k.shape[-3])
    mixed = jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)
    return mixed.reshape(*mixed.shape[:-2], -1)


# Flax: the model takes a batch.


class FlaxAttention(nnx.Module):
    def __init__(self, rngs):
        self.q, self.k, self.v, self.out = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))

    def __call__(self, x):
        return self.out(attend(self.q(x), self.k(x), self.v(x)))


class FlaxMlp(nnx.Module):
    def __init__(self, up, down):
        self.up, self.down = up, down

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class FlaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attn = FlaxAttention(rngs)
        self.mlp = FlaxMlp(nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, WIDTH, rngs=rngs))

    def __call__(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class FlaxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([FlaxBlock(rngs) for _ in range(3)])
        self.norm, self.head = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def flax_model(dtype):
    model = FlaxTransformer(nnx.Rngs(0))
    model.embed.dtype = jnp.dtype(dtype)  # Embed otherwise keeps the dtype of its first table.
    nnx.update(model, filled(nnx.state(model), dtype))
    return model


def sum_then_bias(part, bias):
    return lax.psum(part, AXIS) + bias


class ShardedMlp(FlaxMlp):
    """A shard_map inside one module, which splits the hidden units."""

    def __init__(self, mlp, finish, check_vma):
        super().__init__(mlp.up, mlp.down)
        self.finish, self.check_vma = finish, check_vma

    def __call__(self, x):
        def local(x, up, up_bias, down, down_bias):
            return self.finish(jax.nn.gelu(x @ up + up_bias) @ down, down_bias)

        specs = (P(), P(None, AXIS), P(AXIS), P(AXIS, None), P())
        run = jax.shard_map(local, mesh=mesh(), in_specs=specs, out_specs=P(), check_vma=self.check_vma)
        return run(x, self.up.kernel[...], self.up.bias[...], self.down.kernel[...], self.down.bias[...])


def sharded_mlps(dtype, at=None, finish=None, check_vma=True):
    model = flax_model(dtype)
    for index, block in enumerate(model.blocks):
        block.mlp = ShardedMlp(block.mlp, finish if index == at else sum_then_bias, check_vma)
    layers = () if at is None else (f"blocks.{at}.mlp", f"blocks.{at}.mlp.down")
    return Case(model, flax_model(dtype), (tokens(),), layers)


def jit_with_shardings(dtype, wrong_shard=None):
    """With `wrong_shard`, the last device is given the first device's columns of that layer's kernel."""
    model, count = flax_model(dtype), jax.device_count()

    def place(path, leaf):
        layer, kind = dotted(path).split(".")[-2:]
        if dotted(path) == f"{wrong_shard}.kernel":
            shards = jnp.split(leaf, count, 1)
            leaf = jnp.concatenate([*shards[:-1], shards[0]], 1)
        spec = P(AXIS, None) if layer in ROWS and kind == "kernel" else P()
        if layer in COLUMNS:
            spec = P(None, AXIS) if kind == "kernel" else P(AXIS)
        return jax.device_put(leaf, NamedSharding(mesh(), spec))

    nnx.update(model, jax.tree.map_with_path(place, nnx.state(model)))
    forward = nnx.jit(lambda model, ids: model(ids))
    blame = ((wrong_shard,), count - 1) if wrong_shard else ()
    return Case(lambda ids: forward(model, ids), flax_model(dtype), (tokens(),), *blame)


def loss_sum(model, ids, labels, real):
    logits = model(ids)
    logs = jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
    return -jnp.where(real, jnp.take_along_axis(logs, labels[..., None], -1)[..., 0], 0).sum()


def data_parallel(dtype, mean_of_means=False):
    """The loss of a batch whose devices have unequal numbers of labels."""
    model, whole = flax_model(dtype), flax_model(dtype)

    def candidate(ids, labels, real):
        graph, state = nnx.split(model)

        def local(state, ids, labels, real):
            total = loss_sum(nnx.merge(graph, state), ids, labels, real)
            if mean_of_means:
                return lax.pmean(total / real.sum(), AXIS)
            return lax.psum(total, AXIS) / lax.psum(real.sum(), AXIS)

        run = jax.shard_map(local, mesh=mesh(), in_specs=(P(), P(AXIS), P(AXIS), P(AXIS)), out_specs=P())
        return jax.jit(run)(state, ids, labels, real)

    def reference(ids, labels, real):
        return loss_sum(whole, ids, labels, real) / real.sum()

    real = jnp.arange(TIME) < TIME - jnp.arange(BATCH)[:, None]
    return Case(candidate, reference, (tokens(), tokens(2), real), ("",) if mean_of_means else ())


# Equinox: the model takes one sequence.


class Attention(eqx.Module):
    q: eqx.Module
    k: eqx.Module
    v: eqx.Module
    out: eqx.Module

    def __call__(self, x):
        return jax.vmap(self.out)(attend(jax.vmap(self.q)(x), jax.vmap(self.k)(x), jax.vmap(self.v)(x)))


class Mlp(eqx.Module):
    up: eqx.Module
    down: eqx.Module

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attn: Attention
    norm2: eqx.nn.LayerNorm
    mlp: Mlp

    def __call__(self, x):
        x = x + self.attn(jax.vmap(self.norm1)(x))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x))


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def equinox_model(dtype):
    key = jax.random.key(0)
    linear, norm = partial(eqx.nn.Linear, key=key), partial(eqx.nn.LayerNorm, WIDTH)

    def block():
        attention = Attention(*(linear(WIDTH, WIDTH) for _ in range(4)))
        return Block(norm(), attention, norm(), Mlp(linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)))

    embed = eqx.nn.Embedding(VOCAB, WIDTH, key=key)
    return filled(Transformer(embed, [block() for _ in range(3)], norm(), linear(WIDTH, VOCAB)), dtype)


class RowLinear(eqx.Module):
    weight: jax.Array
    bias: jax.Array
    reduce: Callable = eqx.field(static=True)

    def __call__(self, x):
        return self.reduce(self.weight @ x, AXIS) + self.bias


def psum_twice(x, axis):
    return lax.psum(lax.psum(x, axis), axis)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def psum_summing_gradient_twice(x, axis):
    """Megatron's backward all-reduce, carried over on top of the one that is psum's own transpose here."""
    return lax.psum(x, axis)


psum_summing_gradient_twice.defvjp(
    lambda x, axis: (lax.psum(x, axis), None), lambda axis, _, grad: (psum_twice(grad, axis),)
)


def tensor_parallel(dtype, at=None, reduce=None, check_vma=True):
    """The whole model inside one shard_map, on a batch. The layer at the path `at` reduces with `reduce`."""

    def convert(path, node):
        if dotted(path).rpartition(".")[2] not in ROWS:
            return node
        return RowLinear(node.weight, node.bias, reduce if dotted(path) == at else lax.psum)

    def spec(path, _):
        layer, kind = dotted(path).split(".")[-2:]
        return P(AXIS) if layer in COLUMNS else P(None, AXIS) if layer in ROWS and kind == "weight" else P()

    whole = equinox_model(dtype)
    model = jax.tree.map_with_path(convert, equinox_model(dtype), is_leaf=lambda x: isinstance(x, eqx.nn.Linear))
    specs = (jax.tree.map_with_path(spec, model), P())
    run = jax.shard_map(lambda m, x: jax.vmap(m)(x), mesh=mesh(), in_specs=specs, out_specs=P(), check_vma=check_vma)
    layers = (at, at.rpartition(".")[0]) if at else ()
    return Case(lambda ids: jax.jit(run)(model, ids), lambda ids: jax.vmap(whole)(ids), (tokens(),), layers)


class GatheringAttention(Attention):
    """Each device has a stretch of the sequence and gathers all keys and values."""

    offset: bool = eqx.field(static=True)

    def __call__(self, x):
        k, v = (lax.all_gather(jax.vmap(layer)(x), AXIS, tiled=True) for layer in (self.k, self.v))
        start = lax.axis_index(AXIS) * len(x) if self.offset else 0
        return jax.vmap(self.out)(attend(jax.vmap(self.q)(x), k, v, start))


def context_parallel(dtype, no_offset=None):
    """One sequence split over the devices. Block `no_offset` masks as if each stretch began the sequence."""
    model = equinox_model(dtype)
    gathering = [
        GatheringAttention(block.attn.q, block.attn.k, block.attn.v, block.attn.out, index != no_offset)
        for index, block in enumerate(model.blocks)
    ]
    model = eqx.tree_at(lambda m: [block.attn for block in m.blocks], model, gathering)
    run = jax.jit(jax.shard_map(lambda m, ids: m(ids), mesh=mesh(), in_specs=(P(), P(AXIS)), out_specs=P(AXIS)))
    layers = () if no_offset is None else (f"blocks.{no_offset}.attn",)
    return Case(lambda ids: run(model, ids), equinox_model(dtype), (tokens()[0],), layers)


FAULTS = {
    "psum_missing": partial(sharded_mlps, at=1, finish=lambda part, bias: part + bias, check_vma=False),
    "bias_added_on_each_device": partial(sharded_mlps, at=2, finish=lambda part, bias: lax.psum(part + bias, AXIS)),
    "psum_doubled": partial(tensor_parallel, at="blocks.2.mlp.down", reduce=psum_twice, check_vma=False),
    "pmean_for_psum": partial(tensor_parallel, at="blocks.1.attn.out", reduce=lax.pmean),
    "backward_psum_doubled": partial(
        tensor_parallel, at="blocks.1.mlp.down", reduce=psum_summing_gradient_twice, check_vma=False
    ),
    "one_wrong_shard": partial(jit_with_shardings, wrong_shard="blocks.1.mlp.up"),
    "mean_of_means": partial(data_parallel, mean_of_means=True),
    "mask_without_the_offset": partial(context_parallel, no_offset=1),
}

SOUND = {
    "shard_map_inside_a_module": sharded_mlps,
    "jit_with_shardings": jit_with_shardings,
    "data_parallel_loss": data_parallel,
    "tensor_parallel_without_check_vma": partial(tensor_parallel, check_vma=False),
    "context_parallel": context_parallel,
}
