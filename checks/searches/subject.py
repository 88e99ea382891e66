"""A function under search: what it gives for many inputs, and what it should give."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case, Operands
from checks.core.errors import NoExactForm, TooLarge
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function, zeros_for_missing
from checks.searches.space import Space
from checks.truth.exact import NOTHING_ROUNDS, Known, exact_truth, settled, walk_of
from checks.truth.reference import Reference
from refops.toolkit import widen

BATCH = 512  # inputs in one call of an elementwise function. It is always the same, so that one compilation will do.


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
        likes, rng = reference.outputs(space.examples), np.random.default_rng(0)
        cotangents = [np.ones(y.shape) if y.size == 1 else rng.normal(size=y.shape) for y in likes]
        floating = [
            (i, g.astype(y.dtype)) for i, (g, y) in enumerate(zip(cotangents, likes, strict=True)) if is_floating(y)
        ]
        self._cotangents = tuple(g for _, g in floating) if quantity is Quantity.GRAD else ()
        # Those of the quantity's results that are measured.
        self.outputs = [i for i, _ in floating]
        if quantity is Quantity.GRAD:
            differentiated = [i for i, x in enumerate(space.examples) if is_floating(x)]
            self.outputs = [differentiated.index(variable.position) for variable in space.variables]

    def operands_at(self, row: np.ndarray) -> Operands:
        return Operands([x[0, ...] for x in self.space.in_their_dtypes(row[None])], self._cotangents)

    def _run(self, arrays: Sequence[np.ndarray], cotangents: Sequence[np.ndarray]) -> list[np.ndarray]:
        found = self.function.run(Case(GIVEN, tuple(arrays), tuple(cotangents)), self.quantity).of(self.quantity)
        if self.quantity is Quantity.GRAD:
            found = zeros_for_missing(found, list(filter(is_floating, arrays)))
        return [np.asarray(found[i]) for i in self.outputs]

    def results(self, rows: np.ndarray) -> list[np.ndarray]:
        """As the function gives them, in their own dtypes."""
        if not self._elementwise:
            samples = zip(*self.space.in_their_dtypes(rows), strict=True)
            found = [self._run(list(map(np.asarray, arrays)), self._cotangents) for arrays in samples]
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
        found = exact_truth(self._reference, self.quantity, self._like, self._stacks(rows), NOTHING_ROUNDS)
        return [found[i] for i in self.outputs]

    def ways(self, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """A hash of the way that each input takes through the function, and the work of one. Zeros if not known."""
        from checks.searches.ways import Ways

        hashes, work = np.zeros(len(rows), "uint64"), 0
        if self._own is None:
            return hashes, work
        backend, made = self._own.backend_for(HOST, self.space.examples), []

        def interpreter_for(samples: np.ndarray) -> Any:
            made.append((samples, Ways(len(samples), backend)))
            return made[-1][1]

        try:
            settled(interpreter_for, walk_of(self._own, self.quantity, self._like), self._stacks(rows), is_quick=True)
        except (NoExactForm, TooLarge):
            self._own = None
            return hashes, work
        for samples, ways in made:  # a group that has parted comes before its parts
            hashes[samples], work = ways.hashes, max(work, ways.work)
        return hashes, work
