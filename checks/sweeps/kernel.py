"""The device's side of a sweep: make the inputs, and reduce the results to a few numbers for each row of patterns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from checks.cases.numbers import LARGEST, SMALLEST
from checks.dtypes import limits
from checks.ondevice.bounds import Bound, widened, wrong_zero
from checks.truth.reference import Reference

COUNTS = ("measured", "rounded", "suspect", "subnormal", "subnormal_wrong", "wrong_nan", "wrong_inf", "wrong_zero")
SUSPECT = np.uint64(1 << 63)


def patterns(index: Any, dtype: np.dtype, arity: int, view: Any) -> list[Any]:
    """The arguments with this number. A pair of half-type numbers is the two halves of it."""
    parts = [index] if arity == 1 else [index >> 16, index & 0xFFFF]
    return [view(part.astype(f"uint{8 * dtype.itemsize}"), dtype) for part in parts]


def is_ordinary(xp: Any, reference: Reference, dtype: np.dtype, arrays: Sequence[Any]) -> Any:
    inputs = reference.op._declared.inputs if reference.op else None
    ordinary = True
    for i, x in enumerate(arrays):
        size = xp.abs(x)
        usual = size >= limits(dtype)[1]
        if not (inputs and inputs.c99):
            usual &= (size >= SMALLEST) & (size <= LARGEST)
            if inputs:
                arg = list(inputs.args.values())[i]
                usual = usual & (x >= arg.low) & (x <= arg.high) | inputs.maskable & (x == -np.inf)
        ordinary &= usual | (x == 0) | xp.isnan(x)
    return ordinary


def inverse_ulp(xp: Any, truth: Any, dtype: np.dtype, view: Any) -> Any:
    """1 / the spacing of `dtype` at the truth, read off its exponent."""
    info = jnp.finfo(dtype)
    exponent = xp.clip(((view(truth, "int64") >> 52) & 2047) - 1023, info.minexp, info.maxexp - 1)
    return view((1023 + info.nmant - exponent) << 52, "float64")


@dataclasses.dataclass(frozen=True)
class Kernel:
    reference: Reference
    dtype: np.dtype
    arity: int
    rows: int  # in one chunk
    width: int  # at most 2^15, so that a row's counts fit in 16 bits
    bounds: tuple[Bound, Bound]  # for the value and for a gradient
    sharding: Any

    def _inputs(self, start: Array) -> list[Array]:
        index = start + lax.iota("uint32", self.rows * self.width)
        return patterns(index, self.dtype, self.arity, lax.bitcast_convert_type)

    @functools.cached_property
    def make(self) -> Any:
        return jax.jit(self._inputs, out_shardings=self.sharding)

    @functools.cached_property
    def reduce(self) -> Any:
        """A program of its own: fused with the subject, the compiler could drop the subject's final rounding."""
        return jax.jit(self._reduce)

    def _reduce(self, start: Array, results: list[Array], ceilings: Array) -> Array:
        """`results` are the value and any gradients. For each, six numbers per row: see `_statistics`."""
        flushes = next(iter(self.sharding.device_set)).platform == "cpu"
        arrays = [widened(x.reshape(self.rows, self.width), flushes) for x in self._inputs(start)]
        value, pull = jax.vjp(self.reference, *arrays)
        truths = [value, *pull(-jnp.ones_like(value))][: len(results)]
        tiny, largest = limits(self.dtype)[1:]
        subnormal = functools.reduce(jnp.logical_or, [(x != 0) & (jnp.abs(x) < tiny) for x in arrays])
        defined = functools.reduce(jnp.logical_and, map(jnp.isfinite, arrays), jnp.abs(value) <= largest)
        ordinary = is_ordinary(jnp, self.reference, self.dtype, arrays)
        results = [y.reshape(self.rows, self.width) for y in results]
        words = []
        for i, (y, truth) in enumerate(zip(results, truths, strict=True)):
            held = defined & ~jnp.isnan(truth) if i else jnp.ones_like(defined)
            words.append(self._word(widened(y, flushes), truth, i > 0, held, ordinary, subnormal))
        # Written to memory once. Left to itself, XLA stores the float64 intermediates that the reductions share.
        words = lax.optimization_barrier(words)
        operands = [x for word, ceiling in zip(words, ceilings, strict=False) for x in _statistics(word, ceiling)]
        steps = [jnp.maximum, jnp.maximum, jnp.add, jnp.add] * len(results)
        reduced = lax.reduce(
            operands,
            [np.uint64(0)] * len(steps),
            lambda a, b: [f(*ab) for f, *ab in zip(steps, a, b, strict=True)],
            [1],
        )
        found = []
        for i, y in enumerate(results):
            bits = lax.bitcast_convert_type(y, f"uint{8 * self.dtype.itemsize}")
            at = jnp.stack([key & 0xFFFF for key in reduced[4 * i : 4 * i + 2]], 1).astype("int32")
            found.append(jnp.stack([*reduced[4 * i : 4 * i + 4], *jnp.take_along_axis(bits, at, 1).T.astype("uint64")]))
        return jnp.stack(found)

    def _word(
        self, actual: Array, truth: Array, derivative: bool, held: Array, ordinary: Array, subnormal: Array
    ) -> Array:
        """All that is kept of one result: its ULP error as a float32, a 16-bit score, and the flags of COUNTS."""
        bound, (_, tiny, largest) = self.bounds[derivative], limits(self.dtype)
        size, same, tight = jnp.abs(truth), bound.same(actual, truth), bound.tight(truth)
        scale = inverse_ulp(jnp, truth, self.dtype, lax.bitcast_convert_type)
        ulps = jnp.where(same, 0, jnp.abs(actual - truth) * scale)
        small = subnormal | (size != 0) & (size < tiny)
        measured = held & ~small & jnp.isfinite(actual) & (size <= largest)
        missed = held & ~bound.clears(actual, truth, tight)
        suspect = held & ordinary & ~bound.clears(actual, truth, tight + bound.floor) & ~((size < tiny) & (actual == 0))
        zero = wrong_zero(actual, truth) & (not derivative)
        score = ulps.astype("float32") / jnp.maximum(((tight + bound.floor) * scale).astype("float32"), 1)
        score = jnp.where(missed, jnp.where(score < 1e38, score + 2, 1e38), zero).astype("float32")
        undefined = jnp.isnan(actual) | jnp.isnan(truth)
        flags = [measured, measured & (ulps <= 0.5), suspect, held & small, missed & small]
        flags += [missed & undefined, missed & ~undefined & (jnp.isinf(actual) | (size > largest)), zero]
        low = lax.bitcast_convert_type(score, "uint32") >> 15 << 15 | sum(
            flag.astype("uint32") << n for n, flag in enumerate(flags)
        )
        high = lax.bitcast_convert_type(jnp.where(measured, jnp.minimum(ulps, 1e38), 0).astype("float32"), "uint32")
        return high.astype("uint64") << 32 | low.astype("uint64")


def _statistics(word: Array, ceiling: Array) -> list[Array]:
    """Two keys whose maxima find the largest ULP error and the likeliest failure, and two words of four counts."""
    place, low = lax.broadcasted_iota("uint64", word.shape, 1), word.astype("uint32")
    ranked = (low >> 15 << 15 | (low & 4) << 29).astype("uint64") << 32 | place  # a suspect outranks all others
    unseen = ranked < ceiling[:, None]
    flags = jnp.where(unseen, low, low & ~np.uint32(4))
    # The product copies a nibble to bits 0, 15, 30 and 45, which puts each of its four flags at a multiple of 16.
    counts = [(flags >> shift & 15).astype("uint64") * 0x200040008001 & 0x1000100010001 for shift in (0, 4)]
    return [word >> 32 << 32 | place, jnp.where(unseen, ranked, 0), *counts]
