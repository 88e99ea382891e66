"""Meshes: which ones a JAX function uses, how its arguments lie on them, and the same function on one device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from checks.core.call import Call
from checks.core.errors import UsageError, mentions
from checks.core.formats import is_floating
from checks.frameworks.jax.devices import in_mesh, mesh_in_force
from checks.frameworks.jax.record import JaxOp
from refops.toolkit import FlatJaxpr, Retracer, axis_names, is_key, manual_axes

_NOT_DIVIDED = ("divisible", "evenly divide")  # what `shard_map`, the collectives and `reshard` say of a size
_BEYOND_ROUNDING = 1 / 16  # of a result's norm: eight times the eps of bfloat16


def sharding_of(x: Any) -> NamedSharding | None:
    """How an array lies on a mesh. None for any other array, and for anything else."""
    is_on_a_mesh = isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding)
    return x.sharding if is_on_a_mesh and not x.sharding.mesh.empty else None


def before_transposing(x: Any, axes: Sequence[int] | None) -> NamedSharding | None:
    """The sharding for an array that is to lie like `x` once it is transposed by `axes`."""
    sharding = sharding_of(x)
    if sharding is None or not axes:
        return sharding
    entries = dict(zip(axes, sharding.spec, strict=False))
    return NamedSharding(sharding.mesh, PartitionSpec(*map(entries.get, range(x.ndim))))


def with_shardings(call: Call, examples: Sequence[Any]) -> Call:
    """The call with the mesh that is set now, and with the sharding of an example for each of its first arrays."""
    shardings = {leaf: sharding_of(x) for leaf, x in zip(call.arrays, examples, strict=False)}
    leaves = [
        dataclasses.replace(leaf, sharding=shardings[leaf]) if leaf in shardings else leaf for leaf in call.leaves
    ]
    return call.but(leaves=tuple(leaves), mesh=mesh_in_force())


def without_shardings(call: Call) -> Call:
    return call.but(leaves=tuple(dataclasses.replace(leaf, sharding=None) for leaf in call.leaves), mesh=None)


def meshes_of(call: Call) -> list[Any]:
    """The mesh that was set for a call, and those of its examples."""
    of_examples = [leaf.sharding.mesh for leaf in call.leaves if leaf.sharding is not None]
    return of_examples if call.mesh is None else [call.mesh, *of_examples]


def mesh_around(call: Call) -> Any:
    """The mesh to set for a call, or None. JAX can transform arrays with explicit axes only inside their mesh."""
    if call.mesh is not None:
        return call.mesh
    return next((mesh for mesh in meshes_of(call) if mesh.explicit_axes), None)


def meshes_among(named: Iterable[tuple[str, Any]]) -> list[Any]:
    """The meshes among these things, and those of the shardings and sharded arrays among them."""
    found = []
    for _, thing in named:
        if isinstance(thing, Mesh | AbstractMesh):
            found.append(thing)
        elif isinstance(thing, NamedSharding):
            found.append(thing.mesh)
        elif not isinstance(thing, jax.core.Tracer) and (sharding := sharding_of(thing)):
            found.append(sharding.mesh)
    return [mesh for mesh in found if not mesh.empty]


def mesh_sizes_of(arrays: Sequence[Any]) -> dict[str, int]:
    """The mesh axes that these arrays lie on."""
    return {
        name: size for sharding in filter(None, map(sharding_of, arrays)) for name, size in sharding.mesh.shape.items()
    }


def _parameters_in(jaxpr: Any) -> Iterator[tuple[str, Any]]:
    for eqn in jaxpr.eqns:
        for name, value in eqn.params.items():
            yield from ((name, one) for one in (value if isinstance(value, tuple) else [value]))
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _parameters_in(inner)


def meshes_in(closed: Any) -> list[Any]:
    """The meshes that the steps of a trace name, and those of the arrays that it closes over."""
    named = [*_parameters_in(closed.jaxpr), *(("", x) for x in closed.consts)]
    return list(dict.fromkeys(meshes_among(named)))


def _sharded(x: Any, sharding: NamedSharding) -> Any:
    """Explicit axes belong to an array's type, and the others are a constraint for the compiler."""
    mesh = sharding.mesh
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, _only_along(mesh.explicit_axes, sharding))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, _only_along(mesh.auto_axes, sharding))
    return x


