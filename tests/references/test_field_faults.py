"""The right answers to faults that were publicly reported against other libraries, each cut down to a small input."""

from math import exp, inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refops as r


def f32(*values):
    return jnp.asarray(values[0] if len(values) == 1 else values, "float32")


def grad(function, *arrays, of=0):
    return jax.grad(lambda *xs: function(*xs).sum(), of)(*arrays)


ZEROS, V = jnp.zeros((2, 2)), f32([1, 2], [3, 4])
LOGITS = f32([[0, 0.5, 2, 1], [1, 2, 0.5, 0], [0.5, 2, 1, 1]], [[2, 0.5, 0, 0.5], [2, 1, 1, 2], [0.5, 0, 0.5, 2]])
RIGHT = {
    "relu keeps NaN": (lambda: r.relu(f32(nan)), nan),
    "clip keeps NaN": (lambda: r.clip(f32(nan), min=0, max=1), nan),
    "sign keeps NaN": (lambda: r.sign(f32(nan)), nan),
    "maximum keeps NaN": (lambda: r.maximum(f32(nan), 1), nan),
    "max keeps NaN in a long row": (lambda: r.max(jnp.zeros(8192).at[77].set(nan)), nan),
    "argmax finds the first NaN": (lambda: r.argmax(f32(0, 0, nan, nan)), 2),
    "a masked softmax row at 127": (lambda: r.softmax(jnp.full(127, -inf)), [nan] * 127),
    "a masked softmax row at 128": (lambda: r.softmax(jnp.full(128, -inf)), [nan] * 128),
    "logsumexp of masks": (lambda: r.logsumexp(jnp.full(5, -inf)), -inf),
    "logaddexp of masks": (lambda: r.logaddexp(f32(-inf), -inf), -inf),
    "a chain of logaddexp": (
        lambda: grad(lambda x: r.logaddexp(r.logaddexp(x[0], x[1]), x[2]), f32(-inf, -inf, 2)),
        [0, 0, 1],
    ),
    "gelu at the infinities": (lambda: r.gelu(f32(inf, -inf, 0)), [inf, 0, 0]),
    "hypot of inf and NaN": (lambda: r.hypot(f32(inf), nan), inf),
    "the norm of a scaled zero": (lambda: grad(lambda a: r.vector_norm(a * jnp.zeros(2)), 1.3), 0),
    "atan2 at a dropped origin": (
        lambda: grad(lambda x: r.mean(r.atan2(f32(2, 0, 0, 0), x)[np.array([0, 2, 3])]), f32(1, 0, 2, 3)),
        [-2 / 15, 0, 0, 0],
    ),
    "a polynomial at zero": (lambda: grad(lambda x: r.pow(x, jnp.arange(3)), 0.0), 1),
    "prod with a zero": (lambda: grad(r.prod, f32(2, 0, 3, 4)), [0, 24, 0, 0]),
    "elu past the overflow of exp": (lambda: grad(r.elu, f32(100, -1)), [1, exp(-1)]),
    "the where-trap": (lambda: grad(lambda x: r.where(x <= 0, 0, r.sqrt(x)), f32(-1, 0, 4)), [0, 0, 0.25]),
    "the logistic loss is smooth at zero": (lambda: grad(r.binary_cross_entropy_with_logits, 0.0, 0.0), 0.5),
    "softplus is smooth at zero": (lambda: r.oracle(jax.grad(r.softplus))(0.0), 0.5),
    "the mixed derivative of pow": (lambda: jax.grad(jax.grad(r.pow), 1)(23.0, 0.0), 1 / 23),
    "the Hessian of cross entropy": (
        lambda: jax.hessian(lambda x: r.cross_entropy(x[None], np.array([0]))[0])(f32(0.5, 0.5)),
        [[0.25, -0.25], [-0.25, 0.25]],
    ),
    "layer_norm of a constant row": (lambda: r.layer_norm(jnp.full(256, 1234.0))[0], 0),
    "group_norm under a large mean": (
        lambda: r.group_norm(f32(99.99, 100, 100.01, 100.02).reshape(1, 2, 2, 1)).ravel(),
        [-1.2911243, -0.43026533, 0.43059365, 1.290796],
    ),
    "softplus past the overflow of exp": (lambda: r.softplus(f32(20, 50, 100)), [20, 50, 100]),
    "the slope of sinc near zero": (lambda: grad(r.sinc, f32(1e-6, 1e-4)), [-3.2898681e-6, -3.289868e-4]),
    "a long float16 mean": (lambda: r.mean(jnp.full((2**20, 1), 1e-5, "float16")), 1.0013580322265625e-05),
    "a long bfloat16 sum": (lambda: r.sum(jnp.ones(70_000, "bfloat16")), 70144),
    "matmul keeps every bit": (lambda: r.matmul(f32([1024.5]), f32([[1]])), [1024.5]),
    "the norm of 10^8 ones": (lambda: jax.jit(lambda one: r.vector_norm(jnp.full((10_000, 10_000), one)))(1.0), 10_000),
    "the square of a negative number": (lambda: r.pow(f32(-2, -7.11766724e-03), 2), [4, 7.11766724e-03**2]),
    "cumsum over an empty axis": (lambda: grad(r.cumsum, jnp.zeros((2, 0))).shape, (2, 0)),
    "batch_norm of an empty batch": (lambda: grad(r.batch_norm, jnp.zeros((0, 5, 9)), jnp.ones(5), of=1), [0] * 5),
    "conv2d of an empty batch": (
        lambda: grad(r.conv2d, jnp.zeros((0, 1, 3, 3)), jnp.ones((1, 1, 1, 2)), of=1),
        [[[[0, 0]]]],
    ),
    "cross_entropy of swapped axes": (
        lambda: r.cross_entropy(np.asarray(LOGITS).swapaxes(0, 1).reshape(6, 4), np.zeros(6, "int32")),
        [2.5460064, 0.45843421, 1.5460064, 1.0064089, 2.1723775, 1.9584342],
    ),
    "attention with a transposed cotangent": (
        lambda: jax.vjp(lambda v: r.attention(ZEROS, ZEROS, v), V)[1](np.asarray(V).T)[0],
        [[1.5, 3.5], [1.5, 3.5]],
    ),
    "the complex convention": (lambda: grad(lambda z: r.square(r.abs(z)), 3 + 4j), 6 - 8j),
    "the direction of complex infinity": (lambda: grad(r.abs, complex(inf, 0)), 1),
    "floor_divide of the exact quotient": (
        lambda: r.floor_divide(f32(-4.4, 5.6650004, 105.880005), f32(0.1)),
        [-45, 56, 1058],
    ),
    "halves round to even": (lambda: r.round(f32(1.5, 2.5, 3.5, 4.5)), [2, 2, 4, 4]),
    "ties in max": (lambda: grad(r.max, f32(1, 2, 2, 2)), [0, 1 / 3, 1 / 3, 1 / 3]),
    "ties in a pool": (
        lambda: grad(lambda x: r.max_pool1d(x[None, None], kernel=4), f32(1, 2, 2, 2)),
        [0, 1 / 3, 1 / 3, 1 / 3],
    ),
    "a fully masked attention row": (lambda: r.attention(ZEROS, ZEROS, V, np.array([[True], [False]]))[1], [0, 0]),
    "a NaN in a masked key": (
        lambda: r.attention(V, f32([0, 0], [nan, 0]), V, np.array([True, False])),
        [[1, 2], [1, 2]],
    ),
    "a NaN query is no masked row": (lambda: r.attention(ZEROS + nan, V, V), [[nan, nan], [nan, nan]]),
    "every label ignored": (
        lambda: r.cross_entropy(f32([1, 2, 3], [0, 0, 5]), np.array([-100, -100]), reduction="mean"),
        0,
    ),
    "the maximum of two zeros": (lambda: jnp.signbit(r.maximum(f32(0, -0.0), f32(-0.0, 0))), [False, False]),
    "abs of zero is positive": (lambda: jnp.signbit(r.abs(f32(0, -0.0))), [False, False]),
    "log(0^0) when compiled": (lambda: jax.jit(lambda a, b: r.log(r.pow(a, b)))(0.0, 0.0), 0),
    "a literal zero when compiled": (lambda: jax.jit(lambda x: r.multiply(x, 0))(f32(nan, inf, 1)), [nan, nan, 0]),
}


@pytest.mark.parametrize(("compute", "right"), RIGHT.values(), ids=RIGHT)
def test_right_value(compute, right):
    np.testing.assert_allclose(np.asarray(compute()).astype(complex), right, rtol=1e-5, atol=0)
