"""A `shard_map` as a program for one device, in which the shards are a batch. So its steps can be seen."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.sharding import PartitionSpec

from checks.frameworks.jax.record import JaxOp
from refops.toolkit import FlatJaxpr, JaxprWalker


class _InABatch(JaxprWalker[Any]):
    """Binds each step at its own source line. Under `vmap`, nothing keeps track of what varies between shards."""

    def constant(self, value: Any, aval: Any) -> Any:
        return value

    def primitive(self, equation: JaxOp, inputs: list[Any]) -> Sequence[Any]:
        with source_info_util.user_context(equation.eqn.source_info.traceback):
            if equation.primitive == "psum_invariant":
                return jax.lax.psum(inputs, equation.eqn.params["axes"])
            return equation.bind(inputs)

    def integer(self, value: Any) -> int:
        return int(value)

    def item(self, value: Any, index: int) -> Any:
        return value[index]

    def stack(self, items: Sequence[Any]) -> Any:
        return jnp.stack(items)


def _labels(spec: Any, rank: int) -> list[Any]:
    """For an array with each axis unfolded: the mesh's axes that it is split along, and then its own number."""
    labels: list[Any] = []
    for axis, names in enumerate([*spec, *[None] * (rank - len(spec))]):
        labels += [*((names,) if isinstance(names, str) else names or ()), axis]
    return labels


def _split(x: Any, spec: Any, block: tuple[int, ...], mesh: dict[str, int]) -> Any:
    """With a leading axis for each of the mesh's."""
    labels = _labels(spec, x.ndim)
    labels = [name for name in mesh if name not in labels] + labels
    sizes = [block[one] if isinstance(one, int) else mesh[one] for one in labels]
    unfolded = x.reshape(sizes[len(labels) - len(_labels(spec, x.ndim)) :])
    return jnp.broadcast_to(unfolded, sizes).transpose([labels.index(one) for one in (*mesh, *range(x.ndim))])


def _joined(shards: Any, spec: Any, shape: tuple[int, ...], mesh: dict[str, int]) -> Any:
    labels, own = _labels(spec, len(shape)), [*mesh, *range(len(shape))]
    copies = [name for name in mesh if name not in labels]
    ordered = shards.transpose([own.index(one) for one in (*copies, *labels)])
    return ordered.reshape(math.prod(mesh[name] for name in copies), *shape)[0]


def without_shards(equation: JaxOp, rules: bool = False) -> FlatJaxpr | None:
    """None if it has a step that a batch cannot take. Then it stays one step. `rules` is FlatJaxpr's."""
    eqn, params = equation.eqn, equation.eqn.params
    mesh, inner = dict(params["mesh"].shape), params["jaxpr"]

    def whole(*arrays: Any) -> list[Any]:
        def body(*blocks: Any) -> list[Any]:
            return FlatJaxpr(inner, rules=rules, equation=JaxOp).run(blocks, _InABatch())

        batched: Any = body
        for name in reversed(mesh):
            batched = jax.vmap(batched, axis_name=name, axis_size=mesh[name])
        given = zip(arrays, params["in_specs"], inner.invars, strict=True)
        found = batched(*(_split(x, spec, block.aval.shape, mesh) for x, spec, block in given))
        results = zip(found, params["out_specs"], eqn.outvars, strict=True)
        return [_joined(y, spec, like.aval.shape, mesh) for y, spec, like in results]

    try:
        closed = jax.make_jaxpr(whole)(*(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars))
    except Exception:
        return None
    program = FlatJaxpr(closed, rules=rules, equation=JaxOp, callers=(*equation.callers, eqn))
    for step in program.equations:
        step.backward = equation.backward
    return program


class _WithoutShards(_InABatch):
    def primitive(self, equation: JaxOp, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive == "shard_map" and (flat := without_shards(equation)):
            return flat.run(inputs, self)
        return equation.bind(inputs)


def _on_one_device(function: Callable[..., Any], *trees: Any) -> Any:
    closed, like = jax.make_jaxpr(function, return_shape=True)(*trees)
    results = FlatJaxpr(closed, equation=JaxOp).run(jax.tree.leaves(trees), _WithoutShards())
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _in_its_mesh(equation: JaxOp, mesh: Any, operands: Sequence[Any]) -> list[Any]:
    """Every shard gets the same operands, and the first one's results count."""
    varying = [tuple(v.aval.mat.varying) for v in equation.eqn.invars]
    shards = [math.prod(mesh.shape[name] for name in names) for names in varying]
    copies = [jnp.broadcast_to(x, (count, *x.shape)) for x, count in zip(operands, shards, strict=True)]
    mapped = jax.shard_map(
        lambda *blocks: [y[None] for y in equation.bind([x[0] for x in blocks])],
        mesh=mesh,
        in_specs=tuple(PartitionSpec(names or None) for names in varying),
        out_specs=PartitionSpec(mesh.axis_names),
    )
    return [y[0] for y in mapped(*copies)]


def by_itself(equation: JaxOp) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Binds a step that has a rule. One whose types name the axes of a mesh is differentiated inside that mesh."""
    maps = [eqn for eqn in equation.callers if eqn.primitive.name == "shard_map" and eqn.params["check_vma"]]
    if not maps:
        return equation.bind
    sharded = functools.partial(_in_its_mesh, equation, maps[-1].params["mesh"].abstract_mesh)

    def gradients(operands: Sequence[Any], cotangents: Any) -> Any:
        return jax.vjp(sharded, operands)[1](cotangents)

    function = jax.custom_vjp(functools.partial(_on_one_device, sharded))
    function.defvjp(lambda operands: (function(operands), operands), functools.partial(_on_one_device, gradients))
    return function
