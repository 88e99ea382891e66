"""Two results of one function against each other: from two devices, two modes or two compilers.

The rule table decides here too. The first result takes the place of the truth, and the units stay the truth's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.judge import assertions, rules
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected
from checks.truth.tolerance import Tolerance, Units

DIFFER = "The devices differ by more than rounding."
_HOW = {
    Mark.SUBGRADIENT: "The devices pick different subgradients.",
    Mark.CONVENTION: "The devices follow different conventions.",
}


def marks_between(first: np.ndarray, second: np.ndarray, tolerance: Tolerance, units: Units) -> np.ndarray:
    """Both are float64. A choice that they share may be far from the truth, and is rounded too."""
    if is_floating(first):
        size = np.where(np.isfinite(first), np.abs(first), 0)
        own = tolerance.units(np, size, 0.0, 0.0)
        units = Units(np.fmax(units.tight, own.tight), np.fmax(units.loose, own.loose), units.swamped)
    return rules.marks(np, tolerance, second, first, units)


def apart(a: Marked, b: Marked, expected: Expected, index: int) -> Marked:
    """One output. Two results within the tolerance of the truth agree, and so do two that miss it together."""
    worse = np.maximum(a.marks, b.marks)
    differ = (a.actual != b.actual) & ~(np.isnan(a.actual) & np.isnan(b.actual))
    marks = np.where(differ & (worse == Mark.SWAMPED), worse, np.int8(Mark.PASS))
    suspects = differ & (worse >= Mark.LEAK)
    if suspects.any():
        between = marks_between(a.actual, b.actual, expected.tolerances[index], expected.units(index))
        marks = np.where(suspects & (between >= Mark.INACCURATE), worse, marks)
    return Marked(b.actual, marks, b.allowed, np.where(marks >= Mark.LEAK, np.maximum(a.units, b.units), 0))


def between_devices(first: Judgement, second: Judgement, returned: Mapping[str, Sequence[Any]]) -> Observation | None:
    """Even a valid choice is a fault if two devices make different ones."""
    expected = first.expected
    with np.errstate(all="ignore"):
        pairs = enumerate(zip(first.marked, second.marked, strict=True))
        found = Judgement.of(expected, [apart(a, b, expected, index) for index, (a, b) in pairs])
    seen = found.observation(returned)
    if seen is None or not assertions.devices_differ([found.counts[Mark.LEAK :]]):
        return seen
    verdict = Verdict.NOTE if found.worst < Mark.CONVENTION else Verdict.FAIL
    seen = seen.but(verdict=verdict, kind=Kind.DEVICES, message=_HOW.get(found.worst, DIFFER), extreme=False)
    return seen.on_an_extreme_input() if expected.case.extreme else seen
