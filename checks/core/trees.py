"""The arrays inside what real models take and return: tokenizer output, dataclasses and other containers."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Path = tuple[Any, ...]  # keys, positions and field names


def _parts(tree: Any) -> list[tuple[Any, Any]] | None:
    """None for a leaf."""
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type) and not callable(tree):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = _parts(tree)
    if parts is None:
        yield path, tree
    for key, part in parts or ():
        yield from leaves(part, (*path, key))


def mapped(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """With each leaf passed through `change`. A container in which nothing changes is not copied."""
    parts = _parts(tree)
    if parts is None:
        return change(path, tree)
    new = {key: mapped(part, change, (*path, key)) for key, part in parts}
    if all(new[key] is part for key, part in parts):
        return tree
    if isinstance(tree, list | tuple):
        return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(list(new.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return type(tree)(new)  # type: ignore[call-arg]
    other = copy.copy(tree)
    for key, part in new.items():
        if isinstance(other, MutableMapping):
            other[key] = part
        else:
            object.__setattr__(other, key, part)  # it may be frozen
    return other


def name_of_path(path: Path) -> str:
    return ".".join(map(str, path))
