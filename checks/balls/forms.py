"""The ways in which a step is done on balls. A framework's table of exact forms gives each of its ops one of these."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flint import acb, arb

from checks.balls import arrays
from checks.balls.arrays import Balls, as_floating, each, holds, of_balls, of_numbers, stand_ins
from checks.core.formats import FLOAT64
from checks.program.step import Step, aligned


@dataclasses.dataclass(frozen=True)
class Task:
    """A step that is to be done on balls. Both callbacks take a mask whose first axis holds the samples."""

    step: Step
    in_float64: Callable[[Sequence[Any]], list[Any]]  # the step itself, on stacks of NumPy
    doubt: Callable[[np.ndarray], None]  # these samples have met a tie, which more precision may break
    give_up: Callable[[np.ndarray], None]  # these have had to decide by a number that is not known

    @property
    def is_complex(self) -> bool:
        return _is_complex(self.step.outputs[0].dtype)

    def plain(self, inputs: Sequence[Balls]) -> list[Any]:
        """Its results as the framework gives them in float64."""
        return self.in_float64([stand_ins(x)[0] for x in inputs])


@functools.cache
def _is_complex(dtype: Any) -> bool:
    """Of any framework's."""
    return "complex" in str(dtype)


Form = Callable[[Task, list[Balls]], list[Balls]]


def broadcast(inputs: Sequence[Balls]) -> list[Balls]:
    """To one shape, behind the axis of the samples."""
    nears = aligned([x.near for x in inputs])
    shape = np.broadcast_shapes(*(near.shape for near in nears))
    return [
        x if x.near.shape == shape else x.map(lambda own, near=near: np.broadcast_to(own.reshape(near.shape), shape))  # type: ignore[misc]
        for x, near in zip(inputs, nears, strict=True)
    ]


def pointwise(function: Callable[..., Any], mirrored: bool = False) -> Form:
    """`function` takes one ball of each operand. Where it has no finite result, float64's own rules decide.

    If it is `mirrored`, a first operand of -0 gives the negative of what +0 gives, as for atan2.
    """

    def form(task: Task, inputs: list[Balls]) -> list[Balls]:
        inputs = broadcast(inputs)
        operands = [as_floating(x, task.is_complex) for x in inputs]
        balls, first = each(function, *(x.balls for x in operands)), operands[0].near
        if task.is_complex:
            balls = each(acb, balls)
            below = _is_minus_zero(first.imag)  # on a branch cut, the sign of zero picks the side
            balls[below] = each(_conjugate, each(function, *(each(_conjugate, x.balls[below]) for x in operands)))
        elif mirrored:
            at_the_origin = holds(lambda y, x: y.is_zero() and x.is_zero(), *(x.balls for x in operands))
            balls[at_the_origin & _is_minus_zero(operands[1].near)] = arb.pi()
            balls[_is_minus_zero(first)] *= -1
            balls[np.isnan(first) | np.isnan(operands[1].near)] = arrays.UNKNOWN  # and not the ball of all angles
        result, is_finite = of_balls(balls, task.is_complex)
        has_an_infinity = np.any([np.isinf(x.near) for x in operands], 0)
        if has_an_infinity.any():  # python-flint takes sin(inf) for a wide ball
            own = [x.map(lambda numbers: numbers[has_an_infinity]) for x in (result, *operands)]
            is_finite[has_an_infinity] &= arrays.is_settled(own[0]) | ~np.any(list(map(arrays.is_special, own[1:])), 0)
        is_zero = (result.near.real == 0) | (result.near.imag == 0 if task.is_complex else False)
        if is_zero.any():  # which includes all that are not finite
            _as_float64_has_it(task, inputs, result, is_zero, is_finite)
        if not is_finite.all():
            _at_the_edges(task, inputs, result, ~is_finite)
        return [result]

    return form


def _conjugate(z: Any) -> acb:
    return acb(z).conjugate(exact=True)


def _is_minus_zero(x: np.ndarray) -> np.ndarray:
    return (x == 0) & np.signbit(x)


def _in_float64(task: Task, numbers: Sequence[np.ndarray]) -> np.ndarray:
    """A pointwise step on some of its elements."""
    return np.broadcast_to(task.in_float64([x[None] for x in numbers])[0].ravel(), numbers[0].shape)


def _as_float64_has_it(
    task: Task, inputs: list[Balls], result: Balls, asked: np.ndarray, is_finite: np.ndarray
) -> None:
    """Gives the zeros among these elements their signs, and passes NaN on. Both are common, and need no ball."""
    plain, own = _in_float64(task, [x.near[asked] for x in inputs]), result.near[asked]
    for part, plain_part in ((own.real, plain.real), (own.imag, plain.imag))[: 1 + task.is_complex]:
        np.copyto(part, plain_part, where=(part == 0) & (plain_part == 0))
    is_nan = ~is_finite[asked] & np.isnan(plain) & np.any([np.isnan(x.near[asked]) for x in inputs], 0)
    result.near[asked] = np.where(is_nan, plain, own)
    is_finite[asked] |= is_nan


