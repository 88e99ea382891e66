"""Notices what no dispatch mode sees: calls of modules, of the compiler, and of kernels outside PyTorch.

Each is noticed in the current thread alone, and nothing is put on the user's own objects.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from checks.core.formats import Format
from checks.core.patching import intercepted
from checks.frameworks.torch import dynamo
from checks.frameworks.torch.tensors import numpy_dtype

# Triton, CuPy and NumPy get at a tensor's memory through these.
_WAYS_OUT = ("data_ptr", "numpy", "tolist", "__dlpack__")


def module_calls(handle: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """`handle(call, module, *args, **kwargs)` stands around each, so a module's own hooks are inside it."""
    return intercepted(torch.nn.Module, "__call__", handle)


@contextlib.contextmanager
def handouts(notice: Callable[[torch.Tensor, bool], None]) -> Iterator[None]:
    """`notice` gets each tensor whose numbers leave PyTorch, and whether they can be overwritten from there."""

    def handle(method: Any, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        notice(x, method.__name__ != "tolist")
        return method(x, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in _WAYS_OUT:
            stack.enter_context(intercepted(torch.Tensor, name, handle))
        yield


def compiled_calls(notice: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`notice` gets the compiler of each compiled function that is called: a decorator with the user's options."""

    def handle(choose: Any, callback: Any) -> Any:
        if callback:  # `torch.compiler.disable` comes this way too, without one
            notice(sys._getframe(2).f_locals["self"])
        return choose(callback)

    if not dynamo.is_loaded():
        return contextlib.nullcontext()
    return intercepted(torch._dynamo.eval_frame, "_callback_from_stance", handle)


def plain_branches() -> contextlib.AbstractContextManager[None]:
    """Runs `torch.cond` as an `if`. Without Dynamo, it cannot be differentiated otherwise."""

    def handle(call: Any, op: Any, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        return (if_true if predicate else if_false)(*operands)

    return intercepted(type(torch.ops.higher_order.cond), "__call__", handle)


def autocasts(notice: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    def handle(enter: Any, context: Any) -> Any:
        entered = enter(context)
        notice()
        return entered

    return intercepted(torch.autocast, "__enter__", handle)


def backward_calls(notice: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    def handle(backward: Any, *args: Any, **kwargs: Any) -> Any:
        notice()
        return backward(*args, **kwargs)

    return intercepted(torch.autograd, "backward", handle)


@contextlib.contextmanager
def no_vendor_libraries() -> Iterator[None]:
    """Their recurrent layers are single ops, which cannot be run again in float64."""
    cudnn, mkldnn = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    torch._C._set_cudnn_enabled(False)  # PyTorch's own test helpers forbid assigning to those two
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


def autocast_format() -> Format | None:
    for kind in ("cuda", "cpu"):
        if torch.is_autocast_enabled(kind):
            return Format.of(numpy_dtype(torch.get_autocast_dtype(kind)))
    return None


def custom_functions(
    notice: Callable[[Any, Any, Any], None], under_no_grad: bool = False
) -> contextlib.AbstractContextManager[None]:
    """`notice` gets the class, arguments and frame of each `autograd.Function` that is applied with gradients on.

    With `under_no_grad` it gets the others too, such as those in the forward pass of a reentrant checkpoint.

    Users keep `Function.apply` in variables, so it cannot be replaced, and from PyTorch 2.14 it has no Python in it.
    But it asks the class for its `_backward_cls`, then switches gradients off, and then asks for its `forward`.
    """
    being_applied = None

    def noticed(function: Any, forward: Callable[..., Any], *args: Any) -> Any:
        has_a_context = bool(args) and isinstance(args[0], torch.autograd.function.BackwardCFunction)
        notice(function, args[1:] if has_a_context else args, sys._getframe(1))
        return forward(*args)

    def handle(look_up: Any, function: Any, name: str) -> Any:
        nonlocal being_applied
        found = look_up(function, name)
        if name == "_backward_cls" and (under_no_grad or torch.is_grad_enabled()):
            being_applied = function
        elif name == "forward" and function is being_applied:
            being_applied = None
            return functools.partial(noticed, function, found)
        return found

    return intercepted(torch.autograd.function.FunctionMeta, "__getattribute__", handle)
