"""Runs the ways of each law, and says what has come of them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from checks.core.errors import Unsupported, UsageError, describe, is_out_of_memory, loses_the_device, mentions
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.frameworks.refusal import is_deliberate
from checks.frameworks.transforms import Part
from checks.laws import batching, blame, linearity, staging, wanted
from checks.laws.agreement import Agreement, is_close
from checks.laws.findings import Found, broken, not_checked, reason_of
from checks.laws.trial import Trial, Way

# Each law's ways, under the words with which a report says that they were not checked.
_WAYS: dict[Law, dict[str, Callable[[Trial], Iterable[Way]]]] = {
    Law.LINEARITY: {"linearity": linearity.ways},
    Law.WANTED: {"gradients of some arguments alone": wanted.ways},
    Law.BATCHING: {"vmap": batching.ways, "vmap of its derivatives": batching.ways_of_a_jacobian},
    Law.STAGING: {"jit, checkpoint and scan": staging.ways},
    Law.SHARDING: {"the same on one device": staging.ways_of_sharding},
    Law.CAPTURE: {"a CUDA graph": staging.ways_of_capture},
}
_SIMPLEST = {Law.BATCHING: "Under vmap", Law.STAGING: "Under jit"}  # without these, a law has no ways at all
_RESULTS = {Quantity.VALUE: "the value", Quantity.GRAD: "the gradient", Quantity.JVP: "the forward-mode derivative"}
_ACCIDENTS = ("unsupported operand", "not supported between", "not implemented for '")  # they only sound like a refusal
_MOST_GAPS = 3  # that a report gives for one law


class _Fault(NamedTuple):
    way: Way | None  # None if not even the simplest could be made
    quantity: Quantity
    seen: Observation


class _Law:
    """One law on one trial. Making it prepares its ways, so that those of several laws can be compiled together."""

    def __init__(self, trial: Trial, law: Law, agreement: Agreement) -> None:
        self._trial, self.law, self._agreement = trial, law, agreement
        self._ways: list[Way] = []
        self._passed: list[Way] = []
        self._gaps: dict[str, Observation] = {}  # the first for each reason
        self._errors: list[tuple[Way | None, Exception]] = []
        self._is_supported = True  # if not, it is not said to hold, whatever its further ways show
        for number, (what, ways) in enumerate(_WAYS[law].items()):
            try:
                self._ways += ways(trial)
            except Exception as error:
                self._is_supported &= number > 0
                self._note(what, None, error)

    def _note(self, what: str, way: Way | None, error: Exception) -> None:
        if isinstance(error, UsageError) or (loses_the_device(error) and not isinstance(error, Unsupported)):
            raise error
        is_meant = isinstance(error, Unsupported) or is_out_of_memory(error) or is_deliberate(error)
        may_be_lacking = self.law not in (Law.LINEARITY, Law.WANTED) and not mentions(error, _ACCIDENTS)
        if not is_meant and not (may_be_lacking and self._trial.transforms.says_unsupported(error)):
            self._errors.append((way, error))
        self._gaps.setdefault(reason_of(error), not_checked(what, error))

    def _fault_of(self, way: Way) -> tuple[Quantity, Observation] | None:
        return self._agreement.fault_in(list(way.claims(way.run())), way.quantity)

    def _tried(self, way: Way) -> _Fault | None:
        """A fault must show in a second run too, which is compiled as the user's own would be."""
        what = way.how[0].lower() + way.how[1:]
        try:
            found = way.run()
        except Exception as error:
            self._note(what, way, error)
            return self._tried(way.simpler()) if way.simpler else None
        try:
            fault = self._agreement.fault_in(list(way.claims(found)), way.quantity) and self._fault_of(way)
        except Unsupported as error:
            self._note(what, way, error)
            return None
        if fault is None:
            self._passed.append(way)
            return None
        quantity, seen = fault
        result = _RESULTS[quantity] + (f" of {seen.argument}" if seen.argument else "")
        plain = "a loop" if self.law is Law.BATCHING else "a plain call"
        message = f"{way.how}, {result} is not that of {plain}. {seen.message}".strip()
        return _Fault(way, quantity, broken(self.law, message, seen))

    @property
    def _claims_support(self) -> bool:
        """Whether an error that nobody meant is a fault. If only the framework's own ops raise it, it is a gap."""
        parts = {one.part for one in self._trial.hand_written}
        if self.law is Law.BATCHING and not self._trial.transforms.compiles:  # PyTorch batches only what asks for it
            return Part.BATCHING in parts
        return bool(parts) and self.law is not Law.CAPTURE

    def _raised(self) -> _Fault | None:
        if not self._errors or not self._claims_support:
            return None
        way, error = self._errors[0]
        message = f"{way.how if way else _SIMPLEST.get(self.law, 'So')}, it raises an error that a plain call does not."
        seen = Observation(Verdict.FAIL, Kind.RAISED, evidence=tuple(describe(error).splitlines()))
        return _Fault(way, way.quantity if way else Quantity.VALUE, broken(self.law, message, seen))

    def _located(self, fault: _Fault) -> Found:
        trial, written = self._trial, self._trial.hand_written
        suspects, branch = blame.suspects(written, self.law, fault.quantity), None
        if written and fault.way:
            plain = trial.computing(trial.transforms.flat, fault.way.quantity, trial.differentiated)
            right = [trial.transforms.prepared(plain, trial.case.operands(fault.way.quantity))]
            right += [way.run for way in self._passed[:1]]
            branch = blame.branch_taken(written, fault.way.run, right)
        seen = fault.seen.but(evidence=(*fault.seen.evidence, *blame.sentences(suspects, branch)))
        return Found(self.law, fault.quantity, seen, not branch and len({one.name for one in suspects}) > 1)

    def results(self) -> Iterator[Found]:
        """One fault or one pass, and the first gaps. A law that has no way for this function gives nothing."""
        fault = next(filter(None, map(self._tried, self._ways)), None) or self._raised()
        if fault:
            yield self._located(fault)
            return
        if self._passed and self._is_supported:
            yield Found(self.law, self._passed[0].quantity, Observation(Verdict.PASS))
        yield from (Found(self.law, Quantity.VALUE, seen) for seen in list(self._gaps.values())[:_MOST_GAPS])


