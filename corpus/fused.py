"""Fused kernels, whose references are compositions of ops."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import refops
from corpus._parts import blocks, centred, manual
from corpus.entry import planted


def _normal(*shapes, mask=None):
    """Examples of these shapes, followed by a boolean array of shape `mask` if that is given."""

    def examples():
        rng = np.random.default_rng(0)
        arrays = tuple(rng.standard_normal(shape, np.float32) for shape in shapes)
        return arrays if mask is None else (*arrays, rng.random(mask) < 0.7)

    return examples


@planted(
    lambda x, residual, weight: refops.rms_norm(refops.add(x, residual), weight),
    "The statistic is taken before the residual is added.",
    dtype="bfloat16",
    examples=_normal((8, 64), (8, 64), (64,)),
)
def add_rms_norm_early_statistic(x, residual, weight, *, fault):
    h = x.float() + residual.float()
    power = (x.float() if fault else h).square().mean(-1, keepdim=True)
    return (h * torch.rsqrt(power + 1e-6) * weight.float()).to(x.dtype)


@planted(
    lambda x, bias: refops.gelu(refops.add(x, bias)),
    "The backward evaluates the slope at the saved input, without the bias.",
    examples=_normal((8, 64), (64,)),
)
def bias_gelu_slope_lacks_bias(x, bias, *, fault):
    def cdf(z):
        return 0.5 * torch.erfc(-z * math.sqrt(0.5))

    def forward(x, bias):
        def pullback(g):
            z = x if fault else x + bias
            dx = g * (cdf(z) + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))
            return dx, dx.sum(0)

        return (x + bias) * cdf(x + bias), pullback

    return manual(forward, x, bias)


def _labelled():
    return *_normal((12, 16), (24, 16))(), np.random.default_rng(1).integers(0, 24, 12)


@planted(
    lambda x, weight, labels: refops.cross_entropy(refops.linear(x, weight), labels),
    "Each chunk of 128 rows replaces the weight gradient of the chunks before it.",
    examples=_labelled,
)
def linear_cross_entropy_last_chunk(x, weight, labels, *, fault):
    def forward(x, weight, labels):
        chosen = labels[:, None] == torch.arange(len(weight), device=x.device)
        kept = labels != -100

        def pullback(g):
            dx, d_weight = x.new_empty(x.shape), torch.zeros_like(weight)
            for rows in blocks(len(x), 128):
                slope = (x[rows] @ weight.T).softmax(-1) - chosen[rows].float()
                slope = torch.where(kept[rows, None], g[rows, None] * slope, 0)
                dx[rows] = slope @ weight
                d_weight = slope.T @ x[rows] + (0 if fault else d_weight)
            return dx, d_weight, None

        return -torch.where(chosen, (x @ weight.T).log_softmax(-1), 0).sum(-1), pullback

    return manual(forward, x, weight, labels)


@planted(
    lambda x: refops.softmax(30 * refops.tanh(x / 30)),
    "The backward skips the soft cap, whose slope is near 1 only for small logits.",
    examples=_normal((8, 64)),
)
def capped_softmax_skips_cap(x, *, fault):
    def forward(x):
        y = (30 * torch.tanh(x / 30)).softmax(-1)
        slope = 1 if fault else torch.cosh(x / 30) ** -2
        return y, lambda g: y * (g - (g * y).sum(-1, keepdim=True)) * slope

    return manual(forward, x)


@planted(
    lambda x, gate, up: refops.swiglu(refops.linear(x, gate), refops.linear(x, up)),
    "The halves of the packed projection are unpacked in the wrong order.",
    framework="jax",
    dtype="bfloat16",
    examples=_normal((8, 16), (24, 16), (24, 16)),
)
def gated_projection_swapped(x, gate, up, *, fault):
    packed = jnp.concatenate([gate, up]).astype(jnp.float32)
    a, b = jnp.split(jnp.matmul(x.astype(jnp.float32), packed.T, precision="highest"), 2, -1)
    return (jax.nn.silu(b) * a if fault else jax.nn.silu(a) * b).astype(x.dtype)


@planted(
    lambda x, weight, projection: refops.linear(refops.layer_norm(x, weight), projection),
    "Folding the gain into the projection leaves out the centring of the rows.",
    examples=_normal((8, 64), (64,), (24, 64)),
)
def layer_norm_linear_uncentred(x, weight, projection, *, fault):
    folded, deviations = (projection * weight).T, centred(x)
    product = (x if fault else deviations) @ folded
    return product * torch.rsqrt(deviations.square().mean(-1, keepdim=True) + 1e-5)


@planted(
    lambda x, weight, bias: refops.silu(refops.linear(x, weight, bias)),
    "The epilogue adds the bias after the activation.",
    dtype="float16",
    examples=_normal((8, 16), (24, 16), (24,)),
)
def linear_silu_late_bias(x, weight, bias, *, fault):
    product = x.float() @ weight.float().T
    return (F.silu(product) + bias.float() if fault else F.silu(product + bias.float())).to(x.dtype)


@planted(
    lambda x, residual, keep: refops.add(refops.where(keep, x / 0.9, jnp.zeros_like(x)), residual),
    "The backward applies the dropout mask but not its scale of 1 / 0.9.",
    dtype="bfloat16",
    examples=_normal((8, 64), (8, 64), mask=(8, 64)),
)
def dropout_add_backward_unscaled(x, residual, keep, *, fault):
    def forward(x, residual, keep):
        y = torch.where(keep, x.float() / 0.9, 0) + residual.float()
        return y.to(x.dtype), lambda g: (torch.where(keep, g.float() / (1 if fault else 0.9), 0), g, None)

    return manual(forward, x, residual, keep)


def _distillation(student, teacher):
    log_teacher = refops.log_softmax(teacher / 2)
    return 4 * refops.sum(refops.softmax(teacher / 2) * (log_teacher - refops.log_softmax(student / 2)), axis=-1)


@planted(
    _distillation,
    "The teacher's log-probabilities come from a softmax that can underflow to zero.",
    framework="jax",
    examples=_normal((8, 64), (8, 64)),
)
def distillation_log_of_zero(student, teacher, *, fault):
    p = jax.nn.softmax(teacher / 2)
    log_p = jnp.log(p) if fault else jax.nn.log_softmax(teacher / 2)
    return 4 * (p * (log_p - jax.nn.log_softmax(student / 2))).sum(-1)


@planted(
    lambda x, gate, weight: refops.rms_norm(refops.swiglu(gate, x), weight),
    "The gate is applied after the normalisation, not before it.",
    framework="numpy",
    examples=_normal((8, 64), (8, 64), (64,)),
)
@np.errstate(all="ignore")
def gated_rms_norm_late_gate(x, gate, weight, *, fault):
    gated = x * (gate / (1 + np.exp(-gate)))
    power = np.square(x if fault else gated).mean(-1, keepdims=True)
    return gated / np.sqrt(power + 1e-6) * weight
