"""What a gate keeps between kernels: cases, truths and draws, up to a limit of memory."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from checks.core.devices import host_memory
from checks.core.shelf import Shelf, Thing
from checks.frameworks.jax.devices import free_memory, judging_device, plain_settings

_USUAL_SHARE = 1 / 4  # of the free memory. The kernel, and the judging of one case, need the rest.
# Small things come after the large ones, and save the most time for their bytes. So each thing leaves room for smaller
# ones: so many times its own size, up to a share of the limit.
_TIMES_LEFT, _MOST_LEFT = 64, 1 / 8


def usual_limit(device: str) -> float:
    """In bytes."""
    return _USUAL_SHARE * min(host_memory(), free_memory(judging_device(device)))


@dataclasses.dataclass
class _Contents:
    limit: float  # bytes
    size: int = 0
    things: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    checksums: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)  # each array, with its own


class Store(Shelf):
    """Keeps each thing whose arrays still fit. The others are made again whenever they are needed.

    Nothing is thrown out to make room. Every kernel asks in the same order, so that would lose each thing just before
    its turn.
    """

    def __init__(self, limit: float) -> None:
        self._contents = _Contents(limit)
        self._path: tuple[Hashable, ...] = ()

    @property
    def limit(self) -> float:
        return self._contents.limit

    @property
    def size(self) -> int:
        return self._contents.size

    def part(self, *label: Hashable) -> Shelf:
        other = Store(self.limit)
        other._contents, other._path = self._contents, (*self._path, label)
        return other

    def has_room(self, size: float) -> bool:
        return self.size + size < self.limit

    def get(self, label: Hashable, make: Callable[[], Thing]) -> Thing:
        contents, key = self._contents, (self._path, label)
        if key in contents.things:
            return contents.things[key]
        thing = make()
        size = sum(x.nbytes for x in _arrays_in(thing))
        if not self.has_room(size + min(_TIMES_LEFT * size, _MOST_LEFT * self.limit)):
            return thing
        if size:
            thing = jax.tree.map(_out_of_the_kernels_reach, thing)
        contents.things[key] = thing
        contents.size += size
        contents.checksums += [(x, _checksum(x)) for x in _arrays_in(thing)]
        return thing

    def drop_if_damaged(self) -> bool:
        """A kernel only gets copies, but one that writes out of bounds can hit anything. Says whether one has."""
        contents = self._contents
        before = jax.device_get([checksum for _, checksum in contents.checksums])
        if before == jax.device_get([_checksum(x) for x, _ in contents.checksums]):
            return False
        self.clear()
        return True

    def clear(self) -> None:
        self._contents.things.clear()
        self._contents.checksums.clear()
        self._contents.size = 0


def _arrays_in(thing: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(thing) if isinstance(x, np.ndarray | jax.Array)]


def _out_of_the_kernels_reach(x: Any) -> Any:
    """An array that PyTorch has computed lies in PyTorch's memory, next to whatever a kernel allocates."""
    if not isinstance(x, jax.Array):
        return x
    with plain_settings(x.device):
        return jax.block_until_ready(jax.device_put(x, x.device, may_alias=False))


def _sum_of_bits(x: Any) -> Any:
    if x.dtype.kind == "c":
        return _sum_of_bits(x.real) ^ _sum_of_bits(x.imag)
    return x.view(f"uint{8 * x.itemsize}").sum(dtype="uint64")


_sum_on_a_device = jax.jit(_sum_of_bits)


def _checksum(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return _sum_of_bits(x)
    with plain_settings(x.device):
        return _sum_on_a_device(x)
