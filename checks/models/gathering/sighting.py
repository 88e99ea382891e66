"""What was seen of an array while it was gathered: how ranks held it, and where it departs from the reference."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.frameworks.layers import Crossing, Key
from checks.frameworks.numbers import Numbers
from checks.models.gathering.options import CLOSE, Held, Option, distance, squares
from checks.models.gathering.sequences import NONE


class Token(NamedTuple):
    error: float  # relative
    call: int  # of the candidate's layer
    place: tuple[int, ...]  # in the reference's grid


@dataclasses.dataclass
class Sighting:
    held: Held = Held.COPIES
    calls: int = 1  # of the candidate's layer, on each rank
    tokens: Sequence[Token] = ()  # in the candidate's order: each that is further off than all before it
    ranks: dict[int, float] = dataclasses.field(default_factory=dict)  # the relative error of each
    ranks_differ: bool = False  # though they should hold copies
    is_a_share: bool = False  # they do, and their sum or their mean would be right
    slope: float = 1  # the regression on the reference's
    is_a_multiple: bool = False  # the slope explains nearly all of the difference

    def note_slope(self, x: Any, due: Any, numbers: Numbers) -> None:
        self.slope, rest = slope_of(x, due, numbers)
        self.is_a_multiple = rest <= CLOSE


def slope_of(x: Any, due: Any, numbers: Numbers) -> tuple[float, float]:
    """The regression of an array on the one that is due, and the relative error that this leaves."""
    sums, flat, due = np.zeros(3), x.reshape(-1), due.reshape(-1)
    for first in range(0, len(flat), numbers.at_once(x)):
        a, b = (numbers.wide(y[first : first + numbers.at_once(x)]) for y in (flat, due))
        sums += [float((p * q.conj()).real.sum()) for p, q in ((a, a), (a, b), (b, b))]
    own, mixed, other = sums
    if not (own and other and np.isfinite(sums).all()):
        return math.nan, math.nan
    return mixed / other, math.sqrt(max(1 - mixed**2 / (own * other), 0))


def by_block(x: Any, own: Any, blocks: Mapping[int, Any], numbers: Numbers) -> dict[int, float]:
    return {rank: distance(x[block], own[block], numbers) for rank, block in blocks.items()}


def by_token(option: Option, own: Any, numbers: Numbers) -> tuple[list[Token], list[float]]:
    """The tokens for a Sighting, and the relative error of each group of ranks."""
    (split, calls, call), form, source = option.layout.pieces, option.layout.form, option.source
    assert form and split.tokens and source is not None
    errors, sizes = squares(form.table_of(option.array, numbers), form.table_of(own, numbers), numbers)
    rows = np.flatnonzero(source != NONE)
    rows = rows[np.argsort(source[rows], kind="stable")]
    groups, own_calls = np.divmod(split.tokens.calls_of(source[rows]), len(calls))
    sizes = np.maximum(sizes, sizes.mean() / 4 + np.finfo(float).tiny)  # a small token is no reason for a large error
    tokens = [Token(0, 0, ())]
    for i in np.argsort(own_calls, kind="stable"):
        if (error := math.sqrt(errors[rows[i]] / sizes[rows[i]])) > tokens[-1].error:
            place = np.unravel_index(rows[i], split.tokens.sources[call].shape)
            tokens.append(Token(error, int(own_calls[i]), tuple(map(int, place))))
    sums = [np.bincount(groups, x[rows], len(split.groups)) for x in (errors, sizes)]
    return tokens[1:], list(np.sqrt(sums[0] / sums[1]))


class Seen(NamedTuple):
    """All that was seen while a recording was gathered."""

    sightings: Mapping[Crossing, Sighting]  # in the order in which the reference has made them
    other_integers: Mapping[Key, str]  # a sentence for each layer of the reference that the candidate gives others
    wrong_shards: Mapping[str, Sequence[int]]  # for a leaf, the ranks that hold other numbers than the reference does
    padding: int  # tokens that were left out of a result
    averaged: int  # the parts of a result whose gradients count by their mean
