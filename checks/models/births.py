"""Follows each NaN and infinity from the step that made it to the output.

An array that holds any is tagged with the number of their birth, or with one for each element if they have several.
To see where a step takes them, it is run again with NaN at just those elements, so a `where` that discards them needs
no rule of its own. Nothing is kept of what is finite.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.numbers import NUMPY, Numbers
from checks.frameworks.watching import NO_TAG, Observer, Tagged
from checks.models.operands import operands_at
from checks.program.origin import Origin, origin_in, origin_of
from checks.program.step import Frame, Step, StepKind, Tag

_NOT_TO_BE_REPEATED = {Tag.UNSEEN, Tag.RANDOM}  # drawing again would disturb the model's own random numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Birth:
    origin: Origin
    is_infinite: bool  # and not NaN
    is_meant: bool  # an infinity that was written down, such as a mask
    key: tuple[int | None, int]  # the rank on which it was made, and its number there


class _Throughout(int):
    """The tag of an array that has no finite element left. What is computed from it need not be looked at closely."""


def is_spoiled(thing: Any) -> bool:
    """Of a Python number or a NumPy array."""
    return isinstance(thing, float | complex | np.ndarray | np.inexact) and not NUMPY.is_finite(np.asarray(thing))


class Lineage(Observer):
    """`definition` is blamed for what has no line of its own. `rank` is this one's, if there are several."""

    def __init__(self, numbers: Numbers, definition: Frame, rank: int | None = None) -> None:
        self._rank = rank
        self._numbers, self._xp, self._definition = numbers, numbers.xp, definition
        self.births: list[Birth] = []
        self._named: dict[str, int] = {}
        self._read: dict[str, int] = {}  # the first birth that Python has read: as a "float", and as an "integer"
        self._last_looked_at: int | None = None
        self.arrived: Birth | None = None  # the one that reaches the output
        self.origin: Origin | None = None

    def births_in(self, x: Tagged) -> list[int]:
        """Those of the elements that are not finite, earliest first."""
        if x.tag is None or (self._numbers.is_finite(x.array) and is_floating(x.array)):
            return []
        if isinstance(x.tag, int):
            return [x.tag]
        tags = x.tag[self._numbers.not_finite(x.array)] if is_floating(x.array) else x.tag
        return [number for number in map(int, self._xp.unique(tags)) if number != NO_TAG]

    def _born(self, origin: Origin, is_infinite: bool, is_meant: bool) -> int:
        if self._rank is not None:
            message = f"On rank {self._rank}, {origin.message[0].lower()}{origin.message[1:]}"
            origin = dataclasses.replace(origin, message=message)
        self.births.append(Birth(origin, is_infinite, is_infinite and is_meant, (self._rank, len(self.births))))
        return len(self.births) - 1

    def shared(self, x: Tagged) -> Any:
        x = self._with_its_tag(x) if x.name else x
        births = {number: self.births[number] for number in self.births_in(x)}
        return (x.tag if isinstance(x.tag, int) else self._numbers.on_the_host(x.tag), births) if births else (None, {})

    def adopted(self, array: Any, shared: Any) -> Any:
        (tag, births), xp = shared, self._xp
        found = xp.full_like(array, NO_TAG, dtype=xp.int32)
        for number, birth in births.items():
            if birth.key not in [one.key for one in self.births]:
                self.births.append(birth)
            own = [one.key for one in self.births].index(birth.key)
            found = xp.where(self._numbers.adopt(np.asarray(tag == number), array), own, found)
        return found

    def _what(self, y: Any, where: Any) -> tuple[tuple[int, ...], str]:
        place, size = self._numbers.first(where), math.prod(y.shape)
        value = self._numbers.on_the_host(y[place]).item()
        count = f" ({self._numbers.count(where)} of {size} elements)" if size > 1 else ""
        return place, f"{value} at {list(place)}{count}" if place else f"{value}{count}"

    def _with_its_tag(self, x: Tagged, module: str = "") -> Tagged:
        """An array that no step has made is looked at only when something is amiss."""
        if x.tag is not None or self._numbers.is_finite(x.array):
            return x
        if x.name not in self._named or not x.name:
            nans = self._numbers.is_nan(x.array)
            what = self._what(x.array, nans if nans.any() else self._numbers.not_finite(x.array))[1]
            kind, _, name = x.name.partition(" ")
            owner = name.rpartition(".")[0] if kind in ("parameter", "buffer") else module
            message = f"The {x.name} holds {what} already." if x.name else f"A constant holds {what}."
            origin = origin_in("input" if x.name else "constant", (), False, message, self._definition, owner)
            self._named[x.name] = self._born(origin, not nans.any(), is_meant=kind != "parameter")
        return x._replace(tag=self._named[x.name])

    def step(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Any]:
        spoiled = [not self._numbers.is_finite(y) for y in outputs]
        tags: list[Any] = [None] * len(outputs)
        if any(spoiled):
            tags = self._follow(step, inputs, outputs, spoiled)
        if Tag.UNSEEN not in step.tags and not all(map(is_floating, outputs)):
            taint = self._taint(step, inputs)
            tags = [tag if is_floating(y) else taint for tag, y in zip(tags, outputs, strict=True)]
        return tags

    def _taint(self, step: Step, inputs: Sequence[Tagged]) -> int | None:
        """An integer that was decided by a NaN or by +inf, as a token is. -inf is how a choice is ruled out."""
        found = []
        for x in (self._with_its_tag(x) if x.name else x for x in inputs):
            if x.tag is not None and (not is_floating(x.array) or not (x.array.real < math.inf).all()):
                found += self.births_in(x)
        self._last_looked_at = min(found, default=self._last_looked_at)
        return None if Tag.TESTS in step.tags else min(found, default=None)

    def _share(self, x: Any) -> float:
        return self._numbers.count(self._numbers.not_finite(x)) / max(math.prod(x.shape), 1)

    def _follow(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any], spoiled: list[bool]) -> list[Any]:
        tagged = [x for x in inputs if x.tag is not None and is_floating(x.array)]
        if tagged and all(isinstance(x.tag, int) and x.tag == tagged[0].tag for x in tagged):
            passed_on = self._passed_on(step, tagged[0], list(itertools.compress(outputs, spoiled)))
            if passed_on is not None:
                return [passed_on if is_so else None for is_so in spoiled]
        if Tag.UNSEEN not in step.tags:
            inputs = [self._with_its_tag(x, step.place.module) if x.name else x for x in inputs]
        inherited = self._inherited(step, inputs, outputs)
        return [
            self._tag(step, inputs, y, inherited[i], i in step.scratch) if spoiled[i] else None
            for i, y in enumerate(outputs)
        ]

    def _passed_on(self, step: Step, x: Tagged, outputs: Sequence[Any]) -> int | None:
        """Their tag, if all that spoils the outputs plainly comes from `x`. After a birth, it mostly does."""
        if self.births[x.tag].is_meant:
            return None
        share = 1 if isinstance(x.tag, _Throughout) else self._share(x.array)
        if share == 1:
            return _Throughout(x.tag) if step.kind.computes or step.kind is StepKind.CAST else int(x.tag)
        if (share and step.kind.adds_up) or all(self._share(y) <= share for y in outputs):
            return int(x.tag)
        return None

    def _inherited(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Any]:
        """For each output, the births that its elements take from the inputs. The earliest has the first claim."""
        xp, numbers = self._xp, self._numbers
        found = [xp.full_like(y, NO_TAG, dtype=xp.int32) for y in outputs]
        for birth in sorted({number for x in inputs if is_floating(x.array) for number in self.births_in(x)}):
            for i, (y, reached) in enumerate(zip(outputs, self._reached(step, inputs, outputs, birth), strict=True)):
                passed = numbers.not_finite(y) & reached & (found[i] == NO_TAG)
                if self.births[birth].is_meant:  # a mask is innocent: the fault is the step that turns it into NaN
                    passed &= ~numbers.is_nan(y)
                found[i] = xp.where(passed, birth, found[i])
        return found

    def _reached(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any], birth: int) -> list[Any]:
        """The outputs that this birth's elements flow into. If that cannot be found out, all of them."""
        numbers, poisoned = self._numbers, []
        for x, tag, _ in inputs:
            if not numbers.is_finite(x):
                bad, wide = numbers.not_finite(x), numbers.wide(x)
                x = numbers.cast(
                    self._xp.where(bad & (tag == birth), math.nan, self._xp.where(bad, 1, wide)), numbers.dtype_of(x)
                )
            poisoned.append(x)
        try:
            found = [] if step.tags & _NOT_TO_BE_REPEATED else list(map(numbers.is_nan, step.run(poisoned)))
        except Exception:
            found = []
        return found if [y.shape for y in found] == [y.shape for y in outputs] else [True] * len(outputs)

    def _tag(self, step: Step, inputs: Sequence[Tagged], y: Any, inherited: Any, is_scratch: bool) -> Any:
        """A kernel pads its own notes with infinities."""
        numbers = self._numbers
        bad, nans = numbers.not_finite(y), numbers.is_nan(y)
        born = bad & (inherited == NO_TAG)
        seen = [] if Tag.UNSEEN in step.tags else [x.array for x in inputs]  # it may have overwritten them
        for where, is_infinite in ((born & nans, False), (born & ~nans, True)):
            if where.any():
                place, what = self._what(y, where)
                operands = operands_at(numbers, step, seen, place, y.shape)
                origin = origin_of(step, f"It makes {what}", self._definition, operands)
                birth = self._born(origin, is_infinite, is_scratch or self._writes_infinity(step, inputs))
                inherited = self._xp.where(where, birth, inherited)
        latest = int(inherited.max())
        return latest if bool(((inherited == latest) | ~bad).all()) else inherited

    def _writes_infinity(self, step: Step, inputs: Sequence[Tagged]) -> bool:
        if Tag.FILLS in step.tags:
            return True
        return Tag.UNSEEN not in step.tags and any(
            x.tag is None and not self._numbers.is_finite(x.array) for x in inputs
        )

    def read(self, x: Tagged) -> Any:
        x = self._with_its_tag(x) if x.name else x
        if births := self.births_in(x):
            self._read.setdefault("float" if is_floating(x.array) else "integer", births[0])
            self._last_looked_at = births[0]
        return x.tag

    def raised(self, inputs: Sequence[Tagged]) -> None:
        births = [number for x in inputs for number in self.births_in(self._with_its_tag(x))]
        self._last_looked_at = min((n for n in births if not self.births[n].is_meant), default=self._last_looked_at)

    def before_an_exception(self, error: str) -> Origin | None:
        """The birth that the function last looked at, or that a step refused."""
        if self._last_looked_at is None or self.births[self._last_looked_at].is_meant:
            return None
        return self._concluded(self._last_looked_at, f"ends in {error}")

    def _concluded(self, birth: int, outcome: str) -> Origin:
        origin = self.births[birth].origin
        if origin.primitive in ("input", "constant"):
            return origin
        what, inside, place = origin.message.partition(" It is inside")
        return dataclasses.replace(origin, message=f"{what}, which {outcome}.{inside}{place}")

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        """A NaN counts before an infinity, and both before an integer that one has decided."""
        nans, infinities, integers = [], [], []
        for x in map(self._with_its_tag, results):
            births = self.births_in(x)
            if not is_floating(x.array):
                integers += births
            elif births:
                where = self._numbers.is_nan(x.array)
                if where.any():
                    nans.append(x.tag if isinstance(x.tag, int) else int(x.tag[where].min()))
                infinities += births
        if "float" in self._read and any(map(is_spoiled, others)):
            nans.append(self._read["float"])
        if "integer" in self._read and any(isinstance(x, int | str | np.ndarray | np.integer) for x in others):
            integers.append(self._read["integer"])
        arrived = [number for number in nans or infinities or integers if number != NO_TAG]
        if arrived and self.origin is None:
            self.arrived, self.origin = self.births[min(arrived)], self._concluded(min(arrived), "reaches the output")
        return self.origin is None or self._rank is not None  # the other ranks count on its backward pass
