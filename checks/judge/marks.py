"""What can be said of one element, from best to worst."""

import enum


class Mark(enum.IntEnum):
    PASS = 0
    NOT_HELD = enum.auto()  # there is no truth to hold it to
    SWAMPED = enum.auto()  # rounding alone can move it by as much as its size
    ZERO_SIGN = enum.auto()
    FLUSHED = enum.auto()
    LOOSE = enum.auto()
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
    def verdict(self) -> str:
        return "pass" if self <= Mark.SWAMPED else "note" if self < Mark.INACCURATE else "fail"


MESSAGES = {
    Mark.SWAMPED: "Nothing could be judged: rounding alone can move every element by as much as its size.",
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
