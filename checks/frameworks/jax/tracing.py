"""Traces a JAX model with a named marker at each edge of its layers, and adds its backward passes to the trace."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from checks.core import trees
from checks.core.call import argument_names, name_of
from checks.core.case import Like
from checks.core.formats import Format, is_floating
from checks.core.patching import intercepted
from checks.frameworks.bound import Stored
from checks.frameworks.jax.record import LAYER_SCOPE, JaxOp
from checks.frameworks.jax.watched import WatchedJax, is_a_layer, module_classes
from checks.frameworks.layers import WHOLE, Crossing, Port, Side, Visit, Visits, code_of
from checks.frameworks.numbers import NUMPY
from checks.frameworks.watching import Run
from refops.toolkit import FlatJaxpr, is_key


def _subclasses(kind: Any) -> Iterator[type]:
    for other in kind.__subclasses__():
        yield other
        yield from _subclasses(other)


def arrays_in(result: Any) -> dict[str, Any]:
    """A function's results, by name."""
    found = {}
    for path, part in trees.leaves(result):
        for inner, y in jax.tree_util.tree_flatten_with_path(part)[0]:
            if isinstance(y, jax.Array | np.ndarray | np.number | float) and not is_key(y := jnp.asarray(y)):
                more = [jax.tree_util.keystr(inner, simple=True, separator=".")] if inner else []
                found[trees.name_of_path((*path, *more))] = y
    return found


def evaluate(closed: Any, given: dict[int, Any]) -> list[Any]:
    """`given` take the places of the constants with these identities."""
    return jax.core.eval_jaxpr(closed.jaxpr, [given.get(id(x), x) for x in closed.consts])


def _computing_format(module: Any) -> Format | None:
    """A Flax module's `dtype` is the one that it computes in, whatever it is given and returns."""
    dtype = vars(module).get("dtype")
    return next((Format.of(half) for half in ("float16", "bfloat16") if dtype in (half, getattr(jnp, half))), None)


