"""Examples, primitives and comparisons for the JAX rules."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from corpus.rules.rule import agree, numbers


def arrays(*shapes):
    """Examples of these shapes. A Python float in place of a shape is passed as it is."""

    def examples(device):
        with jax.default_device(jax.devices(device)[0]):
            made = [s if isinstance(s, float) else jnp.asarray(numbers(s, i)) for i, s in enumerate(shapes)]
        return tuple(made)

    return examples


def like(tree, seed=50):
    return jax.tree.map(lambda x: numbers(jnp.shape(x), seed), tree)


def same(actual, expected):
    return agree(jax.tree.leaves(actual), jax.tree.leaves(expected))


def run(function, *args):
    """The result of one program, compiled in haste: a proof runs it once, on a few numbers."""
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})(*args)


def loss(function):
    """A sum of the function's results with fixed random weights."""
    return lambda *args: sum(jnp.sum(y * like(y)) for y in jax.tree.leaves(function(*args)))


def gradient(function):
    """The gradients of `loss(function)` in all arguments."""
    return lambda *args: jax.grad(loss(function), range(len(args)))(*args)


def with_gradient(function):
    return lambda *args: (function(*args), gradient(function)(*args))


def custom(forward, backward):
    """`forward`, with the gradients that `backward(g, *args)` gives."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *args: (forward(*args), args), lambda args, g: backward(g, *args))
    return function


def on_the_host(kernel, result, *args, vmap_method="sequential"):
    """A call of a NumPy kernel whose result has the shape and dtype of `result`."""
    return jax.pure_callback(kernel, jax.ShapeDtypeStruct(result.shape, result.dtype), *args, vmap_method=vmap_method)


def primitive(name, kernel, lowered=None):
    """A primitive whose rules for jit, vmap and derivatives follow from `kernel`, until one is replaced."""
    p = Primitive(name)

    def abstract(*avals, **params):
        result = jax.eval_shape(functools.partial(kernel, **params), *avals)
        return jax.core.ShapedArray(result.shape, result.dtype)

    def jvp(primals, tangents, **params):
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return p.bind(*primals, **params), jax.jvp(functools.partial(kernel, **params), tuple(primals), tangents)[1]

    def batched(args, axes, **params):
        return jax.vmap(functools.partial(kernel, **params), tuple(axes))(*args), 0

    p.def_impl(kernel)
    p.def_abstract_eval(abstract)
    mlir.register_lowering(p, mlir.lower_fun(lowered or kernel, multiple_results=False))
    ad.primitive_jvps[p] = jvp
    batching.primitive_batchers[p] = batched
    return p


def called(p, **params):
    """The function that a library would put in front of a primitive."""
    return lambda *args: p.bind(*args, **params)
