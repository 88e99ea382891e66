"""Marks each element of a result against the truth."""

import dataclasses
import functools

import numpy as np

from checks.dtypes import SINGLE_EPS, is_floating, limits, narrow
from checks.judge.marks import Mark
from checks.truth.expected import Expected
from refops._oracle import widen


@dataclasses.dataclass
class Marked:
    actual: np.ndarray
    marks: np.ndarray
    tolerance: np.ndarray  # the loose one, or a lower bound for it if that settles every element
    units: np.ndarray

    @property
    def failing(self) -> np.ndarray:
        return self.marks >= Mark.INACCURATE

    def remark(self, where: np.ndarray | bool, mark: Mark) -> None:
        self.marks = np.where(where, np.int8(mark), self.marks)


def _row_mean(unit: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(unit), unit, 0)
    return finite.mean(-1, keepdims=True) if unit.ndim and unit.size else finite


def mark(actual: np.ndarray, expected: Expected, index: int, held: np.ndarray | bool = True) -> Marked:
    actual, truth = widen(actual), expected.truth[index]
    none = np.zeros(truth.shape)
    if not is_floating(truth):
        return Marked(actual, np.where(actual == truth, Mark.PASS, Mark.INACCURATE).astype("int8"), none, none)
    dtype, limit = expected.dtypes[index], expected.accuracy.limit
    _, tiny, largest = limits(dtype)
    rounded = widen(narrow(truth, dtype))
    error = np.abs(actual - truth)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(truth))
    if truth.dtype.kind == "c":  # there is one complex infinity
        same |= ~np.isfinite(actual) & np.isinf(rounded)
    tight = loose = none if expected.exact[index] else expected.rounding(index)
    swamped = np.zeros(truth.shape, bool)
    settled = same | (error <= limit * tight) & np.isfinite(error)
    if not expected.exact[index] and not (settled | ~np.asarray(held)).all():
        tight, loose, swamped = _units(expected, index)
    # A result at the very end of the range may be rounded either way.
    brink = (
        np.isinf(actual) & (np.sign(actual.real) == np.sign(truth.real)) & (np.abs(truth) + limit * tight >= largest)
    )
    finite = np.isfinite(actual) & np.isfinite(truth)
    rules = [
        (~np.asarray(held), Mark.NOT_HELD),
        (same & (truth == 0) & _signs_differ(actual, truth) & (expected.quantity == "value"), Mark.ZERO_SIGN),
        (settled, Mark.PASS),
        (np.isnan(truth), Mark.NAN_DROPPED),
        (np.isnan(actual), Mark.NAN),
        (swamped & (brink | finite & ~(error > limit * loose)), Mark.SWAMPED),
        (brink & np.isfinite(truth) | finite & (error <= limit * tight), Mark.PASS),
        (~finite, Mark.INFINITY),
        ((np.abs(truth) < 2 * tiny) & (actual == 0) | (error <= _flushed(expected, tiny)), Mark.FLUSHED),
        (error <= limit * loose, Mark.LOOSE),
        (np.isinf(rounded), Mark.INFINITY),
    ]
    marks = np.select([where for where, _ in rules], [np.int8(m) for _, m in rules], np.int8(Mark.INACCURATE))
    if expected.positions and not expected.elementwise and (marks == Mark.INACCURATE).any():
        scale = min(SINGLE_EPS / expected.accuracy.eps, 1)  # such sums are taken in float32 at least
        marks[_at_pivots(marks == Mark.INACCURATE, error, tight * scale)] = Mark.LOOSE
    measured = finite & ~same & (loose > 0) & (marks != Mark.NOT_HELD) & (marks != Mark.SWAMPED)
    return Marked(actual, marks, limit * loose, np.where(measured, error / loose, 0))


def _at_pivots(wrong: np.ndarray, error: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Autodiff through a shift or scale, as in x - max(x), adds a row's rounding to one element's gradient."""
    error, unit = np.where(wrong, error, 0), np.where(np.isfinite(unit), unit, 0)
    excused = np.zeros(wrong.shape, bool)
    for axis in (None, *range(wrong.ndim)):
        count, total, allowed = (x.sum(axis, keepdims=True) for x in (wrong, error, unit))
        excused |= (count <= 2 + wrong.size // count.size // 128) & (total <= allowed)
    return wrong & excused


def _flushed(expected: Expected, tiny: float) -> float:
    """The error that flushing an intermediate can cause, after two more factors of 1e4. No device flushes float16."""
    return 0 if tiny > 1e-30 else tiny * (2 if expected.elementwise else 1e8)


def _signs_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.signbit(a.real) != np.signbit(b.real)


@functools.lru_cache(maxsize=8)
def _units(expected: Expected, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tight unit, the loose unit, and where the tolerance is as large as the result."""
    size, wobble = np.abs(expected.truth[index]), expected.wobble[index]
    tight = expected.rounding(index) + wobble
    defined = np.isfinite(size)
    typical = np.maximum(size if expected.elementwise else size.max(where=defined, initial=0), 1)
    swamped = defined & ~(expected.accuracy.limit * tight <= typical / 2)
    loose = tight + expected.floor(index)
    if not expected.elementwise:
        loose = loose + _row_mean(tight)
        # Where rounding is no longer a small disturbance, eight draws can miss a jump that other elements show.
        loose = loose + wobble.max(where=swamped & np.isfinite(wobble), initial=0)
    return tight, loose, swamped
