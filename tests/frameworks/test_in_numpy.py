"""The primitives that the host evaluates in NumPy give what JAX gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from checks.frameworks.jax import in_numpy
from refops.toolkit import FlatJaxpr

RNG = np.random.default_rng(0)
X, ROWS, PLACES = RNG.normal(size=(4, 5, 6)), RNG.integers(4, size=(3, 2)), RNG.integers(5, size=(4, 7, 6))
SQUARES = RNG.normal(size=(3, 5, 5)) + 1j * RNG.normal(size=(3, 5, 5))
PICKS = [
    lambda x: x[ROWS],
    lambda x: x[:, ROWS, 1:4],
    lambda x: x[ROWS, :, ROWS],
    lambda x: jnp.take_along_axis(x, PLACES, 1),
    jax.vmap(lambda x: x[ROWS[0]], 2),
]
OPTIONS = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")


def assert_alike(function, *arrays):
    """For each of its steps that has a form of its own for one draw."""
    with jax.enable_x64(True):
        program, seen = FlatJaxpr(jax.make_jaxpr(function)(*arrays)), []

        class Both:
            constant = staticmethod(lambda value, aval: np.asarray(value, aval.dtype))

            @staticmethod
            def apply(equation, inputs):
                due = list(map(np.asarray, equation.bind(inputs)))
                if equation.primitive in in_numpy._BY_DRAW:
                    seen.append(equation.primitive)
                    for ours, theirs in zip(in_numpy.evaluate(equation, [x[None] for x in inputs]), due, strict=True):
                        np.testing.assert_allclose(ours, theirs[None], rtol=1e-10, atol=1e-12, strict=True)
                return due

        program.run(arrays, Both)
    assert seen


@pytest.mark.parametrize("pick", PICKS)
def test_gathers_and_their_gradients(pick):
    assert_alike(jax.value_and_grad(lambda x: (pick(x) ** 2).sum()), X)


@pytest.mark.parametrize("a", [SQUARES.real, X, X.mT, np.zeros((2, 2))])
def test_lu(a):
    assert_alike(lax.linalg.lu, a)


def test_triangular_solves():
    for values in itertools.product([False, True], repeat=len(OPTIONS)):
        options = dict(zip(OPTIONS, values, strict=True))
        assert_alike(lambda a, b, options=options: lax.linalg.triangular_solve(a, b, **options), SQUARES, SQUARES[::-1])


@pytest.mark.parametrize("reduce", [lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min])
@pytest.mark.parametrize("length", [2, 16])
def test_many_short_rows_are_reduced_as_few_are(reduce, length):
    rows = RNG.choice([np.nan, np.inf, -np.inf, 0, *RNG.normal(size=60)], (2, 1000, length))
    (equation,) = FlatJaxpr(jax.make_jaxpr(lambda x: reduce(x, (1,)))(rows[0])).equations
    with np.errstate(invalid="ignore"):
        (together,), apart = in_numpy.evaluate(equation, [rows]), [in_numpy.evaluate(equation, [x[None]]) for x in rows]
    np.testing.assert_allclose(together, np.concatenate([y for (y,) in apart]), rtol=0, atol=1e-13, strict=True)
