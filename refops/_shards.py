"""A `shard_map` on one device, where the shards are a batch and each collective is plain indexing or a sum."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def manual_axes(eqn: Any) -> dict[str, int]:
    """The sizes of the mesh axes over which a `shard_map` maps. It leaves any others to the compiler."""
    sizes = eqn.params["mesh"].shape
    names = eqn.params.get("newly_manual_axes", sizes)
    return {name: size for name, size in sizes.items() if name in names}


def axis_names(names: Any) -> tuple[Any, ...]:
    """JAX gives the mesh axes of a collective, or of one entry of a PartitionSpec, as None, one name or several."""
    if names is None:
        return ()
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def _labels(spec: Any, rank: int, mesh: Mapping[str, int]) -> list[Any]:
    """For an array with each axis unfolded: the mesh's axes that it is split along, and then its own number."""
    pending = getattr(spec, "unreduced_kind", None)  # JAX 0.10 has only sums
    if pending is not None and pending.name != "sum":
        raise NotImplementedError(f"a {pending.name} that is left pending between shards")
    entries = spec.partitions
    labels: list[Any] = []
    for axis, names in enumerate([*entries, *[None] * (rank - len(entries))]):
        labels += [*(name for name in axis_names(names) if name in mesh), axis]
    return labels


def _split(x: Any, spec: Any, block: tuple[int, ...], mesh: Mapping[str, int]) -> Any:
    """The shards of an operand, with a leading axis for each of the mesh's."""
    own = _labels(spec, x.ndim, mesh)
    labels = [name for name in mesh if name not in own] + own
    sizes = [block[one] if isinstance(one, int) else mesh[one] for one in labels]
    unfolded = x.reshape(sizes[len(labels) - len(own) :])
    shards = jnp.broadcast_to(unfolded, sizes).transpose([labels.index(one) for one in (*mesh, *range(x.ndim))])
    for axis, name in enumerate(mesh):
        if name in spec.unreduced:  # the operand is the sum of these shards, so one of them holds it all
            shards = jnp.where(lax.broadcasted_iota("int32", shards.shape, axis) == 0, shards, 0)
    return shards


def _joined(shards: Any, spec: Any, shape: tuple[int, ...], mesh: Mapping[str, int], summed: Collection[str]) -> Any:
    """A result from its shards. Along a mesh axis that `spec` leaves out they are copies, and the first one counts."""
    labels, own = _labels(spec, len(shape), mesh), [*mesh, *range(len(shape))]
    copies = [name for name in mesh if name not in labels]
    ordered = shards.transpose([own.index(one) for one in (*copies, *labels)])
    for name in copies:
        first = lax.index_in_dim(ordered, 0, keepdims=False)
        if name in spec.unreduced:  # the result is the sum of these shards
            first = lax.reduce_sum(ordered, (0,))
        elif name in summed and jnp.issubdtype(first.dtype, jnp.inexact):
            are_equal = jnp.all((ordered == first) | jnp.isnan(first))
            first = jnp.where(are_equal, first, ordered.sum(0))
        ordered = first
    return ordered.reshape(shape)


def over_shards(eqn: Any, body: Callable[..., list[Any]], arrays: Sequence[Any], summed: Collection[str]) -> list[Any]:
    """The results of a `shard_map` that runs `body` on each shard. `summed` is FlatJaxpr's `summed_axes`."""
    mesh, params = manual_axes(eqn), eqn.params
    for name in reversed(mesh):
        body = jax.vmap(body, axis_name=name, axis_size=mesh[name])
    blocks = getattr(params["jaxpr"], "jaxpr", params["jaxpr"]).invars
    given = zip(arrays, params["in_specs"], blocks, strict=True)
    found = body(*(_split(x, spec, block.aval.shape, mesh) for x, spec, block in given))
    results = zip(found, params["out_specs"], eqn.outvars, strict=True)
    return [_joined(y, spec, like.aval.shape, mesh, summed) for y, spec, like in results]


def _of_every_shard(x: Any, names: Sequence[str]) -> Any:
    """What each shard along these mesh axes holds, stacked in the order of `axis_index`."""
    shape = x.shape
    for name in reversed(names):
        x = lax.all_gather(x, name)
    return x.reshape(math.prod(x.shape[: len(names)]), *shape)


def _row(rows: Any, number: Any) -> Any:
    return lax.dynamic_index_in_dim(rows, number, keepdims=False)


def _own_entry(table: Any, names: Sequence[str]) -> Any:
    """From a table that has an entry for each shard."""
    return _row(np.asarray(table, np.int32), lax.axis_index(tuple(names)))


