"""One operation of a function, and the interpreters that give operations a meaning."""

import abc
import enum
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from checks.core.case import Like
from checks.core.formats import Format

Value = TypeVar("Value")
Frame = tuple[str, int]  # a file and a line
Stack = Any  # a float64 array whose first axis holds the truth and then its draws, or the truth alone
Turn = Callable[[list[Value], list[Value]], list[Value]]  # of a scan: from state and items to new state and results

_SWEEPS = 16  # times the work of an elimination, that finding eigenvalues takes
WORK_OF_A_STEP = 64  # besides its `work`: exact arithmetic takes as long to begin a step as for so many operations


class StepKind(enum.Enum):
    """How a step rounds. Each framework has a table from its operations to these."""

    EXACT = enum.auto()  # it picks or moves numbers: max, where, transpose
    COMPARISON = enum.auto()  # of two operands
    JUMP = enum.auto()  # exact between its jumps: floor, a cast to integers, the derivative of relu
    CAST = enum.auto()  # to a floating format
    ARITHMETIC = enum.auto()  # rounded, and defined for all numbers: add, multiply
    SUM = enum.auto()  # of many terms
    SCATTERED_SUM = enum.auto()  # each result adds up as many terms as its indices send to it
    PRODUCT = enum.auto()  # of matrices, or a convolution: a sum too, and one that TF32 may be used for
    GATE = enum.auto()  # sound kernels may compute it as a difference from 1: sigmoid
    TAIL = enum.auto()  # a gate inside a formula, as in GELU. Alone, it is called for its small results: erfc
    ROUNDED = enum.auto()  # anything else

    @property
    def adds_up(self) -> bool:
        """Whether each of its results adds up the same number of terms."""
        return self in (StepKind.SUM, StepKind.PRODUCT)

    @property
    def computes(self) -> bool:
        return self not in (StepKind.EXACT, StepKind.COMPARISON, StepKind.JUMP, StepKind.CAST)


class Tag(enum.Enum):
    """What else is known of a step. Outside the frameworks' tables, code asks for these and never for a name."""

    # Its arithmetic.
    ADDS = enum.auto()  # two arrays
    JOINS_GRADIENTS = enum.auto()  # it adds the gradients of an array that is used twice
    SUBTRACTS = enum.auto()
    MULTIPLIES = enum.auto()
    LINEAR = enum.auto()  # in its first operand: a reshape, a negation, a division
    SQUARES = enum.auto()
    ALGEBRAIC = enum.auto()  # it is ROUNDED, but takes nothing worse than a quotient or a root
    EXPONENTIAL = enum.auto()  # it takes one, as a softmax does too
    SATURATES = enum.auto()  # it is flat on both sides, and steep only near zero: sigmoid, tanh
    MAKES_A_GATE = enum.auto()  # any number is a sound argument, as its result is bounded or has one sign
    MAXIMUM = enum.auto()  # of a row
    AVERAGES = enum.auto()  # a sum that is divided by the number of its terms
    SUMS_INSIDE = enum.auto()  # it is no plain sum, but has one among its parts
    SORTS = enum.auto()
    ANY_ORDER_OF_TIES = enum.auto()  # its library promises none
    FACTORISES = enum.auto()  # its error follows the norm of a whole matrix
    CHOOSES_FACTORS = enum.auto()  # others may be as right: by other pivots, or another basis where the rank is low

    # Its rounding.
    NARROWS = enum.auto()  # a cast that can lose digits
    IN_FLOAT32 = enum.auto()  # even a half-type kernel rounds it no further than that
    RUNNING = enum.auto()  # a sum that returns each of its partial sums
    TAKES_FLOAT8 = enum.auto()  # a product
    SUMS_THE_BATCH = enum.auto()  # its terms include every row of the batch, as in a filter's gradient
    IN_A_TREE = enum.auto()  # a sum whose kernel rounds each node of its tree to a half type
    LOOSE = enum.auto()  # even in float64, its library is right only for an operand that is a few roundings off
    ITERATES = enum.auto()  # a solver, which is as right as its own tolerance
    ONLY_A_FORMULA = enum.auto()  # its formula gives the truth too, and not only the draws

    # Where its numbers go.
    VIEW = enum.auto()  # the recorder's own, for what a tensor shows of its memory. It costs nothing.
    ARRANGES = enum.auto()  # it only lays numbers out, which two sound programs may do in different ways
    SLICES = enum.auto()
    FILLS = enum.auto()  # it writes a number that it was given
    MIXES = enum.auto()  # an element of its result may depend on several positions of an operand
    POINTWISE = enum.auto()  # each depends on its own position alone, and the step works at any shape
    SELECTS = enum.auto()  # it may pass over an element, and so hide a NaN
    SCATTERS = enum.auto()  # it writes to positions that an integer names
    KEEPS_MASKS = enum.auto()  # a mask, whether of -inf or of booleans, is still one after it
    TESTS = enum.auto()  # for equality or for NaN. Code that guards against NaN is not spoiled by these.
    BRANCHES = enum.auto()  # a branch, or a loop whose length depends on values

    # What can be said of its results.
    UNSEEN = enum.auto()  # they were computed out of sight, as by a Triton kernel
    RANDOM = enum.auto()
    HAS_VECTORS = enum.auto()  # a decomposition, whose vectors may have either sign
    UNORDERED = enum.auto()  # they come in no fixed order


