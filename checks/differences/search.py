"""Compares a claimed derivative with an estimate along a direction, and halves the direction down to the culprit."""

import dataclasses
from collections.abc import Callable

import numpy as np

from checks.differences.slopes import Slope, Vector

Claim = Callable[[Vector], tuple[float, float]]  # a direction's slope by the rule, and the size of its terms
NEGLIGIBLE = 1e-3  # of the tolerance of the largest argument's slope: a smaller gap is not looked into
SMALL_SHARE = 0.01  # an argument with less than this share of the largest slope need be resolved only to that
_FAINTEST = 1 / 30  # of the tolerance of a typical element: a smaller gap is not followed


def along(gradient: Vector, line: Vector) -> tuple[float, float]:
    """A gradient's claim."""
    return float(gradient @ line), float(np.linalg.norm(gradient * line))


def only(line: Vector, span: range) -> Vector:
    """Zero outside the span."""
    direction = np.zeros(len(line))
    direction[span.start : span.stop] = line[span.start : span.stop]
    return direction


@dataclasses.dataclass(frozen=True)
class Trial:
    """Along the direction that is `line` on the elements `span` and zero elsewhere."""

    span: range
    claimed: float
    estimate: Slope
    size: float  # of the claim's terms, added in quadrature

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.estimate.value)

    @property
    def magnitude(self) -> float:
        return max(self.size, abs(self.estimate.value) if np.isfinite(self.estimate.error) else 0)

    def is_smooth(self, rtol: float) -> bool:
        allowed = rtol * self.size / np.sqrt(len(self.span)) + self.estimate.error
        return not (np.isinf(self.estimate.error) or self.estimate.kink > allowed)

    def exceeds(self, rtol: float, floor: float = 0.0) -> bool:
        return self.gap > self.estimate.error + rtol * max(self.size, abs(self.estimate.value)) + floor


@dataclasses.dataclass(frozen=True)
class Search:
    claim: Claim
    estimate: Callable[[Vector], Slope]
    line: Vector

    def compare(self, span: range) -> Trial:
        direction = only(self.line, span)
        claimed, size = self.claim(direction)
        return Trial(span, claimed, self.estimate(direction), size)

    def culprit(self, whole: Trial, rtol: float) -> Trial | None:
        """The smallest span that is clearly wrong, if there is one."""
        # One wrong element is small beside the whole, so the search starts on a far smaller gap than can convict.
        floor = _FAINTEST * rtol * max(whole.size, abs(whole.estimate.value)) / np.sqrt(len(whole.span))
        found, current = None, whole
        while current.exceeds(rtol / np.sqrt(len(current.span)), floor):
            found = current if current.exceeds(rtol, floor) else found
            if len(current.span) == 1:
                break
            middle = len(current.span) // 2
            halves = self.compare(current.span[:middle]), self.compare(current.span[middle:])
            current = max(halves, key=lambda half: half.gap - half.estimate.error)
        return found
