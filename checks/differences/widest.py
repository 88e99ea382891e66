"""Finds the widest dtype in which a function is still the same function."""

import contextlib
from collections.abc import Callable

import numpy as np

from checks.core.case import Like
from checks.core.errors import Unsupported, is_out_of_memory
from checks.core.formats import FLOAT32, FLOAT64
from checks.differences.own_dtype import allowed_departure, is_half
from checks.differences.real_map import Arrays, RealMap, are_alike, to_real
from checks.frameworks.model import Model
from checks.program.step import StepKind
from refops.toolkit import widen

# Two shares by which the arguments are moved: one that float32 cannot see, and one that it can.
_FINE, _COARSE = 2.0**-34, 2.0**-10
_FOLLOWS = 1 / 16  # of the coarse move: an output that changes by less is too flat to say anything
_FEW = 1 / 4  # of the outputs that follow. In float32 a few still change at the fine move, where it tips a rounding.
_UNLIKE = 1 / 4  # of an output's norm. A kernel that reads float64 memory as the float32 that it asked for is further.


def widest(native: RealMap, given: Arrays) -> RealMap:
    """On float64 arrays, if it takes them. If it then narrows them, or draws other numbers, through its casts too."""
    plain = _in_float64(native.model.widened, native, given)
    if plain and plain.format == FLOAT64:
        share = allowed_departure(FLOAT32)
        if native.format != FLOAT32 or are_alike(plain.centre, native.centre, share):
            return plain
        through = _in_float64(native.model.through_casts, native, given)
        is_better = through and through.format == FLOAT64 and are_alike(through.centre, native.centre, share)
        return through if through and is_better else plain
    through = _in_float64(native.model.through_casts, native, given)
    others = [other.centre for other in (plain, native) if other]
    if through and through.format == FLOAT64 and any(are_alike(through.centre, one, _UNLIKE) for one in others):
        return through
    return plain or _in_float32(native, given) or native


def _in_float32(native: RealMap, given: Arrays) -> RealMap | None:
    """For a function in a half type whose kernels have no float64 form."""
    if not is_half(native.format):
        return None
    try:
        like = [Like(x.shape, x.dtype if x.dtype.itemsize > 2 else np.dtype("float32")) for x in native.like]
        single = RealMap(native.model, given, like)
        single.pull(given, single.centre)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    return single if not is_half(single.format) and are_alike(single.centre, native.centre, _UNLIKE) else None


def _in_float64(make: Callable[[], Model], native: RealMap, given: Arrays) -> RealMap | None:
    """None if it insists on its own dtype."""
    try:
        wide = RealMap(make(), given, [Like(x.shape, widen(np.empty(0, x.dtype)).dtype) for x in native.like])
        is_flat = False
        with contextlib.suppress(Unsupported):  # its rule may insist on a dtype too
            is_flat = not any(g.any() for g in wide.pull(given, wide.centre))
        narrows = wide.format == FLOAT64 and not (is_flat and _only_jumps(wide)) and _narrows_unseen(wide, given)
        return wide.no_finer_than(FLOAT32 if narrows else None)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _only_jumps(wide: RealMap) -> bool:
    """Whether it is flat by steps that can be seen, such as `round`. Its outputs ignore a fine move for that reason."""
    return StepKind.JUMP in wide.survey.kinds and StepKind.ROUNDED not in wide.survey.kinds


def _narrows_unseen(wide: RealMap, given: Arrays) -> bool:
    """If most outputs that follow a coarse move ignore a fine one, it narrows in a callback or a custom kernel."""

    def moved(by: float, least: float) -> int:
        outputs = wide.without_copies().values([np.asarray(to_real(x) * (1 - by)) for x in given])
        return sum(int(np.sum(np.abs(y - c) > least * np.abs(c))) for y, c in zip(outputs, wide.centre, strict=True))

    return moved(_FINE, 0) < _FEW * moved(_COARSE, _FOLLOWS * _COARSE)
