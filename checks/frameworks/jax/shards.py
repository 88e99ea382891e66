"""A `shard_map` as a program for one device, in which the shards are a batch. So its steps can be seen."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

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
