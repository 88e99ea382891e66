"""Applies the rule table to whole outputs, and sums each one up."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import EXAMPLE, GIVEN, PLAIN, Operands
from checks.core.formats import Format, coarsest, is_floating
from checks.frameworks.backend import HOST, Backend
from checks.judge import rules, statistics
from checks.judge.held import Holding, held
from checks.judge.marks import Drawn, Mark, Marked
from checks.judge.summary import Summary, Tally, short_tally, tally
from checks.truth.expected import Expected, wobble_of
from checks.truth.tolerance import Floor, Tolerance

_MEASURED = (PLAIN, EXAMPLE, GIVEN)  # on these, the judge measures its own power even if every element is right
_LARGE_SAMPLES = {"pooled", "powers"}  # and on these, where the statistics are sharpest
_WORTH_FEWER_DRAWS = 2**15  # elements. With fewer, a walk takes as long for two draws as for all.
_GLANCE = 2**11  # elements
_POWER_TO_SPARE = 16  # times its tolerance by a few draws. All of them would still leave such an element sharp.
Settings = tuple[Floor, Tolerance]


def _tolerance(actual: Any, expected: Expected, index: int) -> Tolerance:
    """With a wrong dtype, an output is held to what that can hold."""
    tolerance = expected.tolerances[index]
    if tolerance.format and is_floating(actual):
        return dataclasses.replace(tolerance, format=coarsest([tolerance.format, Format.of(actual.dtype)]))
    return tolerance


def mark_with(
    backend: Backend, settings: Settings, actual: Any, truth: Any, where: Any, operands: Operands, departures: Any
) -> Marked:
    floor, tolerance = settings
    least = floor.at(backend, operands)
    units = tolerance.units(backend.xp, truth, 0.0 if tolerance.exact else wobble_of(departures), least)
    return _marked_by(backend, tolerance, actual, truth, where, Drawn(units, departures, least))


def _marked_by(backend: Backend, tolerance: Tolerance, actual: Any, truth: Any, where: Any, drawn: Drawn) -> Marked:
    xp, actual = backend.xp, backend.widen(actual)
    found = rules.marks(xp, tolerance, actual, truth, drawn.units, where)
    unit = xp.broadcast_to(drawn.units.loose, truth.shape)
    return Marked(actual, found, tolerance.limit * unit, rules.error_in_units(xp, actual, truth, unit, found), drawn)


def _drawn_on_the_host(expected: Expected, index: int) -> Drawn:
    """With what every result of this output shares, which is worked out once."""
    units, departures = expected.units(index), _departures(expected, index)
    floor, tolerance = expected.computation.floor.at(HOST, expected.operands), expected.tolerances[index]
    scales = functools.partial(statistics.scales_of, np, tolerance, expected.truth[index], departures, floor)
    return Drawn(
        units, departures, floor, lambda: expected.once(("scales", index), lambda: scales(True, units.swamped))
    )


def marked_without_draws(
    backend: Backend, tolerance: Tolerance, actual: Any, truth: Any, where: Any
) -> tuple[Marked, Any]:
    """By the rules that need no wobble, and whether that settles it: no draws could then find a fault or a pattern."""
    xp, actual = backend.xp, backend.widen(actual)
    from_the_row = tolerance.least_from_the_row(xp, truth)
    unit = xp.broadcast_to(tolerance.rounding(xp, truth) + from_the_row, truth.shape)
    found = rules.marks(xp, tolerance, actual, truth, None, where, unit)
    marked = Marked(actual, found, tolerance.limit * unit, rules.error_in_units(xp, actual, truth, unit, found))
    is_settled = ~marked.failing.any() & ~statistics.may_have_a_gain(xp, tolerance, actual, truth)
    if statistics.applies(tolerance, truth):
        is_settled &= statistics.is_nearest(tolerance, abs(actual - truth), truth, from_the_row).all()
    return marked, is_settled


def _begins_with_a_miss(tolerance: Tolerance, actual: Any, truth: np.ndarray) -> bool:
    """Whether the first rows of a large result show already that it is not rounded only once."""
    if truth.size < _WORTH_FEWER_DRAWS or not statistics.applies(tolerance, truth):
        return False
    actual, truth = (x.reshape(-1, truth.shape[-1])[: max(_GLANCE // truth.shape[-1], 1)] for x in (actual, truth))
    error = abs(HOST.widen(actual) - truth)
    return not statistics.is_nearest(tolerance, error, truth, tolerance.least_from_the_row(np, truth)).all()


def _marked_with_few_draws(actual: Any, expected: Expected, index: int, where: Any) -> Marked | None:
    """None unless every element passes with their wobble, which more draws could only widen."""
    tolerance, truth = _tolerance(actual, expected, index), expected.truth[index]
    is_only_its_draws = not (expected.elementwise or expected.survey.scans or expected.is_assembled)
    if expected.precision.is_half or expected.largest < _WORTH_FEWER_DRAWS or not is_only_its_draws:
        return None
    if not is_floating(truth) or tolerance.exact or tolerance.is_quantised:
        return None
    if statistics.may_have_a_gain(np, tolerance, HOST.widen(actual), truth):
        return None
    settings = expected.computation.floor, tolerance
    marked = mark_with(HOST, settings, actual, truth, where, expected.operands, expected.first_departures[index])
    has_power = (abs(truth) > _POWER_TO_SPARE * marked.allowed).any()
    return dataclasses.replace(marked, drawn=None) if has_power and marked.marks.max() <= Mark.NOT_HELD else None


def _departures(expected: Expected, index: int) -> Any:
    return () if expected.tolerances[index].exact else expected.departures[index]


def is_measured(expected: Expected) -> bool:
    """Whether the judge finds out how small an error would have failed, for which it needs the draws."""
    case = expected.case
    is_a_large_sample = expected.precision.has_statistics and bool(case.families & _LARGE_SAMPLES)
    return case.may_be_measured and (case.name in _MEASURED or is_a_large_sample)


def mark(actual: Any, expected: Expected, index: int, where: Any = True) -> Marked:
    """One output, held to the truth `where` that says. The host pays for the draws only if it needs them."""
    backend, tolerance, truth = expected.backend, _tolerance(actual, expected, index), expected.truth[index]
    if backend is HOST and not is_measured(expected):
        with backend.scope():
            if not _begins_with_a_miss(tolerance, actual, truth):
                marked, is_settled = marked_without_draws(backend, tolerance, actual, truth, where)
                if is_settled:
                    return marked
            if nearly := _marked_with_few_draws(actual, expected, index, where):
                return nearly
    if backend is HOST and tolerance == expected.tolerances[index]:
        with backend.scope():
            return _marked_by(backend, tolerance, actual, truth, where, _drawn_on_the_host(expected, index))
    settings = expected.computation.floor, tolerance
    return backend.run(mark_with, settings, actual, truth, where, expected.operands, _departures(expected, index))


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
    return Summary.of(backend.run_and_fetch(tally, expected.tolerances[index], marked, truth), truth.shape)


def _tally_all(
    backend: Backend,
    settings: tuple[Floor, Holding, tuple[Tolerance, ...]],
    actual: Sequence[Any | None],
    operands: Operands,
    values: Sequence[Any],
    truth: Sequence[Any],
    departures: Sequence[Any] | None,
) -> list[Tally | None]:
    floor, holding, tolerances = settings
    found: list[Tally | None] = []
    for index, where in enumerate(holding.where(backend, operands, values, truth)):
        own, tolerance = (actual[index], truth[index], where), tolerances[index]
        if actual[index] is None:
            found.append(None)
        elif departures is None:
            found.append(short_tally(backend, *marked_without_draws(backend, tolerance, *own), truth[index]))
        else:
            marked = mark_with(backend, (floor, tolerance), *own, operands, departures[index])
            found.append(tally(backend, tolerance, marked, truth[index]))
    return found


def tally_all(actual: Sequence[Any | None], expected: Expected, with_draws: bool = True) -> list[Tally | None]:
    """Marks and sums up every output in one program, which keeps no array. It knows no excuses.

    Without the draws, an output that would need them counts as inaccurate.
    """
    tolerances = tuple(_tolerance(expected.like[i] if x is None else x, expected, i) for i, x in enumerate(actual))
    settings = expected.computation.floor, Holding.of(expected), tolerances
    departures = [_departures(expected, index) for index in range(len(actual))] if with_draws else None
    arrays = list(actual), expected.operands, expected.value.truth, expected.truth, departures
    return expected.backend.run_and_fetch(_tally_all, settings, *arrays)


def may_do_without_draws(expected: Expected) -> bool:
    """On a device. In float32, any sum that cancels needs them, so trying would only cost a compilation."""
    return expected.precision.is_half or expected.elementwise
