"""The one dispatch mode through which refops watches a PyTorch function."""

from collections.abc import Callable
from typing import Any

from checks.frameworks.torch import ops, private

Handler = Callable[[Any, Any, Any], Any]  # runs an op, given its positional and keyword arguments


class EachOp(private.DispatchMode):
    """Gives `handle` each op that computes or moves numbers.

    Views are passed over. An op that is made of others, or that works on a tensor subclass, is seen as its parts.
    """

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.only_shapes_are_computed():
            return func(*args, **kwargs)
        if any(map(private.is_a_wrapper, types)):
            return NotImplemented
        if ops.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if private.is_of_fsdp(func):
            with self:
                return private.run_its_python(func, args, kwargs)
        if getattr(func, "namespace", "") == "prims" and hasattr(func, "impl_aten"):
            with self:
                return func.impl_aten(*args, **kwargs)
        return func(*args, **kwargs) if ops.only_takes_a_view(func) else self._handle(func, args, kwargs)
