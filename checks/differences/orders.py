"""Checks one point at every order, in float64 where the function allows it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from checks.core.case import Like
from checks.core.errors import Unsupported, first_line
from checks.core.formats import FLOAT64, Format
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import as_run
from checks.differences.blocks import Blocks
from checks.differences.checker import Checker
from checks.differences.own_dtype import OWN_DTYPE, OwnDtype, allowed_departure, passes
from checks.differences.point import Point, element_of, off_its_bounds
from checks.differences.real_map import Arrays, RealMap, in_parts, to_real
from checks.differences.solvers import BEYOND_THE_TOLERANCE
from checks.differences.widest import widest
from checks.frameworks.model import Model
from checks.program.step import Tag

# A rule that is meant for float32 may carry constants and approximations that are good to float32 only.
_RTOL_IN_FLOAT64, _RTOL_IF_NARROW = 1e-7, 2e-5
# Elements, in all arguments or all outputs. A search among single elements holds some twenty copies of them.
_MOST_ELEMENTS = 2**22


class Checked(NamedTuple):
    mode: Quantity  # VALUE, GRAD or JVP
    order: int
    seen: Observation


class Maps:
    """A model as the user runs it, and as it runs in float64, as far as it does."""

    def __init__(
        self, model: Model, has_conventions: bool = False, is_one_rule: bool = False, declared: Format | None = None
    ) -> None:
        self.model, self.declared, own = model, declared, model.given_arrays()
        self.given = list(map(in_parts, own))
        self.native = RealMap(model, self.given, [Like(x.shape, x.dtype) for x in own])
        self.names = [(leaf.name, np.iscomplexobj(x)) for leaf, x in zip(model.call.arrays, own, strict=True)]
        self.is_large = max(sum(x.size for x in group) for group in (own, self.native.outputs)) > _MOST_ELEMENTS
        self.wide = widest(self.native, self.given)
        self._has_conventions, self._is_one_rule = has_conventions, is_one_rule

    @property
    def own_format(self) -> Format:
        """The coarsest that the function may round to, as the user runs it."""
        return self.native.no_finer_than(as_run.products_format(self.native)).no_finer_than(self.declared).format

    @property
    def format_of_constants(self) -> Format:
        """Steps that were traced in a narrow dtype and run in float64 still have the constants of that dtype."""
        return (self.wide.survey.computed if self.wide.format == FLOAT64 else None) or FLOAT64

    @property
    def _stated_error(self) -> float:
        return self.declared.stated_error if self.declared else 0.0

    def _point(self, map: RealMap, arrays: Arrays, rng: np.random.Generator) -> Point:
        map = map.with_true_slopes() if self._has_conventions else map
        if not self.is_large:
            pairs = zip(arrays, self.model.call.arrays, strict=True)
            return Point(
                map, [off_its_bounds(to_real(x), leaf.domain, map.format) for x, leaf in pairs], self.names, rng
            )
        blocks = Blocks(map, arrays, rng)
        return Point(blocks, blocks.centre, self.names, rng)

    def checker(self, arrays: Arrays, seed: int) -> Checker:
        rtol = _RTOL_IN_FLOAT64 if self.native.format == FLOAT64 else _RTOL_IF_NARROW
        rtol = max(rtol, self.format_of_constants.eps)
        mesh = self.model.mesh_sizes(self.native.like)
        may_be_a_solver = Tag.BRANCHES in self.native.survey.tags or self.native.survey.reads_values
        point = self._point(self.wide, arrays, np.random.default_rng(seed))
        return Checker(point, max(rtol, self._stated_error), mesh, self._stated_error, may_be_a_solver)

    def check(self, arrays: Arrays, order: int, seed: int) -> Iterator[Checked]:
        first = checker = self.checker(arrays, seed)
        for n in range(1, order + 1):
            found = [Checked(mode, n, seen) for mode, seen in checker.check()]
            if n == 1:
                found = [*self._as_run(checker, found[0].seen, arrays), *found]
            elif found[0].seen.verdict is not Verdict.UNSUPPORTED and n == 2:
                found += self._second_order_as_run(arrays, first.point.whole_cotangents())
            yield from found
            if n == order or any(seen.verdict is Verdict.FAIL for _, _, seen in found):
                return
            try:
                checker = checker.next_order()
            except Unsupported as error:
                yield Checked(Quantity.GRAD, n + 1, Observation.unsupported(first_line(error)))
                return

    def _as_run(self, checker: Checker, reverse: Observation, arrays: Arrays) -> Iterator[Checked]:
        """`reverse` is what the differences said of reverse mode."""
        point, is_given = checker.point, arrays is self.given
        if isinstance(point.map, Blocks):
            point.map.release()
        modes = as_run.Modes(self.native, self.wide if self.is_large else None, arrays, point.whole_cotangents())
        if is_given:
            yield from (Checked(Quantity.VALUE, 1, seen) for seen in modes.values())
        is_right = is_given and reverse.verdict is not Verdict.FAIL
        if self.native is self.wide or reverse.verdict is Verdict.UNSUPPORTED:
            return
        try:
            if found := self._in_own_dtype(checker, arrays, modes if is_right else None):
                yield Checked(Quantity.GRAD, 1, found)
        except Unsupported as error:
            message = f"It has a gradient only in float64: {first_line(error)}"
            yield Checked(Quantity.GRAD, 1, Observation(Verdict.FAIL, Kind.MISSING, message))

    def _in_own_dtype(self, checker: Checker, arrays: Arrays, modes: as_run.Modes | None) -> Observation | None:
        """Without `modes`, only whether it overflows."""
        native, note = self.native.no_finer_than(self.own_format), None
        for i, cotangents in enumerate(passes(checker.point.whole_cotangents(), native.format)):
            own = OwnDtype(native, self.wide, arrays, cotangents, [name for name, _ in self.names])
            found = self._overflow(own, arrays) if checker.point.is_defined else None
            if modes and not found:
                found = (modes.compiled_gradient() if i == 0 else None) or self._departure(own, native, checker)
            if found and found.verdict is Verdict.FAIL:
                return found
            note = note or found
        return note

    def _overflow(self, own: OwnDtype, arrays: Arrays) -> Observation | None:
        found = own.overflow()
        if found is None:
            return None
        i, index, numbers = found
        message = "The gradient is not finite in the arguments' own dtype, though the value is."
        evidence = f"{element_of(*self.names[i], arrays[i], index)}   {numbers}"
        return Observation(Verdict.FAIL, Kind.NAN, message, argument=self.names[i][0], evidence=(evidence,))

    def _departure(self, own: OwnDtype, native: RealMap, checker: Checker) -> Observation | None:
        """Where float64 cannot vouch for the function in its own dtype, differences are taken there too."""
        found = own.departure(
            checker.point.rng, self._is_one_rule, self.is_large, BEYOND_THE_TOLERANCE * self._stated_error
        )
        if found is None or found.verdict is Verdict.FAIL or self.is_large:
            return found
        point = dataclasses.replace(checker.point, map=native.with_true_slopes() if self._has_conventions else native)
        there = dataclasses.replace(checker.at(point), rtol=max(checker.rtol, allowed_departure(native.format)))
        seen = there.reverse_mode(point.gradient(point.x))
        if seen.kind is Kind.INACCURATE:
            return seen.but(message=f"In the arguments' own dtype, as it is run: {seen.message}", symptom=OWN_DTYPE)
        return None if seen.kind is Kind.LOOSE else found

    def _second_order_as_run(self, arrays: Arrays, cotangents: Arrays) -> list[Checked]:
        """Compiled code often has no second derivative, where the same code has one eagerly."""
        if self.model.uncompiled() is None:
            return []
        try:
            self.native.gradient(cotangents).pull(arrays, [np.ones_like(x) for x in arrays])
        except Unsupported as error:
            message = (
                f"They were checked eagerly and in float64, but the code as it is run has none: {first_line(error)}"
            )
            return [Checked(Quantity.GRAD, 2, Observation.unsupported(message))]
        return []
