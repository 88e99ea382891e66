"""The few shapes of a default or a quick run. Each may cost a kernel a compilation, so each has several jobs."""

import dataclasses
from collections.abc import Collection, Iterator

from checks.cases import sizes
from checks.cases.plan import CasePlan
from checks.cases.shapes import LONG, TALL, listed, variations
from checks.cases.sizes import Variation, in_a_case_name
from checks.core.case import LARGEST_ORDINARY
from checks.core.spec import Shapes, Sizes, Spec
from checks.truth.dimensions import PAST_A_CHUNK, PAST_A_TILE
from checks.truth.modest import SMALL

# Odd sizes just past a tile, for a batch, a row and a second length. The first that can be afforded is taken.
_RAGGED = (
    (33, 257, 263),
    (9, 257, 263),
    (3, 257, 263),
    (3, 131, 135),
    (3, 67, 71),
    (3, 33, 35),
    (3, 17, 19),
    (3, 7, 9),
)
_CHUNK = 64  # a row is kept longer than this even if that takes several times the budget
_THREE_CHUNKS = (3, 131, 135)  # of a recurrence. Only the middle one both gets a state and hands it on.
_ODD, _ODD_AND_GROUPED = 7, (3, 9)  # for any other dimension. Of several, the larger stay a multiple of the smallest.
_PAST_A_HEAD = 8  # a head stays aligned, as its kernels insist, but is no power of two
_PAST_A_PAIRED_HEAD = 10  # a rotary embedding needs no more than an even size
_BELOW_THE_LIMIT = 65_521  # the largest prime that is still an ordinary size
_SLOW_LOOP = 2**12  # turns, as a Cost counts them


