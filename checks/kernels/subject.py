"""A kernel on one device: runs a case, and says what an exception or a missing result means."""

import functools
import time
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
    without_frames,
)
from checks.core.formats import is_floating
from checks.core.result import FATAL, REFUSED, Observation
from checks.core.spec import Shapes
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function, Outcome
from checks.judge import slices
from checks.kernels.backends import placed
from checks.kernels.job import Job
from checks.kernels.placement import backend_of, prepared
from checks.kernels.refusal import is_refusal
from checks.truth.expected import Expected

Announce = Callable[..., None]  # gets the case, the quantity, the device and the shapes, before the kernel runs
_LIBRARY_LACKS = (
    "not implemented",
    "not supported",
    "unsupported",
    "not defined for",
    "does not accept",
    "doesn't handle types",
    "could not find device",
    "must be float32 or float64",
    "is not in the list of allowed values",
)
_NOT_FOR_JIT = ("tracer", "concretization")
_LONGEST_REASON = 200  # characters
_LARGE = {"huge", "giant", "full", "offset"}  # the families in which a full device is no fault of the kernel's
_WAYS_OF_CALLING = {"twice", "frozen", "overlapped"}
Found = TypeVar("Found")


class _Raised(NamedTuple):
    is_refusal: bool
    error: BaseException


class _Ran(NamedTuple):
    """All that is kept of a run, whose arrays may be large."""

    allocations: int
    blank: frozenset[int]  # the targets for which it gave no gradient, or zeros
    detached: Sequence[int]  # the values that have no gradient


def shapes_line(names: Sequence[str], shapes: Shapes) -> str:
    return "   ".join(f"{name}: shape {shape}" for name, shape in zip(names, shapes, strict=True))


