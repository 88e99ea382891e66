"""Parameters that one side keeps in a single array, as a fused projection does those of queries, keys and values."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from checks.frameworks.bound import Stored
from checks.frameworks.layers import is_within
from checks.models.parameters import Part, Rearrangement, Weights

Match = Callable[[Stored, Stored], Rearrangement | None]  # of a slice of a stack, and a parameter of the other side


class _Piece(NamedTuple):
    leaf: Stored
    where: tuple[slice, ...]  # in the stack
    layout: Rearrangement


def _pieces_at(stack: Stored, axis: int, start: int, leaves: Sequence[Stored], match: Match) -> Iterator[_Piece]:
    """Those that hold the numbers with which the stack goes on at `start`."""
    length, size = stack.value.shape[axis], math.prod(stack.value.shape)
    for leaf in leaves:
        count, rest = divmod(math.prod(leaf.value.shape) * length, size)
        if rest or not 0 < count < length or start + count > length:
            continue
        index: Any = (*[slice(None)] * axis, slice(start, start + count))
        if layout := match(dataclasses.replace(stack, value=stack.value[index]), leaf):
            yield _Piece(leaf, index, layout)


def _pieces_along(
    stack: Stored, axis: int, leaves: Sequence[Stored], match: Match, modules: Sequence[str]
) -> list[_Piece]:
    """Nothing, unless they fill it in one way only. Equal ones, such as new biases, go by the order of `modules`."""
    pieces: list[_Piece] = []
    start = 0
    while start < stack.value.shape[axis]:
        free = [leaf for leaf in leaves if not any(leaf is piece.leaf for piece in pieces)]
        found = list(_pieces_at(stack, axis, start, free, match))
        if len(found) > 1:
            found = [piece for piece in found if piece.leaf.module in modules[len(pieces) :][:1]]
        if len(found) != 1:
            return []
        pieces += found
        start = found[0].where[axis].stop
    return pieces


def _taken_apart(
    stacks: Sequence[Stored], leaves: Sequence[Stored], match: Match
) -> Iterator[tuple[Stored, list[_Piece]]]:
    """Along their first or last axis. Weights come before biases, whose order they tell."""
    orders: dict[str, list[str]] = {}
    for stack in sorted(stacks, key=lambda stack: -stack.value.ndim):
        for axis in sorted({0, stack.value.ndim - 1}):
            if pieces := _pieces_along(stack, axis, leaves, match, orders.get(stack.module, [])):
                orders[stack.module] = [piece.leaf.module for piece in pieces]
                leaves = [leaf for leaf in leaves if not any(leaf is piece.leaf for piece in pieces)]
                yield stack, pieces
                break


def _by_layer(leaves: Sequence[Stored], paths: Sequence[str]) -> dict[str, list[Stored]]:
    """The parameters among them that can be stacked, under the innermost of the paths that each is in."""
    found: dict[str, list[Stored]] = {path: [] for path in paths}
    for leaf in leaves:
        if leaf.is_parameter and leaf.value.ndim and math.prod(leaf.value.shape):
            found[max((path for path in paths if is_within(leaf.name, path)), key=len)].append(leaf)
    return found


def stacked(
    ours: Sequence[Stored], theirs: Sequence[Stored], paths: Mapping[str, str], weights: Weights
) -> dict[str, list[Part]]:
    """Those of `theirs` that are made of `ours`, by name, within layers that are aligned as `paths` says."""
    others, found = _by_layer(theirs, list(paths.values())), {}
    for path, own in _by_layer([leaf for leaf in ours if leaf.is_trained], list(paths)).items():
        for stack, pieces in _taken_apart(own, others[paths[path]], weights.layout):
            for leaf, index, layout in pieces:
                found[leaf.name] = [Part(stack.name, layout, taken=index)]
        for stack, pieces in _taken_apart(others[paths[path]], own, lambda part, leaf: weights.layout(leaf, part)):
            found[stack.name] = [Part(leaf.name, layout, place=index) for leaf, index, layout in pieces]
    return found
