"""Sizes that cross real tiles and launch limits. They are chosen from an estimate of the reference's work."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from checks.core.spec import Cost, Shapes, Sizes, Spec

HUGE = 65_539  # a prime past 65,536, where grids and 16-bit counters end
HUGE_ROW = 76_801  # a mask over seven eighths of it hides a whole block of 65,536
VAST = 2**20 + 7  # rows of a long accumulation, for a thorough run
GIANT = 2**31 + 2**22  # elements, where 32-bit offsets wrap
_GRID_LIMIT = 2**16
_GIANT_ROW, _LONGEST_IN_A_GIANT = 1024, 8192
_MOST_GIANT_ROWS = 2**12  # of a batch of sequences. Times the heads, they still fit on any axis of a grid.
STRETCH = 3  # times the budget, if all other dimensions have given way already
_STEP_DOWN = 4  # a size that costs too much is divided by this, to a power of two, which strict kernels take too
_PAST_A_TILE = (264, 280, 296, 312)  # each ends in part of a tile, yet is aligned as most kernels insist
_POWER, _LONG_POWER = 512, 4096
_MANY_ROWS = 64  # enough to show an error of 1% in a path that only long rows take
_SMALLEST_TILE = 16  # of a tensor core
_USUAL_TILE = 64
# Kernels may not compile below a tile, and among thousands of very short rows some are nearly constant by chance.
_FLOORS = (_SMALLEST_TILE, _SMALLEST_TILE // 2, 1)
_GROUPINGS = ((4, 2), (6, 2), (8, 2), (4, 1))  # a dimension, and the one that groups of it share

# With draws and gradients, one core takes about 0.2 µs for each unit of work, and 0.3 ms for each step in a loop.
SMALL_EXAMPLES = Cost(work=2**20, largest=2**17, turns=2**9)  # these lend their shape to the cases that vary the values
USUAL = Cost(work=2**18, largest=2**15, turns=2**9)  # larger ones are cut down to this for those many cases
ON_THE_HOST = Cost(work=2**22, largest=2**19, turns=2**13)  # of one case that varies a size
ON_A_GPU = Cost(work=2**27, largest=2**22, turns=2**15)  # of one that the host cannot afford; it has to be compiled
THOROUGH = 16  # times as much


class Variation(NamedTuple):
    family: str
    variant: str
    shapes: Shapes
    is_along: bool = False  # it is a row that is long


def in_a_case_name(dimension: str) -> str:
    return re.sub(r"\W", "", dimension).lower()


@dataclasses.dataclass(frozen=True)
class Sizer:
    spec: Spec
    cost: Callable[[Shapes], Cost | None]  # None for shapes that the reference refuses
    budget: Cost
    on_a_gpu: bool = False
    floor: int = 1  # below which a dimension does not give way, if it is usually that long and may be tiled

    @property
    def _varying(self) -> list[str]:
        return list(dict.fromkeys((*self.spec.batch, *self.spec.others, *self.spec.along)))

    def _excess(self, sizes: Sizes) -> float | None:
        """How many times too costly they are."""
        cost = self.cost(self.spec.shapes(sizes))
        return None if cost is None else max(own / most for own, most in zip(cost, self.budget, strict=True))

    def _stages(self) -> Iterator[tuple[Sequence[str], int]]:
        """Which dimensions give way, and how far, in the order in which they do."""
        spec = self.spec
        yield spec.batch, _SMALLEST_TILE // 2
        yield self._varying, _SMALLEST_TILE
        yield [*spec.batch, *spec.others], 2
        yield spec.batch, 1
        yield spec.widths, _SMALLEST_TILE
        yield spec.along, 2
        yield spec.others, 1
        if not self.on_a_gpu:  # a GPU kernel is seldom compiled for a width below a tile
            yield spec.widths, 1

    def fitted(self, sizes: Sizes, kept: Collection[str] = ()) -> Sizes:
        """With dimensions other than those `kept` halved until the budget holds, or none can give way."""
        sizes = {**self._leading(self.spec.sizes), **sizes}
        excess, fixed = self._excess(sizes), set(kept)
        while excess is not None and excess > 1 and (steps := list(self._smaller(sizes, excess, fixed))):
            if self._excess(steps[-1][1]) is None:  # the reference refuses one of these steps
                refused = next(number for number, (_, own) in enumerate(steps) if self._excess(own) is None)
                fixed.add(steps[refused][0])
                steps = steps[:refused]
            if steps:
                sizes = steps[-1][1]
                excess = self._excess(sizes)
        return sizes

    def _smaller(self, sizes: Sizes, excess: float, fixed: Collection[str]) -> Iterator[tuple[str, Sizes]]:
        """Halves one dimension after another, until the budget would hold if the cost were proportional to each."""
        for names, least in self._stages():
            ends = {name: max(least, self._floor_of(name)) for name in names if name not in fixed}
            while excess > 1 and (free := [name for name, end in ends.items() if sizes[name] > end]):
                widest = max(free, key=sizes.__getitem__)
                size = max(sizes[widest] // 2, ends[widest])
                excess, sizes = excess * size / sizes[widest], {**sizes, widest: size}
                yield widest, sizes

    def _floor_of(self, name: str) -> int:
        is_never_tiled = name in (*self.spec.batch, *self.spec.shared.values())  # those that are grouped count heads
        floor = self.floor if not is_never_tiled and self.spec.sizes[name] >= self.floor else 1
        if self.on_a_gpu and name in self.spec.arg_list[0].dims.split()[1:][-1:]:  # as for a width
            floor = max(floor, min(self.spec.sizes[name], _SMALLEST_TILE))
        return max(floor, self.spec.nearest_size(name, 1))

    def near_the_examples(self) -> Sizes:
        """Fitted, in powers of two. While anything else can give way, heads keep their size and lengths fill a tile."""
        spec = self.spec
        roomy = dataclasses.replace(self, budget=self.times(STRETCH).budget._replace(turns=self.budget.turns))
        heads = [
            name for arg in spec.arg_list for name in arg.dims.split()[-1:] if name in (*spec.widths, *spec.modest)
        ]
        for floor, kept in ((_USUAL_TILE, heads), (_SMALLEST_TILE, heads), (1, heads), (1, [])):
            found = dict(dataclasses.replace(self, floor=floor).fitted({}, kept))
            for name, n in found.items():
                if n < spec.sizes[name]:  # two rows are the fewest that a kernel can mix up
                    found[name] = max(1 << n.bit_length() - 1, 2)
            if roomy.holds(found := self._with_heads_of_a_tile(found)):
                return found
        return self._with_heads_of_a_tile(self.fitted({}))

    def _with_heads_of_a_tile(self, sizes: Sizes) -> dict[str, int]:
        """A kernel that does not compile for narrower ones would never meet the hard values."""
        least = {name: min(self.spec.sizes[name], _SMALLEST_TILE) for name in self.spec.widths}
        return {name: max(n, least.get(name, n)) for name, n in sizes.items()}

    def within_budget(self, shapes: Shapes) -> Shapes:
        sizes = self.spec.sizes_of(shapes)
        return shapes if sizes is None else self.spec.shapes(self.fitted(self._leading(sizes)))

    def _leading(self, sizes: Sizes) -> Sizes:
        return {name: n for name, n in sizes.items() if name not in self.spec.shared}

    def times(self, factor: float) -> "Sizer":
        return dataclasses.replace(self, budget=Cost(*(int(factor * most) for most in self.budget)))

    def holds(self, sizes: Sizes) -> bool:
        excess = self._excess(sizes)
        return excess is not None and excess <= 1

    def _affordable(self, wanted: Sizes, limits: Sequence["Sizer"]) -> Shapes | None:
        """With the other dimensions as little cut as one of the limits allows."""
        budget = self.budget._replace(turns=limits[-1].budget.turns)  # no other dimension shortens a loop
        for floor in _FLOORS if self.on_a_gpu else _FLOORS[1:]:
            sizes = dataclasses.replace(self, budget=budget, floor=floor).fitted(wanted, wanted)
            if any(limit.holds(sizes) for limit in limits):
                return self.spec.shapes(self._with_a_second_row(sizes))
        return None

    def _with_a_second_row(self, sizes: Sizes) -> Sizes:
        """Where that is no further over the budget, as in a product. A kernel may have its own path for one row."""
        doubled = {**sizes, **{name: 2 for name in self.spec.batch[-1:] if sizes[name] == 1}}
        excess = self._excess(doubled)
        return doubled if excess is not None and excess == self._excess(sizes) else sizes

    def _longest(self, name: str, size: int) -> Shapes | None:
        """With this dimension as near to `size` as the work allows."""
        limits = [self.times(STRETCH)]
        if self.on_a_gpu:
            limits.append(dataclasses.replace(self, budget=ON_A_GPU))
        while size > max(self.spec.sizes[name], _PAST_A_TILE[0]):
            if shapes := self._affordable({name: self.spec.nearest_size(name, size)}, limits):
                return shapes
            size = 2 ** (size.bit_length() - 1) // _STEP_DOWN
        return None

    def huge(self, names: Sequence[str] = ()) -> Iterator[Variation]:
        for name in names or self._varying:
            is_along = name in self.spec.along
            if is_along and self.spec.longest > _GRID_LIMIT:
                continue  # the family `long` goes that far already
            if shapes := self._longest(name, HUGE_ROW if is_along else HUGE):
                yield Variation("huge", in_a_case_name(name), shapes, is_along)

    def vast(self) -> Iterator[Variation]:
        for name in self.spec.batch:
            if shapes := self._longest(name, VAST):
                yield Variation("huge", "vast", shapes)

    def _all_at_once(self, lengths: Sequence[int]) -> Shapes | None:
        """As many dimensions as the work allows. A batch, and then the usually short ones, are least likely tiled."""
        spec = self.spec
        names = sorted(self._varying, key=lambda name: (name in spec.batch, -spec.sizes[name]))
        names = [name for name in names if name not in spec.modest and self._excess({name: lengths[0]}) is not None]
        for count in range(min(len(names), len(lengths)), 0, -1):
            if shapes := self._affordable(dict(zip(names[:count], lengths, strict=False)), [self.times(STRETCH)]):
                return shapes
        return None

    def tiled(self) -> Iterator[Variation]:
        roomy = self.times(STRETCH) if self.on_a_gpu else self
        for number, tile in enumerate(self.spec.tiles):
            family = "powers" if all(n.bit_count() == 1 for n in tile.values()) else "tiled"
            yield Variation(family, str(number), self.spec.shapes(roomy.fitted(tile, tile)))
        if self.spec.tiles:
            return
        if len(self._varying) > 1 and (shapes := self._all_at_once(_PAST_A_TILE)):
            yield Variation("tiled", "all", shapes)
        if shapes := self._all_at_once([_POWER] * len(_PAST_A_TILE)):
            yield Variation("powers", "all", shapes)
        wanted = dict.fromkeys(self.spec.batch, _MANY_ROWS) | dict.fromkeys(self.spec.along, _LONG_POWER)
        if self.holds(sizes := self.fitted(wanted, self.spec.along)):
            yield Variation("powers", "along", self.spec.shapes(sizes))

    def listed(self, name: str, size: int) -> Variation:
        variant = f"{in_a_case_name(name)}.{size}"
        return Variation("listed", variant, self.spec.shapes(self.fitted({name: size}, [name])))

    def grouped(self) -> Iterator[Variation]:
        for shared, name in self.spec.shared.items():
            for whole, groups in _GROUPINGS:
                sizes = self.fitted({name: whole, shared: groups}, [name])
                yield Variation("grouped", f"{whole}by{groups}", self.spec.shapes(sizes))

    def giant(self, start: Sizes | None = None) -> Iterator[Variation]:
        """The batch grows, from the usual sizes or from these."""
        spec = self.spec
        for name in self._rows_of_a_giant:
            rows = {own: _GIANT_ROW for own in spec.along if len(spec.sizes) == 2 and self._excess({own: _GIANT_ROW})}
            sizes = {**rows, **(start or {})}
            if count := self._giant_batch(sizes):
                yield Variation("giant", "", spec.shapes({**sizes, name: count}))

    @property
    def _rows_of_a_giant(self) -> Sequence[str]:
        """The batch. If that cannot vary, a table that an argument points into, such as a cache."""
        tables = [name for names in self.spec.pointers.values() for name in names if name in self._varying]
        return (self.spec.batch or tables)[:1]

    def _giant_batch(self, sizes: Sizes) -> int:
        """0 if no argument grows with it."""
        name = self._rows_of_a_giant[0]
        count = self.spec.sizes[name] * _POWER  # a size that it may have, even if it must not shrink
        one, two = (list(map(math.prod, self.spec.shapes({**sizes, name: n}))) for n in (count, 2 * count))
        row = max(b - a for a, b in zip(one, two, strict=True)) // count
        return math.ceil(GIANT / row) if row else 0

    def giant_of_few_rows(self, given: Sizes) -> Iterator[Variation]:
        """Its lengths grow first, while one row holds the budget. A failed launch would hide an offset that wraps.

        Heads have the sizes that are `given` in the examples, which the kernel is known to take.
        """
        spec = self.spec
        if not spec.batch or len(spec.sizes) <= 2:
            yield from self.giant()
            return
        heads = {*spec.modest, *spec.widths, *(spec.others if spec.tiles else ())}
        sizes = {name: spec.sizes[name] for name in (*spec.along, *spec.others) if name not in (*heads, *spec.batch)}
        growing = list(sizes)
        sizes |= {name: given[name] for name in heads}
        while growing and self._giant_batch(sizes) > _MOST_GIANT_ROWS:
            name = min(growing, key=sizes.__getitem__)
            grown = {**sizes, name: spec.nearest_size(name, 2 * sizes[name])}
            if grown != sizes and grown[name] <= _LONGEST_IN_A_GIANT and self.holds({**grown, spec.batch[0]: 1}):
                sizes = grown
            else:
                growing.remove(name)
        yield from self.giant(sizes)
