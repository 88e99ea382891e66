"""Gathers the gradients of parameters and arguments, and buffers. Each rank must have the whole of what it holds.

Inside a model, gradients may be larger by any factor that is taken out before they reach the parameters. DDP does so
with the number of ranks, and many a loop of accumulation with the number of its pieces or tokens.
"""

import math
from typing import Any

import numpy as np

from checks.frameworks.layers import WHOLE, Crossing, OnRanks, Port, Side, by_rank
from checks.models.gathering.gathered import Gathered
from checks.models.gathering.options import CLOSE, Held, are_copies, distance, sums_of, total
from checks.models.gathering.sighting import Sighting
from checks.models.parameters import Part

_LARGEST_COUNT = 64  # A factor up to this is taken for a count if it is close to one. A fault may have moved it.


def _as_a_count(factor: float) -> float:
    count = max(factor, 1 / factor)
    if count > _LARGEST_COUNT or abs(count - round(count)) > CLOSE * count:
        return factor
    return round(count) if factor > 1 else 1 / round(count)


class AtLeaves:
    def __init__(self, gathered: Gathered) -> None:
        self._gathered, self._numbers = gathered, gathered.numbers
        self._due: dict[Crossing, tuple[Any, Part | None]] = {}  # by the candidate's crossings
        self._parameters = {leaf.name for leaf in gathered.run.leaves if leaf.is_parameter}

    def cross(self, crossing: Crossing, own: Any) -> None:
        """They are settled once the factor is known."""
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

    def _slope_at_parameters(self) -> float:
        sums = [
            sums_of(self._as_due(ours, self._gathered.arrays[ours]), own, self._numbers)
            for ours, (own, _) in self._due.items()
            if ours.passes == (1,) and ours.port.name in self._parameters
        ]
        slopes = [one.slope for one in sums if one.sizes > 0 and one.slope > 0]
        return float(np.median(slopes)) if slopes else 1

    def _is_taken_out(self, factor: float) -> bool:
        """Whether the parameters' gradients are smaller by it than those inside the model would make them."""
        if abs(factor - 1) <= CLOSE:
            return False
        slope = self._slope_at_parameters()
        return abs(math.log(slope * factor)) < abs(math.log(slope))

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
            if gathered.run.averages or (is_of_a_batch and self._is_taken_out(count)):
                return count
        return 1

    def _factor_inside(self) -> float:
        """By which the first gradient of the backward pass is larger than the reference's, if that does no harm."""
        inside = (seen for ours, seen in self._gathered.sightings.items() if ours.passes == (1,))
        slope = next((seen.slope for seen in inside if seen.slope > 0), 1)
        return _as_a_count(slope) if self._is_taken_out(slope) else 1

    def settle(self) -> int:
        """Takes the factor out, and keeps the worst copy of each. Returns how many parts of a result were averaged."""
        gathered, averaged = self._gathered, self._averaged_over()
        factor = averaged if averaged > 1 else self._factor_inside()
        for ours in self._due if gathered.run.ranks > 1 else ():
            is_scaled = ours.passes == (1,) and ours.port.name in self._parameters
            self._keep_the_worst(ours, total([self._due[ours][0]], self._numbers, factor if is_scaled else 1))
        if factor == 1:
            return 1
        for ours, x in gathered.arrays.items():
            is_of_a_parameter = ours.port.side is Side.LEAF and ours.port.name in self._parameters
            if ours.passes == (1,) and not is_of_a_parameter and (averaged > 1 or not ours.is_a_cotangent):
                gathered.arrays[ours] = total([x], self._numbers, factor)
        first = next((ours for ours in gathered.sightings if ours.passes == (1,)), None)
        if first and averaged == 1:  # what was seen of it was mostly the factor
            gathered.sightings[first] = Sighting(gathered.sightings[first].held)
        return averaged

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
