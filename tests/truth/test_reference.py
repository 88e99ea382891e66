"""The truth is the same function as the reference, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.core.case import Case
from checks.truth.expected import Expected
from checks.truth.reference import JaxReference
from tests.helpers import is_close, normal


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


def with_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = 2 * x
    return ref[...]


def int8_product(x):
    small = jnp.clip(jnp.round(x * 32), -127, 127).astype("int8")
    return jax.lax.dot(small, small.T, preferred_element_type="int32").astype(x.dtype)


OWN_DTYPE = {
    "normal": lambda x: x + jax.random.normal(jax.random.key(0), x.shape, x.dtype),
    "dropout": lambda x: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0),
    "finfo": lambda x: x * jax.lax.rsqrt(1e-8 * x * x + 10 * jnp.finfo(x.dtype).eps),
    "bitcast": lambda x: (x.view("int32") & 0x7FFF0000).view("float32"),
    "nextafter": lambda x: (jnp.nextafter(x, jnp.inf) > x) + jnp.nextafter(x, jnp.inf),
    "int8_product": int8_product,
    "saturating_cast": lambda x: (x * 100).astype("int8").astype(x.dtype),
    "float8": lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype),
    "ref": with_a_ref,
    "float32_state": lambda x: jax.lax.scan(lambda c, row: (c + row, c), jnp.zeros(16, "float32"), x)[1],
}


@pytest.mark.parametrize("name", OWN_DTYPE)
def test_a_function_that_depends_on_its_dtype_is_its_own_reference(name, judged_on):
    function, x = OWN_DTYPE[name], normal(8, 16)
    y = np.asarray(function(jnp.asarray(x)))
    assert is_close(y, function, x) and not is_close(y * np.float32(1.01), function, x)
    np.testing.assert_allclose(refops.oracle(function)(x), y, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["normal", "dropout", "finfo", "float8", "ref"])
def test_so_is_its_gradient(name):
    checks.assert_matches(OWN_DTYPE[name], OWN_DTYPE[name], normal(8, 16), cases=["random"])


@pytest.mark.parametrize("narrow", [jnp.float8_e4m3fn, jnp.bfloat16])
def test_a_narrowing_cast_is_part_of_the_function(narrow):
    x, options = jnp.linspace(1, 2, 16), {"order": 0, "cases": ["random"]}
    assert not checks.verify(lambda x: x, lambda x: x.astype(narrow).astype(x.dtype), x, **options).ok
    # A number that is rounded before the cast may fall on either side of a tie, and no further.
    reference = lambda x: (x * 3.3).astype(narrow).astype(x.dtype)
    x, options = normal(256, 256), options | {"shapes": (256, 256)}
    assert checks.verify(lambda x: (x * 1.1 * 3).astype(narrow).astype(x.dtype), reference, x, **options).ok
    assert not checks.verify(lambda x: (x * 3.301).astype(narrow).astype(x.dtype), reference, x, **options).ok


def test_the_oracle_widens_an_inner_float32_cast():
    function = lambda x: ((x.astype("float32") + 1e4) - 1e4).astype(x.dtype)
    assert refops.oracle(function)(np.float32(1e-4)) == pytest.approx(1e-4, rel=1e-7)
    assert refops.oracle(lambda x: x * 0.1)(np.float32(1)) == 0.1


def test_the_oracle_warns_of_a_step_that_stays_narrow():
    outside = lambda x: jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, "float32"), x.astype("float32"))
    with pytest.warns(UserWarning, match="pure_callback in float64"):
        refops.oracle(outside)(normal(3))


def test_constants_that_print_alike_stay_apart():
    c, d = jnp.float32(0.901), jnp.float32(0.904)
    right, x = lambda x: x * c + x * x * d, jnp.linspace(1, 2, 16)
    with np.printoptions(precision=2):
        assert checks.verify(right, right, x, cases=["random"]).ok
        assert not checks.verify(lambda x: x * c + x * x * c, right, x, cases=["random"]).ok


def test_a_users_jitted_function_keeps_its_accuracy():
    x, function = np.float32([0, -40]), jax.jit(lambda x: refops.log_softmax(x))
    assert not is_close(np.float32([1, -40]), function, x)  # a miss, so that the wobble is traced too
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        assert function(x)[0] == pytest.approx(-np.exp(-40), rel=1e-6, abs=0)
        assert function(np.float64(x))[0] != 0
