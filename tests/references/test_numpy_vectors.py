"""The validation vectors that ship inside NumPy, and NumPy's own special values."""

import itertools
import pathlib

import jax
import numpy as np
import pytest

import refops
from refops.toolkit import in_float64

FILES = {
    path.stem.removeprefix("umath-validation-set-").replace("arc", "a"): path
    for path in pathlib.Path(np.__file__).parent.glob("_core/tests/data/umath-validation-set-*.csv")
}
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -3.0, np.inf, -np.inf, np.nan]


def test_numpy_ships_its_vectors():
    assert len(FILES.keys() & refops.OPS.keys()) >= 20


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("name", sorted(FILES.keys() & refops.OPS.keys()))
def test_validation_vectors(name, bits):
    rows = [line.split(",") for line in FILES[name].read_text().splitlines() if line.startswith(f"np.float{bits},")]
    x, expected = (np.array([int(row[i], 16) for row in rows], f"uint{bits}").view(f"float{bits}") for i in (1, 2))
    op = refops.OPS[name]
    actual, slope = in_float64(jax.vmap(jax.value_and_grad(op)))(x)
    with np.errstate(all="ignore"):
        if bits == 32:  # the vectors are themselves only as good as the error that they allow
            bound = np.spacing(np.abs(expected)) * [float(row[3]) for row in rows]
            actual = np.where(np.isinf(expected), actual.astype("float32"), actual)
        else:
            bound = 2.0**-40 * (np.abs(expected) + np.nan_to_num(np.abs(x * slope), posinf=0))
        right = (np.abs(actual - expected) <= bound) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    assert rows and right.all(), list(zip(x[~right], actual[~right], expected[~right], strict=True))[:5]


def assert_same_bits_or_close(actual, expected, inputs):
    with np.errstate(all="ignore"):
        close = np.isclose(actual, expected, rtol=1e-13, atol=0, equal_nan=True)
    right = close & ((expected != 0) | (np.signbit(actual) == np.signbit(expected)))
    assert right.all(), [(inputs[i], actual[i], expected[i]) for i in np.flatnonzero(~right)][:6]


@pytest.mark.parametrize(
    "name", [n for n in refops.OPS if isinstance(getattr(np, n, None), np.ufunc) and n not in ("matmul", "sign")]
)
def test_special_values_are_those_of_c(name):
    peer = getattr(np, name)
    inputs = list(itertools.product(EDGES, repeat=peer.nin))
    if name in ("maximum", "minimum", "fmax", "fmin"):  # C leaves the sign open when two zeros meet
        inputs = [pair for pair in inputs if any(pair)]
    with np.errstate(all="ignore"):
        expected = peer(*np.transpose(inputs))
    assert_same_bits_or_close(refops.oracle(refops.OPS[name])(*np.transpose(inputs)), expected, inputs)


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "sin", "cos", "tanh", "abs", "angle", "conj"])
def test_branch_cuts_and_signed_zeros(name):
    z = np.array([complex(x, y) for x, y in itertools.product([0.0, -0.0, 0.5, -2.0, 1e-30, -1e30, 100], repeat=2)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    actual = refops.oracle(refops.OPS[name])(z)
    for part in (np.real, np.imag):
        assert_same_bits_or_close(part(actual), part(expected), z)


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "sin", "cos", "tanh", "abs"])
def test_complex_infinities_follow_annex_g(name):
    z = np.array([complex(x, y) for x, y in itertools.product(EDGES, repeat=2)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    actual = refops.oracle(refops.OPS[name])(z)
    signed = np.isfinite(expected) & np.isfinite(z)  # Annex G leaves many of the other signs open
    for part in (np.real, np.imag):
        assert_same_bits_or_close(*(np.where(signed, part(v), np.abs(part(v))) for v in (actual, expected)), z)
