"""A PyTorch function or module as the subject of `compare`, `audit` and `locate`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.core import trees
from checks.core.call import name_of
from checks.core.errors import UsageError
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import ONE_AT_A_TIME
from checks.frameworks.layers import Key, Visit
from checks.frameworks.torch import autograd, dynamo, ops, sharded
from checks.frameworks.torch.arrays import TorchArrays
from checks.frameworks.torch.backend import TorchBackend
from checks.frameworks.torch.bound import uncompiled
from checks.frameworks.torch.memory import View
from checks.frameworks.torch.model_record import ModelRecorder
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.running import Running
from checks.frameworks.torch.steps import AtenOp
from checks.frameworks.torch.tensors import numpy_dtype, place_of, to_torch
from checks.frameworks.torch.watched import WatchedTorch
from checks.frameworks.watching import Plan, Run, Watchable, commonest_dtype
from checks.program.program import Recording
from checks.program.step import Step
from refops.toolkit import to_numpy


class TorchSubject(Watchable):
    framework, numbers, can_compile_parts = "torch", TORCH, True

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, self.name = WatchedTorch.of_call(fn, args, kwargs), name_of(uncompiled(fn))
        self._overwritten: list[torch.Tensor] = []
        self._compilers: dict[Key, Any] = {}  # for each visit, the one inside whose code it is
        self._called: dict[Visit, torch.nn.Module] = {}  # in the last plain run whose ports were seen
        self._compilations = dynamo.Compilations()
        self._snapshots: Any = WeakIdKeyDictionary()

    @staticmethod
    def array_from(x: Any) -> torch.Tensor:
        return to_torch(to_numpy(x), "cpu")

    @property
    def device(self) -> str:  # type: ignore[override]
        return max((place_of(x) for _, x in self._call.tensors), default="cpu")

    def wants_gradients(self) -> bool:
        return self._call.wants_gradients()

    def averages(self) -> bool:
        """Whether DDP or FSDP takes the mean of the ranks' gradients."""
        return bool(self._call.engines)

    def run(self, plan: Plan) -> Run:
        """If nothing asks for a gradient, every float gets one, unless an op refuses that."""
        try:
            return self._run(plan)
        except RuntimeError as error:
            if not autograd.refuses_a_constant(error) or self.wants_gradients():
                raise
        self._call.constants = autograd.constants_among(
            [name for name, _ in self._call.tensor_arguments()],
            lambda chosen: self._run(Plan(1, trained=chosen, seeds=lambda run: {})),
        )
        return self._run(plan)

    def _run(self, plan: Plan) -> Run:
        running = Running(self._call, plan, self._compilers, self._called)
        if plan.compiled:  # no mode sees what compiled code writes
            for x in self._overwritten:
                running.guard.save(x)
        with ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"), self._compilations.watched():
            running.finish()
        self._snapshots.clear()
        if plan.cross and not plan.compiled:
            self._called = running.called
        if not plan.compiled:
            self._overwritten = running.guard.overwritten
            for visit in running.run.visits.by_key.values():
                self._compilers[visit.key] = visit.parent and (
                    visit.parent.compiler or self._compilers[visit.parent.key]
                )
        return running.run

    def backend_beside(self, x: torch.Tensor) -> Backend:
        return TorchBackend(x.device, HOST)

    def again(self, step: Step, arrays: Sequence[Any]) -> tuple[Step, list[Any]]:
        assert isinstance(step.op, AtenOp)
        func, (args, kwargs) = step.op.func, step.op.arguments_for(arrays)
        recorder = ModelRecorder(Recording(), [], arrays[0].is_cuda)
        outputs = ops.outputs_of(func, args, kwargs, recorder.op(func, args, kwargs))
        found = recorder.value_of(outputs[0]).node.step
        assert found
        return found._replace(place=step.place), outputs

    def snapshot(self, x: Any) -> Any:
        """One layer's output is the next one's input, and is kept once."""
        view, last = self._snapshots.get(x.untyped_storage(), (None, None))
        if view != View.of(x) or not TORCH.are_equal(x, last):
            last = x.clone()
            self._snapshots[x.untyped_storage()] = View.of(x), last
        return last

    def on(self, device: str) -> Self:
        if any(sharded.is_dtensor(one.value) for one in self._call.stored()):
            raise UsageError("A sharded model cannot be moved to another device. Pass a copy that has whole tensors.")
        place, copies = TorchArrays.find_device(device), {}
        owner = getattr(self._call.fn, "__self__", self._call.fn)
        modules = [x for _, x in trees.leaves([owner, self._call.arguments]) if isinstance(x, torch.nn.Module)]
        for x in (x for module in modules for x in (*module.parameters(), *module.buffers())):
            copies[id(x)] = _moved(x, place)

        def moved(x: Any) -> Any:
            if isinstance(x, torch.nn.Module | torch.optim.Optimizer):
                return copy.deepcopy(x, copies)
            return copies.setdefault(id(x), _moved(x, place)) if torch.is_tensor(x) else x

        fn = copy.deepcopy(self._call.fn, copies) if isinstance(owner, torch.nn.Module) else self._call.fn
        other = type(self)(fn, (), {})
        other._call = self._call.changed(moved, fn)
        return other

    def parameter_dtype(self) -> str | None:
        return commonest_dtype((numpy_dtype(x.dtype).name, x.numel()) for x in self._parameters())

    def _parameters(self) -> list[torch.Tensor]:
        return [one.value for one in self._call.stored() if one.is_parameter and one.value.is_floating_point()]

    def _parameter_device(self) -> torch.device | None:
        return next((x.device for x in self._parameters()), None)

    def adapt_to(self, other: Watchable) -> None:
        dtype, foreign_dtype = (getattr(torch, one.parameter_dtype() or "", None) for one in (self, other))
        device = self._parameter_device()
        foreign_device = other._parameter_device() if isinstance(other, TorchSubject) else torch.device("cpu")
        adapted: dict[int, torch.Tensor] = {}

        def adapt(x: Any) -> Any:
            if not torch.is_tensor(x):
                return x
            own_dtype = dtype if dtype and x.dtype == foreign_dtype else x.dtype
            own_device = device if device and x.device == foreign_device else x.device
            if (own_dtype, own_device) == (x.dtype, x.device):
                return x
            return adapted.setdefault(id(x), x.detach().to(own_device, own_dtype).requires_grad_(x.requires_grad))

        self._call = self._call.changed(adapt, self._call.fn)

    def close(self) -> None:
        self._compilations.forget()


def _moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    other = x.detach().to(device, copy=True)
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(other, x.requires_grad)
    return other.requires_grad_(x.requires_grad)
