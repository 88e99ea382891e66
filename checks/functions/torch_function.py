"""PyTorch functions and modules over pytrees. A module's parameters count as arguments; the module itself is copied."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from checks.cases.numbers import direction
from checks.errors import UsageError
from checks.functions.base import Arrays, Disturb, Event, Function, RealMap, Rule, to_real
from checks.functions.torch_recorder import Recorder, stack_from
from checks.subjects.base import unsupported_if
from checks.subjects.torch_subject import NO_RULE, place_of, pull, scope, to_torch, torch_device
from refops._oracle import to_numpy


def _is_floating(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _doubled(x: Any) -> Any:
    return x.to(torch.complex128 if x.is_complex() else torch.float64) if _is_floating(x) else x


class _Widening(TorchFunctionMode):
    """Widens the float32 tensors that a function closes over, as they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, leaves = getattr(func, "__name__", ""), pytree.tree_leaves((args, kwargs))
        writes = (
            name.endswith("_")
            and not name.endswith("__")
            or name.startswith(("__i", "__set"))
            or "out" in (kwargs or {})
        )
        if not writes and any(_is_floating(x) and x.dtype in (torch.float64, torch.complex128) for x in leaves):
            args, kwargs = pytree.tree_map(_doubled, (args, kwargs))
        return func(*args, **kwargs or {})


class _Coarsest(TorchDispatchMode):
    """Finds the coarsest dtype that anything is computed in."""

    eps = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view and any(map(_is_floating, pytree.tree_leaves(args))):
            self.eps = max(
                [self.eps, *(torch.finfo(y.dtype).eps for y in pytree.tree_leaves(result) if _is_floating(y))]
            )
        return result


def _gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], again: bool = False
) -> list[Any]:
    with unsupported_if(NO_RULE):
        found = pull(outputs, inputs, cotangents, again)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


class _TorchMap(RealMap):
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
        return _gradients(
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
        return _TorchMap(lambda *xs: self._pulled(xs, cotangents, True), self._like, self._device)


class TorchFunction(Function):
    framework = "torch"

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__(fn, args)
        owner = getattr(fn, "__self__", fn)
        self._modules = [
            (f"{name}.", x)
            for name, x in zip(self._leaf_names, self._leaves, strict=True)
            if isinstance(x, torch.nn.Module)
        ]
        self._modules += [("", owner)] if isinstance(owner, torch.nn.Module) else []
        named = [(name, x) for name, x in zip(self._leaf_names, self._leaves, strict=True) if _is_floating(x)]
        named += [(top + name, p) for top, m in self._modules for name, p in m.named_parameters() if p.requires_grad]
        self._originals = [x for _, x in named]
        self.names, self.arrays = [name for name, _ in named], [to_numpy(x).copy() for x in self._originals]
        self.device = max((place_of(x) for x in (*self._originals, *self._leaves) if torch.is_tensor(x)), default="cpu")

    def wants_gradients(self) -> bool:
        return any(x.requires_grad for x in self._originals)

    def _flat(self, tensors: Sequence[Any], device: torch.device, wide: bool = False) -> list[Any]:
        """Calls the function on clones, so that nothing of the caller's is written to."""
        given = iter(tensors)
        moved = [next(given).clone() if _is_floating(x) else x for x in self._leaves]
        memo = {id(old): new for old, new in zip(self._originals[::-1], list(given)[::-1], strict=False)}
        for _, module in self._modules:
            for x in (*module.parameters(), *module.buffers()):
                if id(x) not in memo:
                    memo[id(x)] = (_doubled(x) if wide else x).detach().to(device, copy=True)
        leaves = [
            copy.deepcopy(x, memo)
            if isinstance(x, torch.nn.Module)
            else x.to(device, copy=not _is_floating(x))
            if torch.is_tensor(x)
            else x
            for x in moved
        ]
        fn = copy.deepcopy(self.fn, memo) if self._modules and not self._modules[-1][0] else self.fn
        return [y for y in pytree.tree_leaves(fn(*jax.tree.unflatten(self._tree, leaves))) if torch.is_tensor(y)]

    def real_map(self, wide: bool) -> RealMap:
        device = torch_device(self.device)

        def real(*xs: Any) -> list[Any]:
            joined = [
                torch.complex(x[..., 0], x[..., 1]) if a.dtype.kind == "c" else x
                for x, a in zip(xs, self.arrays, strict=True)
            ]
            with _Widening() if wide else contextlib.nullcontext():
                outputs = filter(_is_floating, self._flat(joined, device, wide))
            return [torch.stack([y.real, y.imag], -1) if y.is_complex() else y for y in outputs]

        dtypes = [torch.float64 if wide else x.dtype.to_real() for x in self._originals]
        return _TorchMap(
            real, [to_torch(to_real(x), device).to(t) for x, t in zip(self.arrays, dtypes, strict=True)], device
        )

    def _whole(self, tensors: list[Any], device: torch.device, seed: int | None) -> tuple[list[Any], list[Any]]:
        outputs = self._flat(tensors, device)
        if seed is None:
            return outputs, []
        rng, floating = np.random.default_rng(seed), list(filter(_is_floating, outputs))
        like = [np.dtype(str(y.dtype).removeprefix("torch.")) for y in floating]
        cotangents = [
            to_torch(direction(rng, tuple(y.shape), dtype), y.device) for y, dtype in zip(floating, like, strict=True)
        ]
        found = iter(_gradients(floating, [x for x in tensors if x.requires_grad], cotangents))
        return outputs, [next(found) if x.requires_grad else x.new_zeros(0) for x in tensors]

    def _arguments(self, device: torch.device, seed: int | None) -> list[Any]:
        wanted = [x.requires_grad or (seed is not None and not self.wants_gradients()) for x in self._originals]
        return [to_torch(x, device).requires_grad_(w) for x, w in zip(self.arrays, wanted, strict=True)]

    def run(self, device: str, seed: int | None) -> tuple[Arrays, Arrays]:
        place = torch_device(device)
        with scope(place):
            tensors = self._arguments(place, seed)
            outputs, gradients = self._whole(tensors, place, seed)
        if (places := {place_of(y) for y in outputs}) and device not in places:
            raise UsageError(
                f"{self.name} computed on {places.pop()} when given tensors on {device}. Do not pin a device."
            )
        return list(map(to_numpy, outputs)), list(map(to_numpy, gradients))

    def record(self, device: str, seed: int | None, disturb: Disturb | None = None) -> list[Event]:
        place = torch_device(device)
        with scope(place), torch.autograd.set_multithreading_enabled(False):
            tensors, recorder = self._arguments(place, seed), Recorder(disturb)
            recorder.begin(self.names, tensors)
            with recorder:
                outputs, gradients = self._whole(tensors, place, seed)
            return recorder.finish([*outputs, *gradients])

    def rules(self) -> list[Rule]:
        found, previous, place = [], sys.getprofile(), torch_device(self.device)

        def watch(frame: Any, event: str, argument: Any) -> None:
            if event == "call" and frame.f_code is torch.autograd.Function.apply.__code__:
                rule, args = frame.f_locals["cls"], frame.f_locals["args"]
                copies = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
                code = inspect.unwrap(rule.backward).__code__
                call = Event(rule.__name__, [], [], [], stack_from(frame))
                found.append(Rule(call, rule.apply, copies, f"backward at {code.co_filename}:{code.co_firstlineno}"))

        with scope(place):
            sys.setprofile(watch)
            try:
                self._flat(self._arguments(place, 0), place)
            finally:
                sys.setprofile(previous)
        return found
