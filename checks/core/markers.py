"""`arg` and `one_of`, which say more about an example than its value does."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from checks.core.domains import Domain, Structure
from checks.core.errors import UsageError, unknown
from checks.core.formats import is_floating
from refops.toolkit import is_array


@dataclasses.dataclass(frozen=True, eq=False)
class Described:
    example: Any
    dims: tuple[str, ...] | None
    domain: Domain | None


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf:
    values: tuple[Any, ...]


def arg(
    example: Any,
    dims: str | None = None,
    *,
    low: float | None = None,
    high: float | None = None,
    structure: str | None = None,
    fixed: bool = False,
) -> Any:
    """An example for `verify`, `assert_gradients` or `digits`, with names for its dimensions and bounds on its values.

    Args:
      example: the array. A Python float stands for one float64 number.
      dims: a name for each axis, as in "B T H K". Axes of one name vary together, and `sizes` can restrict them.
      low, high: no generated value lies outside these, and none is NaN.
      structure: symmetric, positive_definite, lower or upper (of the last two axes), unit_rows or probabilities (of
        the last axis), or offsets (integers that rise from 0 to the size of a dimension).
      fixed: keep the example's values, as for a table of cosines. They are cut or repeated for other sizes.
    """
    if type(example) is float:
        example = np.float64(example)
    if not is_array(example):
        raise UsageError(f"`arg` describes an array, not {type(example).__name__}. For a plain value, use `one_of`.")
    names = None if dims is None else tuple(dims.replace(",", " ").split() if isinstance(dims, str) else dims)
    if names is not None and len(names) != len(example.shape):
        raise UsageError(f"The example has shape {tuple(example.shape)}, but {dims!r} names {len(names)} dimension(s).")
    if low is None and high is None and structure is None:
        return Described(example, names, Domain(declared=True, fixed=True) if fixed else None)
    if fixed:
        raise UsageError("With fixed=True no values are generated, so leave out `low`, `high` and `structure`.")
    domain = Domain(_bound(low, -math.inf), _bound(high, math.inf), _structure(structure, example), declared=True)
    if not domain.low <= domain.high:
        raise UsageError(f"No number lies between low={low} and high={high}. Exchange them.")
    return Described(example, names, domain)


def one_of(*values: Any) -> Any:
    """A plain argument for `verify` that takes each of these values in turn, in one process and at the same shapes."""
    if not values:
        raise UsageError("`one_of` needs at least one value, as in one_of(0.0, 0.1).")
    if any(is_array(value) and len(value.shape) for value in values):
        raise UsageError("`one_of` takes plain values. An array is varied anyway: pass it as it is, or through `arg`.")
    return OneOf(values)


def _bound(given: Any, otherwise: float) -> float:
    if given is None:
        return otherwise
    if not isinstance(given, numbers.Real):
        raise UsageError(f"`low` and `high` must be numbers, not {given!r}.")
    return float(given)


def _structure(given: str | None, example: Any) -> Structure | None:
    if given is None:
        return None
    if given not in list(Structure):
        raise unknown("structure", given, Structure)
    structure = Structure(given)
    if not structure.suits(tuple(example.shape), is_floating(example)):
        raise UsageError(
            f"An array of {example.dtype} with shape {tuple(example.shape)} cannot be {given!r}: "
            f"that needs {structure.needs}."
        )
    return structure
