"""Softmax and its logarithms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import blocks, manual, padded
from corpus.entry import planted


def _online(x, *, rescale=True, guard=True):
    """The row maximum and the sum of exponentials relative to it, in one pass over blocks."""
    top, total = x.new_full((len(x), 1), -math.inf), x.new_zeros(len(x), 1)
    for block in blocks(x.shape[-1], 64):
        new = torch.maximum(top, x[:, block].amax(-1, keepdim=True))
        shift = torch.where(new == -math.inf, 0, new) if guard else new
        total = total * (top - shift).exp() if rescale else total
        top, total = new, total + (x[:, block] - shift).exp().sum(-1, keepdim=True)
    return top, total


@planted(refops.softmax, "The maximum is not subtracted, so the exponentials overflow.", framework="jax")
def softmax_unshifted(x, *, fault):
    e = jnp.exp(x if fault else x - jax.lax.stop_gradient(x.max(-1, keepdims=True)))
    return e / e.sum(-1, keepdims=True)


@planted(refops.softmax, "The maximum starts at 0, so a very negative row underflows to 0 / 0.", framework="numpy")
@np.errstate(all="ignore")
def softmax_maximum_starts_at_zero(x, *, fault):
    e = np.exp2((x - x.max(-1, keepdims=True, initial=0 if fault else -np.inf)) * math.log2(math.e))
    return e / e.cumsum(-1)[:, -1:]


@planted(
    refops.logsumexp, "The running sum is not rescaled when a later block raises the maximum.", params={"axis": -1}
)
def logsumexp_lacks_rescale(x, *, fault):
    def forward(x):
        top, total = _online(x, rescale=not fault)
        weights = torch.where(top == -math.inf, 0, (x - top).exp() / total)
        return (top + total.log())[:, 0], lambda g: g[:, None] * weights

    return manual(forward, x)


@planted(refops.softmax, "A fully masked first block leaves the running maximum at -inf, and -inf + inf is NaN.")
def softmax_leading_masked_block(x, *, fault):
    def forward(x):
        top, total = _online(x, guard=not fault)
        y = (x - top).exp() * total.reciprocal()
        return y, lambda g: y * (g - (g * y).sum(-1, keepdim=True))

    return manual(forward, x)


@planted(refops.softmax, "Lanes past the end load 0, not -inf, and take a share of the mass.", dtype="bfloat16")
def softmax_padded_with_zero(x, *, fault):
    z = padded(x.float(), 64, 0.0 if fault else -math.inf)
    e = torch.exp2((z - z.detach().amax(-1, keepdim=True)) * math.log2(math.e))
    return (e / e.sum(-1, keepdim=True))[:, : x.shape[-1]].to(x.dtype)


@planted(refops.softmax, "The backward takes its row sum within each block of 1024 columns.")
def softmax_backward_sums_per_block(x, *, fault):
    def forward(x):
        y = x.softmax(-1)

        def pullback(g):
            products, dx = g * y, torch.empty_like(y)
            for block in blocks(x.shape[-1], 1024):
                dot = (products[:, block] if fault else products).sum(-1, keepdim=True)
                dx[:, block] = products[:, block] - y[:, block] * dot
            return dx

        return y, pullback

    return manual(forward, x)


@planted(refops.log_softmax, "The logarithm is taken of probabilities that have underflowed to zero.")
def log_softmax_underflows(x, *, fault):
    shifted = x - x.detach().amax(-1, keepdim=True)
    total = shifted.exp().sum(-1, keepdim=True)
    masked = x == -math.inf
    y = torch.where(masked, 1, shifted.exp() / total).log() if fault else shifted - total.log()
    return torch.where(masked, shifted.detach() - total.detach(), y)  # a masked element adds nothing to the gradient


@planted(refops.log_softmax, "The backward weights the cotangent's row sum as softmax's would.", dtype="bfloat16")
def log_softmax_wrong_row_sum(x, *, fault):
    def forward(x):
        y = x.float().log_softmax(-1)
        p = y.exp()

        def pullback(g):
            g = torch.where(x == -math.inf, 0, g.float())
            return g - p * (g * p if fault else g).sum(-1, keepdim=True)

        return y.to(x.dtype), pullback

    return manual(forward, x)


@planted(
    refops.logsumexp,
    "The derivative rule holds the normaliser fixed, so the Hessian lacks its rank-one term.",
    framework="jax",
    params={"axis": -1},
    order=2,
)
def logsumexp_frozen_normaliser(x, *, fault):
    def terms(x):
        top = jax.lax.stop_gradient(x.max(-1, keepdims=True))
        top = jnp.where(top == -jnp.inf, 0, top)
        e = jnp.exp(x - top)
        return top, e, e.sum(-1, keepdims=True)

    @jax.custom_jvp
    def reduce(x):
        top, _, total = terms(x)
        return (top + jnp.log(total))[:, 0]

    def tangent(dx, y, x):
        _, e, total = terms(x)
        total = jax.lax.stop_gradient(total) if fault else total
        return (dx * (e / jnp.where(total == 0, 1, total))).sum(-1)

    reduce.defjvps(tangent)
    return reduce(x)
