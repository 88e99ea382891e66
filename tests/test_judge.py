"""The verdict rules, one at a time."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.core.case import Case
from checks.judge import assertions
from checks.truth.expected import Expected
from checks.truth.reference import JaxReference


def kinds(results):
    return {result.kind for result in results}


def with_gradient(function, gradient):
    kernel = jax.custom_vjp(lambda *xs: function(*xs))
    kernel.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: gradient(*xs, g))
    return kernel


def at_a_tie(first, second):
    return with_gradient(
        jnp.maximum, lambda x, y, g: (g * jnp.where(x == y, first, x > y), g * jnp.where(x == y, second, x < y))
    )


def at_the_origin(first, second):
    def gradient(x, y, g):
        h = jnp.hypot(x, y)
        return g * jnp.where(h == 0, first, x / h), g * jnp.where(h == 0, second, y / h)

    return with_gradient(jnp.hypot, gradient)


def row_max(share):
    return with_gradient(lambda x: x.max(-1), lambda x, g: (g[:, None] * share(x == x.max(-1, keepdims=True)),))


def norm_at_zero(value):
    norm = lambda x: jnp.linalg.norm(x, axis=-1)
    return with_gradient(
        norm, lambda x, g: (g[:, None] * jnp.where(x.any(-1, keepdims=True), x / norm(x)[:, None], value),)
    )


@pytest.mark.parametrize(
    ("kernel", "reference", "valid"),
    [
        (at_a_tie(1, 0), refops.maximum, True),
        (at_a_tie(0.25, 0.75), refops.maximum, True),
        (at_a_tie(1, 1), refops.maximum, False),
        (at_a_tie(0, 0), refops.maximum, False),
        (at_a_tie(2, -1), refops.maximum, False),
        (at_the_origin(0.6, -0.8), refops.hypot, True),
        (at_the_origin(0.8, 0.8), refops.hypot, False),
        (with_gradient(jax.nn.relu, lambda x, g: (g * jnp.where(x == 0, 1.01, x > 0),)), refops.relu, False),
        (row_max(lambda top: top & (top.cumsum(-1) == 1)), refops.max, True),
        (row_max(lambda top: top), refops.max, False),
        (norm_at_zero(0.1), refops.vector_norm, True),
        (norm_at_zero(0.2), refops.vector_norm, False),
        (jnp.sort, refops.sort, True),
    ],
)
def test_subgradients_are_judged_jointly(kernel, reference, valid):
    params = {"axis": -1} if "axis" in reference._declared.defaults else None
    report = checks.verify(kernel, reference, params=params, cases=["zeros", "ties", "constant"])
    assert kinds(report.failures) == (set() if valid else {"invalid_subgradient"})
    assert not valid or "subgradient" in kinds(report.notes)


@pytest.mark.parametrize(
    ("kernel", "reference", "case", "kind"),
    [
        (lambda x: jnp.where(x > 0, x, -x), refops.abs, "zeros", "zero_sign"),
        (lambda x: x * (1 + jax.lax.erf(x / 2**0.5)) / 2, refops.gelu, "large", "loose"),
        (lambda x: jax.lax.round(x), refops.round, "kinks", "convention"),
        (lambda x: x * jax.nn.sigmoid(x), refops.silu, "inf", "nan"),
        (
            lambda q, k, v, m: jax.nn.softmax(jnp.where(m, q @ k.mT / 4, -jnp.inf)) @ v,
            refops.attention,
            "masked.all",
            "convention",
        ),
        (
            lambda q, k, v, m: jax.nn.softmax(jnp.where(m, q @ k.mT / 4, -jnp.inf)) @ v,
            refops.attention,
            "masked+nan",
            "leak",
        ),
    ],
)
def test_notes_fail_only_when_strict(kernel, reference, case, kind):
    report = checks.verify(kernel, reference, cases=[case], order=0)
    assert report.ok and kind in kinds(report.notes)
    assert kind in kinds(checks.verify(kernel, reference, cases=[case], order=0, strict=True).failures)


@pytest.mark.parametrize(
    ("kernel", "reference", "kind"),
    [
        (lambda x: jax.nn.relu(x) * (1 + 2**-23), refops.relu, "inaccurate"),  # exact values get no tolerance
        (lambda x: jnp.log(1 + x), refops.log1p, "inaccurate"),  # held to relative accuracy
        (lambda x: jnp.sin(x % (2 * np.pi)), refops.sin, "inaccurate"),  # an ill-conditioned argument is still exact
        (lambda x: jnp.exp(x)[:, None], refops.exp, "shape"),
        (lambda x: jnp.exp(x).astype("bfloat16"), refops.exp, "dtype"),
        (lambda x: jnp.minimum(jnp.exp(x), np.finfo("float32").max), refops.exp, "infinity"),
    ],
)
def test_failures(kernel, reference, kind):
    assert kinds(checks.verify(kernel, reference, order=0).failures) == {kind}


def test_disabling_chex_turns_no_failure_into_a_pass():
    chex.disable_asserts()
    try:
        assert not checks.verify(lambda x: x[:1], refops.relu, cases=["random"]).ok
        assert assertions.devices_differ([np.array([2.0])]) and assertions.wrong_place(["cpu"], "gpu")
        chex.assert_equal(0, 1)  # still switched off
    finally:
        chex.enable_asserts()


def test_a_plain_float32_loop_passes_and_a_bfloat16_one_does_not():
    loop = lambda dtype: lambda x: np.cumsum(x.astype(dtype), -1, dtype=dtype)[:, -1].astype(x.dtype)
    options = {"framework": "numpy", "params": {"axis": -1}, "cases": ["random", "long"]}
    assert all(checks.verify(loop("float32"), refops.sum, seed=seed, **options).ok for seed in range(3))
    (finding,) = checks.verify(
        loop(jnp.bfloat16), refops.sum, dtypes="bfloat16", **options | {"cases": ["long"]}
    ).failures
    assert "accumulator" in finding.cause


def test_float64_is_held_to_the_bound_of_the_oracle():
    assert checks.verify(lambda x: jnp.exp(x) * (1 + 2.0**-42), refops.exp, dtypes="float64", cases=["random"]).ok
    assert not checks.verify(lambda x: jnp.exp(x) * (1 + 2.0**-36), refops.exp, dtypes="float64", cases=["random"]).ok


def test_a_result_that_rounding_swamps_is_no_pass():
    x = np.float32([1e9, 2e9])
    with pytest.raises(AssertionError, match="NOTHING CHECKED"):
        checks.assert_close(np.float32([0.5, 0.5]), lambda x: jnp.sin(3 * x), x)


def test_a_near_kink_inside_a_composition_may_go_either_way():
    reference = lambda x, w: refops.relu(refops.matmul(x, w))
    x, w = np.ones((64, 32), jnp.bfloat16), np.ones((32, 48), jnp.bfloat16)
    for seed in range(3):
        checks.assert_matches(
            lambda x, w: jax.nn.relu(x[:, :16] @ w[:16] + x[:, 16:] @ w[16:]),
            reference,
            x,
            w,
            cases=["random"],
            seed=seed,
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.lax.scan(lambda c, row: (c * row, jnp.tanh(c)), x[0], x, reverse=True),
        lambda x: jax.lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) + i, x),
        lambda x: jax.lax.while_loop(lambda y: y.sum() < 50, lambda y: y * y + 1, x),
        lambda x: jax.lax.switch(jnp.argmax(x) % 3, [jnp.exp, jnp.cos, lambda y: jnp.cumsum(y, 1)], x),
        lambda x: (
            jnp.pad(x, 1)[::2].T,
            jnp.sort(x),
            jnp.tril(x) // 0.3,
            jnp.einsum("ab,cb->ca", x, x),
            x.astype(int) // 2,
        ),
        lambda x: (
            jax.scipy.special.gammaln(x),
            jnp.fft.fft(x),
            x[jnp.array([2, 0])],
            jnp.clip(x, 0, 0.5),
            jnp.round(3 * x),
        ),
        lambda x: jax.checkpoint(jax.nn.gelu)(x) * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    ],
)
def test_the_walker_computes_what_jax_does(function):
    x = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
    expected = Expected(JaxReference(function), Case("given", (x,)))
    for ours, theirs, wobble in zip(
        expected.truth, jax.tree.leaves(refops.oracle(function)(x)), expected.wobble, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)
        assert np.isfinite(wobble).all()


def test_c99_excuses_nan_in_real_powers_only():
    assert checks.verify(np.power, refops.pow, framework="numpy", dtypes="complex64", cases="nan").ok
    spoiled = lambda x, y: x**y + 0 * (x + y)
    assert not checks.verify(spoiled, refops.pow, framework="numpy", cases="nan").ok


def shifted_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def shifted_variance(x):
    return (x - x[:, :1]).var(-1)


@pytest.mark.parametrize(("kernel", "op"), [(shifted_softmax, refops.softmax), (shifted_variance, refops.var)])
def test_autodiff_through_a_shift_is_sound(kernel, op):
    checks.assert_matches(kernel, op, params={"axis": -1}, cases="long")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lost_gradient_at_the_row_maximum_is_no_rounding(dtype):
    def kernel(x):
        return jax.nn.logsumexp(jnp.where(x == x.max(-1, keepdims=True), jax.lax.stop_gradient(x), x).astype("f"), -1)

    report = checks.verify(
        lambda x: kernel(x).astype(dtype), refops.logsumexp, params={"axis": -1}, cases="long", dtypes=dtype
    )
    assert [finding.quantity for finding in report.failures] == ["grad"]


@pytest.mark.parametrize("seed", range(8))
def test_a_plain_loop_is_sound_when_its_partial_sums_dwarf_the_total(seed):
    rng = np.random.default_rng(seed)
    x = np.float32(np.linspace(-6, 6, 4099) + rng.normal(size=(4, 4099)))
    w = np.float32(rng.normal(size=(4099, 2)) - 5)
    checks.assert_close(np.cumsum(x[:, :, None] * w, 1)[:, -1], refops.matmul, x, w)
    with pytest.raises(AssertionError):
        checks.assert_close(np.float32(np.cumsum(np.float16(x), 1)[:, -1]), refops.sum, x, params={"axis": -1})
