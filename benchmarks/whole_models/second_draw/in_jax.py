"""Flax linen, NNX and Equinox models run in two ways or on a mesh, with a fault (FAULTS) or without one (SOUND).

The mesh has all of `jax.devices()`, which should be 2 or 4. The cases that use it have names that start with "mesh_".
"""

from collections import namedtuple
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCAB, WIDTH, BATCH, TIME = 40, 32, 8, 12
Case = namedtuple("Case", "candidate reference args layers order", defaults=((), 1))
mesh = lambda: Mesh(jax.devices(), ("x",))
normal = lambda dtype, *shape, seed=1: jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


class Decoder(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, ids, positions):
        x = nn.Embed(VOCAB, WIDTH, name="tokens")(ids) + nn.Embed(TIME + 1, WIDTH, name="places")(positions)
        mask = None if self.decode else nn.make_causal_mask(ids)
        for i in range(2):
            x += nn.MultiHeadDotProductAttention(4, decode=self.decode, name=f"attn{i}")(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH, name=f"down{i}")(nn.gelu(nn.Dense(64, name=f"up{i}")(nn.LayerNorm()(x))))
        return nn.Dense(VOCAB, name="head")(x)


def decoding(dtype, layers=(), scan=False, first=0, stale=None):
    ids, places = jax.random.randint(jax.random.key(1), (2, TIME), 0, VOCAB), jnp.arange(TIME)
    variables = cast(Decoder(decode=True).init(jax.random.key(0), ids, places), dtype)
    apply = partial(Decoder(decode=True).apply, mutable="cache")

    def decode(params, ids):
        def step(cache, t):
            logits, new = apply({"params": params, "cache": cache}, ids[:, t, None], jnp.array([first + t]))
            return new["cache"] | ({stale: cache[stale]} if stale else {}), logits[:, 0]

        if scan:
            return jax.lax.scan(step, variables["cache"], places)[1].swapaxes(0, 1)
        cache, logits = variables["cache"], [None] * TIME
        for t in range(TIME):
            cache, logits[t] = step(cache, t)
        return jnp.stack(logits, 1)

    return Case(decode, lambda p, ids: Decoder().apply({"params": p}, ids, places), (variables["params"], ids), layers)


class Rnn(eqx.Module):
    lower: eqx.nn.GRUCell
    upper: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __call__(self, xs, state):
        low, xs = jax.lax.scan(lambda h, x: (self.lower(x, h),) * 2, state[0], xs)
        high, xs = jax.lax.scan(lambda h, x: (self.upper(x, h),) * 2, state[1], xs)
        return (low, high), jax.vmap(self.head)(xs)


def streaming(dtype, layers=(), scan=False, carry=lambda low, high: (low, high)):
    *keys, key = jax.random.split(jax.random.key(0), 3)
    model = Rnn(*(eqx.nn.GRUCell(WIDTH, WIDTH, key=one) for one in keys), eqx.nn.Linear(WIDTH, 10, key=key))
    zeros = (jnp.zeros(WIDTH, dtype),) * 2

    def in_chunks(model, xs):
        if scan:
            return jnp.vstack(jax.lax.scan(lambda h, x: model(x, carry(*h)), zeros, xs.reshape(4, -1, WIDTH))[1])
        state, outputs = zeros, []
        for chunk in jnp.split(xs, [5, 8]):
            state, ys = model(chunk, carry(*state))
            outputs.append(ys)
        return jnp.concatenate(outputs)

    return Case(in_chunks, lambda m, xs: m(xs, zeros)[1], (cast(model, dtype), normal(dtype, TIME, WIDTH)), layers)


class Regressor(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = nnx.Linear(WIDTH, 64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs)
        self.second, self.last = nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.gelu(self.second(nnx.gelu(self.norm(self.first(x))))))


def regression(dtype):
    """A summed loss, and its arguments. The later rows have fewer targets that count."""
    graph, params = nnx.split(Regressor(nnx.Rngs(0)))
    mask = jnp.arange(4) < 4 - jnp.arange(BATCH)[:, None] // 2
    loss = lambda params, x, y, mask: ((nnx.merge(graph, params)(x) - y) ** 2 * mask).sum()
    return loss, (cast(params, dtype), normal(dtype, BATCH, WIDTH), normal(dtype, BATCH, 4, seed=2), mask)


def accumulation(dtype, layers=(), mean_of_means=False, overwritten=None):
    loss, args = regression(dtype)
    grad = jax.value_and_grad(lambda params, data, count: loss(params, *data) / count)

    def microbatches(params, *data):
        def add(total, part):
            new = grad(params, part, 4 * part[2].sum() if mean_of_means else data[2].sum())
            total = jax.tree.map(jnp.add, total, new)
            if overwritten:
                total[1][overwritten] = new[1][overwritten]
            return total, None

        total = jnp.zeros((), dtype), jax.tree.map(jnp.zeros_like, params)
        if not overwritten:
            return jax.lax.scan(add, total, [x.reshape(4, 2, -1) for x in data])[0]
        for start in range(0, BATCH, 2):
            total, _ = add(total, [x[start : start + 2] for x in data])
        return total

    return Case(microbatches, lambda params, *data: grad(params, data, data[2].sum()), args, layers, order=0)


