"""`refops.oracle` where float64 loses its digits, against mpmath, and where it must leave well alone."""

import fractions
import functools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from jax import lax

import refops
from checks.oracles import mending, of_jax
from refops import oracle

pytestmark = pytest.mark.filterwarnings("error:oracle")
both = pytest.mark.parametrize("xp", [jnp, torch], ids=["jax", "torch"])


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(80):
        yield


@pytest.fixture(params=["in NumPy", "compiled"])
def either_screen(request, monkeypatch):
    monkeypatch.setattr(of_jax, "_kept", type(of_jax._kept)())
    if request.param == "compiled":
        monkeypatch.setattr(of_jax, "_COMPILING", -np.inf)


@pytest.fixture
def little_work(monkeypatch):
    """What exact arithmetic may do, so that small programs count as too large."""
    monkeypatch.setattr(mending, "_MOST", 2 * mending.CHEAP)


@pytest.fixture
def nothing_slow(monkeypatch):
    def refused(*args):
        pytest.fail("an ordinary call went beyond the screen")

    monkeypatch.setattr(mending._Mending, "_closer", refused)
    monkeypatch.setattr(mending._Mending, "_mend_whole", refused)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def run(xp, function, *arrays):
    return oracle(function)(*(torch.tensor(np.asarray(x)) if xp is torch else np.asarray(x) for x in arrays))


def gradient(xp, function):
    if xp is jnp:
        return jax.grad(lambda x: function(x).sum())
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


def assert_right(found, due, ulps=1):
    due = np.array(due, found.dtype).reshape(found.shape)
    np.testing.assert_allclose(found, due, ulps * 2.0**-52, 0)


def versine(xp):
    return lambda x: (1 - xp.cos(x)) / x**2


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


FORMULAS = {
    "versine": (lambda xp, x: versine(xp)(x), 1e-8),
    "root of a square that underflows": (lambda xp, x: xp.sqrt(x * x), 1e-200),
    "root of a square that overflows": (lambda xp, x: x / xp.sqrt(x * x + 1) + 1, 1e200),
    "log of an exponential": (lambda xp, x: xp.log(xp.exp(x) + 1), 1000.0),
    "log1p": (lambda xp, x: xp.log1p(x), -0.41421163499316016),
    "complex": (lambda xp, z: (xp.exp(z) - 1) / z, 1e-12 + 3e-12j),
}


@both
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula(xp, name):
    formula, x = FORMULAS[name]
    assert_right(run(xp, lambda x: formula(xp, x), x), formula(mpmath, mpmath.mpmathify(x)))


@both
def test_gradients(xp):
    assert_right(run(xp, gradient(xp, versine(xp)), 1e-6), mpmath.diff(versine(mpmath), 1e-6))
    for x in (5.0, 20.0):
        assert_right(run(xp, gradient(xp, xp.tanh), x), mpmath.sech(x) ** 2)


@both
def test_sums(xp):
    assert run(xp, xp.sum, [1e17, 1, -1e17]) == 1
    x = 1e9 + normal(500)
    assert_right(run(xp, variance, x), variance(np.array(list(map(mpmath.mpf, x)))))
    for big in (1000.0, -1000.0):
        assert_right(run(xp, lambda x: xp.log(xp.exp(x).sum()), [big, big]), big + mpmath.log(2))


@both
def test_a_clamp_or_a_guard_hides_no_loss(xp):
    for seed in range(4):
        x = 1e9 + normal(20, seed=seed)
        assert_right(run(xp, lambda x: xp.clip(variance(x), 0, None), x), variance(np.array(list(map(mpmath.mpf, x)))))
    assert run(xp, lambda x: xp.where(1 - xp.cos(x) > 0, x, 0.0), 1e-9) == 1e-9


@both
@pytest.mark.parametrize("seed", range(3))
def test_a_guard_hides_no_lost_row_among_many(xp, seed, either_screen):
    x = normal(9000, 16, seed=seed)
    x[77] += 1e9
    found = run(xp, lambda x: xp.where(variance(x) / 2 > 1e-6, x[:, 0], 0.0), x)
    np.testing.assert_array_equal(found, x[:, 0])


@both
def test_a_hilbert_matrix(xp):
    a = scipy.linalg.hilbert(10)
    assert_right(run(xp, xp.linalg.solve, a, np.ones(10)), list(mpmath.lu_solve(a.tolist(), [1] * 10)))
    assert_right(run(xp, xp.linalg.det, a), mpmath.det(a.tolist()))
    assert_right(np.array(run(xp, xp.linalg.slogdet, a)), [1, mpmath.log(mpmath.det(a.tolist()))])


