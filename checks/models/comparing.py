"""The course of a comparison: layer by layer, then as compiled, and then with gradients switched off."""

import dataclasses
import math
from typing import Any

from checks.core.errors import first_line
from checks.core.formats import Format, formats_of, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import Crossing, Port, Side, by_rank
from checks.frameworks.watching import Run
from checks.judge import evidence
from checks.models import blame, bluntness, compiled, drowning, refolding
from checks.models.alignment import Alignment
from checks.models.closeness import both_mask, closeness, may_hold_a_mask
from checks.models.forcing import CandidateRun, Finding, faults_in
from checks.models.gathering import explaining
from checks.models.measured import Measured, precision_of
from checks.models.pair import Pair, Raised
from checks.program.origin import Origin


@dataclasses.dataclass
class Compared:
    order: int
    findings: list[Finding]
    alignment: Alignment
    whole: dict[str, float]  # each result's relative difference, from end to end
    compiled: list[Finding] = dataclasses.field(default_factory=list)  # of the code as it is run
    drowned: list[Finding] = dataclasses.field(default_factory=list)  # all zeros would have passed for these
    origin: Origin | None = None
    gaps: list[str] = dataclasses.field(default_factory=list)  # what was asked for, and did not run
    remarks: list[str] = dataclasses.field(default_factory=list)
    warning: str = ""  # if no layer could be aligned

    def note_failure(self, role: str, run: Run) -> None:
        if run.has_cleared_gradients:
            self.gaps.append(f"Gradients were not compared, since the {role} clears them. Leave them in `.grad`.")
        if run.failure:
            topic = "Second derivatives" if run.passes else "Gradients"
            remedy = f"pass order={run.passes} if that is meant"
            self.gaps.append(f"{topic} were not compared ({remedy}). The {role} raised {first_line(run.failure)}")


def outcome_of(pair: Pair, order: int) -> Compared:
    with pair.candidate.numbers.scope(), pair.reference.numbers.scope():
        return _with_and_without_gradients(pair, order)


def _with_and_without_gradients(pair: Pair, order: int) -> Compared:
    found, results = _at_order(pair, order)
    if order and not found.origin and _differs_without_gradients(pair, found, results):
        plain = _at_order(pair, 0)[0]
        if plain.origin:
            message = f"With gradients switched off: {plain.origin.message}"
            plain.origin = dataclasses.replace(plain.origin, message=message)
            return plain
    return found


def _at_order(pair: Pair, order: int) -> tuple[Compared, dict[Port, Any]]:
    """With the candidate's results, as it is run."""
    outline, own_results = pair.results_of(pair.reference, order)
    recording = pair.record(order, outline)
    alignment, whole = recording.alignment, _end_to_end(pair, recording, own_results)
    masks = _other_masks(pair, recording, own_results)
    del own_results
    findings, forced = pair.force(recording)
    found = Compared(order, [*_misshapen(alignment), *findings], alignment, whole)
    found.remarks += [*outline.remarks, *alignment.candidate.remarks]
    if _is_all_spoiled(pair, recording):
        found.gaps.append("The result has no finite number, so there is little to compare. `locate` finds out why.")
    found.note_failure("candidate", alignment.candidate)
    found.note_failure("reference", forced)
    if recording.seen:
        found.findings = explaining.explained(found.findings, recording)
        found.remarks += explaining.remarks(recording.seen)
    else:
        recording = _without_refolded_layers(pair, found, recording)
    found.findings += masks
    if not faults_in(found.findings):
        found.drowned = drowning.drowned(pair, recording, found.findings)
        if found.alignment.is_blunt and not pair.is_mutual:
            found.warning = bluntness.warning(pair, recording, found.findings)
    if faults := faults_in(found.findings):
        found.origin = blame.origin_in_a_layer(faults[0], pair, recording)
    elif alignment.candidate.visits.outermost_compiled():
        recording, found.compiled, fault, remarks = compiled.judge(pair, recording, outline)
        found.remarks += remarks
        found.origin = blame.origin_in_compiled_code(fault, pair) if fault else None
        if not fault:
            found.drowned += drowning.drowned(pair, recording, found.compiled)
        if not found.gaps:
            found.note_failure("compiled code", recording.alignment.candidate)
    return found, recording.results


def _end_to_end(pair: Pair, recording: CandidateRun, own_results: dict[Port, Any]) -> dict[str, float]:
    numbers, found = pair.reference.numbers, {}
    for other, own in own_results.items():
        if port := recording.alignment.ports.get(other):
            given = numbers.adopt(recording.arrays[Crossing(port)], own)
            is_equal = numbers.are_equal(given, own)
            found[port.name] = 0.0 if is_equal else closeness(numbers, precision_of([]), given, own).error
    return found


