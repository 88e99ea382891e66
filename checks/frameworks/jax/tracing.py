"""Traces a JAX model with a marker at each edge of its layers, and adds its backward passes to the trace."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core import trees
from checks.core.formats import is_floating
from checks.frameworks.bound import Stored
from checks.frameworks.jax.copies import paths_of_copies
from checks.frameworks.jax.markers import Label, backward_pass, label_of, marked
from checks.frameworks.jax.ports import Ports, Reached
from checks.frameworks.jax.ranks import Placement, typed_like
from checks.frameworks.jax.record import JaxOp
from checks.frameworks.jax.sites import Sites
from checks.frameworks.jax.stepping import markers_reached
from checks.frameworks.jax.watched import WatchedJax
from checks.frameworks.jax.written import equations_of
from checks.frameworks.layers import WHOLE, Crossing, Port, Side
from checks.frameworks.numbers import NUMPY, Numbers
from checks.frameworks.watching import Run, Seeds
from refops.toolkit import FlatJaxpr, is_key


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


class ForwardPass:
    """Its trace, which serves all runs of one kind. `closed` takes no arguments, and returns the `results`."""

    def __init__(self, call: WatchedJax, sees_layers: bool, marks_layers: bool, device: Any, numbers: Numbers) -> None:
        self._call, self._sees_layers, self._marks_layers = call, sees_layers, marks_layers
        program = self._trace({})
        if paths := self.sites.copies and paths_of_copies(program, self.sites, call):
            program = self._trace(paths)
        self.reached: list[Reached] = markers_reached(program, device, numbers)
        constants = set(map(id, self.closed.consts))
        self.leaves = [leaf for leaf in call.leaves if id(leaf.value) in constants or sees_layers]

    def _trace(self, paths: Mapping[int, str]) -> FlatJaxpr:
        self.sites = Sites(self._call, self._marks_layers, paths)
        self.closed: Any = jax.make_jaxpr(lambda: self._results())()  # JAX would keep the trace of the method itself
        return FlatJaxpr(self.closed, prune=False, equation=JaxOp)

    def _results(self) -> list[Any]:
        state: list[tuple[Stored, Any]] = []
        with self.sites.seeing() if self._sees_layers else contextlib.nullcontext():
            found = arrays_in(self._call(state=state))
        self.buffers = [old for old, _ in state]
        self.written = {old.name for old, new in state if new is not old.value}
        self.outputs = [Port(WHOLE, Side.OUTPUT, name) for name in found]
        self.results = list(map(Crossing, [*self.outputs, *(Port(WHOLE, Side.BUFFER, old.name) for old, _ in state)]))
        return list(map(marked, [*found.values(), *(new for _, new in state)], self.results))


class Tracing:
    """The trace of one run. The results of `closed` are the latest pass's, and then all earlier ones."""

    def __init__(self, forward: ForwardPass, numbers: Numbers, by_rank: bool) -> None:
        self._numbers, self._by_rank, self._ports = numbers, by_rank, Ports(forward.sites, forward.reached, by_rank)
        self.closed, self.results, self._latest = forward.closed, forward.results, forward.outputs
        self.cotangents: dict[Crossing, Any] = {}
        self.run = Run(self._ports.visits, list(forward.leaves), buffers=forward.buffers, written=forward.written)
        self.run.visits.whole.compiler = jax.jit
        self.run.differentiable.update(self._with_own_gradients(forward.reached))
        self._placement = Placement(self.closed, self.run.leaves)
        if by_rank or any(one.shard_axes for one in forward.reached):
            self.run.ranks = self._placement.ranks

    def at_a_marker(self, label: Label, operands: Sequence[Any]) -> tuple[Crossing, Any] | None:
        """The crossing that it stands for when it gets these operands, and what is to be shown there."""
        crossing = self._ports.crossing_at(label, Reached.of(label, operands).turns)
        if crossing is None:
            return None
        return crossing, self._placement.shown(label, operands) if self._by_rank else operands[0]

    def backward(self, seeds: Seeds) -> None:
        """Adds one pass, if there is anything to differentiate."""
        leaves, number = self.run.leaves, self.run.passes + 1
        cotangents = self._cotangents(seeds)
        if not leaves or not cotangents:
            return
        ports = [Port(WHOLE, Side.LEAF, leaf.name) for leaf in leaves]
        crossings = [Crossing(port, (number,)) for port in ports]

        def chosen_and_all(*moved: Any) -> tuple[list[Any], list[Any]]:
            found = evaluate(self.closed, {id(leaf.value): x for leaf, x in zip(leaves, moved, strict=True)})
            return [found[i] for i in cotangents], found

        def gradients_and_all() -> list[Any]:
            ys, pull, earlier = jax.vjp(chosen_and_all, *(leaf.value for leaf in leaves), has_aux=True)
            gradients = pull(list(map(typed_like, cotangents.values(), ys)))
            return [*map(marked, gradients, crossings), *earlier]

        with backward_pass(number):
            self.closed = jax.make_jaxpr(gradients_and_all)()
        self.cotangents |= {self.results[i].in_pass(number): x for i, x in cotangents.items()}
        self._latest, self.results = ports, [*crossings, *self.results]
        self.run.differentiable.update(map(Crossing, ports), self._differentiated())
        self.run.passes = number
        self._placement.look_through(self.closed)

    def _cotangents(self, seeds: Seeds) -> dict[int, Any]:
        """By the positions of their results."""
        found = {}
        for i, (port, like) in enumerate(zip(self._latest, self.closed.out_avals, strict=False)):
            if port in seeds and is_floating(like):
                found[i] = self._numbers.adopt(NUMPY.cotangent(like, i, seeds[port]), None)
        return found

    def _with_own_gradients(self, reached: Sequence[Reached]) -> list[Crossing]:
        gradients = [self._ports.crossing_at(one.label, one.turns) for one in reached if one.label.crossing.passes]
        return [Crossing(one.port, one.passes[:-1]) for one in gradients if one]

    def _differentiated(self) -> list[Crossing]:
        labels = set(filter(None, map(label_of, equations_of(self.closed))))
        return [one for label in labels if label.is_differentiated for one in self._ports.at_every_turn(label)]
