"""The law of linearity: a derivative is linear in its cotangents and its tangents."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.formats import FLOAT32, Format, formats_of, narrow
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.laws.trial import Claim, Trial, Way
from refops.toolkit import widen

# Powers of two change no rounding. The first is a usual loss scale, and the second what a mean over a million gives.
_LARGE, _SMALL = -(2.0**16), 2.0**-20
_LARGE_IN_FLOAT16 = -8.0  # its range has no room for more, nor for anything smaller


def _scaled(case: Case, quantity: Quantity, factor: float) -> Case:
    def scaled(x: Any) -> Any:
        return x if x is None else narrow(widen(x) * factor, x.dtype)

    if quantity is Quantity.GRAD:
        return dataclasses.replace(case, cotangents=tuple(map(scaled, case.cotangents)))
    return dataclasses.replace(case, tangents=tuple(map(scaled, case.tangents)))


def _way(trial: Trial, quantity: Quantity, factor: float) -> Way:
    """Its derivatives are brought back to the size of the plain ones. Those for zeros are added to the plain ones."""

    def unscaled(scaled: Any, plain: Any) -> Any:
        if scaled is None:
            return None
        if not factor:
            return narrow(widen(plain) + widen(scaled), plain.dtype)
        format = Format.of(plain.dtype)
        may_have_overflowed = ~np.isfinite(scaled) & (abs(factor) > 1)
        may_have_underflowed = (plain != 0) & (abs(widen(plain) * factor) <= format.tiny / format.eps)
        is_out_of_range = may_have_overflowed | may_have_underflowed | ~np.isfinite(plain)
        return narrow(np.where(is_out_of_range, widen(plain), widen(scaled) / factor), plain.dtype)

    def claims(found: Evaluation) -> list[Claim]:
        plain = trial.plain(trial.case, quantity).derivatives
        return [Claim(trial.case, [], list(map(unscaled, found.derivatives, plain)))]

    what = "cotangents" if quantity is Quantity.GRAD else "tangents"
    how = f"With {what} that are {factor:.5g} times as large, and with that divided out again"
    if not factor:
        how = f"With the derivative for {what} of zeros added to it"
    return Way(how, quantity, lambda: trial.transforms.plainly(_scaled(trial.case, quantity, factor), quantity), claims)


def _factors(trial: Trial) -> tuple[float, ...]:
    inside = trial.reference.survey(trial.case.arrays).stored
    formats = [*formats_of([*trial.case.arrays, *trial.case.cotangents]), *filter(None, [inside, trial.declared])]
    if any(format.only_stores for format in formats):
        return -1, 0
    if any(format.tiny > FLOAT32.tiny for format in formats):
        return _LARGE_IN_FLOAT16, 0
    if trial.declared and trial.declared.stated_error:  # a solver's absolute tolerance is blind to small numbers
        return -2, 0
    return _LARGE, _SMALL, 0


def ways(trial: Trial) -> Iterator[Way]:
    """A function of the framework's own ops gets one factor."""
    for quantity in filter(trial.has, (Quantity.GRAD, Quantity.JVP)):
        yield from (_way(trial, quantity, factor) for factor in _factors(trial)[: None if trial.hand_written else 1])
