"""Sees the layers of Flax and Equinox being called while a model is traced, and marks their inputs and outputs.

A *site* is one call of a layer in the trace. In a rolled loop it stands for a visit at each turn.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from checks.core import trees
from checks.core.call import argument_names, name_of
from checks.core.case import Like
from checks.core.formats import Format
from checks.core.patching import intercepted
from checks.frameworks.jax import modules
from checks.frameworks.jax.loops import Loops
from checks.frameworks.jax.markers import marked
from checks.frameworks.jax.record import LAYER_SCOPE, TRACER
from checks.frameworks.jax.watched import WatchedJax, is_a_layer, module_classes
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, Visit, Visits, definition_of, joined
from refops.toolkit import is_key

_LIBRARIES = ("flax.", "equinox.")  # of their layers, only `__call__` is a visit
_unique = itertools.count()


def _subclasses(kind: Any) -> Iterator[type]:
    for other in kind.__subclasses__():
        yield other
        yield from _subclasses(other)


def _may_be_a_visit(name: str, method: Any) -> bool:
    """A method of the user's, such as `step`, may do for one token what `__call__` does for all."""
    if name == "__call__":
        return True
    is_a_method = inspect.isfunction(inspect.unwrap(method)) and not isinstance(method, staticmethod | classmethod)
    return is_a_method and not name.startswith("_") and not method.__module__.startswith(_LIBRARIES)


def _has_arrays(tree: Any) -> bool:
    return any(isinstance(x, jax.Array) and not is_key(x) for _, x in trees.leaves(tree))


def _open_traces() -> int:
    """It grows inside a function that JAX traces apart, as it does the body of a `checkpoint`."""
    return sum(frame.f_code.co_name.startswith(TRACER) for frame, _ in traceback.walk_stack(sys._getframe()))


def _computing_format(module: Any) -> Format | None:
    """A Flax module's `dtype` is the one that it computes in, whatever it is given and returns."""
    dtype = vars(module).get("dtype")
    return next((Format.of(half) for half in ("float16", "bfloat16") if dtype in (half, getattr(jnp, half))), None)


class Sites:
    """`paths` are those that an earlier trace has found out, by the numbers of the sites."""

    def __init__(self, call: WatchedJax, marks_layers: bool, paths: Mapping[int, str]) -> None:
        self._call, self._marks_layers, self._paths = call, marks_layers, paths
        self.tree = Visits(call.fn, name_of(call.fn))
        self.loops_around: dict[Key, int] = {WHOLE: 0}
        self.of_other_methods: set[Key] = set()  # than `__call__`
        self.copies: dict[Key, type] = {}  # the classes of the modules whose paths are not known
        self._callers: list[tuple[str, Any]] = []
        self._loops, self._undone_at_the_end = Loops(), contextlib.ExitStack()
        self._traces_outside = 0

    @contextlib.contextmanager
    def seeing(self) -> Iterator[None]:
        """Layers can be seen only with `jit` off, which may have traced them before."""
        with self._undone_at_the_end as stack:
            stack.enter_context(jax.disable_jit())
            self._traces_outside = _open_traces()
            self._forget_traces()
            if self._marks_layers:
                stack.enter_context(self._loops.counting())
            for kind in {kind for base in module_classes() for kind in _subclasses(base) if is_a_layer(kind)}:
                for name in [name for name, method in vars(kind).items() if _may_be_a_visit(name, method)]:
                    stack.enter_context(intercepted(kind, name, functools.partial(self._visit_object, name)))
            if "flax.linen" in sys.modules:
                stack.enter_context(sys.modules["flax.linen"].intercept_methods(self._visit_linen))
            yield

    def _forget_traces(self) -> None:
        """`checkpoint` and `cond` keep their traces even without `jit`, but only for as long as this setting stays."""
        self._undone_at_the_end.enter_context(set_xla_metadata(refops=next(_unique)))

    def _visit_object(self, name: str, method: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = method.__get__(module, type(module))
        is_its_own_call = bool(self._callers) and self._callers[-1][1] is module
        if is_its_own_call or not (name == "__call__" or _has_arrays((args, kwargs))):
            return call(*args, **kwargs)
        path = self._call.path_of(module, self._callers)
        if path is None:
            path = self._paths.get(len(self.tree.by_key))
        return self._visit(path, module, name, call, args, kwargs)

    def _visit_linen(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if module.scope is None:
            return call(*args, **kwargs)
        path = ".".join(module.path)
        is_its_own_call = bool(self._callers) and self._callers[-1][0] == path
        is_like_a_call = _may_be_a_visit(name, getattr(type(module), name, None)) and _has_arrays((args, kwargs))
        if is_its_own_call or not (name == "__call__" or is_like_a_call):
            return call(*args, **kwargs)
        return self._visit(path, module, name, call, args, kwargs)

    def _visit(
        self, path: str | None, module: Any, name: str, call: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        site, method = self._enter(path, module), getattr(type(module), name)
        if name != "__call__":
            site.definition = definition_of(method)
            self.of_other_methods.add(site.key)
        self._callers.append((site.path, module))
        try:
            names = argument_names(method, len(args) + 1, "{}")[1:]
            given = self._mark_all(site, Side.INPUT, dict(zip(names, args, strict=True)) | kwargs)
            args = [given.pop(name) for name in names]
            with jax.named_scope(LAYER_SCOPE + site.path):
                result = call(*args, **given)
            if path is None and not self._paths:
                result = self._with_a_parameter(site, module, result)
            return self._mark_all(site, Side.OUTPUT, result)
        finally:
            self._callers.pop()
            self.tree.leave()
            if _open_traces() > self._traces_outside:
                self._forget_traces()

    def _enter(self, path: str | None, module: Any) -> Visit:
        """A module with no known path goes by the name of its class."""
        by_class = joined(self._callers[-1][0], type(module).__name__) if self._callers else ""
        site = self.tree.enter(by_class if path is None else path, module)
        site.autocast = _computing_format(module)
        self.loops_around[site.key] = len(self._loops.turns)
        return site

    def _with_a_parameter(self, site: Visit, module: Any, result: Any) -> Any:
        """One of a copied module's parameters joins its result at a marker. Alone, JAX would drop it as unused."""
        parameters = [leaf.value for leaf in modules.leaves_of(module) if leaf.is_trained]
        if not parameters:
            return result
        self.copies[site.key], crossing = type(module), Crossing(Port(site.key, Side.LEAF, ""))
        first = jax.lax.stop_gradient(parameters[0])
        return trees.mapped(result, lambda _, y: marked(y, crossing, [first]) if _has_arrays(y) else y)

    def _mark_all(self, site: Visit, side: Side, tree: Any) -> Any:
        if not self._marks_layers:
            return tree
        return trees.mapped(tree, functools.partial(self._mark_array, site, side, {}))

    def _mark_array(self, site: Visit, side: Side, done: dict[int, tuple[str, Any]], path: trees.Path, x: Any) -> Any:
        """An argument that is passed twice stays one."""
        if not isinstance(x, jax.Array) or is_key(x):
            return x
        if id(x) in done and side is Side.INPUT:
            name, passed = done[id(x)]
            site.repeated.add(name)
            return passed
        port = Port(site.key, side, trees.name_of_path(path))
        site.ports[port] = Like(x.shape, x.dtype)
        passed = marked(x, Crossing(port), self._loops.turns)
        done[id(x)] = port.name, passed
        return passed
