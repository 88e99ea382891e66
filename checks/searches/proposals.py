"""The inputs with which a search begins, and those that it tries near an input that it has."""

import numpy as np

from checks.core.domains import Structure
from checks.searches.space import Space, Variable, between

_ORDINARY = 2.0**-12, 2.0**10  # most functions bend between these sizes, and exp leaves float64's range
_NEAR_AN_END = 4


def _even_in_bits(variable: Variable, rng: np.random.Generator, count: int, sizes: tuple[float, float]) -> np.ndarray:
    """Numbers of its domain with these sizes, or of any size if it has none such. They come in no order."""
    (low, high), (least, largest) = variable.bounds, sizes
    spans = [(max(low, -largest), min(high, -least)), (max(low, least), min(high, largest))]
    spans = [(a, b) for a, b in spans if a <= b] or [(low, high)]
    lengths = np.array([abs(np.log2(abs(b) or least) - np.log2(abs(a) or least)) + 1e-9 for a, b in spans])
    places = (rng.permutation(count) + rng.random(count)) / count * lengths.sum()
    is_later = (places >= lengths[0]).astype(int) * (len(spans) - 1)
    starts, ends = np.array(spans)[is_later].T
    return between(starts, ends, (places - lengths[0] * is_later) / lengths[is_later])


def _numbers(variable: Variable, rng: np.random.Generator, count: int) -> np.ndarray:
    """From its whole range, the sizes that cancel against 1, the ordinary ones, and evenly spaced in value."""
    (low, high), format = variable.bounds, variable.format
    ends = [low, high, 0, 1, -1, format.tiny, -format.tiny]
    whole_range = _even_in_bits(variable, rng, count // 4, (format.tiny, format.largest))
    middle = _even_in_bits(
        variable, rng, count // 4, (max(format.eps**2, format.tiny), min(format.eps**-2, format.largest))
    )
    ordinary = _even_in_bits(variable, rng, count // 3, _ORDINARY)
    first, last = (low, high) if high / 2 - low / 2 < _ORDINARY[1] ** 2 else np.clip([-32, 32], low, high)
    even = rng.uniform(first, last, count)
    return rng.permutation(np.concatenate([ends, whole_range, middle, ordinary, even])[:count])


def _extremes(variable: Variable, rng: np.random.Generator, count: int) -> np.ndarray:
    """Half are from its whole range, and the others from its two ends, where a step may underflow or overflow."""
    tiny, largest = variable.format.tiny, variable.format.largest
    spans = [(tiny, largest), (tiny, largest), (tiny, tiny * _NEAR_AN_END), (largest / _NEAR_AN_END, largest)]
    return np.choose(rng.integers(len(spans), size=count), [_even_in_bits(variable, rng, count, one) for one in spans])


def _of_numbers(space: Space, rng: np.random.Generator, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    columns = [variable for variable in space.variables for _ in range(variable.width)]
    if len(columns) == 1:
        return [np.sort(_numbers(columns[0], rng, count))[:, None]], space.example
    lines = []
    for i, variable in enumerate(columns):  # each number by itself, from the example on
        line = np.repeat(space.example, count // 4 // len(columns) + 2, 0)
        line[:, i] = np.sort(_numbers(variable, rng, len(line)))
        lines.append(line)
    apart = np.stack([_numbers(variable, rng, count // 2) for variable in columns], 1)
    extreme = np.stack([_extremes(variable, rng, count // 8) for variable in columns], 1)
    # Formulas cancel where two numbers are nearly equal, or where one is small beside the other.
    first = apart[: count // 4, rng.integers(len(columns)), None]
    shape, bits = (len(first), len(columns)), columns[0].format.fraction_bits
    small = rng.choice([-1, 1], shape) * 2.0 ** -rng.uniform(0, bits + 8, shape)
    related = first * np.choose(rng.integers(4, size=shape), [1, 1 + small, small - 1, small])
    return lines, np.concatenate([space.example, apart, extreme, related])


def _arrays(variable: Variable, rng: np.random.Generator, count: int) -> np.ndarray:
    """Arrays of every scale: noise, noise of one sign, a mean that dwarfs its spread, and sizes that differ widely."""
    shape, bits = (count, variable.width), variable.format.fraction_bits
    noise, spread = rng.normal(size=shape), 2.0 ** -rng.uniform(0, bits, (count, 1))
    uneven = noise * 2.0 ** -(rng.random(shape) * rng.uniform(0, bits, (count, 1)))
    patterns = np.choose(rng.integers(4, size=(count, 1)), [noise, abs(noise), 1 + spread * noise, uneven])
    if variable.domain.structure is Structure.POSITIVE_DEFINITE:
        factors = variable.to_stack(patterns)
        return variable.to_numbers(factors @ factors.mT.conj()) * abs(_numbers(variable, rng, count))[:, None]
    return patterns * _numbers(variable, rng, count)[:, None]


def _of_arrays(space: Space, rng: np.random.Generator, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The lines follow the scale of the whole input, by which a function may choose its formula."""
    first = space.variables[0]
    scales = np.unique(abs(_numbers(first, rng, count // 4)))[:, None]
    noise = rng.normal(size=space.example.shape)
    patterns = [space.example] if first.domain.structure else [space.example, noise]
    lines = [scales * pattern / (abs(pattern).max() or 1) for pattern in patterns]
    others = space.joined([_arrays(variable, rng, count // 2) for variable in space.variables])
    return lines, np.concatenate([space.example, others])


def first_inputs(space: Space, rng: np.random.Generator, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """About so many rows: some in *lines*, along which neighbours lie next to each other, and the others."""
    lines, others = (_of_numbers if space.is_of_numbers else _of_arrays)(space, rng, count)
    return list(map(space.fitted, lines)), space.fitted(others)


def near(space: Space, rng: np.random.Generator, rows: np.ndarray, reach: float, each: int) -> np.ndarray:
    """So many rows for each of these, within `reach` powers of two. Some move all numbers alike, and some a few."""
    rows = np.repeat(rows, each, 0)
    alike, apart = rng.uniform(-1, 1, (len(rows), 1)), rng.uniform(-1, 1, rows.shape)
    some = apart * (rng.random(rows.shape) < 0.5) if rows.shape[1] > 1 else apart
    return space.fitted(rows * 2.0 ** (reach * np.choose(rng.integers(3, size=(len(rows), 1)), [alike, apart, some])))
