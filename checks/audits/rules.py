"""Holds a hand-written derivative to its own forward function, at the size and on the device of the real run.

The function is called in the widest dtype that it takes, and its gradient is compared with finite differences: along
the gradient itself, which shows a wrong size, and along a random direction, which shows a missing part. Then the
gradient in the model's own dtype is compared with that one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.errors import first_line, is_out_of_memory
from checks.core.formats import Format, coarsest, formats_of
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.numbers import Numbers
from checks.frameworks.watching import RuleCall
from checks.judge.statistics import percent

_STEPS = (1e-2, 3e-2, 1e-3, 3e-3, 1e-4, 1e-1, 1e-5, 1e-6)  # of an argument's typical size, the likeliest first
_LEAST_STEP = 8  # roundings of the argument
_CLOSELY = 1e-3  # a float32 difference is good to about a tenth of this
_STEADY = 1 / 4  # of the mismatch: two steps that agree so well have measured the slope
_BY_CHANCE = 3  # standard deviations
_ROUNDINGS, _SINGLE_ROUNDINGS = 16, 2**11  # by which a gradient in its own dtype may miss the wide one
_BIAS = 1.5  # eps: the slope of that miss
_LOOKED_AT = 4096  # elements, for an argument's typical size
_FIRST_SEED = 100  # of the random directions. The cotangents' seeds start at 0, and a direction must not equal one.


class _Difference(NamedTuple):
    """One central difference, in units of the change that the gradient makes typical for its direction."""

    step: float
    mismatch: float  # measured, less predicted
    bend: float  # how much of it a kink at the point itself could explain


class _Point:
    """The rule at one set of arguments, with fixed random cotangents."""

    def __init__(self, rule: RuleCall, numbers: Numbers, arrays: Sequence[Any], cotangents: Sequence[Any] = ()) -> None:
        self._rule, self._numbers, self.arrays = rule, numbers, arrays
        self.outputs, pull = rule.evaluate(arrays)
        self.cotangents = cotangents or [numbers.normal(y, seed) for seed, y in enumerate(self.outputs)]
        self.gradients = pull(self.cotangents)
        self.format = coarsest(formats_of([*self.gradients, *self.outputs])) or Format.of(arrays[0].dtype)

    def norm(self, x: Any) -> float:
        return float(self._numbers.xp.linalg.norm(self.finite(x).reshape(-1)))

    def finite(self, x: Any) -> Any:
        x = self._numbers.wide(x)
        return x if self._numbers.is_finite(x) else self._numbers.xp.where(self._numbers.not_finite(x), 0, x)

    def dot(self, a: Any, b: Any) -> float:
        """Of a gradient or cotangent, and a change."""
        return float(self.finite(self._numbers.as_a_direction(a).conj() * b).sum().real)

    def difference(self, index: int, direction: Any, step: float, is_random: bool) -> _Difference | None:
        """None if the step leaves the function's domain. It is taken as the argument's dtype rounds it."""
        numbers, x = self._numbers, self.arrays[index]
        ends = [numbers.cast(numbers.wide(x) + sign * step * direction, numbers.dtype_of(x)) for sign in (1, -1)]
        results = [self._rule.evaluate([*self.arrays[:index], end, *self.arrays[index + 1 :]])[0] for end in ends]
        moved, gradient = (
            self.finite(numbers.wide(ends[0]) - numbers.wide(ends[1])),
            numbers.wide(self.gradients[index]),
        )
        measured, bend = 0.0, 0.0
        for y, forth, back, cotangent in zip(self.outputs, *results, self.cotangents, strict=True):
            if any((numbers.not_finite(end) != numbers.not_finite(y)).any() for end in (forth, back)):
                return None
            y, forth, back, cotangent = map(numbers.wide, (y, forth, back, cotangent))
            measured += self.dot(cotangent, forth - back)
            curve = self.finite(cotangent * (forth + back - 2 * y))
            bend += _BY_CHANCE * self.norm(curve) if is_random else float(abs(curve).sum())
        predicted = self.dot(gradient, moved)
        typical = self.norm(gradient * moved) if is_random else abs(predicted)
        scale = max(typical, abs(measured), np.finfo(float).tiny)
        return _Difference(step, (measured - predicted) / scale, bend / scale)


def _directions(point: _Point, numbers: Numbers, index: int) -> list[tuple[Any, bool]]:
    """Each is as large as the argument's elements typically are. Beside it is whether it is random."""
    x, gradient = point.finite(point.arrays[index]), point.finite(point.gradients[index])
    root = math.sqrt(math.prod(x.shape))
    some = abs(numbers.on_the_host(x.reshape(-1)[:: math.prod(x.shape) // _LOOKED_AT | 1]))
    size = float(np.median(some[some > 0])) if some.any() else 1.0  # masks would swamp a mean
    found = [(size * numbers.wide(numbers.normal(x, seed=_FIRST_SEED + index)), True)]
    if point.norm(gradient):
        along = gradient / (abs(gradient) + point.norm(gradient) / root)  # no element moves much more than the others
        found.insert(0, (size * numbers.as_a_direction(along), False))
    return found


def _mismatch(point: _Point, index: int, direction: Any, is_random: bool) -> float | None:
    """0 if the gradient is right along this direction, and None if the differences cannot tell."""
    limit, found = max(_CLOSELY, point.format.eps), []
    least = _LEAST_STEP * Format.of(point.arrays[index].dtype).eps
    for step in (step for step in _STEPS if step >= least or step == max(_STEPS)):
        if difference := point.difference(index, direction, step, is_random):
            if abs(difference.mismatch) <= limit:
                return 0.0
            found.append(difference)
    found.sort()
    for small, large in zip(found, found[1:], strict=False):
        is_steady = abs(small.mismatch - large.mismatch) <= _STEADY * abs(small.mismatch)
        if is_steady and abs(small.mismatch) > limit + small.bend:
            return small.mismatch
    return None


def _widest(rule: RuleCall, numbers: Numbers, own: _Point) -> _Point:
    for name in numbers.widest_dtypes(rule.arrays[0]):
        dtypes = [np.promote_types(name, numbers.dtype_of(x)) if x.itemsize > 2 else name for x in rule.arrays]
        try:
            return _Point(rule, numbers, list(map(numbers.cast, rule.arrays, dtypes)), own.cotangents)
        except Exception as error:
            if is_out_of_memory(error):
                raise
    return own


def _against_the_wide_one(own: _Point, wide: _Point, index: int) -> str:
    """What is wrong with the gradient in the model's dtype, if anything."""
    mine, due = own.finite(own.gradients[index]), own.finite(wide.gradients[index])
    if not (size := own.norm(due)):
        return ""
    error, slope = own.norm(mine - due) / size, float(((mine - due) * due.conj()).real.sum()) / size**2
    is_half = own.format.eps > Format.of(np.dtype("float32")).eps
    limit = own.format.eps * (_ROUNDINGS if is_half else _SINGLE_ROUNDINGS)
    chance = _BY_CHANCE * error / math.sqrt(math.prod(mine.shape))
    if error > limit or (is_half and abs(slope) > _BIAS * own.format.eps + chance):
        return f"In {own.format.name} it is off by {percent(error)}, though it is right in {wide.format.name}."
    return ""


def check(rule: RuleCall, numbers: Numbers) -> list[Observation]:
    """One for each argument that needs a gradient."""
    try:
        own = _Point(rule, numbers, rule.arrays)
        wide = _widest(rule, numbers, own)
        filled = [i for i, x in enumerate(rule.arrays) if math.prod(x.shape)]
        found = {i: _of_argument(own, wide, numbers, i) for i in filled}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return [Observation.unsupported(f"It does not run by itself: {first_line(error)}")]
    return [seen.but(argument=f"input{i}", elements=math.prod(rule.arrays[i].shape)) for i, seen in found.items()]


def _of_argument(own: _Point, wide: _Point, numbers: Numbers, index: int) -> Observation:
    if all(map(numbers.is_finite, (*own.arrays, *own.outputs))) and numbers.is_nan(own.gradients[index]).any():
        return Observation(Verdict.FAIL, Kind.NAN, "Its backward gives NaN, where its inputs and results are finite.")
    mismatches = []
    for direction, is_random in _directions(wide, numbers, index):
        mismatches.append(_mismatch(wide, index, direction, is_random))
        if mismatches[-1]:
            way = "a random direction" if is_random else "the gradient"
            message = (
                f"Its backward is not the derivative of its forward: off by {percent(abs(mismatches[-1]))} along {way}."
            )
            return Observation(Verdict.FAIL, Kind.INACCURATE, message)
    if 0 not in mismatches:
        return Observation.unsupported("Finite differences of its forward do not settle, as at a kink or a jump.")
    if own is not wide and (problem := _against_the_wide_one(own, wide, index)):
        return Observation(Verdict.FAIL, Kind.INACCURATE, problem)
    return Observation(Verdict.PASS)
