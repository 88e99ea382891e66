"""The one rule table. It marks each element of a result, on the host or on a device; `xp` is numpy or jax.numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.judge.marks import Mark
from checks.truth.tolerance import Tolerance, Units

Rule = tuple[Any, Mark]  # where it applies, and the mark that it gives


def is_same(xp: Any, format: Format, actual: Any, truth: Any) -> Any:
    """Equal, both NaN, or what the format gives for an overflow."""
    if xp.iscomplexobj(truth):  # there is one complex infinity
        overflowed = ~xp.isfinite(actual)
    elif format.has_infinity:
        overflowed = xp.isinf(actual) & ((actual.real > 0) == (truth > 0))
    else:
        overflowed = xp.isnan(actual)
    return (actual == truth) | xp.isnan(actual) & xp.isnan(truth) | overflowed & format.overflows(xp, truth)


def _rules_without_wobble(xp: Any, tolerance: Tolerance, actual: Any, truth: Any, held: Any, unit: Any) -> list[Rule]:
    format = tolerance.format
    if format is None:
        return [(~xp.asarray(held), Mark.NOT_HELD), (actual == truth, Mark.PASS)]
    error = abs(actual - truth)
    if tolerance.exact and format.only_stores:
        close = error <= format.distance(xp, truth)
    elif tolerance.exact:  # the truth may hold a constant that the format cannot
        close = (error < format.eps / 2 * abs(truth)) | (error <= format.subnormal / 2)
    else:
        close = error <= tolerance.limit * (tolerance.rounding(xp, truth) if unit is None else unit)
    rules = [(~xp.asarray(held), Mark.NOT_HELD)]
    if tolerance.is_value and (xp is not np or not truth.all()):
        signs_differ = xp.signbit(actual.real) != xp.signbit(truth.real)
        rules.append(((actual == 0) & (truth == 0) & signs_differ, Mark.ZERO_SIGN))
    is_finite = xp.isfinite(error)
    passes = close & is_finite
    if xp is not np or not is_finite.all():
        passes = passes | is_same(xp, format, actual, truth)
    return [*rules, (passes, Mark.PASS)]


def is_within_reach(tolerance: Tolerance, actual: Any, truth: Any) -> Any:
    """Of integers that a rounding can change. A position may become any other, but a number only one nearby."""
    if not tolerance.counts_steps:
        return True
    return abs(actual * 1.0 - truth) <= 1 + tolerance.limit * tolerance.precision.eps * abs(truth * 1.0)


def _rules_with_wobble(xp: Any, tolerance: Tolerance, actual: Any, truth: Any, units: Units) -> list[Rule]:
    format = tolerance.format
    if format is None:
        return [(units.swamped & is_within_reach(tolerance, actual, truth), Mark.SWAMPED)]
    error, size, finite = abs(actual - truth), abs(truth), xp.isfinite(actual) & xp.isfinite(truth)
    tight, loose = tolerance.limit * units.tight, tolerance.limit * units.loose
    if xp is np and (finite & (error <= tight) & ~units.swamped).all():  # the host can tell that no other rule applies
        return [(True, Mark.PASS)]
    # A result at the very end of the range may be rounded either way.
    may_overflow = xp.isinf(actual) & (xp.sign(actual.real) == xp.sign(truth.real)) & (size + tight >= format.largest)
    return [
        (xp.isnan(truth), Mark.NAN_DROPPED),
        (xp.isnan(actual), Mark.NAN),
        (units.swamped & (may_overflow | finite & ~(error > loose)), Mark.SWAMPED),
        (may_overflow & xp.isfinite(truth) | finite & (error <= tight), Mark.PASS),
        (~finite, Mark.INFINITY),
        ((size < 2 * format.tiny) & (actual == 0) | (error <= tolerance.flush), Mark.FLUSHED),
        (error <= loose, Mark.LOOSE),
        (format.overflows(xp, truth), Mark.INFINITY),
    ]


def marks(
    xp: Any, tolerance: Tolerance, actual: Any, truth: Any, units: Units | None, held: Any = True, least: Any = None
) -> Any:
    """The first rule that applies to an element gives its mark. One to which none applies is inaccurate.

    Without `units`, only the first rules are tried. An element that they settle has the same mark with any wobble.
    These take `least`, if it is given, for a lower bound of the tight unit.
    """
    rules = _rules_without_wobble(xp, tolerance, actual, truth, held, least)
    if units is not None:
        rules += _rules_with_wobble(xp, tolerance, actual, truth, units)
    found = xp.full(truth.shape, Mark.INACCURATE, "int8")
    for where, mark in reversed(rules):
        if xp is not np or np.any(where):
            found = xp.where(where, xp.int8(mark), found)
    return found


def error_in_units(xp: Any, actual: Any, truth: Any, unit: Any, found: Any) -> Any:
    """0 where it cannot be measured. `found` are the marks."""
    if not is_floating(truth):
        return xp.zeros(truth.shape)
    error, judged = abs(actual - truth), (found != int(Mark.NOT_HELD)) & (found != int(Mark.SWAMPED))
    return xp.where(judged & xp.isfinite(error) & (unit > 0), error / unit, 0)


def is_finite_in(xp: Any, format: Format, truth: Any) -> Any:
    return xp.isfinite(truth) & ~format.overflows(xp, truth)


def spoils_derivatives(xp: Any, arrays: Sequence[Any], maskable: bool) -> list[Any]:
    """For each floating argument, where it is NaN, or an infinity that is no mask."""
    return [~xp.isfinite(x) & ~(maskable & (x == -xp.inf)) for x in arrays if is_floating(x)]
