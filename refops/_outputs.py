"""What a sound kernel may do differently from an op's results."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Convention:
    """Results on which sound libraries disagree. `accepts(actual, *arrays, **params)` marks them, in NumPy.

    A `joint` one gets a list of all the outputs and the kernel's `eps` too, and returns a list.
    """

    text: str
    accepts: Callable[..., Any]
    joint: bool = False


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Results go by their positions."""

    optional: tuple[int, ...] = ()  # a kernel may leave these out, or give them without a gradient
    own_dtype: tuple[int, ...] = ()  # these keep the dtype that the op gives them, and not that of its arguments
    any_dtype: tuple[int, ...] = ()  # kernels choose the dtype of these
    quantised: bool = False  # it rounds what it has computed, so a near tie may go either way. It has no derivative.
    signs: Mapping[int, int] = dataclasses.field(default_factory=dict)  # the vectors along this axis have either sign
    # If bases are free: from the results to what is the same for every basis, by name. It gets NumPy or JAX arrays.
    invariants: Callable[..., Mapping[str, Any]] | None = None
    # `no_derivative(*arrays, eps=, **params)` marks the rows or matrices for which it has none, in NumPy.
    no_derivative: Callable[..., Any] | None = None
