"""Pairs a result with the expected arrays that `assert_close` was given in the place of a reference."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role
from checks.core.devices import is_gpu
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.judge.backends import HOST_ALONE
from checks.kernels.binding import Binding, is_number, kept
from checks.truth.stored import StoredReference
from refops.toolkit import is_array, to_numpy


class Unlike(Exception):
    """The two are not made alike."""


def _is_a_list_of_numbers(thing: Any) -> bool:
    return isinstance(thing, list | tuple) and all(
        is_number(x) or isinstance(x, np.generic) or _is_a_list_of_numbers(x) for x in thing
    )


def _parts(thing: Any) -> dict[str, Any] | None:
    """Of a container, each under the text that picks it. None for anything else."""
    if isinstance(thing, Mapping):
        return {f"[{key!r}]": part for key, part in thing.items()}
    if isinstance(thing, list | tuple):
        return {f"[{i}]": part for i, part in enumerate(thing)}
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return {f".{field.name}": getattr(thing, field.name) for field in dataclasses.fields(thing)}
    leaves = jax.tree_util.tree_leaves_with_path(thing)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves} if leaves and leaves[0][0] else None


def _as_an_array(thing: Any, path: str) -> Any:
    if is_array(thing):
        return thing
    try:
        found = np.asarray(thing)
        return found if found.dtype.kind in "biufc" else found.astype(float)
    except (TypeError, ValueError):
        raise UsageError(
            f"expected{path} is {type(thing).__name__}, which is neither an array nor a list of numbers of one shape."
        ) from None


def pairs_of(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each array of the result, with its path and the array that is expected. A Python number fills a whole one."""
    own, others = (None if is_array(thing) else _parts(thing) for thing in (actual, expected))
    if is_array(actual) or is_number(actual) or (_is_a_list_of_numbers(actual) and is_array(expected)):
        if expected is None or (others is not None and not isinstance(expected, list | tuple)):
            raise Unlike(f"result{path} is an array, where {type(expected).__name__} is expected.")
        x, y = _as_an_array(actual, path), _as_an_array(expected, path)
        yield path, x, np.broadcast_to(y, tuple(x.shape)) if is_number(expected) else y
    elif own is not None and others is not None and own.keys() == others.keys():
        for key, part in own.items():
            yield from pairs_of(part, others[key], path + key)
    elif own is not None and others is not None:
        lone = sorted(own.keys() ^ others.keys())[0]
        raise Unlike(f"Only the {'result' if lone in own else 'expected one'} has a part {path}{lone}.")
    elif own is not None or others is not None or is_array(expected) or actual != expected:
        raise Unlike(
            f"result{path} is {type(actual).__name__}, and is not the {type(expected).__name__} that is expected."
        )


def _dtype_of(x: Any) -> np.dtype:
    """Of any framework's array."""
    return np.dtype(getattr(x.dtype, "name", str(x.dtype)).removeprefix("torch."))


def in_one_kind(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Integers beside floats become float64, and real numbers that are expected of a complex result become complex."""
    own, other = _dtype_of(actual), _dtype_of(expected)
    if is_floating(expected) and not is_floating(actual):
        return to_numpy(actual).astype(float), expected
    if own.kind == "c" and other.kind != "c":
        return actual, to_numpy(expected).astype(np.complex64 if other == np.float32 else complex)
    if is_floating(actual) and not is_floating(expected):
        return actual, to_numpy(expected).astype(float)
    if (own.kind == "b") != (other.kind == "b"):
        return to_numpy(actual).astype(int), to_numpy(expected).astype(int)
    return actual, expected


def bound(actual: Any, expected: Any, device: str, name: str) -> Binding:
    """For one pair of the same kind. The result's own dtype is due, unless it is real and should be complex."""
    own, other = _dtype_of(actual), _dtype_of(expected)
    arrays = (kept(expected, device),)
    reference = StoredReference(arrays, [other if other.kind == "c" and own.kind != "c" else own], [name])
    reference.needs_the_host = not is_gpu(device) and arrays[0].size <= HOST_ALONE.largest
    return Binding(reference=reference, call=Call.of_arrays({name: Role.DATA}), examples=arrays)
