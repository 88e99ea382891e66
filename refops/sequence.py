"""Attention and rotary position embedding, over [..., length, dim] arrays."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import broadcast_shape, require
from refops._inputs import MASK, REAL, Arg, Inputs
from refops._numerics import TEXTBOOK
from refops._op import Convention, Point, op
from refops.linalg import matmul
from refops.softmaxes import unnormalised, weights_of

_KEYS = Arg("B G S E", keyed=True)
# Equal and unequal lengths over several blocks of 128, with each usual head size.
_TILES = [
    {"L": 300, "S": 300, "E": 64},
    {"L": 256, "S": 256, "E": 128},
    {"L": 130, "S": 515, "E": 128},
    {"L": 515, "S": 130, "E": 32},
    {"L": 512, "S": 512, "E": 64},
]


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _grouped(name: str, x: Array, q: Array) -> Array:
    """Repeat each key or value head for the consecutive query heads that share it."""
    if x.ndim < 3 or q.ndim < 3 or 1 in (x.shape[-3], q.shape[-3]) or x.shape[-3] == q.shape[-3]:
        return x
    divides = x.shape[-3] and q.shape[-3] % x.shape[-3] == 0
    require(divides, f"the {x.shape[-3]} heads of `{name}` must divide the {q.shape[-3]} heads of `q`")
    return jnp.repeat(x, q.shape[-3] // x.shape[-3], -3)


def _masked_rows(actual: Any, q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool, scale: Any) -> Any:
    keep = np.ones((q.shape[-2], k.shape[-2]), bool)
    keep = (np.tril(keep) if causal else keep) & (True if mask is None else mask)
    return np.broadcast_to(~keep.any(-1, keepdims=True), actual.shape)


@op(
    inputs=Inputs(
        {"q": REAL.over("B H L E"), "k": _KEYS, "v": _KEYS, "mask": MASK.over("B H L S")},
        {"B": 2, "H": 2, "G": 2, "L": 16, "S": 16, "E": 16},
        batch="B",
        along="S",
        others="L H",
        widths="E",
        shared={"G": "H"},
        tiles=_TILES,
        longest=1031,
        rows=(-2, -1),
        implicit_mask="causal",
    ),
    variants=[{}, {"causal": True}, {"scale": 0.5}],
    convention=Convention("a fully masked row gives zeros, NaN or the mean of v", _masked_rows),
    points=[
        Point(([[1]], [[0], [nan]], [[3], [nan]], [[True, False]]), [[3]], ([[0]], [[0], [0]], [[1], [0]])),
        Point(([[1]], [[1]], [[3]], [[False]]), [[0]], ([[0]], [[0]], [[0]])),
        Point(([[nan]], [[1]], [[3]]), [[nan]]),
    ],
)
def attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, *, causal: bool = False, scale: float | None = None
) -> Array:
    """softmax(q kᵀ · scale) v, where True keeps and `causal` is top-left. A fully masked row gives zeros.

    `scale` defaults to 1/√dim. k and v may have fewer heads (axis -3) than q. Masked keys add nothing, even NaN ones.
    """
    fits = min(q.ndim, k.ndim, v.ndim) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    require(fits, f"`q` {q.shape}, `k` {k.shape} and `v` {v.shape} must be [..., L, E], [..., S, E] and [..., S, D]")
    k, v = _grouped("k", k, q), _grouped("v", v, q)
    leading = broadcast_shape(q=q.shape[:-2], k=k.shape[:-2], v=v.shape[:-2])
    keep = jnp.ones((q.shape[-2], k.shape[-2]), bool)
    keep = jnp.tril(keep) if causal else keep
    if mask is not None:
        shape = (*leading, *keep.shape)
        require(broadcast_shape(mask=mask.shape, scores=shape)[-2:] == keep.shape, f"`mask` must fit {shape}")
        keep = keep & mask
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale

    # Products see finite numbers only, since 0 · NaN would leak through the mask. The rest is put back afterwards.
    raw = lax.stop_gradient(matmul(q * scale, k.mT))
    scores = matmul(_finite(q) * scale, _finite(k).mT) + jnp.where(jnp.isfinite(raw), 0, raw)
    scores = jnp.where(keep, scores, -inf)
    if TEXTBOOK.value:  # flash attention divides last, and its backward pass reads the rounded output
        powers, total = unnormalised(scores, (scores.ndim - 1,))
        mixed = matmul(powers, _finite(v)) / total
    else:
        mixed = matmul(weights_of(scores, axes=(scores.ndim - 1,)), _finite(v))
    rising, falling = (matmul(keep.astype(v.dtype), (jnp.isnan(v) | (v == end)).astype(v.dtype)) for end in (inf, -inf))
    return mixed + (jnp.where(rising > 0, inf, 0) + jnp.where(falling > 0, -inf, 0))


@op(
    inputs=Inputs(
        {"x": REAL.over("B H L E")},
        {"B": 2, "H": 2, "L": 16, "E": 16},
        batch="B",
        along="L",
        others="H",
        widths="E",
        tiles=[{"L": 300, "E": 64}, {"L": 512, "E": 128}],
        longest=4099,
    ),
    variants=[{}, {"interleaved": True, "offset": 5, "base": 500.0}],
    points=[Point([[1, 2], [1, 0]], [[1, 2], [math.cos(1), math.sin(1)]])],
)
def rope(x: Array, *, base: float = 10000.0, interleaved: bool = False, offset: int = 0) -> Array:
    """Pair i at position p, turned by (p + offset) · base^(-2i/dim). It joins halves, or neighbours if interleaved."""
    require(x.ndim >= 2 and x.shape[-1] % 2 == 0, f"`x` must be [..., length, dim] with an even dim, not {x.shape}")
    require(base > 0, f"`base` must be positive, not {base}")
    length, dim = x.shape[-2:]
    rates = jnp.asarray(base ** (-np.arange(0, dim, 2) / max(dim, 1)), x.dtype)
    angles = (jnp.arange(length, dtype=x.dtype) + offset)[:, None] * rates
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    turned = [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)]
    return jnp.stack(turned, -1 if interleaved else -2).reshape(x.shape)
