"""Faults that make forward and reverse mode differ, at the first order or the second."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from corpus.rules.in_jax._parts import arrays, called, custom, gradient, like, loss, primitive, run, same
from corpus.rules.rule import planter

planted = planter("modes", "jax")


def _forward_is_reverse(function, args):
    return same(*run(lambda x: (jax.jacfwd(loss(function))(x), jax.grad(loss(function))(x)), *args))


def _second_order_modes_agree(function, args):
    slope = jax.grad(loss(function))
    return same(*run(lambda x: (jax.jacfwd(slope)(x), jax.jacrev(slope)(x)), *args))


def _hessian_is_symmetric(function, args):
    def mixed(x, w):
        blocks = jax.jacrev(gradient(function), (0, 1))(x, w)
        return blocks[0][1], blocks[1][0].T

    return same(*run(mixed, *args))


def _hessian_is_slope_of_gradient(function, args):
    def both(x):
        slope, v = jax.grad(loss(function)), like(x, 7)
        return jax.vjp(slope, x)[1](v)[0], (slope(x + 2e-3 * v) - slope(x - 2e-3 * v)) / 4e-3

    return same(*run(both, *args))


def _linear(name, kernel, transpose):
    p = primitive(name, kernel)
    ad.deflinear2(p, lambda g, x: [transpose(g)])
    return p


def _sum_from_the_end(x):
    return jax.lax.cumsum(x, x.ndim - 1, reverse=True)


@planted(
    "The transpose of a gather stores where it should add, so a repeated index keeps one of its cotangents.",
    arrays((5,)),
    _forward_is_reverse,
)
def transpose_overwrites(fault):
    index = np.array([0, 3, 1, 3, 4, 2])

    def transpose(g):
        places = jnp.zeros(5, g.dtype).at[index]
        return places.set(g) if fault else places.add(g)

    return called(_linear("lookup", lambda x: x[index], transpose))


@planted(
    "The tangent kernel of a softmax omits the centring that its transpose has, so only forward mode is wrong.",
    arrays((5,)),
    _forward_is_reverse,
)
def tangent_kernel_wrong(fault):
    centred = lambda y, t: y * (t - jnp.sum(y * t))
    p = primitive("softmax_tangent", (lambda y, t: y * (1 - y) * t) if fault else centred)
    ad.primitive_transposes[p] = lambda g, y, t: [None, centred(y, ad.instantiate_zeros(g))]
    softmax = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    softmax.defjvps(lambda t, y, x: p.bind(y, t))
    return softmax


@planted(
    "The primitive that transposes a running sum is declared its own transpose, which only reverse over reverse uses.",
    arrays((5,)),
    _second_order_modes_agree,
    order=2,
)
def transpose_of_transpose_wrong(fault):
    forth = _linear("running_sum", lambda x: jnp.cumsum(x, -1), lambda g: back.bind(g))
    back = _linear("running_sum_transposed", _sum_from_the_end, lambda g: (back if fault else forth).bind(g))
    return lambda x: jnp.sin(forth.bind(x))


@planted(
    "The JVP rule of an RMS norm treats the saved reciprocal root as a constant.",
    arrays((5,)),
    _hessian_is_slope_of_gradient,
    order=2,
)
def statistic_constant_in_jvp(fault):
    rstd = lambda x: jax.lax.rsqrt(jnp.mean(x * x) + 1e-3)
    norm = jax.custom_jvp(lambda x: x * rstd(x))

    @norm.defjvp
    def jvp(primals, tangents):
        (x,), (t,) = primals, tangents
        r = rstd(jax.lax.stop_gradient(x) if fault else x)
        return norm(x), r * (t - x * r * r * jnp.mean(x * t))

    return norm


@planted(
    "The backward stops the weight's gradient in the input's cotangent, so one mixed block of the Hessian is zero.",
    arrays((5,), (5,)),
    _hessian_is_symmetric,
    order=2,
)
def mixed_block_lost(fault):
    def backward(g, x, w):
        return g * jnp.cos(x) * (jax.lax.stop_gradient(w) if fault else w), g * jnp.sin(x)

    return custom(lambda x, w: jnp.sin(x) * w, backward)


@planted(
    "A mask that guards a division at zero also makes the slope constant there, so the curvature at zero is lost.",
    lambda device: tuple(x.at[2].set(0) for x in arrays((5,))(device)),
    _hessian_is_slope_of_gradient,
    order=2,
)
def curvature_lost_at_zero(fault):
    sinc = jax.custom_jvp(lambda x: jnp.sinc(x / np.pi))

    def tangent(t, y, x):
        near = jnp.abs(x) < 0.1
        safe = jnp.where(near, 1, x)
        series = x * (-1 / 3 + x**2 * (1 / 30 - x**2 * (1 / 840 - x**2 / 45360)))
        slope = jnp.where(near, series, (jnp.cos(safe) - jnp.sin(safe) / safe) / safe)
        return t * (jnp.where(x == 0, 0, slope) if fault else slope)

    sinc.defjvps(tangent)
    return sinc
