"""Which cases there are for a reference: recipes crossed with shapes and layouts."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from checks.cases.arrays import EXTREME, Maker
from checks.cases.case import Case, families_of, matches
from checks.cases.layouts import fit_values
from checks.cases.numbers import direction
from checks.cases.shapes import Shapes, resolve, variations
from checks.dtypes import is_floating, narrow
from checks.errors import UsageError

# Wrong padding, accumulators and block loops show only when an awkward size meets awkward values.
_AT_SIZE = {
    "ragged": ("random", "one_sign.negative", "one_sign.positive", "masked.leading", "nan.last"),
    "long": ("random.rising", "one_sign.positive", "masked.leading", "nan"),
    "tall": ("random", "one_sign.positive"),
}
_MOST_PARTS = 24


@dataclasses.dataclass(frozen=True)
class _Entry:
    name: str
    recipe: str
    shapes: Shapes
    part: int = 0
    layouts: tuple[str, ...] = ()
    cotangent_layout: str = "dense"


def _name(*labels: str) -> str:
    """`long.8195` and `nan.last` make `long+nan.8195.last`."""
    split = [label.replace("@", ".arg").partition(".") for label in labels]
    families = [family for family, _, _ in split]
    families = [family for family in families if family != "random"] or ["random"]
    return ".".join(["+".join(families), *(variant for _, _, variant in split if variant)])


@dataclasses.dataclass(frozen=True)
class Suite:
    maker: Maker
    outputs: Callable[[Sequence[Any]], Sequence[Any]]  # raises UsageError for shapes that the reference refuses
    seed: int = 0
    pinned: Sequence[Shapes] = ()
    strided: bool = False  # whether the subject's arrays can have strides
    brief: bool = False

    def abstract(self, shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(*pair) for pair in zip(shapes, self.maker.dtypes, strict=True)]

    def accepts(self, shapes: Shapes) -> bool:
        try:
            self.outputs(self.abstract(shapes))
        except UsageError:
            return False
        return True

    def _entries(self) -> Iterator[_Entry]:
        inputs, recipes = self.maker.inputs, self.maker.recipes()
        bases = self.pinned or [resolve(inputs, {}, self.maker.settings)]
        for number, base in enumerate(bases):
            suffix = f".shape{number}" if number else ""
            size = max(1, *map(math.prod, base))
            # A small array takes several cases to hold an elementwise op's special values.
            parts = min(-(-1024 // size), _MOST_PARTS) if inputs.elementwise else 1
            for recipe in recipes:
                for part in range(parts):
                    yield _Entry(_name(recipe) + (f".{part}" if part else "") + suffix, recipe, base, part)
            if self.strided:
                for entry in self._strided(base):
                    yield dataclasses.replace(entry, name=entry.name + suffix)
        if self.maker.examples and not self.pinned:
            yield _Entry("example", "example", tuple(x.shape for x in self.maker.examples))
        seen = set(bases)
        for family, variant, shapes in () if self.pinned else variations(inputs, self.maker.settings, self.brief):
            if shapes in seen:
                continue
            seen.add(shapes)
            wanted = _AT_SIZE.get(family, ("random",))
            if inputs.elementwise:
                wanted = (
                    ("random", "one_sign") if "reduction" in self.maker.settings and family == "long" else ("random",)
                )
            for recipe in wanted[1:2] if max(map(max, filter(None, shapes))) > 10_000 and wanted[1:] else wanted:
                if inputs.elementwise or recipe in recipes:
                    yield _Entry(_name(f"{family}.{variant}", recipe), recipe, shapes)

    def _strided(self, shapes: Shapes) -> Iterator[_Entry]:
        rank = max(map(len, shapes))
        kinds = ["stepped", *(["transposed", "sliced"] if rank > 1 else []), *(["swapped"] if rank > 2 else [])]
        for kind in kinds:
            yield _Entry(f"strided.{kind}", "random", shapes, layouts=(kind,) * len(shapes))
            yield _Entry(f"strided.{kind}.cotangent", "random", shapes, cotangent_layout=kind)
        for i in range(len(shapes)) if len(shapes) > 1 else ():
            layouts = tuple(kinds[len(shapes[i]) > 1] if j == i else "dense" for j in range(len(shapes)))
            yield _Entry(f"strided.arg{i}", "random", shapes, layouts=layouts)
        for i in range(len(shapes)):
            if self.maker.inputs.declared or self.maker.dtypes[i].kind not in "iub":
                layouts = tuple("repeated_first" if j == i else "dense" for j in range(len(shapes)))
                yield _Entry(f"broadcast.arg{i}", "random", shapes, layouts=layouts)
        for end in ("first", "last")[: min(rank, 2)]:
            yield _Entry(f"broadcast.{end}.cotangent", "random", shapes, cotangent_layout=f"repeated_{end}")

    def cases(self, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Iterator[Case]:
        """A case's values depend on the seed and on its name alone, so any one can be rerun by itself."""
        for entry in self._entries():
            if (only and not matches(entry.name, only)) or matches(entry.name, skip):
                continue
            extreme = self._is_extreme(entry.name)
            if (extreme and "extreme" in skip) or not self.accepts(entry.shapes):
                continue
            if entry.recipe == "example":
                arrays: Any = [
                    narrow(x, dtype) for x, dtype in zip(self.maker.examples, self.maker.dtypes, strict=True)
                ]
            else:
                arrays = self.maker.make(entry.recipe, entry.shapes, self._rng(entry.recipe, entry.shapes), entry.part)
            if arrays is not None:
                yield self._complete(entry, arrays, extreme)

    def _rng(self, *labels: object) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(repr(labels).encode())])

    def _is_extreme(self, name: str) -> bool:
        families, real = families_of(name), all(dtype.kind != "c" for dtype in self.maker.dtypes)
        # For a complex power the phase is noise long before the range ends.
        wide = {"range", "inf"} if real else {"range"} if len(self.maker.dtypes) == 1 else set()
        ordinary = wide if self.maker.inputs.c99 else set()
        return bool(families & set(EXTREME) - ordinary)

    def _complete(self, entry: _Entry, arrays: list[np.ndarray], extreme: bool) -> Case:
        rng = self._rng(entry.name)
        arrays = [
            fit_values(x, layout) for x, layout in zip(arrays, entry.layouts or ["dense"] * len(arrays), strict=True)
        ]
        # Cotangents of one sign make a long sum in the backward pass grow, which is what exposes its accumulator.
        positive = "one_sign" in entry.name and bool(families_of(entry.name) & {"long", "tall"})
        outputs = [y for y in self.outputs(arrays) if is_floating(y)]
        cotangents = [fit_values(direction(rng, y.shape, y.dtype, positive), entry.cotangent_layout) for y in outputs]
        moving = [arg.floating and arg.role != "target" for arg in self.maker.inputs.args.values()]
        tangents = [
            direction(rng, x.shape, x.dtype) if moves else None for x, moves in zip(arrays, moving, strict=True)
        ]
        return Case(
            entry.name,
            tuple(arrays),
            tuple(cotangents),
            tuple(tangents),
            extreme,
            entry.layouts,
            entry.cotangent_layout,
        )
