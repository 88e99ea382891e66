"""Turns a recipe and shapes into the arguments of one call."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases import integers
from checks.cases.blocks import LARGEST_BLOCK
from checks.cases.domains import imposed
from checks.cases.integers import PADDED
from checks.cases.numbers import SMALLEST, into_domain, ordinary
from checks.cases.pointwise import Pointwise
from checks.cases.rowwise import HALVES, RECIPES, RowMaker, confident, hidden, near_one
from checks.cases.spread import Spread
from checks.core.case import CONFIDENT, NOISE, PLAIN, STALE
from checks.core.domains import Domain
from checks.core.formats import Format, is_floating, join, narrow
from checks.core.spec import Meaning, Shapes, Spec
from checks.truth.stand_ins import LARGEST_STAND_IN, cut_or_repeated
from refops.toolkit import Arg, widen

EXTREME = ("inf", "range", "subnormal")
_POINTWISE = ("random", "zeros", "ties", "kinks", "small", "large", "nan", "masked", *EXTREME)
# These go into the first argument alone. Several huge operands at once would leave nothing to judge, and several NaNs
# would hide each other.
_ONE_ARGUMENT = (
    "nan",
    "inf",
    "masked",
    "large.1e4",
    "large+small",
    "large_mean.1e",
    "one_sign.far",
    "range",
    CONFIDENT,
)
# So do these in attention. In queries and keys at once, they make scores that rounding alone puts in any order.
_FAR_FROM_ZERO = ("large_mean", "constant.1e3", "tiny_variance.1e-2")
_SPECIAL = ("nan", "inf", "masked")
_BOTH_MASKED, _SOME_IGNORED = "masked.both", "ignored.some"
PARAMETERS, BUFFERS = "parameters", "buffers"
LADDER = ("small.1e-2", "small.3e-2", "small.1e-1", "small.3e-1", "large.3", "large.10")
_LABELS_FOLLOW_THE_SCORES = ("masked", "masked.leading", CONFIDENT, "ignored+nan")
_PLAIN_SPREAD = 1 / 4  # for a parameter whose elements are all equal, as a fresh norm's weight and bias are
_SAMPLED = 64  # along each axis of a parameter, for its mean and spread
_FEWEST_DRAWN = 256  # rows of a table of random numbers, so that a tiny array still has parts to come
_IGNORED_ROWS = slice(None, None, 3)


@dataclasses.dataclass(frozen=True)
class Maker:
    spec: Spec
    dtypes: Sequence[np.dtype]  # one per argument
    examples: Sequence[Any] = ()
    trained: Sequence[int] = ()  # the parameters among the stored arrays

    @property
    def _data(self) -> list[int]:
        args = self.spec.arg_list
        return [i for i, arg in enumerate(args) if arg.role in ("data", "factor") and not self._is_fixed(i)]

    def _is_fixed(self, i: int) -> bool:
        return self.spec.domains.get(i, Domain()).fixed

    @functools.cached_property
    def spreads(self) -> dict[int, Spread]:
        """Of the examples that normal numbers are not like. An op says for itself which values it takes."""
        varied = [i for i in range(len(self.examples)) if i not in self.spec.stored and not self._is_fixed(i)]
        found = {} if self.spec.declared else {i: Spread.of(self.examples[i], self.spec.recurrent) for i in varied}
        return {i: spread for i, spread in found.items() if spread}

    @functools.cached_property
    def _fresh(self) -> list[int]:
        """The buffers that hold one number throughout, as statistics do before training. Others may be tables."""
        buffers = [i for i in self.spec.stored if i not in self.trained and is_floating(self.examples[i])]
        return [i for i in buffers if self.examples[i].size > 1 and self.examples[i].min() == self.examples[i].max()]

    def varied_by(self, recipe: str) -> set[int]:
        """The arguments that a recipe gives other values than the examples'."""
        found = set(self._redrawn_in(recipe))
        for i, arg in enumerate(self.spec.arg_list):
            meaning, domain = self.spec.meanings.get(i), self.spec.domains.get(i)
            is_always_drawn = meaning is Meaning.IDS or i in self.spec.partitions or arg.floating or domain is not None
            is_drawn_now = (meaning and recipe in integers.RECIPES_OF.get(meaning, ())) or (
                "ignored" in recipe and i in self.spec.marks
            )
            if (self.spec.declared or is_always_drawn or is_drawn_now) and i not in self.spec.stored:
                found.add(i)
        return {i for i in found if not self._is_fixed(i)}

    def _redrawn_in(self, recipe: str) -> Sequence[int]:
        """Among a module's own arrays."""
        return {PARAMETERS: self.trained, BUFFERS: self._fresh}.get(recipe, ())

    def integer_recipes(self) -> list[str]:
        """Those that give the integers and masks of a user's reference other values."""
        meanings = [
            own for i, own in self.spec.meanings.items() if not self._is_fixed(i) and i not in self.spec.written
        ]
        return list(dict.fromkeys(name for own in meanings for name in integers.RECIPES_OF.get(own, ())))

    @property
    def _has_mask(self) -> bool:
        has_one = any(arg.role == "mask" or arg.additive for arg in self.spec.arg_list)
        return self.spec.declared and not self.spec.pointwise and has_one

    def _is_a_mask_of_scores(self, i: int) -> bool:
        arg = self.spec.arg_list[i]
        return arg.role == "mask" and arg.maskable and i not in self.spec.stored and i not in self.spec.written

    def recipes(self) -> list[str]:
        """`recipe@n` applies to argument n alone."""
        spec = self.spec
        if spec.pointwise:
            names = [name for name in _POINTWISE if name != "masked" or spec.maskable]
            return [*filter(self._is_admitted, names), *spec.recipes]
        maskable = [i for i in self._data if spec.maskable and spec.arg_list[i].maskable]
        takes_masks = self._has_mask or any(i in maskable for i in self._data[:1])
        names = [name for name in RECIPES if takes_masks or not name.startswith("masked")]
        if not self.spreads:
            names.remove(NOISE)
        if spec.declared:  # an op's own cases know its thresholds
            names.remove(HALVES)
        if not spec.maskable and spec.labels is None and not spec.marks:
            names.remove(CONFIDENT)
        if not spec.declared and any(map(self._is_a_mask_of_scores, range(len(spec.args)))):
            names.append(PADDED)
        if spec.labels is not None:
            names += ["ignored", "ignored.all", "ignored+nan"]
        if spec.marks:
            names += ["ignored", _SOME_IGNORED, "ignored.all"]
        if not spec.declared and len(maskable) == len(self._data) == 2:
            names.append(_BOTH_MASKED)
        if self._has_mask:
            names.append("masked+nan")
        for i in self._data[1:]:
            names += [f"nan@{i}", f"large.1e4@{i}"]
            if i in maskable:
                names.append(f"masked@{i}")
        names += [name for name in spec.recipes if name not in names]
        if spec.has_slots:
            names.append(STALE)
        if not self._data:  # there is nothing to put hard values into
            names = [name for name in names if name in (PLAIN, NOISE)]
        names += [name for name in (PARAMETERS, BUFFERS) if self._redrawn_in(name)]
        names += self.integer_recipes()
        return list(filter(self._is_admitted, names))

    def _is_admitted(self, recipe: str) -> bool:
        """NaN and infinities go into no argument whose values the user has bounded."""
        name, _, only = recipe.partition("@")
        if not any(word in name for word in _SPECIAL) or name in integers.RECIPES_OF[Meaning.MASK]:
            return True
        is_for_all = self.spec.pointwise or name == _BOTH_MASKED
        chosen = [int(only)] if only else self._data if is_for_all else self._data[:1]
        return all(self.spec.domains.get(i, Domain()).admits_specials for i in chosen)

    def make(self, recipe: str, shapes: Shapes, rng: np.random.Generator, part: int = 0) -> list[np.ndarray] | None:
        """None if the recipe has nothing (more) to offer."""
        if self.spec.pointwise:
            wide = self._pointwise("random" if recipe in self.spec.recipes else recipe, shapes, rng, part)
        else:
            wide = self._rowwise(recipe, shapes, rng)
        if wide is None:
            return None
        arrays = self.spec.arranged(recipe, [self._finished(i, x, rng) for i, x in enumerate(wide)], rng)
        return [self._kept(i, shapes) if self._is_fixed(i) else x for i, x in enumerate(arrays)]

    def with_whole_integers(
        self, recipe: str, blocks: Sequence[np.ndarray], shapes: Shapes, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """The blocks of a large case. Integers that were drawn for a block would point only into that, and repeat."""
        found, recipe = list(blocks), recipe.partition("@")[0]
        is_cut = tuple(x.shape for x in blocks) != shapes
        has_labels_of_the_block = recipe in _LABELS_FOLLOW_THE_SCORES and any(map(self._classes_of, range(len(shapes))))
        if self.spec.declared or self.spec.pointwise or not is_cut or has_labels_of_the_block:
            return found
        for i, x in enumerate(blocks):
            if x.dtype.kind not in "iu" or i in self.spec.stored or math.prod(shapes[i]) > LARGEST_BLOCK:
                continue
            if self._is_fixed(i):
                found[i] = self._kept(i, shapes)
            elif (twin := self._twin_of(i, shapes)) is not None:
                found[i] = found[twin].copy()
            else:
                found[i] = self._finished(i, self._discrete(i, recipe, shapes, rng), rng)
        return found

    def _kept(self, i: int, shapes: Shapes) -> np.ndarray:
        """The example's own values, cut or repeated."""
        found = cut_or_repeated(self.examples[i], shapes[i])
        return narrow(
            found if is_floating(found) else integers.within_bounds(self.spec, i, found, shapes), self.dtypes[i]
        )

    def _finished(self, i: int, x: Any, rng: np.random.Generator) -> Any:
        dtype, domain = self.dtypes[i], self.spec.domains.get(i)
        if i in self.spec.stored:
            return x if x.dtype == dtype else x.astype(dtype)
        if domain and self.spec.arg_list[i].floating:
            x = np.where(np.isfinite(x), imposed(x, domain, dtype), x)
        elif domain and math.isfinite(domain.high - domain.low) and not domain.structure:
            x = rng.integers(math.ceil(domain.low), math.floor(domain.high) + 1, x.shape)
        elif domain and not domain.structure:
            x = x.clip(domain.low, domain.high)
        return narrow(x, dtype)

    def stand_in(self, i: int, shapes: Shapes) -> Any:
        """One plain argument, for a reference that reads it while a shape is tried. None if it would take long."""
        if i in self.spec.stored or shapes[i] == self.examples[i].shape and not self.spec.partitions:
            return self.examples[i]
        if math.prod(shapes[i]) > LARGEST_STAND_IN:
            return None
        if self._is_fixed(i):
            return self._kept(i, shapes)
        rng = np.random.default_rng(0)
        if self.spec.arg_list[i].floating:
            return self._finished(i, self._floating(i, "random", shapes[i], rng), rng)
        return self._finished(i, self._discrete(i, "random", shapes, rng), rng)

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
        if recipe == _BOTH_MASKED:
            recipe, chosen = "masked", self._data
        elif recipe not in RECIPES or (self._has_mask and recipe.startswith("masked")):
            chosen = []  # the recipe is about a mask or labels, or is the op's own
        elif only:
            chosen = [int(only)]
        else:
            makes_scores = bool(self.spec.tiles) and not self.spec.declared and recipe.startswith(_FAR_FROM_ZERO)
            chosen = self._data[:1] if recipe.startswith(_ONE_ARGUMENT) or makes_scores else self._data
        reaches_all = recipe in ("ties", NOISE) or (recipe == "zeros.all" and not self.spec.declared)
        arrays = []
        for i, arg in enumerate(self.spec.arg_list):
            if i in self.spec.stored:
                is_redrawn = i in self._redrawn_in(recipe)
                arrays.append(self._parameter(i, shapes[i], rng) if is_redrawn else self.examples[i])
            elif arg.floating and arg.additive:
                rows = RowMaker(rng, shapes[i], (len(shapes[i]) - 1,), self.dtypes[i])
                arrays.append(rows.with_value(-np.inf, ~_mask(rows, recipe) & recipe.startswith("masked")))
            elif arg.floating:
                arrays.append(self._floating(i, recipe if i in chosen or reaches_all else "random", shapes[i], rng))
            elif (twin := self._twin_of(i, shapes)) is not None:
                arrays.append(arrays[twin].copy())
            else:
                arrays.append(self._discrete(i, recipe, shapes, rng))
        self._relate(recipe, arrays, rng)
        return arrays

    def _twin_of(self, i: int, shapes: Shapes) -> int | None:
        """An earlier argument with the same integers in the examples, as the offsets of queries and keys have."""
        for j in range(0 if self.spec.declared else i):
            is_alike = shapes[j] == shapes[i] and self.spec.meanings.get(j) is self.spec.meanings.get(i)
            if is_alike and not self.spec.arg_list[j].floating and np.array_equal(self.examples[j], self.examples[i]):
                return j
        return None

    def _parameter(self, i: int, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """With about the mean and spread of its own values."""
        sample = widen(np.asarray(self.examples[i][(slice(_SAMPLED),) * len(shape)]))
        mean = sample.mean() if sample.size else 0
        spread = sample.std() if sample.size > 1 and sample.std() else _PLAIN_SPREAD * (abs(mean) or 1)
        return np.asarray(mean + spread * rng.uniform(-1, 1, shape) * math.sqrt(3))

    def _floating(self, i: int, recipe: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        arg, dtype = self.spec.arg_list[i], self.dtypes[i]
        rows = RowMaker(rng, shape, self.spec.axes_of_a_row(len(shape)), dtype)
        if recipe == PLAIN and i in self.spreads:
            return self.spreads[i].draw(shape, dtype, rng)
        parts = [RECIPES[recipe](rows) for _ in range(2 if dtype.kind == "c" else 1)]
        if not recipe.startswith(EXTREME):
            parts = [ordinary(x if recipe.startswith("masked") else into_domain(x, arg), dtype) for x in parts]
        keeps_its_sign = i in self.spreads and (i or self.spec.recurrent) and i not in self.spec.gates
        if keeps_its_sign and recipe != NOISE:  # only that case tries the other sign
            return self.spreads[i].kept(parts[0], dtype, rng)
        return near_one(_joined(parts), rows.length) if arg.role == "factor" else _joined(parts)

    def _discrete(self, i: int, recipe: str, shapes: Shapes, rng: np.random.Generator) -> np.ndarray:
        arg, shape = self.spec.arg_list[i], shapes[i]
        if not self.spec.declared:
            if i in self.spec.written or (recipe == PADDED and not self._is_a_mask_of_scores(i)):
                recipe = PLAIN
            found = integers.drawn(self.spec, i, np.asarray(self.examples[i]), shapes, recipe, rng)
            return _with_ignored(found, recipe, self.spec.marks.get(i), rng)
        if arg.role == "mask":
            return _mask(RowMaker(rng, shape, (len(shape) - 1,), self.dtypes[i]), recipe)
        if arg.bound is None:  # its domain, or the op, says what it holds
            return np.zeros(shape, int)
        bound = self.spec.bound_of(arg, shapes)
        indices = np.asarray(rng.integers(max(bound, 1), size=shape))
        indices.flat[: min(indices.size, 2)] = [bound - 1, 0][: indices.size]
        return _with_ignored(indices, recipe, self.spec.ignored_label, rng)

    def _relate(self, recipe: str, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        """What a recipe needs of two arguments together."""
        args, labels = self.spec.arg_list, self.spec.labels
        if recipe == "ignored+nan":
            arrays[0][_IGNORED_ROWS] = np.nan
        if recipe in ("masked", "masked.leading"):  # no label picks a masked score
            for i, axis in self._labels_of_scores().items():
                scores = arrays[self._data[0]]
                if scores.size and (i == labels or not np.isfinite(scores).all()):
                    arrays[i] = np.asarray(np.argmax(np.isfinite(scores) * rng.uniform(1, 2, scores.shape), axis))
        if recipe == CONFIDENT:
            self._favour_the_labels(arrays, rng)
        if recipe == "masked+nan":  # the mask hides the first key
            for x in (x for x, arg in zip(arrays, args, strict=True) if arg.keyed):
                x[..., 0, :] = np.nan
        are_two_free_arrays = len(self._data) == 2 and not self.spec.domains.keys() & self._data
        are_alike = len({self.spreads[i].domain if i in self.spreads else Domain() for i in self._data}) == 1
        if recipe == "ties" and are_two_free_arrays and are_alike:  # equal rows in both arguments: a zero distance
            first, second = (arrays[i] for i in self._data)
            if first.ndim == second.ndim > 1 and first.shape[1:] == second.shape[1:] and len(first):
                second[:1] = first[:1]

    def _labels_of_scores(self) -> dict[int, int]:
        """The arguments that hold a label for each row of the first one, each with the axis of the classes there."""
        args, found = self.spec.arg_list, {}
        dims = args[self._data[0]].dims.split() if self._data else []
        for i, arg in enumerate(args):
            classes = self._classes_of(i)
            if classes in dims and arg.dims.split() == [name for name in dims if name != classes]:
                found[i] = dims.index(classes)
        return found

    def _favour_the_labels(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        """In the first argument, which holds the scores, or the rows that a table of classes turns into scores."""
        args, first = self.spec.arg_list, self._data[0]
        dims, dtype = args[first].dims.split(), self.dtypes[first]
        if not arrays[first].size or dtype.kind == "c":
            return
        for i, axis in self._labels_of_scores().items():
            rows = RowMaker(rng, arrays[first].shape, (axis,), dtype)
            arrays[first] = confident(rows, rows.place() == np.expand_dims(arrays[i], axis))
        for i, arg in enumerate(args):
            tables = [
                x for x, own in zip(arrays, args, strict=True) if own.dims.split() == [self._classes_of(i), *dims[-1:]]
            ]
            if tables and tables[0].size and arg.dims.split() == dims[:-1]:
                table = widen(np.asarray(tables[0]))
                rows = RowMaker(rng, (*arrays[i].shape, 1), (len(dims) - 1,), dtype)
                lead = math.log(len(table)) + confident(rows, np.asarray(True))
                row = table[arrays[i].clip(0, len(table) - 1)]
                arrays[first] = lead * row / (row**2).sum(-1, keepdims=True).clip(SMALLEST)

    def _classes_of(self, i: int) -> str | None:
        """The dimension that this argument points into, if it holds labels."""
        bound = self.spec.arg_list[i].bound
        if bound and bound[1] is not None:
            return self.spec.arg_list[bound[0]].dims.split()[bound[1]]
        is_a_label = self.spec.meanings.get(i) is Meaning.IDS or i in self.spec.marks
        return next(iter(self.spec.pointers.get(i, ())), None) if is_a_label else None


def _with_ignored(labels: np.ndarray, recipe: str, mark: int | None, rng: np.random.Generator) -> np.ndarray:
    if recipe == _SOME_IGNORED and mark is not None:  # rows then count unequally many, and each at least one
        rows = RowMaker(rng, labels.shape, tuple(range(labels.ndim))[-1:], labels.dtype)
        return np.where(hidden(rows, "random"), mark, labels)
    if recipe.startswith("ignored") and mark is not None:
        labels[slice(None) if recipe == "ignored.all" else _IGNORED_ROWS] = mark
    return labels


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return join(*parts) if len(parts) == 2 else parts[0]


def _mask(rows: RowMaker, recipe: str) -> np.ndarray:
    """True keeps."""
    if recipe == "masked+nan":
        return rows.place() > 0
    if recipe.startswith("masked"):
        return ~hidden(rows, recipe.partition(".")[2])
    return ~hidden(rows, "random") | (rows.place() == 0)  # with an implicit mask too, a row may have no other key
