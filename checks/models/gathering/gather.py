"""The pass in which the candidate's pieces are gathered.

The reference runs as it will when it is judged, on the candidate's arrays. At each port, its own array shows how the
pieces fit together. What comes of it is a recording in the reference's shapes, like that of a model that ran whole.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side
from checks.frameworks.watching import Plan, Watchable
from checks.models.alignment import Alignment, align
from checks.models.forcing import CandidateRun, Forcing
from checks.models.gathering.at_layers import AtLayers
from checks.models.gathering.at_leaves import AtLeaves
from checks.models.gathering.at_results import AtResults
from checks.models.gathering.gathered import Gathered
from checks.models.gathering.pieces import Finder, Pieces, Split, own_paths
from checks.models.gathering.scales import Scales, is_nearer
from checks.models.gathering.shards import Shards
from checks.models.gathering.sighting import Seen
from checks.models.parameters import Weights


@dataclasses.dataclass
class Gathering:
    """It remembers how the work was split, for a later run that shows fewer layers."""

    reference: Watchable
    names: Mapping[str, str]
    weights: Weights
    splits: list[Split] = dataclasses.field(default_factory=list)
    seeds: dict[Port, Any] = dataclasses.field(default_factory=dict)  # for the results that it has laid out

    def of(self, recording: CandidateRun) -> CandidateRun:
        """The recording itself, if both sides have called their layers alike."""
        plain, numbers = recording.alignment, self.reference.numbers
        finder = Finder(plain.candidate, plain.reference, recording.arrays, own_paths(plain), numbers, self.splits)
        if plain.reference.ranks > 1 or not finder.may_be_in_pieces():  # its shards are no whole to gather into
            return recording
        ways = finder.find(self._inputs(finder, recording.order))
        if not self.splits and plain.candidate.ranks == 1:
            return recording
        shards = Shards(numbers)
        if plain.candidate.ranks > 1:
            plain.candidate.leaves = shards.made_whole(plain.candidate, plain.reference, finder.paths)
        alignment = self._without_the_pieces(plain, finder, ways)
        kept = {port.visit for port in alignment.ports.values()} - {WHOLE}
        arrays = {crossing: x for crossing, x in recording.arrays.items() if crossing.port.visit in kept}
        return self._gathered(Gathered(finder, ways, shards, alignment, arrays), recording)

    def _inputs(self, finder: Finder, order: int) -> dict[Port, Any]:
        found = {}

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            if not crossing.passes and finder.is_wanted(crossing.port):
                found[crossing.port] = self.reference.snapshot(x)

        self.reference.run(Plan(order, seeds=lambda run: {}, cross=keep))
        return found

    def _without_the_pieces(self, plain: Alignment, finder: Finder, ways: Mapping[Key, list[Pieces]]) -> Alignment:
        """The layers that need no gathering, the leaves, and all results that have namesakes."""
        own_paths = {path: other for other, path in finder.paths.items()}
        found = align(plain.candidate, plain.reference, self.names, self.weights, own_paths)
        gone = {
            key for key, other in found.visits.items() if other in ways or (key != WHOLE and plain.candidate.ranks > 1)
        }
        found.visits = {key: other for key, other in found.visits.items() if key not in gone}
        found.ports = {other: port for other, port in found.ports.items() if port.visit not in gone}
        results = plain.reference.visits.whole.ports.keys() & plain.candidate.visits.whole.ports.keys()
        found.ports |= {port: port for port in results if port not in found.ports}
        return found

    def _gathered(self, gathered: Gathered, recorded: CandidateRun) -> CandidateRun:
        alignment = gathered.alignment
        layers, results, leaves = AtLayers(gathered), AtResults(gathered), AtLeaves(gathered)

        def cross(crossing: Crossing, own: Any) -> None:
            port = crossing.port
            if port.visit in gathered.ways and math.prod(own.shape):
                layers.cross(crossing, own)
            elif port.visit == WHOLE and port in alignment.ports:
                (results if port.side is Side.OUTPUT else leaves).cross(crossing, own)

        def rehearse(scales: Scales) -> None:
            gathered.scales = scales
            Forcing(self.reference, recording, None, False).rehearse(cross, starts)

        def distances() -> dict[Crossing, float]:
            return results.distances | {ours: sums.distance for ours, sums in leaves.at_parameters().items()}

        leaves.first_copies()
        recording = dataclasses.replace(recorded, arrays=gathered.arrays, alignment=alignment)
        starts = {crossing.port for crossing in recorded.arrays if crossing.is_a_cotangent}
        rehearse(Scales())
        if layers.scales and set(layers.scales.factors) != {1}:  # the outcome tells whether they are taken out
            as_they_are = distances()
            rehearse(layers.scales)
            if not is_nearer(distances(), as_they_are):
                rehearse(Scales())
        for port in alignment.reference.visits.whole.ports.keys() - gathered.layouts.keys():
            alignment.ports.pop(port, None)
        self.seeds |= results.seeds
        averaged, tokens = leaves.settle(), [split.tokens for split in self.splits if split.tokens]
        recording.seen = Seen(
            gathered.sightings,
            layers.other_integers,
            gathered.shards.wrong,
            pieces=max([gathered.run.ranks, *(len(one.grids) for one in tokens)]),
            steps=max([gathered.run.ranks, *(len(one.grids) for one in tokens if one.cuts_sequences)]),
            padding=results.padding,
            averaged=averaged,
        )
        return recording
