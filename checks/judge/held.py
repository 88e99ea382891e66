"""Which elements of a derivative are held to the truth."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.core.words import Quantity
from checks.judge import rules
from checks.truth.expected import Expected


def held_elementwise(xp: Any, arrays: Sequence[Any], maskable: bool, value_is_finite: Any, truth: Any) -> Any:
    spoiled = functools.reduce(xp.logical_or, rules.spoils_derivatives(xp, arrays, maskable))
    return value_is_finite & ~spoiled & ~xp.isnan(truth)


def held(expected: Expected) -> list[Any]:
    """Derivatives are not held where the value is not finite, or depends on a non-finite input that is no mask."""
    if expected.quantity is Quantity.VALUE:
        return [True] * len(expected.truth)
    arrays, value = expected.wide.arrays, expected.value
    maskable = expected.spec.maskable if expected.spec.declared else "masked" in expected.case.families
    finite = [
        rules.is_finite_in(np, Format.of(like.dtype), y)
        for y, like in zip(value.truth, value.like, strict=True)
        if is_floating(y)
    ]
    if expected.elementwise:
        return [held_elementwise(np, arrays, maskable, np.all(finite, 0), y) for y in expected.truth]
    sound_inputs = not any(x.any() for x in rules.spoils_derivatives(np, arrays, maskable))
    if expected.quantity is Quantity.JVP:
        return [sound_inputs & own & ~np.isnan(y) for own, y in zip(finite, expected.truth, strict=True)]
    # A value that is infinite only because it is masked does no harm if its cotangent is zero.
    reached = any((~own & (g != 0)).any() for own, g in zip(finite, expected.wide.cotangents, strict=True))
    found = [(sound_inputs and not reached) & ~np.isnan(y) for y in expected.truth]
    if all(own.all() for own in finite):
        return found
    return [where & np.isfinite(arrays[i]) for where, i in zip(found, expected.positions, strict=True)]
