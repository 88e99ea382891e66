"""Gathers the gradients of parameters and arguments, and buffers. Each rank must have the whole of what it holds."""

import math
from typing import Any

import numpy as np

from checks.frameworks.layers import WHOLE, Crossing, OnRanks, Port, Side, by_rank
from checks.models.gathering.gathered import Gathered
from checks.models.gathering.options import Held, Sums, are_copies, distance, sums_of, total
from checks.models.gathering.sighting import Sighting
from checks.models.parameters import Part


class AtLeaves:
    def __init__(self, gathered: Gathered) -> None:
        self._gathered, self._numbers = gathered, gathered.numbers
        self._due: dict[Crossing, tuple[Any, Part | None]] = {}  # by the candidate's crossings
        self._parameters = {leaf.name for leaf in gathered.run.leaves if leaf.is_parameter}

    def cross(self, crossing: Crossing, own: Any) -> None:
        """They are settled once it is known whether the ranks average."""
        for port, part in self._gathered.alignment.partners_of(crossing.port).items():
            ours = Crossing(port, crossing.passes)
            if ours in self._gathered.arrays and not ours.is_a_cotangent:
                self._due[ours] = own[part.place] if part and part.place is not ... else own, part

    def _copies(self, ours: Crossing) -> dict[int, Any]:
        """By rank, each in the shape of the whole. A gradient that only some ranks have got is zero on the others."""
        gathered, numbers = self._gathered, self._numbers
        arrays = by_rank(gathered.finder.arrays[ours], gathered.run.ranks)
        some = next(x for x in arrays if x is not None)
        beside = self._due[ours][0] if ours in self._due else some
        arrays = [
            numbers.xp.zeros_like(numbers.adopt(some, beside)) if x is None else numbers.adopt(x, beside)
            for x in arrays
        ]
        if sharding := gathered.shards.shardings.get(ours.port.name):
            wholes = zip(sharding.groups, sharding.wholes(arrays, numbers), strict=True)
            return dict(sorted((rank, x) for group, x in wholes for rank in group))
        return dict(enumerate(arrays))

    def first_copies(self) -> None:
        """For as long as nothing better is known."""
        for ours in self._gathered.finder.arrays:
            if ours.port.visit == WHOLE and ours.port.side is not Side.OUTPUT:
                has_ranks = self._gathered.run.ranks > 1
                self._gathered.arrays[ours] = self._copies(ours)[0] if has_ranks else self._gathered.finder.arrays[ours]

    def _as_due(self, ours: Crossing, x: Any) -> Any:
        own, part = self._due[ours]
        x = self._numbers.adopt(x, own)
        return part.layout.of(x[part.taken], self._numbers) if part else x

    def at_parameters(self) -> dict[Crossing, Sums]:
        """How their gradients depart from what those inside the model would make them."""
        return {
            ours: sums_of(self._as_due(ours, self._gathered.arrays[ours]), own, self._numbers)
            for ours, (own, _) in self._due.items()
            if ours.passes == (1,) and ours.port.name in self._parameters
        }

    def _are_divided_by(self, count: int) -> bool:
        slopes = [one.slope for one in self.at_parameters().values() if one.sizes > 0 and one.slope > 0]
        return bool(slopes) and np.median(slopes) < 1 / math.sqrt(count)

    def _averaged_over(self) -> int:
        """How many parts of a result count by their mean. Without an engine, a batch may be summed or averaged."""
        gathered = self._gathered
        for port, layout in gathered.layouts.items():
            ours = Crossing(gathered.alignment.ports[port], (1,))
            if port.visit != WHOLE or ours not in gathered.arrays or not gathered.arrays[ours].ndim:
                continue
            whole, part = gathered.arrays[ours], by_rank(gathered.finder.arrays[ours], gathered.run.ranks)[0]
            is_of_a_batch = len(part) < len(whole)
            count = len(layout.pieces.split.groups) if layout.axis != 0 else round(len(whole) / len(part))
            if gathered.run.averages or (is_of_a_batch and self._are_divided_by(count)):
                return count
        return 1

    def settle(self) -> int:
        """Keeps the worst copy of each. Returns how many parts of a result were averaged."""
        gathered, averaged = self._gathered, self._averaged_over()
        for ours in self._due if gathered.run.ranks > 1 else ():
            is_averaged = ours.passes == (1,) and ours.port.name in self._parameters
            scale = 1 if is_averaged else self._scale_of(ours)
            self._keep_the_worst(
                ours, total([self._due[ours][0]], self._numbers, averaged if is_averaged else 1 / scale)
            )
        for ours, x in gathered.arrays.items():
            is_of_a_parameter = ours.port.side is Side.LEAF and ours.port.name in self._parameters
            if ours.passes == (1,) and not is_of_a_parameter and (factor := averaged * self._scale_of(ours)) != 1:
                gathered.arrays[ours] = total([x], self._numbers, factor)
        return averaged

    def _scale_of(self, ours: Crossing) -> float:
        """What divides the gradients of the parameters leaves that of an argument as it is."""
        factors = self._gathered.scales.factors
        return factors[0] if ours.port.side is Side.LEAF and ours.passes == (1,) and len(factors) == 1 else 1

    def _keep_the_worst(self, ours: Crossing, due: Any) -> None:
        gathered, numbers, copies = self._gathered, self._numbers, self._copies(ours)
        seen = gathered.sightings[ours] = Sighting(ranks_differ=not are_copies(list(copies.values()), numbers))
        if seen.ranks_differ:
            whole = total(list(copies.values()), numbers)
            sums = sums_of(self._as_due(ours, whole), due, numbers)
            seen.is_a_share = sums.is_a_multiple and not any(
                sums_of(self._as_due(ours, x), due, numbers).is_a_multiple for x in copies.values()
            )
            if self._may_be_in_shares(ours.port, list(copies.values())) and seen.is_a_share:
                copies = {0: total([whole], numbers, self._peers())}
                seen.held, seen.ranks_differ, seen.is_a_share = Held.SHARES, False, False
        errors = {rank: distance(self._as_due(ours, x), due, numbers) for rank, x in copies.items()}
        gathered.arrays[ours] = worst = copies[max(errors, key=errors.__getitem__)]
        seen.note_slope(self._as_due(ours, worst), due, numbers)
        if seen.held is Held.COPIES:
            blocks = self._blocks(ours) if tuple(worst.shape) == tuple(due.shape) else {}
            seen.ranks = errors | {rank: distance(copies[rank][at], due[at], numbers) for rank, at in blocks.items()}

    def _peers(self) -> int:
        """How many ranks get the same tokens, if not all do."""
        groups = next((split.groups for split in self._gathered.finder.splits if len(split.groups) > 1), [[0]])
        return len(groups[0])

    def _may_be_in_shares(self, port: Port, copies: list[Any]) -> bool:
        """An argument's gradient may, if each rank has taken a part of that argument."""
        if port.side is not Side.LEAF or port.name in self._parameters:
            return False
        holders = self._numbers.xp.stack([x != 0 for x in copies]).sum(0)
        return int(holders.max()) <= self._peers()

    def _blocks(self, ours: Crossing) -> dict[int, Any]:
        recorded, sharding = self._gathered.finder.arrays[ours], self._gathered.shards.shardings.get(ours.port.name)
        if not isinstance(recorded, OnRanks) or any(x is None for x in recorded.arrays):
            return {}
        return sharding.blocks(recorded.arrays) if sharding else dict(enumerate(recorded.blocks))
