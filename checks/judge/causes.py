"""A likely cause for a failure, where the evidence supports one."""

from collections.abc import Collection

import numpy as np

from checks.core.formats import FLOAT32, TF32, Format, Precision, is_floating
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks.steps import StepKind
from checks.judge.marks import Mark
from checks.judge.verdict import Judgement

_MOST_FETCHED = 2**24  # elements of a result on a device that are copied to the host to look for a cause
_NARROWEST_VECTOR = 4  # a block is a multiple of this many elements
_NEARLY_ALL = 0.9
_FEWEST_RATIOS = 4  # that make a pattern
_TF32_ERRORS = (0.01, 3)  # in TF32's roundings: less in a long sum, in which they average out
_VARIANCE_FAMILIES = {"large_mean", "tiny_variance", "constant"}


def reduced_product(kinds: Collection[StepKind], precision: Precision, units: float) -> str:
    """`kinds` are those of the steps, and `units` the largest error."""
    least, most = _TF32_ERRORS
    if StepKind.PRODUCT in kinds and precision.compute == FLOAT32 and least < units * FLOAT32.eps / TF32.eps < most:
        return 'TF32 or another reduced-precision product. If that is meant, declare it: precision="tf32".'
    return ""


def likely_cause(judgement: Judgement, plain_passed: bool) -> str:
    """`plain_passed` says that the same quantity is right on dense random input, so this case's family is to blame."""
    expected = judgement.expected
    if judgement.worst < Mark.INACCURATE:
        return ""
    if not isinstance(expected.truth[0], np.ndarray) and judgement.counts.sum() > _MOST_FETCHED:
        return reduced_product(expected.survey.kinds, expected.precision, judgement.units)
    with expected.backend.scope(), np.errstate(all="ignore"):
        return _Failure(judgement, plain_passed).cause()


