"""The tensors inside PyTorch modules, and how a call's arrays take their places."""

from collections.abc import Sequence
from typing import Any

import torch

from checks.core.call import Call
from checks.core.errors import UsageError
from checks.frameworks.modules import Stored
from checks.frameworks.torch import private
from checks.frameworks.torch.bound import places_in, tensors_of


def uncompiled(fn: Any) -> Any:
    return getattr(fn, private.COMPILED_PART, fn) if isinstance(fn, torch.nn.Module) else fn


def require_a_shape(name: str, x: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise UsageError(f"{name} has no shape yet, as its module is lazy. Call the module once first.")


def modules_of(fn: Any, call: Call) -> dict[str, torch.nn.Module]:
    """Those among the arguments and the function itself, each under the prefix of its parameters' names."""
    things = {**{leaf.name: leaf.value for leaf in call.leaves}, "": getattr(fn, "__self__", fn)}
    return {name: thing for name, thing in things.items() if isinstance(thing, torch.nn.Module)}


def stored_in(fn: Any, call: Call) -> list[Stored]:
    found = []
    for name, x in tensors_of(modules_of(fn, call)):
        require_a_shape(name, x)
        found.append(Stored(name, x, isinstance(x, torch.nn.Parameter), x.requires_grad))
    return found


class Slots:
    """The places in a call's modules that its arrays fill. `Bound.kept` puts the user's own tensors back."""

    def __init__(self, fn: Any, call: Call) -> None:
        by_name = {slot.name: slot for slot in call.slots}
        self._slots = {id(one.value): by_name.get(one.name) for one in stored_in(fn, call)} if call.slots else {}
        self._places = [place for place in places_in(modules_of(fn, call).values()) if id(place[-1]) in self._slots]

    def fill(self, arrays: Sequence[Any], device: torch.device) -> None:
        """A buffer that has no slot gets a fresh copy of its own value."""
        for table, key, original in self._places:
            slot = self._slots[id(original)]
            if slot is None:
                table[key] = original.detach().to(device, copy=True)
            elif slot.axes:
                table[key] = arrays[slot.position].permute(slot.axes).contiguous()
            else:
                table[key] = arrays[slot.position]

    def current(self, position: int, given: Any) -> Any:
        """What the module holds in the place of this array now. A forward pass may assign a new buffer."""
        for table, key, original in self._places:
            slot = self._slots[id(original)]
            if slot and slot.position == position and not slot.axes:
                return table[key]
        return given
