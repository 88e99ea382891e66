"""Cuts a failing case down, one named dimension at a time, for as long as it keeps failing."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.blocks import Repeated
from checks.cases.domains import with_structure
from checks.cases.integers import within_bounds
from checks.cases.suite import Suite
from checks.core.case import Case
from checks.core.formats import is_floating
from checks.core.layouts import fit_values
from checks.core.spec import Sizes

_TINY = (1, 2, 4)  # lengths that are tried at the worst element's position too, and not only at the start
_SHARES = (64, 8, 2)  # then the length is divided by these


def _cut(x: Any, shape: Sequence[int], start: int) -> np.ndarray:
    if isinstance(x, Repeated):  # a tangent that the large case had no use for
        return np.resize(x.block, shape)
    firsts = [min(start, old - new) for old, new in zip(x.shape, shape, strict=True)]
    return np.asarray(x[tuple(slice(first, first + new) for first, new in zip(firsts, shape, strict=True))])


def _windows(size: int, worst: int) -> Iterator[tuple[int, int]]:
    """Lengths and starts to try, smallest first. Where the result does not say which is worst, the last one is."""
    for length in sorted({*_TINY, *(size // share for share in _SHARES)}):
        if 0 < length < size:
            if worst and length in _TINY:
                yield length, worst
            yield length, 0


def _smaller(
    suite: Suite, case: Case, sizes: Sizes, start: int, is_small: Callable[[Case], bool] = lambda like: True
) -> Case | None:
    spec, before = suite.spec, tuple(x.shape for x in case.arrays)
    shapes = spec.shapes(sizes)
    grows = any(n > m for new, old in zip(shapes, before, strict=True) for n, m in zip(new, old, strict=True))
    if grows or shapes == before or not suite.allows(shapes) or not suite.accepts(shapes):
        return None
    if not is_small(Case(case.name, tuple(suite.abstract(shapes)))):
        return None
    arrays = [_cut(x, shape, start) for x, shape in zip(case.arrays, shapes, strict=True)]
    for i, x in enumerate(arrays):
        if i in spec.partitions:
            arrays[i] = suite.maker.stand_in(i, shapes)
        else:
            arrays[i] = with_structure(x, spec.domains.get(i)) if is_floating(x) else within_bounds(spec, i, x, shapes)
    arrays = spec.arranged(case.name, arrays, np.random.default_rng(0))
    outputs = [y for y in suite.outputs(arrays) if is_floating(y) and case.cotangents]
    if any(np.greater(y.shape, g.shape).any() for g, y in zip(case.cotangents, outputs, strict=True)):
        return None  # a smaller filter makes a larger result
    cotangents = [_cut(g, y.shape, start) for g, y in zip(case.cotangents, outputs, strict=True)]
    tangents = [t if t is None else _cut(t, shape, start) for t, shape in zip(case.tangents, shapes, strict=True)]
    return dataclasses.replace(
        case,
        arrays=tuple(arrays),
        cotangents=tuple(fit_values(g, case.cotangent_layout) for g in cotangents),
        tangents=tuple(tangents),
    )


def in_whole_blocks(suite: Suite, case: Case) -> Case | None:
    """With each dimension cut to a power of two."""
    sizes = suite.spec.sizes_of(tuple(x.shape for x in case.arrays))
    if suite.pinned or not sizes or not all(sizes.values()):
        return None
    return _smaller(suite, case, {name: 1 << (n.bit_length() - 1) for name, n in sizes.items()}, 0)


def shrink(
    suite: Suite,
    case: Case,
    fails: Callable[[Case], bool],
    is_small: Callable[[Case], bool],
    place: Mapping[int, int],
    trials: int,
) -> Case:
    """Only candidates that are small enough for the host are tried.

    `place` maps the length of each axis of the wrong result to the position of its worst element.
    """
    spec = suite.spec
    if suite.pinned:
        return case
    for name in dict.fromkeys((*spec.batch, *spec.along, *spec.others)):
        sizes = spec.sizes_of(tuple(x.shape for x in case.arrays)) or {}
        size = sizes.get(name, 0)
        for length, start in _windows(size, place.get(size, size)):
            if not trials:
                return case
            candidate = _smaller(suite, case, {**sizes, name: length}, start, is_small)
            if candidate is not None:
                trials -= 1
                if fails(candidate):
                    case = candidate
                    break
    return case
