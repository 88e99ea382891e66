"""What the integer and boolean examples mean, read off their values, and what that forbids the dimensions."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.domains import Domain, Structure
from checks.core.formats import is_floating

_LARGEST_AXIS_NUMBER = 4  # a plain integer up to this is more likely an axis, or a count of groups, than a size


@dataclasses.dataclass
class Meanings:
    """Dimensions are given by their sizes in the examples."""

    kept: set[int] = dataclasses.field(default_factory=set)
    growing: set[int] = dataclasses.field(default_factory=set)  # may not shrink
    pointers: dict[int, set[int]] = dataclasses.field(default_factory=dict)  # what each argument may index
    partitions: dict[int, int] = dataclasses.field(default_factory=dict)  # what each argument of offsets divides


def meanings(
    examples: Sequence[Any],
    domains: Mapping[int, Domain],
    stored: Collection[int],
    plain: Sequence[Any],
    scatters: bool,
) -> Meanings:
    """`plain` are the call's Python values. One that is a size, such as `num_channels`, holds that size."""
    sizes = {n for x in examples for n in x.shape}
    numbers = [x for x in plain if type(x) is int and x > _LARGEST_AXIS_NUMBER]
    found = Meanings(kept=sizes.intersection(numbers))
    integers = {i: np.asarray(x) for i, x in enumerate(examples) if not is_floating(x) and i not in stored}
    for i, x in integers.items():
        top = int(x.max(initial=0))
        indexed, domain = {n for n in sizes if n > top}, domains.get(i, Domain())
        if x.dtype == bool:  # a cut mask might hide a whole row
            found.growing.update(x.shape)
        elif domain.structure is Structure.OFFSETS or (_are_offsets(x) and top in sizes - {len(x) - 1}):
            found.kept.update([len(x), len(x) - 1])
            if top in sizes and not any(n >= np.diff(x).max(initial=0) for n in numbers):  # such as `max_seqlen`
                found.partitions[i] = top
            else:
                found.kept.add(top)
        elif x.ndim == 1 and x.size > 1 and x.sum() in sizes - {top}:  # the sizes of groups
            found.kept.update([len(x), int(x.sum())])
            found.growing.update(indexed)
        elif domain.declared or _is_repeatable(x, scatters):
            found.pointers[i] = indexed - set(x.shape) or indexed
        else:
            found.kept.update(x.shape, [top])
            found.growing.update(indexed)
    tables = [x for i, x in integers.items() if x.dtype != bool and i not in found.partitions]
    if len(tables) > 1:  # a length may count the slots of all the pages in a table
        found.growing.update(sizes - {len(x) for x in tables if x.ndim})
    return found


def _are_offsets(x: np.ndarray) -> bool:
    return x.ndim == 1 and x.size > 1 and x[0] == 0 and bool((np.diff(x.astype(int)) >= 0).all())


def _is_repeatable(x: np.ndarray, scatters: bool) -> bool:
    """Labels and indices can be repeated. Numbers that only rise cannot, nor distinct places that are written."""
    falls = bool((np.diff(x.ravel().astype(int)) < 0).any())
    is_distinct = len(np.unique(x)) == x.size
    is_a_permutation = is_distinct and x.size > 0 and x.max() == x.size - 1
    return falls and not (is_distinct and scatters) and not is_a_permutation
