"""From the markers that a run reaches to its visits, and to the crossing that each marker stands for."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Like
from checks.core.formats import is_floating
from checks.frameworks.jax.markers import OWN_PASS, Label
from checks.frameworks.jax.sites import Sites
from checks.frameworks.layers import WHOLE, Crossing, Key, Side, Visit, Visits

Turns = tuple[int, ...]  # of the loops around a site, outermost first


class Reached(NamedTuple):
    """One time that a run comes to a marker."""

    label: Label
    turns: Turns
    like: Like
    shard_axes: int  # inside a `shard_map`, so many of its first axes count the shards

    @classmethod
    def of(cls, label: Label, operands: Sequence[Any]) -> "Reached":
        """Only the turns need to have numbers."""
        x, *numbers = operands
        shard_axes = numbers.pop().ndim if label.mesh else 0
        return cls(label, tuple(int(np.max(turn)) for turn in numbers), Like(x.shape, x.dtype), shard_axes)


def _edges(site: Visit) -> list[Any]:
    """The length of a row of its first input and of its first output. A token's number has no rows."""
    firsts = [next(iter(site.on(side).values()), None) for side in (Side.INPUT, Side.OUTPUT)]
    return [like.shape[-1:] if like and is_floating(like) else None for like in firsts]


def _other_uses(sites: Sites) -> set[Key]:
    """The sites of methods that do something else than their layer's `__call__`, as a tied embedding's `attend`."""
    calls = {key[0]: site for key, site in sites.tree.by_key.items() if key not in {WHOLE, *sites.of_other_methods}}
    others = [sites.tree.by_key[key] for key in sites.of_other_methods if key[0] in calls]
    return {site.key for site in others if _edges(site) != _edges(calls[site.path])}


class Ports:
    """`reached` are those of the forward pass, in order. A call counts only if it is seen to return.

    So none counts in a branch that is not taken, or in a trace that a library makes only to learn some shapes.
    If the run is shown `by_rank`, a port inside a `shard_map` has the shape of one shard.
    """

    def __init__(self, sites: Sites, reached: Sequence[Reached], by_rank: bool) -> None:
        self._sites, self._left_out = sites, _other_uses(sites)
        self.visits = Visits(None, sites.tree.whole.kind)
        self.visits.whole.definition = sites.tree.whole.definition
        self._visits: dict[tuple[Key, Turns], Visit | None] = {(WHOLE, ()): self.visits.whole}
        self._turns: dict[Key, list[Turns]] = collections.defaultdict(list, {WHOLE: [()]})  # of each site's visits
        self._calls: collections.Counter[str] = collections.Counter()
        self._returned: set[tuple[Key, Turns]] = set()
        self._with_own_gradients: set[Key] = set()
        for one in reached:
            port = one.label.crossing.port
            if port.side is Side.OUTPUT:
                self._returned.add((port.visit, one.turns))
            if OWN_PASS in one.label.crossing.passes:
                self._with_own_gradients.add(port.visit)
        for one in reached:
            self._add_port(one, by_rank)

    def _add_port(self, one: Reached, by_rank: bool) -> None:
        port, passes = one.label.crossing
        if passes or port.side not in (Side.INPUT, Side.OUTPUT) or port.visit in self._left_out:
            return
        if visit := self._visit_at(port.visit, one.turns):
            like = Like(one.like.shape[one.shard_axes :], one.like.dtype) if by_rank else one.like
            visit.ports.setdefault(port._replace(visit=visit.key), like)

    def _visit_at(self, key: Key, turns: Turns) -> Visit | None:
        """It is made when it is first asked for. A site that is left out has its caller's."""
        if (key, turns) not in self._visits:
            self._turns[key].append(turns)
            site = self._sites.tree.by_key[key]
            caller = (site.parent or self._sites.tree.whole).key
            parent = self._visit_at(caller, turns[: self._sites.loops_around[caller]])
            if parent is None or (site.on(Side.OUTPUT) and (key, turns) not in self._returned):
                self._visits[key, turns] = None
            else:
                self._visits[key, turns] = parent if key in self._left_out else self._new_visit(site, parent)
        return self._visits[key, turns]

    def _new_visit(self, site: Visit, parent: Visit) -> Visit:
        key = site.path, self._calls[site.path]
        self._calls[site.path] += 1
        visit = self.visits.by_key[key] = dataclasses.replace(site, key=key, parent=parent, children=[], ports={})
        visit.has_own_gradient = site.key in self._with_own_gradients
        parent.children.append(visit)
        return visit

    def crossing_at(self, label: Label, turns: Turns) -> Crossing | None:
        """Where the function takes a gradient itself, that is the first backward pass, and ours come after it."""
        port, passes = label.crossing
        visit = self._visits.get((port.visit, turns))
        if visit is None or not label.is_at_a_port or port.visit in self._left_out:
            return None
        if port.visit in self._with_own_gradients:
            passes = tuple(number + 1 for number in passes)
        return Crossing(port._replace(visit=visit.key), passes)

    def at_every_turn(self, label: Label) -> list[Crossing]:
        found = (self.crossing_at(label, turns) for turns in self._turns[label.crossing.port.visit])
        return [crossing for crossing in found if crossing]
