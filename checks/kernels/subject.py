"""A kernel on one device: runs a case, and says what an exception or a missing result means."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from checks.core.call import Role
from checks.core.case import EXAMPLE, PLAIN, SHAPE_FAMILIES, SIZE_FAMILIES, Case
from checks.core.errors import (
    TooLarge,
    Unsupported,
    UsageError,
    describe,
    first_line,
    is_out_of_memory,
    loses_the_device,
    mentions,
)
from checks.core.formats import is_floating
from checks.core.result import FATAL, REFUSED, Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function, Outcome, zeros_for_missing
from checks.judge import assertions
from checks.judge.verdict import fault_of_form
from checks.kernels.job import Job
from checks.kernels.placement import backend_of, placed
from checks.kernels.refusal import is_refusal
from checks.truth.expected import Expected

Announce = Callable[[str, Quantity, str], None]  # gets the case, quantity and device before the kernel runs
_LIBRARY_LACKS = (
    "not implemented",
    "not supported",
    "unsupported",
    "not defined for",
    "does not accept",
    "could not find device",
)
_NOT_FOR_JIT = ("tracer", "concretization")
_LONGEST_REASON = 200  # characters
_LARGE = {"huge", "giant", "full", "offset"}  # the families in which a full device is no fault of the kernel's
_WAYS_OF_CALLING = {"twice", "frozen", "overlapped"}
Found = TypeVar("Found")


class _Raised(NamedTuple):
    is_refusal: bool
    error: BaseException


class Subject:
    """Whatever needs a second look is decided on the plain case, so that no verdict depends on which others run."""

    def __init__(self, job: Job, function: Function, announce: Announce) -> None:
        self.job, self.function, self.device, self._announce = job, function, function.device, announce
        self.fatal: tuple[Quantity, Observation] | None = None  # the error after which its device is of no more use
        self._plain: dict[tuple[Quantity, Mode | None], Outcome | _Raised] = {}
        self._examples: dict[tuple[Quantity, Mode | None], bool] = {}  # whether they ran

    @property
    def can_run_again(self) -> bool:
        return self.fatal is None

    @functools.cached_property
    def plain_case(self) -> Case:
        return self._named(PLAIN)

    def _named(self, name: str) -> Case:
        case = next(self.job.suite.cases([name]))
        return placed(case, backend_of(self.job, case, self.device), with_tangents=True)

    def _call(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | _Raised:
        self._announce(case.name, quantity, self.device)
        try:
            return action()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) and case.families & _LARGE:
                raise TooLarge(first_line(error)) from None
            if loses_the_device(error):
                self.fatal = quantity, self._error(error, case)
            return _Raised(is_refusal(error, case), error.with_traceback(None))  # its frames would keep memory

    def _try(self, case: Case, quantity: Quantity, mode: Mode | None) -> Outcome | _Raised:
        if mode is Mode.POISONED:
            return self._call(case, quantity, lambda: self.function.run_poisoned(case, quantity))
        return self._call(case, quantity, lambda: self.function.run(case, quantity, mode is Mode.INFERENCE))

    def _on_plain_input(self, quantity: Quantity, mode: Mode | None = None) -> Outcome | _Raised:
        if (quantity, mode) not in self._plain:
            self._plain[quantity, mode] = self._try(self.plain_case, quantity, mode)
        return self._plain[quantity, mode]

    def run(self, case: Case, quantity: Quantity, mode: Mode | None = None) -> Outcome | Observation:
        """The outcome, or why there is none."""
        known = self._plain.get((quantity, mode))
        if isinstance(known, _Raised) and isinstance(known.error, Unsupported) and self._has_the_plain_form(case):
            return self._explain(known, case, quantity, mode)  # tracing it again would only cost time
        found = self._try(case, quantity, mode)
        if case.name == PLAIN and self._has_the_plain_form(case):  # and has not been shrunk
            self._plain.setdefault((quantity, mode), found)
        return found if isinstance(found, Outcome) else self._explain(found, case, quantity, mode)

    def attempt(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | Observation:
        """What an action that calls the kernel returns, or why it returns nothing."""
        found = self._call(case, quantity, action)
        if not isinstance(found, _Raised):
            return found
        if isinstance(found.error, Unsupported):
            return Observation.unsupported(f"In the case {case.name}: {first_line(found.error)[:_LONGEST_REASON]}")
        return self._explain(found, case, quantity, None)

    def _has_the_plain_form(self, case: Case) -> bool:
        return not case.layouts and [x.shape for x in case.arrays] == [x.shape for x in self.plain_case.arrays]

    def works(self, quantity: Quantity, mode: Mode | None = None) -> bool:
        """On the plain case."""
        return self.can_run_again and isinstance(self._on_plain_input(quantity, mode), Outcome)

    def has_mode(self, mode: Mode, expected: Expected) -> bool:
        """Poison costs a further run. A kernel that allocates nothing on the plain case gets it only at other sizes."""
        if mode is Mode.INFERENCE:
            return self.function.has_inference_mode
        if self.job.kernel is None or not self.function.can_be_poisoned or expected.backend is not HOST:
            return False
        plain = self._on_plain_input(expected.quantity, mode) if self.can_run_again else None
        return isinstance(plain, Outcome) and (plain.allocations > 0 or bool(expected.case.families & SIZE_FAMILIES))

    def _runs_the_examples(self, quantity: Quantity, mode: Mode | None) -> bool:
        if (quantity, mode) not in self._examples and self.job.examples and self.can_run_again:
            self._examples[quantity, mode] = isinstance(self._try(self._named(EXAMPLE), quantity, mode), Outcome)
        return self._examples.get((quantity, mode), False)

    def _is_a_gap(self, case: Case, quantity: Quantity, mode: Mode | None) -> bool:
        """Of a refusal. It must be about the form of a generated input, and some other form must have run."""
        if self.job.kernel is None and "grouped" not in case.families or EXAMPLE in case.families:
            return False
        if self.works(quantity, mode):
            return bool(case.families & (SHAPE_FAMILIES | _WAYS_OF_CALLING)) or not self._has_the_plain_form(case)
        is_like_them = [x.shape for x in case.arrays] == [x.shape for x in self.job.examples]
        return not is_like_them and self._runs_the_examples(quantity, mode)

    def _explain(self, raised: _Raised, case: Case, quantity: Quantity, mode: Mode | None) -> Observation:
        """A mode or dtype is lacking only if the plain case lacks it too. Failing on some inputs is an error."""
        error = raised.error
        if self.fatal:
            return self.fatal[1]
        reason = first_line(error)[:_LONGEST_REASON]
        if raised.is_refusal and self._is_a_gap(case, quantity, mode):
            return Observation.unsupported(reason).but(symptom=REFUSED)
        library_lacks = isinstance(error, NotImplementedError) or mentions(error, _LIBRARY_LACKS)
        says_lacking = isinstance(error, Unsupported) or (self.job.is_library and library_lacks)
        if says_lacking and not self.works(quantity, mode):
            if quantity is Quantity.GRAD and (self.job.wanted or self.function.wants_gradient(self.job.kernel)):
                message = (
                    f"A gradient is wanted, since an example or parameter requires one, but there is none: {reason}"
                )
                return Observation(Verdict.FAIL, Kind.MISSING, message)
            return Observation.unsupported(reason)
        seen = self._error(error, case)
        return seen.on_an_extreme_input() if case.extreme and self.works(quantity, mode) else seen

    def _error(self, error: BaseException, case: Case) -> Observation:
        """It names the input itself, which may be one that the shrinker made."""
        pairs = zip(self.function.call.arrays, case.arrays, strict=True)
        evidence = ["   ".join(f"{leaf.name}: shape {x.shape}" for leaf, x in pairs)]
        symptom = type(error).__name__
        if loses_the_device(error):
            evidence.append("After this error the device is of no more use to the process.")
            symptom = FATAL
        message = describe(error) + self._advice(error, case)
        return Observation(Verdict.ERROR, Kind.RAISED, message, evidence=tuple(evidence), symptom=symptom)

    def _advice(self, error: BaseException, case: Case) -> str:
        if self.job.kernel is None:
            return ""
        if any(word in describe(error).lower() for word in _NOT_FOR_JIT):
            return '\nIf it is not meant for jax.jit, name its framework: "jax.eager", "torch", "numpy" and so on.'
        if blamed := sorted(case.families & SHAPE_FAMILIES):
            return f"\nIf the kernel does not claim such inputs, skip {blamed[0]!r} or pin its shapes."
        return ""

    def side_effects(self, outcome: Outcome, expected: Expected) -> list[Observation]:
        """What it did wrong besides computing its results."""
        found = []
        if problem := assertions.wrong_place(outcome.places, self.device):
            found.append(fault_of_form(Kind.DEVICE, problem, expected))
        leaves = self.function.call.arrays
        for name in dict.fromkeys(leaves[i].name if i < len(leaves) else "the cotangent" for i in outcome.overwritten):
            message = f"The subject wrote to {name}, or just past it."
            found.append(fault_of_form(Kind.OVERWRITTEN, message, expected).but(symptom=name))
        for shape in outcome.overruns[:1]:
            message = f"The subject wrote past the end of an array of shape {shape} that it had allocated."
            found.append(fault_of_form(Kind.OVERWRITTEN, message, expected).but(symptom="overrun"))
        return found

    def values(self, outcome: Outcome, value: Expected) -> list[Any]:
        """With None for the outputs that a kernel may leave out, if it does."""
        found: list[Any] = list(outcome.values)
        optional = value.spec.optional_outputs
        if len(found) + len(optional) == len(value.like):
            for index in sorted(optional):
                found.insert(index, None)
        return found

    def derivatives(self, outcome: Outcome, expected: Expected) -> list[Any]:
        """One that is left out counts as zero. It is None for a target that the kernel never differentiates."""
        if len(outcome.derivatives) != len(expected.like):
            return list(outcome.derivatives)
        found: list[Any] = list(zeros_for_missing(outcome.derivatives, expected.like))
        if expected.quantity is Quantity.GRAD:
            for index, position in enumerate(expected.positions):
                is_never_given = not self.differentiates(position) and _is_blank(outcome.derivatives, index)
                if is_never_given or position in outcome.left_out:
                    found[index] = None
        return found

    def differentiates(self, position: int) -> bool:
        """Whether a gradient is due for this floating argument."""
        if self.function.call.arrays[position].role is not Role.TARGET or position in self.job.wanted:
            return True
        return not self._never_gives(sum(map(is_floating, self.plain_case.arrays[:position])))

    def _never_gives(self, index: int) -> bool:
        plain = self._on_plain_input(Quantity.GRAD) if self.can_run_again else None
        return not isinstance(plain, Outcome) or _is_blank(plain.derivatives, index)


def _is_blank(derivatives: Sequence[np.ndarray | None], index: int) -> bool:
    gradient = derivatives[index]
    return gradient is None or not (abs(np.asarray(gradient)) > 0).any()