def _other_masks(pair: Pair, recording: CandidateRun, own_results: dict[Port, Any]) -> list[Finding]:
    """Between layers, any mask stands for any other. In the result, only one dtype's lowest number does."""
    numbers, found = pair.reference.numbers, []
    for other, own in own_results.items():
        port = recording.alignment.ports.get(other)
        if port is None or not is_floating(own) or not math.prod(own.shape) or not may_hold_a_mask(numbers, own):
            continue
        given = numbers.adopt(recording.arrays[Crossing(port)], own)
        precision, actual, due = precision_of(formats_of([given, own])), numbers.wide(given), numbers.wide(own)
        is_near = (actual == due) | (abs(actual - due) < precision.limit * precision.eps * abs(due))
        is_near |= numbers.not_finite(given) & (abs(due) >= Format.of(given.dtype).largest)
        is_near |= (actual == -Format.of(given.dtype).largest) & (due == -Format.of(own.dtype).largest)
        if (where := both_mask(numbers.xp, actual, due) & ~is_near).any():
            place = numbers.first(where)
            shown = tuple(evidence.number(numbers.on_the_host(x[place]), "float32") for x in (actual, due))
            seen = Observation(Verdict.FAIL, Kind.INACCURATE, "It holds another mask.", elements=math.prod(own.shape))
            measured = Measured(seen, math.inf, 0.0, tuple(own.shape), place, shown)
            found.append(Finding(Crossing(port), recording.alignment.candidate.visits.whole, measured))
    return found


def _is_all_spoiled(pair: Pair, recording: CandidateRun) -> bool:
    """One function may well give NaN on two devices, and then they agree."""
    numbers = pair.candidate.numbers
    results = [x for one, x in recording.arrays.items() if one.is_a_result]
    is_spoiled = [not numbers.is_finite(x) and bool(numbers.not_finite(x).all()) for x in results]
    return not pair.is_mutual and bool(results) and all(is_spoiled)


def _misshapen(alignment: Alignment) -> list[Finding]:
    """The results that both return under one name, in different forms."""
    whole, found = alignment.candidate.visits.whole, []
    theirs = alignment.reference.visits.whole.on(Side.OUTPUT)
    for port, like in whole.ports.items():
        other = theirs.get(port.name)
        if other and port not in alignment.ports.values():
            message = f"It is {like.dtype}{list(like.shape)}, where {other.dtype}{list(other.shape)} is due."
            seen = Observation(Verdict.FAIL, Kind.SHAPE if like.shape != other.shape else Kind.DTYPE, message)
            found.append(Finding(Crossing(port), whole, Measured(seen, math.inf, 0.0)))
    return found


def _without_refolded_layers(pair: Pair, found: Compared, recording: CandidateRun) -> CandidateRun:
    """If their callers then pass, that is what counts."""
    rescaled = refolding.with_a_folded_norm(found.findings, recording.alignment)
    visits = refolding.suspected(found.findings, recording.alignment, rescaled)
    if not visits:
        return recording
    other = dataclasses.replace(recording, alignment=recording.alignment.without(visits, rescaled, pair.weights))
    findings = [*_misshapen(other.alignment), *pair.force(other)[0]]
    callers = {other.alignment.aligned_around(visit) for visit in visits}
    if any(one.verdict is not Verdict.PASS for one in findings if one.visit in callers and not one.crossing.passes):
        return recording
    found.findings, found.alignment = findings, other.alignment
    paths = ", ".join(dict.fromkeys(visit.path for visit in visits))
    found.remarks.append(f"These differ from their namesakes, but the differences cancel in their callers: {paths}.")
    return other


def _differs_without_gradients(pair: Pair, found: Compared, results: dict[Port, Any]) -> bool:
    """Code often takes another path for inference."""
    try:
        plain = pair.results_of(pair.candidate, 0, found.alignment.candidate.visits.outermost_compiled())[1]
    except Raised as raised:
        if not found.alignment.candidate.is_a_training_step:
            found.remarks.append(f"It does not run with gradients switched off: {first_line(raised.error)}")
        return False
    ranks, shared = found.alignment.candidate.ranks, results.keys() & plain.keys()
    pairs = [
        both for port in shared for both in zip(by_rank(plain[port], ranks), by_rank(results[port], ranks), strict=True)
    ]
    return not all(a is b or pair.candidate.numbers.are_equal(a, b) for a, b in pairs)
