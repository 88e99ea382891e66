"""Finds an axis along which a reference treats its rows independently, by trying it on a few small ones."""

import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.frameworks.backend import HOST, Backend
from checks.truth.expected import Expected
from checks.truth.reference import Reference
from refops.toolkit import is_array

_SMALL = 8  # the length of the other axes in the trial
_ROWS, _FIRST_PART = 5, 2  # the trial has so many rows, and is done again in two unequal parts
_PERIOD = 4099  # of the numbers in a trial with long rows: a prime, so that the rows differ
_KNOWN: Any = weakref.WeakKeyDictionary()  # for each reference that is slow to try, by the form of its arguments
_SAME = 1e-9  # float64 sums in another order agree far more closely


@dataclasses.dataclass(frozen=True)
class Rows:
    """The axis of the rows in each argument and in each value. A value without one is their sum, or their mean."""

    count: int
    arguments: tuple[int | None, ...]
    values: tuple[int | None, ...]
    averaged: bool = False


def cut(x: Any, axis: int | None, start: int, stop: int) -> Any:
    return x if axis is None else x[(slice(None),) * axis + (slice(start, stop),)]


def kept_rows(reference: Reference, arrays: Sequence[Any], rows: Rows) -> np.ndarray:
    """Those that a mean counts. A row is left out if it has the label that is ignored, or else a negative one."""
    kept, ignored = np.ones(rows.count, bool), reference.spec.ignored_label
    for x, axis in zip(arrays, rows.arguments, strict=True):
        if axis is not None and x.ndim == 1 and x.dtype.kind == "i":
            kept &= np.asarray(x) >= 0 if ignored is None else np.asarray(x) != ignored
    return kept


def independent_rows(
    reference: Reference, arrays: Sequence[Any], only_first: bool = False, backend: Backend = HOST
) -> Rows | None:
    """Of the axes that it has, the longest. `only_first` asks about the first axis of the first argument."""
    if reference.survey(arrays).reads_values:
        return None
    known = _KNOWN.setdefault(reference, {})
    key = Operands(arrays).signature(), only_first, all(map(is_array, arrays))
    if reference.is_traced or key not in known:
        known[key] = _first_found(reference, arrays, only_first, backend)
    return known[key]


def _first_found(reference: Reference, arrays: Sequence[Any], only_first: bool, backend: Backend) -> Rows | None:
    stored = {slot.position for slot in reference.call.slots} if reference.call else set()
    longest_first = sorted(_candidates(arrays, stored), key=lambda candidate: -candidate[0])
    for count, axes in [*longest_first, *_channels(arrays)]:
        if only_first and axes[0] != 0:
            continue
        with contextlib.suppress(UsageError):  # the reference refuses these shapes
            is_worth_a_trial = only_first or reference.is_traced or _saves_memory(reference, arrays, axes)
            if is_worth_a_trial and (rows := _tried(reference, arrays, Rows(count, axes, ()), backend)):
                return rows
    return None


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
    labels = rng.integers(2, size=shape)
    if x.ndim == 1 and hasattr(x, "__array__") and (lowest := np.asarray(x).min(initial=0)) < 0:
        labels[0] = lowest
    return labels.astype(x.dtype)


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
        return [x if axis is None else _full_rows(x, axis, rng, backend) for x, axis in own], backend
    return small, HOST


def _full_rows(x: Any, axis: int, rng: np.random.Generator, backend: Backend) -> Any:
    shape = tuple(_ROWS if i == axis else n for i, n in enumerate(x.shape))
    numbers = rng.uniform(0.1, 0.9, _PERIOD) if is_floating(x) else rng.integers(2, size=_PERIOD)
    return np.resize(numbers.astype(x.dtype), shape)


def _tried(reference: Reference, arrays: Sequence[Any], rows: Rows, backend: Backend) -> Rows | None:
    small, backend = _trial_arrays(reference, arrays, rows, backend)

    def truth(start: int, stop: int) -> list[np.ndarray]:
        part = tuple(backend.put(cut(x, axis, start, stop)) for x, axis in zip(small, rows.arguments, strict=True))
        return backend.fetch(Expected(reference, Case(GIVEN, part), backend=backend).truth)

    kept = kept_rows(reference, small, dataclasses.replace(rows, count=_ROWS))
    share = kept[:_FIRST_PART].sum() / max(kept.sum(), 1)
    axes, is_mean = [], []
    for whole, a, b in zip(truth(0, _ROWS), truth(0, _FIRST_PART), truth(_FIRST_PART, _ROWS), strict=True):
        changing = [i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]
        axes.append(changing[0] if changing else None)
        if len(changing) == 1 and a.shape[changing[0]] == _FIRST_PART:
            joined = [np.concatenate([a, b], changing[0])]
        elif not changing and is_floating(whole):
            joined = [a + b, share * a + (1 - share) * b]
        else:
            return None
        fits = [y.shape == whole.shape and np.allclose(y, whole, _SAME, _SAME * _typical(whole)) for y in joined]
        if not any(fits):
            return None
        is_mean.append(not fits[0])
    if any(is_mean) != all(is_mean):
        return None
    return dataclasses.replace(rows, values=tuple(axes), averaged=all(is_mean))
