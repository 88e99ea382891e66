"""Running a model on its own arguments, and holding two such runs against each other."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.numbers import direction
from checks.core.case import GIVEN, Case
from checks.core.formats import Format, is_floating
from checks.core.result import Observation, Topic
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.function import Outcome, zeros_for_missing
from checks.frameworks.model import Model
from checks.judge import agreement, assertions, jumps
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference


def topic_of(model: Model) -> Topic:
    first = model.without(set(model.call.names) - set(model.call.names[:1])).given_arrays()
    return Topic(model.name, model.framework, first[0].dtype.name if first else "")


def case_for(arrays: Sequence[np.ndarray], outputs: Sequence[Any], seed: int) -> Case:
    """With random cotangents."""
    rng = np.random.default_rng(seed)
    return Case(GIVEN, tuple(arrays), tuple(direction(rng, y.shape, y.dtype) for y in outputs if is_floating(y)))


def results_of(outcome: Outcome, case: Case, quantity: Quantity) -> list[np.ndarray]:
    return outcome.values if quantity is Quantity.VALUE else zeros_for_missing(outcome.derivatives, case.arrays)


def compare(
    model: Model, case: Case, quantity: Quantity, runs: Mapping[str, Sequence[np.ndarray]], declared: Format | None
) -> Iterator[tuple[int, Observation]]:
    """What the judge says of each output of two labelled runs. The tolerance is that of the model's own steps."""
    (_, first), (label, second) = runs.items()
    if problem := assertions.wrong_shape(second, first):
        yield 0, Observation(Verdict.FAIL, Kind.SHAPE, f"{label}: {problem}")
        return
    if problem := assertions.wrong_dtype(second, [[y.dtype] for y in first]):
        yield 0, Observation(Verdict.FAIL, Kind.DTYPE, f"{label}: {problem}")
    expected = None
    for index, (a, b) in enumerate(zip(first, second, strict=True)):
        if model.are_identical([a], [b]):
            yield index, Observation(Verdict.PASS, elements=a.size)
            continue
        expected = expected or Expected(OwnReference(model), case, quantity, declared).allowing([*first, *second])
        if seen := apart(expected, index, runs):
            yield index, seen


def apart(expected: Expected, index: int, runs: Mapping[str, Sequence[np.ndarray]]) -> Observation | None:
    """What the judge says of one output of two labelled runs."""
    with np.errstate(all="ignore"):
        marked = [mark(results[index], expected, index) for results in runs.values()]
        first, second = sorted(marked, key=lambda one: np.sum(one.failing))  # the excuses look only at the second
        found = agreement.apart(first, second, expected, index)
        jumps.excuse_one(found, index, expected)
    return Judgement.of(expected, [found], index).observation(runs)
