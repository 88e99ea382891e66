"""Which layer of the reference each layer of the candidate stands for, and which array each of its arrays."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from checks.core.case import Like
from checks.core.errors import unknown
from checks.core.formats import is_floating
from checks.frameworks.bound import Stored
from checks.frameworks.layers import WHOLE, Key, Port, Side, Visit, is_within
from checks.frameworks.watching import Run
from checks.models.parameters import Part, Weights, pairs_of
from checks.models.stacks import stacked


@dataclasses.dataclass
class Alignment:
    candidate: Run
    reference: Run
    visits: dict[Key, Key] = dataclasses.field(default_factory=dict)  # from the candidate's to the reference's
    ports: dict[Port, Port] = dataclasses.field(default_factory=dict)  # from the reference's to the candidate's
    parts: dict[Port, list[Part]] = dataclasses.field(default_factory=dict)  # of each of the reference's leaves
    guessed: set[Key] = dataclasses.field(default_factory=set)  # they were not matched by their paths
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the user's, from the candidate's paths

    def partners_of(self, other: Port) -> dict[Port, Part | None]:
        """The candidate's ports for one of the reference. Only a stack has more than one."""
        if other.side is Side.LEAF:
            return {part.port: part for part in self.parts[other]}
        return {self.ports[other]: None}

    def partnered(self) -> list[Port]:
        """The candidate's ports that have a partner."""
        return [port for other in self.ports for port in self.partners_of(other)]

    def aligned_around(self, visit: Visit | None) -> Visit:
        """The visit itself or the nearest of its callers that has a partner."""
        while visit and visit.key not in self.visits:
            visit = visit.parent
        return visit or self.candidate.visits.whole

    def owner_of(self, name: str) -> Visit:
        """Of the candidate's parameter or module path: the innermost aligned layer that it is in."""
        visits = [self.candidate.visits.by_key[key] for key in self.visits if is_within(name, key[0])]
        return max(visits, key=lambda visit: (len(visit.path), visit.key != WHOLE))

    @property
    def is_blunt(self) -> bool:
        """Whether the two could be compared only from end to end, though they may consist of many steps."""
        has_layers = any(key[0] for run in (self.candidate, self.reference) for key in run.visits.by_key)
        return not any(key[0] for key in self.visits) and (has_layers or len(self.visits) == 1)

    def partner_of(self, visit: Visit) -> Visit:
        return self.reference.visits.by_key[self.visits[visit.key]]

    def without(self, dissolved: Collection[Visit], rescaled: Collection[Visit], weights: Weights) -> "Alignment":
        """With these layers and all inside them unaligned.

        Parameters stay paired if their values are the same, but not those of the `rescaled` layers.
        """
        gone = {inner.key for visit in dissolved for inner in (visit, *visit.inside())}
        ours, theirs = ({leaf.name: leaf for leaf in run.leaves} for run in (self.candidate, self.reference))

        def stays(port: Port, other: Port) -> bool:
            if port.side is not Side.LEAF:
                return port.visit not in gone
            owner = self.owner_of(port.name)
            if owner.key not in gone or self.parts[other][0].is_of_a_stack:
                return True
            return owner not in rescaled and bool(weights.layout(ours[port.name], theirs[other.name]))

        visits = {key: other for key, other in self.visits.items() if key not in gone}
        return dataclasses.replace(self, visits=visits, ports={a: b for a, b in self.ports.items() if stays(b, a)})


def _occurs_in(name: str, path: str) -> bool:
    """As whole parts of it."""
    return f".{name}." in f".{path}."


def renamed(path: str, names: Mapping[str, str]) -> str:
    """The longest name that occurs in the path is replaced."""
    for name in sorted(names, key=len, reverse=True):
        if _occurs_in(name, path):
            return f".{path}.".replace(f".{name}.", f".{names[name]}.", 1).strip(".").replace("..", ".")
    return path


def _from_candidate_to_reference(names: Mapping[str, str], candidate: Run, reference: Run) -> dict[str, str]:
    """Each pair may be given either way round."""
    ours, theirs = (
        [*(key[0] for key in run.visits.by_key), *(leaf.name for leaf in run.leaves)] for run in (candidate, reference)
    )

    def occurs(name: str, paths: Sequence[str]) -> bool:
        return not name or any(_occurs_in(name, path) for path in paths)

    found = {}
    for name, other in names.items():
        if occurs(name, ours) and occurs(other, theirs):
            found[name] = other
        elif occurs(name, theirs) and occurs(other, ours):
            found[other] = name
        elif occurs(name, ours):
            raise unknown("layer of the reference", other, theirs, "`names` maps the candidate's paths to its paths")
        else:
            raise unknown("layer of the candidate", name, ours, "`names` maps its paths to those of the reference")
    return found


def _form(like: Like) -> Hashable:
    return like.shape, is_floating(like)


