"""The closed vocabularies of a result. Each member is equal to the string that reports store."""

import enum
import re
from typing import Any


class Word(enum.StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(Word):
    PASS = enum.auto()
    NOTE = enum.auto()  # a difference that is no fault
    FAIL = enum.auto()
    ERROR = enum.auto()  # the subject raised, crashed or hung
    UNSUPPORTED = enum.auto()  # it was not checked, so it is never a pass

    @property
    def is_fault(self) -> bool:
        return self in (Verdict.FAIL, Verdict.ERROR)


class Kind(Word):
    """What was seen."""

    NONE = ""
    # In the numbers. `judge.marks` explains these.
    SWAMPED = enum.auto()
    ZERO_SIGN = enum.auto()
    FLUSHED = enum.auto()
    LOOSE = enum.auto()
    BIASED = enum.auto()
    LEAK = enum.auto()
    STEEP = enum.auto()
    CONVENTION = enum.auto()
    SUBGRADIENT = enum.auto()
    INACCURATE = enum.auto()
    INVALID_SUBGRADIENT = enum.auto()
    INFINITY = enum.auto()
    NAN = enum.auto()
    NAN_DROPPED = enum.auto()
    NOT_RANDOM = enum.auto()  # a mask that it draws has another rate, or repeats itself
    # In the range of a model's numbers.
    NEAR_OVERFLOW = enum.auto()
    SWALLOWED = enum.auto()  # an infinity went into a step, and none came out
    # In the form of the result.
    SHAPE = enum.auto()
    DTYPE = enum.auto()
    DEVICE = enum.auto()  # it was computed on another device
    DEVICES = enum.auto()  # two devices disagree
    OVERWRITTEN = enum.auto()
    # There is no result.
    RAISED = enum.auto()
    CRASHED = enum.auto()
    HUNG = enum.auto()
    MISSING = enum.auto()
    INTERNAL = enum.auto()  # refops itself failed


class Quantity(Word):
    VALUE = enum.auto()
    GRAD = enum.auto()  # reverse mode: the product of cotangents with the Jacobian
    JVP = enum.auto()  # forward mode: the product of the Jacobian with tangents
    GRAD2 = enum.auto()  # the gradient of <grad, tangents>
    JVP2 = enum.auto()

    @classmethod
    def _missing_(cls, value: object) -> Any:
        """`assert_gradients` goes to any order."""
        if not isinstance(value, str) or not re.fullmatch(r"(grad|jvp)\d+", value):
            return None
        member: Any = str.__new__(cls, value)
        member._name_, member._value_ = value.upper(), value
        return cls._value2member_map_.setdefault(value, member)

    def at_order(self, order: int) -> "Quantity":
        """Of GRAD or JVP."""
        return self if order == 1 else Quantity(f"{self}{order}")

    @property
    def takes_cotangents(self) -> bool:
        return self in (Quantity.GRAD, Quantity.GRAD2)

    @property
    def takes_tangents(self) -> bool:
        return self in (Quantity.JVP, Quantity.GRAD2)


QUANTITIES_OF_ORDER = {
    0: (Quantity.VALUE,),
    1: (Quantity.VALUE, Quantity.GRAD, Quantity.JVP),
    2: (Quantity.VALUE, Quantity.GRAD, Quantity.JVP, Quantity.GRAD2),
}


class Mode(Word):
    """A further way in which a function is run. A kernel often has code of its own for the first two."""

    TRAINING = "in the value that it returns while it is differentiated"
    INFERENCE = "with gradients switched off"
    POISONED = "with NaN in newly allocated memory, and a guard after it"


class Reach(Word):
    """Who meets a fault. Findings come in this order."""

    EXAMPLE = enum.auto()  # it shows on the user's own arguments
    ORDINARY = enum.auto()  # on other values, layouts or sizes that training meets
    EDGE = enum.auto()  # on an empty batch, NaN, a dimension past 65,535 or an odd address


class Effort(Word):
    QUICK = enum.auto()  # three shapes, for kernels that compile or tune at each
    DEFAULT = enum.auto()  # about ten
    THOROUGH = enum.auto()  # every case by itself, and offsets and sizes above 2^31


class Law(Word):
    """Something in which a function must agree with itself. Each is also the name of a case family."""

    LINEARITY = enum.auto()
    WANTED = enum.auto()
    BATCHING = enum.auto()
    STAGING = enum.auto()
    MODES = enum.auto()
    SHARDING = enum.auto()
    CAPTURE = enum.auto()  # it comes last, since a capture that fails may leave a device in disorder

    @property
    def subject(self) -> str:
        """It is "the law of" this."""
        return "wanted gradients" if self is Law.WANTED else self.value

    @property
    def is_broken(self) -> str:
        """The sentence with which a finding begins."""
        return f"The law of {self.subject} is broken."
