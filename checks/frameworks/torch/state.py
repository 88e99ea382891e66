"""What running a PyTorch function can change of its user's, and how that is put back.

Tensors are exchanged in a module itself. A copy of it would lose compiled code and hooks, and many cannot be copied.
"""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from checks.core.errors import loses_the_device
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import tensors_in

_CONTAINERS = (list, set, dict, collections.OrderedDict)
_MOST_KEPT = 2**24  # elements; a larger tensor that a function refers to is its data, which is not worth a copy


def parts_of(things: Iterable[Any]) -> list[torch.nn.Module]:
    """The modules among these and all inside them, each once."""
    modules = [thing for thing in things if isinstance(thing, torch.nn.Module)]
    return list({id(part): part for module in modules for part in module.modules()}.values())


def places_in(things: Iterable[Any]) -> list[tuple[Any, str, Any]]:
    """The table, the key and the present contents of each place for a tensor. Tied weights have several."""
    return [
        (table, key, x)
        for part in parts_of(things)
        for table in private.tensor_tables(part)
        for key, x in table.items()
    ]


@contextlib.contextmanager
def attributes_kept(things: Sequence[Any], others: Iterable[Any] = ()) -> Iterator[None]:
    """Puts back the attributes of the modules among these, what their lists and dicts hold, and random generators.

    A module that adds a hook once, and sets a flag to say so, loses both. A lazy module stays as its first call has
    made it. `others` are further lists and dicts. No tensor is copied, so this is cheap enough for every call.
    """
    containers = list(others)
    for part in parts_of(things):
        tables = private.tensor_tables(part)
        if not any(torch.nn.parameter.is_lazy(x) for table in tables for x in table.values()):
            containers += [vars(part), *(x for x in vars(part).values() if type(x) in _CONTAINERS)]
            containers += [table for table in tables if type(table) not in _CONTAINERS]
    before = [one.copy() if type(one) in _CONTAINERS else dict(one.items()) for one in containers]
    generators = [(one, one.get_state()) for one in things if isinstance(one, torch.Generator)]
    try:
        yield
    finally:
        for container, old in zip(containers, before, strict=True):
            _refill(container, old)
        for generator, state in generators:
            generator.set_state(state)


@contextlib.contextmanager
def kept(things: Sequence[Any]) -> Iterator[None]:
    """Also puts back the numbers in their buffers, their gradients, and what optimisers hold and train."""
    with attributes_kept(things), contextlib.ExitStack() as stack:
        tensors = {id(x): x for *_, x in places_in(things) if x is not None and not torch.nn.parameter.is_lazy(x)}
        parameters = [x for x in tensors.values() if isinstance(x, torch.nn.Parameter)]
        written = [x for x in tensors.values() if not isinstance(x, torch.nn.Parameter)]
        for optimiser in (one for one in things if isinstance(one, torch.optim.Optimizer)):
            stack.callback(optimiser.load_state_dict, copy.deepcopy(optimiser.state_dict()))
            trained = [x for group in optimiser.param_groups for x in group["params"]]
            trained = [x for x in trained if not torch.nn.parameter.is_lazy(x)]
            parameters, written = parameters + trained, written + trained
        for x in tensors_in(written):
            stack.enter_context(_contents_kept(x))
        stack.enter_context(gradients_kept(parameters))
        yield


@contextlib.contextmanager
def gradients_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Meanwhile they have none."""
    with contextlib.ExitStack() as stack:
        for x in tensors:
            if x.is_leaf:
                stack.callback(setattr, x, "grad", x.grad)
                x.grad = None
        yield


@contextlib.contextmanager
def small_tensors_kept(things: Sequence[Any]) -> Iterator[None]:
    """Puts back the numbers in the tensors that no module holds, such as running statistics in a variable."""
    with contextlib.ExitStack() as stack:
        for x in tensors_in(list(filter(torch.is_tensor, things))):
            if type(x) is torch.Tensor and not x.is_inference() and x.numel() <= _MOST_KEPT and x.is_contiguous():
                stack.enter_context(_contents_kept(x))
        yield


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
        _put_back(x, before)


def _put_back(x: torch.Tensor, before: torch.Tensor) -> None:
    """On a device that a kernel has killed, nothing is left to put back."""
    try:
        if x.shape != before.shape:
            x.data = before
        elif not torch.equal(x, before):
            x.data.copy_(before)  # through `data`, which spoils no pending backward pass
    except RuntimeError as error:
        if not loses_the_device(error):
            raise
