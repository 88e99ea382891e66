"""Checks on the arguments that several entry points share."""

import math
import numbers
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import refops
from checks.core.errors import UsageError, unknown
from checks.core.formats import is_floating
from checks.core.words import QUANTITIES_OF_ORDER, Effort, Law
from refops.toolkit import is_array

ALL_CONFIGS = "all"


def several(given: Any, name: str) -> list[Any]:
    """One thing, a list of them, or their names separated by commas."""
    if isinstance(given, str):
        given = given.split(",")
    items = list(given) if isinstance(given, list | tuple | set) else [given]
    if not items:
        raise UsageError(f"`{name}` is empty, so nothing would be checked.")
    return items


def checked_order(order: int) -> int:
    if order not in QUANTITIES_OF_ORDER:
        raise UsageError(f"The order must be 0 (values), 1 or 2, not {order!r}.")
    return order


def parse_effort(given: Any) -> Effort:
    if str(given).strip().lower() not in list(Effort):
        raise unknown("effort", given, Effort)
    return Effort(str(given).strip().lower())


def parse_laws(given: Any) -> list[Law]:
    """True is all of them, and False or an empty list none."""
    if isinstance(given, bool) or (isinstance(given, list | tuple | set) and not given):
        return list(Law) if given else []
    names = [str(name).strip().lower() for name in several(given, "laws")]
    for name in set(names) - set(Law):
        raise unknown("law", name, Law)
    return [law for law in Law if law in names]


def parse_configs(given: Any) -> str | dict[str, str] | None:
    """None, "all", or the settings that are pinned for each tuned kernel."""
    if given is None:
        return None
    if isinstance(given, str) and given.strip().lower() == ALL_CONFIGS:
        return ALL_CONFIGS
    pins = dict(given) if isinstance(given, Mapping) else {}
    if pins and all(isinstance(name, str) and isinstance(text, str) and "=" in text for name, text in pins.items()):
        return pins
    example = '{"my_kernel": "BLOCK=128, num_warps=4"}'
    raise UsageError(f'`configs` is "all", or pins tuned kernels by their names, as {example} does. Not {given!r}.')


def checked_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"The seed must be a whole number, 0 or above, not {seed!r}.")
    return int(seed)


def as_arrays(given: Iterable[Any], may_be_integers: bool = False) -> tuple[Any, ...]:
    """Arrays of NumPy or JAX. Python floats take the dtype of the first floating array."""
    given = list(given)
    for x in given:
        if not is_array(x) and not isinstance(x, int | float | complex):
            raise UsageError(f"Arguments must be arrays, not {type(x).__name__}. Bind anything else with a lambda.")
    like = next((x.dtype for x in given if is_array(x) and is_floating(x)), "float32")
    arrays = tuple(x if is_array(x) else np.asarray(x, like if type(x) is float else None) for x in given)
    if arrays and not may_be_integers and not any(map(is_floating, arrays)):
        raise UsageError("No argument is a floating-point array. Convert the data to float32 or another float dtype.")
    return arrays


def find_op(name: str) -> refops.Op:
    key = name.strip().lower().removeprefix("refops.").replace("-", "_")
    if key not in refops.OPS:
        raise unknown("op", name, refops.OPS, "`refops --list` shows them all")
    return refops.OPS[key]


def deadline_after(budget: Any) -> float:
    """By the system's clock, which worker processes share."""
    if budget is None:
        return math.inf
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) >= 0:
        raise UsageError(f"`budget` is a number of seconds, such as 20, not {budget!r}.")
    return time.time() + float(budget)
