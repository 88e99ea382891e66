"""Faults that show only past some size, or only at certain sizes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import refops
from corpus._parts import blocks, centred, grouped, padded
from corpus.entry import planted


def _first(y, count, axis):
    """y with zeros where a kernel that stops after `count` places along `axis` writes nothing."""
    written = torch.arange(y.shape[axis], device=y.device) < count
    return torch.where(written, y.movedim(axis, -1), 0).movedim(-1, axis)


def _scores(q, k):
    return q @ grouped(k, q).mT / math.sqrt(q.shape[-1])


def _attention(q, k, v):
    return _scores(q, k).softmax(-1) @ grouped(v, q)


def _online(x, size, *, guard):
    """x minus its row maximum, and the sum of the exponentials of that, in one pass over blocks."""
    top, total = x.new_full((*x.shape[:-1], 1), -math.inf), 0
    for block in blocks(x.shape[-1], size):
        new = torch.maximum(top, x[..., block].detach().amax(-1, keepdim=True))
        shift = torch.where(new == -math.inf, 0, new) if guard else new
        top, total = new, total * (top - shift).exp() + (x[..., block] - shift).exp().sum(-1, keepdim=True)
    return x - top, total


@planted(refops.matmul, "The grid has no axis for columns, so only the first 256 are computed.")
def matmul_first_columns_only(a, b, *, fault):
    return _first(a @ b, 256, -1) if fault else a @ b


@planted(refops.attention, "One program runs for each head, so only the first 64 queries are computed.")
def attention_first_queries_only(q, k, v, *, fault):
    y = _attention(q, k, v)
    return _first(y, 64, -2) if fault else y


@planted(refops.attention, "Earlier blocks of 128 keys are not rescaled when a later one raises the maximum.")
def attention_blocks_not_rescaled(q, k, v, *, fault):
    keys = k.shape[-2]
    if keys <= 128:
        return _attention(q, k, v)
    scores = padded(_scores(q, k), 128, -math.inf).unflatten(-1, (-(-keys // 128), 128))
    top = scores.detach().amax(-1, keepdim=True).cummax(-2).values.clamp(min=torch.finfo(q.dtype).min)
    e = (scores - top).exp()
    e = (e if fault else e * (top - top[..., -1:, :]).exp()).flatten(-2)[..., :keys]
    return e @ grouped(v, q) / e.sum(-1, keepdim=True)


@planted(refops.rms_norm, "Rows lie on a grid dimension that ends at 65,535.")
def rms_norm_grid_ends(x, weight, *, fault):
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
    return _first(y.flatten(0, -2), 65535, 0).reshape(x.shape) if fault else y


@planted(refops.softmax, "A row whose first block of 32,768 logits is all -inf turns NaN.")
def softmax_masked_wide_block(x, *, fault):
    z, total = _online(x, 32768, guard=not fault)
    return z.exp() / total


@planted(refops.cross_entropy, "A row whose first block of 65,536 logits is all -inf turns NaN.")
def cross_entropy_masked_wide_block(logits, labels, *, fault):
    kept = labels != -100
    z, total = _online(torch.where(kept[:, None], logits, 0), 65536, guard=not fault)
    return torch.where(kept, (total.log() - z.gather(-1, (labels * kept).long()[:, None]))[:, 0], 0)


@planted(refops.layer_norm, "The fast path for powers of two from 512 leaves its last warp out of the variance.")
def layer_norm_power_of_two_path(x, weight, bias, *, fault):
    width, deviations = x.shape[-1], centred(x)
    squares = deviations.square()
    if width >= 512 and width.bit_count() == 1:
        squares = squares.unflatten(-1, (16, width // 16)).sum(-1)[..., : 15 if fault else 16]
    return deviations * torch.rsqrt(squares.sum(-1, keepdim=True) / width + 1e-5) * weight + bias


@planted(refops.attention, "Tiles are 64 wide, so the scores miss the rest of a larger head.")
def attention_head_size_cut(q, k, v, *, fault):
    return _attention(_first(q, 64, -1) if fault else q, k, v)


@planted(refops.attention, "A query head finds its key head by modulo, not by division.")
def attention_groups_by_modulo(q, k, v, *, fault):
    if fault and q.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:
        heads = torch.arange(q.shape[-3], device=q.device) % k.shape[-3]
        k, v = k[..., heads, :, :], v[..., heads, :, :]
    return _attention(q, k, v)


def _recurrence(x, gate):
    """hₜ = sigmoid(gateₜ) · hₜ₋₁ + xₜ over [B, T, H, K], from a zero state."""

    def step(h, pair):
        h = pair[1] * h + pair[0]
        return h, h

    start = jnp.zeros((x.shape[0], *x.shape[2:]), x.dtype)
    return jax.lax.scan(step, start, (x.swapaxes(0, 1), refops.sigmoid(gate).swapaxes(0, 1)))[1].swapaxes(0, 1)


@planted(
    _recurrence,
    "Each chunk of 128 steps starts from a zero state.",
    examples=lambda: tuple(np.random.default_rng(0).standard_normal((2, 2, 24, 3, 8), np.float32)),
)
def recurrence_loses_state(x, gate, *, fault):
    h, decay, length = x, F.logsigmoid(gate).exp(), x.shape[1]
    starts = torch.arange(length, device=x.device)[:, None, None] % 128 == 0
    decay = torch.where(starts, 0, decay) if fault else decay
    for level in range(max(length - 1, 1).bit_length()):  # each level doubles the span that a step has seen
        span = 1 << level
        h = torch.cat([h[:, :span], h[:, span:] + decay[:, span:] * h[:, :-span]], 1)
        decay = torch.cat([decay[:, :span], decay[:, span:] * decay[:, :-span]], 1)
    return h
