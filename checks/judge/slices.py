"""Judges a case that is too large for a device in slices of its rows. What all rows add to is judged at the end."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import LAST_ROWS, Case, Operands
from checks.core.errors import TooLarge
from checks.core.shelf import NOWHERE
from checks.frameworks.backend import Backend
from checks.judge.judgement import Judgement
from checks.judge.marking import is_measured
from checks.judge.marks import Mark
from checks.judge.summary import Summary
from checks.truth.expected import Expected
from checks.truth.rows import Axes, Rows, axes_of_cotangents, axes_of_outputs, independent_rows, shares_of

# Elements in the largest array of a slice: enough to fill a GPU, and a few GB with the draws. A CPU fuses less.
LARGEST_ON_A_GPU, LARGEST_ON_A_CPU = 2**25, 2**22
_UNFUSED = 4  # times the memory, for a reference whose steps are not compiled together
_BYTES_TO_JOIN = 80  # for each element: its truth and nine draws, in float64 at most
Judge = Callable[[Sequence[Any | None], Expected], Judgement]


def _largest(expected: Expected) -> int:
    if not expected.backend.fuses:
        return LARGEST_ON_A_CPU
    return LARGEST_ON_A_GPU if expected.reference.is_traced else LARGEST_ON_A_GPU // _UNFUSED


def is_too_large(expected: Expected) -> bool:
    return expected.largest > _largest(expected)


def _cut(backend: Backend, settings: tuple[int, int], start: Any, x: Any) -> Any:
    axis, count = settings
    return backend.rows(x, axis, start, count)


def _scaled(backend: Backend, settings: None, share: Any, arrays: Sequence[Any]) -> list[Any]:
    """The mean of no rows is NaN, and counts for nothing."""
    return [backend.xp.where(share == 0, 0, share * x).astype(x.dtype) for x in arrays]


def _added(backend: Backend, settings: None, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _joined(backend: Backend, axes: tuple[int, ...], parts: Sequence[Sequence[Any]]) -> list[Any]:
    return [backend.xp.concatenate(each, axis) for axis, *each in zip(axes, *parts, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Slicer:
    expected: Expected
    rows: Rows

    @property
    def outputs(self) -> Axes:
        """The axis of the rows in each output of the quantity."""
        return axes_of_outputs(self.rows, self.expected)

    def spans(self) -> list[tuple[int, int]]:
        """Starts and lengths. Equal lengths share their compiled programs, so a nearby divisor is preferred."""
        total = self.rows.count
        most = max(total * _largest(self.expected) // self.expected.largest, 1)
        length = next((n for n in range(most, most // 2, -1) if total % n == 0), most)
        return [(start, min(length, total - start)) for start in range(0, total, length)]

    def cut(self, arrays: Sequence[Any], axes: Axes, start: int, length: int) -> list[Any]:
        """One at a time, so that arguments, results and gradients of one shape share a compiled program."""
        run, pairs = self.expected.backend.run, zip(arrays, axes, strict=False)
        return [x if x is None or axis is None else run(_cut, (axis, length), start, x) for x, axis in pairs]

    @functools.cached_property
    def shares(self) -> dict[int, float]:
        """Of each slice in a mean, by its start."""
        expected, spans = self.expected, self.spans()
        if expected.case.name == LAST_ROWS:  # it repeats one short block, so its slices weigh alike
            return collections.defaultdict(lambda: spans[0][1] / self.rows.count)

        def weighed() -> np.ndarray:
            parts = [self.cut(expected.case.arrays, self.rows.arguments, *span) for span in spans]
            return shares_of(expected.reference, parts, self.rows, expected.backend)

        found = expected.value.once("shares", weighed)
        if not np.isfinite(found).all():
            raise TooLarge(
                "The reference takes a mean that is too large for one pass, and its rows could not be weighed."
            )
        return {start: share for (start, _), share in zip(spans, found, strict=True)}

    def part(self, start: int, length: int, may_be_measured: bool = True) -> Expected:
        axes = self.rows.arguments, axes_of_cotangents(self.rows, self.expected), self.rows.arguments
        groups = [tuple(self.cut(*pair, start, length)) for pair in zip(self.expected.operands, axes, strict=True)]
        case: Case = self.expected.case.with_operands(Operands(*groups))
        case = dataclasses.replace(case, may_be_measured=case.may_be_measured and may_be_measured)
        found = self.expected.for_case(case.on(self.expected.case.shelf.part(self.rows.arguments, start, length)))
        if found.survey.cuts_factors:
            found.computation = dataclasses.replace(found.computation, slices=self.rows.count / length)
        if not self.rows.averaged:
            return found
        scaled = functools.partial(found.backend.run, _scaled, None, self.shares[start])
        reached = found.reached if self.shares[start] else None
        return found.knowing(scaled(found.truth), lambda: scaled(found.departures), found.tolerances, reached)


class _Total:
    """The sums over all slices, of the outputs that have no rows."""

    def __init__(self, slicer: _Slicer, summed: Sequence[int]) -> None:
        self._slicer, self._summed = slicer, summed
        self._truth: dict[int, Any] = {}
        self._departures: dict[int, Any] = {}
        self._undrawn: list[tuple[int, int]] = []  # the spans whose own outputs have needed no draws

    def add(self, part: Expected, span: tuple[int, int]) -> None:
        self._truth = self._plus(self._truth, part.truth)
        if part.has_drawn or is_measured(self._slicer.expected):
            self._departures = self._plus(self._departures, part.departures)
        else:
            self._undrawn.append(span)

    def _plus(self, total: dict[int, Any], outputs: Sequence[Any]) -> dict[int, Any]:
        terms = [outputs[i] for i in self._summed]
        found = self._slicer.expected.backend.run(_added, None, list(total.values()), terms) if total else terms
        return dict(zip(self._summed, found, strict=True))

    def _all_departures(self) -> dict[int, Any]:
        while self._undrawn:
            self._departures = self._plus(self._departures, self._slicer.part(*self._undrawn.pop()).departures)
        return self._departures

    def _reached(self) -> dict[int, Any]:
        """By any slice."""
        found: dict[int, Any] = {}
        for span in self._slicer.spans():
            own = self._slicer.part(*span).reached()
            found = {i: found.get(i, False) | own[i] for i in self._summed}
        return found

    def in_place_of(self, last: Expected) -> Expected:
        """The last slice, with the sums over all slices in place of its own."""

        def with_sums(sums: dict[int, Any], outputs: Sequence[Any]) -> list[Any]:
            return [sums.get(i, own) for i, own in enumerate(outputs)]

        tolerances = [
            dataclasses.replace(own, exact=own.exact and i not in self._summed) for i, own in enumerate(last.tolerances)
        ]
        found = last.knowing(
            with_sums(self._truth, last.truth),
            lambda: with_sums(self._all_departures(), last.departures),
            tolerances,
            lambda: with_sums(self._reached(), [False] * len(last.truth)),
        )
        found.case = dataclasses.replace(last.case, may_be_measured=self._slicer.expected.case.may_be_measured)
        return found


def _rows(expected: Expected) -> Rows | None:
    if not is_too_large(expected) or expected.is_assembled:
        return None
    return independent_rows(expected.reference, expected.case.arrays, backend=expected.backend)


def first(expected: Expected, even_of_a_mean: bool = False) -> Expected:
    """Its first slice, or all of it."""
    rows = _rows(expected)
    if rows is None or (rows.averaged and not even_of_a_mean):
        return expected
    slicer = _Slicer(expected, dataclasses.replace(rows, averaged=False))
    return slicer.part(*slicer.spans()[0])


def judged_together(expected: Expected) -> list[list[int]]:
    """Its outputs: those that are judged slice by slice, and then any that are judged at the end."""
    rows, outputs = _rows(expected), range(len(expected.like))
    if rows is None:
        return [list(outputs)]
    axes = axes_of_outputs(rows, expected)
    summed = [i for i in outputs if axes[i] is None and expected.case.name != LAST_ROWS]
    return [group for group in ([i for i in outputs if axes[i] is not None], summed) if group]


def joined(expected: Expected) -> Expected | None:
    """Its slices put together again, for a gate that judges many results by them. None unless the gate has room."""
    rows, size = _rows(expected), sum(math.prod(y.shape) for y in expected.like)
    if rows is None or size > LARGEST_ON_A_GPU:
        return None
    slicer = _Slicer(expected, rows)
    has_room = expected.once("has room", lambda: expected.case.shelf.has_room(size * _BYTES_TO_JOIN))
    if None in slicer.outputs or not has_room:
        return None

    def unkept(span: tuple[int, int]) -> Expected:
        return _Slicer(expected.for_case(expected.case.on(NOWHERE)), rows).part(*span)

    def whole(arrays_of: Callable[[Expected], list[Any]], first_axis: int) -> list[Any]:
        axes = tuple(first_axis + axis for axis in slicer.outputs if axis is not None)
        return expected.backend.run(_joined, axes, [arrays_of(unkept(span)) for span in slicer.spans()])

    return expected.knowing(
        expected.once("whole truth", lambda: whole(lambda part: part.truth, 0)),
        lambda: expected.once("whole departures", lambda: whole(lambda part: part.departures, 1)),
        expected.once("tolerances", lambda: unkept(slicer.spans()[0]).tolerances),
    )


def judge(actual: Sequence[Any | None], expected: Expected, judge_whole: Judge) -> Judgement:
    rows = _rows(expected)
    if rows is None:
        return judge_whole(actual, expected)
    slicer = _Slicer(expected, rows)
    summed = [index for index, axis in enumerate(slicer.outputs) if axis is None]
    summaries = [Summary.all_marked(Mark.PASS, 0)] * len(actual)
    needed: list[str] = []
    total = _Total(slicer, summed)
    spans, is_whole = slicer.spans(), expected.case.name != LAST_ROWS
    if not is_whole:  # the last rows lie beyond every limit. What all rows add to is then not judged.
        spans = [(rows.count - spans[0][1], spans[0][1])]
        summaries = [Summary.all_marked(Mark.NOT_HELD, int(len(summed) == len(actual)))] * len(actual)
    for start, length in spans:
        part = slicer.part(start, length, start == spans[0][0])  # one slice shows how sharp the check is
        own = [None if i in summed else x for i, x in enumerate(slicer.cut(actual, slicer.outputs, start, length))]
        if len(summed) < len(actual):
            found = judge_whole(own, part)
            needed += found.allowances
            for index, summary in enumerate(found.summaries):
                summaries[index] += _moved(summary, slicer.outputs[index], start)
        if summed and is_whole:
            total.add(part, (start, length))
    if summed and is_whole:
        whole = total.in_place_of(part)
        found = judge_whole([x if i in summed else None for i, x in enumerate(actual)], whole)
        needed += found.allowances
        summaries = [found.summaries[i] if i in summed else own for i, own in enumerate(summaries)]
    return Judgement(expected, summaries).needing(needed)


def parts(
    actual: Sequence[Any | None], expected: Expected
) -> Iterator[tuple[Sequence[Any | None], Expected, Callable[[int, Summary], Summary]]]:
    """Each slice of a result in which every output has rows, with what places an output's summary in the whole."""
    rows = _rows(expected)
    if rows is None:
        yield actual, expected, lambda index, summary: summary
        return
    slicer = _Slicer(expected, rows)
    for start, length in slicer.spans():

        def in_the_whole(index: int, summary: Summary, start: int = start) -> Summary:
            return _moved(summary, slicer.outputs[index], start)

        yield slicer.cut(actual, slicer.outputs, start, length), slicer.part(start, length), in_the_whole


def _moved(summary: Summary, axis: int | None, start: int) -> Summary:
    """With the place of its worst element counted in the whole output, and not in the slice."""
    place = tuple(n + start if i == axis else n for i, n in enumerate(summary.place))
    return dataclasses.replace(summary, place=place)