def test_the_loss_of_a_confident_model():
    x, labels = normal(200, 100), np.zeros(200, int)
    x[:, 0] += 45
    due = np.log1p(np.exp(x[:, 1:] - x[:, :1]).sum(-1))
    np.testing.assert_allclose(run(torch, F.cross_entropy, x, labels), due.mean(), 1e-13)
    np.testing.assert_allclose(oracle(refops.cross_entropy)(x, labels).mean(), due.mean(), 1e-13)


@both
def test_only_the_lost_elements_of_a_large_array_are_computed_again(xp, nothing_slow):
    x = np.random.default_rng(0).uniform(1, 2, 10**6)
    x[::100_000] = 1e-8
    assert_right(run(xp, versine(xp), x), 2 * (np.sin(x / 2) / x) ** 2, 8)


@both
def test_lost_elements_are_followed_through_slices_and_broadcasts(xp, nothing_slow):
    x, scales = np.arange(2**16) / 2**10, np.array([[1.0], [3.0]])
    x[5001] = x[5000] + 2.0**-45
    found = run(xp, lambda x, s: xp.concatenate([s * xp.diff(xp.exp(x)), s * x[1:]]).T, x, scales)
    assert_right(found[5000], [s * d for d in (mpmath.exp(x[5001]) - mpmath.exp(x[5000]), x[5001]) for s in (1, 3)])


@both
def test_no_element_is_passed_over_among_many_that_are_lost(xp):
    x = np.linspace(-20, 20, 20_000)
    np.testing.assert_allclose(run(xp, gradient(xp, xp.tanh), x), np.cosh(x) ** -2, 1e-12)


@both
def test_a_loop_over_a_stencil_ends(xp):
    """Some of its elements are small by chance, and each of those needs ever more neighbours."""

    def heat(roll, u):
        for _ in range(60):
            u = u + (roll(u, 1) + roll(u, -1) - 2 * u) / 4
        return u

    u = normal(1024)
    u -= heat(np.roll, u)[7]
    exact = heat(np.roll, np.array(list(map(fractions.Fraction, np.roll(u, 53)[:121]))))[60]
    np.testing.assert_allclose(run(xp, lambda u: heat(xp.roll, u), u)[7], float(exact), 1e-10)


def test_a_series_of_a_library():
    assert_right(oracle(jax.scipy.special.hyp1f1)(1.5, 2.5, -50.0), mpmath.hyp1f1(1.5, 2.5, -50), 4)


def test_loops_and_branches(either_screen):
    assert oracle(lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x)[0])(np.array([1e17, 1, -1e17])) == 1
    assert oracle(jax.jit(lambda x: lax.cond(x > 0, versine(jnp), jnp.sin, x)))(1e-8) == 0.5
    halved = jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, lambda x: (x + 1e17) / 2 - 5e16, x))
    assert oracle(halved)(np.array([6.0, 0.3, 40])).tolist() == [0.75, 0.3, 0.625]


def test_a_recurrence_that_settles_on_the_wrong_fixed_point(either_screen):
    """Muller's. It tends to 6, and to 100 after any rounding."""

    def turn(a, b):
        return b, 111 - 1130 / b + 3000 / (a * b)

    def unrolled(a, b):
        return functools.reduce(lambda pair, _: turn(*pair), range(30), (a, b))[1]

    def rolled(a, b):
        return lax.fori_loop(0, 30, lambda _, pair: turn(*pair), (a, b))[1]

    due = float(unrolled(fractions.Fraction(2), fractions.Fraction(-4)))
    assert run(jnp, rolled, 2.0, -4.0) == run(torch, unrolled, 2.0, -4.0) == due


def test_a_branch_in_python():
    function = lambda x: versine(jnp)(x) if x != 0 else 0.5
    assert oracle(function)(1e-8) == oracle(function)(0.0) == 0.5
    assert_right(oracle(jax.grad(function))(1e-6), mpmath.diff(versine(mpmath), 1e-6))
    assert run(torch, lambda x: versine(torch)(x) if x > 0 else x, 1e-8) == 0.5


@both
def test_a_long_loop_in_python(xp):
    def series(x):
        term, total, count = x, 1 + x, 1
        while abs(term) > 1e-40:
            count += 1
            term = term * x / count
            total = total + term
        return total

    assert_right(run(xp, series, -30.0), mpmath.exp(-30))


@both
def test_a_mask_as_an_index(xp):
    assert run(xp, lambda x: versine(xp)(x[x > 0]), [1e-8, -1]).tolist() == [0.5]


