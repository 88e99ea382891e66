"""The device's side of a sweep: make the inputs, and reduce the results to a few numbers for each row of patterns.

It marks each result by the rule table with a wobble of zero. That only clears: what it leaves, the host judges.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from checks.core.case import Operands
from checks.core.formats import Format
from checks.frameworks.jax.backend import Device
from checks.judge import rules
from checks.judge.held import held_elementwise
from checks.judge.marks import Mark
from checks.sweeps.patterns import bits_of, inverse_ulp, is_ordinary, patterns
from checks.truth.computation import Computation, Truth

COTANGENT = -1  # it is exact, and a kernel cannot ignore it
COUNTS = ("measured", "rounded", "suspect", "subnormal", "subnormal_wrong", "wrong_nan", "wrong_inf", "wrong_zero")
WIDEST_ROW = 2**15  # so that a row's counts fit in 16 bits
PLACE = 0xFFFF  # a key's low bits: the element's place in its row. Its upper half is what it is ranked by.
SUSPECT = np.uint64(1 << 63)  # in the key of an element that may fail
_SUSPECT_FLAG = COUNTS.index("suspect")
_FLAG_BITS = 15  # the low bits of a float32 score, which give way to the flags
_HIGHEST = 1e38  # an error or a score is kept as a float32
_FLAGS_IN_A_WORD = 4
_SPREAD, _LANES = 0x200040008001, 0x1000100010001  # x * _SPREAD & _LANES puts each of four bits at a multiple of 16
# Elements that a CPU screens at a time. XLA stores several float64 intermediates for each. Those of a whole chunk are
# more than the allocator keeps, so the system would have to clear fresh pages for every chunk.
_BLOCK = 2**18
_WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits, even on a CPU that has more


class Line(enum.IntEnum):
    """The numbers that are kept for each row."""

    ULP = 0  # the key of the largest error in ULP
    SCORE = 1  # the key of the likeliest failure
    COUNTS = 2  # and the next: four 16-bit counts each
    RESULTS = 4  # and the next: the bits of the results at those two keys


def counts_of(table: np.ndarray) -> dict[str, np.ndarray]:
    """For one quantity, each count by row."""
    words = [np.ascontiguousarray(table[line]).view("uint16") for line in (Line.COUNTS, Line.COUNTS + 1)]
    return {
        name: words[i // _FLAGS_IN_A_WORD][i % _FLAGS_IN_A_WORD :: _FLAGS_IN_A_WORD] for i, name in enumerate(COUNTS)
    }


@dataclasses.dataclass(frozen=True)
class Screen:
    value: Computation
    gradient: Computation
    dtype: np.dtype
    arity: int
    rows: int  # in one chunk
    width: int
    backend: Device
    sharding: Any

    @property
    def format(self) -> Format:
        return Format.of(self.dtype)

    def _inputs(self, start: Array) -> list[Array]:
        return patterns(start + lax.iota("uint32", self.rows * self.width), self.dtype, self.arity)

    @functools.cached_property
    def make(self) -> Any:
        return jax.jit(self._inputs, out_shardings=self.sharding)

    @functools.cached_property
    def make_cotangent(self) -> Any:
        return jax.jit(lambda: jnp.full(self.rows * self.width, COTANGENT, self.dtype), out_shardings=self.sharding)

    def reduce(self, start: Any, results: list[Array], ceilings: Any) -> Array:
        """`results` are the value and any gradients. Returns, for each, the Lines of each row."""
        if self.value.reference.is_traced:
            return self._compiled(start, results, ceilings, None)
        given = [jax.device_put(x, self.backend.device) for x in self.make(start)]
        truths = jax.device_put(self._truths(given, len(results) > 1), self.sharding)
        return self._compiled(start, results, ceilings, truths)

    @functools.cached_property
    def _compiled(self) -> Any:
        """A program of its own: fused with the subject, the compiler could drop the subject's final rounding."""
        if self.backend.device.platform != "cpu":
            return jax.jit(self._reduce)
        has_blocks = self.sharding.num_devices == 1 and self.rows * self.width > _BLOCK
        return jax.jit(self._reduce_by_blocks if has_blocks else self._reduce, compiler_options=_WIDEST_VECTORS)

    def _reduce_by_blocks(self, start: Array, results: list[Array], ceilings: Array, truths: Any) -> Array:
        block = dataclasses.replace(self, rows=_BLOCK // self.width)

        def reduce(number: Array) -> Array:
            own, wide = jax.tree.map(lambda y: lax.dynamic_slice_in_dim(y, number * _BLOCK, _BLOCK), (results, truths))
            limits = lax.dynamic_slice_in_dim(ceilings, number * block.rows, block.rows, 1)
            return block._reduce(start + number * _BLOCK, own, limits, wide)

        return jnp.concatenate(lax.map(reduce, jnp.arange(self.rows // block.rows, dtype="uint32")), -1)

    def _truths(self, given: Sequence[Array], with_gradients: bool) -> tuple[Truth, list[Array]]:
        operands = Operands(given, [jnp.full_like(given[0], COTANGENT)])
        gradients = self.gradient.truth(self.backend, operands).arrays if with_gradients else []
        return self.value.truth(self.backend, Operands(given)), gradients

    def _reduce(self, start: Array, results: list[Array], ceilings: Array, truths: Any) -> Array:
        results = [y.reshape(self.rows, self.width) for y in results]
        # Written to memory once. Left to itself, XLA stores the float64 intermediates that the reductions share.
        words = lax.optimization_barrier(self._words(start, results, truths))
        operands = [x for word, ceiling in zip(words, ceilings, strict=False) for x in _statistics(word, ceiling)]
        steps = [jnp.maximum, jnp.maximum, jnp.add, jnp.add] * len(results)

        def combine(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
            return [step(a, b) for step, a, b in zip(steps, first, second, strict=True)]

        reduced, found = lax.reduce(operands, [np.uint64(0)] * len(steps), combine, [1]), []
        for i, y in enumerate(results):
            lines = reduced[i * Line.RESULTS : (i + 1) * Line.RESULTS]
            places = jnp.stack([lines[Line.ULP] & PLACE, lines[Line.SCORE] & PLACE], 1).astype("int32")
            bits = jnp.take_along_axis(y.view(bits_of(self.dtype)), places, 1)
            found.append(jnp.stack([*lines, *bits.T.astype("uint64")]))
        return jnp.stack(found)

    def _words(self, start: Array, results: Sequence[Array], truths: Any) -> list[Array]:
        given, spec = [x.reshape(self.rows, self.width) for x in self._inputs(start)], self.value.reference.spec
        arrays = list(map(self.backend.widen, given))
        ordinary = is_ordinary(jnp, spec, self.format, arrays)
        subnormal = functools.reduce(jnp.logical_or, map(self.format.is_subnormal, arrays))
        truths = jax.tree.map(lambda y: y.reshape(given[0].shape), truths) or self._truths(given, len(results) > 1)
        ((value,), (exact,)), gradients = truths
        words = [self._word(self.value, exact, results[0], value, True, ordinary, subnormal)]
        for y, truth in zip(results[1:], gradients, strict=True):
            held = held_elementwise(jnp, arrays, spec.maskable, rules.is_finite_in(jnp, self.format, value), truth)
            words.append(self._word(self.gradient, False, y, truth, held, ordinary, subnormal))
        return words

    def _word(
        self,
        computation: Computation,
        exact: bool,
        y: Array,
        truth: Array,
        held: Any,
        ordinary: Array,
        subnormal: Array,
    ) -> Array:
        """All that is kept of one result: its ULP error as a float32, a 16-bit score, and the flags of COUNTS."""
        actual, tolerance = self.backend.widen(y), computation.tolerance(y, exact)
        units = tolerance.units(jnp, truth, 0.0, computation.floor(abs(COTANGENT)))
        marks = rules.marks(jnp, tolerance, actual, truth, units, held)
        missed, wrong_zero = marks > int(Mark.ZERO_SIGN), marks == int(Mark.ZERO_SIGN)
        scale = inverse_ulp(jnp, truth, self.format)
        ulps = jnp.where(rules.is_same(jnp, self.format, actual, truth), 0, abs(actual - truth) * scale)
        small, in_range = subnormal | self.format.is_subnormal(truth), abs(truth) <= self.format.largest
        measured, undefined = held & ~small & jnp.isfinite(actual) & in_range, jnp.isnan(actual) | jnp.isnan(truth)
        flags = {
            "measured": measured,
            "rounded": measured & (ulps <= 0.5),
            "suspect": ordinary & (marks >= int(Mark.INACCURATE)),
            "subnormal": held & small,
            "subnormal_wrong": missed & small,
            "wrong_nan": missed & undefined,
            "wrong_inf": missed & ~undefined & (jnp.isinf(actual) | ~in_range),
            "wrong_zero": wrong_zero,
        }
        # The error in loose units ranks the misses, all of which come before a zero of the wrong sign.
        score = ulps.astype("float32") / jnp.maximum((units.loose * scale).astype("float32"), 1)
        score = jnp.where(missed, jnp.where(score < _HIGHEST, score + 2, _HIGHEST), wrong_zero).astype("float32")
        low = score.view("uint32") >> _FLAG_BITS << _FLAG_BITS
        low |= sum(flags[name].astype("uint32") << bit for bit, name in enumerate(COUNTS))
        high = jnp.where(measured, jnp.minimum(ulps, _HIGHEST), 0).astype("float32").view("uint32")
        return high.astype("uint64") << 32 | low.astype("uint64")


def _statistics(word: Array, ceiling: Array) -> list[Array]:
    """What is reduced along a row to give its first four Lines. Keys at or above `ceiling` have been seen already."""
    place, low, suspect = lax.broadcasted_iota("uint64", word.shape, 1), word.astype("uint32"), 1 << _SUSPECT_FLAG
    score = low >> _FLAG_BITS << _FLAG_BITS | (low & suspect) << (31 - _SUSPECT_FLAG)  # a suspect outranks all others
    ranked = score.astype("uint64") << 32 | place
    unseen = ranked < ceiling[:, None]
    flags = jnp.where(unseen, low, low & ~np.uint32(suspect))
    nibbles = [flags >> shift & (2**_FLAGS_IN_A_WORD - 1) for shift in (0, _FLAGS_IN_A_WORD)]
    return [
        word >> 32 << 32 | place,
        jnp.where(unseen, ranked, 0),
        *(x.astype("uint64") * _SPREAD & _LANES for x in nibbles),
    ]


@jax.jit
def differ(first: Array, second: Array) -> Array:
    """Whether two results differ in any bit, other than those of a NaN."""
    bits = bits_of(first.dtype)
    return ((first.view(bits) != second.view(bits)) & ~(jnp.isnan(first) & jnp.isnan(second))).any()
