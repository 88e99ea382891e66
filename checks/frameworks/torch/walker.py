"""Watches the ATen operations of a run, and gives each to a hook, with copies of its operands on the host."""

import dataclasses
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Generic

import numpy as np
import torch

from checks.frameworks.steps import Frame, Hook, Step, StepKind, Value
from checks.frameworks.torch import steps
from checks.frameworks.torch.host_steps import Rearrangement, TorchStep, UnseenStep
from checks.frameworks.torch.memory import View, whole_storage
from checks.frameworks.torch.modes import ALLOCATIONS, Mode, only_takes_a_view
from checks.frameworks.torch.steps import plain_name, tensors_in
from checks.frameworks.watching import CUSTOM_KERNEL
from refops.toolkit import to_numpy

_ADAPTER = __name__.rpartition(".")[0]


def frames_from(frame: Any) -> list[Frame]:
    """The callers, up to where the adapter called the function or started the backward pass."""
    frames = []
    while frame and frame.f_globals.get("__name__", "").startswith(_ADAPTER):
        frame = frame.f_back
    while frame and not frame.f_globals.get("__name__", "").endswith(("torch.function", "torch.model")):
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def _module_path(frame: Any) -> str:
    """The innermost module whose forward pass is running, by its name within the outermost."""
    running = []
    while frame:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            running.append(frame.f_locals["self"])
        frame = frame.f_back
    named = running[-1].named_modules() if running else ()
    return next((name for name, module in named if module is running[0]), "")


@dataclasses.dataclass(frozen=True)
class _Write(Generic[Value]):
    view: View
    value: Value
    array: np.ndarray  # what was really written
    step: Step | None


class Walker(Mode, Generic[Value]):
    """`given` are the operands, each with the hook's value for it. Taking a view is no step until the view is read."""

    def __init__(self, hook: Hook[Value], given: Sequence[tuple[torch.Tensor, Value]]) -> None:
        super().__init__()
        self._hook = hook
        self._storages: Any = weakref.WeakKeyDictionary()  # the writes to each, by dtype
        self._forward: dict[int, tuple[Sequence[Frame], str]] = {}  # where each autograd node was made
        self._before_relu: dict[int, tuple[Value, Value]] = {}
        for x, value in given:
            self._writes_to(x).append(_Write(View.of(x), value, to_numpy(x).copy(), None))

    def _writes_to(self, x: torch.Tensor) -> list[_Write[Value]]:
        return self._storages.setdefault(x.untyped_storage(), {}).setdefault(x.dtype, [])

    def value_of(self, x: torch.Tensor) -> Value:
        if x._is_zerotensor():  # forward mode has zeros without memory
            return self._hook.constant(to_numpy(torch.zeros(x.shape, dtype=x.dtype)))
        writes, view, array = self._writes_to(x), View.of(x), to_numpy(x)
        if not writes or not array.size:
            return self._hook.constant(array.copy())
        last = writes[-1]
        gather = None if last.view == view else Rearrangement([write.view for write in writes], view)
        known = gather.run([write.array for write in writes])[0] if gather else last.array
        if known.tobytes() != array.tobytes():  # a Triton or CUDA kernel wrote it
            return self._give(self._beside(UnseenStep(CUSTOM_KERNEL, StepKind.ROUNDED, [x]), last.step), [], [x])[0]
        if gather is None:
            return last.value
        return self._hook.step(self._beside(gather, last.step), [write.value for write in writes])[0]

    @staticmethod
    def _beside(step: Step, other: Step | None) -> Step:
        if other:
            step.frames, step.module, step.backward = other.frames, other.module, other.backward
        return step

    def _give(self, step: Step, inputs: list[Value], outputs: Sequence[torch.Tensor]) -> list[Value]:
        values = self._hook.step(step, inputs)
        for y, value, array in zip(outputs, values, step.results([]), strict=True):
            if array.size and not y._is_zerotensor():
                writes, view = self._writes_to(y), View.of(y)
                writes[:] = [*(write for write in writes if write.view != view), _Write(view, value, array, step)]
        return values

    def _place(self, step: Step) -> Step:
        """A backward operation belongs to the line that made its autograd node."""
        frame, node = sys._getframe(), torch._C._current_autograd_node()
        step.frames, step.module, step.backward = frames_from(frame), _module_path(frame), node is not None
        if node is None:
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, (step.frames, step.module))
        else:
            frames, step.module = self._forward.get(node._sequence_nr(), ((), ""))
            inside_the_rule = _inside_the_backward_pass(step.frames)
            step.frames = [*inside_the_rule, *frames]
        return step

    def _adopt(self, x: torch.Tensor) -> None:
        """A write to part of a tensor from outside leaves the rest as it was."""
        if x.numel() and not x._is_zerotensor() and not self._writes_to(x):
            whole = whole_storage(x)
            array = to_numpy(whole).copy()
            self._writes_to(x).append(_Write(View.of(whole), self._hook.constant(array), array, None))

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, operands = plain_name(func), tensors_in((args, kwargs))
        if only_takes_a_view(func):
            return func(*args, **kwargs)
        for x in steps.outputs_of(func, args, kwargs, None):
            self._adopt(x)
        inputs = list(map(self.value_of, operands))
        result = func(*args, **kwargs)
        outputs = steps.outputs_of(func, args, kwargs, result)
        if name in ALLOCATIONS:  # whatever it holds would look like a result
            step: Step = UnseenStep(f"aten.{name}", StepKind.EXACT, [y.zero_() for y in outputs])
            inputs = []
        elif name == "lift_fresh":  # it may have been computed outside PyTorch
            step, inputs = UnseenStep("aten.lift_fresh", StepKind.ROUNDED, outputs), []
        elif steps.is_random(func):
            step = UnseenStep(f"aten.{name}", StepKind.EXACT, outputs)
        elif not outputs or any(y._is_zerotensor() for y in outputs):
            return result
        else:
            step = TorchStep(func, args, kwargs, outputs)
        if name in steps.COMPARISONS and len(operands) == 1:
            inputs.append(self._hook.constant(np.asarray(args[1])))
        if name == "threshold_backward" and id(inputs[1]) in self._before_relu:
            inputs[1] = self._before_relu[id(inputs[1])][1]
        values = self._give(self._place(step), inputs, outputs)
        if name == "relu":  # its derivative reads its result, which no longer says how near the kink was
            self._before_relu[id(values[0])] = values[0], inputs[0]
        return result


def _inside_the_backward_pass(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The frames of a hand-written rule: those before the call that started the engine."""
    engine = torch.autograd.graph.__file__
    return next((frames[:i] for i, (file, _) in enumerate(frames) if file == engine), frames)
