"""A wrong factor on the scores of a softmax, in a half type.

It raises some weights and lowers others, so the slope on the truth stays zero, and the rms stays near that of rounding.
But the error is then a multiple of what a small change of that factor does to the truth.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.judge import statistics
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.marks import Mark
from checks.program.step import Tag
from checks.truth.draws import finite_part
from checks.truth.expected import MOST_FETCHED, Expected
from checks.truth.variants import with_larger_exponents

_STEP = 2.0**-20  # of the factor: small enough to be linear, and far above the rounding of float64
_GROUPS = 4  # each costs a run of the reference. Where it has more exponentials than this, several share one.


def _directions(expected: Expected) -> Iterator[list[Any]]:
    """For each group of exponentials, the derivative of every output by a factor on their arguments."""
    for group in range(_GROUPS):
        factors = itertools.cycle([1 + _STEP * (i == group) for i in range(_GROUPS)])
        pairs = zip(expected.as_variant(with_larger_exponents, factors), expected.truth, strict=True)
        found = [finite_part(HOST.xp, (other * 1.0 - truth) / _STEP) for other, truth in pairs]
        if not any(direction.any() for direction in found):
            return
        yield found


def tested(found: Judgement) -> Judgement:
    """Only a value that is nearly as noisy as its draws is looked into, which spares most sound kernels the cost."""
    expected, summaries = found.expected, list(found.summaries)
    suspects = [i for i, own in enumerate(summaries) if own.sums and statistics.is_noisy(own.sums)]
    if not suspects or expected.quantity is not Quantity.VALUE or found.verdict is Verdict.FAIL:
        return found
    if expected.elementwise or expected.is_assembled or expected.largest > MOST_FETCHED:
        return found
    if Tag.EXPONENTIAL not in expected.survey.tags:
        return found
    with HOST.scope():
        own = expected if expected.backend is HOST else expected.on_the_host()
        marked = {i: mark(HOST.put(found.actual[i]), own, i) for i in suspects if own.truth[i].dtype.kind == "f"}
        for directions, (i, m) in itertools.product(_directions(own), marked.items()):
            if m.drawn:
                units, departures, floor = m.drawn
                usable = (m.having(Mark.PASS) | m.having(Mark.LOOSE)) & ~units.swamped
                arrays = m.actual, own.truth[i], departures, floor, usable, units.swamped, directions[i]
                sums = statistics.sums_of(HOST.xp, own.tolerances[i], *arrays)
                if pattern := statistics.pattern_of_a_temperature(sums, own.precision.eps):
                    summaries[i] = dataclasses.replace(summaries[i], pattern=pattern)
    return dataclasses.replace(found, summaries=summaries)
