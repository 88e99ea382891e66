"""How far a function is off at some inputs, and how far the problem's own conditioning would let it be."""

from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import FLOAT16, FLOAT32, Format, coarsest
from checks.searches.subject import Subject
from checks.truth.exact import Known
from refops.toolkit import widen

# A stable formula is off by no more ULP than this, times one more than the condition number. Libraries promise up to
# 10 ULP for their special functions. A half type is computed in float32, and so is rounded only a few times.
_ROUNDINGS, _ROUNDINGS_IN_HALF = 16, 3
_ALL_LOST = 0.9  # a relative error from which on one input is as bad as another
_MOST_MOVED_SINGLY = 8  # numbers. An input with more is moved as a whole, in so many random directions.
_FLUSHED_ON_THE_WAY = 2**8  # smallest normal numbers: the terms of a small sum, or a term with a modest factor
_FLUSHED = 2  # smallest normal numbers: what a device that flushes subnormal ones loses of a result


class Errors(NamedTuple):
    """For each input. Where there is no truth to hold it to, `ulp` is NaN."""

    rows: np.ndarray
    ulp: np.ndarray  # infinite where the result is NaN or an infinity, and should not be
    relative: np.ndarray
    output: np.ndarray  # the worst, among those that are measured
    actual: np.ndarray  # of its worst element, as a complex number
    truth: np.ndarray
    element: np.ndarray  # that element's place in the flattened output
    roundings: np.ndarray  # ULP that need no explanation
    condition: np.ndarray  # NaN where it was not worked out
    is_unknown: np.ndarray  # no precision has settled the truth

    @property
    def unexplained(self) -> np.ndarray:
        """How many times further off it is than a stable formula can be."""
        return np.nan_to_num(self.ulp / (self.roundings * (1 + self.condition)), posinf=np.inf)

    @property
    def has_lost_all(self) -> np.ndarray:
        """Where it is unstable, and has no right digit."""
        return (self.unexplained > 1) & (self.relative >= _ALL_LOST)

    def take(self, chosen: Any) -> "Errors":
        """Some of its inputs, or a single one."""
        return Errors(*(x[chosen] for x in self))


def joined(parts: list[Errors]) -> Errors:
    return Errors(*map(np.concatenate, zip(*parts, strict=True)))


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def _gap(actual: np.ndarray, truth: Known) -> np.ndarray:
    """For each element. Zero where the truth is not finite."""
    nearest, rest = _flat(truth.nearest), _flat(truth.rest)
    gap = abs(_flat(widen(actual)) - nearest - rest)
    return np.where(np.isfinite(nearest), np.nan_to_num(gap, nan=np.inf, posinf=np.inf), 0)


def _size(truth: Known) -> np.ndarray:
    """An array's errors count against its largest number. NaN if it has no finite one."""
    sizes = abs(_flat(truth.nearest))
    return np.where(np.isfinite(sizes).any(1), np.where(np.isfinite(sizes), sizes, 0).max(1, initial=0), np.nan)


def measure(subject: Subject, rows: np.ndarray, rng: np.random.Generator, most_explained: int) -> Errors:
    """The condition number is worked out for up to `most_explained` of the inputs that need it."""
    truths, each = subject.truth(rows), np.arange(len(rows))
    endless = subject.never_ending(rows, truths)
    results = subject.results(np.where(endless[:, None], subject.space.example, rows))
    by_output = []
    for number, (actual, truth) in enumerate(zip(results, truths, strict=True)):
        format = coarsest([Format.of(actual.dtype), *(variable.format for variable in subject.space.variables)])
        assert format
        gaps, size, is_unknown = _gap(actual, truth), _size(truth), ~_flat(truth.is_known).all(1) | endless
        element, gap = gaps.argmax(1), gaps.max(1)
        gap[(size < format.tiny) & (gap <= _FLUSHED * format.tiny)] = 0
        size = np.where(is_unknown | ~(size < format.largest), np.nan, np.maximum(size, format.tiny))
        ulp = np.where(np.isnan(size), np.nan, gap / format.gap(np, size))
        ulp = np.where(np.isinf(ulp) & np.isfinite(gap), np.finfo(float).max, ulp)
        given, due = (_flat(widen(x))[each, element].astype(complex) for x in (actual, truth.nearest))
        usual = _ROUNDINGS_IN_HALF if format.eps > FLOAT32.eps else _ROUNDINGS
        output, roundings, condition = (np.full(len(rows), x) for x in (number, usual, np.nan))
        by_output.append(Errors(rows, ulp, gap / size, output, given, due, element, roundings, condition, is_unknown))
    suspects = _suspects(
        subject, np.fmax.reduce([own.ulp / own.roundings for own in by_output]), rows, rng, most_explained
    )
    if len(suspects):
        for own, condition in zip(by_output, conditions(subject, rows[suspects]), strict=True):
            own.condition[suspects] = condition
            own.is_unknown[suspects] |= np.isnan(condition) & ~np.isnan(own.ulp[suspects])
            own.ulp[own.is_unknown] = np.nan
            own.ulp[(own.unexplained > 1) & (abs(own.actual - own.truth) <= _flushing(subject))] = np.nan
    # An output that is unstable goes before one that is only further off.
    scores = [np.where(own.unexplained > 1, np.inf, np.nan_to_num(own.ulp, nan=-1)) for own in by_output]
    return joined(by_output).take(np.argmax(scores, 0) * len(rows) + each)


