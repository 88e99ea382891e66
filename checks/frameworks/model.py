"""Functions that can be taken apart: a model, which needs no reference, and a reference that is not traced."""

import abc
import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from checks.core.call import Call, Role
from checks.core.case import Like, Operands
from checks.core.errors import UsageError
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.function import Function
from checks.program.step import Frame, Interpreter, Value
from checks.program.survey import Survey


@dataclasses.dataclass(frozen=True)
class Rule:
    """One call of a function that has a hand-written derivative."""

    name: str
    written: Frame  # where the derivative is defined
    frames: Sequence[Frame]
    module: str
    function: Callable[..., Any]
    plain: Callable[..., Any] | None  # the same without its rule, if that can be had
    args: Sequence[Any]
    wanted: Sequence[int]  # the arguments that need a gradient


Unseen = dict[tuple[str, Frame], str]  # rules that cannot be called by themselves, by name and place, with the reason


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """Each is a name, or a few words."""

    fixed: Sequence[str] = ()  # arrays that ask for no gradient, such as frozen parameters
    out_of_reach: Sequence[str] = ()  # parameters that the function holds in a way that lets nothing move them
    results: Sequence[str] = ()  # objects in the result whose arrays are no outputs
    conventions: Sequence[str] = ()  # sentences on where `with_true_slopes` is another function


class Model(Function):
    framework: ClassVar[str]  # as a user names it

    @classmethod
    @abc.abstractmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], closed_over: bool) -> Self:
        """For the user's own arguments, on their device. Its arrays are the floating ones, and modules' parameters.

        With `closed_over`, so are the parameters that the function only refers to.
        """

    def _variant(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def without(self, names: Collection[str]) -> Self:
        """These of its arrays keep the values that they were given, and are no longer among its arrays."""
        leaves = [
            dataclasses.replace(leaf, role=Role.SETTING) if leaf.name in names else leaf for leaf in self.call.leaves
        ]
        return self._variant(call=self.call.but(leaves=tuple(leaves)))

    @abc.abstractmethod
    def left_out(self) -> LeftOut:
        """What a gradient with respect to its arrays does not cover."""

    @abc.abstractmethod
    def given_arrays(self) -> tuple[np.ndarray, ...]:
        """Copies of those arrays."""

    def require_arrays(self) -> None:
        if not self.call.arrays:
            raise UsageError(f"No argument of {self.name} is a floating-point array, so it has no gradient.")

    @abc.abstractmethod
    def flat(self, *arrays: Any) -> list[Any]:
        """Calls it on the framework's own arrays, and lists those of its result."""

    @abc.abstractmethod
    def widened(self) -> Self:
        """The same function for float64 arrays."""

    @abc.abstractmethod
    def through_casts(self) -> "Model":
        """Like `widened`, but it stays in float64 even where it asks for a narrower dtype."""

    def with_true_slopes(self) -> Self:
        """The same function, where the library's gradient departs from the slope on purpose."""
        return self

    def borrowing(self) -> Self:
        """It may share memory with the arrays of a case, and write to them. That spares a large model its copies."""
        return self

    def uncompiled(self) -> Self | None:
        """The same function without the user's own compiler, where there can be one."""
        return None

    @abc.abstractmethod
    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        """The function from the same arrays to their gradients for these cotangents."""

    @abc.abstractmethod
    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        """The hand-written derivatives that the forward pass meets, with the arguments that they get."""

    @property
    def definition(self) -> Frame:
        code = getattr(inspect.unwrap(getattr(self.fn, "forward", self.fn)), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("", 0)


@dataclasses.dataclass(frozen=True)
class Probed:
    outputs: Sequence[Like]
    survey: Survey
    written: Collection[int]  # the arguments that it writes to


class EagerFunction(Function):
    """It runs anew for each walk, in the arrays of a backend of its own. So it may loop, and branch on values."""

    def with_call(self, call: Call) -> Self:
        """For a call that differs in its plain values."""
        other = copy.copy(self)
        other.call = call.with_keywords(self.call.keywords)
        return other

    @abc.abstractmethod
    def backend_on(self, device: str, judge: Backend) -> Backend:
        """One that takes the arrays of `judge`, and hands its results back to it."""

    @abc.abstractmethod
    def probe(self, arrays: Sequence[Any], backend: Backend, patience: float = math.inf) -> Probed | None:
        """None if it reads the values of an array that is only a Like. After `patience` steps it raises TooLarge."""

    @abc.abstractmethod
    def walk_on(
        self,
        backend: Backend,
        interpreter: Interpreter[Value],
        quantity: Quantity,
        operands: Operands,
        values: Sequence[Value],
    ) -> list[Value]: ...

    @abc.abstractmethod
    def whole_result(
        self, backend: Backend, interpreter: Interpreter[Value], arrays: Sequence[Any], values: Sequence[Value]
    ) -> Any:
        """The truth, in the containers in which the function returns its result."""
