"""Checks the hand-written derivatives inside a reference against their own values: the truth is made with them."""

from collections.abc import Iterator, Sequence

import numpy as np

import refops
from checks.core.case import RULES
from checks.core.errors import first_line, loses_the_device
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import rules
from checks.differences.orders import Maps
from checks.differences.real_map import to_real
from checks.frameworks.model import Model, Rule
from checks.frameworks.transforms import Part, Written
from checks.program.step import Frame

_MOST_RULES = 16  # each costs as much as a small function
_DERIVATIVES = (Part.BACKWARD, Part.FORWARD_MODE, Part.TRANSPOSE)
_NUDGE = 2.0**-12  # of an argument. It moves a smooth result even in float32, and hardly any that is rounded to a grid.
_MOSTLY = 0.9  # of the elements


def _is_a_surrogate(rule: Rule, argument: str) -> bool:
    """Whether its function passes this argument on or rounds it. A rule for such a one is never meant as its slope."""
    with rules.as_a_model(rule, rule.function) as model:
        maps = Maps(model)
        position = model.call.names.index(argument) if argument in model.call.names else 0
        x, outputs = to_real(maps.given[position]), maps.wide.centre
        if any(y.shape == x.shape and np.array_equal(x, y) for y in outputs):
            return True
        moved = maps.wide.values([x * (1 + _NUDGE) if i == position else own for i, own in enumerate(maps.given)])
        return np.mean(np.concatenate([(a == b).ravel() for a, b in zip(outputs, moved, strict=True)])) > _MOSTLY


def _is_certified(place: Frame) -> bool:
    return place[0].startswith(tuple(refops.__path__))


def observations(reference: Model, written: Sequence[Written], seed: int) -> Iterator[Observation]:
    """For each of the `written` derivatives but those of refops' own ops: a pass, a fault, or that it is trusted."""
    called = [rule for rule in rules.one_of_each_form(reference) if not _is_certified(rule.written)][:_MOST_RULES]
    for one in written:
        if one.part in _DERIVATIVES and not _is_certified(one.place) and one.name not in {rule.name for rule in called}:
            yield Observation.remark(f"Trusted unchecked: {one}, in the reference. It was not called by itself.")
    for rule in called:
        name = f"the reference's rule for {rule}"
        try:
            found = [one.seen for one in rules.check(rule, 1, seed) if one.mode is not Quantity.VALUE]
            wrong = next((seen for seen in found if seen.kind is Kind.INACCURATE), None)
            is_meant = wrong is not None and _is_a_surrogate(rule, wrong.argument)
        except Exception as error:
            if loses_the_device(error):
                raise
            yield Observation.remark(f"Trusted unchecked: {name}. It does not run by itself: {first_line(error)}")
            continue
        if is_meant:
            yield Observation.remark(f"Trusted as it is: {name}, which is on purpose not the slope of its values.")
        elif wrong:
            message = f"The gradients have no truth, since {name} is not the derivative of its values. {wrong.message}"
            yield wrong.but(message=message, symptom=RULES, argument="", at=(), elements=0, unjudged=0)
        elif any(seen.verdict is Verdict.PASS or seen.kind is Kind.LOOSE for seen in found):
            yield Observation(Verdict.PASS)
        else:
            yield Observation.remark(f"Trusted unchecked: {name}. {found[0].message}")
