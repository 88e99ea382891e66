"""An op against its mpmath loop along a random line: the value, and two derivatives in both modes."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

from refops.toolkit import in_float64, widen
from tests.references.loops import LOOPS

to_mp = np.vectorize(lambda x: mp.mpmathify(complex(x)) if np.iscomplexobj(x) else mp.mpf(float(x)), otypes=[object])


def assert_certified(actual, exact):
    exact = np.asarray(exact, object).astype(complex)
    assert np.shape(actual) == exact.shape
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=1e-3)
    np.testing.assert_allclose(actual, exact, rtol=2**-40, atol=2**-44 * largest, equal_nan=False)


def random_steps(arrays):
    """A direction for each floating array. It has no structure, so it also shows what an op must not read."""
    rng = np.random.default_rng(7)

    def step(x):
        real, imaginary = rng.uniform(-2, 2, (2, *x.shape))
        return np.complex64(real + 1j * imaginary) if x.dtype.kind == "c" else np.float32(real)

    return [step(x) if x is not None and x.dtype.kind in "fc" else None for x in arrays]


def moved(s, arrays, steps, convert=lambda x: x):
    return [x if t is None else convert(x) + s * convert(t) for x, t in zip(arrays, steps, strict=True)]


def measured(function, arrays, steps):
    """In float64: the values, the two derivatives in forward mode, and those in reverse mode. Each lists the outputs.

    Integer outputs after the first are left out.
    """

    @in_float64
    @jax.jit
    def measure(arrays, steps):
        def outputs(s):
            first, *others = jax.tree.leaves(function(*moved(s, arrays, steps)))
            return [first * 1.0, *(y for y in others if jnp.issubdtype(y.dtype, jnp.inexact))]

        line = lambda s: jnp.concatenate([y.ravel() for y in outputs(s)])
        values = outputs(0.0)
        forward = jax.jvp(lambda s: jax.jvp(line, (s,), (1.0,))[1], (0.0,), (1.0,))

        # One cotangent for each real number of the result. `jacrev` of `jacrev` would take one for each pair of them.
        units = np.array([1, -1j] if jnp.iscomplexobj(forward[0]) else [1])
        basis = jnp.kron(units[:, None], jnp.eye(forward[0].size)).astype(forward[0].dtype)
        twice = jax.value_and_grad(jax.grad(lambda s, cotangent: (cotangent * line(s)).real.sum()))
        reverse = jax.vmap(twice, (None, 0))(0.0, basis)
        return values, forward, [units.conj() @ y.reshape(len(units), -1) for y in reverse]

    # Given float32, it would trace all this in both dtypes.
    values, forward, reverse = measure(*jax.tree.map(widen, (arrays, steps)))

    def apart(flat):
        parts = np.split(flat, np.cumsum([y.size for y in values])[:-1])
        return [part.reshape(y.shape) for part, y in zip(parts, values, strict=True)]

    return values, [apart(flat) for flat in forward], [apart(flat) for flat in reverse]


def differenced(loop, arrays, steps):
    """The values, first derivatives and second derivatives of a loop. Each lists the outputs."""

    def outputs(s):
        with np.errstate(invalid="ignore"):  # NaN stands where nothing may be read
            point = moved(s, arrays, steps, to_mp)
        result = loop(*point)
        listed = [np.asarray(y, object) for y in (result if isinstance(result, tuple) else (result,))]
        return listed, [np.where(y == -np.inf, 0, y) for y in listed]  # a log-sum-exp of nothing stays as it is

    with mp.workprec(300):
        h = mp.ldexp(1, -60)
        (_, below), (values, at), (_, above) = map(outputs, (-h, 0, h))
        first = [(c - a) / (2 * h) for a, c in zip(below, above, strict=True)]
        second = [(c - 2 * b + a) / h**2 for a, b, c in zip(below, at, above, strict=True)]
    return values, first, second


def aligned(name, exact, actual):
    """Each eigenvector, and each pair of singular vectors, with the sign that the op chose."""
    signs_like = lambda vectors, chosen: np.where((vectors * chosen).sum(-2, keepdims=True) < 0, -1, 1)
    if name == "eigh":
        return exact[0], exact[1] * signs_like(exact[1], actual[1])
    if name == "svd":
        signs = signs_like(exact[0], actual[0])
        return exact[0] * signs, exact[1], exact[2] * signs.mT
    return exact


def certify(op, *arrays, steps=None, **params):
    assert op.name in LOOPS, f"add a definition of {op.name} to tests/references/loops.py"
    steps, settings = steps or random_steps(arrays), {**op._declared.defaults, **params}
    values, forward, reverse = measured(functools.partial(op, **params), arrays, steps)
    loop = lambda *xs: aligned(op.name, LOOPS[op.name](*xs, **settings), values)
    at, first, second = differenced(loop, arrays, steps)
    for actual, exact in zip([values, *forward, *reverse], [at, first, second, first, second], strict=True):
        for actual_output, exact_output in zip(actual, exact, strict=True):
            assert_certified(actual_output, exact_output)
