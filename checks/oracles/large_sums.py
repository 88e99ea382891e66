"""How much of a large sum cancels: what does in any sum, all of it, or so much that its digits are lost."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from checks.core.formats import FLOAT64, is_floating
from checks.oracles.screened import Screened
from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.stored import sample_of, usual_size

FEW_TERMS = 8  # a sum of more terms is a large one, which may count as zero
SMALL = 2**13  # elements or terms of a step, up to which it is worth a closer look
_SAMPLE = 2**12  # elements, which give the usual size of an array to a few per cent
_BY_CHANCE = 32  # times smaller than its terms lead one to expect, a single sum is once in forty calls
_ZERO = 2**12 * FLOAT64.eps  # of the terms: twelve digits, which x - mean(x) keeps unless the mean dwarfs the spread


def is_a_short_sum(step: Step) -> bool:
    return step.kind.adds_up and 1 < step.terms <= FEW_TERMS


def is_a_large_sum(step: Step) -> bool:
    """Whether it is worth asking how it cancels. A small one is cheap to mend."""
    if step.kind is StepKind.SCATTERED_SUM:
        return step.size > SMALL
    return step.kind.adds_up and step.terms > FEW_TERMS and step.work > SMALL


def cancels_as_any_sum(xp: Any, step: Step, operands: Sequence[Stack], results: Sequence[Stack]) -> bool:
    """Whether its results are about as large as such terms give with random signs. This reads each operand once."""
    if Tag.EXPONENTIAL in step.tags:  # attention, which is an average
        return True
    if len(results) > 1 or not _count(results[0]):
        return False
    term = math.prod(float(xp.linalg.norm(x)) / math.sqrt(_count(x)) for x in _factors(step, operands))
    expected = _total(step, term) / math.sqrt(max(step.terms, 1))
    usual, least = float(_usual(xp, results[0])), float(abs(results[0]).min())
    return expected <= _BY_CHANCE * min(usual, least * _BY_CHANCE * _count(results[0]))


def is_zero(xp: Any, step: Step, operands: Sequence[Stack], reach: Any) -> Any:
    """Whether its results are only the rounding of its terms, as sum(x - mean x) is. None is larger than `reach`.

    Each term counts as a usual one. So a few huge ones that cancel cannot make the rest pass for zero.
    """
    return reach <= _ZERO * _total(step, math.prod(_usual(xp, x) for x in _factors(step, operands)))


def stays_zero(step: Step, inputs: Sequence[Screened]) -> Any:
    """Whether a step only moves, scales or adds up such zeros. A trace knows that only when it runs."""
    zeros = [x.is_zero for x in inputs if is_floating(x.value)]
    if all(one is False for one in zeros):
        return False
    if Tag.MULTIPLIES in step.tags or (step.kind is StepKind.PRODUCT and len(zeros) <= 2):
        return functools.reduce(operator.or_, zeros)
    if step.tags & {Tag.ADDS, Tag.SUBTRACTS}:
        return len(zeros) == 2 and zeros[0] & zeros[1]  # with one, the other is a number among its settings
    if step.kind in (StepKind.EXACT, StepKind.CAST, StepKind.SUM):
        return functools.reduce(operator.and_, zeros)
    return inputs[0].is_zero if Tag.LINEAR in step.tags else False


def _factors(step: Step, operands: Sequence[Stack]) -> list[Stack]:
    """The operands that its terms are made of. A bias is smaller than these."""
    floating = sorted((x for x in operands if is_floating(x) and _count(x)), key=_count, reverse=True)
    return floating[: 2 if step.kind is StepKind.PRODUCT else 1]


def _total(step: Step, term: Any) -> Any:
    """Its result if all terms were this one."""
    return term if Tag.AVERAGES in step.tags else term * step.terms


def _count(x: Stack) -> int:
    return math.prod(x.shape)


def _usual(xp: Any, x: Stack) -> Any:
    return usual_size(xp, sample_of(x, _SAMPLE))[0]
