"""A function's results in exact arithmetic. The precision rises, for each sample, until its results are settled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Operands
from checks.core.formats import FLOAT32
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import ONE_AT_A_TIME
from checks.truth.reference import Reference
from refops.toolkit import EXACT, to_numpy, widen

# In bits. Most samples need only the first. A zero by cancellation needs 1,100 and whatever has cancelled, and the
# third derivative of a formula that cancels at 1e-300 needs several times as many.
_PRECISIONS = (192, 768, 2560, 8192)
_ENOUGH_FOR_A_TIE = 2560  # two numbers that so many bits do not tell apart are equal
NOTHING_ROUNDS = 1.0  # as an `eps`: no format is coarser, so even a cast keeps all digits

Walk = Callable[[Any, list[Any]], Sequence[Any]]  # gives a function's steps to an interpreter, from these values on


class Known(NamedTuple):
    """One result in exact arithmetic, for each sample along the first axis."""

    nearest: np.ndarray  # the nearest float64 or complex128 numbers, or the integers themselves
    rest: np.ndarray  # what the true result has beyond these
    is_known: np.ndarray  # False where even the highest precision has not settled it


def exactly(walk: Walk, stacks: Sequence[np.ndarray], backend: Backend = HOST, eps: float = FLOAT32.eps) -> list[Known]:
    """The first axis of each stack holds independent samples, or has the length 1 if they are alike.

    A step whose format is coarser than `eps` is rounded to that format. `backend` is that of the function's framework.
    Raises NoExactForm for a step that has none.
    """
    from checks.truth.in_balls import InBalls

    return settled(lambda samples: InBalls(len(samples), backend, eps), walk, stacks)


def settled(
    interpreter_for: Callable[[np.ndarray], Any],
    walk: Walk,
    stacks: Sequence[np.ndarray],
    may_go_on: Callable[[], bool] = lambda: True,
) -> list[Known]:
    """Like `exactly`, with an interpreter made for each group of samples. `may_go_on` allows each higher precision."""
    import flint

    from checks.balls import arrays
    from checks.truth.in_balls import Parted

    stacks = [widen(np.asarray(x)) for x in stacks]
    count, results = max(map(len, stacks), default=1), list[Known]()
    waiting = [(np.arange(count), 0)]  # samples, each group with its place among the precisions
    while waiting:
        samples, level = waiting.pop()
        interpreter = interpreter_for(samples)
        with ONE_AT_A_TIME, flint.ctx.workprec(_PRECISIONS[level]), np.errstate(all="ignore"):
            try:
                found = walk(interpreter, [arrays.of_numbers(x if len(x) == 1 else x[samples]) for x in stacks])
            except Parted as parted:
                waiting += [(samples[group], level) for group in parted.groups]
                continue
            known = [Known(y.near, arrays.rest_of(y), arrays.is_settled(y)) for y in found]
        results = results or [Known(*(np.zeros((count, *x.shape[1:]), x.dtype) for x in y)) for y in known]
        is_lost = interpreter.given_up | (interpreter.in_doubt & (_PRECISIONS[level] < _ENOUGH_FOR_A_TIE))
        is_open = is_lost.copy()
        for whole, own in zip(results, known, strict=True):
            whole.nearest[samples], whole.rest[samples], whole.is_known[samples] = own
            whole.is_known[samples[is_lost | interpreter.endless]] = False
            is_open |= ~own.is_known.all(tuple(range(1, own.is_known.ndim)))
        is_open &= ~interpreter.endless
        if is_open.any() and level + 1 < len(_PRECISIONS) and may_go_on():
            waiting.append((samples[is_open], level + 1))
    return results


def exact_truth(
    reference: Reference,
    quantity: Quantity,
    operands: Operands,
    stacks: Sequence[np.ndarray] | None = None,
    eps: float = FLOAT32.eps,
) -> list[Known]:
    """`operands` give the shapes and dtypes. Without `stacks`, their own numbers are the one sample."""
    stacks = [to_numpy(x)[None] for x in operands.flat()] if stacks is None else stacks
    return exactly(walk_of(reference, quantity, operands), stacks, reference.backend_for(HOST, operands.arrays), eps)


def walk_of(reference: Reference, quantity: Quantity, operands: Operands) -> Walk:
    """An op takes its exact form in it."""
    backend = reference.backend_for(HOST, operands.arrays)

    def walk(interpreter: Any, values: list[Any]) -> Sequence[Any]:
        with EXACT(True), reference.on_one_thread():
            return reference.walk(backend, interpreter, quantity, operands, values)

    return walk
