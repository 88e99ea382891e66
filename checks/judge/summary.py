"""All that a verdict needs of one output, in a few numbers. Only these leave a device."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.backend import Backend
from checks.judge import statistics
from checks.judge.marks import Mark, Marked
from checks.judge.statistics import Gain, Pattern, Sums
from checks.truth.draws import finite_part
from checks.truth.noise import DRAWS
from checks.truth.tolerance import Tolerance

ONLY_NOISE = 1e-6  # a truth below this share of its tolerance is a zero, with the rounding of float64 on it
# Draws that only round differ by a small factor in their total error, once that is a sum over a few elements.
_ERRATIC, _FEWEST_FOR_ERRATIC = 32, 16
_LARGEST_UNITS = 1e12  # beyond these, float64 no longer tells which element is worst


class Tally(NamedTuple):
    """In the arrays of a backend, or in NumPy's once it has been fetched."""

    counts: Any  # for each mark
    units: Any  # the largest error, in loose units
    score: Any  # of the worst element: its mark, plus a fraction that grows with its error
    position: Any  # in the flattened output
    truth: Any  # there
    error: Any  # there
    has_signal: Any  # the truth is not all zeros
    has_power: Any  # all zeros would not have passed
    has_specials: Any  # a NaN or an infinity was held to the truth
    reach: Any  # the mean of |truth| over what an element may be off by; 0 where that is not known
    sums: Sums | None
    gain: Gain | None = None
    is_erratic: Any = False  # some draws jump, so a truth near zero says nothing of what a kernel gives


def tally(backend: Backend, tolerance: Tolerance, m: Marked, truth: Any) -> Tally:
    xp, marks = backend.xp, m.marks
    counts = backend.occurrences(marks, len(Mark))
    if not truth.size:
        return Tally(counts, 0.0, 0.0, 0, 0.0, 0.0, False, False, False, 0.0, None)
    position, score = _worst(xp, m, is_all_fine=xp is np and not counts[Mark.SWAMPED + 1 :].any())
    there, actual = truth.ravel()[position], m.actual.ravel()[position]
    found = Tally(counts, m.units.max(), score, position, there, 0.0, False, False, False, 0.0, None)
    if not is_floating(truth):
        signal = (marks != int(Mark.NOT_HELD)) & (truth != 0)
        return found._replace(has_signal=signal.any(), has_power=(signal & ~m.having(Mark.SWAMPED)).any())
    return _with_power(backend, tolerance, m, truth, found._replace(error=abs(actual - there)))


def _worst(xp: Any, m: Marked, is_all_fine: bool) -> tuple[Any, Any]:
    """The position of the worst element, and its score."""
    if is_all_fine:
        position = m.units.argmax()
        units = min(m.units.ravel()[position], _LARGEST_UNITS)
        return position, units / (1 + units)
    units = xp.minimum(m.units, _LARGEST_UNITS)
    scores = (xp.where(m.marks > int(Mark.SWAMPED), m.marks, 0) + units / (1 + units)).ravel()
    return scores.argmax(), scores.max()


def short_tally(backend: Backend, m: Marked, is_settled: Any, truth: Any) -> Tally:
    """Of an output that was marked without draws, in one pass. Unless all of it passes, it counts as inaccurate."""
    xp, is_held = backend.xp, m.marks != int(Mark.NOT_HELD)
    held, passes = is_held.sum(), is_settled & (m.marks <= int(Mark.NOT_HELD)).all()
    marks = xp.arange(len(Mark))
    counts = held * (marks == xp.where(passes, Mark.PASS, Mark.INACCURATE))
    counts += (truth.size - held) * (marks == int(Mark.NOT_HELD))
    has_signal = (is_held & xp.isfinite(truth) & (truth != 0)).any()
    has_specials = (is_held & ~xp.isfinite(truth)).any()
    return Tally(counts, m.units.max(initial=0), 0.0, 0, 0.0, 0.0, has_signal, has_signal, has_specials, 0.0, None)


