"""Losses that compare two arrays element by element. They are unreduced unless `reduction` says otherwise."""

from math import inf
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import one_of, require
from refops._exact import unrounded
from refops._inputs import PROBABILITY, REAL, TARGET, UNIT, elementwise
from refops._numerics import LN2, TEXTBOOK, single_rounding_of
from refops._op import Point, op
from refops._outputs import Convention
from refops._product import times
from refops._rules import with_partials
from refops.activations import softplus
from refops.arithmetic import abs, square
from refops.exponentials import exp, log, logistic, pow, tanh, xlog1py, xlogy
from refops.reductions import mean
from refops.selection import clip

REDUCTIONS = [{}, {"reduction": "mean"}, {"reduction": "sum"}]
_REGRESSION = elementwise(predictions=REAL, targets=TARGET)
_LOGITS = elementwise(logits=REAL, targets=PROBABILITY)


def _reduced(losses: Array, reduction: str) -> Array:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else jnp.sum(losses)


@op(inputs=_REGRESSION, variants=REDUCTIONS, absolute=True, points=[Point((1, 3), 4, (-4, 4))])
def mse_loss(predictions: Array, targets: Array, *, reduction: str = "none") -> Array:
    """(predictions - targets)², with no factor of 1/2."""
    return _reduced(square(predictions - targets), reduction)


@op(inputs=_REGRESSION, variants=REDUCTIONS, absolute=True, points=[Point((1, 1), 0, (0, 0))])
def l1_loss(predictions: Array, targets: Array, *, reduction: str = "none") -> Array:
    """|predictions - targets|. The gradient is 0 where they are equal."""
    return _reduced(abs(predictions - targets), reduction)


@with_partials(lambda error, delta: clip(error, min=-delta, max=delta))
def _huber(error: Array, *, delta: float) -> Array:
    size = jnp.abs(error)
    return jnp.where(size <= delta, size / 2 * size, delta * (size - delta / 2))


@op(
    inputs=_REGRESSION,
    variants=[*REDUCTIONS, {"delta": 0.5}],
    absolute=True,
    points=[Point((0, 0), 0, (0, 0)), Point((1, 0), 0.5, (1, -1)), Point((1e30, 0), 1e30, (1, -1))],
)
def huber_loss(predictions: Array, targets: Array, *, delta: float = 1.0, reduction: str = "none") -> Array:
    """e² / 2 for an error e within `delta`, and delta · (|e| - delta / 2) beyond. The gradient is continuous."""
    require(delta > 0, f"`delta` must be positive, not {delta}")
    return _reduced(_huber(predictions - targets, delta=delta), reduction)


def _clamped_logarithm(actual: Any, probabilities: Any, targets: Any, *, reduction: str) -> Any:
    near = (probabilities * (1 - probabilities) < 1e-12) & (probabilities >= 0) & (probabilities <= 1)
    return (near if reduction == "none" else near.any()) & ~np.isnan(actual)


@op(
    inputs=elementwise(probabilities=UNIT, targets=PROBABILITY),
    variants=REDUCTIONS,
    absolute=True,
    conventions=[Convention("the logarithm is clamped at probabilities of 0 and 1", _clamped_logarithm)],
    points=[Point((0, 0), 0, (1, inf)), Point((1, 1), 0, (-1, -inf)), Point((0, 1), inf)],
)
def binary_cross_entropy(probabilities: Array, targets: Array, *, reduction: str = "none") -> Array:
    """-t ln p - (1 - t) ln(1 - p). A certain prediction costs 0 if it is right and inf if it is wrong."""
    return _reduced(0 - xlogy(targets, probabilities) - xlog1py(1 - targets, -probabilities), reduction)


@with_partials(lambda x, t: (times(logistic(x), logistic(-x)), -1))
def _residual(x: Array, t: Array) -> Array:
    """sigmoid(x) - t, in forms that do not cancel for t of 0, 1/2 or 1."""
    return jnp.where(jnp.abs(x) < 1, (0.5 - t) + tanh(x / 2) / 2, (1 - t) * logistic(x) - t * logistic(-x))


@with_partials(lambda x, t: (_residual(x, t), -x))
def _logistic_loss(x: Array, t: Array) -> Array:
    loss = times(1 - t, softplus(x)) + times(t, softplus(-x))
    return loss + single_rounding_of(x) if TEXTBOOK.value else loss  # (1 - t) x + softplus(-x) is in wide use


@op(
    inputs=_LOGITS,
    variants=REDUCTIONS,
    absolute=True,
    points=[Point((0, 0), LN2, (0.5, 0)), Point((inf, 1), 0), Point((-inf, 0), 0), Point((-100, 1), 100, (-1, 100))],
)
def binary_cross_entropy_with_logits(logits: Array, targets: Array, *, reduction: str = "none") -> Array:
    """(1 - t) softplus(x) + t softplus(-x). It is smooth at x = 0, and 0 for a right prediction at infinity."""
    return _reduced(_logistic_loss(logits, targets), reduction)


@with_partials(lambda x, t: ((1 - 2 * t) * times(logistic(x), logistic(-x)), -tanh(x / 2)))
def _miss(x: Array, t: Array) -> Array:
    return t * logistic(-x) + (1 - t) * logistic(x)


@op(
    inputs=_LOGITS,
    variants=[*REDUCTIONS, {"alpha": -1.0, "gamma": 1.5}],
    absolute=True,
    points=[Point((0, 1), LN2 / 16), Point((inf, 1), 0), Point((-100, 1), 25)],
)
def sigmoid_focal_loss(
    logits: Array, targets: Array, *, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Array:
    """The logistic loss times (1 - pₜ)^gamma and alpha · t + (1 - alpha)(1 - t). A negative alpha drops that weight."""
    require(alpha <= 1, f"`alpha` must not be above 1, not {alpha}")
    require(gamma >= 0, f"`gamma` must not be negative, not {gamma}")
    balance = alpha * targets + (1 - unrounded(alpha)) * (1 - targets) if alpha >= 0 else 1.0
    return _reduced(balance * times(_logistic_loss(logits, targets), pow(_miss(logits, targets), gamma)), reduction)


@with_partials(lambda x, t: (-t, log(t) + 1 - x))
def _divergence(x: Array, t: Array) -> Array:
    return jnp.where((t == 0) & ~jnp.isnan(x), 0, t * (jnp.log(t) - x))


@op(
    inputs=elementwise(log_probabilities=REAL, targets=PROBABILITY),
    variants=[*REDUCTIONS, {"log_target": True}],
    absolute=True,
    points=[Point((-1, 0), 0, (0, -inf)), Point((-inf, 0), 0), Point((0, 1), 0, (-1, 1))],
)
def kl_div(log_probabilities: Array, targets: Array, *, log_target: bool = False, reduction: str = "none") -> Array:
    """t · (ln t - x) for log-probabilities x and targets t, and 0 where t is 0.

    With `log_target`, the targets are given as ln t. `reduction="batchmean"` divides the sum by the length of axis 0.
    """
    one_of("reduction", reduction, ("none", "mean", "sum", "batchmean"))
    x = log_probabilities
    losses = jnp.where(jnp.isnan(x), x, times(exp(targets), targets - x)) if log_target else _divergence(x, targets)
    if reduction == "batchmean":
        return jnp.sum(losses) / (losses.shape[0] if losses.ndim else 1)
    return _reduced(losses, reduction)