def _matched_ports(ours: Mapping[str, Like], theirs: Mapping[str, Like], in_order: bool) -> dict[str, str]:
    """By name, and then by shape: `in_order`, or else only where no other array has that shape."""
    found = {name: name for name, like in ours.items() if name in theirs and _form(theirs[name]) == _form(like)}
    left = [[name for name in names if name not in found] for names in (ours, theirs)]
    for form in {_form(ours[name]) for name in left[0]}:
        own = [name for name in left[0] if _form(ours[name]) == form]
        other = [name for name in left[1] if _form(theirs[name]) == form]
        if len(own) == len(other) and (in_order or len(own) == 1):
            found |= zip(own, other, strict=True)
    return found


def _matched_inputs(ours: Visit, theirs: Visit) -> dict[str, str]:
    """An array that is passed twice has one gradient for both. That has no partner where two arrays are passed."""
    own, other = ours.on(Side.INPUT), theirs.on(Side.INPUT)
    counts = [collections.Counter(map(_form, inputs.values())) for inputs in (own, other)]
    found = {}
    for name, partner in _matched_ports(own, other, in_order=False).items():
        is_repeated, form = name in ours.repeated or partner in theirs.repeated, _form(own[name])
        if not is_repeated or counts[0][form] == counts[1][form]:
            found[name] = partner
    return found


def _are_blocks_of_one_class(visit: Visit, other: Visit) -> bool:
    """They stand for each other, though one may hold more parameters: an adapter's, or a fused copy."""
    return visit.kind == other.kind and bool(visit.children and other.children)


def _name_of_a_block(visit: Visit) -> Hashable:
    return (visit.path.rpartition(".")[2], visit.kind) if visit.children else visit


def _grouped(visits: Sequence[Visit], key: Callable[[Visit], Hashable]) -> dict[Hashable, list[Visit]]:
    found = collections.defaultdict(list)
    for visit in visits:
        found[key(visit)].append(visit)
    return found


def _is_called(leaf: Stored, run: Run) -> bool:
    """Of the layer that holds it."""
    return (leaf.module, 0) in run.visits.by_key


