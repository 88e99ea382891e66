"""Structured, reduced and complex ops against mpmath loops: value, both modes, and the second derivative."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refops
from refops.toolkit import widen
from tests.references.loops import LOOPS
from tests.references.small import small_arguments

CHECKED = [
    pytest.param(op, params, complex_, id=f"{op.name}-{i}{'-complex' * complex_}")
    for op in refops.OPS.values()
    for i, params in enumerate(op._declared.variants)
    for complex_ in {False, op._declared.inputs.complex}
    if complex_ or not op._declared.inputs.elementwise or "reduction" in params
]
to_mp = np.vectorize(lambda x: mp.mpmathify(complex(x)) if np.iscomplexobj(x) else mp.mpf(float(x)), otypes=[object])


def assert_certified(actual, exact):
    exact = np.asarray(exact, object).astype(complex)
    assert np.shape(actual) == exact.shape
    np.testing.assert_allclose(actual, exact, rtol=2**-40, atol=2**-44 * max(np.abs(exact).max(), 1e-3))


@pytest.mark.parametrize(("op", "params", "complex_"), CHECKED)
def test_against_mpmath(op, params, complex_, request):
    assert op.name in LOOPS, f"add a definition of {op.name} to tests/references/loops.py"
    if not (complex_ and op._declared.inputs.elementwise):  # only these certify XLA's own complex functions
        request.getfixturevalue("hasty_compilation")
    rng = np.random.default_rng(1)
    arrays = small_arguments(op, params, rng, complex_)
    steps = [t if t.dtype.kind in "fc" else None for t in small_arguments(op, params, rng, complex_)]
    if params.get("padding_idx") is not None:
        steps[1][params["padding_idx"]] = 0  # that row's gradient is cut on purpose

    def moved(s, arrays, steps, convert=lambda x: x):
        return [x if t is None else convert(x) + s * convert(t) for x, t in zip(arrays, steps, strict=True)]

    @refops.oracle
    @jax.jit
    def measure(arrays, steps):
        line = lambda s: jax.tree.leaves(op(*moved(s, arrays, steps), **params))[0] * 1.0
        value = line(0.0)
        forward = jax.jvp(lambda s: jax.jvp(line, (s,), (1.0,))[1], (0.0,), (1.0,))

        # One cotangent for each real number of the result. `jacrev` of `jacrev` would take one for each pair of them.
        units = np.array([1, -1j] if jnp.iscomplexobj(value) else [1])
        basis = jnp.kron(units[:, None], jnp.eye(value.size)).astype(value.dtype).reshape(-1, *value.shape)
        twice = jax.value_and_grad(jax.grad(lambda s, cotangent: (cotangent * line(s)).real.sum()))
        reverse = jax.vmap(twice, (None, 0))(0.0, basis)
        return value, forward, [(units.conj() @ y.reshape(len(units), -1)).reshape(value.shape) for y in reverse]

    # Given float32, `oracle` would trace all this in both dtypes.
    value, forward, reverse = measure(*jax.tree.map(widen, (arrays, steps)))
    with mp.workprec(300):
        h, settings = mp.ldexp(1, -60), {**op._declared.defaults, **params}
        below, at, above = (LOOPS[op.name](*moved(s, arrays, steps, to_mp), **settings) for s in (-h, 0, h))
        first, second = (above - below) / (2 * h), (above - 2 * at + below) / h**2
    assert_certified(value, at)
    assert_certified(forward[0], first)
    assert_certified(reverse[0], first)
    assert_certified(forward[1], second)
    assert_certified(reverse[1], second)


def test_grouped_queries_share_consecutive_heads():
    rng = np.random.default_rng(2)
    q, k, v = rng.normal(size=(1, 4, 2, 3)), rng.normal(size=(1, 2, 5, 3)), rng.normal(size=(1, 2, 5, 2))
    exact = LOOPS["attention"](to_mp(q), to_mp(k), to_mp(v), np.ones((1, 4, 2, 5), bool), True, None)
    assert_certified(refops.oracle(refops.attention)(q, k, v, causal=True), exact)


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    total = lambda weight: refops.embedding(np.array([0, 1, 1]), weight, padding_idx=-1).sum()
    assert jax.grad(total)(np.ones((2, 1), "float32")).tolist() == [[1], [0]]


def test_ties_share_the_gradient_of_sort():
    (gradient,) = jax.vjp(refops.sort, np.float32([2, 1, 2]))[1](np.float32([1, 10, 20]))
    assert gradient.tolist() == [15, 1, 15]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: refops.softmax(x)[0], np.exp(-40)),
        (lambda x: refops.log_softmax(x)[0], np.exp(-40)),
        (lambda x: refops.cross_entropy(x[None], np.array([0]))[0], -np.exp(-40)),
    ],
)
def test_saturated_rows_keep_their_gradient_in_float32(function, expected):
    np.testing.assert_allclose(jax.grad(function)(np.float32([40, 0])), [expected, -expected], rtol=1e-6)
