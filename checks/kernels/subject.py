"""A kernel on one device: runs a case, and says what an exception or a missing result means."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from checks.core.call import Role
from checks.core.case import PLAIN, SHAPE_FAMILIES, Case
from checks.core.errors import Unsupported, UsageError, describe, first_line, loses_the_device, mentions
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.function import Function, Outcome, zeros_for_missing
from checks.judge import assertions
from checks.judge.verdict import fault_of_form
from checks.kernels.job import Job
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


class Subject:
    """Whatever needs a second look is decided on the plain case, so that no verdict depends on which others run."""

    def __init__(self, job: Job, function: Function, announce: Announce) -> None:
        self.job, self.function, self.device, self._announce = job, function, function.device, announce
        self.has_lost_the_device = False
        self._plain: dict[tuple[Quantity, bool], Outcome | BaseException] = {}

    @property
    def can_run_again(self) -> bool:
        return not self.has_lost_the_device

    @functools.cached_property
    def plain_case(self) -> Case:
        return next(self.job.suite.cases([PLAIN]))

    def _attempt(self, case: Case, quantity: Quantity, inference: bool) -> Outcome | BaseException:
        self._announce(case.name, quantity, self.device)
        try:
            return self.function.run(case, quantity, inference)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            self.has_lost_the_device |= loses_the_device(error)
            return error.with_traceback(None)  # its frames would keep the kernel's memory

    def _on_plain_input(self, quantity: Quantity, inference: bool = False) -> Outcome | BaseException:
        if (quantity, inference) not in self._plain:
            self._plain[quantity, inference] = self._attempt(self.plain_case, quantity, inference)
        return self._plain[quantity, inference]

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome | Observation:
        """The outcome, or why there is none."""
        known = self._plain.get((quantity, inference))
        if isinstance(known, Unsupported) and self._has_the_plain_form(case):
            return self._explain(known, case, quantity, inference)  # tracing it again would only cost time
        found = self._attempt(case, quantity, inference)
        if case.name == PLAIN and self._has_the_plain_form(case):  # and has not been shrunk
            self._plain[quantity, inference] = found
        return found if isinstance(found, Outcome) else self._explain(found, case, quantity, inference)

    def _has_the_plain_form(self, case: Case) -> bool:
        return not case.layouts and [x.shape for x in case.arrays] == [x.shape for x in self.plain_case.arrays]

    def _works(self, quantity: Quantity, inference: bool) -> bool:
        return not self.can_run_again or isinstance(self._on_plain_input(quantity, inference), Outcome)

    def _explain(self, error: BaseException, case: Case, quantity: Quantity, inference: bool) -> Observation:
        """A mode or dtype is lacking only if the plain case lacks it too. Failing on some inputs is an error."""
        library_lacks = isinstance(error, NotImplementedError) or mentions(error, _LIBRARY_LACKS)
        says_lacking = isinstance(error, Unsupported) or (self.job.is_library and library_lacks)
        if says_lacking and not self._works(quantity, inference):
            reason = first_line(error)[:_LONGEST_REASON]
            if quantity is Quantity.GRAD and (self.job.wanted or self.function.wants_gradient(self.job.kernel)):
                message = (
                    f"A gradient is wanted, since an example or parameter requires one, but there is none: {reason}"
                )
                return Observation(Verdict.FAIL, Kind.MISSING, message)
            return Observation.unsupported(reason)
        message = describe(error) + self._advice(error, case)
        seen = Observation(Verdict.ERROR, Kind.RAISED, message, symptom=type(error).__name__)
        return seen.on_an_extreme_input() if case.extreme and self._works(quantity, inference) else seen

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
        return found

    def values(self, outcome: Outcome, value: Expected) -> list[np.ndarray | None]:
        """With None for the outputs that a kernel may leave out, if it does."""
        found: list[np.ndarray | None] = list(outcome.values)
        optional = value.spec.optional_outputs
        if len(found) + len(optional) == len(value.like):
            for index in sorted(optional):
                found.insert(index, None)
        return found

    def derivatives(self, outcome: Outcome, expected: Expected) -> list[np.ndarray | None]:
        """One that is left out counts as zero. It is None for a target that the kernel never differentiates."""
        if len(outcome.derivatives) != len(expected.like):
            return list(outcome.derivatives)
        found: list[np.ndarray | None] = list(zeros_for_missing(outcome.derivatives, expected.like))
        if expected.quantity is Quantity.GRAD:
            for index, position in enumerate(expected.positions):
                is_target = self.function.call.arrays[position].role is Role.TARGET and position not in self.job.wanted
                if is_target and _is_blank(outcome.derivatives, index) and self._never_gives(index):
                    found[index] = None
        return found

    def _never_gives(self, index: int) -> bool:
        plain = self._on_plain_input(Quantity.GRAD) if self.can_run_again else None
        return not isinstance(plain, Outcome) or _is_blank(plain.derivatives, index)


def _is_blank(derivatives: Sequence[np.ndarray | None], index: int) -> bool:
    gradient = derivatives[index]
    return gradient is None or not np.nan_to_num(gradient.astype(complex)).any()
