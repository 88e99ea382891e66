"""Faults that make a function differ under `jit`, under `checkpoint` or inside `scan` from a plain call."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from corpus.rules.in_jax._parts import (
    arrays,
    called,
    custom,
    gradient,
    like,
    on_the_host,
    primitive,
    run,
    same,
    with_gradient,
)
from corpus.rules.rule import planter, without_raising

planted = planter("staging", "jax")


def _under_jit(function, args):
    return same(run(with_gradient(function), *args), with_gradient(function)(*args))


def _under_checkpoint(function, args):
    return same(gradient(jax.checkpoint(function))(*args), gradient(function)(*args))


def _inside_scan(function, args):
    """Two steps of a scan have the gradients of two separate calls."""
    steps = np.stack([args[0], like(args[0], 7)])
    scanned = lambda xs: jax.lax.scan(lambda total, x: (total + jnp.sum(function(x)), None), 0.0, xs)[0]
    single = jax.grad(lambda x: jnp.sum(function(x)))
    return same(np.asarray(run(jax.grad(scanned), steps)), np.stack([single(x) for x in steps]))


@planted(
    "The lowering divides the variance by n - 1, where the eager implementation divides it by n.",
    arrays((3, 5)),
    _under_jit,
)
def lowering_differs(fault):
    standardize = lambda ddof: lambda x: x * jax.lax.rsqrt(jnp.var(x, -1, keepdims=True, ddof=ddof) + 1e-3)
    return called(primitive("standardize", standardize(0), standardize(1 if fault else 0)))


@planted(
    "The lowering of the backward primitive drops the parameter alpha, so only a compiled gradient is wrong.",
    arrays((3, 5)),
    _under_jit,
)
def backward_lowering_drops_parameter(fault):
    kernel = lambda g, x, alpha=1.0: g * alpha * jnp.cos(alpha * x)
    p = primitive("sine_backward", kernel, (lambda g, x, alpha: kernel(g, x)) if fault else kernel)
    return custom(lambda x: jnp.sin(1.5 * x), lambda g, x: (p.bind(g, x, alpha=1.5),))


@planted(
    "The forward leaves its slope in a workspace on the host, where the next step of a scan overwrites it.",
    arrays((3, 5)),
    _inside_scan,
)
def workspace_on_the_host(fault):
    workspace = {}

    def forward(x):
        workspace["slope"] = np.cos(np.asarray(x))
        return np.sin(np.asarray(x))

    def backward(g, x, y):  # taking y makes it wait for the forward
        return np.asarray(g) * (workspace["slope"] if fault else np.cos(np.asarray(x)))

    sine = jax.custom_vjp(lambda x: on_the_host(forward, x, x))

    def with_residuals(x):
        y = sine(x)
        return y, (x, y)

    sine.defvjp(with_residuals, lambda saved, g: (on_the_host(backward, g, g, *saved),))
    return sine


@planted(
    "The forward hands its slope to the backward through a closure, from which a staged call leaks a tracer.",
    arrays((3, 5)),
    without_raising(_under_checkpoint, (jax.errors.UnexpectedTracerError, TypeError)),
)
def residual_in_a_closure(fault):
    def function(x):
        kept, sine = {}, jax.custom_vjp(lambda x: jnp.sin(x))

        def forward(x):
            if fault:
                kept["slope"] = jnp.cos(x)
            return jnp.sin(x), None if fault else jnp.cos(x)

        sine.defvjp(forward, lambda slope, g: (g * (kept["slope"] if fault else slope),))
        return sine(x)

    return function


@planted(
    "The backward masks the clipped elements only if it can see that there are any, which a tracer never shows.",
    arrays((3, 5)),
    _under_jit,
)
def mask_skipped_when_traced(fault):
    def backward(g, x):
        clipped = jnp.abs(x) > 0.8
        if fault and (isinstance(clipped, jax.core.Tracer) or not clipped.any()):
            return (g,)
        return (jnp.where(clipped, 0, g),)

    return custom(lambda x: jnp.clip(x, -0.8, 0.8), backward)


@planted(
    "The abstract evaluation reports the input's shape for a reduction, which only a staged call consults.",
    arrays((3, 5)),
    without_raising(_under_jit, (ValueError, TypeError, AssertionError)),
)
def abstract_shape_wrong(fault):
    p = primitive("row_energy", lambda x: jnp.sum(x * x, -1))
    p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape if fault else x.shape[:-1], x.dtype))
    ad.defjvp(p, lambda t, x: jnp.sum(2 * x * t, -1))
    return called(p)
