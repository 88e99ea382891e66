"""Turns a recipe and shapes into the arguments of one call."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from checks.cases.numbers import into_domain, ordinary
from checks.cases.pointwise import Pointwise
from checks.cases.rowwise import RECIPES, Rows, hidden, near_one
from checks.core.formats import Format, join, narrow
from checks.core.spec import Shapes, Spec
from refops.toolkit import Arg

EXTREME = ("inf", "range", "subnormal")
_POINTWISE = ("random", "zeros", "ties", "kinks", "small", "large", "nan", "masked", *EXTREME)
# These go into the first argument alone. Several huge operands at once would leave nothing to judge, and several NaNs
# would hide each other.
_ONE_ARGUMENT = ("nan", "inf", "masked", "large.1e4", "large+small", "large_mean.1e", "one_sign.far", "range")
_FEWEST_DRAWN = 256  # rows of a table of random numbers, so that a tiny array still has parts to come
_IGNORED_ROWS = slice(None, None, 3)


@dataclasses.dataclass(frozen=True)
class Maker:
    spec: Spec
    dtypes: Sequence[np.dtype]  # one per argument
    examples: Sequence[np.ndarray] = ()

    @property
    def _data(self) -> list[int]:
        return [i for i, arg in enumerate(self.spec.arg_list) if arg.role in ("data", "factor")]

    @property
    def _has_mask(self) -> bool:
        return self.spec.declared and not self.spec.pointwise and any(arg.role == "mask" for arg in self.spec.arg_list)

    def recipes(self) -> list[str]:
        """`recipe@n` applies to argument n alone."""
        spec = self.spec
        if spec.pointwise:
            return [name for name in _POINTWISE if name != "masked" or spec.maskable]
        maskable = [i for i in self._data if spec.maskable and spec.arg_list[i].maskable]
        takes_masks = self._has_mask or any(i in maskable for i in self._data[:1])
        names = [name for name in RECIPES if takes_masks or not name.startswith("masked")]
        if spec.labels is not None:
            names += ["ignored", "ignored.all", "ignored+nan"]
        if self._has_mask:
            names.append("masked+nan")
        for i in self._data[1:]:
            names += [f"nan@{i}", f"large.1e4@{i}"]
            if i in maskable:
                names.append(f"masked@{i}")
        return names

    def make(self, recipe: str, shapes: Shapes, rng: np.random.Generator, part: int = 0) -> list[np.ndarray] | None:
        """None if the recipe has nothing (more) to offer."""
        wide = self._pointwise(recipe, shapes, rng, part) if self.spec.pointwise else self._rowwise(recipe, shapes, rng)
        return None if wide is None else list(map(narrow, wide, self.dtypes))

    def _pointwise(self, recipe: str, shapes: Shapes, rng: np.random.Generator, part: int) -> list[np.ndarray] | None:
        floating = [i for i, arg in enumerate(self.spec.arg_list) if arg.floating]
        columns = [i for i in floating for _ in range(2 if self.dtypes[i].kind == "c" else 1)]
        args = [Arg() if self.dtypes[i].kind == "c" else self.spec.arg_list[i] for i in columns]
        narrowest = min((self.dtypes[i] for i in floating), key=lambda dtype: dtype.itemsize)
        size = max(map(math.prod, shapes))
        values = Pointwise(args, Format.of(narrowest), self.spec.c99, self.spec.landmarks)
        table = values.table(recipe, rng, max(size, _FEWEST_DRAWN))[part * size :]
        if not len(table):
            return None
        arrays = []
        for i, shape in enumerate(shapes):
            parts = [np.resize(table[:, column], shape) for column, owner in enumerate(columns) if owner == i]
            arrays.append(_joined(parts) if parts else rng.random(shape) < 0.5)
        return arrays

    def _rowwise(self, recipe: str, shapes: Shapes, rng: np.random.Generator) -> list[np.ndarray]:
        recipe, _, only = recipe.partition("@")
        if recipe not in RECIPES or (self._has_mask and recipe.startswith("masked")):
            chosen = []  # the recipe is about a mask or labels
        elif only:
            chosen = [int(only)]
        else:
            chosen = self._data[:1] if recipe.startswith(_ONE_ARGUMENT) else self._data
        reaches_all = recipe == "ties" or (recipe == "zeros.all" and not self.spec.declared)
        arrays = []
        for i, arg in enumerate(self.spec.arg_list):
            if arg.floating:
                arrays.append(self._floating(i, recipe if i in chosen or reaches_all else "random", shapes[i], rng))
            else:
                arrays.append(self._discrete(i, recipe, shapes, rng))
        self._relate(recipe, arrays, rng)
        return arrays

    def _floating(self, i: int, recipe: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        arg, dtype = self.spec.arg_list[i], self.dtypes[i]
        rows = Rows(rng, shape, self.spec.axes_of_a_row(len(shape)), dtype)
        parts = [RECIPES[recipe](rows) for _ in range(2 if dtype.kind == "c" else 1)]
        if not recipe.startswith(EXTREME):
            parts = [ordinary(x if recipe.startswith("masked") else into_domain(x, arg), dtype) for x in parts]
        return near_one(_joined(parts), rows.length) if arg.role == "factor" else _joined(parts)

    def _discrete(self, i: int, recipe: str, shapes: Shapes, rng: np.random.Generator) -> np.ndarray:
        arg, shape = self.spec.arg_list[i], shapes[i]
        if not self.spec.declared:  # nothing says what its values mean, so they are repeated
            example = self.examples[i]
            found = example[np.ix_(*(np.arange(n) % m for n, m in zip(shape, example.shape, strict=True)))]
            return within_bounds(self.spec, i, found, shapes)
        if arg.bound is None:
            return _mask(Rows(rng, shape, (len(shape) - 1,), self.dtypes[i]), recipe)
        bound = self.spec.bound_of(arg, shapes)
        indices = np.asarray(rng.integers(max(bound, 1), size=shape))
        indices.flat[: min(indices.size, 2)] = [bound - 1, 0][: indices.size]
        if recipe.startswith("ignored") and self.spec.ignored_label is not None:
            indices[slice(None) if recipe == "ignored.all" else _IGNORED_ROWS] = self.spec.ignored_label
        return indices

    def _relate(self, recipe: str, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        """What a recipe needs of two arguments together."""
        args, labels = self.spec.arg_list, self.spec.labels
        if labels is not None:
            scored, axis = args[labels].bound or (0, 0)
            scores = arrays[scored]
            if recipe == "ignored+nan":
                scores[_IGNORED_ROWS] = np.nan
            elif recipe in ("masked", "masked.leading"):  # no label picks a masked score
                arrays[labels] = np.asarray(np.argmax(np.isfinite(scores) * rng.uniform(1, 2, scores.shape), axis))
        if recipe == "masked+nan":  # the mask hides the first key
            for x in (x for x, arg in zip(arrays, args, strict=True) if arg.keyed):
                x[..., 0, :] = np.nan
        if recipe == "ties" and len(self._data) == 2:  # equal rows in both arguments: a zero distance
            first, second = (arrays[i] for i in self._data)
            if first.ndim == second.ndim > 1 and first.shape[1:] == second.shape[1:] and len(first):
                second[:1] = first[:1]


def within_bounds(spec: Spec, position: int, x: np.ndarray, shapes: Shapes) -> np.ndarray:
    """An integer argument, pointing inside every dimension that it may index. Negative numbers are marks, and stay."""
    arg, sizes = spec.arg_list[position], spec.sizes_of(shapes) or {}
    bounds = [sizes[name] for name in spec.pointers.get(position, ()) if name in sizes]
    if arg.bound:
        bounds = [spec.bound_of(arg, shapes)]
    bound = max(min(bounds, default=0), 1)
    return np.where(x < 0, x, x % bound) if bounds and bound <= x.max(initial=0) else x


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return join(*parts) if len(parts) == 2 else parts[0]


def _mask(rows: Rows, recipe: str) -> np.ndarray:
    """True keeps."""
    if recipe == "masked+nan":
        return rows.place() > 0
    if recipe.startswith("masked"):
        return ~hidden(rows, recipe.partition(".")[2])
    return ~hidden(rows, "random") | (rows.place() == 0)  # with an implicit mask too, a row may have no other key
