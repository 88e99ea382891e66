"""Matrix products, convolutions and pooling."""

import math

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import refops
from corpus._parts import blocks, manual, with_vjp
from corpus.entry import planted


def _tf32(x):
    """Rounded to 10 fraction bits."""
    bits = (x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF
    return torch.where(x.isfinite(), bits.view(torch.float32), x)


@planted(refops.matmul, "The operands are rounded to TF32 without saying so.")
def matmul_tf32(a, b, *, fault):
    def product(a, b):
        high_a, high_b = _tf32(a), _tf32(b)
        if fault:
            return high_a @ high_b
        return _tf32(a - high_a) @ high_b + high_a @ _tf32(b - high_b) + high_a @ high_b  # three passes give 22 bits

    return manual(lambda a, b: (product(a, b), lambda g: (product(g, b.T), product(a.T, g))), a, b)


@planted(refops.matmul, "Only the backward products run with TF32 operands.", framework="jax")
def matmul_tf32_backward(a, b, *, fault):
    def product(a, b):
        return jnp.matmul(a, b, precision="highest")

    def backward(*arrays):
        g, a, b = (lax.reduce_precision(x, 8, 10) if fault else x for x in arrays)
        return product(g, b.T), product(a.T, g)

    return with_vjp(product, backward, a, b)


@planted(refops.matmul, "The accumulator is rounded to bfloat16 at each step.", framework="jax", dtype="bfloat16")
def matmul_narrow_accumulator(a, b, *, fault):
    def step(total, pair):
        return (total + jnp.outer(*pair)).astype(total.dtype), None

    start = jnp.zeros((a.shape[0], b.shape[1]), a.dtype if fault else jnp.float32)
    return lax.scan(step, start, (a.T.astype(jnp.float32), b.astype(jnp.float32)))[0].astype(a.dtype)


@planted(refops.matmul, "The count of inner tiles is rounded down, which drops a partial last one.", dtype="bfloat16")
def matmul_drops_inner_tail(a, b, *, fault):
    left, right = a.float(), b.float()
    total = left[:, :64] @ right[:64]
    for tile in range(1, len(b) // 64 if fault else -(-len(b) // 64)):
        inner = slice(64 * tile, 64 * tile + 64)
        total = total + left[:, inner] @ right[inner]
    return total.to(a.dtype)


@planted(refops.linear, "Every split of the inner axis adds the bias.", dtype="float16")
def linear_bias_per_split(x, weight, bias, *, fault):
    left, right, offset = x.float(), weight.float().T, bias.float()
    total = left[:, :256] @ right[:256] + offset
    for inner in blocks(len(right), 256)[1:]:
        total = total + left[:, inner] @ right[inner] + (offset if fault else 0)
    return total.to(x.dtype)


@planted(refops.linear, "An empty batch returns early and leaves the gradient buffers as they were.")
def linear_stale_gradient_when_empty(x, weight, bias, *, fault):
    def forward(x, weight, bias):
        def pullback(g):
            if fault and not len(x):
                return torch.zeros_like(x), weight.clone(), bias.clone()  # stand-ins for recycled memory
            return g @ weight, g.T @ x, g.sum(0)

        return torch.addmm(bias, x, weight.T), pullback

    return manual(forward, x, weight, bias)


@planted(refops.cdist, "|a|² + |b|² - 2 a·b cancels for points that are close together.", framework="numpy")
def cdist_by_expansion(a, b, *, fault):
    if fault:
        return np.sqrt(np.maximum((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T, 0))
    return np.sqrt(np.square(a[:, None] - b).sum(-1))


@planted(refops.conv1d, "The input gradient correlates with the filter without reversing it.")
def conv1d_backward_not_flipped(x, w, *, fault):
    def correlate(x, w):
        return torch.einsum("nclk,ock->nol", x.unfold(-1, w.shape[-1], 1), w)

    def forward(x, w):
        size = w.shape[-1]

        def pullback(g):
            dx = correlate(F.pad(g, (size - 1, size - 1)), (w if fault else w.flip(-1)).transpose(0, 1))
            return dx, torch.einsum("nclk,nol->ock", x.unfold(-1, size, 1), g)

        return correlate(x, w), pullback

    return manual(forward, x, w)


@planted(refops.conv2d, "Loads outside the image are clamped, not masked.", framework="jax", params={"padding": 1})
def conv2d_clamped_border(x, w, *, fault):
    x = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), "edge" if fault else "constant")
    return lax.conv(x, w, (1, 1), "VALID", precision="highest")


@planted(
    refops.max_pool1d,
    "The border is padded with zeros, which win over negative windows.",
    dtype="bfloat16",
    params={"kernel": 3, "stride": 2, "padding": 1},
)
def max_pool_padded_with_zero(x, *, fault):
    return F.pad(x.float(), (1, 1), value=0.0 if fault else -math.inf).unfold(-1, 3, 2).amax(-1).to(x.dtype)


@planted(
    refops.max_pool1d,
    "Overlapping windows with the same winner store their gradients where they should add them.",
    params={"kernel": 3, "stride": 1},
)
def max_pool_backward_stores(x, *, fault):
    def forward(x):
        y, offset = x.unfold(-1, 3, 1).max(-1)
        winner = offset + torch.arange(y.shape[-1], device=x.device)
        write = torch.scatter if fault else torch.scatter_add
        return y, lambda g: write(x.new_zeros(x.shape), -1, winner, g)

    return manual(forward, x)


@planted(
    refops.avg_pool2d,
    "Border windows are divided by the full area, though padding is not meant to count.",
    framework="jax",
    params={"kernel": 3, "stride": 1, "padding": 1, "count_include_pad": False},
)
def avg_pool_counts_padding(x, *, fault):
    def window_sums(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 3), (1, 1, 1, 1), "SAME")

    return window_sums(x) / (9 if fault else window_sums(jnp.ones((1, 1, *x.shape[2:]), x.dtype)))
