"""Rounding and quantising, bit for bit against gfloat, and against exact fractions where gfloat has no such scheme."""

import bisect
import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refops
from refops.toolkit import widen

gfloat = pytest.importorskip("gfloat")
formats = pytest.importorskip("gfloat.formats")

FORMATS = {
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float6_e2m3fn": formats.format_info_ocp_e2m3,
    "float6_e3m2fn": formats.format_info_ocp_e3m2,
    "float4_e2m1fn": formats.format_info_ocp_e2m1,
}
# Elements, block and scale rule, as they are published.
SCHEMES = {
    "fp8": ("float8_e4m3fn", "row", "exact"),
    "mxfp8": ("float8_e4m3fn", 32, "floor"),
    "mxfp4": ("float4_e2m1fn", 32, "floor"),
    "nvfp4": ("float4_e2m1fn", 16, "two_level"),
    "int8": ("int8", "row", "exact"),
    "int4": ("int4", "row", "exact"),
}
EVERY_BFLOAT16 = np.arange(2**16, dtype="uint16").view(jnp.bfloat16)
FINITE_BFLOAT16 = EVERY_BFLOAT16[np.isfinite(widen(EVERY_BFLOAT16))]


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    actual, expected = widen(np.asarray(actual)), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@functools.cache
def numbers_of(format):
    """From zero up, in the order of their codes."""
    if format in ("int8", "int4"):
        return [Fraction(n) for n in range({"int8": 128, "int4": 8}[format])]
    values = [gfloat.decode_float(FORMATS[format], code).fval for code in range(2 ** (FORMATS[format].k - 1))]
    return [Fraction(x) for x in values if np.isfinite(x)]


def ties_of(format):
    """The last is where it overflows."""
    numbers = np.array(numbers_of(format), "float32")
    return np.float32([*(numbers[:-1] + numbers[1:]) / 2, numbers[-1] + (numbers[-1] - numbers[-2]) / 2])


def with_neighbours(x):
    """In float32, and with both signs."""
    near = np.concatenate([np.nextafter(x, np.float32(0)), x, np.nextafter(x, np.float32(np.inf))])
    return np.concatenate([near, -near])


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_round_to_on_every_bfloat16_and_beside_every_tie(format, saturate):
    info = FORMATS[format]
    for x in (EVERY_BFLOAT16, with_neighbours(ties_of(format))):
        is_nan = np.isnan(widen(x))
        rounded = gfloat.round_ndarray(info, np.where(is_nan, 0, widen(x)), sat=saturate or not info.num_nans)
        for round_to in (refops.round_to, refops.oracle(refops.round_to)):
            assert_same_bits(round_to(x, format=format, saturate=saturate), np.where(is_nan, np.nan, rounded))


def test_the_gradient_of_round_to_goes_straight_through():
    function = lambda x: refops.round_to(x, format="float4_e2m1fn")
    for derivative, expected in ((jax.grad(function), 1), (jax.jacfwd(function), 1), (jax.hessian(function), 0)):
        assert jax.vmap(derivative)(np.float32([0, 0.25, -1.3, 100])).tolist() == [expected] * 4


def in_order(format):
    return FINITE_BFLOAT16.reshape(-1, 64)


def shuffled(format):
    return np.random.default_rng(0).permutation(FINITE_BFLOAT16).reshape(-1, 64)


