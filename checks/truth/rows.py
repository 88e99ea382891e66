"""Finds an axis along which a reference treats its rows independently, by trying it on a few small ones."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST, Backend
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from refops.toolkit import is_array

_SMALL = 8  # the length of the other axes in the trial
_ROWS, _FIRST_PART = 5, 2  # the trial has so many rows, and is done again in two unequal parts
_PERIOD = 4099  # of the numbers in a trial with long rows: a prime, so that the rows differ
_KNOWN: Any = weakref.WeakKeyDictionary()  # for each reference, by the form of its arguments
_MOST_KNOWN = 1024  # forms. An op's are kept for as long as the process runs.
_SAME = 1e-9  # float64 sums in another order agree far more closely


_WEIGHTLESS = 1e-13  # a part that moves a mean by less than this share has no row that counts
_TRIES = 8

Axes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Rows:
    """The axis of the rows in each argument and in each value. A value without one is their sum, or their mean."""

    count: int
    arguments: tuple[int | None, ...]
    values: tuple[int | None, ...]
    averaged: bool = False


def axes_of_outputs(rows: Rows, expected: Expected) -> Axes:
    """The axis of the rows in each output of a quantity."""
    if expected.quantity.takes_cotangents:
        return tuple(rows.arguments[i] for i in expected.positions)
    return rows.values if expected.quantity is Quantity.VALUE else axes_of_cotangents(rows, expected)


def axes_of_cotangents(rows: Rows, expected: Expected) -> Axes:
    """The axis of the rows in each floating value."""
    return tuple(axis for axis, y in zip(rows.values, expected.value.like, strict=True) if is_floating(y))


def in_the_rows_of(expected: Expected, arguments: Sequence[Any] = (), values: Sequence[Any] = ()) -> list[Any]:
    """For each output, the elements that share their row with some of these, along every axis that has rows.

    `arguments` and `values` each have a mask or None for every array of their kind. If both are given, a row needs an
    element of each. Where no rows are known, that is every element.
    """
    found: list[Any] = [True] * len(expected.like)
    has_rows = not expected.is_assembled and not expected.reference.is_a_model
    for rows in all_independent_rows(expected.reference, expected.case.arrays, expected.backend) if has_rows else ():
        flags = _rows_with(arguments, rows.arguments, rows.count) & _rows_with(values, rows.values, rows.count)
        for i, axis in enumerate(axes_of_outputs(rows, expected)):
            if axis is not None:
                found[i] = found[i] & flags.reshape(-1, *[1] * (len(expected.like[i].shape) - 1 - axis))
    return found


def _rows_with(masks: Sequence[Any], axes: Axes, count: int) -> np.ndarray:
    """An array without the axis is in every row."""
    found = np.full(count, not len(masks))
    for where, axis in zip(masks, axes, strict=False):
        if where is not None:
            found |= np.asarray(where.any(tuple(i for i in range(where.ndim) if i != axis)))
    return found


def cut(x: Any, axis: int | None, start: int, stop: int) -> Any:
    return x if axis is None else x[(slice(None),) * axis + (slice(start, stop),)]


def shares_of(reference: Reference, parts: Sequence[Sequence[Any]], rows: Rows, backend: Backend) -> np.ndarray:
    """What each part of the rows counts for in a mean of all. They are NaN if that cannot be found out.

    Padding, masks and class weights make rows count unequally. So the reference itself weighs each part: beside one
    made-up row, whose mean with it lies between their own in the ratio of their weights.
    """
    xp, rng = backend.xp, np.random.default_rng(1)

    def mean_of(arrays: Sequence[Any]) -> np.ndarray:
        truth = backend.fetch(Expected(reference, Case(GIVEN, tuple(arrays)), backend=backend).truth)
        return np.concatenate([np.ravel(y) for y in truth])

    for _ in range(_TRIES):  # a made-up label may be the one that is ignored
        given = zip(parts[0], rows.arguments, strict=True)
        other = [x if axis is None else backend.put(_full_rows(x, axis, rng, 1)) for x, axis in given]
        if np.isfinite(its_mean := mean_of(other := [_finite(backend, x) for x in other])).all():
            break
    weights = []
    for part in parts:
        part = [_finite(backend, x) for x in part]
        with backend.scope():
            pairs = zip(part, other, rows.arguments, strict=True)
            both = [x if axis is None else xp.concatenate([x, y], axis) for x, y, axis in pairs]
        own, joint = mean_of(part), mean_of(both)
        clearest = np.argmax(np.nan_to_num(abs(own - its_mean)))
        is_weightless = np.allclose(joint, its_mean, _WEIGHTLESS, 0) and not np.allclose(own, its_mean, _SAME, 0)
        weights.append(0.0 if is_weightless else ((its_mean - joint) / (joint - own))[clearest].real)
    return np.array(weights) / sum(weights) if any(weights) else np.full(len(parts), 1 / len(parts))


def _finite(backend: Backend, x: Any) -> Any:
    """A NaN would hide the weight of its row."""
    with backend.scope():
        return backend.xp.where(backend.xp.isnan(x), backend.xp.ones_like(x), x) if is_floating(x) else x


def _known_of(reference: Reference) -> dict[Any, Any]:
    if len(_KNOWN.setdefault(reference, {})) > _MOST_KNOWN:
        _KNOWN[reference] = {}
    return _KNOWN[reference]


def independent_rows(
    reference: Reference, arrays: Sequence[Any], only_first: bool = False, backend: Backend = HOST
) -> Rows | None:
    """Of the axes that it has, the longest. `only_first` asks about the first axis of the first argument."""
    known = _known_of(reference)
    key = Operands(arrays).signature(), only_first, all(map(is_array, arrays))

    def is_wanted(axes: Axes) -> bool:
        return axes[0] == 0 if only_first else reference.is_traced or _saves_memory(reference, arrays, axes)

    if key not in known:
        known[key] = next(_found(reference, arrays, is_wanted, backend), None)
    return known[key]


def all_independent_rows(reference: Reference, arrays: Sequence[Any], backend: Backend) -> list[Rows]:
    """Along each axis that it has, such as the batch and the heads."""
    known, key = _known_of(reference), Operands(arrays).signature()
    if key not in known:
        known[key] = list(_found(reference, arrays, lambda axes: True, backend))
    return known[key]


def _found(
    reference: Reference, arrays: Sequence[Any], is_wanted: Callable[[Axes], bool], backend: Backend
) -> Iterator[Rows]:
    if reference.survey(arrays).reads_values:
        return
    stored = set(reference.call.slots) if reference.call else set()
    longest_first = sorted(_candidates(arrays, stored), key=lambda candidate: -candidate[0])
    for count, axes in dict.fromkeys([*longest_first, *_channels(arrays)]):
        with contextlib.suppress(UsageError):  # the reference refuses these shapes
            if is_wanted(axes) and (rows := _tried(reference, arrays, Rows(count, axes, ()), backend)):
                yield rows


def _saves_memory(reference: Reference, arrays: Sequence[Any], axes: Sequence[int | None]) -> bool:
    return 2 * reference.cost(list(map(_one_row, arrays, axes))).largest <= reference.cost(arrays).largest


def _candidates(arrays: Sequence[Any], stored: Collection[int]) -> Iterator[tuple[int, tuple[int | None, ...]]]:
    """Each axis of the largest argument: shared with all that have the same one, or with the integers among them."""
    arguments = [i for i in range(len(arrays)) if i not in stored]
    for first in dict.fromkeys([0, max(arguments, key=lambda i: arrays[i].size)] if arguments else []):
        for axis, count in enumerate(arrays[first].shape):
            alike = [i for i in arguments if arrays[i].shape[axis : axis + 1] == (count,)]
            some = [i for i in alike if i == first or not is_floating(arrays[i])]
            for chosen in dict.fromkeys(map(tuple, (alike, some)) if count > 1 else ()):
                yield count, tuple(axis if i in chosen else None for i in range(len(arrays)))


def _channels(arrays: Sequence[Any]) -> Iterator[tuple[int, tuple[int | None, ...]]]:
    """Each later axis of the first argument for which vectors have a number each, as those of a batch norm do."""
    for axis, count in enumerate(arrays[0].shape if arrays else ()):
        others = [0 if x.shape == (count,) else None for x in arrays[1:]]
        if axis and count > 1 and 0 in others:
            yield count, (axis, *others)


def _small(x: Any, axis: int | None, rng: np.random.Generator) -> np.ndarray:
    shape = [_ROWS if i == axis else min(n, _SMALL) for i, n in enumerate(x.shape)]
    if is_floating(x):
        return rng.uniform(0.1, 0.9, shape).astype(x.dtype)
    if x.dtype == bool:
        return np.ones(shape, bool)
    return rng.integers(2, size=shape).astype(x.dtype)


def _typical(y: np.ndarray) -> float:
    """An element that cancels keeps the error of the others."""
    if not y.size or not is_floating(y):
        return 0
    sample = y[..., :_PERIOD] if y.ndim else y
    return float(np.nan_to_num(abs(sample).mean(), posinf=0))


def _one_row(x: Any, axis: int | None) -> Like:
    return Like(tuple(1 if i == axis else n for i, n in enumerate(x.shape)), x.dtype)


def _trial_arrays(reference: Reference, arrays: Sequence[Any], rows: Rows, backend: Backend) -> tuple[Any, Backend]:
    """Small ones. A module insists on its other sizes, so it gets a few rows of the full length."""
    rng = np.random.default_rng(0)
    small = reference.spec.arranged(
        "", [_small(x, axis, rng) for x, axis in zip(arrays, rows.arguments, strict=True)], rng
    )
    try:
        reference.outputs(small)
    except UsageError:
        if reference.is_traced or not all(map(is_array, arrays)):
            raise
        own = zip(arrays, rows.arguments, strict=True)
        return [x if axis is None else _full_rows(x, axis, rng, _ROWS) for x, axis in own], backend
    return small, HOST


def _full_rows(x: Any, axis: int, rng: np.random.Generator, count: int) -> Any:
    shape = tuple(count if i == axis else n for i, n in enumerate(x.shape))
    numbers = rng.uniform(0.1, 0.9, _PERIOD) if is_floating(x) else rng.integers(2, size=_PERIOD) | (x.dtype == bool)
    return np.resize(numbers.astype(x.dtype), shape)


def _tried(reference: Reference, arrays: Sequence[Any], rows: Rows, backend: Backend) -> Rows | None:
    small, backend = _trial_arrays(reference, arrays, rows, backend)

    def part(start: int, stop: int) -> tuple[Any, ...]:
        return tuple(backend.put(cut(x, axis, start, stop)) for x, axis in zip(small, rows.arguments, strict=True))

    parts = part(0, _FIRST_PART), part(_FIRST_PART, _ROWS)
    wholes, *truths = (
        backend.fetch(Expected(reference, Case(GIVEN, own), backend=backend).truth) for own in (part(0, _ROWS), *parts)
    )
    axes = tuple(_changing_axis(a, b) for a, b in zip(*truths, strict=True))
    if any(axis is None and a.shape != whole.shape for axis, a, whole in zip(axes, truths[0], wholes, strict=True)):
        return None
    added = [a + b if axis is None else _joined(a, b, axis) for a, b, axis in zip(*truths, axes, strict=True)]
    has_a_count = any(axis is None and not is_floating(y) for axis, y in zip(axes, wholes, strict=True))
    if not has_a_count and all(map(_is_the_same, added, wholes)):
        return dataclasses.replace(rows, values=axes)
    if any(axis is not None for axis in axes) or not all(map(is_floating, wholes)):
        return None
    first, second = shares_of(reference, parts, rows, backend)
    means = [first * a + second * b for a, b in zip(*truths, strict=True)]
    return dataclasses.replace(rows, values=axes, averaged=True) if all(map(_is_the_same, means, wholes)) else None


def _changing_axis(a: np.ndarray, b: np.ndarray) -> int | None:
    return next((i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n), None)


def _joined(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray | None:
    """None unless the axis has one position for each row, and no other axis changes."""
    fits = a.shape[axis] == _FIRST_PART and a.shape[axis + 1 :] == b.shape[axis + 1 :]
    return np.concatenate([a, b], axis) if fits else None


def _is_the_same(y: np.ndarray | None, whole: np.ndarray) -> bool:
    return y is not None and y.shape == whole.shape and np.allclose(y, whole, _SAME, _SAME * _typical(whole))
