"""Checks one point at every order, in float64 where the function allows it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from checks.core.errors import Unsupported, first_line
from checks.core.formats import FLOAT32, FLOAT64
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.model import Model
from checks.gradients import as_run
from checks.gradients.checker import Checker
from checks.gradients.point import Point
from checks.gradients.real_map import Arrays, RealMap, to_real
from refops.toolkit import widen

# A rule that is meant for float32 may carry constants and approximations that are good to float32 only.
_RTOL_IN_FLOAT64, _RTOL_IF_NARROW = 1e-7, 2e-5
# Two shares by which the arguments are moved: one that float32 cannot see, and one that it can.
_FINE, _COARSE = 2.0**-34, 2.0**-10


class Checked(NamedTuple):
    mode: Quantity  # VALUE, GRAD or JVP
    order: int
    seen: Observation


class Maps:
    """A model as the user runs it, and as it runs in float64, as far as it does."""

    def __init__(self, model: Model) -> None:
        self.model, own = model, model.given_arrays()
        self.given, self.native = list(map(to_real, own)), RealMap(model, own)
        self.names = [(leaf.name, np.iscomplexobj(x)) for leaf, x in zip(model.call.arrays, own, strict=True)]
        try:
            self.wide = self._widened(RealMap(model.widened(), list(map(widen, own))))
        except Exception:  # it insists on its own dtype
            self.wide = self.native

    def _widened(self, wide: RealMap) -> RealMap:
        centre = wide.values(self.given)
        with contextlib.suppress(Unsupported):  # its rule may insist on a dtype too
            wide.pull(self.given, centre)

        def moved(by: float, least: float) -> int:
            outputs = wide.values([x * (1 + by) for x in self.given])
            return sum(int(np.sum(np.abs(y - c) > least * np.abs(c))) for y, c in zip(outputs, centre, strict=True))

        # If most outputs that follow a coarse move ignore a fine one, it narrows in a callback or a custom kernel.
        narrows = moved(_FINE, 0) < moved(_COARSE, _COARSE / 16) / 4
        return wide.no_finer_than(FLOAT32 if narrows else None)

    def checker(self, arrays: Arrays, seed: int) -> Checker:
        rtol = _RTOL_IN_FLOAT64 if self.native.format == FLOAT64 else _RTOL_IF_NARROW
        return Checker(Point(self.wide, arrays, self.names, np.random.default_rng(seed)), rtol)

    def check(self, arrays: Arrays, order: int, seed: int) -> Iterator[Checked]:
        first = checker = self.checker(arrays, seed)
        for n in range(1, order + 1):
            found = [Checked(mode, n, seen) for mode, seen in checker.check()]
            if n == 1:
                found = [*self._as_run(checker, found[0].seen, arrays is self.given), *found]
            elif found[0].seen.verdict is not Verdict.UNSUPPORTED and n == 2:
                found += self._second_order_as_run(first.point)
            yield from found
            if n == order or any(seen.verdict is Verdict.FAIL for _, _, seen in found):
                return
            try:
                checker = checker.next_order()
            except Unsupported as error:
                yield Checked(Quantity.GRAD, n + 1, Observation.unsupported(first_line(error)))
                return

    def _as_run(self, checker: Checker, reverse: Observation, is_given: bool) -> Iterator[Checked]:
        """`reverse` is what the differences said of reverse mode."""
        native, point = self.native, checker.point
        if is_given:
            yield from (Checked(Quantity.VALUE, 1, seen) for seen in as_run.values_in_other_modes(native, point))
        if native is self.wide or reverse.verdict is Verdict.UNSUPPORTED:
            return
        try:
            gradients = as_run.own_gradient(native, point)
            found = as_run.overflow(native, point, *gradients)
            if is_given and not found and reverse.verdict is not Verdict.FAIL:
                found = as_run.compiled_gradient(native, point) or as_run.other_path(native, checker, *gradients)
        except Unsupported as error:
            found = [Observation(Verdict.FAIL, Kind.MISSING, f"It has a gradient only in float64: {first_line(error)}")]
        yield from (Checked(Quantity.GRAD, 1, seen) for seen in found)

    def _second_order_as_run(self, point: Point) -> list[Checked]:
        """Compiled code often has no second derivative, where the same code has one eagerly."""
        if self.model.uncompiled() is None:
            return []
        try:
            self.native.gradient(point.cotangents).pull(point.arrays, [np.ones(x.shape) for x in point.arrays])
        except Unsupported as error:
            message = (
                f"They were checked eagerly and in float64, but the code as it is run has none: {first_line(error)}"
            )
            return [Checked(Quantity.GRAD, 2, Observation.unsupported(message))]
        return []
