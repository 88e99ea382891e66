"""Faults that show only when some gradients are not wanted, or some results are not used."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from corpus.rules.in_jax._parts import arrays, called, gradient, like, loss, primitive, run, same
from corpus.rules.rule import planter, without_raising

planted = planter("wanted", "jax")


def _only(*wanted):
    """The proof that these gradients are the same whether or not the others are wanted too."""

    def proof(function, args):
        some, every = run(lambda *args: (jax.grad(loss(function), wanted)(*args), gradient(function)(*args)), *args)
        return same(some, [every[i] for i in wanted])

    return proof


def _second_result_alone(function, args):
    """Leaving the first result out is the same as giving it a cotangent of zeros."""

    def both(*args):
        (first, second), pull = jax.vjp(function, *args)
        return gradient(lambda *args: function(*args)[1])(*args), pull((jnp.zeros_like(first), like(second)))

    return same(*run(both, *args))


def _float_as_array(function, args):
    x, number = args
    slope = jax.grad(loss(function))
    return same(*run(lambda x, array: (slope(x, number), slope(x, array)), x, number))


def _dense(t):
    return jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t


@planted(
    "The gate's term of the tangent is nested under the test that the other tangent is not a symbolic zero.",
    arrays((3, 5), (3, 5)),
    _only(1),
)
def tangent_term_nested(fault):
    glu = jax.custom_jvp(lambda x, gate: x * jax.nn.sigmoid(gate))

    def jvp(primals, tangents):
        (x, gate), (dx, dgate) = primals, tangents
        s, has_dx = jax.nn.sigmoid(gate), not isinstance(dx, SymbolicZero)
        dy = dx * s if has_dx else jnp.zeros_like(x)
        if not isinstance(dgate, SymbolicZero) and (has_dx or not fault):
            dy += x * s * (1 - s) * dgate
        return x * s, dy

    glu.defjvp(jvp, symbolic_zeros=True)
    return glu


@planted(
    "The weight is kept as a residual when it is perturbed itself, though it is the input's gradient that needs it.",
    arrays((3, 5), (5,)),
    _only(0),
)
def residual_kept_for_wrong_argument(fault):
    scaled = jax.custom_vjp(lambda x, w: jnp.sin(x) * w)

    def forward(x, w):
        keep = w.perturbed if fault else x.perturbed
        return jnp.sin(x.value) * w.value, (x.value, w.value if keep else None)

    def backward(saved, g):
        (x, w), g = saved, _dense(g)
        return g * jnp.cos(x) * (1 if w is None else w), jnp.sum(g * jnp.sin(x), 0)

    scaled.defvjp(forward, backward, symbolic_zeros=True)
    return scaled


@planted(
    "The backward returns zeros when the softmax is unused, though the log-sum-exp beside it is used.",
    arrays((3, 5)),
    _second_result_alone,
)
def unused_result_ends_backward(fault):
    plain = lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x, -1))
    function = jax.custom_vjp(plain)

    def backward(p, gs):
        if fault and isinstance(gs[0], SymbolicZero):
            return (jnp.zeros_like(p),)
        g, g_total = map(_dense, gs)
        return (p * (g - jnp.sum(g * p, -1, keepdims=True) + g_total[:, None]),)

    function.defvjp(lambda x: (plain(x.value), jax.nn.softmax(x.value)), backward, symbolic_zeros=True)
    return function


@planted(
    "The primitive's JVP rule does arithmetic on a tangent that may be an ad.Zero.",
    arrays((3, 5), (3, 5)),
    without_raising(_only(0), TypeError),
)
def zero_tangent_not_instantiated(fault):
    p = primitive("soft_hypot", lambda x, y: jnp.sqrt(x * x + y * y + 1))

    def jvp(primals, tangents):
        (x, y), (dx, dy) = primals, tangents if fault else map(ad.instantiate_zeros, tangents)
        r = p.bind(x, y)
        return r, (x * dx + y * dy) / r

    ad.primitive_jvps[p] = jvp
    return called(p)


@planted(
    "The primitive's JVP rule drops the zero tangents and then pairs the rest with the partials by position.",
    arrays((3, 5), (3, 5), (3, 5)),
    _only(2),
)
def live_tangents_misaligned(fault):
    p = primitive("lerp", lambda a, b, t: a + t * (b - a))

    def jvp(primals, tangents):
        a, b, t = primals
        if fault:
            tangents = [d for d in tangents if type(d) is not ad.Zero]
        terms = [s * d for s, d in zip((1 - t, t, b - a), tangents, strict=False) if type(d) is not ad.Zero]
        return p.bind(a, b, t), functools.reduce(jnp.add, terms)

    ad.primitive_jvps[p] = jvp
    return called(p)


@planted(
    "A temperature given as a Python float takes a static path whose backward omits that factor.",
    arrays((3, 5), 0.6),
    _float_as_array,
)
def static_float_path(fault):
    plain = lambda x, temperature: jnp.tanh(x * temperature)
    static = jax.custom_vjp(plain, nondiff_argnums=(1,))
    static.defvjp(lambda x, t: (plain(x, t),) * 2, lambda t, y, g: (g * (1 - y * y) * (1 if fault else t),))
    return lambda x, temperature: (static if isinstance(temperature, float) else plain)(x, temperature)
