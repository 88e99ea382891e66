"""How much of a large sum cancels: what does in any sum, all of it, or so much that its digits are lost."""

import math
from collections.abc import Sequence
from typing import Any

from checks.core.formats import FLOAT64, is_floating
from checks.frameworks.backend import Backend
from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.stored import sample_of, usual_size

_SAMPLE = 2**12  # elements, which give the usual size of an array to a few per cent
_BY_CHANCE = 32  # times smaller than its terms lead one to expect, a single sum is once in forty calls
_ZERO = 2**8 * FLOAT64.eps  # of the terms. Those of x - mean(x) are so far off if the mean is 100 times the spread.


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


def where_zero(backend: Backend, step: Step, operands: Sequence[Stack], reaches: Sequence[Stack]) -> list[Stack]:
    """Where each result is only the rounding of its terms, as sum(x - mean x) is. `reaches` is its size plus its error.

    That must hold for usual terms too, so that a few huge ones that cancel cannot make the rest pass for zero.
    """
    xp = backend.xp
    of_usual_terms = _total(step, math.prod(_usual(xp, x) for x in _factors(step, operands)))
    found = [reach <= _ZERO * of_usual_terms for reach in reaches]
    if not backend.traces and not any(where.any() for where in found):
        return found
    sizes = [_size(xp, x) if is_floating(x) else x for x in operands]
    each = zip(found, reaches, step.run_wide(sizes, xp), strict=True)
    return [where & (reach <= _ZERO * abs(of_own_terms)) for where, reach, of_own_terms in each]


def _size(xp: Any, x: Stack) -> Stack:
    """In its own dtype, as a step needs it."""
    return abs(x) + 0j if xp.iscomplexobj(x) else abs(x)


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
