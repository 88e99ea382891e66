"""Runs the reference on the candidate's own arrays, so that each layer is judged by itself.

At every aligned port, the reference's array is compared with the candidate's, and then replaced by it.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from checks.core.formats import Format, Precision, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import Crossing, Key, Port, Side, Visit
from checks.frameworks.watching import Observer, Plan, Run, Watchable
from checks.judge import evidence
from checks.judge.statistics import explained_alone
from checks.models.alignment import Alignment
from checks.models.closeness import both_mask, closeness
from checks.models.gathering.sighting import Seen
from checks.models.measured import Measured, Suspect, precision_of
from checks.models.parameters import Part
from checks.models.sample import Segment
from checks.models.segments import SegmentJudge
from checks.program.program import Program
from checks.program.step import Tag
from checks.truth.sums import added_in_pieces

_OTHER_RANDOM_NUMBERS = "It draws random numbers, and the two sides differ. Switch dropout off, as `model.eval()` does."


@dataclasses.dataclass(frozen=True)
class Finding:
    """About one array of the candidate."""

    crossing: Crossing
    visit: Visit  # the layer whose own code made it
    measured: Measured
    part: Part | None = None  # if it is at a leaf

    @property
    def verdict(self) -> Verdict:
        return self.measured.seen.verdict


class Unforced(NamedTuple):
    """The array of a finding, as the reference makes it from its own arguments on."""

    finding: Finding
    source: Any
    given: Any  # the candidate's
    own: Any

    @property
    def place(self) -> Any:
        return self.finding.part.place if self.finding.part else ...


@dataclasses.dataclass
class CandidateRun:
    """The candidate's arrays at its ports, in the order in which they were made."""

    arrays: dict[Crossing, Any]
    alignment: Alignment
    formats: dict[Key, list[Format]]  # in which each of its layers works
    order: int  # that was asked for
    results: dict[Port, Any] = dataclasses.field(default_factory=dict)  # as they were returned, on each rank
    seen: Seen | None = None  # if it was gathered from pieces or ranks
    is_tapped: bool = False  # a compiler is free to round even where a layer only moves numbers


def faults_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.verdict.is_fault]


def _layer_of_a_returned_gradient(name: str, alignment: Alignment) -> Visit | None:
    """A function that takes a gradient itself returns it under the names of the parameters."""
    run = alignment.candidate
    names = [leaf.name for leaf in run.leaves if leaf.is_parameter and f".{leaf.name}." in f".{name}."]
    if not names:
        return None
    owner = alignment.owner_of(max(names, key=len))
    is_judged_alone = any(Crossing(port) in run.differentiable for port in owner.ports)
    return owner if owner.has_own_gradient and is_judged_alone else None


def blamed(crossing: Crossing, alignment: Alignment) -> Visit:
    """What enters a layer was made by its caller."""
    port, visits = crossing.port, alignment.candidate.visits
    if port.side is Side.BUFFER:
        return alignment.owner_of(port.name)
    if port.side is Side.LEAF:
        is_parameter = any(leaf.is_parameter for leaf in alignment.candidate.leaves if leaf.name == port.name)
        return alignment.owner_of(port.name) if is_parameter else visits.whole
    if crossing.is_a_result and (owner := _layer_of_a_returned_gradient(port.name, alignment)):
        return owner
    leaves_the_layer = (port.side is Side.OUTPUT) != crossing.runs_backward
    visit = visits.by_key[port.visit]
    return visit if leaves_the_layer else alignment.aligned_around(visit.parent)


class _Match(NamedTuple):
    """An array of the candidate, and a port of the reference at which it is due."""

    ours: Crossing
    other: Port
    piece: int = 0  # from 1 on, it stands for only some of the pieces that the array was gathered from