def ulp_alone(subject: Subject, row: np.ndarray) -> float:
    """The error at one input, in a call that holds no other."""
    return float(measure(subject, row[None], np.random.default_rng(0), 0).ulp[0])


def _flushing(subject: Subject) -> float:
    """The error that is no instability, since devices flush subnormal numbers on the way. None flushes float16."""
    tiny = max(variable.format.tiny for variable in subject.space.variables)
    return _FLUSHED_ON_THE_WAY * tiny if tiny < FLOAT16.tiny else 0.0


def _suspects(
    subject: Subject, excess: np.ndarray, rows: np.ndarray, rng: np.random.Generator, most: int
) -> np.ndarray:
    """Inputs whose errors need explaining. If there are too many: the worst, the least odd, and some by chance."""
    suspects = np.flatnonzero(excess > 1)
    if len(suspects) <= most or not most:
        return suspects[:most]
    finite = np.where(np.isfinite(excess), excess, 0)
    orders = [np.argsort(x[suspects])[: most // 8 + 1] for x in (-excess, -finite)]
    orders += [
        np.argsort(subject.space.oddness(rows[suspects]))[: most // 4],
        rng.permutation(len(suspects))[: most // 2],
    ]
    return suspects[np.unique(np.concatenate(orders))]


def conditions(subject: Subject, rows: np.ndarray) -> list[np.ndarray]:
    """For each output: how many times a relative move of the input by one rounding is magnified.

    A number moves by its own size, and the elements of an array by that of its largest one.
    """
    space, width = subject.space, rows.shape[1]
    eps = max(variable.format.eps for variable in space.variables)
    steps = eps * np.concatenate(
        [np.broadcast_to(abs(own).max(1, keepdims=True), own.shape) for own in space.split(rows)], 1
    )
    is_single = width <= _MOST_MOVED_SINGLY
    ways = np.eye(width) if is_single else np.random.default_rng(0).choice([-1, 1], (_MOST_MOVED_SINGLY, width))
    ways = np.concatenate([np.zeros((1, width)), ways, -ways])
    moves = steps[:, None] * ways
    points = rows[:, None] + moves
    # Float64 rounds a move of one rounding to a longer or a shorter one.
    lengths = np.nan_to_num(abs(points - rows[:, None]).max(2) / abs(moves).max(2), nan=1)[:, 1:, None]
    moved = subject.truth(points.reshape(-1, width))
    found = []
    for truth in moved:
        nearest, rest, is_known = (x.reshape(len(rows), len(ways), -1) for x in truth)
        changes = abs((nearest[:, 1:] - nearest[:, :1]) + (rest[:, 1:] - rest[:, :1])) / lengths
        # A move out of the domain says nothing, and one onto a pole says that anything can happen.
        changes = np.where(np.isfinite(nearest[:, :1]) & ~np.isnan(changes), changes, 0)
        changes = changes.reshape(len(rows), 2, -1, changes.shape[-1]).max(1)
        change = (changes.sum(1) if is_single else changes.max(1)).max(1)
        change[~is_known.all((1, 2))] = np.nan
        size = _size(Known(nearest[:, 0], rest[:, 0], is_known[:, 0]))
        found.append(change / np.maximum(size, min(variable.format.tiny for variable in space.variables)) / eps)
    return found
