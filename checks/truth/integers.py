"""What the integer and boolean examples mean, and what that forbids the dimensions.

A meaning is read off an example's values, and off what the reference does with them.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.domains import Domain, Structure
from checks.core.formats import is_floating
from checks.core.spec import Meaning
from checks.program.step import Tag
from checks.program.survey import Survey

_LARGEST_AXIS_NUMBER = 4  # a plain integer up to this is more likely an axis, or a count of groups, than a size
_MOST_CHOICES, _ROWS_FOR_A_CHOICE = 8, 4  # with more in a row, or fewer rows, it is more likely a short sequence


@dataclasses.dataclass
class Integers:
    """Arguments are given by their positions, and dimensions by their sizes in the examples."""

    arguments: Collection[int] = ()
    meanings: dict[int, Meaning] = dataclasses.field(default_factory=dict)
    kept: set[int] = dataclasses.field(default_factory=set)
    growing: set[int] = dataclasses.field(default_factory=set)  # may not shrink
    pointers: dict[int, set[int]] = dataclasses.field(default_factory=dict)  # what each argument may index or measure
    partitions: dict[int, int] = dataclasses.field(default_factory=dict)  # what offsets or group sizes divide
    floats: set[int] = dataclasses.field(default_factory=set)  # floating arguments that hold indices


def integers_of(
    examples: Sequence[Any],
    domains: Mapping[int, Domain],
    stored: Collection[int],
    plain: Sequence[Any],
    survey: Survey,
    writes: bool,
) -> Integers:
    """`plain` are the call's Python values. One that is a size, such as `num_channels`, holds that size.

    If the reference `writes` to an argument, distinct integers may be the places that it writes.
    """
    reader = _Reader(examples, domains, stored, plain, survey, writes)
    for position in reader.arrays:
        reader.read(position)
    for position, length in survey.indices:
        if is_floating(examples[position]) and position not in stored and _has_whole_numbers(examples[position]):
            reader.found.floats.add(position)
            reader.found.growing.add(length)
    reader.found.growing.update(survey.looked_up - {length for _, length in survey.indices})  # nothing would wrap them
    reader.relate()
    return reader.found


class _Reader:
    def __init__(
        self,
        examples: Sequence[Any],
        domains: Mapping[int, Domain],
        stored: Collection[int],
        plain: Sequence[Any],
        survey: Survey,
        writes: bool,
    ) -> None:
        self._domains, self._survey, self._writes = domains, survey, writes
        self._scatters = writes or Tag.SCATTERS in survey.tags
        self._sizes = {n for x in examples for n in x.shape}
        self._sizes_of_floats = {n for x in examples if is_floating(x) for n in x.shape}
        self._numbers = [x for x in plain if type(x) is int and x > _LARGEST_AXIS_NUMBER]
        self.arrays = {i: np.asarray(x) for i, x in enumerate(examples) if not is_floating(x) and i not in stored}
        self.found = Integers(list(self.arrays), kept=self._sizes.intersection(self._numbers))

    def _table_of(self, position: int) -> int | None:
        """The length of the axis that the reference indexes with this argument."""
        top = self.arrays[position].max(initial=0)
        return min((n for i, n in self._survey.indices if i == position and n > top), default=None)

    def read(self, position: int) -> None:
        x, domain, table = self.arrays[position], self._domains.get(position, Domain()), self._table_of(position)
        top = int(x.max(initial=0))
        if x.dtype == bool or (table is None and _is_a_mask(x)):
            self.found.meanings[position] = Meaning.MASK
            if x.size and x.min() != x.max():  # cut, it might hide a whole row
                self.found.growing.update(x.shape)
        elif domain.structure is Structure.OFFSETS or (_are_offsets(x) and top in self._sizes - {len(x) - 1}):
            self._partition(position, Meaning.OFFSETS, np.diff(x))
        elif table is None and x.ndim == 1 and x.size > 1 and x.min() >= 0 and x.sum() in self._sizes - {top}:
            self._partition(position, Meaning.GROUP_SIZES, x)
        elif self._are_positions(x) and table in (None, *self._sizes) and Tag.SCATTERS not in self._survey.tags:
            self.found.meanings[position] = Meaning.POSITIONS
            self.found.pointers[position] = {table} if table else set()
        elif table is None and self._may_be_lengths(x) and top in self._sizes_of_floats:
            self.found.meanings[position] = Meaning.LENGTHS
            self.found.pointers[position] = {top}
        else:
            self._indices_or_numbers(position, table)

    def _partition(self, position: int, meaning: Meaning, parts: np.ndarray) -> None:
        total = int(parts.sum())
        has_a_longest = any(n >= parts.max(initial=0) for n in self._numbers)  # such as `max_seqlen`
        may_vary = total in self._sizes and not self._domains.get(position, Domain()).fixed
        if may_vary and not has_a_longest:
            self.found.meanings[position], self.found.partitions[position] = meaning, total
            return
        self.found.kept.update([len(self.arrays[position]), len(parts), total])
        stands_alone = all(np.array_equal(x, self.arrays[position]) for x in self.arrays.values())
        if may_vary and meaning is Meaning.OFFSETS and stands_alone:
            self.found.meanings[position] = Meaning.BOUNDED_OFFSETS

    def _may_be_lengths(self, x: np.ndarray) -> bool:
        """Numbers that only rise are more likely the ends of groups. Shortened, distinct places would meet."""
        if x.ndim != 1 or not x.size or x.min() < 1 or (self._writes and len(np.unique(x)) == x.size):
            return False
        return x.min() == x.max() or bool((np.diff(x.astype(int)) < 0).any())

    def _are_positions(self, x: np.ndarray) -> bool:
        """Each row counts up by one along an axis of the floating arguments, from the same start."""
        if not x.size or not x.ndim or x.shape[-1] < 2 or x.shape[-1] not in self._sizes_of_floats:
            return False
        return bool((x == int(x.flat[0]) + np.arange(x.shape[-1])).all())

    def _indices_or_numbers(self, position: int, table: int | None) -> None:
        x, found = self.arrays[position], self.found
        top = int(x.max(initial=0))
        indexed = {table} if table and table in self._sizes else {n for n in self._sizes if n > top}
        if has_distinct_rows(x) and table not in self._sizes and any(n > top for n in self._numbers):
            indexed = set()  # a plain number counts the choices, as `experts` does. Wrapped, they would meet.
        if table is None and _are_offsets(x):  # of the parts of a result, each of which is cut from a row
            found.kept.add(len(x) - 1)
            found.growing.update(sorted(n for n in self._sizes_of_floats if n >= np.diff(x).max())[:1])
        is_repeatable = _is_repeatable(x, self._scatters)
        if is_repeatable or self._domains.get(position, Domain()).declared:
            found.pointers[position] = indexed - set(x.shape) or indexed
        else:
            found.kept.update(x.shape, [top])
            found.growing.update(indexed)
        if x.size > 1 and _is_a_permutation(x):
            if table or x.ndim > 1:
                found.meanings[position] = Meaning.ORDER
        elif table and table in self._sizes:
            found.meanings[position], found.pointers[position] = Meaning.IDS, {table}
        elif table is None and self._may_be_lengths(x):
            found.meanings[position] = Meaning.LENGTHS
        elif is_repeatable and not has_distinct_rows(x):
            found.meanings[position] = Meaning.NUMBERS

    def _describe_the_parts_twice(self) -> bool:
        """As the lengths of a cache do, beside the offsets of its queries. The ones may have to reach the others."""
        given = [self.arrays[i] for i in self.found.partitions]
        counts = {len(x) - more for x in given for more in (0, 1)}
        others = [x for x in self.arrays.values() if x.ndim == 1 and x.dtype != bool and len(x) in counts]
        return any(not np.array_equal(x, given[0]) for x in others)

    def _inside_the_parts(self) -> list[int]:
        """Arguments with numbers for each token that point into no table, as to blocks of the token's own sequence."""
        totals, meanings = set(self.found.partitions.values()), self.found.meanings
        of_tokens = [i for i, x in self.arrays.items() if x.ndim > 1 and totals & set(x.shape)]
        return [i for i in of_tokens if meanings.get(i) in (None, Meaning.NUMBERS)]

    def relate(self) -> None:
        """Integers that describe each other in ways that cannot be seen keep their values."""
        meanings, has_parts = self.found.meanings, bool(self.found.partitions)
        inside = self._inside_the_parts()
        for i in inside:
            meanings.pop(i, None)
        if inside or self._describe_the_parts_twice():
            for i, total in self.found.partitions.items():
                self.found.kept.update(
                    [len(self.arrays[i]), len(self.arrays[i]) - (meanings.pop(i) is Meaning.OFFSETS), total]
                )
            self.found.partitions.clear()
        tables = {i: x for i, x in self.arrays.items() if meanings.get(i) not in (Meaning.MASK, Meaning.POSITIONS)}
        lengths = [i for i in tables if meanings.get(i) is Meaning.LENGTHS]
        if len(tables.keys() - self.found.partitions.keys()) > 1:  # a length may count the slots of a table's pages
            self.found.growing.update(self._sizes - {len(x) for x in tables.values() if x.ndim})
        if len(lengths) > 1 or has_parts:  # one may have to be at least another
            for i in lengths:
                del meanings[i]
                self.found.growing.update(self.found.pointers.pop(i, ()))


