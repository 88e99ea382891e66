"""Results on which sound libraries disagree: those that an op declares, and what an overflow of float8 gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.core.spec import Convention
from checks.core.words import Quantity
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected
from checks.truth.rows import in_the_rows_of
from checks.truth.variants import unsaturated

_OVERFLOW = "an overflow saturates, or gives NaN or infinity"


def _accepted(convention: Convention, outputs: Sequence[Any], value: Expected) -> list[np.ndarray]:
    outputs, arrays = ([np.asarray(x) for x in group] for group in (outputs, value.wide.arrays))
    found = convention.accepts(outputs, arrays, value.precision.eps)
    return [np.broadcast_to(own, y.shape) for own, y in zip(found, outputs, strict=True)]


def float8_overflow(marked: Sequence[Marked], expected: Expected) -> None:
    xp, stored = expected.backend.xp, expected.survey.stored
    formats = [Format.of(y.dtype) if is_floating(y) else None for y in expected.like]
    for m, truth, format in zip(marked, expected.truth, formats, strict=True):
        if format and format.only_stores:
            saturated = (abs(truth) > format.largest) & (m.actual == xp.sign(truth) * format.largest)
            m.remark(m.failing & saturated, Mark.CONVENTION)
    if stored and stored.only_stores and not expected.spec.declared and not expected.is_assembled:
        for m, other in zip(marked, expected.as_variant(unsaturated), strict=True):
            is_alike = xp.isnan(other) & xp.isnan(m.actual) | xp.isinf(other) & (m.actual == other)
            m.remark(m.failing & is_alike, Mark.CONVENTION)


def declared(marked: Sequence[Marked], expected: Expected) -> None:
    for convention in expected.spec.conventions:
        if expected.quantity is Quantity.VALUE:
            for m, accepted in zip(marked, _accepted(convention, [m.actual for m in marked], expected), strict=True):
                m.remark(m.failing & accepted, Mark.CONVENTION)
        elif is_floating(expected.value.truth[0]):
            _of_derivatives(convention, marked, expected)


def _of_derivatives(convention: Convention, marked: Sequence[Marked], expected: Expected) -> None:
    """Where the value is a matter of convention, so is its derivative."""
    value = expected.value
    unsettled = _accepted(convention, [np.nan_to_num(np.asarray(y)) for y in value.truth], value)[0]
    if not unsettled.any():
        return
    reached = [unsettled] * len(marked) if expected.elementwise else in_the_rows_of(expected, values=[unsettled])
    for m, where in zip(marked, reached, strict=True):
        m.remark(m.failing & where, Mark.CONVENTION)
        if not expected.elementwise and m.having(Mark.CONVENTION).any():
            # The other elements of its row have a share of it too, which the statistics would take for noise.
            m.remark((m.marks <= int(Mark.LOOSE)) & where, Mark.NOT_HELD)


def text(marked: Sequence[Marked], expected: Expected, index: int, place: tuple[int, ...]) -> str:
    """Of the convention that this element of this output follows."""
    known = expected.spec.conventions
    if len(known) > 1 and expected.quantity is Quantity.VALUE and len(marked) == len(expected.like):
        known = [own for own in known if _accepted(own, [m.actual for m in marked], expected)[index][place]] or known
    return known[0].text if known else _OVERFLOW
