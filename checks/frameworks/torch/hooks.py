"""Notices what no dispatch mode sees: calls of modules, of the compiler, and of kernels outside PyTorch.

Each is noticed in the current thread alone, and nothing is put on the user's own objects. A hook that noticed nothing
would turn a fault into an OK, so each is tried on a *canary* before its first use.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from checks.core.errors import UsageError
from checks.core.formats import Format
from checks.core.patching import intercepted
from checks.frameworks.torch import private
from checks.frameworks.torch.private import Hook
from checks.frameworks.torch.tensors import numpy_dtype

# Triton, CuPy and NumPy get at a tensor's memory through these.
_WAYS_OUT = ("data_ptr", "numpy", "tolist", "__dlpack__")


def changed_in_pytorch(what: str) -> UsageError:
    return UsageError(
        f"refops cannot see {what} in PyTorch {torch.__version__}, so its verdicts could not be trusted. "
        "Upgrade refops, or use an earlier PyTorch."
    )


def _proved_by(canary: Callable[[], Any], what: str) -> Callable[[Callable[..., Hook]], Callable[..., Hook]]:
    """Makes a hook raise unless it notices the `canary`. Its first argument is the function that it tells."""

    def proved(hook: Callable[..., Hook]) -> Callable[..., Hook]:
        @functools.cache
        def prove() -> None:
            noticed: list[Any] = []
            with private.no_dispatch_modes(), private.no_function_modes(), torch.inference_mode(False):
                with torch.enable_grad(), hook(lambda *given: noticed.append(given)):
                    canary()
            if not noticed:
                raise changed_in_pytorch(what)

        @functools.wraps(hook)
        def checked(*args: Any, **kwargs: Any) -> Hook:
            prove()
            return hook(*args, **kwargs)

        return checked

    return proved


def _one() -> torch.Tensor:
    return torch.ones((), device="cpu", requires_grad=True)


class _Canary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


def _call_compiled() -> None:
    with torch.compiler.set_stance("force_eager"):
        torch.compile(lambda: None, backend="eager")()


def _enter_autocast() -> None:
    with torch.autocast("cpu"):
        pass


@_proved_by(lambda: torch.nn.Identity()(None), "the calls of modules")
def module_calls(handle: Callable[..., Any]) -> Hook:
    """`handle(call, module, *args, **kwargs)` stands around each, so a module's own hooks are inside it."""
    return intercepted(torch.nn.Module, "__call__", handle)


@_proved_by(lambda: _one().data_ptr(), "the launches of kernels")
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


@_proved_by(_call_compiled, "the calls of compiled functions")
def compiled_calls(notice: Callable[[Any], None]) -> Hook:
    """`notice` gets the compiler of each compiled function that is called: a decorator with the user's options."""
    return private.compiled_calls(notice)


@_proved_by(_enter_autocast, "autocast")
def autocasts(notice: Callable[[], None]) -> Hook:
    def handle(enter: Any, context: Any) -> Any:
        entered = enter(context)
        notice()
        return entered

    return intercepted(torch.autocast, "__enter__", handle)


@_proved_by(lambda: _one().backward(), "backward passes")
def backward_calls(notice: Callable[[], None]) -> Hook:
    def handle(backward: Any, *args: Any, **kwargs: Any) -> Any:
        notice()
        return backward(*args, **kwargs)

    return intercepted(torch.autograd, "backward", handle)


def optimiser_steps(notice: Callable[[torch.optim.Optimizer], None]) -> Hook:
    """`notice` gets each optimiser just before its step."""
    thread = threading.get_ident()

    def handle(optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            notice(optimiser)

    return register_optimizer_step_pre_hook(handle)


@_proved_by(lambda: _Canary.apply(_one()), "hand-written backward passes")
def custom_functions(notice: Callable[[Any, Any, Any], None], under_no_grad: bool = False) -> Hook:
    """`notice` gets the class, arguments and frame of each `autograd.Function` that is applied with gradients on.

    With `under_no_grad` it gets the others too, such as those in the forward pass of a reentrant checkpoint.
    """
    return private.applied_functions(notice, under_no_grad)


@contextlib.contextmanager
def plain_higher_order_ops() -> Iterator[None]:
    """Runs `torch.cond` as an `if`, and flex attention as its formula. Only so can their steps be seen."""

    def branch(call: Any, op: Any, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        return (if_true if predicate else if_false)(*operands)

    with intercepted(type(torch.ops.higher_order.cond), "__call__", branch), private.unfused_flex_attention():
        with _causal_biases_unwatched():
            yield


def _causal_biases_unwatched() -> Hook:
    """PyTorch cannot make one under a dispatch mode. It holds no numbers, so nothing is missed."""

    def make(new: Any, *args: Any, **kwargs: Any) -> Any:
        with private.no_dispatch_modes():
            return new(*args, **kwargs)

    module = sys.modules.get("torch.nn.attention.bias")  # importing it takes seconds
    return intercepted(module.CausalBias, "__new__", make) if module else contextlib.nullcontext()


def autocast_format() -> Format | None:
    for kind in ("cuda", "cpu"):
        if torch.is_autocast_enabled(kind):
            return Format.of(numpy_dtype(torch.get_autocast_dtype(kind)))
    return None
