"""`assert_close(result, expected)`."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import checks

RNG = np.random.default_rng(0)
X = RNG.normal(size=6).astype("float32")


@pytest.mark.parametrize("shape", [(8, 64, 8), (64, 4096, 64), (1000, 512, 1), (1100, 16, 1000)])
def test_a_sound_product_passes_and_a_slight_fault_fails(shape):
    a, b = (RNG.normal(size=own).astype("float32") for own in (shape[:2], shape[1:]))
    result, expected = a @ b, a.astype(float) @ b
    assert "Held to an expected array" in str(checks.assert_close(result, expected, strict=True))
    result.flat[abs(expected).argsort(None)[result.size // 2]] *= 1.001
    with pytest.raises(AssertionError, match=r"1 of \d+ elements"):
        checks.assert_close(result, expected)


def test_a_half_type_is_held_to_its_own_rounding():
    a, b = (torch.tensor(RNG.normal(size=(32, 32))).bfloat16() for _ in range(2))
    expected = a.double() @ b.double()
    assert checks.assert_close(a @ b, expected).ok
    with pytest.raises(AssertionError, match="too large"):
        checks.assert_close((1.015 * expected).bfloat16(), expected)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (jnp.float32(1 / 3), 1 / 3),
        (0.1 + 0.2, 0.3),
        (jnp.ones(3), 1),
        (jnp.array([[1 / 3, 2]]), [[1 / 3, 2]]),
        (np.array([1, np.nan, np.inf]), [1, np.nan, np.inf]),
        (np.zeros(3), np.zeros(3)),
        (jnp.arange(3), [0, 1, 2]),
        (jnp.arange(3), [0.0, 1.0, 2.0]),
        (X > 0, torch.tensor(X > 0)),
        (X.astype(float) / 3, X / 3),
        (np.fft.fft(X), np.fft.fft(X.astype(float))),
        (torch.tensor(X, requires_grad=True), jnp.asarray(X)),
        ({"a": torch.tensor(X), "b": (jnp.ones(2), None, "text")}, {"b": [np.ones(2), None, "text"], "a": X}),
    ],
)
def test_what_passes(result, expected):
    assert checks.assert_close(result, expected, strict=True).ok


@pytest.mark.parametrize(
    ("result", "expected", "message"),
    [
        (X * 1.001, X, "0.1%"),
        (X.astype(float) * (1 + 1e-12), X.astype(float), "ULP"),
        (np.array([1, np.nan]), [1, 2], "NaN"),
        (np.array([1.0, 2]), [1, np.nan], "NaN"),
        (np.ones(3), np.ones((3, 1)), "shape"),
        (np.ones(3), np.ones(()), "shape"),
        (np.full(3, 1e-9), 0, "Off by"),
        (np.arange(3), [0, 1, 3], "1 of 3"),
        (X, X + 1j, "complex"),
        (np.zeros(0), np.zeros(0), "no elements"),
        ({"a": X}, {"b": X}, r"part \['a'\]"),
        ((X, X), (X,), r"part \[1\]"),
        ({"a": X, "b": X}, {"a": X, "b": -X}, r"expected\['b'\]"),
    ],
)
def test_what_fails(result, expected, message):
    with pytest.raises(AssertionError, match=message):
        checks.assert_close(result, expected)


def test_a_stated_precision():
    assert checks.assert_close(X * 1.001, X, precision=2e-3).ok
    assert checks.assert_close(X * 1.0003, X, precision="tf32").ok
    with pytest.raises(AssertionError):
        checks.assert_close(X * 1.01, X, precision=2e-3)


@pytest.mark.parametrize(("result", "expected"), [(X, None), (X, ["a"] * 6), (X, np.exp), ({}, {})])
def test_what_cannot_be_compared_is_refused(result, expected):
    with pytest.raises(ValueError, match="expected|no array"):
        checks.assert_close(result, expected)


@pytest.mark.parametrize("size", [64, 2**16])
def test_a_small_element_beside_large_ones_is_wrong_unless_it_is_noise(size):
    tail = np.exp(np.linspace(-18, 0, size))
    for wrong in (np.r_[2 * tail[0], tail[1:]], np.where(tail < 1e-7, 0, tail)):
        with pytest.raises(AssertionError, match="Off by 100%"):
            checks.assert_close(wrong.astype("float32"), tail)
    with pytest.raises(AssertionError, match="Off by 100%"):
        checks.assert_close(np.float32([1e6, 2, 3]), [1e6, 1, 3])
    tone = np.sin(2 * np.pi * 5 * np.arange(64) / 64)
    for part in (np.asarray, abs):
        assert checks.assert_close(part(np.fft.rfft(tone.astype("float32"))), part(np.fft.rfft(tone))).ok


@pytest.mark.parametrize("size", [200, 2**20])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_far_tail_that_is_off_to_one_side_fails(size, dtype, judged_on):
    x = np.linspace(-85, 20, size).astype(dtype)
    expected = np.exp(x.astype(float))
    assert checks.assert_close(np.exp2(x * np.log2(np.e).astype(dtype)), expected).ok
    for factor in (1.01, 0.5):
        with pytest.raises(AssertionError, match="Off by"):
            checks.assert_close(np.exp(x) * np.where(x < -75, factor, 1).astype(dtype), expected)


@pytest.mark.parametrize("size", [200, 2**16])
def test_a_tail_that_is_lost_to_cancellation_passes(size):
    x = np.linspace(-12, 12, size).astype("float32")
    assert checks.assert_close(x * (1 + np.tanh(x)) / 2, x / (1 + np.exp(-2 * x.astype(float)))).ok


@pytest.mark.parametrize("size", [2**10, 2**21])
@pytest.mark.parametrize("factor", [1.01, 0])
def test_a_short_tail_fails_among_any_number_of_ordinary_elements(size, factor, judged_on):
    tail = np.exp(np.linspace(-60, -30, 100))
    expected = np.r_[np.linspace(1, 2, size), tail]
    result = expected.astype("float32")
    assert checks.assert_close(result, expected).ok
    result[-100:-50] *= factor
    with pytest.raises(AssertionError, match="50 of"):
        checks.assert_close(result, expected)
