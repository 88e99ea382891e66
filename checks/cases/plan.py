"""All the cases that there are for a reference: recipes crossed with shapes, layouts and ways of calling.

Each is awkward in one way, or in its size and its values. `default.py` chooses among them, and combines them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from checks.cases import sizes
from checks.cases.arrays import LADDER, Maker
from checks.cases.integers import PADDED
from checks.cases.shapes import drawn_rows, listed, odd_batch, tall, variations, wide
from checks.cases.sizes import Sizer, Variation
from checks.core.case import EXAMPLE, PLAIN, SIZE_FAMILIES, STALE, families_of
from checks.core.domains import Domain
from checks.core.formats import is_floating_dtype
from checks.core.layouts import AnyLayout, Layout, Order
from checks.core.spec import Cost, Shapes, Sizes
from checks.core.words import Effort, Law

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
_BEYOND_THE_PARAMETERS, _FEW_ROWS = 1.25, 8  # times the cost of a module on so few rows, which no shape can save
_ROOM_FOR_USUAL_SHAPES = 8  # times the budget, before a ragged, long or tall shape is made smaller
REPEATED_RAGGED = "repeated.ragged"
DENSE = "strided.dense"  # the one case with plain arrays, if the examples' are transposed


@dataclasses.dataclass(frozen=True)
class Scope:
    pinned: Sequence[Shapes] = ()
    effort: Effort = Effort.DEFAULT
    on_a_gpu: bool = False  # the subject and its judge both are
    strided: bool = False  # whether the subject's arrays can have strides
    brief: bool = False  # one shape of each of the small families, and no ladder of scales
    only_small: bool = False  # no large size, and no case that is about more than one call
    example_layouts: tuple[AnyLayout, ...] = ()
    loops_in_python: bool = False  # if the reference loops at all
    tries_a_giant: bool = False  # at the end of a default run, if there is room then
    laws: tuple[str, ...] = ()  # the families of this kind that there are for the subject


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    recipe: str
    shapes: Shapes
    part: int = 0
    layouts: tuple[AnyLayout, ...] = ()
    cotangent_layout: Layout = Layout.DENSE
    draw: int = 0  # any other number gives other values
    parts: tuple["Entry", ...] = ()  # simpler cases, which tell why this one does not pass
    is_minor: bool = False  # it would only magnify a fault that the plain case has


def case_name(*labels: str) -> str:
    """`long.8195` and `nan.last` make `long+nan.8195.last`."""
    split = [label.replace("@", ".arg").partition(".") for label in labels]
    families = list(dict.fromkeys(family for family, _, _ in split if family != PLAIN)) or [PLAIN]
    return ".".join(["+".join(families), *(variant for _, _, variant in split if variant)])


class CasePlan:
    def __init__(self, maker: Maker, scope: Scope, cost: Callable[[Shapes], Cost | None]) -> None:
        self.maker, self.scope, self.cost = maker, scope, functools.cache(cost)
        self._example = tuple(x.shape for x in maker.examples)
        self.spec = maker.spec
        if maker.examples and not scope.pinned and not self._within(sizes.SMALL_EXAMPLES).holds({}):
            usual = self._within(sizes.USUAL).near_the_examples()
            if not self.spec.declared:
                usual = self._as_equal_as_the_examples(usual)
            self.spec = dataclasses.replace(maker.spec, sizes=maker.spec.all_sizes(usual))
        self.bases = scope.pinned or [self.spec.shapes()]

    def _as_equal_as_the_examples(self, usual: Sizes) -> Sizes:
        """A kernel may need equal lengths where its reference does not. That should fail a few cases, and not all."""
        given = self.spec.sizes
        varying = {*self.spec.batch, *self.spec.along, *self.spec.others}
        equal = {name: min(usual[own] for own in varying if given[own] == given[name]) for name in varying}
        heads = {dims[-1] for arg in self.spec.arg_list if len(dims := arg.dims.split()) > 2}
        kept = {given[name] for name in heads - varying if usual.get(name) == given[name]}
        equal |= {name: given[name] for name in varying & heads if given[name] in kept}
        return {**usual, **equal} if self.cost(self.spec.shapes({**usual, **equal})) else usual

    def _within(self, budget: Cost, on_a_gpu: bool = False) -> Sizer:
        spec = self.spec
        smallest = dict.fromkeys((*spec.batch, *spec.along, *spec.others), 1)
        if spec.stored:  # with fewer rows, most of a mixture's experts would have none
            smallest |= {name: min(spec.sizes[name], _FEW_ROWS) for name in spec.batch}
        least = None if spec.declared else self.cost(spec.shapes(smallest))
        if least and not spec.stored:  # no other dimension shortens a loop that has to keep its length
            budget = budget._replace(turns=max(budget.turns, least.turns))
        elif least:
            budget = Cost(*(most + int(_BEYOND_THE_PARAMETERS * own) for most, own in zip(budget, least, strict=True)))
        return Sizer(spec, self.cost, budget, on_a_gpu)

    def sizer(self, times: int = 1) -> Sizer:
        return self._within(Cost(*(times * most for most in sizes.ON_THE_HOST)), self.scope.on_a_gpu)

    @functools.cached_property
    def roomy(self) -> Sizer:
        return self.sizer(_ROOM_FOR_USUAL_SHAPES)

    @functools.cached_property
    def usual_layouts(self) -> tuple[AnyLayout, ...]:
        """Generated arrays have their axes in memory in the examples' order. Empty if that is the plain one."""
        found = tuple(map(Order.of, self._example, self.scope.example_layouts))
        return found if set(found) - {Layout.DENSE} else ()

    def affordable(self, variation: Variation) -> Variation:
        """An op's usual shapes are so already."""
        return variation._replace(shapes=self.roomy.within_budget(variation.shapes)) if self._example else variation

    def entries(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Entry]:
        """Those that are likeliest to kill a device come last.

        Sizes take time to choose, so families of them that `only` and `skip` rule out are left out already.
        """
        scope = self.scope
        yield from self.example()
        for number, base in enumerate(self.bases):
            yield from self.numbered([*self.by_value(base), *self.by_layout(base)], number)
        if not scope.pinned:
            yield from self._at_sizes(self._variations(_possible_sizes(only, skip)))
        if not scope.only_small:
            yield from self.by_call()
        yield from self.by_law()
        if not scope.only_small:
            for number, base in enumerate(self.bases):
                yield from self.numbered(self.by_offset(base), number)
        if not scope.pinned and ("giant" in only or scope.effort is Effort.THOROUGH):
            yield from self._at_sizes(self.sizer().giant())

    def example(self) -> list[Entry]:
        return [Entry(EXAMPLE, EXAMPLE, self._example, layouts=self.scope.example_layouts)] if self._example else []

    def full(self) -> list[Variation]:
        return [Variation("full", "", self._example)] if self._example else []

    def giant_of_few_rows(self) -> Iterator[Variation]:
        return self._within(sizes.ON_A_GPU, on_a_gpu=True).giant_of_few_rows(self.maker.spec.sizes)

    @staticmethod
    def numbered(entries: Iterable[Entry], number: int) -> Iterator[Entry]:
        """For the pinned shapes of this number."""
        for entry in entries:
            parts = tuple(CasePlan.numbered(entry.parts, number))
            yield dataclasses.replace(entry, name=f"{entry.name}.shape{number}", parts=parts) if number else entry

    def _variations(self, possible: set[str]) -> Iterator[Variation]:
        if not self.scope.only_small:
            yield from self.full()
        for variation in itertools.starmap(Variation, variations(self.spec, self.scope.brief)):
            if variation.family in possible:
                yield self.affordable(variation)
        if not self.scope.only_small:
            yield from self._large_variations(possible, self.sizer(), self.roomy)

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
        if "huge" in possible and self.scope.effort is Effort.THOROUGH:
            yield from self.sizer(sizes.THOROUGH).vast()

    def _at_sizes(self, found: Iterable[Variation]) -> Iterator[Entry]:
        seen = set(self.bases)
        for variation in found:
            if variation.shapes not in seen:
                seen.add(variation.shapes)
                yield from (self.at_size(variation, recipe) for recipe in self.recipes_at(variation))

    @staticmethod
    def at_size(variation: Variation, recipe: str) -> Entry:
        return Entry(case_name(f"{variation.family}.{variation.variant}", recipe), recipe, variation.shapes)

    def by_value(self, shapes: Shapes) -> Iterator[Entry]:
        size = max(1, *map(math.prod, shapes))
        parts = min(math.ceil(_SPECIAL_VALUES / size), _MOST_PARTS) if self.spec.pointwise else 1
        for recipe in (own for own in self.maker.recipes() if not (self.scope.brief and own in LADDER)):
            yield Entry(case_name(recipe), recipe, shapes)
            for part in range(1, parts):
                yield Entry(f"{case_name(recipe)}.{part}", recipe, shapes, part)

    def recipes_at(self, variation: Variation) -> Sequence[str]:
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
        return [recipe for recipe in wanted if self.spec.pointwise or recipe in self.maker.recipes()]

    @property
    def _has_a_half_type(self) -> bool:
        return any(is_floating_dtype(dtype) and dtype.itemsize == 2 for dtype in self.maker.dtypes)

    def by_layout(self, shapes: Shapes) -> Iterator[Entry]:
        if not self.scope.strided:
            return
        rank, layouts = self._rank(shapes), [Layout.STEPPED]
        if rank > 1:
            layouts += [Layout.TRANSPOSED, Layout.SLICED]
        if rank > 2:
            layouts.append(Layout.SWAPPED)
        if self.usual_layouts:
            yield Entry(DENSE, PLAIN, shapes, layouts=(Layout.DENSE,) * len(shapes))
        for layout in layouts:
            yield from self._both_ways(f"strided.{layout}", shapes, layout)
        if len(arguments := self._arguments(shapes)) > 1:
            for i, shape in arguments.items():
                layout = Layout.TRANSPOSED if len(shape) > 1 else Layout.STEPPED
                yield Entry(f"strided.arg{i}", PLAIN, shapes, layouts=_only(shapes, i, layout))
        for i, arg in enumerate(self.spec.arg_list):
            domain = self.spec.domains.get(i, Domain())
            has_a_structure = domain.structure or domain.fixed or (self.spec.arrange and self.spec.whole)
            can_repeat = i in arguments and i not in self.spec.written and not has_a_structure
            if can_repeat and (self.spec.declared or arg.floating):
                yield Entry(f"broadcast.arg{i}", PLAIN, shapes, layouts=_only(shapes, i, Layout.REPEATED_FIRST))
        if rank > 0:
            yield Entry("broadcast.first.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_FIRST)
        if rank > 1:
            yield Entry("broadcast.last.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_LAST)

    def by_offset(self, shapes: Shapes) -> Iterator[Entry]:
        if not self.scope.strided:
            return
        yield from self._both_ways("offset.aligned", shapes, Layout.SHIFTED)
        if self.scope.effort is Effort.THOROUGH:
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

    def by_call(self, many_rows: Shapes | None = None) -> Iterator[Entry]:
        """`kernels.state` knows what to do with each. Their many runs need a shape that the host can judge.

        With `many_rows`, that shape serves those that need more than the usual one.
        """
        shapes = self.bases[0] if self.scope.pinned else self.sizer().within_budget(self.bases[0])
        names = ["overlapped", "refilled", "twice", "pooled"]
        if many_rows is None:
            names += ["alone", "repeated"]
        if self.scope.strided:
            names.append("twice+strided")
        differentiated = [i for i, arg in enumerate(self.spec.arg_list) if arg.floating]
        if len(differentiated) > 1:
            frozen = [i for i in differentiated if i not in self.spec.stored] + list(self.maker.trained[:_MOST_FROZEN])
            names += [f"frozen.arg{i}" for i in frozen]
        if self.scope.on_a_gpu:
            names.append("streams")
        yield from (Entry(name, PLAIN, shapes) for name in names)
        if self.spec.draws_a_mask(len(self.spec.args)):
            yield Entry("independent", PLAIN, shapes if self.scope.pinned else drawn_rows(self.spec))
        if many_rows is not None:
            yield Entry("alone.ragged", PLAIN, many_rows)
            yield (
                Entry(REPEATED_RAGGED, PLAIN, many_rows) if self.scope.on_a_gpu else Entry("repeated", PLAIN, shapes)
            )
        elif self.scope.on_a_gpu and not self.scope.pinned:
            yield Entry("repeated.wide", PLAIN, self.sizer().within_budget(wide(self.spec)))

    def by_law(self) -> Iterator[Entry]:
        """A kernel that skips "frozen" does not claim to know which gradients are wanted."""
        if self.scope.laws:
            shapes = self.bases[0] if self.scope.pinned else self.sizer().within_budget(self.bases[0])
            names = (f"frozen+{law}" if law == Law.WANTED else law for law in self.scope.laws)
            yield from (Entry(name, PLAIN, shapes, is_minor=True) for name in names)


def _possible_sizes(only: Sequence[str], skip: Sequence[str]) -> set[str]:
    """A family of values, such as "nan", comes at many sizes. A full name says at which."""
    possible = SIZE_FAMILIES - set(skip)
    if not only or any("." not in name and families_of(name) <= _VALUES_AT_SIZE for name in only):
        return possible
    return possible & set().union(*map(families_of, only))


def _only(shapes: Shapes, position: int, layout: Layout) -> tuple[Layout, ...]:
    return tuple(layout if i == position else Layout.DENSE for i in range(len(shapes)))
