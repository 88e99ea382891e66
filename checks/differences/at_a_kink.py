"""At a kink, differences say nothing exact. The rule's gradient there is held to its own limits beside it instead."""

from collections.abc import Sequence

import numpy as np

from checks.differences.point import Point, joined, split
from checks.differences.slopes import ROUNDINGS, Vector
from checks.judge import subgradients

_SHORTEST_PROBE = 2.0**-34  # of the arguments' size: far above float64's rounding, far below any curvature
_LOOSENESS = 30  # times the usual tolerance, since the limits are themselves only near the point
_CURVATURE = 1e3  # a gradient below this many times the probe's length is that of a stationary point, as of x² at 0


def invalid(point: Point, claimed: Vector, proven: Sequence[range], rtol: float) -> tuple[int, str] | None:
    """The element at which `claimed` is no subgradient, and what it should be. `proven` arguments are left out."""
    rounding = ROUNDINGS * point.format.eps
    step = np.maximum(point.scale * max(_SHORTEST_PROBE, rounding), np.abs(np.nan_to_num(point.x, neginf=0)) * rounding)
    arrays = point.arrays
    near = subgradients.Neighbourhood(
        arrays,
        split(step, arrays),
        lambda at: split(point.gradient_nearby(joined(at)), arrays),
        range(len(arrays)),
        None,
    )
    near.probe_all_round()
    if all(np.isnan(stack).all() for stack in near.limits):
        return None
    near.probe(
        [split(np.nan_to_num(claimed - joined([stack[0] for stack in near.limits]), posinf=0, neginf=0), arrays)]
    )
    sizes = [np.nan_to_num(np.abs(stack)) for stack in near.limits]
    allowed = joined([_LOOSENESS * rtol * (size.max(0) + size.mean()) for size in sizes])
    allowed += rtol * allowed.max()
    if max(size.max(initial=0) for size in sizes) < _CURVATURE * step.max():
        allowed += _CURVATURE * step
    suspects = ~np.isnan(claimed)
    for span in proven:
        suspects[span.start : span.stop] &= ~np.isfinite(claimed[span.start : span.stop])
    found = subgradients.invalid(
        near, *(split(x, arrays) for x in (np.where(suspects, claimed, np.nan), allowed, suspects))
    )
    if found is None:
        return None
    offset = int(np.ravel_multi_index(found.place, arrays[found.output].shape)) if found.place else 0
    return point.spans[found.output].start + offset, found.instead
