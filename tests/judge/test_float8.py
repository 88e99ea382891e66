"""Float8 products and quantisers. Each allowance stands beside the nearest fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.truth.variants import truncated_product
from tests.helpers import is_close, kinds, normal

E4M3 = jnp.float8_e4m3fn


def operands(depth, one_sign=False, rows=32):
    a, b = normal(rows, depth), normal(depth, 48, seed=1)
    a, b = (abs(a), abs(b)) if one_sign else (a, b)
    return a.astype(E4M3), b.astype(E4M3), 1 + abs(normal(rows, 1, seed=2)), 1 + abs(normal(1, 48, seed=3))


def on_hopper(a, b, a_scales, b_scales, fast=False):
    a, b, step = np.float64(a), np.float64(b), len(b) if fast else 128
    parts = [truncated_product(a[:, i : i + step], b[i : i + step]) for i in range(0, len(b), step)]
    return np.float32(sum(parts) * a_scales * b_scales)


@pytest.mark.parametrize(
    ("depth", "one_sign", "measured"), [(128, False, 1.3e-4), (4096, False, 1.3e-3), (4096, True, 0.066)]
)
def test_the_imitation_has_the_error_that_an_h200_has(depth, one_sign, measured):
    a, b = (np.float64(x) for x in operands(depth, one_sign)[:2])
    assert np.linalg.norm(truncated_product(a, b) - a @ b) / np.linalg.norm(a @ b) == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize("depth", [128, 4096])
def test_the_default_accumulator_passes_and_one_scale_three_percent_off_does_not(depth, one_sign, dtype, judged_on):
    given = operands(depth, one_sign)
    y = on_hopper(*given)
    assert is_close(y.astype(dtype), refops.scaled_matmul, *given)
    assert not is_close((y * np.float32(1.01)).astype(dtype), refops.scaled_matmul, *given)
    y[:, 7] *= 1.03
    assert not is_close(y.astype(dtype), refops.scaled_matmul, *given)


def plain(a, b, a_scales, b_scales):
    return a.astype("float32") @ b.astype("float32") * a_scales * b_scales


@pytest.mark.parametrize("depth", [64, 4096])
@pytest.mark.parametrize("gain", [1, 1.015])
def test_a_product_with_a_half_result_gets_a_half_cotangent_and_its_gradient_is_still_held(gain, depth):
    def kernel(a, b, a_scales, b_scales):
        b_scales = b_scales + (gain - 1) * (b_scales - jax.lax.stop_gradient(b_scales))
        return plain(a, b, a_scales, b_scales).astype("bfloat16")

    given = operands(depth, rows=256)
    report = checks.verify(kernel, refops.scaled_matmul, *given, cases=["example"], framework="jax")
    assert len(report.coverage.gradients) == len(given)
    assert [(one.quantity, one.argument) for one in report.failures] == ([] if gain == 1 else [("grad", "b_scales")])


@pytest.mark.parametrize("reference", [refops.scaled_matmul, plain])
@pytest.mark.parametrize("one_sign", [False, True])
def test_fast_accumulation_fails_with_its_cause_unless_it_is_declared(reference, one_sign):
    given = operands(4096, one_sign, rows=128)
    y = on_hopper(*given, fast=True)
    with pytest.raises(AssertionError, match='use_fast_accum.*precision="fast_accum"'):
        checks.assert_close(y, reference, *given)
    assert is_close(y, reference, *given, precision="fast_accum")


def test_a_wrong_scale_is_not_blamed_on_the_accumulator_nor_excused_by_it():
    given = operands(256, one_sign=True)
    y = on_hopper(*given, fast=True) * np.float32(0.97)
    with pytest.raises(AssertionError) as failure:
        checks.assert_close(y, refops.scaled_matmul, *given)
    assert "fast_accum" not in str(failure.value)
    assert not is_close(y, refops.scaled_matmul, *given, precision="fast_accum")


def test_pytorchs_own_product_may_be_the_reference_and_keeps_its_column_major_factor(torch):
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((32, 64), (48, 64)))
    reference = lambda a, b, x, y: torch._scaled_mm(a, b, x, y, out_dtype=torch.float32)
    given = a, b.T, torch.tensor(0.5), torch.tensor(3.0)
    assert checks.verify(reference, refops.scaled_matmul, *given, cases=["random"], order=0).ok
    assert is_close(a.float() @ b.float().T * 1.5, reference, *given)
    assert not is_close(a.float() @ b.float().T * 1.51, reference, *given)


def by_row(x, largest=448, gain=1.0):
    scales = abs(x).max(-1, keepdims=True) / np.float32(largest)
    return (x * (np.float32(gain) / scales)).clip(-largest, largest), scales


def own_quantiser(x):
    scales = abs(x).max(-1, keepdims=True) / 448
    return (x / scales).astype(E4M3), scales


def near_ties(scheme):
    """Every second element is a tie for a scale that is no power of two."""
    ties = np.arange(128) % 16 + 16.5 if scheme == "int8" else 17 + 2 * (np.arange(128) % 8)
    x = np.where(np.arange(128) % 2, ties, 16 + 16 * abs(normal(64, 128)).clip(0, 1))
    x[:, 0] = 127 if scheme == "int8" else 448
    return np.float32(x * (1 + abs(normal(64, 1, seed=1))))


@pytest.mark.parametrize("gain", [1 - 2e-7, 1 + 2e-7, 1 + 1e-4])
@pytest.mark.parametrize("reference", ["fp8", "int8", own_quantiser])
def test_a_tie_may_go_either_way_only_within_a_rounding(reference, gain, judged_on):
    x = near_ties(reference)
    elements, scales = by_row(x, 127 if reference == "int8" else 448, gain)
    elements = np.round(elements).astype("int8") if reference == "int8" else elements.astype(E4M3)
    params = {"scheme": reference} if isinstance(reference, str) else {}
    assert is_close((elements, scales), refops.quantize if params else reference, x, params=params) == (gain < 1.00001)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_quantiser_that_truncates_fails(dtype, judged_on):
    x = normal(64, 128).astype(dtype)
    elements, scales = by_row(np.float32(x))
    cut = (elements.view("int32") & ~(2**20 - 1)).view("float32")
    assert is_close((elements.astype(E4M3), scales), refops.quantize, x, params={"scheme": "fp8"})
    assert not is_close((cut.astype(E4M3), scales), refops.quantize, x, params={"scheme": "fp8"})


def test_an_integer_near_a_tie_may_be_its_neighbour_but_not_wrap_around():
    x = np.array([[127, 126.5, 3]], "bfloat16")
    result = lambda second: (np.int8([[127, second, 3]]), np.ones((1, 1), "float32"))
    assert is_close(result(127), refops.quantize, x, params={"scheme": "int8"})
    assert not is_close(result(-128), refops.quantize, x, params={"scheme": "int8"})


def test_elements_in_a_wider_dtype_must_still_be_rounded():
    x, params = normal(8, 64), {"scheme": "mxfp8"}
    elements, scales = (np.float32(y) for y in refops.quantize(x, **params))
    assert is_close((elements, scales.astype("float8_e8m0fnu")), refops.quantize, x, params=params)
    assert not is_close(((x / scales.repeat(32, -1)).clip(-448, 448), scales), refops.quantize, x, params=params)


@pytest.mark.parametrize(
    ("element", "scale", "ok"), [(0, 1e-12, True), (0, 0, True), (np.nan, 0, False), (1, 1, False)]
)
def test_a_block_of_zeros_may_have_any_scale_but_only_zeros(element, scale, ok):
    result = np.full((1, 4), element, E4M3), np.full((1, 1), scale, "float32")
    assert is_close(result, refops.quantize, np.zeros((1, 4), "float32"), params={"scheme": "fp8"}) == ok


@pytest.mark.parametrize(("last", "ok"), [(np.nan, True), (0, False)])
def test_a_nan_may_stay_in_its_place_but_not_vanish(last, ok):
    result = np.array([[448, last]], E4M3), np.ones((1, 1), "float32")
    assert is_close(result, refops.quantize, np.float32([[448, np.nan]]), params={"scheme": "fp8"}) == ok


def test_saturation_against_nan_is_a_named_convention_only_beyond_the_range(torch):
    x, params = np.float32([1, 460, 500, -1e4]), {"format": "float8_e4m3fn"}
    (note,) = checks.assert_close(x.astype(E4M3), refops.round_to, x, params=params).notes
    assert note.kind == "convention" and "saturates" in note.message
    assert not is_close(np.float32([1, np.nan, 448, -448]), refops.round_to, x, params=params)
    cast = lambda x: x.to(torch.float8_e4m3fn)
    assert is_close(x.astype(E4M3), cast, torch.tensor(x))
    assert not is_close(x.astype(E4M3), lambda x: cast(x.clamp(-448, 448)), torch.tensor(x))


def test_an_mx_quantiser_must_saturate():
    x = np.float32([[500, 1]])
    assert not is_close((x.astype(E4M3), np.ones((1, 1), "float32")), refops.quantize, x, params={"scheme": "mxfp8"})


@pytest.mark.parametrize("dtype", ["fp8", "float8_e5m2"])
def test_verify_and_sweep_take_float8(dtype):
    sound = lambda x: jnp.tanh(x.astype("float32")).astype(x.dtype)
    faulty = lambda x: (1.04 * jnp.tanh(x.astype("float32"))).astype(x.dtype)
    for kernel in (sound, faulty):
        report = checks.verify(kernel, refops.tanh, dtypes=dtype, cases=["random", "nan"], order=0)
        assert report.ok == checks.sweep(kernel, refops.tanh, dtype=dtype, order=0).ok == (kernel is sound)


def test_a_cast_may_return_float8_and_then_gets_a_float8_cotangent():
    options = {"params": {"format": "float8_e4m3fn", "saturate": False}, "cases": ["random"]}
    assert checks.verify(lambda x: x.astype(E4M3), refops.round_to, **options).ok
    there_and_back = checks.verify(lambda x: x.astype(E4M3).astype(x.dtype), refops.round_to, **options)
    assert [one.quantity for one in there_and_back.failures] == ["grad"]


def test_block_scales_keep_their_block_at_other_sizes():
    def kernel(elements, scales):
        return elements.astype("float32") * scales.repeat(16, -1)[:, : elements.shape[1]]

    for elements in (normal(4, 64).astype(E4M3), np.int8(30 * normal(4, 64))):
        report = checks.verify(kernel, refops.dequantize, elements, abs(normal(4, 4)), cases=["ragged.33"], order=0)
        assert report.ok and report.coverage.sizes["d"] == (3,) and not kinds(report.notes)


def test_packed_float4_gets_a_message(torch):
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(ValueError, match="two numbers in each element"):
        checks.assert_close(torch.ones(4), refops.relu, packed)
