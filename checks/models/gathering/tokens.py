"""Which token of the candidate's calls of a layer each token of the reference's calls is.

A *token* is whatever a layer gets many of: a position in a text, or a sample of a batch. The tokens of one call form a
*grid*, such as (batch, time). Those of all calls on one side are numbered in one run.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating, narrow
from checks.frameworks.numbers import Numbers
from checks.models.gathering.likeness import SAME_TOKEN, found_by_likeness
from checks.models.gathering.sequences import NONE, found_in
from refops.toolkit import widen

_FEATURES = 256  # numbers by which a token is known
_MOST_PAIRS = 2**25  # of tokens whose distance is taken: a quarter of a gigabyte


class Input(NamedTuple):
    """What one call of a layer has got."""

    array: Any
    is_real: np.ndarray | None = None  # by (batch, time), if a mask says which tokens are no padding
    group: int = 0  # of ranks that get the same tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """How the reference's tokens are found among the candidate's."""

    grids: Sequence[tuple[int, ...]]  # of the candidate's calls
    sources: Sequence[np.ndarray]  # for each call of the reference, as its grid: the candidate's numbers, or NONE
    others_are_padding: bool = True  # whether there is evidence of that, for those that have NONE
    # The same for the results, in which the user has joined the calls of each group of ranks.
    joined: "Tokens | None" = None

    @property
    def used(self) -> np.ndarray:
        """The candidate's tokens, in the reference's order."""
        numbers = np.concatenate([source.ravel() for source in self.sources])
        return numbers[numbers != NONE]

    @property
    def has_padding(self) -> bool:
        counts = sum(map(math.prod, self.grids)), sum(source.size for source in self.sources)
        return len(self.used) < max(counts)

    @property
    def has_repeats(self) -> bool:
        """Whether the reference computes a token more than once, as decoding without a cache does."""
        return len(np.unique(self.used)) < len(self.used)

    @property
    def cuts_sequences(self) -> bool:
        """Whether the tokens of one of the reference's rows come from several calls, which share a history."""
        rows = [row[row != NONE] for source in self.sources for row in np.atleast_2d(source)]
        return any(len(np.unique(self.calls_of(row))) > 1 for row in rows)

    def calls_of(self, numbers: np.ndarray) -> np.ndarray:
        """The candidate's calls that have these tokens."""
        return np.searchsorted(np.cumsum([math.prod(grid) for grid in self.grids]), numbers, side="right")


