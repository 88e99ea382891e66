"""Follows each NaN and infinity from the step that made it to the output.

Every non-finite element carries the number of its birth. To see where a step takes one, the step is run again with NaN
at just those elements, so a `where` that discards them needs no rule of its own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.steps import Frame
from checks.models.origin import Origin, blame
from checks.models.recording import Event, Link

_NONE = -1  # the label of a finite element
_FILLING = ("fill", "full", "scalar_tensor", "pad")  # in the names of steps that write a number that they were given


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
        np.where(mark, np.nan, np.where(_bad(x), 1, x.astype(complex if np.iscomplexobj(x) else float))).astype(x.dtype)
        if is_floating(x)
        else x
        for x, mark in zip(event.inputs, marks, strict=True)
    ]
    try:
        return [np.isnan(y) for y in event.rerun(poisoned)]
    except Exception:
        return [np.ones(y.shape, bool) for y in event.outputs]


class _Lineage:
    def __init__(self) -> None:
        self.births: list[_Birth] = []
        self.labels: dict[Link | None, np.ndarray] = {}  # for each element of an array, the number of its birth

    def follow(self, number: int, event: Event) -> None:
        if not any(_bad(y).any() for y in event.outputs):
            return
        for i, (y, found) in enumerate(zip(event.outputs, self._inherited(event), strict=True)):
            born = _bad(y) & (found == _NONE)
            for where, meant in ((born & np.isnan(y), False), (born & ~np.isnan(y), _writes_infinity(event))):
                if where.any():
                    self.births.append(_Birth(event, i, where, meant))
                    found = np.where(where, len(self.births) - 1, found)
            self.labels[number, i] = found

    def _inherited(self, event: Event) -> list[np.ndarray]:
        """The labels that its outputs take from its inputs. The earliest birth has the first claim."""
        pairs = zip(event.sources, event.inputs, strict=True)
        given = [self.labels.get(source, np.full(x.shape, _NONE)) for source, x in pairs]
        found = [np.full(y.shape, _NONE) for y in event.outputs]
        for birth in sorted({int(n) for each in given for n in np.unique(each)} - {_NONE}):
            for i, reached in enumerate(_reached(event, [each == birth for each in given])):
                y = event.outputs[i]
                # A mask is innocent: the fault is the step that turns it into NaN.
                passed = _bad(y) & reached & ~(self.births[birth].meant & np.isnan(y))
                found[i] = np.where(passed & (found[i] == _NONE), birth, found[i])
        return found


def find(events: Sequence[Event], otherwise: Frame) -> Origin | None:
    lineage, last = _Lineage(), events[-1]
    for number, event in enumerate(events):
        lineage.follow(number, event)
    labelled = [(lineage.labels[x], y) for x, y in zip(last.sources, last.inputs, strict=True) if x in lineage.labels]
    for test in (np.isnan, np.isinf):
        if arrived := [int(labels[test(y)].min()) for labels, y in labelled if test(y).any()]:
            return _describe(lineage.births[min(arrived)], otherwise)
    if any(_bad(y).any() for y in last.inputs):
        return Origin("constant", *otherwise, "forward", (), "The function returns a constant that is not finite.")
    return None


def _writes_infinity(event: Event) -> bool:
    constants = [x for x, source in zip(event.inputs, event.sources, strict=True) if source is None]
    return not event.step or any(word in event.name for word in _FILLING) or any(_bad(x).any() for x in constants)


def _describe(birth: _Birth, otherwise: Frame) -> Origin:
    event, y = birth.event, birth.event.outputs[birth.output]
    place = tuple(map(int, np.argwhere(birth.where)[0]))
    what = f"{y[place]} at {list(place)}" if place else f"{y[place]}"
    count = f" ({np.count_nonzero(birth.where)} of {y.size} elements)" if y.size > 1 else ""
    if event.step:
        message = f"It makes {what}{count}, which reaches the output."
    else:
        message = f"The argument {event.name} holds {what} already{count}."
    return blame(event, message, otherwise, place, y.shape)
