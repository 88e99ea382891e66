"""A small causal model in each of three libraries, which can run whole or decode with a cache, and be given a fault."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WORDS, WIDTH, HEADS = 40, 16, 2


def tokens(length=6, batch=2):
    return np.random.default_rng(0).integers(WORDS, size=(batch, length))


def in_python(step, state, ids):
    """`step` takes a state and one token of each row, and gives the next state and their logits."""
    logits = []
    for position in range(ids.shape[1]):
        state, last = step(state, ids[:, position])
        logits.append(last)
    return jnp.stack(logits, 1)


def as_a_scan(step, state, ids):
    return jax.lax.scan(step, state, ids.T)[1].swapaxes(0, 1)


def rotated(x, positions):
    angles = jnp.asarray(positions, "float32")[..., None] * 0.7 ** jnp.arange(WIDTH // 2)
    a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def attend(q, keys, values, seen):
    scores = jnp.where(seen, q @ keys.T / WIDTH**0.5, -jnp.inf)
    return jax.nn.softmax(scores.astype("float32")).astype(q.dtype) @ values


class Cache(eqx.Module):
    keys: jax.Array
    values: jax.Array
    position: jax.Array


class Attention(eqx.Module):
    mix: eqx.nn.Linear
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        q, k, v = jnp.split(jax.vmap(self.mix)(x), 3, -1)
        positions = jnp.arange(len(x))
        return attend(rotated(q, positions), rotated(k, positions), v, jnp.tri(len(x), dtype=bool))

    def step(self, x, cache):
        (q, k, v), position = jnp.split(self.mix(x), 3), cache.position
        q, k = rotated(q, position + (self.fault == "position")), rotated(k, position)
        if self.fault == "narrow":
            k, v = (part.astype("float8_e4m3fn").astype(x.dtype) for part in (k, v))
        new = Cache(cache.keys.at[position].set(k), cache.values.at[position].set(v), position + 1)
        values = cache.values if self.fault == "stale" else new.values
        return attend(q, new.keys, values, jnp.arange(len(new.keys)) <= position), new


class Decoder(eqx.Module):
    words: eqx.nn.Embedding
    layers: list
    head: eqx.nn.Linear

    def __call__(self, ids):
        x = jax.vmap(self.words)(ids)
        for layer in self.layers:
            x = x + layer(x)
        return jax.vmap(self.head)(x)

    def step(self, token, caches):
        x, new = self.words(token), []
        for layer, cache in zip(self.layers, caches, strict=True):
            y, cache = layer.step(x, cache)
            x, new = x + y, [*new, cache]
        return new, self.head(x)


def equinox_decoder(dtype="float32", fault="", depth=2):
    """The fault is in its last layer."""
    keys = jax.random.split(jax.random.key(0), depth + 2)
    mixes = [eqx.nn.Linear(WIDTH, 3 * WIDTH, key=key) for key in keys[2:]]
    layers = [Attention(mix, fault if mix is mixes[-1] else "") for mix in mixes]
    model = Decoder(eqx.nn.Embedding(WORDS, WIDTH, key=keys[0]), layers, eqx.nn.Linear(WIDTH, WORDS, key=keys[1]))
    return jax.tree.map(lambda x: x.astype(dtype), model)


def in_equinox(loop, dtype="float32", fault="", depth=2):
    """A function that decodes, and one that runs whole."""
    model = equinox_decoder(dtype, fault, depth)

    def decode(ids):
        empty = jnp.zeros((*ids.shape, WIDTH), dtype)
        caches = [Cache(empty, empty, jnp.zeros(len(ids), "int32"))] * depth
        return loop(lambda caches, token: jax.vmap(model.step)(token, caches), caches, ids)

    return decode, lambda ids: jax.vmap(model)(ids)


def spoiled(cache, fault):
    """Flax's cache of one attention layer, as it is kept for the next step."""
    if fault == "narrow":
        return jax.tree.map(lambda x: x.astype("float8_e4m3fn").astype(x.dtype) if x.ndim else x, cache)
    if fault == "stale":
        return jax.tree.map(lambda x: x if x.ndim else jnp.minimum(x, 3), cache)
    return cache


class LinenDecoder(nn.Module):
    dtype: str
    depth: int
    decode: bool = False

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(WORDS, WIDTH, param_dtype=self.dtype, name="words")(ids)
        mask = None if self.decode else nn.make_causal_mask(ids, dtype=bool)
        for i in range(self.depth):
            attention = nn.MultiHeadAttention(HEADS, param_dtype=self.dtype, decode=self.decode, name=f"layer{i}")
            x = x + attention(x, mask=mask)
        return nn.Dense(WORDS, param_dtype=self.dtype, name="head")(x)


@functools.cache
def _linen_variables(dtype, depth):
    return jax.jit(LinenDecoder(dtype, depth).init)(jax.random.key(0), tokens())


def in_linen(loop, dtype="float32", fault="", depth=2):
    whole, cached = LinenDecoder(dtype, depth), LinenDecoder(dtype, depth, decode=True)
    variables, last = _linen_variables(dtype, depth), f"layer{depth - 1}"

    def step(cache, token):
        logits, new = cached.apply(variables | {"cache": cache}, token[:, None], mutable="cache")
        return new["cache"] | {last: spoiled(new["cache"][last], fault)}, logits[:, 0]

    def decode(ids):
        like = jax.eval_shape(cached.init, jax.random.key(0), ids)["cache"]
        return loop(step, jax.tree.map(jnp.zeros_like, like), ids)

    return decode, lambda ids: whole.apply(variables, ids)


class NnxDecoder(nnx.Module):
    def __init__(self, dtype, depth):
        options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.words, self.head = nnx.Embed(WORDS, WIDTH, **options), nnx.Linear(WIDTH, WORDS, **options)
        self.layers = nnx.List([nnx.MultiHeadAttention(HEADS, WIDTH, **options) for _ in range(depth)])

    def __call__(self, ids, decode=False):
        x = self.words(ids)
        for layer in self.layers:
            x = x + layer(x, mask=None if decode else nnx.make_causal_mask(ids, dtype=bool), decode=decode)
        return self.head(x)


def in_nnx(loop, dtype="float32", fault="", depth=2):
    """Its parameters travel in the loop's state, so each step gets a new copy of the model."""
    model = NnxDecoder(dtype, depth)

    def decode(ids):
        for layer in model.layers:
            layer.init_cache((*ids.shape, WIDTH), dtype)
        form, first = nnx.split(model)

        def step(state, token):
            own = nnx.merge(form, state)
            logits = own(token[:, None], decode=True)
            nnx.update(own.layers[-1], spoiled(nnx.state(own.layers[-1], nnx.Cache), fault))
            return nnx.state(own), logits[:, 0]

        return loop(step, first, ids)

    return decode, lambda ids: model(ids)
