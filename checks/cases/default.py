"""The cases of a default or a quick run, in the order of what they find for their cost.

They share few shapes, and one case may be awkward in several ways at once. Its `parts` are the cases that have one of
these ways each. They are run only if it does not pass.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from checks.cases.arrays import LADDER
from checks.cases.chosen_shapes import ChosenShapes
from checks.cases.integers import PADDED
from checks.cases.plan import DENSE, CasePlan, Entry, case_name
from checks.cases.sizes import Variation
from checks.core.case import CONFIDENT, LAST_ROWS, NOISE, PLAIN, STALE, families_of, reach_of
from checks.core.layouts import Layout
from checks.core.spec import Shapes
from checks.core.words import Effort, Reach

# Values that hide no misread element, and so can share a case with a layout.
_MILD = ("large.3", "zeros.one", "small.3e-1", "random.rising", "zeros.many", "large.10", "zeros.rows")
# One of each kind of hard value. They come first, and a slow reference gets only the first of them.
_FOREMOST = (
    "large.30",
    "small.1e-3",
    "zeros.all",
    CONFIDENT,
    "masked.leading",
    "one_sign.negative",
    "nan",
    "ties",
    "one_sign.positive",
    "large_mean.100",
    "small.1e-7",
    "masked",
    "large.300",
)
_OF_ARGUMENTS = {"ignored", "parameters", "buffers"}  # these families are never left out
# Wrong padding, accumulators and block loops show only when an awkward size meets awkward values.
_AT_A_RAGGED_SHAPE = ("one_sign.negative", "masked.leading", PADDED, "one_sign.positive", STALE, "nan.last")
_ALONG_A_HUGE_ROW = ("random.rising", "one_sign.positive", "masked.leading", PADDED)
_OF_ONE_SIGN = (PLAIN, "one_sign.positive")  # then a sum grows, and an accumulator in a half type stalls
_MOST_OF_A_KIND = 3  # cases that give one argument after another a layout. With more arguments, they share cases.
# The cost of a case is counted in turns of a loop in Python. A thousand take over a second, as do a thousand times
# this much work, or this many elements of gradients to judge:
_WORK_FOR_A_TURN, _ELEMENTS_FOR_A_TURN = 2**13, 2**11
_TURNS_FOR_VALUES, _TURNS_FOR_A_SHAPE = 2**13, 2**11  # for all cases at the usual shape, and at any other
_FEWEST_HARD = 9  # values, however slow the reference is


@dataclasses.dataclass(frozen=True)
class DefaultPlan:
    plan: CasePlan

    @functools.cached_property
    def _shapes(self) -> ChosenShapes:
        return ChosenShapes(self.plan)

    @property
    def _is_slow(self) -> bool:
        """Whether the reference takes seconds for a case of any shape."""
        return self._cases_in(_TURNS_FOR_A_SHAPE, self.plan.bases[0]) <= 1

    def entries(self) -> Iterator[Entry]:
        """The sizes of a shape are chosen only when its turn has come, since that takes time."""
        plan, scope = self.plan, self.plan.scope
        yield from plan.example()
        usual = [entry for number in range(len(plan.bases)) for entry in self._at_the_usual_shape(number)]
        edges = [entry for entry in usual if reach_of(entry.name, ()) is Reach.EDGE]
        usual = [entry for entry in usual if entry not in edges]
        first = 1 + sum(entry.name == NOISE for entry in usual)
        seen = set(plan.bases)
        yield from usual[:first]
        ragged = [] if scope.pinned else self._new([self._shapes.ragged()], seen)
        yield from self._at(ragged)
        yield from usual[first:]
        if not scope.pinned:
            yield from self._at(self._new(plan.full(), seen))
            yield from self._at(self._new(self._further(len(seen)), seen))
        calls = list(plan.by_call(many_rows=next((own.shapes for own in ragged), None)))
        frozen = [entry for entry in calls if "frozen" in families_of(entry.name)]
        for entry in calls:
            if not (self._is_slow and entry in frozen[_MOST_OF_A_KIND:]):
                yield dataclasses.replace(entry, is_minor=entry in frozen)
        yield from plan.by_law()
        yield from edges
        if not scope.pinned and scope.effort is not Effort.QUICK:
            yield from self._at(self._new(self._shapes.empty(), seen))
            yield from self._huge(seen)
        for number, base in enumerate(plan.bases):  # these are the likeliest to kill a device
            odd = [entry for entry in plan.by_offset(base) if "odd" in entry.name.split(".")]
            yield from plan.numbered(odd, number)
        if not scope.pinned and scope.effort is Effort.DEFAULT and scope.tries_a_giant:
            yield from (Entry(LAST_ROWS, PLAIN, own.shapes) for own in plan.giant_of_few_rows())

    @staticmethod
    def _new(found: Iterable[Variation], seen: set[Shapes]) -> list[Variation]:
        new = []
        for own in found:
            if own.shapes not in seen:
                seen.add(own.shapes)
                new.append(own)
        return new

    def _further(self, count: int) -> list[Variation]:
        """Of ordinary sizes, when there are so many shapes already."""
        tiles = self._shapes.tiles()
        if self.plan.scope.effort is Effort.QUICK:
            return [own for own in tiles if own.family == "powers"][: max(3 - count, 0)]
        if tiles and self._is_slow:
            tiles = tiles[:1]
        return [*tiles, *self._shapes.narrow_ones(), *self._shapes.listed()]

    def _huge(self, seen: set[Shapes]) -> Iterator[Entry]:
        for longest, *shorter in itertools.islice(self._shapes.huge(seen), 2 if self._is_slow else None):
            for entry in self._at(self._new([longest], seen)):
                yield dataclasses.replace(
                    entry, parts=tuple(self.plan.at_size(own, entry.recipe) for own in shorter[::-1])
                )

    def _at(self, found: Iterable[Variation]) -> Iterator[Entry]:
        known = self.plan.maker.recipes()
        for own in found:
            recipes = self.plan.recipes_at(own) if self.plan.spec.pointwise else self._recipes_at(own)
            recipes = [name for name in dict.fromkeys(recipes) if name in known or self.plan.spec.pointwise] or [PLAIN]
            count = max(self._cases_in(_TURNS_FOR_A_SHAPE, own.shapes), 1)
            if (
                own.family == "huge" and not self._is_slow and not self._shapes.is_slow(own)
            ):  # its second tries the accumulator
                count = max(count, len(_OF_ONE_SIGN) + own.is_along)
            for number, recipe in enumerate(recipes[:count]):
                is_minor = number > 0 and own.family in ("tiled", "powers")
                yield dataclasses.replace(self.plan.at_size(own, recipe), is_minor=is_minor)

    def _recipes_at(self, own: Variation) -> Sequence[str]:
        """Where the examples are not like noise, a kernel may take only values like theirs. So these come first."""
        maker = self.plan.maker
        if own.family == "ragged":
            return (PLAIN, *maker.integer_recipes(), *self.plan.spec.recipes, *_AT_A_RAGGED_SHAPE)
        if own.is_along or own.family == "long":
            return (*([PLAIN] if maker.spreads else []), *_ALONG_A_HUGE_ROW)
        if own.family in ("huge", "tall", "full"):
            return _OF_ONE_SIGN
        return self.plan.recipes_at(own)

    def _cases_in(self, turns: int, shapes: Shapes) -> int:
        """How many cases of these shapes cost no more than so many turns. An op's sizes are set to afford them all."""
        cost = self.plan.cost(shapes)
        if cost is None or self.plan.spec.declared:
            return turns
        own = cost.work // _WORK_FOR_A_TURN + sum(map(math.prod, shapes)) // _ELEMENTS_FOR_A_TURN
        return turns // max(own + cost.turns * self.plan.scope.loops_in_python, 1)

    def _at_the_usual_shape(self, number: int) -> Iterator[Entry]:
        plan, shapes = self.plan, self.plan.bases[number]
        values = list(plan.by_value(shapes))
        first = [entry for entry in values if entry.recipe in (PLAIN, NOISE)]
        own = [entry for entry in values if entry not in first and self._is_particular(entry)]
        others = sorted((entry for entry in values if entry not in (*first, *own)), key=_rank)
        layouts = self._layouts(shapes)
        mild = [entry for name in _MILD for entry in others if entry.name == name and not plan.maker.spreads]
        mild = mild[: len(layouts)]
        shared = [_together(filter(None, pair)) for pair in itertools.zip_longest(mild, layouts)]
        room = max(self._cases_in(_TURNS_FOR_VALUES, shapes) - len(own) - len(shared), _FEWEST_HARD)
        hard = [dataclasses.replace(one, is_minor=one.recipe not in _FOREMOST) for one in others if one not in mild]
        own += [entry for entry in plan.by_layout(shapes) if entry.name == DENSE]
        return plan.numbered([*first, *own, *shared, *hard[:room]], number)

    def _is_particular(self, entry: Entry) -> bool:
        """Whether it is about something that few references have."""
        plan = self.plan
        if entry.recipe in (*plan.maker.integer_recipes(), *plan.spec.recipes):
            return True
        return plan.spec.pointwise or bool(families_of(entry.name) & _OF_ARGUMENTS)

    def _layouts(self, shapes: Shapes) -> list[Entry]:
        """Each has a layout of the arguments and one of the cotangents, as long as both last."""
        found = [*self.plan.by_layout(shapes), *(own for own in self.plan.by_offset(shapes) if "aligned" in own.name)]
        of_cotangents = [entry for entry in found if entry.cotangent_layout is not Layout.DENSE]
        of_arguments = [entry for entry in found if entry.layouts and ".arg" not in entry.name and entry.name != DENSE]
        for family in ("strided", "broadcast"):
            each = [entry for entry in found if entry.name.startswith(f"{family}.arg")]
            of_arguments += [_together(each[i::_MOST_OF_A_KIND]) for i in range(min(len(each), _MOST_OF_A_KIND))]
        return [_together(filter(None, pair)) for pair in itertools.zip_longest(of_arguments, of_cotangents)]


def _rank(entry: Entry) -> int:
    """Of hard values: the foremost in their order, then the others, and the ladder last."""
    if entry.recipe in _FOREMOST:
        return _FOREMOST.index(entry.recipe)
    return len(_FOREMOST) + (entry.recipe in LADDER)


def _together(entries: Iterable[Entry]) -> Entry:
    """One case with the values of the first, and with the layouts of all."""
    parts = tuple(part for entry in entries for part in entry.parts or [entry])
    if len(parts) == 1:
        return parts[0]
    each_argument = zip(*(part.layouts for part in parts if part.layouts), strict=True)
    return dataclasses.replace(
        parts[0],
        name=case_name(*(part.name for part in parts)),
        layouts=tuple(map(_unusual, each_argument)),
        cotangent_layout=_unusual([part.cotangent_layout for part in parts]),
        parts=parts,
    )


def _unusual(layouts: Sequence[Layout]) -> Layout:
    return next((own for own in layouts if own is not Layout.DENSE), Layout.DENSE)
