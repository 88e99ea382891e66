"""Where a kernel does not run at a generated shape, finds the nearest one at which it does.

A kernel that is compiled for a few head sizes would otherwise never meet a ragged length, or any hard value.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from checks.cases import sizes
from checks.cases.plan import Entry
from checks.cases.suite import Suite
from checks.core.case import EXAMPLE, PLAIN, families_of
from checks.core.result import Observation
from checks.core.spec import Shapes, Sizes, Spec

_LARGEST_TILE = 128  # a size is first raised to a multiple of this, or of the largest power of two in the example's
_AS_THEY_ARE = {"empty", "grouped", "listed", "giant"}  # another shape would miss the point of these families
_ABOUT_THEIR_LONGEST = {"huge", "long", "tall"}


class Fitter:
    """`complaint` runs the kernel's value, and returns why there is none."""

    def __init__(self, suite: Suite, complaint: Callable[[Entry], Observation | None]) -> None:
        self._suite, self._complaint = suite, complaint
        self._fitted: dict[Shapes, Shapes] = {}
        self.complaints: dict[Shapes, Observation] = {}  # about the shapes that were given up, until they are reported

    def fitted(self, entry: Entry) -> Entry:
        """The result depends on the shapes alone, so a case that is rerun by itself gets the same ones."""
        suite = self._suite
        if entry.recipe == EXAMPLE or suite.pinned or not suite.maker.examples:
            return entry
        if entry.shapes not in self._fitted:
            self._fitted[entry.shapes] = self._search(entry)
        return dataclasses.replace(entry, shapes=self._fitted[entry.shapes])

    def _search(self, entry: Entry) -> Shapes:
        spec, is_usual = self._suite.spec, entry.shapes == self._suite.plan.bases[0]
        name, found = PLAIN if is_usual else entry.name, spec.sizes_of(entry.shapes)
        if found is None or entry.shapes == tuple(x.shape for x in self._suite.maker.examples):
            return entry.shapes
        start = entry.shapes if is_usual else self._like_the_usual(found) or entry.shapes
        if families_of(name) & _AS_THEY_ARE or not (complaint := self._complaint(Entry(name, PLAIN, start))):
            return start
        for shapes in self._nearer(spec.sizes_of(start) or found, bool(families_of(name) & _ABOUT_THEIR_LONGEST)):
            if not self._complaint(Entry(name, PLAIN, shapes)):
                self.complaints[entry.shapes] = complaint
                return shapes
        return start

    def _like_the_usual(self, found: Sizes) -> Shapes | None:
        """With what has been learnt at the usual shape, in the dimensions that have their usual size."""
        spec, usual = self._suite.spec, self._suite.plan.bases[0]
        before, after = spec.sizes_of(usual) or {}, spec.sizes_of(self.fitted(Entry(PLAIN, PLAIN, usual)).shapes) or {}
        changes = {name: after[name] for name, n in found.items() if n == before.get(name) != after.get(name)}
        return self._if_affordable({**found, **changes}) if changes else None

    def _nearer(self, found: Sizes, keeps_the_longest: bool) -> Iterator[Shapes]:
        """One dimension at a time, and then more and more of them. Heads are the likeliest to be restricted."""
        spec, given = self._suite.spec, self._suite.spec.sizes
        order = dict.fromkeys((*spec.widths, *spec.along, *spec.others, *spec.batch))
        names = [name for name in order if name in found and found[name] != given[name]]
        if keeps_the_longest and names:
            names.remove(max(names, key=found.__getitem__))
        aligned = {name: _rounded_up(found[name], math.gcd(given[name], _LARGEST_TILE)) for name in names}
        # Those that are equal in the examples go together, as the head sizes of keys and values do.
        groups = [
            [own for own in names if given[own] == given[name] and _is_of_a_kind(spec, own, name)] for name in names
        ]
        groups += [list(itertools.chain(*groups[:count])) for count in range(2, len(groups) + 1)]
        trials = [{name: sizes_to[name] for name in group} for group in groups for sizes_to in (aligned, given)]
        each = (self._if_affordable({**found, **trial}) for trial in trials)
        tried = {spec.shapes(found)}
        for shapes in filter(None, each):
            if shapes not in tried:
                tried.add(shapes)
                yield shapes

    def _if_affordable(self, found: Sizes) -> Shapes | None:
        suite = self._suite
        shapes = suite.spec.shapes(found)
        cost, of_the_examples = suite.cost(shapes), suite.cost(tuple(x.shape for x in suite.maker.examples))
        limits = map(max, sizes.ON_A_GPU, of_the_examples or sizes.ON_A_GPU)
        return shapes if cost and all(own <= most for own, most in zip(cost, limits, strict=True)) else None


def _is_of_a_kind(spec: Spec, first: str, second: str) -> bool:
    return any(first in kind and second in kind for kind in (spec.widths, spec.along, spec.others, spec.batch))


def _rounded_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step
