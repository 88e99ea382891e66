"""A Llama in Equinox, with random weights in bfloat16, for the cost of a JAX model on its own device."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


class Size(NamedTuple):
    words: int
    width: int
    hidden: int
    heads: int
    layers: int
    batch: int
    length: int


# 1.06 billion parameters on 2,048 tokens, and a rehearsal that a CPU can do.
SIZES = {"jax": Size(32000, 2048, 5632, 16, 18, 2, 1024), "jax-small": Size(512, 64, 160, 2, 3, 2, 32)}


class Linear(eqx.Module):
    weight: jax.Array

    def __init__(self, inputs, outputs, key):
        self.weight = jax.random.normal(key, (inputs, outputs), "bfloat16") * inputs**-0.5

    def __call__(self, x):
        return x @ self.weight


class Norm(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        wide = x.astype("float32")
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * self.weight


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Attention(eqx.Module):
    mix: Linear
    out: Linear
    heads: int = eqx.field(static=True)

    def __call__(self, x):
        q, k, v = (y.reshape(*x.shape[:2], self.heads, -1) for y in jnp.split(self.mix(x), 3, -1))
        return self.out(jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape))


class Mlp(eqx.Module):
    gate: Linear
    up: Linear
    down: Linear
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        activation = {"": jax.nn.silu, "gelu": jax.nn.gelu, "nan": jnp.sqrt}[self.fault]
        return self.down(activation(self.gate(x)) * self.up(x))


class Block(eqx.Module):
    first_norm: Norm
    attention: Attention
    second_norm: Norm
    mlp: Mlp

    def __init__(self, size, key, fault):
        width, hidden = size.width, size.hidden
        shapes = [(width, 3 * width), (width, width), (width, hidden), (width, hidden), (hidden, width)]
        mix, out, *of_the_mlp = (
            Linear(*shape, key) for shape, key in zip(shapes, jax.random.split(key, 5), strict=True)
        )
        self.first_norm, self.second_norm = Norm(jnp.ones(width, "bfloat16")), Norm(jnp.ones(width, "bfloat16"))
        self.attention, self.mlp = Attention(mix, out, size.heads), Mlp(*of_the_mlp, fault)

    def __call__(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


class Llama(eqx.Module):
    words: jax.Array
    blocks: list
    norm: Norm
    head: Linear

    def __init__(self, size, fault=""):
        """The fault is in the MLP of its middle block."""
        first, last, *keys = jax.random.split(jax.random.key(0), size.layers + 2)
        self.words = jax.random.normal(first, (size.words, size.width), "bfloat16")
        self.blocks = [Block(size, key, fault if i == size.layers // 2 else "") for i, key in enumerate(keys)]
        self.norm, self.head = Norm(jnp.ones(size.width, "bfloat16")), Linear(size.width, size.words, last)

    def __call__(self, tokens):
        x = self.words[tokens]
        for block in self.blocks:
            x = block(x)
        scores = jax.nn.log_softmax(self.head(self.norm(x)).astype("float32"))
        return -jnp.take_along_axis(scores, jnp.roll(tokens, -1, -1)[..., None], -1).mean()


def tokens_for(size):
    return np.random.default_rng(0).integers(size.words, size=(size.batch, size.length))