class Forcing:
    def __init__(self, reference: Watchable, recording: CandidateRun, declared: Format | None, is_mutual: bool) -> None:
        self._reference, self._recording, self._precision_declared = reference, recording, declared
        self._is_mutual, self._numbers, self._alignment = is_mutual, reference.numbers, recording.alignment
        self._found: dict[_Match, Finding | None] = {}  # None for a suspect
        self._suspects: dict[Any, list[tuple[_Match, Any, Suspect]]] = collections.defaultdict(list)

    def _plan(self, passes: int, starts: Collection[Port] = (), **more: Any) -> Plan:
        """With no `passes`, it is still run as for training if the candidate was."""
        candidate, ports = self._alignment.candidate, self._alignment.ports
        trained = {leaf.name for leaf in candidate.leaves if leaf.is_trained}
        wanted = {other.name for other, port in ports.items() if port.side is Side.LEAF and port.name in trained}
        starts = starts or {crossing.port for crossing in self._recording.arrays if crossing.is_a_cotangent}
        seeds = {other: 1.0 for other, port in ports.items() if port in starts}
        return Plan(passes or min(self._recording.order, 1), wanted, lambda run: seeds if passes else {}, **more)

    def watch(self, observer: Observer, passes: int) -> None:
        """The same run again, to see its steps."""
        self._reference.run(self._plan(passes, cross=lambda *given: self._given_for(*given[:2]), observer=observer))

    def rehearse(self, fill: Callable[[Crossing, Any], None], starts: Collection[Port]) -> None:
        """A run that judges nothing. `fill` is shown each array, and may then add the candidate's to the recording."""

        def cross(crossing: Crossing, own: Any, source: Any) -> Any:
            fill(crossing, own)
            return self._given_for(crossing, own)

        self._reference.run(self._plan(self._alignment.candidate.passes, starts, cross=cross))

    def findings(self) -> tuple[list[Finding], Run]:
        """In the order in which the arrays are made."""
        run = self._reference.run(self._plan(self._alignment.candidate.passes, cross=self._cross, recorded=True))
        for key in sorted(self._suspects, key=lambda key: -len(key[0].path)):  # the top level needs the most room
            self._judge(self._suspects.pop(key))
        found = [*filter(None, self._found.values()), *self._gradients_that_are_not_due(run)]
        return sorted(found, key=lambda finding: finding.crossing.order), run

    def unforced(self, findings: Sequence[Finding], passes: int) -> list[Unforced]:
        """A run in which the reference gets only the candidate's cotangents."""
        found = []

        def cross(crossing: Crossing, own: Any, source: Any) -> Any:
            given = self._given_for(crossing, own)
            if given is None or crossing.is_a_cotangent:
                return given
            for port, part in self._alignment.partners_of(crossing.port).items():
                for one in findings:
                    if (one.crossing, one.part) == (Crossing(port, crossing.passes), part):
                        found.append(Unforced(one, source, given, self._reference.snapshot(own)))
            return None

        self._reference.run(self._plan(passes, cross=cross, recorded=True))
        return found

    def _given_for(self, crossing: Crossing, own: Any) -> Any:
        """The candidate's array for this one of the reference, or None. A gradient that never came is zero."""
        if crossing.port not in self._alignment.ports:
            return None
        ours, candidate = Crossing(self._alignment.ports[crossing.port], crossing.passes), self._alignment.candidate
        given = self._recording.arrays.get(ours)
        if ours.port.side is Side.LEAF:
            given = self._assembled(crossing, own)
        if given is None:
            could_come = Crossing(ours.port, ours.passes[:-1]) in candidate.differentiable
            is_missing = ours.passes and could_come and ours.order <= candidate.passes
            return self._numbers.xp.zeros_like(own) if is_missing else None
        return self._numbers.adopt(given, own) if tuple(given.shape) == tuple(own.shape) else None

    def _assembled(self, crossing: Crossing, own: Any) -> Any:
        """The candidate's arrays for one at a leaf of the reference, laid out as that is. None if it has none."""
        found = None
        for part in self._alignment.parts[crossing.port]:
            recorded = self._recording.arrays.get(Crossing(part.port, crossing.passes))
            if recorded is None:
                continue
            x = part.layout.of(self._numbers.adopt(recorded, own)[part.taken], self._numbers)
            if part.place is ...:
                return x
            if found is None:
                found = self._numbers.xp.zeros_like(own, dtype=x.dtype)
            found = self._numbers.with_part(found, part.place, x)
        return found

    def _finding(self, match: _Match, measured: Measured) -> Finding:
        part = self._alignment.partners_of(match.other)[match.ours.port]
        if match.piece:  # its places are not those of the whole
            seen = measured.seen.but(message=f"In part of it: {measured.seen.message}")
            measured = dataclasses.replace(measured, seen=seen, numbers=())
        return Finding(match.ours, blamed(match.ours, self._alignment), measured, part)

    def _precision(self, visit: Visit, *more: Format) -> Precision:
        return precision_of([self._precision_declared, *self._recording.formats[visit.key], *more])

    def _cross(self, crossing: Crossing, own: Any, source: Any) -> Any:
        """Each part of a stack is judged by itself, or the large ones would hide a fault in the others."""
        given = self._given_for(crossing, own)
        if given is None or crossing.is_a_cotangent:
            return given
        for port, part in self._alignment.partners_of(crossing.port).items():
            suspect = Suspect(given, own, not crossing.passes)
            if part and part.place is not ...:
                suspect = Suspect(given[part.place], own[part.place], False, part.place)
            match = _Match(Crossing(port, crossing.passes), crossing.port)
            self._suspect(match, suspect, source)
            self._suspect_pieces(match, suspect, source)
        return given

    def _suspect_pieces(self, match: _Match, whole: Suspect, source: Any) -> None:
        """Those that stand out are judged by themselves, since the others may hide them."""
        seen = self._recording.seen and self._recording.seen.sightings.get(match.ours)
        if not seen:
            return
        places = [] if seen.worst is None else [seen.worst]
        if abs(seen.tilt) > explained_alone(self._precision(blamed(match.ours, self._alignment))):
            places.append(seen.tilted)
        for number, place in enumerate(places, 1):
            suspect = whole._replace(actual=whole.actual[place], own=whole.own[place], place=place)
            self._suspect(match._replace(piece=number), suspect, source)

    def _suspect(self, match: _Match, suspect: Suspect, source: Any) -> None:
        measured = self._without_the_judge(match, suspect, source)
        self._found[match] = self._finding(match, measured) if measured else None

    def _without_the_judge(self, match: _Match, suspect: Suspect, source: Any) -> Measured | None:
        """None if the two arrays alone do not settle it. Then it is kept for the judge."""
        visit, numbers, given, own = blamed(match.ours, self._alignment), self._numbers, suspect.actual, suspect.own
        formats = [Format.of(numbers.dtype_of(x)) for x in (given, own) if is_floating(x)]
        precision = self._precision(visit, *formats)
        if numbers.are_equal(given, own):
            return Measured(Observation(Verdict.PASS, elements=math.prod(own.shape)), 0.0, explained_alone(precision))
        if overflow := self._overflow(given, own):
            return overflow
        near = closeness(numbers, precision, given, own)
        may_round = near.error == 0 or self._recording.is_tapped
        if near.is_close and (may_round or not suspect.must_be_exact(Program([source]))):
            return Measured.cleared(near, own)
        if match.ours.passes and (seen := self._recording.seen):
            is_at_a_leaf = match.ours.port.side is Side.LEAF
            source = added_in_pieces(source, seen.pieces if is_at_a_leaf else seen.steps)
        kept = suspect._replace(own=self._reference.snapshot(own))
        self._suspects[visit, match.ours.order, precision].append((match, source, kept))
        return None

    def _overflow(self, given: Any, own: Any) -> Measured | None:
        """It is what a kernel should give. But a model whose numbers its dtype cannot hold is not merely rounded."""
        numbers = self._numbers
        if numbers.is_finite(given) or given.dtype == own.dtype:
            return None
        wide, due, format = numbers.wide(given), numbers.wide(own), Format.of(given.dtype)
        where = numbers.not_finite(given) & ~numbers.not_finite(own) & ~both_mask(numbers.xp, wide, due)
        where &= abs(due) >= format.largest
        if not where.any():
            return None
        place, message = numbers.first(where), f"It overflows {format.name}, which ends at {format.largest:.5g}."
        shown = tuple(evidence.number(numbers.on_the_host(x[place]), "float32") for x in (wide, due))
        seen = Observation(Verdict.FAIL, Kind.INFINITY, message, elements=math.prod(own.shape))
        return Measured(seen, math.inf, 0.0, tuple(own.shape), place, shown)

    def _judge(self, group: list[tuple[_Match, Any, Suspect]]) -> None:
        """These were made by one layer in one pass, and so share most of their steps."""
        matches, sources, suspects = zip(*group, strict=True)
        visit, program = blamed(matches[0].ours, self._alignment), Program(sources)
        segment = Segment(program, self._reference.backend_beside(suspects[0].own))
        given = [Format.of(self._numbers.dtype_of(one.actual)) for one in suspects if is_floating(one.actual)]
        precision = self._precision(visit, *program.formats, *given)
        found = SegmentJudge(segment, precision, self._is_mutual).judge(suspects)
        for match, measured in zip(matches, found, strict=True):
            if measured.seen.verdict is Verdict.FAIL and Tag.RANDOM in program.tags:
                measured = dataclasses.replace(measured, seen=Observation.unsupported(_OTHER_RANDOM_NUMBERS))
            elif measured.seen.verdict is Verdict.FAIL and match.ours not in self._recording.arrays:
                seen = measured.seen.but(message="No gradient arrives there, as after a `detach`.", evidence=())
                measured = dataclasses.replace(measured, seen=seen)
            self._found[match] = self._finding(match, measured)

    def _gradients_that_are_not_due(self, run: Run) -> Iterator[Finding]:
        """Those of the candidate, where the reference's backward pass could have come and did not."""
        others = collections.defaultdict(list)
        for other in self._alignment.ports:
            for port, part in self._alignment.partners_of(other).items():
                others[port].append((other, part.taken if part else ...))
        for ours, x in self._recording.arrays.items():
            if ours.is_a_cotangent or not 0 < ours.order <= run.passes:
                continue
            for other, taken in others[ours.port]:
                could_come = Crossing(other, ours.passes[:-1]) in run.differentiable
                if could_come and _Match(ours, other) not in self._found and x[taken].any():
                    seen = Observation(Verdict.FAIL, Kind.INACCURATE, "The reference has no gradient there.")
                    yield self._finding(_Match(ours, other), Measured(seen, math.inf, 0.0))
