"""Attention over [..., length, dim] arrays, and the parts that its serving forms share."""

from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import broadcast_shape, one_of, require
from refops._exact import root_of
from refops._inputs import Arg, Inputs, Params
from refops._numerics import LN2, TEXTBOOK
from refops._op import Point, op
from refops._outputs import Convention, Outputs
from refops.linalg import matmul
from refops.softmaxes import capped, logsumexp, unnormalised, weights_of

Window = tuple[int | None, int | None] | None
WITH_LSE = Outputs(optional=(1,), own_dtype=(1,), any_dtype=(1,))
NO_KEYS = "a fully masked row gives zeros, NaN or the mean of v"
_KEYS = Arg("B G S E", keyed=True, maskable=False)
# Equal and unequal lengths over several blocks of 128, with each usual head size.
_TILES = [
    {"L": 300, "S": 300, "E": 64},
    {"L": 256, "S": 256, "E": 128},
    {"L": 130, "S": 515, "E": 128},
    {"L": 515, "S": 130, "E": 32},
    {"L": 512, "S": 512, "E": 64},
]
_PAST_A_WINDOW = 136  # positions, so that more than a whole tile of keys lies outside it


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _grouped(name: str, x: Array, q: Array) -> Array:
    """Repeat each key or value head for the consecutive query heads that share it."""
    if x.ndim < 3 or q.ndim < 3 or 1 in (x.shape[-3], q.shape[-3]) or x.shape[-3] == q.shape[-3]:
        return x
    divides = x.shape[-3] and q.shape[-3] % x.shape[-3] == 0
    require(divides, f"the {x.shape[-3]} heads of `{name}` must divide the {q.shape[-3]} heads of `q`")
    return jnp.repeat(x, q.shape[-3] // x.shape[-3], -3)


def _reach(window: Window, causal: bool) -> tuple[int | None, int | None]:
    """How far back and ahead a query sees. None is no limit."""
    sides = (None, None) if window is None else window
    valid = isinstance(sides, tuple | list) and len(sides) == 2
    valid = valid and all(n is None or isinstance(n, int) and n >= -1 for n in sides)
    require(valid, f"`window` must be (left, right), each a whole number, or None or -1 for no limit, not {window!r}")
    left, right = (None if n == -1 else n for n in sides)
    return left, 0 if causal else right


def visible(ahead: Any, surplus: Any, causal: bool, window: Window, align: str) -> Any:
    """From how far each key is ahead of each query, and how many more keys there are than queries. NumPy or JAX."""
    one_of("align", align, ("top_left", "bottom_right"))
    left, right = _reach(window, causal)
    ahead = ahead - surplus if align == "bottom_right" else ahead
    keep = ahead.__array_namespace__().ones(ahead.shape, bool)
    keep = keep if left is None else keep & (ahead >= -left)
    return keep if right is None else keep & (ahead <= right)


def attend(
    q: Array, k: Array, v: Array, keep: Array, bias: Array | None, scale: float | None, softcap: float | None
) -> tuple[Array, Array]:
    """The result, and the log-sum-exp of each row of scores."""
    k, v = _grouped("k", k, q), _grouped("v", v, q)
    broadcast_shape(q=q.shape[:-2], k=k.shape[:-2], v=v.shape[:-2])
    scale = 1 / root_of(max(q.shape[-1], 1)) if scale is None else scale

    # Products see finite numbers only, since 0 · NaN would leak through the mask. The rest is put back afterwards.
    raw = lax.stop_gradient(matmul(q * scale, k.mT))
    scores = capped(matmul(_finite(q) * scale, _finite(k).mT) + jnp.where(jnp.isfinite(raw), 0, raw), softcap)
    scores = jnp.where(keep, scores if bias is None else scores + bias, -inf)
    if TEXTBOOK.value:  # flash attention divides last, and its backward pass reads the rounded output
        powers, total = unnormalised(scores, (scores.ndim - 1,))
        mixed = matmul(powers, _finite(v)) / total
    else:
        mixed = matmul(weights_of(scores, axes=(scores.ndim - 1,)), _finite(v))
    rising, falling = (matmul(keep.astype(v.dtype), (jnp.isnan(v) | (v == end)).astype(v.dtype)) for end in (inf, -inf))
    return mixed + (jnp.where(rising > 0, inf, 0) + jnp.where(falling > 0, -inf, 0)), logsumexp(scores, axis=-1)


def past_the_window(params: Params) -> list[int]:
    """A length at which a wide window hides keys, if the usual ones are too short for that."""
    widest = max(n or 0 for n in _reach(params["window"], False))
    return [widest + _PAST_A_WINDOW] if widest > _PAST_A_WINDOW else []


def _kept(xp: Any, queries: int, keys: int, mask: Any, causal: bool, window: Window, align: str) -> Any:
    keep = visible(xp.arange(keys) - xp.arange(queries)[:, None], keys - queries, causal, window, align)
    if mask is None:
        return keep
    return keep & (mask if mask.dtype == bool else mask != -inf)


def _masked_rows(actual: list[Any], q: Any, k: Any, v: Any, mask: Any = None, **params: Any) -> list[Any]:
    keep = _kept(np, q.shape[-2], k.shape[-2], mask, params["causal"], params["window"], params["align"])
    is_empty = np.broadcast_to(~keep.any(-1), actual[0].shape[:-1])
    return [is_empty[..., None], is_empty][: len(actual)]


@op(
    inputs=Inputs(
        {"q": Arg("B H L E", maskable=False), "k": _KEYS, "v": _KEYS, "mask": Arg("B H L S", "mask", additive=True)},
        {"B": 2, "H": 2, "G": 2, "L": 16, "S": 16, "E": 16},
        batch="B",
        along="S",
        others="L H",
        widths="E",
        shared={"G": "H"},
        tiles=lambda params: [*_TILES, *({"L": n, "S": n, "E": 64} for n in past_the_window(params))],
        longest=1031,
        rows=(-2, -1),
        implicit_mask=lambda params: params["causal"] or params["window"],
    ),
    outputs=WITH_LSE,
    variants=[
        {},
        {"causal": True},
        {"scale": 0.5},
        {"window": (2, 1), "softcap": 1.5},
        {"causal": True, "window": (1, None), "align": "bottom_right", "return_lse": True},
    ],
    conventions=[Convention(NO_KEYS, _masked_rows, joint=True)],
    points=[
        Point(([[1]], [[0], [nan]], [[3], [nan]], [[True, False]]), [[3]], ([[0]], [[0], [0]], [[1], [0]])),
        Point(([[1]], [[1]], [[3]], [[False]]), [[0]], ([[0]], [[0]], [[0]])),
        Point(([[nan]], [[1]], [[3]]), [[nan]]),
        Point(
            ([[0]], [[1], [1], [nan]], [[2], [4], [nan]], [[0, 0, -inf]]), ([[3]], [LN2]), None, {"return_lse": True}
        ),
        Point(([[0]], [[0]] * 3, [[nan], [2], [4]]), [[3]], params={"window": (1, 0), "align": "bottom_right"}),
    ],
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    align: str = "top_left",
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(q kᵀ · scale) v, for queries q [..., L, E], keys k [..., S, E] and values v [..., S, D].

    `scale` defaults to 1/√E. k and v may have fewer heads (axis -3) than q, and each then serves consecutive query
    heads. A boolean mask keeps a score where it is True, and a floating mask is added to the scores. A masked key adds
    nothing, even if it holds NaN, and a query with no key left gives zeros. Query i is aligned with key i, or with
    align="bottom_right" the last query is aligned with the last key. `causal` hides the keys after the aligned one.
    `window=(left, right)` hides those more than `left` before it or `right` after it, where None or -1 means no limit.
    `softcap` turns the scores into softcap · tanh(scores / softcap) before any mask. With `return_lse`, the log-sum-exp
    of the scores [..., L] is returned too, in float32 or wider.
    """
    fits = min(q.ndim, k.ndim, v.ndim) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    require(fits, f"`q` {q.shape}, `k` {k.shape} and `v` {v.shape} must be [..., L, E], [..., S, E] and [..., S, D]")
    shape = (*q.shape[:-1], k.shape[-2])
    if mask is not None:
        require(broadcast_shape(mask=mask.shape, scores=shape)[-2:] == shape[-2:], f"`mask` must fit {shape}")
    keep = _kept(jnp, q.shape[-2], k.shape[-2], mask, causal, window, align)
    result, lse = attend(q, k, v, keep, None if mask is None or mask.dtype == bool else mask, scale, softcap)
    return (result, lse) if return_lse else result
