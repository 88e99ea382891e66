"""What was seen of an array while it was gathered: how ranks held it, and where it departs from the reference."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.layers import Crossing, Key
from checks.frameworks.numbers import Numbers
from checks.models.closeness import as_rows
from checks.models.gathering.options import Held, Option, Sums, distance, sums_by_token, sums_of
from checks.models.gathering.sequences import NONE

_FEWEST_TOKENS = 8  # of a piece that is judged by itself. Those of one token share much of their rounding.
_STANDS_OUT = 1.2  # times the relative error of the whole array, which would show a smaller one as well
_SMALL_TOKEN = 1 / 2  # of the usual one. The error of a smaller token is taken relative to this.


class Token(NamedTuple):
    error: float  # relative
    call: int  # of the candidate's layer
    place: tuple[int, ...]  # in the reference's grid


@dataclasses.dataclass
class Sighting:
    held: Held = Held.COPIES
    calls: int = 1  # of the candidate's layer, on each rank
    tokens: list[Token] = dataclasses.field(default_factory=list)  # each that is further off than all before it
    ranks: dict[int, float] = dataclasses.field(default_factory=dict)  # the relative error of each
    ranks_differ: bool = False  # though they should hold copies
    is_a_share: bool = False  # they do, and their sum or their mean would be right
    slope: float = 1  # the regression on the reference's
    is_a_multiple: bool = False  # the slope explains nearly all of the difference
    has_another_bias: bool = False  # all its rows are off by the same
    tilt: float = 0  # the regression of the difference on the reference's, in the piece where that is largest
    tilted: Any = ...  # the index of that piece
    worst: Any = None  # the index of the piece that is furthest off, if it stands out

    def note_slope(self, x: Any, due: Any, numbers: Numbers) -> None:
        sums = sums_of(x, due, numbers)
        self.slope, self.is_a_multiple = float(sums.slope), sums.is_a_multiple

    def note_slope_behind_a_bias(self, x: Any, due: Any, numbers: Numbers) -> None:
        """A bias drops out of the differences between rows."""
        x, due = numbers.wide(as_rows(x)), numbers.wide(as_rows(due))
        self.note_slope(x[1:] - x[:-1], due[1:] - due[:-1], numbers)

    def note_tokens(self, option: Option, own: Any, numbers: Numbers) -> list[float]:
        """Returns the relative error of each group of ranks."""
        (split, _, call), form = option.layout.pieces, option.layout.form
        assert form and split.tokens
        sums, pieces = sums_by_token(option, own, numbers)
        self._note_first_tokens(sums, pieces, split.tokens.sources[call].shape)
        if form.axes and is_floating(own):
            self._note_pieces(sums, pieces, lambda is_taken: form.index_of(np.flatnonzero(is_taken), own.shape))
        return list(sums.grouped(pieces // self.calls, len(split.groups)).distance)

    def _note_first_tokens(self, sums: Sums, pieces: np.ndarray, grid: Sequence[int]) -> None:
        errors = sums._replace(sizes=np.maximum(sums.sizes, _SMALL_TOKEN**2 * sums.sizes.mean())).distance
        rows = np.flatnonzero(pieces != NONE)
        largest = 0
        for row in rows[np.argsort(pieces[rows] % self.calls, kind="stable")]:
            if errors[row] > largest:
                largest, place = errors[row], tuple(map(int, np.unravel_index(row, grid)))
                self.tokens.append(Token(largest, int(pieces[row] % self.calls), place))

    def _note_pieces(self, sums: Sums, pieces: np.ndarray, index_of: Callable[[np.ndarray], Any]) -> None:
        """Finds those that the others may hide: a long prompt hides a few decoded tokens, and in a mean of means
        the pieces that are too large make up for those that are too small. All short pieces count as one.
        """
        counts = np.bincount(pieces[pieces != NONE], minlength=1)
        is_long, short = np.append(counts >= _FEWEST_TOKENS, False), len(counts)
        pieces = np.where(is_long[pieces] | (pieces == NONE), pieces, short)
        if len(np.unique(pieces[pieces != NONE])) < 2:
            return
        each, whole = sums.grouped(pieces, short + 1), sums.grouped(np.minimum(pieces, 0), 1)
        tilts = (each.slope - 1) * is_long
        self.tilt, self.tilted = tilts[abs(tilts).argmax()], index_of(pieces == abs(tilts).argmax())
        if each.distance.max() > _STANDS_OUT * whole.distance[0]:
            self.worst = index_of(pieces == each.distance.argmax())


def by_block(x: Any, own: Any, blocks: Mapping[int, Any], numbers: Numbers) -> dict[int, float]:
    return {rank: distance(x[block], own[block], numbers) for rank, block in blocks.items()}


class Seen(NamedTuple):
    """All that was seen while a recording was gathered."""

    sightings: Mapping[Crossing, Sighting]  # in the order in which the reference has made them
    other_integers: Mapping[Key, str]  # a sentence for each layer of the reference that the candidate gives others
    wrong_shards: Mapping[str, Sequence[int]]  # for a leaf, the ranks that hold other numbers than the reference does
    pieces: int  # calls and ranks, whose gradients are added up at a parameter
    steps: int  # and those of one sequence, whose gradients are added up inside a layer with a history
    padding: int  # tokens that were left out of a result
    averaged: int  # the parts of a result whose gradients count by their mean
