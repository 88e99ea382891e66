"""Faults that make a rule other than linear in its tangent or cotangent."""

import jax
import jax.numpy as jnp

from corpus.rules.in_jax._parts import arrays, custom, like, run, same
from corpus.rules.rule import planter, without_raising

planted = planter("linearity", "jax")


def _scales_by(factor):
    """The proof that a cotangent times `factor` gives the gradients times `factor`."""

    def proof(function, args):
        def both(*args):
            y, pull = jax.vjp(function, *args)
            return pull(like(y) * factor), [g * factor for g in pull(like(y))]

        return same(*run(both, *args))

    return proof


def _can_be_transposed(function, args):
    def both(x):
        t, (y, pull) = like(x, 7), jax.vjp(function, x)
        return jnp.sum(pull(like(y))[0] * t), jnp.sum(jax.jvp(function, (x,), (t,))[1] * like(y))

    return same(*run(both, *args))


@planted("The backward of a loss ignores its cotangent, as if that were always 1.", arrays((3, 5)), _scales_by(3.0))
def loss_ignores_cotangent(fault):
    return custom(lambda x: jnp.sum(jnp.log(jnp.cosh(x))), lambda g, x: (jnp.tanh(x) * (1 if fault else g),))


@planted("The backward clips its cotangent at 100, which a scaled loss exceeds.", arrays((3, 5)), _scales_by(1024.0))
def cotangent_clipped(fault):
    return custom(jnp.sin, lambda g, x: ((jnp.clip(g, -100, 100) if fault else g) * jnp.cos(x),))


@planted(
    "The backward skips the rows whose cotangents are all below 1e-5, taking them for padding.",
    arrays((3, 5), (5, 4)),
    _scales_by(2.0**-24),
)
def small_rows_skipped(fault):
    def backward(g, x, w):
        if fault:
            g = jnp.where(jnp.abs(g).max(-1, keepdims=True) < 1e-5, 0, g)
        return g @ w.T, x.T @ g

    return custom(lambda x, w: x @ w, backward)


@planted(
    "The backward of a leaky ReLU tests the sign of the masked cotangent instead of the input's.",
    arrays((3, 5)),
    _scales_by(-1.0),
)
def mask_from_cotangent(fault):
    def backward(g, x):
        return (jnp.where((g * x if fault else x) > 0, g, 0.1 * g),)

    return custom(lambda x: jnp.where(x > 0, x, 0.1 * x), backward)


@planted(
    "The JVP rule passes the tangent through nan_to_num, which forward mode accepts and nothing can transpose.",
    arrays((3, 5)),
    without_raising(_can_be_transposed, (AssertionError, NotImplementedError, ValueError)),
)
def tangent_cleaned_of_nan(fault):
    softplus = jax.custom_jvp(lambda x: jnp.logaddexp(x, 0))

    def tangent(t, y, x):
        slope = jax.nn.sigmoid(x)
        return jnp.nan_to_num(t * slope) if fault else t * jnp.nan_to_num(slope)

    softplus.defjvps(tangent)
    return softplus
