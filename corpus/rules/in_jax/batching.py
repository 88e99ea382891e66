"""Faults that make `jax.vmap` differ from a loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.interpreters import batching

from corpus.rules.in_jax._parts import arrays, called, custom, gradient, on_the_host, primitive, run, same
from corpus.rules.rule import numbers, planter

planted = planter("batching", "jax")


def _loop(function, axes):
    def looped(*args):
        size = next(x.shape[a] for x, a in zip(args, axes, strict=True) if a is not None)
        take = lambda i: [x if a is None else jnp.moveaxis(x, a, 0)[i] for x, a in zip(args, axes, strict=True)]
        return jax.tree.map(lambda *ys: jnp.stack(ys), *(function(*take(i)) for i in range(size)))

    return looped


def _as_a_loop(*axes, size=2, way=lambda over, f: over(f), depth=1):
    """The proof that `way(over, function)` is the same whether `over` is vmap or a loop."""

    def proof(function, args):
        for _ in range(depth):
            shapes = [x.shape[:a] + (size,) + x.shape[a:] for x, a in zip(args, [a or 0 for a in axes], strict=True)]
            args = [x if axes[i] is None else numbers(shapes[i], 10 + i) for i, x in enumerate(args)]
        mapped, looped = way(lambda f: jax.vmap(f, axes), function), way(lambda f: _loop(f, axes), function)
        return same(*run(lambda *args: (mapped(*args), looped(*args)), *args))

    return proof


@planted(
    "The batcher of a softmax over the last axis leaves the batch axis where it is.", arrays((3, 5)), _as_a_loop(2)
)
def batch_axis_not_moved(fault):
    p = primitive("row_softmax", jax.nn.softmax)

    def batched(args, axes):
        return (p.bind(*args), axes[0]) if fault else (p.bind(jnp.moveaxis(args[0], axes[0], 0)), 0)

    batching.primitive_batchers[p] = batched
    return called(p)


@planted(
    "The batcher sets the scanned axis to 1 instead of raising it by 1, which only one level of vmap survives.",
    arrays((4, 5)),
    _as_a_loop(0, way=lambda over, f: over(over(f)), depth=2),
)
def nested_axis_not_raised(fault):
    p = primitive("running_energy", lambda x, *, axis: jnp.cumsum(x * x, axis))

    def batched(args, axes, *, axis):
        return p.bind(jnp.moveaxis(args[0], axes[0], 0), axis=1 if fault else axis + 1), 0

    batching.primitive_batchers[p] = batched
    return called(p, axis=0)


@planted(
    "The batcher takes the bias to be batched whenever its first dimension equals the batch size.",
    arrays((3, 5), (5,)),
    _as_a_loop(0, None, size=5),
)
def batched_guessed_from_shape(fault):
    kernel = lambda x, bias: jnp.tanh(x + bias)
    p = primitive("bias_tanh", kernel)

    def batched(args, axes):
        size = next(x.shape[a] for x, a in zip(args, axes, strict=True) if a is not None)
        x = batching.bdim_at_front(args[0], axes[0], size)
        bias = args[1] if axes[1] is None else jnp.moveaxis(args[1], axes[1], 0)
        if bias.shape[0] == size if fault else axes[1] is not None:
            bias = bias.reshape(size, 1, -1)
        return kernel(x, bias), 0

    batching.primitive_batchers[p] = batched
    return called(p)


@planted(
    "The batcher falls back on an inference routine that stops the gradient of the norm.",
    arrays((3, 5)),
    _as_a_loop(0, way=lambda over, f: gradient(over(f))),
)
def batcher_stops_a_gradient(fault):
    norm = lambda x: jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-3)
    p = primitive("unit_rows", lambda x: x / norm(x))

    def batched(args, axes):
        x = jnp.moveaxis(args[0], axes[0], 0)
        return x / norm(jax.lax.stop_gradient(x) if fault else x), 0

    batching.primitive_batchers[p] = batched
    return called(p)


@planted(
    "With only the vector batched, the custom_vmap rule multiplies by the square matrix without transposing it.",
    arrays((4, 4), (4,)),
    _as_a_loop(None, 0),
)
def shared_matrix_not_transposed(fault):
    product = custom_vmap(lambda a, v: a @ v)

    @product.def_vmap
    def batched(size, is_batched, a, v):
        if is_batched[0]:
            return jnp.einsum("bij,bj->bi" if is_batched[1] else "bij,j->bi", a, v), True
        return v @ (a if fault else a.T), True

    return custom(lambda a, v: product(a, v), lambda g, a, v: (jnp.outer(g, v), g @ a))


@planted(
    "With both arguments batched, the custom_vmap rule applies the first member's weight to all members.",
    arrays((3, 5), (5, 4)),
    _as_a_loop(0, 0),
)
def first_weight_for_all(fault):
    dense = custom_vmap(lambda x, w: x @ w)

    @dense.def_vmap
    def batched(size, is_batched, x, w):
        return x @ (w[0] if fault and all(is_batched) else w), True

    return custom(lambda x, w: dense(x, w), lambda g, x, w: (g @ w.T, x.T @ g))


@planted(
    "A callback that takes the mean of its whole argument is declared to handle a batch axis.",
    arrays((3, 5)),
    _as_a_loop(0),
)
def callback_reduces_over_batch(fault):
    method = "expand_dims" if fault else "sequential"
    centre = lambda x: on_the_host(lambda x: np.asarray(x) - np.asarray(x).mean(), x, x, vmap_method=method)
    return custom(centre, lambda g, x: (g - g.mean(),))


@planted(
    "The backward's callback sums along axis 0, which is the batch axis when gradients are taken per example.",
    arrays((4, 5)),
    _as_a_loop(0, way=lambda over, f: over(gradient(lambda x: jnp.sin(f(x))))),
)
def backward_callback_counts_from_front(fault):
    axis = 0 if fault else -2
    kernel = lambda g: np.flip(np.flip(np.asarray(g), axis).cumsum(axis), axis)
    return custom(lambda x: jnp.cumsum(x, 0), lambda g, x: (on_the_host(kernel, g, g, vmap_method="broadcast_all"),))
