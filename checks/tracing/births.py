"""Follows each NaN and infinity from the operation that made it to the output.

Every non-finite element carries the number of its birth. To see where an operation takes one, the operation is run
again with NaN at just those elements, so a `where` that discards them needs no rule of its own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from checks.dtypes import is_floating
from checks.functions.base import Event, Frame, Link
from checks.tracing.origin import Origin, blame

_NONE = -1


@dataclasses.dataclass(frozen=True)
class _Birth:
    event: Event
    output: int
    where: np.ndarray
    meant: bool  # an infinity that was written down, such as a mask


def _bad(x: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isfinite(x)) if is_floating(x) else np.zeros(x.shape, bool)


def _reached(event: Event, marks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs that the marked inputs flow into. If that cannot be found out, all of them."""
    poisoned = [
        np.where(mark, np.nan, np.where(_bad(x), 1, x)).astype(x.dtype) if is_floating(x) else x
        for x, mark in zip(event.inputs, marks, strict=True)
    ]
    try:
        return [np.isnan(y) for y in event.rerun(poisoned)]  # type: ignore[misc]
    except Exception:
        return [np.ones(y.shape, bool) for y in event.outputs]


def find(events: Sequence[Event], otherwise: Frame) -> Origin | None:
    births: list[_Birth] = []
    labels: dict[Link | None, np.ndarray] = {}
    for number, event in enumerate(events):
        unexplained = list(map(_bad, event.outputs))
        if not any(bad.any() for bad in unexplained):
            continue
        given = [
            labels.get(source, np.full(x.shape, _NONE)) for source, x in zip(event.sources, event.inputs, strict=True)
        ]
        found = [np.full(y.shape, _NONE) for y in event.outputs]
        for birth in sorted({int(n) for each in given for n in np.unique(each)} - {_NONE}):
            for i, reached in enumerate(_reached(event, [each == birth for each in given])):
                # A mask is innocent: the fault is the operation that turns it into NaN.
                passed = unexplained[i] & reached & ~(births[birth].meant & np.isnan(event.outputs[i]))
                found[i], unexplained[i] = np.where(passed, birth, found[i]), unexplained[i] & ~passed
        for i, (y, born) in enumerate(zip(event.outputs, unexplained, strict=True)):
            for kind in (born & np.isnan(y), born & ~np.isnan(y)) if born.any() else ():
                if kind.any():
                    births.append(_Birth(event, i, kind, not np.isnan(y[kind]).any() and _writes_infinity(event)))
                    found[i] = np.where(kind, len(births) - 1, found[i])
            labels[number, i] = found[i]
    last = events[-1]
    for test in (np.isnan, np.isinf):
        arrived = [
            labels[source][test(y)] for source, y in zip(last.sources, last.inputs, strict=True) if source in labels
        ]
        if numbers := [int(n.min()) for n in arrived if n.size]:
            return _describe(births[min(numbers)], otherwise)
    if any(_bad(y).any() for y in last.inputs):
        return Origin("constant", *otherwise, "forward", (), "The function returns a constant that is not finite.")
    return None


def _writes_infinity(event: Event) -> bool:
    constants = [x for x, source in zip(event.inputs, event.sources, strict=True) if source is None]
    fills = any(word in event.name for word in ("input ", "fill", "full", "scalar_tensor", "pad"))
    return fills or any(_bad(x).any() for x in constants)


def _describe(birth: _Birth, otherwise: Frame) -> Origin:
    event, y = birth.event, birth.event.outputs[birth.output]
    place = tuple(map(int, np.argwhere(birth.where)[0]))
    what = f"{y[place]} at {list(place)}" if place else f"{y[place]}"
    count = f" ({np.count_nonzero(birth.where)} of {y.size} elements)" if y.size > 1 else ""
    if event.name.startswith("input "):
        message = f"The argument {event.name.removeprefix('input ')} holds {what} already{count}."
    else:
        message = f"It makes {what}{count}, which reaches the output."
    return blame(event, message, place, y.shape, otherwise)
