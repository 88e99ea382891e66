"""Attention as servers run it: over sequences that are packed end to end, and over a cache in pages."""

from math import nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import require
from refops._inputs import REAL, Arg, Inputs, Params
from refops._op import Point, op
from refops._outputs import Convention
from refops._parts import RECIPES, chosen_parts, part_sizes
from refops.attentions import NO_KEYS, WITH_LSE, Window, attend, past_the_window, visible

_INTEGERS = Arg(role="index", dtype="int32")
_SPARE_PAGES = 2  # that no sequence owns


def _require_groups(name: str, groups: int, heads: int) -> None:
    require(groups and heads % groups == 0, f"the {groups} heads of `{name}` must divide the {heads} heads of `q`")


def _places(offsets: Any, count: int) -> tuple[Any, Any]:
    """For each of so many tokens, its sequence and its place in that. One that is in none gets a sequence of -1."""
    xp = offsets.__array_namespace__()
    tokens = xp.arange(count)[:, None]
    is_inside = (tokens >= offsets[:-1]) & (tokens < offsets[1:])
    return (is_inside * xp.arange(1, len(offsets))).sum(1) - 1, (is_inside * (tokens - offsets[:-1])).sum(1)


def _kept(queries: int, keys: int, q_offsets: Any, k_offsets: Any, causal: bool, window: Window, align: str) -> Any:
    """[T, S], in NumPy or JAX."""
    xp, k_offsets = q_offsets.__array_namespace__(), q_offsets if k_offsets is None else k_offsets
    (q_sequences, q_places), (k_sequences, k_places) = _places(q_offsets, queries), _places(k_offsets, keys)
    is_own = q_sequences[:, None] == xp.arange(len(q_offsets) - 1)
    surplus = (is_own * (xp.diff(k_offsets) - xp.diff(q_offsets))).sum(1, keepdims=True)
    together = (q_sequences[:, None] == k_sequences) & (k_sequences >= 0)
    return together & visible(k_places - q_places[:, None], surplus, causal, window, align)


