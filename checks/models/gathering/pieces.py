"""Which calls of the candidate's layers make up each call of the reference's."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, Visit, by_rank, is_within, joined
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import Run
from checks.models.alignment import Alignment, renamed
from checks.models.gathering.rows import forms_like, forms_of
from checks.models.gathering.tokens import Input, Tokens, likenesses, matches

# The inputs that mark padding, by the end of their names, with the value that a real token has. Hugging Face's
# models and PyTorch's own attention have these. Any other padding is known by the other side not having it.
_MASKS = {"attention_mask": True, "key_padding_mask": False}

_LAYERS_TRIED = 32  # for tokens that come in no order. Each costs a product of both sides' tables.

Groups = Sequence[Sequence[int]]  # of ranks. Those of one group get the same tokens.


class Split(NamedTuple):
    """How the candidate has divided the work of a layer."""

    groups: Groups
    tokens: Tokens | None = None  # None if its calls are the reference's, one for one


class Pieces(NamedTuple):
    """The candidate's calls that make up one of the reference, each on all groups of ranks."""

    split: Split
    calls: Sequence[Visit]
    call: int = 0  # which of the reference's it is, among the split's tokens


def first_port(visit: Visit, side: Side) -> Port | None:
    return next((port for port in visit.ports if port.side is side), None)


def _is_a_mask(port: Port) -> bool:
    return port.side is Side.INPUT and port.name.endswith(tuple(_MASKS))


def _real_tokens(visit: Visit | None, array_at: Callable[[Port], Any], numbers: Numbers) -> np.ndarray | None:
    """By (batch, time), from the mask of the outermost caller that has got one."""
    found = None
    while visit:
        for port in filter(_is_a_mask, visit.ports):
            if len(visit.ports[port].shape) == 2 and (x := array_at(port)) is not None:
                mask = numbers.on_the_host(x)
                if (mask >= 0).all():  # it is not one that is added to the scores
                    found = (mask != 0) == next(real for name, real in _MASKS.items() if port.name.endswith(name))
        visit = visit.parent
    return found


def _calls_by_path(run: Run) -> dict[str, list[Visit]]:
    found = collections.defaultdict(list)
    for visit in run.visits.whole.inside():
        found[visit.path].append(visit)
    return found


