"""The cases of a reference: each entry of the plan, filled with seeded numbers."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.cases.arrays import EXTREME, Maker
from checks.cases.blocks import argument_blocks, direction_block, repeated
from checks.cases.default import DefaultPlan
from checks.cases.numbers import direction
from checks.cases.plan import DENSE, CasePlan, Entry, Scope
from checks.core.case import DEADLIEST, EXAMPLE, PLAIN, SIZE_FAMILIES, Case, Like, families_of, matches
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import is_floating, narrow
from checks.core.layouts import AnyLayout, Layout, fit_values
from checks.core.shelf import Shelf, Shelved
from checks.core.spec import Cost, Shapes, Spec
from checks.core.words import Effort
from refops.toolkit import widen


@dataclasses.dataclass(frozen=True)
class Suite(Shelved):
    maker: Maker
    outputs: Callable[[Sequence[Any]], Sequence[Any]]  # raises UsageError for shapes that the reference refuses
    estimate: Callable[[Sequence[Any]], Cost]
    scope: Scope = Scope()
    seed: int = 0

    @property
    def spec(self) -> Spec:
        return self.maker.spec

    @property
    def pinned(self) -> Sequence[Shapes]:
        return self.scope.pinned

    @functools.cached_property
    def plan(self) -> CasePlan:
        return CasePlan(self.maker, self.scope, self.cost)

    def abstract(self, shapes: Shapes) -> list[Like]:
        return list(map(Like, shapes, self.maker.dtypes))

    def accepts(self, shapes: Shapes) -> bool:
        try:
            self.outputs(self.abstract(shapes))
        except UsageError:
            return False
        return True

    def cost(self, shapes: Shapes) -> Cost | None:
        """None for shapes that the reference refuses."""
        try:
            return self.estimate(self.abstract(shapes))
        except Exception:
            return None

    def names(self, only: Sequence[str] = ()) -> list[str]:
        """Of its cases, including any whose shapes the reference refuses."""
        return [entry.name for entry in self.plan.entries(only)]

    def entries(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Entry]:
        """All that there are, or those that are asked for. One of the default run's own is found by its full name."""
        names = {name for name in only if "." in name}
        for entry in self._possible(self.plan.entries(only, skip), only, skip):
            names.discard(entry.name)
            yield entry
        for entry in _with_their_parts(DefaultPlan(self.plan).entries()) if names else ():
            if entry.name in names:
                names.remove(entry.name)
                yield from self._possible([dataclasses.replace(entry, parts=())], (), skip)
            if not names:
                return

    def planned(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Entry]:
        """Those of a run, at its effort. A thorough one begins as a default one does."""
        effort = self.scope.effort
        if only or self.scope.only_small:
            entries = self.entries(only, skip)
            if effort is Effort.QUICK and only:
                return self._at_a_quick_runs_shapes(entries, only)
            return entries
        entries = self.without(DefaultPlan(self.plan).entries(), skip)
        return iter(_each_once(entries, self.entries(only, skip))) if effort is Effort.THOROUGH else entries

    def _at_a_quick_runs_shapes(self, entries: Iterable[Entry], only: Sequence[str]) -> Iterator[Entry]:
        """Or those that are asked for by their size."""
        shapes = {entry.shapes for entry in self.planned()}
        sized = [name for name in only if families_of(name) & SIZE_FAMILIES]
        return (entry for entry in entries if entry.shapes in shapes or matches(entry.name, sized))

    def without(self, entries: Iterable[Entry], skip: Sequence[str]) -> Iterator[Entry]:
        """Where a case, or one of the ways that it combines, cannot be run or is to be skipped, its parts stand in."""
        for entry in entries:
            ways = [entry, *(part for part in entry.parts if part.shapes == entry.shapes)]
            if len(list(self._possible(ways, (), skip))) == len(ways):
                yield entry
            else:
                yield from self.without(entry.parts, skip)

    def _possible(self, entries: Iterable[Entry], only: Sequence[str], skip: Sequence[str]) -> Iterator[Entry]:
        for entry in entries:
            if (only and not matches(entry.name, only)) or matches(entry.name, skip):
                continue
            is_allowed = entry.shapes in self.pinned or self.allows(entry.shapes)
            is_possible = entry.recipe == EXAMPLE or (is_allowed and self.accepts(entry.shapes))
            if is_possible and not ("extreme" in skip and self._is_extreme(entry.name)):
                yield entry

    def cases(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Case]:
        return filter(None, map(self.case, self.entries(only, skip)))

    def allows(self, shapes: Shapes) -> bool:
        """Whether the user's `sizes` do."""
        sizes = self.spec.sizes_of(shapes) or {}
        return all(sizes[name] in self.spec.allowed[name] for name in self.spec.listed if name in sizes)

    def case(self, entry: Entry) -> Case | None:
        """Its values depend on the seed and on its name alone, so any one can be rerun by itself."""
        shelf = self.shelf.part(dataclasses.replace(entry, parts=(), is_minor=False))
        arrays = self._examples() if entry.recipe == EXAMPLE else shelf.get("arrays", lambda: self._generated(entry))
        return None if arrays is None else self._complete(entry, arrays, shelf)

    def _examples(self) -> list[Any]:
        pairs = zip(self.maker.examples, self.maker.dtypes, strict=True)
        return [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]

    def _generated(self, entry: Entry) -> list[Any] | None:
        rng = self._rng(entry.recipe, entry.shapes, *filter(None, [entry.draw]))
        blocks = self.maker.make(entry.recipe, argument_blocks(self.spec, entry.shapes), rng, entry.part)
        if blocks is None:
            return None
        blocks = self.maker.with_whole_integers(entry.recipe, blocks, entry.shapes, rng)
        if entry.layouts:
            blocks = list(map(fit_values, blocks, entry.layouts))
        return list(map(repeated, blocks, entry.shapes))

    def redrawn(self, case: Case, draw: int) -> Case:
        """Other plain numbers, for the same name and shapes."""
        shapes = tuple(x.shape for x in case.arrays)
        found = self.case(Entry(case.name, PLAIN, shapes, draw=draw))
        assert found
        return found

    def with_other_cotangents(self, case: Case, layout: Layout) -> Case:
        """For the same arguments, on which the lengths of the results may depend."""
        shapes = tuple(x.shape for x in case.arrays)
        entry = Entry(case.name, PLAIN, shapes, draw=1, cotangent_layout=layout)
        return self._complete(entry, list(case.arrays), case.shelf.part(layout))

    def _rng(self, *labels: object) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(repr(labels).encode())])

    def _is_extreme(self, name: str) -> bool:
        extreme, dtypes = set(EXTREME), self.maker.dtypes
        if self.spec.c99 and all(dtype.kind != "c" for dtype in dtypes):
            extreme -= {"range", "inf"}
        elif self.spec.c99 and len(dtypes) == 1:  # for a complex power the phase is noise long before the range ends
            extreme -= {"range"}
        return bool(families_of(name) & extreme)

    def _along_the_structure(self, position: int, tangent: Any) -> Any:
        structure = self.spec.domains.get(position, Domain()).structure
        if structure is None or not isinstance(tangent, np.ndarray):
            return tangent
        return narrow(structure.project(np, widen(tangent)), tangent.dtype)

    def _complete(self, entry: Entry, arrays: list[Any], shelf: Shelf) -> Case:
        operands = tuple(arrays), *shelf.get("directions", lambda: self._directions(entry, arrays))
        case = Case(entry.name, *operands, self._is_extreme(entry.name), self._layouts(entry), entry.cotangent_layout)
        return case.on(shelf)

    def _directions(self, entry: Entry, arrays: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The cotangents and the tangents."""
        rng = self._rng(entry.name, *filter(None, [entry.draw]))

        def directed(like: Any, positive: bool = False, layout: Layout = Layout.DENSE) -> Any:
            block = direction(rng, direction_block(like.shape), like.dtype, positive)
            return repeated(fit_values(block, layout), like.shape)

        # Cotangents of one sign make a long sum in the backward pass grow, which is what exposes its accumulator.
        positive = "one_sign" in entry.name and bool(families_of(entry.name) & {"long", "tall", "huge", "full"})
        outputs = () if self.spec.outputs.quantised else self.outputs(arrays)
        cotangents = [directed(y, positive, entry.cotangent_layout) for y in outputs if is_floating(y)]
        tangents = [
            self._along_the_structure(i, directed(x)) if arg.floating and arg.role != "target" else None
            for i, (x, arg) in enumerate(zip(arrays, self.spec.arg_list, strict=True))
        ]
        return tuple(cotangents), tuple(tangents)

    def _layouts(self, entry: Entry) -> tuple[AnyLayout, ...]:
        """An argument to which the case gives no layout of its own has the usual one."""
        usual = self.plan.usual_layouts if entry.recipe != EXAMPLE and self.scope.example_layouts else ()
        if (
            not usual
            or entry.name.startswith(DENSE)
            or list(map(len, entry.shapes)) != [x.ndim for x in self.maker.examples]
        ):
            return entry.layouts
        own = entry.layouts or [Layout.DENSE] * len(usual)
        return tuple(other if layout is Layout.DENSE else layout for layout, other in zip(own, usual, strict=True))


def _with_their_parts(entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        yield from _with_their_parts(entry.parts)


def _each_once(first: Iterable[Entry], second: Iterable[Entry]) -> list[Entry]:
    """Those that are likeliest to kill a device stay last."""
    found = {entry.name: entry for entry in itertools.chain(first, second)}
    return sorted(found.values(), key=lambda entry: [own in families_of(entry.name) for own in DEADLIEST])
