"""Runs ops at little cost, on *hollow* tensors: they have addresses, which nothing reads or writes."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.core.errors import TooLarge
from checks.frameworks.torch import ops, private
from checks.frameworks.torch.steps import operands_of, run_anywhere
from checks.frameworks.torch.tensors import is_plain, mapped

_MOST_COMPUTED = 2**24  # elements; a larger result is hollow, whatever it is made from
_MOST_REMEMBERED = 2**14  # results in `_shapes_of_results`, which would otherwise grow for as long as the process runs

_shapes_of_results: dict[Hashable, Any] = {}  # PyTorch works most of them out in Python, which is slow


class NeedsValues(Exception):
    """The function reads a value that a hollow tensor does not have."""


class Hollows:
    """The hollow tensors of one run. An op on one of them only gets its shapes."""

    def __init__(self) -> None:
        self._storages: Any = WeakIdKeyDictionary()

    def __contains__(self, x: torch.Tensor) -> bool:
        return x.untyped_storage() in self._storages

    def make(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> torch.Tensor:
        try:
            x = torch.empty(shape, dtype=dtype) if strides is None else torch.empty_strided(shape, strides, dtype=dtype)
        except RuntimeError as error:
            raise TooLarge(f"An array of shape {tuple(shape)} does not fit into memory.") from error
        self._storages[x.untyped_storage()] = True
        return x

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not any(x in self for x in operands_of(func, args, kwargs)) and not _is_large(func, args, kwargs):
            return run_anywhere(func, args, kwargs)
        if ops.only_checks(func):
            return None
        like, written = _meta(func, args, kwargs), ops.written_by(func, args, kwargs)
        if empty := ops.empty_on_the_cpu(func, args, kwargs):
            like = tuple(y.new_empty(0) if i in empty else y for i, y in enumerate(like))
        for x in written:
            self._storages[x.untyped_storage()] = True
        schema = private.schema_of(func)
        if schema and any(result.alias_info and result.alias_info.is_write for result in schema.returns):
            return written[0] if torch.is_tensor(like) else tuple(written)
        if torch.is_tensor(like):
            return self.make(like.shape, like.dtype, like.stride())
        return private.pytree.tree_map_only(torch.Tensor, lambda y: self.make(y.shape, y.dtype, y.stride()), like)


def _is_large(func: Any, args: Any, kwargs: Any) -> bool:
    """An op that has no shapes to give, or that refuses these, says so when it is run."""
    if ops.shaping(func, args) or ops.takes_numbers_in(func):
        return False
    try:
        results = private.pytree.tree_leaves(_meta(func, args, kwargs))
    except (NeedsValues, RuntimeError):
        return False
    return any(torch.is_tensor(y) and y.numel() > _MOST_COMPUTED for y in results)


def _form(x: Any) -> Any:
    if torch.is_tensor(x) and not is_plain(x):  # a sparse one
        raise NeedsValues
    return (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else (type(x), x)


def _as_meta(x: Any) -> Any:
    if torch.is_tensor(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _meta(func: Any, args: Any, kwargs: Any) -> Any:
    """Its result, in tensors that have no memory."""
    key = func, repr(mapped(args, kwargs, _form))
    if key not in _shapes_of_results:
        if len(_shapes_of_results) > _MOST_REMEMBERED:
            _shapes_of_results.clear()
        args, kwargs = mapped(args, kwargs, _as_meta)
        try:
            ops.require_values_that_fit(func, args)
            _shapes_of_results[key] = func(*args, **kwargs)
        except NotImplementedError as error:
            raise NeedsValues from error
    return _shapes_of_results[key]
