"""PyTorch functions and modules over pytrees. A module's parameters count as arguments; the module itself is copied."""

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from checks.core.call import Call, Role, argument_names
from checks.core.case import Operands
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.model import Model, Rule
from checks.frameworks.torch import autograd, dynamo
from checks.frameworks.torch.function import TorchFunction
from checks.frameworks.torch.modules import modules_of
from checks.frameworks.torch.tensors import is_floating_tensor, place_of, wide_dtype
from checks.frameworks.torch.walker import frames_from
from refops.toolkit import to_numpy


def _doubled(x: Any) -> Any:
    return x.to(wide_dtype(x.dtype)) if torch.is_tensor(x) else x


class _Widening(TorchFunctionMode):
    """Widens the float32 tensors that a function closes over, as they are used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        tensors = filter(is_floating_tensor, pytree.tree_leaves((args, kwargs)))
        if not is_in_place and "out" not in kwargs and any(x.dtype == wide_dtype(x.dtype) for x in tensors):
            args, kwargs = pytree.tree_map(_doubled, (args, kwargs))
        return func(*args, **kwargs)


class TorchModel(TorchFunction, Model):
    framework = "torch"
    _wide = False
    _eager = False

    @classmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any]) -> Self:
        names = argument_names(getattr(fn, "forward", fn), len(args), "args[{}]")
        call = Call.of(names, args, {}, lambda x: Role.DATA if is_floating_tensor(x) else Role.SETTING)
        call = call.with_parameters(
            (prefix + name, parameter)
            for prefix, module in modules_of(fn, call)
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        )
        places = [place_of(leaf.value) for leaf in call.leaves if torch.is_tensor(leaf.value)]
        return cls(fn, call, max(places, default="cpu"))

    def _variant(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def given_arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(to_numpy(leaf.value).copy() for leaf in self.call.arrays)

    def on(self, device: str) -> Self:
        return self._variant(device=device, _device=self.find_device(device))

    def widened(self) -> Self:
        """It runs eagerly: a program compiled for float64 would not be the user's anyway."""
        return self._variant(_wide=True, _eager=True)

    def uncompiled(self) -> Self | None:
        return self._variant(_eager=True) if dynamo.is_loaded() else None

    def only_where_wanted(self) -> Self:
        if not any(leaf.value.requires_grad for leaf in self.call.arrays):
            return self
        leaves = [
            dataclasses.replace(leaf, role=Role.FIXED)
            if leaf.role is Role.DATA and not leaf.value.requires_grad
            else leaf
            for leaf in self.call.leaves
        ]
        return self._variant(call=self.call.but(leaves=tuple(leaves)))

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        with dynamo.eagerly() if self._eager else contextlib.nullcontext():
            return super()._evaluate(quantity, operands, inference)

    def flat(self, *arrays: torch.Tensor) -> list[torch.Tensor]:
        """Calls the function on copies of its modules, optimisers and other tensors, with `arrays` in their places."""
        leaves = zip(self.call.arrays, arrays, strict=True)
        copies = {id(leaf.value): x for leaf, x in leaves if leaf.role is Role.PARAMETER}
        modules = modules_of(self.fn, self.call)
        for _, module in modules:
            for x in (*module.parameters(), *module.buffers()):
                if id(x) not in copies:
                    copies[id(x)] = (_doubled(x) if self._wide else x).detach().to(self._device, copy=True)

        def copied(x: Any) -> Any:
            if isinstance(x, torch.nn.Module | torch.optim.Optimizer):
                return copy.deepcopy(x, copies)
            return x.to(self._device, copy=True) if torch.is_tensor(x) else x

        args, kwargs = self.call.rebuild(arrays, copied)
        fn = copy.deepcopy(self.fn, copies) if any(not prefix for prefix, _ in modules) else self.fn
        with _Widening() if self._wide else contextlib.nullcontext():
            return [y for y in pytree.tree_leaves(fn(*args, **kwargs)) if torch.is_tensor(y)]

    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        def gradients(*arrays: torch.Tensor) -> list[torch.Tensor]:
            own = [self.put(g).conj() for g in cotangents]
            found = autograd.differentiable_gradients(self.flat, arrays, range(len(arrays)), own).derivatives
            return [torch.zeros_like(x) if g is None else g.conj() for g, x in zip(found, arrays, strict=True)]

        call = Call.of_arrays({leaf.name: Role.DATA for leaf in self.call.arrays})
        return self._variant(fn=gradients, call=call, _wide=False)

    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        found, previous = [], sys.getprofile()

        def watch(frame: Any, event: str, argument: Any) -> None:
            if event == "call" and frame.f_code is torch.autograd.Function.apply.__code__:
                rule, args = frame.f_locals["cls"], frame.f_locals["args"]
                copies = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
                code = inspect.unwrap(rule.backward).__code__
                written = f"backward at {code.co_filename}:{code.co_firstlineno}"
                found.append(Rule(rule.__name__, frames_from(frame), rule.apply, copies, written))

        with self.scope(), self._settings(), dynamo.eagerly():
            own = [self.put(x).requires_grad_().clone() for x in arrays]
            sys.setprofile(watch)
            try:
                self.flat(*own)
            finally:
                sys.setprofile(previous)
        return found
