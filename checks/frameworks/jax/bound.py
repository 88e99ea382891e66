"""A user's JAX function with the arrays that it holds outside its pytree arguments: in modules, and in objects.

Nothing is written to. Each call gets copies of the modules, and of whatever holds them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from checks.core.call import Call, Role
from checks.core.closures import leaves_in, rebound
from checks.core.formats import is_floating
from checks.frameworks.bound import Bound, Change, Stored, unchanged, with_distinct_names
from checks.frameworks.jax.modules import is_module, is_numbers, leaves_of, with_leaves
from checks.frameworks.layers import joined
from refops.toolkit import is_array


def _is_floating_array(x: Any) -> bool:
    return is_numbers(x) and is_floating(x)


def _is_jitted(thing: Any) -> bool:
    """It keeps the programs that it has traced, with their constants, and cannot be copied."""
    return type(thing).__module__.startswith("jaxlib") and callable(thing)


def _arrays_in(prefix: str, module: Any) -> list[Stored]:
    found = [one for one in leaves_of(module) if is_numbers(one.value)]
    return [dataclasses.replace(one, name=joined(prefix, one.name)) for one in found]


class JaxBound(Bound):
    """The owner of a method counts as a module if it is a pytree of arrays."""

    def _is_a_module(self, thing: Any) -> bool:
        is_the_owner = thing is getattr(self.fn, "__self__", None) and jax.tree_util.is_tree_node(type(thing))
        return is_module(thing) or (is_the_owner and any(map(is_numbers, jax.tree.leaves(thing))))

    def _is_leaf(self, thing: Any) -> bool:
        return self._is_a_module(thing) or is_numbers(thing) or _is_jitted(thing)

    @functools.cached_property
    def _holders(self) -> dict[int, tuple[str, Any]]:
        """The function and those of its arguments that are looked into, by their identities."""
        things = {"": self.fn, **{name: x for name, x in self.arguments.items() if not is_array(x)}}
        return {
            id(thing): (name, thing)
            for name, thing in things.items()
            if self.closed_over or not callable(thing) or self._is_a_module(getattr(thing, "__self__", thing))
        }

    @functools.cached_property
    def _held(self) -> dict[int, list[Stored]]:
        """The arrays of each module, and each floating array in a container, by the identity of that leaf."""
        found: dict[int, list[Stored]] = {}
        for top, thing in self._holders.values():
            for name, leaf in leaves_in(top, thing, self._is_leaf):
                if self._is_a_module(leaf):
                    found.setdefault(id(leaf), _arrays_in(name, leaf))
                elif _is_floating_array(leaf) and not callable(thing):
                    found.setdefault(id(leaf), [Stored(name, leaf, False, True)])
        named = iter(with_distinct_names(one for own in found.values() for one in own))
        return {key: [next(named) for _ in own] for key, own in found.items()}

    def stored(self) -> list[Stored]:
        """An array in a container is a leaf by itself, and in no module."""
        return [one for own in self._held.values() for one in own if id(one.value) not in self._held]

    def movable(self) -> list[Stored]:
        """What a gradient can be taken for: its modules' parameters, and the arrays in containers."""
        return [one for own in self._held.values() for one in own if one.is_trained]

    def run(self, call: Call, arrays: Sequence[Any], other: Change = unchanged) -> Any:
        """Settings go through `other`, and so do the arrays of slots that have become settings."""
        given = {leaf.slot.name: other(leaf.value) for leaf in call.leaves if leaf.slot and leaf.role is Role.SETTING}
        given |= {slot.name: x.transpose(slot.axes) if slot.axes else x for slot, x in call.in_slots(arrays)}
        made: dict[int, Any] = {}

        def copy_of(name: str, leaf: Any) -> Any:
            if id(leaf) in self._held and id(leaf) not in made:
                new = iter([given.get(one.name, one.value) for one in self._held[id(leaf)]])
                if is_numbers(leaf):
                    made[id(leaf)] = next(new)
                else:
                    leaves = [next(new) if is_numbers(one.value) else one.value for one in leaves_of(leaf)]
                    made[id(leaf)] = with_leaves(leaf, leaves)
            return made.get(id(leaf), leaf)

        def own(thing: Any) -> Any:
            is_copied = (given or self.closed_over) and id(thing) in self._holders
            return rebound("", thing, self._is_leaf, copy_of) if is_copied else thing

        args, kwargs = call.rebuild(arrays, lambda x: own(other(x)))
        return own(self.fn)(*args, **kwargs)

    def out_of_reach(self, given: Sequence[Any]) -> tuple[list[str], list[str]]:
        """Beside the `given` arrays: the names of plain ones that it closes over, and of immovable parameters."""
        in_modules = [one for name, x in reversed(self.referred_to) if is_module(x) for one in _arrays_in(name, x)]
        known = {*map(id, given), *(id(one.value) for one in self.movable())}
        missed = {id(one.value): one.name for one in in_modules if one.is_trained and id(one.value) not in known}
        known |= {id(one.value) for one in in_modules}
        plain = [(name, x) for name, x in self.referred_to if isinstance(x, jax.Array) and _is_floating_array(x)]
        return [name for name, x in plain if id(x) not in known], sorted(missed.values())
