"""Where a user's reference is far less stable than its problem, and what truth and wobble are due there.

All of this is on the host. A reference is *pointwise* if each element depends on the arguments at its own position.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Case, Operands
from checks.core.errors import NoExactForm, OutsideDomain, Unsupported, UsageError
from checks.core.formats import FLOAT64, is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.program.step import Tag
from checks.truth.conditioning import MovingArguments, RoundingAsAnyKernel
from checks.truth.draws import finite_part
from checks.truth.exact import Known, exact_truth
from checks.truth.expected import Expected, wobble_of
from checks.truth.sums import DRIFT_PER_ROOT
from checks.truth.tolerance import Floor

FAR = 16  # a formula is unstable where its wobble is more than so many times that of the problem itself
ROUGHEST = 2.0**-16  # the relative error that a library's own function may leave in the truth
_STRETCH = 2**20  # arguments of float64 move so much further, to stand out from the rounding of the draws themselves
_NEGLIGIBLE = 1 / 16  # of one rounding: an error of the truth that no verdict or figure shows
_MOST_EXACT_WORK = 2**16  # of a program that is computed exactly as a whole: a fraction of a second
_BESIDE = 2.0**-100  # how far from a point of 0 / 0 its limit is taken, if the point is zero
_SAMPLE = 64  # elements that are taken out of a case. It is always so many, so that one trace serves.


@dataclasses.dataclass
class Stability:
    """Of one output, element by element."""

    truth: np.ndarray
    wobble: np.ndarray  # that of the formula as it is written
    cap: np.ndarray  # FAR times that of the problem itself
    doubt: np.ndarray  # float64's own error in the truth, where that matters. It is zero once the truth is exact.
    is_exact: np.ndarray  # the truth has been computed again

    @property
    def is_unstable(self) -> np.ndarray:
        return np.isfinite(self.truth) & (self.wobble > self.cap)


def is_pointwise(expected: Expected) -> bool:
    """The gradient of an argument that is broadcast is a sum."""
    shapes, given = {y.shape for y in expected.like}, {x.shape for x in expected.operands.flat()}
    if expected.survey.mixes or Tag.SCATTERS in expected.survey.tags or not all(map(is_floating, expected.like)):
        return False
    if len(shapes) != 1 or expected.quantity is not Quantity.VALUE:
        return len(shapes | given) == 1
    (shape,) = shapes
    return all(
        len(x) <= len(shape) and all(n in (1, m) for n, m in zip(x[::-1], shape[::-1], strict=False)) for x in given
    )


def may_be_unstable(expected: Expected) -> bool:
    """Whether its wobble is a matter of its formula. Else that holds what sound kernels of its kind are granted."""
    survey, computation = expected.survey, expected.computation
    has_steps = survey.work > survey.largest or expected.quantity is not Quantity.VALUE
    if not has_steps or survey.cuts_factors or survey.scans or computation.has_float8 or Tag.FACTORISES in survey.tags:
        return False
    return is_pointwise(expected) or Tag.EXPONENTIAL not in survey.tags or _has_small_arguments(expected)


def _has_small_arguments(expected: Expected) -> bool:
    """With larger ones, a softmax has a tail, and every library shifts its scores by what may be a large number."""
    return expected.backend is HOST and all((abs(x) <= 1).all() for x in expected.wide.arrays if is_floating(x))


def least_cap(expected: Expected, truth: np.ndarray) -> np.ndarray:
    """The part of the cap that needs no draws. What mixes elements gets its row's size, and a long sum's drift."""
    size, eps = finite_part(np, abs(truth)), max(expected.precision.eps, expected.stated_error)
    if not is_pointwise(expected) and size.size:
        drift = min(eps, expected.precision.of_float32_steps) * math.sqrt(expected.largest) * DRIFT_PER_ROOT
        size, eps = size + (size.mean(-1, keepdims=True) if size.ndim else size), max(eps, drift)
    return np.asarray(FAR * eps * size + FLOAT64.tiny)


def floor_of(expected: Expected) -> Any:
    """Autodiff cancels in the derivatives of many sound formulas. So these have a floor, as those of an op do."""
    if expected.quantity is Quantity.VALUE:
        return 0.0
    return Floor(expected.precision.eps, True, is_pointwise(expected)).at(HOST, expected.operands)


def as_it_is(expected: Expected) -> list[Stability]:
    """With no element found to be unstable."""
    return [
        Stability(np.array(y), np.array(wobble), np.array(wobble), np.zeros(y.shape), np.zeros(y.shape, bool))
        for y, wobble in zip(expected.truth, expected.wobble, strict=True)
    ]


def stabilities_of(expected: Expected, doubts_all: bool = False) -> list[Stability]:
    """The truth is doubted where the formula is unstable, or with `doubts_all` wherever float64 has lost digits."""
    found = as_it_is(expected)
    for own in found:
        if is_floating(own.truth):
            own.cap = np.asarray(least_cap(expected, own.truth) + floor_of(expected))
    if not any(own.is_unstable.any() for own in found):
        return found
    doubted, is_float64 = [own.is_unstable for own in found], expected.precision.compute == FLOAT64
    stretch = _STRETCH if is_float64 else 1
    for own, moved in zip(found, expected.wobble_by(MovingArguments, FAR * stretch), strict=True):
        own.cap += moved / stretch
    if any(own.is_unstable.any() for own in found):
        for own, granted in zip(found, expected.wobble_by(RoundingAsAnyKernel), strict=True):
            own.cap += FAR * granted
    doubted = doubted if doubts_all else [own.is_unstable for own in found]
    if any(where.any() for where in doubted):
        for own, where, error in zip(found, doubted, _errors_of_float64(expected), strict=True):
            is_negligible = error <= _NEGLIGIBLE * expected.precision.eps * abs(own.truth)
            own.doubt = np.where(where & ~is_negligible, np.nan_to_num(error, nan=np.inf), 0)
    return found


def _errors_of_float64(expected: Expected) -> list[np.ndarray]:
    """The wobble of the truth itself."""
    return list(map(wobble_of, expected.draw(FLOAT64.eps / expected.precision.eps)))


def standing_alone(expected: Expected, elements: Operands, truths: Sequence[np.ndarray]) -> Expected | None:
    """For some elements of a pointwise case. None unless they keep their truths: a reference may go by positions."""
    try:
        case = Case(expected.case.name, (), extreme=expected.case.extreme).with_operands(elements)
        part = expected.for_case(case, HOST)
        if [y.shape for y in part.truth] != [y.shape for y in truths]:
            return None
    except (UsageError, Unsupported, TypeError, ValueError):
        return None
    if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(part.truth, truths, strict=True)):
        return part
    allowed = [part.precision.limit * error for error in _errors_of_float64(part)]  # a device rounds otherwise
    each = zip(part.truth, truths, allowed, strict=True)
    return None if any((abs(a - b) > most + ROUGHEST * abs(a)).any() for a, b, most in each) else part


def sample_at(expected: Expected, positions: np.ndarray) -> Expected | None:
    positions, shape = np.resize(spread(positions, _SAMPLE), _SAMPLE), expected.like[0].shape
    elements = expected.operands.map(lambda x: np.broadcast_to(x, shape).flat[positions] if x.shape else x)
    return standing_alone(expected, elements, [y.flat[positions] for y in expected.truth])


def spread(positions: np.ndarray, most: int) -> np.ndarray:
    """So many of them at most, evenly from the first to the last."""
    return positions[np.linspace(0, len(positions) - 1, min(len(positions), most)).astype(int)]


class ExactElements:
    """Some elements of each output, in exact arithmetic. Unless the reference is pointwise, that is all of them."""

    def __init__(self, expected: Expected, positions: np.ndarray | None) -> None:
        self._expected, self._like = expected, expected.operands
        self._stacks = [x[None] for x in expected.wide.flat()]
        if positions is not None:
            shape = expected.like[0].shape
            self._like = expected.operands.map(
                lambda x: np.broadcast_to(x, shape).flat[positions[:1]] if x.shape else x
            )
            columns = [np.broadcast_to(x, shape).flat[positions] for x in expected.wide.flat()]
            self._stacks = [x.reshape(-1, *y.shape) for x, y in zip(columns, self._like.flat(), strict=True)]

    def _at(self, stacks: Sequence[np.ndarray]) -> list[Known]:
        expected = self._expected
        return exact_truth(expected.reference, expected.quantity, self._like, stacks, expected.precision.compute.eps)

    def truths(self) -> list[Known]:
        return self._at(self._stacks)

    def _moved(self, seed: int, share: float, least: float = 0) -> list[Known]:
        """With each argument moved by between a half and all of this share, up or down."""
        rng, stacks = np.random.default_rng(seed), []
        for x in self._stacks:
            u = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
            stacks.append(x + np.where(x == 0, least, share * x) * u if is_floating(x) else x)
        return self._at(stacks)

    def wobbles(self, truths: Sequence[Known]) -> list[np.ndarray]:
        """From moving the arguments by FAR roundings. Moving both ways finds a jump on either side."""
        share = FAR * self._expected.precision.eps
        moved = [self._moved(0, share), self._moved(0, -share), self._moved(1, share)]
        return [np.max([abs(own[i].nearest - y.nearest) for own in moved], 0) for i, y in enumerate(truths)]

    def limits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, its limit at these points, or NaN if it has none, and by how much that may be off."""
        share = FAR * FLOAT64.eps
        sides = [self._moved(seed, way * share, way * _BESIDE) for seed in (0, 1) for way in (1, -1)]
        found = []
        for values in (np.stack([y.nearest for y in own]) for own in zip(*sides, strict=True)):
            mean = values.mean(0)
            apart = abs(values - mean).max(0)
            found.append(
                (np.where(apart <= _STRETCH * share * np.maximum(abs(mean), _BESIDE**0.5), mean, np.nan), apart)
            )
        return found


