"""Cuts a failing case down, one named dimension at a time, for as long as it keeps failing."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from checks.cases.case import Case
from checks.cases.layouts import fit_values
from checks.cases.shapes import resolve, sizes_of
from checks.cases.suite import Suite
from checks.dtypes import is_floating


def _cut(x: np.ndarray, shape: Sequence[int], start: int) -> np.ndarray:
    return x[tuple(slice(first := min(start, old - new), first + new) for old, new in zip(x.shape, shape, strict=True))]


def _windows(size: int, hints: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Lengths and starts to try, smallest first."""
    for length in sorted({n for n in (1, 2, 4, size // 64, size // 8, size // 2) if 0 < n < size}):
        yield from ((length, start) for start in dict.fromkeys([*hints, 0] if length <= 4 else [0]))


def _smaller(suite: Suite, case: Case, sizes: dict[str, int], start: int) -> Case | None:
    maker = suite.maker
    shapes = resolve(maker.inputs, sizes, maker.settings)
    grows = any(n > m for new, x in zip(shapes, case.arrays, strict=True) for n, m in zip(new, x.shape, strict=True))
    if grows or shapes == tuple(x.shape for x in case.arrays) or not suite.accepts(shapes):
        return None
    arrays = [np.asarray(_cut(x, shape, start)) for x, shape in zip(case.arrays, shapes, strict=True)]
    for i, arg in enumerate(maker.inputs.args.values()):
        if arg.bound:
            bound = shapes[arg.bound[0]][maker.settings["axis"] if arg.bound[1] is None else arg.bound[1]]
            arrays[i] = np.where(arrays[i] < 0, arrays[i], arrays[i] % bound)
    outputs = [y for y in suite.outputs(arrays) if is_floating(y)]
    cotangents = [np.asarray(_cut(g, y.shape, start)) for g, y in zip(case.cotangents, outputs, strict=True)]
    return dataclasses.replace(
        case,
        arrays=tuple(arrays),
        cotangents=tuple(fit_values(g, case.cotangent_layout) for g in cotangents),
        tangents=tuple(
            t if t is None else _cut(t, shape, start) for t, shape in zip(case.tangents, shapes, strict=True)
        ),
    )


def shrink(suite: Suite, case: Case, fails: Callable[[Case], bool], place: dict[int, int], trials: int) -> Case:
    """`place` maps the length of each axis of the wrong result to the position of its worst element."""
    inputs = suite.maker.inputs
    if suite.pinned:
        return case
    for name in dict.fromkeys(f"{inputs.batch} {inputs.along} {inputs.others}".split()):
        sizes = sizes_of(inputs, [x.shape for x in case.arrays]) or {}
        size = sizes.get(name, 0)
        for length, start in _windows(size, [place[size]] if size in place else []):
            candidate = _smaller(suite, case, {**sizes, name: length}, start) if trials else None
            if candidate is not None:
                trials -= 1
                if fails(candidate):
                    case = candidate
                    break
    return case