def _at_the_edges(task: Task, inputs: list[Balls], result: Balls, asked: np.ndarray) -> None:
    """Fills in the elements that have no finite ball: at a pole, outside the domain, or from an infinity."""
    operands, own = [x.map(lambda own: own[asked]) for x in inputs], result.map(lambda x: x[asked])
    numbers, ties = zip(*map(stand_ins, operands), strict=True)
    plain = _in_float64(task, numbers)
    has_a_special = np.any([arrays.is_special(x) for x in operands if x.balls is not None], 0)
    # Without a special operand, a finite result only says that the ball's function has not converged.
    is_taken = np.all([arrays.is_settled(x) for x in operands], 0) & (
        has_a_special | ~np.isfinite(plain) | (plain == 0)
    )
    if (is_at_a_pole := is_taken & np.isinf(plain) & np.any(ties, 0)).any():  # or only so near that no precision tells
        beside = [x + tie * FLOAT64.subnormal if tie.any() else x for x, tie in zip(numbers, ties, strict=True)]
        is_taken &= ~is_at_a_pole | np.isinf(
            _in_float64(task, beside)
        )  # a quotient overflows there too, a logarithm not
    own.near[is_taken], own.balls[is_taken] = of_numbers(plain[is_taken])
    for x, stand_in in zip(operands, numbers, strict=True):  # as in max(x, -inf)
        if x.balls is not None and x.is_complex == task.is_complex:
            is_this = is_taken & (plain == stand_in) & (plain != 0) & np.isfinite(plain)
            own.near[is_this], own.balls[is_this] = x.near[is_this], x.balls[is_this]
    result.near[asked], result.balls[asked] = own
    doubts = np.zeros(asked.shape, bool)
    doubts[asked] = is_taken & (np.any(ties, 0) | ~(has_a_special | np.isnan(plain)))  # it may be an overflow
    task.doubt(doubts)


def whole(function: Callable[..., Any]) -> Form:
    """`function` takes whole stacks of balls, and returns one or a list. Integers come and go as they are."""

    def form(task: Task, inputs: list[Balls]) -> list[Balls]:
        found = function(*(x.near if x.balls is None else x.balls for x in inputs))
        return completed(task, inputs, found if isinstance(found, list) else [found])

    return form


def completed(task: Task, inputs: list[Balls], found: Sequence[np.ndarray]) -> list[Balls]:
    """A step's results from their balls, with the NaNs and infinities that its operands have brought."""
    results = []
    for i, (balls, like) in enumerate(zip(found, task.step.outputs, strict=False)):
        if balls.dtype != object:
            results.append(Balls(balls))
            continue
        is_complex = _is_complex(like.dtype)
        result, is_finite = of_balls(each(acb if is_complex else arb, balls), is_complex)
        if not is_finite.all():
            plain = np.broadcast_to(task.plain(inputs)[i], balls.shape)
            is_taken = ~is_finite & ~np.isfinite(plain)
            result.near[is_taken], result.balls[is_taken] = of_numbers(plain[is_taken])
        results.append(result)
    return results


def _decided_by(task: Task, x: Balls) -> np.ndarray:
    numbers, ties = stand_ins(x)
    if ties.any():
        task.doubt(ties)
        task.give_up(ties & ~arrays.is_settled(x))
    return numbers


def decided(task: Task, inputs: list[Balls]) -> list[Balls]:
    """A step that is constant between round thresholds: a sign, a cast to integers, a test for NaN."""
    return list(map(of_numbers, task.in_float64([_decided_by(task, x) for x in inputs])))


def of_bits(task: Task, inputs: list[Balls]) -> list[Balls]:
    """A step that reads or writes the bits of a float. Those of a number that was computed are only its first ones."""
    (x,) = inputs
    (found,) = task.in_float64([_decided_by(task, x)])
    if x.balls is None and task.step.format and found.dtype.kind == "f":
        is_exact = (abs(np.frexp(found)[0]) == 0.5) | (found == 0)  # a power of two has no digits that could be missing
        return [Balls(found, np.where(is_exact, of_numbers(found).balls, arrays.roughly(found).balls))]
    return [of_numbers(found)]


def compared(task: Task, inputs: list[Balls]) -> list[Balls]:
    """A comparison is that of the sign of the difference with zero."""
    is_complex = any(x.is_complex for x in inputs)
    a, b = broadcast([as_floating(x, is_complex) for x in inputs])
    has_a_special, signs = arrays.is_special(a) | arrays.is_special(b), []
    for own, other in zip(a.parts(), b.parts(), strict=True):
        sign = arrays.directions(own.balls, other.balls)
        ties = np.isnan(sign) & ~has_a_special
        if ties.any():
            task.doubt(ties)
            task.give_up(ties & ~(arrays.is_settled(own) & arrays.is_settled(other)))
        signs.append(np.nan_to_num(sign))
    left = np.where(arrays.is_special(a), a.near, signs[0] + 1j * signs[1] if is_complex else signs[0])
    return list(map(Balls, task.in_float64([left, np.where(arrays.is_special(b), b.near, 0)])))


def jumping(function: Callable[..., Any], by: Callable[..., Any]) -> Form:
    """A pointwise step that jumps where `by`, of the same operands, is a whole number. `function` gets that first."""

    def form(task: Task, inputs: list[Balls]) -> list[Balls]:
        operands = [as_floating(x).balls for x in broadcast(inputs)]
        task.doubt(holds(lambda *balls: _is_at_a_jump(by(*balls)), *operands))
        return pointwise(lambda *balls: function(_off_a_jump(by(*balls)), *balls))(task, inputs)

    return form


def _is_at_a_jump(ball: arb) -> bool:
    return ball.is_finite() and not ball.is_exact() and ball.contains_integer()


def _off_a_jump(ball: arb) -> arb:
    """A ball that holds one whole number counts as that number, once more precision has not said otherwise."""
    whole = ball.unique_fmpz() if _is_at_a_jump(ball) else None
    return ball if whole is None else arb(whole)