class _Aligner:
    def __init__(self, candidate: Run, reference: Run, names: Mapping[str, str], weights: Weights) -> None:
        self._names, self._weights = _from_candidate_to_reference(names, candidate, reference), weights
        self.found = Alignment(candidate, reference, names=self._names)
        self._inside: dict[tuple[str, bool], list[Stored]] = {}  # the parameters, by path and side
        self._in_pieces: set[str] = set()  # blocks that one side calls more often. They are gathered, not paired.
        self._taken: set[Visit] = set()
        self._waiting: collections.deque[tuple[Visit, Visit]] = collections.deque()

    def align(self, paths: Mapping[str, str]) -> None:
        self._pair(self.found.candidate.visits.whole, self.found.reference.visits.whole)
        while self._waiting:
            ours, theirs = self._waiting.popleft()
            self._by_path(ours, theirs)
            self._by_order(ours.children, theirs.children)
        paths = {**paths, **{key[0]: other[0] for key, other in self.found.visits.items()}}
        self._pair_leaves(paths)
        self._pair_buffers(paths)

    def _pair_buffers(self, paths: Mapping[str, str]) -> None:
        """Those that either side writes, by their names within aligned layers."""
        candidate, reference = self.found.candidate, self.found.reference
        theirs = {(other.module, other.last_name): other for other in reference.buffers}
        for own in candidate.buffers:
            other = theirs.get((paths.get(own.module, self._rename(own.module)), own.last_name))
            is_alike = other is not None and tuple(other.value.shape) == tuple(own.value.shape)
            if other and is_alike and (own.name in candidate.written or other.name in reference.written):
                self.found.ports[Port(WHOLE, Side.BUFFER, other.name)] = Port(WHOLE, Side.BUFFER, own.name)

    def _pair_leaves(self, paths: Mapping[str, str]) -> None:
        candidate, reference = self.found.candidate, self.found.reference
        ours, theirs = ({leaf.name: leaf for leaf in run.leaves} for run in (candidate, reference))
        pairs = pairs_of(candidate, reference, self._rename, paths, self._weights)
        for own, other, _ in pairs:  # a fused layer may leave the old ones in place. Then its stack comes first.
            we_call, they_call = _is_called(own, candidate), _is_called(other, reference)
            if they_call or not we_call:
                del ours[own.name]
            if we_call or not they_call:
                del theirs[other.name]
        stacks = stacked(list(ours.values()), list(theirs.values()), paths, self._weights)
        in_stacks = {part.name for parts in stacks.values() for part in parts}
        plain = {other.name: [Part(own.name, layout)] for own, other, layout in pairs if own.name not in in_stacks}
        for name, parts in (plain | stacks).items():
            port = Port(WHOLE, Side.LEAF, name)
            self.found.ports[port], self.found.parts[port] = parts[0].port, parts

    def _rename(self, path: str) -> str:
        return renamed(path, self._names)

    def _pair(self, ours: Visit, theirs: Visit) -> bool:
        """Two layers with no result in common are no pair."""
        outputs = _matched_ports(ours.on(Side.OUTPUT), theirs.on(Side.OUTPUT), in_order=ours.key == WHOLE)
        if not outputs and ours.key != WHOLE:
            return False
        for side, names in ((Side.INPUT, _matched_inputs(ours, theirs)), (Side.OUTPUT, outputs)):
            for name, other in names.items():
                self.found.ports[Port(theirs.key, side, other)] = Port(ours.key, side, name)
        self.found.visits[ours.key] = theirs.key
        self._taken |= {ours, theirs}
        self._waiting.append((ours, theirs))
        return True

    def _free_by_path(self, visit: Visit, rename: Callable[[str], str]) -> dict[str, list[Visit]]:
        found, prefix = collections.defaultdict(list), rename(visit.path)
        for inner in visit.inside():
            if inner not in self._taken:
                path = rename(inner.path)
                found[path.removeprefix(prefix).lstrip(".") if is_within(path, prefix) else path].append(inner)
        return found

    def _by_path(self, ours: Visit, theirs: Visit) -> None:
        """A mere number, as in a `Sequential`, is no name for layers that hold different parameters."""
        others = self._free_by_path(theirs, str)
        for path, calls in self._free_by_path(ours, self._rename).items():
            if len(calls) != len(others[path]):
                if others[path] and _are_blocks_of_one_class(calls[0], others[path][0]):
                    self._in_pieces |= {self._rename(calls[0].path), others[path][0].path}
                continue
            is_named = any(_occurs_in(name, calls[0].path) for name in self._names)
            is_numbered = path.rpartition(".")[2].isdigit() and not is_named
            sizes = self._size(calls[0], self.found.candidate), self._size(others[path][0], self.found.reference)
            if not is_numbered or sizes[0] == sizes[1] or _are_blocks_of_one_class(calls[0], others[path][0]):
                for visit, other in zip(calls, others[path], strict=True):
                    self._pair(visit, other)

    def _parameters(self, visit: Visit, run: Run) -> list[Stored]:
        key = visit.path, run is self.found.candidate
        if key not in self._inside:
            self._inside[key] = [leaf for leaf in run.leaves if leaf.is_parameter and is_within(leaf.name, visit.path)]
        return self._inside[key]

    def _size(self, visit: Visit, run: Run) -> int:
        return sum(math.prod(leaf.value.shape) for leaf in self._parameters(visit, run))

    def _profile(self, visit: Visit, run: Run) -> Hashable:
        first_input, first_output = (
            list(map(_form, visit.on(side).values()))[:1] for side in (Side.INPUT, Side.OUTPUT)
        )
        return *first_input, *first_output, self._size(visit, run)

    def _by_order(self, ours: Sequence[Visit], theirs: Sequence[Visit]) -> None:
        """What stays unmatched may be a wrapper, so the layers inside it are tried in its place."""
        ours = [visit for visit in ours if visit not in self._taken and self._rename(visit.path) not in self._in_pieces]
        theirs = [visit for visit in theirs if visit not in self._taken and visit.path not in self._in_pieces]
        if not ours or not theirs:
            return
        candidate, reference = self.found.candidate, self.found.reference
        profiles: dict[Visit, Any] = {visit: self._profile(visit, candidate) for visit in ours}
        profiles |= {visit: self._profile(visit, reference) for visit in theirs}
        is_the_same_sequence = [profiles[visit] for visit in ours] == [profiles[visit] for visit in theirs]
        by_profile = _grouped(theirs, profiles.get)
        own_blocks, blocks = _grouped(ours, _name_of_a_block), _grouped(theirs, _name_of_a_block)
        for visit in ours:
            alike = [other for other in by_profile[profiles[visit]] if other not in self._taken]
            own, name = self._parameters(visit, candidate), _name_of_a_block(visit)
            if own:  # equal weights tell apart layers of one shape, such as queries and keys
                equal = [one for one in alike if self._weights.are_alike(own, self._parameters(one, reference))]
                alike = equal or (alike if is_the_same_sequence else [])
            elif not is_the_same_sequence:
                alike = []
            if not alike and len(own_blocks[name]) == len(blocks[name]) == 1:
                alike = [other for other in blocks[name] if other not in self._taken]
            if alike and self._pair(visit, alike[0]):
                self.found.guessed.add(visit.key)
        if any(visit.children and visit not in self._taken for visit in (*ours, *theirs)):
            self._open_the_largest(ours, theirs, profiles)

    def _open_the_largest(self, ours: Sequence[Visit], theirs: Sequence[Visit], profiles: Mapping[Visit, Any]) -> None:
        wrappers = {visit for visit in (*ours, *theirs) if visit.children and visit not in self._taken}
        largest = max(profiles[visit][-1] for visit in wrappers)

        def opened(visits: Sequence[Visit]) -> list[Visit]:
            found = []
            for visit in visits:
                found += visit.children if visit in wrappers and profiles[visit][-1] == largest else [visit]
            return found

        self._by_order(opened(ours), opened(theirs))


def align(
    candidate: Run, reference: Run, names: Mapping[str, str], weights: Weights, paths: Mapping[str, str] | None = None
) -> Alignment:
    """`paths` lead from further layers of the candidate to those of the reference, and serve to pair their leaves."""
    aligner = _Aligner(candidate, reference, names, weights)
    aligner.align(paths or {})
    return aligner.found
