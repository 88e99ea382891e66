"""One set of inputs, and the families that it belongs to."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from checks.core.errors import unknown
from checks.core.layouts import AnyLayout, Layout
from checks.core.shelf import Shelved
from checks.core.words import Law, Quantity, Reach

FAMILIES = {
    "random": "random values: normally distributed, or spread as the examples' are",
    "example": "the example arguments as given",
    "parameters": "other values in a module's parameters",
    "buffers": "other values in a module's fresh buffers, such as running statistics",
    "small": "magnitudes down to 1e-8",
    "large": "magnitudes up to 1e4",
    "zeros": "zeros of either sign, zero rows, all zeros",
    "ties": "equal elements or arguments",
    "kinks": "bounds, halves, whole numbers and their neighbours",
    "nan": "NaN among finite values",
    "large_mean": "rows whose mean dwarfs their spread",
    "tiny_variance": "rows that are nearly constant",
    "one_sign": "rows that are all negative or all positive",
    "constant": "constant rows",
    "masked": "-inf or False masks, whole leading blocks too",
    "ignored": "ignored labels",
    "confident": "rows in which one score, the label's if there is one, is far above the others",
    "shuffled": "positions, indices and tables in another order",
    "shifted": "positions that start later",
    "shortened": "lengths that are shorter than the examples'",
    "stale": "NaN in the slots of a cache that hold no token",
    "outlier": "one element that dwarfs its block",
    "decay": "a state that lasts long, or is soon forgotten",
    "ill_conditioned": "matrices with a condition number of thousands",
    "empty": "an empty batch, empty groups and sequences",
    "single": "dimensions, groups and sequences of size 1",
    "ragged": "sizes on either side of warp and block boundaries",
    "long": "long rows",
    "tall": "thousands of rows",
    "tiled": "all dimensions above 256 at once",
    "powers": "sizes that are powers of two",
    "huge": "each dimension in turn above 65,536",
    "listed": "each size that `sizes` lists",
    "grouped": "fewer key heads than query heads",
    "full": "generated values at the full size of large examples",
    "offset": "views that start inside their buffer, aligned or not",
    "overlapped": "two calls in flight at once",
    "refilled": "the same buffers again, with other numbers",
    "streams": "a result that is read on the caller's stream, with no wait for the device",
    "twice": "a second backward pass",
    "frozen": "each argument in turn without a gradient",
    "linearity": "a law: large and small cotangents and tangents, and rules that can be transposed",
    "wanted": "a law: each gradient alone, and each output alone",
    "batching": "a law: vmap against a loop",
    "staging": "a law: without jit, under checkpoint, in a scan, and PyTorch's opcheck",
    "modes": "a law: each pair of forward and reverse mode (with order=2)",
    "sharding": "a law: a mesh against one device",
    "capture": "a law: a CUDA graph that is replayed (GPU only)",
    "rules": "the reference's own hand-written derivatives",
    "repeated": "thousands of launches on one input",
    "pooled": "a small half-type result, over many calls",
    "independent": "the masks that a kernel draws, over many calls and rows",
    "alone": "one row without its batch (a fact, and never a finding)",
    "strided": "transposed and sliced arrays and cotangents",
    "broadcast": "arrays and cotangents with a stride of 0",
    "inf": "infinities (ordinary for the C99 functions, else extreme)",
    "range": "the whole normal range (ordinary for the C99 functions, else extreme)",
    "subnormal": "subnormal numbers (extreme)",
    "giant": "more than 2^31 elements (GPU only)",
}
_ALIASES = {"size_1": "single", "size1": "single", "zero": "zeros", "tie": "ties", "kink": "kinks", "mask": "masked"}
PLAIN = "random"  # the case that every sound kernel passes, against which the others are read
NOISE = "random.normal"  # normally distributed values, where the plain case follows the examples
EXAMPLE = "example"
STALE, CONFIDENT = "stale", "confident"
GIVEN = "given"  # the name of a case that the user brought
SWEEP = "sweep"  # and of the inputs that a sweep has picked
SIZE_FAMILIES = {"empty", "single", "ragged", "long", "tall", "tiled", "powers", "huge", "grouped", "full", "giant"}
SIZE_FAMILIES |= {"listed"}
SHAPE_FAMILIES = {*SIZE_FAMILIES, "strided", "broadcast", "offset"}
WAYS_OF_CALLING = {"overlapped", "refilled", "streams", "twice", "frozen", "repeated"}
LAWS = {law.value for law in Law}
RULES = "rules"
LAST_ROWS = "giant.end"  # the giant case of which only the rows beyond the limit are judged
LARGEST_ORDINARY = 65_535  # size of a dimension: grids and 16-bit counters end here
_ALWAYS_EDGES = ("empty", "nan", "inf", "range", "subnormal", "giant")
EDGE_FAMILIES = (*_ALWAYS_EDGES, "offset", "huge", "long")  # the last three have ordinary cases too
DEADLIEST = ("giant", "offset")  # the families that are likeliest to kill a device
_ODD_ADDRESSES = ("odd", "far")  # among the variants of the family "offset"


@dataclasses.dataclass(frozen=True)
class Like:
    """The shape and dtype of an array that does not exist."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Operands(NamedTuple):
    """What a quantity is computed from, in any framework's arrays."""

    arrays: Sequence[Any]
    cotangents: Sequence[Any] = ()  # one per floating output
    tangents: Sequence[Any] = ()  # one per array; None where it is held fixed

    def flat(self) -> list[Any]:
        return [x for group in self for x in group if x is not None]

    def map(self, function: Callable[[Any], Any]) -> "Operands":
        return Operands(*([None if x is None else function(x) for x in group] for group in self))

    def signature(self) -> tuple[Any, ...]:
        """Shapes and dtypes, as a key."""
        return tuple(tuple(None if x is None else (x.shape, x.dtype) for x in group) for group in self)


