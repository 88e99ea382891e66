"""A function that is checked against itself, at the user's own arguments, and so needs no reference."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from checks.core.call import Leaf, Role
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.frameworks.function import Function
from checks.program.step import Frame
from refops.toolkit import is_array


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

    def __str__(self) -> str:
        return self.name + (" at {}:{}".format(*self.written) if self.written[0] else "")


Unseen = dict[tuple[str, Frame], str]  # rules that cannot be called by themselves, by name and place, with the reason


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """What a gradient does not cover. Most are names, or a few words."""

    fixed: Sequence[str] = ()  # arrays that ask for no gradient, such as frozen parameters
    out_of_reach: Sequence[str] = ()  # parameters that the function holds in a way that lets nothing move them
    results: Sequence[str] = ()  # objects in the result whose arrays are no outputs
    conventions: Sequence[str] = ()  # sentences on where `with_true_slopes` is another function
    outputs: Sequence[int] = ()  # results that are declared to have no gradient, by their positions


class Model(Function):
    framework: ClassVar[str]  # as a user names it
    transposes: ClassVar[bool] = False  # whether its gradients can be made of forward-mode rules

    @classmethod
    @abc.abstractmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], closed_over: bool) -> Self:
        """For the user's own arguments, on their device. Its arrays are the floating ones, and modules' parameters.

        With `closed_over`, so are the parameters that the function only refers to.
        """

    def without(self, names: Collection[str]) -> Self:
        """These of its arrays keep the values that they were given, and are no longer among its arrays."""
        positions = [i for i, name in enumerate(self.call.names) if name in names]
        return self._variant(call=self.call.with_role(Role.SETTING, positions))

    def with_domains(self, domains: Mapping[int, Domain]) -> Self:
        """For the arrays with these identities. However they are moved, the function gets them inside their domains."""
        leaves = [
            dataclasses.replace(leaf, domain=domains.get(id(leaf.value), leaf.domain)) for leaf in self.call.leaves
        ]
        return self._variant(call=self.call.but(leaves=tuple(leaves)))

    def _in_their_domains(self, arrays: Sequence[Any]) -> list[Any]:
        pairs = zip(self.call.arrays, arrays, strict=True)
        return [leaf.domain.restored(self.xp, x) if is_floating(x) else x for leaf, x in pairs]

    def with_integers(self) -> Self:
        """Its arrays of integers and booleans are among its arrays too, so that they can be varied."""

        def is_one(leaf: Leaf) -> bool:
            x = leaf.value
            if leaf.slot or not is_array(x) or not len(x.shape) or is_floating(x) or str(x.dtype).startswith("key"):
                return False
            return self._can_be_varied(x)

        leaves = [dataclasses.replace(leaf, role=Role.FIXED) if is_one(leaf) else leaf for leaf in self.call.leaves]
        return self._variant(call=self.call.but(leaves=tuple(leaves))) if any(map(is_one, self.call.leaves)) else self

    def _can_be_varied(self, x: Any) -> bool:
        """Whether the function would take one of its own device's arrays in place of this one."""
        return True

    def floats(self) -> tuple[list[str], list[str]]:
        """The names of its positional Python floats, and of its keywords, if its framework can differentiate such."""
        return [], []

    def of_floats(self, names: Collection[str]) -> Self:
        """A function of these Python floats alone."""
        leaves = [dataclasses.replace(x, role=Role.DATA if x.name in names else Role.SETTING) for x in self.call.leaves]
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

    def without_jit(self) -> Self | None:
        """The same function called as it is, if its value or gradient raises an error only under `jit`."""
        return None

    def uncompiled(self) -> Self | None:
        """The same function without the user's own compiler, where there can be one."""
        return None

    @abc.abstractmethod
    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        """The function from the same arrays to their gradients for these cotangents."""

    @abc.abstractmethod
    def pushed(self, tangents: Sequence[np.ndarray]) -> Self:
        """The function from the same arrays to the tangents of its floating results, for these of its arrays."""

    @abc.abstractmethod
    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        """The hand-written derivatives that the forward pass meets, with the arguments that they get."""

    @property
    def definition(self) -> Frame:
        code = getattr(inspect.unwrap(getattr(self.fn, "forward", self.fn)), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("", 0)
