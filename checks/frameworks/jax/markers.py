"""The marker: a primitive that returns its operand, and says in a trace which port of a layer that array is at.

Its gradient passes a marker too. Further operands are integers that say when and where it is reached. As they are
data, they stay right under every transformation, also where JAX runs a loop backwards or computes a layer again.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from checks.frameworks.layers import WHOLE, Crossing, Side

OWN_PASS = 0  # the number of a backward pass that the function takes itself
_pass = contextvars.ContextVar("backward_pass", default=OWN_PASS)
_marker = Primitive("refops_marker")


@dataclasses.dataclass(frozen=True)
class Label:
    """What a marker says of its array."""

    crossing: Crossing
    is_a_tangent: bool = False  # it becomes the marker of a gradient when it is transposed
    is_differentiated: bool = False
    mesh: Any = None  # inside a `shard_map`. Then the last operand is the number of the shard's first device.

    @property
    def is_of_a_copy(self) -> bool:
        """Whether its second operand is a parameter of a module whose path is not yet known."""
        return self.crossing.port.side is Side.LEAF and self.crossing.port.visit != WHOLE

    @property
    def is_at_a_port(self) -> bool:
        return not (self.is_a_tangent or self.is_of_a_copy)


def marked(x: Any, crossing: Crossing, turns: Sequence[Any] = ()) -> Any:
    """`turns` has the number of the turn for each loop around it, outermost first."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return _marker.bind(x, *turns, label=Label(crossing))
    device: Any = 0
    for axis, name in enumerate(mesh.axis_names):
        if name in mesh.manual_axes:
            device += jax.lax.axis_index(name) * math.prod(mesh.axis_sizes[axis + 1 :])
    return _marker.bind(x, *turns, device, label=Label(crossing, mesh=mesh))


def label_of(eqn: Any) -> Label | None:
    """None for an equation that is no marker."""
    return eqn.params["label"] if eqn.primitive is _marker else None


@contextlib.contextmanager
def backward_pass(number: int) -> Iterator[None]:
    """The gradients that are traced meanwhile get this number."""
    outside = _pass.set(number)
    try:
        yield
    finally:
        _pass.reset(outside)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, label: Label) -> tuple[Any, Any]:
    if label.is_a_tangent:  # the function uses forward mode, whose tangents are at no port
        return _marker.bind(*primals, label=label), tangents[0]
    of_the_value = dataclasses.replace(label, is_differentiated=label.is_differentiated or _pass.get() != OWN_PASS)
    of_the_tangent = Label(label.crossing.in_pass(_pass.get()), is_a_tangent=True, mesh=label.mesh)
    tangent = _marker.bind(ad.instantiate_zeros(tangents[0]), *primals[1:], label=of_the_tangent)
    return _marker.bind(*primals, label=of_the_value), tangent


def _transpose(cotangent: Any, x: Any, *numbers: Any, label: Label) -> list[Any]:
    of_the_gradient = dataclasses.replace(label, is_a_tangent=False)
    return [_marker.bind(ad.instantiate_zeros(cotangent), *numbers, label=of_the_gradient), *[None] * len(numbers)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, label: Label) -> tuple[Any, int]:
    """The batch comes first, wherever `vmap` has left it, so that two models lay their arrays out alike."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    x, *numbers = (x if not axis else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True))
    if axes[0] is None:
        x = jnp.broadcast_to(x, (size, *x.shape))
    return _marker.bind(x, *numbers, label=label), 0


_marker.def_impl(lambda x, *numbers, label: x)
_marker.def_abstract_eval(lambda x, *numbers, label: x)
mlir.register_lowering(_marker, lambda context, x, *numbers, label: [x])
ad.primitive_jvps[_marker] = _jvp
ad.primitive_transposes[_marker] = _transpose
batching.primitive_batchers[_marker] = _batch
