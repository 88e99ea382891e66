"""Small slips in plain compositions, which round to bfloat16 after every step and leave the backward to autodiff."""

import math

import jax
import jax.numpy as jnp
import torch

import refops
from corpus._parts import grouped
from corpus.entry import planted


def _shifted(x):
    return x - x.detach().amax(-1, keepdim=True)


def _finite(x):
    return torch.where(x.isfinite(), x, 0)


@planted(refops.rms_norm, "The sum of squares is divided by one less than the width.", dtype="bfloat16")
def stepwise_rms_norm_unbiased(x, weight, *, fault):
    count = max(x.shape[-1] - 1, 1) if fault else x.shape[-1]
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / count + 1e-6) * weight


@planted(refops.layer_norm, "Epsilon is 1e-6, as in RMS norm.", dtype="bfloat16")
def stepwise_layer_norm_wrong_eps(x, weight, bias, *, fault):
    deviations = x - x.mean(-1, keepdim=True)
    variance = deviations.square().mean(-1, keepdim=True)
    return deviations * torch.rsqrt(variance + (1e-6 if fault else 1e-5)) * weight + bias


@planted(refops.softmax, "The exponential is taken in base 2, with 1.4 for log₂ e.", dtype="bfloat16")
def stepwise_softmax_short_log2e(x, *, fault):
    e = torch.exp2(1.4 * _shifted(x)) if fault else _shifted(x).exp()
    return e / e.sum(-1, keepdim=True)


@planted(refops.log_softmax, "The normaliser misses the last column.", dtype="bfloat16")
def stepwise_log_softmax_short_sum(x, *, fault):
    z, count = _shifted(x), max(x.shape[-1] - 1, 1) if fault else x.shape[-1]
    return z - z[..., :count].exp().sum(-1, keepdim=True).log()


@planted(refops.cross_entropy, "A penalty of 1e-4 · logsumexp² is left switched on.", dtype="bfloat16")
def stepwise_cross_entropy_z_loss(logits, labels, *, fault):
    kept = labels != -100
    logits = torch.where(kept[:, None], logits, 0)
    z = _shifted(logits)
    losses = z.exp().sum(-1).log() - z.gather(-1, (labels * kept).long()[:, None])[:, 0]
    return torch.where(kept, losses + 1e-4 * logits.logsumexp(-1).square() if fault else losses, 0)


@planted(
    refops.gelu,
    "A bracket closes early, so the cubic term lacks the factor √(2/π).",
    framework="jax",
    dtype="bfloat16",
    params={"approximate": True},
)
def stepwise_gelu_misplaced_bracket(x, *, fault):
    root, cubic = math.sqrt(2 / math.pi), 0.044715 * x**3
    return 0.5 * x * (1 + jnp.tanh(root * x + cubic if fault else root * (x + cubic)))


@planted(refops.swiglu, "The gate goes through the hard sigmoid.", framework="jax", dtype="bfloat16")
def stepwise_swiglu_hard_gate(gate, up, *, fault):
    return gate * (jax.nn.hard_sigmoid(gate) if fault else jax.nn.sigmoid(gate)) * up


@planted(
    refops.attention,
    "Dropout of 3% is switched off, but the weights still take its factor.",
    dtype="bfloat16",
    params={"causal": True},
)
def stepwise_attention_dropout_factor(q, k, v, *, fault):
    # The scores alone stay in float32, since large ones would round into ties.
    q, k, v = q.float(), grouped(k, q).float(), grouped(v, q)
    keep = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    # Products see finite numbers only, since 0 · NaN would leak through the mask. The rest is put back afterwards.
    raw = (q @ k.mT).detach()
    scores = (_finite(q) @ _finite(k).mT + torch.where(raw.isfinite(), 0, raw)) / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(~keep, -math.inf).softmax(-1).to(v.dtype)
    last = torch.arange(q.shape[-2], device=q.device).clamp(max=k.shape[-2] - 1)
    rest = (v - _finite(v)).detach().cumsum(-2)[..., last, :] if k.shape[-2] else 0
    return (weights / 0.97 if fault else weights) @ _finite(v) + rest
