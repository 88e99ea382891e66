"""What every adapter provides."""

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.cases.case import Case
from checks.errors import Unsupported, describe


@dataclasses.dataclass(frozen=True)
class Outcome:
    arrays: Sequence[np.ndarray | None]  # on the host; None for a gradient that the subject does not provide
    places: Sequence[str] = ()  # the devices that held them
    overwritten: Sequence[int] = ()  # positions among the arguments, then the cotangents


class Subject(abc.ABC):
    """A function of one framework on one device. Constructing it raises UsageError if the device is missing."""

    strided = True
    kinds: tuple[str, ...] = ("cpu", "gpu")

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        self.function, self.device = function, device

    @abc.abstractmethod
    def run(self, case: Case, quantity: str) -> Outcome:
        """Gradients follow JAX's convention. Raises Unsupported for a dtype or mode that the subject lacks."""

    def is_safe_on_cpu(self, case: Case) -> bool:
        """Whether host arrays can do no harm to a function that is known to work on this GPU."""
        return True

    @staticmethod
    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function)

    # Sweeps and large results stay on the device, shared through DLPack.

    def from_jax(self, x: Any) -> Any:
        return np.asarray(x)

    def to_jax(self, y: Any) -> Any:
        return y

    @abc.abstractmethod
    def value(self, arrays: Sequence[Any]) -> Any:
        """The function on this framework's own arrays."""

    def slopes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """An elementwise function's gradients for a cotangent of -1, which is exact and cannot be ignored."""
        raise Unsupported("the framework has no derivatives")


def flatten(result: Any, is_array: Callable[[Any], bool]) -> list[Any]:
    """The arrays of a result, in the order in which JAX flattens the reference's."""
    if is_array(result):
        return [result]
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if not isinstance(result, list | tuple):
        raise TypeError(f"the function returned {type(result).__name__}, not an array of its framework")
    return [leaf for part in result if part is not None for leaf in flatten(part, is_array)]


def mentions(error: BaseException, phrases: Sequence[str]) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)


def is_out_of_memory(error: BaseException) -> bool:
    """The word "memory" alone is no sign: an illegal memory access is the kernel's own fault."""
    phrases = ("out of memory", "resource_exhausted", "failed to allocate memory")
    return isinstance(error, MemoryError) or mentions(error, phrases)


@contextlib.contextmanager
def unsupported_if(phrases: Sequence[str]) -> Iterator[None]:
    """Frameworks say that a derivative rule is missing only in the text of an error."""
    try:
        yield
    except Exception as error:
        if mentions(error, phrases):
            raise Unsupported(describe(error)) from error
        raise
