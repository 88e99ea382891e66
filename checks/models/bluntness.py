"""How blunt a comparison is in which no layer could be aligned."""

import contextlib

from checks.core.formats import is_floating
from checks.judge.statistics import amount
from checks.models.closeness import least_seen
from checks.models.forcing import CandidateRun, Finding
from checks.models.measured import Suspect, precision_of
from checks.models.pair import Pair
from checks.models.sample import Segment
from checks.models.segments import SegmentJudge
from checks.program.program import Program

_OPENING = "No layer could be aligned, so the two were compared only from end to end, where all their rounding adds up."


def _least_seen(pair: Pair, recording: CandidateRun, results: list[Finding]) -> float:
    """In the result that hides most."""
    arrays = [one for one in pair.forcing(recording).unforced(results, passes=0) if is_floating(one.own)]
    segment = Segment(Program([one.source for one in arrays]), pair.reference.backend_beside(arrays[0].own))
    precision = precision_of([pair.declared, *recording.formats[results[0].visit.key], *segment.program.formats])
    near = SegmentJudge(segment, precision).closeness([Suspect(one.given) for one in arrays], with_a_draw=True)
    return max(least_seen(one, precision) for one in near)


def warning(pair: Pair, recording: CandidateRun, findings: list[Finding]) -> str:
    """For a comparison that has found no fault."""
    results = [one for one in findings if one.crossing.is_a_result and one.measured.error]
    if not results:
        return f"{_OPENING} Their results are equal, so that hides nothing in them."
    with contextlib.suppress(Exception):  # its steps may have no float64 form, or not fit into memory
        size = amount(_least_seen(pair, recording, results))
        return f"{_OPENING} The smallest fault that would have been seen moves the result by about {size}."
    return f"{_OPENING} How large a fault that hides could not be measured."
