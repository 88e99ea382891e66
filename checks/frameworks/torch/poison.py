"""Fills what `torch.empty` returns with NaN, and puts a guard after each array that a kernel allocates to write to.

`torch.use_deterministic_algorithms` would fill them too, but it also chooses other kernels than the user runs.
"""

from typing import Any

import torch

from checks.frameworks.torch.memory import whole_storage
from checks.frameworks.torch.private import TorchDispatchMode, storage_address

_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_FILLED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like, _aten.new_full}
_GUARD = 1024  # bytes: a tile of 256 float32 numbers
_POISON = 0xFF  # in every byte: NaN in each floating format, and -1 as an integer
_GUARD_BYTE = 0x4D  # a finite number in each format, so that adding to it changes it


class Poison(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[tuple[torch.Tensor, int, torch.Tensor]] = []  # an array, its size, and its guard
        self._addresses: set[int] = set()

    @property
    def allocations(self) -> int:
        return len(self._guarded)

    def overruns(self) -> list[tuple[int, ...]]:
        """The shapes of the arrays just past which something was written."""
        return [
            tuple(x.shape) for x, size, guard in self._guarded if x.numel() == size and (guard != _GUARD_BYTE).any()
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        kind = getattr(func, "overloadpacket", None)
        is_a_cast_of_one = kind is _aten._to_copy and _is_plain(args[0]) and storage_address(args[0]) in self._addresses
        if not (kind in _EMPTY | _FILLED or is_a_cast_of_one) or not _is_plain(made):
            return made
        size = made.untyped_storage().nbytes()
        memory = torch.full((size + _GUARD,), _GUARD_BYTE, dtype=torch.uint8, device=made.device)
        memory[:size] = _POISON if made.dtype != torch.bool else 0
        if kind not in _EMPTY:
            memory[:size] = whole_storage(made).view(torch.uint8)
        made.set_(memory.untyped_storage(), 0, made.shape, made.stride())
        self._addresses.add(storage_address(made))
        self._guarded.append((made, made.numel(), memory[size:]))
        return made


def _is_plain(x: Any) -> bool:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_meta or x.is_quantized:
        return False
    return x.numel() > 0 and not x.storage_offset() and not (x.device.type == "cpu" and x.is_pinned())
