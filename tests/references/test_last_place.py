"""In float64, value and gradient are right to a few ULP, also where XLA's and SciPy's own functions are not.

These inputs fill all 53 bits, so their squares are rounded. The truth is the exact form, which test_elementwise.py
holds to mpmath.
"""

import jax
import numpy as np
import pytest
from jax import lax

import refops
from benchmarks.float64_ops import compiled, errors_of, inputs_of, with_gradient
from checks.frameworks.jax import in_numpy
from refops.toolkit import TEXTBOOK, FlatJaxpr, JaxprWalker, enable_x64, run_wide

COUNT, MOST_ULP = 1000, 5
# These are held to that bound however large their condition number is.
WITH_TAILS = ["log1p", "expm1", "erf", "erfc", "erfinv", "ndtr", "log_ndtr", "logit", "tanh", "sinh", "atan", "selu"]
WITH_ZEROS = ["lgamma", "digamma", "gelu", "mish", "pow", "xlog1py", "binary_cross_entropy"]


class InNumPy(JaxprWalker):
    integer = item = stack = None  # these ops have no loops

    def constant(self, value, aval):
        return np.asarray(value, aval.dtype)[None]

    def primitive(self, equation, inputs):
        return in_numpy.evaluate(equation, inputs)


def program_of(function, arrays):
    with enable_x64(True):
        return FlatJaxpr(jax.make_jaxpr(function)(*arrays), merge=True)


def on_the_host(function, *arrays):
    with np.errstate(all="ignore"):
        return [y[0] for y in program_of(function, arrays).run([x[None] for x in arrays], InNumPy())]


def without_barriers(function, *arrays):
    """As the judge compiles it for a device. XLA is then free to regroup every step."""
    program = program_of(function, arrays)
    return compiled(lambda *xs: run_wide(program, xs), *arrays)


@pytest.mark.parametrize("run", [compiled, on_the_host])
@pytest.mark.parametrize("name", WITH_TAILS + WITH_ZEROS)
def test_value_and_gradient(name, run):
    op = refops.OPS[name]
    for errors in errors_of(op, inputs_of(op, COUNT), run):
        assert np.max(errors.ulp if name in WITH_TAILS else errors.scaled) <= MOST_ULP


@pytest.mark.parametrize("name", ["log1p", "ndtr"])
def test_no_refinement_needs_a_barrier(name):
    op = refops.OPS[name]
    assert max(errors.ulp.max() for errors in errors_of(op, inputs_of(op, COUNT), without_barriers)) <= MOST_ULP


def test_the_slope_of_a_quotient_needs_no_square():
    x, y = np.array([1e-200, 1e200]), np.array([1e-180, 1e180])
    np.testing.assert_allclose(without_barriers(with_gradient(refops.divide), x, y)[2], [-1e160, -1e-160], rtol=1e-15)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("lgamma", -2.68, -2.54), ("lgamma", 1.2, 1.8), ("digamma", 1.4616321, 1.4616322)]
)
def test_where_the_usual_series_cancel(name, low, high):
    x = np.random.default_rng(0).uniform(low, high, COUNT)
    assert errors_of(refops.OPS[name], [x])[0].ulp.max() <= MOST_ULP


def test_a_users_own_erfc_has_a_right_truth_on_the_host():
    assert errors_of(lax.erfc, inputs_of(refops.erfc, COUNT), on_the_host)[0].ulp.max() <= MOST_ULP


def test_the_plain_formulas_miss_the_bound():
    with TEXTBOOK(True):
        value, slope = errors_of(refops.erfc, inputs_of(refops.erfc, COUNT))
    assert min(value.ulp.max(), slope.ulp.max()) > 10 * MOST_ULP


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_TAILS + WITH_ZEROS)
def test_value_and_gradient_on_a_gpu(name):
    with jax.default_device(jax.devices("gpu")[0]):
        test_value_and_gradient(name, compiled)
