"""Values for ops that work on rows. A recipe fills one array; `axes` are the axes that a row runs along."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from checks.cases.numbers import LARGEST, magnitudes, signs, smallest_ordinary
from checks.core.case import CONFIDENT, NOISE
from checks.core.formats import Format

HALVES = "ties.halves"
_MANY = 0.4  # the share of the elements that a random mask hides, or that are zeros
# Of a confident score in each row in turn, beyond the logarithm of the row's length. The other scores add 0.5 to that.
_LEADS = (8.0, 7.0, 7.5, 6.5)


@dataclasses.dataclass(frozen=True)
class RowMaker:
    rng: np.random.Generator
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: np.dtype

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def normal(self) -> np.ndarray:
        return np.asarray(self.rng.normal(size=self.shape))

    def per_row(self, values: Callable[[tuple[int, ...]], np.ndarray]) -> np.ndarray:
        return np.broadcast_to(values(tuple(1 if i in self.axes else n for i, n in enumerate(self.shape))), self.shape)

    def _numbered(self, within: bool) -> np.ndarray:
        kept = [n if (i in self.axes) == within else 1 for i, n in enumerate(self.shape)]
        return np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), self.shape)

    def place(self) -> np.ndarray:
        """Each element's position in its row."""
        return self._numbered(within=True)

    def chosen_rows(self) -> np.ndarray:
        """The first row and every third after it."""
        return self._numbered(within=False) % 3 == 0

    def leading(self) -> np.ndarray:
        """All but the last eighth of each row."""
        return self.place() < self.length - max(self.length // 8, 1)

    def somewhere(self) -> np.ndarray:
        """One element of each row."""
        return self.place() == self.per_row(lambda shape: self.rng.integers(max(self.length, 1), size=shape))

    def with_value(self, value: float, where: np.ndarray) -> np.ndarray:
        return np.where(where, value, self.normal())

    def around(self, mean: float, spread: float) -> np.ndarray:
        return (
            self.per_row(lambda shape: signs(self.rng, shape) * self.rng.uniform(0.7, 0.99, shape)) * mean
            + spread * self.normal()
        )


def hidden(r: RowMaker, pattern: str) -> np.ndarray:
    """The positions that a mask removes. Only `all` leaves a row with nothing."""
    if pattern == "leading":
        return r.chosen_rows() & r.leading()
    if pattern == "all":
        return r.chosen_rows()
    return (r.rng.random(r.shape) < _MANY) & ~r.somewhere()


def confident(r: RowMaker, chosen: np.ndarray) -> np.ndarray:
    """Scores whose softmax leaves about a thousandth to all but the `chosen` one, as for an easy token."""
    lead = math.log(max(r.length, 1)) + r.per_row(lambda shape: np.resize(_LEADS, shape))
    return np.where(chosen, lead, r.normal())


RECIPES: dict[str, Callable[[RowMaker], np.ndarray]] = {
    "random": lambda r: r.normal(),
    "random.rising": lambda r: r.normal() + 12 * r.place() / max(r.length, 1) - 6,  # later blocks raise a running max
    NOISE: lambda r: r.normal(),
    "small.1e-3": lambda r: 1e-3 * r.normal(),  # where an eps matters
    "small.1e-7": lambda r: 10 * smallest_ordinary(r.dtype) * r.normal(),
    # With those around them, a ladder: code that picks a branch by the size of its whole input meets each branch.
    "small.1e-2": lambda r: 1e-2 * r.normal(),
    "small.3e-2": lambda r: 3e-2 * r.normal(),
    "small.1e-1": lambda r: 1e-1 * r.normal(),
    "small.3e-1": lambda r: 3e-1 * r.normal(),
    "large.3": lambda r: 3 * r.normal(),
    "large.10": lambda r: 10 * r.normal(),
    "large.30": lambda r: 30 * r.normal(),
    "large.300": lambda r: 300 * r.normal(),
    "large.1e4": lambda r: r.rng.uniform(-LARGEST, LARGEST, r.shape),
    "large+small": lambda r: magnitudes(r.rng, r.shape, smallest_ordinary(r.dtype), LARGEST),
    "zeros.all": lambda r: np.zeros(r.shape),
    "zeros.rows": lambda r: r.with_value(0, r.chosen_rows()),
    "zeros.one": lambda r: r.with_value(0, r.somewhere()),
    "zeros.many": lambda r: r.with_value(0, r.rng.random(r.shape) < _MANY),
    "ties": lambda r: r.rng.integers(-2, 3, r.shape).astype(float),
    HALVES: lambda r: r.rng.integers(-12, 13, r.shape) / 2,  # exactly on the thresholds that people choose
    "constant.unit": lambda r: r.around(1, 0),
    "constant.1e3": lambda r: r.around(1500, 0),
    "large_mean.10": lambda r: r.around(10, 1),
    "large_mean.100": lambda r: r.around(120, 1),
    "large_mean.1e3": lambda r: r.around(1500, 1),
    "large_mean.1e4": lambda r: r.around(LARGEST, 1),
    "tiny_variance.1e-3": lambda r: r.around(1, 1e-3),
    "tiny_variance.1e-2": lambda r: r.around(50, 1e-2),
    "one_sign.positive": lambda r: r.rng.uniform(0.5, 1.5, r.shape),
    "one_sign.negative": lambda r: -r.rng.uniform(2, 5, r.shape),
    "one_sign.far": lambda r: -r.rng.uniform(0.5, 1, r.shape) * LARGEST,  # below any finite stand-in for -inf
    CONFIDENT: lambda r: confident(r, r.somewhere()),
    "nan": lambda r: r.with_value(np.nan, r.chosen_rows() & r.somewhere()),
    "nan.first": lambda r: r.with_value(np.nan, r.chosen_rows() & (r.place() == 0)),
    "nan.last": lambda r: r.with_value(np.nan, r.chosen_rows() & (r.place() == r.length - 1)),
    "nan.rows": lambda r: r.with_value(np.nan, r.chosen_rows()),
    "masked": lambda r: r.with_value(-np.inf, hidden(r, "random")),
    "masked.leading": lambda r: r.with_value(-np.inf, hidden(r, "leading")),
    "masked.all": lambda r: r.with_value(-np.inf, hidden(r, "all")),
    "inf": lambda r: r.with_value(np.inf, r.chosen_rows() & r.somewhere()),
    "range.high": lambda r: r.rng.uniform(-1, 1, r.shape) * Format.of(r.dtype).largest ** 0.8,
    "range.low": lambda r: r.normal() * Format.of(r.dtype).tiny ** 0.8,
    "subnormal": lambda r: r.rng.uniform(-1, 1, r.shape) * Format.of(r.dtype).tiny,
}


def near_one(x: np.ndarray, length: int) -> np.ndarray:
    """Factors whose product over a row stays within e^±8. Zeros, signs and NaN are kept."""
    with np.errstate(all="ignore"):
        return np.sign(x) * np.exp(np.tanh(np.log(np.abs(x))) * min(0.5, 8 / max(length, 1)))
