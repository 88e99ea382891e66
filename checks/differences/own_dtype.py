"""Holds the gradient in the user's own dtypes to that in float64, which differences have borne out.

A function may take another path in its own dtype, such as a fused kernel, and differences there resolve little. So
the two gradients are compared. A gap is a fault if it is more than rounding explains, if it stays the same at *twins*
of the point, which round differently, and if the function's values do not show it too.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from checks.core.formats import FLOAT32, Format
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences.blocks import usual_size
from checks.differences.real_map import Arrays, RealMap, are_alike, from_real, to_real
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference

OWN_DTYPE = "own dtype"  # the symptom of a gradient that is right only in float64
_NEAR_OVERFLOW = 1 / 4  # of the largest number: a gradient this large may overflow on its way
# Roundings by which a gradient may miss that in float64: in any direction, and as one factor on all its elements. A
# constant that is rounded to the dtype is such a factor, of up to half a rounding.
_ANY_DEPARTURE, _UNIFORM_DEPARTURE = 16, 1.5
_LEAST_DEPARTURE = 2.0**-12  # float32 also carries the error of approximations such as exp
_TWIN_ROUNDINGS, _LEAST_TWIN_DISTANCE = 2, 2.0**-16  # the latter is enough to leave a kink that float32 has crossed
# Numbers of twins, each with how many times their scatter a gap must be to stay suspect. Noise passes all three about
# once in 100,000 times.
_SCATTERS = {2: 1, 4: 2, 8: 4}
_LOSS_SCALES = 2.0 ** np.arange(12, 0, -3)  # tried in turn, as training in float16 does against underflow
_STEPS = 2.0 ** np.arange(-20, 1)  # of an array's usual size
_UNLIKE = 1 / 8  # of an output's norm: it is another function there, as when its random numbers follow the dtype
_STRAIGHT = 1 / 4  # the share by which a difference may miss the slope, for its step to count as short
_VALUE_SCATTERS = 8  # a change in the values must be this many times their scatter, for half of it to stand out
# A half type loses small terms in its sums for good, which adds up over many layers. Short of this share of the norm,
# only a hand-written rule by itself, or a gap that is no rounding at all, is held to the limits above.
_GROSS = 1 / 2
_MOSTLY = 0.9  # of a gap must be one factor, for that to be named as its cause
_MOST_TRIED = 3  # suspect arrays whose values are looked at


def is_half(format: Format) -> bool:
    return format.eps > FLOAT32.eps


def allowed_departure(format: Format, roundings: float = _ANY_DEPARTURE) -> float:
    """As a share of an array's norm."""
    return max(roundings * format.eps, _LEAST_DEPARTURE)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Over the elements at which both are finite."""
    a, b = to_real(a), to_real(b)
    total = float(np.vdot(a, b))
    return total if np.isfinite(total) else float(np.sum(a * b, where=np.isfinite(a) & np.isfinite(b)))


def _total(cotangents: Arrays, values: Arrays) -> float:
    return sum(map(_dot, cotangents, values))


@dataclasses.dataclass
class _Gap:
    """Of one array's gradient, over several points."""

    total: np.ndarray | None = None  # of the gaps, each as a share of the float64 gradient's norm
    squares: float = 0.0  # the sum of their squared norms
    factors: list[float] = dataclasses.field(default_factory=list)  # the part of each that lies along that gradient
    size: float = 0.0  # that norm

    def add(self, own: np.ndarray, wide: np.ndarray) -> None:
        gap, norm = to_real(own) - wide, np.sqrt(_dot(wide, wide))
        self.size = self.size or max(norm, np.sqrt(_dot(gap, gap)) * FLOAT32.eps)
        self.factors.append(_dot(gap, wide) / norm**2 if norm else 0.0)
        share = np.nan_to_num(np.asarray(gap / (self.size or 1), np.float32), copy=False, posinf=0, neginf=0)
        self.squares += _dot(share, share)
        self.total = share if self.total is None else self.total + share

    @property
    def lasting(self) -> float:
        """The norm of the mean gap."""
        assert self.total is not None
        return np.sqrt(_dot(self.total, self.total)) / len(self.factors)

    def is_suspect(self, format: Format, scatters: float) -> bool:
        count, lasting = len(self.factors), self.lasting
        scatter = np.sqrt(max(self.squares - count * lasting**2, 0) / max(count - 1, 1))
        if lasting > allowed_departure(format) + scatters * scatter:
            return True
        scatter = float(np.std(self.factors, ddof=1)) if count > 1 else 0
        return abs(float(np.mean(self.factors))) > allowed_departure(format, _UNIFORM_DEPARTURE) + scatters * scatter


