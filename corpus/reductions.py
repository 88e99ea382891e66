"""Reductions and scans along the last axis."""

import math

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import refops
from corpus._parts import blocks, centred, manual, padded, with_vjp
from corpus.entry import planted

ROWS = {"axis": -1}


@planted(refops.sum, "Each lane keeps its running sum in bfloat16, where it stalls.", dtype="bfloat16", params=ROWS)
def sum_narrow_accumulator(x, *, fault):
    def forward(x):
        tiles = padded(x, 64)
        lanes = x.new_zeros(len(x), 64, dtype=x.dtype if fault else torch.float32)
        for block in blocks(tiles.shape[-1], 64):
            lanes += tiles[:, block]
        return lanes.float().sum(-1).to(x.dtype), lambda g: g[:, None].expand(x.shape)

    return manual(forward, x)


@planted(
    refops.mean,
    "The total is stored as float16 before the division, and overflows though the mean would not.",
    framework="jax",
    dtype="float16",
    params=ROWS,
)
def mean_total_overflows(x, *, fault):
    total = x.astype(jnp.float32).sum(-1)
    total = total.astype(x.dtype).astype(jnp.float32) if fault else total
    return (total / x.shape[-1]).astype(x.dtype)


@planted(refops.mean, "The divisor is the padded length of the row.", params=ROWS)
def mean_counts_padding(x, *, fault):
    tiles = padded(x, 64)
    return tiles.unflatten(-1, (tiles.shape[-1] // 64, 64)).sum(-1).sum(-1) / (tiles if fault else x).shape[-1]


@planted(refops.max, "A partial block is padded with zeros, which beat a row of negative numbers.", params=ROWS)
def max_padded_with_zero(x, *, fault):
    return padded(x, 64, 0.0 if fault else -math.inf).max(-1).values


@planted(refops.max, "Every tied maximum receives the whole cotangent.", framework="jax", params=ROWS)
def max_ties_not_shared(x, *, fault):
    def backward(g, x):
        winners = (x == x.max(-1, keepdims=True)).astype(x.dtype)
        return (g[:, None] * winners / (1 if fault else winners.sum(-1, keepdims=True)),)

    def forward(x):
        return jnp.where(jnp.isnan(x).any(-1), jnp.nan, x.max(-1))  # XLA's CPU reduction can drop a NaN

    return with_vjp(forward, backward, x)


@planted(refops.var, "Merging block statistics omits the spread between the block means.", params=ROWS)
def var_merge_lacks_cross_term(x, *, fault):
    def forward(x):
        shifted = x - x[:, :1]  # keeps the block means small under a large mean
        mean, squares = x.new_zeros(len(x)), x.new_zeros(len(x))
        for block in blocks(x.shape[-1], 256):
            tile = shifted[:, block]
            delta, share = tile.mean(-1) - mean, tile.shape[-1] / block.stop
            between = 0 if fault else delta * delta * block.start * share
            mean, squares = mean + delta * share, squares + centred(tile).square().sum(-1) + between
        return squares / x.shape[-1], lambda g: g[:, None] * centred(x) * (2 / x.shape[-1])

    return manual(forward, x)


@planted(refops.var, "E[x²] - E[x]² cancels under a large mean, in double precision too.", dtype="float64", params=ROWS)
def var_one_pass(x, *, fault):
    return x.square().mean(-1) - x.mean(-1).square() if fault else centred(x).square().mean(-1)


@planted(refops.std, "Bessel's correction is ignored.", framework="numpy", params={"axis": -1, "correction": 1})
@np.errstate(all="ignore")
def std_biased(x, *, fault):
    deviations = centred(np.ascontiguousarray(x))  # NumPy sums pairwise only along a dense axis
    return np.sqrt(np.square(deviations).sum(-1) / (x.shape[-1] - (0 if fault else 1)))


@planted(refops.std, "Autodiff of the root gives 0 · inf on a constant row.", framework="jax", params=ROWS)
def std_nan_on_constant_row(x, *, fault):
    variance = jnp.square(centred(x - x[:, :1])).mean(-1)  # the shift makes a constant row exactly zero
    flat = variance == 0
    return jnp.sqrt(variance) if fault else jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, variance)))


@planted(refops.prod, "The backward divides the product by each factor, zeros included.", params=ROWS)
def prod_backward_divides(x, *, fault):
    def before(x):
        return F.pad(x, (1, 0), value=1.0).cumprod(-1)[:, :-1]

    def forward(x):
        y = x.prod(-1)
        others = y[:, None] / x if fault else before(x) * before(x.flip(-1)).flip(-1)
        return y, lambda g: g[:, None] * others

    return manual(forward, x)


@planted(refops.cumsum, "The carry holds the previous block's total only, so the third block starts wrong.")
def cumsum_short_carry(x, *, fault):
    y, carry = x.clone(), 0
    for block in blocks(x.shape[-1], 128):
        local = x[:, block].cumsum(-1)
        y[:, block] = local + carry
        carry = local[:, -1:] + (0 if fault else carry)
    return y


@planted(refops.cumsum, "The backward scans from the left, like the forward.", framework="jax", dtype="bfloat16")
def cumsum_backward_not_reversed(x, *, fault):
    def scan(x):
        return jnp.cumsum(x.astype(jnp.float32), -1).astype(x.dtype)

    return with_vjp(scan, lambda g, x: (scan(g) if fault else scan(g[:, ::-1])[:, ::-1],), x)


@planted(refops.vector_norm, "Elements are squared in float16 and widened afterwards.", dtype="float16", params=ROWS)
def norm_squares_before_widening(x, *, fault):
    def forward(x):
        norm = (x.square().float() if fault else x.float().square()).sum(-1).sqrt()
        return norm.to(x.dtype), lambda g: x.float() * (g.float() / torch.where(norm == 0, 1, norm))[:, None]

    return manual(forward, x)
