"""assert_close, on the host and on a device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.kernels import closeness
from tests.helpers import is_close, normal


@pytest.mark.usefixtures("judged_on")
class TestAssertClose:
    def test_elementwise(self):
        x = np.random.default_rng(0).normal(size=(300, 4099)).astype("float32") * 30
        with np.errstate(over="ignore"):
            y = np.exp2(x * np.float32(np.log2(np.e)))  # off by |x| ulp, which the conditioning allows
        checks.assert_close(y, refops.exp, x)
        y[299, 4001] *= np.float32(1.01)
        with pytest.raises(AssertionError, match=r"at \[299, 4001\]"):
            checks.assert_close(y, refops.exp, x)

    def test_rows_that_need_the_wobble(self):
        x = jnp.asarray(np.random.default_rng(0).normal(size=(64, 256)) + 1000, "float32")
        centred = x - x.mean(-1, keepdims=True)
        checks.assert_close(
            centred / jnp.sqrt(x.var(-1, keepdims=True) + 0.01), refops.layer_norm, x, params={"eps": 0.01}
        )
        one_pass = (x * x).mean(-1, keepdims=True) - x.mean(-1, keepdims=True) ** 2
        with pytest.raises(AssertionError, match="FAIL layer_norm"):
            checks.assert_close(centred / jnp.sqrt(one_pass + 1e-5), refops.layer_norm, x)

    @pytest.mark.parametrize(
        ("y", "said"),
        [
            (np.float32([0, 2]), "shape"),
            (np.float16([0, 2, np.nan]), "float16 where"),
            (np.float32([0, 2, 0]), "NaN is due"),
        ],
    )
    def test_shape_dtype_and_nan(self, y, said):
        with pytest.raises(AssertionError, match=said):
            checks.assert_close(y, refops.relu, np.float32([-1, 2, np.nan]))

    def test_strict_and_declared_precision(self):
        x = np.float32([-0.0, 1])
        checks.assert_close(x, refops.abs, x)
        with pytest.raises(AssertionError, match="other sign"):
            checks.assert_close(x, refops.abs, x, strict=True)
        a = np.random.default_rng(0).normal(size=(32, 32)).astype("float32")
        rounded = a.astype("float16").astype("float32")
        checks.assert_close(rounded @ rounded, refops.matmul, a, a, precision="tf32")
        with pytest.raises(AssertionError, match="TF32"):
            checks.assert_close(rounded @ rounded, refops.matmul, a, a)

    def test_no_elements_are_no_pass(self):
        with pytest.raises(AssertionError, match=r"(?s)no elements.*NOTHING CHECKED"):
            checks.assert_close(np.zeros(0, "f"), refops.relu, np.zeros(0, "f"))

    def test_a_wrong_dtype_hides_no_wrong_number(self):
        x = normal(64)
        with pytest.raises(AssertionError, match="1 finding "):
            checks.assert_close(np.float16(np.exp(x)), refops.exp, x)
        with pytest.raises(AssertionError, match=r"(?s)float16 where.*Off by.*2 findings"):
            checks.assert_close(np.float16(1.1 * np.exp(x)), refops.exp, x)

    def test_float8_inputs_are_exact(self):
        a, b = (normal(32, 32, seed=seed).astype(jnp.float8_e4m3fn) for seed in (0, 1))
        product = lambda a, b: a.astype("float32") @ b.astype("float32")
        y = np.float32(a) @ np.float32(b)
        assert is_close(y, product, a, b)
        assert not is_close(0 * y, product, a, b) and not is_close(y * np.float32(1.005), product, a, b)

    def test_a_float8_result_must_be_the_nearest_number(self):
        x = np.float32(np.linspace(1, 1.5, 32)).astype(jnp.float8_e4m3fn)
        y = np.exp(np.float32(x))
        assert is_close(y.astype(x.dtype), jnp.exp, x) and not is_close((1.05 * y).astype(x.dtype), jnp.exp, x)

    def test_a_lazily_negated_tensor(self, torch):
        x = torch.randn(64)
        assert is_close(torch._neg_view(x), refops.negative, x) and not is_close(torch._neg_view(x), refops.real, x)

    def test_a_python_float_beside_an_array(self):
        x = normal(64)
        assert is_close(x * np.float32(0.3), refops.multiply, x, 0.3)
        assert not is_close(x * np.float32(0.30001), refops.multiply, x, 0.3)

    def test_a_loop_in_the_reference(self):
        x = normal(16, 8)
        running = lambda x: jax.lax.scan(lambda total, row: (total + row,) * 2, 0 * x[0], x)[1]
        assert is_close(x.cumsum(0), running, x) and not is_close(x.cumsum(0) * np.float32(1.001), running, x)


def test_a_verdict_does_not_flip_with_the_number_of_rows():
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.uniform(0.5, 1, (2049, 512)) * 1e-19), np.float32(rng.uniform(0.5, 1, (512, 8)) * 1e-20)
    for rows in (2048, 2049):
        report = checks.assert_close(np.zeros((rows, 8), "f"), refops.matmul, a[:rows], b)
        assert [note.kind for note in report.notes] == ["flushed"]


def test_the_pieces_of_a_large_result_are_all_counted(monkeypatch):
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 0)
    monkeypatch.setattr("checks.judge.slices.LARGEST_ON_A_CPU", 256)
    x = normal(10, 100)
    y = np.maximum(x, 0)
    y[1, 5], y[9, 99] = 7, np.nan
    with pytest.raises(AssertionError, match=r"(?s)2 of 1000 elements.*NaN where.*at \[9, 99\]"):
        checks.assert_close(y, refops.relu, x)


def test_a_gpu_result_is_judged_where_jax_has_no_gpu(monkeypatch):
    monkeypatch.setattr(closeness, "place_of", lambda x: "gpu:7")
    x = normal(2**20 + 1)
    assert checks.assert_close(np.abs(x), refops.abs, x).results[0].device == "gpu:7"
    assert not is_close(x, refops.abs, x)


def test_a_truth_that_cannot_fit_is_refused_with_its_size():
    rows = np.zeros((2**20 + 1, 1), "float32")
    with pytest.raises(ValueError, match=r"would need \d+\.\d GiB"):
        checks.assert_close(rows, lambda x: refops.softmax(x @ x.T) @ x, rows)
