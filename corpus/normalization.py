"""Normalisation layers."""

import jax
import jax.numpy as jnp
import torch

import refops
from corpus._parts import blocks, centred, manual, padded
from corpus.entry import planted


def _mean(x):
    return x.mean(-1, keepdim=True)


def _layer_norm(x, weight, bias, *, radial=True, atomics=torch.float32):
    """Layer norm in float32 with a written backward. Rows add their bias gradients into a buffer of type `atomics`."""

    def forward(x, weight, bias):
        deviations = centred(x.float())
        rstd = torch.rsqrt(_mean(deviations.square()) + 1e-5)
        unit = deviations * rstd

        def pullback(g):
            scaled = g.float() * weight.float()
            dx = scaled - _mean(scaled) - (unit * _mean(scaled * unit) if radial else 0)
            slot = g.new_zeros(len(g), dtype=torch.int64)
            d_bias = g.new_zeros(1, g.shape[-1], dtype=atomics).index_put_((slot,), g.to(atomics), accumulate=True)
            return dx * rstd, (g.float() * unit).sum(0), d_bias[0]

        return (unit * weight.float() + bias.float()).to(x.dtype), pullback

    return manual(forward, x, weight, bias)


@planted(refops.layer_norm, "The variance is E[x²] - E[x]², which a large mean wipes out.", framework="jax")
def layer_norm_one_pass(x, weight, bias, *, fault):
    deviations = centred(x)
    variance = jnp.maximum((x * x).mean(-1) - x.mean(-1) ** 2, 0) if fault else (deviations**2).mean(-1)
    return deviations * jax.lax.rsqrt(variance + 1e-5)[:, None] * weight + bias


@planted(refops.layer_norm, "The variance is the unbiased one, the default of torch.var.")
def layer_norm_unbiased(x, weight, bias, *, fault):
    deviations = centred(x)
    count = max(x.shape[-1] - 1, 1) if fault else x.shape[-1]
    return deviations / (deviations.square().sum(-1, keepdim=True) / count + 1e-5).sqrt() * weight + bias


@planted(refops.layer_norm, "Padding lanes are not masked again after centring, so each adds mean² to the variance.")
def layer_norm_padding_in_variance(x, weight, bias, *, fault):
    width, lanes = x.shape[-1], padded(x, 64)
    live = torch.arange(lanes.shape[-1], device=x.device) < width
    for _ in range(2):  # the second pass removes the rounding error of the mean
        lanes = lanes - (lanes * live).sum(-1, keepdim=True) / width
    variance = (lanes if fault else lanes * live).square().sum(-1, keepdim=True) / width
    return lanes[:, :width] * torch.rsqrt(variance + 1e-5) * weight + bias


@planted(refops.layer_norm, "Rows add their bias gradients atomically into a bfloat16 buffer.", dtype="bfloat16")
def layer_norm_narrow_bias_gradient(x, weight, bias, *, fault):
    return _layer_norm(x, weight, bias, atomics=x.dtype if fault else torch.float32)


@planted(refops.layer_norm, "The backward omits the term that comes from the variance.", dtype="float16")
def layer_norm_backward_lacks_variance(x, weight, bias, *, fault):
    return _layer_norm(x, weight, bias, radial=not fault)


@planted(refops.rms_norm, "Epsilon is added to the root, not under it.")
def rms_norm_eps_outside_root(x, weight, *, fault):
    def forward(x, weight):
        power = _mean(x * x)
        scale = 1 / (power.sqrt() + 1e-6) if fault else torch.rsqrt(power + 1e-6)
        unit = x * scale
        return unit * weight, lambda g: ((g * weight - unit * _mean(g * weight * unit)) * scale, (g * unit).sum(0))

    return manual(forward, x, weight)


@planted(refops.rms_norm, "Layer norm's epsilon of 1e-5 is hard-coded.", framework="jax", dtype="bfloat16")
def rms_norm_wrong_eps(x, weight, *, fault):
    z = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((z * z).mean(-1, keepdims=True) + (1e-5 if fault else 1e-6))
    return (z * scale * weight.astype(jnp.float32)).astype(x.dtype)


@planted(refops.rms_norm, "Rows per program are rounded down, so the last rows miss the weight gradient.")
def rms_norm_backward_skips_rows(x, weight, *, fault):
    def forward(x, weight):
        scale = torch.rsqrt(_mean(x * x) + 1e-6)
        unit = x * scale

        def pullback(g):
            programs, d_weight = 32, torch.zeros_like(weight)
            share = max(len(x) // programs if fault else -(-len(x) // programs), 1)
            for rows in blocks(len(x), share)[:programs]:
                d_weight = d_weight + (g[rows] * unit[rows]).sum(0)
            return (g * weight - unit * _mean(g * weight * unit)) * scale, d_weight

        return unit * weight, pullback

    return manual(forward, x, weight)


@planted(refops.batch_norm, "The batch variance is detached, as a running statistic would be.", framework="jax")
def batch_norm_detached_variance(x, weight, bias, *, fault):
    deviations = centred(x, 0)
    variance = (deviations**2).sum(0) / max(len(x), 1)
    variance = jax.lax.stop_gradient(variance) if fault else variance
    return deviations * (weight / jnp.sqrt(variance + 1e-5)) + bias


@planted(refops.group_norm, "Groups take alternate channels, not consecutive ones.", params={"num_groups": 2})
def group_norm_interleaved_groups(x, weight, bias, *, fault):
    def standardised(groups):
        deviations = centred(groups.flatten(2))
        return (deviations * torch.rsqrt(_mean(deviations.square()) + 1e-5)).reshape(groups.shape)

    size = x.shape[1] // 2
    if fault:
        y = standardised(x.unflatten(1, (size, 2)).transpose(1, 2)).transpose(1, 2)
    else:
        y = standardised(x.unflatten(1, (2, size)))
    return y.flatten(1, 2) * weight[:, None] + bias[:, None]


@planted(refops.instance_norm, "The mean is stored in float16 before it is subtracted.")
def instance_norm_narrow_mean(x, weight, bias, *, fault):
    deviations = x - _mean(x).half().float() if fault else centred(x)
    unit = deviations * torch.rsqrt(_mean(deviations.square()) + 1e-5)
    return unit * weight[:, None] + bias[:, None]


@planted(refops.normalize, "The floor comes after the root, whose slope at a zero row is still infinite.")
def normalize_floor_after_root(x, *, fault):
    squares = (x * x).sum(-1, keepdim=True)
    return x / (squares.sqrt().clamp(min=1e-12) if fault else squares.clamp(min=1e-24).sqrt())
