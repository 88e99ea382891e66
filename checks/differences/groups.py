"""Many arrays are moved at once. Only a group that is not clearly right is halved, down to single arrays.

A comparison for each array would take a time that grows with the square of their number.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from checks.differences.search import NEGLIGIBLE, SMALL_SHARE, Search, Trial
from checks.differences.slopes import Vector

FEW_ARRAYS = 8  # up to so many are each compared by itself
_RESOLUTION = 1e-4  # of its smallest slope: a group whose estimate is less certain than this is not clearly right


class Groups:
    def __init__(self, search: Search, spans: Sequence[range], gradient: Vector, rtol: float) -> None:
        self._search, self._spans, self._rtol = search, spans, rtol
        terms = gradient * search.line
        self._sizes = {span: float(np.linalg.norm(terms[span.start : span.stop])) for span in spans}
        self.largest = max(self._sizes.values())

    def doubtful(self) -> Iterator[range]:
        """The last come first: a wrong rule spoils the gradients of all the layers before it."""
        return self._doubtful(self._spans, is_known=False)

    def _doubtful(self, spans: Sequence[range], is_known: bool) -> Iterator[range]:
        """`is_known` says that something in them is doubtful."""
        if len(spans) == 1:
            yield from spans
        elif is_known or not self._is_right(spans):
            middle, is_in_the_later = len(spans) // 2, False
            for span in self._doubtful(spans[middle:], is_known=False):
                is_in_the_later = True
                yield span
            yield from self._doubtful(spans[:middle], is_known=not is_in_the_later)

    def _is_right(self, spans: Sequence[range]) -> bool:
        """Steep arrays move less, so that they do not drown the others."""
        smallest = max(min(self._sizes[span] for span in spans), SMALL_SHARE * self.largest)
        line, allowed = np.zeros(len(self._search.line)), np.inf
        for span in spans:
            size, own = self._sizes[span], slice(span.start, span.stop)
            weight = smallest / size if size > smallest else 1
            line[own] = weight * self._search.line[own]
            allowed = min(allowed, weight * self._rtol * max(size / np.sqrt(len(span)), NEGLIGIBLE * self.largest))
        claimed, size = self._search.claim(line)
        joint = Trial(range(len(line)), claimed, self._search.estimate(line), size)
        error, kink = joint.estimate.error, joint.estimate.kink
        return max(error, kink) <= _RESOLUTION * smallest and joint.gap <= error + allowed
