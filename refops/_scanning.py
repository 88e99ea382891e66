"""The loop of a recurrence, and the roundings that its chunked kernels add."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._numerics import TEXTBOOK, in_float32, stored

_CHUNK = 64  # steps that a kernel takes at once


def over_time(turn: Callable[..., tuple[Array, Array]], state: Array, *arrays: Array) -> tuple[Array, Array]:
    """Kernels keep their state in float32. It is the terms that they add, and what they read, that they round."""
    with in_float32():
        steps = [x.swapaxes(0, 1) for x in arrays]
        with jax.disable_jit(False):
            last, results = lax.scan(lambda state, items: turn(state, *items), state, steps)
    return stored(results.swapaxes(0, 1)), last


def _residue(x: Array) -> Array:
    """Zeros, computed so that a tolerance allows x's gradient one rounding of whatever gradient they get."""
    with in_float32():
        zeros = jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)
    rounded = stored(zeros)
    with in_float32():
        return rounded - zeros


def in_chunks(x: Array, g: Array) -> Array:
    """x as a chunked kernel uses it: rounded, and times the decay since its chunk began, which cancels again.

    Its rounding does not cancel in the gradient of g, however small that is. So a tolerance has to allow for it.
    """
    if not TEXTBOOK.value:
        return x
    length, count = x.shape[1], math.ceil(x.shape[1] / _CHUNK)
    with in_float32():
        padding = count * _CHUNK - length if count > 1 else 0
        logs = jnp.pad(jnp.broadcast_to(g, x.shape), [(0, 0), (0, padding), (0, 0), (0, 0)])
        chunks = logs.reshape(len(x), count, min(length, _CHUNK), *x.shape[2:])
        since = jnp.cumsum(chunks, 2).reshape(logs.shape)[:, :length]
    residue = _residue(since)
    with in_float32():
        x = x * (1 + residue)
    return stored(x)


def read(state: Array, key: Array) -> Array:
    return (key[..., None] * state).sum(-2)


def accumulate(state: Array, q: Array, k: Array, v: Array, decay: Array) -> tuple[Array, Array]:
    state = decay * state + k[..., None] * v[..., None, :]
    return state, read(state, q)


def as_if_unerased(state: Array, q: Array, k: Array, v: Array, decay: Array) -> Array:
    """Zeros, computed so that a tolerance allows for the chunked form of the delta rule.

    That takes each gradient as if nothing in the chunk were erased, rounds it, and then subtracts what is. Where the
    keys are alike, these two nearly cancel.
    """
    residues = [_residue(x) for x in (state, k, v, decay)]
    with in_float32():
        state, k, v, decay = (lax.stop_gradient(x) + own for x, own in zip((state, k, v, decay), residues, strict=True))
    steps = np.arange(q.shape[1])[:, None, None, None]
    within = jnp.where((steps % _CHUNK > 0) | (steps == 0), decay, 0)
    y = over_time(accumulate, state, lax.stop_gradient(q), k, v, within)[0]
    return y - lax.stop_gradient(y)