class Subject:
    """Whatever needs a second look is decided on the plain case, so that no verdict depends on which others run."""

    def __init__(self, job: Job, function: Function, announce: Announce) -> None:
        self.job, self.function, self.device, self._announce = job, function, function.device, announce
        self.fatal: tuple[Quantity, Observation] | None = None  # the error after which its device is of no more use
        self._plain: dict[tuple[Quantity, Mode | None], _Ran | _Raised] = {}
        self.waits: dict[tuple[Shapes, Quantity], float] = {}  # seconds for the first call at each shape
        self._examples: dict[tuple[Quantity, Mode | None], bool] = {}  # whether they ran

    @property
    def can_run_again(self) -> bool:
        return self.fatal is None

    @functools.cached_property
    def _plain_block(self) -> Case:
        return next(self.job.suite.cases([PLAIN]))

    @property
    def plain_case(self) -> Case:
        return self._placed(self._plain_block)

    def _placed(self, case: Case) -> Case:
        backend = backend_of(self.job, case, self.device)
        return placed(case, backend, with_tangents=backend is HOST or self.job.has_large_tangents)

    @functools.cached_property
    def reference_has_a_gradient(self) -> bool:
        case = self._plain_block
        if self.job.truth.is_traced or not case.cotangents:
            return bool(case.cotangents)
        try:
            value = prepared(self.job, case, backend_of(self.job, case, self.device))
            return bool(slices.first(value.of(Quantity.GRAD), even_of_a_mean=True).truth)
        except (Unsupported, UsageError):
            return False

    @property
    def has_a_gradient(self) -> bool:
        """Whether there is one to compare."""
        return self.job.order > 0 and self.works(Quantity.GRAD) and self.reference_has_a_gradient

    def _call(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | _Raised:
        shapes, start = tuple(x.shape for x in case.arrays), time.monotonic()
        self._announce(case.name, quantity, self.device, shapes)
        try:
            found = action()
            self.waits.setdefault((shapes, quantity), time.monotonic() - start)
            return found
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) and (case.families & _LARGE or self.job.is_a_solution):
                raise TooLarge(first_line(error)) from None
            if loses_the_device(error):
                self.fatal = quantity, self._error(error, case)
            return _Raised(is_refusal(error, case), without_frames(error))

    def _try(self, case: Case, quantity: Quantity, mode: Mode | None) -> Outcome | _Raised:
        if mode is Mode.POISONED:
            return self._call(case, quantity, lambda: self.function.run_poisoned(case, quantity))
        return self._call(case, quantity, lambda: self.function.run(case, quantity, mode is Mode.INFERENCE))

    def _on_plain_input(
        self, quantity: Quantity, mode: Mode | None = None, at_hand: Case | None = None
    ) -> _Ran | _Raised:
        """If the case `at_hand` is the plain one, no second copy of it is made."""
        if (quantity, mode) not in self._plain:
            case = at_hand if at_hand and self._is_the_plain(at_hand) else self.plain_case
            self._remember(quantity, mode, self._try(case, quantity, mode))
        return self._plain[quantity, mode]

    def _remember(self, quantity: Quantity, mode: Mode | None, found: Outcome | _Raised) -> None:
        if isinstance(found, _Raised):
            self._plain.setdefault((quantity, mode), found)
            return
        floating = [i for i, x in enumerate(self._plain_block.arrays) if is_floating(x)]
        gradients = dict(zip(floating, found.derivatives, strict=False)) if quantity is Quantity.GRAD else {}
        targets = [i for i in gradients if self.function.call.arrays[i].role is Role.TARGET]
        blank = frozenset(i for i in targets if is_blank(gradients[i]))
        self._plain.setdefault((quantity, mode), _Ran(found.allocations, blank, found.detached))

    def run(self, case: Case, quantity: Quantity, mode: Mode | None = None) -> Outcome | Observation:
        """The outcome, or why there is none."""
        known = self._plain.get((quantity, mode))
        if isinstance(known, _Raised) and isinstance(known.error, Unsupported) and self._has_the_plain_form(case):
            return self._explain(known, case, quantity, mode)  # tracing it again would only cost time
        found = self._try(case, quantity, mode)
        if self._is_the_plain(case):
            self._remember(quantity, mode, found)
        return found if isinstance(found, Outcome) else self._explain(found, case, quantity, mode)

    def attempt(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | Observation:
        """What an action that calls the kernel returns, or why it returns nothing."""
        found = self._call(case, quantity, action)
        if not isinstance(found, _Raised):
            return found
        if isinstance(found.error, Unsupported):
            return Observation.unsupported(f"In the case {case.name}: {first_line(found.error)[:_LONGEST_REASON]}")
        return self._explain(found, case, quantity, None)

    def _is_the_plain(self, case: Case) -> bool:
        return case.name == PLAIN and self._has_the_plain_form(case)  # and has not been shrunk

    def _has_the_plain_form(self, case: Case) -> bool:
        return not case.layouts and [x.shape for x in case.arrays] == [x.shape for x in self._plain_block.arrays]

    def works(self, quantity: Quantity, mode: Mode | None = None) -> bool:
        """On the plain case."""
        return self.can_run_again and isinstance(self._on_plain_input(quantity, mode), _Ran)

    def has_mode(self, mode: Mode, expected: Expected) -> bool:
        """Poison costs a further run. A kernel that allocates nothing on the plain case gets it only at other sizes."""
        if mode is Mode.INFERENCE:
            return self.function.has_inference_mode
        if self.job.kernel is None or not self.function.can_be_poisoned:
            return False
        if expected.backend is not HOST and expected.case.name != PLAIN:
            return False
        plain = self._on_plain_input(expected.quantity, mode, expected.case) if self.can_run_again else None
        return isinstance(plain, _Ran) and (plain.allocations > 0 or bool(expected.case.families & SIZE_FAMILIES))

    def _runs_the_examples(self, quantity: Quantity, mode: Mode | None) -> bool:
        if (quantity, mode) not in self._examples and self.job.examples and self.can_run_again:
            self._examples[quantity, mode] = isinstance(self._try(self._example(), quantity, mode), Outcome)
        return self._examples.get((quantity, mode), False)

    def _example(self) -> Case:
        return self._placed(next(self.job.suite.cases([EXAMPLE])))

    def _is_a_gap(self, case: Case, quantity: Quantity, mode: Mode | None) -> bool:
        """Of a refusal. It must be about the form of a generated input, and some other form must have run."""
        if (self.job.kernel is None and "grouped" not in case.families) or EXAMPLE in case.families:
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
            if quantity is Quantity.GRAD and self.job.wants_a_gradient and self.reference_has_a_gradient:
                message = (
                    f"A gradient is wanted, since an example or parameter requires one, but there is none: {reason}"
                )
                return Observation(Verdict.FAIL, Kind.MISSING, message)
            return Observation.unsupported(reason)
        seen = self._error(error, case)
        return seen.on_an_extreme_input() if case.extreme and self.works(quantity, mode) else seen

    def _error(self, error: BaseException, case: Case) -> Observation:
        """It names the input itself, which may be one that the shrinker made."""
        evidence = [shapes_line(self.function.call.names, tuple(x.shape for x in case.arrays))]
        symptom = type(error).__name__
        if loses_the_device(error):
            evidence.append(
                "After this error the device is of no more use to the process. With isolate=True, the run goes on."
            )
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

    def detached_values(self) -> Sequence[int]:
        """The positions of the results through which it says that no gradient flows."""
        plain = self._on_plain_input(Quantity.GRAD) if self.can_run_again else None
        return plain.detached if isinstance(plain, _Ran) else ()

    def differentiates(self, position: int) -> bool:
        """Whether a gradient is due for this floating argument."""
        role = self.function.call.arrays[position].role
        if role is not Role.TARGET or position in self.job.wanted:
            return role is not Role.FIXED
        plain = self._on_plain_input(Quantity.GRAD) if self.can_run_again else None
        return isinstance(plain, _Ran) and position not in plain.blank


def is_blank(gradient: Any) -> bool:
    """Whether it is missing, or has no number but zero."""
    return gradient is None or not (abs(np.asarray(gradient)) > 0).any()
