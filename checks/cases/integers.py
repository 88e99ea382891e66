"""Integers and masks for a user's reference. Each argument gets the values that its `Meaning` allows."""

import math

import numpy as np

from checks.cases.rowwise import RowMaker, hidden
from checks.core.spec import Meaning, Shapes, Spec
from checks.truth.integers import has_distinct_rows
from checks.truth.stand_ins import cut_or_repeated

PADDED = "masked.padded"
_MASKS = ("masked.holes", "masked.right", "masked.left")
_SHUFFLED, _SHIFTED, _SHORTENED = "shuffled", "shifted", "shortened"
_EMPTY_PARTS, _SINGLE_PARTS = "empty.parts", "single.parts"
RECIPES_OF = {
    Meaning.MASK: _MASKS,
    Meaning.POSITIONS: (_SHUFFLED, _SHIFTED),
    Meaning.ORDER: (_SHUFFLED,),
    Meaning.NUMBERS: (_SHUFFLED,),
    Meaning.LENGTHS: (_SHORTENED,),
    Meaning.OFFSETS: (_SINGLE_PARTS, _EMPTY_PARTS),
    Meaning.BOUNDED_OFFSETS: (_SINGLE_PARTS, _EMPTY_PARTS),
    Meaning.GROUP_SIZES: (_SINGLE_PARTS, _EMPTY_PARTS),
}
_LATEST_START = 100  # of positions that point into no table. Up to 256, bfloat16 holds every whole number.


def drawn(
    spec: Spec, position: int, example: np.ndarray, shapes: Shapes, recipe: str, rng: np.random.Generator
) -> np.ndarray:
    """One argument. Where the recipe is not about it, it is of the example's kind."""
    meaning, shape, bound = spec.meanings.get(position), shapes[position], _bound_of(spec, position, shapes)
    if position in spec.partitions:
        total = (spec.sizes_of(shapes) or spec.sizes)[spec.partitions[position]]
        if meaning is Meaning.GROUP_SIZES:
            return np.diff(_offsets(example, shape[0], total, recipe, rng))
        return _offsets(np.diff(example), shape[0] - 1, total, recipe, rng)
    if meaning is Meaning.BOUNDED_OFFSETS and recipe in RECIPES_OF[meaning] and shape == example.shape:
        return _repacked(np.diff(example), shortest=int(recipe == _SINGLE_PARTS))
    like = cut_or_repeated(example, shape)
    if not like.size:
        return like
    if meaning is Meaning.MASK and recipe in (*_MASKS, PADDED) and shape[-1:] > (1,):
        return _mask(RowMaker(rng, shape, (len(shape) - 1,), example.dtype), example, recipe)
    if meaning is Meaning.POSITIONS:
        return _positions(int(example.flat[0]), shape, bound, recipe, rng)
    if meaning is Meaning.IDS and bound:
        if (like < 0).mean() > 2 * (example < 0).mean():  # the cut has kept little but a prompt that is ignored
            like = rng.choice(example.ravel(), shape)
        return np.where(like < 0, like, _ids(example, shape, bound, rng))
    if meaning is Meaning.LENGTHS:
        if bound and any(spec.sizes[name] == example.max() for name in spec.pointers[position]):
            like = np.ceil(like / example.max() * bound).astype(int)
        like = like.clip(1, bound)
        return rng.integers(1, like + 1) if recipe == _SHORTENED else like
    like = within_bounds(spec, position, like, shapes)
    return rng.permutation(like.ravel()).reshape(shape) if meaning and recipe == _SHUFFLED else like


def _bound_of(spec: Spec, position: int, shapes: Shapes) -> int | None:
    """The least size among the dimensions that an argument may point into, if there are any."""
    arg, sizes = spec.arg_list[position], spec.sizes_of(shapes) or {}
    if arg.bound:
        return max(spec.bound_of(arg, shapes), 1)
    return min((max(sizes[name], 1) for name in spec.pointers.get(position, ()) if name in sizes), default=None)


