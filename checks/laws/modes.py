"""The law of modes at second order: forward and reverse mode agree in each pair, and the Hessian is symmetric."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from checks.core.errors import Unsupported, loses_the_device
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences.checker import Checker
from checks.differences.orders import Maps
from checks.differences.point import Point, joined, split
from checks.differences.slopes import ROUNDINGS
from checks.differences.solvers import BEYOND_THE_TOLERANCE
from checks.laws.findings import Found, broken, not_checked

_NAMES = {Quantity.GRAD: "reverse", Quantity.JVP: "forward"}
_SCATTER = 4  # a gap within this many times its own scatter, over points that hardly differ, is rounding
_TWINS, _TWIN_DISTANCE = 4, 16  # such points, and by how many roundings they differ


def _over(inner: Quantity, derived: Callable[[], Point], checker: Checker) -> Iterator[Found]:
    """`derived` gives the point of the first derivative in the `inner` mode."""
    try:
        found = list(checker.at(derived()).check())
    except Exception as error:  # frameworks have many words for a pair that they lack, and none gives a wrong number
        if loses_the_device(error):
            raise
        yield Found(Law.MODES, Quantity.VALUE, not_checked(f"second derivatives over {_NAMES[inner]} mode", error))
        return
    for outer, seen in found:
        pair = f"{_NAMES[outer]} mode over {_NAMES[inner]} mode"
        if seen.verdict is Verdict.FAIL:
            seen = broken(Law.MODES, f"The second derivative in {pair} is wrong. {seen.message}", seen)
        elif seen.verdict is Verdict.UNSUPPORTED or seen.kind is Kind.SWAMPED:
            seen = not_checked(pair, Unsupported(seen.message))
        else:
            seen = Observation(Verdict.PASS)
        yield Found(Law.MODES, outer.at_order(2), seen)


def _asymmetry(point: Point, rtol: float) -> Observation | None:
    """Of the point of a gradient: u·Hv against v·Hu. In JAX's convention, a complex gradient is a conjugate."""
    if not point.has_elements:  # its arrays and its results are cut into different blocks
        return None
    signs = joined(
        [np.ones(x.shape) * ([1, -1] if own else 1) for x, (_, own) in zip(point.arrays, point.names, strict=True)]
    )
    u, v = point.random_line(), point.random_line()

    def sides(x: np.ndarray) -> list[np.ndarray]:
        pulled = [joined(point.map.pull(split(x, point.arrays), split(signs * w, point.arrays))) for w in (u, v)]
        return [v * pulled[0], u * pulled[1]]

    first, second = sides(point.x)
    gap, size = abs(first.sum() - second.sum()), np.linalg.norm(first) + np.linalg.norm(second)
    rounding = ROUNDINGS * point.format.eps * (size + np.linalg.norm(u * point.centre)) + point.floor
    if not gap > rtol * size + rounding:
        return None
    moves = _TWIN_DISTANCE * point.format.eps * point.rng.uniform(-1, 1, (_TWINS, len(point.x)))
    if gap < _SCATTER * np.ptp([np.sum(np.subtract(*sides(point.x * (1 + move)))) for move in moves]):
        return None
    evidence = f"For two random directions, u·Hv = {first.sum():.7g}, but v·Hu = {second.sum():.7g}."
    return broken(
        Law.MODES, "The Hessian is not symmetric.", Observation(Verdict.FAIL, Kind.INACCURATE, evidence=(evidence,))
    )


def results(maps: Maps, seed: int, over_reverse_mode: bool) -> Iterator[Found]:
    """They are taken just beside the arguments, since there is no second derivative at a kink.

    Without `over_reverse_mode`, the two pairs that differentiate the gradient are taken to be right.
    """
    checker = maps.checker(maps.given, seed)
    point = checker.point.beside()
    of_the_gradient = functools.cache(point.next_order)
    if over_reverse_mode:
        yield from _over(Quantity.GRAD, of_the_gradient, checker)
    with contextlib.suppress(Unsupported):  # the check of the first order has said that it has no forward mode
        point.forward(point.random_line())
        yield from _over(Quantity.JVP, point.next_order_forwards, checker)
    with contextlib.suppress(Unsupported):  # the check of that pair has said so
        if seen := _asymmetry(of_the_gradient(), max(checker.rtol, BEYOND_THE_TOLERANCE * checker.stated_error)):
            yield Found(Law.MODES, Quantity.GRAD2, seen)