class Tracing:
    """`closed` takes no arguments. Its results are the latest pass's, at `ports`, and then all earlier ones."""

    def __init__(self, call: WatchedJax, marks_layers: bool) -> None:
        self._call, self._marks_layers = call, marks_layers
        self.run = Run(Visits(call.fn, name_of(call.fn)))
        self.run.visits.whole.compiler = jax.jit
        self._crossings: dict[str, Crossing] = {}
        self._callers: list[tuple[str, Any]] = []
        self._pass = 0
        self.closed: Any = None
        self.ports: list[Port] = []
        self.results: list[Crossing] = []
        self.cotangents: dict[Crossing, np.ndarray] = {}

    def crossing_at(self, op: Any) -> Crossing | None:
        return self._crossings.get(op.eqn.params["name"]) if op and op.primitive == "name" else None

    def forward(self, sees_layers: bool) -> None:
        """Layers can be seen only with `jit` off, which may have traced them before."""

        state: list[tuple[Stored, Any]] = []

        def results() -> list[Any]:
            with self._seeing_layers() if sees_layers else contextlib.nullcontext():
                found = arrays_in(self._call(state=state))
            self.ports = [Port(WHOLE, Side.OUTPUT, name) for name in found]
            self.results = list(map(Crossing, [*self.ports, *(Port(WHOLE, Side.BUFFER, old.name) for old, _ in state)]))
            return list(map(self._mark, self.results, [*found.values(), *(new for _, new in state)]))

        self.closed = jax.make_jaxpr(results)()
        self.run.buffers = [old for old, _ in state]
        self.run.written = {old.name for old, new in state if new is not old.value}
        constants = set(map(id, self.closed.consts))
        self.run.leaves = [leaf for leaf in self._call.leaves if id(leaf.value) in constants or sees_layers]
        for step in FlatJaxpr(self.closed, prune=False, equation=JaxOp).equations:
            if (crossing := self.crossing_at(step)) and not crossing.passes and crossing.port.side is not Side.BUFFER:
                like = step.eqn.outvars[0].aval
                self.run.visits.by_key[crossing.port.visit].ports[crossing.port] = Like(like.shape, like.dtype)

    def backward(self, seeds: Mapping[Port, float]) -> None:
        """Adds one pass, if there is anything to differentiate."""
        leaves = self.run.leaves
        avals = zip(self.ports, self.closed.out_avals, strict=False)
        chosen = [i for i, (port, aval) in enumerate(avals) if port in seeds and is_floating(aval)]
        if not leaves or not chosen:
            return
        self._pass += 1
        ports = [Port(WHOLE, Side.LEAF, leaf.name) for leaf in leaves]
        crossings = [Crossing(port, (self._pass,)) for port in ports]

        def chosen_and_all(*moved: Any) -> tuple[list[Any], list[Any]]:
            found = evaluate(self.closed, {id(leaf.value): x for leaf, x in zip(leaves, moved, strict=True)})
            return [found[i] for i in chosen], found

        def gradients_and_all() -> list[Any]:
            ys, pull, earlier = jax.vjp(chosen_and_all, *(leaf.value for leaf in leaves), has_aux=True)
            cotangents = [NUMPY.cotangent(y, i, seeds[self.ports[i]]) for i, y in zip(chosen, ys, strict=True)]
            self.cotangents |= {self.results[i].in_pass(self._pass): g for i, g in zip(chosen, cotangents, strict=True)}
            return [*map(self._mark, crossings, pull(cotangents)), *earlier]

        self.closed = jax.make_jaxpr(gradients_and_all)()
        self.ports, self.results = ports, [*crossings, *self.results]
        self.run.differentiable.update(map(Crossing, ports))
        self.run.passes = self._pass

    def _mark(self, crossing: Crossing, x: Any) -> Any:
        label = f"refops port {len(self._crossings)}"
        self._crossings[label] = crossing
        if not is_floating(x):
            return checkpoint_name(x, label)
        marker = jax.custom_vjp(lambda x: checkpoint_name(x, label))

        def forward(x: Any) -> tuple[Any, None]:
            self.run.differentiable.add(crossing)
            return marker(x), None

        marker.defvjp(forward, lambda _, gradient: (self._mark(crossing.in_pass(max(self._pass, 1)), gradient),))
        return marker(x)

    @contextlib.contextmanager
    def _seeing_layers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.disable_jit())
            for kind in {kind for base in module_classes() for kind in _subclasses(base)}:
                if "__call__" in vars(kind) and is_a_layer(kind):
                    stack.enter_context(intercepted(kind, "__call__", self._visit_object))
            if "flax.linen" in sys.modules:
                stack.enter_context(sys.modules["flax.linen"].intercept_methods(self._visit_linen))
            yield

    def _visit_object(self, method: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = method.__get__(module, type(module))
        if self._callers and self._callers[-1][1] is module:  # it calls the method of its base class
            return call(*args, **kwargs)
        return self._visit(self._call.path_of(module, self._callers), module, call, args, kwargs)

    def _visit_linen(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or module.scope is None:
            return call(*args, **kwargs)
        return self._visit(".".join(module.path), module, call, args, kwargs)

    def _visit(self, path: str, module: Any, call: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        visit = self.run.visits.enter(path, module)
        visit.autocast = _computing_format(module)
        self._callers.append((path, module))
        try:
            names = argument_names(code_of(module), len(args) + 1, "{}")[1:]
            given = self._mark_all(visit, Side.INPUT, dict(zip(names, args, strict=True)) | kwargs)
            args = [given.pop(name) for name in names]
            with jax.named_scope(LAYER_SCOPE + path):
                result = call(*args, **given)
            return self._mark_all(visit, Side.OUTPUT, result)
        finally:
            self._callers.pop()
            self.run.visits.leave()

    def _mark_all(self, visit: Visit, side: Side, tree: Any) -> Any:
        if not self._marks_layers:
            return tree
        return trees.mapped(tree, functools.partial(self._mark_array, visit, side, {}))

    def _mark_array(
        self, visit: Visit, side: Side, marked: dict[int, tuple[str, Any]], path: trees.Path, x: Any
    ) -> Any:
        """An argument that is passed twice stays one."""
        if not isinstance(x, jax.Array) or is_key(x):
            return x
        if id(x) in marked and side is Side.INPUT:
            name, passed = marked[id(x)]
            visit.repeated.add(name)
            return passed
        name = trees.name_of_path(path)
        passed = self._mark(Crossing(Port(visit.key, side, name)), x)
        marked[id(x)] = name, passed
        return passed