def passes(cotangents: Arrays, format: Format) -> list[Arrays]:
    """A loss has a backward pass of its own. In a half type, its logits' cotangent would absorb its small terms."""
    is_scalar = [g.size == 1 for g in cotangents]
    if not is_half(format) or len(set(is_scalar)) < 2:
        return [cotangents]
    pairs = list(zip(cotangents, is_scalar, strict=True))
    return [[g if kind == wanted else np.zeros_like(g) for g, kind in pairs] for wanted in (True, False)]


class OwnDtype:
    """Constructing it raises Unsupported if there is no gradient in the own dtypes."""

    def __init__(
        self, native: RealMap, wide: RealMap, arrays: Arrays, cotangents: Arrays, names: Sequence[str]
    ) -> None:
        self._native, self._wide, self._arrays, self._names = native, wide, arrays, names
        self._cotangents = self._rounded(cotangents)
        self._values, self._own = native.values_and_gradients(arrays, self._cotangents)
        values, self._truth = wide.values_and_gradients(arrays, self._cotangents)
        self._has_the_same_values = are_alike(self._values, values, _UNLIKE)
        self._value_gaps: list[float] = []

    def _rounded(self, cotangents: Arrays) -> list[np.ndarray]:
        """So that both dtypes get the same."""
        return [to_real(from_real(g, y)) for g, y in zip(cotangents, self._native.outputs, strict=True)]

    def overflow(self) -> tuple[int, int, str] | None:
        """An array and an element at which a rule overflows where in float64 it does not, with their numbers."""
        if not all(np.isfinite(y).all() for y in self._values):
            return None
        for i, (own, truth) in enumerate(zip(self._own, self._truth, strict=True)):
            if np.isfinite(own).all():
                continue
            wrong = ~np.isfinite(own) & (
                np.abs(truth) < _NEAR_OVERFLOW * min(Format.of(own.dtype).largest, FLOAT32.largest)
            )
            if wrong.any():
                at = int(wrong.argmax())
                return i, at, f"gradient {own.flat[at]}   in float64 {truth.flat[at]:.7g}"
        return None

    def departure(
        self, rng: np.random.Generator, is_one_rule: bool, is_large: bool, meant: float
    ) -> Observation | None:
        """A failure, or a note if a lasting gap could not be shown to be one. It can be asked once.

        A gap up to the share `meant` of a gradient's norm is one that the function has on purpose.
        """
        gaps = {i: gap for i, gap in self._lasting_gaps(rng).items() if gap.lasting > meant}
        format = self._native.format
        if not gaps:
            return None
        by_effect = sorted(gaps, key=lambda i: -gaps[i].lasting * gaps[i].size * usual_size(self._arrays[i]))
        convicting = by_effect
        if is_half(format) and not is_one_rule:
            other_formula = set() if is_large else self._with_another_formula()
            convicting = [i for i in by_effect if gaps[i].lasting > _GROSS or i in other_formula]
        if self._has_the_same_values:
            for i in convicting[:_MOST_TRIED]:
                if self._values_deny(i, gaps[i]):
                    return self._failure(i, gaps[i])
        name, gap = self._names[by_effect[0]], gaps[by_effect[0]].lasting
        why = "Rounding may explain that" if self._has_the_same_values else "So are the function's values"
        message = (
            f"In {format.name}, the gradient of {name} is off that in float64, by {gap:.2g} of its norm. {why}, and it "
            "was shown to be right in float64 only."
        )
        return Observation(Verdict.NOTE, Kind.LOOSE, message, argument=name, symptom=OWN_DTYPE)

    def _with_another_formula(self) -> set[int]:
        """The arrays whose gap stays when the steps that it takes in its own dtypes are run without any rounding."""
        case = self._native.case(self._arrays, self._cotangents)
        truths = Expected(OwnReference(self._native.model), case, Quantity.GRAD).truth
        pairs = zip(truths, self._wide.pull(self._arrays, self._cotangents), strict=True)
        share = allowed_departure(self._native.format, _UNIFORM_DEPARTURE)
        return {i for i, (own, wide) in enumerate(pairs) if not are_alike([to_real(np.conj(own))], [wide], share)}

    def _lasting_gaps(self, rng: np.random.Generator) -> dict[int, _Gap]:
        format, gaps = self._native.format, {}
        while self._own:
            first = _Gap()
            first.add(self._own.pop(), self._truth.pop())  # which frees them, one by one
            if first.is_suspect(format, scatters=0):
                gaps[len(self._own)] = _Gap()
        if gaps and format.tiny > FLOAT32.tiny:
            self._scale_the_loss()
        for count in range(1, max(_SCATTERS) + 1):
            if gaps:
                self._add_a_twin(gaps, rng)
            if count in _SCATTERS:
                gaps = {i: gap for i, gap in gaps.items() if gap.is_suspect(format, _SCATTERS[count])}
        return gaps

    def _scale_the_loss(self) -> None:
        for scale in _LOSS_SCALES:
            gradients = self._native.values_and_gradients(self._arrays, [2 * scale * g for g in self._cotangents])[1]
            if all(np.isfinite(g).all() for g in gradients):  # with room to spare, for the twins
                self._cotangents = [scale * g for g in self._cotangents]
                return

    def _add_a_twin(self, gaps: dict[int, _Gap], rng: np.random.Generator) -> None:
        distance = max(_TWIN_ROUNDINGS * self._native.format.eps, _LEAST_TWIN_DISTANCE)
        twin = [(x * (1 + distance * (2 * rng.random(x.shape, np.float32) - 1))).astype(x.dtype) for x in self._arrays]
        # Other cotangents make the backward pass round differently too.
        factor = rng.uniform(0.5, 1)
        cotangents = self._rounded([factor * g for g in self._cotangents])
        (values, own), (wide_values, truth) = (
            one.values_and_gradients(twin, cotangents) for one in (self._native, self._wide)
        )
        self._value_gaps.append(_total(self._cotangents, values) - _total(self._cotangents, wide_values))
        for i, gap in gaps.items():
            gap.add(to_real(own[i]) / factor, truth[i] / factor)

    def _values_deny(self, i: int, gap: _Gap) -> bool:
        """Whether they follow the float64 gradient along the gap, over the shortest step that rounding leaves clear."""
        assert gap.total is not None
        x, line = self._arrays[i], gap.total / np.abs(gap.total).max()
        terms = np.sqrt(sum(_dot(g * y, g * y) for g, y in zip(self._cotangents, self._values, strict=True)))
        scatter = max(np.std(self._value_gaps, ddof=1), FLOAT32.eps * terms)
        noise = _VALUE_SCATTERS * np.sqrt(2) * scatter  # a rise has two ends
        for step in _STEPS * usual_size(x):
            ends = [(to_real(x) + sign * step * line).astype(x.dtype) for sign in (1, -1)]
            move = to_real(ends[0]) - to_real(ends[1])
            claimed = _dot(gap.total, move) * gap.size / len(gap.factors)  # beyond what float64 claims
            if abs(claimed) > noise:
                break
        else:
            return False
        slope, rise = _dot(self._wide.pull(self._arrays, self._cotangents)[i], move), self._rise(self._wide, i, ends)
        is_straight = abs(rise - slope) <= _STRAIGHT * max(abs(slope), abs(claimed))
        return is_straight and abs(self._rise(self._native, i, ends) - rise) < abs(claimed) / 2

    def _rise(self, map: RealMap, i: int, ends: Arrays) -> float:
        ahead, behind = (map.values([*self._arrays[:i], end, *self._arrays[i + 1 :]]) for end in ends)
        return _total(self._cotangents, [a - b for a, b in zip(ahead, behind, strict=True)])

    def _failure(self, i: int, gap: _Gap) -> Observation:
        name, dtype, factor = self._names[i], self._native.format.name, 1 + float(np.mean(gap.factors))
        message = "In the arguments' own dtype, as it is run, the gradient is not that of the function's values."
        evidence = (
            f"{name}   its gradient in {dtype} is {gap.lasting:.3g} of its norm from that in float64, which is right"
        )
        seen = Observation(Verdict.FAIL, Kind.INACCURATE, message, argument=name, evidence=(evidence,))
        seen = seen.but(symptom=OWN_DTYPE)
        is_uniform = abs(factor - 1) > _MOSTLY * gap.lasting
        return seen.but(cause=f"the rule gives {factor:.3g} times the slope.") if is_uniform else seen
