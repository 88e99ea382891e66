"""Losses over class labels. An ignored row adds exactly zero to value and gradient, whatever it holds."""

from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import one_of, require
from refops._exact import unrounded
from refops._inputs import REAL, WEIGHT, Arg, Inputs, Params
from refops._numerics import LN2
from refops._op import Point, op
from refops._outputs import Convention
from refops.linalg import linear
from refops.losses import REDUCTIONS
from refops.softmaxes import capped, log_softmax


def _inputs(scores: str) -> Inputs:
    args = {scores: REAL.over("N C"), "labels": Arg("N", role="index", bound=(0, 1), ignored="ignore_index")}
    return Inputs(args, {"N": 8, "C": 64}, batch="N", along="C", maskable=True)


def _kept(name: str, scores: Array, labels: Array, ignore_index: int | None) -> Array:
    fits = scores.ndim == 2 and labels.shape == scores.shape[:1]
    require(fits, f"`{name}` must be [N, C] and `labels` [N], not {scores.shape} and {labels.shape}")
    return jnp.ones(labels.shape, bool) if ignore_index is None else labels.astype(int) != ignore_index


def _picked(scores: Array, labels: Array) -> Array:
    chosen = labels.astype(int)[:, None] == jnp.arange(scores.shape[1])
    return jnp.where(chosen.any(1), jnp.sum(jnp.where(chosen, scores, 0), 1), nan)


def _reduced(losses: Array, kept: Array, reduction: str) -> Array:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    losses = jnp.where(kept, losses, 0)
    if reduction == "none":
        return losses
    return jnp.sum(losses) / (jnp.maximum(jnp.sum(kept), 1) if reduction == "mean" else 1)


def _nothing_kept(actual: Any, scores: Any, labels: Any, *, ignore_index: int, reduction: str, **others: Any) -> Any:
    return np.full(actual.shape, reduction == "mean" and (labels == ignore_index).all())


_EMPTY_MEAN = Convention("the mean over no rows is NaN or 0", _nothing_kept)
_ALL_IGNORED = Point(([[nan, 1]], [-100]), 0, [[0, 0]], {"reduction": "mean"})


@op(
    inputs=_inputs("log_probabilities"),
    variants=REDUCTIONS,
    conventions=[_EMPTY_MEAN],
    absolute=True,
    points=[Point(([[-inf, -2]], [1]), [2], [[0, -1]]), _ALL_IGNORED, Point(([[0, 0]], [2]), [nan])],
)
def nll_loss(log_probabilities: Array, labels: Array, *, ignore_index: int = -100, reduction: str = "none") -> Array:
    """Minus the entry of each row that its label picks.

    A row whose label is `ignore_index` gives 0, and a mean counts the other rows only. Any other label out of range
    gives NaN.
    """
    kept = _kept("log_probabilities", log_probabilities, labels, ignore_index)
    return _reduced(-_picked(log_probabilities, labels), kept, reduction)


@op(
    inputs=_inputs("logits"),
    variants=[*REDUCTIONS, {"label_smoothing": 0.1, "ignore_index": 0}, {"softcap": 2.0}],
    conventions=[_EMPTY_MEAN],
    absolute=True,
    points=[Point(([[1000, 1000, -inf]], [0]), [LN2], [[-0.5, 0.5, 0]]), _ALL_IGNORED],
)
def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "none",
    softcap: float | None = None,
) -> Array:
    """nll_loss of log_softmax, blended with the uniform target by `label_smoothing`. A mean over no rows is 0.

    With `softcap`, the logits first become softcap · tanh(logits / softcap), so -inf then no longer masks a class.
    """
    require(0 <= label_smoothing <= 1, f"`label_smoothing` must lie in [0, 1], not {label_smoothing}")
    kept = _kept("logits", logits, labels, ignore_index)
    surprise = -log_softmax(capped(jnp.where(kept[:, None], logits, 0), softcap))
    losses = _picked(surprise, labels)
    if label_smoothing:
        losses = (1 - unrounded(label_smoothing)) * losses + label_smoothing * jnp.mean(surprise, 1)
    return _reduced(losses, kept, reduction)


def _with_moderate_logits(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    shape = arrays[1].shape
    return {1: rng.normal(size=shape) / np.sqrt(max(shape[-1], 1))}


def _no_row_kept(actual: Any, x: Any, weight: Any, labels: Any, bias: Any = None, **params: Any) -> Any:
    return _nothing_kept(actual, x, labels, **params)


@op(
    inputs=Inputs(
        {
            "x": REAL.over("N D"),
            "weight": WEIGHT.over("C D"),
            "labels": Arg("N", role="index", bound=(1, 0), ignored="ignore_index"),
            "bias": WEIGHT.over("C"),
        },
        {"N": 8, "D": 32, "C": 64},
        batch="N",
        along="C",
        others="D",
        longest=4099,
        arrange=_with_moderate_logits,
    ),
    variants=[{"reduction": "mean"}, {}, {"reduction": "sum", "label_smoothing": 0.1, "softcap": 2.0}],
    conventions=[Convention(_EMPTY_MEAN.text, _no_row_kept)],
    absolute=True,
    points=[
        Point(([[2]], [[1], [1]], [0]), [LN2], ([[0]], [[-1], [1]])),
        Point(([[nan]], [[1], [1]], [-100]), [0], ([[0]], [[0], [0]])),
    ],
)
def linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "none",
    softcap: float | None = None,
) -> Array:
    """cross_entropy of the logits x [N, D] @ weight [C, D]ᵀ + bias."""
    fits = x.ndim == 2 and labels.shape == x.shape[:1]
    require(fits, f"`x` must be [N, D] and `labels` [N], not {x.shape} and {labels.shape}")
    logits = linear(jnp.where(_kept("x", x, labels, ignore_index)[:, None], x, 0), weight, bias)
    return cross_entropy(
        logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction, softcap=softcap
    )
