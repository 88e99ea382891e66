"""Rounding to narrow formats, and quantising in blocks that share a scale."""

import dataclasses
import math
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import one_of, require
from refops._grids import FLOATS, INTEGERS, UNSATURATED, Grid
from refops._inputs import REAL, Params, elementwise, rows
from refops._jump import jump
from refops._numerics import stored
from refops._op import Point, op
from refops._outputs import Convention, Outputs

_E4M3, _E2M1 = "float8_e4m3fn", "float4_e2m1fn"
# For each scheme: its elements, its block and its scale rule.
_SCHEMES: dict[str, tuple[str, int | str, str]] = {
    "fp8": (_E4M3, "row", "exact"),
    "mxfp8": (_E4M3, 32, "floor"),
    "mxfp4": (_E2M1, 32, "floor"),
    "nvfp4": (_E2M1, 16, "two_level"),
    "int8": ("int8", "row", "exact"),
    "int4": ("int4", "row", "exact"),
}
_RULES = ("exact", "floor", "ceil", "two_level")
_PAST_THE_END = 1.14  # times the largest number of a format: beyond the tie at which a float8 type overflows
_OUTLIER = 3000  # times the other elements, which then fall among the subnormal numbers of E4M3
_BESIDE_A_TIE = (0, 2.0**-22, -(2.0**-22), 2.0**-10, -(2.0**-10))  # the last place of float32, and of float16


