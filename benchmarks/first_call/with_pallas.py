"""The Pallas kernels that JAX ships for GPUs. The examples are JAX arrays, whichever framework the reference is in."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, WIDTH

SEQUENCE = (2, 128, 4, 64)  # batch, time, heads, dim


def _normals(*shapes):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape), jnp.bfloat16) for shape in shapes]


def _softmax(x):
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def _layer_norm(x, weight, bias, eps=1e-5):
    centred = x.astype(jnp.float32) - x.astype(jnp.float32).mean(-1, keepdims=True)
    return (centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + eps) * weight + bias).astype(x.dtype)


def pallas_mha(verify):
    from jax.experimental.pallas.ops.gpu.attention import mha

    kernel = lambda q, k, v: mha(q, k, v, None, sm_scale=q.shape[-1] ** -0.5)
    return verify(kernel, references.attention_time_first, *_normals(SEQUENCE, SEQUENCE, SEQUENCE))


def pallas_rms_norm(verify):
    from jax.experimental.pallas.ops.gpu.rms_norm import rms_norm

    return verify(rms_norm, references.rms_norm_with_bias, *_normals(HIDDEN, WIDTH, WIDTH))


def pallas_layer_norm(verify):
    from jax.experimental.pallas.ops.gpu.layer_norm import layer_norm

    return verify(layer_norm, _layer_norm, *_normals(HIDDEN, WIDTH, WIDTH))


def pallas_softmax(verify):
    from jax.experimental.pallas.ops.gpu.softmax import softmax

    return verify(softmax, _softmax, *_normals(HIDDEN))
