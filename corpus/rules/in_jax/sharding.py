"""Faults that make a function over a mesh of the CPU devices differ from the same function on one device.

The mesh needs 2 or 4 devices, which XLA_FLAGS=--xla_force_host_platform_device_count=4 provides.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from corpus.rules.in_jax._parts import custom, run, same, with_gradient
from corpus.rules.rule import numbers, planter

planted = planter("sharding", "jax")
WHOLE, ROWS, COLUMNS = P(), P("d"), P(None, "d")


def _mesh():
    return Mesh(np.array(jax.devices("cpu")), ("d",))


def _over_the_mesh(body, ins, outs, check_vma=False):
    mapped = lambda: jax.shard_map(body, mesh=_mesh(), in_specs=ins, out_specs=outs, check_vma=check_vma)
    return lambda *args: mapped()(*args)


def _placed(*layouts):
    """Examples from pairs of a shape and a partition. They lie on the CPU's mesh whichever device is asked for."""
    return lambda device: tuple(
        jax.device_put(numbers(shape, i), NamedSharding(_mesh(), spec)) for i, (shape, spec) in enumerate(layouts)
    )


def _on_one_device(plain):
    """The proof that the function has the result and the gradients that `plain` has without a mesh."""

    def proof(function, args):
        return same(run(with_gradient(function), *args), run(with_gradient(plain), *map(np.asarray, args)))

    return proof


@planted(
    "The backward of a data-parallel product declares each device's share of the weight's gradient replicated.",
    _placed(((8, 3), ROWS), ((3, 5), WHOLE)),
    _on_one_device(jnp.matmul),
)
def weight_gradient_not_summed(fault):
    def backward(g, x, w):
        return g @ w.T, x.T @ g if fault else jax.lax.psum(x.T @ g, "d")

    forward = _over_the_mesh(jnp.matmul, (ROWS, WHOLE), ROWS)
    return custom(forward, _over_the_mesh(backward, (ROWS, ROWS, WHOLE), (ROWS, WHOLE)))


@planted(
    "The backward sums the replicated input's gradient over the devices, and shard_map sums it again.",
    _placed(((3, 5), WHOLE), ((5, 8), COLUMNS)),
    _on_one_device(jnp.matmul),
)
def input_gradient_summed_twice(fault):
    enter = custom(lambda x: x, lambda g, x: (jax.lax.psum(g, "d") if fault else g,))
    return _over_the_mesh(lambda x, w: enter(x) @ w, (WHOLE, COLUMNS), COLUMNS)


@planted(
    "An all-reduce has the identity as its backward, though with check_vma=False each device gets a share of g.",
    _placed(((3, 8), COLUMNS), ((8, 5), ROWS)),
    _on_one_device(jnp.matmul),
)
def all_reduce_backward_is_identity(fault):
    leave = custom(lambda x: jax.lax.psum(x, "d"), lambda g, x: (g if fault else jax.lax.psum(g, "d"),))
    return _over_the_mesh(lambda x, w: leave(x @ w), (COLUMNS, ROWS), WHOLE)


@planted(
    "The backward of a halo exchange sends the cotangent the same way as the forward sent the row.",
    _placed(((8, 3), ROWS)),
    _on_one_device(lambda x: x * jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]])),
)
def halo_sent_the_same_way(fault):
    def send(x, onward):
        pairs = [(i, i + 1) if onward else (i + 1, i) for i in range(jax.lax.axis_size("d") - 1)]
        return jax.lax.ppermute(x, "d", pairs)

    halo = custom(lambda x: send(x, True), lambda g, x: (send(g, fault),))
    return _over_the_mesh(lambda x: x * jnp.concatenate([halo(x[-1:]), x[:-1]]), (ROWS,), ROWS, check_vma=True)


@planted(
    "The backward of gathering a sharded weight takes the device's own slice instead of reducing and scattering.",
    _placed(((8, 4), ROWS), ((4, 5), ROWS)),
    _on_one_device(jnp.matmul),
)
def gather_backward_slices(fault):
    def backward(g, w):
        if fault:
            return (jax.lax.dynamic_slice_in_dim(g, jax.lax.axis_index("d") * len(w), len(w)),)
        return (jax.lax.psum_scatter(g, "d", tiled=True),)

    gather = custom(lambda w: jax.lax.all_gather(w, "d", tiled=True), backward)
    return _over_the_mesh(lambda x, w: x @ gather(w), (ROWS, ROWS), ROWS, check_vma=True)


@planted(
    "A loss returns the device's own mean as if it were replicated, which check_vma=False lets through.",
    _placed(((8, 3), ROWS)),
    _on_one_device(lambda x: jnp.mean(x * x)),
)
def local_mean_declared_replicated(fault):
    return _over_the_mesh(lambda x: jnp.mean(x * x) if fault else jax.lax.pmean(jnp.mean(x * x), "d"), (ROWS,), WHOLE)


@planted(
    "The custom partitioning of a softmax keeps the input's sharding even along the axis that it normalizes.",
    _placed(((3, 8), COLUMNS)),
    _on_one_device(jax.nn.softmax),
)
def normalized_axis_partitioned(fault):
    softmax = custom_partitioning(lambda x: jax.nn.softmax(x))

    def partition(mesh, args, result):
        sharding = args[0].sharding if fault else NamedSharding(mesh, WHOLE)
        return mesh, jax.nn.softmax, sharding, (sharding,)

    def backward(g, x):
        y = jax.nn.softmax(x)
        return (y * (g - jnp.sum(g * y, -1, keepdims=True)),)

    softmax.def_partition(partition, sharding_rule="... i -> ... i")
    return jax.jit(custom(lambda x: softmax(x), backward))
