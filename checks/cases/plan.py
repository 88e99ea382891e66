"""Which cases there are for a reference: recipes crossed with shapes, layouts and ways of calling."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from checks.cases import sizes
from checks.cases.arrays import PADDED, Maker
from checks.cases.shapes import listed, many_rows, odd_batch, tall, variations, wide
from checks.cases.sizes import Sizer, Variation
from checks.core.case import EXAMPLE, PLAIN, SIZE_FAMILIES, STALE, families_of
from checks.core.domains import Domain
from checks.core.formats import is_floating_dtype
from checks.core.layouts import AnyLayout, Layout
from checks.core.spec import Cost, Shapes, Sizes
from checks.core.words import Effort

# Wrong padding, accumulators and block loops show only when an awkward size meets awkward values.
_AT_SIZE = {
    "ragged": (PLAIN, "one_sign.negative", "one_sign.positive", "masked.leading", "nan.last", PADDED, STALE),
    "long": ("random.rising", "one_sign.positive", "masked.leading", "nan", PADDED),
    "tall": (PLAIN, "one_sign.positive"),
    "full": (PLAIN, "random.rising", "one_sign.positive", "masked.leading", PADDED),
}
_VALUES_AT_SIZE = {"one_sign", "masked", "nan", STALE, "outlier", "decay", "ill_conditioned"}
_ALONG_A_HUGE_ROW = ("random.rising", "masked.leading", PADDED)
# With random gates a recurrence soon forgets, and with random signs its state stays small. Either hides a lost state.
_WITH_A_LONG_MEMORY = (PLAIN, "one_sign.positive", "one_sign.negative")
_WITH_ITS_OWN_RECIPES = (("ragged", "33"), ("ragged", "127"))  # besides the tiled shapes
_VERY_LONG = 10_000  # from this length on, only the recipe that tests an accumulator is worth its time
_SPECIAL_VALUES = 1024  # of an elementwise op. A small array takes several cases, or parts, to hold them.
_MOST_FROZEN = 4  # of a module's parameters
_MOST_PARTS = 24  # of those special values, however small the array is
_BEYOND_THE_PARAMETERS = 1.25  # times the cost of a module on the smallest input, which no shape can save
_ROOM_FOR_USUAL_SHAPES = 8  # times the budget, before a ragged, long or tall shape is made smaller


@dataclasses.dataclass(frozen=True)
class Scope:
    pinned: Sequence[Shapes] = ()
    effort: Effort = Effort.DEFAULT
    on_a_gpu: bool = False  # the subject and its judge both are
    strided: bool = False  # whether the subject's arrays can have strides
    brief: bool = False  # one shape of each of the small families
    only_small: bool = False  # no large size, and no case that is about more than one call
    example_layouts: tuple[AnyLayout, ...] = ()


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    recipe: str
    shapes: Shapes
    part: int = 0
    layouts: tuple[AnyLayout, ...] = ()
    cotangent_layout: Layout = Layout.DENSE
    draw: int = 0  # any other number gives other values


def _name(*labels: str) -> str:
    """`long.8195` and `nan.last` make `long+nan.8195.last`."""
    split = [label.replace("@", ".arg").partition(".") for label in labels]
    families = [family for family, _, _ in split if family != PLAIN] or [PLAIN]
    return ".".join(["+".join(families), *(variant for _, _, variant in split if variant)])


class CasePlan:
    def __init__(self, maker: Maker, scope: Scope, cost: Callable[[Shapes], Cost | None]) -> None:
        self._maker, self._scope, self._cost = maker, scope, functools.cache(cost)
        self._example = tuple(x.shape for x in maker.examples)
        self.spec = maker.spec
        if maker.examples and not scope.pinned and not self._within(sizes.SMALL_EXAMPLES).holds({}):
            usual = self._within(sizes.USUAL).fitted({})
            if not self.spec.declared:
                usual = self._as_equal_as_the_examples(usual)
            self.spec = dataclasses.replace(maker.spec, sizes=maker.spec.all_sizes(usual))
        self._bases = scope.pinned or [self.spec.shapes()]

    def _as_equal_as_the_examples(self, usual: Sizes) -> Sizes:
        """A kernel may need equal lengths where its reference does not. That should fail a few cases, and not all."""
        given = self.spec.sizes
        varying = {*self.spec.batch, *self.spec.along, *self.spec.others}
        equal = {name: min(usual[own] for own in varying if given[own] == given[name]) for name in varying}
        return {**usual, **equal} if self._cost(self.spec.shapes({**usual, **equal})) else usual

    def _within(self, budget: Cost, on_a_gpu: bool = False) -> Sizer:
        spec = self.spec
        smallest = dict.fromkeys((*spec.batch, *spec.along, *spec.others), 1)
        if spec.stored and (least := self._cost(spec.shapes(smallest))):
            budget = Cost(*(most + int(_BEYOND_THE_PARAMETERS * own) for most, own in zip(budget, least, strict=True)))
        return Sizer(spec, self._cost, budget, on_a_gpu)

    def _sizer(self, times: int = 1) -> Sizer:
        return self._within(Cost(*(times * most for most in sizes.ON_THE_HOST)), self._scope.on_a_gpu)

    def entries(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Entry]:
        """Those that are likeliest to kill a device come last.

        Sizes take time to choose, so families of them that `only` and `skip` rule out are left out already.
        """
        scope = self._scope
        for number, base in enumerate(self._bases):
            yield from _numbered([*self._by_value(base), *self._by_layout(base)], number)
        if self._example:
            yield Entry(EXAMPLE, EXAMPLE, self._example, layouts=scope.example_layouts)
        if not scope.pinned:
            yield from self._at_sizes(self._variations(_possible_sizes(only, skip)))
        if not scope.only_small:
            yield from self._by_call(self._bases[0])
            for number, base in enumerate(self._bases):
                yield from _numbered(self._by_offset(base), number)
        if not scope.pinned and ("giant" in only or scope.effort is Effort.THOROUGH):
            yield from self._at_sizes(self._sizer().giant())

    def _variations(self, possible: set[str]) -> Iterator[Variation]:
        scope, sizer = self._scope, self._sizer()
        if self._example and not scope.only_small:
            yield Variation("full", "", self._example)
        if scope.effort is Effort.QUICK:
            if possible:
                yield from self._quick(sizer)
            return
        roomy = self._sizer(_ROOM_FOR_USUAL_SHAPES)
        for family, variant, shapes in variations(self.spec, scope.brief):
            if family in possible:
                yield Variation(family, variant, roomy.within_budget(shapes) if self._example else shapes)
        if not scope.only_small:
            yield from self._large_variations(possible, sizer, roomy)

    def _large_variations(self, possible: set[str], sizer: Sizer, roomy: Sizer) -> Iterator[Variation]:
        if "tall" in possible and self._example and self.spec.batch != self.spec.along:
            yield Variation("tall", "odd", roomy.within_budget(odd_batch(self.spec)))
            if not self.spec.declared and self._has_a_half_type:
                family, variant, shapes = tall(self.spec)
                yield Variation(family, variant, roomy.within_budget(shapes))
        if "listed" in possible:
            yield from itertools.starmap(roomy.listed, listed(self.spec))
        if "grouped" in possible:
            yield from sizer.grouped()
        if possible & {"tiled", "powers"}:
            yield from sizer.tiled()
        if "huge" in possible:
            yield from sizer.huge()
        if "huge" in possible and self._scope.effort is Effort.THOROUGH:
            yield from self._sizer(sizes.THOROUGH).vast()

    def _quick(self, sizer: Sizer) -> list[Variation]:
        """With the usual shape and the examples', these make three. One is ragged, and one has powers of two."""
        firsts: dict[str, Variation] = {}
        for variation in (*sizer.tiled(), *itertools.starmap(Variation, variations(self.spec, brief=True))):
            firsts.setdefault(variation.family, variation)
        chosen = [firsts.get("tiled") or firsts["long"], *filter(None, [firsts.get("powers")])]
        return chosen if self._example in ((), self._bases[0]) else chosen[:1]

    def _at_sizes(self, found: Iterable[Variation]) -> Iterator[Entry]:
        seen = set(self._bases)
        for variation in found:
            if variation.shapes not in seen:
                seen.add(variation.shapes)
                for recipe in self._recipes_at(variation):
                    yield Entry(_name(f"{variation.family}.{variation.variant}", recipe), recipe, variation.shapes)

    def _by_value(self, shapes: Shapes) -> Iterator[Entry]:
        size = max(1, *map(math.prod, shapes))
        parts = min(math.ceil(_SPECIAL_VALUES / size), _MOST_PARTS) if self.spec.pointwise else 1
        for recipe in self._maker.recipes():
            yield Entry(_name(recipe), recipe, shapes)
            for part in range(1, parts):
                yield Entry(f"{_name(recipe)}.{part}", recipe, shapes, part)

    def _recipes_at(self, variation: Variation) -> Sequence[str]:
        family = variation.family
        wanted = _ALONG_A_HUGE_ROW if variation.is_along else _AT_SIZE.get(family, (PLAIN,))
        if variation.is_along and not self.spec.declared and self._has_a_half_type:
            wanted = (*wanted, "one_sign.positive")  # an accumulator in that type stalls
        if family in ("tiled", "powers") and self.spec.recurrent:
            wanted = _WITH_A_LONG_MEMORY
        if family == "tiled" or (family, variation.variant) in _WITH_ITS_OWN_RECIPES:
            wanted = tuple(dict.fromkeys((*wanted, *self.spec.recipes)))
        if self.spec.pointwise:
            wanted = (PLAIN, "one_sign") if self.spec.reducible and family == "long" else (PLAIN,)
        is_very_long = max((n for shape in variation.shapes for n in shape), default=0) > _VERY_LONG
        if is_very_long and len(wanted) > 1 and family not in ("huge", "full"):
            wanted = wanted[1:2]
        return [recipe for recipe in wanted if self.spec.pointwise or recipe in self._maker.recipes()]

    @property
    def _has_a_half_type(self) -> bool:
        return any(is_floating_dtype(dtype) and dtype.itemsize == 2 for dtype in self._maker.dtypes)

    def _by_layout(self, shapes: Shapes) -> Iterator[Entry]:
        if not self._scope.strided:
            return
        rank, layouts = self._rank(shapes), [Layout.STEPPED]
        if rank > 1:
            layouts += [Layout.TRANSPOSED, Layout.SLICED]
        if rank > 2:
            layouts.append(Layout.SWAPPED)
        for layout in layouts:
            yield from self._both_ways(f"strided.{layout}", shapes, layout)
        if len(arguments := self._arguments(shapes)) > 1:
            for i, shape in arguments.items():
                layout = Layout.TRANSPOSED if len(shape) > 1 else Layout.STEPPED
                yield Entry(f"strided.arg{i}", PLAIN, shapes, layouts=_only(shapes, i, layout))
        for i, arg in enumerate(self.spec.arg_list):
            has_a_structure = self.spec.domains.get(i, Domain()).structure or (self.spec.arrange and self.spec.whole)
            can_repeat = i in arguments and i not in self.spec.written and not has_a_structure
            if can_repeat and (self.spec.declared or arg.floating):
                yield Entry(f"broadcast.arg{i}", PLAIN, shapes, layouts=_only(shapes, i, Layout.REPEATED_FIRST))
        if rank > 0:
            yield Entry("broadcast.first.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_FIRST)
        if rank > 1:
            yield Entry("broadcast.last.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_LAST)

    def _by_offset(self, shapes: Shapes) -> Iterator[Entry]:
        if not self._scope.strided:
            return
        yield from self._both_ways("offset.aligned", shapes, Layout.SHIFTED)
        if self._scope.effort is Effort.THOROUGH:
            for i in (i for i, shape in self._arguments(shapes).items() if shape and shape[0] > 1):
                yield Entry(f"strided+offset.far.arg{i}", PLAIN, shapes, layouts=_only(shapes, i, Layout.FAR))
        yield from self._both_ways("offset.odd", shapes, Layout.UNALIGNED)
        if self._rank(shapes) > 1:
            yield from self._both_ways("strided+offset.odd", shapes, Layout.ODD_ROWS)

    def _arguments(self, shapes: Shapes) -> dict[int, tuple[int, ...]]:
        """By position. A module's own arrays are always dense."""
        return {i: shape for i, shape in enumerate(shapes) if i not in self.spec.stored}

    def _rank(self, shapes: Shapes) -> int:
        return max(map(len, self._arguments(shapes).values()), default=0)

    def _both_ways(self, name: str, shapes: Shapes, layout: Layout) -> Iterator[Entry]:
        layouts = tuple(Layout.DENSE if i in self.spec.stored else layout for i in range(len(shapes)))
        yield Entry(name, PLAIN, shapes, layouts=layouts)
        yield Entry(f"{name}.cotangent", PLAIN, shapes, cotangent_layout=layout)

    def _by_call(self, shapes: Shapes) -> Iterator[Entry]:
        """`kernels.state` knows what to do with each. Their many runs need a shape that the host can judge."""
        shapes = self._sizer().within_budget(shapes) if not self._scope.pinned else shapes
        names = ["overlapped", "refilled", "twice", "pooled", "alone", "repeated"]
        if self._scope.strided:
            names.append("twice+strided")
        differentiated = [i for i, arg in enumerate(self.spec.arg_list) if arg.floating]
        if len(differentiated) > 1:
            frozen = [i for i in differentiated if i not in self.spec.stored] + list(self._maker.trained[:_MOST_FROZEN])
            names += [f"frozen.arg{i}" for i in frozen]
        if self._scope.on_a_gpu:
            names.append("streams")
        yield from (Entry(name, PLAIN, shapes) for name in names)
        if self.spec.draws_a_mask(len(self.spec.args)):
            yield Entry("independent", PLAIN, shapes if self._scope.pinned else many_rows(self.spec))
        if self._scope.on_a_gpu and not self._scope.pinned and self._scope.effort is not Effort.QUICK:
            yield Entry("repeated.wide", PLAIN, self._sizer().within_budget(wide(self.spec)))


def _possible_sizes(only: Sequence[str], skip: Sequence[str]) -> set[str]:
    """A family of values, such as "nan", comes at many sizes. A full name says at which."""
    possible = SIZE_FAMILIES - set(skip)
    if not only or any("." not in name and families_of(name) <= _VALUES_AT_SIZE for name in only):
        return possible
    return possible & set().union(*map(families_of, only))


def _numbered(entries: Iterable[Entry], number: int) -> Iterator[Entry]:
    """For the pinned shapes of this number."""
    return (dataclasses.replace(entry, name=f"{entry.name}.shape{number}") if number else entry for entry in entries)


def _only(shapes: Shapes, position: int, layout: Layout) -> tuple[Layout, ...]:
    return tuple(layout if i == position else Layout.DENSE for i in range(len(shapes)))