class Place(Protocol):
    """Where a step is taken."""

    @property
    def frames(self) -> Sequence[Frame]:
        """Its callers, innermost first."""

    @property
    def module(self) -> str:
        """The path of the module or named scope that it is in."""

    @property
    def backward(self) -> bool: ...

    @property
    def site(self) -> Hashable:
        """What the turns of a loop in the user's Python code have in common. None if it is not known."""


class At(NamedTuple):
    """A Place that is known at once."""

    frames: Sequence[Frame] = ()
    module: str = ""
    backward: bool = False
    site: Hashable = None


class Op(Protocol):
    """A framework's own operation, with its settings."""

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """As the framework runs it, on other operands."""

    def run_narrow(self, stacks: Sequence[Stack]) -> list[Stack]:
        """In its own dtypes for each draw, where it has no float64 form."""

    def run_as_written(self, arrays: Sequence[Any]) -> list[Any]:
        """As the framework runs it, on float64 operands whose numbers its own dtypes hold."""

    def call_text(self, count: int) -> str:
        """How it is called, if its `count` operands are named input0, input1 and so on."""


class Step(NamedTuple):
    """One operation of a function. It holds none of the arrays that it is given."""

    name: str
    kind: StepKind
    run_wide: Callable[[Sequence[Stack], Any], list[Stack]]  # in float64, given the stacks and the array functions
    outputs: Sequence[Like] = ()
    format: Format | None = None  # of its floating results
    tags: frozenset[Tag] = frozenset()
    place: Place = At()
    op: Op | None = None  # None for a step that the framework does not know
    formula: Callable[[], Any] | None = None  # of a fused op: records the steps that a kernel takes for it
    exact: Callable[[], Any] | None = None  # gives its form in ball arithmetic, or a Formula, if it needs and has one
    terms: int = 1  # of a sum: how many each element adds up
    summed_axes: Sequence[int] = ()  # of a sum's first operand, where it has any that are summed whole
    factors: Format | None = None  # of a product: a coarser format to which the library's settings let it cut them
    deciders: Sequence[int] | None = None  # of a jump: the operands that say on which side it is. None for all.
    constant: float | None = None  # a number among its settings that is an operand like any other, after the rest
    looks_for: int | None = None  # a negative integer among its settings that marks a label
    indexes: Sequence[tuple[int, int]] = ()  # each operand that is an index, with the length of what it points into
    scratch: Collection[int] = ()  # outputs that have no one right value, such as a kernel's notes for itself

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """As the framework runs it, on other operands. One that it does not know only moves numbers."""
        if self.op:
            return self.op.run(arrays)
        return [y[0, ...] for y in self.run_wide([x[None] for x in arrays], np)]

    @property
    def size(self) -> int:
        """The elements of its largest result."""
        return max((math.prod(y.shape) for y in self.outputs), default=0)

    @property
    def work(self) -> int:
        """About how many operations on single numbers it takes."""
        if Tag.FACTORISES in self.tags:
            order = max((y.shape[-1] for y in self.outputs if y.shape), default=1)
            if Tag.HAS_VECTORS in self.tags:
                return max(self.size, order**2) * order * _SWEEPS
            return self.size * order
        if self.kind.adds_up and Tag.RUNNING not in self.tags:
            return self.size * self.terms
        return self.size * (self.terms if self.kind.computes and Tag.SQUARES in self.tags else 1)

    @property
    def sums_terms(self) -> bool:
        """Whether it adds terms up in any way but as a product does."""
        return self.kind in (StepKind.SUM, StepKind.SCATTERED_SUM) or Tag.SUMS_INSIDE in self.tags