def _is_repeatable(trial: Trial) -> bool:
    first, second = (trial.plain(case, trial.quantity) for case in (trial.case, dataclasses.replace(trial.case)))
    return all(a.shape == b.shape and is_close(a, b) for a, b in zip(first.values, second.values, strict=True))


def _of_custom_ops(trial: Trial) -> Iterator[Found]:
    chosen = trial.differentiated if trial.quantity is Quantity.GRAD else ()
    for seen in trial.transforms.custom_ops(trial.case, chosen):
        yield Found(
            Law.STAGING, Quantity.VALUE, broken(Law.STAGING, seen.message, seen) if seen.verdict.is_fault else seen
        )


class Laws:
    """These laws on one trial. Raises what a plain call of its function raises."""

    def __init__(self, trial: Trial, laws: Sequence[Law]) -> None:
        self.trial, agreements = trial, dict.fromkeys(Law, Agreement(trial))
        agreements[Law.LINEARITY] = Agreement(trial, is_one_program=True)
        self._is_repeatable = _is_repeatable(trial)
        self._laws = {law: _Law(trial, law, agreements[law]) for law in laws if law in _WAYS and self._is_repeatable}

    def results(self, law: Law) -> Iterator[Found]:
        if not self._is_repeatable:
            reason = Unsupported("two plain calls on the same arguments give different values")
            yield Found(law, Quantity.VALUE, not_checked("the laws", reason))
            return
        if law is Law.STAGING:
            yield from _of_custom_ops(self.trial)
        if law in self._laws:
            yield from self._laws[law].results()
