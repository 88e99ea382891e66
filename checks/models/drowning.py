"""Tells a result that drowns in rounding, and so was not judged, from one whose truth is zero.

Both pass though they are far from their truth, since an earlier layer's rounding turns a zero into noise. So the
reference keeps its own arrays here, and all its steps up to them are computed in float64.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from checks.core.formats import FLOAT64, Format
from checks.core.words import Verdict
from checks.frameworks.layers import WHOLE, Crossing, Side
from checks.frameworks.numbers import Numbers
from checks.models.forcing import CandidateRun, Finding, Unforced
from checks.models.measured import precision_of
from checks.models.pair import Pair
from checks.models.sample import Segment
from checks.program.program import Program
from checks.truth.draws import Rules
from checks.truth.rounding import InFloat64

_GROSS = 1 / 2  # of an array's norm. If a difference this large passes, all zeros would as well.
_ONLY_NOISE = 1e-6  # a truth below this share of what rounding makes of it is a zero


def _is_blunt(finding: Finding) -> bool:
    """Of a result, a buffer or a leaf's gradient."""
    is_far = finding.measured.error >= _GROSS and 0 < finding.measured.explained < 1 / _ONLY_NOISE
    return finding.crossing.port.visit == WHOLE and is_far and finding.verdict is not Verdict.FAIL


def _largest(numbers: Numbers, arrays: Iterable[Any]) -> float:
    """The size of their largest finite number."""
    return max((max(-least, most, 0) for least, most in map(numbers.extremes, arrays)), default=0)


def _gradients_of_parameters(recording: CandidateRun) -> dict[Crossing, Any]:
    names = {leaf.name for leaf in recording.alignment.candidate.leaves if leaf.is_parameter}
    at_leaves = {one: x for one, x in recording.arrays.items() if one.port.side is Side.LEAF}
    return {one: x for one, x in at_leaves.items() if one.port.name in names and not one.is_a_cotangent}


def _true_sizes(pair: Pair, arrays: Sequence[Unforced]) -> dict[int, float]:
    """By their positions. One walk serves them all."""
    segment = Segment(Program([one.source for one in arrays]), pair.reference.backend_beside(arrays[0].own))
    truths = segment.stream(InFloat64(segment.backend, Rules(precision_of(segment.program.formats), as_a_model=True)))
    return {i: _largest(segment.backend, [y.truth[arrays[i].place]]) for i, y in truths}


def drowned(pair: Pair, recording: CandidateRun, findings: Iterable[Finding]) -> list[Finding]:
    """Nothing finer could tell a float64 array from its noise, so that counts as a zero.

    So does a parameter's gradient below one rounding of the model's largest, as where a later norm undoes its effect.
    """
    blunt = list(filter(_is_blunt, findings))
    arrays = pair.forcing(recording).unforced(blunt) if blunt else []
    if not arrays:
        return []
    try:
        sizes = _true_sizes(pair, arrays)
    except Exception:  # they may not fit into memory, and then nothing has shown any of them to be zero
        return blunt
    gradients, found = _gradients_of_parameters(recording), []
    largest_gradient = _largest(pair.candidate.numbers, gradients.values())
    for i, one in enumerate(arrays):
        own = Format.of(one.given.dtype)
        format = precision_of([pair.declared, own, *recording.formats[one.finding.visit.key]]).compute
        noise = _largest(pair.reference.numbers, [one.given[one.place], one.own[one.place]])
        least = max(_ONLY_NOISE * noise, own.subnormal / 2)
        if one.finding.crossing in gradients:
            least = max(least, format.eps * largest_gradient)
        if format != FLOAT64 and sizes[i] > least:
            found.append(one.finding)
    return found
