"""The chex layer: structure, shape, dtype, placement and the final comparison of two devices.

Each function returns what is wrong, or an empty string. No default tolerance of chex is used.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import chex
import numpy as np

from checks.core.formats import is_floating


def _raises(assertion: Callable[[], None]) -> bool:
    try:
        assertion()
    except AssertionError as error:
        # chex keeps the error in a variable. That cycle would hold every caller's frame, and so its arrays.
        traceback.clear_frames(error.__traceback__)
        return True
    return False


def _fails(assertion: Callable[[], None]) -> bool:
    """Runs the assertion even after chex.disable_asserts(), and leaves that switch as it was."""
    if _raises(lambda: chex.assert_equal(0, 1)):
        return _raises(assertion)
    chex.enable_asserts()
    try:
        return _raises(assertion)
    finally:
        chex.disable_asserts()


def wrong_shape(actual: Sequence[Any], expected: Sequence[Any]) -> str:
    if _fails(lambda: chex.assert_equal([x.shape for x in actual], [y.shape for y in expected])):
        if len(actual) != len(expected):
            return f"Returned {len(actual)} arrays where {len(expected)} are due."
        got, due = (", ".join(str(tuple(x.shape)) for x in group) for group in (actual, expected))
        return f"Returned shape {got} where {due} is due."
    return ""


def wrong_dtype(actual: Sequence[Any], allowed: Sequence[Sequence[np.dtype]]) -> str:
    """Frameworks differ in the width of an index, so any integer stands for any other."""
    for x, dtypes in zip(actual, allowed, strict=True):
        if x.dtype in dtypes or (not is_floating(x) and x.dtype.kind in "iu" and dtypes[0].kind in "iu"):
            continue
        if _fails(lambda: chex.assert_equal(x.dtype, dtypes[0])):  # noqa: B023
            return f"Returned {x.dtype} where {dtypes[0]} is due."
    return ""


def wrong_place(places: Sequence[str], device: str) -> str:
    if places and _fails(lambda: chex.assert_equal(set(places), {device})):
        return f"The result was computed on {', '.join(sorted(set(places) - {device}))}, not on {device}."
    return ""


def devices_differ(counts: Sequence[np.ndarray]) -> bool:
    """`counts` are those of the elements that the rule table finds apart."""
    return _fails(lambda: chex.assert_equal(int(np.sum(counts)), 0))
