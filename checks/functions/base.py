"""What the reference-free checks need of a function."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from checks.errors import UsageError
from checks.truth.reference import name_of

Arrays = list[np.ndarray]
Frame = tuple[str, int]
Link = tuple[int, int]  # an event, and which of its outputs


@dataclasses.dataclass(eq=False)
class Event:
    """One executed operation, with host copies of its arrays."""

    name: str
    inputs: Arrays
    outputs: Arrays
    sources: list[Link | None]  # where each input came from; None for a constant
    frames: Sequence[Frame] = ()  # innermost first
    backward: bool = False
    rerun: Callable[[Arrays], Arrays] | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """One call of a function that has a hand-written derivative."""

    call: Event
    function: Callable[..., Any]
    args: Sequence[Any]
    written: str  # where the derivative is defined


class Disturb(Protocol):
    """Hooks that may replace the operands and the results of each operation."""

    def before(self, name: str, inputs: Arrays) -> Arrays: ...

    def after(self, name: str, inputs: Arrays, outputs: Arrays) -> Arrays: ...


class RealMap(abc.ABC):
    """A function from real arrays to real arrays: a complex array has a last axis of its two parts."""

    eps: float  # of the coarsest arithmetic that its results pass through

    @abc.abstractmethod
    def values(self, xs: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def pull(self, xs: Arrays, cotangents: Arrays) -> Arrays:
        """Reverse mode. Raises Unsupported if there is none."""

    @abc.abstractmethod
    def push(self, xs: Arrays, tangents: Arrays) -> Arrays:
        """Forward mode. Raises Unsupported if there is none."""

    @abc.abstractmethod
    def gradient(self, cotangents: Arrays) -> "RealMap":
        """The map from the arguments to `pull` of these cotangents."""


class Function(abc.ABC):
    """`arrays` and `names` are the floating arguments. Everything else stays bound as it was given."""

    framework: str
    arrays: Arrays
    names: list[str]
    device: str  # where the arguments were given

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self.fn, self.name = fn, name_of(fn)
        paths, self._tree = jax.tree_util.tree_flatten_with_path(tuple(args))
        self._leaves = [leaf for _, leaf in paths]
        try:
            parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
            tops = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        except (TypeError, ValueError):
            tops = []
        tops += [f"args[{i}]" for i in range(len(tops), len(args))]
        self._leaf_names = [tops[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in paths]

    def require_arrays(self) -> None:
        if not self.arrays:
            raise UsageError(f"No argument of {self.name} is a floating-point array, so it has no gradient.")

    @property
    def definition(self) -> Frame:
        code = getattr(inspect.unwrap(getattr(self.fn, "forward", self.fn)), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("", 0)

    @abc.abstractmethod
    def real_map(self, wide: bool) -> RealMap:
        """In float64 if `wide`, else in the arguments' own dtypes."""

    @abc.abstractmethod
    def run(self, device: str, seed: int | None) -> tuple[Arrays, Arrays]:
        """The outputs as in production and, given a seed for the cotangents, the gradients."""

    @abc.abstractmethod
    def record(self, device: str, seed: int | None, disturb: Disturb | None = None) -> list[Event]:
        """The same, one operation at a time. The last event is `output`; with `disturb`, no other is kept."""

    @abc.abstractmethod
    def rules(self) -> list[Rule]:
        """The hand-written derivatives that the forward pass meets, with the arguments that they get."""

    def wants_gradients(self) -> bool:
        """Whether the caller's arguments ask for a backward pass."""
        return False


def to_real(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag], -1).astype(float) if x.dtype.kind == "c" else x.astype(float)


def from_real(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.asarray(x[..., 0] + 1j * x[..., 1] if like.dtype.kind == "c" else x).astype(like.dtype)
