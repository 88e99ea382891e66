"""Holds what some way gives to what the plain call gives."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.devices import is_gpu
from checks.core.errors import loses_the_device
from checks.core.formats import FLOAT32, TF32, Format, coarsest, formats_of, is_floating, narrow
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import runs
from checks.differences.own_dtype import allowed_departure
from checks.differences.solvers import BEYOND_THE_TOLERANCE
from checks.judge import assertions
from checks.judge.verdict import judge
from checks.laws.trial import Claim, Trial
from checks.program.step import StepKind, Tag
from checks.truth.expected import Expected
from refops.toolkit import widen

# Two results are not worth the judge's time if they differ by one last rounding, and by so many roundings of float32
# at the size of the whole array. The judge itself allows each of them four times as many.
_ROUNDINGS = 8
_MOST_JUDGED = 2**22  # elements of a case. The judge keeps nine copies of it, so a larger one is compared by norms.
_FURTHER = 4  # two sound runs are at most so many times as far apart as those on inputs that differ by a rounding
_PLAIN, _OTHER = "plainly", "this way"  # their labels in the evidence


def is_close(plain: np.ndarray, other: np.ndarray) -> bool:
    if not is_floating(plain) or plain.tobytes() == other.tobytes():
        return plain.tobytes() == other.tobytes()
    eps, is_finite = Format.of(plain.dtype).eps, np.isfinite(plain)
    a, b = widen(plain)[is_finite], widen(other)[is_finite]
    size = np.sqrt(np.mean(abs(a) ** 2)) if a.size else 0
    return bool((abs(a - b) <= eps * abs(a) + _ROUNDINGS * min(eps, FLOAT32.eps) * (abs(a) + size)).all())


def _may_use_tf32(trial: Trial) -> bool:
    """A GPU may use it for a batch of products, where it does not for one. JAX always may, and in its rules too."""
    if not is_gpu(trial.function.device) or FLOAT32 not in formats_of(trial.case.arrays):
        return False
    if trial.transforms.compiles:
        return StepKind.PRODUCT in trial.reference.survey(trial.case.arrays).kinds or bool(trial.hand_written)
    return trial.function.survey(trial.case.arrays).cuts_factors


class Agreement:
    """For the ways of one trial. `is_one_program` says that they run the plain call's own steps, on other numbers."""

    def __init__(self, trial: Trial, is_one_program: bool = False) -> None:
        self._trial, self._is_one_program = trial, is_one_program
        self._expected = functools.cache(self._expected_of)

    def _expected_of(self, case: Case, quantity: Quantity) -> Expected:
        return Expected(self._trial.reference, case, quantity, self._precision)

    @functools.cached_property
    def _precision(self) -> Format | None:
        trial, declared = self._trial, self._trial.declared
        if self._is_one_program or not _may_use_tf32(trial) or (declared and declared.eps > TF32.eps):
            return declared
        return dataclasses.replace(TF32, stated_error=declared.stated_error if declared else 0.0)

    def fault_in(self, claims: Sequence[Claim], quantity: Quantity) -> tuple[Quantity, Observation] | None:
        """The first: in a value if there is one, since that spoils the derivatives."""
        plain = [self._trial.plain(claim.case, quantity) for claim in claims]
        for own in dict.fromkeys([Quantity.VALUE, quantity]):
            due = [found.of(own) for found in plain]
            for claim, results in zip(claims, due, strict=True):
                given = claim.values if own is Quantity.VALUE else claim.derivatives
                if given and (seen := self._fault(claim.case, own, results, given, due)):
                    return own, seen
        return None

    def _fault(
        self, case: Case, quantity: Quantity, plain: Sequence[Any], given: Sequence[Any], all_items: Sequence[Any]
    ) -> Observation | None:
        """What is not finite in some item may spread to the others in a sum, so it is not compared in any."""
        if len(given) == len(plain):
            given = [a if b is None else b for a, b in zip(plain, given, strict=True)]
        if problem := assertions.wrong_shape(given, plain):
            return Observation(Verdict.FAIL, Kind.SHAPE, problem)
        other = []
        for i, (a, b) in enumerate(zip(plain, given, strict=True)):
            is_finite = np.logical_and.reduce([np.isfinite(item[i]) for item in all_items if item[i].shape == a.shape])
            other.append(np.where(is_finite, narrow(b, a.dtype), a))
        suspects = [i for i, pair in enumerate(zip(plain, other, strict=True)) if not is_close(*pair)]
        if not suspects:
            return None
        seen = self._judged(case, quantity, {_PLAIN: plain, _OTHER: other}, suspects)
        return seen and _with_its_factor(seen, plain[seen.at[0]], other[seen.at[0]])

    def _judged(
        self, case: Case, quantity: Quantity, both: Mapping[str, Sequence[Any]], suspects: Sequence[int]
    ) -> Observation | None:
        """The judge is slow over a long program or a loop of unknown length. So there it is asked last."""
        by_norms = functools.partial(self._by_norms, case, quantity, both, suspects)
        if sum(x.size for x in (*case.arrays, *case.cotangents)) > _MOST_JUDGED:
            return by_norms()
        try:
            expected = self._expected(case, quantity)
            if assertions.wrong_shape(both[_PLAIN], expected.like):  # as when a kernel leaves an optional result out
                return by_norms()
            is_slow = Tag.BRANCHES in expected.survey.tags or self._trial.transforms.is_slow_to_compile(case)
            if is_slow and not by_norms():
                return None
            each = (self._by_the_judge(expected.allowing(both[_PLAIN]), both, index) for index in suspects)
            return next(filter(None, each), None)
        except Exception as error:  # its steps cannot be followed
            if loses_the_device(error):
                raise
        return by_norms()

    def _by_the_judge(self, expected: Expected, both: Mapping[str, Sequence[Any]], index: int) -> Observation | None:
        """Two results may differ and both be right, as two subgradients are. So one of them must fail by itself.

        A plain call that misses its reference is another case's finding.
        """
        seen = runs.apart(expected, index, both)
        if seen is None or seen.verdict is not Verdict.FAIL:
            return None

        def fails(label: str) -> bool:
            alone = [y if i == index else None for i, y in enumerate(both[label])]
            values = self._trial.plain(expected.case, expected.quantity).values
            return judge(alone, expected, values).verdict is Verdict.FAIL

        if self._trial.has_a_truth and fails(_PLAIN):
            return None
        return seen.but(message="", cause="") if fails(_OTHER) or fails(_PLAIN) else None

    def _by_norms(
        self, case: Case, quantity: Quantity, both: Mapping[str, Sequence[Any]], suspects: Sequence[int]
    ) -> Observation | None:
        declared = self._precision
        format = coarsest([*formats_of([*case.arrays, *case.cotangents]), declared]) or FLOAT32
        twin = self._trial.plain(_a_rounding_away(case), quantity).of(quantity)
        share = allowed_departure(format) + BEYOND_THE_TOLERANCE * (declared.stated_error if declared else 0)
        for i in suspects:
            plain, is_finite = widen(both[_PLAIN][i]), np.isfinite(both[_PLAIN][i])
            apart = (plain - widen(both[_OTHER][i]), plain, np.nan_to_num(plain - widen(twin[i])))
            gap, size, rounding = (float(np.linalg.norm(y[is_finite])) for y in apart)
            if not gap <= share * size + _FURTHER * rounding:
                name = self._trial.names[self._trial.floating[i]] if quantity is Quantity.GRAD else ""
                message = f"They are {gap / size if size else np.inf:.2g} of its norm apart."
                return Observation(Verdict.FAIL, Kind.INACCURATE, message, argument=name, at=(i,))
        return None


def _a_rounding_away(case: Case) -> Case:
    rng = np.random.default_rng(0)

    def moved(x: np.ndarray) -> np.ndarray:
        if not is_floating(x):
            return x
        return narrow(widen(x) * (1 + Format.of(x.dtype).eps * rng.uniform(-2, 2, x.shape)), x.dtype)

    return dataclasses.replace(case, arrays=tuple(map(moved, case.arrays)))


def _with_its_factor(seen: Observation, plain: np.ndarray, other: np.ndarray) -> Observation:
    """If the one is a multiple of the other."""
    a, b = (np.nan_to_num(widen(y)).ravel() for y in (plain, other))
    if not is_floating(plain) or a.size < 2 or not a.any():
        return seen
    factor = (np.vdot(a, b) / np.vdot(a, a)).real
    if np.linalg.norm(b - factor * a) > allowed_departure(Format.of(plain.dtype)) * np.linalg.norm(b):
        return seen
    return seen.but(message=f"It is {factor + 0.0:.3g} times as large.")