def _has_whole_numbers(x: Any) -> bool:
    """In all of a column, at least."""
    columns = np.atleast_1d(np.asarray(x).astype(float))
    return bool((columns % 1 == 0).reshape(-1, columns.shape[-1]).all(0).any()) if columns.size else False


def _is_a_mask(x: np.ndarray) -> bool:
    """A vector of ones alone may as well be lengths."""
    return set(np.unique(x)) == {0, 1} or (x.ndim > 1 and set(np.unique(x)) == {1})


def has_distinct_rows(x: np.ndarray) -> bool:
    """Whether no row holds a number twice, as among the experts that a token is sent to."""
    return x.ndim > 1 and x.shape[-1] > 1 and bool(np.diff(np.sort(x), axis=-1).all())


def are_choices(x: np.ndarray) -> bool:
    """Whether each of many rows picks a few things. Kernels are often told that number apart, as `top_k`."""
    return has_distinct_rows(x) and x.shape[-1] <= min(_MOST_CHOICES, x[..., 0].size // _ROWS_FOR_A_CHOICE)


def _are_offsets(x: np.ndarray) -> bool:
    return x.ndim == 1 and x.size > 1 and x[0] == 0 and bool((np.diff(x.astype(int)) >= 0).all())


def _is_a_permutation(x: np.ndarray) -> bool:
    return x.size > 0 and np.array_equal(np.sort(x, axis=None), np.arange(x.size))


def _is_repeatable(x: np.ndarray, scatters: bool) -> bool:
    """Labels and indices can be repeated. Numbers that only rise cannot, nor distinct places that are written."""
    falls = bool((np.diff(x.ravel().astype(int)) < 0).any())
    is_distinct = len(np.unique(x)) == x.size
    return falls and not (is_distinct and scatters) and not _is_a_permutation(x)
