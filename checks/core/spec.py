"""What is known of a reference, whether `@op` declared it or it was inferred from examples."""

import bisect
import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from checks.core.domains import Domain
from checks.core.formats import is_floating, narrow
from refops.toolkit import Arg, Outputs, widen

Sizes = Mapping[str, int]
Shapes = tuple[tuple[int, ...], ...]


class Cost(NamedTuple):
    """Of a reference's value, for arguments of some shapes."""

    work: int  # elements that its steps compute in all
    largest: int  # elements in one array
    turns: int  # steps inside loops, counted at each turn


@dataclasses.dataclass(frozen=True)
class Convention:
    """Outputs on which sound libraries disagree. `accepts(outputs, arrays, eps)` marks them in each, in NumPy."""

    text: str
    accepts: Callable[..., Any]


class Meaning(enum.Enum):
    """What an integer or boolean argument of a user's reference is for. That decides which other values it gets."""

    MASK = enum.auto()  # booleans, or zeros and ones
    IDS = enum.auto()  # they pick from a table, as labels do
    POSITIONS = enum.auto()  # each row counts up by one
    ORDER = enum.auto()  # distinct numbers that may stand in any order, as in a page table
    LENGTHS = enum.auto()  # each says how much of its row counts
    OFFSETS = enum.auto()  # they rise from 0 to the size of a dimension
    BOUNDED_OFFSETS = enum.auto()  # the same, but no part may outgrow the examples' longest
    GROUP_SIZES = enum.auto()  # they add up to the size of a dimension
    NUMBERS = enum.auto()  # they are computed with, as quantised weights are


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The reference's parameters are already applied, so cases and judge need to know none of them.

    The defaults are what can be said of a function about which nothing is declared.
    """

    declared: bool = False

    # The arrays, and their dimensions by name.
    args: Mapping[str, Arg] = dataclasses.field(default_factory=dict)
    sizes: Sizes = dataclasses.field(default_factory=dict)
    batch: tuple[str, ...] = ()  # may be empty, or thousands long
    along: tuple[str, ...] = ()  # reduced, normalised or scanned: may be ragged or long
    others: tuple[str, ...] = ()  # may be ragged or 1
    widths: tuple[str, ...] = ()  # kernels are compiled for a few sizes of these, so they vary only in `tiles`
    shared: Mapping[str, str] = dataclasses.field(default_factory=dict)  # each serves a group of another dimension
    # Each counts the blocks of another dimension, which have this size. None is one block for all of it.
    blocks: Mapping[str, tuple[str, int | None]] = dataclasses.field(default_factory=dict)
    tiles: Sequence[Sizes] = ()  # sizes that cross its kernels' tiles, if they are not all alike
    pointers: Mapping[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # what an integer may index
    hollow: bool = False  # `along` may be empty too
    longest: int = 1031  # a prime above the usual largest block, and short enough for a quadratic reference
    fit: Callable[[dict[str, int]], dict[str, int]] | None = None  # sizes that must follow the others
    allowed: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)  # the only sizes, in rising order
    modest: tuple[str, ...] = ()  # a filter's width, a state or a head: `allowed` keeps these near the examples'
    listed: tuple[str, ...] = ()  # the user has said what is allowed for these
    partitions: Mapping[int, str] = dataclasses.field(default_factory=dict)  # what an argument of offsets divides
    row_axes: tuple[int, ...] | None = (-1,)  # the axes of one row; None for all of them

    # Their values.
    domains: Mapping[int, Domain] = dataclasses.field(default_factory=dict)  # by position, beyond those of an op
    meanings: Mapping[int, Meaning] = dataclasses.field(default_factory=dict)  # other integers keep their values
    stored: tuple[int, ...] = ()  # parameters and buffers, which keep their shapes and values
    written: tuple[int, ...] = ()  # may be written to, so no two of their elements may share an address
    pointwise: bool = False  # the arguments meet element by element, though the results may then be reduced
    complex: bool = False
    c99: bool = False  # the whole normal range and the infinities are ordinary
    maskable: bool = False  # -inf is an ordinary mask
    landmarks: tuple[float, ...] = ()  # numbers at which it may have a kink
    ignored_label: int | None = None  # rows with this label are left out
    marks: Mapping[int, int] = dataclasses.field(default_factory=dict)  # the same, inferred: by the labels' position
    gates: frozenset[int] = frozenset()  # the arguments that are made into gates, and so may have either sign
    recurrent: bool = False  # it carries a state along a sequence
    implicit_mask: bool = False  # it hides positions even without a mask argument
    has_slots: bool = False  # it reads a cache, of which some slots hold no token
    arrange: Callable[..., Mapping[int, Any]] | None = None  # from a recipe, arrays and a generator to other arrays
    recipes: tuple[str, ...] = ()  # that only `arrange` knows
    whole: tuple[str, ...] = ()  # `arrange` must see these at their full size

    # Its results.
    elementwise: bool = False  # each element depends on the arguments at its own position alone
    reducible: bool = False  # pointwise, and able to sum its results
    averaged: bool = False  # it takes their mean
    absolute: bool = False  # values are held to an absolute error of eps, not only a relative one
    tails: bool = False  # it is called for its tails, so in float64 no absolute error is allowed
    outputs: Outputs = dataclasses.field(default_factory=Outputs)
    output_names: tuple[str, ...] = ()  # if they are not what the kernel returns, but computed from that
    conventions: Sequence[Convention] = ()
    drop_rate: float | None = None  # the share that a mask hides, if the kernel may draw that for itself

    # For naming a cause.
    power: bool = False  # the first argument is the base of a power
    epsilon: float | None = None  # what it adds to keep clear of 0 / 0

    @property
    def arg_list(self) -> list[Arg]:
        return list(self.args.values())

    @property
    def labels(self) -> int | None:
        """The position of the argument whose labels may be ignored."""
        if self.ignored_label is None:
            return None
        return next(i for i, arg in enumerate(self.arg_list) if arg.ignored)

    def draws_a_mask(self, count: int) -> bool:
        """Whether a kernel that takes so many arrays does."""
        return self.drop_rate is not None and not any(arg.drawn for arg in self.arg_list[:count])

    def adds_a_mask(self, arrays: Sequence[Any]) -> bool:
        return any(arg.additive and is_floating(x) for arg, x in zip(self.arg_list, arrays, strict=False))

    def arranged(self, recipe: str, arrays: Sequence[Any], rng: Any) -> list[Any]:
        """Generated arrays, with what the op needs of them together. Each keeps its dtype."""
        if self.arrange is None or not arrays[0].size:
            return list(arrays)
        replaced = self.arrange(recipe, list(map(widen, arrays)), rng)
        return [narrow(replaced[i], x.dtype) if i in replaced else x for i, x in enumerate(arrays)]

    def all_sizes(self, changes: Sizes) -> dict[str, int]:
        """With some dimensions at other sizes than their usual ones. Groups keep their size if they can."""
        sizes = {name: self.nearest_size(name, n) for name, n in {**self.sizes, **changes}.items()}
        for shared, name in self.shared.items():
            if shared not in changes or sizes[name] % max(sizes[shared], 1):
                group = math.gcd(self.sizes[name] // max(self.sizes[shared], 1), sizes[name])
                sizes[shared] = sizes[name] // max(group, 1)
        for counted, (name, size) in self.blocks.items():
            sizes[counted] = math.ceil(sizes[name] / size) if size else 1
        return sizes | self.fit(sizes) if self.fit else sizes

    def nearest_size(self, name: str, size: int) -> int:
        """The next that is allowed, or the largest. Only the user can forbid an empty dimension."""
        if name not in self.allowed or (size == 0 and name not in self.listed):
            return size
        allowed = self.allowed[name]
        return allowed[min(bisect.bisect_left(allowed, size), len(allowed) - 1)]

    def fewest_along(self, axes: Sequence[int | None], shapes: Shapes) -> int | None:
        """The least size that these axes of the arguments may have. None if it is the one that they have now."""
        sizes = self.sizes_of(shapes)
        if sizes is None:
            return 1
        names = [arg.dims.split()[axis] for arg, axis in zip(self.arg_list, axes, strict=True) if axis is not None]
        fewest = max(self.nearest_size(name, 1) for name in names)
        return fewest if fewest < max(sizes[names[0]], 2) else None

    def sizes_or_axes(self, names: Sequence[str], arrays: Sequence[Any]) -> dict[str, int]:
        """An axis that has no name of its own is called after its argument. A module's own arrays are left out."""
        shapes = tuple(x.shape for x in arrays)
        sizes = self.sizes_of(shapes) if len(shapes) == len(self.args) else None
        if sizes is None:
            return sizes_by_axis(names, shapes)
        given = {name for i, arg in enumerate(self.arg_list) if i not in self.stored for name in arg.dims.split()}
        return {name: n for name, n in sizes.items() if name in given}

    def shapes(self, changes: Sizes | None = None) -> Shapes:
        sizes = self.all_sizes(changes or {})
        return tuple(tuple(sizes[name] for name in arg.dims.split()) for arg in self.arg_list)

    def sizes_of(self, shapes: Shapes) -> dict[str, int] | None:
        """The sizes of the dimensions, if the shapes have the form of the arguments."""
        sizes: dict[str, int] = {}
        for arg, shape in zip(self.arg_list, shapes, strict=True):
            names = arg.dims.split()
            if len(names) != len(shape) or any(sizes.setdefault(n, s) != s for n, s in zip(names, shape, strict=True)):
                return None
        return sizes

    @staticmethod
    def bound_of(index: Arg, shapes: Shapes) -> int:
        """The size of the dimension that an integer argument points into."""
        assert index.bound and index.bound[1] is not None
        return shapes[index.bound[0]][index.bound[1]]

    def axes_of_a_row(self, rank: int) -> tuple[int, ...]:
        if self.row_axes is None or rank == 0:
            return tuple(range(rank))
        return tuple({axis % rank for axis in self.row_axes})


def sizes_by_axis(names: Sequence[str], shapes: Shapes) -> dict[str, int]:
    return {f"{name}[{axis}]": n for name, shape in zip(names, shapes, strict=False) for axis, n in enumerate(shape)}
