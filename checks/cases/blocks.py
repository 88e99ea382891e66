"""A large array is a small block that is repeated, so that a device can make it. The periods are primes: an index that
wraps, or a tile in the wrong place, lands on other numbers.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.spec import Shapes, Spec

LARGEST_BLOCK = 2**20  # elements, which the host draws in a twentieth of a second
_DIRECTION_SHARE = 4  # a cotangent has no rows of its own to keep whole, so its block can be this much smaller
_PERIODS = (1021, 251, 61, 13, 7, 3)
_OTHER_PERIODS = (1019, 241, 59, 11, 5, 2)  # of cotangents and tangents, so that rows pair up in many ways


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Repeated:
    block: np.ndarray
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.block.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def repeated(block: Any, shape: tuple[int, ...]) -> Any:
    return block if block.shape == shape else Repeated(block, shape)


def repeat(xp: Any, block: Any, shape: tuple[int, ...]) -> Any:
    whole = xp.tile(block, [math.ceil(n / m) for n, m in zip(shape, block.shape, strict=True)])
    return whole[tuple(map(slice, shape))]


def _cut(
    shapes: Shapes,
    names: Sequence[Sequence[Hashable]],
    last: Collection[Hashable],
    periods: Sequence[int],
    most: int,
    whole: Collection[Hashable] = (),
) -> Shapes:
    """Axes of one name get one period. Those named in `last` are cut only if the others do not suffice."""
    sizes = {name: n for own, shape in zip(names, shapes, strict=True) for name, n in zip(own, shape, strict=True)}
    while True:
        largest = max(names, key=lambda own: math.prod(sizes[name] for name in own))
        free = [name for name in largest if name not in whole and sizes[name] > 1]
        if math.prod(sizes[name] for name in largest) <= most or not free:
            return tuple(tuple(sizes[name] for name in own) for own in names)
        longer = [name for name in free if sizes[name] > periods[-1]] or free
        name = max(longer, key=lambda name: (name not in last, sizes[name]))
        sizes[name] = next((period for period in periods if period < sizes[name]), 1)


def argument_blocks(spec: Spec, shapes: Shapes) -> Shapes:
    """Rows stay whole where they can, since recipes give each its own form."""
    if spec.sizes_of(shapes) is None and spec.whole:
        return shapes
    if spec.sizes_of(shapes) is None:
        return _cut(shapes, shapes, shapes[0][-1:], _PERIODS, LARGEST_BLOCK)
    dims = [arg.dims.split() for arg in spec.arg_list]
    whole = {*spec.partitions.values(), *spec.whole}  # repeating these would break a structure
    for i, domain in spec.domains.items():
        if domain.structure:
            whole.update(dims[i][-2 if domain.structure.is_of_a_matrix else -1 :])
    return _cut(shapes, dims, spec.along, _PERIODS, LARGEST_BLOCK, whole)


def direction_block(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) <= LARGEST_BLOCK:
        return shape
    return _cut((shape,), [range(len(shape))], (), _OTHER_PERIODS, LARGEST_BLOCK // _DIRECTION_SHARE)[0]
