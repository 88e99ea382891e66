"""Applies the rule table to whole outputs, and sums each one up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from checks.core.case import EXAMPLE, GIVEN, PLAIN, Operands
from checks.core.formats import Format, coarsest, is_floating
from checks.frameworks.backend import HOST, Backend
from checks.judge import rules, statistics
from checks.judge.held import Holding, held
from checks.judge.marks import Drawn, Marked
from checks.judge.summary import Summary, Tally, tally
from checks.truth.computation import Computation
from checks.truth.expected import Expected, wobble_of
from checks.truth.tolerance import Tolerance

_MEASURED = (PLAIN, EXAMPLE, GIVEN)  # on these, the judge measures its own power even if every element is right
_LARGE_SAMPLES = {"pooled", "powers"}  # and on these, where the statistics are sharpest
Settings = tuple[Computation, Tolerance]


def _tolerance(actual: Any, expected: Expected, index: int) -> Tolerance:
    """With a wrong dtype, an output is held to what that can hold."""
    tolerance = expected.tolerances[index]
    if tolerance.format and is_floating(actual):
        return dataclasses.replace(tolerance, format=coarsest([tolerance.format, Format.of(actual.dtype)]))
    return tolerance


def mark_with(
    backend: Backend, settings: Settings, actual: Any, truth: Any, where: Any, operands: Operands, departures: Any
) -> Marked:
    """Without `departures`, only the rules that need no wobble are tried."""
    (computation, tolerance), xp, actual = settings, backend.xp, backend.widen(actual)
    units, drawn = None, None
    if departures is not None:
        floor = computation.floor(computation.weight(backend, operands))
        units = tolerance.units(xp, truth, 0.0 if tolerance.exact else wobble_of(departures), floor)
        drawn = Drawn(units, departures, floor)
    found = rules.marks(xp, tolerance, actual, truth, units, where)
    unit = xp.broadcast_to(tolerance.rounding(xp, truth) if units is None else units.loose, truth.shape)
    return Marked(actual, found, tolerance.limit * unit, rules.error_in_units(xp, actual, truth, unit, found), drawn)


def _departures(expected: Expected, index: int) -> Any:
    return () if expected.tolerances[index].exact else expected.departures[index]


def mark(actual: Any, expected: Expected, index: int, where: Any = True) -> Marked:
    """One output, held to the truth `where` that says. The host pays for the draws only if it needs them."""
    backend, tolerance, truth = expected.backend, _tolerance(actual, expected, index), expected.truth[index]
    given = (expected.computation, tolerance), actual, truth, where, expected.operands
    is_a_large_sample = expected.precision.has_statistics and expected.case.families & _LARGE_SAMPLES
    if backend is HOST and expected.case.name not in _MEASURED and not is_a_large_sample:
        with backend.scope():
            marked = mark_with(backend, *given, None)
            is_open = marked.failing.any()
            if statistics.applies(tolerance, truth):
                is_open |= not statistics.is_nearest(tolerance, abs(marked.actual - truth), truth).all()
            is_open |= statistics.may_have_a_gain(tolerance, marked.actual, truth)
        if not is_open:
            return marked
    return backend.run(mark_with, *given, _departures(expected, index))


def mark_all(actual: Sequence[Any | None], expected: Expected) -> list[Marked]:
    """An output that is None is not held."""
    marked = []
    for index, (x, where) in enumerate(zip(actual, held(expected), strict=True)):
        marked.append(
            mark(expected.truth[index], expected, index, False) if x is None else mark(x, expected, index, where)
        )
    return marked


def summarise(marked: Marked, expected: Expected, index: int) -> Summary:
    backend, truth = expected.backend, expected.truth[index]
    return Summary.of(backend.fetch(backend.run(tally, expected.tolerances[index], marked, truth)), truth.shape)


def _tally_all(
    backend: Backend,
    settings: tuple[Computation, Holding, tuple[Tolerance, ...]],
    actual: Sequence[Any | None],
    operands: Operands,
    values: Sequence[Any],
    truth: Sequence[Any],
    departures: Sequence[Any],
) -> list[Tally | None]:
    computation, holding, tolerances = settings
    found: list[Tally | None] = []
    for index, where in enumerate(holding.where(backend, operands, values, truth)):
        if actual[index] is None:
            found.append(None)
            continue
        own = computation, tolerances[index]
        marked = mark_with(backend, own, actual[index], truth[index], where, operands, departures[index])
        found.append(tally(backend, tolerances[index], marked, truth[index]))
    return found


def tally_all(actual: Sequence[Any | None], expected: Expected) -> list[Tally | None]:
    """Marks and sums up every output in one program, which keeps no array. It knows no excuses."""
    tolerances = tuple(_tolerance(expected.like[i] if x is None else x, expected, i) for i, x in enumerate(actual))
    settings = expected.computation, Holding.of(expected), tolerances
    departures = [_departures(expected, index) for index in range(len(actual))]
    arrays = list(actual), expected.operands, expected.value.truth, expected.truth, departures
    return expected.backend.run(_tally_all, settings, *arrays)
