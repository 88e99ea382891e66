"""Selection, ordering and rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import blocks, manual
from corpus.entry import planted


@planted(refops.maximum, "At a tie both operands receive the whole cotangent.")
def maximum_tie_counted_twice(x, y, *, fault):
    def forward(x, y):
        second = y >= x if fault else y > x
        return torch.maximum(x, y), lambda g: (g * (x >= y), g * second)

    return manual(forward, x, y)


@planted(refops.minimum, "A bare comparison passes on a NaN in the second operand only.", framework="jax")
def minimum_drops_first_nan(x, y, *, fault):
    return jnp.where(x < y if fault else (x < y) | jnp.isnan(x), x, y)


@planted(
    refops.clip,
    "The backward tests the clipped output against the bounds, so nothing is ever outside them.",
    dtype="bfloat16",
    params={"min": -0.5, "max": 2.0},
)
def clip_masks_by_output(x, *, fault):
    def forward(x):
        y = x.clamp(-0.5, 2.0)
        tested = y if fault else x
        return y, lambda g: torch.where((tested >= -0.5) & (tested <= 2.0), g, 0)

    return manual(forward, x)


@planted(refops.abs, "The slope is x / |x|, which is 0 / 0 at the kink.", framework="jax", dtype="float16")
def abs_nan_slope(x, *, fault):
    def slope(x):
        return x / jnp.abs(x) if fault else jnp.where(x < 0, -1, 1).astype(x.dtype)

    magnitude = jax.custom_jvp(lambda x: jnp.abs(x))
    magnitude.defjvps(lambda tangent, y, x: tangent * slope(x))
    return magnitude(x)


@planted(refops.round, "floor(x + 1/2) sends -1.5 to -1, which is neither even nor away from zero.", framework="numpy")
@np.errstate(all="ignore")
def round_half_up(x, *, fault):
    if fault:
        return np.floor(x + 0.5)
    shift = np.float32(2**23)  # at this size the spacing of float32 is 1
    return np.where(np.abs(x) < shift, np.copysign(np.abs(x) + shift - shift, x), x)


@planted(refops.floor, "Every negative number is stepped down after truncation, the whole ones too.")
def floor_negative_integers(x, *, fault):
    whole = x.trunc()
    return torch.where(x < 0 if fault else x < whole, whole - 1, whole)


@planted(refops.remainder, "The sign fix-up also moves an exact zero, to the divisor.", framework="numpy")
@np.errstate(all="ignore")
def remainder_of_multiples(x, y, *, fault):
    r = np.fmod(x, y)
    opposed = (r < 0) != (y < 0)
    return np.where(opposed if fault else opposed & (r != 0), r + y, r)


@planted(refops.sort, "The backward applies the sorting permutation where its inverse is due.")
def sort_backward_gathers(x, *, fault):
    def forward(x):
        y, order = x.sort(dim=-1, stable=True)
        return y, lambda g: g.gather(-1, order if fault else order.argsort(-1))

    return manual(forward, x)


@planted(refops.argmax, "The winner's position is relative to its block.", framework="numpy", params={"axis": -1})
def argmax_local_index(x, *, fault):
    best, position = np.full(len(x), -np.inf, x.dtype), np.zeros(len(x), np.int64)
    for block in blocks(x.shape[-1], 256):
        top = x[:, block].max(-1)
        wins = ~(top <= best) & ~np.isnan(best)  # the first NaN wins for good
        position = np.where(wins, x[:, block].argmax(-1) + (0 if fault else block.start), position)
        best = np.where(wins, top, best)
    return position
