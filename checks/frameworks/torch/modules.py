"""The tensors inside PyTorch modules, and how a call's arrays take their places.

They are exchanged in the module itself. A copy of it would lose compiled code and hooks, and many cannot be copied.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from checks.core.call import Call
from checks.core.errors import UsageError
from checks.frameworks.layers import joined
from checks.frameworks.modules import Stored
from checks.frameworks.torch import private


def uncompiled(fn: Any) -> Any:
    return getattr(fn, private.COMPILED_PART, fn) if isinstance(fn, torch.nn.Module) else fn


def plain_path(path: str) -> str:
    """As it is in the module that is not compiled."""
    return joined(*(part for part in path.split(".") if part != private.COMPILED_PART))


def require_a_shape(name: str, x: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise UsageError(f"{name} has no shape yet, as its module is lazy. Call the module once first.")


def modules_of(fn: Any, call: Call) -> list[tuple[str, torch.nn.Module]]:
    """Those among the arguments and the function itself, each with the prefix of its parameters' names."""
    found = [(f"{leaf.name}.", leaf.value) for leaf in call.leaves if isinstance(leaf.value, torch.nn.Module)]
    owner = getattr(fn, "__self__", fn)
    return [*found, ("", owner)] if isinstance(owner, torch.nn.Module) else found


def stored_in(fn: Any, call: Call) -> list[Stored]:
    found = []
    for prefix, module in modules_of(fn, call):
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            require_a_shape(name, x)
            is_parameter = isinstance(x, torch.nn.Parameter)
            found.append(Stored(prefix + plain_path(name), x, is_parameter, x.requires_grad))
    return found


class Slots:
    """Every place in which a call's modules hold a tensor. Tied weights have several."""

    def __init__(self, fn: Any, call: Call) -> None:
        by_name = {slot.name: slot for slot in call.slots}
        self._slots = {id(one.value): by_name.get(one.name) for one in stored_in(fn, call)} if call.slots else {}
        parts = [part for _, module in modules_of(fn, call) for part in module.modules()]
        tables = [table for part in parts for table in private.tensor_tables(part)]
        self._places = [(table, key, x) for table in tables for key, x in table.items() if id(x) in self._slots]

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

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        before = [(table, key, table[key]) for table, key, _ in self._places]
        try:
            yield
        finally:
            for table, key, x in before:
                table[key] = x