def _packed(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """With as many keys as queries, both are divided alike. The second sequence is the longest by far."""
    shares = rng.uniform(0.1, 1, len(arrays[3]) - 1)
    shares[1:2] = shares.sum()
    return {3 + i: np.cumsum([0, *part_sizes(recipe, len(arrays[i]), shares)]) for i in (0, 1)}


def _without_keys(
    actual: list[Any], q: Any, k: Any, v: Any, q_offsets: Any, k_offsets: Any = None, **params: Any
) -> Any:
    keep = _kept(len(q), len(k), q_offsets, k_offsets, params["causal"], params["window"], params["align"])
    is_empty = ~keep.any(1)
    return [is_empty[:, None, None], is_empty][: len(actual)]


def _packed_tiles(params: Params) -> list[dict[str, int]]:
    usual = [{"T": 600, "S": 600, "E": 64}, {"T": 512, "S": 512, "E": 128}, {"T": 260, "S": 700, "E": 64}]
    return [*usual, *({"T": 2 * n, "S": 2 * n, "E": 32} for n in past_the_window(params))]


@op(
    inputs=Inputs(
        {
            "q": REAL.over("T H E"),
            "k": REAL.over("S G E"),
            "v": REAL.over("S G E"),
            "q_offsets": _INTEGERS.over("B+1"),
            "k_offsets": _INTEGERS.over("B+1"),
        },
        {"T": 32, "S": 32, "H": 2, "G": 2, "E": 16, "B+1": 6},
        along="T S",
        others="H",
        widths="E",
        shared={"G": "H"},
        tiles=_packed_tiles,
        longest=263,
        rows=(0, -1),
        implicit_mask=lambda params: True,
        arrange=_packed,
        recipes=RECIPES,
        whole="T S B+1",
    ),
    outputs=WITH_LSE,
    variants=[{"causal": True}, {}, {"window": (1, 1), "softcap": 1.5, "align": "bottom_right", "return_lse": True}],
    conventions=[Convention(NO_KEYS, _without_keys, joint=True)],
    points=[
        Point(([[[0]]] * 3, [[[0]]] * 3, [[[nan]], [[2]], [[4]]], [0, 1, 1, 3]), [[[nan]], [[3]], [[3]]]),
        Point(([[[0]]] * 2, [[[0]], [[nan]]], [[[5]], [[nan]]], [0, 1, 2], [0, 1, 1]), [[[5]], [[0]]]),
    ],
)
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Array,
    k_offsets: Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    align: str = "top_left",
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`attention` within each of several sequences, which lie end to end in q [T, H, E] and k, v [S, G, E].

    Sequence i runs from offsets[i] up to offsets[i + 1]. Without `k_offsets`, the keys are divided as the queries are.
    A token that is in no sequence is not read, and such a query gives zeros. The log-sum-exp has the shape [H, T].
    """
    fits = q.ndim == k.ndim == v.ndim == 3 and q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2]
    require(fits, f"`q` {q.shape}, `k` {k.shape} and `v` {v.shape} must be [T, H, E], [S, G, E] and [S, G, D]")
    _require_groups("k", k.shape[1], q.shape[1])
    require(q_offsets.ndim == 1 and q_offsets.size, f"`q_offsets` must be [sequences + 1], not {q_offsets.shape}")
    if k_offsets is None:
        require(len(q) == len(k), f"`k_offsets` is needed, since `q` has {len(q)} tokens and `k` has {len(k)}")
    else:
        require(k_offsets.shape == q_offsets.shape, f"`k_offsets` must have the shape of `q_offsets` {q_offsets.shape}")
        k_offsets = k_offsets.astype(int)
    keep = _kept(len(q), len(k), q_offsets.astype(int), k_offsets, causal, window, align)
    result, lse = attend(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), keep, None, scale, softcap)
    return (result.swapaxes(0, 1), lse) if return_lse else result.swapaxes(0, 1)


def _paged(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    """The pages are shuffled. The first sequence ends inside its last page, and the second with its first."""
    (pages, slots), (batch, width) = arrays[1].shape[:2], arrays[3].shape
    lengths = rng.integers(1, width * slots + 1, batch)
    lengths[:2] = [max(width * slots - 3, 1), slots][:batch]
    if "empty" in recipe or "single" in recipe:
        lengths[chosen_parts(batch)] = "empty" not in recipe
    if arrays[0].ndim == 4:  # the queries are among the cached tokens
        lengths = np.where(lengths > 0, lengths.clip(min(arrays[0].shape[1], width * slots)), 0)
    return {3: np.resize(rng.permutation(pages), (batch, width)), 4: lengths}


def _of_no_tokens(
    actual: list[Any], q: Any, k_pages: Any, v_pages: Any, table: Any, lengths: Any, **params: Any
) -> Any:
    result, *lse = actual
    is_empty = (lengths == 0).reshape(-1, *[1] * (result.ndim - 1))
    return [is_empty & (np.isnan(result) | (result == 0)), *(is_empty[..., 0] & ~np.isfinite(y) for y in lse)]


@op(
    inputs=Inputs(
        {
            "q": REAL.over("B H E", "B L H E"),
            "k_pages": REAL.over("P S G E"),
            "v_pages": REAL.over("P S G E"),
            "table": _INTEGERS.over("B T"),
            "lengths": _INTEGERS.over("B"),
        },
        {"B": 4, "H": 2, "G": 2, "E": 16, "P": 14, "S": 16, "T": 3},
        batch="B",
        others="T H",
        widths="E",
        shared={"G": "H"},
        tiles=lambda params: [{"B": 3, "T": 35, "E": 64}, {"B": 2, "T": 16, "E": 128}],
        longest=67,
        fit=lambda sizes, params: {"P": sizes["B"] * sizes["T"] + _SPARE_PAGES},
        has_slots=True,
        arrange=_paged,
        recipes=RECIPES,
        whole="B T P S L",
    ),
    outputs=WITH_LSE,
    variants=[{}, {"window": (2, 0), "softcap": 1.5, "return_lse": True}],
    conventions=[Convention("a sequence without tokens gives zeros or NaN", _of_no_tokens, joint=True)],
    points=[
        Point(([[[1]]], [[[[nan]]], [[[0]]]], [[[[nan]]], [[[7]]]], [[1, 0]], [1]), [[[7]]]),
        Point(([[[1]]], [[[[nan]]]], [[[[nan]]]], [[-1]], [0]), [[[0]]], ([[[0]]], [[[[0]]]], [[[[0]]]])),
        Point(([[[1]]], [[[[0]]]], [[[[7]]]], [[-1]], [1]), [[[nan]]]),
    ],
)
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    table: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Causal `attention` of each sequence's last query, q [B, H, E], or its last few, [B, L, H, E], to a cache.

    The cache k_pages and v_pages [P, S, G, E] has P pages of S slots. Token t of sequence b is in slot t % S of the
    page table[b, t // S]. Sequence b has lengths[b] tokens, and no later slot is read. A token that lies outside the
    table or the cache gives NaN. The log-sum-exp has the shape [B, H] or [B, H, L].
    """
    fits = q.ndim in (3, 4) and k_pages.ndim == v_pages.ndim == 4 and len(k_pages)
    fits = fits and k_pages.shape[:3] == v_pages.shape[:3] and q.shape[-1] == k_pages.shape[-1]
    shapes = f"`q` {q.shape}, `k_pages` {k_pages.shape} and `v_pages` {v_pages.shape}"
    require(fits, f"{shapes} must be [B, H, E], [P, S, G, E] and [P, S, G, D], with at least one page")
    _require_groups("k_pages", k_pages.shape[2], q.shape[-2])
    fits = table.ndim == 2 and lengths.shape == table.shape[:1] == q.shape[:1]
    require(fits, f"`table` {table.shape} must be [B, T] and `lengths` {lengths.shape} [B], with B = {len(q)}")
    queries, table, lengths = q[:, None] if q.ndim == 3 else q, table.astype(int), lengths.astype(int)[:, None]
    tokens = jnp.arange(table.shape[1] * k_pages.shape[1])
    exists = (table >= 0) & (table < len(k_pages)) & (lengths <= len(tokens))

    def cached(pages: Array) -> Array:
        """[B, G, tokens, E]"""
        own = jnp.where(exists[..., None, None, None], pages[jnp.where(exists, table, 0)], nan)
        own = own.reshape(len(q), len(tokens), *pages.shape[2:])
        return jnp.where((tokens < lengths)[..., None, None], own, 0).swapaxes(1, 2)

    count = queries.shape[1]
    keep = visible(tokens - jnp.arange(count)[:, None], (lengths - count)[..., None], True, window, "bottom_right")
    result, lse = attend(queries.swapaxes(1, 2), cached(k_pages), cached(v_pages), keep[:, None], None, scale, softcap)
    result, lse = (result[:, :, 0], lse[:, :, 0]) if q.ndim == 3 else (result.swapaxes(1, 2), lse)
    return (result, lse) if return_lse else result
