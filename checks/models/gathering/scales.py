"""The factors by which the gradients inside the candidate's pieces are larger than the reference's.

They are no fault if they are taken out before the parameters. DDP divides by the number of ranks, and a loop of
accumulation may take the gradient of each piece's own loss, and weigh those afterwards.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import Format
from checks.frameworks.numbers import Numbers
from checks.models.gathering.options import Option, sums_by_token

_ROUNDINGS, _LEAST_MISS = 2, 1e-4  # A multiple is off by less than so many roundings, or by less than this.
_NOISE_OF_A_FIT = 1 / 8  # of that


class Scales(NamedTuple):
    factors: Sequence[float] = (1,)  # for each piece, or one for all
    explain_all: bool = False  # of the difference in the array at which they were measured

    def for_pieces(self, count: int) -> Sequence[float] | None:
        """None if these are other pieces."""
        if len(self.factors) == 1:
            return [self.factors[0]] * count
        return self.factors if len(self.factors) == count else None


def scales_of(option: Option, own: Any, numbers: Numbers) -> Scales:
    """From the first gradient of the backward pass."""
    split, calls, _ = option.layout.pieces
    by_token, pieces = sums_by_token(option, own, numbers)
    sums, eps = by_token.grouped(pieces, len(split.groups) * len(calls)), Format.of(option.array.dtype).eps
    slopes, limit = sums.slope, max(_LEAST_MISS, _ROUNDINGS * eps)
    if not (slopes > 0).all():
        return Scales()
    explain_all, mean = bool((sums.rest <= limit).all()), float(slopes.mean())
    if np.ptp(slopes) > _NOISE_OF_A_FIT * limit * mean:
        return Scales(slopes.tolist(), explain_all)
    is_a_count = abs(round(mean) - mean) <= limit * mean
    return Scales((round(mean) if is_a_count else mean,), explain_all)


def is_nearer(distances: Mapping[Any, float], others: Mapping[Any, float]) -> bool:
    """In most of the arrays in which the two differ, since a fault may have moved some."""
    return sum(np.sign(others[key] - distances[key]) for key in distances.keys() & others.keys()) > 0
