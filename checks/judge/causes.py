"""A likely cause for a failure, where the evidence supports one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases.case import families_of
from checks.dtypes import SINGLE_EPS, is_floating, limits
from checks.judge.evidence import worst_place
from checks.judge.marks import Mark
from checks.judge.verdict import Judgement
from checks.truth.expected import Expected
from checks.truth.reference import Reference

_TF32_EPS = 2.0**-10
TF32 = 'TF32 or another reduced-precision product. If that is meant, declare it: precision="tf32".'


def likely_cause(judgement: Judgement, expected: Expected, plain_passed: bool) -> str:
    """`plain_passed` says that the same quantity is right on dense random input, so this case's family is to blame."""
    if judgement.worst < Mark.INACCURATE:
        return ""
    families = families_of(expected.case.name) if plain_passed else set()
    if families & {"strided", "broadcast"}:
        whose = "cotangent" if expected.case.cotangent_layout != "dense" else "input"
        return f"ignored strides: the {whose} is read as if it were contiguous."
    index, place = worst_place(judgement)
    with np.errstate(all="ignore"):
        if _is_tail(judgement.marked[index].failing, expected) and "nan" not in families:
            return "an unwritten tail: the elements after the last whole block are wrong."
        if judgement.worst == Mark.NAN_DROPPED:
            return _dropped_nan(expected, place)
        if judgement.worst in (Mark.NAN, Mark.INFINITY):
            return _not_finite(judgement, expected, place, families)
        if judgement.worst == Mark.INVALID_SUBGRADIENT:
            return "a rule for kinks or ties that no nearby input agrees with, such as a full share for every tie."
        return _inaccurate(judgement, expected, index, families)


def _at(expected: Expected, place: tuple[int, ...]) -> list[np.ndarray]:
    """The inputs that the element depends on, as far as that is known."""
    return [x[place] if expected.elementwise else x for x in expected.arrays if is_floating(x)]


def _is_tail(failing: np.ndarray, expected: Expected) -> bool:
    if not families_of(expected.case.name) & {"ragged", "long", "tall"} or failing.ndim == 0:
        return False
    columns, rows = failing.reshape(-1, failing.shape[-1]).any(0), failing.reshape(len(failing), -1).any(1)
    for line in map(np.ravel, (columns, rows, failing)):
        start = int(np.argmax(line))
        if start and start % 4 == 0 and line[start:].mean() > 0.9 and len(line) - start < start & -start:
            return True
    return False


def _dropped_nan(expected: Expected, place: tuple[int, ...]) -> str:
    if any(np.isnan(x).any() for x in _at(expected, place)):
        return "NaN dropped, by an fmax-style maximum or a comparison that is false for NaN."
    return ""


def _not_finite(judgement: Judgement, expected: Expected, place: tuple[int, ...], families: set[str]) -> str:
    inputs = _at(expected, place)
    if judgement.at_kink and judgement.worst == Mark.NAN:
        return "0/0 or 0 · inf in the derivative at a kink, where a subgradient is due."
    power = expected.reference.name in ("pow", "square") and not np.iscomplexobj(inputs[0])
    if power and judgement.worst == Mark.NAN and np.all(inputs[0] < 0):
        return "a fast-math power, exp2(y · log2(x)), which is NaN for a negative base."
    if any(np.isinf(x).any() for x in inputs):
        return "inf - inf or 0 · inf on an infinite or masked input."
    if any(np.isnan(x).any() for x in inputs):
        return ""
    if families & {"zeros"}:
        return "0/0 or 0 · inf at a zero input."
    if families & {"large_mean", "tiny_variance", "constant"} and "sqrt" in expected.reference.primitives(
        expected.arrays
    ):
        return "cancellation that leaves a variance negative or zero, or overflow of a square."
    largest = max(float(np.abs(x).max(initial=0)) for x in inputs)
    if largest > 0.9 * np.log(limits(expected.dtypes[0])[2]) or families & {"large", "long", "tall"}:
        return "overflow of an intermediate result, such as an exponential, a square or a sum."
    return "underflow of an intermediate result." if families & {"small", "range"} else ""


def _inaccurate(judgement: Judgement, expected: Expected, index: int, families: set[str]) -> str:
    marked, truth, eps = judgement.marked[index], expected.truth[index], expected.accuracy.eps
    actual, wrong = marked.actual, marked.failing & np.isfinite(marked.actual)
    if not is_floating(truth):
        return ""
    ratio, derivative = (actual / truth)[wrong & (truth != 0)], expected.quantity != "value"
    if ratio.size > 3 and not families:
        if np.iscomplexobj(truth) and derivative and _conjugated(marked.actual, expected, index, ratio):
            return "a missing or extra conjugate."
        factor = np.median(ratio.real)
        if np.median(np.abs(ratio - factor)) < min(abs(factor - 1) / 16, 8 * eps * abs(factor)) or not ratio.any():
            return f"the {'gradient' if derivative else 'value'} is off by a constant factor of {factor:.6g}."
    if not families & {"large_mean"} and (
        cause := reduced_product(expected.reference, expected.arrays, eps, marked.units.max())
    ):
        return cause
    if families & {"long", "tall"} and "one_sign" in families and np.median(np.abs(ratio - 1)) > 0:
        return "a low-precision accumulator, or a loop that misses some blocks: only long sums are wrong."
    if families >= {"ragged", "one_sign"} and eps > SINGLE_EPS:  # a half-type sum stalls within a few hundred terms
        return "a low-precision accumulator, or a partial block that is padded wrongly or left out."
    if families & {"ragged", "single"}:
        return "a partial block that is padded with the wrong value, or left out."
    if families & {"large_mean", "tiny_variance", "constant"}:
        return "cancellation, as in a variance taken as E[x²] - E[x]²."
    # Misses of a few eps in absolute terms, on results far below 1, are the rounding of a term near 1.
    beside_one = eps / 16 < np.abs(actual - truth)[wrong].max(initial=0) < 4 * eps
    if expected.elementwise and ("small" in families or beside_one):
        return "cancellation near zero, as in log(1 + x) or exp(x) - 1, or an added epsilon."
    if families & {"small", "zeros"} and "eps" in expected.reference.settings:
        return (
            f"an eps of another size or in another place; the reference has eps={expected.reference.settings['eps']}."
        )
    if families & {"large", "range"} and not actual[wrong].any():
        return "overflow or underflow of an intermediate result."
    return ""


def reduced_product(reference: Reference, arrays: Sequence[Any], eps: float, units: float) -> str:
    products = {"dot_general", "conv_general_dilated"} & reference.primitives(arrays)
    return TF32 if products and eps == SINGLE_EPS and 0.01 < units * eps / _TF32_EPS < 3 else ""


def _conjugated(actual: np.ndarray, expected: Expected, index: int, ratio: np.ndarray) -> bool:
    """A conjugate changes the phase only. In a sum of products it shows as the gradient at the conjugate input."""
    if np.median(np.abs(np.abs(ratio) - 1)) < 1e-4 and np.median(np.abs(ratio.imag)) > 1e-2:
        return True
    return np.allclose(actual, expected.at([np.conj(x) for x in expected.arrays])[index], rtol=1e-3, atol=1e-3)