def hard_blocks(format):
    """Each row has a whole block and a ragged one."""
    rng = np.random.default_rng(0)
    unit, is_first = rng.uniform(-1, 1, 45), np.arange(45) % 32 == 0
    rows = [0 * unit, np.where(np.arange(45) < 32, 0, unit), np.where(is_first, 3e4, unit)]
    rows += [unit * 2.0**exponent for exponent in (-149, -140, -127, -126, -120, -112, 120, 127)]
    tops = with_neighbours(np.float32(2.0 ** np.array([-148, -130, -126, -124, -118, -111, -1, 0, 9, 127])))
    rows += [np.where(is_first, top, top * unit) for top in [*tops, np.finfo("float32").max]]
    ties = with_neighbours(ties_of(format))
    for scale, some in itertools.product([2.0**-127, 1, 2.0**100], np.array_split(ties, len(ties) // 40 + 1)):
        rows.append(scale * np.where(is_first, FORMATS[format].max, np.resize(np.roll(some, 1), 45)))
    return np.float32(rows)


def encoded_by_gfloat(info, x):
    value_of = functools.cache(lambda format, code: gfloat.decode_float(getattr(info, format), code).fval)
    elements, scales = [], []
    for row, start in itertools.product(widen(x), range(0, x.shape[1], info.k)):
        block = row[start : start + info.k]
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        scale_code, *codes = gfloat.encode_block(info, scale, (block / scale).tolist())
        scales.append(value_of("stype", scale_code))
        elements += [value_of("etype", code) for code in codes]
    return np.reshape(elements, x.shape), np.reshape(scales, (len(x), -1))


@pytest.mark.parametrize("blocks", [in_order, shuffled, hard_blocks])
@pytest.mark.parametrize(
    ("scheme", "format", "info"),
    [
        pytest.param("mxfp8", None, formats.format_info_mxfp8_e4m3, id="e4m3"),
        pytest.param("mxfp8", "float8_e5m2", formats.format_info_mxfp8_e5m2, id="e5m2"),
        pytest.param("mxfp4", None, formats.format_info_mxfp4_e2m1, id="e2m1"),
    ],
)
def test_microscaling_is_that_of_gfloat(scheme, format, info, blocks):
    x = blocks(format or SCHEMES[scheme][0])
    elements, scales = encoded_by_gfloat(info, x)
    direct = refops.quantize
    for quantize, given in ((direct, x), (direct, x.astype("float32")), (refops.oracle(direct), x)):
        actual = quantize(given, scheme=scheme, format=format)
        assert_same_bits(actual[1], scales)
        assert_same_bits(actual[0], elements)


def nearest(x, numbers):
    """It saturates, and a tie goes to the even code."""
    above = min(max(bisect.bisect(numbers, abs(x)), 1), len(numbers) - 1)
    code = min(above - 1, above, key=lambda code: (abs(numbers[code] - abs(x)), code % 2))
    return numbers[code] if x >= 0 else -numbers[code]


def floor_log2(x):
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess if Fraction(2) ** guess <= x else guess - 1


def exact_scale(amax, tensor_amax, largest, rule, min_scale):
    if rule == "exact":
        return amax / largest if amax else min_scale or 1
    if rule == "two_level":
        overall = tensor_amax / (448 * largest)
        return nearest(amax / largest / overall, numbers_of("float8_e4m3fn")) * overall
    if amax == 0:
        return Fraction(2) ** -127
    exponent = floor_log2(amax) - floor_log2(largest) if rule == "floor" else -floor_log2(largest / amax)
    return Fraction(2) ** min(max(exponent, -127), 127)


def rows_of_many_sizes(format, length):
    """Random rows, one of zeros, and rows of ties whose blocks have the format's largest number, or just miss it."""
    rng, largest = np.random.default_rng(0), np.float32(numbers_of(format)[-1])
    rows = rng.normal(size=(12, length)) * 2.0 ** rng.integers(-14, 6, (12, 1))
    ties = rng.choice(with_neighbours(ties_of(format)[:-1]), (6, length))
    ties[:, ::16] = with_neighbours(largest[None])[:, None]
    return np.float32([*rows, np.zeros(length), *ties / 8])


@pytest.mark.parametrize(
    "params",
    [
        *({"scheme": scheme} for scheme in ("fp8", "nvfp4", "int8", "int4")),
        {"scheme": "fp8", "block": "tensor", "format": "float8_e5m2"},
        {"scheme": "fp8", "block": 16, "min_scale": 2.0**-16},
        {"scheme": "int4", "block": 32},
        {"scheme": "int8", "block": 32, "scale_rule": "floor"},
        {"scheme": "mxfp8", "scale_rule": "ceil"},
        {"scheme": "mxfp4", "scale_rule": "ceil"},
        {"scheme": "mxfp8", "format": "float6_e3m2fn"},
    ],
    ids=lambda params: "-".join(map(str, params.values())),
)
def test_quantize_against_exact_fractions(params):
    """A scale may carry three roundings. Only then may an element within a few of a tie go either way."""
    own = dict(zip(("format", "block", "scale_rule"), SCHEMES[params["scheme"]], strict=True)) | params
    numbers, min_scale = numbers_of(own["format"]), Fraction(own.get("min_scale", 0))
    x = rows_of_many_sizes(own["format"], 70)
    exact = np.vectorize(Fraction)(widen(x))
    tensor_amax, width = abs(exact).max(), x.shape[1] if own["block"] == "row" else own["block"]
    if own["block"] == "tensor":
        places = [...]
    else:
        places = [np.s_[row, start : start + width] for row in range(len(x)) for start in range(0, x.shape[1], width)]

    for quantize, rounding in (
        (refops.quantize, Fraction(2) ** -24),
        (refops.oracle(refops.quantize), Fraction(2) ** -53),
    ):
        elements, scales = (np.asarray(y, "float64") for y in quantize(x, **params))
        for place, actual in zip(places, map(Fraction, scales.ravel()), strict=True):
            scale = exact_scale(abs(exact[place]).max(), tensor_amax, numbers[-1], own["scale_rule"], min_scale)
            scale = max(scale, min_scale)
            assert abs(actual - scale) <= 3 * rounding * scale
            is_a_power = scale and scale == Fraction(2) ** floor_log2(Fraction(scale))
            slack = 0 if is_a_power and actual == scale else 4 * rounding
            for element, value in zip(elements[place].ravel(), exact[place].ravel(), strict=True):
                quotient = value / scale if scale else 0
                assert Fraction(element) in {nearest(quotient * (1 + side), numbers) for side in (-slack, slack)}


@pytest.mark.usefixtures("hasty_compilation")
@pytest.mark.parametrize("length", [1, 33, 66, 96])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantize_undoes_quantize(scheme, length):
    """Blocks of the format's own numbers, each times its own power of two, lose nothing."""
    format, block, _ = SCHEMES[scheme]
    rng, numbers = np.random.default_rng(0), np.array(numbers_of(format), "float32")
    block = length if block == "row" else block
    x = rng.choice([*numbers, *-numbers], (3, length))
    x[:, ::block] = numbers[-1]
    x *= np.float32(2.0 ** rng.integers(-4, 5, (3, length)))[:, np.arange(length) // block]
    y = jax.jit(lambda x: refops.dequantize(*refops.quantize(x, scheme=scheme)))(x)
    assert y.dtype == "float32"
    np.testing.assert_allclose(y, x, rtol=2**-22)
