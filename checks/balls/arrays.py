"""Arrays of balls. A ball is a number with as many digits as are asked for, and a bound on its error."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flint import acb, arb

from checks.core.formats import FLOAT64, is_floating, join

UNKNOWN = arb("nan")
_SETTLED_BITS = 64  # with so many right, a ball is known to a two-thousandth of float64's last place
_AS_GOOD_AS_ZERO, _AS_GOOD_AS_INFINITE = arb(2) ** -1090, arb(2) ** 1024  # beyond both ends of float64's range


class Balls(NamedTuple):
    """One array for each sample, along the first axis. That axis has the length 1 if all samples are alike.

    Ball arithmetic has no NaN, no infinity and no sign of zero, so `near` keeps these. Where `near` is finite and the
    ball is not, the number is unknown: the precision was too low.
    """

    near: Any  # the nearest float64 or complex128 numbers, or the integers themselves
    balls: Any = None  # an array of objects. None for integers.

    @property
    def is_complex(self) -> bool:
        return self.near.dtype.kind == "c"

    def map(self, arrange: Callable[[Any], Any]) -> "Balls":
        return Balls(arrange(self.near), None if self.balls is None else arrange(self.balls))

    def parts(self) -> list["Balls"]:
        """The real and the imaginary one, if it is complex."""
        if not self.is_complex:
            return [self]
        real, imaginary = each(lambda z: z.real, self.balls), each(lambda z: z.imag, self.balls)
        return [Balls(self.near.real, real), Balls(self.near.imag, imaginary)]


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """An array of objects, with the function's result for each element."""
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def holds(function: Callable[..., bool], *arrays: Any) -> np.ndarray:
    return each(function, *arrays).astype(bool)


def of_numbers(stack: Any) -> Balls:
    """From float64, complex128 or integers, which are taken to be exact."""
    if not is_floating(stack):
        return Balls(stack)
    return Balls(stack, each(acb if stack.dtype.kind == "c" else arb, stack))


def of_parts(parts: list[Balls]) -> Balls:
    if len(parts) == 1:
        return parts[0]
    real, imaginary = parts
    return Balls(join(real.near, imaginary.near), each(acb, real.balls, imaginary.balls))


def as_floating(x: Balls, is_complex: bool = False) -> Balls:
    if x.balls is None:
        x = Balls(x.near.astype(float), each(arb, x.near.astype(object)))
    if is_complex and not x.is_complex:
        return Balls(x.near.astype(complex), each(acb, x.balls))
    return x


def of_balls(balls: np.ndarray, is_complex: bool) -> tuple[Balls, np.ndarray]:
    """With where they are finite. The others count as unknown."""
    is_finite = holds(acb.is_finite if is_complex else arb.is_finite, balls)
    near = balls.astype(complex if is_complex else float)
    near[~is_finite] = 0
    return Balls(near, balls), is_finite


def _is_out_of_range(ball: arb) -> bool:
    return ball.abs_upper() < _AS_GOOD_AS_ZERO or (ball.is_finite() and ball.abs_lower() > _AS_GOOD_AS_INFINITE)


def is_special(x: Balls) -> np.ndarray:
    """Where a number is NaN or an infinity, and has not only left float64's range."""
    found, is_infinite = np.isnan(x.near), np.isinf(x.near)
    if is_infinite.any():
        found[is_infinite] = ~holds(acb.is_finite if x.is_complex else arb.is_finite, x.balls[is_infinite])
    return found


def is_settled(x: Balls) -> np.ndarray:
    """Where more precision would not change the nearest float64. Each part of a complex number counts by itself."""
    if x.balls is None:
        return np.ones(x.near.shape, bool)
    if x.is_complex:
        return np.logical_and(*map(is_settled, x.parts())) | is_special(x)
    found = (each(arb.rel_accuracy_bits, x.balls) >= _SETTLED_BITS) | is_special(x)
    found[~found] = holds(_is_out_of_range, x.balls[~found])
    return found


def rest_of(x: Balls) -> np.ndarray:
    """What each number has beyond the nearest float64."""
    if x.balls is None:
        return np.zeros(x.near.shape)
    rest = (x.balls - of_numbers(x.near).balls).astype(x.near.dtype)
    return np.where(np.isfinite(x.near) & np.isfinite(rest), rest, 0)


def directions(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """1 where a lies above b, -1 where below, 0 where they are one number, and NaN where they only overlap."""
    found = (a > b).astype(float) - (a < b)
    if (is_open := found == 0).any():
        found[is_open] = np.where((a[is_open] == b[is_open]) | holds(operator.is_, a[is_open], b[is_open]), 0, np.nan)
    return found


def stand_ins(x: Balls) -> tuple[np.ndarray, np.ndarray]:
    """Float64 numbers that lie on the same side of any round threshold as the balls do, and where that is in doubt.

    A number that float64 cannot hold becomes its neighbour with an odd last bit. So 1 - 1e-30 stays below 1.
    """
    if x.balls is None:
        return x.near, np.zeros(x.near.shape, bool)
    if x.is_complex:
        (real, real_doubts), (imaginary, imaginary_doubts) = map(stand_ins, x.parts())
        return join(real, imaginary), real_doubts | imaginary_doubts
    sides = np.where(is_special(x), 0, directions(x.balls, each(arb, x.near)))
    is_to_move = (abs(sides) == 1) & (np.ascontiguousarray(x.near).view("int64") & 1 == 0)
    return np.where(is_to_move, np.nextafter(x.near, sides * np.inf), x.near), np.isnan(sides)


def roughly(stack: np.ndarray) -> Balls:
    """From real numbers that are right only to their last place."""
    radii = np.where(np.isfinite(stack), abs(stack) * FLOAT64.eps, 0)
    return Balls(stack, each(arb, stack, radii))
