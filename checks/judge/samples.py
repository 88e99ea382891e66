"""Brings a few thousand elements of a large pointwise result to the host, as a case of their own."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Operands
from checks.frameworks.backend import HOST, Backend
from checks.judge import slices
from checks.judge.judgement import Judgement
from checks.judge.marking import mark_all
from checks.judge.summary import Summary
from checks.truth.expected import Expected
from checks.truth.stability import standing_alone

SAMPLE = 2**12  # elements, of each slice
_SCRAMBLE = 2654435761  # times a position, this gives it a rank that has nothing to do with its value


class Sample(NamedTuple):
    actual: Sequence[Any]
    expected: Expected | None  # None if the reference goes by the elements' positions
    positions: np.ndarray  # in the flattened slice
    shape: tuple[int, ...]  # of the slice
    slice_in_the_whole: Callable[[int, Summary], Summary]

    def in_the_whole(self, index: int, summary: Summary) -> Summary:
        """The summary of one of its outputs, with the place that its worst element has in the whole result."""
        place = tuple(map(int, np.unravel_index(self.positions[summary.place], self.shape)))
        return self.slice_in_the_whole(index, dataclasses.replace(summary, place=place))


def _highest(backend: Backend, settings: None, ranks: Any, *groups: Any) -> Any:
    """Whether any element has a rank, and the positions and numbers of the highest of each SAMPLE-th element."""
    xp, count = backend.xp, min(ranks.size, SAMPLE)
    positions = xp.pad(ranks.ravel(), (0, -ranks.size % count)).reshape(-1, count).argmax(0) * count + xp.arange(count)

    def taken(x: Any) -> Any:
        return x if x is None or not x.shape else xp.broadcast_to(x, ranks.shape).ravel()[positions]

    return ranks.any(), positions, [list(map(taken, group)) for group in groups]


def _at_random(backend: Backend, least: float, actual: Sequence[Any], truths: Sequence[Any], *operands: Any) -> Any:
    xp, size = backend.xp, truths[0].size
    is_off = xp.zeros(truths[0].shape, bool)
    for x, truth in zip(actual, truths, strict=True):
        if x is not None:
            is_off |= xp.isfinite(x) & ~(abs(backend.widen(x) - truth) <= least * abs(truth))
    ranks = (xp.arange(size, dtype="uint32") * np.uint32(_SCRAMBLE) | 1).reshape(is_off.shape)
    return _highest(backend, None, xp.where(is_off, ranks, 0), actual, truths, *operands)


def _samples(found: Judgement, take: Callable[[list[Any], Expected], Any]) -> Iterator[Sample]:
    for actual, part, in_the_whole in slices.parts(found.actual, found.expected):
        has_any, *taken = take(list(actual), part)
        if part.backend is HOST or has_any:
            positions, (own, truths, *operands) = part.backend.fetch(taken)
            with HOST.scope():
                expected = standing_alone(part, Operands(*operands), truths)
            yield Sample(own, expected, positions, part.like[0].shape, in_the_whole)


def of_suspects(found: Judgement, least: float) -> Iterator[Sample]:
    """Elements that are off by more than the share `least`. The worst of mere noise would look like a wrong formula."""
    return _samples(found, lambda actual, part: part.backend.run(_at_random, least, actual, part.truth, *part.operands))


def of_the_worst(found: Judgement) -> Iterator[Sample]:
    """Elements that fail."""

    def take(actual: list[Any], part: Expected) -> Any:
        ranks = sum(m.failing * (1 + m.units) for m in mark_all(actual, part))
        return part.backend.run(_highest, None, ranks, actual, part.truth, *part.operands)

    return _samples(found, take)
