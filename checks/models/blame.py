"""From the first array that is wrong to the step that made it so, and to a cause if there is evidence for one."""

import dataclasses
import math
from collections.abc import Callable

from checks.core.errors import UsageError
from checks.core.words import Kind
from checks.frameworks.layers import Side, Visit, is_within
from checks.models.alignment import Alignment
from checks.models.divergence import Made, Steps, first_without_counterpart
from checks.models.forcing import CandidateRun, Finding
from checks.models.pair import Pair
from checks.models.parameters import Weights, cause_in
from checks.program.origin import Origin, origin_in
from checks.program.step import Step

_OF_A_NAN = (Kind.NAN, Kind.NAN_DROPPED, Kind.INFINITY)
_DROPOUT_RATES = ("p", "rate")  # as PyTorch and Flax call them. They have no effect outside training.
_LOOSEST = 0.02  # relative difference between two arrays that still counts as none, beside a gross fault
_SAME = 1e-5  # and between an array and its copy, whose norms are added up in another order


def describe(finding: Finding) -> str:
    """The array, as the layer that made it sees it."""
    crossing, port = finding.crossing, finding.crossing.port
    layer, side = port.visit[0] or "the model", port.side.name.lower()
    what = side if port.name in ("", side) else f"{side} {port.name}"
    if port.side is Side.LEAF:
        array = str(finding.part)
    elif port.side is Side.BUFFER:
        array = f"the buffer {port.name}"
    elif (port.side is Side.OUTPUT) != crossing.runs_backward:
        array = f"its {what}"
    else:
        array = f"the {what} of {layer}"
    if not crossing.passes:
        return array
    return f"the gradient of {array}" if crossing.order == 1 else f"a second derivative at {array}"


def message_of(finding: Finding, labels: tuple[str, str] = ("here", "in the reference")) -> str:
    """`labels` say whose the wrong number is, and whose the right one."""
    measured, array = finding.measured, describe(finding)
    sentences = [f"{array[0].upper()}{array[1:]}: {measured.seen.message}", *measured.seen.evidence]
    if measured.numbers and measured.seen.verdict.is_fault:
        where = f"At {list(measured.place)} it" if measured.place else "It"
        sentences.append(f"{where} gives {measured.numbers[0]} {labels[0]} and {measured.numbers[1]} {labels[1]}.")
    return " ".join(sentences)


def settings_that_differ(visit: Visit, alignment: Alignment) -> str:
    """Of two layers of one class."""
    other = alignment.partner_of(visit)
    for name, value in visit.settings.items():
        if other.kind == visit.kind and name not in _DROPOUT_RATES and other.settings.get(name, value) != value:
            return f"its {name} is {value:g}, and the reference's is {other.settings[name]:g}"
    return ""


def _tie(finding: Finding, alignment: Alignment, weights: Weights) -> str:
    """A parameter that serves two layers has the gradients of both. The other side then has a copy left over."""
    if finding.part is None or finding.part.is_of_a_stack:  # a fused layer may leave such copies too
        return ""
    candidate, reference, name = alignment.candidate, alignment.reference, finding.part.name
    paired = {part.name: other.name for other, parts in alignment.parts.items() for part in parts}
    own = next(leaf for leaf in candidate.leaves if leaf.name == name)
    partner = next(leaf for leaf in reference.leaves if leaf.name == paired[name])
    for leaf in candidate.leaves:
        if leaf.name not in paired and leaf.value.ndim > 1 and weights.layout(leaf, partner):
            return f"only the reference ties it to {leaf.name}"
    for leaf in reference.leaves:
        if leaf.name not in paired.values() and leaf.value.ndim > 1 and weights.layout(own, leaf):
            return f"the reference does not tie it to {leaf.name}"
    return ""


