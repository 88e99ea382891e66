"""A kernel on one device: runs a case, and says what an exception or a missing result means."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from checks.cases.plan import Entry
from checks.core.call import Role
from checks.core.case import EXAMPLE, PLAIN, SHAPE_FAMILIES, SIZE_FAMILIES, Case
from checks.core.errors import (
    OutsideDomain,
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
from checks.core.result import FATAL, OUTSIDE, REFUSED, Observation
from checks.core.spec import Shapes
from checks.core.words import Effort, Kind, Mode, Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.function import Function, Outcome
from checks.frameworks.refusal import is_refusal, says_no_derivative
from checks.frameworks.triton import without_huge_blocks
from checks.judge import slices
from checks.judge.backends import placed
from checks.kernels.control import Control
from checks.kernels.domain import require_inside
from checks.kernels.fitting import Fitter
from checks.kernels.job import Job
from checks.kernels.placement import backend_of, prepared
from checks.kernels.tuning import Tuning
from checks.truth.expected import Expected

Announce = Callable[..., None]  # gets the case, the quantity, the device, and any shapes and configurations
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
    says_no_derivative: bool
    error: BaseException


class _Ran(NamedTuple):
    """All that is kept of a run, whose arrays may be large."""

    allocations: int
    blank: frozenset[int]  # the targets for which it gave no gradient, or zeros
    detached: Sequence[int]  # the values that have no gradient


def _shapes_of(case: Case) -> Shapes:
    return tuple(x.shape for x in case.arrays)


def shapes_line(names: Sequence[str], shapes: Shapes) -> str:
    return "   ".join(f"{name}: shape {shape}" for name, shape in zip(names, shapes, strict=True))


class Subject:
    """Whatever needs a second look is decided on the plain case, so that no verdict depends on which others run.

    But the examples are judged before any other input is tried, and so are their own `anchor`.
    """

    def __init__(self, job: Job, function: Function, announce: Announce) -> None:
        self.job, self.function, self.device, self._announce = job, function, function.device, announce
        self.fatal: tuple[Quantity, Observation] | None = None  # the error after which its device is of no more use
        self.control, self.fitter = Control(job, self.device), Fitter(job.suite, self._complaint)
        self.tuning = Tuning(job)  # a run gives all its subjects the same
        self.lacks_derivatives = False  # a wrong one has turned out to come of a kernel that has only a forward pass
        self.anchor = PLAIN  # the case that second looks are taken at
        self._anchors: dict[tuple[str, Quantity, Mode | None], _Ran | _Raised] = {}
        self._blocks: dict[str, Case] = {}

    @property
    def can_run_again(self) -> bool:
        return self.fatal is None

    def _block(self, name: str) -> Case:
        """The plain case or the examples, before they are placed."""
        if name not in self._blocks:
            case = self.job.suite.case(self.fitter.fitted(next(self.job.suite.entries([name]))))
            assert case
            self._blocks[name] = case
        return self._blocks[name]

    @property
    def plain_case(self) -> Case:
        return self._placed(self._block(PLAIN))

    def _complaint(self, entry: Entry) -> Observation | None:
        """Why the kernel gives no value at these shapes, if it gives one for the examples."""
        case = self.job.suite.case(entry)
        if case is None or not self.can_run_again:
            return None
        try:
            if not all(map(is_floating, case.arrays)):  # an index that the reference refuses could kill the device
                require_inside(prepared(self.job, case, backend_of(self.job, case, self.device)))
            with self.tuning.aside(entry.shapes) as turn:
                found = self._try(self._placed(case), Quantity.VALUE, None)
        except OutsideDomain as error:
            return Observation.unsupported(str(error)).but(symptom=OUTSIDE)
        except TooLarge:  # the case itself will say so
            return None
        if isinstance(found, Outcome) or not self._runs(EXAMPLE, Quantity.VALUE, None):
            return None
        if found.is_refusal:
            seen = Observation.unsupported(first_line(found.error)[:_LONGEST_REASON]).but(symptom=REFUSED)
        else:
            seen = self._error(found.error, case)
        sizes = self.job.suite.spec.sizes_or_axes(self.function.call.names, case.arrays)
        return seen.but(sizes=sizes, configs=turn.launched)

    def _placed(self, case: Case) -> Case:
        backend = backend_of(self.job, case, self.device)
        return placed(case, backend, with_tangents=backend is HOST or self.job.has_large_tangents)

    @functools.cached_property
    def reference_has_a_gradient(self) -> bool:
        case = self._block(self.anchor)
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
        return (
            self.job.order > 0
            and self.works(Quantity.GRAD)
            and self.reference_has_a_gradient
            and not self.lacks_derivatives
        )

    def _call(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | _Raised:
        announce = functools.partial(self._announce, case.name, quantity, self.device, _shapes_of(case))
        announce(self.tuning.turn.launched)
        is_chosen_by_refops = "huge" in case.families and not self.job.only and self.job.effort is not Effort.THOROUGH
        try:
            with (
                self.tuning.taken_over(announce),
                without_huge_blocks() if is_chosen_by_refops else contextlib.nullcontext(),
            ):
                return action()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) and (case.families & _LARGE or self.job.is_a_solution):
                raise TooLarge(first_line(error)) from None
            if loses_the_device(error):
                self.fatal = quantity, self._error(error, case).but(configs=dict(self.tuning.turn.launched))
            return _Raised(is_refusal(error, case), says_no_derivative(error), without_frames(error))

    def _try(self, case: Case, quantity: Quantity, mode: Mode | None) -> Outcome | _Raised:
        if mode is Mode.POISONED:
            return self._call(case, quantity, lambda: self.function.run_poisoned(case, quantity))
        return self._call(case, quantity, lambda: self.function.run(case, quantity, mode is Mode.INFERENCE))

    def _on_the_anchor(
        self, quantity: Quantity, mode: Mode | None = None, at_hand: Case | None = None, name: str = ""
    ) -> _Ran | _Raised:
        """Or on the case of this `name`. If that is the one `at_hand`, no second copy of it is made."""
        key = name or self.anchor, quantity, mode
        if key not in self._anchors:
            case = at_hand if at_hand and self._is_the_anchor(at_hand) else self._placed(self._block(key[0]))
            with self.tuning.aside(_shapes_of(case)):
                self._remember(case, quantity, mode, self._try(case, quantity, mode))
        return self._anchors[key]

    def _remember(self, case: Case, quantity: Quantity, mode: Mode | None, found: Outcome | _Raised) -> None:
        if isinstance(found, Outcome):
            floating = [i for i, x in enumerate(case.arrays) if is_floating(x)]
            gradients = dict(zip(floating, found.derivatives, strict=False)) if quantity is Quantity.GRAD else {}
            targets = [i for i in gradients if self.function.call.arrays[i].role is Role.TARGET]
            blank = frozenset(i for i in targets if is_blank(gradients[i]))
            self._anchors.setdefault((case.name, quantity, mode), _Ran(found.allocations, blank, found.detached))
        else:
            self._anchors.setdefault((case.name, quantity, mode), found)

    def run(self, case: Case, quantity: Quantity, mode: Mode | None = None) -> Outcome | Observation:
        """The outcome, or why there is none."""
        known = self._anchors.get((self.anchor, quantity, mode))
        if isinstance(known, _Raised) and isinstance(known.error, Unsupported) and self._has_the_anchors_form(case):
            return self._explain(known, case, quantity, mode)  # tracing it again would only cost time
        found = self._try(case, quantity, mode)
        if self._is_the_anchor(case):
            self._remember(case, quantity, mode, found)
        return found if isinstance(found, Outcome) else self._explain(found, case, quantity, mode)

    @functools.cached_property
    def has_only_a_forward_pass(self) -> bool:
        """And nobody has asked for more. Then the derivatives that its framework returns are not the kernel's."""
        if self.job.wants_a_gradient or self.job.kernel is None or self.job.is_a_solution:
            return False
        case = self._placed(self._block(self.anchor))
        with self.tuning.aside(_shapes_of(case)):
            return self._call(case, Quantity.GRAD, lambda: self.function.has_only_a_forward_pass(case.arrays)) is True

    def attempt(self, case: Case, quantity: Quantity, action: Callable[[], Found]) -> Found | Observation:
        """What an action that calls the kernel returns, or why it returns nothing."""
        found = self._call(case, quantity, action)
        if not isinstance(found, _Raised):
            return found
        if isinstance(found.error, Unsupported):
            return Observation.unsupported(f"In the case {case.name}: {first_line(found.error)[:_LONGEST_REASON]}")
        return self._explain(found, case, quantity, None)

    def _is_the_anchor(self, case: Case) -> bool:
        return case.name == self.anchor and self._has_the_anchors_form(case)  # and has not been shrunk

    def _has_the_anchors_form(self, case: Case) -> bool:
        anchor = self._block(self.anchor)
        return case.layouts == anchor.layouts and [x.shape for x in case.arrays] == [x.shape for x in anchor.arrays]

    def works(self, quantity: Quantity, mode: Mode | None = None) -> bool:
        """On the anchor."""
        return self._runs(self.anchor, quantity, mode)

    def _runs(self, name: str, quantity: Quantity, mode: Mode | None) -> bool:
        return self.can_run_again and isinstance(self._on_the_anchor(quantity, mode, name=name), _Ran)

    def has_mode(self, mode: Mode, expected: Expected) -> bool:
        """Poison costs a further run. A kernel that allocates nothing on the plain case gets it only at other sizes."""
        if mode is Mode.INFERENCE:
            return self.function.has_inference_mode
        if self.job.kernel is None or not self.function.can_be_poisoned:
            return False
        # What a configuration leaves unwritten may still hold the right numbers of the one before it.
        has_each_config = self.job.configs and "ragged" in expected.case.families
        if expected.backend is not HOST and expected.case.name not in (PLAIN, EXAMPLE) and not has_each_config:
            return False
        plain = self._on_the_anchor(expected.quantity, mode, expected.case) if self.can_run_again else None
        return isinstance(plain, _Ran) and (plain.allocations > 0 or bool(expected.case.families & SIZE_FAMILIES))

    def _is_a_gap(self, case: Case, quantity: Quantity, mode: Mode | None) -> bool:
        """Of a refusal. It must be about the form of a generated input, and some other form must have run."""
        if (self.job.kernel is None and "grouped" not in case.families) or EXAMPLE in case.families:
            return False
        if self.works(quantity, mode):
            return bool(case.families & (SHAPE_FAMILIES | _WAYS_OF_CALLING)) or not self._has_the_anchors_form(case)
        is_like_them = [x.shape for x in case.arrays] == [x.shape for x in self.job.examples]
        return not is_like_them and bool(self.job.examples) and self._runs(EXAMPLE, quantity, mode)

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
        if quantity is not Quantity.VALUE and raised.says_no_derivative:
            says_lacking = True
        if says_lacking and not self.works(quantity, mode):
            if quantity is Quantity.GRAD and self.job.wants_a_gradient and self.reference_has_a_gradient:
                message = (
                    f"A gradient is wanted, since an example or parameter requires one, but there is none: {reason}"
                )
                return Observation(Verdict.FAIL, Kind.MISSING, message)
            return Observation.unsupported(reason)
        seen = self._error(error, case)
        if self.control.raises_too(case, quantity, error):
            return seen.but(verdict=Verdict.NOTE, message=f"The reference itself raises on this layout too: {reason}")
        return seen.on_an_extreme_input() if case.extreme and self.works(quantity, mode) else seen

    def _error(self, error: BaseException, case: Case) -> Observation:
        """It names the input itself, which may be one that the shrinker made."""
        evidence = [shapes_line(self.function.call.names, _shapes_of(case))]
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
        if blamed := sorted(case.families & (SHAPE_FAMILIES - SIZE_FAMILIES - {"offset"})):
            return f"\nIf the kernel does not claim such inputs, skip {blamed[0]!r}."
        return ""

    def detached_values(self) -> Sequence[int]:
        """The positions of the results through which it says that no gradient flows."""
        plain = self._on_the_anchor(Quantity.GRAD) if self.can_run_again else None
        return plain.detached if isinstance(plain, _Ran) else ()

    def differentiates(self, position: int) -> bool:
        """Whether a gradient is due for this floating argument."""
        role = self.function.call.arrays[position].role
        if role is not Role.TARGET or position in self.job.wanted:
            return role is not Role.FIXED
        plain = self._on_the_anchor(Quantity.GRAD) if self.can_run_again else None
        return isinstance(plain, _Ran) and position not in plain.blank


def is_blank(gradient: Any) -> bool:
    """Whether it is missing, or has no number but zero."""
    return gradient is None or not (abs(np.asarray(gradient)) > 0).any()
