"""Which elements of a derivative are held to the truth."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Operands
from checks.core.formats import Format, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.judge import rules
from checks.truth.expected import Expected


def _either(xp: Any, conditions: Sequence[Any]) -> Any:
    return functools.reduce(xp.logical_or, conditions, xp.asarray(False))


def held_elementwise(xp: Any, arrays: Sequence[Any], maskable: bool, value_is_finite: Any, truth: Any) -> Any:
    return value_is_finite & ~_either(xp, rules.spoils_derivatives(xp, arrays, maskable)) & ~xp.isnan(truth)


@dataclasses.dataclass(frozen=True)
class Holding:
    """A derivative is not held where its own value is not finite, or its own argument is NaN or an infinity.

    A mask is no such infinity. What else these may spoil is left to an allowance.
    """

    quantity: Quantity
    elementwise: bool
    maskable: bool
    formats: tuple[Format, ...]  # of the floating values
    positions: tuple[int, ...]

    @classmethod
    def of(cls, expected: Expected) -> "Holding":
        spec = expected.spec
        maskable = spec.maskable or spec.adds_a_mask(expected.case.arrays)
        if not spec.declared:
            maskable = "masked" in expected.case.families
        formats = tuple(Format.of(y.dtype) for y in expected.value.like if is_floating(y))
        return cls(expected.quantity, expected.elementwise, maskable, formats, tuple(expected.positions))

    def spoiled(self, xp: Any, values: Sequence[Any]) -> list[Any]:
        """For each floating value, where it is not finite in its own format."""
        pairs = zip(self.formats, filter(is_floating, values), strict=True)
        return [~rules.is_finite_in(xp, format, y) for format, y in pairs]

    def where(self, backend: Backend, operands: Operands, values: Sequence[Any], truth: Sequence[Any]) -> list[Any]:
        if self.quantity is Quantity.VALUE:
            return [True] * len(truth)
        xp, arrays = backend.xp, operands.map(backend.widen).arrays
        spoiled = self.spoiled(xp, values)
        if self.elementwise:
            return [held_elementwise(xp, arrays, self.maskable, ~_either(xp, spoiled), y) for y in truth]
        if self.quantity is Quantity.JVP:
            return [~own & ~xp.isnan(y) for own, y in zip(spoiled, truth, strict=True)]
        maskable = self.maskable & ~_either(xp, [own.any() for own in spoiled])  # a mask that is returned has none
        own = [rules.spoils_derivatives(xp, [arrays[i]], maskable)[0] for i in self.positions]
        return [~where & ~xp.isnan(y) for where, y in zip(own, truth, strict=True)]


def _where(backend: Backend, holding: Holding, *arrays: Any) -> list[Any]:
    return holding.where(backend, *arrays)


def held(expected: Expected) -> list[Any]:
    if expected.quantity is Quantity.VALUE:
        return [expected.reference.with_a_truth(expected.case.arrays, y) for y in expected.truth]
    found = expected.backend.run(_where, Holding.of(expected), expected.operands, expected.value.truth, expected.truth)
    no_derivative = expected.spec.outputs.no_derivative
    if no_derivative is None or not expected.case.arrays[0].size:
        return found
    arrays = [np.nan_to_num(np.asarray(x)) for x in expected.wide.arrays]
    rows = no_derivative(*arrays, eps=expected.precision.eps)
    leading = [y.shape[: rows.ndim] == rows.shape for y in expected.like]
    return [
        own & ~(rows.reshape(rows.shape + (1,) * (y.ndim - rows.ndim)) if fits else rows.any())
        for own, y, fits in zip(found, expected.truth, leading, strict=True)
    ]
