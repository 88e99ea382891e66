"""A wrong factor on the scores of a softmax, in a half type.

It raises some weights and lowers others, so the slope on the truth stays zero, and the rms stays near that of rounding.
But the error is then a multiple of what a small change of that factor does to the truth.
"""

import dataclasses
import functools
from typing import Any

from checks.core.case import Operands
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import Backend
from checks.judge import statistics
from checks.judge.judgement import Judgement
from checks.judge.marking import Settings, mark_with
from checks.judge.marks import Mark
from checks.judge.statistics import Sums
from checks.program.step import Tag
from checks.truth.draws import finite_part
from checks.truth.variants import LargerExponents

_STEP = 2.0**-20  # of the factor: small enough to be linear, and far above the rounding of float64
_GROUPS = 4  # each costs a run of the reference. Where it has more exponentials than this, several share one.


def _sums(
    backend: Backend, settings: Settings, actual: Any, truth: Any, moved: Any, operands: Operands, departures: Any
) -> Sums:
    """The statistics of one output, with the slope taken on the way from the `truth` to the `moved` one."""
    m = mark_with(backend, settings, actual, truth, True, operands, departures)
    assert m.drawn
    units, direction = m.drawn.units, finite_part(backend.xp, (moved - truth) / _STEP)
    usable = (m.having(Mark.PASS) | m.having(Mark.LOOSE)) & ~units.swamped
    usable &= backend.xp.isfinite(m.actual)
    scales = statistics.scales_of(
        backend.xp, settings[1], truth, departures, m.drawn.floor, usable, units.swamped, direction
    )
    return statistics.sums_of(backend.xp, settings[1], m.actual, truth, scales)


def suspects(found: Judgement) -> list[int]:
    """The values that are nearly as noisy as their draws. Most sound kernels have none, and are spared the cost."""
    expected = found.expected
    if expected.quantity is not Quantity.VALUE or found.verdict is Verdict.FAIL:
        return []
    if expected.elementwise or expected.is_assembled or Tag.EXPONENTIAL not in expected.survey.tags:
        return []
    noisy = [i for i, own in enumerate(found.summaries) if own.sums and statistics.is_noisy(own.sums)]
    return [i for i in noisy if expected.like[i].dtype.kind != "c"]


def tested(found: Judgement) -> Judgement:
    """With a pattern for each value whose error is such a multiple."""
    expected, summaries, backend = found.expected, list(found.summaries), found.expected.backend
    outputs = suspects(found)
    for group in range(_GROUPS if outputs else 0):
        variant = functools.partial(expected.as_variant, LargerExponents(1 + _STEP, group, _GROUPS))
        moved = expected.once(("larger exponents", group), variant)
        with backend.scope():
            if all(backend.xp.array_equal(*pair, equal_nan=True) for pair in zip(moved, expected.truth, strict=True)):
                break
        for i in outputs:
            arrays = found.actual[i], expected.truth[i], moved[i], expected.operands, expected.departures[i]
            sums = backend.run_and_fetch(_sums, (expected.computation.floor, expected.tolerances[i]), *arrays)
            if pattern := statistics.pattern_of_a_temperature(sums, expected.precision.eps):
                summaries[i] = dataclasses.replace(summaries[i], pattern=pattern)
    return dataclasses.replace(found, summaries=summaries)
