"""The units in which an element's error is measured. These run on the host and on a device."""

import dataclasses
import math
from typing import Any, NamedTuple

from checks.core.case import Operands
from checks.core.formats import FLOAT16, FLOAT32, FLOAT64, Format, Precision
from checks.frameworks.backend import Backend

# How far flushing an intermediate to zero can move a result, in smallest normal numbers.
_FLUSH_OF_ONE_STEP = 2
_FLUSH_OF_MANY_STEPS = 1e8  # after two more factors of 1e4, the largest ordinary magnitude
# Of a row's mean unit in a half type. Tensor cores truncate their float32 sums, which shows where a sum cancels.
_ACCUMULATOR = 1 / 64
# A tolerance above this share of the typical size swamps an element. That size is the array's largest, or for an
# elementwise op the element's own, and never less than 1: an absolute error far below 1 is worth judging.
_SWAMPING = 1 / 2
# The floor of an activation's derivative grows as |x| / 1.5, up to fourfold. By |x| = 6 its gate rounds to 0 or 1.
_LEVER, _MOST_LEVERAGE = 1.5, 4
_BEYOND_FLOAT32 = 2 ** (FLOAT64.fraction_bits - FLOAT32.fraction_bits) - 1  # the bits of a float64 that it lacks

USUAL_MASK = -0.99e9  # libraries mask a score with -1e9 or less, as any format rounds it


def is_a_mask(truth: Any) -> Any:
    """Such an element lends the others of its row nothing of its own large tolerance."""
    return truth.real <= USUAL_MASK


class Units(NamedTuple):
    tight: Any  # an error within `limit` of these passes
    loose: Any  # one within `limit` of these is a note
    swamped: Any  # where the tight tolerance is so wide that an element within it says nothing


@dataclasses.dataclass(frozen=True)
class Floor:
    """The absolute error that the loose unit allows."""

    size: float
    is_weighted: bool = False  # by the size that the cotangents and tangents give to a derivative of 1
    elementwise: bool = False
    averaged: bool = False  # the function is a mean over its first argument
    # In the derivative of x · gate(x), x multiplies the rounding of a gate that is nearly shut or open.
    has_leverage: bool = False

    def __call__(self, weight: Any) -> Any:
        return self.size * weight if self.is_weighted else self.size

    def at(self, backend: Backend, operands: Operands) -> Any:
        return self(self._weight(backend, operands)) if self.is_weighted else self.size

    def _weight(self, backend: Backend, operands: Operands) -> Any:
        xp, x = backend.xp, operands.arrays[0]
        groups = [[abs(backend.widen(own)) for own in group if own is not None] for group in operands[1:]]
        groups = [group for group in groups if group]
        if not self.elementwise:
            count = max(x.size, 1) if self.averaged else 1
            return math.prod(xp.stack([own.max(initial=0) for own in group]).max() for group in groups) / count
        weight = math.prod(sum(group) for group in groups)
        if not self.has_leverage:
            return weight
        return weight * xp.clip(xp.nan_to_num(abs(backend.widen(x))) / _LEVER, 1, _MOST_LEVERAGE)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """How one output is measured. `format` is its own, and None for integers."""

    precision: Precision
    format: Format | None
    exact: bool = False  # no step rounds, so it must be the truth as its format holds it
    elementwise: bool = False
    is_value: bool = True  # only a value's zeros have a sign
    counts_steps: bool = False  # it holds integers that stand for numbers, as int8 does, and not for positions
    squares: int = 0  # of a norm's value: how many its longest sum adds up
    has_constants: bool = False  # it may hold large numbers that no step has computed

    @property
    def limit(self) -> int:
        return self.precision.limit

    @property
    def is_quantised(self) -> bool:
        return self.counts_steps or bool(self.format and self.format.only_stores)

    def rounding(self, xp: Any, truth: Any) -> Any:
        """The part of the tight unit that needs no wobble."""
        format = self.format
        if format is None or self.exact:
            return 0.0
        if format.only_stores:  # the farther neighbour will do only within the kernel's own rounding of a tie
            return format.distance(xp, truth) / self.limit + self.precision.eps * abs(truth)
        if self.precision.only_stores_half:  # two roundings in all, for a scale that is applied afterwards
            return self.precision.eps * abs(truth) / self.limit + format.subnormal
        return self.precision.eps * abs(truth) + format.subnormal

    def least_from_the_row(self, xp: Any, truth: Any) -> Any:
        """What an element's row adds to its tight unit at least, whatever the wobble is.

        A constant adds nothing, and only the wobble would tell one. So nothing is counted where there may be any.
        Nor is a row's largest number, or one that float32 holds, which a cast may have kept from moving.
        """
        if not self.precision.is_half or self.precision.only_stores_half or self.elementwise or self.exact:
            return 0.0
        if self.format is None or self.format.only_stores or self.has_constants or not (truth.ndim and truth.size):
            return 0.0
        size = xp.where(xp.isfinite(truth) & ~is_a_mask(truth), abs(truth), 0)
        is_computed = (size < size.max(-1, keepdims=True)) & (size.view("int64") & _BEYOND_FLOAT32 != 0)
        return _ACCUMULATOR * self.precision.eps * (size * is_computed).mean(-1, keepdims=True)

    @property
    def flush(self) -> float:
        """The error that a device that flushes subnormals can cause. None flushes float16 or narrower formats."""
        if self.format is None or self.format.tiny >= FLOAT16.tiny:
            return 0.0
        return self.format.tiny * (_FLUSH_OF_ONE_STEP if self.elementwise else _FLUSH_OF_MANY_STEPS)

    def units(self, xp: Any, truth: Any, wobble: Any, floor: Any) -> Units:
        """`floor` is an absolute error that the loose unit allows. A row is the last axis of the output."""
        if self.format is None:
            return Units(0.0, 0.0, xp.asarray(wobble) > 0)
        if self.exact:
            return Units(0.0, 0.0, xp.asarray(False))
        if self.format.only_stores:  # a truth that is rounded already moves by whole steps, and a kernel no further
            wobble = xp.where(self.format.distance(xp, truth) == 0, wobble / self.limit, wobble)
        size, tight = abs(truth), self.rounding(xp, truth) + wobble
        defined = xp.isfinite(size)
        typical = (
            xp.maximum(size, 1)
            if self.elementwise
            else xp.max(xp.where(defined & ~is_a_mask(truth), size, 0), initial=1)
        )
        swamped = defined & ~(self.limit * tight <= _SWAMPING * xp.maximum(typical, size))
        loose = tight + floor
        if not self.elementwise and not self.format.only_stores:
            shared = wobble if self.precision.only_stores_half else tight  # a store's rounding is the element's own
            finite = xp.where(xp.isfinite(shared) & (wobble != 0) & ~is_a_mask(truth), shared, 0)  # nor does a constant
            row = finite.mean(-1, keepdims=True) if finite.ndim and finite.size else finite
            loose = loose + row
            if self.precision.is_half:
                tight = tight + _ACCUMULATOR * row
        return Units(tight, loose, swamped)
