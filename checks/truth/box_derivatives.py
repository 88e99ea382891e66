"""The gradient and the forward-mode derivative of a black box, and how far each may be off.

Complex numbers move in their two parts, and gradients follow JAX's convention.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from checks.core.formats import FLOAT32, is_floating
from checks.truth.box_calls import Arrays, Calls
from checks.truth.box_slopes import Slopes, slopes_of
from checks.truth.draws import finite_part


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
            moved = [x if t is None else x + step * t for x, t in zip(self.arrays, tangents, strict=True)]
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

    def slopes_along(self, tangents: Sequence[np.ndarray | None]) -> Slopes:
        """Of all elements of the floating results, one after another."""
        sizes = np.concatenate([abs(y).ravel() + _usual_size(y) for y in self._outputs])
        moved = [_usual_size(x) for x, t in zip(self.arrays, tangents, strict=True) if t is not None]
        reach = np.full(len(sizes), max(moved, default=0))
        return slopes_of(self._at_steps(tangents), sizes, reach, self.calls.eps)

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
    stack[:, elements] = 0
    for direction in _directions(x):
        value, own_error, steps = layers[0].slopes_by(position, elements, direction, cotangents[0])
        drawn = np.tile(value, (len(layers), 1))
        if len(layers) > 1:
            good, pairs = np.isfinite(value), zip(layers, cotangents, strict=True)
            rough = np.stack([own.one_sided(position, elements[good], direction, g, steps[good]) for own, g in pairs])
            drawn[:, good] += finite_part(np, rough - rough[0])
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
    found, start = [], 0
    for y in filter(is_floating, layers[0].centre):
        part, start = slice(start, start + y.size), start + y.size
        own = stack[:, part] if np.iscomplexobj(y) else stack[:, part].real
        found.append((own.reshape(len(layers), *y.shape), error[part].reshape(y.shape)))
    return found
