"""Parameters that each rank holds a part of: how the parts make up the reference's, and which of them are wrong."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.frameworks.bound import Stored
from checks.frameworks.layers import OnRanks, by_rank, joined
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import Run
from checks.models.gathering.options import CLOSE, can_be_joined, distance, taken
from checks.models.gathering.pieces import Groups
from refops.toolkit import widen

_KNOWN_BY = 16  # numbers of a weight's row


class Sharding(NamedTuple):
    """Each group of ranks holds one whole copy."""

    groups: Groups
    axis: int
    order: np.ndarray | None = None  # of the joined shards, where a fused weight has some of each part on each rank

    def wholes(self, arrays: Sequence[Any], numbers: Numbers) -> list[Any]:
        found = [numbers.xp.concatenate([arrays[rank] for rank in group], self.axis) for group in self.groups]
        return found if self.order is None else [taken(x, self.order, self.axis) for x in found]

    def blocks(self, arrays: Sequence[Any]) -> dict[int, tuple[Any, ...]]:
        """For each rank, the index of its part in the whole."""
        found: dict[int, tuple[Any, ...]] = {}
        for group in self.groups:
            owners = np.repeat(group, [arrays[rank].shape[self.axis] for rank in group])
            found |= blocks_along(self.axis, owners if self.order is None else owners[self.order])
        return found


def blocks_along(axis: int, owners: np.ndarray) -> dict[int, tuple[Any, ...]]:
    """For each rank, the index of its part of an array. `owners` has the rank of each position along the axis."""
    return {int(rank): (*[slice(None)] * axis, np.flatnonzero(owners == rank)) for rank in np.unique(owners)}


def _groupings(ranks: int) -> Iterator[Groups]:
    """Those along either axis of a mesh with two."""
    for size in range(ranks, 1, -1):
        if ranks % size == 0:
            yield np.arange(ranks).reshape(-1, size).tolist()
            yield np.arange(ranks).reshape(size, -1).T.tolist()


def _shardings(arrays: Sequence[Any], shape: Sequence[int]) -> Iterator[Sharding]:
    for groups in _groupings(len(arrays)):
        for axis in range(len(shape)):
            due = (*shape[:axis], *shape[axis + 1 :])
            fits = can_be_joined(arrays, axis) and (*arrays[0].shape[:axis], *arrays[0].shape[axis + 1 :]) == due
            if fits and all(sum(arrays[rank].shape[axis] for rank in group) == shape[axis] for group in groups):
                yield Sharding(groups, axis)


def _interleaved(sharding: Sharding, arrays: Sequence[Any], due: Any, numbers: Numbers) -> Sharding | None:
    """Whole shards in another order are a fault, and no layout."""
    from scipy.spatial import KDTree  # it would add a fifth to the start of every process

    def rows(x: Any) -> np.ndarray:
        table = numbers.xp.moveaxis(x, sharding.axis, 0).reshape(due.shape[sharding.axis], -1)
        return np.nan_to_num(widen(numbers.on_the_host(table[:, :: math.ceil(table.shape[1] / _KNOWN_BY)])).real)

    order = KDTree(rows(sharding.wholes(arrays, numbers)[0])).query(rows(due))[1]
    runs = 1 + np.count_nonzero(np.diff(order) != 1)
    if len(np.unique(order)) < len(order) or runs <= len(sharding.groups[0]):
        return None
    return sharding._replace(order=order)


@dataclasses.dataclass
class Shards:
    """By the names of the candidate's leaves."""

    numbers: Numbers
    shardings: dict[str, Sharding] = dataclasses.field(default_factory=dict)
    orders: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # by their lengths
    wrong: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # the ranks that hold other numbers

    def made_whole(self, run: Run, reference: Run, paths: Mapping[str, str]) -> list[Stored]:
        """The run's leaves, with the shapes of their namesakes. `paths` lead from the reference's to its own."""
        theirs = {
            joined(paths.get(one.module, one.module), one.name.rpartition(".")[2]): one for one in reference.leaves
        }
        found = []
        for leaf in run.leaves:
            if leaf.name in theirs:
                due = self.numbers.adopt(theirs[leaf.name].value, theirs[leaf.name].value)
                leaf = self._whole(leaf, run.shards.get(leaf.name, leaf.value), run.ranks, due)
            found.append(leaf)
        return found

    def _whole(self, leaf: Stored, held: Any, ranks: int, due: Any) -> Stored:
        numbers = self.numbers
        arrays = [numbers.adopt(x, due) for x in by_rank(held, ranks)]
        if tuple(arrays[0].shape) == tuple(due.shape):
            blocks = held.blocks if isinstance(held, OnRanks) and held.blocks else [...] * ranks
            self._note_wrong(leaf, {rank: (x[blocks[rank]], due[blocks[rank]]) for rank, x in enumerate(arrays)})
            return leaf
        sharding = self._sharding(arrays, due)
        if sharding is None:
            return leaf
        self.shardings[leaf.name] = sharding
        wholes = sharding.wholes(arrays, numbers)
        copies = {rank: x for group, x in zip(sharding.groups, wholes, strict=True) for rank in group}
        self._note_wrong(leaf, {rank: (copies[rank][at], due[at]) for rank, at in sharding.blocks(arrays).items()})
        return dataclasses.replace(leaf, value=wholes[0])

    def _sharding(self, arrays: Sequence[Any], due: Any) -> Sharding | None:
        """A bias of zeros fits in any way, so it takes that of an earlier weight."""

        def miss(sharding: Sharding) -> float:
            return sum(distance(x, due, self.numbers) for x in sharding.wholes(arrays, self.numbers))

        options, earlier = list(_shardings(arrays, due.shape)), list(self.shardings.values())[-1:]
        options.sort(key=lambda one: not any(one.groups == other.groups for other in earlier))
        for other in earlier:
            if other.order is not None:
                options[:0] = [
                    one._replace(order=other.order) for one in options if due.shape[one.axis] == len(other.order)
                ]
        best = min(options, key=miss, default=None)
        if best is None or miss(best) <= CLOSE:
            return best
        for option in options:
            if (found := _interleaved(option._replace(order=None), arrays, due, self.numbers)) and miss(found) <= CLOSE:
                assert found.order is not None
                self.orders[len(found.order)] = found.order
                return found
        return best

    def _note_wrong(self, leaf: Stored, pairs: Mapping[int, tuple[Any, Any]]) -> None:
        if ranks := sorted(rank for rank, pair in pairs.items() if distance(*pair, self.numbers) > CLOSE):
            self.wrong[leaf.name] = ranks
