"""References of NumPy, SciPy, mpmath and plain Python, which can only be called."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

import checks
from checks.core.call import Call, Role
from checks.core.case import Case
from checks.core.words import Quantity
from checks.kernels.isolation import sealed, unsealed
from checks.truth.expected import Expected
from checks.truth.reading import reading_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 16)).astype("float32")
A = (RNG.normal(size=(5, 5)) + 3 * np.eye(5)).astype("float32")
HARD = ["example", "random", "large.30", "small.1e-7", "zeros.many", "ties", "single.all", "ragged.33"]


def tensors(*arrays):
    return [torch.tensor(x) for x in arrays]


def box(function, *examples):
    call = Call.of_arrays({f"x{i}": Role.DATA for i in range(len(examples))})
    return reading_of(function, {}, call, examples, "cpu", prefers_torch=False)


def with_gradient_times(function, factor):
    def kernel(*args):
        y = function(*args)
        return y.detach() + factor * (y - y.detach())

    return kernel


def bessel(x):
    return mpmath.besseli(0, x) * mpmath.exp(-abs(x))


SUBJECTS = {
    "ufunc": (torch.special.i0e, scipy.special.i0e, [X]),
    "tiny slopes": (lambda x: 1e-6 * torch.erf(x), lambda x: 1e-6 * scipy.special.erf(x), [X]),
    "broadcast": (lambda x, y: torch.sin(x) * y, lambda x, y: np.sin(x) * y, [X, X[0]]),
    "complex": (torch.sin, np.sin, [(X + 0.1j * X[::-1]) / 4]),
    "softmax": (lambda x: x.softmax(-1), lambda x: scipy.special.softmax(x, -1), [X]),
    "sort": (lambda x: x.sort().values, np.sort, [X]),
    "solve": (torch.linalg.solve, np.linalg.solve, [A, A[0]]),
    "fft": (torch.fft.rfft, np.fft.rfft, [X]),
    "norm": (lambda x: x / x.norm(), lambda x: x / np.linalg.norm(x), [X]),
    "math": (torch.erf, math.erf, [X]),
    "mpmath": (torch.erf, mpmath.erf, [X[0]]),
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_sound_kernel_passes_and_an_error_in_its_value_or_gradient_fails(name):
    kernel, reference, examples = SUBJECTS[name]
    report = checks.verify(kernel, reference, *tensors(*examples), cases=HARD)
    assert report.ok, report
    assert len(report.coverage.gradients) == len(examples)
    assert "black box" in str(report)
    gate = checks.prepare(reference, *tensors(*examples), cases=["example"])
    assert {r.quantity for r in gate(with_gradient_times(kernel, 1.01)).failures} == {"grad"}
    with pytest.raises(AssertionError):
        gate.check(kernel(*tensors(*examples)) * 1.001)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    def run(factor):
        kernel = with_gradient_times(lambda x: x.logsumexp(-1), factor)
        x = torch.tensor(X).to(getattr(torch, dtype))
        return checks.verify(kernel, lambda x: scipy.special.logsumexp(x, -1), x, cases=["example"])

    assert run(1).ok
    assert not run(1 + (1e-6 if dtype == "float64" else 0.05)).ok


def test_kernels_of_jax_and_numpy():
    assert checks.verify(jax.scipy.special.erf, scipy.special.erf, jnp.asarray(X), cases=["example"]).ok
    assert checks.verify(np.expm1, scipy.special.expm1, X, effort="quick").ok
    assert not checks.verify(lambda x: np.exp(x) - 1, scipy.special.expm1, X, effort="quick").ok


def test_several_results_and_a_matrix_function():
    assert checks.assert_close(torch.linalg.slogdet(torch.tensor(A)), np.linalg.slogdet, A).ok
    assert checks.assert_close(torch.linalg.matrix_exp(torch.tensor(A)), scipy.linalg.expm, A).ok


def test_a_factorisation_errs_by_the_norm_of_its_matrix():
    a = torch.tensor(A + A.T)
    options = {"canonical": lambda y: (y[0], abs(y[1])), "cases": ["large+small", "one_sign"], "order": 0}
    assert checks.verify(torch.linalg.eigh, np.linalg.eigh, checks.arg(a, structure="symmetric"), **options).ok
    with pytest.raises(AssertionError):
        checks.assert_close(torch.linalg.eigvalsh(a) * 1.0002, np.linalg.eigvalsh, a)


def test_one_wrong_element_of_a_large_result_fails():
    x = RNG.normal(size=2**18).astype("float32")
    y = scipy.special.i0e(x)
    assert checks.assert_close(y, scipy.special.i0e, x).ok
    y[100_001] *= 1.0001
    with pytest.raises(AssertionError, match=r"at \[100001\]"):
        checks.assert_close(y, scipy.special.i0e, x)


@pytest.mark.parametrize(
    ("function", "slope", "x"),
    [
        (scipy.special.gammaln, mpmath.digamma, [-4847.001, -1209.997, 0.3, 25.0]),  # its poles have a period
        (np.cos, lambda x: -mpmath.sin(x), [1e-6, 0.5, 3000.1]),
        (np.log, lambda x: 1 / x, [1e-30, 1.0, 1e30]),
        (mpmath.erf, lambda x: 2 * mpmath.exp(-x * x) / mpmath.sqrt(mpmath.pi), [0.0, 1e-9, 4.0]),
    ],
)
def test_a_slope_is_within_its_own_error_of_mpmaths(function, slope, x):
    x = np.array(x)
    expected = Expected(box(function, np.array([0.5, 1.5])), Case("given", (x,), (np.ones_like(x),)), Quantity.GRAD)
    with mpmath.workdps(40):
        due = np.array([float(slope(mpmath.mpf(one))) for one in x])
    (found,), (wobble,) = expected.truth, expected.wobble
    assert np.isfinite(found).sum() >= len(x) - 2
    assert not (abs(found - due) > 4 * wobble).any()
    assert not (wobble > 1e-4 * abs(due)).any()


def test_a_gradient_that_differences_cannot_give_is_a_gap_and_no_pass():
    at_the_kink = checks.arg(torch.zeros(4), fixed=True)
    report = checks.verify(torch.abs, np.fabs, at_the_kink, effort="quick", order=2)
    assert not report.ok
    assert not report.failures
    assert "could not be judged" in str(report)
    assert "only first derivatives" in str(report)


def test_scipys_own_error_is_no_fault_of_a_float64_kernel():
    x = RNG.uniform(0.1, 30, 40)
    with mpmath.workdps(30):
        right = np.array([float(mpmath.besselj(2.5, one)) for one in x])
    assert (abs(scipy.special.jv(2.5, x) - right) / np.spacing(abs(right))).max() > 50
    assert checks.assert_close(right, lambda x: scipy.special.jv(2.5, x), x).ok
    x = np.linspace(0.1, 1, 8)
    with pytest.raises(AssertionError, match="ULP"):
        checks.assert_close(np.log1p(x) * (1 + 5e-13), np.log1p, x)
    with pytest.raises(AssertionError, match="ULP"):
        checks.assert_close(np.log1p(x) * (1 + 5e-14), mpmath.log1p, x)


def test_mpmath_gets_the_precision_that_it_needs_and_keeps_its_own():
    x, before = np.array([1e-200, 1e-8, 1.0]), mpmath.mp.prec
    reference = box(lambda x: (1 - mpmath.cos(x)) / x**2, x)
    assert reference.is_right_to_the_last_place
    assert not box(scipy.special.erf, x).is_right_to_the_last_place
    np.testing.assert_allclose(reference.values([x])[0], 2 * (np.sin(x / 2) / x) ** 2, rtol=1e-15)
    assert mpmath.mp.prec == before


@pytest.mark.parametrize("log", [math.log, mpmath.log, np.vectorize(mpmath.log)])
def test_outside_its_domain_a_function_of_numbers_has_no_truth(log):
    x = np.float32([-1, 2, 3])
    report = checks.assert_close(np.float32([7, math.log(2), math.log(3)]), log, x)
    assert "Not judged: 1 of 3" in str(report)
    with pytest.raises(AssertionError):
        checks.assert_close(np.float32([7, 0.7, math.log(3)]), log, x)


def test_a_slow_reference_is_called_for_few_elements():
    calls = []
    x = RNG.normal(size=2**17).astype("float32")
    y = scipy.special.erf(x)
    y[-1] *= 1.01
    with pytest.raises(AssertionError, match="Not judged: 130,048 of 131,072"):
        checks.assert_close(y, lambda x: calls.append(x) or mpmath.erf(x), x)
    assert len(calls) < 2**14


def test_a_series_that_cancels_is_found_against_mpmath():
    exact = np.vectorize(lambda a, z: float(mpmath.hyp1f1(a, 1.5, z)), otypes=[float])

    def series(a, z):
        term, total = np.ones_like(z), np.ones_like(z)
        for n in range(400):
            term = term * (a + n) / (1.5 + n) * z / (n + 1)
            total = total + term
        return total

    examples, cases = RNG.uniform(-1, 1, (2, 4)), ["example", "large.300", "nan"]
    assert checks.verify(lambda a, z: exact(a, z), exact, *examples, cases=cases).ok
    assert not checks.verify(series, exact, *examples, cases=cases).ok


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: np.exp(x.astype("float32")), "returns float32"),
        (lambda x: np.exp(x.astype("float32")) * x, "fewer digits"),
        (lambda x: np.exp(x.astype("float16")).astype(float), "fewer digits"),
        (lambda x: np.float64(np.asarray(x, "float32").sum()), "fewer digits"),
        (lambda x: np.exp(x) + np.random.rand(*x.shape), "other results at each call"),
        (np.linalg.inv, "LinAlgError"),
        (lambda x: jnp.exp(x) if x[0, 0] > 0 else x, "TracerBoolConversionError"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "cannot be run in float64"),
    ],
)
def test_what_is_no_truth_is_refused(reference, message):
    x = torch.tensor(X) if "float64" in message else X
    with pytest.raises(ValueError, match=message):
        checks.assert_close(x, reference, x)


def test_a_sweep():
    assert checks.sweep(torch.tanh, np.tanh, dtype="bfloat16", framework="torch").report.ok
    for reference, message in ((np.tanh, "order=0"), (mpmath.tanh, "one number at a time")):
        with pytest.raises(ValueError, match=message):
            checks.sweep(torch.tanh, reference, framework="torch")


def test_a_function_of_mpmath_can_be_sent_to_a_worker():
    assert unsealed(sealed(mpmath.erf)) is mpmath.erf
    assert unsealed(sealed(lambda x: bessel(x)))(1) == bessel(1)
