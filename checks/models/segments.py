"""Holds arrays to the segment of a reference that should have made them.

One draw of the rounding model clears most of them, where they lie. Some rows of the others go to the judge.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.errors import describe, is_out_of_memory
from checks.core.formats import FLOAT32, TF32, Format, Precision, coarsest, is_floating
from checks.core.result import Observation
from checks.core.spec import Spec
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.backend import Backend
from checks.frameworks.numbers import Numbers
from checks.frameworks.steps import Hook, StepKind, Survey, Value
from checks.frameworks.watching import Segment
from checks.judge import evidence, jumps
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.statistics import percent
from checks.models.closeness import Closeness, as_rows, both_mask, closeness, explained_alone
from checks.models.narrow_sums import NarrowSums, is_as_the_library_does
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS, noise_for
from checks.truth.program import Pace
from checks.truth.reference import Reference
from checks.truth.rounding import Rounding, Rules
from refops.toolkit import TEXTBOOK, widen

_SAMPLE = 2**17  # elements of one array that the judge gets. A slope of 0.5 eps shows in a hundredth of that.
_FEWEST_ROWS = 2
_WORST_SHARE = 1 / 8  # of those rows. The others are evenly spaced, or their statistics would not be the array's.
_STACK = 2**24  # elements in the draws of one array that are computed together
_SLOPE_MARGIN = 7  # standard deviations of the draws' slopes
_FEWEST_FOR_A_SLOPE = 256  # elements. Fewer are held to their own tolerance alone.
_AS_FAR_AS_THE_REFERENCE = 2  # times its own error
_TF32_ERRORS = (0.01, 3)  # in TF32's roundings: less in a long sum, in which they average out
_NARROW_SUM = "Off by {}, as the library's own kernel is, which adds it up in {}."
TF32_CAUSE = 'TF32 in this product. If that is meant, declare it: precision="tf32"'
UNSTABLE = "Rounding alone can move it by as much as its size, so it could not be judged."


class Suspect(NamedTuple):
    actual: Any
    own: Any = None  # what the reference itself computed
    is_value: bool = True


@dataclasses.dataclass(frozen=True)
class Measured:
    """What is known of one array. The errors are relative, in the norm."""

    seen: Observation
    error: float
    explained: float
    shape: tuple[int, ...] = ()
    place: tuple[int, ...] = ()  # of its worst element
    numbers: tuple[str, ...] = ()  # there: its own, and the one that is due

    @classmethod
    def cleared(cls, found: Closeness, elements: int) -> "Measured":
        return cls(Observation(Verdict.PASS, elements=elements), found.error, found.explained)


def precision_of(formats: Sequence[Format | None]) -> Precision:
    format = coarsest(one for one in formats if one and not one.only_stores) or FLOAT32
    return Precision(format, format, format)


def is_exact(segment: Segment, suspect: Suspect) -> bool:
    """Whether nothing on the way to it rounds."""
    only_moves = not any(kind.computes or kind is StepKind.CAST for kind in segment.kinds)
    is_alike = suspect.own is not None and suspect.own.dtype == suspect.actual.dtype and len(segment.formats) < 2
    return suspect.is_value and only_moves and is_alike


def _rows_to_judge(found: Closeness, length: int) -> np.ndarray:
    total = len(found.rows)
    count = min(max(_SAMPLE // length, _FEWEST_ROWS), total)
    worst = np.argsort(-np.nan_to_num(found.rows, nan=np.inf), kind="stable")[: math.ceil(count * _WORST_SHARE)]
    return np.union1d(worst, np.linspace(0, total - 1, count).astype(int))


class _Rows(Reference):
    """Some rows of some of a segment's arrays. Where both sides hold a mask, they hold zero."""

    is_traced, name, spec = False, "the reference", Spec()

    def __init__(self, segment: Segment, numbers: Numbers, picks: dict[int, tuple[np.ndarray, Suspect]]) -> None:
        self._segment, self._picks = segment, picks
        self.actual, self.own, self._masks = {}, {}, {}
        for index, (rows, suspect) in picks.items():
            self.actual[index] = numbers.on_the_host(as_rows(suspect.actual)[rows])
            if suspect.own is not None:
                self.own[index] = widen(numbers.on_the_host(as_rows(suspect.own)[rows]))
            if is_floating(suspect.actual):
                actual = widen(self.actual[index])
                self._masks[index] = both_mask(np, actual, self.own.get(index, actual))
                self.actual[index] = np.where(self._masks[index], 0, actual).astype(self.actual[index].dtype)

    def argument_names(self, count: int) -> list[str]:
        return [""] * count

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [Like(y.shape, y.dtype) for y in self.actual.values()]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        return Survey(self._segment.kinds, None, None)

    def backend_for(self, judge: Backend, arrays: Sequence[Any]) -> Backend:
        return self._segment.backend

    def walk(
        self, backend: Backend, hook: Hook[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Any]:
        assert isinstance(hook, Rounding)
        found = {}
        for index, draws in self._segment.walk(hook, hook.argument):
            if index in self._picks:
                rows, suspect = self._picks[index]
                stack = draws.stack.reshape(len(draws.stack), -1, self.actual[index].shape[-1])[:, rows]
                if index in self._masks:
                    stack = backend.xp.where(backend.put(self._masks[index]), 0, stack)
                found[index] = draws._replace(stack=stack, exact=is_exact(self._segment, suspect))
        return [found[index] for index in self._picks]

    def as_the_library_sums(self, precision: Precision, numbers: Numbers) -> list[np.ndarray]:
        """NaN if it cannot do so in that dtype."""
        backend = self._segment.backend
        try:
            found = self.walk(backend, NarrowSums(backend, numbers, precision), Quantity.VALUE, Operands(()), ())
        except (RuntimeError, TypeError):
            return [np.full(y.shape, np.nan) for y in self.actual.values()]
        return [backend.hand_over(y.truth) for y in found]


class _ExpectedRows(Expected):
    def __init__(self, rows: _Rows, segment: Segment, precision: Precision) -> None:
        """A segment has no arguments, so one number of its precision stands in for them."""
        dtype = FLOAT32.name if precision.compute == TF32 else precision.compute.name
        super().__init__(rows, Case(GIVEN, (np.zeros((), dtype),)), Quantity.VALUE, precision.compute)
        self._at_once = max(_STACK // max(segment.largest, 1), 1)

    def _pace(self, draws: int) -> Pace:
        return Pace(self._at_once, 1)


def judge(
    segment: Segment,
    suspects: Sequence[Suspect],
    precision: Precision,
    numbers: Numbers,
    is_mutual: bool = False,
    tries_the_truth_first: bool = False,
) -> list[Measured]:
    """One for each of the segment's arrays. If `is_mutual`, being right is no excuse for differing from `own`."""
    try:
        with np.errstate(all="ignore"):
            near = with_one_draw(segment, suspects, precision, numbers, draws=0) if tries_the_truth_first else []
            if near and all(one.is_close for one in near):
                return [Measured.cleared(one, math.prod(x.actual.shape)) for one, x in zip(near, suspects, strict=True)]
            return _judge(segment, suspects, precision, numbers, is_mutual)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        why = Observation.unsupported(f"Its steps could not be run again in float64. {describe(error)}")
        return [Measured(why, math.nan, math.nan)] * len(suspects)


def with_one_draw(
    segment: Segment, suspects: Sequence[Suspect], precision: Precision, numbers: Numbers, draws: int = 1
) -> list[Closeness]:
    """With no `draws`, each is held to the truth alone."""
    backend, found = segment.backend, {}
    noise = noise_for(precision).on(backend).some(backend, 0, 1) if draws else None
    hook = Rounding(backend, Rules(precision, either_way=False, gates=True), noise)
    with TEXTBOOK(True):
        for index, y in segment.walk(hook, hook.argument):
            drawn = y.stack[1] if len(y.stack) > 1 else None
            actual = numbers.adopt(suspects[index].actual, y.stack)
            found[index] = closeness(numbers, precision, actual, y.stack[0], drawn)
    return [found[index] for index in range(len(suspects))]


def _judge(
    segment: Segment, suspects: Sequence[Suspect], precision: Precision, numbers: Numbers, is_mutual: bool
) -> list[Measured]:
    near = with_one_draw(segment, suspects, precision, numbers)
    found = [Measured.cleared(one, math.prod(x.actual.shape)) for one, x in zip(near, suspects, strict=True)]
    picks = {}
    for index, (one, suspect) in enumerate(zip(near, suspects, strict=True)):
        if not one.is_close or is_mutual or is_exact(segment, suspect):
            picks[index] = _rows_to_judge(one, as_rows(suspect.actual).shape[1]), suspect
    if not picks:
        return found
    rows = _Rows(segment, numbers, picks)
    expected = _ExpectedRows(rows, segment, precision)
    marked, errors = {}, {}
    for position, index in enumerate(picks):
        if index in rows.own and is_floating(rows.actual[index]):
            errors[index] = _errors(expected.truth[position], rows.actual[index], rows.own[index])
            _yield_to_the_reference(expected, position, rows.actual[index], rows.own[index], is_mutual)
        marked[position] = mark(rows.actual[index], expected, position)
    jumps.excuse(marked, expected)
    library: list[np.ndarray] = []
    for position, (index, (chosen, suspect)) in enumerate(picks.items()):
        judgement = Judgement.of(expected, [marked[position]], position)
        seen = _observation(judgement, segment, rows.actual[index])
        if seen.verdict is Verdict.FAIL and index in errors:
            seen = _beside_the_reference(seen, *errors[index], is_mutual)
        if seen.kind is Kind.INACCURATE and _is_as_small_as_tf32(
            max(errors.get(index, [near[index].error])), precision, segment
        ):
            seen = seen.but(cause=TF32.name)
        if seen.kind is Kind.INACCURATE and precision.has_statistics and not suspect.is_value and not is_mutual:
            library = library or rows.as_the_library_sums(precision, numbers)
            if is_as_the_library_does(
                precision, expected.truth[position], widen(rows.actual[index]), library[position]
            ):
                seen = Observation(
                    Verdict.NOTE, Kind.LOOSE, _NARROW_SUM.format(percent(near[index].error), precision.compute.name)
                )
        row, column = judgement.summaries[0].place
        shape = tuple(suspect.actual.shape)
        place = (*map(int, np.unravel_index(chosen[row], shape[:-1])), int(column)) if shape else ()
        pair = rows.actual[index][row, column], expected.truth[position][row, column]
        shown = tuple(evidence.number(x, rows.actual[index].dtype) for x in pair)
        seen = seen.but(elements=math.prod(shape), at=place, evidence=seen.evidence[2:], argument="")
        found[index] = Measured(seen, near[index].error, near[index].explained, shape, place, shown)
    return found


def _errors(truth: np.ndarray, actual: np.ndarray, own: np.ndarray) -> tuple[float, float]:
    """The relative errors of both."""
    is_finite = np.isfinite(truth) & ~both_mask(np, own, own)
    size = np.linalg.norm(truth[is_finite])
    return tuple(float(np.linalg.norm((widen(x) - truth)[is_finite]) / size) for x in (actual, own))  # type: ignore[return-value]


def _yield_to_the_reference(expected: Expected, index: int, actual: Any, own: Any, is_mutual: bool) -> None:
    """Where the reference itself misses the truth, as when it overflows, doing as it does is no difference."""
    truth, actual = expected.truth[index], widen(actual)
    misses = mark(own, expected, index).failing & ~both_mask(np, own, own)
    if not is_mutual:
        is_the_same = (actual == own) | (np.isnan(actual) & np.isnan(own))
        misses &= is_the_same | (abs(actual - own) < abs(actual - truth))
    expected.truth[index] = np.where(misses, own, truth)


def _observation(judgement: Judgement, segment: Segment, actual: np.ndarray) -> Observation:
    """Only a fault, or having no power, sets an array apart from those that were cleared."""
    seen = judgement.observation({}) or Observation(Verdict.PASS)
    if seen.verdict is Verdict.FAIL:
        return seen
    if seen.kind is Kind.SWAMPED:
        return seen.but(message=UNSTABLE)
    return _bias_in_float32(judgement, segment, actual) or Observation(Verdict.PASS, unjudged=seen.unjudged)


def _bias_in_float32(judgement: Judgement, segment: Segment, actual: np.ndarray) -> Observation | None:
    """A wrong eps moves every element one way by a few roundings. Only a product's accumulator may do that."""
    expected, index = judgement.expected, judgement.first_output
    if expected.precision.is_half or StepKind.PRODUCT in segment.kinds or actual.dtype.kind != "f":
        return None
    truth, draws = expected.truth[index], expected.departures[index][:DRAWS]
    is_usable = np.isfinite(truth) & np.isfinite(actual) & np.isfinite(draws).all(0)
    errors = np.concatenate([(widen(actual) - truth)[None], draws])[:, is_usable]
    slope, *drawn = errors @ truth[is_usable] / (truth[is_usable] ** 2).sum()
    # Equal inputs round alike, so a sound error may be all slope. It is then no larger than a draw's.
    one_draw = np.linalg.norm(errors[1]) / np.linalg.norm(truth[is_usable])
    limit = explained_alone(expected.precision) + one_draw + _SLOPE_MARGIN * math.sqrt(np.mean(np.square(drawn)))
    if is_usable.sum() < _FEWEST_FOR_A_SLOPE or not abs(slope) > limit:
        return None
    message = f"On average {percent(abs(slope))} too {'large' if slope > 0 else 'small'}."
    return Observation(Verdict.FAIL, Kind.INACCURATE, message)


def _beside_the_reference(seen: Observation, error: float, own_error: float, is_mutual: bool) -> Observation:
    """What both sides do, such as TF32 products or sums in a half type, is not what sets them apart."""
    if seen.kind is Kind.INACCURATE and not is_mutual and error <= _AS_FAR_AS_THE_REFERENCE * own_error:
        return Observation(Verdict.NOTE, Kind.LOOSE, f"{seen.message} The reference itself is as far from exact.")
    return seen


def _is_as_small_as_tf32(error: float, precision: Precision, segment: Segment) -> bool:
    least, most = _TF32_ERRORS
    return precision.compute == FLOAT32 and StepKind.PRODUCT in segment.kinds and least < error / TF32.eps < most