def _only_along(axes: Sequence[str], sharding: NamedSharding) -> NamedSharding:
    entries = [tuple(name for name in axis_names(entry) if name in axes) or None for entry in sharding.spec]
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))


def as_given(call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    """The arrays of a call, traced or not, each sharded as its example was."""
    shardings = {i: leaf.sharding for i, leaf in enumerate(call.arrays) if leaf.sharding is not None}
    return [_sharded(x, shardings[i]) if i in shardings else x for i, x in enumerate(arrays)]


def sharded_like(x: Any, example: Any) -> Any:
    sharding = sharding_of(example)
    return x if sharding is None else _sharded(x, sharding)


def can_be_given(call: Call, arrays: Sequence[Any]) -> bool:
    """Whether each of these arrays divides into shards as its example does."""
    for leaf, x in zip(call.arrays, arrays, strict=True):
        if leaf.sharding is None:
            continue
        for size, entry in zip(x.shape, leaf.sharding.spec, strict=False):
            if size % math.prod(leaf.sharding.mesh.shape[name] for name in axis_names(entry)):
                return False
    return True


def is_about_dividing(error: Exception) -> bool:
    return mentions(error, _NOT_DIVIDED)


def gathered(y: Any) -> Any:
    """A result whose type names no mesh axis, so that a plain array can be its cotangent."""
    if not isinstance(y, jax.Array):
        return y
    sharding = jax.typeof(y).sharding
    if not sharding.mesh.explicit_axes or sharding.spec == PartitionSpec(*[None] * y.ndim):
        return y
    return jax.sharding.reshard(y, NamedSharding(sharding.mesh, PartitionSpec()))


def on_no_mesh(like: Any) -> Any:
    """The shape and dtype of a traced result."""
    return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type)


