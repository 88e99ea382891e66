"""Exact arithmetic, against mpmath and against float64 where that is right."""

import flint
import jax
import jax.numpy as jnp
import jax.scipy.special as special
import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

from checks.core.call import Call, Role
from checks.core.case import Case, Operands
from checks.core.errors import NoExactForm
from checks.core.words import Quantity
from checks.truth.exact import exact_truth
from checks.truth.expected import Expected
from checks.truth.reading import reading_of


def reference_of(function, arrays, is_torch):
    call = Call.of_arrays({f"x{i}": Role.DATA for i in range(len(arrays))})
    return reading_of(function, {}, call, arrays, "cpu", is_torch)


def at_each(function, *samples, is_torch=False, quantity=Quantity.VALUE):
    """The first result of a function of single numbers."""
    stacks = [np.asarray(x) for x in samples]
    arrays = [x[0, ...] for x in stacks]
    cotangents = [np.ones_like(arrays[0])] if quantity is Quantity.GRAD else []
    reference = reference_of(function, arrays, is_torch)
    return exact_truth(reference, quantity, Operands(arrays, cotangents), stacks + [g[None] for g in cotangents])[0]


def assert_is(found, due, *samples):
    assert found.is_known.all()
    with mpmath.workdps(1500):
        for nearest, rest, *xs in zip(found.nearest, found.rest, *samples, strict=True):
            truth = due(*map(mpmath.mpmathify, xs))
            assert abs(mpmath.mpmathify(nearest) + mpmath.mpmathify(rest) - truth) <= 1e-18 * abs(truth), xs


@pytest.mark.parametrize("xp", [jnp, torch])
def test_a_formula_that_cancels_and_its_gradient(xp):
    x, f = [1e-150, 1e-8, 1e-3, 2.0], lambda x: (1 - xp.cos(x)) / x**2
    assert_is(at_each(f, x, is_torch=xp is torch), lambda x: (1 - mpmath.cos(x)) / x**2, x)
    slope = at_each(f, x, is_torch=xp is torch, quantity=Quantity.GRAD)
    assert_is(slope, lambda x: mpmath.sin(x) / x**2 - 2 * (1 - mpmath.cos(x)) / x**3, x)


@pytest.mark.parametrize("xp", [jnp, torch])
def test_complex_numbers_and_the_side_of_a_cut(xp):
    z = [1e-20 + 1e-20j, 3 - 4j]
    assert_is(at_each(lambda z: xp.log(1 + z) / z, z, is_torch=xp is torch), lambda z: mpmath.log(1 + z) / z, z)
    roots = at_each(lambda z: xp.sqrt(z), [complex(-4, 0.0), complex(-4, -0.0)], is_torch=xp is torch)
    assert roots.nearest.tolist() == [2j, -2j]


@pytest.mark.parametrize("xp", [jnp, torch])
def test_nan_infinity_and_signed_zeros_follow_float64(xp):
    x = np.array([0.0, -0.0, -1.0, np.inf, -np.inf, np.nan])
    for name in ("log", "sqrt", "exp", "tanh", "reciprocal", "negative", "floor", "sin"):
        found = at_each(lambda x: getattr(xp, name)(x), x, is_torch=xp is torch)  # noqa: B023
        with np.errstate(all="ignore"):
            due = getattr(np, name)(x)
        np.testing.assert_allclose(found.nearest, due, 3e-16, err_msg=name)
        assert found.is_known.all() and (np.signbit(found.nearest) == np.signbit(due))[due == 0].all(), name


@pytest.mark.parametrize("xp", [jnp, torch])
def test_numbers_beyond_the_range_of_float64_and_decisions_beyond_its_digits(xp):
    def value(function, x):
        return at_each(function, [x], is_torch=xp is torch).nearest[0]

    assert value(lambda x: xp.log(xp.exp(x) + 1), 1e6) == 1e6
    assert value(lambda x: xp.sqrt(x * x), 1e-200) == 1e-200
    assert value(lambda x: xp.where(xp.cos(x) < 1, x, -x), 1e-200) == 1e-200
    assert value(lambda x: xp.floor(xp.cos(x)), 1e-200) == 0
    assert value(lambda x: xp.floor(x / 3 * 3), 1.0) == 1
    assert value(lambda x: xp.stack([xp.cos(x), xp.cos(2 * x)]).min() - 1, 2.0**-100) == -(2.0**-199)


def test_each_sample_takes_its_own_branches_and_turns():
    def halved(x):
        return lax.while_loop(lambda x: x > 1, lambda x: lax.cond(x > 8, lambda: x / 4, lambda: x / 2), x)

    def in_python(x):
        while x > 1:
            x = x / 4 if x > 8 else x / 2
        return x

    x = [0.5, 3.0, 100.0, 1e6]
    for function, is_torch in (
        (halved, False),
        (lambda x: jax.vmap(halved)(jnp.stack([x, 9 * x]))[0], False),
        (in_python, True),
    ):
        assert at_each(function, x, is_torch=is_torch).nearest.tolist() == list(map(in_python, x))


def test_what_a_scan_stacks_stays_exact():
    stacked = lambda x: lax.scan(lambda h, _: (h * h, h), jnp.cos(x), length=3)[1]
    assert_is(at_each(lambda x: 1 - stacked(x)[2], [1e-12]), lambda x: 1 - mpmath.cos(x) ** 4, [1e-12])


def test_a_series_in_a_library_loop():
    found = at_each(lambda x: special.hyp1f1(1.5, 2.5, x), [-50.0, 2.0])
    np.testing.assert_allclose(found.nearest, [float(mpmath.hyp1f1(1.5, 2.5, x)) for x in (-50, 2)], 1e-15)


