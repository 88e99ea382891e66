"""What an op accepts: its arrays, their dimensions and their domains. Test inputs are generated from this."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

Params = Mapping[str, Any]
# From the name of a recipe, the generated arrays, a generator and the op's parameters to the arrays that are replaced.
Arrange = Callable[[str, list[np.ndarray], np.random.Generator, Params], Mapping[int, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Arg:
    """One array argument.

    `data` takes every kind of hard value, a `factor` stays near 1 so that products stay in range, and a `weight` stays
    moderate. Kernels may leave out the gradient of a `target`. An `index` is an integer below the size of the
    dimension that `bound` names as (argument, axis); an axis of None stands for the op's `axis` parameter. Without a
    bound, the op's `arrange` makes it.
    """

    dims: str = "N"
    role: Literal["data", "factor", "weight", "target", "index", "mask"] = "data"
    low: float = -math.inf
    high: float = math.inf
    bound: tuple[int, int | None] | None = None
    maskable: bool = True  # if the op is
    ignored: str = ""  # of labels: the parameter that holds the label of rows to leave out
    keyed: bool = False  # its last axis but one runs over the keys that the op's mask hides
    also: tuple[str, ...] = ()  # its dimensions if an example has fewer or more axes
    dtype: str = ""  # that kernels take it in, whatever they compute in
    structure: str | Callable[[Params], str] = ""  # as `checks.arg` takes it
    finite: bool = False  # libraries do not say what NaN or an infinity in it gives
    additive: bool = False  # of a mask: it may be floating instead, and is then added to what it masks
    drawn: str = ""  # of a mask that a kernel may draw for itself: the parameter with the share that it hides

    @property
    def floating(self) -> bool:
        return self.role not in ("index", "mask")

    def over(self, dims: str, *also: str) -> "Arg":
        return dataclasses.replace(self, dims=dims, also=also)


VERY_LONG = 70_001  # float16 cannot count that far

REAL = Arg()
POSITIVE = Arg(low=0)
UNIT = Arg(low=0, high=1)
SIGNED_UNIT = Arg(low=-1, high=1)
FACTOR = Arg(role="factor")
WEIGHT = Arg(role="weight")
TARGET = Arg(role="target")
PROBABILITY = Arg(role="target", low=0, high=1)
MASK = Arg(role="mask")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arrays of an op. Dimension names are separated by spaces."""

    args: Mapping[str, Arg]
    sizes: Mapping[str, int]
    batch: str = ""  # may be empty, or thousands long
    along: str = ""  # reduced, normalised or scanned: may be ragged or long
    others: str = ""  # may be ragged or 1
    widths: str = ""  # kernels are compiled for a few sizes of these, so they vary only in `tiles`
    shared: Mapping[str, str] = dataclasses.field(default_factory=dict)  # each serves a group of another dimension
    blocks: Mapping[str, str] = dataclasses.field(default_factory=dict)  # each counts the blocks of another dimension
    # Sizes that cross its kernels' tiles, if they are not all alike.
    tiles: Callable[[Params], Sequence[Mapping[str, int]]] = lambda params: ()
    hollow: bool = False  # `along` may be empty too
    longest: int = 8195
    fit: Callable[[dict[str, int], Params], dict[str, int]] | None = None  # sizes that parameters dictate
    rows: tuple[int, ...] = (-1,)  # the axes of one row, for an op without an `axis` parameter
    elementwise: bool = False
    complex: bool = False
    c99: bool = False  # the whole normal range and the infinities are ordinary
    maskable: bool = False  # -inf is an ordinary mask
    implicit_mask: Callable[[Params], Any] = lambda params: False  # whether it hides positions as a mask does
    recurrent: bool = False  # it carries a state along a sequence
    has_slots: bool = False  # it reads a cache, of which some slots hold no token
    power: bool = False  # the first argument is the base of a power, which fast math takes the logarithm of
    arrange: Arrange | None = None  # for arrays that depend on each other, or on the parameters
    recipes: tuple[str, ...] = ()  # its own cases, also tried at large sizes. `arrange` makes them of plain numbers.
    whole: str = ""  # `arrange` must see these at their full size, where a large array is a repeated block


def elementwise(
    *, complex: bool = False, c99: bool = False, maskable: bool = False, power: bool = False, **args: Arg
) -> Inputs:
    return Inputs(
        args,
        {"N": 1024},
        batch="N",
        along="N",
        longest=VERY_LONG,
        elementwise=True,
        complex=complex,
        c99=c99,
        maskable=maskable,
        power=power,
    )


def rows(x: Arg = REAL, *, extra: Mapping[str, Arg] | None = None, **traits: Any) -> Inputs:
    """A matrix `x` of N rows and D columns, and any further arrays."""
    return Inputs({"x": x.over("N D"), **(extra or {})}, {"N": 8, "D": 64}, batch="N", along="D", **traits)
