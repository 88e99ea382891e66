"""Eight draws can miss a jump, such as two sharp scores changing places. What it moves is not judged."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.judge import rules
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark, Marked
from checks.truth.expected import Expected, wobble_of
from checks.truth.noise import DRAWS

_ABRUPT = 2  # an element is near a jump if stronger draws move it this many times more than in proportion
_BESIDE_A_JUMP = 1 / 2  # of the tolerance. All of it would widen that of every element by its curvature.
# Among thousands of jumps, a few slip through any eight draws. Of those, about one in a hundred slips through the next.
_MOST_ROUNDS = 4
_ALONE = 8  # a draw has jumped by itself if it moves an element this many times more than any other does


def _suspects(marked: Sequence[Marked], expected: Expected, floating: bool = True) -> dict[int, Marked]:
    """The outputs, by position, that a jump could have put off."""
    if expected.elementwise and floating:
        return {}
    alike = {i: m for i, m in enumerate(marked) if is_floating(m.actual) == floating}
    return {i: m for i, m in alike.items() if _may_jump(expected, i) and _is_off(m).any()}


def all_noise(marked: Sequence[Marked], expected: Expected) -> None:
    for index, m in _suspects(marked, expected).items():
        if _is_all_noise(expected, index):
            is_within = abs(m.actual - expected.truth[index]) <= expected.wobble[index].max()
            m.remark(is_within & ~m.having(Mark.NOT_HELD), Mark.SWAMPED)


def without_noise(found: Judgement) -> Judgement:
    noisy = [i for i in found.inaccurate_outputs if found.only_a_pattern and _is_all_noise(found.expected, i)]
    summaries = [dataclasses.replace(own, sums=None) if i in noisy else own for i, own in enumerate(found.summaries)]
    return dataclasses.replace(found, summaries=summaries) if noisy else found


def unseen(marked: Sequence[Marked], expected: Expected) -> None:
    for index, m in _suspects(marked, expected).items():
        _excuse_unseen(m, expected, index)


def near(marked: Sequence[Marked], expected: Expected) -> None:
    if expected.is_assembled:
        return
    suspects = _suspects(marked, expected)
    before = _count_off(suspects)
    for seed in range(_MOST_ROUNDS if suspects else 0):
        _excuse_near(suspects, expected, seed)
        if not 0 < _count_off(suspects) < before / 2:
            break
    if expected.computation.rules.either_way:
        _excuse_integers(_suspects(marked, expected, floating=False), expected)


def excuse_one(m: Marked, index: int, expected: Expected) -> None:
    """The three above, for one output by itself."""
    passed = Marked(np.zeros(0), np.zeros(0, "int8"), 0, 0)
    for excuse in (all_noise, unseen, near):
        excuse([*[passed] * index, m], expected)


def _excuse_integers(suspects: Mapping[int, Marked], expected: Expected) -> None:
    """Such as the experts that a router picks for thousands of tokens. What stronger draws change is not judged."""
    gain = expected.precision.limit + 1
    for seed in range(_MOST_ROUNDS):
        if not _count_off(suspects):
            return
        forth, back = expected.draw(gain, seed), expected.draw(-gain, seed)
        for index, m in suspects.items():
            is_near = rules.is_within_reach(expected.tolerances[index], m.actual, expected.truth[index])
            m.remark(_is_off(m) & is_near & (wobble_of(forth[index]) + wobble_of(back[index]) > 0), Mark.SWAMPED)


def _may_jump(expected: Expected, index: int) -> bool:
    """In a half type, stronger draws would carry every quantised number over a tie."""
    tolerance = expected.tolerances[index]
    return not tolerance.exact and not (tolerance.is_quantised and expected.precision.is_half)


def _count_off(marked: Mapping[int, Marked]) -> int:
    return sum(int(_is_off(m).sum()) for m in marked.values())


def _is_off(m: Marked) -> Any:
    """A jump that is very near looks like a kink to the test of subgradients."""
    return m.having(Mark.INACCURATE) | m.having(Mark.INVALID_SUBGRADIENT)


def _norm(x: Any) -> float:
    """Without BLAS, whose threads would spin."""
    return float((abs(x) ** 2).sum()) ** 0.5


def _is_all_noise(expected: Expected, index: int) -> bool:
    """Of a derivative: no element of the value can be judged, and most draws are hardly better than all zeros."""
    if expected.quantity is Quantity.VALUE or expected.is_assembled:
        return False
    value, misses = expected.value, [_norm(expected.departures[index][draw]) for draw in range(DRAWS)]
    if not np.median(misses) > _norm(expected.truth[index]) / 2:
        return False
    return all(value.units(i).swamped.all() for i, y in enumerate(value.like) if is_floating(y))


def _excuse_unseen(m: Marked, expected: Expected, index: int) -> None:
    """A kernel may miss by as much, in the sum of squares, as a draw misses what the other draws allow.

    The second worst draw is taken, so that a single jump lends nothing to the rest of the array.
    """
    xp, truth, wobble = expected.backend.xp, expected.truth[index], expected.wobble[index]
    moves = [abs(expected.departures[index][draw]) for draw in range(DRAWS)]
    is_alone = sum(_ALONE * move > wobble for move in moves) == 1
    is_alone &= xp.isfinite(wobble) & (wobble > _ALONE * expected.tolerances[index].rounding(xp, truth))
    misses = sorted(float(xp.where(is_alone & (move == wobble), wobble**2, 0).sum()) for move in moves)
    if xp.where(_is_off(m), abs(m.actual - truth) ** 2, 0).sum() < misses[-2]:
        m.remark(_is_off(m), Mark.SWAMPED)


def _excuse_near(suspects: Mapping[int, Marked], expected: Expected, seed: int) -> None:
    """Stronger draws, both ways, find a jump that is near."""
    xp, gain = expected.backend.xp, expected.precision.limit + 1
    forth, back = expected.draw(gain, seed), expected.draw(-gain, seed)
    for index, m in suspects.items():
        error = abs(m.actual - expected.truth[index])
        # A smooth move cancels between the two ways. What is left is a jump, even one that is small beside that move.
        jump = wobble_of(forth[index] + back[index])
        is_near = xp.isfinite(jump) & (error <= jump + _BESIDE_A_JUMP * m.allowed)
        for reach in map(wobble_of, (forth[index], back[index])):
            is_abrupt = ~(reach <= _ABRUPT * gain * expected.units(index).tight)
            is_near |= is_abrupt & xp.isfinite(reach) & (error <= _ABRUPT * reach)
        m.remark(_is_off(m) & is_near, Mark.SWAMPED)
