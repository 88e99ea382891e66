"""A whole model as its layers: the calls of its modules, and the arrays that pass in and out of them.

These terms are the same for every framework.
"""

import collections
import dataclasses
import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from checks.core.case import Like
from checks.core.formats import Format, formats_of
from checks.program.step import Frame

Key = tuple[str, int]  # a module's path, and which of its calls is meant
WHOLE: Key = ("", -1)  # the function itself
_LOSS = "loss"  # a result that has an entry of this name is trained on that alone


class Side(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    LEAF = enum.auto()  # a parameter or an argument, whose gradient is taken
    BUFFER = enum.auto()  # as it is after the forward pass


class Port(NamedTuple):
    """The place of one array at the edge of a layer."""

    visit: Key
    side: Side
    name: str


class Crossing(NamedTuple):
    """A port's value, or a derivative there. `passes` numbers the backward passes that lead to it."""

    port: Port
    passes: tuple[int, ...] = ()

    @property
    def runs_backward(self) -> bool:
        """The second backward pass runs through the first one in the forward direction."""
        return len(self.passes) % 2 == 1

    @property
    def is_a_result(self) -> bool:
        return self.port.visit == WHOLE and self.port.side is Side.OUTPUT and not self.passes

    @property
    def order(self) -> int:
        return max(self.passes, default=0)

    @property
    def is_a_cotangent(self) -> bool:
        """Whether a backward pass starts with it, so that the model has not computed it."""
        if self.port.side is Side.LEAF:
            return not self.runs_backward
        return self.port.visit == WHOLE and self.runs_backward

    def in_pass(self, number: int) -> "Crossing":
        return Crossing(self.port, (*self.passes, number))


@dataclasses.dataclass(frozen=True, eq=False)
class OnRanks:
    """What the ranks of a run, or the devices of a mesh, each hold in the place of one array."""

    arrays: Sequence[Any]  # by rank. None where a rank has none.
    # If the framework knows how it is sharded, each of the arrays is the whole, and these are the parts of the ranks.
    blocks: Sequence[tuple[slice, ...]] = ()


def by_rank(x: Any, ranks: int) -> list[Any]:
    """Anything but an `OnRanks` is the same on all of them."""
    return list(x.arrays) if isinstance(x, OnRanks) else [x] * ranks


@dataclasses.dataclass(eq=False)
class Visit:
    """One call of a module."""

    key: Key
    kind: str  # its class
    definition: Frame
    settings: Mapping[str, Any]  # its attributes that are plain numbers
    parent: "Visit | None" = None
    children: list["Visit"] = dataclasses.field(default_factory=list)
    ports: dict[Port, Like] = dataclasses.field(default_factory=dict)
    repeated: set[str] = dataclasses.field(default_factory=set)  # inputs that it gets under another name as well
    shared: set[str] = dataclasses.field(default_factory=set)  # inputs that it writes to, or gets in a list or dict
    has_own_gradient: bool = False  # the first backward pass through it is the function's own, as with `jax.grad`
    is_training: bool = False
    autocast: Format | None = None
    compiler: Any = None  # the one that its own code calls
    is_gathered: bool = False  # it is no call, but stands for several that make up one of another model

    @property
    def path(self) -> str:
        return self.key[0]

    def on(self, side: Side) -> dict[str, Like]:
        return {port.name: like for port, like in self.ports.items() if port.side is side}

    def inside(self) -> Iterator["Visit"]:
        """All that it calls, however deep, in order."""
        for child in self.children:
            yield child
            yield from child.inside()

    def formats(self) -> list[Format]:
        """Those in which it is seen to work, or anything that it calls."""
        visits = [self, *self.inside()]
        found = formats_of(like for visit in visits for like in visit.ports.values())
        return found + [visit.autocast for visit in visits if visit.autocast]


class Visits:
    """Builds the tree of visits while a function runs."""

    def __init__(self, fn: Any, name: str) -> None:
        self.whole = self.current = Visit(WHOLE, name, definition_of(fn), {})
        self.by_key = {WHOLE: self.whole}
        self._calls: collections.Counter[str] = collections.Counter()

    def enter(self, path: str, module: Any) -> Visit:
        settings = {name: x for name, x in vars(module).items() if type(x) is float and not name.startswith("_")}
        visit = Visit((path, self._calls[path]), type(module).__name__, definition_of(module), settings, self.current)
        visit.is_training = vars(module).get("training") is True
        self._calls[path] += 1
        self.current.children.append(visit)
        self.current = self.by_key[visit.key] = visit
        return visit

    def outermost_compiled(self) -> list[Key]:
        """The visits whose own code calls a compiler, and that are not inside another such."""
        found, waiting = [], [self.whole]
        while waiting:
            visit = waiting.pop(0)
            if visit.compiler:
                found.append(visit.key)
            else:
                waiting += visit.children
        return found

    def leave(self) -> None:
        self.current = self.current.parent or self.whole


def code_of(fn: Any) -> Any:
    """What runs when a module or function is called."""
    if hasattr(fn, "forward"):
        return fn.forward
    return fn if inspect.isroutine(fn) or hasattr(fn, "__wrapped__") else type(fn).__call__


def definition_of(fn: Any) -> Frame:
    code = getattr(inspect.unwrap(code_of(fn)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def trained_on(ports: list[Port]) -> list[Port]:
    """Those of a function's results from which a backward pass starts."""
    return [port for port in ports if port.name == _LOSS] or ports
