"""What can be said of one element, from best to worst."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from checks.core.words import Kind, Verdict
from checks.truth.tolerance import Units


class Mark(enum.IntEnum):
    PASS = 0
    NOT_HELD = enum.auto()  # there is no truth to hold it to
    SWAMPED = enum.auto()  # rounding alone can move it too far for a comparison to say anything
    ZERO_SIGN = enum.auto()
    FLUSHED = enum.auto()
    LOOSE = enum.auto()
    BIASED = enum.auto()  # of a whole array: off in one direction, by less than a rounding
    LEAK = enum.auto()
    STEEP = enum.auto()
    CONVENTION = enum.auto()
    SUBGRADIENT = enum.auto()
    INACCURATE = enum.auto()
    INVALID_SUBGRADIENT = enum.auto()
    INFINITY = enum.auto()
    NAN = enum.auto()
    NAN_DROPPED = enum.auto()

    @property
    def verdict(self) -> Verdict:
        if self <= Mark.SWAMPED:
            return Verdict.PASS
        return Verdict.NOTE if self < Mark.INACCURATE else Verdict.FAIL

    @property
    def kind(self) -> Kind:
        return Kind[self.name] if self > Mark.NOT_HELD else Kind.NONE


MESSAGES = {
    Mark.SWAMPED: "Nothing could be judged: rounding alone can move the results so far that all zeros would pass.",
    Mark.ZERO_SIGN: "A zero has the other sign.",
    Mark.FLUSHED: "A subnormal number is flushed to zero.",
    Mark.LOOSE: "Within the loose tolerance only.",
    Mark.LEAK: "A NaN leaks out of a masked position.",
    Mark.STEEP: "The derivative differs where it is infinite, or at the very end of the range.",
    Mark.CONVENTION: "Another convention:",
    Mark.SUBGRADIENT: "Another valid subgradient.",
    Mark.INACCURATE: "Beyond the tolerance.",
    Mark.INVALID_SUBGRADIENT: "Not a valid subgradient.",
    Mark.INFINITY: "An infinity is missing or misplaced.",
    Mark.NAN: "NaN where the result is defined.",
    Mark.NAN_DROPPED: "A number where NaN is due.",
}


class Drawn(NamedTuple):
    """What the draws say of one output."""

    units: Units
    departures: Any
    floor: Any
    usual_scales: Callable[[], Any] | None = None  # on the host: for the statistics, if all elements are usable


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Marked:
    """One output, element by element, on the host or on a device."""

    actual: Any  # in float64
    marks: Any
    allowed: Any  # the loose tolerance, or a lower bound for it where that settles every element
    units: Any  # the error, in loose units
    drawn: Drawn | None = None  # if the draws were needed
    at_kink: bool = dataclasses.field(default=False, metadata={"static": True})  # a miss of the same case lies at one

    @property
    def failing(self) -> Any:
        return self.marks >= int(Mark.INACCURATE)

    def having(self, mark: Mark) -> Any:
        return self.marks == int(mark)

    def remark(self, where: Any, mark: Mark) -> None:
        if np.any(where):
            self.marks = self.marks.__array_namespace__().where(where, np.int8(mark), self.marks)
