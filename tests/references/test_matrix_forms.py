"""Products and linear algebra on shapes and matrices that random arguments do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refops
from refops.toolkit import in_float64
from tests.references.certify import assert_certified, certify, differenced, measured, random_steps
from tests.references.loops import LOOPS, exp, log
from tests.references.small import normal, small_arguments

pytestmark = pytest.mark.usefixtures("hasty_compilation")
LINEAR_ALGEBRA = pytest.mark.parametrize(
    "op",
    [
        refops.OPS[name]
        for name in ("cholesky", "solve", "solve_triangular", "inv", "det", "slogdet", "qr", "eigh", "svd")
    ],
    ids=lambda op: op.name,
)
# It is orthogonal without a rounding, so values that it mixes stay exactly equal.
HADAMARD = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]) / 2


@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (3, 7), (16, 4), (37, 6)])
def test_grouped_matmul_with_empty_and_uneven_groups(rows, groups):
    """Whole numbers make every sum exact."""

    @jax.jit
    def measure(x, w, sizes, cotangent):
        y, pull_back = jax.vjp(lambda x, w: refops.grouped_matmul(x, w, sizes), x, w)
        return y, *pull_back(cotangent)

    rng = np.random.default_rng(0)
    for _ in range(200):
        shares = rng.dirichlet(np.full(groups, rng.choice([0.1, 1, 10])))
        sizes = rng.multinomial(rng.choice([rows, rng.integers(rows + 1)]), shares)
        x, w, cotangent = (np.float32(rng.integers(-9, 10, shape)) for shape in ((rows, 3), (groups, 3, 2), (rows, 2)))
        x[sizes.sum() :] = w[sizes == 0] = np.nan
        y, dx, dw = np.zeros_like(cotangent), np.zeros_like(x), np.zeros_like(w)
        for row, group in enumerate(np.repeat(np.arange(groups), sizes)):
            y[row], dx[row] = x[row] @ w[group], w[group] @ cotangent[row]
            dw[group] += np.outer(x[row], cotangent[row])
        for actual, expected in zip(measure(x, w, sizes, cotangent), (y, dx, dw), strict=True):
            np.testing.assert_array_equal(actual, expected, err_msg=f"sizes {sizes}")


@pytest.mark.parametrize("scales", [(), (5, 1), (9,), (3, 2), (2, 3)], ids=str)
def test_dequantize_with_any_layout_of_scales(scales):
    certify(refops.dequantize, *normal((5, 9), scales))


def test_a_block_is_a_power_of_two_before_it_is_an_even_share():
    assert refops.dequantize(np.ones(6), np.array([1.0, 2])).tolist() == [1, 1, 1, 1, 2, 2]
    assert refops.dequantize(np.ones(12), np.arange(4.0)).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    "scales", [((), ()), ((3, 1), (1, 5)), ((), (5,)), ((3, 3), (3, 2)), ((2, 2), (1, 5)), ((3, 1), (5, 3))], ids=str
)
def test_scaled_matmul_with_any_layout_of_scales(scales):
    certify(refops.scaled_matmul, *normal((3, 9), (9, 5), *scales))


@pytest.mark.parametrize("shape", [(4, 4), (3, 5)], ids=["square", "wide"])
@pytest.mark.parametrize("op", [refops.qr, refops.svd], ids=lambda op: op.name)
def test_factorisations_of_matrices_that_are_not_tall(op, shape):
    certify(op, *normal(shape))


@pytest.mark.parametrize("op", [refops.solve, refops.solve_triangular], ids=lambda op: op.name)
def test_one_vector_serves_a_batch_of_systems(op):
    certify(op, *normal((2, 3, 3), 3))


@pytest.mark.parametrize(
    ("op", "n"), [(refops.fft, 4), (refops.rfft, 7), (refops.irfft, 4), (refops.irfft, 13), (refops.irfft, 14)]
)
def test_transforms_that_cut_or_pad(op, n):
    real, imaginary = normal((2, 6), (2, 6))
    certify(op, real if op is refops.rfft else real + 1j * imaginary, n=n)


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_det_at_every_rank(order):
    """Derivatives that vanish are held to the size of those of the other matrices of the batch."""
    left, right = np.random.default_rng(0).integers(-4, 5, (2, order, order)) / 2
    products = [left[:, :rank] @ right[:rank] for rank in range(order + 1)]
    diagonals = [np.diag(np.arange(1.0, order + 1) * (np.arange(order) >= zeros)) for zeros in range(1, order)]
    certify(refops.det, np.stack(products + diagonals))


@pytest.mark.parametrize(("dtype", "large", "rtol"), [("float32", 2.0**24, 2**-19), ("float64", 2.0**60, 2**-40)])
def test_the_gradient_of_det_when_one_row_is_large(dtype, large, rtol):
    """The other singular values are then below a rounding of the first, though the matrix is far from singular."""
    a = (np.eye(4) + 1) * np.array([large, 1, 1, 1])[:, None]
    cofactors = (5 * np.eye(4) - 1) * np.array([1, large, large, large])[:, None]
    with jax.enable_x64(dtype == "float64"):
        np.testing.assert_allclose(jax.grad(refops.det)(a.astype(dtype)), cofactors, rtol=rtol)


def symmetric_functions(values, exp, log):
    return tuple(y.sum(-1) for y in (exp(values), log(values + 1), values**2, values**3, values.sum(-1)[:, None] ** 2))


def even_functions(values, exp, log):
    """A singular value is never negative, so only these are smooth where it is zero."""
    return tuple(y.sum(-1) for y in (values**2, log(values**2 + 1), exp(values**2 / 4)))


def with_values(spectra, left, right):
    """Each spectrum on a diagonal, and between two bases."""
    diagonals = [np.eye(len(left), len(right)) @ np.diag(spectrum) for spectrum in spectra]
    return np.stack([*diagonals, *(left @ diagonal @ right.T for diagonal in diagonals)])


REPEATED, ZEROS = [[1, 1, 2, 3], [0.5, 2, 2, 2], [1, 1, 3, 3], [2, 2, 2, 2]], [[0, 0, 1, 2], [0, 1, 1, 2], [0, 0, 0, 0]]
TALL = np.eye(6)[[4, 0, 1, 5, 2, 3]] @ np.block([[HADAMARD, np.zeros((4, 2))], [np.zeros((2, 4)), np.eye(2)]])


@pytest.mark.parametrize(
    ("op", "functions", "a"),
    [
        pytest.param(refops.eigh, symmetric_functions, with_values(REPEATED + ZEROS, HADAMARD, HADAMARD), id="eigh"),
        pytest.param(refops.svd, symmetric_functions, with_values(REPEATED, HADAMARD[::-1], HADAMARD), id="square"),
        pytest.param(refops.svd, symmetric_functions, with_values(REPEATED, TALL, HADAMARD).mT, id="wide"),
        pytest.param(refops.svd, even_functions, with_values(ZEROS, TALL, HADAMARD), id="tall, with zeros"),
    ],
)
def test_symmetric_functions_of_repeated_values(op, functions, a):
    position, steps = 0 if op is refops.eigh else 1, random_steps([a])
    function = lambda a: functions(op(a)[position], jnp.exp, jnp.log)
    values, forward, reverse = measured(function, [a], steps)
    at, first, second = differenced(lambda a: functions(LOOPS[op.name](a)[position], exp, log), [a], steps)

    # A first derivative that comes with a second one is only as good as that. So it is taken on its own here.
    line = lambda s, a, t: function(a + s * t)
    slopes = in_float64(jax.jit(lambda *xs: (jax.jacfwd(line)(*xs), jax.jacrev(line)(*xs))))(
        0.0, a, np.float64(steps[0])
    )
    for i in range(len(values)):
        assert_certified(values[i], at[i])
        for slope, curvature in zip(slopes, (forward[1], reverse[1]), strict=True):
            assert_certified(slope[i], first[i])
            exact = second[i].astype(float)
            np.testing.assert_allclose(curvature[i], exact, rtol=0, atol=1e-6 * abs(exact).max())

    gradient = jax.grad(lambda a: sum(function(a)).sum())
    assert np.isfinite(jax.jit(lambda a, t: jax.jvp(gradient, [a], [t]))(np.float32(a), *steps)).all()


@LINEAR_ALGEBRA
def test_an_empty_batch_gives_empty_results(op):
    arrays = small_arguments(op, {}, np.random.default_rng(0))
    empty = [x[:0] for x in arrays]
    for actual, full in zip(jax.tree.leaves(op(*empty)), jax.tree.leaves(jax.eval_shape(op, *arrays)), strict=True):
        assert actual.shape == (0, *full.shape[1:])
    gradient = jax.grad(lambda *xs: sum(y.sum() for y in jax.tree.leaves(op(*xs))))(*empty)
    assert gradient.shape == empty[0].shape


@LINEAR_ALGEBRA
def test_a_nan_shows_in_the_results_of_its_own_matrix_only(op):
    a, *others = small_arguments(op, {}, np.random.default_rng(0))
    clean = jax.tree.leaves(op(a, *others))
    read = np.tri(*a.shape[1:]) if op is refops.solve_triangular else np.ones(a.shape[1:])
    for place in [..., *map(tuple, np.argwhere(read))]:
        spoilt = a.copy()
        spoilt[0][place] = np.nan
        for actual, expected in zip(jax.tree.leaves(op(spoilt, *others)), clean, strict=True):
            assert np.isnan(np.asarray(actual)[0]).any(), f"NaN at {place}"
            np.testing.assert_array_equal(np.asarray(actual)[1:], np.asarray(expected)[1:])


@pytest.mark.parametrize("op", [refops.eigh, refops.svd], ids=lambda op: op.name)
def test_a_nan_shows_in_the_gradient_of_its_own_matrix_only(op):
    a = np.float32([np.diag([np.nan, 1]), np.diag([2, 1])])
    gradient = jax.grad(lambda a: (op(a)[0 if op is refops.eigh else 1] ** 2).sum())(a)
    np.testing.assert_allclose(gradient[1], 2 * a[1], rtol=2**-19)
    assert np.isnan(gradient[0]).any()


def test_a_matrix_of_order_zero_has_a_determinant_of_one():
    assert refops.det(np.zeros((2, 0, 0))).tolist() == [1, 1]
    assert [y.tolist() for y in refops.slogdet(np.zeros((2, 0, 0)))] == [[1, 1], [0, 0]]
