"""Judges the compiled parts of a candidate.

First they run as they are, with nothing watching inside them, and are judged whole. Then they run with *taps*, which
hand out the arrays at their layers' ports, so that each layer is judged by itself. Both runs are needed: the rounding
of the whole hides a small fault, and taps change what the compiler fuses.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from checks.core.errors import first_line, is_out_of_memory
from checks.core.formats import is_floating
from checks.frameworks.layers import WHOLE, Key, Visit, Visits
from checks.frameworks.watching import Run
from checks.models.closeness import closeness
from checks.models.forcing import CandidateRun, Finding, faults_in
from checks.models.gathering import explaining
from checks.models.measured import precision_of
from checks.models.pair import Pair, Raised

_SAME_BITS = "As compiled, it gives the same bits as plain code."
_ONLY_WHOLE = "Compiled code was judged only whole, which may hide a small fault in one layer. With its layers tapped"
_OTHER_RESULT = 0.1  # relative difference. Taps that move a result this far have changed more than its rounding.


class Judged(NamedTuple):
    whole: CandidateRun  # the run without taps
    findings: list[Finding]
    fault: Finding | None  # the one in the smallest layer
    remarks: list[str]


def _record(pair: Pair, plain: CandidateRun, outline: Run, compiled: Sequence[Key], taps: bool = False) -> CandidateRun:
    """Its layers are aligned as in the plain run, and work in the formats that were seen inside them there."""
    recording = pair.record(plain.order, outline, compiled, taps)
    run = recording.alignment.candidate
    visits = {key: other for key, other in plain.alignment.visits.items() if key in run.visits.by_key}
    ports = {other: port for other, port in plain.alignment.ports.items() if port.visit in visits}
    alignment = dataclasses.replace(plain.alignment, candidate=run, visits=visits, ports=ports)
    return dataclasses.replace(
        recording, alignment=alignment, formats=recording.formats | plain.formats, is_tapped=taps
    )


def _has_the_same_bits(pair: Pair, whole: CandidateRun, plain: CandidateRun) -> bool:
    results = [crossing for crossing in whole.arrays if crossing.port.visit == WHOLE]
    are_equal = pair.candidate.numbers.are_equal
    return all(one in plain.arrays and are_equal(whole.arrays[one], plain.arrays[one]) for one in results)


def _has_another_result(pair: Pair, tapped: CandidateRun, whole: CandidateRun) -> bool:
    """A tap passes on a copy. That matters to a kernel which writes to its argument without being seen."""
    numbers, precision = pair.candidate.numbers, precision_of([])
    both = [(tapped.arrays[one], x) for one, x in whole.arrays.items() if one.is_a_result]
    differing = [(x, y) for x, y in both if is_floating(x) and not numbers.are_equal(x, y)]
    return any(closeness(numbers, precision, x, y).error > _OTHER_RESULT for x, y in differing)


def _findings(pair: Pair, recording: CandidateRun, compiled: Sequence[Key]) -> list[Finding]:
    """Those about the compiled parts, and any fault."""
    visits = recording.alignment.candidate.visits.by_key
    parts = [visits[key] for key in compiled if key in visits]
    paths = {visit.path for part in parts for visit in (part, *part.inside())}
    findings = pair.force(recording)[0]
    if recording.seen:
        findings = explaining.explained(findings, recording)
    return [one for one in findings if one.visit.path in paths or one.verdict.is_fault]


def _with_taps(
    pair: Pair, plain: CandidateRun, whole: CandidateRun, outline: Run, compiled: Sequence[Key]
) -> tuple[list[Finding], list[str]]:
    """What is found layer by layer, or else a remark on why that could not be done."""
    try:
        tapped = _record(pair, plain, outline, compiled, taps=True)
    except Exception as error:
        if not isinstance(error, Raised) and not is_out_of_memory(error):
            raise
        return [], [f"{_ONLY_WHOLE}, it raised {first_line(error.__cause__ or error)}"]
    run = tapped.alignment.candidate
    if run.failure and run.passes < whole.alignment.candidate.passes:
        return [], [f"{_ONLY_WHOLE}, its backward pass raised {first_line(run.failure)}"]
    findings = _findings(pair, tapped, compiled)
    if faults_in(findings) and _has_another_result(pair, tapped, whole):
        return [], [f"{_ONLY_WHOLE}, it gives another result."]
    return findings, []


def _is_among(visit: Visit, keys: Sequence[Key]) -> bool:
    """Any call of its layer counts, since one visit may stand for many that were gathered."""
    return any(path == visit.path for path, _ in keys)


def _parts_of(layer: Visit, visits: Visits) -> list[Key]:
    """The calls that the layer makes, in all of its own."""
    is_whole = layer.key == WHOLE
    calls = [one for key, one in visits.by_key.items() if one.path == layer.path and (key == WHOLE) == is_whole]
    return [part.key for call in calls for part in call.children if not part.is_gathered]


def _narrowed(pair: Pair, plain: CandidateRun, outline: Run, fault: Finding) -> tuple[Finding, list[Finding]]:
    """For a fault that taps do away with. The layers are compiled one by one, for as long as it still shows."""
    visits = plain.alignment.candidate.visits
    findings: list[Finding] = []
    while pair.candidate.can_compile_parts and (compiled := _parts_of(fault.visit, visits)):
        narrower = faults_in(_findings(pair, _record(pair, plain, outline, compiled), compiled))
        if not narrower or not _is_among(narrower[0].visit, compiled):
            break
        fault, findings = narrower[0], findings + narrower
    return fault, findings


def judge(pair: Pair, plain: CandidateRun, outline: Run) -> Judged:
    """The `plain` run's arrays are let go."""
    visits = plain.alignment.candidate.visits
    compiled = visits.outermost_compiled()
    plain.arrays = {crossing: x for crossing, x in plain.arrays.items() if crossing.port.visit == WHOLE}
    whole = _record(pair, plain, outline, compiled)
    is_unchanged = _has_the_same_bits(pair, whole, plain)
    plain.arrays.clear()
    if is_unchanged:
        return Judged(whole, [], None, [_SAME_BITS])
    as_it_runs = _findings(pair, whole, compiled)
    has_layers = any(visits.by_key[key].children for key in compiled)
    by_layer, remarks = _with_taps(pair, plain, whole, outline, compiled) if has_layers else ([], [])
    findings, fault = as_it_runs + by_layer, next(iter(faults_in(by_layer)), None)
    if faults_in(as_it_runs) and (fault is None or fault.visit.key == WHOLE or _is_among(fault.visit, compiled)):
        fault, narrower = _narrowed(pair, plain, outline, faults_in(as_it_runs)[0])
        findings += narrower
    return Judged(whole, findings, fault, remarks)
