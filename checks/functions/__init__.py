"""Any JAX or PyTorch function over pytrees, as a function of a flat list of floating arrays."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from checks.devices import start_jax_frugally
from checks.errors import UsageError
from checks.functions.base import Function
from checks.functions.jax_function import JaxFunction


def wrap(fn: Callable[..., Any], args: Sequence[Any]) -> Function:
    if not callable(fn):
        raise UsageError(f"The first argument must be a function, not {type(fn).__name__}.")
    start_jax_frugally()
    torch = sys.modules.get("torch")
    things = [fn, getattr(fn, "__self__", None), *jax.tree.leaves(args)]
    if torch and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in things):
        return importlib.import_module("checks.functions.torch_function").TorchFunction(fn, args)
    return JaxFunction(fn, args)
