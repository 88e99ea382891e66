"""Which parameter of the reference each of the candidate's stands for, and how it is laid out there."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.frameworks.bound import Stored
from checks.frameworks.layers import WHOLE, Port, Side, is_within, joined
from checks.frameworks.matching import paired
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import Run
from refops.toolkit import widen

_SAME_WEIGHTS = 0.05  # of their norm: more than rounding to a half type or float8 makes, and less than chance does
# In the name of a parameter from which a weight is computed. It may equal the weight, and has another gradient.
_REPARAMETRISED = ("parametrizations.", "weight_v", "weight_orig")
_LOOKED_AT = 4096  # elements of a parameter


class Rearrangement(NamedTuple):
    """From the candidate's array to the reference's: it is given a shape, transposed, and given the last shape."""

    unfolded: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, x: Any, numbers: Numbers) -> Any:
        if self.axes != tuple(sorted(self.axes)):
            x = numbers.xp.moveaxis(x.reshape(self.unfolded), self.axes, tuple(sorted(self.axes)))
        return x.reshape(self.shape)


class Part(NamedTuple):
    """What a leaf of the reference has from one of the candidate's. That is all of both, unless one is a stack."""

    name: str  # of the candidate's
    layout: Rearrangement
    taken: Any = ...  # an index into the candidate's
    place: Any = ...  # and one into the reference's

    @property
    def port(self) -> Port:
        return Port(WHOLE, Side.LEAF, self.name)

    @property
    def is_of_a_stack(self) -> bool:
        return self.taken is not ... or self.place is not ...

    def __str__(self) -> str:
        if self.taken is ...:
            return self.name
        *others, own = self.taken
        return f"{self.name}[{':, ' * len(others)}{own.start}:{own.stop}]"


def _layouts(own: tuple[int, ...], other: tuple[int, ...]) -> Iterator[Rearrangement]:
    """As it is; as a transposed matrix; and as a filter with its channels at the other end."""
    rank = len(own)
    if math.prod(own) != math.prod(other):
        return
    yield Rearrangement(own, tuple(range(rank)), other)
    for split in range(1, rank):
        yield Rearrangement((math.prod(own[:split]), math.prod(own[split:])), (1, 0), other)
    if rank > 2:
        yield Rearrangement(own, (rank - 1, rank - 2, *range(rank - 2)), other)
        yield Rearrangement(own, (*range(2, rank), 1, 0), other)


class Weights(NamedTuple):
    """Looks at the values of both sides' parameters."""

    candidate: Numbers
    reference: Numbers

    def are_alike(self, ours: Sequence[Stored], theirs: Sequence[Stored]) -> bool:
        """Of two layers. The sum of their weights is the same in any layout."""
        sums, squares = [], []
        for numbers, leaves in ((self.candidate, ours), (self.reference, theirs)):
            wide = [numbers.wide(numbers.adopt(leaf.value, leaf.value)) for leaf in leaves if leaf.is_parameter]
            sums.append(sum(complex(x.sum()) for x in wide))
            squares.append(sum(float((abs(x) ** 2).sum()) for x in wide))
        return abs(sums[0] - sums[1]) <= _SAME_WEIGHTS * math.sqrt(max(squares))

    def layout(self, own: Stored, other: Stored) -> Rearrangement | None:
        """The one in which their values are the same."""
        due = _some(other.value, self.reference)
        for layout in _layouts(tuple(own.value.shape), tuple(other.value.shape)):
            found = _some(layout.of(self.candidate.adopt(own.value, own.value), self.candidate), self.candidate)
            if np.linalg.norm(found - due) <= _SAME_WEIGHTS * np.linalg.norm(due):
                return layout
        return None


def _some(x: Any, numbers: Numbers) -> np.ndarray:
    flat = numbers.adopt(x, x).reshape(-1)
    return np.nan_to_num(widen(numbers.on_the_host(flat[:: len(flat) // _LOOKED_AT | 1])), posinf=0, neginf=0)


def pairs_of(
    candidate: Run, reference: Run, rename: Callable[[str], str], paths: Mapping[str, str], weights: Weights
) -> list[tuple[Stored, Stored, Rearrangement]]:
    """By name, then by name within aligned layers (`paths`), and then by value within those."""
    layouts: dict[Stored, Rearrangement] = {}

    def by_name(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
        name, shape = rename(own.name), tuple(own.value.shape)
        is_numbered = any(map(str.isdigit, own.name.split(".")))
        is_moved = is_numbered and paths.get(own.module, "") != name.rpartition(".")[0]
        for other in free:
            if (other.name, tuple(other.value.shape)) == (name, shape) and (not is_moved or weights.layout(own, other)):
                layouts[own] = Rearrangement(shape, tuple(range(len(shape))), shape)
                yield other

    def with_its_values(own: Stored, others: Iterable[Stored]) -> Iterator[Stored]:
        for other in others:
            if _is_reparametrised(own) == _is_reparametrised(other) and (layout := weights.layout(own, other)):
                layouts[own] = layout
                yield other

    def layer_of(own: Stored) -> str:
        return max((path for path in paths if is_within(own.name, path)), key=len)

    def by_name_in_its_layer(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
        due = joined(paths[layer_of(own)], own.usual_name.removeprefix(layer_of(own)).lstrip("."))
        return with_its_values(own, (other for other in free if other.usual_name == due))

    def by_value_in_its_layer(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
        path = paths[layer_of(own)]
        near = [other for other in free if is_within(other.name, path)]
        return with_its_values(own, near if near and _is_telling(own, weights) else ())

    partners = paired(candidate.leaves, reference.leaves, [by_name, by_name_in_its_layer, by_value_in_its_layer])
    return [(own, other, layouts[own]) for own, other in partners.items()]


def _is_reparametrised(leaf: Stored) -> bool:
    return any(word in leaf.name for word in _REPARAMETRISED)


def _is_telling(leaf: Stored, weights: Weights) -> bool:
    """Many parameters start as all zeros or all ones."""
    return not leaf.is_parameter or len(np.unique(_some(leaf.value, weights.candidate))) > 1


def cause_in(ours: Sequence[Stored], theirs: Sequence[Stored], weights: Weights) -> str:
    """What sets the parameters of two layers apart, if they have the same names."""
    others = {leaf.last_name: leaf for leaf in theirs}
    for own in ours:
        other = others.get(own.last_name)
        if other and own.name.rpartition(".")[2] == other.name.rpartition(".")[2]:
            layout = weights.layout(own, other)
            if tuple(own.value.shape) == tuple(other.value.shape) and layout and layout.axes == (1, 0):
                return f"{own.name} is the transpose of the reference's"
            if layout is None:
                return f"{own.name} holds other numbers than the reference's"
    return ""