def test_a_function_whose_steps_cannot_be_followed_is_called_with_a_warning():
    for function in (lambda x: np.cos(np.asarray(x)), lambda x: jax.pure_callback(np.cos, x, x)):
        with pytest.warns(UserWarning, match="could not estimate its error") as caught:
            assert oracle(function)(np.float64(1)) == np.cos(1.0)
        assert caught[0].filename == __file__
    assert run(torch, lambda x: x / x.cos().item(), 1e-8) == 1e-8
    with pytest.warns(UserWarning, match="has lost digits"):
        run(torch, lambda x: (1 - x.cos()).item() / x**2, 1e-8)


def test_pytrees_constants_and_narrow_arguments(either_screen):
    x = np.float32(2.0**-30)
    for shift in (np.array([1.0, 2.0]), np.array([2.0, 1.0])):  # one form, with other constants
        found = oracle(lambda tree, s=shift: {"y": jnp.cos(tree["x"]) - s, "n": tree["n"]})({"x": x, "n": np.int32(3)})
        assert_right(found["y"], [mpmath.cos(float(x)) - s for s in shift])
        assert found["n"] == 3


def test_ops():
    assert oracle(refops.sum)(np.array([1e17, 1, -1e17])) == 1
    assert_right(oracle(lambda x: refops.log1p(x) - x)(1e-20), mpmath.log1p(1e-20) - 1e-20)
    assert_right(oracle(lax.lgamma)(2.0023879), mpmath.loggamma(2.0023879))
    assert_right(oracle(F.gelu)(torch.tensor(-10.0)), -10 * mpmath.ncdf(-10))


@both
def test_a_loss_that_is_too_large_to_mend_names_its_line(xp, little_work):
    x = normal(2000, 100)
    x[77] += 1e9
    with pytest.raises(ValueError, match=r"(?s)no right digit.*too large.*sub at .*test_oracle.py.*\(x \* x\).mean"):
        run(xp, variance, x)
    x[77] -= 1e9 - 1e6
    with pytest.raises(ValueError, match="about [234] digits are left"):
        run(xp, variance, x)
    x[77] -= 1e6 - 1e2  # eleven digits will do
    np.testing.assert_allclose(run(xp, variance, x), x.var(1), 1e-10)


@both
def test_nine_digits_are_too_few_for_float64_and_enough_for_float32(xp, little_work):
    x = (2e3 + normal(2000, 100)).astype("float32")
    np.testing.assert_allclose(run(xp, variance, x), x.astype(float).var(1), 1e-8)
    with pytest.raises(ValueError, match="about [89] digits are left"):
        run(xp, variance, x.astype(float))


@both
def test_a_large_program_with_nine_digits_is_mended(xp):
    x = 2e3 + normal(2000, 100)
    np.testing.assert_allclose(run(xp, variance, x), x.var(1), 1e-14)


@both
def test_too_many_elements_with_eight_digits_are_not_put_down_to_chance(xp, little_work):
    with pytest.raises(ValueError, match="about [78] digits are left"):
        run(xp, versine(xp), np.linspace(1e-4, 2e-4, 10**6))


