"""Holds a value from a JSON or TOML file to its type, so that the text "false" is never read as true."""

import math
import reprlib
from typing import Any

Types = type | tuple[type, ...]
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a table"}
_LARGEST_COUNT = 2**64  # nothing that refops counts is larger, and a far larger number is no float


def require(name: str, value: Any, types: Types, items: Types | None = None) -> Any:
    """Returns the value, or raises ValueError. `items` are the types of what a list or table holds."""
    allowed = types if isinstance(types, tuple) else (types,)
    is_out_of_range = (type(value) is float and not math.isfinite(value)) or (
        type(value) is int and abs(value) > _LARGEST_COUNT
    )
    if type(value) not in allowed or is_out_of_range:
        shown = "missing" if value is None else reprlib.repr(value)
        raise ValueError(f"{name} is {shown}, where {_NAMES[allowed[0]]} is due")
    if items is not None:
        for item in value.values() if isinstance(value, dict) else value:
            require(f"an item of {name}", item, items)
    return value
