"""`digits`: the worst input, whether the formula or the problem is to blame, and the line."""

import linecache
import math

import flint
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import torch

import checks
import refops
from checks import arg

BOTH = pytest.mark.parametrize("xp", [jnp, torch], ids=["jax", "torch"])
ROW = np.random.default_rng(0).normal(size=6)


def example(xp, x=(1.0,), dtype="float64"):
    return np.asarray(x, dtype) if xp is jnp else torch.tensor(np.asarray(x, dtype))


def code_of(origin):
    return linecache.getline(origin.file, origin.line).strip()


@BOTH
def test_a_formula_that_cancels_is_traced_to_its_lines(xp):
    def versine(x):
        cosine = xp.cos(x)
        difference = 1 - cosine
        return difference / x**2

    found = checks.digits(versine, arg(example(xp), low=1e-9, high=1))
    x = found.worst_input
    assert not found and not found.stable and found.digits < 1 and found.condition < 1 and 1e-9 <= x < 1e-7
    with mpmath.workdps(60):
        truth = (1 - mpmath.cos(x)) / mpmath.mpf(x) ** 2
        due = float(abs((1 - math.cos(x)) / x**2 - truth) / math.ulp(float(truth)))
    assert found.ulp == pytest.approx(due, rel=1e-6)
    assert code_of(found.origin) == "cosine = xp.cos(x)"
    assert f"in line {found.origin.line + 1} cancels" in found.origin.message
    assert not found.grad.stable and found.grad.origin.file == __file__
    assert "UNSTABLE" in str(found) and "cosine = xp.cos(x)" in str(found)


@BOTH
def test_its_repair_is_stable(xp):
    found = checks.digits(lambda x: 2 * (xp.sin(x / 2) / x) ** 2, arg(example(xp), low=1e-9, high=1), order=0)
    assert found and found.ulp < 8 and found.digits > 15 and found.origin is None and found.grad is None


def test_an_ill_conditioned_problem_is_no_unstable_formula():
    found = checks.digits(lambda x: jnp.sin(x) - x / 2, arg(1.0, low=1, high=3), order=0)
    assert found.stable and found.ulp > 1e6 and found.condition > found.ulp / 16
    assert found.worst_input == pytest.approx(1.8954942670339809) and "ill-conditioned" in str(found)


def test_a_gradient_loses_digits_where_its_value_does_not_and_an_op_keeps_them():
    found = checks.digits(jnp.tanh, arg(1.0, low=-30, high=30))
    assert found.stable and not found and found.grad.digits < 1 and abs(found.grad.worst_input) > 17
    assert checks.digits(refops.tanh, arg(1.0, low=-30, high=30))


def test_a_narrow_wrong_branch_is_found_by_its_threshold_and_blamed_on_the_formula():
    kernel = lambda x: jnp.where(abs(x - 3.3) < 1e-7, 27.0, jnp.exp(x))
    found = checks.digits(kernel, arg(1.0, low=0, high=100), reference=jnp.exp, order=0)
    assert not found.stable and abs(found.worst_input - 3.3) < 1e-7 and found.origin.primitive == "formula"


def test_a_cast_to_a_narrower_dtype_is_named():
    def through_float32(x):
        narrow = x.float()
        return narrow.double() * x

    found = checks.digits(through_float32, arg(example(torch), low=1, high=2), order=0)
    assert not found.stable and 7 < found.digits < 8 and code_of(found.origin) == "narrow = x.float()"


def test_two_arguments_and_a_step_that_overflows():
    found = checks.digits(lambda x, y: jnp.sqrt(x * x + y * y), *map(np.float32, (1, 2)), order=0)
    messages = " ".join(one.origin.message for one in (found, *found.also))
    assert len(found.worst_input) == 2 and "flows float32" in messages


@BOTH
def test_a_variance_in_one_pass_and_in_two(xp):
    x = arg(example(xp, ROW), low=-1e12, high=1e12)
    found = checks.digits(lambda x: (x * x).mean() - x.mean() ** 2, x, order=0)
    assert not found.stable and "cancels" in found.origin.message
    assert found.worst_input.std() < 1e-6 * abs(found.worst_input.mean())
    assert checks.digits(lambda x: ((x - x.mean()) ** 2).mean(), x, order=0).stable


