"""Casts to narrow formats, quantisers and float8 products."""

import math

import torch

import refops
from corpus._parts import manual, padded
from corpus.entry import planted

_E4M3 = torch.float8_e4m3fn


def _spread(scales, shape):
    """Each block's scale at each of its places. An axis with one scale stays as it is."""
    scales = torch.atleast_2d(scales.float())
    for axis, (count, length) in enumerate(zip(scales.shape, shape, strict=True)):
        if count not in (1, length):
            size = 1 << (math.ceil(length / count) - 1).bit_length()
            size = size if math.ceil(length / size) == count else length // count
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, length)
    return scales


@planted(refops.scaled_matmul, "One of the weight's scales is left from an earlier step, and is 3% too large.")
def float8_matmul_one_stale_scale(a, b, a_scales, b_scales, *, fault):
    drift = b_scales.new_ones(b_scales.shape, dtype=torch.float32)
    drift.view(-1)[-1:] = 1.03 if fault else 1
    left, right = _spread(a_scales, a.shape), _spread(b_scales * drift, b.shape)
    if left.shape[1] == len(right) == 1:
        return (a.float() @ b.float() * left * right).bfloat16()
    return ((a.float() * left) @ (b.float() * right)).bfloat16()


def _tiles(x, size):
    return padded(x.detach().float(), size).unflatten(-1, (-1, size))


def _untiled(elements, scales, length):
    return elements.flatten(-2)[..., :length].to(_E4M3), scales[..., 0]


def _nearest(x, fraction_bits, least_exponent):
    """Rounded to a float format that has no largest number."""
    gap = torch.exp2((torch.frexp(x.detach()).exponent - 1).clamp(min=least_exponent).float() - fraction_bits)
    return (x / gap).round() * gap


@planted(refops.quantize, "A row of zeros gets a scale of zero, and its elements are 0 / 0.", params={"scheme": "fp8"})
def quantize_zero_over_zero(x, *, fault):
    x = x.detach()
    scales = x.abs().amax(-1, keepdim=True) / 448
    scales = scales if fault else torch.where(scales == 0, 1, scales)
    return (x / scales).clamp(-448, 448).to(_E4M3), scales


@planted(
    refops.quantize,
    "The quotient is cast straight to int8, which truncates it.",
    dtype="bfloat16",
    params={"scheme": "int8"},
)
def quantize_truncates(x, *, fault):
    x = x.detach().float()
    scales = x.abs().amax(-1, keepdim=True) / 127
    scales = torch.where(scales == 0, 1, scales)
    quotient = (x / scales).nan_to_num().clamp(-127, 127)
    return (quotient if fault else quotient.round()).to(torch.int8), scales


@planted(
    refops.quantize,
    "The load of a short last block is not masked, so the start of the next row counts towards its scale.",
    params={"scheme": "fp8", "block": 128, "min_scale": 1e-12},
)
def quantize_ragged_block_reads_on(x, *, fault):
    length = x.shape[-1]
    if fault and x.numel():
        width = length + -length % 128
        memory = torch.cat([x.flatten(), x.new_zeros(width - length)])
        x = memory.unfold(0, width, length).reshape(*x.shape[:-1], width)
    tiles = _tiles(x, 128)
    scales = (tiles.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=1e-12)
    return _untiled((tiles * scales.reciprocal()).clamp(-448, 448), scales, length)


def _shared_power(tiles, top_exponent, *, to_nearest=False):
    """The scale that gives the largest element of each block the exponent of the format's largest number."""
    amax = tiles.abs().amax(-1, keepdim=True)
    fraction, exponent = torch.frexp(amax)
    exponent = exponent - 1 - top_exponent + (to_nearest & (fraction >= 0.75))
    exponent = torch.where(amax == 0, -127, torch.where(amax.isinf(), 127, exponent.clamp(-127, 127)))
    return torch.where(amax.isnan(), amax, torch.exp2(exponent.double()).float())


@planted(
    refops.quantize,
    "The block's largest element is rounded to the nearest power of two, where the format takes the one below.",
    dtype="bfloat16",
    params={"scheme": "mxfp4"},
)
def mxfp4_scale_rounded_to_nearest(x, *, fault):
    tiles = _tiles(x, 32)
    scales = _shared_power(tiles, 2, to_nearest=fault)
    return _untiled(_nearest((tiles * scales.reciprocal()).clamp(-6, 6), 1, 0), scales, x.shape[-1])


@planted(
    refops.quantize,
    "Quotients reach up to 512, and the cast does not saturate, so those above 464 turn NaN.",
    params={"scheme": "mxfp8"},
)
def mxfp8_does_not_saturate(x, *, fault):
    tiles = _tiles(x, 32)
    scales = _shared_power(tiles, 8)
    quotient = tiles / scales
    elements = _nearest(quotient if fault else quotient.clamp(-448, 448), 3, -6)
    return _untiled(torch.where(elements.abs() > 448, torch.nan, elements), scales, x.shape[-1])


@planted(refops.round_to, "The cast goes by way of float16, and so rounds twice.", params={"format": "float8_e4m3fn"})
def float8_cast_rounds_twice(x, *, fault):
    def forward(x):
        inside = x.clamp(-448, 448)
        return (inside.half() if fault else inside).to(_E4M3).to(x.dtype), lambda g: g

    return manual(forward, x)


@planted(
    refops.round_to,
    "The straight-through backward casts the cotangent to float8 too, as autograd does for a pair of casts.",
    dtype="bfloat16",
    params={"format": "float8_e5m2"},
)
def fake_quantize_narrows_gradient(x, *, fault):
    def there_and_back(x):
        return x.to(torch.float8_e5m2).to(x.dtype)

    def forward(x):
        return there_and_back(x.clamp(-57344, 57344)), lambda g: there_and_back(g) if fault else g

    return manual(forward, x)
