"""Turns a recipe and shapes into the arguments of one call."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.numbers import into_domain, join, ordinary
from checks.cases.pointwise import Pointwise
from checks.cases.rowwise import RECIPES, Rows, hidden, near_one
from checks.cases.shapes import Shapes
from checks.dtypes import narrow
from refops._inputs import Arg, Inputs

EXTREME = ("inf", "range", "subnormal")
_POINTWISE = ("random", "zeros", "ties", "kinks", "small", "large", "nan", "masked", *EXTREME)
_ONE_ARGUMENT = ("nan", "inf", "masked", "large.1e4", "large+small", "large_mean.1e", "one_sign.far", "range")


@dataclasses.dataclass(frozen=True)
class Maker:
    inputs: Inputs
    settings: Mapping[str, Any]
    dtypes: Sequence[np.dtype]  # one per argument
    examples: Sequence[np.ndarray] = ()
    edges: Sequence[float] = ()

    @property
    def _args(self) -> list[Arg]:
        return list(self.inputs.args.values())

    @property
    def _data(self) -> list[int]:
        return [i for i, arg in enumerate(self._args) if arg.role in ("data", "factor")]

    @property
    def _has_mask(self) -> bool:
        return any(arg.role == "mask" for arg in self._args) and not self.inputs.elementwise and self.inputs.declared

    def recipes(self) -> list[str]:
        """`recipe@n` applies to argument n alone."""
        if self.inputs.elementwise:
            return [name for name in _POINTWISE if name != "masked" or self.inputs.maskable]
        maskable = [i for i in self._data if self.inputs.maskable and self._args[i].maskable]
        names = [
            n for n in RECIPES if not n.startswith("masked") or self._has_mask or set(maskable) & set(self._data[:1])
        ]
        if "ignore_index" in self.settings and self.inputs.declared:
            names += ["ignored", "ignored.all", "ignored+nan"]
        if self._has_mask:
            names.append("masked+nan")
        for i in self._data[1:]:
            names += [f"{name}@{i}" for name in ("nan", "large.1e4", *(["masked"] if i in maskable else []))]
        return names

    def make(self, recipe: str, shapes: Shapes, rng: np.random.Generator, part: int = 0) -> list[np.ndarray] | None:
        """None if the recipe has nothing (more) to offer."""
        wide = (
            self._pointwise(recipe, shapes, rng, part)
            if self.inputs.elementwise
            else self._rowwise(recipe, shapes, rng)
        )
        return None if wide is None else [narrow(x, dtype) for x, dtype in zip(wide, self.dtypes, strict=True)]

    def _pointwise(self, recipe: str, shapes: Shapes, rng: np.random.Generator, part: int) -> list[np.ndarray] | None:
        floating = [i for i, arg in enumerate(self._args) if arg.floating]
        columns = [i for i in floating for _ in range(2 if self.dtypes[i].kind == "c" else 1)]
        args = [Arg() if self.dtypes[i].kind == "c" else self._args[i] for i in columns]
        narrowest = min((self.dtypes[i] for i in floating), key=lambda dtype: dtype.itemsize)
        size = max(map(math.prod, shapes))
        table = Pointwise(args, narrowest, self.settings, self.inputs.c99, self.edges).table(
            recipe, rng, max(size, 256)
        )
        table = table[part * size :]
        if not len(table):
            return None
        arrays = []
        for i, shape in enumerate(shapes):
            parts = [np.resize(table[:, c], shape) for c, owner in enumerate(columns) if owner == i]
            arrays.append(join(*parts) if len(parts) == 2 else parts[0] if parts else rng.random(shape) < 0.5)
        return arrays

    def _rows(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> Rows:
        axes = self.settings.get("axis", self.inputs.rows) if self.inputs.declared else self.inputs.rows
        axes = range(len(shape)) if axes is None else np.atleast_1d(axes)
        return Rows(rng, shape, tuple({int(axis) % len(shape) for axis in axes} if shape else ()), dtype)

    def _rowwise(self, recipe: str, shapes: Shapes, rng: np.random.Generator) -> list[np.ndarray]:
        recipe, _, only = recipe.partition("@")
        # Several huge operands at once would leave nothing to judge, and several NaNs would hide each other.
        chosen = [int(only)] if only else self._data[:1] if recipe.startswith(_ONE_ARGUMENT) else self._data
        if recipe not in RECIPES or (self._has_mask and recipe.startswith("masked")):
            chosen = []
        arrays = []
        for i, (arg, shape, dtype) in enumerate(zip(self._args, shapes, self.dtypes, strict=True)):
            if not arg.floating:
                arrays.append(self._discrete(i, recipe, shapes, rng))
                continue
            plain = recipe if recipe == "ties" or (not self.inputs.declared and recipe == "zeros.all") else "random"
            rows, own = self._rows(rng, shape, dtype), recipe if i in chosen else plain
            parts = [RECIPES[own](rows) for _ in range(2 if dtype.kind == "c" else 1)]
            if not own.startswith(EXTREME):
                parts = [ordinary(x if own.startswith("masked") else into_domain(x, arg), dtype) for x in parts]
            x = join(*parts) if len(parts) == 2 else parts[0]
            arrays.append(near_one(x, rows.length) if arg.role == "factor" else x)
        self._relate(recipe, arrays, rng)
        return arrays

    def _discrete(self, i: int, recipe: str, shapes: Shapes, rng: np.random.Generator) -> np.ndarray:
        arg, shape = self._args[i], shapes[i]
        if not self.inputs.declared:
            return self.examples[i][
                np.ix_(*(np.arange(n) % m for n, m in zip(shape, self.examples[i].shape, strict=True)))
            ]
        if arg.bound is None:
            rows = Rows(rng, shape, (len(shape) - 1,), self.dtypes[i])
            if recipe == "masked+nan":
                return rows.place() > 0
            if recipe.startswith("masked"):
                return ~hidden(rows, recipe.partition(".")[2])
            return ~hidden(rows, "random") | (rows.place() == 0)  # the first key is all that a causal first row has
        which, axis = arg.bound
        bound = shapes[which][self.settings["axis"] if axis is None else axis]
        indices = np.asarray(rng.integers(max(bound, 1), size=shape))
        indices.flat[: min(indices.size, 2)] = [bound - 1, 0][: indices.size]
        if recipe.startswith("ignored"):
            indices[:: 1 if recipe == "ignored.all" else 3] = self.settings["ignore_index"]
        return indices

    def _relate(self, recipe: str, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        """What a recipe needs of two arguments together."""
        if recipe == "ignored+nan":
            arrays[0][::3] = np.nan
        elif recipe == "masked+nan":
            for keys in arrays[1:3]:
                keys[..., 0, :] = np.nan
        elif recipe in ("masked", "masked.leading") and "ignore_index" in self.settings and self.inputs.declared:
            arrays[1] = np.argmax(np.isfinite(arrays[0]) * rng.uniform(1, 2, arrays[0].shape), 1)
        elif recipe == "ties" and len(self._data) == 2:  # equal rows in both arguments: a zero distance
            first, second = (arrays[i] for i in self._data)
            if first.ndim == second.ndim > 1 and first.shape[1:] == second.shape[1:] and len(first):
                second[:1] = first[:1]
