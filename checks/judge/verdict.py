"""The verdict rules: which elements are held to the truth, what is excused, and what the marks add up to."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases.case import families_of
from checks.dtypes import is_floating, limits, narrow
from checks.judge import assertions, kinks
from checks.judge.compare import Marked, mark
from checks.judge.marks import MESSAGES, Mark
from checks.result import EXTREME
from checks.truth.expected import Expected
from checks.truth.reference import Reference


@dataclasses.dataclass
class Judgement:
    verdict: str
    kind: str = ""
    message: str = ""
    marked: Sequence[Marked] = ()
    worst: Mark = Mark.PASS
    at_kink: bool = False

    def count(self, *marks: Mark) -> int:
        return sum(int(np.count_nonzero(m.marks == one)) for m in self.marked for one in marks)


def broken(kind: str, message: str, extreme: bool = False, verdict: str = "fail") -> Judgement:
    return Judgement("note", kind, f"{EXTREME}: {message}") if extreme else Judgement(verdict, kind, message)


def judge(actual: Sequence[np.ndarray], expected: Expected, value: Expected, absent: Sequence[int] = ()) -> Judgement:
    """`value`, the expected value of the case, decides where derivatives are held. `absent` outputs are not."""
    if problem := assertions.wrong_shape(actual, expected.truth):
        return broken("shape", problem)
    allowed = [
        [dtype] if expected.positions else allowed_dtypes(dtype, expected.case.arrays, expected.reference)
        for dtype in expected.dtypes
    ]
    if problem := assertions.wrong_dtype(actual, allowed):
        return broken("dtype", problem)
    with np.errstate(all="ignore"):
        held = _held(expected, value)
        marked = [mark(x, expected, i, i not in absent and held[i]) for i, x in enumerate(actual)]
        at_kink = any(m.failing.any() for m in marked) and _excuse(marked, expected, value)
    worst = Mark(max((int(m.marks.max(initial=0)) for m in marked), default=0))
    judgement = Judgement(worst.verdict, "", "", marked, worst, at_kink)
    if worst <= Mark.SWAMPED and any(m.marks.size for m in marked) and not judgement.count(Mark.PASS):
        judgement.verdict = "note" if worst == Mark.SWAMPED else ""  # with no truth at all there is no check
    if judgement.verdict not in ("pass", ""):
        judgement.kind, judgement.message = worst.name.lower(), _message(judgement, expected)
    if judgement.verdict == "fail" and expected.case.extreme:
        judgement.verdict, judgement.message = "note", f"{EXTREME}: {judgement.message}"
    return judgement


def allowed_dtypes(due: np.dtype, arrays: Sequence[Any], reference: Reference) -> list[np.dtype]:
    """With arguments of mixed dtypes, libraries return either the promoted dtype or an argument's."""
    given = {x.dtype for x in arrays if is_floating(x)}
    return [due, *given] if len(given) > 1 and reference.op else [due]


def _message(judgement: Judgement, expected: Expected) -> str:
    op, units = expected.reference.op, max(float(m.units.max(initial=0)) for m in judgement.marked)
    if judgement.worst == Mark.CONVENTION and op and op._declared.convention:
        return f"{MESSAGES[Mark.CONVENTION]} {op._declared.convention.text}."
    if judgement.worst == Mark.INACCURATE and units > expected.accuracy.limit:
        return f"Off by {units:.3g} units, where rounding explains {expected.accuracy.limit:g}."
    return MESSAGES[judgement.worst]


def _held(expected: Expected, value: Expected) -> list[np.ndarray | bool]:
    """Derivatives are not held where the value is not finite, or depends on a non-finite input that is no mask."""
    if expected.quantity == "value":
        return [True] * len(expected.truth)
    op = expected.reference.op
    masks = op._declared.inputs.maskable if op else "masked" in families_of(expected.case.name)
    bad = [~np.isfinite(x) & ~(masks & (x == -np.inf)) for x in expected.arrays if is_floating(x)]
    outputs = [
        ~np.isfinite(narrow(y, dtype)) for y, dtype in zip(value.truth, value.dtypes, strict=True) if is_floating(y)
    ]
    if expected.elementwise:
        defined = ~np.any(np.broadcast_arrays(*bad, *outputs), 0)
    elif expected.quantity == "jvp":
        return [
            ~out & ~np.isnan(y) & (not any(x.any() for x in bad))
            for out, y in zip(outputs, expected.truth, strict=True)
        ]
    else:
        # A value that is infinite only because it is masked does no harm if its cotangent is zero.
        reached = [out & (g != 0) for out, g in zip(outputs, expected.cotangents, strict=True)]
        defined = not any(x.any() for x in (*bad, *reached))
        if any(out.any() for out in outputs):
            return [
                defined & ~np.isnan(y) & np.isfinite(expected.arrays[i])
                for i, y in zip(expected.positions, expected.truth, strict=True)
            ]
    return [defined & ~np.isnan(y) for y in expected.truth]


