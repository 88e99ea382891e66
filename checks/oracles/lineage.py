"""What the screen knows of an array from the steps that have made it, whatever its numbers are."""

import numpy as np

from checks.core.formats import is_floating
from checks.oracles.screened import Screened
from checks.program.step import Stack, Step, StepKind, Tag
from refops.toolkit import is_key


def inherited(step: Step, inputs: list[Screened], y: Screened) -> Screened:
    """A result of this step, with its lineage."""
    return y._replace(
        is_mixed=is_mixed(step, inputs),
        is_a_gradient=any(x.is_a_gradient for x in inputs) or (step.kind.computes and step.place.backward),
        is_a_difference=_subtracts(step, inputs),
        varies=any(x.varies for x in inputs),
    )


def may_have_a_kink(step: Step) -> bool:
    return step.kind is StepKind.EXACT and Tag.POINTWISE in step.tags and Tag.SELECTS not in step.tags


def guards_a_difference(step: Step, inputs: list[Screened]) -> bool:
    """Whether it compares one with something else, or takes the larger or the smaller."""
    is_a_guard = step.kind is StepKind.COMPARISON or (may_have_a_kink(step) and len(inputs) > 1)
    return is_a_guard and any(x.is_a_difference for x in inputs)


def _subtracts(step: Step, inputs: list[Screened]) -> bool:
    """Whether its result is a difference of two mixed arrays, or a multiple of one. In a gradient, many are zero."""
    if Tag.SUBTRACTS in step.tags:
        return len(inputs) == 2 and all(x.is_mixed for x in inputs) and not step.place.backward
    keeps_it = step.tags & {Tag.ARRANGES, Tag.VIEW, Tag.LINEAR, Tag.MULTIPLIES}
    return bool(keeps_it) and any(x.is_a_difference for x in inputs)


def rounded_ones(inputs: list[Screened]) -> list[Screened]:
    return [x for x in inputs if x.draw is not None and is_floating(x.value)]


def is_random(step: Step, inputs: list[Screened]) -> bool:
    """Whether it makes its results of random bits alone."""
    if Tag.RANDOM in step.tags:
        return True
    if any(x.varies for x in inputs):
        return False
    return any(x.is_random or (not step.format and _is_a_key(x.value)) for x in inputs)


def _is_a_key(x: Stack) -> bool:
    return not isinstance(x, np.ndarray) and "key" in str(x.dtype) and is_key(x)


def is_mixed(step: Step, inputs: list[Screened]) -> bool:
    """Whether an element of its results is computed from many positions."""
    if any(x.is_mixed for x in inputs):
        return True
    if Tag.POINTWISE in step.tags:
        return False
    return step.kind.computes or (step.kind is StepKind.EXACT and Tag.MIXES in step.tags and _orders(step, inputs))


def _orders(step: Step, inputs: list[Screened]) -> bool:
    """Whether it picks among rounded numbers, as a maximum does."""
    return not step.tags & {Tag.ARRANGES, Tag.SELECTS} and any(x.draw is not None for x in inputs)
