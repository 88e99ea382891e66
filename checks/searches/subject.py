"""A function under search: what it gives for many inputs, and what it should give."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import GIVEN, Case, Operands
from checks.core.errors import NoExactForm, OutsideDomain, TooLarge, Unsupported
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function, zeros_for_missing
from checks.program.step import Tag
from checks.searches.space import Space
from checks.truth.boxes.box import BlackBox
from checks.truth.exact import NOTHING_ROUNDS, Known, settled, walk_of
from checks.truth.reference import Reference
from refops.toolkit import widen

BATCH = 512  # inputs in one call of an elementwise function. It is always the same, so that one compilation will do.
MOST_WORK = 2**24  # operations on balls for one search, which take a quarter of a minute
_MOST_TURNS = 2**10  # of a loop. Libraries end their series sooner.


class Walked(NamedTuple):
    hashes: np.ndarray  # for each input, of the way that it takes
    endless: np.ndarray  # whether a loop was cut short, or it is not known where it ends
    work: int  # for one input


class Subject:
    """One quantity of `function`, held to `reference`. `own` has the function's own steps, if they can be seen.

    An `elementwise` function is called on many samples at once.
    """

    def __init__(
        self,
        function: Function,
        quantity: Quantity,
        space: Space,
        reference: Reference,
        own: Reference | None,
        elementwise: bool,
    ) -> None:
        self.function, self.quantity, self.space = function, quantity, space
        self._reference, self._own, self._elementwise = reference, own, elementwise
        self.work = 0  # that exact arithmetic has taken so far
        self.uses_mpmath = isinstance(reference, BlackBox) and reference.is_right_to_the_last_place
        self.is_slow = self.uses_mpmath or not elementwise
        likes, rng = reference.outputs(space.examples), np.random.default_rng(0)
        cotangents = [np.ones(y.shape) if y.size == 1 else rng.normal(size=y.shape) for y in likes]
        floating = [
            (i, g.astype(y.dtype)) for i, (g, y) in enumerate(zip(cotangents, likes, strict=True)) if is_floating(y)
        ]
        self._cotangents = tuple(g for _, g in floating) if quantity is Quantity.GRAD else ()
        # Those of the quantity's results that are measured, and the shape of each.
        self.outputs, self.shapes = [i for i, _ in floating], [g.shape for _, g in floating]
        if quantity is Quantity.GRAD:
            differentiated = [i for i, x in enumerate(space.examples) if is_floating(x)]
            self.outputs = [differentiated.index(variable.position) for variable in space.variables]
            self.shapes = [space.examples[variable.position].shape for variable in space.variables]

    def operands_at(self, row: np.ndarray) -> Operands:
        return Operands([x[0, ...] for x in self.space.in_their_dtypes(row[None])], self._cotangents)

    def _run(self, arrays: Sequence[np.ndarray], cotangents: Sequence[np.ndarray]) -> list[np.ndarray]:
        found = self.function.run(Case(GIVEN, tuple(arrays), tuple(cotangents)), self.quantity).of(self.quantity)
        if self.quantity is Quantity.GRAD:
            found = zeros_for_missing(found, list(filter(is_floating, arrays)))
        return [np.asarray(found[i]) for i in self.outputs]

    def _run_one(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Where it raises, and not for the examples too, it has given no number."""
        try:
            return self._run(arrays, self._cotangents)
        except Exception:
            return [np.full_like(y, np.nan) for y in self._run(self.space.examples, self._cotangents)]

    def results(self, rows: np.ndarray) -> list[np.ndarray]:
        """As the function gives them, in their own dtypes."""
        if not self._elementwise:
            samples = zip(*self.space.in_their_dtypes(rows), strict=True)
            found = [self._run_one(list(map(np.asarray, arrays))) for arrays in samples]
            return list(map(np.stack, zip(*found, strict=True)))
        padded = np.resize(rows, (-(-len(rows) // BATCH) * BATCH, rows.shape[1]))
        batches = zip(*(x.reshape(-1, BATCH) for x in self.space.in_their_dtypes(padded)), strict=True)
        found = [self._run(arrays, [np.ones(BATCH, g.dtype) for g in self._cotangents]) for arrays in batches]
        return [np.concatenate(own)[: len(rows)] for own in zip(*found, strict=True)]

    @functools.cached_property
    def _like(self) -> Operands:
        return Operands(self.space.examples, self._cotangents)

    def _stacks(self, rows: np.ndarray) -> list[np.ndarray]:
        return [*self.space.stacks(rows), *(widen(g)[None] for g in self._cotangents)]

    def truth(self, rows: np.ndarray) -> list[Known]:
        if isinstance(self._reference, BlackBox):
            return self._of_a_black_box(self._reference, rows)
        try:
            found = self._walk(self._reference, rows, notes_ways=False, is_quick=False)[0]
        except (OutsideDomain, Unsupported):
            if rows is self.space.example or not self._at_the_example:  # that raises if no input has a truth
                raise
            return self._in_halves(rows)
        return [found[i] for i in self.outputs]

    def _in_halves(self, rows: np.ndarray) -> list[Known]:
        """The reference raises for some of these inputs, as a factorisation may. Those have no truth."""
        if len(rows) == 1:
            return [Known(y.nearest * np.nan, y.rest, y.is_known) for y in self._at_the_example]
        halves = [self.truth(own) for own in np.array_split(rows, 2)]
        return [Known(*map(np.concatenate, zip(a, b, strict=True))) for a, b in zip(*halves, strict=True)]

    @functools.cached_property
    def _at_the_example(self) -> list[Known]:
        return self.truth(self.space.example)

    def _of_a_black_box(self, box: BlackBox, rows: np.ndarray) -> list[Known]:
        """Its results are all that is known, to float64's last place at best."""
        if self.quantity is not Quantity.VALUE:
            raise Unsupported("a black box has no derivative that is right to the last place")
        stacks = [np.broadcast_to(x, (len(rows), *x.shape[1:])) for x in self.space.stacks(rows)]
        if box.spec.elementwise:
            found = box.values(stacks)
        else:
            found = list(map(np.stack, zip(*map(box.values, zip(*stacks, strict=True)), strict=True)))
        return [Known(found[i], np.zeros_like(found[i]), np.ones(found[i].shape, bool)) for i in self.outputs]

    def _walk(
        self, reference: Reference, rows: np.ndarray, notes_ways: bool, is_quick: bool
    ) -> tuple[list[Known], list[Any]]:
        """In exact arithmetic. With the results come the groups of samples that were run, and their interpreters.

        A quick walk keeps to the first precision.
        """
        from checks.searches.ways import Ways
        from checks.truth.in_balls import InBalls

        backend, made = reference.backend_for(HOST, self.space.examples), []

        def interpreter_for(samples: np.ndarray) -> InBalls:
            interpreter = (Ways if notes_ways else InBalls)(len(samples), backend, NOTHING_ROUNDS)
            interpreter.most_turns = _MOST_TURNS
            made.append((samples, interpreter))
            return interpreter

        def spent() -> int:
            return sum(one.effort for _, one in made)

        def may_go_on() -> bool:
            return not is_quick and spent() < MOST_WORK / 4

        found = settled(interpreter_for, walk_of(reference, self.quantity, self._like), self._stacks(rows), may_go_on)
        self.work += spent()
        return found, made

    def ways(self, rows: np.ndarray, is_quick: bool = True) -> Walked:
        """What the function's own steps show. Nothing, if they cannot be seen."""
        hashes, endless, work = np.zeros(len(rows), "uint64"), np.zeros(len(rows), bool), 0
        try:
            for samples, ways in self._walk(self._own, rows, True, is_quick)[1] if self._own else ():
                hashes[samples], endless[samples] = ways.hashes, ways.endless | ways.given_up  # later runs count
                work = max(work, ways.work // len(samples))
        except (OutsideDomain, Unsupported):
            pass
        except (NoExactForm, TooLarge):
            self._own = None
        return Walked(hashes, endless, work)

    def never_ending(self, rows: np.ndarray, truths: Sequence[Known]) -> np.ndarray:
        """The inputs at which a loop may take too many turns. The function is not called there, lest it hang."""
        if self._own is None or Tag.BRANCHES not in self._own.survey(self.space.examples).tags:
            return np.zeros(len(rows), bool)
        if self._own is self._reference:
            return ~np.all([y.is_known.reshape(len(rows), -1).all(1) for y in truths], 0)
        return self.ways(rows, is_quick=False).endless