def with_spectra(xp, symmetric, b):
    values, vectors = xp.linalg.eigh(symmetric)
    u, singular, vh = xp.linalg.svd(b[:2], full_matrices=False)
    return (vectors * xp.exp(values)) @ vectors.T + (vh.T / singular) @ u.T @ b[1:] + xp.linalg.svdvals(b)


ROWS = np.array([2, 0, 2])
OF_MATRICES = {
    "jax softmax": lambda a, b: jax.nn.softmax(a @ b) * jax.nn.logsumexp(a, 0),
    "jax moves": lambda a, b: jnp.pad(jnp.sort(a, 1)[::-1], 1, constant_values=3)[1:4, :3].at[ROWS].add(b[ROWS] ** 2),
    "jax scans": lambda a, b: lax.scan(lambda h, x: (jnp.tanh(h * x), h), a[0], jnp.cumsum(b, 0))[1] + lax.cummax(a),
    "jax solves": lambda a, b: jnp.linalg.solve(a, b) * jnp.linalg.det(a) + jnp.linalg.cholesky(b @ b.T),
    "jax spectra": lambda a, b: with_spectra(jnp, a + a.T, b),
    "jax transforms": lambda a, b: jnp.fft.irfft(jnp.fft.rfft(a) * jnp.fft.fft2(b)[:, :2], 3),
    "jax convolves": lambda a, b: lax.conv(a[None], b[:, :, None].repeat(2, 2), (1,), "SAME"),
    "jax jumps": lambda a, b: jnp.round(3 * a) * (a % b) + jnp.clip(a, 0, 1) * jnp.copysign(a, b) + jnp.frexp(a)[1],
    "jax special": lambda a, b: special.gammaln(a) + special.i1e(b) + special.erfinv(jnp.tanh(a)) + jnp.cbrt(a),
    "torch softmax": lambda a, b: torch.softmax(a @ b, -1) * torch.logsumexp(a, 0) + F.layer_norm(a, (3,), b[0]),
    "torch moves": lambda a, b: F.pad(a.sort(1)[0].flip(0), (1, 1), value=3)[:, :3].index_add(0, torch.tensor(ROWS), b),
    "torch losses": lambda a, b: F.cross_entropy(F.gelu(a), torch.tensor(ROWS)) + F.silu(b).var() + F.elu(a).norm(),
    "torch solves": lambda a, b: (
        torch.linalg.solve(a, b) * torch.linalg.det(a) + torch.linalg.cholesky(b @ b.T) @ b.inverse() * a.slogdet()[1]
    ),
    "torch spectra": lambda a, b: with_spectra(torch, a + a.T, b),
    "torch transforms": lambda a, b: torch.fft.irfft(torch.fft.rfft(a) * torch.fft.fft2(b, norm="ortho")[:, :2], 3),
    "torch convolves": lambda a, b: F.conv1d(a[None], b[:, :, None].repeat(1, 1, 2), b[0], padding=1),
    "torch jumps": lambda a, b: (3 * a).round() * (a % b) + a.clamp(0, 1) * a.copysign(b) + F.leaky_relu(a).relu(),
    "torch special": lambda a, b: a.lgamma() + torch.special.i1e(b) + a.tanh().erfinv() + torch.special.log_ndtr(a),
}


@pytest.mark.parametrize("name", OF_MATRICES)
@pytest.mark.parametrize("quantity", [Quantity.VALUE, Quantity.GRAD])
def test_array_programs_agree_with_float64_where_that_is_right(name, quantity):
    rng = np.random.default_rng(0)
    stacks = list(rng.normal(size=(2, 2, 3, 3)))
    reference = reference_of(OF_MATRICES[name], [x[0] for x in stacks], name.startswith("torch"))
    cotangents = tuple(rng.normal(size=y.shape) for y in reference.outputs([x[0] for x in stacks]))
    cases = [Case("given", arrays, cotangents) for arrays in zip(*stacks, strict=True)]
    operands = cases[0].operands(quantity)
    found = exact_truth(reference, quantity, operands, stacks + [g[None] for g in operands.cotangents])
    for sample, case in enumerate(cases):
        for y, due in zip(found, Expected(reference, case, quantity).truth, strict=True):
            assert y.is_known.all()
            np.testing.assert_allclose(y.nearest[sample], due, 1e-9, 1e-11)


def test_a_step_without_an_exact_form_is_named_and_the_precision_is_put_back():
    before, a = flint.ctx.prec, np.eye(2)
    with pytest.raises(NoExactForm, match="geqrf|qr"):
        exact_truth(reference_of(lambda a: jnp.linalg.qr(a)[1], [a], False), Quantity.VALUE, Operands([a]))
    assert flint.ctx.prec == before


def test_what_no_precision_tells_from_a_pole_is_not_known():
    assert at_each(lambda x: jnp.log(1 - jnp.tanh(x)), [400.0, 1e4]).is_known.tolist() == [True, False]


def test_polygamma_of_negative_numbers_far_out_too():
    x = [-2.3, -1e15 - 0.25]
    due = lambda x: (mpmath.pi / mpmath.sinpi(x)) ** 2 - mpmath.workdps(40)(mpmath.psi)(1, 1 - x)
    assert_is(at_each(lambda x: special.polygamma(1, x), x), due, x)


def test_the_incomplete_gamma_function_on_both_sides_of_its_series():
    a, x = [1e-3, 30.5, 900.0, 2.0], [1e-200, 31.0, 500.0, 300.0]
    due = mpmath.workdps(40)(lambda a, x: mpmath.gammainc(a, 0, x, regularized=True))
    assert_is(at_each(special.gammainc, a, x), due, a, x)
