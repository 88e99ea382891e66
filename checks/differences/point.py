"""A real map at one point. Its arguments and its outputs are each handled as a single vector."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from checks.cases.numbers import direction
from checks.core.domains import Domain
from checks.core.errors import is_out_of_memory, loses_the_device
from checks.core.formats import FLOAT32, FLOAT64, Format
from checks.differences.blocks import Blocks, usual_size
from checks.differences.real_map import Arrays, RealMap
from checks.differences.search import along, only
from checks.differences.slopes import ROUNDINGS, Slope, Vector, slope

# How far a point "just beside" is, as a share of the arguments' size. It is well beyond the steps that decide.
BESIDE_IN_FLOAT64, _BESIDE_IF_NARROW = 2.0**-11, 2.0**-4
_MOST_LINES = 16  # drawn for an argument; one in three is good


def joined(arrays: Arrays) -> Vector:
    return np.concatenate([np.zeros(0), *(x.ravel() for x in arrays)])


def split(vector: Vector, like: Arrays) -> list[np.ndarray]:
    parts = np.split(vector, np.cumsum([x.size for x in like])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]


def _or_nan(compute: Callable[[], Vector], length: int) -> Vector:
    """For a point that a step may have taken out of the domain. Some functions give NaN there, and others raise."""
    try:
        return compute()
    except Exception as error:
        if loses_the_device(error) or is_out_of_memory(error):
            raise
        return np.full(length, np.nan)


def _even_weights(outputs: Arrays) -> Vector:
    """Each output counts alike, or a million logits would drown the loss beside them."""
    fewest = min((y.size for y in outputs if y.size), default=1)
    return joined([np.full(y.size, np.sqrt(fewest / y.size)) for y in outputs if y.size])


def _distance_beside(format: Format) -> float:
    return BESIDE_IN_FLOAT64 if format == FLOAT64 else _BESIDE_IF_NARROW


def off_its_bounds(x: np.ndarray, domain: Domain, format: Format) -> np.ndarray:
    """Differences need room on both sides, so an element on a bound is moved in, further than `beside` moves one."""
    low, high = domain.low, domain.high
    if not domain.declared or (low, high) == (-np.inf, np.inf):
        return x
    room = min(2 * _distance_beside(format) * usual_size(x), (high - low) / 2)
    return np.where(
        x <= low + FLOAT32.eps * abs(low), low + room, np.where(x >= high - FLOAT32.eps * abs(high), high - room, x)
    )


def element_of(name: str, is_complex: bool, x: np.ndarray, index: int) -> str:
    """With its value. `x` is in parts."""
    place = [int(n) for n in np.unravel_index(index, x.shape)]
    part = (".real", ".imag")[place.pop()] if is_complex else ""
    return f"{name}{place or ''}{part} = {float(x.flat[index]):.9g}"


@dataclasses.dataclass
class Point:
    map: RealMap | Blocks
    arrays: Arrays
    names: Sequence[tuple[str, bool]]  # of each array, and whether it is complex
    rng: np.random.Generator
    floor: float = 0.0  # a slope this small is lost in the rounding of the lower orders

    def __post_init__(self) -> None:
        self.x, self.outputs = joined(self.arrays), self.map.values(self.arrays)
        self.centre = joined(self.outputs)
        self.cotangent = direction(self.rng, len(self.centre), np.dtype(float)) * np.isfinite(self.centre)
        self.cotangent *= _even_weights(self.outputs)
        ends = itertools.accumulate((x.size for x in self.arrays), initial=0)
        self.spans = [range(start, stop) for start, stop in itertools.pairwise(ends)]
        self.scale = joined(list(map(self._scale_of, self.arrays)))
        self.is_defined = bool(np.isfinite(self.centre).all() and not (np.isnan(self.x) | (self.x == np.inf)).any())

    def _scale_of(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), np.maximum(usual_size(x), np.abs(x) * np.sqrt(self.format.eps)), 0)

    @property
    def format(self) -> Format:
        return self.map.format

    @property
    def cotangents(self) -> Arrays:
        return split(self.cotangent, self.outputs)

    def whole_cotangents(self) -> Arrays:
        """For the function's own outputs."""
        return self.map.whole_cotangents(self.cotangents) if isinstance(self.map, Blocks) else self.cotangents

    @property
    def has_elements(self) -> bool:
        """Whether each number of `x` is one of the function's own."""
        return not isinstance(self.map, Blocks)

    def gradient(self, x: Vector) -> Vector:
        return joined(self.map.pull(split(x, self.arrays), self.cotangents))

    def gradient_nearby(self, x: Vector) -> Vector:
        return _or_nan(lambda: self.gradient(x), len(x))

    def differences(self, line: Vector) -> Slope:
        def moved(step: float) -> Vector:
            return _or_nan(lambda: joined(self.map.values(split(self.x + step * line, self.arrays))), len(self.centre))

        return slope(moved, self.centre, self.cotangent, self.format, self.floor)

    def forward(self, line: Vector, x: Vector | None = None) -> tuple[float, float]:
        """The slope along a line by the forward-mode rule, and the size of its terms."""
        arrays = self.arrays if x is None else split(x, self.arrays)
        terms = (self.cotangent * joined(self.map.push(arrays, split(line, arrays))))[self.cotangent != 0]
        return float(terms.sum()), float(np.linalg.norm(terms))

    def random_line(self) -> Vector:
        return self.scale * direction(self.rng, len(self.x), np.dtype(float))

    def line_for(self, gradient: Vector | None) -> Vector:
        """A random one along which no argument's slope cancels, since that would hide an error in all its terms.

        Without a gradient, forward mode gives the slopes.
        """
        line = np.zeros(len(self.x))
        for span in filter(None, self.spans):
            own = slice(span.start, span.stop)
            for _ in range(_MOST_LINES):
                line[own] = self.scale[own] * direction(self.rng, len(span), np.dtype(float))
                claimed, size = self.forward(only(line, span)) if gradient is None else along(gradient[own], line[own])
                if not abs(claimed) < size:
                    break
        return line

    def beside(self) -> "Point":
        """A point just beside this one, inwards, where no kink is hit."""
        distance = _distance_beside(self.format)
        inwards = np.where(self.x == 0, self.scale, -np.sign(self.x) * np.minimum(self.scale, np.abs(self.x)))
        moved = self.x + inwards * distance * self.rng.uniform(0.25, 1, len(self.x))
        return dataclasses.replace(self, arrays=split(moved, self.arrays))

    def next_order(self) -> "Point":
        """The same point of the gradient."""
        return self._of_a_derivative(self.map.gradient(self.cotangents))

    def next_order_forwards(self) -> "Point":
        """The same point of the derivative along a random line, in forward mode."""
        return self._of_a_derivative(
            self.map.pushed(split(direction(self.rng, len(self.x), np.dtype(float)), self.arrays))
        )

    def _of_a_derivative(self, map: RealMap | Blocks) -> "Point":
        rounding = ROUNDINGS * FLOAT64.eps * float(np.linalg.norm(np.nan_to_num(self.cotangent * self.centre)))
        # Each derivative of a product brings another factor of the size of the arguments.
        growth = np.abs(self.x).max(where=self.scale > 0, initial=1) / (self.scale.max() or 1)
        return dataclasses.replace(self, map=map, floor=(self.floor + rounding) * growth)

    def element(self, index: int) -> tuple[str, str]:
        """The argument's name, and the element with its value."""
        i = next(i for i, span in enumerate(self.spans) if index in span)
        name, is_complex = self.names[i]
        if not self.has_elements:
            return name, f"{name}, along a random direction:"
        return name, element_of(name, is_complex, self.arrays[i], index - self.spans[i].start)
