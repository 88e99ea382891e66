"""Faults that one call cannot show: state that is shared, kept or spent between calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from checks.core.call import Role
from checks.core.case import Case
from checks.core.formats import is_floating
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.function import Evaluation, Outcome
from checks.judge.backends import placed
from checks.kernels.placement import backend_of
from checks.kernels.subject import Subject


class Stage(NamedTuple):
    """A result that has to be right, and how it came about."""

    how: str
    case: Case
    quantity: Quantity
    outcome: Outcome
    left_out: Sequence[int] = ()  # arguments whose gradient was not asked for


class _Calls:
    """A kernel's calls on arrays that outlive them."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self.subject, self.function, self.case = subject, subject.function, case
        self.other = self._placed(subject.job.suite.redrawn(case, 1))
        self.has_gradient = bool(case.cotangents) and subject.has_a_gradient

    def _put(self, case: Case) -> list[Any]:
        return self.function.laid_out(case.arrays, case.layouts)

    def _placed(self, case: Case) -> Case:
        backend = backend_of(self.subject.job, self.case, self.subject.device)
        return placed(case, backend, with_tangents=backend is HOST)

    def _fetch(self, found: Evaluation) -> Outcome:
        return self.function.fetch(found, like=self.case.arrays)

    def _begin(self, case: Case, frozen: int | None = None) -> tuple[Evaluation, Callable[[Case], Outcome]]:
        """The forward pass, and a function that runs a backward pass with the cotangents of a case."""
        floating = [i for i, x in enumerate(case.arrays) if is_floating(x)]
        chosen = [i for i in floating if i != frozen and self.subject.differentiates(i)]
        values, pull = self.function.begin(self._put(case), chosen)

        def backward(given: Case) -> Outcome:
            found = dict(zip(chosen, pull(given.cotangents, given.cotangent_layout), strict=True))
            return self._fetch(Evaluation(values, [found.get(i) for i in floating]))

        return Evaluation(values), backward

    def overlapped(self) -> Iterator[Stage]:
        fetch = self._fetch
        first, second = (self.function.value(self._put(case)) for case in (self.case, self.other))
        yield Stage("Read after a second call", self.case, Quantity.VALUE, fetch(first))
        yield Stage("In a second call", self.other, Quantity.VALUE, fetch(second))
        if self.has_gradient and self.function.keeps_state:
            (values, backward), (_, other_backward) = self._begin(self.case), self._begin(self.other)
            how = "With two calls in flight"
            yield Stage(how, self.case, Quantity.VALUE, fetch(values))
            yield Stage(how, self.case, Quantity.GRAD, backward(self.case))
            yield Stage(how, self.other, Quantity.GRAD, other_backward(self.other))

    def refilled(self) -> Iterator[Stage]:
        if not self.function.keeps_state:
            return
        arrays = self._put(self.case)
        self.function.value(arrays)
        for own, x in zip(arrays, self.other.arrays, strict=True):
            self.function.refill(own, x)
        outcome = self._fetch(self.function.value(arrays))
        yield Stage("With the same buffers, filled with other numbers", self.other, Quantity.VALUE, outcome)

    def streams(self) -> Iterator[Stage]:
        if found := self.function.without_waiting(self._put(self.other), self._put(self.case)):
            how = "Read on the caller's stream, which the kernel must neither overtake nor leave behind"
            yield Stage(how, self.case, Quantity.VALUE, self._fetch(found))

    def twice(self) -> Iterator[Stage]:
        """A kernel that may overwrite its arguments has spent them in its first backward pass."""
        if not (self.has_gradient and self.function.keeps_state) or self.function.call.writable:
            return
        layout, how = Layout.DENSE, "In a second backward pass"
        if "strided" in self.case.families:
            rank = max(g.ndim for g in self.case.cotangents)
            layout = Layout.SWAPPED if rank > 2 else Layout.TRANSPOSED if rank > 1 else Layout.STEPPED
            how += ", with a cotangent of another layout"
        later = self._placed(self.subject.job.suite.with_other_cotangents(self.case, layout))
        backward = self._begin(self.case)[1]
        backward(self.case)
        yield Stage(how, later, Quantity.GRAD, backward(later))

    def frozen(self) -> Iterator[Stage]:
        position, leaves = int(self.case.name.rpartition("arg")[2]), self.function.call.arrays
        others = [i for i, x in enumerate(self.case.arrays) if is_floating(x) and i != position]
        if self.has_gradient and any(leaves[i].role not in (Role.TARGET, Role.FIXED) for i in others):
            outcome = self._begin(self.case, position)[1](self.case)
            how = f"When {leaves[position].name} needs no gradient"
            yield Stage(how, self.case, Quantity.VALUE, outcome)
            yield Stage(how, self.case, Quantity.GRAD, outcome, [position])


_SEQUENCES = {
    "overlapped": _Calls.overlapped,
    "refilled": _Calls.refilled,
    "streams": _Calls.streams,
    "twice": _Calls.twice,
    "frozen": _Calls.frozen,
}
FAMILIES = set(_SEQUENCES)


def steps(subject: Subject, case: Case) -> list[Stage]:
    """Raises whatever the kernel does."""
    (family,) = case.families & FAMILIES
    calls = _Calls(subject, case)
    with subject.function.scope():
        return list(_SEQUENCES[family](calls))
