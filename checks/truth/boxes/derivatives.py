"""The gradient and the forward-mode derivative of a black box, and how far each may be off.

Complex numbers move in their two parts, and gradients follow JAX's convention.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from checks.core.formats import FLOAT32, is_floating
from checks.truth.boxes.calls import Arrays, Calls
from checks.truth.boxes.slopes import Slopes, slopes_of
from checks.truth.draws import finite_part

_SHORT = 2.0**-20  # of an argument: a step over which a smooth function is straight
_BENT = 2.0**-8  # of its rises over such steps. A smooth function's add up to far less if the steps add up to zero.
_TRIANGLES = 3  # of such steps. Each misses a kink about once in five times.


class Partial(NamedTuple):
    """Of one floating result of an elementwise function, along the real or the imaginary part of one argument."""

    output: int
    position: int
    direction: complex
    slopes: Slopes


def _directions(x: np.ndarray) -> Sequence[complex]:
    return (1, 1j) if np.iscomplexobj(x) else (1,)


def _with(arrays: Arrays, position: int, x: np.ndarray) -> list[np.ndarray]:
    return [x if i == position else own for i, own in enumerate(arrays)]


def _random_line(arrays: Arrays, rng: np.random.Generator) -> list[np.ndarray | None]:
    return [rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1, x.shape) if is_floating(x) else None for x in arrays]


def _along(arrays: Arrays, line: Sequence[np.ndarray | None], step: float) -> list[np.ndarray]:
    return [x if t is None else x + step * t for x, t in zip(arrays, line, strict=True)]


def _short_step(arrays: Arrays) -> float:
    return _SHORT * (max((_usual_size(x) for x in arrays if is_floating(x)), default=0) or 1)


def largest_slope(calls: Calls, arrays: Arrays) -> float:
    """Of any result along a random line. The gentler side counts, so that a jump does not."""
    centre, line, step = calls.values(arrays), _random_line(arrays, np.random.default_rng(0)), _short_step(arrays)
    sides = zip(*(calls.rises(arrays, centre, _along(arrays, line, sign * step)) for sign in (1, -1)), strict=True)
    return max((finite_part(np, np.minimum(abs(a), abs(b))).max(initial=0) for a, b in sides), default=0.0) / step


class ByElement:
    """An elementwise function at flat arrays of one length."""

    def __init__(self, calls: Calls, arrays: Arrays) -> None:
        self.calls, self.arrays, self.centre = calls, arrays, calls.values(arrays)
        self._floating = [i for i, x in enumerate(arrays) if is_floating(x)]

    def _rise(
        self, output: int, position: int, direction: complex, chosen: np.ndarray, steps: np.ndarray, around: Arrays = ()
    ) -> np.ndarray:
        arrays, centre = [x[chosen] for x in self.arrays], [y[chosen] for y in self.centre]
        moved = [x[chosen] for x in around] or arrays
        return self.calls.rises(arrays, centre, _with(moved, position, moved[position] + direction * steps))[output]

    @functools.cached_property
    def partials(self) -> list[Partial]:
        found = []
        for output, y in enumerate(filter(is_floating, self.centre)):
            for i in self._floating:
                for direction in _directions(self.arrays[i]):
                    rise = functools.partial(self._rise, output, i, direction)
                    slopes = slopes_of(rise, abs(y), abs(self.arrays[i]), self.calls.eps)
                    found.append(Partial(output, i, direction, slopes))
        return found

    def moves_of_the_values(self, eps: float) -> list[np.ndarray]:
        """How far each floating result moves if each argument is off by this share, either way."""
        total = [np.zeros(y.shape) for y in self.centre if is_floating(y)]
        for i in self._floating:
            ends = [_with(self.arrays, i, self.arrays[i] * (1 + sign * eps)) for sign in (1, -1)]
            rises = zip(*(self.calls.rises(self.arrays, self.centre, end) for end in ends), strict=True)
            total = [own + finite_part(np, abs(np.stack(both))).max(0) for own, both in zip(total, rises, strict=True)]
        return total

    def doubt_in(self, partial: Partial, eps: float) -> np.ndarray:
        """The error of its differences, and how far it moves if each argument is off by this share."""
        value, error, step = partial.slopes
        chosen, found = np.flatnonzero(np.isfinite(value)), error.copy()
        if eps < FLOAT32.eps or not len(chosen):  # the error is far more than one rounding of float64 can do
            return found

        def central(around: Arrays) -> np.ndarray:
            ahead, behind = (self._rise(*partial[:3], chosen, sign * step[chosen], around) for sign in (1, -1))
            return (ahead - behind) / (2 * step[chosen])

        here = central(self.arrays)
        for i in self._floating:
            found[chosen] += finite_part(np, abs(central(_with(self.arrays, i, self.arrays[i] * (1 - eps))) - here))
        return found

    def gradient(self, position: int, cotangents: Arrays) -> np.ndarray:
        own = [one for one in self.partials if one.position == position]
        return np.sum([np.conj(one.direction) * (cotangents[one.output] * one.slopes.value).real for one in own], 0)

    def pushed(self, output: int, tangents: Sequence[np.ndarray | None]) -> np.ndarray:
        found = np.zeros_like(list(filter(is_floating, self.centre))[output])
        for one in self.partials:
            if one.output == output and (tangent := tangents[one.position]) is not None:
                found = found + one.slopes.value * (np.conj(one.direction) * tangent).real
        return found


def _total(cotangents: Arrays, rises: Arrays) -> float:
    """An output without a cotangent does not count, even if it is not finite."""
    return sum(float((g * y)[g != 0].sum().real) for g, y in zip(cotangents, rises, strict=True))


def _usual_size(x: np.ndarray) -> float:
    sizes = abs(x[np.isfinite(x)])
    return float(np.median(sizes)) if sizes.size else 0.0


class Whole:
    """Any function at some arrays. Each element of a gradient takes calls of its own."""

    def __init__(self, calls: Calls, arrays: Arrays, centre: Arrays = ()) -> None:
        self.calls, self.arrays, self.centre = calls, arrays, centre
        with contextlib.suppress(Exception):  # a draw may have left the domain, and then has no results
            self.centre = centre or calls.values(arrays)

    def _rises_at(self, position: int, element: int, step: complex) -> list[np.ndarray]:
        moved = np.array(self.arrays[position])
        moved.flat[element] += step
        return self.calls.rises(self.arrays, self.centre, _with(self.arrays, position, moved))

    def slopes_by(self, position: int, elements: np.ndarray, direction: complex, cotangents: Arrays) -> Slopes:
        """Of the results times their cotangents, along each of these elements of one argument."""
        x, terms = self.arrays[position], [g * y for g, y in zip(cotangents, self._outputs, strict=True)]
        size = sum(np.sqrt(np.sum(finite_part(np, abs(own)) ** 2)) for own in terms)

        def rise(chosen: np.ndarray, steps: np.ndarray) -> np.ndarray:
            pairs = zip(elements[chosen], steps, strict=True)
            return np.array([_total(cotangents, self._rises_at(position, i, direction * step)) for i, step in pairs])

        return slopes_of(rise, np.full(len(elements), size), abs(x.flat[elements]), self.calls.eps, _usual_size(x))

    def one_sided(
        self, position: int, elements: np.ndarray, direction: complex, cotangents: Arrays, steps: np.ndarray
    ) -> np.ndarray:
        """Rough slopes, which serve only to be compared with those at a point nearby."""
        if not self.centre:
            return np.full(len(elements), np.nan)
        rises = (self._rises_at(position, i, direction * step) for i, step in zip(elements, steps, strict=True))
        return np.array([_total(cotangents, own) for own in rises]) / steps

    @property
    def _outputs(self) -> list[np.ndarray]:
        return list(filter(is_floating, self.centre))

    def _rises_along(self, tangents: Sequence[np.ndarray | None]) -> Callable[[float], np.ndarray]:
        def joined(step: float) -> np.ndarray:
            moved = _along(self.arrays, tangents, step)
            return np.concatenate([y.ravel() for y in self.calls.rises(self.arrays, self.centre, moved)])

        return functools.cache(joined)

    def _at_steps(self, tangents: Sequence[np.ndarray | None]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        along = self._rises_along(tangents)

        def rise(chosen: np.ndarray, steps: np.ndarray) -> np.ndarray:
            found = np.zeros(len(chosen), np.result_type(*self._outputs))
            for step in np.unique(steps):
                found[steps == step] = along(step)[chosen[steps == step]]
            return found

        return rise

    @functools.cached_property
    def kinked(self) -> np.ndarray:
        """The rows of results that are not linear around the point. Along one line, a median of ties would seem so."""
        rng, step, found = np.random.default_rng(0), _short_step(self.arrays), np.zeros(len(self._sizes), bool)
        for _ in range(_TRIANGLES):
            first, second = _random_line(self.arrays, rng), _random_line(self.arrays, rng)
            third = [None if a is None or b is None else -a - b for a, b in zip(first, second, strict=True)]
            rises = np.stack([self._rises_along(line)(step) for line in (first, second, third)])
            found |= abs(rises.sum(0)) > _BENT * abs(rises).sum(0) + _SHORT**2 * self._sizes
        rows = (np.atleast_1d(own) for own in self.apart(found))
        return np.concatenate([np.broadcast_to(own.any(-1, keepdims=True), own.shape).ravel() for own in rows])

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """At which the elements of the floating results are rounded, one after another."""
        return np.concatenate([abs(y).ravel() + _usual_size(y) for y in self._outputs])

    def apart(self, joined: np.ndarray) -> list[np.ndarray]:
        """From all their elements, on the last axis, to an array for each floating result."""
        parts = np.split(joined, np.cumsum([y.size for y in self._outputs])[:-1], -1)
        return [part.reshape(joined.shape[:-1] + y.shape) for part, y in zip(parts, self._outputs, strict=True)]

    def slopes_along(self, tangents: Sequence[np.ndarray | None]) -> Slopes:
        """Of all elements of the floating results, one after another."""
        moved = [_usual_size(x) for x, t in zip(self.arrays, tangents, strict=True) if t is not None]
        reach = np.full(len(self._sizes), max(moved, default=0))
        return slopes_of(self._at_steps(tangents), np.where(self.kinked, np.nan, self._sizes), reach, self.calls.eps)

    def one_sided_along(self, tangents: Sequence[np.ndarray | None], steps: np.ndarray) -> np.ndarray:
        if not self.centre:
            return np.full(len(steps), np.nan)
        return self._at_steps(tangents)(np.arange(len(steps)), steps) / steps


def gradient_of(
    layers: Sequence[Whole], position: int, elements: np.ndarray, cotangents: Sequence[Arrays]
) -> tuple[np.ndarray, np.ndarray]:
    """A stack with the gradient at the first layer and its draws at the others, and its error. The rest is NaN."""
    x = layers[0].arrays[position]
    stack, error = np.full((len(layers), x.size), np.nan, x.dtype), np.zeros(x.size)
    if x.size > 1 and layers[0].kinked.any():  # which is then likely to be at a tie, or at zero
        numbers, counts = np.unique(abs(x), return_counts=True)
        elements = elements[~np.isin(abs(x.flat[elements]), [0, *numbers[counts > 1]])]
    stack[:, elements] = 0
    for direction in _directions(x):
        value, own_error, steps = layers[0].slopes_by(position, elements, direction, cotangents[0])
        drawn = np.tile(value, (len(layers), 1))
        if len(layers) > 1:
            good, pairs = np.isfinite(value), zip(layers, cotangents, strict=True)
            rough = np.stack([own.one_sided(position, elements[good], direction, g, steps[good]) for own, g in pairs])
            drawn[:, good] += finite_part(np, rough - rough[0])
        if x.shape[-1:] == (1,):  # a row of one element has often cancelled, from terms of a size that is not known
            drawn[:, value == 0] = np.nan
        stack[:, elements] += np.conj(direction) * drawn
        error[elements] += own_error
    return stack.reshape(len(layers), *x.shape), error.reshape(x.shape)


def pushed_by(
    layers: Sequence[Whole], tangents: Sequence[Sequence[np.ndarray | None]]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The same of the forward-mode derivative of each floating result."""
    value, error, steps = layers[0].slopes_along(tangents[0])
    stack = np.tile(value, (len(layers), 1))
    if len(layers) > 1:
        rough = np.stack([own.one_sided_along(t, steps) for own, t in zip(layers, tangents, strict=True)])
        stack += finite_part(np, rough - rough[0])
    each = zip(layers[0].apart(stack), layers[0].apart(error), filter(is_floating, layers[0].centre), strict=True)
    return [(own if np.iscomplexobj(y) else own.real, its_error) for own, its_error, y in each]
