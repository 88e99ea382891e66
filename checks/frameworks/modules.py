"""Matches the parameters and buffers of a kernel's module with those of the reference's."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from checks.core.errors import UsageError

_MOST_LISTED = 4  # parameters in a message
# Flax's names for what PyTorch and Equinox call otherwise.
_USUAL_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_USUAL_NAMES |= {"mean": "running_mean", "var": "running_var"}


class ParametersDiffer(UsageError):
    """Two modules' parameters cannot be matched."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An array inside a module."""

    name: str  # a path, with dots
    value: Any
    is_parameter: bool  # if not, it is a buffer
    is_trained: bool
    axes: tuple[int, ...] | None = None  # the transposition that lays it out as PyTorch would

    @property
    def module(self) -> str:
        """The path of the one that holds it."""
        return self.name.rpartition(".")[0]

    @property
    def usual_name(self) -> str:
        path, dot, last = self.name.rpartition(".")
        return path + dot + _USUAL_NAMES.get(last, last)

    @property
    def usual_shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[axis] for axis in self.axes or range(len(self.value.shape)))

    def axes_from(self, other: "Stored") -> tuple[int, ...] | None:
        """The transposition that lays the other's value out as this one is."""
        plain = tuple(range(len(self.value.shape)))
        own, theirs = self.axes or plain, other.axes or plain
        return None if own == theirs else tuple(theirs[own.index(axis)] for axis in plain)


def _by_name(stored: Stored) -> Hashable:
    return stored.name, stored.usual_shape, stored.is_parameter


def _by_usual_name(stored: Stored) -> Hashable:
    return stored.usual_name, stored.usual_shape, stored.is_parameter


def _by_order(stored: Stored) -> Hashable:
    """Buffers of one shape may mean different things, such as a mask and its opposite. So they need a name."""
    return stored.usual_shape, stored.is_parameter or stored.usual_name.rpartition(".")[2]


def matched(references: Sequence[Stored], kernels: Sequence[Stored]) -> list[tuple[Stored, Stored]]:
    """Pairs, in the reference's order. Every parameter must have a partner; a buffer may be a module's own."""
    partners: dict[Stored, Stored] = {}
    free = list(kernels)
    keys: list[Callable[[Stored], Hashable]] = [_by_name, _by_usual_name, _by_order]
    for key in keys:
        for stored in references:
            partner = next((other for other in free if key(other) == key(stored)), None)
            if stored not in partners and partner:
                partners[stored] = partner
                free.remove(partner)
    alone = [stored for stored in references if stored not in partners]
    if any(stored.is_parameter for stored in (*alone, *free)):
        raise ParametersDiffer(
            f"The modules' parameters cannot be matched by name, or by order and shape. Left over are {_listed(alone)} "
            f"in the reference, and {_listed(free)} in the kernel. Give both the same parameters. Or, to keep each "
            "module's own and check no gradient of them, pass `lambda *args: module(*args)`."
        )
    return [(stored, partners[stored]) for stored in references if stored in partners]


def _listed(found: Sequence[Stored]) -> str:
    names = [f"{stored.name} {list(stored.value.shape)}" for stored in found if stored.is_parameter]
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more if names else "none"
