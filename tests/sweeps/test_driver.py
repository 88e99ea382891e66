"""Sweeps, whole and in part."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import checks
import refops
from checks.kernels.job import Job
from checks.sweeps import driver, passes, screen
from checks.truth.reference import JaxReference

NEEDLE = float(np.float32(1.2345678))


def part(kernel, reference, start, dtype="float32", framework="jax", bits=22, **options):
    """A sweep of some of the 2^32 patterns, on both CPU devices."""
    devices = ("cpu", "cpu:1") if framework == "jax" else ("cpu",)
    job = Job(
        kernel=kernel, reference=reference, framework=framework, dtype=dtype, devices=devices, sweep=True, **options
    )
    return driver.run(job, span=range(start, start + 2**bits))


def test_one_wrong_value_and_one_wrong_gradient_are_named():
    swept = part(lambda x: jnp.exp(x) * jnp.where(x == NEEDLE, 1.00002, 1), refops.exp, 0x3F800000)
    assert swept.value.worst_input == NEEDLE and [(f.quantity, f.wrong) for f in swept.failures] == [("value", 1)]
    swept = part(lambda x: jnp.exp(jnp.where(x == NEEDLE, jax.lax.stop_gradient(x), x)), refops.exp, 0x3F800000)
    assert (
        swept.grad.worst_input == NEEDLE
        and "x = 1.2345678" in str(swept)
        and [f.quantity for f in swept.failures] == ["grad"]
    )


@pytest.mark.parametrize("is_traced", [True, False])
def test_blocks_give_the_table_of_a_whole_chunk(is_traced, monkeypatch):
    """Also in a further pass, where each row has a ceiling of its own."""
    job = Job(kernel=jnp.tanh, reference=refops.tanh, framework="jax", sweep=True)
    monkeypatch.setattr(JaxReference, "is_traced", is_traced)
    monkeypatch.setattr(passes, "_screen", passes._screen.__wrapped__)
    found = []
    for block in (2 * screen.WIDEST_ROW, 2**32):
        monkeypatch.setattr(screen, "_BLOCK", block)
        with driver._function(job, 1, "cpu") as function:
            each = passes.Passes(job, [function], range(0x40400000, 0x40440000), lambda *where: None, parts=1)
            first = each.table()
            found.append([first, each.table(first[:, screen.Line.SCORE])])
    assert np.array_equal(*found) and not np.array_equal(*found[0])


def test_a_valid_subgradient_hides_no_fault_beside_it():
    near = float(np.nextafter(np.float32(1), 2))
    kernel = lambda x: jnp.where(
        x <= 1, x, 1 + jnp.where(x == near * near * near * near, 0.01, 0) * (x - jax.lax.stop_gradient(x))
    )
    assert [f.quantity for f in part(kernel, refops.hardtanh, 0x3F800000).failures] == ["grad"]
    sound = part(lambda x: jnp.where(x <= 1, x, 1), refops.hardtanh, 0x3F800000)
    assert sound.ok and sound.grad.max_ulp == 0 and sound.report.notes[0].kind == "subgradient"


def test_the_statistics_are_those_of_a_direct_count():
    kernel = lambda x: (np.exp(x.astype("float32")) * np.float32(1.0003)).astype("float16")
    swept = checks.sweep(kernel, refops.exp, dtype="float16", framework="numpy")
    x = np.arange(2**16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        truth = np.array([float(mp.exp(v)) for v in x.astype(float).tolist()])
        normal = (
            ((np.abs(x) >= 2**-14) | (x == 0))
            & ((truth >= 2**-14) | (truth == 0))
            & (truth <= 65504)
            & np.isfinite(kernel(x))
        )
        ulps = (np.abs(kernel(x) - truth) / 2 ** (np.floor(np.log2(np.maximum(truth, 2**-14))) - 10))[normal]
    assert swept.ok and swept.count == 2**16 and swept.grad is None and "Not checked: gradients" in str(swept)
    assert swept.value.max_ulp == pytest.approx(ulps.max()) == swept.value.by_binade[:, 1].max()
    assert swept.value.worst_input == x[normal][ulps.argmax()]
    assert swept.value.correctly_rounded == pytest.approx(
        np.mean(ulps <= 0.5), abs=80 / normal.sum()
    )  # 74 truths are subnormal even in float64


def test_special_values_are_counted():
    swept = checks.sweep(
        lambda x: np.where(x > 0, x, np.float16(-0.0)), refops.relu, dtype="float16", framework="numpy"
    )
    assert not swept.ok and (swept.value.wrong_nan, swept.value.wrong_zero_sign) == (2 * 1023, 31 * 1024 + 2)


def test_subnormals_have_their_truth_on_the_cpu():
    exact = part(np.sqrt, refops.sqrt, 0, framework="numpy")
    flushing = part(jnp.sqrt, refops.sqrt, 0, order=0)
    assert (exact.value.subnormal, exact.value.subnormal_wrong) == (2**22 - 1, 0)
    assert flushing.ok and flushing.value.subnormal_wrong == 2**22 - 1 and flushing.report.notes


def test_pairs_of_half_numbers():
    torch = pytest.importorskip("torch")
    assert part(torch.maximum, refops.maximum, 0x3F800000, "bfloat16", "torch").ok
    swept = part(torch.hypot, refops.hypot, 0, "bfloat16", "torch")
    assert [(f.quantity, f.kind) for f in swept.failures] == [("grad", "nan")]


def test_a_subject_that_misbehaves_is_no_pass():
    assert [
        f.kind for f in checks.sweep(lambda x: jnp.exp(x.astype("float32")), refops.exp, dtype="bf16").failures
    ] == ["dtype"]
    assert [f.verdict for f in checks.sweep(lambda x: 1 / 0, refops.exp, dtype="bf16").failures] == ["error"]


def test_any_elementwise_function_can_be_the_reference():
    assert checks.sweep(lambda x: x * jnp.abs(x), lambda x: refops.sign(x) * x * x, dtype="bfloat16", order=0).ok


def test_a_crowded_device_gets_smaller_chunks():
    def kernel(x):
        if x.size > 2**17:
            raise RuntimeError("CUDA out of memory")
        return jnp.exp(x)

    swept = part(kernel, refops.exp, 0x3F800000, bits=20)
    assert swept.ok and swept.count == 2**20


def test_a_declared_precision_holds_in_a_sweep():
    kernel = lambda x: np.float16(np.tanh(np.float32(x)).astype("bfloat16").astype("float32"))
    options = {"dtype": "float16", "framework": "numpy"}
    assert checks.sweep(kernel, refops.tanh, precision="bfloat16", **options).ok
    assert not checks.sweep(kernel, refops.tanh, **options).ok


@pytest.mark.parametrize(("factor", "kinds"), [(1, ["dtype"]), (2, ["dtype", "inaccurate"])])
@pytest.mark.parametrize("returned", ["float32", "bfloat16"])
def test_a_wrong_dtype_hides_no_wrong_number(returned, factor, kinds):
    kernel = lambda x: (factor * jnp.tanh(x.astype("float32"))).astype(returned)
    assert [finding.kind for finding in checks.sweep(kernel, refops.tanh, dtype="float16").failures] == kinds


def test_every_pair_of_float8_numbers_is_tried():
    options = {"dtype": "float8_e4m3fn", "order": 0}
    assert checks.sweep(jnp.maximum, refops.maximum, **options).ok
    wrong_once = lambda x, y: jnp.where((x == 3) & (y == -5), y, jnp.maximum(x, y))
    assert checks.sweep(wrong_once, refops.maximum, **options).value.worst_input == (3, -5)