def _with_its_callers(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def own_paths(alignment: Alignment) -> dict[str, str]:
    """The candidate's path for each of the reference's. One function may hold the model under a name, among others."""
    ours, theirs = (
        {inner for key in run.visits.by_key for inner in _with_its_callers(key[0])}
        for run in (alignment.candidate, alignment.reference)
    )

    def paired(own_root: str, root: str) -> dict[str, str]:
        inside = [path for path in ours if is_within(path, own_root)]
        names = {path: renamed(path.removeprefix(own_root).lstrip("."), alignment.names) for path in sorted(inside)}
        found = {joined(root, name): path for path, name in names.items()}
        return {other: path for other, path in found.items() if other in theirs}

    own_roots, roots = (sorted({path.partition(".")[0] for path in paths}) for paths in (ours, theirs))
    by_name = max((paired(own_root, root) for own_root in own_roots for root in roots), key=len)
    aligned = {other[0]: key[0] for key, other in alignment.visits.items() if key != WHOLE}
    numbered = {other: path for other, path in aligned.items() if other.rpartition(".")[2].isdigit()}
    return aligned | by_name | numbered  # a number in a `Sequential` is no name


def _shapes(calls: Sequence[Visit]) -> list[Any]:
    """Of the first input and output of each."""
    ports = [(visit, first_port(visit, side)) for visit in calls for side in (Side.INPUT, Side.OUTPUT)]
    return [port and visit.ports[port].shape for visit, port in ports]


@dataclasses.dataclass
class Finder:
    """`arrays` are the candidate's, as they were recorded. `paths` lead from the reference's to the candidate's."""

    candidate: Run
    reference: Run
    arrays: Mapping[Crossing, Any]
    paths: Mapping[str, str]
    numbers: Numbers
    splits: list[Split]  # those that are known already. It adds to them.

    def __post_init__(self) -> None:
        self._ours, self._theirs = _calls_by_path(self.candidate), _calls_by_path(self.reference)
        self._due: dict[Port, Any] = {}  # the reference's inputs and masks

    def own_calls(self, path: str) -> list[Visit]:
        """For a path of the reference."""
        return self._ours.get(self.paths[path], []) if path in self.paths else []

    def _differs(self, path: str) -> bool:
        return _shapes(self.own_calls(path)) != _shapes(self._theirs[path])

    def may_be_in_pieces(self) -> bool:
        """What can be told without another run of the reference."""
        if self.splits or self.candidate.ranks > 1:
            return True
        if any(self.own_calls(path) and self._differs(path) for path in self._theirs):
            return True
        if masks := self._masks(self.candidate, self._own_array):
            return not all(mask.all() for mask in masks)
        return any(_is_a_mask(port) for visit in self.reference.visits.whole.children for port in visit.ports)

    def _own_array(self, port: Port, rank: int = 0) -> Any:
        return by_rank(self.arrays.get(Crossing(port)), self.candidate.ranks)[rank]

    def _masks(self, run: Run, array_at: Callable[[Port], Any]) -> list[np.ndarray]:
        masks = [_real_tokens(visit, array_at, self.numbers) for visit in run.visits.whole.children]
        return [mask for mask in masks if mask is not None]

    def is_wanted(self, port: Port) -> bool:
        """Whether `find` needs the reference's array at this port."""
        visit = self.reference.visits.by_key.get(port.visit)
        return _is_a_mask(port) or bool(visit and not visit.children and port == first_port(visit, Side.INPUT))

    def find(self, due: dict[Port, Any]) -> dict[Key, list[Pieces]]:
        """The ways to make up each call of the reference. It has none for the layers that run alike on both sides."""
        self._due, found = due, {}
        has_features = False  # once ranks compute with floats, they may have sharded them, and a shard is no token
        for root in self._roots(self.reference.visits.whole, self.candidate.ranks > 1 or self._is_padded_otherwise()):
            visits = [root, *root.inside()]
            for path in dict.fromkeys(visit.path for visit in visits if not visit.children):
                may_be_sharded = has_features and len(self.own_calls(path)) == len(self._theirs[path])
                if not may_be_sharded and not self._is_known(path):
                    self.splits += self._splits_at(path, matches)
                has_features |= self.candidate.ranks > 1 and self._takes_floats(path)
            found[root] = visits
        if self.candidate.ranks == 1 and not any(one.tokens and one.tokens.others_are_padding for one in self.splits):
            self._learn_from_a_deep_layer([visit for visits in found.values() for visit in visits])
        self._due = {}
        ways = {root: {visit.key: list(self._ways(visit)) for visit in visits} for root, visits in found.items()}
        return {key: one for own in ways.values() if any(own.values()) for key, one in own.items()}

    def _learn_from_a_deep_layer(self, visits: Sequence[Visit]) -> None:
        """A large fault spoils what the layers after it get, so earlier ones are tried too."""
        paths = list(dict.fromkeys(one.path for one in visits if not one.children and self._takes_floats(one.path)))
        for path in paths[:: -1 - len(paths) // _LAYERS_TRIED]:
            if splits := self._splits_at(path, likenesses):
                self.splits[:] = splits
                return

    def _takes_floats(self, path: str) -> bool:
        return any(map(is_floating, self._theirs[path][0].on(Side.INPUT).values()))

    def _is_padded_otherwise(self) -> bool:
        ours, theirs = self._masks(self.candidate, self._own_array), self._masks(self.reference, self._due.get)
        if not ours or not theirs:
            return not all(mask.all() for mask in (*ours, *theirs))
        return any(not np.array_equal(own, other) for own, other in zip(ours, theirs, strict=False))

    def _roots(self, caller: Visit, all_differ: bool) -> Iterator[Visit]:
        """The outermost layers that the two sides call in different ways."""
        for visit in caller.children:
            if all_differ or self._differs(visit.path):
                yield visit
            else:
                yield from self._roots(visit, all_differ)

    def _ways(self, visit: Visit) -> Iterator[Pieces]:
        """A layer that a model calls several times in each of its own calls is taken turn by turn."""
        ours, theirs, number = self.own_calls(visit.path), self._theirs[visit.path], visit.key[1]
        for split in self.splits:
            assert split.tokens
            turns, rest = divmod(len(theirs), len(split.tokens.sources))
            if not rest and len(ours) * len(split.groups) == turns * len(split.tokens.grids):
                yield Pieces(split, ours[number % turns :: turns], number // turns)
        is_padded = any(split.tokens and split.tokens.has_padding for split in self.splits)
        if self.candidate.ranks > 1 and len(ours) == len(theirs) and not is_padded:
            yield Pieces(self.all_ranks, [ours[number]])

    @property
    def all_ranks(self) -> Split:
        return Split([range(self.candidate.ranks)])

    def _is_known(self, path: str) -> bool:
        """Whether a split that has been found serves this layer too."""
        visit = self._theirs[path][0]
        shape = _shapes([visit])[0]
        if shape is None or None in _shapes(self.own_calls(path))[::2]:
            return False
        for split, calls, call in self._ways(visit):
            if split.tokens is None:
                return _shapes(calls)[0] == shape
            shapes = [one for _ in split.groups for one in _shapes(calls)[::2]]
            forms = forms_of(shape, split.tokens.sources[call].shape)
            if any(forms_like(form, shapes, split.tokens.grids) for form in forms):
                return True
        return False

    def _splits_at(self, path: str, method: Callable[..., list[Tokens]]) -> list[Split]:
        """Those that the first inputs of a layer show."""
        ours, theirs = (
            [first_port(v, Side.INPUT) for v in calls] for calls in (self.own_calls(path), self._theirs[path])
        )
        if not ours or not all(port in self._due for port in theirs) or not all(ours):
            return []
        inputs = [[self._input(visit, rank) for visit in self.own_calls(path)] for rank in range(self.candidate.ranks)]
        if any(one.array is None for own in inputs for one in own):
            return []
        groups = self._groups(inputs)
        given = [one._replace(group=number) for number, group in enumerate(groups) for one in inputs[group[0]]]
        due = [
            Input(self._due[port], _real_tokens(visit, self._due.get, self.numbers))
            for visit, port in zip(self._theirs[path], filter(None, theirs), strict=True)
        ]
        given = [one._replace(array=self.numbers.adopt(one.array, due[0].array)) for one in given]
        return [Split(groups, tokens) for tokens in method(given, due, self.numbers)]

    def _input(self, visit: Visit, rank: int) -> Input:
        port = first_port(visit, Side.INPUT)
        mask = _real_tokens(visit, lambda port: self._own_array(port, rank), self.numbers)
        return Input(port and self._own_array(port, rank), mask)

    def _groups(self, inputs: Sequence[Sequence[Input]]) -> Groups:
        """`inputs` are by rank, and then by call."""
        groups: list[list[int]] = []
        for rank, own in enumerate(inputs):
            for group in groups:
                if all(self.numbers.are_equal(a.array, b.array) for a, b in zip(own, inputs[group[0]], strict=True)):
                    group.append(rank)
                    break
            else:
                groups.append([rank])
        return groups
