"""A map between many millions of numbers, as one between a few hundred.

Each argument is cut into a few blocks, and a block moves only along one random direction, by a number of its own. A
large output is summed in blocks, with random weights. Every element has a part in these, so a wrong one still shows.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from checks.cases.numbers import direction
from checks.core.formats import Format
from checks.differences.real_map import Arrays, RealMap

_BLOCKS_IN_AN_ARGUMENT = 4  # with one, its slope could be near zero by chance; each halving costs 36 calls on a fault
_BLOCKS_IN_AN_OUTPUT = 2**12  # each takes a step of its own, so that one kink spoils few elements
_PERIOD = 65_521  # after which the direction repeats. It is a prime, so no row's length fits it, and it fits a cache.


def usual_size(x: np.ndarray) -> float:
    """Steps follow each array's magnitude up to 1: beyond that, features are rarely any wider."""
    sizes = np.where(np.isfinite(x), np.abs(x), x.dtype.type(0))
    return min(float(sizes.mean(dtype=float)), 1) if sizes.any() else 1


class _Cut:
    """One array in blocks. Each lies along `pattern`, repeated."""

    def __init__(self, shape: tuple[int, ...], most: int, pattern: np.ndarray, length: float) -> None:
        size = math.prod(shape)
        self.shape, self.count, self._pattern, self._length = shape, min(size, most), pattern, length
        self._ends = [size * i // max(self.count, 1) for i in range(self.count + 1)]

    def _pieces(self) -> Iterator[tuple[int, slice, np.ndarray]]:
        for block, (start, stop) in enumerate(itertools.pairwise(self._ends)):
            for first in range(start, stop, _PERIOD):
                count = min(_PERIOD, stop - first)
                yield block, slice(first, first + count), self._pattern[:count]

    def spread(self, numbers: np.ndarray, out: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """Writes `start`, moved by these numbers, into `out`."""
        flat, base = out.reshape(-1), None if start is None else start.reshape(-1)
        for block, where, pattern in self._pieces():
            np.multiply(pattern, numbers[block] * self._length, out=flat[where])
            if base is not None:
                flat[where] += base[where]
        return out

    def summed(self, x: np.ndarray) -> np.ndarray:
        sums, flat = np.zeros(self.count), x.reshape(-1)
        for block, where, pattern in self._pieces():
            sums[block] += flat[where] @ pattern
        return sums * self._length


class Blocks:
    """`whole` around `arrays`, which is where every argument of this map is 1."""

    def __init__(self, whole: RealMap, arrays: Arrays, rng: np.random.Generator) -> None:
        self._whole, self._arrays, self._rng = whole.without_copies(), arrays, rng
        pattern, weights = (direction(rng, _PERIOD, np.dtype(float)) for _ in range(2))
        self._arguments = [_Cut(x.shape, _BLOCKS_IN_AN_ARGUMENT, pattern, usual_size(x)) for x in arrays]
        values = whole.values(arrays)
        self._masked = [np.flatnonzero(np.isinf(y)) for y in values]
        # A block's sum is about as large as one of its elements.
        lengths = [math.sqrt(_BLOCKS_IN_AN_OUTPUT / max(y.size, _BLOCKS_IN_AN_OUTPUT)) for y in values]
        self._outputs = [_Cut(y.shape, _BLOCKS_IN_AN_OUTPUT, weights, n) for y, n in zip(values, lengths, strict=True)]

    @property
    def format(self) -> Format:
        return self._whole.format

    @property
    def centre(self) -> list[np.ndarray]:
        return [np.ones(cut.count) for cut in self._arguments]

    @functools.cached_property
    def _scratch(self) -> list[np.ndarray]:
        return [np.empty(x.shape) for x in self._arrays]

    def release(self) -> None:
        """Gives back its memory until it is next called."""
        vars(self).pop("_scratch", None)

    def _moved(self, xs: Arrays) -> list[np.ndarray]:
        each = zip(self._arguments, xs, self._scratch, self._arrays, strict=True)
        return [cut.spread(x - 1, out, start) for cut, x, out, start in each]

    def _summed(self, outputs: Arrays) -> list[np.ndarray]:
        each = zip(self._outputs, outputs, self._masked, strict=True)
        return [cut.summed(_cleared(y, masked)) for cut, y, masked in each]

    def whole_cotangents(self, cotangents: Arrays) -> list[np.ndarray]:
        each = zip(self._outputs, cotangents, self._masked, strict=True)
        return [_cleared(cut.spread(g, np.empty(cut.shape)), masked) for cut, g, masked in each]

    def values(self, xs: Arrays) -> list[np.ndarray]:
        return self._summed(self._whole.values(self._moved(xs)))

    def pull(self, xs: Arrays, cotangents: Arrays) -> list[np.ndarray]:
        gradients = self._whole.pull(self._moved(xs), self.whole_cotangents(cotangents))
        return [cut.summed(g) for cut, g in zip(self._arguments, gradients, strict=True)]

    def push(self, xs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        return self._summed(self._whole.push(self._moved(xs), self._whole_tangents(tangents)))

    def _whole_tangents(self, tangents: Arrays) -> list[np.ndarray]:
        return [cut.spread(t, np.empty(cut.shape)) for cut, t in zip(self._arguments, tangents, strict=True)]

    def pushed(self, tangents: Arrays) -> "Blocks":
        self.release()
        return Blocks(self._whole.pushed(self._whole_tangents(tangents)), self._arrays, self._rng)

    def gradient(self, cotangents: Arrays) -> "Blocks":
        self.release()
        return Blocks(self._whole.gradient(self.whole_cotangents(cotangents)), self._arrays, self._rng)


def _cleared(y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """An infinite output, such as a masked logit, would hide the rest of its block."""
    if not positions.size:
        return y
    other = np.array(y)
    other.flat[positions] = 0
    return other
