"""What the screen asks only once it has found a loss: which results were exact, and which step is to blame."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from checks.core.formats import FLOAT64, is_floating
from checks.frameworks.backend import Backend
from checks.oracles.screened import LARGEST, TINY, Blame, Screened, errors_of
from checks.program.step import Stack, Step, StepKind, Tag, aligned

_HALF_OF_THE_BITS = 2**26
_DECISIVE = 1e8  # the first step with this gain keeps the blame, whatever a later one makes of its wrong numbers


def is_exact(xp: Any, step: Step, operands: Sequence[Stack], value: Stack) -> Any:
    """Where a pointwise step is seen to have rounded nothing."""
    y, *operands = aligned([value, *operands])
    found = functools.reduce(operator.and_, [(x == 0) | (x == 1) for x in (y, *operands)])
    if len(operands) != 2 or xp.iscomplexobj(y):
        return found
    a, b = operands
    if step.kind is StepKind.ARITHMETIC and Tag.MULTIPLIES not in step.tags:
        b = b if Tag.ADDS in step.tags else -b
        return found | ((y - a == b) & (y - b == a))
    is_in_range = (abs(y) >= TINY) & (abs(y) < LARGEST)
    if Tag.MULTIPLIES in step.tags:
        return found | (is_in_range & _multiply_exactly(xp, a, b))
    if Tag.LINEAR in step.tags:  # a quotient
        return found | (is_in_range & (y * b == a) & _multiply_exactly(xp, y, b))
    return found


def _multiply_exactly(xp: Any, a: Stack, b: Stack) -> Any:
    """Where one is a power of two, or neither has more than half of the bits."""
    first, second = (abs(xp.frexp(x)[0]) for x in (a, b))
    are_short = (first * _HALF_OF_THE_BITS % 1 == 0) & (second * _HALF_OF_THE_BITS % 1 == 0)
    return (first == 0.5) | (second == 0.5) | are_short


def blamed(backend: Backend, step: Step, inputs: Sequence[Screened], y: Screened) -> Screened:
    """A result with its worst operand's blame, unless this step has a larger gain."""
    if y.draw is None:
        return y
    rounded = [x for x in inputs if x.draw is not None]
    if len(rounded) == 1 and not step.kind.computes:
        return y._replace(blame=rounded[0].blame)
    errors = [error_of(backend, x) for x in rounded]
    blame = rounded[errors.index(max(errors))].blame if rounded else None
    if step.kind.computes and max(errors, default=0) < math.inf:
        gain = error_of(backend, y) / max([FLOAT64.eps, *errors])
        if blame is None or blame.gain < min(gain, _DECISIVE):
            blame = Blame(step, gain)
    return y._replace(blame=blame)


def error_of(backend: Backend, x: Screened) -> float:
    """Its relative error. An overflow or an underflow is a loss here, though it may turn out to do no harm."""
    if is_floating(x.value):
        underflows, overflows = (
            (x.value == 0) & (x.moved == TINY),
            backend.xp.isinf(x.value) & (abs(x.moved) == LARGEST),
        )
        if (underflows | overflows).any():
            return 1.0
    errors = errors_of(backend, x)
    return float(errors.overall if x.is_mixed else errors.relative)
