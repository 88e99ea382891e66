"""A mixture of experts: choosing them, and multiplying each one's rows by its own matrix."""

import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import one_of, require
from refops._inputs import REAL, WEIGHT, Arg, Inputs, Params
from refops._op import Point, op
from refops._outputs import Convention, Outputs
from refops._parts import RECIPES, part_sizes
from refops.activations import log_sigmoid, sigmoid
from refops.linalg import matmul
from refops.softmaxes import softmax

_ROUNDINGS = 2  # two scores that are so many roundings apart may come out equal, or change places
_LEAST_SCORE = 2.0**-126  # below it, a device that flushes subnormals has only zeros to choose from


def _in_groups(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    return {2: part_sizes(recipe, len(arrays[0]), rng.exponential(size=len(arrays[1])))}


def _in_no_group(actual: Any, x: Any, w: Any, sizes: Any) -> Any:
    return (np.arange(len(x)) >= sizes.sum())[:, None]


@op(
    inputs=Inputs(
        {"x": REAL.over("M K"), "w": WEIGHT.over("G K N"), "sizes": Arg("G", "index", dtype="int32")},
        {"M": 32, "K": 32, "N": 16, "G": 5},
        batch="M",
        along="K",
        others="N G",
        tiles=lambda params: [{"M": 700, "K": 136, "N": 136, "G": 5}, {"M": 1024, "K": 128, "N": 128, "G": 4}],
        longest=1031,
        arrange=_in_groups,
        recipes=RECIPES,
        whole="M G",
    ),
    conventions=[Convention("the rows after the last group are zeros, or are not written", _in_no_group)],
    points=[
        Point(([[1], [2]], [[[3]], [[nan]], [[5]]], [1, 0, 1]), [[3], [10]], ([[3], [5]], [[[1]], [[0]], [[2]]])),
        Point(([[1], [nan]], [[[3]]], [1]), [[3], [0]], ([[3], [0]], [[[1]]])),
    ],
)
def grouped_matmul(x: Array, w: Array, sizes: Array) -> Array:
    """The first sizes[0] rows of x [M, K] times w[0] [K, N], the next sizes[1] times w[1], and so on.

    An empty group gets a zero gradient. Rows after the last group give zeros.
    """
    fits = x.ndim == 2 and w.ndim == 3 and x.shape[1] == w.shape[1] and sizes.shape == w.shape[:1] and len(w)
    require(fits, f"`x` {x.shape}, `w` {w.shape} and `sizes` {sizes.shape} must be [M, K], [G, K, N] and [G], G > 0")
    if not len(x):
        return matmul(x, w[0])

    # Each group is cut into tiles of the mean size. Twice as many tiles as groups always suffice.
    ends = jnp.minimum(jnp.cumsum(jnp.maximum(sizes.astype(int), 0)), len(x))
    starts, height = ends - jnp.diff(ends, prepend=0), math.ceil(len(x) / len(w))
    counts = (ends - starts + height - 1) // height
    first_tiles, tiles = jnp.cumsum(counts) - counts, jnp.arange(2 * len(w))
    owners = (tiles[:, None] >= first_tiles).sum(1) - 1
    rows = (starts[owners] + (tiles - first_tiles[owners]) * height)[:, None] + jnp.arange(height)
    is_filled = rows < ends[owners][:, None]
    products = matmul(jnp.where(is_filled[..., None], x[jnp.where(is_filled, rows, 0)], 0), w[owners])
    own_rows = jnp.arange(len(x))
    groups = (own_rows[:, None] >= starts).sum(1) - 1
    places = first_tiles[groups] * height + own_rows - starts[groups]
    is_inside = own_rows < ends[-1]
    found = products.reshape(len(tiles) * height, w.shape[2])[jnp.where(is_inside, places, 0)]
    return jnp.where(is_inside[:, None], found, 0)


def _scores(logits: np.ndarray, score: str) -> np.ndarray:
    """Up to a factor for each row."""
    return np.exp(logits - logits.max(-1, keepdims=True)) if score == "softmax" else 1 / (1 + np.exp(-logits))


def _are_tied(a: np.ndarray, b: np.ndarray, eps: float) -> np.ndarray:
    """In a row that holds NaN, any may be chosen."""
    return ~(abs(a - b) > _ROUNDINGS * eps * np.maximum(a, b) + _LEAST_SCORE)


def _among_ties(actual: list[Any], logits: Any, *, k: int, score: str, eps: float, **others: Any) -> list[Any]:
    (weights, experts), scores = actual, _scores(logits, score)
    experts = experts.astype(int)
    found = np.take_along_axis(scores, experts.clip(0, logits.shape[-1] - 1), -1)
    is_right = _are_tied(found, -np.sort(-scores, -1)[..., :k], eps) | np.isnan(scores).any(-1, keepdims=True)
    are_distinct = (np.diff(np.sort(experts, -1)) != 0).all(-1, keepdims=True)
    return [np.zeros(weights.shape, bool), is_right & are_distinct & (experts >= 0) & (experts < logits.shape[-1])]


def _has_a_tie(logits: Any, *, k: int, score: str, eps: float, **others: Any) -> Any:
    best = -np.sort(-_scores(logits, score), -1)[..., : k + 1]
    return _are_tied(best[..., 1:], best[..., :-1], eps).any(-1)


@op(
    inputs=Inputs(
        {"logits": REAL.over("N E")},
        {"N": 16, "E": 8},
        batch="N",
        along="E",
        longest=1031,
        fit=lambda sizes, params: {"E": max(sizes["E"], params["k"])},
    ),
    outputs=Outputs(any_dtype=(0, 1), no_derivative=_has_a_tie),
    variants=[{}, {"k": 3, "normalize": False}, {"score": "sigmoid"}, {"score": "sigmoid", "normalize": False}],
    conventions=[Convention("other experts are chosen among scores that are equal to a rounding", _among_ties, True)],
    points=[
        Point([0, 1000, 1000, 1000], ([0.5, 0.5], [1, 2])),
        Point([0, -inf, 0, 0, 0], ([0.25], [0]), [3 / 16, 0, -1 / 16, -1 / 16, -1 / 16], {"k": 1, "normalize": False}),
        Point([-1000, -1000], ([0.5, 0.5], [0, 1]), params={"score": "sigmoid"}),
    ],
)
def topk_routing(logits: Array, *, k: int = 2, score: str = "softmax", normalize: bool = True) -> tuple[Array, Array]:
    """The weights of the k experts with the largest logits, largest first, and the indices of these experts.

    Among equal logits the earliest win. A weight is the softmax or the sigmoid of its logit, as `score` says ("softmax"
    or "sigmoid"). With `normalize`, the k weights are scaled to a sum of 1.
    """
    one_of("score", score, ("softmax", "sigmoid"))
    require(logits.ndim, "`logits` must be [..., experts]")
    require(isinstance(k, int) and 1 <= k <= logits.shape[-1], f"`k` must be from 1 to {logits.shape[-1]}, not {k}")
    experts = jnp.argsort(lax.stop_gradient(logits), -1, descending=True, stable=True)[..., :k]
    if score == "softmax" and not normalize:
        return jnp.take_along_axis(softmax(logits), experts, -1), experts
    chosen = jnp.take_along_axis(logits, experts, -1)
    if not normalize:
        return sigmoid(chosen), experts
    return softmax(chosen if score == "softmax" else log_sigmoid(chosen)), experts
