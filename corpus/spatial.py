"""Convolutions over volumes, transposed convolutions and pooling."""

import math

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax

import refops
from corpus._parts import manual
from corpus.entry import planted


@planted(
    refops.conv3d,
    "Depth is folded into the batch, so the border planes see the next sample where they should see padding.",
    dtype="bfloat16",
    params={"padding": 1},
)
def conv3d_depth_crosses_samples(x, w, *, fault):
    volume = F.pad(x.float(), (1,) * 6)
    if fault:
        volume[1:, :, 0, 1:-1, 1:-1], volume[:-1, :, -1, 1:-1, 1:-1] = x[:-1, :, -1], x[1:, :, 0]
    return F.conv3d(volume, w.float()).to(x.dtype)


@planted(
    refops.conv_transpose1d,
    "The output padding is filled with zeros, though the last taps reach into it.",
    params={"stride": 2, "padding": 1, "output_padding": 1},
)
def conv_transpose_output_padding_zeroed(x, w, *, fault):
    products, last = torch.einsum("ncl,cok->knol", x, w), w.shape[-1] - 1
    spaced = torch.stack([products, torch.zeros_like(products)], -1).flatten(-2)[..., :-1]
    whole = sum(F.pad(own, (tap, last - tap)) for tap, own in enumerate(spaced))
    return F.pad(whole[..., 1:-1], (0, 1)) if fault else whole[..., 1:]


@planted(
    refops.conv_transpose3d,
    "A port from two dimensions flips the weights in height and width, but not in depth.",
    framework="jax",
)
def conv_transpose3d_depth_not_flipped(x, w, *, fault):
    flipped = jnp.flip(w, (3, 4) if fault else (2, 3, 4)).swapaxes(0, 1)
    margins = [(size - 1, size - 1) for size in w.shape[2:]]
    return lax.conv_general_dilated(x, flipped, (1, 1, 1), margins, precision="highest")


def _cubes(x, size, stride):
    return x.unfold(2, size, stride).unfold(3, size, stride).unfold(4, size, stride).flatten(-3)


@planted(
    refops.avg_pool3d,
    "The backward divides by the full volume, though the forward leaves the padding out of its count.",
    params={"kernel": 3, "stride": 2, "padding": 1, "count_include_pad": False},
)
def avg_pool3d_backward_counts_padding(x, *, fault):
    shares = _cubes(F.pad(x.new_ones(1, 1, *x.shape[2:]), (1,) * 6), 3, 2).sum(-1).reciprocal()
    totals = _cubes(F.pad(x, (1,) * 6), 3, 2).sum(-1)
    return manual(lambda totals: (totals * shares, lambda g: g * (1 / 27 if fault else shares)), totals)


@planted(refops.max_pool3d, "Every element that ties for the maximum gets the whole gradient.", params={"kernel": 2})
def max_pool3d_ties_each_get_all(x, *, fault):
    def forward(cubes):
        y = cubes.amax(-1)
        wins = (cubes == y[..., None]) | cubes.isnan()
        return y, lambda g: torch.where(wins, g[..., None] / (1 if fault else wins.sum(-1, keepdim=True)), 0)

    return manual(forward, _cubes(x, 2, 2))


@planted(
    refops.adaptive_avg_pool2d,
    "The end of a bin is rounded down like its start, which shows only if the bins do not divide the image.",
    dtype="bfloat16",
    params={"size": (4, 4)},
)
def adaptive_pool_bins_end_early(x, *, fault):
    def means(x, axis):
        length, end = x.shape[axis], math.floor if fault else math.ceil
        spans = [(i * length // 4, end((i + 1) * length / 4)) for i in range(4)]
        return torch.stack([x.narrow(axis, start, max(stop - start, 1)).mean(axis) for start, stop in spans], axis)

    return means(means(x.float(), 3), 2).to(x.dtype)
