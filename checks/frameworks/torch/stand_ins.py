"""Runs a call on stand-ins for its tensors, so that they can be moved and the user's own are never written to.

In a module they are exchanged in place. Anything else that holds a tensor is copied.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from checks.core.call import Call, Role
from checks.core.closures import leaves_in, reachable, rebound
from checks.frameworks.torch import private
from checks.frameworks.torch.bound import Bound, parts_of, places_in, tensors_of
from checks.frameworks.torch.modules import modules_of, require_a_shape
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def can_be_moved(x: Any) -> bool:
    return is_floating_tensor(x) and is_plain(x)


def _is_leaf(thing: Any) -> bool:
    """A copy of a compiled function would run the programs that were compiled for the original's variables."""
    return private.is_compiled(thing) or isinstance(thing, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)


def _tensors_in(name: str, thing: Any) -> list[tuple[str, torch.Tensor]]:
    return [(name, x) for name, x in leaves_in(name, thing, _is_leaf) if torch.is_tensor(x)]


def _is_state(name: str, value: Any) -> bool:
    """Whether a forward pass could change this attribute of a module in place."""
    if name in _OF_EVERY_MODULE or callable(value):
        return False
    return type(value) in (list, dict, set) or bool(_tensors_in(name, value))


class StandIns:
    """With `closed_over`, also for the modules and parameters that the function only refers to."""

    def __init__(self, fn: Any, call: Call, closed_over: bool) -> None:
        self._fn, self._call = fn, call
        settings = {leaf.name: leaf.value for leaf in call.leaves if leaf.role is Role.SETTING}
        self._modules = modules_of(fn, call)
        if closed_over:
            self._modules = {**self._modules, **Bound(fn, settings).modules}
        self._places, parts = places_in(self._modules.values()), parts_of(self._modules.values())
        self._state = [(part, name, x) for part in parts for name, x in vars(part).items() if _is_state(name, x)]
        self._containers = {name: x for name, x in settings.items() if not callable(x) and not _is_leaf(x)}
        # One without a tensor is not copied, but may be filled, as an empty cache of keys and values is.
        empty = {name: x for name, x in self._containers.items() if not leaves_in(name, x, _is_leaf)}
        inside = [x for _, x in reachable(empty) if not callable(x) and not inspect.ismodule(x)]
        self.empty = [*(x for x in inside if type(x) is list), *(vars(x) for x in inside if hasattr(x, "__dict__"))]
        self._loose: list[tuple[str, torch.Tensor]] = []
        if closed_over:
            functions = {"": fn} | {name: x for name, x in settings.items() if callable(x)}
            found_loose = (pair for name, function in functions.items() for pair in _tensors_in(name, function))
            self._loose = [(name, x) for name, x in found_loose if x.requires_grad and x.is_leaf]

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        """Each once, frozen or not, unless it is an argument too."""
        found = [(name, x) for name, x in tensors_of(self._modules) if isinstance(x, torch.nn.Parameter)]
        for name, x in found:
            require_a_shape(name, x)
        arguments = {id(leaf.value) for leaf in self._call.arrays}
        found += [(name, x) for name, x in self._loose if id(x) not in arguments]
        distinct: dict[int, tuple[str, torch.Tensor]] = {}
        for name, x in found:
            distinct.setdefault(id(x), (name, x))
        return list(distinct.values())

    def inside_arguments(self) -> list[tuple[str, torch.Tensor]]:
        """The floating tensors in arguments that are no pytrees, such as a dataclass or a processor's output."""
        found = (pair for name, container in self._containers.items() for pair in _tensors_in(name, container))
        taken = {id(x) for _, x in self.parameters()}
        return [(name, x) for name, x in found if can_be_moved(x) and id(x) not in taken]

    def call_with_stand_ins(
        self, call: Call, arrays: Sequence[Any], copy_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Any:
        """The function's result with `arrays` in their places, and `copy_of` each other tensor."""
        arguments = set(call.leaves[: call.tree.num_leaves])
        made = {id(leaf.value): x for leaf, x in zip(call.arrays, arrays, strict=True) if leaf not in arguments}
        loose = {id(x) for _, x in self._loose}

        def stand_in(name: str, x: Any) -> Any:
            if isinstance(x, torch.optim.Optimizer):
                return copy.deepcopy(x, made)
            if torch.is_tensor(x) and id(x) not in made:
                made[id(x)] = copy_of(x)
            return made.get(id(x), x)

        def if_loose(name: str, x: Any) -> Any:
            return stand_in(name, x) if id(x) in loose else x

        def own(thing: Any) -> Any:
            if not callable(thing):
                return rebound("", thing, _is_leaf, stand_in)
            return rebound("", thing, _is_leaf, if_loose) if loose else thing

        for table, name, x in self._places:
            table[name] = stand_in(name, x)
        for part, name, value in self._state:
            vars(part)[name] = copy.copy(own(value)) if type(value) in (list, dict, set) else own(value)
        args, kwargs = call.rebuild(arrays, own)
        return own(self._fn)(*args, **kwargs)