class _Failure:
    """The worst output of a judgement, on the host."""

    def __init__(self, judgement: Judgement, plain_passed: bool) -> None:
        self.judgement, self.expected = judgement, judgement.expected
        self.families = self.expected.case.families if plain_passed else set()
        self.index, place = judgement.worst_place()
        marked = judgement.marked[self.index]
        self.actual, self.truth = np.asarray(marked.actual), np.asarray(self.expected.truth[self.index])
        self.failing = np.asarray(marked.failing)
        self.wrong = self.failing & np.isfinite(self.actual)
        # The inputs that the worst element depends on, as far as that is known.
        floating = [x for x in self.expected.wide.arrays if is_floating(x)]
        self.inputs = [np.asarray(x[place] if self.expected.elementwise and x.shape else x) for x in floating]

    def cause(self) -> str:
        worst = self.judgement.worst
        if self.families & {"strided", "broadcast"}:
            whose = "input" if self.expected.case.cotangent_layout is Layout.DENSE else "cotangent"
            return f"ignored strides: the {whose} is read as if it were contiguous."
        if self._is_tail() and "nan" not in self.families:
            return "an unwritten tail: the elements after the last whole block are wrong."
        if worst is Mark.NAN_DROPPED:
            dropped = "NaN dropped, by an fmax-style maximum or a comparison that is false for NaN."
            return dropped if any(np.isnan(x).any() for x in self.inputs) else ""
        if worst in (Mark.NAN, Mark.INFINITY):
            return self._not_finite() or self._out_of_range()
        if worst is Mark.INVALID_SUBGRADIENT:
            return "a rule for kinks or ties that no nearby input agrees with, such as a full share for every tie."
        if not is_floating(self.truth):
            return ""
        return self._in_proportion() or self._product() or self._by_size() or self._by_value()

    def _is_tail(self) -> bool:
        failing = self.failing
        if not self.expected.case.families & {"ragged", "long", "tall"} or failing.ndim == 0:
            return False
        columns, rows = failing.reshape(-1, failing.shape[-1]).any(0), failing.reshape(len(failing), -1).any(1)
        for line in map(np.ravel, (columns, rows, failing)):
            start = int(np.argmax(line))
            block = start & -start  # the largest power of two that divides it
            if block >= _NARROWEST_VECTOR and len(line) - start < block and line[start:].mean() > _NEARLY_ALL:
                return True
        return False

    def _not_finite(self) -> str:
        is_nan, base = self.judgement.worst is Mark.NAN, self.inputs[0]
        if self.judgement.at_kink and is_nan:
            return "0/0 or 0 · inf in the derivative at a kink, where a subgradient is due."
        if self.expected.spec.power and is_nan and not np.iscomplexobj(base) and np.all(base < 0):
            return "a fast-math power, exp2(y · log2(x)), which is NaN for a negative base."
        if any(np.isinf(x).any() for x in self.inputs):
            return "inf - inf or 0 · inf on an infinite or masked input."
        return ""

    def _out_of_range(self) -> str:
        if any(np.isnan(x).any() for x in self.inputs):
            return ""
        if "zeros" in self.families:
            return "0/0 or 0 · inf at a zero input."
        if self.families & _VARIANCE_FAMILIES and self.expected.survey.takes_roots:
            return "cancellation that leaves a variance negative or zero, or overflow of a square."
        largest = max(float(np.abs(x).max(initial=0)) for x in self.inputs)
        overflows_exp = largest > _NEARLY_ALL * np.log(Format.of(self.expected.like[self.index].dtype).largest)
        if overflows_exp or self.families & {"large", "long", "tall"}:
            return "overflow of an intermediate result, such as an exponential, a square or a sum."
        return "underflow of an intermediate result." if self.families & {"small", "range"} else ""

    def _ratios(self) -> np.ndarray:
        return (self.actual / self.truth)[self.wrong & (self.truth != 0)]

    def _in_proportion(self) -> str:
        ratios, is_derivative = self._ratios(), self.expected.quantity is not Quantity.VALUE
        if ratios.size < _FEWEST_RATIOS or self.families:
            return ""
        if np.iscomplexobj(self.truth) and is_derivative and self._is_conjugated(ratios):
            return "a missing or extra conjugate."
        factor = np.median(ratios.real)
        # The ratios scatter by a few roundings, and by far less than they differ from 1.
        scatter = min(abs(factor - 1) / 16, 8 * self.expected.precision.eps * abs(factor))
        if np.median(np.abs(ratios - factor)) < scatter or not ratios.any():
            return f"the {'gradient' if is_derivative else 'value'} is off by a constant factor of {factor:.6g}."
        return ""

    def _is_conjugated(self, ratios: np.ndarray) -> bool:
        """A conjugate changes the phase only. In a sum of products it shows as the gradient at the conjugate input."""
        same_size, other_phase, near = 1e-4, 1e-2, 1e-3  # each well clear of complex64's rounding
        if np.median(np.abs(np.abs(ratios) - 1)) < same_size and np.median(np.abs(ratios.imag)) > other_phase:
            return True
        conjugated = self.expected.at([np.conj(x) for x in self.expected.wide.arrays])[self.index]
        return np.allclose(self.actual, conjugated, near, near)

    def _product(self) -> str:
        if "large_mean" in self.families:
            return ""
        units = float(self.judgement.marked[self.index].units.max())
        return reduced_product(self.expected.survey.kinds, self.expected.precision, units)

    def _by_size(self) -> str:
        families, is_half = self.families, self.expected.precision.eps > FLOAT32.eps
        if families & {"long", "tall"} and "one_sign" in families and np.median(np.abs(self._ratios() - 1)) > 0:
            return "a low-precision accumulator, or a loop that misses some blocks: only long sums are wrong."
        if families >= {"ragged", "one_sign"} and is_half:  # a half-type sum stalls within a few hundred terms
            return "a low-precision accumulator, or a partial block that is padded wrongly or left out."
        if families & {"ragged", "single"}:
            return "a partial block that is padded with the wrong value, or left out."
        return ""

    def _by_value(self) -> str:
        families, eps, epsilon = self.families, self.expected.precision.eps, self.expected.spec.epsilon
        if families & _VARIANCE_FAMILIES:
            return "cancellation, as in a variance taken as E[x²] - E[x]²."
        # Misses of a few eps in absolute terms, on results far below 1, are the rounding of a term near 1.
        beside_one = eps / 16 < np.abs(self.actual - self.truth)[self.wrong].max(initial=0) < 4 * eps
        if self.expected.elementwise and ("small" in families or beside_one):
            return "cancellation near zero, as in log(1 + x) or exp(x) - 1, or an added epsilon."
        if families & {"small", "zeros"} and epsilon is not None:
            return f"an eps of another size or in another place; the reference has eps={epsilon}."
        if families & {"large", "range"} and not self.actual[self.wrong].any():
            return "overflow or underflow of an intermediate result."
        return ""
