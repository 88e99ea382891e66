"""The modes under which a PyTorch function runs in float64, for finite differences."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from checks.frameworks.torch import ops, private
from checks.frameworks.torch.modes import EachOp
from checks.frameworks.torch.private import pytree
from checks.frameworks.torch.tensors import is_floating_tensor, mapped, wide_dtype


def doubled(x: Any) -> Any:
    return x.to(wide_dtype(x.dtype)) if torch.is_tensor(x) else x


class WideConstants(TorchFunctionMode):
    """Widens the float32 tensors that a function closes over, as they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        if not is_in_place and "out" not in kwargs:
            dtypes = {x.dtype for x in pytree.tree_leaves((args, kwargs)) if is_floating_tensor(x)}
            if {dtype == wide_dtype(dtype) for dtype in dtypes} == {True, False}:
                args, kwargs = pytree.tree_map(doubled, (args, kwargs))
        return func(*args, **kwargs)


def wide_casts() -> EachOp:
    """Every new tensor is in float64, whatever dtype was asked for, and in the backward pass too."""
    return EachOp(_in_float64)


def _in_float64(func: Any, args: Any, kwargs: Any) -> Any:
    if not private.schema_of(func) or ops.retypes(func) or private.schema_of(func).is_mutable:
        return func(*args, **kwargs)
    if not ops.is_random(func, args, kwargs):  # which would draw other numbers
        args, kwargs = mapped(args, kwargs, lambda x: wide_dtype(x) if isinstance(x, torch.dtype) else doubled(x))
    return pytree.tree_map(doubled, func(*args, **kwargs))
