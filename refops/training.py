"""Steps that only training takes: an optimiser's, and dropout."""

import dataclasses
import math
from math import nan

import jax
import jax.numpy as jnp
from jax import Array

from refops._arguments import require
from refops._exact import exact_form, unrounded
from refops._inputs import POSITIVE, REAL, Arg, Inputs, elementwise
from refops._numerics import TEXTBOOK, single_rounding_of
from refops._op import Point, op
from refops._outputs import Outputs
from refops.roots import sqrt


@exact_form(lambda beta, step, like: 1 - unrounded(beta) ** step)
def _complement(beta: float, step: int, like: Array) -> Array | float:
    """1 - beta^step. Kernels get beta in float32, whose rounding this magnifies a thousandfold."""
    exact = -math.expm1(step * math.log(beta)) if beta else 1.0
    return exact + single_rounding_of(jnp.asarray(step * beta**step, like.dtype)) if TEXTBOOK.value else exact


@op(
    inputs=dataclasses.replace(elementwise(p=REAL, g=REAL, m=REAL, v=POSITIVE), elementwise=False, longest=8195),
    outputs=Outputs(no_derivative=lambda p, g, m, v, **params: v == 0),  # the root is steep there
    variants=[{"step": 5, "weight_decay": 0.1}, {}, {"step": 1000, "lr": 0.1, "weight_decay": 0.1, "decoupled": True}],
    points=[
        Point((1, 0, 0, 0), (1, 0, 0)),
        Point((1, 2, 0, 0), (0.5, 1, 2), params={"lr": 0.5, "betas": (0.5, 0.5), "eps": 0.0}),
        Point((2, 0, 0, 0), (1.5, 0, 0), params={"lr": 0.5, "weight_decay": 0.5, "decoupled": True}),
    ],
)
def adam_step(
    p: Array,
    g: Array,
    m: Array,
    v: Array,
    *,
    step: int = 1,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
) -> tuple[Array, Array, Array]:
    """The new parameter p and moments m and v, after Adam's step number `step` (from 1) with the gradient g.

    `eps` is added to the root of the bias-corrected v. weight_decay · p is added to the gradient. If `decoupled`, as in
    AdamW, p is multiplied by 1 - lr · weight_decay instead.
    """
    shapes = [x.shape for x in (p, g, m, v)]
    require(len(set(shapes)) == 1, f"`p`, `g`, `m` and `v` must have one shape, not {shapes}")
    require(step is not None and step >= 1, f"`step` counts from 1, and cannot be {step}")
    valid = isinstance(betas, tuple) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
    require(valid, f"`betas` must be two numbers in [0, 1), not {betas}")
    if weight_decay and decoupled:
        p = p * (1 - unrounded(lr) * weight_decay)
    elif weight_decay:
        g = g + weight_decay * p
    first, second = betas
    m = first * m + _complement(first, 1, p) * g
    v = second * v + _complement(second, 1, p) * g * g
    return p - lr / _complement(first, step, p) * m / (sqrt(v / _complement(second, step, p)) + eps), m, v


@op(
    inputs=Inputs(
        {"x": REAL.over("N D"), "keep": Arg("N D", "mask", drawn="p")},
        {"N": 16, "D": 64},
        batch="N",
        along="D",
        elementwise=True,
    ),
    variants=[{"p": 0.1}, {}],
    points=[Point((3, True), 6, 2), Point((nan, False), 0, 0), Point((3, False), 0, 0, {"p": 1.0})],
)
def dropout(x: Array, keep: Array | None = None, *, p: float = 0.5, seed: int = 0) -> Array:
    """x / (1 - p) where `keep` is True, and 0 elsewhere. Without `keep`, `seed` draws a mask that drops a share p.

    A kernel that takes x alone draws its own mask, which is then read from the zeros of its result.
    """
    require(0 <= p <= 1, f"`p` must lie in [0, 1], not {p}")
    require(isinstance(seed, int), f"`seed` must be a whole number, not {seed}")
    if keep is None:
        keep = jax.random.uniform(jax.random.key(seed), x.shape, jnp.float32) >= p
    return jnp.where(keep & (p < 1), x * (1 / (1 - unrounded(p)) if p < 1 else 0), 0)
