"""Attention, rotary embedding and indexing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import blocks, manual, padded, with_vjp
from corpus.entry import planted


def _flash(q, k, v, keep=None, *, rescale=True, guard=True):
    """Online attention over blocks of 64 keys, in float32. A fully masked row gives zeros."""
    dtype, q, k, v = q.dtype, q.float() / math.sqrt(q.shape[-1]), k.float(), v.float()
    top, total, y = q.new_full((*q.shape[:-1], 1), -math.inf), 0, 0
    for block in blocks(k.shape[-2], 64):
        scores = q @ k[..., block, :].mT
        scores = scores if keep is None else torch.where(keep[..., block], scores, -math.inf)
        new = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        shift = torch.where(new == -math.inf, 0, new) if guard else new
        e, decay = (scores - shift).exp(), (top - shift).exp()
        top, total = new, total * decay + e.sum(-1, keepdim=True)
        y = (y * decay if rescale else y) + e @ v[..., block, :]
    return (y / torch.where(total == 0, 1, total)).to(dtype)


def _scores(q, k):
    return jnp.matmul(q, k.mT, precision="highest") / math.sqrt(q.shape[-1])


def _mix(scores, v):
    return jnp.matmul(jax.nn.softmax(scores), v, precision="highest")


@planted(refops.attention, "The causal mask lets each query see one key ahead.", params={"causal": True})
def attention_sees_next_key(q, k, v, *, fault):
    keep = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(1 if fault else 0)
    return _flash(q, k, v, keep)


@planted(
    refops.attention,
    "The causal mask is aligned bottom-right, which shows only if queries and keys differ in number.",
    framework="jax",
    params={"causal": True},
)
def attention_bottom_right(q, k, v, *, fault):
    queries, keys = q.shape[-2], k.shape[-2]
    keep = jnp.tri(queries, keys, keys - queries if fault else 0, bool)
    return _mix(jnp.where(keep, _scores(q, k), -jnp.inf), v)


@planted(refops.attention, "A new maximum rescales the normaliser but not the output accumulator.", dtype="bfloat16")
def attention_output_not_rescaled(q, k, v, *, fault):
    return _flash(q, k, v, rescale=not fault)


@planted(refops.attention, "A row whose first block of keys is masked turns NaN, though later keys are kept.")
def attention_leading_masked_block(q, k, v, mask, *, fault):
    return _flash(q, k, v, mask, guard=not fault)


@planted(refops.attention, "The zero keys that fill the last block are not masked, and dilute the weights.")
def attention_attends_to_padding(q, k, v, *, fault):
    keys, values = padded(k.mT, 16).mT, padded(v.mT, 16).mT
    live = torch.arange(keys.shape[-2], device=k.device) < k.shape[-2]
    return _flash(q, keys, values, None if fault else live)


@planted(refops.attention, "The gradient of the keys lacks the softmax scale.", dtype="float16")
def attention_key_gradient_unscaled(q, k, v, *, fault):
    def forward(*arrays):
        q, k, v = (array.float() for array in arrays)
        scale = 1 / math.sqrt(q.shape[-1])
        p = (q @ k.mT * scale).softmax(-1)

        def pullback(g):
            dp = g.float() @ v.mT
            ds = p * (dp - (p * dp).sum(-1, keepdim=True))
            return ds @ k * scale, ds.mT @ q * (1 if fault else scale), p.mT @ g.float()

        return (p @ v).to(arrays[0].dtype), pullback

    return manual(forward, q, k, v)


@planted(refops.attention, "Masking subtracts 10,000, which a large score outweighs.", framework="jax")
def attention_finite_mask(q, k, v, mask, *, fault):
    scores = _scores(q, k)
    scores = scores - 1e4 * ~mask if fault else jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    return jnp.where(mask.any(-1, keepdims=True), _mix(scores, v), 0)


def _angles(x):
    """Position times frequency, as a float64 table."""
    length, dim = x.shape[-2:]
    return np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, dim, 2) / dim)


@planted(refops.rope, "Positions are held in bfloat16, which cannot count past 256.", dtype="bfloat16")
def rope_narrow_positions(x, *, fault):
    length, dim = x.shape[-2:]
    positions = torch.arange(length, device=x.device).to(x.dtype if fault else torch.float32).float()
    angles = positions[:, None] * 10000.0 ** (-torch.arange(0, dim, 2, device=x.device) / dim)
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


@planted(refops.rope, "The backward turns the cotangent forwards, not back.", framework="jax")
def rope_backward_same_direction(x, *, fault):
    def turn(x, sign):
        cos, sin = (jnp.asarray(f(sign * _angles(x)), x.dtype) for f in (np.cos, np.sin))
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    return with_vjp(lambda x: turn(x, 1), lambda g, x: (turn(g, 1 if fault else -1),), x)


@planted(refops.embedding, "The backward stores rows, so a repeated index keeps only one gradient.")
def embedding_backward_stores(indices, weight, *, fault):
    def forward(indices, weight):
        def pullback(g):
            return None, weight.new_zeros(weight.shape).index_put_((indices,), g, accumulate=not fault)

        return weight[indices], pullback

    return manual(forward, indices, weight)


@planted(refops.embedding, "The padding row is trained like any other.", dtype="bfloat16", params={"padding_idx": 1})
def embedding_trains_padding(indices, weight, *, fault):
    rows = weight.float()[indices]  # widened first, so that repeated indices add up in float32
    return (rows if fault else torch.where(indices[:, None] == 1, rows.detach(), rows)).to(weight.dtype)


@planted(refops.scatter_add, "An indexed += reads once and writes once, so repeats are lost.", framework="numpy")
def scatter_add_loses_repeats(x, index, src, *, fault):
    y, places = x.copy(), (index, np.arange(x.shape[1]))
    if fault:
        y[places] += src
    else:
        np.add.at(y, places, src)
    return y
