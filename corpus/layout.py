"""Strides, tiles, buffers, shapes and dtypes."""

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import refops
from corpus._parts import blocks, load, manual
from corpus.entry import planted


@planted(refops.silu, "The grid size is rounded down, so a partial last block is never written.")
def silu_unwritten_tail(x, *, fault):
    programs = max(len(x) // 256, 1) if fault else -(-len(x) // 256)
    written = min(256 * programs, len(x))
    z = x[:written]
    return F.pad(z * torch.sigmoid(z), (0, len(x) - written))


@planted(refops.softmax, "The row stride is passed in, but columns are assumed to be adjacent.")
def softmax_assumes_unit_stride(x, *, fault):
    def forward(x):
        y = load(x, (x.stride(0), 1) if fault else x.stride()).softmax(-1)
        return y, lambda g: y * (g - (g * y).sum(-1, keepdim=True))

    return manual(forward, x)


@planted(refops.rms_norm, "The backward reads the cotangent as if it were dense.", dtype="bfloat16")
def rms_norm_assumes_dense_cotangent(x, weight, *, fault):
    def forward(x, weight):
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
        unit = x.float() * scale

        def pullback(g):
            g = load(g if fault else g.contiguous(), (g.shape[-1], 1)).float()
            scaled = g * weight.float()
            return (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * scale, (g * unit).sum(0)

        return (unit * weight.float()).to(x.dtype), pullback

    return manual(forward, x, weight)


@planted(refops.multiply, "Any stride up to 1 passes for dense, so a broadcast operand is read past its one element.")
def multiply_misreads_broadcast(x, y, *, fault):
    def read(x):
        dense = x.stride(0) <= 1 if fault else x.stride(0) == 1
        if dense and x.stride(0) == 0:
            return F.pad(x[:1], (0, max(len(x) - 1, 0)))  # zeros stand in for the neighbouring memory
        return x.contiguous()

    return manual(lambda x, y: (read(x) * read(y), lambda g: (read(g) * read(y), read(g) * read(x))), x, y)


@planted(refops.log_softmax, "The maximum is subtracted in place, in the caller's array.", framework="numpy")
@np.errstate(all="ignore")
def log_softmax_shifts_input(x, *, fault):
    z = np.require(x, requirements="CW") if fault else x.copy()
    z -= z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


@planted(refops.softmax, "The wrapper infers the row length with -1, which an empty batch leaves undetermined.")
def softmax_crashes_when_empty(x, *, fault):
    return x.reshape(len(x), -1 if fault else x.shape[-1]).softmax(-1)


@planted(refops.sum, "The grid is capped at 2048 rows with no loop over the rest.", params={"axis": -1})
def sum_grid_capped(x, *, fault):
    y = x[:2048].sum(-1)
    for rows in [] if fault else blocks(len(x), 2048)[1:]:
        y = torch.cat([y, x[rows].sum(-1)])
    return F.pad(y, (0, len(x) - len(y)))


@planted(refops.softsign, "Offsets are 16 bits wide and wrap around after 65,536 elements.", dtype="float16")
def softsign_offsets_wrap(x, *, fault):
    offsets = torch.arange(len(x), device=x.device)
    z = x.float()[offsets & 0xFFFF if fault else offsets]
    return (z / (1 + z.abs())).to(x.dtype)


@planted(refops.mish, "The result is stored as float16, whatever the input's type.", dtype="bfloat16")
def mish_returns_float16(x, *, fault):
    z = x.float()
    y = z * torch.tanh(F.softplus(z))
    return y.to(torch.float16 if fault else x.dtype)


@planted(refops.mean, "A bare squeeze also removes a batch axis of size 1.", framework="jax", params={"axis": -1})
def mean_squeezes_batch(x, *, fault):
    return x.mean(-1, keepdims=True).squeeze(None if fault else -1)


@planted(
    refops.sum,
    "dynamic_slice moves a partial last tile back inside the row, so the overlap is counted twice.",
    framework="jax",
    params={"axis": -1},
)
def sum_last_tile_overlaps(x, *, fault):
    if x.shape[-1] <= 128:
        return x.sum(-1)
    tiles = -(-x.shape[-1] // 128)
    x = x if fault else jnp.pad(x, ((0, 0), (0, -x.shape[-1] % 128)))

    def step(tile, lanes):
        return lanes + lax.dynamic_slice_in_dim(x, 128 * tile, 128, 1)

    return lax.fori_loop(0, tiles, step, jnp.zeros((len(x), 128), x.dtype)).sum(-1)
