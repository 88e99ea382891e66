"""Values for elementwise ops. Each family is a table with one column per real input."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.cases.numbers import LARGEST, into_domain, magnitudes, ordinary, signs, smallest_ordinary
from checks.core.formats import Format, narrow
from refops.toolkit import Arg

_LANDMARKS = [0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 6, 20]  # where activations have kinks, and kernels switch formulas
_MOST_ROWS = 1024  # of special values in one table: the usual length of an elementwise case
_MOST_COMBINATIONS = 8 * _MOST_ROWS  # beyond these, combinations of special values are sampled and not listed
_LEAST_ROWS = 64  # that each group of special values keeps
_OUTSIDE_THE_DOMAIN = 0.2  # the share of a C99 function's inputs over the whole range that may leave its domain
_PAST_EXP = 120  # half of the large inputs stay below this, around where eˣ overflows in float32


class Pointwise:
    """A complex argument takes two columns."""

    def __init__(self, args: Sequence[Arg], format: Format, c99: bool, landmarks: Sequence[float]) -> None:
        self.args, self.c99, self.format = list(args), c99, format
        self.dtype = np.dtype(format.name)
        given = [x for x in landmarks if 0 < abs(x) < math.inf]
        sizes = ordinary(np.array([*_LANDMARKS, *map(abs, given)], float), self.dtype)
        sizes = np.unique(narrow(np.concatenate([sizes, 1 - sizes[sizes < 0.5]]), self.dtype).astype(float))
        self.landmarks = np.concatenate([[0.0, -0.0], sizes, -sizes])

    def table(self, family: str, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Some families are lists of special values, and have as many rows as they need."""
        subnormal, tiny, largest = self.format.subnormal, self.format.tiny, self.format.largest
        if family in ("zeros", "ties", "kinks"):
            return self._at_landmarks(family, rng)
        if family in ("nan", "inf", "masked"):
            return self._specials({"nan": [np.nan], "inf": [np.inf, -np.inf], "masked": [-np.inf]}[family], rng)
        draws: dict[str, Callable[[Any], np.ndarray]] = {
            "random": lambda shape: 2 * rng.normal(size=shape),
            "one_sign": lambda shape: rng.uniform(0.5, 1.5, shape),
            "small": lambda shape: magnitudes(rng, shape, smallest_ordinary(self.dtype), 0.1),
            "large": lambda shape: np.where(
                rng.random(shape) < 0.5, magnitudes(rng, shape, 3, LARGEST), magnitudes(rng, shape, 3, _PAST_EXP)
            ),
            "range": functools.partial(self._whole_range, rng, tiny, largest),
            "subnormal": lambda shape: magnitudes(rng, shape, subnormal, tiny),
        }
        table = draws[family]((rows, len(self.args)))
        if len(self.args) > 1 and family not in ("random", "one_sign"):
            self._vary_partners(table, rng)
        folded = np.stack([into_domain(x, arg) for x, arg in zip(table.T, self.args, strict=True)], 1)
        if family in ("range", "subnormal"):
            return np.where(self.c99 & (rng.random((rows, 1)) < _OUTSIDE_THE_DOMAIN), table, folded)
        return ordinary(folded, self.dtype)

    def _whole_range(self, rng: np.random.Generator, tiny: float, largest: float, shape: Any) -> np.ndarray:
        """Also the ends of the range, where eˣ overflows, and where fractions run out."""
        eps = self.format.eps
        kinds = [
            magnitudes(rng, shape, tiny, largest),
            signs(rng, shape) * largest * rng.uniform(0.3, 1, shape),
            signs(rng, shape) * tiny * rng.uniform(1, 4, shape),
            signs(rng, shape)
            * (rng.choice([math.log(largest), math.log2(largest)], shape) + rng.uniform(-1, 1, shape)),
            magnitudes(rng, shape, 0.25 / eps, 4 / eps),
        ]
        return np.choose(rng.choice(len(kinds), shape, p=[0.76, 0.04, 0.04, 0.1, 0.06]), kinds)

    def _vary_partners(self, table: np.ndarray, rng: np.random.Generator) -> None:
        """One column of each row keeps its value; the others may become landmarks, plain numbers or its like."""
        rows = np.arange(len(table))
        kept = rng.integers(table.shape[1], size=len(table))
        own = table[rows, kept]
        alike = own[:, None] * signs(rng, table.shape) * rng.uniform(0.5, 1, table.shape)
        alike = np.where(np.abs(alike) < self.format.tiny, own[:, None], alike)
        options = [table, rng.choice(self.landmarks[2:], table.shape), 2 * rng.normal(size=table.shape), alike]
        table[...] = np.choose(rng.integers(len(options), size=(len(table), 1)), options)
        table[rows, kept] = own

    def _product(self, choices: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        allowed = [
            values if self.c99 else values[~((values < arg.low) | (values > arg.high))]
            for values, arg in zip(choices, self.args, strict=True)
        ]
        if math.prod(map(len, allowed)) > _MOST_COMBINATIONS:
            return np.stack([rng.choice(values, _MOST_COMBINATIONS) for values in allowed], 1)
        return np.array(list(itertools.product(*allowed)), float).reshape(-1, len(self.args))

    def _at_landmarks(self, family: str, rng: np.random.Generator) -> np.ndarray:
        width, marks = len(self.args), self.landmarks[2:]
        if family == "zeros":
            zeros = self.landmarks[:2]
            groups = [[zeros] * width, *([zeros if i == j else marks for j in range(width)] for i in range(width))]
            return self._sampled([self._product(group, rng) for group in groups], rng)
        if family == "ties":
            values = np.concatenate([marks, ordinary(2 * rng.normal(size=16), self.dtype)])
            inside = np.all([(values >= arg.low) & (values <= arg.high) for arg in self.args], 0)
            return np.repeat(values[inside & (width > 1), None], width, 1)
        typed = marks.astype(self.dtype)
        near = np.concatenate([np.nextafter(typed, 0 * typed), np.nextafter(typed, 2 * typed)]).astype(float)
        groups = [[marks] * width, *([near if i == j else marks for j in range(width)] for i in range(width))]
        tables = [self._product(group, rng) for group in groups]
        tables = [t[(t != t[:, :1]).any(1) | (width == 1)] for t in tables]
        return self._sampled([tables[0], np.concatenate(tables[1:])], rng)

    def _specials(self, specials: list[float], rng: np.random.Generator) -> np.ndarray:
        width, special = len(self.args), np.array(specials)
        partners = np.array([0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, *([np.nan] if np.inf in specials else [])])
        groups = [[special if i == j else partners for j in range(width)] for i in range(width)]
        table = self._sampled([self._product(group, rng) for group in [*groups, [special] * width]], rng)
        # Finite neighbours show whether a special value spills over.
        return np.concatenate([table, self.table("random", rng, len(table))]) if len(table) else table

    @staticmethod
    def _sampled(tables: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """All rows if there is room, the earlier tables having the first claim."""
        room, kept = _MOST_ROWS, []
        for i, table in enumerate(tables):
            kept.append(rng.permutation(table)[: room - _LEAST_ROWS * (len(tables) - 1 - i)])
            room -= len(kept[-1])
        return np.concatenate(kept)