@dataclasses.dataclass(frozen=True, eq=False)
class Case(Shelved):
    """`name` is the families joined by `+`, then `.variant` if there are several."""

    name: str
    arrays: tuple[Any, ...]
    cotangents: tuple[Any, ...] = ()
    tangents: tuple[Any, ...] = ()
    extreme: bool = False
    layouts: tuple[AnyLayout, ...] = ()  # of the arrays; dense if left out
    cotangent_layout: Layout = Layout.DENSE
    float32_softmax: bool = False  # the kernel's value has shown that it has one, so its gradient is held to that
    may_be_measured: bool = True  # if not, nobody asks how small an error would have failed on it

    @property
    def families(self) -> set[str]:
        return families_of(self.name)

    def operands(self, quantity: Quantity) -> Operands:
        return Operands(
            self.arrays,
            self.cotangents if quantity.takes_cotangents else (),
            self.tangents if quantity.takes_tangents else (),
        )

    def with_operands(self, operands: Operands) -> "Case":
        """Its tangents also say which arguments move, so they stay if the operands have none."""
        arrays, cotangents, tangents = map(tuple, operands)
        return dataclasses.replace(self, arrays=arrays, cotangents=cotangents, tangents=tangents or self.tangents)

    def map(self, function: Callable[[Any], Any]) -> "Case":
        return self.with_operands(Operands(self.arrays, self.cotangents, self.tangents).map(function))


def cotangents_for(outputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
    """Those of a kernel's floating outputs. If it has left some out, they are told by their shapes."""
    if len(outputs) >= len(cotangents):
        return cotangents
    waiting = iter(cotangents)
    return [g for y in outputs for g in itertools.islice((g for g in waiting if tuple(g.shape) == tuple(y.shape)), 1)]


def families_of(name: str) -> set[str]:
    return set(name.partition(".")[0].split("+"))


def reach_of(name: str, sizes: Iterable[int]) -> Reach:
    """Of a fault in the case of this name. `sizes` are those of the dimensions that refops has chosen for it."""
    families = families_of(name)
    if families & {EXAMPLE, GIVEN}:
        return Reach.EXAMPLE
    if families.intersection(_ALWAYS_EDGES):
        return Reach.EDGE
    if "offset" in families and any(variant in _ODD_ADDRESSES for variant in name.split(".")):
        return Reach.EDGE
    if families & {"huge", "long"} and max(sizes, default=0) > LARGEST_ORDINARY:
        return Reach.EDGE
    return Reach.ORDINARY


def parse_cases(given: str | Iterable[str] | None, *, extra: Iterable[str] = ()) -> tuple[str, ...]:
    """Families or full case names, in the spelling that they are stored in."""
    if isinstance(given, str):
        given = given.split(",")
    parsed = []
    for text in given or ():
        families, dot, variant = str(text).strip().lower().partition(".")
        parts = [_ALIASES.get(part, part) for part in re.sub("[- ]", "_", families).split("+")]
        for part in set(parts) - {*FAMILIES, *extra}:
            raise unknown("case family", part, [*FAMILIES, *extra])
        parsed.append("+".join(parts) + dot + variant)
    return tuple(parsed)


def matches(name: str, wanted: Iterable[str]) -> bool:
    return any(one == name or ("." not in one and families_of(one) <= families_of(name)) for one in wanted)
