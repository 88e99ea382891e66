"""Plain JAX references for the kernels that no single op describes."""

import jax
import jax.numpy as jnp

import refops
from benchmarks.shipped.wrappers import GATE_SCALE, LOG_DECAY


def l2norm(x):
    return x / jnp.sqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def linear_cross_entropy(x, weight, labels):
    return refops.cross_entropy(x @ weight.T, labels % len(weight), reduction="mean")


def causal_attention(q, k, v):
    """On [batch, time, heads, dim]."""
    return refops.attention(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), causal=True).swapaxes(1, 2)


def _recurrence(q, k, v, log_decay):
    """state = decay · state + kᵀ v, and out = q state / √K, along axis 1 of [B, T, H, K] and [B, T, H, V]."""

    def step(state, now):
        q, k, v, log_decay = now
        state = state * jnp.exp(log_decay)[..., None] + k[..., None] * v[..., None, :]
        return state, jnp.sum(q[..., None] * state, axis=-2)

    batch, _, heads, width = q.shape
    start = jnp.zeros((batch, heads, width, v.shape[-1]), q.dtype)
    _, out = jax.lax.scan(step, start, [x.swapaxes(0, 1) for x in (q, k, v, log_decay)])
    return out.swapaxes(0, 1) / width**0.5


def gla(q, k, v, gate):
    return _recurrence(q, k, v, refops.log_sigmoid(gate) * GATE_SCALE)


def simple_gla(q, k, v, gate):
    return gla(q, k, v, gate[..., None])


def retention(q, k, v):
    return _recurrence(q, k, v, jnp.full_like(q, LOG_DECAY))