def within_bounds(spec: Spec, position: int, x: np.ndarray, shapes: Shapes) -> np.ndarray:
    """An integer argument, pointing inside every dimension that it may index. Negative numbers are marks, and stay."""
    bound = _bound_of(spec, position, shapes)
    if bound is None or x.max(initial=0) < bound:
        return x
    return np.minimum(x, bound) if spec.meanings.get(position) is Meaning.LENGTHS else np.where(x < 0, x, x % bound)


def _offsets(given: np.ndarray, count: int, total: int, recipe: str, rng: np.random.Generator) -> np.ndarray:
    """Of `count` parts, from 0 to `total`. A part is empty only if the recipe asks for it, or one of the `given` is."""
    if recipe == _SINGLE_PARTS and total >= count:  # all but one have one element, and that one is long
        parts = np.ones(count, int)
        parts[count // 2] += total - count
        return np.concatenate([[0], parts.cumsum()])
    may_be_empty = not given.all() or total < count
    places = np.arange(total + 1) if may_be_empty else np.arange(1, total)
    found = np.concatenate([[0], np.sort(rng.choice(places, count - 1, replace=may_be_empty)), [total]])
    if recipe == _EMPTY_PARTS:  # the first and every third after it
        found[1:-1:3] = found[:-2:3]
    return found


def _repacked(given: np.ndarray, shortest: int) -> np.ndarray:
    """Offsets of as many parts and elements. Every other part is made the longest first, so the rest are short."""
    parts = np.minimum(given, shortest)
    for i in [*range(1, len(parts), 2), *range(0, len(parts), 2)]:
        parts[i] = min(given.max(), parts[i] + given.sum() - parts.sum())
    return np.concatenate([[0], parts.cumsum()])


def _mask(rows: RowMaker, example: np.ndarray, recipe: str) -> np.ndarray:
    """The example's commoner value is taken to keep. Whether it does or not, every row has both values."""
    if recipe == PADDED:  # some rows lose their start, and the others their end
        return rows.chosen_rows() ^ rows.leading()
    kept = rows.per_row(lambda shape: rows.rng.integers(1, rows.length, shape))
    if recipe == "masked.right":
        is_hidden = rows.place() >= kept
    elif recipe == "masked.left":
        is_hidden = rows.place() < rows.length - kept
    else:
        is_hidden = (hidden(rows, "random") | (rows.place() == kept)) & (rows.place() > 0)
    return is_hidden ^ (example.mean() >= 1 / 2)


def _positions(
    start: int, shape: tuple[int, ...], bound: int | None, recipe: str, rng: np.random.Generator
) -> np.ndarray:
    """Shifted, the first row ends where its table does."""
    found = np.broadcast_to(start + np.arange(shape[-1]), shape)
    if recipe == _SHIFTED:
        room = max(bound - start - shape[-1], 0) if bound else _LATEST_START
        shifts = rng.integers(room + 1, size=(*shape[:-1], 1))
        shifts.flat[0] = room
        found = found + shifts
    if recipe == _SHUFFLED:
        found = rng.permuted(found, axis=-1)
    return found % bound if bound else found.copy()


def _ids(example: np.ndarray, shape: tuple[int, ...], bound: int, rng: np.random.Generator) -> np.ndarray:
    """Up to the table's last row. They are distinct, or in order, wherever the example's are."""
    given, size = example[example >= 0], math.prod(shape)
    least = int(bound > 1 and given.size >= given.max(initial=0) and 0 not in given)  # so many avoid 0 on purpose
    count = min(bound, np.iinfo(example.dtype).max + 1) - least
    if len(np.unique(given)) == given.size and size <= count:
        found = rng.choice(count, shape, replace=False)
    elif has_distinct_rows(example) and shape[-1] <= count:
        gaps = rng.integers(1, count // shape[-1] + 1, shape)
        found = rng.permuted((rng.integers(count, size=(*shape[:-1], 1)) + gaps.cumsum(-1)) % count, axis=-1)
    else:
        found = rng.integers(count, size=shape)
    found = np.asarray(least + (found + count - 1 - found.flat[0]) % count)
    is_in_order = given.size > 2 and (np.diff(given.astype(int)) >= 0).all()
    return np.sort(found, axis=None).reshape(shape) if is_in_order else found
