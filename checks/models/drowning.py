"""Tells a result that drowns in rounding, and so was not judged, from one whose truth is zero.

Both pass though they are far from their truth, since an earlier layer's rounding turns a zero into noise. So the
reference keeps its own arrays here, and all its steps up to them are computed in float64.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from checks.core.formats import Format
from checks.core.words import Verdict
from checks.frameworks.layers import WHOLE, Side
from checks.frameworks.numbers import Numbers
from checks.judge.excuses import ROUNDING_OF_FLOAT64
from checks.judge.summary import ONLY_NOISE
from checks.models.forcing import CandidateRun, Finding, Unforced
from checks.models.measured import precision_of
from checks.models.pair import Pair
from checks.models.sample import Segment
from checks.program.program import Program
from checks.truth.draws import Rules
from checks.truth.rounding import InFloat64

_GROSS = 1 / 2  # of an array's norm. If a difference this large passes, all zeros would as well.


def _is_blunt(finding: Finding) -> bool:
    """Of a result, a buffer or a leaf's gradient."""
    is_far = finding.measured.error >= _GROSS and 0 < finding.measured.explained < 1 / ONLY_NOISE
    return finding.crossing.port.visit == WHOLE and is_far and finding.verdict is not Verdict.FAIL


def _largest(numbers: Numbers, arrays: Iterable[Any]) -> float:
    """The size of their largest finite number."""
    return max((max(-least, most, 0) for least, most in map(numbers.extremes, arrays)), default=0)


def _true_sizes(pair: Pair, arrays: Sequence[Unforced]) -> dict[int, float]:
    """By their positions. One walk serves them all."""
    segment = Segment(Program([one.source for one in arrays]), pair.reference.backend_beside(arrays[0].own))
    truths = segment.stream(InFloat64(segment.backend, Rules(precision_of(segment.program.formats), as_a_model=True)))
    return {i: _largest(segment.backend, [y.truth[arrays[i].place]]) for i, y in truths}


def _least_signal(pair: Pair, recording: CandidateRun, one: Unforced) -> float:
    """A truth up to this size is a zero.

    Float64 leaves its own rounding in a zero, which is measured by the largest array of the same kind. A parameter's
    gradient is also zero below one rounding of the model's largest, as where a later norm undoes its effect.
    """
    crossing, own, numbers = one.finding.crossing, Format.of(one.given.dtype), pair.candidate.numbers
    noise = _largest(pair.reference.numbers, [one.given[one.place], one.own[one.place]])
    kind = WHOLE, crossing.port.side, crossing.passes
    alike = {
        other: x for other, x in recording.arrays.items() if (other.port.visit, other.port.side, other.passes) == kind
    }
    least = max(ONLY_NOISE * noise, own.subnormal / 2, ROUNDING_OF_FLOAT64 * _largest(numbers, alike.values()))
    parameters = {leaf.name for leaf in recording.alignment.candidate.leaves if leaf.is_parameter}
    if crossing.port.side is not Side.LEAF or crossing.port.name not in parameters:
        return least
    eps = precision_of([pair.declared, own, *recording.formats[one.finding.visit.key]]).compute.eps
    return max(least, eps * _largest(numbers, [x for other, x in alike.items() if other.port.name in parameters]))


def drowned(pair: Pair, recording: CandidateRun, findings: Iterable[Finding]) -> list[Finding]:
    """The blunt ones, unless their truth is shown to be zero."""
    blunt = list(filter(_is_blunt, findings))
    if not blunt:
        return []
    arrays = pair.forcing(recording).unforced(blunt, recording.alignment.candidate.passes)
    try:
        sizes = _true_sizes(pair, arrays)
    except Exception:  # they may not fit into memory
        return blunt
    zeros = [one.finding for i, one in enumerate(arrays) if sizes[i] <= _least_signal(pair, recording, one)]
    return [one for one in blunt if one not in zeros]
