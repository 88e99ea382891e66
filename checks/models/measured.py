"""An array that is to be judged, and what is then known of it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from checks.core.formats import Format, Precision
from checks.core.result import Observation
from checks.core.words import Verdict
from checks.models.closeness import Closeness
from checks.program.program import Program
from checks.program.step import StepKind


class Suspect(NamedTuple):
    actual: Any
    own: Any = None  # what the reference itself computed
    is_value: bool = True
    place: Any = ...  # an index, if it stands for only a part of the program's array

    def must_be_exact(self, program: Program) -> bool:
        """Whether nothing on the way to it rounds."""
        only_moves = not any(kind.computes or kind is StepKind.CAST for kind in program.kinds)
        is_alike = self.own is not None and self.own.dtype == self.actual.dtype and len(program.formats) < 2
        return self.is_value and only_moves and is_alike


@dataclasses.dataclass(frozen=True)
class Measured:
    """The errors are relative, in the norm."""

    seen: Observation
    error: float
    explained: float
    shape: tuple[int, ...] = ()
    place: tuple[int, ...] = ()  # of its worst element
    numbers: tuple[str, ...] = ()  # there: its own, and the one that is due

    @classmethod
    def cleared(cls, found: Closeness, x: Any) -> "Measured":
        return cls(Observation(Verdict.PASS, elements=math.prod(x.shape)), found.error, found.explained)

    @classmethod
    def unsupported(cls, why: str) -> "Measured":
        return cls(Observation.unsupported(why), math.nan, math.nan)


def precision_of(formats: Iterable[Format | None]) -> Precision:
    return Precision.of((), (), *formats)
