"""A function taken one step at a time, in terms that are the same for every framework."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from checks.core.formats import Format, is_floating

Value = TypeVar("Value")
Frame = tuple[str, int]  # a file and a line
Stack = Any  # a float64 array whose first axis holds the truth and then its draws, or the truth alone
PRODUCTS_PER_ELEMENT = 256  # multiply-adds that a matrix product does while another step makes one element
FACTORED_PER_ELEMENT = 2  # multiply-adds of a factorisation, which is far slower than a product
SORT_COST = 30  # elements of another step: the comparisons, and the probes at its many ties
Turn = Callable[[list[Value], list[Value]], list[Value]]  # of a scan: from state and items to new state and results


class StepKind(enum.Enum):
    """How a step rounds. Each framework has a table from its operations to these."""

    EXACT = enum.auto()  # it picks or moves numbers: max, where, transpose
    COMPARISON = enum.auto()  # of two operands
    JUMP = enum.auto()  # exact between its jumps: floor, a cast to integers, the derivative of relu
    CAST = enum.auto()  # to a floating format
    ARITHMETIC = enum.auto()  # rounded, and defined for all numbers: add, multiply
    SUM = enum.auto()  # of many terms
    PRODUCT = enum.auto()  # of matrices, or a convolution: a sum too, and one that TF32 may be used for
    GATE = enum.auto()  # sound kernels may compute it as a difference from 1: sigmoid
    TAIL = enum.auto()  # a gate inside a formula, as in GELU. Alone, it is called for its small results: erfc
    ROUNDED = enum.auto()  # anything else

    @property
    def adds_up(self) -> bool:
        return self in (StepKind.SUM, StepKind.PRODUCT)

    @property
    def computes(self) -> bool:
        return self not in (StepKind.EXACT, StepKind.COMPARISON, StepKind.JUMP, StepKind.CAST)


class Step(abc.ABC):
    """One operation of a function."""

    name: str
    kind: StepKind
    format: Format | None = None  # of its floating results
    narrows: bool = False  # of a cast: whether it can lose digits
    terms: int = 1  # of a sum: how many each element adds up
    sums_the_batch: bool = False  # its terms include every row of the batch, as in a filter's gradient
    summed_axes: Sequence[int] = ()  # of a sum's first operand, where it has any that are summed whole
    factors: Format | None = None  # of a product: a coarser format to which the library's settings let it cut them
    takes_float8: bool = False  # of a product
    in_float32: bool = False  # even a half-type kernel rounds it no further than that
    by_norm: bool = False  # its error follows the norm of a whole matrix, as in a factorisation
    deciders: Sequence[int] | None = None  # of a jump: the operands that say on which side it is. None for all.
    frames: Sequence[Frame] = ()  # where it was called, innermost first
    module: str = ""  # the path of the module or named scope that it is in
    backward: bool = False

    @abc.abstractmethod
    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """On other operands of the same dtypes, on its own device."""

    def call_text(self, count: int) -> str:
        """How it is called, if its `count` operands are named input0, input1 and so on."""
        return f"{self.name}({', '.join(f'input{i}' for i in range(count))})"

    def results(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What it gives in this walk, where `arrays` are its operands."""
        return self.run(arrays)

    @abc.abstractmethod
    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        """In float64, for each draw. `xp` is numpy on the host, and jax.numpy on a device."""


class Hook(abc.ABC, Generic[Value]):
    """Gives the steps a meaning. It keeps a value of its own choosing for each array."""

    sees_values: bool = True  # if not, it runs scans itself, and any other loop or branch is one step for it
    draws: bool = False  # whether it models rounding, and so needs a fused step taken apart

    @abc.abstractmethod
    def constant(self, x: Any) -> Value: ...

    @abc.abstractmethod
    def step(self, step: Step, inputs: list[Value]) -> list[Value]: ...

    @abc.abstractmethod
    def integer(self, value: Value) -> int:
        """The predicate of a loop, or the index of a branch."""

    def truth_of(self, value: Value) -> Any:
        """The array by which a reference that reads values is to decide."""
        raise NotImplementedError

    def scan(
        self, turn: Turn[Value], state: list[Value], items: list[Value], length: int, reverse: bool
    ) -> list[Value]:
        """The last state, and the stacked results. A hook that sees no values defines this."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the steps of a function's value are like."""

    kinds: frozenset[StepKind]
    computed: Format | None  # the coarsest format in which it does arithmetic on its arguments
    stored: Format | None  # the coarsest that they pass through at all
    largest: int = 0  # elements in one array
    work: int = 0  # elements that its steps compute in all, with products and sorts weighted by their cost
    turns: int = 0  # steps inside loops, counted at each turn
    scans: bool = False  # it is a recurrence, which kernels compute in a parallel form
    branches: bool = False  # it has a branch, or a loop whose length depends on values
    calls_lapack: bool = False  # in XLA on a CPU, where two such calls at once can each wait for the other's thread
    scatters: bool = False  # it writes to positions that an integer names
    selects: bool = False  # it has a `where` or a gather, which may hide a NaN
    mixes: bool = True  # an element of its result may depend on several positions of an argument
    takes_squares: bool = False
    reads_values: bool = False  # Python code looks at its floating values, so no part of a batch stands for itself
    cuts_factors: bool = False  # the library's settings let one of its products run in TF32
    logits: frozenset[int] = frozenset()  # the arguments that are added into the scores of a softmax
    marks: frozenset[tuple[int, int]] = frozenset()  # arguments, each with a negative integer that is looked for in it
    marks_by_default: bool = False  # only a library's default looks for them, which its user may never have meant

    def reads_a_cache(self, arrays: Sequence[Any]) -> bool:
        """Such a function masks, and gets queries, keys, values, and integers that say where its tokens are."""
        has_integers = any(x.dtype.kind in "iu" for x in arrays) and not self.marks
        return self.selects and has_integers and sum(is_floating(x) and len(x.shape) > 1 for x in arrays) >= 3


def draw(stack: Stack, number: int) -> Any:
    """One layer of a stack. Where the stack holds the truth alone, each draw is the truth."""
    return stack[number if len(stack) > 1 else 0]


def depth_of(stacks: Sequence[Stack]) -> int:
    return max(map(len, stacks), default=1)


def aligned(stacks: Sequence[Stack]) -> list[Stack]:
    """With as many axes each, so that they broadcast behind the axis of the draws."""
    rank = max(x.ndim for x in stacks)
    return [x if x.ndim == rank else x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in stacks]
