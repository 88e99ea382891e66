"""What the dispatch modes that watch a PyTorch function have in common."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from checks.frameworks.torch import dynamo
from checks.frameworks.torch.steps import plain_name, tensors_in

_COMPOSITE = "CompositeImplicitAutograd"
_RETYPING = ("view_as_real", "view_as_complex", "lift_fresh")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")  # a recurrent cell's gates are such
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class Mode(TorchDispatchMode):
    """Sees inside `torch.cond` too. Any other higher-order op is one step."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.cond:
            return dynamo.take_branch(self, *args)
        return self.watch(func, args, kwargs or {})

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def read(self, x: torch.Tensor) -> torch.Tensor:
        """What Python is to get, when it takes a tensor's numbers out of PyTorch."""
        return x


class Reads(TorchFunctionMode):
    """`tolist` and `numpy` pass by the dispatcher, so they are shown to its mode here."""

    def __init__(self, mode: Mode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            with _disable_current_modes():
                truth = self._mode.read(args[0])
                return func(truth if func is torch.Tensor.tolist else args[0], *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


@functools.cache
def only_takes_a_view(func: Any) -> bool:
    """A view of another dtype, and a tensor that comes in from NumPy, are steps."""
    if plain_name(func) in _RETYPING or func is torch.ops.aten.view.dtype:
        return False
    is_view = getattr(func, "is_view", False) or plain_name(func) in _UNDECLARED_VIEWS
    return is_view or torch.Tag.inplace_view in getattr(func, "tags", ())


@functools.cache
def is_composite(func: Any) -> bool:
    """Such an op is made of others. A mode meets one only where autograd is off."""
    if not plain_name(func) or not torch._C._dispatch_has_kernel(func.name()):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def mapped(args: Any, kwargs: Any, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an op, in which lists are the only containers."""

    def changed(x: Any) -> Any:
        return list(map(change, x)) if isinstance(x, list | tuple) else change(x)

    return list(map(changed, args)), {name: changed(x) for name, x in kwargs.items()}


def on_one_device(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A reference runs on the CPU too, though it makes tensors on a GPU or closes over some."""
    devices = {x.device for x in tensors_in((args, kwargs)) if x.ndim or x.is_cuda}
    if len(devices) < 2 or plain_name(func) == "copy":
        return args, kwargs
    is_in_place = hasattr(func, "_schema") and func._schema.is_mutable
    device = tensors_in(args)[0].device if is_in_place else torch.device("cpu")
    return mapped(args, kwargs, lambda x: x.to(device) if torch.is_tensor(x) else x)