def _around_ties(grid: Grid, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Just beside a tie, a cast by way of a half type rounds twice."""
    return rng.choice(grid.ties(), shape) * (1 + rng.choice(_BESIDE_A_TIE, shape)) * rng.choice([-1, 1], shape)


def _hard_to_round(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    grid, shape = FLOATS[params["format"]], arrays[0].shape
    if recipe.startswith("ties.format"):
        return {0: _around_ties(grid, shape, rng)}
    if recipe.startswith("large.format"):
        return {0: grid.largest * rng.uniform(-_PAST_THE_END, _PAST_THE_END, shape)}
    return {}


def _overflow(actual: Any, x: Any, *, format: str, saturate: bool) -> Any:
    grid = UNSATURATED[format]
    is_saturated = (abs(x) >= grid.largest) & (actual == np.copysign(grid.largest, x))
    last_tie = grid.ties()[-1]
    overflows = abs(x) >= last_tie if grid.overflow == inf else abs(x) > last_tie  # the tie goes to the even side
    return is_saturated | overflows & (np.isnan(actual) & grid.has_nan | (actual == np.copysign(grid.overflow, x)))


def _lacks_nan(actual: Any, x: Any, *, format: str, saturate: bool) -> Any:
    return np.isnan(x) & (not FLOATS[format].has_nan)


@op(
    inputs=dataclasses.replace(elementwise(x=REAL), arrange=_hard_to_round, recipes=("ties.format", "large.format")),
    outputs=Outputs(any_dtype=(0,)),
    partials=lambda x, format, saturate: 1,
    variants=[*({"format": name} for name in FLOATS), {"format": _E4M3, "saturate": False}],
    conventions=[
        Convention("an overflow saturates, or gives NaN or infinity", _overflow),
        Convention("this format has no NaN, so any number may stand for it", _lacks_nan),
    ],
    points=[
        Point(17, 16, 1, {"format": _E4M3}),
        Point(-(2.0**-10), -0.0, 1, {"format": _E4M3}),
        Point(inf, 448, params={"format": _E4M3}),
        Point(464, 448, params={"format": _E4M3, "saturate": False}),
        Point(465, nan, params={"format": _E4M3, "saturate": False}),
        Point(61440, inf, params={"format": "float8_e5m2", "saturate": False}),
        Point(5, 4, 1, {"format": _E2M1}),
    ],
)
def round_to(x: Array, *, format: str, saturate: bool = True) -> Array:
    """The nearest number of `format`, with ties to even, in the dtype of x. The gradient is 1, straight through.

    The formats are float8_e4m3fn, float8_e5m2, float6_e2m3fn, float6_e3m2fn and float4_e2m1fn. A number that is too
    large becomes the largest one. With saturate=False, it becomes NaN in float8_e4m3fn and infinite in float8_e5m2. NaN
    stays NaN.
    """
    one_of("format", format, tuple(FLOATS))
    return jump((FLOATS if saturate else UNSATURATED)[format].nearest, x.dtype, x, jnp.ones((), x.dtype))


@dataclasses.dataclass(frozen=True)
class _Scheme:
    """Its methods take NumPy or JAX arrays, so that conventions and test inputs have the op's own blocks."""

    grid: Grid
    block: int | str
    rule: str

    @classmethod
    def of(cls, scheme: str, block: Any, scale_rule: Any, format: Any, **others: Any) -> "_Scheme":
        one_of("scheme", scheme, tuple(_SCHEMES))
        usual_format, usual_block, usual_rule = _SCHEMES[scheme]
        one_of("format", format, (None, usual_format) if scheme in INTEGERS else (None, *FLOATS))
        one_of("scale_rule", scale_rule, (None, *_RULES))
        is_a_power = isinstance(block, int) and block > 0 and block.bit_count() == 1
        valid = is_a_power or block in (None, "row", "tensor")
        require(valid, f'`block` must be "tensor", "row" or a power of two, not {block!r}')
        return cls((FLOATS | INTEGERS)[format or usual_format], block or usual_block, scale_rule or usual_rule)

    def largest(self, x: Any) -> Any:
        """Of each block of x ≥ 0. NaN wins."""
        xp = x.__array_namespace__()
        if isinstance(self.block, int):
            count = math.ceil(x.shape[-1] / self.block)
            x = xp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, count * self.block - x.shape[-1])])
            x = x.reshape(*x.shape[:-1], count, self.block)
        else:
            x = x.ravel() if self.block == "tensor" else x[..., None, :]
        if x.dtype == np.float32:  # the bits have the same order, and are safe from a CPU that flushes subnormals
            return xp.max(x.view("int32"), -1, initial=0).view(x.dtype)
        return xp.where(xp.isnan(x).any(-1), nan, xp.max(x, -1, initial=0))  # XLA can drop NaN from long rows

    def spread(self, scales: Any, length: int) -> Any:
        """Each block's scale at each of its places."""
        return scales.repeat(self.block, -1)[..., :length] if isinstance(self.block, int) else scales

    def scales(self, amax: Array, min_scale: float) -> Array:
        if self.rule == "floor":
            scales = jump(self.grid.floor_scale, amax.dtype, amax)
        elif self.rule == "ceil":  # kernels divide first, and round the quotient
            scales = jump(self.grid.ceil_scale, amax.dtype, stored(amax))
        elif self.rule == "two_level":
            overall = _Scheme(self.grid, "tensor", "exact").largest(amax) / (FLOATS[_E4M3].largest * self.grid.largest)
            scales = jump(FLOATS[_E4M3].nearest, amax.dtype, amax, overall * self.grid.largest) * overall
        else:
            scales = jnp.where(amax == 0, min_scale or 1, amax / self.grid.largest)
        return jnp.maximum(scales, min_scale) if min_scale else scales


