"""The devices of a mesh as the ranks of a run: what each of them holds of the array at a marker."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from checks.frameworks.bound import Stored
from checks.frameworks.jax.markers import Label, label_of
from checks.frameworks.jax.shards import meshes_in, sharding_of
from checks.frameworks.layers import WHOLE, Crossing, OnRanks, Port, Side
from refops.toolkit import axis_names


def typed_like(cotangent: Any, y: Any) -> Any:
    """Explicit mesh axes belong to an array's type, so its cotangent must have them too."""
    sharding = jax.typeof(y).sharding
    return jax.sharding.reshard(cotangent, sharding) if sharding.mesh.explicit_axes else cotangent


def _is_split(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and any(map(axis_names, sharding.spec.partitions))


def _places(mesh: Any) -> list[dict[str, int]]:
    """For each device, its position along each axis."""
    return [dict(zip(mesh.axis_names, place, strict=True)) for place in np.ndindex(*mesh.axis_sizes)]


def _block(sharding: NamedSharding, shape: Sequence[int], place: dict[str, int]) -> tuple[slice, ...]:
    found = [slice(None)] * len(shape)
    for axis, entry in enumerate(sharding.spec.partitions):
        number, count = 0, 1
        for name in axis_names(entry):
            number, count = number * sharding.mesh.shape[name] + place[name], count * sharding.mesh.shape[name]
        if count > 1:
            length = math.ceil(shape[axis] / count)
            found[axis] = slice(number * length, (number + 1) * length)
    return tuple(found)


def _of_each_device(mesh: Any, shards: Any, first_devices: Any) -> OnRanks:
    """Devices that differ only along axes which the `shard_map` leaves to the compiler have the same shard."""
    by_device = {int(number): shards[index] for index, number in np.ndenumerate(np.asarray(first_devices))}
    found = []
    for place in _places(mesh):
        first = [position if name in mesh.manual_axes else 0 for name, position in place.items()]
        found.append(by_device[int(np.ravel_multi_index(first, mesh.axis_sizes))])
    return OnRanks(found)


def _sharding_of_a_product(eqn: Any, known: dict[Any, NamedSharding]) -> NamedSharding | None:
    """Its axes are split as those of its factors are. Where both use one axis of the mesh, the compiler decides."""
    entries, mesh = [], None
    for side, (v, summed, batch) in enumerate(zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True)):
        sharding = None if isinstance(v, core.Literal) else known.get(v)
        own = dict(enumerate(sharding.spec.partitions)) if sharding else {}
        free = [axis for axis in range(v.aval.ndim) if axis not in (*summed, *batch)]
        entries += [own.get(axis) for axis in (free if side else [*batch, *free])]
        mesh = sharding.mesh if sharding else mesh
    names = [name for entry in entries for name in axis_names(entry)]
    if mesh is None or mesh.explicit_axes or len(set(names)) < len(names):
        return None
    return NamedSharding(mesh, PartitionSpec(*entries))


def _shardings_of_results(eqn: Any, known: dict[Any, NamedSharding]) -> list[Any]:
    """As the equation says, or its result's type, or else as an operand of the same shape lies."""
    if eqn.primitive.name == "shard_map":
        return [NamedSharding(eqn.params["mesh"], spec) for spec in eqn.params["out_specs"]]
    if eqn.primitive.name == "sharding_constraint":
        return [eqn.params["sharding"]]
    if eqn.primitive.name == "dot_general" and (sharding := _sharding_of_a_product(eqn, known)):
        return [sharding]
    operands = [v for v in eqn.invars if not isinstance(v, core.Literal) and v in known]
    found = []
    for result in eqn.outvars:
        own = getattr(result.aval, "sharding", None)
        alike = [known[v] for v in operands if v.aval.shape == getattr(result.aval, "shape", None)]
        found.append(own if own is None or own.mesh.explicit_axes or not alike else alike[0])
    return found


class Placement:
    """How the arrays at the markers of a trace lie on its mesh, as far as the trace says."""

    def __init__(self, closed: Any, leaves: Sequence[Stored]) -> None:
        self.ranks = max((mesh.size for mesh in meshes_in(closed)), default=1)
        self._shardings: dict[Crossing, Any] = {}
        self.look_through(closed)
        self._of_leaves = {Port(WHOLE, Side.LEAF, leaf.name): sharding_of(leaf.value) for leaf in leaves}

    def look_through(self, closed: Any) -> None:
        if self.ranks > 1:
            self._follow(closed.jaxpr, dict(zip(closed.jaxpr.constvars, map(sharding_of, closed.consts), strict=True)))

    def _follow(self, jaxpr: Any, given: dict[Any, Any]) -> None:
        known = {v: sharding for v, sharding in given.items() if _is_split(sharding)}
        for eqn in jaxpr.eqns:
            results = zip(eqn.outvars, _shardings_of_results(eqn, known), strict=True)
            known |= {v: sharding for v, sharding in results if _is_split(sharding)}
            if (label := label_of(eqn)) and eqn.outvars[0] in known:
                self._shardings[label.crossing] = known[eqn.outvars[0]]
            for inner in core.jaxprs_in_params(eqn.params):
                pairs = zip(reversed(inner.invars), reversed(eqn.invars), strict=False)  # they are its last operands
                same = [(v, x) for v, x in pairs if not isinstance(x, core.Literal) and v.aval == x.aval]
                self._follow(inner, {v: known.get(x) for v, x in same})

    def shown(self, label: Label, operands: Sequence[Any]) -> Any:
        """The array at a marker, or else what each device holds there."""
        x, crossing = operands[0], label.crossing
        if label.mesh:
            return _of_each_device(label.mesh, x, operands[-1])
        sharding: Any = self._of_leaves.get(crossing.port) or self._shardings.get(crossing)
        if not _is_split(sharding) or sharding.mesh.size != self.ranks:
            return x
        return OnRanks([x] * self.ranks, [_block(sharding, x.shape, place) for place in _places(sharding.mesh)])
