"""A small transformer in Equinox and in Flax, with a fault in one of its blocks if that is asked for."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

WORDS, HEADS = 50, 2
TOKENS = np.random.default_rng(0).integers(WORDS, size=(2, 12))
# Each fault, and the part of a block that has it.
FAULTS = {
    "other gelu": "mlp",
    "silu": "mlp",
    "eps": "norm",
    "scale": "attention",
    "mask": "attention",
    "transposed": "attention.out",
    "backward": "mlp",
}


def path_of(library, block, part):
    return f"blocks.{block}.{part}" if library == "equinox" else f"block{block}.{part}"


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, g: ((1.02 * g.astype("float32")).astype(g.dtype),))


def activation(x, fault):
    y = jax.nn.silu(x) if fault == "silu" else jax.nn.gelu(x, approximate=fault == "other gelu")
    return steeper(y) if fault == "backward" else y


def attend(mixed, fault):
    q, k, v = (x.reshape(*x.shape[:-1], HEADS, -1) for x in jnp.split(mixed, 3, -1))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (1.1 if fault == "scale" else 1) / q.shape[-1] ** 0.5
    seen = jnp.tri(scores.shape[-1], k=int(fault == "mask"), dtype=bool)
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf).astype("float32")).astype(v.dtype)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(*mixed.shape[:-1], -1)


def loss_of(logits, tokens):
    scores = jax.nn.log_softmax(logits.astype("float32") / 8)
    return -jnp.take_along_axis(scores, jnp.roll(tokens, -1, -1)[..., None], -1).mean()


class Attention(eqx.Module):
    mix: eqx.nn.Linear
    out: eqx.nn.Linear
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        return jax.vmap(self.out)(attend(jax.vmap(self.mix)(x), self.fault))


class Mlp(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        return self.down(activation(self.up(x), self.fault))


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    attention: Attention
    mlp: Mlp

    def __init__(self, width, fault, key):
        sizes = zip((1, 1, 1, 4), (3, 1, 4, 1), jax.random.split(key, 4), strict=True)
        mix, out, up, down = (eqx.nn.Linear(a * width, b * width, key=key) for a, b, key in sizes)
        if fault == "transposed":
            out = eqx.tree_at(lambda layer: layer.weight, out, out.weight.T)
        self.norm = eqx.nn.LayerNorm(width, eps=0.05 if fault == "eps" else 1e-5)
        self.attention, self.mlp = Attention(mix, out, fault), Mlp(up, down, fault)

    def __call__(self, x):
        x = x + self.attention(jax.vmap(self.norm)(x))
        return x + jax.vmap(self.mlp)(x)


class Transformer(eqx.Module):
    words: eqx.nn.Embedding
    blocks: list

    def __call__(self, tokens):
        x = jax.vmap(self.words)(tokens)
        for block in self.blocks:
            x = block(x)
        return x @ self.words.weight.T


def in_equinox(fault="", block=0, dtype="float32", depth=2, width=16):
    blocks = [Block(width, fault if i == block else "", jax.random.key(i)) for i in range(depth)]
    model = Transformer(eqx.nn.Embedding(WORDS, width, key=jax.random.key(99)), blocks)
    model = jax.tree.map(lambda x: x.astype(dtype), model)
    return lambda tokens: loss_of(jax.vmap(model)(tokens), tokens)


class LinenAttention(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1], name="out")(attend(nn.Dense(3 * x.shape[-1], name="mix")(x), self.fault))


class LinenMlp(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1], name="down")(activation(nn.Dense(4 * x.shape[-1], name="up")(x), self.fault))


class LinenBlock(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x):
        normed = nn.LayerNorm(0.05 if self.fault == "eps" else 1e-5, name="norm")(x)
        x = x + LinenAttention(self.fault, name="attention")(normed)
        return x + LinenMlp(self.fault, name="mlp")(x)


class LinenTransformer(nn.Module):
    faults: tuple
    width: int

    @nn.compact
    def __call__(self, tokens):
        words = nn.Embed(WORDS, self.width, name="words")
        x = words(tokens)
        for i, fault in enumerate(self.faults):
            x = LinenBlock(fault, name=f"block{i}")(x)
        return loss_of(words.attend(x), tokens)


@functools.cache
def _linen_variables(depth, width):
    return LinenTransformer(("",) * depth, width).init(jax.random.key(0), TOKENS)


def in_linen(fault="", block=0, dtype="float32", depth=2, width=16):
    variables = jax.tree.map(lambda x: x.astype(dtype), _linen_variables(depth, width))
    if fault == "transposed":
        out = variables["params"][f"block{block}"]["attention"]["out"]
        out["kernel"] = out["kernel"].T
    model = LinenTransformer(tuple(fault if i == block else "" for i in range(depth)), width)
    return lambda tokens: model.apply(variables, tokens)
