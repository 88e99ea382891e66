"""The search itself: first all over the range, and then ever closer to the worst inputs and to each threshold."""

import collections
from typing import NamedTuple

import numpy as np

from checks.core.errors import TooLarge
from checks.searches import errors, proposals
from checks.searches.errors import Errors
from checks.searches.space import between
from checks.searches.subject import MOST_WORK, Subject

_WORK = 2**21  # operations on balls for the first inputs, which take a few seconds
_MOST_FIRST, _FEWEST_FIRST = 2**12, 2**6  # inputs
_MOST_IF_SLOW = 2**10  # of them, if the function or mpmath has to be called for each
_FOR_A_TRIAL = 2**5
_TINY, _ONE_TINY_IN = 2.0**-128, 16
_NARROWING = 16  # each round looks so many times closer
_FIRST_REACH = 4.0  # powers of two
_FOLLOWED = 64  # of the first inputs, one in so many is the number of places that each round looks at
_OF_ONE_KIND = 4  # borders between the same two ways, as the zeros of a sine are


def search(subject: Subject, rng: np.random.Generator) -> Errors:
    space = subject.space
    work = space.example.size if space.example.size > _WORK // _FEWEST_FIRST else _work_of_one(subject, rng)
    count = min(_WORK // work, _MOST_IF_SLOW if subject.is_slow else _MOST_FIRST)
    if count < _FEWEST_FIRST and not space.is_of_numbers:
        raise TooLarge(
            f"One call takes about {work:,} operations, and `digits` has to make hundreds of calls in exact "
            f"arithmetic. Give it smaller examples, of at most {_WORK // _FEWEST_FIRST:,} operations."
        )
    count = max(count, _FEWEST_FIRST)
    places = max(count // _FOLLOWED // 4, 2)
    most_explained = max(count // 8 // min(space.example.size, 4), _FEWEST_FIRST)  # each costs two runs for each number
    lines, others = proposals.first_inputs(space, rng, count)
    if subject.uses_mpmath:
        *lines, others = map(_with_few_tiny, [*lines, others])
    found = errors.measure(subject, np.concatenate([*lines, others]), rng, most_explained)
    borders = _first_borders(subject, lines, found, 2 * places)
    reach, finest = _FIRST_REACH, min(variable.format.eps for variable in space.variables)
    while reach > finest and subject.work < MOST_WORK:
        if reach < _FIRST_REACH and found.has_lost_all.any():  # no input can be worse
            break
        lines = [space.fitted(between(a, b, np.linspace(0, 1, _NARROWING + 1)[:, None])) for (a, b), _ in borders]
        nearby = proposals.near(space, rng, _worst(subject, found, places), reach, _NARROWING)
        new = errors.measure(subject, np.concatenate([*lines, nearby]), rng, most_explained // 4)
        borders = [border for own in _borders_of_each(subject, lines, new) for border in own[:2]][: 2 * places]
        found, reach = errors.joined([found, new]), reach / _NARROWING
    return found


def _with_few_tiny(rows: np.ndarray) -> np.ndarray:
    """mpmath needs thousands of bits for a tiny number, and may then take a second."""
    is_tiny = ((rows != 0) & (abs(rows) < _TINY)).any(1)
    return rows[~is_tiny | (is_tiny.cumsum() % _ONE_TINY_IN == 1)]


def _work_of_one(subject: Subject, rng: np.random.Generator) -> int:
    """Of an input on average. A loop may take far more turns elsewhere than for the example."""
    lines, others = proposals.first_inputs(subject.space, rng, _FOR_A_TRIAL)
    rows = np.concatenate([*lines, others]) if subject.space.is_of_numbers else subject.space.example
    return max(subject.ways(rows).work, subject.space.example.size)


def _worst(subject: Subject, found: Errors, count: int) -> np.ndarray:
    """The rows with the largest errors, and those with the least explained ones. No two lie in one power of two."""
    sizes = np.stack([np.frexp(abs(own).max(1))[1] * np.sign(own[:, 0]) for own in subject.space.split(found.rows)], 1)
    chosen: list[int] = []
    for scores in (np.nan_to_num(found.ulp, nan=-1), found.unexplained):
        order = np.argsort(-scores, kind="stable")[: count * _FOLLOWED * 4]
        firsts = np.sort(np.unique(sizes[order], axis=0, return_index=True)[1])
        chosen += order[firsts[: max(count // 2, 1)]].tolist()
    return found.rows[chosen]


Kind = tuple[int, ...]


class Border(NamedTuple):
    """Two neighbouring inputs of different kinds."""

    ends: np.ndarray
    kinds: frozenset[Kind]


def _kinds(subject: Subject, lines: list[np.ndarray], found: Errors) -> list[list[Kind]]:
    """For each input of each line: its way, the sign of its truth, and whether its result is zero, finite or neither.

    `found` begins with the lines' inputs.
    """
    if not lines:
        return []
    rows = np.concatenate(lines)
    truth, actual = found.truth[: len(rows)], found.actual[: len(rows)]
    signs = np.nan_to_num(np.sign(truth.real), nan=2).astype(int) * subject.space.is_of_numbers
    marks = subject.ways(rows).hashes, signs, actual == 0, np.isfinite(actual)
    kinds = iter(zip(*(own.tolist() for own in marks), strict=True))
    return [[next(kinds) for _ in line] for line in lines]


def _borders_of_each(subject: Subject, lines: list[np.ndarray], found: Errors) -> list[list[Border]]:
    return [
        [Border(line[i : i + 2], frozenset(own[i : i + 2])) for i in range(len(line) - 1) if own[i] != own[i + 1]]
        for line, own in zip(lines, _kinds(subject, lines, found), strict=True)
    ]


def _first_borders(subject: Subject, lines: list[np.ndarray], found: Errors, count: int) -> list[Border]:
    """Those at the least odd inputs, and only a few between any two kinds. Each pair of kinds gets its turn."""
    borders = [border for own in _borders_of_each(subject, lines, found) for border in own]
    if not borders:
        return []
    oddness = subject.space.oddness(np.stack([border.ends[0] for border in borders]))
    seen: collections.Counter[frozenset[Kind]] = collections.Counter()
    ranked = []
    for border in (borders[i] for i in np.argsort(oddness, kind="stable")):
        seen[border.kinds] += 1
        if seen[border.kinds] <= _OF_ONE_KIND:
            ranked.append((seen[border.kinds], border))
    return [border for _, border in sorted(ranked, key=lambda one: one[0])[:count]]
