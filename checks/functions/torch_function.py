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
from torch.utils import _pytree as pytree

from checks.cases.numbers import direction
from checks.errors import UsageError
from checks.functions.base import Arrays, Disturb, Event, Function, RealMap, Rule, to_real
from checks.functions.torch_map import TorchMap, Widening, doubled, gradients_of, is_floating
from checks.functions.torch_recorder import Recorder, stack_from
from checks.subjects.torch_subject import place_of, scope, to_torch, torch_device
from refops._oracle import to_numpy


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
        named = [(name, x) for name, x in zip(self._leaf_names, self._leaves, strict=True) if is_floating(x)]
        named += [(top + name, p) for top, m in self._modules for name, p in m.named_parameters() if p.requires_grad]
        self._originals = [x for _, x in named]
        self.names, self.arrays = [name for name, _ in named], [to_numpy(x).copy() for x in self._originals]
        self.device = max((place_of(x) for x in (*self._originals, *self._leaves) if torch.is_tensor(x)), default="cpu")

    def wants_gradients(self) -> bool:
        return any(x.requires_grad for x in self._originals)

    def _flat(self, tensors: Sequence[Any], device: torch.device, wide: bool = False) -> list[Any]:
        """Calls the function on clones, so that nothing of the caller's is written to."""
        given = iter(tensors)
        moved = [next(given).clone() if is_floating(x) else x for x in self._leaves]
        memo = {id(old): new for old, new in zip(self._originals[::-1], list(given)[::-1], strict=False)}
        for _, module in self._modules:
            for x in (*module.parameters(), *module.buffers()):
                if id(x) not in memo:
                    memo[id(x)] = (doubled(x) if wide else x).detach().to(device, copy=True)
        leaves = [
            copy.deepcopy(x, memo)
            if isinstance(x, torch.nn.Module)
            else x.to(device, copy=not is_floating(x))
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
            with Widening() if wide else contextlib.nullcontext():
                outputs = filter(is_floating, self._flat(joined, device, wide))
            return [torch.stack([y.real, y.imag], -1) if y.is_complex() else y for y in outputs]

        dtypes = [torch.float64 if wide else x.dtype.to_real() for x in self._originals]
        return TorchMap(
            real, [to_torch(to_real(x), device).to(t) for x, t in zip(self.arrays, dtypes, strict=True)], device
        )

    def _whole(self, tensors: list[Any], device: torch.device, seed: int | None) -> tuple[list[Any], list[Any]]:
        outputs = self._flat(tensors, device)
        if seed is None:
            return outputs, []
        rng, floating = np.random.default_rng(seed), list(filter(is_floating, outputs))
        like = [np.dtype(str(y.dtype).removeprefix("torch.")) for y in floating]
        cotangents = [
            to_torch(direction(rng, tuple(y.shape), dtype), y.device) for y, dtype in zip(floating, like, strict=True)
        ]
        found = iter(gradients_of(floating, [x for x in tensors if x.requires_grad], cotangents))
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