def _cause(finding: Finding, alignment: Alignment, weights: Weights, made: Made | None) -> str:
    visit, seen = finding.visit, finding.measured.seen
    if seen.kind in _OF_A_NAN and made and made.is_given_nan and not made.nans:
        return "it drops a NaN, as an fmax-style maximum does"
    if seen.cause:
        return seen.cause
    is_modal = any(word in visit.kind for word in ("Dropout", "BatchNorm"))
    if is_modal and visit.is_training != alignment.partner_of(visit).is_training:
        return "only one of the two is in training mode"
    if tie := _tie(finding, alignment, weights):
        return tie
    paths = visit.path, alignment.visits[visit.key][0]
    ours, theirs = (
        [leaf for leaf in run.leaves if leaf.is_parameter and leaf.module == path]
        for run, path in zip((alignment.candidate, alignment.reference), paths, strict=True)
    )
    return settings_that_differ(visit, alignment) or cause_in(ours, theirs, weights)


def _in_its_own_code(path: str, others: set[str], backward: bool) -> Callable[[Step], bool]:
    """`others` are the paths of all aligned layers."""
    inner = [other for other in others if other != path and is_within(other, path)]

    def is_wanted(step: Step) -> bool:
        is_inside = is_within(step.place.module, path) and not any(
            is_within(step.place.module, other) for other in inner
        )
        return is_inside and (backward or not step.place.backward)

    return is_wanted


def origin_in_compiled_code(finding: Finding, pair: Pair) -> Origin:
    visit = finding.visit
    message = f"{message_of(finding, pair.labels)} It shows only when this is compiled."
    return origin_in("fusion", [], bool(finding.crossing.passes), message, visit.definition, visit.path)


def origin_in_a_layer(finding: Finding, pair: Pair, recording: CandidateRun) -> Origin:
    visit, backward = finding.visit, bool(finding.crossing.passes)
    made, message = _first_wrong_step(finding, pair, recording), message_of(finding, pair.labels)
    if cause := _cause(finding, recording.alignment, pair.weights, made):
        message += f" Likely cause: {cause}."
    if made is None or made.origin is None:
        return origin_in(visit.kind, [], backward, message, visit.definition, visit.path)
    phase = "backward" if backward else "forward"
    return dataclasses.replace(made.origin, message=message + made.origin.message, module=visit.path, phase=phase)


def _first_wrong_step(finding: Finding, pair: Pair, recording: CandidateRun) -> Made | None:
    visit, measured, backward = finding.visit, finding.measured, bool(finding.crossing.passes)
    aligned = recording.alignment.visits
    if recording.alignment.candidate.ranks > 1 or any(one.is_gathered for one in (visit, *visit.children)):
        return None  # the steps of a piece have no counterparts
    is_ours = _in_its_own_code(visit.path, {key[0] for key in aligned}, backward)
    is_theirs = _in_its_own_code(aligned[visit.key][0], {key[0] for key in aligned.values()}, backward)
    ours, theirs = (
        Steps(pair.candidate.numbers, is_ours, visit.definition),
        Steps(pair.reference.numbers, is_theirs, visit.definition),
    )
    try:
        pair.watch(recording, finding.crossing.order, ours, theirs)
    except UsageError:  # it cannot be taken apart
        return None
    made = [one for one in ours.made if one.origin and (one.origin.phase == "backward") == backward] or ours.made
    tolerance = min(math.sqrt(measured.error * measured.explained), _LOOSEST) if measured.explained else 0.0
    if measured.seen.kind in _OF_A_NAN:  # an earlier difference in a finite number is not its cause
        tolerance = _LOOSEST
    if finding.part and finding.part.is_of_a_stack and finding.crossing in recording.arrays:
        # No product has a counterpart if only one side stacks its weights. So take the step that gave this gradient.
        gradient = recording.arrays[finding.crossing]
        whole, part = ours.summary(gradient), ours.summary(gradient[finding.part.taken])
        alike = [one for one in made if one.is_like(whole, _SAME) or one.is_like(part, _SAME)]
        made = [one for one in alike if not one.only_arranges] or made
    return first_without_counterpart(made, theirs.made, tolerance, measured.seen.elements)