def _hard_blocks(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    x, scheme = arrays[0], _Scheme.of(**params)
    places = np.arange(x.shape[-1])
    size = scheme.block if isinstance(scheme.block, int) else max(len(places), 1)
    is_chosen = (np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) + places // size) % 3 == 0
    if "blocks" in recipe:
        return {0: np.where(is_chosen, 0, x)}
    if "outlier" in recipe:
        is_last = (places % size == size - 1) | (places == len(places) - 1)
        return {0: np.where(is_chosen & is_last, np.copysign(_OUTLIER, x), x)}
    if "format" in recipe:  # each block starts with the largest number, so its scale is 1
        ties = _around_ties(scheme.grid, x.shape, rng).clip(-scheme.grid.largest, scheme.grid.largest)
        return {0: np.where(places % size == 0, scheme.grid.largest, ties)}
    return {}


def _without_a_scale(actual: list[Any], x: Any, **params: Any) -> list[Any]:
    """Under two levels, a block's scale can also be too small for E4M3. Libraries raise it, or leave it at zero."""
    (elements, scales), scheme = actual, _Scheme.of(**params)
    amax, e4m3 = scheme.largest(abs(x)), FLOATS[_E4M3]
    least = amax.max(initial=0) * 2.0**e4m3.least_exponent / e4m3.largest if scheme.rule == "two_level" else 0
    spread = scheme.spread(scales, x.shape[-1])
    is_near = abs(elements * spread - x) <= least / 2
    return [scheme.spread(amax <= least, x.shape[-1]) & is_near, (amax <= least) & np.isfinite(scales)]


def _holding_nan(actual: list[Any], x: Any, **params: Any) -> list[Any]:
    (elements, scales), scheme = actual, _Scheme.of(**params)
    is_spoilt = np.isnan(scheme.largest(abs(x))) | (scheme.rule == "two_level" and np.isnan(x).any())
    is_lost = np.isnan(x) & ~np.isnan(elements * scheme.spread(scales, x.shape[-1]))
    accepted = is_spoilt & (scheme.largest(is_lost * 1.0) == 0)
    return [np.broadcast_to(scheme.spread(accepted, x.shape[-1]), x.shape), accepted]


def _exact_tie(actual: list[Any], x: Any, **params: Any) -> list[Any]:
    (elements, scales), scheme = actual, _Scheme.of(**params)
    quotient = x / scheme.spread(scales, x.shape[-1])
    is_beside = abs(elements - quotient) == scheme.grid.gap_at(quotient) / 2
    return [is_beside & np.isin(abs(quotient), scheme.grid.ties()[:-1]), np.zeros(scales.shape, bool)]


@op(
    inputs=rows(arrange=_hard_blocks, recipes=("zeros.blocks", "outlier", "ties.format"), longest=4099),
    outputs=Outputs(own_dtype=(0, 1), any_dtype=(0, 1), quantised=True),
    variants=[
        *({"scheme": name} for name in _SCHEMES),
        {"scheme": "fp8", "block": "tensor", "format": "float8_e5m2"},
        {"scheme": "fp8", "block": 16, "min_scale": 1e-6},
        {"scheme": "mxfp8", "scale_rule": "ceil"},
    ],
    conventions=[
        Convention("a block of zeros, or one too small for its scale, has any finite scale", _without_a_scale, True),
        Convention("a NaN spoils its whole block, or stays in its place", _holding_nan, True),
        Convention("an exact tie is not rounded to the even neighbour", _exact_tie, True),
    ],
    points=[
        Point([0, 0], ([0, 0], [1]), params={"scheme": "fp8"}),
        Point([896, -34, 2.0**-10], ([448, -16, 0], [2]), params={"scheme": "fp8"}),
        Point([511, 1], ([448, 1], [1]), params={"scheme": "mxfp8"}),
        Point([511, 1], ([256, 0.5], [2]), params={"scheme": "mxfp8", "scale_rule": "ceil"}),
        Point([0, 0], ([0, 0], [2.0**-127]), params={"scheme": "mxfp4"}),
        Point([14, 5, 3], ([7, 2, 7], [2, 3 / 7]), params={"scheme": "int4", "block": 2}),
    ],
)
def quantize(
    x: Array,
    *,
    scheme: str,
    block: int | str | None = None,
    scale_rule: str | None = None,
    format: str | None = None,
    min_scale: float = 0.0,
) -> tuple[Array, Array]:
    """Returns the elements and the scales of x, quantised in blocks along the last axis.

    `scheme` is "fp8", "mxfp8", "mxfp4", "nvfp4", "int8" or "int4". It sets the defaults of the elements' `format`, of
    `block` ("tensor", "row" or a power of two) and of `scale_rule` ("exact", "floor", "ceil" or "two_level"). No scale
    is below `min_scale`. Elements that are too large saturate. There is no gradient.
    """
    own = _Scheme.of(scheme, block, scale_rule, format)
    require(x.ndim, "`x` must have at least one axis")
    require(min_scale >= 0, f"`min_scale` must not be negative, not {min_scale}")
    scales = own.scales(own.largest(jnp.abs(lax.stop_gradient(x))), min_scale)
    return jump(own.grid.nearest, own.grid.dtype, x, own.spread(scales, x.shape[-1])), scales
