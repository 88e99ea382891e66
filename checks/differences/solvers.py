"""Tells a solver's tolerance from a wrong rule.

A solver stops near its answer. Its values are then off by its tolerance, but their slope may be off by far more, while
its rule gives the slope of the exact answer. Over a long step the error in the values stays as small as it was, so the
gap to the rule shrinks. That of a wrong rule does not.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from checks.differences.point import Point, joined, split
from checks.differences.search import Trial
from checks.differences.slopes import Vector

BEYOND_THE_TOLERANCE = 16  # a solver bounds its last step, and may be so many steps away from its answer
TOLERANCE = "tolerance"  # the symptom of a gap that has shrunk
_LONG_STEPS = (1 / 8, 1 / 4, 1 / 2)  # to either side, as shares of the arguments' size
_NODES = 8  # of the quadrature that adds the rule's slopes up along a step
_SHRUNK = 1 / 2  # of the gap over short steps


class LongStep(NamedTuple):
    """What the longest step on which the function is defined shows of a gap. Gaps are relative."""

    short_gap: float
    long_gap: float
    value_error: float  # an error of this share in the values would explain the long gap
    is_flat: bool  # by the rule, as an answer is along the first guess

    @property
    def has_shrunk(self) -> bool:
        return self.long_gap <= _SHRUNK * self.short_gap

    def is_explained_by(self, tolerance: float, may_be_a_solver: bool) -> bool:
        """A gap that has not shrunk may still be that of a fixed number of iterations, if it is small."""
        is_small = self.short_gap <= math.sqrt(tolerance)
        is_first_guess = self.is_flat and may_be_a_solver
        return self.value_error <= BEYOND_THE_TOLERANCE * tolerance and (self.has_shrunk or is_small or is_first_guess)

    @property
    def advice(self) -> str:
        return (
            f"a solver's tolerance. The gap shrinks from {self.short_gap:.2g} of the slope to {self.long_gap:.2g} "
            f"over a long step, as an error of {self.value_error:.1g} in the values would explain. If the function is "
            "only that accurate on purpose, pass its tolerance as `precision=`."
        )


def _over(point: Point, line: Vector, step: float, slope_at: Callable[[Vector], float]) -> tuple[float, float, float]:
    """The rise of the values, that which the rule claims, and the size of the outputs that move."""
    ahead, behind = (joined(point.map.values(split(point.x + s * line, point.arrays))) for s in (step, -step))
    moved = (ahead != behind) & (point.cotangent != 0)
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    claimed = step * float(weights @ [slope_at(point.x + step * node * line) for node in nodes])
    size = np.linalg.norm(point.cotangent[moved] * np.maximum(abs(ahead), abs(behind))[moved])
    return float(point.cotangent[moved] @ (ahead - behind)[moved]), claimed, float(size)


def long_step(point: Point, found: Trial, line: Vector, slope_at: Callable[[Vector], float]) -> LongStep | None:
    """`slope_at` gives the rule's slope along the line at any point. None if no long step stays in the domain."""
    short_gap = found.gap / max(abs(found.claimed), abs(found.estimate.value))
    for step in reversed(_LONG_STEPS):
        with contextlib.suppress(Exception):  # a solver raises where it does not converge
            rise, claimed, size = _over(point, line, step, slope_at)
            if np.isfinite([rise, claimed, size]).all() and size:
                gap = abs(rise - claimed)
                return LongStep(short_gap, gap / max(abs(rise), abs(claimed)), gap / size, not claimed)
    return None