def _open_by_convention(actual: np.ndarray, value: Expected) -> np.ndarray:
    op = value.reference.op
    if not op or not op._declared.convention:
        return np.zeros(actual.shape, bool)
    return np.asarray(op._declared.convention.accepts(actual, *value.arrays, **value.reference.settings))


def _as_if_flushed(actual: np.ndarray, expected: Expected) -> np.ndarray | bool:
    """Where the result is what zero would give in place of a subnormal argument."""
    pairs = list(zip(expected.arrays, expected.case.arrays, strict=True))
    small = [(x != 0) & (np.abs(x) < limits(given.dtype)[1]) if is_floating(x) else np.False_ for x, given in pairs]
    if not expected.elementwise or not any(x.any() for x in small):
        return False
    flushed = expected.at(
        [np.where(where, 0 * x, x).astype(x.dtype) for (x, _), where in zip(pairs, small, strict=True)]
    )[0]
    return np.isclose(actual, flushed, expected.accuracy.limit * expected.accuracy.eps, 0, equal_nan=True)


def _has_masks(expected: Expected) -> bool:
    reference = expected.reference
    if reference.op is None:
        return bool({"select_n", "gather"} & reference.primitives(expected.arrays))
    masked = any(x.dtype == bool for x in expected.arrays) and not expected.elementwise
    return masked or bool(reference.settings.get("causal")) or "ignore_index" in reference.settings


def _excuse(marked: Sequence[Marked], expected: Expected, value: Expected) -> bool:
    """Turn into notes the misses that are no faults. Returns whether a miss lies at a kink."""
    if expected.quantity == "value":
        leaks = any(np.isnan(x).any() for x in expected.arrays if is_floating(x)) and _has_masks(expected)
        for m in marked:
            m.remark(m.failing & _as_if_flushed(m.actual, expected), Mark.FLUSHED)
            m.remark(m.failing & _open_by_convention(m.actual, value), Mark.CONVENTION)
            m.remark((m.marks == Mark.NAN) & leaks, Mark.LEAK)
        return False
    # Where the value is a matter of convention, so is its derivative.
    unsettled = _open_by_convention(np.nan_to_num(value.truth[0]), value)
    for m, truth, dtype in zip(marked, expected.truth, expected.dtypes, strict=True):
        # This near the end of the range, it matters whether the cotangent (up to 1.5) is applied first or last.
        sizes = [truth, *([value.truth[0], *expected.arrays] if expected.elementwise else [])]
        _, tiny, largest = limits(dtype)
        ends = [np.abs(x) > largest / 4 for x in sizes] + [(x != 0) & (np.abs(x) < 2 * tiny) for x in sizes[2:]]
        m.remark(m.failing & np.any(ends, 0), Mark.STEEP)
        if is_floating(value.truth[0]):
            m.remark(m.failing & (unsettled if expected.elementwise else unsettled.any()), Mark.CONVENTION)
    if expected.quantity == "grad2" and any(m.failing.any() for m in marked):
        first = Expected(expected.reference, expected.case, "grad", expected.precision)
        no_derivative = kinks.rough(first)
        for m in marked:
            m.remark(m.failing & no_derivative, Mark.NOT_HELD)
    return any(m.failing.any() for m in marked) and kinks.review(marked, expected)


def compare_devices(first: Judgement, second: Judgement, expected: Expected) -> Judgement | None:
    """Two results that are each acceptable may still disagree. None if they cannot be compared."""
    if not first.marked or not second.marked or not {first.verdict, second.verdict} <= {"pass", "note"}:
        return None
    marked, distances = [], []
    for a, b in zip(first.marked, second.marked, strict=True):
        worse = np.maximum(a.marks, b.marks)
        # Two results within the tolerance of the truth are within twice that of each other; only choices can part.
        chosen = (worse >= Mark.LEAK) & (a.actual != b.actual) & ~(np.isnan(a.actual) & np.isnan(b.actual))
        with np.errstate(all="ignore"):
            size = np.where(chosen & np.isfinite(a.actual), np.abs(a.actual), 0)  # a shared choice is rounded too
            rounding = (
                expected.accuracy.limit
                * expected.accuracy.eps
                * (size if expected.elementwise else size.max(initial=0))
            )
            gap = np.abs(a.actual - b.actual) / (
                2 * (np.maximum(a.tolerance, b.tolerance) + rounding * is_floating(a.actual))
            )
        distances.append(np.where(chosen, np.nan_to_num(gap, nan=np.inf), 0))
        marked.append(dataclasses.replace(b, marks=np.where(distances[-1] > 1, worse, 0), units=np.zeros(worse.shape)))
    if not assertions.devices_differ(distances):
        return Judgement("pass", marked=marked)
    worst = Mark(max(int(m.marks.max(initial=0)) for m in marked))
    what = {Mark.SUBGRADIENT: "pick different subgradients", Mark.CONVENTION: "follow different conventions"}
    judgement = broken("devices", f"The devices {what.get(worst, 'differ')}.", expected.case.extreme)
    if worst < Mark.CONVENTION:
        judgement.verdict = "note"
    return dataclasses.replace(judgement, marked=marked, worst=worst)
