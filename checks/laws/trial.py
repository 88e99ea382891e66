"""What the laws are tried on, and the other ways of calling it that each law makes of that."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from checks.core.call import Role
from checks.core.case import Case, Operands
from checks.core.errors import Unsupported, first_line, loses_the_device
from checks.core.formats import Format, is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, zeros_for_missing
from checks.frameworks.transforms import Compute, Flat, Pending, Transforms, Written
from checks.truth.reference import Reference

ITEMS = 3  # different inputs of one shape. Two could not tell a batch that is reversed from one that is rotated.
MOST_APART = 6  # arrays or outputs that each get a way of their own. More are taken in groups.


class Claim(NamedTuple):
    """What some way gives for one case. A result that it does not give is None, or is left off the end."""

    case: Case
    values: Sequence[Any]
    derivatives: Sequence[Any] = ()  # for each floating array, or in forward mode for each floating output


@dataclasses.dataclass(frozen=True)
class Way:
    """Another way than the plain one to compute a quantity."""

    how: str  # as a sentence begins: "Under checkpoint"
    quantity: Quantity
    run: Pending
    claims: Callable[[Evaluation], Iterable[Claim]]  # takes what `run` returns apart
    simpler: Callable[[], "Way"] | None = None  # is tried instead, if the function does not support this one


@dataclasses.dataclass
class Trial:
    """A function with ITEMS cases of the same shapes. Each has cotangents, and a tangent for each array that moves."""

    transforms: Transforms
    cases: Sequence[Case]
    differentiated: Sequence[int]  # the positions of the arrays that have gradients
    own_pattern: Sequence[int]  # those of them for which the caller wants one
    reference: Reference  # its steps say how far rounding can move a result
    declared: Format | None = None  # the precision that the function is meant to have
    has_a_truth: bool = False  # whether the reference is another function, to which the plain call is held elsewhere
    quantities: Sequence[Quantity] = (Quantity.GRAD, Quantity.JVP)  # the derivatives that are asked about

    def __post_init__(self) -> None:
        self.function, self.case = self.transforms.function, self.cases[0]
        self.names = self.function.call.names
        self.floating = [i for i, x in enumerate(self.case.arrays) if is_floating(x)]
        self.plain = functools.cache(self._plain)
        self.mixed = functools.cache(self._mixed)

    def _plain(self, case: Case, quantity: Quantity) -> Evaluation:
        try:
            values, derivatives = self.transforms.plainly(case, quantity)
        except Exception as error:
            if case in self.cases or loses_the_device(error):
                raise
            raise Unsupported(
                f"a plain call raises on the other inputs that this takes, with {first_line(error)}"
            ) from None
        if quantity is Quantity.VALUE:
            return Evaluation(values)
        like = [x for x in (case.arrays if quantity is Quantity.GRAD else values) if is_floating(x)]
        return Evaluation(values, zeros_for_missing(derivatives, like))

    def _mixed(self, items: tuple[int, ...], directions: int) -> Case:
        """Each array comes from the case that `items` names for it, and the cotangents and tangents from another."""
        if set(items) == {directions}:
            return self.cases[directions]
        arrays = tuple(self.cases[item].arrays[i] for i, item in enumerate(items))
        return dataclasses.replace(self.cases[directions], arrays=arrays)

    def has(self, quantity: Quantity) -> bool:
        """Whether a plain call gives this derivative."""
        if quantity not in self.quantities or not self.differentiated or not self.case.cotangents:
            return False
        try:
            self.plain(self.case, quantity)
        except Unsupported:
            self.quantities = [own for own in self.quantities if own is not quantity]
            return False
        return True

    @functools.cached_property
    def quantity(self) -> Quantity:
        """The one that most ways compute: the gradient, where there is one."""
        return next(filter(self.has, (Quantity.GRAD, Quantity.JVP)), Quantity.VALUE)

    @functools.cached_property
    def hand_written(self) -> list[Written]:
        return self.transforms.hand_written(self.case)

    @property
    def tries_every_way(self) -> bool:
        """Many arrays get only the main ones. Where each is compiled, so do a long program and one without rules."""
        if self.transforms.compiles and self.transforms.is_slow_to_compile(self.case):
            return False
        return len(self.names) <= MOST_APART and (not self.transforms.compiles or bool(self.hand_written))

    def groups(self, positions: Sequence[int]) -> list[tuple[int, ...]]:
        """Each array by itself, if they are few. If not, a module's parameters go together, and the rest in halves."""
        if len(positions) <= MOST_APART:
            return [(i,) for i in positions]
        held = tuple(i for i in positions if self.function.call.arrays[i].role is Role.PARAMETER)
        others = [i for i in positions if i not in held]
        count = len(others) if len(others) <= MOST_APART else 2
        runs = [tuple(others[len(others) * n // count : len(others) * (n + 1) // count]) for n in range(count)]
        return [*runs, held] if held else runs

    def listed(self, positions: Sequence[int]) -> str:
        """Their names, for a sentence."""
        names = [self.names[i] for i in positions]
        if len(names) > MOST_APART:
            return f"{names[0]} and {len(names) - 1} more arrays"
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def placed(self, derivatives: Sequence[Any], quantity: Quantity, chosen: Sequence[int]) -> Sequence[Any]:
        """Gradients of the `chosen` arrays, as a Claim lists them."""
        if quantity is not Quantity.GRAD:
            return derivatives
        return list(map(dict(zip(chosen, derivatives, strict=True)).get, self.floating))

    def computing(self, flat: Flat, quantity: Quantity, chosen: Sequence[int]) -> Compute:
        return lambda operands: self.transforms.derive(flat, quantity, operands, chosen)

    def claims_for(self, case: Case, quantity: Quantity, chosen: Sequence[int]) -> Callable[[Evaluation], list[Claim]]:
        """Of a way that computes just this case."""
        return lambda found: [Claim(case, found.values, self.placed(found.derivatives, quantity, chosen))]

    def way(
        self, how: str, flat: Flat, quantity: Quantity, chosen: Sequence[int], operands: Operands, case: Case
    ) -> Way:
        """`flat` on the operands is to give what the plain function gives for the case."""
        run = self.transforms.prepared(self.computing(flat, quantity, chosen), operands)
        return Way(how, quantity, run, self.claims_for(case, quantity, chosen))
