"""Which cases there are for a reference: recipes crossed with shapes and layouts."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.cases.arrays import EXTREME, Maker
from checks.cases.numbers import direction
from checks.cases.shapes import variations
from checks.core.case import PLAIN, Case, Like, families_of, matches
from checks.core.errors import UsageError
from checks.core.formats import is_floating, narrow
from checks.core.layouts import Layout, fit_values
from checks.core.spec import Shapes, Spec

# Wrong padding, accumulators and block loops show only when an awkward size meets awkward values.
_AT_SIZE = {
    "ragged": ("random", "one_sign.negative", "one_sign.positive", "masked.leading", "nan.last"),
    "long": ("random.rising", "one_sign.positive", "masked.leading", "nan"),
    "tall": ("random", "one_sign.positive"),
}
_VERY_LONG = 10_000  # from this length on, only the recipe that tests an accumulator is worth its time
_SPECIAL_VALUES = 1024  # of an elementwise op. A small array takes several cases, or parts, to hold them.
_MOST_PARTS = 24


@dataclasses.dataclass(frozen=True)
class _Entry:
    name: str
    recipe: str
    shapes: Shapes
    part: int = 0
    layouts: tuple[Layout, ...] = ()
    cotangent_layout: Layout = Layout.DENSE


def _name(*labels: str) -> str:
    """`long.8195` and `nan.last` make `long+nan.8195.last`."""
    split = [label.replace("@", ".arg").partition(".") for label in labels]
    families = [family for family, _, _ in split if family != PLAIN] or [PLAIN]
    return ".".join(["+".join(families), *(variant for _, _, variant in split if variant)])


@dataclasses.dataclass(frozen=True)
class Suite:
    maker: Maker
    outputs: Callable[[Sequence[Any]], Sequence[Any]]  # raises UsageError for shapes that the reference refuses
    seed: int = 0
    pinned: Sequence[Shapes] = ()
    strided: bool = False  # whether the subject's arrays can have strides
    brief: bool = False

    @property
    def spec(self) -> Spec:
        return self.maker.spec

    def abstract(self, shapes: Shapes) -> list[Like]:
        return list(map(Like, shapes, self.maker.dtypes))

    def accepts(self, shapes: Shapes) -> bool:
        try:
            self.outputs(self.abstract(shapes))
        except UsageError:
            return False
        return True

    def names(self) -> list[str]:
        """Of all its cases, including any whose shapes the reference refuses."""
        return [entry.name for entry in self._entries()]

    def _entries(self) -> Iterator[_Entry]:
        bases = self.pinned or [self.spec.shapes()]
        for number, base in enumerate(bases):
            for entry in (*self._by_value(base), *self._by_layout(base)):
                yield dataclasses.replace(entry, name=f"{entry.name}.shape{number}") if number else entry
        if self.pinned:
            return
        if self.maker.examples:
            yield _Entry("example", "example", tuple(x.shape for x in self.maker.examples))
        seen = set(bases)
        for family, variant, shapes in variations(self.spec, self.brief):
            if shapes not in seen:
                seen.add(shapes)
                for recipe in self._recipes_at(family, shapes):
                    yield _Entry(_name(f"{family}.{variant}", recipe), recipe, shapes)

    def _by_value(self, shapes: Shapes) -> Iterator[_Entry]:
        size = max(1, *map(math.prod, shapes))
        parts = min(math.ceil(_SPECIAL_VALUES / size), _MOST_PARTS) if self.spec.pointwise else 1
        for recipe in self.maker.recipes():
            yield _Entry(_name(recipe), recipe, shapes)
            for part in range(1, parts):
                yield _Entry(f"{_name(recipe)}.{part}", recipe, shapes, part)

    def _recipes_at(self, family: str, shapes: Shapes) -> Sequence[str]:
        wanted = _AT_SIZE.get(family, (PLAIN,))
        if self.spec.pointwise:
            wanted = (PLAIN, "one_sign") if self.spec.reducible and family == "long" else (PLAIN,)
        if len(wanted) > 1 and max(n for shape in shapes for n in shape) > _VERY_LONG:
            wanted = wanted[1:2]
        return [recipe for recipe in wanted if self.spec.pointwise or recipe in self.maker.recipes()]

    def _by_layout(self, shapes: Shapes) -> Iterator[_Entry]:
        if not self.strided:
            return

        def only(position: int, layout: Layout) -> tuple[Layout, ...]:
            return tuple(layout if i == position else Layout.DENSE for i in range(len(shapes)))

        rank, layouts = max(map(len, shapes)), [Layout.STEPPED]
        if rank > 1:
            layouts += [Layout.TRANSPOSED, Layout.SLICED]
        if rank > 2:
            layouts.append(Layout.SWAPPED)
        for layout in layouts:
            yield _Entry(f"strided.{layout}", PLAIN, shapes, layouts=(layout,) * len(shapes))
            yield _Entry(f"strided.{layout}.cotangent", PLAIN, shapes, cotangent_layout=layout)
        if len(shapes) > 1:
            for i, shape in enumerate(shapes):
                layout = Layout.TRANSPOSED if len(shape) > 1 else Layout.STEPPED
                yield _Entry(f"strided.arg{i}", PLAIN, shapes, layouts=only(i, layout))
        for i, arg in enumerate(self.spec.arg_list):
            if self.spec.declared or arg.floating:
                yield _Entry(f"broadcast.arg{i}", PLAIN, shapes, layouts=only(i, Layout.REPEATED_FIRST))
        if rank > 0:
            yield _Entry("broadcast.first.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_FIRST)
        if rank > 1:
            yield _Entry("broadcast.last.cotangent", PLAIN, shapes, cotangent_layout=Layout.REPEATED_LAST)

    def cases(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Case]:
        """A case's values depend on the seed and on its name alone, so any one can be rerun by itself."""
        for entry in self._entries():
            if (only and not matches(entry.name, only)) or matches(entry.name, skip):
                continue
            extreme = self._is_extreme(entry.name)
            if (extreme and "extreme" in skip) or not self.accepts(entry.shapes):
                continue
            if entry.recipe == "example":
                arrays: Any = list(map(narrow, self.maker.examples, self.maker.dtypes))
            else:
                arrays = self.maker.make(entry.recipe, entry.shapes, self._rng(entry.recipe, entry.shapes), entry.part)
            if arrays is not None:
                yield self._complete(entry, arrays, extreme)

    def _rng(self, *labels: object) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(repr(labels).encode())])

    def _is_extreme(self, name: str) -> bool:
        extreme, dtypes = set(EXTREME), self.maker.dtypes
        if self.spec.c99 and all(dtype.kind != "c" for dtype in dtypes):
            extreme -= {"range", "inf"}
        elif self.spec.c99 and len(dtypes) == 1:  # for a complex power the phase is noise long before the range ends
            extreme -= {"range"}
        return bool(families_of(name) & extreme)

    def _complete(self, entry: _Entry, arrays: list[np.ndarray], extreme: bool) -> Case:
        rng = self._rng(entry.name)
        if entry.layouts:
            arrays = list(map(fit_values, arrays, entry.layouts))
        # Cotangents of one sign make a long sum in the backward pass grow, which is what exposes its accumulator.
        positive = "one_sign" in entry.name and bool(families_of(entry.name) & {"long", "tall"})
        outputs = [y for y in self.outputs(arrays) if is_floating(y)]
        cotangents = [fit_values(direction(rng, y.shape, y.dtype, positive), entry.cotangent_layout) for y in outputs]
        tangents = [
            direction(rng, x.shape, x.dtype) if arg.floating and arg.role != "target" else None
            for x, arg in zip(arrays, self.spec.arg_list, strict=True)
        ]
        operands = tuple(arrays), tuple(cotangents), tuple(tangents)
        return Case(entry.name, *operands, extreme, entry.layouts, entry.cotangent_layout)