def data_parallel(dtype):
    """Under shard_map the gradient of a replicated weight is summed already. Here one layer's is summed again."""
    loss, args = regression(dtype)

    def step(params, *data):
        value, grads = jax.value_and_grad(loss)(params, *data)
        grads["second"] = jax.lax.psum(grads["second"], "x")
        return jax.lax.psum(value, "x"), grads

    sharded = jax.shard_map(step, mesh=mesh(), in_specs=(P(), P("x"), P("x"), P("x")), out_specs=P())
    return Case(jax.jit(sharded), jax.value_and_grad(loss), args, ("second",), order=0)


def sharded_jit(dtype, layers=()):
    """Weights and rows are sharded. The columns of the layers named are loaded one shard too far."""
    loss, args = regression(dtype)
    weights = jax.tree.map(lambda x: NamedSharding(mesh(), P(None, "x") if x.ndim == 2 else P()), args[0])

    def sharded(params, *data):
        roll = lambda path, x: jnp.roll(x, x.shape[-1] // jax.device_count(), -1) if path[0].key in layers else x
        return loss(jax.tree.map_with_path(roll, params), *data)

    return Case(jax.jit(sharded, in_shardings=(weights, *[NamedSharding(mesh(), P("x"))] * 3)), loss, args, layers)


class Mlp(eqx.Module):
    up: jax.Array
    down: jax.Array
    bias: jax.Array

    def __call__(self, x, finish):
        return finish(jax.nn.gelu(x @ self.up) @ self.down, self.bias)


class Tower(eqx.Module):
    blocks: list

    def __call__(self, x, finishes=(jnp.add,) * 3):
        for block, finish in zip(self.blocks, finishes, strict=True):
            x = x + block(x, finish)
        return x


def tensor_parallel(dtype, at=None, finish=None):
    shapes = (WIDTH, 64), (64, WIDTH), (WIDTH,)
    model = Tower([Mlp(*(normal(dtype, *s, seed=3 * i + j) / 6 for j, s in enumerate(shapes))) for i in range(3)])
    finishes = [finish if index == at else lambda y, bias: jax.lax.psum(y, "x") + bias for index in range(3)]
    specs = Tower([Mlp(P(None, "x"), P("x"), P())] * 3), P()
    sharded = jax.shard_map(lambda m, x: m(x, finishes), mesh=mesh(), in_specs=specs, out_specs=P())
    return Case(sharded, lambda m, x: m(x), (model, normal(dtype, 8, WIDTH, seed=9)), (f"blocks.{at}",) if at else ())


class ConvNet(nn.Module):
    axes: tuple = (None, None)

    @nn.compact
    def __call__(self, x):
        for index, axis in enumerate(self.axes):
            x = nn.Conv(8, (3,), use_bias=False, name=f"conv{index}")(x)
            x = nn.silu(nn.BatchNorm(use_running_average=False, axis_name=axis, name=f"norm{index}")(x))
        return nn.Dense(5, name="head")(x)


def convolution(dtype, layers=(), axes=("x", "x"), split=0):
    x = normal(dtype, BATCH, TIME, 3)
    variables, spec = cast(ConvNet().init(jax.random.key(0), x), dtype), P(*[None] * split, "x")
    run = lambda net, params, x: net.apply(variables | {"params": params}, x, mutable="batch_stats")[0]
    sharded = jax.shard_map(partial(run, ConvNet(axes)), mesh=mesh(), in_specs=(P(), spec), out_specs=spec)
    return Case(jax.jit(sharded), partial(run, ConvNet()), (variables["params"], x), layers)


FAULTS = {
    "positions_start_at_one": partial(decoding, layers=("", "places"), first=1),
    "one_cache_not_carried_by_scan": partial(decoding, layers=("attn1",), scan=True, stale="attn1"),
    "upper_state_dropped": partial(streaming, layers=("upper",), carry=lambda a, b: (a, 0 * b)),
    "state_of_the_layer_below": partial(streaming, layers=("upper",), scan=True, carry=lambda a, b: (a, a)),
    "mean_of_means_in_scan": partial(accumulation, layers=("",), mean_of_means=True),
    "one_gradient_not_accumulated": partial(accumulation, layers=("second",), overwritten="second"),
    "mesh_pmean_for_psum": partial(tensor_parallel, at=1, finish=lambda y, bias: jax.lax.pmean(y, "x") + bias),
    "mesh_bias_before_psum": partial(tensor_parallel, at=2, finish=lambda y, bias: jax.lax.psum(y + bias, "x")),
    "mesh_batch_norm_without_axis": partial(convolution, layers=("norm1",), axes=("x", None)),
    "mesh_convolution_without_halo": partial(convolution, layers=("conv0",), split=1),
    "mesh_gradient_summed_twice": data_parallel,
    "mesh_shards_out_of_order": partial(sharded_jit, layers=("second",)),
}
SOUND = {
    "decoding_in_a_loop": decoding,
    "decoding_in_scan": partial(decoding, scan=True),
    "recurrence_in_chunks": streaming,
    "accumulation_in_scan": accumulation,
    "mesh_tensor_parallel": tensor_parallel,
    "mesh_batch_norm": convolution,
    "mesh_jit_with_shardings": sharded_jit,
}