def _off_its_mesh(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return x
    if is_key(x):
        return jax.random.wrap_key_data(jnp.asarray(np.asarray(jax.random.key_data(x))), impl=jax.random.key_impl(x))
    return np.asarray(x) if sharding_of(x) else x


class _OnOneDevice(Retracer):
    def constant(self, value: Any, aval: Any) -> Any:
        return super().constant(_off_its_mesh(value), aval)


def _run_on_one_device(closed: Any, trees: Any, summed_axes: Sequence[str] = ()) -> list[Any]:
    with in_mesh(None):
        program = FlatJaxpr(closed, summed_axes=summed_axes)
        if any(step.primitive == "shard_map" for part in program.everything() for step in part.equations):
            raise UsageError("A shard_map in the function has a step that cannot be run on one device.")
        run = jax.jit(lambda *arrays: program.run(arrays, _OnOneDevice()))
        return run(*map(_off_its_mesh, jax.tree.leaves(trees)))


def on_one_device(function: Callable[..., Any], *trees: Any) -> Any:
    """The result of `function(*trees)`, with its steps run on the default device and no mesh.

    It is traced under the caller's settings and mesh. Take any derivative inside it: the steps have no rules left.
    """
    closed, like = jax.make_jaxpr(function, return_shape=True)(*trees)
    return jax.tree.unflatten(jax.tree.structure(like), _run_on_one_device(closed, trees))


def unsummed_axes(closed: Any, tree: Any = ()) -> dict[str, int]:
    """The mesh axes along which a `shard_map` of this trace takes unequal results for copies, on these arguments."""
    sizes = {name: size for mesh in meshes_in(closed) for name, size in mesh.shape.items() if size > 1}
    if not sizes:
        return {}
    try:
        plain = jax.device_get(_run_on_one_device(closed, tree))
    except UsageError:  # it cannot be taken apart, so there is no evidence
        return {}
    found = {}
    for name, size in sizes.items():
        summed = jax.device_get(_run_on_one_device(closed, tree, [name]))
        if any(_is_another(a, b) for a, b in zip(plain, summed, strict=True) if is_floating(a)):
            found[name] = size
    return found


def unequal_copies(arrays: Sequence[Any]) -> dict[str, int]:
    """The mesh axes along which one of these arrays should be replicated, and its devices hold different numbers."""
    found = {}
    for x in arrays:
        if (sharding := sharding_of(x)) is None:
            continue
        mesh, split = sharding.mesh, {name for entry in sharding.spec for name in axis_names(entry)}
        held = {shard.device: np.asarray(shard.data) for shard in x.addressable_shards}
        for axis, (name, size) in enumerate(mesh.shape.items()):
            first, *others = np.moveaxis(mesh.devices, axis, 0).reshape(size, -1)[:, 0]
            if name not in split and any(_is_another(held[first], held[other]) for other in others):
                found[name] = size
    return found


def _is_another(first: np.ndarray, second: np.ndarray) -> bool:
    """Two programs may round differently, so this asks for a gap that only further terms can make."""
    first, second = (np.nan_to_num(x.astype(complex), posinf=0, neginf=0) for x in (first, second))
    return bool(np.linalg.norm(first - second) > _BEYOND_ROUNDING * np.linalg.norm(first))


def _in_its_mesh(equation: JaxOp, maps: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The step inside these `shard_map`s. The first shard gets the operands, and its results count."""
    sizes = {name: size for eqn in maps for name, size in manual_axes(eqn).items()}
    check_vma = maps[-1].params["check_vma"]
    varying = [tuple(v.aval.mat.varying if check_vma else sizes) for v in equation.eqn.invars]
    counts = [math.prod(sizes[name] for name in names) for names in varying]
    # Among equal shards, a rule could send its gradients to the wrong ones unseen.
    exchanges = _has_parameter(equation, "axis_name")
    copies = [
        jnp.stack([jnp.roll(x, shard) if exchanges else x for shard in range(count)])
        for x, count in zip(operands, counts, strict=True)
    ]
    mesh = maps[-1].params["mesh"].abstract_mesh
    mesh = mesh.update_axis_types(dict.fromkeys(sizes, AxisType.Auto))
    mapped = jax.shard_map(
        lambda *blocks: [y[None] for y in equation.bind([x[0] for x in blocks])],
        mesh=mesh,
        axis_names=set(sizes),
        in_specs=tuple(PartitionSpec(names or None) for names in varying),
        out_specs=PartitionSpec(tuple(sizes)),
        check_vma=check_vma,
    )
    return [y[0] for y in mapped(*copies)]


def _has_parameter(equation: JaxOp, name: str) -> bool:
    inner = core.jaxprs_in_params(equation.eqn.params)
    return any(own == name for jaxpr in inner for own, _ in _parameters_in(jaxpr))


def by_itself(equation: JaxOp) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Binds a step that has a rule. One from a `shard_map` is differentiated inside that mesh."""
    maps = [eqn for eqn in equation.callers if eqn.primitive.name == "shard_map"]
    if not maps:
        return equation.bind

    def sharded(operands: Sequence[Any]) -> list[Any]:
        with in_mesh(None):
            return _in_its_mesh(equation, maps, operands)

    def gradients(operands: Sequence[Any], cotangents: Any) -> Any:
        return jax.vjp(sharded, operands)[1](cotangents)

    function = jax.custom_vjp(functools.partial(on_one_device, sharded))
    function.defvjp(lambda operands: (function(operands), operands), functools.partial(on_one_device, gradients))
    return function