class _Side:
    """The tokens of one side's calls. Each of the `arrays` has them along its first axes, and then its features."""

    def __init__(self, inputs: Sequence[Input], arrays: Sequence[Any], feature_axes: int, numbers: Numbers) -> None:
        self.grids = [tuple(x.shape[: x.ndim - feature_axes]) for x in arrays]
        self.groups = [one.group for one in inputs]
        tables = [x.reshape(math.prod(grid), -1) for x, grid in zip(arrays, self.grids, strict=True)]
        stride = math.ceil(tables[0].shape[1] / _FEATURES)
        self.table = np.concatenate([numbers.on_the_host(table[:, ::stride]) for table in tables])
        starts = np.cumsum([0, *map(len, tables)])
        self.calls = [np.arange(a, b).reshape(grid) for a, b, grid in zip(starts, starts[1:], self.grids, strict=False)]
        self.is_real = np.ones(len(self.table), bool)
        for one, call in zip(inputs, self.calls, strict=True):
            if one.is_real is not None and call.ndim == 2 and _covers(one.is_real, call):
                self.is_real[call] = one.is_real[:, -call.shape[1] :]

    @property
    def finite_table(self) -> np.ndarray:
        return np.nan_to_num(widen(self.table) * 1.0, posinf=0, neginf=0)

    @property
    def real_rows(self) -> list[np.ndarray]:
        """The sequences of each call, without their padding."""
        return [row[self.is_real[row]] for call in self.calls for row in np.atleast_2d(call)]

    def readings(self) -> Iterator[list[np.ndarray]]:
        """The ways in which its calls may make up sequences. Each is a list of blocks of (batch, time)."""
        yield [np.atleast_2d(call) for call in self.calls]
        if len(self.calls) == 1:
            return
        steps = [call.reshape(len(call) if call.ndim else 1, -1) for call in self.calls]
        if len({len(step) for step in steps}) > 1:
            return
        by_group = itertools.groupby(zip(self.groups, steps, strict=True), key=lambda pair: pair[0])
        yield [np.hstack([step for _, step in own]) for _, own in by_group]
        if len(set(self.groups)) > 1:
            yield [np.hstack(steps)]

    def joined(self, reading: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each group of ranks, its tokens as a result would have them."""
        group_of = np.repeat(self.groups, [call.size for call in self.calls])
        found = []
        for group in dict.fromkeys(self.groups):
            rows = [row[group_of[row] == group] for block in reading for row in block]
            rows = [row for row in rows if len(row)]
            found.append(np.stack(rows) if len(set(map(len, rows))) == 1 else np.concatenate(rows))
        return found


def _covers(mask: np.ndarray, call: np.ndarray) -> bool:
    """A mask also has the tokens of earlier calls."""
    return len(mask) == len(call) and mask.shape[1] >= call.shape[1]


class _Match(NamedTuple):
    doubt: tuple[float, ...]  # the match with the least is taken
    source: np.ndarray  # for each token of the reference
    ours: Sequence[np.ndarray]  # the readings that it rests on
    theirs: Sequence[np.ndarray]


def _flat(reading: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([block.ravel() for block in reading])


def _in_order(ours: _Side, theirs: _Side) -> Iterator[_Match]:
    """Both have the same tokens, up to rounding, in the same order."""
    if len(ours.table) != len(theirs.table):
        return
    own_table, table = ours.finite_table, theirs.finite_table
    limits = SAME_TOKEN * np.linalg.norm(table, axis=1) if is_floating(theirs.table) else 0
    for own, other in itertools.product(ours.readings(), theirs.readings()):
        source = np.empty(len(table), int)
        source[_flat(other)] = _flat(own)
        errors = np.linalg.norm(own_table[source] - table, axis=1) * theirs.is_real
        if (errors <= limits).all():
            has_other_rows = own[0].shape[1] != other[0].shape[1]  # this decides where all tokens are equal
            yield _Match((errors.sum(), has_other_rows), np.where(theirs.is_real, source, NONE), own, other)


def _labels(ours: _Side, theirs: _Side) -> list[np.ndarray]:
    """A number for each token, which equal tokens share. One side may have got them in a narrower dtype."""
    tables = [ours.table, theirs.table]
    if is_floating(ours.table):
        dtype = min((table.dtype for table in tables), key=lambda dtype: dtype.itemsize)
        tables = [widen(narrow(widen(table), dtype)) for table in tables]
    labels = np.unique(np.concatenate(tables), axis=0, return_inverse=True)[1].ravel()
    return np.split(labels, [len(ours.table)])


def _has_some_of_each(rows: Sequence[np.ndarray], found: np.ndarray) -> bool:
    """A whole sequence or call that is left over is no padding."""
    return all(np.isin(row, found).any() for row in rows if row.size)


def _by_content(ours: _Side, theirs: _Side) -> Iterator[_Match]:
    """The sequences of one side are found in those of the other, which are padded, packed or in another order."""
    own_labels, labels = _labels(ours, theirs)
    for own, other in itertools.product(ours.readings(), theirs.readings()):
        own_rows = [row for block in own for row in block]
        real_rows = [row[ours.is_real[row]] for row in own_rows]
        rows = [row[theirs.is_real[row]] for block in other for row in block]
        for may_repeat in (False, True):
            source = found_in(rows, labels, own_rows, own_labels, may_repeat)
            if source is not None and _has_some_of_each([*own_rows, *ours.calls], source):
                yield _Match(((source == NONE).sum(), may_repeat, len(rows)), source, own, other)
        places = found_in(real_rows, own_labels, rows, labels)
        if places is not None and _has_some_of_each([*rows, *theirs.calls], places):
            source = np.full(len(labels), NONE)
            source[places[places != NONE]] = np.flatnonzero(places != NONE)
            yield _Match(((source == NONE).sum(), False, len(own_rows)), source, own, other)


def _are_padding(theirs: _Side, is_left: np.ndarray) -> bool:
    """Without a mask, padding is all one token, and differs in length from row to row."""
    is_left = is_left & theirs.is_real
    if not is_left.any():
        return True
    counts = {int(is_left[row].sum()) for call in theirs.calls for row in np.atleast_2d(call)}
    return len(counts) > 1 and len(np.unique(widen(theirs.table[is_left]), axis=0)) == 1


def _tokens_of(match: _Match, ours: _Side, theirs: _Side) -> Tokens:
    are_padding, own = _are_padding(theirs, match.source == NONE), ours.joined(match.ours)
    places = np.append(np.argsort(_flat(own)), NONE)  # NONE as an index is the last
    joined = Tokens([x.shape for x in own], [places[match.source[theirs.joined(match.theirs)[0]]]], are_padding)
    return Tokens(ours.grids, [match.source[call] for call in theirs.calls], are_padding, joined)


def _layouts(arrays: Sequence[Any], numbers: Numbers) -> Iterator[tuple[Sequence[Any], int]]:
    """The arrays with their tokens first, and how many axes of features follow. The finest tokens come first."""
    ranks = [x.ndim for x in arrays]
    for count in range(max(max(ranks) - 2, is_floating(arrays[0])), min(ranks) + 1):
        yield arrays, count
    if set(ranks) == {3}:  # the channels of a convolution come before time
        yield [numbers.xp.moveaxis(x, 1, 2) for x in arrays], 1


def _sides(ours: Sequence[Input], theirs: Sequence[Input], numbers: Numbers) -> Iterator[tuple[_Side, _Side]]:
    """For each size of token that all calls could have."""
    arrays = [one.array for one in (*ours, *theirs)]
    if len({is_floating(x) for x in arrays}) > 1 or not all(math.prod(x.shape) for x in arrays):
        return
    for laid_out, count in _layouts(arrays, numbers):
        if len({tuple(x.shape[x.ndim - count :]) for x in laid_out}) == 1:
            own = _Side(ours, laid_out[: len(ours)], count, numbers)
            yield own, _Side(theirs, laid_out[len(ours) :], count, numbers)


def matches(ours: Sequence[Input], theirs: Sequence[Input], numbers: Numbers) -> list[Tokens]:
    """One for each size of token for which both sides' calls have got the same."""
    found = []
    for own, other in _sides(ours, theirs, numbers):
        if options := list(_in_order(own, other)) or list(_by_content(own, other)):
            found.append(_tokens_of(min(options, key=lambda match: match.doubt), own, other))
            if found[-1].has_padding:  # coarser tokens would hold the padding too
                break
    return found


def likenesses(ours: Sequence[Input], theirs: Sequence[Input], numbers: Numbers) -> list[Tokens]:
    """Like `matches`, for the finest tokens in any order. It says nothing of how the results are laid out."""
    for own, other in itertools.islice(_sides(ours, theirs, numbers), 1):
        if own.table.dtype.kind != "c" and len(own.table) * len(other.table) <= _MOST_PAIRS:
            source = found_by_likeness(other.real_rows, other.finite_table, own.real_rows, own.finite_table)
            if source is not None:
                return [Tokens(own.grids, [source[call] for call in other.calls])]
    return []