def opposites(count):
    """They add up to 1."""
    half = normal(count // 2) * np.logspace(0, 18, count // 2)
    return np.random.default_rng(0).permutation([*half, *-half, 1.0])


def sums_of_rows(x):
    return [math.fsum(row) for row in x]


SERIES = np.array([[(-x) ** k / math.factorial(k) for k in range(120)] for x in np.linspace(20, 30, 200)])
LARGE_SUMS = {
    "two huge terms": (lambda x: x.sum(), np.r_[1e17, normal(30_000), -1e17], math.fsum),
    "eight digits": (lambda x: x.sum(), np.r_[1e10, normal(30_000), -1e10], math.fsum),
    "a mean": (lambda x: x.mean(), opposites(30_000), lambda x: 1 / len(x)),
    "a dot product": (lambda x: x @ abs(x), opposites(30_000), lambda x: 1),
    "rounded terms": (lambda x: (x * 0.1).sum(), opposites(30_000), lambda x: 0.1),
    "an alternating series": (lambda x: x.sum(-1), SERIES, sums_of_rows),
    "a total that is nearly zero": (lambda x: x.sum(), np.r_[[1e15] * 9000, 1, [-1e15] * 9000], math.fsum),
    "one row": (lambda x: x.sum(-1), np.r_[normal(20, 1001), opposites(1000)[None]], sums_of_rows),
    "the end of a running sum": (lambda x: x.cumsum(0), np.r_[1e17, [1.0] * 20_000, -1e17], lambda x: 20_000),
}


@both
@pytest.mark.parametrize("name", LARGE_SUMS)
def test_a_large_sum_that_cancels_more_than_any_does(xp, name):
    function, x, exact = LARGE_SUMS[name]
    found = run(xp, function, x)
    assert_right(found[-1:] if "running" in name else found, exact(x))


def test_large_sums_in_a_compiled_screen_and_in_ops(either_screen):
    x = opposites(100_000)
    assert oracle(lambda x: jnp.sum(x) * 2)(x) == 2 and oracle(refops.sum)(x) == 1
    assert oracle(refops.matmul)(x[None], np.ones((len(x), 2))).tolist() == [[1, 1]]


@both
def test_a_large_sum_that_is_too_large_to_mend_is_named(xp, little_work):
    with pytest.raises(ValueError, match=r"(?s)no right digit.*lost in (reduce_|aten.)sum"):
        run(xp, lambda x: x.sum(), opposites(300_000))


@both
def test_a_lost_row_is_not_hidden_by_larger_ones(xp):
    x = np.r_[normal(999, 100) * 1e6, normal(1, 100) * 1e-4 + 1e3]
    assert_right(run(xp, variance, x)[-1], variance(np.array(list(map(mpmath.mpf, x[-1])))))


@both
def test_a_zero_that_is_magnified_is_a_loss(xp):
    x = normal(20_000)
    function = lambda x, scale: 1 + scale * (x - x.mean()).sum()
    assert [run(xp, function, x, scale) for scale in (1e9, 1e30, 1e9)] == [1, 1, 1]


@both
def test_a_sum_of_lost_terms_does_not_pass_for_zero(xp):
    x = normal(200, 100)
    x[7] *= 1e-9
    assert_right(run(xp, lambda x: (1 - xp.cos(x)).sum(-1) / (x * x).sum(-1), x)[7], 0.5)
    x[7] = -800
    assert_right(run(xp, lambda x: xp.log(xp.exp(x).sum(-1)), x)[7], mpmath.log(100) - 800)


def test_a_compiled_screen_finds_one_lost_row(either_screen, little_work):
    x = normal(2000, 100)
    x[77] += 1e9
    with pytest.raises(ValueError, match="no right digit"):
        oracle(variance)(x)
    with pytest.raises(ValueError, match="lost in exp"):
        oracle(lambda x: jnp.log(jnp.exp(x - 1000) @ abs(x[:100])))(normal(2000, 100))


@both
def test_a_step_with_no_exact_form_is_named(xp):
    with pytest.raises(ValueError, match="(qr|geqrf) cannot be done in exact arithmetic"):
        run(xp, lambda a: 1 / xp.diag(xp.linalg.qr(a)[1]), scipy.linalg.hilbert(12))


@both
def test_the_small_eigenvalues_and_singular_values_of_a_hilbert_matrix(xp):
    a = scipy.linalg.hilbert(12)
    values = sorted(mpmath.eigsy(mpmath.matrix(a.tolist()), eigvals_only=True))
    assert_right(run(xp, xp.linalg.eigvalsh, a), values)
    assert_right(run(xp, xp.linalg.cond, a), values[-1] / values[0])
    for part in (a[:9], a[:, :9]):
        assert_right(run(xp, xp.linalg.svdvals, part), list(mpmath.svd_r(mpmath.matrix(part.tolist()), False, False)))


@both
@pytest.mark.parametrize("phase", [1, 1j], ids=["real", "complex"])
def test_mended_vectors_are_right_and_keep_their_phases(xp, phase):
    turns = np.cumprod([phase] * 10)
    a = scipy.linalg.hilbert(10) * np.outer(turns, turns.conj())
    inverse = (mpmath.matrix(a.tolist()) ** -1).tolist()

    def by_eigenvectors(a):
        values, vectors = xp.linalg.eigh(a)
        return (vectors / values) @ vectors.conj().T

    def by_singular_vectors(a):
        u, values, vh = xp.linalg.svd(a)
        return (vh.conj().T / values) @ u.conj().T

    for function in (by_eigenvectors, by_singular_vectors):
        assert_right(run(xp, function, a), inverse)
    u, values, vh = run(xp, xp.linalg.svd, a[:, :9])
    np.testing.assert_allclose(u[:, :9] * values @ vh, a[:, :9], atol=1e-15)
    np.testing.assert_allclose(u.conj().T @ u, np.eye(10), atol=1e-6)


@both
def test_a_double_eigenvalue_keeps_the_vectors_of_float64(xp):
    ring = 2 * np.eye(8) - np.roll(np.eye(8), 1, 0) - np.roll(np.eye(8), -1, 0)
    values, vectors = run(xp, xp.linalg.eigh, ring)
    assert_right(values, sorted(2 - 2 * mpmath.cospi(mpmath.mpf(k) / 4) for k in range(8)))
    np.testing.assert_allclose(vectors * values @ vectors.T, ring, atol=1e-14)


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, -1)[..., None])
    return weights / weights.sum(-1)[..., None]


