"""Runs a PyTorch reference in its own dtypes, and keeps a float64 *shadow* of every tensor beside it.

The function sees the dtypes that it was written for, so its casts, `autocast` and `finfo` mean what they always do. But
whatever it reads or decides by is the shadow's truth.
"""

from collections.abc import Sequence
from typing import Any, Generic

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.steps import Hook, StepKind, Value
from checks.frameworks.torch import steps
from checks.frameworks.torch.accumulators import Accumulators
from checks.frameworks.torch.flash import FusedBackward
from checks.frameworks.torch.formulas import formula_of, is_quicker_as_a_formula
from checks.frameworks.torch.memory import View, storage_length, whole_storage
from checks.frameworks.torch.modes import ALLOCATIONS, Mode, is_composite, mapped, on_one_device, only_takes_a_view
from checks.frameworks.torch.probe import reads_values
from checks.frameworks.torch.steps import plain_name, tensors_in
from checks.frameworks.torch.tensors import is_floating_tensor
from checks.frameworks.torch.wide_steps import (
    Anchored,
    Gathered,
    Given,
    Viewed,
    WideStep,
    constant_of,
    unless_refused,
)


class UnseenWrite(Exception):
    """A tensor is read that no operation of PyTorch's has written."""


class Shadow(Mode, Generic[Value]):
    """`given` are the operands, each with the hook's value for it. With `on_a_gpu`, TF32 settings count."""

    is_differentiated = False
    lacks_float64 = False  # an op has run in its own dtypes instead

    def __init__(
        self, hook: Hook[Value], given: Sequence[tuple[torch.Tensor, Value]], device: torch.device, on_a_gpu: bool
    ) -> None:
        super().__init__()
        self._hook, self._device, self._on_a_gpu = hook, device, on_a_gpu
        self._storages: Any = WeakIdKeyDictionary()  # for each dtype, the values that were written through each view
        self._constants: dict[str, Value] = {}
        self._before_relu: Any = WeakIdKeyDictionary()
        self._fused, self._accumulators = FusedBackward(hook), Accumulators(hook)
        for x, value in given:
            self.give(x, value)

    def give(self, x: torch.Tensor, value: Value) -> None:
        self._write(x, value, is_new=True)

    def _writes_to(self, x: torch.Tensor) -> list[tuple[View, Value]]:
        """A tensor that the reference closes over is a constant."""
        by_dtype = self._storages.setdefault(x.untyped_storage(), {})
        if x.dtype not in by_dtype:
            whole = whole_storage(x)
            by_dtype[x.dtype] = [(View.of(whole), self._hook.constant(whole.clone()))]
        return by_dtype[x.dtype]

    def _write(self, x: torch.Tensor, value: Value, is_new: bool) -> None:
        if not x.numel() or x._is_zerotensor():
            return
        view = View.of(x)
        if is_new:
            self._storages.setdefault(x.untyped_storage(), {})[x.dtype] = [(view, value)]
            return
        writes = self._writes_to(x)
        if view.is_whole(storage_length(x)):
            writes.clear()
        elif writes and writes[-1][0] == view:
            writes.pop()
        writes.append((view, value))

    def value_of(self, x: torch.Tensor) -> Value:
        if not x.numel() or x._is_zerotensor():  # forward mode has zeros without memory
            return self._hook.constant(torch.zeros(x.shape, dtype=x.dtype))
        writes, view = self._writes_to(x), View.of(x)
        if not writes:
            raise UnseenWrite
        if writes[-1][0] == view:
            return writes[-1][1]
        flat = View((storage_length(x),), (1,), 0, False, False)
        if len(writes) > 1 or writes[0][0] != flat:
            views, values = zip(*writes, strict=True)
            writes[:] = [(flat, self._hook.step(Gathered(views, storage_length(x)), list(values))[0])]
        return self._hook.step(Viewed(view), [writes[0][1]])[0]

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_composite(func) or getattr(func, "namespace", "") == "prims":
            with self:
                return func.decompose(*args, **kwargs) if is_composite(func) else func.impl_aten(*args, **kwargs)
        if only_takes_a_view(func):
            return func(*args, **kwargs)
        args, kwargs = on_one_device(func, args, kwargs)
        name = plain_name(func)
        if is_quicker_as_a_formula(func, args) and (formula := formula_of(func, args, kwargs)):
            with self:
                return formula(*args, **kwargs)
        if reads_values(func, args):
            return self._read(func, args, kwargs)
        if name in ALLOCATIONS or name == "lift_fresh" or steps.is_random(func):
            return self._made(func, args, kwargs)
        if name == "_linalg_check_errors":  # its operand already holds the truth's
            return func(*args, **kwargs)
        return self._compute(func, args, kwargs)

    def read(self, x: torch.Tensor) -> torch.Tensor:
        return self._truth(x)

    def _truth(self, x: Any) -> Any:
        return self._hook.truth_of(self.value_of(x)).to(x.device) if torch.is_tensor(x) else x

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What decides a Python value or a shape is the truth, in every draw."""
        name = plain_name(func)
        if name in ("index", "masked_select"):
            return self._compute(func, args, kwargs, decided=tensors_in(args[1]))
        true_args, true_kwargs = mapped(args, kwargs, self._truth)
        result = func(*true_args, **true_kwargs)

        def adopted(y: Any) -> Any:
            own = y.to(args[0].dtype) if is_floating_tensor(y) else y
            self._write(own, self._hook.constant(y.clone()), is_new=True)
            return own

        if isinstance(result, tuple):
            return tuple(map(adopted, result))
        return adopted(result) if torch.is_tensor(result) else result

    def _made(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Of an op whose numbers do not follow from its operands."""
        name, result = plain_name(func), func(*args, **kwargs)
        for y in steps.outputs_of(func, args, kwargs, result):
            if name in ALLOCATIONS:
                self._storages[y.untyped_storage()] = {y.dtype: []}
            elif name == "lift_fresh" and is_floating_tensor(y) and y.numel() > 1:
                self._write(y, self._hook.step(Given(y, self._device), [])[0], is_new=True)
            else:
                self._write(y, self._hook.constant(y.clone()), is_new=not func._schema.is_mutable)
        return result

    def _inputs(self, func: Any, args: Any, kwargs: Any, decided: Sequence[torch.Tensor]) -> list[Value]:
        name, inputs = plain_name(func), []
        only_its_form = steps.ignores_its_first_operand(name)
        for number, x in enumerate(tensors_in((args, kwargs))):
            if (only_its_form and number == 0) or x is kwargs.get("out"):
                nothing = self._hook.constant(torch.zeros(1, dtype=x.dtype))
                inputs += self._hook.step(Viewed(View(tuple(x.shape), (0,) * x.ndim, 0, False, False)), [nothing])
            elif any(x is y for y in decided):
                inputs.append(self._hook.constant(self._truth(x)))
            elif name == "threshold_backward" and number == 1 and x.untyped_storage() in self._before_relu:
                inputs.append(self._before_relu[x.untyped_storage()])
            else:
                inputs.append(self.value_of(x))
        if (constant := constant_of(func, args)) is not None:
            if repr(constant) not in self._constants:
                self._constants[repr(constant)] = self._hook.constant(np.asarray(constant))
            inputs.append(self._constants[repr(constant)])
        return inputs

    def _compute(self, func: Any, args: Any, kwargs: Any, decided: Sequence[torch.Tensor] = ()) -> Any:
        inputs, written = self._inputs(func, args, kwargs, decided), steps.outputs_of(func, args, kwargs, None)
        parts = self._by_formula(func, args, kwargs)
        states = {id(x): self.value_of(x) for x in written} if parts is not None else {}  # a batch norm's, as updated
        adds_nothing = _fills_gaps(func, args)
        result = steps.run_anywhere(func, args, kwargs)
        outputs = steps.outputs_of(func, args, kwargs, result)
        if not outputs or any(y._is_zerotensor() for y in outputs):
            return result
        step = WideStep(func, args, kwargs, outputs, self._device)
        step.factors = steps.cut_factors(step) if self._on_a_gpu else None
        if adds_nothing:
            step.kind = StepKind.EXACT
        elif self._hook.draws:
            inputs = self._accumulators.revised(func, tensors_in((args, kwargs)), outputs[0], step, inputs)
        modelled = {i: states[id(y)] for i, y in enumerate(outputs) if id(y) in states and is_floating_tensor(y)}
        modelled |= {i: self.value_of(part) for i, part in _modelled(result, outputs, parts).items()}
        if modelled:
            values = self._hook.step(Anchored(step, len(inputs), list(modelled)), [*inputs, *modelled.values()])
        else:
            values = self._hook.step(step, inputs)
        self.lacks_float64 |= step.lacks_float64
        if self.is_differentiated and self._hook.draws:
            values = self._fused.revised(func, args, result, inputs, values)
        for y, value in zip(outputs, values, strict=True):
            self._write(y, value, is_new=not any(y is x for x in written))
            if not is_floating_tensor(y) and y.numel() and func is not torch.ops.aten.view.dtype:
                y.copy_(self._hook.truth_of(value))
        if plain_name(func) == "relu" and View.of(result).is_whole(storage_length(result)):
            self._before_relu[result.untyped_storage()] = inputs[0]  # its result no longer says how near the kink was
        return result

    def _by_formula(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Its result as its formula gives it. Where it has none for these arguments, it is one rounded step."""
        formula = formula_of(func, args, kwargs) if self._hook.draws else None
        if formula is None or not all(x.numel() for x in tensors_in(args) if is_floating_tensor(x)):
            return None
        with unless_refused(), self:
            return formula(*args, **kwargs)
        return None


def _modelled(result: Any, outputs: Sequence[torch.Tensor], parts: Any) -> dict[int, torch.Tensor]:
    """For each floating output that the formula gives too, the formula's tensor."""
    if parts is None:
        return {}
    pairs = zip(result, parts, strict=False) if isinstance(result, tuple) else [(result, parts)]
    alike = [(y, part) for y, part in pairs if is_floating_tensor(y) and is_floating_tensor(part)]
    return {i: part for y, part in alike for i, own in enumerate(outputs) if own is y and y.numel() == part.numel() > 0}


def _fills_gaps(func: Any, args: Any) -> bool:
    """Autograd joins the gradients of slices by adding them up, each among zeros. That rounds nothing."""
    if func is not torch.ops.aten.add.Tensor or not steps.is_in_the_backward_pass():
        return False
    first, second = args[:2]
    return torch.is_tensor(second) and first.shape == second.shape and not (first.bool() & second.bool()).any()
