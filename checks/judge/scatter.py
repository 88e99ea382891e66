"""Tells the errors of a wrong formula from those of one that cancels, where both are of the same size.

Cancellation leaves noise of either sign, about as large as the reference's wobble. A wrong formula errs to one side, by
a steady share or by far less than that noise would be.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_ONE_SIDED = 0.95  # the share of errors that have the commoner sign
_STEADY = 0.02  # the typical distance of the relative errors from their median, as a share of that
_QUIET = 1 / 16  # of the wobble. One rounding more or less in the step that cancels is at least a quarter of it.
FEWEST_STEADY, FEWEST_ONE_SIDED = 3, 12  # errors. Noise is so steady, or so long on one side, once in 2,000 times.
_GROSS = 1 / 4  # a relative error. A single smaller one may be the noise of a formula that cancels less.
# The noise of a cancellation is a sawtooth along the argument. Over this ratio of wobbles, it changes its sign.
_SEVERAL_TEETH = 4


class Misses(NamedTuple):
    """Elements that are further off than the problem allows. Equal inputs count once, since they round alike."""

    relative: np.ndarray  # the error over the truth, with its sign
    loudness: np.ndarray  # the error over the reference's wobble
    instability: np.ndarray  # that wobble over the truth
    side: np.ndarray  # the sign of the first argument. A wrong odd term errs one way on each side.
    is_alike: np.ndarray  # the reference's own formula has such an error there, as a wrong one may have by chance


def is_one_sided(relative: np.ndarray) -> bool:
    return bool(max(np.mean(relative > 0), np.mean(relative < 0)) >= _ONE_SIDED)


def _shows_a_formula(misses: Misses, fewest_steady: int) -> bool:
    count = len(misses.relative)
    if count < fewest_steady or np.mean(misses.is_alike) >= 1 / 2 or not is_one_sided(misses.relative):
        return False
    middle = np.median(misses.relative)
    if np.quantile(abs(misses.relative - middle), 0.75) <= _STEADY * abs(middle):
        return True
    return count >= FEWEST_ONE_SIDED and np.median(misses.loudness) < _QUIET


def _parts_of(misses: Misses) -> Iterator[Misses]:
    """A wrong branch may lie beside one that is only noisy. It then has the least stable elements, on some side."""
    order = np.argsort(-misses.instability)
    for chosen in (order, order[misses.side[order] > 0], order[misses.side[order] < 0]):
        while len(chosen) and misses.instability[chosen[0]] > _SEVERAL_TEETH * misses.instability[chosen[-1]]:
            yield Misses(*(x[chosen] for x in misses))
            chosen = chosen[: len(chosen) // 2]


def is_a_wrong_formula(misses: Misses, may_be_few: bool, is_the_only_look: bool) -> bool:
    """With `may_be_few`, a few steady errors count. With `is_the_only_look`, no other case could show more."""
    fewest = FEWEST_STEADY if may_be_few else FEWEST_ONE_SIDED
    if any(_shows_a_formula(part, fewest) for part in (misses, *_parts_of(misses))):
        return True
    # Where the reference has no digit left, a kernel that cancels alike gives zero or a whole step of its noise.
    if not is_the_only_look or not ((misses.instability > 1) & (misses.loudness < _QUIET)).all():
        return False
    if misses.instability.max() > _SEVERAL_TEETH**2 * misses.instability.min() and _shows_a_formula(misses, 2):
        return True
    return is_one_sided(misses.relative) and bool(abs(misses.relative).min() > _GROSS)
