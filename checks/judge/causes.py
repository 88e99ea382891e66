"""A likely cause for a failure. Each is named only if a test of it succeeds.

Some tests look at the wrong numbers. The others take the suspected cause out of the input, and run the kernel again.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from checks.core.case import PLAIN, Case
from checks.core.formats import FAST_ACCUM, FLOAT32, Format, is_floating, narrow
from checks.core.layouts import AnyLayout, Layout, lay_out
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark
from checks.program.step import StepKind, Tag
from checks.truth.variants import REDUCED_PRODUCTS, fast_accum, reduced_products
from refops.toolkit import widen

_MOST_FETCHED = 2**24  # elements of a result on a device that are copied to the host to look for a cause
_NARROWEST_VECTOR = 4  # a block is a multiple of this many elements
_NEARLY_ALL = 0.9
_FEWEST_RATIOS = 4  # that make a pattern
_SAME_FACTOR = 1e-3  # well above the rounding of a float32 sum, and far below the gap between two numbers of shards
_UNEXPLAINED = 1 / 2  # a cause that is imitated must leave no more than this share of the error
_ROUNDING_OF_ONE = (1 / 16, 4)  # in eps: the absolute errors that the rounding of a term near 1 leaves
_FEW_TERMS = 8  # of a long row, which any accumulator adds up well
_FINITE_MASK = -60.0  # its exponential is negligible, and it overflows nothing
_VARIANCE_FAMILIES = {"large_mean", "tiny_variance", "constant"}
_LONG_FAMILIES = {"long", "tall", "huge"}


class Trials(Protocol):
    """The kernel, for further runs of the failing quantity."""

    def passes(self, case: Case) -> bool:
        """With a far smaller error, and not just because less can be seen there."""

    def passes_when_plain(self) -> bool: ...

    def passes_in_whole_blocks(self) -> bool:
        """On the failing case, with each dimension cut to a power of two."""


def likely_cause(judgement: Judgement, trials: Trials | None = None, mesh: Mapping[str, int] | None = None) -> str:
    """`mesh` has the sizes of the mesh axes over which the result was computed."""
    if judgement.worst < Mark.INACCURATE:
        return ""
    if not judgement.marked or judgement.counts.sum() > _MOST_FETCHED:
        return ""
    with judgement.expected.backend.scope(), np.errstate(all="ignore"):
        return _Failure(judgement, trials, mesh or {}).cause()


def precision_option(format: Format) -> str:
    """What declares that a kernel computes in this format."""
    return f'precision="{format.name}"'


def _axes_in_words(sizes: Mapping[str, int]) -> str:
    return ("mesh axis " if len(sizes) == 1 else "mesh axes ") + " and ".join(map(repr, sizes))


def factor_of_a_mesh(what: str, factor: float, mesh: Mapping[str, int], tolerance: float = _SAME_FACTOR) -> str:
    """The cause, if the value or gradient is off by a number of shards. Otherwise it is empty."""
    names = [name for name, size in mesh.items() if size > 1]
    groups = [group for count in range(1, len(names) + 1) for group in itertools.combinations(names, count)]
    alike: dict[int, list[str]] = {}  # the groups of axes that have so many shards
    for group in groups:
        sizes = {name: mesh[name] for name in group}
        alike.setdefault(math.prod(sizes.values()), []).append(_axes_in_words(sizes))
    for shards, axes in alike.items():
        size = f"{shards} is the size of {', and of '.join(axes)}"
        if math.isclose(factor, shards, rel_tol=tolerance):
            return (
                f"a psum too many, or psum in place of pmean. The {what} is {shards} times the right one, and {size}."
            )
        if math.isclose(factor, 1 / shards, rel_tol=tolerance):
            return (
                f"a missing psum, or pmean in place of psum. The {what} is 1/{shards} times the right one, and {size}."
            )
    return ""


def missing_sum(unsummed: Mapping[str, int]) -> str:
    """The cause, if shards along these mesh axes differ in a result that has to be the same on all of them."""
    if not unsummed:
        return ""
    shards = math.prod(unsummed.values())
    return (
        "a missing psum: shards hold different numbers where they have to agree, and only the first one's count. "
        f"That is 1/{shards} of the parts, and {shards} is the size of {_axes_in_words(unsummed)}."
    )


def _rms(x: np.ndarray) -> float:
    finite = x[np.isfinite(x)]
    return float(np.sqrt(np.mean(np.abs(finite) ** 2))) if finite.size else math.nan


class _Failure:
    """The worst output of a judgement, on the host."""

    def __init__(self, judgement: Judgement, trials: Trials | None, mesh: Mapping[str, int]) -> None:
        self.judgement, self.expected, self.mesh = judgement, judgement.expected, mesh
        self.trials = trials if self.expected.backend is HOST else None
        self._costly_trials = trials if self.expected.largest <= _MOST_FETCHED else None  # a long sum is worth one
        self.case, self.families = self.expected.case, self.expected.case.families
        self.index, place = judgement.worst_place()
        marked = judgement.marked[self.index]
        self.actual, self.truth = np.asarray(marked.actual), np.asarray(self.expected.truth[self.index])
        self.failing = np.asarray(marked.failing)
        self.wrong = (self.failing if self.failing.any() else True) & np.isfinite(self.actual)
        # The inputs that the worst element depends on, as far as that is known.
        floating = [x for x in self.expected.wide.arrays if is_floating(x)]
        self.inputs = [np.asarray(x[place] if self.expected.elementwise and x.shape else x) for x in floating]

    def cause(self) -> str:
        worst = self.judgement.worst
        if found := self._layout():
            return found
        if self._is_tail() and "nan" not in self.families:
            return "an unwritten tail: the elements after the last whole block are wrong."
        if self._is_at_repeated_indices():
            return "indices that repeat, whose terms overwrite each other: only the places that they name are wrong."
        if worst is Mark.NAN_DROPPED:
            is_given = any(np.isnan(x).any() for x in self.inputs)
            if is_given and self._mended_by(lambda x: np.where(np.isnan(x), 1, x), otherwise=True):
                return "NaN dropped, by an fmax-style maximum or a comparison that is false for NaN."
            return ""
        if worst in (Mark.NAN, Mark.INFINITY):
            return self._not_finite() or self._cancelled_variance() or self._out_of_range()
        if worst is Mark.INVALID_SUBGRADIENT:
            return "a rule for kinks or ties that no nearby input agrees with, such as a full share for every tie."
        if not is_floating(self.truth):
            return ""
        tests = self._product, self._in_proportion, self._by_size, self._cancelled_variance, self._near_zero
        return next(filter(None, (test() for test in tests)), "")

    def _mended_by(self, change: Callable[[np.ndarray], Any], otherwise: bool = False) -> bool:
        """Whether the kernel is right once each floating argument is changed so. `otherwise` if it cannot be run."""
        return self.trials.passes(self._changed(change)) if self.trials else otherwise

    def _changed(self, change: Callable[[np.ndarray], Any]) -> Case:
        given = map(np.asarray, self.case.arrays)
        arrays = [narrow(change(widen(x)), x.dtype) if is_floating(x) and x.size else x for x in given]
        return dataclasses.replace(self.case, arrays=tuple(arrays))

    def _explains(self, imitation: np.ndarray) -> bool:
        return _rms(self.actual - imitation) < _UNEXPLAINED * _rms(self.actual - self.truth)

    def _layout(self) -> str:
        case = self.case
        is_dense = set(case.layouts) <= {Layout.DENSE} and case.cotangent_layout is Layout.DENSE
        dense = dataclasses.replace(case, layouts=(), cotangent_layout=Layout.DENSE)
        if is_dense or self.trials is None or not self.trials.passes(dense):
            return ""
        whose = "input" if case.cotangent_layout is Layout.DENSE else "cotangent"
        arrays = _misread(case.arrays, case.layouts or [Layout.DENSE] * len(case.arrays))
        cotangents = _misread(self.expected.operands.cotangents, [case.cotangent_layout] * len(case.cotangents))
        if self._explains(self.expected.at(arrays, cotangents=cotangents)[self.index]):
            return f"ignored strides or offset: the {whose} is read as if it were contiguous and began its buffer."
        return f"the strides or offset of the {whose}: the same numbers give the right result when laid out plainly."

    def _is_tail(self) -> bool:
        failing = self.failing
        if not self.families & {"ragged", "tiled", *_LONG_FAMILIES} or failing.ndim == 0:
            return False
        columns, rows = failing.reshape(-1, failing.shape[-1]).any(0), failing.reshape(len(failing), -1).any(1)
        for line in map(np.ravel, (columns, rows, failing)):
            start = int(np.argmax(line))
            block = start & -start  # the largest power of two that divides it
            if block >= _NARROWEST_VECTOR and len(line) - start < block and line[start:].mean() > _NEARLY_ALL:
                return True
        return False

    def _is_at_repeated_indices(self) -> bool:
        for position, length in self.expected.survey.indices:
            places, counts = np.unique(np.asarray(self.case.arrays[position]), return_counts=True)
            if length in self.failing.shape and counts.min(initial=2) == 1:  # a place that is named once must be right
                wrong = np.nonzero(self.failing)[self.failing.shape.index(length)]
                if wrong.size and np.isin(wrong, places[counts > 1]).all():
                    return True
        return False

    def _not_finite(self) -> str:
        is_nan, base = self.judgement.worst is Mark.NAN, self.inputs[0]
        if self.judgement.at_kink and is_nan:
            return "0/0 or 0 · inf in the derivative at a kink, where a subgradient is due."
        if self.expected.spec.power and is_nan and not np.iscomplexobj(base) and self.expected.elementwise:
            bases = np.broadcast_to(np.asarray(self.expected.wide.arrays[0]), self.failing.shape)
            if np.all(base < 0) and np.isnan(self.actual[bases < 0]).mean() > _NEARLY_ALL:
                return "a fast-math power, exp2(y · log2(x)), which is NaN for a negative base."
        has_infinity = any(np.isinf(x).any() for x in self.inputs)
        if has_infinity and self._mended_by(lambda x: np.where(np.isinf(x), -np.sign(x.real) * _FINITE_MASK, x)):
            return "inf - inf or 0 · inf on an infinite or masked input."
        return ""

    def _cancelled_variance(self) -> str:
        if not (self.families & _VARIANCE_FAMILIES and self.expected.survey.kinds & {StepKind.SUM}):
            return ""

        def centred(x: np.ndarray) -> np.ndarray:
            return x - x.mean(self.expected.spec.axes_of_a_row(x.ndim), keepdims=True)

        if Tag.SQUARES in self.expected.survey.tags and self._mended_by(centred):
            return "cancellation, as in a variance taken as E[x²] - E[x]²: it is right once the mean is taken out."
        return ""

    def _out_of_range(self) -> str:
        if not all(np.isfinite(x).all() for x in self.inputs):
            return ""
        if any((x == 0).any() for x in self.inputs) and self._mended_by(lambda x: np.where(x == 0, 1, x)):
            return "0/0 or 0 · inf at a zero input."
        largest = max(float(np.abs(x).max(initial=0)) for x in self.inputs)
        overflows_exp = largest > _NEARLY_ALL * np.log(Format.of(self.expected.like[self.index].dtype).largest)
        if overflows_exp and self._mended_by(lambda x: x / np.maximum(np.abs(x), 1)):
            return "overflow of an intermediate result, such as an exponential, a square or a sum."
        if self.families & {"small", "range"} and self._mended_by(np.sign):
            return "underflow of an intermediate result."
        return ""

    def _in_proportion(self) -> str:
        ratios = (self.actual / self.truth)[self.wrong & (self.truth != 0)]
        is_derivative = self.expected.quantity is not Quantity.VALUE
        if self.families != {PLAIN} and self.trials and self.trials.passes_when_plain():
            return ""  # the factor is then one of these inputs, and not of the kernel
        if ratios.size and ratios.size >= np.count_nonzero(self.truth) / 2 and (found := self._by_the_mesh(ratios)):
            return found
        if ratios.size < max(_FEWEST_RATIOS, np.count_nonzero(self.truth) / 2):
            return ""
        if np.iscomplexobj(self.truth) and is_derivative and self._is_conjugated(ratios):
            return "a missing or extra conjugate."
        factor = np.median(ratios.real)
        # The ratios scatter by a few roundings, and by far less than they differ from 1.
        scatter = min(abs(factor - 1) / 4, 8 * self.expected.precision.eps * abs(factor))
        if np.median(np.abs(ratios - factor)) < scatter or not ratios.any():
            text = f"{factor:.{3 if self.expected.precision.is_half else 6}g}"
            if text == "1":
                text = f"1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g}"
            return f"the {'gradient' if is_derivative else 'value'} is off by a constant factor of {text}."
        return ""

    def _by_the_mesh(self, ratios: np.ndarray) -> str:
        """The factor is known beforehand, so the one ratio of a loss is evidence enough."""
        factor, tolerance = float(np.median(ratios.real)), max(8 * self.expected.precision.eps, _SAME_FACTOR)
        if np.median(np.abs(ratios - factor)) > tolerance * abs(factor):
            return ""
        what = "value" if self.expected.quantity is Quantity.VALUE else "gradient"
        return factor_of_a_mesh(what, factor, self.mesh, tolerance)

    def _is_conjugated(self, ratios: np.ndarray) -> bool:
        """A conjugate changes the phase only. In a sum of products it shows as the gradient at the conjugate input."""
        same_size, other_phase, near = 1e-4, 1e-2, 1e-3  # each well clear of complex64's rounding
        if np.median(np.abs(np.abs(ratios) - 1)) < same_size and np.median(np.abs(ratios.imag)) > other_phase:
            return True
        conjugated = self.expected.at([np.conj(x) for x in self.expected.wide.arrays])[self.index]
        return np.allclose(self.actual, conjugated, near, near)

    def _product(self) -> str:
        """The truth is computed again, with the factors of its products rounded as the hardware would."""
        if StepKind.PRODUCT not in self.expected.survey.kinds or self.expected.is_assembled:
            return ""
        if self._is_fast_accum():
            return (
                "float8 products that are summed in the tensor cores alone, which truncate, as with use_fast_accum. "
                f"If that is meant, declare it: {precision_option(FAST_ACCUM)}."
            )
        if self.expected.precision.compute != FLOAT32 and not self.expected.precision.only_stores_half:
            return ""
        for name, format, truncates in REDUCED_PRODUCTS:
            if self._explains(np.asarray(self.expected.as_variant(reduced_products, format, truncates)[self.index])):
                return f"products in {name}. If that is meant, declare it: {precision_option(format)}."
        return ""

    def _is_fast_accum(self) -> bool:
        expected = self.expected
        if (
            not expected.computation.has_float8
            or expected.precision.fast_accum
            or expected.quantity is not Quantity.VALUE
        ):
            return False
        imitation = expected.on_the_host().as_variant(fast_accum)[self.index]
        is_known = np.isfinite(imitation) & np.isfinite(self.actual)
        error, left = ((self.actual - own)[is_known] for own in (self.truth, imitation))
        return bool(is_known.any()) and _rms(left) < _UNEXPLAINED * _rms(error)

    def _by_size(self) -> str:
        if not self.families & {"ragged", "single", *_LONG_FAMILIES}:
            return ""
        only_adds = self.families & _LONG_FAMILIES and Tag.EXPONENTIAL not in self.expected.survey.tags
        is_of_one_sign = "one_sign" in self.families and self.families & _LONG_FAMILIES
        is_a_long_sum = is_of_one_sign or (only_adds and self.expected.precision.is_half)
        trials, sparse = self.trials or self._costly_trials, functools.partial(_sparse, length=self._longest)
        if is_a_long_sum and trials and trials.passes(self._changed(sparse)):
            return "a low-precision accumulator: it is right at the same size when only a few terms are not zero."
        if self.trials and self.trials.passes_in_whole_blocks():
            return "a partial block that is padded wrongly, or left out: it is right when the sizes are powers of two."
        return ""

    @property
    def _longest(self) -> int:
        return max(n for x in self.case.arrays for n in x.shape)

    def _near_zero(self) -> str:
        eps, epsilon = self.expected.precision.eps, self.expected.spec.epsilon
        # Misses of a few eps in absolute terms, on results far below 1, are the rounding of a term near 1.
        least, most = (share * eps for share in _ROUNDING_OF_ONE)
        beside_one = least < np.abs(self.actual - self.truth)[self.wrong].max(initial=0) < most
        if self.expected.elementwise and beside_one and self.failing.any():
            return "cancellation near zero, as in log(1 + x) or exp(x) - 1, or an added epsilon."
        if "small" in self.families and epsilon is not None and self._mended_by(lambda x: x / (_rms(x) or 1)):
            return f"an eps of another size or in another place; the reference has eps={epsilon}."
        return ""


def _misread(arrays: Sequence[np.ndarray], layouts: Sequence[AnyLayout]) -> list[np.ndarray]:
    """What a kernel gets that reads each buffer from its start, one element after the other.

    Integers stay as they are. Misread, they could be offsets or indices that the reference cannot take.
    """
    pairs = zip(arrays, layouts, strict=False)
    return [widen(np.resize(lay_out(x, layout).buffer, x.shape)) if is_floating(x) else x for x, layout in pairs]


def _sparse(x: np.ndarray, length: int) -> np.ndarray:
    """With only a few places kept along any axis of this length, from the first to the last."""
    kept = np.isin(np.arange(length), np.linspace(0, length - 1, _FEW_TERMS).astype(int))
    for axis in (axis for axis, n in enumerate(x.shape) if n == length):
        x = x * np.expand_dims(kept, [other for other in range(x.ndim) if other != axis])
    return x
