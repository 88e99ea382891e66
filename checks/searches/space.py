"""The inputs that a search may try. Each is one row of real numbers, which hold all the arguments that vary."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import Format, join, narrow
from refops.toolkit import widen

_SIGN_BIT = np.int64(-(2**63))


@dataclasses.dataclass(frozen=True)
class Variable:
    """An argument that varies. `example` has the shape that it is given in one sample."""

    position: int
    name: str
    example: np.ndarray
    domain: Domain

    @property
    def format(self) -> Format:
        return Format.of(self.example.dtype)

    @property
    def is_complex(self) -> bool:
        return self.example.dtype.kind == "c"

    @property
    def width(self) -> int:
        """Its real numbers. The imaginary parts come after all the real ones."""
        return self.example.size * (2 if self.is_complex else 1)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the largest number of its format inside its domain."""
        format = self.format
        low, high = np.clip([self.domain.low, self.domain.high], -format.largest, format.largest)
        up, down = math.ceil(low / format.gap(np, low)), math.floor(high / format.gap(np, high))
        least, largest = float(up * format.gap(np, low)), float(down * format.gap(np, high))
        if least > largest:
            raise UsageError(f"No {format.name} number lies between the bounds of {self.name}. Widen them.")
        return least, largest

    def to_numbers(self, stack: np.ndarray) -> np.ndarray:
        flat = widen(stack).reshape(len(stack), -1)
        return np.concatenate([flat.real, flat.imag], 1) if self.is_complex else flat

    def to_stack(self, numbers: np.ndarray) -> np.ndarray:
        flat = join(*np.split(numbers, 2, 1)) if self.is_complex else numbers
        return flat.reshape(len(numbers), *self.example.shape)

    def fitted(self, numbers: np.ndarray) -> np.ndarray:
        """In its format and its domain. Subnormal numbers become zero, since many devices take them for that."""
        numbers = np.clip(np.nan_to_num(numbers), *self.bounds)
        if self.domain.structure:
            numbers = np.nan_to_num(self.to_numbers(self.domain.restored(np, self.to_stack(numbers))))
        numbers = np.clip(self.format.round(numbers), *self.bounds)
        return np.clip(np.where(abs(numbers) < self.format.tiny, 0.0, numbers), *self.bounds)


class Space:
    """`examples` are all the arrays of one sample, those that do not vary too."""

    def __init__(self, examples: Sequence[np.ndarray], variables: Sequence[Variable]) -> None:
        self.examples, self.variables = examples, variables
        self._ends = np.cumsum([variable.width for variable in variables])
        self.example = self.joined([one.to_numbers(one.example[None]) for one in variables])

    @property
    def is_of_numbers(self) -> bool:
        """Whether each variable is a single number, and no array."""
        return all(variable.example.size == 1 for variable in self.variables)

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, self._ends[:-1], 1)

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Rows that may be tried, from any numbers for each variable."""
        count = max(map(len, parts))
        fitted = [variable.fitted(own) for variable, own in zip(self.variables, parts, strict=True)]
        return np.concatenate([np.broadcast_to(own, (count, own.shape[1])) for own in fitted], 1)

    def fitted(self, rows: np.ndarray) -> np.ndarray:
        return self.joined(self.split(rows))

    def stacks(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each array, its samples in float64. One that does not vary has a single sample."""
        found = [widen(x)[None] for x in self.examples]
        for variable, own in zip(self.variables, self.split(rows), strict=True):
            found[variable.position] = variable.to_stack(own)
        return found

    def in_their_dtypes(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each array, a sample for each row."""
        pairs = zip(self.stacks(rows), self.examples, strict=True)
        return [np.array(np.broadcast_to(narrow(own, x.dtype), (len(rows), *x.shape))) for own, x in pairs]

    def oddness(self, rows: np.ndarray) -> np.ndarray:
        """How many powers of two its largest numbers are from 1. Of two bad inputs, the less odd is shown."""
        sizes = [abs(own).max(1) for own in self.split(rows)]
        return np.sum([abs(np.log2(np.where(size == 0, 1, size))) for size in sizes], 0)


def ordinals(numbers: np.ndarray) -> np.ndarray:
    """Float64's bit patterns, counted from zero to both sides."""
    bits = np.ascontiguousarray(numbers, float).view("int64")
    return np.where(bits < 0, _SIGN_BIT - bits, bits)


def between(a: np.ndarray, b: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The numbers that lie at these shares of the way from a to b, counted in bit patterns."""
    start, end = ordinals(a), ordinals(b)
    has_one_sign = (start < 0) == (end < 0)  # then the difference is exact
    way = np.where(has_one_sign, (end - start).astype(float), end.astype(float) - start) * shares
    half = (way / 2).astype("int64")  # the whole way may be too long for an integer
    reached = start + half + np.rint(way - half).astype("int64")
    return np.where(reached < 0, _SIGN_BIT - reached, reached).view(float)
