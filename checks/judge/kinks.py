"""Decides whether a derivative that differs from the reference's is another valid subgradient.

The valid ones are the convex hull of the derivatives just beside the input, so nothing has to be declared: the
reference is evaluated a rounding error away, in several directions.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from checks.cases.numbers import join
from checks.dtypes import is_floating
from checks.judge.compare import Marked
from checks.judge.marks import Mark
from checks.truth.expected import Expected

Direction = list[np.ndarray | None]  # one entry per argument
_RANDOM_PROBES = 8


def _beside(expected: Expected, direction: Direction) -> list[np.ndarray]:
    """The arguments, moved by a hair: one rounding where a kernel may round before it compares, as in x + 3 < 6."""
    op = expected.reference.op
    hair = expected.accuracy.eps if op is None or op._declared.inputs.elementwise else 2.0**-40
    sizes = [np.abs(x) for x in expected.arrays if is_floating(x)]
    least = min(float(size.min(where=size > 0, initial=1)) for size in sizes)
    given = [np.abs(d) for d in direction if d is not None]
    longest = np.max(given, 0) if expected.elementwise else max(d.max(initial=0) for d in given)
    moved = []
    for x, d in zip(expected.arrays, direction, strict=True):
        step = np.where(x == 0, 2.0**-30 * least, hair * np.abs(x))
        moved.append(x if d is None else np.where(np.isfinite(x) & (longest > 0), x + step * (d / longest), x))
    return moved


def _directions(expected: Expected, special: Direction | None) -> list[Direction]:
    rng, arrays = np.random.default_rng(0), expected.arrays
    floating = [i for i, x in enumerate(arrays) if is_floating(x)]

    def noise(x: np.ndarray) -> np.ndarray:
        parts = rng.uniform(-1, 1, (2, *x.shape))
        return join(*parts) if np.iscomplexobj(x) else parts[0]

    groups = [floating, *([i] for i in floating if len(floating) > 1)]
    found: list[Direction] = [special] if special else []
    found += [
        [np.full(x.shape, float(i in group)) if i in floating else None for i, x in enumerate(arrays)]
        for group in groups
    ]
    found += [[noise(x) if i in floating else None for i, x in enumerate(arrays)] for _ in range(_RANDOM_PROBES // 2)]
    return [signed for d in found for signed in (d, [x if x is None else -x for x in d])]


def _limits(expected: Expected, directions: Sequence[Direction]) -> list[np.ndarray]:
    """For each output, the truth stacked on its values beside the input."""
    probes = [expected.truth, *(expected.at(_beside(expected, d)) for d in directions)]
    return [np.stack(each) for each in zip(*probes, strict=True)]


def _spread(limits: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(np.abs(limits - limits[0]), 0)


def rough(expected: Expected) -> np.ndarray | bool:
    """Where the gradient jumps, so that there is no second derivative."""
    limits = _limits(expected, _directions(expected, None))
    scale = expected.accuracy.limit
    jumps = [
        _spread(stack) > scale * (expected.rounding(i) + expected.wobble[i] + expected.floor(i))
        for i, stack in enumerate(limits)
    ]
    return np.any(jumps, 0) if expected.elementwise else any(jump.any() for jump in jumps)


def review(marked: Sequence[Marked], expected: Expected) -> bool:
    """Mark again the inaccurate elements that lie at a kink. Returns whether any failing element lies at one."""
    suspects = [m.marks == Mark.INACCURATE for m in marked]
    residual: Direction = list(expected.tangents)
    if expected.quantity == "grad":
        for i, m, truth, suspect in zip(expected.positions, marked, expected.truth, suspects, strict=True):
            residual[i] = np.where(suspect, np.conj(m.actual - truth), 0)
    directions = _directions(expected, residual)
    glance = _limits(expected, [*directions[:2], *directions[-2:]])  # most failures are nowhere near a kink
    if not any((m.failing & (_spread(stack) > m.tolerance / 2)).any() for stack, m in zip(glance, marked, strict=True)):
        return False
    limits = _limits(expected, directions)
    kinked = [_spread(stack) > m.tolerance / 2 for stack, m in zip(limits, marked, strict=True)]
    if expected.quantity == "grad" and not expected.elementwise:
        # Among many tied elements, a few probes leave some untouched.
        given = [expected.arrays[i] for i in expected.positions]
        kinked = [np.isin(x, x[k]) for x, k in zip(given, kinked, strict=True)]
    if not any((k & m.failing).any() for k, m in zip(kinked, marked, strict=True)):
        return False
    if expected.quantity == "grad2":
        for m, at_kink in zip(marked, kinked, strict=True):
            m.remark(at_kink & m.failing, Mark.NOT_HELD)
        return True
    jointly: np.ndarray | bool = False
    if expected.quantity == "grad" and expected.elementwise:
        jointly = _outside_hull(marked, limits, [[d[i] for i in expected.positions] for d in directions])
    elif expected.quantity == "grad":
        jointly = _wrong_at_a_tie(marked, limits, kinked, expected) or _too_steep(marked, directions, expected)
    for m, stack, at_kink, suspect in zip(marked, limits, kinked, suspects, strict=True):
        # Probes reach every corner of one element's hull, but only some of a sum over many kinks.
        slack = m.tolerance + (0 if expected.elementwise else 3 * np.nan_to_num(_spread(stack)).max(initial=0))
        outside = np.zeros(m.actual.shape, bool)
        if not np.iscomplexobj(stack):
            outside = (m.actual < np.fmin.reduce(stack, 0) - slack) | (m.actual > np.fmax.reduce(stack, 0) + slack)
        m.remark(suspect & at_kink, Mark.SUBGRADIENT)
        m.remark(suspect & at_kink & (outside | jointly), Mark.INVALID_SUBGRADIENT)
    return True


def _outside_hull(
    marked: Sequence[Marked], limits: Sequence[np.ndarray], directions: Sequence[Direction]
) -> np.ndarray:
    """An element's partials are invalid if, in some direction, they rise faster than any derivative beside it."""
    outside = np.zeros(marked[0].actual.shape, bool)
    for direction in directions:
        terms = [(m, stack, d) for m, stack, d in zip(marked, limits, direction, strict=True) if d is not None]
        excess = sum(((m.actual - stack) * d).real for m, stack, d in terms)
        outside |= np.fmin.reduce(excess, 0) > sum(m.tolerance * np.abs(d) for m, _, d in terms)
    return outside


