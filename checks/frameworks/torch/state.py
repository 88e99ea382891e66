"""Keeps the user's modules and optimisers as they were, though the function that is checked runs them."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from checks.core.references import reachable
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import tensors_in

_CONTAINERS = (list, set, dict, collections.OrderedDict)
_MOST_KEPT = 2**24  # elements; a larger tensor that a function refers to is its data, which is not worth a copy


def outermost_modules(things: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    """The modules that these are, or refer to, and that are no part of another. Each is under its variable's name."""
    found = [(name, thing) for name, thing in reachable(things) if isinstance(thing, torch.nn.Module)]
    inner = {id(part) for _, module in found for part in module.modules() if part is not module}
    named: dict[str, torch.nn.Module] = {}
    for name, module in found:
        if id(module) not in inner:
            named[f"{name}{len(named)}" if name in named else name] = module
    return named


@contextlib.contextmanager
def _contents_kept(x: torch.Tensor) -> Iterator[None]:
    before = x.detach().clone()
    try:
        yield
    finally:
        if x.shape != before.shape:
            x.data = before
        elif not torch.equal(x, before):
            x.data.copy_(before)  # through `data`, which spoils no pending backward pass


@contextlib.contextmanager
def small_tensors_kept(things: Iterable[Any]) -> Iterator[None]:
    """Puts back the contents of the tensors among these, such as running statistics that no module holds."""
    with contextlib.ExitStack() as stack:
        for x in tensors_in([thing for thing in things if torch.is_tensor(thing)]):
            is_plain = type(x) is torch.Tensor and not x.is_nested and not x.is_inference()
            if is_plain and x.numel() <= _MOST_KEPT and x.is_contiguous():
                stack.enter_context(_contents_kept(x))
        yield


@contextlib.contextmanager
def attributes_kept(fn: Any) -> Iterator[None]:
    """Puts back the attributes of the modules that `fn` is, or refers to, and what their lists and dicts hold.

    Both or neither: a module that adds a hook once, and sets a flag to say so, would otherwise add it again.
    A lazy module stays as its first call has made it.
    """
    containers = []
    for module in outermost_modules({"": fn}).values():
        for part in module.modules():
            if not any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
                containers += [vars(part), *(x for x in vars(part).values() if type(x) in _CONTAINERS)]
    before = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, old in zip(containers, before, strict=True):
            container.clear()
            if isinstance(container, list):
                container.extend(old)
            else:
                container.update(old)


@contextlib.contextmanager
def unchanged(*things: Any) -> Iterator[None]:
    """Puts back the buffers, gradients, optimiser states and random generators that these are, or refer to."""
    with contextlib.ExitStack() as stack:
        for _, thing in reachable({"": things}):
            if isinstance(thing, torch.nn.Module):
                _keep_module(thing, stack)
            elif isinstance(thing, torch.optim.Optimizer):
                stack.callback(thing.load_state_dict, copy.deepcopy(thing.state_dict()))
                for parameter in (p for group in thing.param_groups for p in group["params"]):
                    stack.enter_context(_contents_kept(parameter))
                    _keep_gradient(parameter, stack)
            elif isinstance(thing, torch.Generator):
                stack.callback(thing.set_state, thing.get_state())
        yield


@contextlib.contextmanager
def continuing(states: list[torch.Tensor], device: torch.device) -> Iterator[None]:
    """The random generators go on from `states`, which afterwards holds where they got to."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator, own in zip(generators, states, strict=False):
        generator.set_state(own)
    try:
        yield
    finally:
        states[:] = [generator.get_state() for generator in generators]


def _keep_module(module: torch.nn.Module, stack: contextlib.ExitStack) -> None:
    for part in module.modules():
        _, buffers = private.tensor_tables(part)
        for name, buffer in buffers.items():  # a forward pass may assign a new one
            stack.callback(buffers.__setitem__, name, buffer)
    for buffer in module.buffers():
        if not torch.nn.parameter.is_lazy(buffer) and tensors_in(buffer):
            stack.enter_context(_contents_kept(buffer))
    for parameter in module.parameters():
        _keep_gradient(parameter, stack)


def _keep_gradient(parameter: torch.Tensor, stack: contextlib.ExitStack) -> None:
    if parameter.is_leaf and not torch.nn.parameter.is_lazy(parameter):
        stack.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
