"""Finds the widest dtype in which a function is still the same function."""

import contextlib
from collections.abc import Callable

import numpy as np

from checks.core.case import Like
from checks.core.errors import Unsupported, is_out_of_memory
from checks.core.formats import FLOAT32, FLOAT64
from checks.frameworks.model import Model
from checks.gradients.real_map import Arrays, RealMap, to_real
from refops.toolkit import widen

# Two shares by which the arguments are moved: one that float32 cannot see, and one that it can.
_FINE, _COARSE = 2.0**-34, 2.0**-10
_UNLIKE = 1 / 4  # of an output's norm. A kernel that reads float64 memory as the float32 that it asked for is further.


def widest(native: RealMap, given: Arrays) -> RealMap:
    """On float64 arrays, if the function takes them. If it then narrows them itself, through its casts too."""
    plain = _in_float64(native.model.widened, native, given)
    if plain and plain.format == FLOAT64:
        return plain
    otherwise, through = plain or native, _in_float64(native.model.through_casts, native, given)
    if through and through.format == FLOAT64 and _are_alike(through.values(given), otherwise.values(given)):
        return through
    return otherwise


def _in_float64(make: Callable[[], Model], native: RealMap, given: Arrays) -> RealMap | None:
    """None if it insists on its own dtype."""
    try:
        wide = RealMap(make(), given, [Like(x.shape, widen(np.empty(0, x.dtype)).dtype) for x in native.like])
        centre = wide.values(given)
        with contextlib.suppress(Unsupported):  # its rule may insist on a dtype too
            wide.pull(given, centre)
        narrows = wide.format == FLOAT64 and _narrows_unseen(wide, given, centre)
        return wide.no_finer_than(FLOAT32 if narrows else None)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _narrows_unseen(wide: RealMap, given: Arrays, centre: Arrays) -> bool:
    """If most outputs that follow a coarse move ignore a fine one, it narrows in a callback or a custom kernel."""

    def moved(by: float, least: float) -> int:
        outputs = wide.without_copies().values([np.asarray(to_real(x) * (1 + by)) for x in given])
        return sum(int(np.sum(np.abs(y - c) > least * np.abs(c))) for y, c in zip(outputs, centre, strict=True))

    return moved(_FINE, 0) < moved(_COARSE, _COARSE / 16) / 4


def _are_alike(first: Arrays, second: Arrays) -> bool:
    if [y.shape for y in first] != [y.shape for y in second]:
        return False
    finite = [(a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(first, second, strict=True)]
    return all(np.linalg.norm(a - b) <= _UNLIKE * np.linalg.norm(b) for a, b in finite)
