"""Gathers the function's own results. Their layout is the user's, so only padding and ranks can change it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.frameworks.layers import Crossing, OnRanks, Port, by_rank
from checks.frameworks.numbers import NUMPY
from checks.models.gathering.gathered import Gathered
from checks.models.gathering.options import CLOSE, Held, Option, chosen, distance, total
from checks.models.gathering.pieces import Pieces, Split
from checks.models.gathering.rows import Form, forms_like
from checks.models.gathering.sequences import NONE


class AtResults:
    def __init__(self, gathered: Gathered) -> None:
        self._gathered, self._numbers = gathered, gathered.numbers
        # For the candidate's results that are laid out otherwise: where a cotangent may be, or None for everywhere.
        self.seeds: dict[Port, Any] = {}
        self.distances: dict[Crossing, float] = {}  # from the reference's
        self.padding = 0  # the most tokens that have been left out of one result

    def cross(self, crossing: Crossing, own: Any) -> None:
        if not crossing.passes:
            self._value(crossing, own)
        elif crossing.port in self._gathered.layouts:
            options = self._gathered.options(crossing, self._numbers.xp.zeros_like(own), ())
            if option := next((one for one in options if one.held is not Held.SHARES), None):
                self._gathered.arrays[Crossing(self._gathered.alignment.ports[crossing.port], crossing.passes)] = (
                    option.array
                )

    def _value(self, crossing: Crossing, own: Any) -> None:
        """Ranks may each return a share of a loss, but not of an array."""
        gathered = self._gathered
        options = [one for pieces in self._ways(own) for one in gathered.options(crossing, own, [pieces])]
        shares = [one for one in options if one.held is Held.SHARES]
        options = [one for one in options if one.held is not Held.SHARES]
        if not own.ndim:
            options += [mean for share in shares for mean in self._means(share, own)]
        if (option := chosen(options)) is None:
            return
        ours, seed = gathered.alignment.ports[crossing.port], self._seed_of(crossing, option)
        if seed is not None or gathered.run.visits.whole.ports[ours].shape != tuple(own.shape):
            self.seeds[ours] = seed
        gathered.align(crossing.port, option)
        self.distances[crossing] = option.distance
        gathered.keep(crossing, option, options, own).is_a_share = any(one.distance <= CLOSE for one in shares)
        if option.source is not None:
            self.padding = max(self.padding, int((option.source == NONE).sum()))

    def _ways(self, own: Any) -> Iterator[Pieces]:
        """Those that leave padding out come first, and so are taken where it makes no difference."""
        finder, whole = self._gathered.finder, [self._gathered.run.visits.whole]
        for groups, tokens in finder.splits if own.ndim else ():
            joined = tokens and tokens.joined
            if not joined or not joined.others_are_padding:
                continue
            if len(groups) > 1 or (np.diff(joined.used) > 0).all():
                yield Pieces(Split(groups, joined), whole)
            (source,) = joined.sources
            if (source == NONE).any():  # the candidate may have put its tokens into the reference's places
                in_place = np.where(source == NONE, NONE, np.arange(source.size).reshape(source.shape))
                padded = dataclasses.replace(joined, grids=[source.shape], sources=[in_place])
                yield Pieces(Split(finder.all_ranks.groups, padded), whole)
        yield Pieces(finder.all_ranks, whole)

    def _means(self, share: Option, own: Any) -> Iterator[Option]:
        """A loss may be the sum of the ranks' losses, their mean, or the sum of their groups'."""
        peers = [len(split.groups[0]) for split in self._gathered.finder.splits]
        for count in sorted({1, self._gathered.run.ranks, *peers}):
            x = total([share.array], self._numbers, count)
            yield share._replace(array=x, distance=distance(x, own, self._numbers))

    def _seed_of(self, crossing: Crossing, option: Option) -> Any:
        """No gradient may start from the padding."""
        (groups, tokens), form = option.layout.pieces.split, option.layout.form
        if not tokens or not form or len(tokens.used) == sum(map(math.prod, tokens.grids)):
            return None
        results = by_rank(self._gathered.recorded(crossing, option.layout.pieces)[0], self._gathered.run.ranks)
        sizes = np.cumsum([math.prod(grid) for grid in tokens.grids])
        is_used = np.split(np.isin(np.arange(sizes[-1]), tokens.used), sizes[:-1])
        masks = {
            rank: _mask(used, results[rank].shape, grid, form)
            for group, used, grid in zip(groups, is_used, tokens.grids, strict=True)
            for rank in group
        }
        return masks[0] if len(groups) == 1 else OnRanks([masks[rank] for rank in sorted(masks)])


def _mask(is_used: np.ndarray, shape: Sequence[int], grid: Sequence[int], form: Form) -> np.ndarray:
    """It broadcasts against an array of this shape. A shard may have other features than the reference's form."""
    (own,) = forms_like(form, [shape], [grid]) or [form]
    sizes = [n if axis in own.axes else 1 for axis, n in enumerate(shape)]
    return own.array_of(is_used.reshape(own.copies, -1).any(0), sizes, NUMPY)
