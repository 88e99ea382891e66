"""Asks a reference, at other shapes, which of its examples' axes may vary and which belong together."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction

from checks.core.errors import UsageError
from checks.core.spec import Cost, Shapes, Sizes

Axis = tuple[int, int]  # an argument, and an axis of it
Group = tuple[Axis, ...]

ANY_SIZE = 2**40
# Axes of one size, as in masked attention. Among more, only those at like positions are tried together.
_MOST_FOR_PAIRS = 8
_SHORT_LOOP = 16  # a long dimension is probed at about this length, if the reference loops
_SHORTEST_BLOCK = 16  # of positions that share an entry of a table
_MOST_TURNS = 2**12  # to which a loop in Python may grow. Each case then takes seconds.
PAST_A_CHUNK, PAST_A_TILE = 136, 312  # a loop always gets to the first of these lengths, and never beyond the second


@dataclasses.dataclass
class Dimensions:
    names: dict[Axis, str] = dataclasses.field(default_factory=dict)
    varying: list[str] = dataclasses.field(default_factory=list)
    allowed: dict[str, range] = dataclasses.field(default_factory=dict)
    follows: dict[str, tuple[str, Fraction]] = dataclasses.field(default_factory=dict)  # another, times a ratio
    shared: dict[str, str] = dataclasses.field(default_factory=dict)  # each serves a group of another


def following(follows: Mapping[str, tuple[str, Fraction]], sizes: Sizes) -> dict[str, int]:
    return {name: int(sizes[leader] * ratio) for name, (leader, ratio) in follows.items()}


class Finder:
    """`cost` is None for shapes that the reference refuses. With `loops`, each turn of a loop runs in Python."""

    def __init__(
        self, arguments: Sequence[str], shapes: Shapes, cost: Callable[[Shapes], Cost | None], loops: bool
    ) -> None:
        self._arguments, self._cost, self._loops = arguments, cost, loops
        self._given = {(i, axis): n for i, shape in enumerate(shapes) for axis, n in enumerate(shape)}
        self._sizes, self._ranks = dict(self._given), list(map(len, shapes))

    def find(
        self, named: Mapping[Axis, str], fixed: Collection[Axis], tied: Collection[Group], batches: Sequence[Group]
    ) -> Dimensions:
        """The user has `named` some axes. Those that are `fixed` do not vary, and those `tied` vary as one.

        `batches` are groups of axes of size 1. The first that the reference lets grow is a batch.
        """
        units = self._units(named, fixed, tied)
        units += itertools.islice((group for group in batches if self._takes(group, 2)), 1)
        free: list[Group] = []
        stuck: list[Group] = []
        classes = [[unit for unit in units if self._given[unit[0]] == n] for n in dict.fromkeys(self._given.values())]
        for alike in classes:
            self._shorten(_joined(alike), fixed)
        for alike in classes:
            groups, rest = self._split(alike, named)
            free += groups
            stuck += [rest] if rest else []
        for group in [group for group in free if self._begins_with_a_multiple(group, units)]:
            free[free.index(group)] = group[:1]
            stuck.append(group[1:])
        found = Dimensions()
        for group in (*free, *stuck):
            name = next((named[axis] for axis in group if axis in named), self._name(min(group)))
            found.names |= dict.fromkeys(group, name)
        for axis in self._given.keys() - found.names.keys():
            found.names[axis] = named.get(axis, self._name(axis))
        for group in free:
            self._bound(found, group)
        self._pair_up(found, stuck, free)
        return found

    def _name(self, axis: Axis) -> str:
        return f"{self._arguments[axis[0]]}[{axis[1]}]"

    def _units(self, named: Mapping[Axis, str], fixed: Collection[Axis], tied: Collection[Group]) -> list[Group]:
        """Groups that are never taken apart. An axis of size 1 broadcasts, so it stays unless it has a name."""
        units: list[Group] = [(axis,) for axis, n in self._given.items() if n > 1 or axis in named]
        by_name = [tuple(axis for axis in named if named[axis] == name) for name in dict.fromkeys(named.values())]
        for group in by_name:
            if len(sizes := {self._given[axis] for axis in group}) > 1:
                raise UsageError(
                    f"The dimension {named[group[0]]} has the sizes {sorted(sizes)} in the examples. "
                    "Give axes that differ other names."
                )
        for group in (*by_name, *tied):
            units = _with_these_joined(units, [unit for unit in units if set(unit) & set(group)])
        return sorted(unit for unit in units if not set(unit) & set(fixed))

    def _cost_at(self, *changes: tuple[Group, int]) -> Cost | None:
        sizes = self._sizes | {axis: size for group, size in changes for axis in group}
        return self._cost(tuple(tuple(sizes[i, axis] for axis in range(rank)) for i, rank in enumerate(self._ranks)))

    def _takes(self, group: Group, size: int) -> bool:
        return self._cost_at((group, size)) is not None

    def _shorten(self, group: Group, fixed: Collection[Axis]) -> None:
        """Each probe of a long loop would take a second."""
        if not (self._loops and group) or self._sizes[group[0]] <= 2 * _SHORT_LOOP:
            return
        before, after = self._cost_at(), self._cost_at((group, _SHORT_LOOP))
        if before and after and after.turns < before.turns:
            self._sizes |= dict.fromkeys(group, _SHORT_LOOP)

    def _split(self, units: list[Group], named: Mapping[Axis, str]) -> tuple[list[Group], Group]:
        """Among axes of one size: the smallest groups that can both grow and shrink, and the axes that are left."""
        groups = []
        for chosen in self._candidates(units):
            if all(unit in units for unit in chosen) and len(chosen) < len(units):
                group, size = _joined(chosen), self._sizes[chosen[0][0]]
                if self._takes(group, 2 * size) and self._takes(group, max(size // 2, 1)):
                    groups.append(group)
                    units = [unit for unit in units if unit not in chosen]
        rest = _joined(units)
        if rest and self._takes(rest, 2 * self._sizes[rest[0]]):
            groups, rest = [*groups, rest], ()
        # Arguments that never meet could have batches of their own, but no kernel expects that.
        batches = [group for group in groups if all(self._is_a_batch(axis) and axis not in named for axis in group)]
        return _with_these_joined(groups, batches), rest

    def _begins_with_a_multiple(self, group: Group, units: Collection[Group]) -> bool:
        """Whether its first axis may be a multiple of the others, as query heads are of key heads."""
        first, size = group[:1], self._sizes[group[0]]
        return len(group) > 1 and first in units and self._takes(first, 2 * size) and not self._takes(first, size + 1)

    def _is_a_batch(self, axis: Axis) -> bool:
        return axis[1] == 0 and self._ranks[axis[0]] > 2

    def _candidates(self, units: Sequence[Group]) -> Iterator[tuple[Group, ...]]:
        found: list[tuple[Group, ...]] = [(unit,) for unit in units]
        if len(units) <= _MOST_FOR_PAIRS:
            found += itertools.combinations(units, 2)
        for position in (lambda axis: axis[1], lambda axis: axis[1] - self._ranks[axis[0]]):
            for place in dict.fromkeys(position(unit[0]) for unit in units):
                alike = tuple(unit for unit in units if place in map(position, unit))
                found += [alike, *itertools.combinations(alike, len(alike) - 1)]
        return iter(sorted(filter(None, dict.fromkeys(found)), key=len))

    def _bound(self, found: Dimensions, *groups: Group, ratio: Fraction = Fraction(1)) -> None:
        """The first group varies: from the least size that the reference takes, in the steps that it insists on.

        Any second group follows it, at this ratio.
        """
        size, name = self._sizes[groups[0][0]], found.names[groups[0][0]]

        def cost_at(n: int) -> Cost | None:
            return self._cost_at(*zip(groups, (n, int(n * ratio)), strict=False))

        divisors = (n for n in range(1, size) if size % n == 0 and (n * ratio).denominator == 1)
        step = next((n for n in divisors if cost_at(size + n)), size)
        least = step
        while least < size and not cost_at(least):
            least = min(2 * least, size)
        usual, doubled, most = cost_at(size), cost_at(2 * size), ANY_SIZE
        if self._loops and usual and doubled and doubled.turns > usual.turns:
            affordable = size * _MOST_TURNS // (doubled.turns - usual.turns)
            most = max(min(affordable, PAST_A_TILE), PAST_A_CHUNK, size)
        found.varying.append(name)
        if (least, step, most) != (1, 1, ANY_SIZE):
            found.allowed[name] = range(least, most + 1, step)

    def _pair_up(self, found: Dimensions, stuck: Sequence[Group], free: Sequence[Group]) -> None:
        """A dimension that cannot vary alone may do so in proportion to another, like a rotary table's width."""
        waiting = list(stuck)
        longest = max((self._sizes[group[0]] for group in stuck), default=0)
        waiting.sort(key=lambda group: self._sizes[group[0]] * _SHORTEST_BLOCK <= longest)  # blocks follow their length
        while waiting:
            group = waiting.pop()
            for other in (*waiting, *free):
                sizes = self._sizes[group[0]], self._sizes[other[0]]
                if self._cost_at((group, 2 * sizes[0]), (other, 2 * sizes[1])) is None:
                    continue
                name, leader, ratio = found.names[group[0]], found.names[other[0]], Fraction(*sizes)
                if other in free and found.allowed.get(leader) == range(sizes[0], ANY_SIZE + 1, sizes[0]):
                    found.shared[name] = leader  # that may be any multiple of this, as query heads are of key heads
                    del found.allowed[leader]
                    break
                found.follows[name] = leader, ratio
                if other in waiting:
                    waiting.remove(other)
                    self._bound(found, other, group, ratio=ratio)
                break


def _joined(groups: Sequence[Group]) -> Group:
    return tuple(sorted(axis for group in groups for axis in group))


def _with_these_joined(groups: list[Group], chosen: Sequence[Group]) -> list[Group]:
    if not chosen:
        return groups
    return [*(group for group in groups if group not in chosen), _joined(chosen)]
