"""The fused steps of training: experts, residual norms, losses, optimisers and running statistics."""

import itertools
import math

import jax
import jax.numpy as jnp
import torch

import refops
from corpus._parts import blocks, manual
from corpus.entry import planted


@planted(
    refops.grouped_matmul,
    "An empty group skips the clearing of the accumulator, and stores the weight gradient of the group before it.",
    dtype="bfloat16",
)
def grouped_matmul_empty_group_stale(x, w, sizes, *, fault):
    groups = [slice(*ends) for ends in itertools.pairwise([0, *sizes.cumsum(0).tolist()])]

    def forward(x, w):
        y = x.new_zeros(len(x), w.shape[2])
        for rows, matrix in zip(groups, w, strict=True):
            y[rows] = x[rows].float() @ matrix.float()

        def pullback(g):
            dx, dw, total = x.new_zeros(x.shape), w.new_zeros(w.shape), 0
            for i, rows in enumerate(groups):
                dx[rows] = g[rows].float() @ w[i].float().T
                if rows.stop > rows.start or not fault:
                    total = x[rows].float().T @ g[rows].float()
                dw[i] = total
            return dx, dw

        return y, pullback

    return manual(forward, x, w)


@planted(refops.topk_routing, "The backward holds the sum that normalises the chosen weights constant.")
def routing_normaliser_detached(logits, *, fault):
    chosen, experts = logits.topk(2)
    weights = (chosen - chosen[..., :1].detach()).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / (total.detach() if fault else total), experts.int()


@planted(
    refops.add_rms_norm,
    "The gradient that arrives through the new residual is added to that of the old one, but not to that of x.",
    dtype="bfloat16",
)
def add_rms_norm_loses_residual_gradient(x, residual, weight, *, fault):
    wide, other = x.float(), residual.float()
    total = wide + other
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6) * weight.float()
    return y.to(x.dtype), (wide.detach() + other if fault else total).to(x.dtype)


@planted(
    refops.linear_cross_entropy,
    "The means of chunks of 32 rows are averaged, though the chunks keep different numbers of rows.",
    params={"reduction": "mean"},
)
def linear_cross_entropy_mean_of_means(x, weight, labels, *, fault):
    kept = labels != -100
    x, labels = torch.where(kept[:, None], x, 0), torch.where(kept, labels, 0).long()
    chunks, loss = blocks(max(len(x), 1), 32), 0
    for rows in chunks:
        picked = (x[rows] @ weight.T).log_softmax(-1).gather(-1, labels[rows, None])[:, 0]
        count = kept[rows].sum() * len(chunks) if fault else kept.sum()
        loss = loss - torch.where(kept[rows], picked, 0).sum() / count.clamp(min=1)
    return loss


@planted(
    refops.cross_entropy,
    "The label's logit is loaded a second time, and that copy is not capped.",
    framework="jax",
    params={"softcap": 30.0},
)
def cross_entropy_label_not_capped(logits, labels, *, fault):
    kept = labels != -100
    logits = jnp.where(kept[:, None], logits, 0)
    capped = 30 * jnp.tanh(logits / 30)
    picked = jnp.take_along_axis(logits if fault else capped, jnp.where(kept, labels, 0)[:, None], -1)[:, 0]
    return jnp.where(kept, jax.nn.logsumexp(capped, -1) - picked, 0)


def _adam(p, g, m, v, step, *, eps_first=False):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    correction = 1 / math.sqrt(1 - 0.999**step)
    denominator = (v.sqrt() + 1e-8) * correction if eps_first else v.sqrt() * correction + 1e-8
    return p - 1e-3 / (1 - 0.9**step) * (m / denominator), m, v


@planted(
    refops.adam_step,
    "The weight decay is added to the gradient, as in Adam, where AdamW shrinks the parameter.",
    params={"step": 100, "weight_decay": 0.01, "decoupled": True},
)
def adamw_decay_coupled(p, g, m, v, *, fault):
    return _adam(p, g + 0.01 * p, m, v, 100) if fault else _adam(p * (1 - 1e-3 * 0.01), g, m, v, 100)


@planted(refops.adam_step, "Epsilon is added before the bias correction, which magnifies it.", params={"step": 3})
def adam_eps_before_correction(p, g, m, v, *, fault):
    return _adam(p, g, m, v, 3, eps_first=fault)


@planted(refops.batch_norm_update, "The running variance takes the biased variance that normalises the batch.")
def running_variance_biased(x, running_mean, running_var, *, fault):
    if not x.numel():
        return running_mean + x.sum(), running_var + x.sum()  # unchanged, and x still gets its empty gradient
    var, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0 if fault else 1)
    return 0.9 * running_mean + 0.1 * mean, 0.9 * running_var + 0.1 * var
