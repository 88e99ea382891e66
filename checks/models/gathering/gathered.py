"""What has been gathered so far, and the ways to gather one more array."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.case import Like
from checks.core.formats import is_floating
from checks.frameworks.layers import WHOLE, Crossing, Key, OnRanks, Port, Side, Visit, by_rank
from checks.models.alignment import Alignment
from checks.models.gathering.options import CLOSE, Chooser, Held, Layout, Option, total
from checks.models.gathering.pieces import Finder, Pieces, first_port
from checks.models.gathering.scales import Scales
from checks.models.gathering.shards import Shards, blocks_along
from checks.models.gathering.sighting import Sighting, by_block


@dataclasses.dataclass
class Gathered:
    """`alignment` and `arrays` are filled in as the reference runs. `ways` are those that the `finder` has found."""

    finder: Finder
    ways: Mapping[Key, Sequence[Pieces]]
    shards: Shards
    alignment: Alignment
    arrays: dict[Crossing, Any]
    layouts: dict[Port, Layout] = dataclasses.field(default_factory=dict)  # by the reference's ports
    sightings: dict[Crossing, Sighting] = dataclasses.field(default_factory=dict)  # by the candidate's crossings
    # Whether each rank starts from a share of the cotangent. The first gradient that they all hold alike tells.
    equal_shares: bool | None = None
    scales: Scales = Scales()  # that are taken out of the gradients inside the model

    def __post_init__(self) -> None:
        self.numbers, self.run = self.finder.numbers, self.alignment.candidate

    def visit_at(self, port: Port) -> Visit:
        """The reference's."""
        return self.alignment.reference.visits.by_key[port.visit]

    def own_port(self, port: Port, call: Visit) -> Port | None:
        """That of one call of the candidate: the one with its name, or else the first on both sides."""
        if port.visit == WHOLE:
            return self.alignment.ports.get(port)
        own, other = Port(call.key, port.side, port.name), self.visit_at(port)
        if own not in call.ports:
            first = first_port(call, port.side)
            is_renamed = first and port == first_port(other, port.side) and first.name not in other.on(port.side)
            return first if is_renamed else None
        is_passed_alike = (port.name in call.repeated) == (port.name in other.repeated)
        return own if is_passed_alike or port.side is not Side.INPUT else None

    def recorded(self, crossing: Crossing, pieces: Pieces) -> list[Any]:
        """The candidate's array in each call, or None."""
        ports = [self.own_port(crossing.port, call) for call in pieces.calls]
        return [port and self.finder.arrays.get(Crossing(port, crossing.passes)) for port in ports]

    def _by_piece(self, crossing: Crossing, pieces: Pieces, own: Any) -> list[list[Any]] | None:
        """By group and call, and then by rank within the group. A gradient that only some pieces have got is zero."""
        values, arrays = (
            [by_rank(x, self.run.ranks) for x in self.recorded(one, pieces)]
            for one in (Crossing(crossing.port), crossing)
        )
        if any(x is None or is_floating(x) != is_floating(own) for ranks in values for x in ranks):
            return None
        if all(x is None for ranks in arrays for x in ranks):
            return None
        is_scaled = crossing.passes[:1] == (1,) and crossing.port.visit != WHOLE
        scales = (self.scales if is_scaled else Scales()).for_pieces(len(pieces.split.groups) * len(arrays))
        if scales is None:
            return None

        def array(call: int, rank: int, scale: float) -> Any:
            if arrays[call][rank] is None:
                return self.numbers.xp.zeros_like(self.numbers.adopt(values[call][rank], own))
            x = self.numbers.adopt(arrays[call][rank], own)
            return x if scale == 1 else total([x], self.numbers, scale if crossing.runs_backward else 1 / scale)

        places = zip(itertools.product(pieces.split.groups, range(len(arrays))), scales, strict=True)
        return [[array(call, rank, scale) for rank in group] for (group, call), scale in places]

    def options(self, crossing: Crossing, own: Any, ways: Sequence[Pieces]) -> list[Option]:
        """Those of the first way that comes close, or else of all. A gradient is laid out as its value was."""
        known, found = self.layouts[crossing.port] if crossing.passes else None, []
        chooser, equal_shares = Chooser(self.numbers, self.shards.orders), self.equal_shares is not False
        for pieces in [known.pieces] if known else ways:
            if arrays := self._by_piece(crossing, pieces, own):
                options = chooser.options(pieces, arrays, own, known, equal_shares and bool(crossing.passes))
                if any(one.distance <= CLOSE for one in options):
                    return options
                found += options
        return found

    def _visit_for(self, other: Visit) -> Visit:
        """A further visit of the candidate, which stands for all its calls that make up this one of the reference.

        It may have none, as when it calls a layer's `step` in place of the layer. That is then still to blame.
        """
        if other.key not in self.ways or other.path not in self.finder.paths:
            key = next((key for key, theirs in self.alignment.visits.items() if theirs == other.key), None)
            return self.run.visits.by_key[key] if key else self._visit_for(other.parent or other)
        calls = self.finder.own_calls(other.path)
        key = self.finder.paths[other.path], len(calls) + other.key[1]
        if key not in self.run.visits.by_key:
            caller = self._visit_for(other.parent or other)
            visit = dataclasses.replace(calls[0] if calls else other, key=key, parent=caller, children=[], ports={})
            visit.compiler, visit.is_gathered = None, True
            caller.children.append(visit)
            self.run.visits.by_key[key], self.alignment.visits[key] = visit, other.key
        return self.run.visits.by_key[key]

    def align(self, port: Port, option: Option) -> None:
        """Gives the candidate a port for this one of the reference."""
        call, visit = option.layout.pieces.calls[0], self._visit_for(self.visit_at(port))
        own = self.own_port(port, call)
        assert own
        ours = own._replace(visit=visit.key)
        visit.ports[ours] = Like(tuple(option.array.shape), call.ports[own].dtype)
        self.alignment.ports[port], self.layouts[port] = ours, option.layout

    def keep(self, crossing: Crossing, option: Option, options: Sequence[Option], own: Any) -> Sighting:
        """`option` is the one that has been chosen among the `options`."""
        ours, (split, calls, _) = Crossing(self.alignment.ports[crossing.port], crossing.passes), option.layout.pieces
        copies = [one for one in options if one.held is Held.COPIES and one.layout.pieces is option.layout.pieces]
        if crossing.passes and self.equal_shares is None and len(split.groups[0]) > 1 and len(copies) == 1:
            self.equal_shares = option.held is Held.SHARES
        seen = Sighting(option.held, len(calls), ranks_differ=option.held is Held.COPIES and len(copies) > 1)
        self.arrays[ours], self.sightings[ours] = option.array, seen
        if not option.distance:
            return seen
        seen.note_slope(option.array, own, self.numbers)
        if self.run.ranks > 1 and not crossing.passes and option.distance > CLOSE and not seen.is_a_multiple:
            seen.note_slope_behind_a_bias(option.array, own, self.numbers)
            seen.has_another_bias = seen.is_a_multiple and abs(seen.slope - 1) <= CLOSE
        groups = [option.distance]
        if split.tokens:
            groups = seen.note_tokens(option, own, self.numbers)
        peers = (
            {one.peer: one.distance for one in copies} if seen.ranks_differ else self._of_shards(crossing, option, own)
        )
        for group, error in zip(split.groups, groups, strict=True):
            seen.ranks |= {rank: min(error, peers.get(peer, math.inf)) for peer, rank in enumerate(group)}
        return seen

    def _of_shards(self, crossing: Crossing, option: Option, own: Any) -> dict[int, float]:
        """The relative error of each rank's, by its place in its group."""
        pieces, form, axis, is_interleaved, _ = option.layout
        recorded, count = self.recorded(crossing, pieces)[0], len(pieces.split.groups[0])
        if isinstance(recorded, OnRanks) and recorded.blocks and not form:
            return by_block(option.array, own, dict(enumerate(recorded.blocks)), self.numbers)
        if axis is None or axis >= own.ndim:
            return {}
        length = own.shape[axis]
        order = self.shards.orders[length] if is_interleaved else np.arange(length)
        return by_block(option.array, own, blocks_along(axis, order // math.ceil(length / count)), self.numbers)
