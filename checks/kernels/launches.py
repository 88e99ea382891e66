"""Many runs of one small case: for a race, for the masks that it draws, and for facts."""

import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Case
from checks.core.result import Observation
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, Outcome
from checks.judge import chance
from checks.kernels.subject import Subject
from checks.truth.rows import cut, independent_rows

LAUNCHES = 2500  # a race on 1 launch in 500 escapes these less than 1 time in 100
_BURST = 64  # launches between two looks at their results
_BURST_ELEMENTS = 2**26  # a burst is shorter if its results would hold more
_PATIENCE = 2.0  # seconds for the launches of a slow kernel. The coverage says how many there were.
_DRAWN_ELEMENTS, _FEWEST_DRAWN, _MOST_DRAWN = 2**20, 2, 256  # of the masks that are pooled, and of their calls
_ALWAYS_THE_SAME = "It is a pure function, and draws the same mask at each call. Whether calls differ was not checked."


class Launched(NamedTuple):
    oddest: Outcome  # the one that is farthest from the first
    launches: int
    differing: int


def _distances(function: Function, first: Evaluation, others: Sequence[Evaluation]) -> np.ndarray:
    """Of each from the first, relative to each element and to the mean of its array."""
    found = np.zeros(len(others))
    for usual, *each in zip(*([*own.values, *own.derivatives] for own in (first, *others)), strict=True):
        is_alike = np.array([_form(y) == _form(usual) for y in each])
        found[~is_alike] = math.inf
        if usual is not None and math.prod(usual.shape) and is_alike.any():
            xp, rows = function.as_rows([usual, *itertools.compress(each, is_alike)])
            x, y, size = rows[0], rows[1:], xp.nan_to_num(abs(rows[0]), posinf=0)
            apart = xp.nan_to_num(abs(x - y) / (size + size.mean()), nan=math.inf)
            farthest = xp.amax(xp.where((x == y) | xp.isnan(x) & xp.isnan(y), 0, apart), 1)
            found[is_alike] = np.maximum(found[is_alike], farthest.tolist())
    return found


def _form(y: Any) -> Any:
    return None if y is None else (tuple(y.shape), y.dtype)


def launch(subject: Subject, case: Case, quantity: Quantity) -> Launched:
    """Launches follow each other without a wait, as in training. Raises whatever the kernel does."""
    function, given = subject.function, case.operands(quantity)
    given = given._replace(cotangents=function.conjugated(given.cotangents))
    may_write = any(map(function.call.may_write, range(len(given.flat()))))
    overwrites = may_write or function.run(case, quantity).overwritten
    differing, farthest, end = 0, 0.0, time.monotonic() + _PATIENCE
    with function.held():
        operands = given.map(function.put)._replace(arrays=function.laid_out(case.arrays, case.layouts))

        def once() -> Evaluation:
            found = function.evaluate(quantity, operands.map(function.copy) if overwrites else operands)
            return Evaluation(*([y if y is None else function.kept(y) for y in group] for group in found))

        first, count = once(), 1
        oddest = first
        elements = sum(math.prod(y.shape) for y in (*first.values, *first.derivatives) if y is not None)
        longest = min(_BURST, max(_BURST_ELEMENTS // max(elements, 1), 1))
        while count < LAUNCHES and time.monotonic() < end:
            burst = [once() for _ in range(min(longest, count, LAUNCHES - count))]
            count += len(burst)
            if others := function.unlike(first, burst):
                differing += len(others)
                distances = _distances(function, first, others)
                if distances.max() >= farthest:
                    oddest, farthest = others[distances.argmax()], distances.max()
        found = function.fetch(oddest, like=case.arrays)
    return Launched(dataclasses.replace(found, derivatives=function.conjugated(found.derivatives)), count, differing)


def independence(subject: Subject, case: Case) -> list[Observation]:
    """Of the masks that a kernel draws. Every input is 1, so each zero of a result was dropped."""
    (x,), rate = case.arrays, subject.job.suite.spec.drop_rate
    assert rate is not None
    case, masks = dataclasses.replace(case, arrays=(np.ones(x.shape, x.dtype),)), []
    for _ in range(min(max(_DRAWN_ELEMENTS // max(x.size, 1), _FEWEST_DRAWN), _MOST_DRAWN)):
        outcome = subject.run(case, Quantity.VALUE)
        if isinstance(outcome, Observation):
            return [outcome]
        if [y.shape for y in outcome.values] != [x.shape] or not x.size:  # the other cases say so
            return []
        masks.append(outcome.values[0] != 0)
    if not subject.function.keeps_state and all(np.array_equal(masks[0], own) for own in masks):
        return [Observation.unsupported(_ALWAYS_THE_SAME), chance.observe(np.stack(masks[:1]), rate)]
    return [chance.observe(np.stack(masks), rate)]


def is_batch_invariant(subject: Subject, case: Case) -> bool | None:
    """Whether the fewest rows allowed give the same bits alone as among many. None if rows are not independent."""
    job, suite = subject.job, subject.job.suite
    if suite.pinned or job.is_quick:
        return None
    batch = next(suite.cases(["tall"], job.skip), case) if case.name == "alone" else case
    rows = independent_rows(job.truth, batch.arrays, only_first=True)
    if rows is None or None in rows.values:
        return None
    shapes = tuple(x.shape for x in batch.arrays)
    fewest = suite.spec.fewest_along(rows.arguments, shapes)
    if fewest is None:
        return None
    pairs = zip(batch.arrays, rows.arguments, strict=True)
    alone = Case(case.name, tuple(cut(x, axis, 0, fewest) for x, axis in pairs), layouts=batch.layouts)
    together, apart = (subject.run(own, Quantity.VALUE) for own in (batch, alone))
    if isinstance(together, Observation) or isinstance(apart, Observation) or len(together.values) != len(rows.values):
        return None
    if [y.shape for y in together.values] != [tuple(y.shape) for y in job.truth.outputs(batch.arrays)]:
        return None
    first = [cut(y, axis, 0, fewest) for y, axis in zip(together.values, rows.values, strict=True)]
    return subject.function.are_identical(first, apart.values)