def make_exact(
    expected: Expected,
    found: Sequence[Stability],
    wanted: Sequence[np.ndarray],
    actual: Sequence[np.ndarray],
    most: int,
) -> None:
    """Computes the truth again where it is `wanted`, for `most` elements. Without an exact form, it stays as it is."""
    positions = None
    if is_pointwise(expected):
        positions = np.flatnonzero(np.any(wanted, 0))
        by_stability = np.argsort(np.max([(own.wobble / own.cap).flat[positions] for own in found], 0), kind="stable")
        positions = spread(positions[by_stability], most)
        if sample_at(expected, positions) is None:
            positions = None
    if positions is None and expected.reference.cost(expected.case.arrays).work > _MOST_EXACT_WORK:
        return
    try:
        _take_from(ExactElements(expected, positions), expected, found, wanted, actual, positions)
    except (NoExactForm, OutsideDomain, Unsupported):
        return


def _take_from(
    exact: ExactElements,
    expected: Expected,
    found: Sequence[Stability],
    wanted: Sequence[np.ndarray],
    actual: Sequence[np.ndarray],
    positions: np.ndarray | None,
) -> None:
    """The problem's own wobble is computed only if `actual` misses without it."""
    place = slice(None) if positions is None else positions

    def in_place(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        whole = np.zeros(like.shape, values.dtype)
        whole.flat[place] = values.ravel()
        return whole

    truths, is_far_off, is_undefined = exact.truths(), False, False
    for own, y, where, x in zip(found, truths, wanted, actual, strict=True):
        own.is_exact = where & in_place(y.is_known, where)
        is_undefined |= bool((where & np.isnan(own.truth) & ~np.isfinite(in_place(y.nearest, where))).any())
        own.is_exact &= np.isfinite(in_place(y.nearest, where))
        was_lost = own.is_exact & ((own.doubt > 0) | ~np.isfinite(own.truth))
        own.wobble = np.where(own.is_exact & ~np.isfinite(own.truth), np.inf, own.wobble)
        own.truth = np.where(own.is_exact, in_place(y.nearest, where), own.truth)
        own.doubt = np.where(own.is_exact, 0, own.doubt)
        own.cap = np.where(was_lost, least_cap(expected, own.truth * (own.doubt == 0)) + floor_of(expected), own.cap)
        is_far_off |= bool((was_lost & (abs(x - own.truth) > own.cap)).any())
    if is_far_off:
        granted = expected.wobble_by(RoundingAsAnyKernel)
        for own, moved, more in zip(found, exact.wobbles(truths), granted, strict=True):
            moved = np.nan_to_num(in_place(moved, own.truth), nan=np.inf) + FAR * finite_part(np, more)
            own.cap = np.where(own.is_exact, own.cap + moved, own.cap)
    if is_undefined and positions is not None:
        for own, (limit, apart), where in zip(found, exact.limits(), wanted, strict=True):
            is_removable = where & np.isnan(own.truth) & in_place(np.isfinite(limit), where)
            own.truth = np.where(is_removable, in_place(limit, where), own.truth)
            own.wobble = np.where(is_removable, in_place(apart, where), own.wobble)
            own.cap, own.is_exact = np.where(is_removable, own.wobble, own.cap), own.is_exact | is_removable
