"""Results on which sound libraries disagree: those that an op declares, and what an overflow of float8 gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import Format, is_floating
from checks.core.spec import Convention
from checks.core.words import Quantity
from checks.frameworks.steps import Stack
from checks.judge import rules
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected
from checks.truth.rounding import Rounding

_OVERFLOW = "an overflow saturates, or gives NaN or infinity"


class _Unsaturated(Rounding):
    """Its casts overflow, which those of some releases of PyTorch do not."""

    def _narrowed(self, stack: Stack, format: Format) -> Stack:
        beyond = stack * np.inf if format.has_infinity else stack * np.nan
        return self._xp.where(rules.overflows(self._xp, format, stack), beyond, super()._narrowed(stack, format))


def _accepted(convention: Convention, outputs: Sequence[Any], value: Expected) -> list[np.ndarray]:
    outputs, arrays = ([np.asarray(x) for x in group] for group in (outputs, value.wide.arrays))
    found = convention.accepts(outputs, arrays, value.precision.eps)
    return [np.broadcast_to(own, y.shape) for own, y in zip(found, outputs, strict=True)]


def _excuse_overflows(marked: Sequence[Marked], expected: Expected) -> None:
    xp, stored = expected.backend.xp, expected.survey.stored
    formats = [Format.of(y.dtype) if is_floating(y) else None for y in expected.like]
    for m, truth, format in zip(marked, expected.truth, formats, strict=True):
        if format and format.only_stores:
            saturated = (abs(truth) > format.largest) & (m.actual == xp.sign(truth) * format.largest)
            m.remark(m.failing & saturated, Mark.CONVENTION)
    if stored and stored.only_stores and not expected.spec.declared and not expected.is_assembled:
        for m, other in zip(marked, expected.with_steps(_Unsaturated), strict=True):
            is_alike = xp.isnan(other) & xp.isnan(m.actual) | xp.isinf(other) & (m.actual == other)
            m.remark(m.failing & is_alike, Mark.CONVENTION)


def excuse_values(marked: Sequence[Marked], expected: Expected) -> None:
    for convention in expected.spec.conventions:
        for m, accepted in zip(marked, _accepted(convention, [m.actual for m in marked], expected), strict=True):
            m.remark(m.failing & accepted, Mark.CONVENTION)
    _excuse_overflows(marked, expected)


def excuse_derivatives(marked: Sequence[Marked], expected: Expected) -> None:
    """Where the value is a matter of convention, so is its derivative."""
    value = expected.value
    _excuse_overflows(marked, expected)
    if not is_floating(value.truth[0]):
        return
    for convention in expected.spec.conventions:
        unsettled = _accepted(convention, [np.nan_to_num(np.asarray(y)) for y in value.truth], value)[0]
        for m in marked:
            m.remark(m.failing & (unsettled if expected.elementwise else unsettled.any()), Mark.CONVENTION)
            if not expected.elementwise and unsettled.any() and m.having(Mark.CONVENTION).any():
                # The other elements have a share of it too, which the statistics would take for noise.
                m.remark(m.marks <= int(Mark.LOOSE), Mark.NOT_HELD)


def text(marked: Sequence[Marked], expected: Expected, index: int, place: tuple[int, ...]) -> str:
    """Of the convention that this element of this output follows."""
    known = expected.spec.conventions
    if len(known) > 1 and expected.quantity is Quantity.VALUE and len(marked) == len(expected.like):
        known = [own for own in known if _accepted(own, [m.actual for m in marked], expected)[index][place]] or known
    return known[0].text if known else _OVERFLOW
