"""A function that can be taken apart, for the checks that need no reference."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from checks.core.errors import UsageError
from checks.frameworks.function import Function
from checks.frameworks.steps import Frame


@dataclasses.dataclass(frozen=True)
class Rule:
    """One call of a function that has a hand-written derivative."""

    name: str
    frames: Sequence[Frame]
    function: Callable[..., Any]
    args: Sequence[Any]
    written: str  # where the derivative is defined


class Model(Function):
    framework: ClassVar[str]  # as a user names it

    @classmethod
    @abc.abstractmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any]) -> Self:
        """For the user's own arguments, on their device. Its arrays are the floating ones, and modules' parameters."""

    @abc.abstractmethod
    def given_arrays(self) -> tuple[np.ndarray, ...]:
        """Copies of those arrays."""

    def require_arrays(self) -> None:
        if not self.call.arrays:
            raise UsageError(f"No argument of {self.name} is a floating-point array, so it has no gradient.")

    @abc.abstractmethod
    def on(self, device: str) -> Self: ...

    @abc.abstractmethod
    def widened(self) -> Self:
        """The same function for float64 arrays."""

    def only_where_wanted(self) -> Self:
        """If some of its arrays ask for a gradient, the others get none."""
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