def standardised(xp, x):
    return (x - x.mean(0)) / xp.sqrt(((x - x.mean(0)) ** 2).mean(0) + 1e-5)


def quantised(xp, x):
    scale = xp.amax(abs(x), -1)[..., None] / 127
    return xp.round(x / scale) * scale


X = normal(256, 256)
MASK = np.triu(np.full((256, 256), np.finfo("float32").min))  # it hides the whole of the first row
ORDINARY = {
    "a layer": lambda xp: (lambda x, w: x @ w + w[0], X, X + 1),
    "a sum that cancels": lambda xp: (lambda x: (x - x.mean()).sum(), normal(2**19)),
    "sums that all cancel": lambda xp: (lambda x: (x - x.mean(0)).mean(0), normal(2048, 256) + 10),
    "an orthogonal matrix": lambda xp: (lambda q: q.T @ q, np.linalg.qr(X)[0]),
    "masked attention": lambda xp: (lambda x, mask: softmax(xp, x @ x.T / 16 + mask) @ x, X, MASK),
    "a bias before a norm": lambda xp: (gradient(xp, lambda b: xp.sin(standardised(xp, b[1:] * 3 + b[0]))), X),
    "ties of a maximum": lambda xp: (gradient(xp, lambda x: xp.amax(x * 0.1, -1)), X.round()),
    "a quantiser": lambda xp: (lambda x: quantised(xp, x), X.round(1)),
    "NaN and infinity": lambda xp: (lambda x: xp.log(x * 3) / x + 1, X.round()),
    "a harmless overflow": lambda xp: (lambda x: (1 / (1 + xp.exp(x * 1000))) @ x, X),
    "eigenvectors of any phase": lambda xp: (lambda x: xp.linalg.eig(x)[1][:, :1], X.reshape(-1, 32, 32)[:16]),
    "results that are left empty": lambda xp: (lambda x: xp.linalg.lstsq(x[:, :99], x[:, 99:])[0], X),
}


@both
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_call_is_left_alone(xp, name, nothing_slow):
    """Two runs may round differently, as PyTorch's `lstsq` does each time. So small elements agree only absolutely."""
    function, *arrays = ORDINARY[name](xp)
    if xp is torch:
        plain = function(*map(torch.tensor, arrays)).detach()
    else:
        with jax.enable_x64(True):
            plain = (function := jax.jit(function))(*arrays)
    np.testing.assert_allclose(abs(run(xp, function, *arrays)), abs(plain), 1e-10, 1e-12)


@both
def test_a_true_zero_of_exact_steps_is_no_loss(xp, little_work):
    x, kept = normal(2**17), np.arange(2**17) % 2.0
    np.testing.assert_array_equal(run(xp, lambda x, kept: x * kept - x, x, kept), x * kept - x)


@both
def test_the_factors_of_a_low_rank_are_no_loss(xp):
    low = X[:64, :4] @ X[:64, :4].T
    r = run(xp, lambda x: xp.linalg.qr(x)[1], low)
    np.testing.assert_allclose(r.T @ r, low.T @ low, atol=1e-11)


def test_a_threshold_or_a_tie_inside_an_op_is_no_loss():
    low = normal(20, 3).round() @ normal(3, 20).round()
    np.testing.assert_allclose(run(torch, torch.linalg.pinv, low), np.linalg.pinv(low, 1e-12), atol=1e-13)
    _, places = run(torch, lambda x: x.unique(dim=0, return_inverse=True), low[:, :2])
    assert places.tolist() == np.unique(low[:, :2], axis=0, return_inverse=True)[1].ravel().tolist()


def test_mended_elements_have_the_same_random_numbers():
    x = torch.ones(2**16, dtype=torch.float64)
    x[:: 2**13] = 1e-8
    torch.manual_seed(0)
    found = oracle(lambda x: versine(torch)(x) * torch.rand_like(x))(x)
    assert_right(found[:: 2**13], torch.rand_like(x)[:: 2**13].numpy() / 2)