def _with_power(backend: Backend, tolerance: Tolerance, m: Marked, truth: Any, found: Tally) -> Tally:
    xp, is_held = backend.xp, m.marks != int(Mark.NOT_HELD)
    finite = is_held & xp.isfinite(truth)
    found = found._replace(has_specials=(is_held & ~finite).any())
    if m.drawn is None:  # no element needed the wobble, so each is right to a few roundings
        has_signal = (finite & (truth != 0)).any()
        return found._replace(has_signal=has_signal, has_power=has_signal)
    size, error = xp.where(finite, abs(truth), 0), xp.where(finite, abs(m.actual - truth), 0)
    units, departures, floor, usual_scales = m.drawn
    tight = tolerance.limit * units.tight
    has_signal = (size > ONLY_NOISE * xp.where(xp.isfinite(tight), tight, 0)).any()
    is_close = (error <= tolerance.limit * tolerance.rounding(xp, size)).all()
    has_power = (~units.swamped & (size > tight)).any() | is_close & size.any()
    least = tolerance.format.eps * size if tolerance.format else 0  # an exact result is still rounded to its format
    reach = xp.where(size > xp.maximum(m.allowed, least), size / (m.allowed + error + least), 0)
    found = found._replace(has_signal=has_signal, has_power=has_power)
    if len(departures) and truth.size >= _FEWEST_FOR_ERRATIC and not (xp is np and has_signal):
        totals = finite_part(xp, abs(departures[:DRAWS])).reshape(DRAWS, -1).sum(1)
        found = found._replace(is_erratic=(totals.max() > _ERRATIC * totals.min()) & (totals.min() > 0))
    found = found._replace(reach=xp.where(xp.isfinite(reach), reach, 0).sum() / xp.maximum((reach > 0).sum(), 1))
    has_no_excuse = m.having(Mark.PASS) | m.having(Mark.LOOSE) | m.having(Mark.INACCURATE) | m.having(Mark.SWAMPED)
    swamped = units.swamped | m.having(Mark.SWAMPED)
    if statistics.has_a_gain(tolerance, truth):
        return found._replace(gain=statistics.gain_of(xp, m.actual, truth, departures, has_no_excuse & ~swamped))
    if not statistics.applies(tolerance, truth):
        return found
    usable = has_no_excuse & xp.isfinite(m.actual)
    if usual_scales and usable.all() and np.array_equal(swamped, units.swamped):
        scales = usual_scales()
    else:
        scales = statistics.scales_of(xp, tolerance, truth, departures, floor, usable, swamped)
    return found._replace(sums=statistics.sums_of(xp, tolerance, m.actual, truth, scales))


@dataclasses.dataclass(frozen=True)
class Summary:
    """A Tally on the host. Those of the slices of one output add up."""

    counts: np.ndarray
    units: float = 0.0
    score: float = 0.0
    place: tuple[int, ...] = ()
    truth: Any = 0.0
    error: float = 0.0
    has_signal: bool = False
    has_power: bool = False
    has_specials: bool = False
    reach: float = 0.0
    sums: Sums | None = None
    gain: Gain | None = None
    is_erratic: bool = False
    pattern: Pattern | None = None  # a fault that these sums do not show
    waiver: str = ""  # why it is no fault that it is inaccurate
    squares: tuple[float, ...] = (0.0, 0.0)  # Σ error², and the same of one final rounding, where that is measured

    @classmethod
    def of(cls, found: Tally, shape: tuple[int, ...]) -> "Summary":
        place = tuple(map(int, np.unravel_index(found.position, shape))) if math.prod(shape) else ()
        return cls(
            found.counts,
            units=float(found.units),
            score=float(found.score),
            place=place,
            truth=np.asarray(found.truth),
            error=float(found.error),
            has_signal=bool(found.has_signal),
            has_power=bool(found.has_power),
            has_specials=bool(found.has_specials),
            reach=float(found.reach),
            sums=found.sums,
            gain=found.gain,
            is_erratic=bool(found.is_erratic),
        )

    @classmethod
    def all_marked(cls, mark: Mark, count: int) -> "Summary":
        return cls(np.eye(len(Mark), dtype=int)[mark] * count)

    def __add__(self, other: "Summary") -> "Summary":
        sums = self.sums + other.sums if self.sums and other.sums else self.sums or other.sums
        return dataclasses.replace(
            self if self.score >= other.score and self.place else other,
            counts=self.counts + other.counts,
            units=max(self.units, other.units),
            has_signal=self.has_signal or other.has_signal,
            has_power=self.has_power or other.has_power,
            has_specials=self.has_specials or other.has_specials,
            is_erratic=self.is_erratic or other.is_erratic,
            reach=max(self.reach, other.reach),
            sums=sums,
            squares=tuple(a + b for a, b in zip(self.squares, other.squares, strict=True)),
            pattern=self.pattern or other.pattern,
            gain=self.gain + other.gain if self.gain and other.gain else self.gain or other.gain,
        )

    @property
    def units_there(self) -> float:
        """Of the worst element. One that has been excused may have more."""
        fraction = self.score % 1
        return fraction / (1 - fraction)

    def waived(self, why: str) -> "Summary":
        """With its inaccurate elements as loose ones, and without its statistics."""
        counts = self.counts.copy()
        counts[Mark.LOOSE], counts[Mark.INACCURATE] = max(counts[Mark.LOOSE] + counts[Mark.INACCURATE], 1), 0
        return dataclasses.replace(self, counts=counts, sums=None, gain=None, pattern=None, waiver=why)

    def accepted(self) -> "Summary":
        """With every element that is only too far off as one that passes."""
        counts, missing = self.counts.copy(), [Mark.LOOSE, Mark.INACCURATE]
        counts[Mark.PASS] += counts[missing].sum()
        counts[missing] = 0
        return dataclasses.replace(self, counts=counts, sums=None, gain=None, pattern=None, has_power=True)

    def at_the_place_of(self, part: "Summary") -> "Summary":
        """With the evidence of one of its parts."""
        return dataclasses.replace(self, score=part.score, place=part.place, truth=part.truth, error=part.error)

    def is_sharp(self, eps: float) -> bool:
        """Whether a finite number was held so closely that zero would have failed."""
        return self.has_power or self.sensitivity(eps) < 1

    def sensitivity(self, eps: float) -> float:
        """A uniform relative error this large would have failed. Infinite if none is known to."""
        by_element = 1 / self.reach if self.reach else math.inf
        return min(by_element, statistics.sensitivity(self.sums, eps)) if self.sums else by_element
