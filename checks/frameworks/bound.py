"""A user's function, with the arrays that it holds and the state that running it can change."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from checks.core.call import Call, argument_names
from checks.core.closures import reachable

# Flax's names for what PyTorch and Equinox call otherwise.
_USUAL_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_USUAL_NAMES |= {"mean": "running_mean", "var": "running_var"}
Change = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An array with its name: a parameter, a buffer or an argument."""

    name: str  # a path, with dots
    value: Any
    is_parameter: bool
    is_trained: bool
    axes: tuple[int, ...] | None = None  # the transposition that lays it out as PyTorch would

    @property
    def module(self) -> str:
        """The path of the one that holds it."""
        return self.name.rpartition(".")[0]

    @property
    def usual_name(self) -> str:
        path, dot, last = self.name.rpartition(".")
        return path + dot + _USUAL_NAMES.get(last, last)

    @property
    def last_name(self) -> str:
        """Its usual name inside its own module."""
        return self.usual_name.rpartition(".")[2]

    @property
    def usual_shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[axis] for axis in self.axes or range(len(self.value.shape)))

    def axes_from(self, other: "Stored") -> tuple[int, ...] | None:
        """The transposition that lays the other's value out as this one is."""
        plain = tuple(range(len(self.value.shape)))
        own, theirs = self.axes or plain, other.axes or plain
        return None if own == theirs else tuple(theirs[own.index(axis)] for axis in plain)


def unchanged(x: Any) -> Any:
    return x


class Bound:
    """A function with its named leaves, and how to put its state back. This class serves frameworks without modules.

    `arguments` are those of the user's that it holds, by name. Its modules are the function itself and those among
    the arguments. With `closed_over`, so are those that the function only refers to.
    """

    def __init__(self, fn: Any, arguments: Mapping[str, Any], closed_over: bool = False) -> None:
        self.fn, self.arguments, self.closed_over = fn, dict(arguments), closed_over
        self._positional: Sequence[str] = ()

    @classmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """With all its arguments, and all that it refers to."""
        names = argument_names(cls.forward_of(fn), len(args), "args[{}]")
        bound = cls(fn, dict(zip(names, args, strict=True)) | dict(kwargs), closed_over=True)
        bound._positional = names
        return bound

    @staticmethod
    def forward_of(fn: Any) -> Any:
        """The function that names its arguments."""
        return getattr(fn, "forward", fn)

    def split(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional ones and the keywords, of arguments that are named as its own are."""
        keywords = dict(arguments)
        return [keywords.pop(name) for name in self._positional], keywords

    @functools.cached_property
    def referred_to(self) -> list[tuple[str, Any]]:
        return reachable({"": self.fn, **self.arguments})

    def stored(self) -> list[Stored]:
        """The parameters and buffers of its modules."""
        return []

    def run(self, call: Call, arrays: Sequence[Any], other: Change = unchanged) -> Any:
        """Its result, with the `arrays` in the call's places and slots. What has neither may go through `other`."""
        args, kwargs = call.rebuild(arrays)
        return self.fn(*args, **kwargs)

    def now_in(self, name: str) -> Any:
        """What the slot of this name holds after a run. Frameworks that write to their modules define this."""
        raise NotImplementedError

    def kept(self) -> contextlib.AbstractContextManager[None]:
        """Puts back all that runs have changed of the user's."""
        return contextlib.nullcontext()

    def attributes_kept(self) -> contextlib.AbstractContextManager[None]:
        """Puts back only what its modules have cached in themselves, which is cheaper."""
        return contextlib.nullcontext()


def with_distinct_names(found: Iterable[Stored]) -> list[Stored]:
    """Two functions may each call their own module `model`. A name that is taken gets a number."""
    named: dict[str, Stored] = {}
    for one in found:
        name = f"{one.name}#{len(named)}" if one.name in named else one.name
        named[name] = dataclasses.replace(one, name=name)
    return list(named.values())
