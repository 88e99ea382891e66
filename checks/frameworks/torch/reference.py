"""A PyTorch function or module in the part of a reference."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from checks.core.call import Call
from checks.core.case import Like, Operands
from checks.core.devices import is_gpu
from checks.core.errors import UsageError
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.function import Evaluation
from checks.frameworks.model import EagerFunction, Probed
from checks.frameworks.steps import Hook, Value
from checks.frameworks.torch import dynamo, state
from checks.frameworks.torch.backend import TorchBackend
from checks.frameworks.torch.function import TorchFunction
from checks.frameworks.torch.modes import Reads
from checks.frameworks.torch.probe import NeedsValues, Probe, hollow
from checks.frameworks.torch.shadow import Shadow, UnseenWrite
from checks.frameworks.torch.tensors import numpy_dtype

_CPU = torch.device("cpu")
_UNSEEDED = 0x5EED  # if the generator still has this seed afterwards, the function has set none of its own


def dropout_settings(fn: Any) -> dict[str, float] | None:
    """Of PyTorch's own dropout in training, as a module or a function. None for anything else."""
    if type(fn) is torch.nn.Dropout and fn.training:
        return {"p": fn.p}
    keywords = {}
    if isinstance(fn, functools.partial) and not fn.args:
        fn, keywords = fn.func, fn.keywords
    if fn is not torch.nn.functional.dropout or not keywords.get("training", True):
        return None
    return {"p": keywords["p"]} if "p" in keywords else {}


class _AutocastAsOnAGpu(TorchFunctionMode):
    """`torch.autocast("cuda")` would pass over the CPU's tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_autocast_enabled("cuda"):
            return func(*args, **kwargs or {})
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
            return func(*args, **kwargs or {})


class TorchAsReference(TorchFunction, EagerFunction):
    """`home` is the device on which its user would run it."""

    def __init__(self, fn: Callable[..., Any], call: Call, home: str) -> None:
        super().__init__(fn, call, "cpu")
        self._home = home

    def backend_on(self, device: str, judge: Backend) -> Backend:
        try:
            return TorchBackend(self.find_device(device), judge)
        except UsageError:  # a build of PyTorch without CUDA, beside a JAX that has it
            return TorchBackend(_CPU, judge)

    @contextlib.contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        """Eagerly, with attention as its plain formula, and with nothing left of it afterwards."""
        with self.scope(), contextlib.ExitStack() as stack:
            self._device = device
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(state.attributes_kept(self._users_own))
            stack.enter_context(self._unchanged())
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
            stack.enter_context(dynamo.eagerly())
            if is_gpu(self._home):
                stack.enter_context(_AutocastAsOnAGpu())
            yield

    def probe(self, arrays: Sequence[Any], backend: Backend, patience: float = math.inf) -> Probed | None:
        assert isinstance(backend, TorchBackend)
        hollows = [i for i, x in enumerate(arrays) if isinstance(x, Like)]
        device = _CPU if hollows else backend.device
        with self._running(device), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_UNSEEDED)
            own = [
                hollow(x.shape, getattr(torch, x.dtype.name)) if i in hollows else backend.put(x).to(device, copy=True)
                for i, x in enumerate(arrays)
            ]
            try:
                with (
                    Probe(own, hollows if device == _CPU else None, patience) as probe,
                    Reads(probe),
                    torch.enable_grad(),
                ):
                    outputs = self.flat(*own)
            except NeedsValues:
                return None
            if probe.random and torch.initial_seed() == _UNSEEDED:
                raise UsageError(
                    f"The reference {self.name} draws random numbers ({probe.random}), so it has no one true result. "
                    "Switch dropout off with `.eval()`, pass the random numbers as an argument, or check the dropout "
                    "alone, against refops.dropout."
                )
            replaced = {i for i, x in enumerate(own) if self._as_it_is_now(i, x) is not x}
        survey = probe.survey()
        survey = dataclasses.replace(survey, cuts_factors=survey.cuts_factors and is_gpu(self._home))
        return Probed([Like(tuple(y.shape), numpy_dtype(y.dtype)) for y in outputs], survey, probe.written | replaced)

    @contextlib.contextmanager
    def _shadowed(
        self, hook: Hook[Value], backend: Backend, given: Operands, values: Sequence[Value]
    ) -> Iterator[tuple[Shadow[Value], Operands]]:
        assert isinstance(backend, TorchBackend)
        with self._running(backend.device):
            own = given.map(lambda x: backend.put(x).clone())
            shadow = Shadow(hook, list(zip(own.flat(), values, strict=True)), backend.device, is_gpu(self._home))
            try:
                yield shadow, own
            except UnseenWrite:
                raise UsageError(
                    f"The reference {self.name} reads memory that no PyTorch operation has written, as after a Triton "
                    "or CUDA kernel. Such a kernel cannot be run in float64: write the reference in plain PyTorch."
                ) from None

    def walk_on(
        self, backend: Backend, hook: Hook[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Value]:
        with self._shadowed(hook, backend, operands, values) as (shadow, own):
            shadow.is_differentiated = quantity is not Quantity.VALUE
            with shadow, Reads(shadow):
                own = own._replace(cotangents=self.conjugated(own.cotangents))
                found = self._evaluate(quantity, own, inference=False)
                results = self._derivatives(quantity, own, found) if quantity is not Quantity.VALUE else found.values
            return list(map(shadow.value_of, results))

    def whole_result(self, backend: Backend, hook: Hook[Value], arrays: Sequence[Any], values: Sequence[Value]) -> Any:
        with self._shadowed(hook, backend, Operands(arrays), values) as (shadow, own), self._settings():
            args, kwargs = self.call.rebuild(own.arrays)
            with shadow, Reads(shadow):
                result = self.fn(*args, **kwargs)

            def truth(y: torch.Tensor) -> Any:
                return backend.hand_over(hook.truth_of(shadow.value_of(y)).clone())

            return pytree.tree_map_only(torch.Tensor, truth, result)

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        """Without a wait for the device, which a dispatch mode has no need of."""
        with self._settings():
            return self._measure(quantity, operands, inference)