@dataclasses.dataclass(frozen=True)
class ChosenShapes:
    plan: CasePlan

    @property
    def _spec(self) -> Spec:
        return self.plan.spec

    def _small(self, family: str, variant: str) -> list[Variation]:
        found = [own for own in variations(self._spec, brief=False) if own[:2] == (family, variant)]
        return [self.plan.affordable(Variation(*own)) for own in found]

    def ragged(self) -> Variation:
        """No axis is a multiple of a tile. All but heads are odd, wherever the reference allows it."""
        sizer = self.plan.sizer()
        if self.plan.scope.loops_in_python:
            sizer = dataclasses.replace(sizer, budget=sizer.budget._replace(turns=_SLOW_LOOP))
        for batch, row, length in _RAGGED:
            wanted = self._ragged_sizes(batch, row, length)
            if (sizer.times(sizes.STRETCH) if row // 2 < _CHUNK else sizer).holds(wanted):
                break
        if row < _THREE_CHUNKS[1]:
            wanted = self._in_three_chunks(sizer.times(sizes.STRETCH)) or wanted
        given, held = self.plan.maker.spec.sizes, self._spec.all_sizes(wanted)
        wanted |= {name: given[name] + 1 | 1 for name in self._spec.along if wanted[name] < held[name] == given[name]}
        return Variation("ragged", "all", self._spec.shapes(wanted))

    def _in_three_chunks(self, sizer: sizes.Sizer) -> dict[str, int] | None:
        """Ragged sizes for a recurrence, whose batch and heads give way to its length."""
        spec = self._spec
        wanted = self._ragged_sizes(*_THREE_CHUNKS)
        cost = self.plan.cost(spec.shapes(wanted))
        if not spec.tiles or cost is None or not cost.turns:
            return None
        found = sizer.fitted(wanted, [*spec.along, *spec.widths])
        return dict(found) if sizer.holds(found) else None

    def _ragged_sizes(self, batch: int, row: int, length: int) -> dict[str, int]:
        """Dimensions of one kind that are equal in the examples stay so."""
        spec, given = self._spec, self.plan.maker.spec.sizes
        lengths = [name for name in self._lengths() if given[name] == given[self._lengths()[0]]]
        others = sorted({given[name] for name in spec.others if name not in lengths})
        found = {name: _ODD_AND_GROUPED[given[name] > others[0]] for name in spec.others if name not in lengths}
        if len(others) == 1 and batch > _ODD:
            found = dict.fromkeys(found, _ODD)
        found |= dict.fromkeys(lengths, length) | dict.fromkeys(spec.batch, batch)
        for name in spec.along:
            found[name] = row
            if name in spec.modest and given[name] > SMALL:
                found[name] = spec.sizes[name] + _PAST_A_PAIRED_HEAD
            elif name in spec.modest:  # a kernel may have no code for a larger one
                found[name] = max(given[name] - 1 - given[name] % 2, 3)
        return found | {name: spec.sizes[name] + _PAST_A_HEAD for name in spec.widths}

    def _lengths(self) -> list[str]:
        """The other dimensions that may be long, the likeliest first."""
        spec = self._spec
        names = [name for name in spec.others if name not in (*spec.modest, *spec.shared.values())]
        if spec.tiles:
            names = [name for name in names if name in spec.tiles[0]]
        return sorted(names, key=lambda name: -spec.sizes[name])

    def tiles(self) -> list[Variation]:
        """The first that ends inside a tile, the first of powers of two, and the widest of the rest."""
        found = list(self.plan.sizer().tiled())
        firsts = {own.family: own for own in reversed(found)}
        rest = [own for own in found if own not in firsts.values()]
        if not self._spec.tiles:  # then the rest is there for its long rows
            rest = [own for own in rest if self._outgrows_the_examples(own)]
        rest.sort(key=lambda own: -self._widest_head(own))
        chosen = [*(firsts[family] for family in ("tiled", "powers") if family in firsts), *rest[:1]]
        return chosen[:1] + [own for own in chosen[1:] if not self.is_slow(own)]

    def _outgrows_the_examples(self, variation: Variation) -> bool:
        given, found = self.plan.maker.spec.sizes, self._spec.sizes_of(variation.shapes) or {}
        return any(n > given[name] for name, n in found.items())

    def is_slow(self, variation: Variation) -> bool:
        cost = self.plan.cost(variation.shapes)
        return self.plan.scope.loops_in_python and cost is not None and cost.turns > _SLOW_LOOP

    def _widest_head(self, variation: Variation) -> int:
        found = self._spec.sizes_of(variation.shapes) or {}
        return max((found.get(name, 0) for name in self._spec.widths), default=0)

    def narrow_ones(self) -> list[Variation]:
        """Fewer key heads than query heads, and sizes of 1."""
        grouped = [own for own in self.plan.sizer().grouped() if own.variant == "6by2"]
        return [*grouped, *map(self._with_its_filter, self._small("single", "all"))]

    def _with_its_filter(self, single: Variation) -> Variation:
        """A sequence of one step is shorter than a filter or a state only if these keep their width."""
        spec, given = self._spec, self.plan.maker.spec.sizes
        last = {name for arg in spec.arg_list for name in arg.dims.split()[-1:]}
        kept = {name: given[name] for name in spec.modest if name in last and given[name] <= SMALL}
        shapes = spec.shapes((spec.sizes_of(single.shapes) or {}) | kept)
        return single if not kept or shapes == single.shapes else Variation("single", "one_step", shapes)

    def empty(self) -> list[Variation]:
        return [*self._small("empty", "batch"), *self._small("empty", "rows")]

    def listed(self) -> list[Variation]:
        return [self.plan.roomy.listed(name, size) for name, size in listed(self._spec)]

    def huge(self, seen: Collection[Shapes]) -> Iterator[list[Variation]]:
        """The batch, a row and a length, each in turn. With each come shorter ones, to tell where a fault begins."""
        spec, sizer = self._spec, self.plan.sizer()
        names = dict.fromkeys([*spec.batch[:1], *spec.along[:1], *self._lengths()[:1]])
        for name in names:
            reached = max((spec.sizes_of(shapes) or {}).get(name, 0) for shapes in seen)
            if name in spec.modest or (reached >= PAST_A_CHUNK and spec.nearest_size(name, sizes.HUGE) <= PAST_A_TILE):
                continue
            is_along = name in spec.along
            relatives = self._small("long", str(min(spec.longest, LONG))) if is_along else []
            if name in spec.batch and not is_along:
                relatives = self._small("tall", str(min(spec.longest, TALL)))
            if is_along and spec.longest > LARGEST_ORDINARY:
                longest = self._small("long", str(spec.longest))
            else:
                longest = list(sizer.huge([name]))
            if longest and (found := spec.sizes_of(longest[0].shapes)) and found[name] > LARGEST_ORDINARY:
                below = spec.shapes(_leading(spec, found) | {name: _largest_allowed(spec, name, _BELOW_THE_LIMIT)})
                variant = f"{in_a_case_name(name)}.{_BELOW_THE_LIMIT}"
                relatives.insert(0, longest[0]._replace(variant=variant, shapes=below))
            if longest or relatives:
                yield [*longest, *relatives]


def _leading(spec: Spec, found: Sizes) -> dict[str, int]:
    return {name: n for name, n in found.items() if name not in spec.shared}


def _largest_allowed(spec: Spec, name: str, size: int) -> int:
    allowed = spec.allowed.get(name)
    return size - size % allowed.step if isinstance(allowed, range) else size
