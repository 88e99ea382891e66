"""A user's PyTorch function with all that it refers to, and how that is put back after a run.

Tensors are exchanged in a module itself. A copy of it would lose compiled code and hooks, and many cannot be copied.
"""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from checks.core.closures import reachable
from checks.frameworks.layers import joined
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import tensors_in

_CONTAINERS = (list, set, dict, collections.OrderedDict)
_MOST_KEPT = 2**24  # elements; a larger tensor that a function refers to is its data, which is not worth a copy


class Bound:
    """`arguments` are by name. `modules` are those that are no part of another, each under its variable's name."""

    def __init__(self, fn: Any, arguments: Mapping[str, Any] | None = None) -> None:
        self.referred_to = reachable({"": fn, **(arguments or {})})
        found = self.of_kind(torch.nn.Module)
        inner = {id(part) for _, module in found for part in module.modules() if part is not module}
        self.modules: dict[str, torch.nn.Module] = {}
        for name, module in found:
            if id(module) not in inner:
                self.modules[f"{name}{len(self.modules)}" if name in self.modules else name] = module

    def of_kind(self, kind: type) -> list[tuple[str, Any]]:
        """What it refers to outside its modules."""
        return [(name, thing) for name, thing in self.referred_to if isinstance(thing, kind)]

    @contextlib.contextmanager
    def attributes_kept(self, others: Iterable[Any] = ()) -> Iterator[None]:
        """Puts back the attributes of its modules, what their lists and dicts hold, and its random generators.

        A module that adds a hook once, and sets a flag to say so, loses both. A lazy module stays as its first call
        has made it. `others` are further lists and dicts. No tensor is copied, so this is cheap enough for every call.
        """
        containers = list(others)
        for part in parts_of(self.modules.values()):
            tables = private.tensor_tables(part)
            if not any(torch.nn.parameter.is_lazy(x) for table in tables for x in table.values()):
                containers += [vars(part), *(x for x in vars(part).values() if type(x) in _CONTAINERS)]
                containers += [table for table in tables if type(table) not in _CONTAINERS]
        before = [one.copy() if type(one) in _CONTAINERS else dict(one.items()) for one in containers]
        generators = [(one, one.get_state()) for _, one in self.of_kind(torch.Generator)]
        try:
            yield
        finally:
            for container, old in zip(containers, before, strict=True):
                _refill(container, old)
            for generator, state in generators:
                generator.set_state(state)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Also puts back the numbers in its buffers, its gradients, and what its optimisers hold and train."""
        with self.attributes_kept(), contextlib.ExitStack() as stack:
            tensors = [x for _, x in tensors_of(self.modules)]
            parameters = [x for x in tensors if isinstance(x, torch.nn.Parameter)]
            written = [x for x in tensors if not isinstance(x, torch.nn.Parameter)]
            for _, optimiser in self.of_kind(torch.optim.Optimizer):
                stack.callback(optimiser.load_state_dict, copy.deepcopy(optimiser.state_dict()))
                trained = [x for group in optimiser.param_groups for x in group["params"]]
                parameters, written = parameters + trained, written + trained
            for x in tensors_in([x for x in written if not torch.nn.parameter.is_lazy(x)]):
                stack.enter_context(_contents_kept(x))
            for x in parameters:
                if x.is_leaf and not torch.nn.parameter.is_lazy(x):
                    stack.callback(setattr, x, "grad", x.grad)
                    x.grad = None
            yield

    @contextlib.contextmanager
    def small_tensors_kept(self) -> Iterator[None]:
        """Puts back the numbers in the tensors that no module holds, such as running statistics in a variable."""
        with contextlib.ExitStack() as stack:
            for x in tensors_in([x for _, x in self.of_kind(torch.Tensor)]):
                if type(x) is torch.Tensor and not x.is_inference() and x.numel() <= _MOST_KEPT and x.is_contiguous():
                    stack.enter_context(_contents_kept(x))
            yield


def plain_path(path: str) -> str:
    """As it is in the module that is not compiled."""
    return joined(*(part for part in path.split(".") if part != private.COMPILED_PART))


def parts_of(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """These modules and all inside them, each once."""
    return list({id(part): part for module in modules for part in module.modules()}.values())


def tensors_of(modules: Mapping[str, torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers of these modules. Each module's key opens the names of its own."""
    for prefix, module in modules.items():
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            yield joined(prefix, plain_path(name)), x


def places_in(modules: Iterable[torch.nn.Module]) -> list[tuple[Any, str, Any]]:
    """The table, the key and the present contents of each place for a tensor. Tied weights have several."""
    return [
        (table, key, x)
        for part in parts_of(modules)
        for table in private.tensor_tables(part)
        for key, x in table.items()
    ]


def _refill(container: Any, old: Any) -> None:
    if isinstance(container, list):
        container[:] = old
    elif type(container) in _CONTAINERS:
        container.clear()
        container.update(old)
    else:  # the table of a scripted module, whose keys are fixed
        for key, x in old.items():
            container[key] = x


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