def _wrong_at_a_tie(
    marked: Sequence[Marked], limits: Sequence[np.ndarray], kinked: Sequence[np.ndarray], expected: Expected
) -> bool:
    parts = [
        (expected.arrays[i][k].real, (m.actual - stack[0])[k].real, m.tolerance[k], (stack - stack[0])[:, k].real)
        for i, m, stack, k in zip(expected.positions, marked, limits, kinked, strict=True)
    ]
    return breaks_a_tie(*(np.concatenate(each, -1) for each in zip(*parts, strict=True)))


def breaks_a_tie(values: np.ndarray, error: np.ndarray, tolerance: np.ndarray, probes: np.ndarray) -> bool:
    """Moving equal elements together keeps their ties, so the sum of their gradients is often the same for all probes.

    `error` and each of `probes` are measured from one valid gradient.
    """
    group = np.unique(values, return_inverse=True)[1]
    allowed = np.bincount(group, tolerance)
    fixed = np.all([np.abs(np.bincount(group, probe)) <= allowed / 4 for probe in probes], 0)
    return bool((fixed & (np.abs(np.bincount(group, error)) > allowed)).any())


def _too_steep(marked: Sequence[Marked], directions: Sequence[Direction], expected: Expected) -> bool:
    """If each output is convex or concave, its slopes forwards and backwards along a line bound every subgradient's."""
    line = directions[0]
    along = Expected(expected.reference, dataclasses.replace(expected.case, tangents=tuple(line)), "jvp")
    bound = 0.0
    for slopes, g in zip(_limits(along, directions), expected.cotangents, strict=True):
        rises = (slopes * g).real
        ends = rises[1:3]
        if (
            not np.isfinite(rises).all()
            or (np.abs(rises - ends.mean(0)) > 0.51 * np.ptp(ends, 0) + 0.05 * np.abs(rises).max(initial=0)).any()
        ):
            return False
        bound += rises.max(0).sum()
    terms = [(m, d) for m, i in zip(marked, expected.positions, strict=True) if (d := line[i]) is not None]
    return sum(np.sum((m.actual * d).real - m.tolerance * np.abs(d), where=d != 0) for m, d in terms) > bound
