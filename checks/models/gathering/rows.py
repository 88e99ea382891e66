"""An array as a table with a row for each token, and the reference's array as it is made of the candidate's rows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.frameworks.numbers import Numbers
from checks.models.gathering.sequences import NONE


class Form(NamedTuple):
    """Where an array has the tokens of a grid."""

    axes: tuple[int, ...]
    features: tuple[int, ...]  # the sizes of its other axes, without those of 1
    copies: int = 1  # the rows of the batch that share it, as they share a table of positions

    def table_of(self, x: Any, numbers: Numbers) -> Any:
        first = tuple(range(len(self.axes)))
        return numbers.xp.moveaxis(x, self.axes, first).reshape(-1, math.prod(self.features))

    def index_of(self, rows: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        """What takes these rows of its table from an array, with the tokens along the first axis."""
        places = np.unravel_index(rows, [shape[axis] for axis in self.axes])
        between = [axis for axis in range(max(self.axes)) if axis not in self.axes]
        tokens, *features = np.ix_(np.arange(len(rows)), *(np.arange(shape[axis]) for axis in between))
        index = dict(zip([*self.axes, *between], [*(place[tokens] for place in places), *features], strict=True))
        return tuple(index[axis] for axis in sorted(index))

    def array_of(self, table: Any, shape: Sequence[int], numbers: Numbers) -> Any:
        order = [*self.axes, *(axis for axis in range(len(shape)) if axis not in self.axes)]
        first = tuple(range(len(self.axes)))
        return numbers.xp.moveaxis(table.reshape([shape[axis] for axis in order]), first, self.axes)


def forms_of(shape: Sequence[int], grid: Sequence[int]) -> Iterator[Form]:
    """The tokens may lie along any axes, or be flattened into one."""
    sizes = [n for n in grid if n != 1]
    ways = [(sizes, 1)]
    if len(sizes) == 2:
        ways.append(([math.prod(sizes)], 1))
    if len(grid) == 2 and grid[0] > 1 and tuple(shape[:1]) == (1,):
        ways.append((sizes[1:], grid[0]))
    for due, copies in ways:
        for axes in itertools.permutations(range(len(shape)), len(due)):
            if [shape[axis] for axis in axes] == due:
                yield Form(axes, tuple(n for axis, n in enumerate(shape) if axis not in axes and n != 1), copies)


def forms_like(form: Form, shapes: Sequence[Sequence[int]], grids: Sequence[Sequence[int]]) -> list[Form] | None:
    """One for each of the candidate's calls. None unless all have the features of the reference's `form`."""
    found = []
    for shape, grid in zip(shapes, grids, strict=True):
        fitting = [own for own in forms_of(shape, grid) if own.features == form.features]
        if not fitting:
            return None
        found.append(min(fitting, key=lambda own: (own.axes != form.axes, not set(own.axes) <= set(form.axes))))
    return found


def _source_of(form: Form, source: np.ndarray) -> np.ndarray:
    """For each row of the reference's table. Where the batch shares it, any real token will do."""
    return source.reshape(form.copies, -1).max(0)


def rows_for(
    pieces: Iterable[tuple[Any, Form]], sources: np.ndarray, form: Form, otherwise: Any, numbers: Numbers
) -> tuple[Any, np.ndarray] | None:
    """The reference's array in one call, made of the candidate's `pieces`, and the source of each of its rows.

    A row that has no source is taken from `otherwise`. None if only the reference's batch can share a table.
    """
    xp, tables = numbers.xp, [own.table_of(x, numbers) for x, own in pieces for _ in range(own.copies)]
    table = xp.concatenate(tables) if len(tables) > 1 else tables[0]
    each, source = sources.ravel(), _source_of(form, sources)
    if form.copies > 1:
        is_real = each != NONE
        if not numbers.are_equal(table[each[is_real]], table[np.tile(source, form.copies)[is_real]]):
            return None
    rows = table[source]
    if (source == NONE).any():
        own = numbers.cast(form.table_of(otherwise, numbers), numbers.dtype_of(rows))
        rows = xp.where(numbers.adopt((source == NONE)[:, None], rows), own, rows)
    return form.array_of(rows, otherwise.shape, numbers), source
