"""Judges the compiled parts of a candidate as they run, with nothing watching inside them.

A wrong one is taken apart, and its layers are compiled one by one, for as long as its fault still shows.
"""

import dataclasses
from collections.abc import Sequence

from checks.frameworks.layers import WHOLE, Key
from checks.frameworks.watching import Run
from checks.models.forcing import CandidateRun, Finding, faults_in
from checks.models.pair import Pair


def _record(pair: Pair, plain: CandidateRun, outline: Run, compiled: Sequence[Key]) -> CandidateRun:
    """Its layers are aligned as in the plain run, and work in the formats that were seen inside them there."""
    recording = pair.record(plain.order, outline, compiled)
    run = recording.alignment.candidate
    visits = {key: other for key, other in plain.alignment.visits.items() if key in run.visits.by_key}
    ports = {other: port for other, port in plain.alignment.ports.items() if port.visit in visits}
    alignment = dataclasses.replace(plain.alignment, candidate=run, visits=visits, ports=ports)
    return CandidateRun(recording.arrays, alignment, recording.formats | plain.formats, plain.order)


def _has_the_same_bits(pair: Pair, whole: CandidateRun, plain: CandidateRun) -> bool:
    results = [crossing for crossing in whole.arrays if crossing.port.visit == WHOLE]
    are_equal = pair.candidate.numbers.are_equal
    return all(one in plain.arrays and are_equal(whole.arrays[one], plain.arrays[one]) for one in results)


def _findings(pair: Pair, recording: CandidateRun, compiled: Sequence[Key]) -> list[Finding]:
    return [one for one in pair.force(recording)[0] if one.visit.key in compiled or one.verdict.is_fault]


def judge(pair: Pair, plain: CandidateRun, outline: Run) -> tuple[CandidateRun, list[Finding], Finding | None]:
    """The run of the whole, all that was found, and the narrowest fault. The `plain` run's arrays are let go."""
    visits = plain.alignment.candidate.visits
    compiled = visits.outermost_compiled()
    plain.arrays = {crossing: x for crossing, x in plain.arrays.items() if crossing.port.visit == WHOLE}
    whole = _record(pair, plain, outline, compiled)
    is_unchanged = _has_the_same_bits(pair, whole, plain)
    plain.arrays.clear()
    findings = [] if is_unchanged else _findings(pair, whole, compiled)
    faults = faults_in(findings)
    while faults and pair.candidate.can_compile_parts and visits.by_key[faults[0].visit.key].children:
        compiled = [part.key for part in visits.by_key[faults[0].visit.key].children]
        narrower = faults_in(_findings(pair, _record(pair, plain, outline, compiled), compiled))
        if not narrower or narrower[0].visit.key not in compiled:
            break
        faults, findings = narrower, findings + narrower
    return whole, findings, faults[0] if faults else None
