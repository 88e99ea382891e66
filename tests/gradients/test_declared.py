"""What a user can declare to `assert_gradients`, and the thresholds that `edges=True` finds by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.laws.helpers import fault

MATRIX = jnp.array([[4.0, 1, 0.5], [1, 3, 0.2], [0.5, 0.2, 5]])


def with_slope(function, slope):
    function = jax.custom_jvp(function)
    function.defjvp(lambda p, t: (function(*p), slope(*p) * t[0]))
    return function


def test_a_structure_is_kept_and_is_suggested():
    cholesky = lambda a: jax.scipy.linalg.cholesky(a)
    assert 'pass checks.arg(a, structure="symmetric")' in fault(cholesky, MATRIX, laws=False)
    assert checks.assert_gradients(cholesky, checks.arg(MATRIX, structure="positive_definite"), laws=False).ok
    wrong = lambda a: cholesky(a + 0.01 * (a - jax.lax.stop_gradient(a)))
    assert "1.01 times" in fault(wrong, checks.arg(MATRIX, structure="positive_definite"), laws=False)


def test_bounds_are_kept_and_an_element_on_one_is_still_judged(torch):
    p, target = torch.tensor([0.2, 0.9999, 0.5]), torch.tensor([0.0, 1.0, 1.0])
    bounded = [checks.arg(x, low=0, high=1) for x in (p, target)]
    assert checks.assert_gradients(torch.nn.functional.binary_cross_entropy, *bounded).ok
    wrong_near_one = with_slope(jnp.log, lambda x: jnp.where(x < 1.5, 2, 1) / x)
    assert "x[0]" in fault(lambda x: wrong_near_one(x), checks.arg(jnp.array([1.0, 2.0]), low=1), laws=False)


@pytest.mark.parametrize(
    ("example", "words"),
    [
        (checks.arg(-MATRIX, low=0), "declared with low=0, but is not so"),
        (checks.arg(jnp.tril(MATRIX), structure="symmetric"), "but is not so"),
        (checks.one_of(1.0, 2.0), "`one_of` is for `verify`"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(example, words):
    with pytest.raises(ValueError, match=words):
        checks.assert_gradients(jnp.sin, example)


def fixed_point(tolerance, factor=1.0):
    """Solves y = 0.9 cos(y) tanh(p), with `factor` times the implicit derivative."""

    def solve(p):
        step = lambda y: 0.9 * jnp.cos(y) * jnp.tanh(p)
        return jax.lax.while_loop(lambda y: jnp.abs(step(y) - y).max() > tolerance, step, jnp.zeros_like(p))

    def slope(p):
        y = solve(p)
        return factor * 0.9 * jnp.cos(y) / jnp.cosh(p) ** 2 / (1 + 0.9 * jnp.sin(y) * jnp.tanh(p))

    return with_slope(solve, slope)


def test_a_solvers_tolerance_is_named_and_can_be_declared():
    p = jnp.array([0.1, -0.7, -0.92])
    assert "pass its tolerance as `precision=`" in fault(fixed_point(1e-4), p, laws=False)
    assert "`precision` states: 0.01%" in str(checks.assert_gradients(fixed_point(1e-4), p, precision=1e-4))


@pytest.mark.parametrize("size", [3, 2**12])
def test_a_wrong_rule_is_no_tolerance(size):
    p = jnp.linspace(0.1, 0.9, size)
    assert "precision=" not in fault(fixed_point(1e-6, 1.02), p, laws=False)
    assert "times the slope" in fault(fixed_point(1e-4, 1.02), p, precision=1e-4, laws=False)


@pytest.mark.parametrize(
    ("is_inside", "case"),
    [(lambda x: x * x < 1e-4, "0.01"), (lambda x: jnp.abs(x - 3) < 1e-3, "2.999"), (lambda x: x == 7, "at.7")],
)
def test_both_sides_of_a_threshold_are_tried(is_inside, case):
    function = with_slope(
        jnp.sin, lambda x: jnp.where(is_inside(x), 1.01, 1) * jnp.cos(x) + 5 * (x == 7) * is_inside(x)
    )
    x = jnp.array([0.5, -1.0])
    assert checks.assert_gradients(function, x, laws=False).ok
    assert case in fault(function, x, edges=True, laws=False)


def test_a_threshold_in_pytorch_and_a_sound_series(torch):
    def softplus(limit):
        class Softplus(torch.autograd.Function):
            forward = staticmethod(lambda context, x: context.save_for_backward(x) or x.exp().log1p())

            @staticmethod
            def backward(context, g):
                (x,) = context.saved_tensors
                return g * torch.where((x > limit) & (x < 2 * limit), 1, x.sigmoid())

        return lambda x: Softplus.apply(x.clamp(max=80.0))

    x = torch.tensor([0.5, -1.0])
    assert "kinks.above.5" in fault(softplus(5), x, edges=True, laws=False)
    assert checks.assert_gradients(softplus(20), x, edges=True, laws=False).ok


def test_small_values_are_tried():
    function = with_slope(jnp.sin, lambda x: jnp.cos(x) + x * jnp.exp(-((x * 300) ** 2)))
    assert "Case small.1e-3" in fault(function, jnp.array([0.5, -1.0]), edges=True, laws=False)


def test_a_numpy_constant_keeps_its_width_for_everyone():
    index, weights = np.array([0, 3, 1]), np.array([0.1, 0.2, 0.3])
    function, x = lambda x: x[index] * weights, jnp.linspace(1, 2, 5)
    kept = jax.jit(function)
    kept(x)
    assert checks.assert_gradients(function, x, laws=False).ok
    assert checks.verify(function, function, x, cases=["example"]).coverage.gradients == ("x",)
    assert refops.oracle(function)(x).dtype == np.float64 and jax.jit(lambda x: function(x))(x).dtype == np.float32


def test_a_function_that_checks_its_own_domain(torch):
    p, target = torch.tensor([0.2, 0.9999, 0.5]), torch.tensor([0.0, 1.0, 1.0])
    loss = torch.nn.functional.binary_cross_entropy
    assert checks.assert_gradients(loss, p, target).coverage.gradients == ("input", "target")
    assert "times the slope" in fault(lambda p, t: loss(p, t + (t - t.detach()) / 50), p, target)


def test_a_threshold_beyond_which_the_function_refuses(torch):
    def function(x):
        if (x > 500).any():
            raise ValueError("too large")
        return x.sin()

    assert checks.assert_gradients(function, torch.tensor([0.5, -1.0]), edges=True, laws=False).ok
    undefined = lambda x: jnp.where(x > 500, jnp.nan, jnp.sin(x))
    report = checks.assert_gradients(undefined, jnp.array([0.5, -1.0]), edges=True, laws=False)
    assert [case for case in {r.case for r in report.results} if "500" in case] == ["kinks.below.500"]


@pytest.mark.parametrize("size", [6, 600])
def test_a_rule_of_zeros_is_no_first_guess(size):
    offset = jax.custom_jvp(lambda x: 1e4 + jnp.sin(x))
    offset.defjvp(lambda primals, tangents: (offset(*primals), 0 * tangents[0]))
    assert "disagrees with the finite differences" in fault(offset, jnp.linspace(0.1, 2, size), precision=1e-4)
