"""What a watched run needs of a JAX function: the paths of its layers, and the names of all its arrays."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core import trees
from checks.core.closures import reachable, rebound
from checks.core.formats import is_floating
from checks.frameworks.bound import Bound, Stored, with_distinct_names
from checks.frameworks.jax import modules
from checks.frameworks.layers import joined
from refops.toolkit import is_key

_COLLECTION = "params"  # under which Flax keeps what is trained. It is no part of a module's path.
_DEEPEST = 4  # containers between a module and one that it holds


def module_classes() -> list[type]:
    """The bases of Equinox's and Flax NNX's modules, if those are in use."""
    return [sys.modules[name].Module for name in ("equinox", "flax.nnx") if name in sys.modules]


def is_a_layer(kind: type) -> bool:
    """Equinox's own wrappers, such as that of `filter_jit`, are modules too."""
    return issubclass(kind, tuple(module_classes())) and not kind.__module__.startswith("equinox._")


def parts_of(thing: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The modules inside a module, with their paths."""
    if depth >= _DEEPEST:
        return
    items: Any
    if isinstance(thing, Mapping | list | tuple):
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
    else:
        items = vars(thing).items() if is_a_layer(type(thing)) else ()
    for name, part in items:
        is_a_module = is_a_layer(type(part))
        if is_a_module:
            yield joined(path, str(name)), part
        yield from parts_of(part, joined(path, str(name)), 0 if is_a_module else depth + 1)


def _is_a_wrapper(thing: Any) -> bool:
    """Such as `filter_jit`, which keeps its module taken apart."""
    return type(thing).__module__.startswith("equinox._") and hasattr(thing, "__wrapped__")


def _is_of_nnx(thing: Any) -> bool:
    """Its modules are pytrees, and get copied. Its transformations are not, and must stay the objects that they are."""
    return any(kind.__module__.startswith("flax.nnx") for kind in type(thing).__mro__)


def _is_of_linen(thing: Any) -> bool:
    return hasattr(type(thing), "unbind") and modules.is_module(thing)


def _identities(module: Any) -> list[tuple[type, int]]:
    """A copy shares the module's arrays, and so some of these, even if its cache has been written to since."""
    return [(type(module), id(x)) for x in (module, *jax.tree.leaves(module)) if x is module or _is_numbers(x)]


def _is_only_data(module: Any) -> bool:
    """Such as a cache, or a tree of shardings, written as an Equinox module. It does not count as a further model."""
    if not is_a_layer(type(module)):
        return False
    return not (callable(module) or any(parts_of(module))) or not any(map(_is_numbers, jax.tree.leaves(module)))


def _is_a_state(thing: Any) -> bool:
    """What `nnx.split` has taken out of a module. Its arrays are under their paths in that module."""
    return isinstance(thing, Mapping) and _is_of_nnx(thing)


def _is_numbers(x: Any) -> bool:
    return isinstance(x, jax.Array) and not is_key(x)


def _as_array(x: Any) -> Any:
    return jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU" else x


class WatchedJax(Bound):
    """Its arrays are known by their identity, so they are found again among the constants of a trace."""

    def __init__(self, fn: Any, arguments: Mapping[str, Any], closed_over: bool = False) -> None:
        leaves = jax.tree.leaves(list(arguments.values()))
        has_arrays = any(hasattr(x, "dtype") and is_floating(x) for x in leaves)

        def converted(x: Any) -> Any:
            """Python floats beside arrays are settings, such as an eps."""
            return jnp.asarray(x) if isinstance(x, float | complex) and not has_arrays else _as_array(x)

        super().__init__(fn, {name: jax.tree.map(converted, x) for name, x in arguments.items()}, closed_over)
        self.names: dict[int, str] = {}  # what a message calls each array
        self.leaves: list[Stored] = []
        self.parameters: list[Any] = []  # those of its modules
        self._buffers: dict[int, Stored] = {}
        self._paths: dict[tuple[type, int], str] = {}
        self._find_arrays()
        self.leaves = with_distinct_names(self.leaves)

    def _note(self, x: Any, description: str, leaf: str | None, is_parameter: bool = True) -> None:
        if _is_numbers(x) and id(x) not in self.names:
            self.names[id(x)] = description
            if leaf is not None and is_floating(x):
                self.leaves.append(Stored(leaf, x, is_parameter, True))

    def _find_arrays(self) -> None:
        wrapped = {name: x.__wrapped__ for name, x in self.referred_to if _is_a_wrapper(x)}
        things = reachable({"": self.fn, **self.arguments, **{f"{name} ": x for name, x in wrapped.items()}})
        things = [(name.strip(), x) for name, x in things]
        found = [(name, x) for name, x in things if is_a_layer(type(x)) or _is_of_linen(x)]
        inner = {id(part) for _, module in found for _, part in parts_of(module)}
        roots = [(name, module) for name, module in found if id(module) not in inner]
        models = [root for _, root in roots if not _is_only_data(root)] or [root for _, root in roots]
        for name, root in roots:
            prefix = "" if len(models) == 1 and root is models[0] else name
            if is_a_layer(type(root)):
                for path, module in [("", root), *parts_of(root)]:
                    for identity in _identities(module):
                        self._paths.setdefault(identity, joined(prefix, path))
            self._note_module(prefix, root)
        for _, x in things:
            if _is_a_state(x) and not any(id(leaf) in self.names for leaf in jax.tree.leaves(x)):
                self._note_module("", x)
        for name, x in self.arguments.items():
            self._note_tree("argument", name, x)
        for name, x in things:
            if isinstance(x, Mapping | list | tuple) and any(_is_numbers(part) for _, part in trees.leaves(x)):
                self._note_tree("array", name, x)
            self._note(x, f"array {name}", None)

    def _note_module(self, prefix: str, module: Any) -> None:
        for one in modules.leaves_of(module):
            name = joined(prefix, one.name)
            if one.is_trained:
                self.parameters.append(one.value)
                self._note(one.value, f"parameter {name}", name)
            elif _is_numbers(one.value):
                self._note(one.value, f"buffer {name}", None)
                if is_floating(one.value):
                    self._buffers[id(one.value)] = Stored(name, one.value, False, False)

    def _note_tree(self, word: str, name: str, tree: Any) -> None:
        """Beside Flax's parameters, its other collections are state."""
        has_parameters = isinstance(tree, Mapping) and _COLLECTION in tree
        for path, x in jax.tree_util.tree_flatten_with_path(tree)[0]:
            parts = [name, *filter(None, jax.tree_util.keystr(path, simple=True, separator=".").split("."))]
            is_state = has_parameters and parts[1:2] != [_COLLECTION]
            while _COLLECTION in parts[:-1]:
                parts = parts[parts.index(_COLLECTION) + 1 :]
            self._note(
                x, f"{word} {name}{jax.tree_util.keystr(path)}", None if is_state else joined(*parts), bool(path)
            )

    def path_of(self, module: Any, callers: Sequence[tuple[str, Any]]) -> str | None:
        """`callers` are the modules that are running, with their paths, outermost first. None if it is not known."""
        for path, caller in reversed(callers):
            for name, part in parts_of(caller):
                if part is module:
                    return joined(path, name)
        return next((self._paths[one] for one in _identities(module) if one in self._paths), None)

    def path_by_array(self, kind: type, x: Any) -> str | None:
        """That of the module of this class which holds one of the user's arrays."""
        return self._paths.get((kind, id(x)))

    def with_arguments_cast(self, old: str, new: str) -> "WatchedJax":
        """An array that is passed twice stays one."""
        arrays = [x for x in jax.tree.leaves(list(self.arguments.values())) if _is_numbers(x) and x.dtype == old]
        cast = {id(x): x.astype(new) for x in arrays}
        given = {name: jax.tree.map(lambda x: cast.get(id(x), x), tree) for name, tree in self.arguments.items()}
        return self.of_call(self.fn, *self.split(given))

    def is_given(self, x: Any) -> bool:
        return any(x is other for other in jax.tree.leaves([self.fn, list(self.arguments.values())]))

    def __call__(self, others: Mapping[int, Any] | None = None, state: list[tuple[Stored, Any]] | None = None) -> Any:
        """On copies of its pytrees, since Flax NNX writes to a module in training. `others` are by identity.

        `state` gets each floating buffer of its modules, with what stands in its place afterwards.
        """
        copies: list[tuple[Any, Any]] = []

        def copied(tree: Any) -> Any:
            copies.append((tree, jax.tree.map(lambda x: (others or {}).get(id(x), x), tree)))
            return copies[-1][1]

        fn, arguments = self.fn, {name: copied(tree) for name, tree in self.arguments.items()}
        owner = fn.__self__ if inspect.ismethod(fn) else fn
        if is_a_layer(type(owner)):
            fn = getattr(copied(owner), fn.__name__) if inspect.ismethod(fn) else copied(owner)
        else:
            fn = rebound("", fn, _is_of_nnx, lambda name, thing: copied(thing))
        args, kwargs = self.split(arguments)
        result = fn(*args, **kwargs)
        for tree, copy in copies if state is not None else ():
            pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(copy), strict=False)
            state += [(self._buffers[id(old)], new) for old, new in pairs if id(old) in self._buffers]  # type: ignore[operator]
        return result
