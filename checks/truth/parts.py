"""The number of parts that offsets or group sizes divide a dimension into, as a dimension that varies too."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from checks.core.spec import Cost, Meaning, Shapes, Spec
from checks.truth.allowed_sizes import Fit
from checks.truth.dimensions import Axis
from checks.truth.integers import Integers

_MOST_PARTS = 17  # unless the example has more. A reference loops over them.


@dataclasses.dataclass(frozen=True)
class Count:
    """`axes` are those of the offsets or group sizes, and then those that have a row for each part."""

    axes: Sequence[Axis] = ()
    may_vary: bool = False

    def varied_in(self, spec: Spec) -> Spec:
        """In which no divided dimension is shorter than the number of its parts, too."""
        fit = functools.partial(_fitted, spec, self._names(spec)[1:] if self.may_vary else [], spec.fit)
        if not self.may_vary:
            return dataclasses.replace(spec, fit=fit)
        name, fewest = self._names(spec)[0], 1 + _beyond_the_parts(spec.meanings[self.axes[0][0]])
        allowed = {**spec.allowed, name: range(fewest, max(spec.sizes[name], _MOST_PARTS) + 1)}
        return dataclasses.replace(
            spec, fit=fit, allowed=allowed, others=(*spec.others, name), modest=(*spec.modest, name)
        )

    def _names(self, spec: Spec) -> list[str]:
        return [spec.arg_list[i].dims.split()[axis] for i, axis in self.axes]


def _beyond_the_parts(meaning: Meaning) -> int:
    """There is one offset more than there are parts."""
    return int(meaning is Meaning.OFFSETS)


def _fitted(spec: Spec, followers: Sequence[str], fit: Fit | None, sizes: dict[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, divided in spec.partitions.items():
        parts = sizes[spec.arg_list[position].dims] - _beyond_the_parts(spec.meanings[position])
        found |= dict.fromkeys(followers, parts) | {divided: max(sizes[divided], parts)}
    return found | fit(sizes | found) if fit else found


def count_of(
    shapes: Shapes, stored: Collection[int], integers: Integers, cost: Callable[[Shapes], Cost | None]
) -> Count:
    """It varies if only one argument divides, no other integers describe the parts, and the reference agrees."""
    own = [(i, 0) for i in integers.partitions]
    counts = {shapes[i][0] - _beyond_the_parts(integers.meanings[i]) for i in integers.partitions}
    others = [i for i, shape in enumerate(shapes) if shape and shape[0] in counts and i not in integers.partitions]
    axes = [*own, *((i, 0) for i in others if set(shapes[i]).isdisjoint(integers.partitions.values()))]
    if len(own) != 1 or any(i in stored or i in integers.arguments for i, _ in axes[1:]):
        return Count(axes)
    grown = tuple(tuple(n + ((i, axis) in axes) for axis, n in enumerate(shape)) for i, shape in enumerate(shapes))
    return Count(axes, may_vary=cost(grown) is not None)


def even_parts(
    otherwise: Callable[[int, Shapes], Any], examples: Sequence[Any], integers: Integers, position: int, shapes: Shapes
) -> Any:
    """A stand-in for an argument that a reference reads while shapes are tried. Offsets end with their dimension."""
    if position not in integers.partitions:
        return otherwise(position, shapes)
    axes = [
        (i, axis)
        for i, x in enumerate(examples)
        for axis, n in enumerate(x.shape)
        if n == integers.partitions[position]
    ]
    total, beyond = shapes[axes[0][0]][axes[0][1]], _beyond_the_parts(integers.meanings[position])
    offsets = np.linspace(0, total, shapes[position][0] + 1 - beyond).astype(int)
    return offsets if beyond else np.diff(offsets)