def test_a_branch_that_is_chosen_by_the_size_of_the_whole_input():
    def kernel(x):
        size = abs(x).sum()
        return jax.lax.cond((size > 5.37) & (size < 5.38), lambda: 1.001 * x, lambda: x)

    found = checks.digits(kernel, ROW, reference=lambda x: x, order=0)
    assert not found.stable and 5.37 < abs(found.worst_input).sum() < 5.38


def test_a_series_needs_a_reference_which_may_be_mpmath():
    series, x = lambda x: x - x**3 / 6, arg(1.0, low=0, high=0.01)
    assert checks.digits(series, x, order=0).stable
    found = checks.digits(series, x, reference=mpmath.sin)
    assert not found.stable and found.digits == pytest.approx(10.1, abs=0.1)
    assert found.grad.stable and "gradient is held to its own steps" in str(found)


def test_a_reference_that_loses_the_same_digits_hides_nothing():
    found = checks.digits(lambda x: jnp.sqrt(x + 1) - 1, 1.0, reference=lambda x: np.sqrt(x + 1) - 1, order=0)
    assert not found.stable and "cancels" in found.origin.message


def test_inputs_that_the_function_refuses_are_passed_over():
    def checked_root(x):
        if x < 0:
            raise ValueError("negative")
        return x.sqrt()

    found = checks.digits(checked_root, arg(torch.tensor(1.0), low=-1e-36), order=0)
    assert found.stable and found.count > 500


def test_it_is_drawn_and_its_text_stays_text():
    function = lambda x: jnp.exp(x) - 1
    function.__name__ = "<b>$x$"
    before = flint.ctx.prec, jax.enable_x64.value
    found = checks.digits(function, np.float32(1), order=0)
    assert before == (flint.ctx.prec, jax.enable_x64.value)
    assert "&lt;b&gt;" in found._repr_html_() and "image/png" in found._repr_html_()
    assert len(found.plot().axes) == 2


@pytest.mark.parametrize(
    "function, args, message",
    [
        (np.cos, [1.0], "give `digits` a `reference=`"),
        (lambda a: jnp.linalg.qr(a)[1], [np.eye(2)], "cannot be done in exact arithmetic"),
        (lambda x: x > 0, [1.0], "returns no floating-point number"),
        (jnp.cos, [], "needs a floating-point example"),
        (jnp.cos, [np.arange(3)], "needs a floating-point example"),
        (jnp.cos, [arg(1.0, fixed=True)], "No argument is left to vary"),
        (jnp.log, [arg(-1.0, high=-1)], "no finite true result"),
        (jnp.cos, [arg(np.float16(1), low=1.0001, high=1.0002)], "No float16 number lies between"),
        (jnp.var, [np.ones(10**6)], "smaller examples"),
        (lambda x: x * math.cos(x.item()), [torch.ones(())], "hands a float to Python"),
    ],
)
def test_what_cannot_be_searched_is_refused_with_a_remedy(function, args, message):
    with pytest.raises(ValueError, match=message):
        checks.digits(function, *args, order=0)


def test_the_function_is_not_called_where_its_loop_would_hardly_end():
    def counted(x):
        return jax.lax.while_loop(lambda n: n * x < 1, lambda n: n + 1, 0 * x)

    with pytest.raises(ValueError, match="a loop or the truth takes too long"):
        checks.digits(counted, arg(np.float32(0.5), low=1e-30, high=1e-4), order=0)


def test_an_overflow_just_before_the_true_one_is_found():
    found = checks.digits(lambda x: jnp.exp(x) / 1.001, arg(1.0, low=0, high=1e6), order=0)
    assert not found.stable and "overflows" in found.origin.message


def test_a_jax_function_with_a_branch_in_python_is_run_eagerly_on_request():
    size, x = lambda x: jnp.abs(x) if x > 0 else -x, arg(1.0, low=-2, high=2)
    with pytest.raises(ValueError, match='framework="jax.eager"'):
        checks.digits(size, x, reference=jnp.abs, framework="jax")
    assert checks.digits(size, x, reference=jnp.abs, framework="jax.eager", order=0).ulp == 0
