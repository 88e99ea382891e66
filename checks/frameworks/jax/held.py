"""The arrays that a JAX call holds outside its pytree arguments: in modules that it is or refers to, and in objects.

Nothing is written to. Each call gets copies of the modules, and of whatever holds them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from checks.core.closures import leaves_in, reachable, rebound
from checks.core.formats import is_floating
from checks.frameworks.jax.modules import is_module, leaves_of, with_leaves
from refops.toolkit import is_key


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _is_floating_array(x: Any) -> bool:
    return _is_array(x) and not is_key(x) and is_floating(x)


def _is_jitted(thing: Any) -> bool:
    """It keeps the programs that it has traced, with their constants, and cannot be copied."""
    return type(thing).__module__.startswith("jaxlib") and callable(thing)


def _is_leaf(thing: Any) -> bool:
    return is_module(thing) or _is_array(thing) or _is_jitted(thing)


def _trained_in(name: str, module: Any) -> list[tuple[str, Any]]:
    return [(f"{name}.{one.name}".removeprefix("."), one.value) for one in leaves_of(module) if one.is_trained]


class Held:
    """`things` are the function, under the name "", and its arguments that are no arrays."""

    def __init__(self, things: Mapping[str, Any], closed_over: bool) -> None:
        self._things = things
        self._holders = {
            id(thing): (name, thing)
            for name, thing in things.items()
            if closed_over or not callable(thing) or is_module(getattr(thing, "__self__", thing))
        }
        self.arrays: list[tuple[str, Any]] = []
        self._names: dict[int, list[str]] = {}  # of the arrays in each leaf
        for top, thing in self._holders.values():
            for name, leaf in leaves_in(top, thing, _is_leaf):
                if is_module(leaf):
                    self._add(leaf, _trained_in(name, leaf))
                elif _is_floating_array(leaf) and not callable(thing):
                    self._add(leaf, [(name, leaf)])

    def _add(self, leaf: Any, named: list[tuple[str, Any]]) -> None:
        if id(leaf) in self._names:
            return
        taken = {name for name, _ in self.arrays}  # two functions may each call their own module `model`
        named = [(f"{name}#{len(self._names)}" if name in taken else name, x) for name, x in named]
        self._names[id(leaf)] = [name for name, _ in named]
        self.arrays += named

    def filled(self, given: Mapping[str, Any]) -> Callable[[Any], Any]:
        """For one call: a function that copies one of the things, with the `given` arrays in it, by their names."""
        made: dict[int, Any] = {}

        def copy_of(name: str, leaf: Any) -> Any:
            if id(leaf) in self._names and id(leaf) not in made:
                arrays = [given[name] for name in self._names[id(leaf)]]
                made[id(leaf)] = with_leaves(leaf, arrays) if is_module(leaf) else arrays[0]
            return made.get(id(leaf), leaf)

        return lambda thing: rebound("", thing, _is_leaf, copy_of) if id(thing) in self._holders else thing

    def others(self, arguments: list[Any]) -> tuple[list[str], list[str]]:
        """The names of plain arrays that the call closes over, and of parameters that it holds out of reach."""
        found = reachable(self._things)
        modules = [(name, thing) for name, thing in found if is_module(thing)]
        in_modules = {id(one.value) for _, module in modules for one in leaves_of(module)}
        known = {*map(id, arguments), *(id(x) for _, x in self.arrays)}
        plain = [(name, x) for name, x in found if isinstance(x, jax.Array) and _is_floating_array(x)]
        missed = {id(x): name for top, module in reversed(modules) for name, x in _trained_in(top, module)}
        return (
            [name for name, x in plain if id(x) not in known and id(x) not in in_modules],
            sorted(name for key, name in missed.items() if key not in known),
        )