class Interpreter(abc.ABC, Generic[Value]):
    """Gives the steps a meaning. It keeps a value of its own choosing for each array."""

    unrolls: bool = True  # whether it is given each turn of a loop. If not, it defines `scan`.
    decides: bool = False  # whether a function that looks at its values is to see the interpreter's, through `read`
    wants_frames: bool = False  # whether each step is to know its callers. Finding them takes PyTorch some time.

    @abc.abstractmethod
    def constant(self, x: Any) -> Value: ...

    def argument(self, x: Any) -> Value:
        """An array that the function is given, or a parameter that it holds."""
        return self.constant(x)

    @abc.abstractmethod
    def step(self, step: Step, inputs: list[Value]) -> list[Value]: ...

    def read(self, value: Value) -> Any:
        """Python looks at these numbers. If the interpreter `decides`, it returns the array that is to be seen."""
        return None

    def glance(self, value: Value) -> Any:
        """Like `read`, for numbers that only keep a framework's own run going, and that Python does not see."""
        return self.read(value)

    def scan(
        self, turn: Turn[Value], state: list[Value], items: list[Value], length: int, reverse: bool
    ) -> list[Value]:
        """The last state, and the stacked results."""
        raise NotImplementedError

    def branch(self, step: Step, inputs: list[Value], bodies: Callable[[], list[Value]]) -> list[Value]:
        """A step that BRANCHES, if it is not unrolled. `bodies` takes the steps of each of its parts once."""
        return self.step(step, inputs)


class BySample(Interpreter[Value]):
    """An interpreter whose values hold independent samples, each of which takes its own branches."""

    @abc.abstractmethod
    def read_each(self, value: Value) -> np.ndarray:
        """Its numbers, with the samples along the first axis."""

    def going_on(self, chosen: np.ndarray, turn: int) -> np.ndarray:
        """Of the samples that have chosen a further turn of a loop, those that get it."""
        return chosen

    @abc.abstractmethod
    def among(
        self,
        chosen: np.ndarray,
        run: Callable[[list[Value]], list[Value]],
        inputs: list[Value],
        others: list[Value] | None,
    ) -> list[Value]:
        """`run(inputs)` for the chosen samples. The rest keep `others`, or get any numbers if there are none."""


def unchanged(stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    """The float64 form of a step that only rounds."""
    return list(stacks)


# Stands for what made an array out of sight. That is granted one rounding, at the size of the array's rows.
UNSEEN_KERNEL = Step("custom kernel", StepKind.ROUNDED, unchanged, tags=frozenset([Tag.UNSEEN, Tag.FACTORISES]))


def by_name(table: Mapping[Any, str]) -> dict[str, frozenset[Any]]:
    """Turns a table from kinds or tags to the names of ops into one from each name to all that list it."""
    names = {name for listed in table.values() for name in listed.split()}
    return {name: frozenset(key for key, listed in table.items() if name in listed.split()) for name in names}


def draw(stack: Stack, number: int) -> Any:
    """One layer of a stack. Where the stack holds the truth alone, each draw is the truth."""
    return stack[number if len(stack) > 1 else 0]


def depth_of(stacks: Sequence[Stack]) -> int:
    return max(map(len, stacks), default=1)


def aligned(stacks: Sequence[Stack]) -> list[Stack]:
    """With as many axes each, so that they broadcast behind the axis of the draws."""
    rank = max(x.ndim for x in stacks)
    return [x if x.ndim == rank else x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in stacks]
