"""The arguments of one call, flattened once into named leaves with roles."""

import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.domains import Domain, Structure

COTANGENT = "cotangent"  # its name in `writes`


class Role(enum.Enum):
    DATA = enum.auto()  # an array; a floating one is differentiated
    TARGET = enum.auto()  # an array that a kernel need not differentiate
    FIXED = enum.auto()  # an array that is not differentiated
    PARAMETER = enum.auto()  # an array inside a module; it is differentiated
    SETTING = enum.auto()  # anything that is passed on as it was given


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of an array that is no argument, such as a module's parameter or buffer."""

    name: str  # as the function's `Bound` calls it. Empty if it has no such array, though its reference has.
    axes: tuple[int, ...] | None = None  # how the array is transposed for it
    is_compared: bool = True  # if the reference writes to it. A JAX module's new state cannot be seen.


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    name: str
    role: Role
    value: Any = None  # None for an array that each case brings
    slot: Slot | None = None
    domain: Domain = dataclasses.field(default=Domain(), kw_only=True)  # of a model's array, as `arg` has declared it
    sharding: Any = None  # the NamedSharding of a JAX example, which each case's array gets too


@dataclasses.dataclass(frozen=True)
class Call:
    """`leaves` are those of the pytree (args, kwargs), in order, and then the parameters of any modules.

    Positions count the leaves that are arrays.
    """

    leaves: tuple[Leaf, ...]
    tree: Any
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # further ones, passed on as they are
    written: tuple[int, ...] = ()  # by the reference, which makes them further outputs
    returns: int | None = None  # how many arrays the reference returns besides, where that is known
    writable: tuple[int, ...] = ()  # by the kernel. If it returns nothing, they are its outputs.
    writes_cotangent: bool = False
    column_major: tuple[int, ...] = ()  # matrices that the kernel always gets in that order
    on_the_host: tuple[int, ...] = ()  # counts and scalars that it always gets in the CPU's memory
    mesh: Any = None  # the one that `jax.set_mesh` had set when the function was bound
    canonical: Callable[[Any], Any] | None = None
    projected: Mapping[int, Structure] = dataclasses.field(default_factory=dict)  # read through `Structure.project`

    @classmethod
    def of(
        cls, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], role_of: Callable[[Any], Role]
    ) -> "Call":
        """`names` are those of the positional arguments."""
        paths, tree = jax.tree_util.tree_flatten_with_path((tuple(args), dict(kwargs)))
        leaves = []
        for (group, top, *rest), value in paths:
            name = names[top.idx] if group.idx == 0 else str(top.key)
            leaves.append(Leaf(name + jax.tree_util.keystr(tuple(rest)), role_of(value), value))
        return cls(tuple(leaves), tree)

    @classmethod
    def of_arrays(cls, roles: Mapping[str, Role]) -> "Call":
        """Positional arrays and nothing else, as a kernel is called."""
        tree = jax.tree.structure((tuple(roles), {}))
        return cls(tuple(Leaf(name, role) for name, role in roles.items()), tree)

    def with_parameters(self, named: Iterable[tuple[str, Any]]) -> "Call":
        return self.but(leaves=(*self.leaves, *(Leaf(name, Role.PARAMETER, x, Slot(name)) for name, x in named)))

    def with_role(self, role: Role, positions: Collection[int]) -> "Call":
        chosen = {self.arrays[i] for i in positions}
        leaves = [dataclasses.replace(leaf, role=role) if leaf in chosen else leaf for leaf in self.leaves]
        return self.but(leaves=tuple(leaves))

    def with_keywords(self, keywords: Mapping[str, Any]) -> "Call":
        return self.but(keywords={**self.keywords, **keywords})

    def in_float32(self) -> "Call | None":
        """With each plain float as a kernel gets it, through a float32 parameter. None if that changes none."""
        leaves = [dataclasses.replace(leaf, value=_single(leaf.value)) for leaf in self.leaves]
        is_changed = any(
            type(new.value) is float and new.value != old.value for new, old in zip(leaves, self.leaves, strict=True)
        )
        return self.but(leaves=tuple(leaves)) if is_changed else None

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def names(self) -> list[str]:
        return [leaf.name for leaf in self.arrays]

    @property
    def tops(self) -> list[int | str]:
        """For each array among the arguments, the position or keyword of the argument that holds it."""
        args, kwargs = jax.tree.unflatten(self.tree, self.leaves[: self.tree.num_leaves])
        groups = [*enumerate(args), *sorted(kwargs.items())]
        return [top for top, group in groups for leaf in jax.tree.leaves(group) if leaf.role is not Role.SETTING]

    def may_write(self, position: int) -> bool:
        """The cotangents come after the arrays."""
        if position >= len(self.arrays):
            return self.writes_cotangent
        is_a_buffer = position in self.slots and self.arrays[position].role is Role.FIXED
        return is_a_buffer or position in self.writable or position in self.written

    @functools.cached_property
    def arrays(self) -> list[Leaf]:
        """The leaves that a Function takes as its operands."""
        return [leaf for leaf in self.leaves if leaf.role is not Role.SETTING]

    @functools.cached_property
    def slots(self) -> dict[int, Slot]:
        """By the positions of their arrays."""
        return {i: leaf.slot for i, leaf in enumerate(self.arrays) if leaf.slot}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are passed on as they were given."""
        return {leaf.name: leaf.value for leaf in self.leaves if leaf.role is Role.SETTING and not leaf.slot}

    def in_slots(self, arrays: Sequence[Any]) -> list[tuple[Slot, Any]]:
        return [(slot, arrays[i]) for i, slot in self.slots.items() if slot.name]

    def rebuild(
        self, arrays: Sequence[Any], setting: Callable[[Any], Any] = lambda value: value
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with these arrays in their places and each setting passed through `setting`."""
        given = iter(arrays)
        leaves = self.leaves[: self.tree.num_leaves]
        values = [setting(leaf.value) if leaf.role is Role.SETTING else next(given) for leaf in leaves]
        args, kwargs = jax.tree.unflatten(self.tree, values)
        return args, {**kwargs, **self.keywords}


def _single(value: Any) -> Any:
    with np.errstate(all="ignore"):
        return float(np.float32(value)) if type(value) is float and math.isfinite(np.float32(value)) else value


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    name_of_a_custom_op = getattr(function, "_name", None) if type(function).__name__ == "CustomOpDef" else None
    return getattr(function, "__name__", None) or name_of_a_custom_op or type(function).__name__


def positional_parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def argument_names(function: Any, count: int, unnamed: str) -> list[str]:
    """The first `count` positional parameters. `unnamed` is the pattern for those of `*args`, such as "arg{}"."""
    try:
        names = [p.name for p in positional_parameters(inspect.signature(function))]
    except (TypeError, ValueError):  # built-in functions have no signature
        names = []
    return [names[i] if i < len(names) else unnamed.format(i) for i in range(count)]


def the_reference(name: str) -> str:
    """How a sentence begins that is about the reference of this name."""
    return "The reference" if name in ("reference", "<lambda>") else f"The reference {name}"
