"""What is due of a comparison: each output of the reference, and the gradients and buffers that it writes."""

from collections.abc import Iterator

from checks.core.case import GIVEN
from checks.core.result import UNJUDGED, Observation, Result, Topic
from checks.core.words import Quantity, Verdict
from checks.frameworks.bound import Stored
from checks.frameworks.layers import WHOLE, Crossing, Port, Side, is_within
from checks.judge.due import NO_POWER, Due, Item, gradient_of
from checks.models.alignment import Alignment
from checks.models.comparing import Compared
from checks.models.forcing import Finding

_NOTHING_IN_COMMON = "The two return no array in common, so their results were not compared."


def _items(outcome: Compared) -> dict[Port, Item]:
    """By the reference's ports."""
    reference, found = outcome.alignment.reference, {}
    for port in reference.visits.whole.ports:
        found[port] = Item(Quantity.VALUE, f"the output {port.name}" if port.name else "the result")
    for name in sorted(reference.written):
        found[Port(WHOLE, Side.BUFFER, name)] = Item(Quantity.VALUE, f"the buffer {name}")
    if outcome.order and not outcome.gaps and _has_a_gradient(outcome):
        trained = [leaf.name for leaf in reference.leaves if leaf.is_trained]
        found |= {Port(WHOLE, Side.LEAF, name): gradient_of(name) for name in trained}
    return found


def _has_a_gradient(outcome: Compared) -> bool:
    runs = outcome.alignment.candidate, outcome.alignment.reference
    can_have_one = any(Crossing(port) in run.differentiable for run in runs for port in run.visits.whole.ports)
    return can_have_one or any(run.is_a_training_step for run in runs)


def _is_held_otherwise(leaf: Stored, alignment: Alignment) -> bool:
    """Whether the candidate has other parameters in this one's place, as after folding, or has none at all."""
    paired = {port.name for port in alignment.partnered() if port.side is Side.LEAF}
    ours = [own for own in alignment.candidate.leaves if own.is_parameter]
    around = [pair for pair in alignment.visits.items() if is_within(leaf.name, pair[1][0])]
    own_key, _ = max(around, key=lambda pair: len(pair[1][0]))
    is_rebuilt = leaf.module not in {other[0] for other in alignment.visits.values()}
    others = [own for own in ours if own.name not in paired and is_within(own.name, own_key[0])]
    return not ours or bool(others) or is_rebuilt


def _settle_a_gradient(due: Due, item: Item, port: Port, outcome: Compared) -> None:
    """One that has no finding."""
    alignment = outcome.alignment
    ours = {leaf.name: leaf for leaf in alignment.candidate.leaves}
    leaf = next(leaf for leaf in alignment.reference.leaves if leaf.name == port.name)
    if port not in alignment.ports:
        if not leaf.is_parameter or _is_held_otherwise(leaf, alignment):
            due.not_wanted(item)
        else:
            due.not_judged(item, "the candidate has no such parameter. If no gradient is wanted, pass order=0.")
    elif not all(ours[own.name].is_trained for own in alignment.partners_of(port)):
        if leaf.is_parameter:
            due.not_judged(item, "it is frozen in the candidate. Freeze it in both, or pass order=0.")
        else:  # JAX differentiates every argument, and PyTorch only those that ask for it
            due.not_wanted(item)
    elif any(one.crossing.passes for one in outcome.findings):  # neither side uses it, so its gradient is zero
        due.judged(item)
    else:
        due.not_judged(item, "no gradient reached both sides. If none is wanted, pass order=0.")


def left_unjudged(outcome: Compared) -> list[tuple[Item, Observation]]:
    items, alignment = _items(outcome), outcome.alignment
    due, findings = Due(items.values()), [*outcome.findings, *outcome.compiled]
    for port, item in items.items():
        partners = alignment.partners_of(port) if port in alignment.ports else [port]
        is_a_gradient = port.side is Side.LEAF
        own = [one for one in findings if one.crossing.port in partners and bool(one.crossing.passes) == is_a_gradient]
        if any(one in outcome.drowned for one in own):
            due.not_judged(item, NO_POWER)
        elif own:
            due.judged(item)
        elif is_a_gradient:
            _settle_a_gradient(due, item, port, outcome)
        else:
            due.not_judged(
                item, "the candidate has no such array. Wrap the reference so that it gives only the others."
            )
    return list(due.left())


def results_of(outcome: Compared, topic: Topic, device: str) -> Iterator[tuple[Finding | None, Result]]:
    """Each finding as a result, and then one for all that was asked for and not judged."""
    for finding in (*outcome.findings, *outcome.compiled):
        seen, quantity = finding.measured.seen, Quantity.GRAD if finding.crossing.passes else Quantity.VALUE
        if seen.verdict is Verdict.UNSUPPORTED:
            seen = seen.but(
                message=f"Not judged: {finding.visit.path or 'the top level'}. {seen.message}", symptom=UNJUDGED
            )
        yield finding, topic.result(GIVEN, quantity, device, seen)
    has_a_result = any(one.crossing.is_a_result and one.measured.seen.elements for one in outcome.findings)
    reference = outcome.alignment.reference
    has_only_gradients = outcome.order and reference.is_a_training_step and not reference.visits.whole.ports
    if not has_a_result and not has_only_gradients and not outcome.origin:
        seen = Observation.unsupported(_NOTHING_IN_COMMON).but(symptom=UNJUDGED)
        yield None, topic.result(GIVEN, Quantity.VALUE, device, seen)
    for gap in outcome.gaps:
        yield None, topic.result(GIVEN, Quantity.GRAD, device, Observation.unsupported(gap).but(symptom=UNJUDGED))
    for item, seen in left_unjudged(outcome):
        yield None, topic.result(GIVEN, item.quantity, device, seen)
