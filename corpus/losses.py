"""Losses."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import refops
from corpus._parts import manual
from corpus.entry import planted

IGNORED = -100


def _rows(logits, labels):
    """Each row's loss, softmax minus one-hot, and whether the row counts, in float32."""
    kept = labels != IGNORED
    chosen = labels[:, None] == torch.arange(logits.shape[-1], device=labels.device)
    log_p = torch.where(kept[:, None], logits.float(), 0).log_softmax(-1)
    return -torch.where(chosen, log_p, 0).sum(-1), log_p.exp() - chosen.float(), kept


@planted(refops.cross_entropy, "The mean divides by all rows, ignored ones included.", params={"reduction": "mean"})
def cross_entropy_counts_ignored(logits, labels, *, fault):
    losses, _, kept = _rows(logits, labels)
    return losses.sum() / (max(len(labels), 1) if fault else kept.sum().clamp(min=1))


@planted(refops.cross_entropy, "Ignored rows have no loss but still get a softmax gradient.", dtype="bfloat16")
def cross_entropy_trains_on_ignored(logits, labels, *, fault):
    def forward(logits, labels):
        losses, slope, kept = _rows(logits, labels)
        slope = slope if fault else torch.where(kept[:, None], slope, 0)
        return losses.to(logits.dtype), lambda g: (g.float()[:, None] * slope, None)

    return manual(forward, logits, labels)


@planted(refops.cross_entropy, "The forward stores the gradient over the caller's logits.")
def cross_entropy_overwrites_logits(logits, labels, *, fault):
    def forward(logits, labels):
        losses, slope, kept = _rows(logits, labels)
        buffer = logits.contiguous().data if fault else torch.empty_like(slope)
        buffer.copy_(slope * kept[:, None])
        return losses, lambda g: (g[:, None] * buffer, None)

    return manual(forward, logits, labels)


@planted(
    refops.cross_entropy,
    "Softmax minus one-hot is saved as a constant, so the Hessian is zero.",
    framework="jax",
    order=2,
)
def cross_entropy_zero_hessian(logits, labels, *, fault):
    def rows(logits, labels):
        kept, chosen = (labels != IGNORED)[:, None], labels[:, None] == jnp.arange(logits.shape[-1])
        log_p = jax.nn.log_softmax(jnp.where(kept, logits, 0))
        return -jnp.where(chosen, log_p, 0).sum(-1), jnp.where(kept, jnp.exp(log_p) - chosen, 0)

    def tangent(d_logits, y, logits, labels):
        slope = rows(logits, labels)[1]
        return (d_logits * (jax.lax.stop_gradient(slope) if fault else slope)).sum(-1)

    loss = jax.custom_jvp(lambda logits, labels: rows(logits, labels)[0])
    loss.defjvps(tangent, None)
    return loss(logits, labels)


@planted(
    refops.cross_entropy,
    "The smoothing mass goes to the wrong classes only, not to all of them.",
    framework="jax",
    params={"label_smoothing": 0.1},
)
def cross_entropy_smooths_other_classes(logits, labels, *, fault):
    kept, classes = labels != IGNORED, logits.shape[-1]
    chosen = labels[:, None] == jnp.arange(classes)
    target = jnp.where(chosen, 0.9, 0.1 / max(classes - 1, 1)) if fault else 0.9 * chosen + 0.1 / classes
    log_p = jax.nn.log_softmax(jnp.where(kept[:, None], logits, 0))
    return jnp.where(kept, -(target.astype(logits.dtype) * log_p).sum(-1), 0)


@planted(
    refops.binary_cross_entropy_with_logits,
    "The slopes that autodiff picks for max and abs at a zero logit do not add up to the true one.",
    framework="jax",
)
def logistic_loss_false_kink(logits, targets, *, fault):
    magnitude = jnp.abs(logits) if fault else jnp.maximum(logits, -logits)  # the latter has slope 0 at the tie
    return jnp.maximum(logits, 0) - logits * targets + jnp.log1p(jnp.exp(-magnitude))


@planted(refops.binary_cross_entropy_with_logits, "The loss goes through clamped probabilities, so it stops at 16.")
def logistic_loss_saturates(logits, targets, *, fault):
    if fault:
        p = logits.sigmoid().clamp(1e-7, 1 - 1e-7)
        return -targets * p.log() - (1 - targets) * (-p).log1p()
    return -targets * F.logsigmoid(logits) - (1 - targets) * F.logsigmoid(-logits)


@planted(
    refops.mse_loss,
    "The backward of the mean does not multiply by the incoming cotangent.",
    dtype="bfloat16",
    params={"reduction": "mean"},
)
def mse_ignores_cotangent(predictions, targets, *, fault):
    def forward(predictions, targets):
        error = predictions.float() - targets.float()

        def pullback(g):
            grad = 2 * error / error.numel() * (1 if fault else g.float())
            return grad, -grad

        return error.square().mean().to(predictions.dtype), pullback

    return manual(forward, predictions, targets)


@planted(refops.huber_loss, "It is the smooth L1 loss, which agrees only if delta is 1.", params={"delta": 0.5})
def huber_is_smooth_l1(predictions, targets, *, fault):
    error = (predictions - targets).abs()
    inner = error.clamp(max=0.5)
    return inner * (error - 0.5 * inner) / (0.5 if fault else 1)


@planted(refops.kl_div, "A zero target gives 0 · ln 0.", framework="numpy")
@np.errstate(all="ignore")
def kl_div_zero_target(log_probabilities, targets, *, fault):
    return targets * (np.log(targets if fault else np.where(targets == 0, 1, targets)) - log_probabilities)


@planted(refops.sigmoid_focal_loss, "The focusing factor is treated as a fixed weight in the backward.")
def focal_loss_detached_factor(logits, targets, *, fault):
    loss = -targets * F.logsigmoid(logits) - (1 - targets) * F.logsigmoid(-logits)
    miss = targets * torch.sigmoid(-logits) + (1 - targets) * torch.sigmoid(logits)
    return (0.75 - 0.5 * targets) * (miss.detach() if fault else miss).square() * loss
