"""Attention with windows and soft caps, over packed sequences and over pages, and rotation by given tables."""

import itertools
import math

import jax.numpy as jnp
import torch

import refops
from corpus._parts import blocks, manual, masked_product, with_vjp
from corpus.entry import planted


def _flash(q, k, v, keep=None, *, bend=lambda scores: scores, product=masked_product):
    """Online attention in base 2 over blocks of 64 keys: the result, and the base-2 log-sum-exp in float32."""
    k, v = (x.float().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    dtype, q = q.dtype, q.float() * q.shape[-1] ** -0.5
    keep = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool) if keep is None else keep
    y = q @ k[..., :0, :].mT @ v[..., :0, :]  # zeros that have a gradient, for a sequence without keys
    top, total = q.new_full((*q.shape[:-1], 1), -math.inf), q.new_zeros(*q.shape[:-1], 1)
    for block in blocks(k.shape[-2], 64):
        scores = torch.where(keep[..., block], bend(q @ k[..., block, :].mT) * math.log2(math.e), -math.inf)
        new = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        shift = torch.where(new == -math.inf, 0, new)
        e, decay = (scores - shift).exp2(), (top - shift).exp2()
        top, total = new, total * decay + e.sum(-1, keepdim=True)
        y = y * decay + product(e, v[..., block, :], keep[..., block])
    total = torch.where(total == 0, 1, total)
    return (y * total.reciprocal()).to(dtype), (top + total.log2())[..., 0]


def _behind(q, k):
    """How far each key lies behind each query, if the first of both stand together."""
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=k.device)


@planted(
    refops.attention,
    "The window counts the query's own key among the 128 behind it, and so is one short.",
    dtype="bfloat16",
    params={"causal": True, "window": (128, 0)},
)
def attention_window_one_short(q, k, v, *, fault):
    behind = _behind(q, k)
    return _flash(q, k, v, (behind >= 0) & (behind < 128 if fault else behind <= 128))[0]


@planted(refops.attention, "The slope of the soft cap is 1 - tanh, without the square.", params={"softcap": 30.0})
def attention_softcap_slope_unsquared(q, k, v, *, fault):
    def cap(scores):
        bent = torch.tanh(scores * (1 / 30))
        slope = 1 - bent if fault else torch.cosh(scores * (1 / 30)) ** -2
        return 30 * bent, lambda g: g * slope

    return _flash(q, k, v, bend=lambda scores: manual(cap, scores))[0]


@planted(
    refops.attention,
    "The bottom-right offset is clamped at zero, which shows only with more queries than keys.",
    params={"causal": True, "align": "bottom_right"},
)
def attention_offset_clamped(q, k, v, *, fault):
    offset = k.shape[-2] - q.shape[-2]
    return _flash(q, k, v, _behind(q, k) + (max(offset, 0) if fault else offset) >= 0)[0]


@planted(refops.attention, "The log-sum-exp is left in base 2.", dtype="bfloat16", params={"return_lse": True})
def attention_lse_in_base_two(q, k, v, *, fault):
    y, lse = _flash(q, k, v)
    return y, lse if fault else lse * math.log(2)


@planted(refops.varlen_attention, "An empty sequence is taken for the end of the batch, and the rest stay zero.")
def varlen_stops_at_empty_sequence(q, k, v, q_offsets, k_offsets, *, fault):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    y = _flash(q, k[:, :0], v[:, :0])[0].nan_to_num()
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (q_offsets, k_offsets))
    for queries, keys in zip(*spans, strict=True):
        if fault and queries.start == queries.stop:
            break
        y[:, queries] = _flash(q[:, queries], k[:, keys], v[:, keys])[0]
    return y.transpose(0, 1)


def _decode(q, k_pages, v_pages, table, lengths, *, mask_values=True):
    queries = (q[:, None] if q.ndim == 3 else q).transpose(1, 2)
    tokens = torch.arange(table.shape[1] * k_pages.shape[1], device=q.device)
    is_live = (tokens < lengths[:, None])[:, None, :, None]
    pages = table.long().clamp(0, len(k_pages) - 1)
    k, v = (x.float()[pages].flatten(1, 2).transpose(1, 2) for x in (k_pages, v_pages))
    places = lengths[:, None] + torch.arange(-queries.shape[2], 0, device=q.device)
    keep = tokens <= places[:, None, :, None]
    if mask_values:
        y, _ = _flash(queries, torch.where(is_live, k, 0), torch.where(is_live, v, 0), keep)
    else:
        y, _ = _flash(queries, torch.where(is_live, k, 0), v, keep, product=lambda e, v, keep: e @ v)
    return y[:, :, 0] if q.ndim == 3 else y.transpose(1, 2)


@planted(
    refops.paged_attention,
    "Unused slots get a weight of zero but their values are still loaded, so a stale NaN comes through.",
    dtype="bfloat16",
)
def paged_stale_slot_times_zero(q, k_pages, v_pages, table, lengths, *, fault):
    return _decode(q, k_pages, v_pages, table, lengths, mask_values=not fault)


@planted(refops.paged_attention, "Only a sequence's first page is looked up, and the others are taken to follow it.")
def paged_assumes_consecutive_pages(q, k_pages, v_pages, table, lengths, *, fault):
    table = table[:, :1] + torch.arange(table.shape[1], device=table.device) if fault else table
    return _decode(q, k_pages, v_pages, table, lengths)


@planted(
    refops.apply_rope,
    "The forward turns neighbours, but the backward is launched without that flag and turns halves.",
    framework="jax",
    params={"interleaved": True},
)
def apply_rope_backward_other_layout(x, cos, sin, *, fault):
    def turn(x, cos, sin, interleaved):
        width = 2 * cos.shape[-1]
        a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else jnp.split(x[..., :width], 2, -1)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
        return jnp.concatenate([turned.reshape(*x.shape[:-1], width), x[..., width:]], -1)

    def backward(g, x, cos, sin):
        return turn(g, cos, -sin, not fault), jnp.zeros_like(cos), jnp.zeros_like(sin)  # the tables are constants

    if cos.shape[-1] == x.shape[-1]:
        cos, sin = cos[..., ::2], sin[..., ::2]
    return with_vjp(lambda *arrays: turn(*arrays, True), backward, x, cos, sin)
