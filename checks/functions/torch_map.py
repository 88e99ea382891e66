"""A PyTorch function of real tensors, with its derivatives, in the precision that it can be given."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from checks.functions.base import Arrays, RealMap, to_real
from checks.subjects.base import unsupported_if
from checks.subjects.torch_subject import NO_RULE, pull, scope, to_torch
from refops._oracle import to_numpy


def is_floating(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def doubled(x: Any) -> Any:
    return x.to(torch.complex128 if x.is_complex() else torch.float64) if is_floating(x) else x


class Widening(TorchFunctionMode):
    """Widens the float32 tensors that a function closes over, as they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, leaves = getattr(func, "__name__", ""), pytree.tree_leaves((args, kwargs))
        writes = (
            name.endswith("_")
            and not name.endswith("__")
            or name.startswith(("__i", "__set"))
            or "out" in (kwargs or {})
        )
        if not writes and any(is_floating(x) and x.dtype in (torch.float64, torch.complex128) for x in leaves):
            args, kwargs = pytree.tree_map(doubled, (args, kwargs))
        return func(*args, **kwargs or {})


class _Coarsest(TorchDispatchMode):
    """Finds the coarsest dtype that anything is computed in."""

    eps = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view and any(map(is_floating, pytree.tree_leaves(args))):
            self.eps = max(
                [self.eps, *(torch.finfo(y.dtype).eps for y in pytree.tree_leaves(result) if is_floating(y))]
            )
        return result


def gradients_of(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], again: bool = False
) -> list[Any]:
    with unsupported_if(NO_RULE):
        found = pull(outputs, inputs, cotangents, again)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


class TorchMap(RealMap):
    def __init__(self, function: Callable[..., list[Any]], like: Sequence[Any], device: torch.device) -> None:
        self._function, self._like, self._device = function, like, device
        with scope(device), _Coarsest() as watcher:
            function(*(x.clone() for x in like))
        self.eps = max(watcher.eps, *(torch.finfo(x.dtype).eps for x in like))

    def _tensors(self, xs: Arrays, like: Sequence[Any]) -> list[Any]:
        return [to_torch(x, self._device).to(y.dtype) for x, y in zip(xs, like, strict=True)]

    def values(self, xs: Arrays) -> Arrays:
        with scope(self._device):
            outputs = self._function(*self._tensors(xs, self._like))
        return [to_real(to_numpy(y)) for y in outputs]

    def _pulled(self, tensors: Sequence[Any], cotangents: Arrays, again: bool) -> list[Any]:
        tensors = [x if x.requires_grad else x.requires_grad_() for x in tensors]
        with unsupported_if(NO_RULE):
            outputs = self._function(*tensors)
        return gradients_of(
            outputs, tensors, [g.requires_grad_(again) for g in self._tensors(cotangents, outputs)], again
        )

    def pull(self, xs: Arrays, cotangents: Arrays) -> Arrays:
        with scope(self._device):
            return [to_real(to_numpy(g)) for g in self._pulled(self._tensors(xs, self._like), cotangents, False)]

    def push(self, xs: Arrays, tangents: Arrays) -> Arrays:
        with scope(self._device), forward_ad.dual_level(), unsupported_if(NO_RULE):
            duals = map(forward_ad.make_dual, self._tensors(xs, self._like), self._tensors(tangents, self._like))
            pairs = [forward_ad.unpack_dual(y) for y in self._function(*duals)]
            if all(t is None for _, t in pairs):
                raise RuntimeError("the result carries no forward-mode AD tangent")
            return [to_real(to_numpy(torch.zeros_like(y) if t is None else t.clone())) for y, t in pairs]

    def gradient(self, cotangents: Arrays) -> RealMap:
        return TorchMap(lambda *xs: self._pulled(xs, cotangents, True), self._like, self._device)
