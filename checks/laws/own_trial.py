"""The trial of a model, which has only its user's own arguments. Other items are made from those."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from checks.cases.domains import imposed
from checks.cases.numbers import direction
from checks.core.case import GIVEN, Case
from checks.core.errors import loses_the_device
from checks.core.formats import Format, is_floating, narrow
from checks.frameworks.model import Model
from checks.frameworks.registry import transforms_of
from checks.laws.trial import ITEMS, Trial
from checks.truth.reference import OwnReference
from refops.toolkit import widen

Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# The first under which the function stays defined makes the other items. All keep signs, and stay inside -1 to 1.
_CHANGES: Sequence[Change] = (
    lambda x, rng: x * rng.uniform(0.5, 1, x.shape) if x.any() else rng.uniform(0, 0.5, x.shape),
    lambda x, rng: x * rng.uniform(0.75, 1),  # a matrix stays symmetric, and a sorted array sorted
    lambda x, rng: x * rng.uniform(0.98, 1),
)


def _shuffled(x: np.ndarray, item: int) -> np.ndarray:
    """Labels, indices and masks are as valid in another order. Offsets, which rise, and tables of indices are not."""
    if x.ndim and (x.dtype == bool or (x.ndim == 1 and (x[1:] < x[:-1]).any())):
        return np.roll(x, item, 0)
    return x


def _cases(model: Model, first: Case, change: Change, rng: np.random.Generator) -> Iterator[Case]:
    for item in range(1, ITEMS):
        arrays = []
        for leaf, x in zip(model.call.arrays, first.arrays, strict=True):
            if leaf.domain.fixed or not is_floating(x):
                arrays.append(x if leaf.domain.fixed else _shuffled(x, item))
            else:
                arrays.append(narrow(imposed(np.asarray(change(widen(x), rng)), leaf.domain, x.dtype), x.dtype))
        yield _with_directions(arrays, first.cotangents, rng)


def _with_directions(arrays: Sequence[np.ndarray], outputs: Sequence[np.ndarray], rng: np.random.Generator) -> Case:
    cotangents = [direction(rng, y.shape, y.dtype) for y in outputs if is_floating(y)]
    tangents = [direction(rng, x.shape, x.dtype) if is_floating(x) else None for x in arrays]
    return Case(GIVEN, tuple(arrays), tuple(cotangents), tuple(tangents))


def _is_as_defined(trial: Trial) -> bool:
    """Whether the other items have results of the same shapes as the first, and are finite wherever that is."""

    def results(case: Case) -> list[np.ndarray]:
        values, derivatives = trial.plain(case, trial.quantity)
        return [*values, *derivatives]

    first = results(trial.case)
    try:
        pairs = [pair for case in trial.cases[1:] for pair in zip(first, results(case), strict=True)]
    except Exception as error:
        if loses_the_device(error):
            raise
        return False
    return all(a.shape == b.shape and (np.isfinite(b) | ~np.isfinite(a)).all() for a, b in pairs)


def _with_its_integers(model: Model) -> Model:
    """So that they can be batched too. A function that reads them while it is traced keeps them as settings."""
    other = model.with_integers()
    with contextlib.suppress(Exception):
        other.outputs(other.given_arrays())
        return other
    return model


def trial_of(model: Model, declared: Format | None, seed: int) -> Trial:
    model, rng = _with_its_integers(model), np.random.default_rng(seed)
    arrays, transforms = model.given_arrays(), transforms_of(model)
    assert transforms
    first = _with_directions(arrays, model.outputs(arrays), rng)
    moved = [i for i, x in enumerate(arrays) if is_floating(x)]
    own = [i for i in moved if model.wants_gradient(model.call.arrays[i].value)]

    def with_others(cases: Sequence[Case]) -> Trial:
        return Trial(transforms, [first, *cases], moved, own, OwnReference(model), declared)

    trials = (with_others(list(_cases(model, first, change, rng))) for change in _CHANGES)
    same = (_with_directions(arrays, first.cotangents, rng) for _ in range(1, ITEMS))
    return next(filter(_is_as_defined, trials), None) or with_others(list(same))
