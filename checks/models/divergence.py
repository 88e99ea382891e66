"""The step at which a layer goes wrong: the candidate's first whose result has no counterpart in the reference.

The two need not consist of the same steps. So each result is known by a sample of its numbers, and not by its place.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import Observer, Tagged
from checks.models.closeness import both_mask
from checks.models.operands import MOST_OPERANDS, sketch
from checks.program.origin import Origin, origin_of
from checks.program.step import Frame, Step, Tag
from checks.truth.stored import sample_of
from refops.toolkit import widen

_SAMPLE = 2**14  # elements of a result that are kept


@dataclasses.dataclass(frozen=True)
class Made:
    """One result of a step, or an array that a step has read."""

    size: int
    sample: np.ndarray
    norm: float  # of all its finite numbers, other than masks
    nans: int = 0
    overflows: int = 0  # +inf, since -inf may be a mask
    origin: Origin | None = None
    is_given_nan: bool = False
    # Or adds up the gradients of an array that is used twice, which may be done on either side of a port.
    only_arranges: bool = True

    def is_like(self, other: "Made", tolerance: float) -> bool:
        if (self.size, self.nans, self.overflows) != (other.size, other.nans, other.overflows):
            return False
        if abs(self.norm - other.norm) > tolerance * other.norm:
            return False
        pairs = [(self.sample, other.sample)]
        if self.size <= _SAMPLE:  # it is all there, and may be laid out otherwise
            pairs.append((np.sort(self.sample), np.sort(other.sample)))
        return any(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) for a, b in pairs)


class Steps(Observer):
    """Keeps what is made by the steps that `is_wanted`."""

    def __init__(self, numbers: Numbers, is_wanted: Callable[[Step], bool], definition: Frame) -> None:
        self._numbers, self._is_wanted, self._definition = numbers, is_wanted, definition
        self.made: list[Made] = []

    def summary(self, y: Any) -> Made:
        numbers, xp = self._numbers, self._numbers.xp
        flat, squares = y.reshape(-1), 0.0
        for first in range(0, len(flat), numbers.at_once(y)):
            part = numbers.wide(flat[first : first + numbers.at_once(y)])
            squares += float((abs(xp.where(xp.isfinite(part) & ~both_mask(xp, part, part), part, 0)) ** 2).sum())
        sample = widen(numbers.on_the_host(sample_of(flat, _SAMPLE))) * 1.0
        sample = np.where(np.isfinite(sample) & ~both_mask(np, sample, sample), sample, 0)
        if numbers.is_finite(y):
            return Made(len(flat), sample, math.sqrt(squares))
        overflows = numbers.count(numbers.not_finite(y) & (y.real > 0))
        return Made(len(flat), sample, math.sqrt(squares), numbers.count(numbers.is_nan(y)), overflows)

    def step(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Any]:
        if not self._is_wanted(step):
            return [None] * len(outputs)
        seen = [x for x in inputs if Tag.UNSEEN not in step.tags and math.prod(x.array.shape)]
        self.made += [self.summary(x.array) for x in seen if x.tag is None]
        is_given_nan = any(is_floating(x.array) and self._numbers.is_nan(x.array).any() for x in inputs)
        origin = origin_of(step, "", self._definition, [sketch(self._numbers, x.array) for x in seen[:MOST_OPERANDS]])
        for y in outputs:
            if math.prod(y.shape):
                arranges = bool(step.tags & {Tag.ARRANGES, Tag.JOINS_GRADIENTS})
                self.made.append(
                    dataclasses.replace(
                        self.summary(y), origin=origin, is_given_nan=is_given_nan, only_arranges=arranges
                    )
                )
        return [0] * len(outputs)


def first_without_counterpart(ours: Sequence[Made], theirs: Sequence[Made], tolerance: float, size: int) -> Made | None:
    """If none stands out, it is the last of the wrong array's `size`."""
    by_size: dict[int, list[Made]] = {}
    for other in theirs:
        by_size.setdefault(other.size, []).append(other)
    alone = [
        one for one in ours if one.origin and not any(one.is_like(x, tolerance) for x in by_size.get(one.size, ()))
    ]
    telling = [one for one in alone if not one.only_arranges and (one.size > 1 or size == 1)]
    last = [one for one in reversed(ours) if not one.only_arranges and one.size == size]
    return next(iter(telling or alone or last), None)