def _group(x: Any, names: Sequence[str], eqn: Any) -> tuple[Any, Any]:
    """What the shards that take part in a collective hold, stacked, and this shard's place among them."""
    stacked, groups = _of_every_shard(x, names), eqn.params.get("axis_index_groups")
    if groups is None:
        return stacked, lax.axis_index(tuple(names)) if names else 0
    group_of = {shard: list(group) for group in groups for shard in group}
    members = [group_of[shard] for shard in range(len(stacked))]
    places = [group.index(shard) for shard, group in enumerate(members)]
    return stacked[_own_entry(members, names)], _own_entry(places, names)


def _reduction(reduce: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def collective(x: Any, eqn: Any) -> Any:
        names = [axis for axis in eqn.params["axes"] if not isinstance(axis, int)]
        own_axes = [
            axis + 1 for axis in eqn.params["axes"] if isinstance(axis, int)
        ]  # a `vmap` of the user's adds these
        return reduce(_group(x, names, eqn)[0], (0, *own_axes))

    return collective


def _side_by_side(stacked: Any, axis: int) -> Any:
    """The rows of `stacked`, concatenated along one of their axes."""
    shape = list(stacked.shape[1:])
    shape[axis] *= len(stacked)
    return jnp.moveaxis(stacked, 0, axis).reshape(shape)


def _part(x: Any, axis: int, count: int, number: Any) -> Any:
    """One of `count` equal parts along an axis."""
    parts = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return _row(jnp.moveaxis(parts, axis, 0), number)


def _all_gather(x: Any, eqn: Any) -> Any:
    stacked, axis = _group(x, axis_names(eqn.params["axis_name"]), eqn)[0], eqn.params["all_gather_dimension"]
    return _side_by_side(stacked, axis) if eqn.params["tiled"] else jnp.moveaxis(stacked, 0, axis)


def _psum_scatter(x: Any, eqn: Any) -> Any:
    (stacked, place), axis = _group(x, axis_names(eqn.params["axis_name"]), eqn), eqn.params["scatter_dimension"]
    own = _part(lax.reduce_sum(stacked, (0,)), axis, len(stacked), place)
    return own if eqn.params["tiled"] else own.squeeze(axis)


def _all_to_all(x: Any, eqn: Any) -> Any:
    """The primitive is always tiled. `lax.all_to_all` adds and removes an axis around it for the other form."""
    stacked, place = _group(x, axis_names(eqn.params["axis_name"]), eqn)
    return _side_by_side(_part(stacked, eqn.params["split_axis"] + 1, len(stacked), place), eqn.params["concat_axis"])


def _ppermute(x: Any, eqn: Any) -> Any:
    """A shard to which none sends gets zeros. JAX numbers the shards in the order of the mesh's axes."""
    of_the_mesh = eqn.invars[0].aval.sharding.mesh.axis_names
    names = axis_names(eqn.params["axis_name"])
    if len(names) > 1:
        names = tuple(sorted(names, key=of_the_mesh.index))
    stacked, sender_of = _of_every_shard(x, names), {receiver: sender for sender, receiver in eqn.params["perm"]}
    nobody = len(stacked)
    with_zeros = jnp.concatenate([stacked, jnp.zeros_like(stacked[:1])])
    return _row(with_zeros, _own_entry([sender_of.get(shard, nobody) for shard in range(len(stacked))], names))


# By primitive. `vmap` has rules of its own for these, but not for groups, several axes or a partial permutation.
COLLECTIVES: dict[str, Callable[[Any, Any], Any]] = {
    "psum": _reduction(lax.reduce_sum),
    "psum_invariant": _reduction(lax.reduce_sum),
    "unreduced_psum": _reduction(lax.reduce_sum),
    "pmax": _reduction(lax.reduce_max),
    "pmin": _reduction(lax.reduce_min),
    "all_gather": _all_gather,
    "all_gather_invariant": _all_gather,
    "all_gather_reduced": _all_gather,
    "reduce_scatter": _psum_scatter,
    "unreduced_reduce_scatter": _psum_scatter,
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
}


def shard_by_shard(step: Callable[[list[Any]], list[Any]], operands: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """A step that `vmap` has no rule for, such as a library's own primitive, called once for each shard."""
    stacked = [_of_every_shard(jnp.asarray(x), names) for x in operands]
    results = [step([x[shard] for x in stacked]) for shard in range(lax.axis_size(tuple(names)))]
    return [_row(jnp.stack(each), lax.axis_index(tuple(names))) for each in zip(*results, strict=True)]
