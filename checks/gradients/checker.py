"""One order of derivative at one point. Arguments and outputs are handled as single vectors."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.cases.numbers import direction
from checks.errors import Unsupported
from checks.functions.base import Arrays, RealMap
from checks.gradients import subgradients
from checks.gradients.differences import Slope, Vector, confirmed, slope
from checks.gradients.search import Comparison, Search

UNRELIABLE = 1e-2  # differences that resolve less than this share of the gradient decide nothing


def _joined(arrays: Sequence[np.ndarray]) -> Vector:
    return np.concatenate([np.zeros(0), *(x.ravel() for x in arrays)])


def _split(vector: Vector, like: Sequence[np.ndarray]) -> Arrays:
    parts = np.split(vector, np.cumsum([x.size for x in like])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]


@dataclasses.dataclass
class Checker:
    """Its methods return the fields of a Result."""

    map: RealMap
    arrays: Arrays
    labels: Sequence[Any]  # for each array, a function from a position to the element's name
    rtol: float
    rng: np.random.Generator
    kinked: bool = False
    floor: float = 0.0  # a slope this small is lost in the rounding of the lower orders

    def __post_init__(self) -> None:
        self.x, self.outputs = _joined(self.arrays), self.map.values(self.arrays)
        self._centre = _joined(self.outputs)
        self.cotangent = direction(self.rng, len(self._centre), np.dtype(float)) * np.isfinite(self._centre)
        ends = itertools.accumulate((x.size for x in self.arrays), initial=0)
        self.spans = [range(start, stop) for start, stop in itertools.pairwise(ends)]
        finite = [np.where(np.isfinite(x), np.abs(x), 0) for x in self.arrays]
        # Steps follow each array's magnitude up to 1: beyond that, features are rarely any wider.
        self.scale = _joined(
            [
                np.isfinite(x) * np.maximum(min(s.mean(), 1) if s.any() else 1, s * np.sqrt(self.map.eps))
                for x, s in zip(self.arrays, finite, strict=True)
            ]
        )
        self._proven: list[range] = []  # arguments that differences bear out, though others are at a kink or jump
        self._residue = 0.0
        self.defined = bool(np.isfinite(self._centre).all() and not (np.isnan(self.x) | (self.x == np.inf)).any())

    @property
    def cotangents(self) -> Arrays:
        return _split(self.cotangent, self.outputs)

    def next_order(self) -> "Checker":
        """Of the gradient. There is no higher derivative at a kink, so it is taken beside one."""
        at = self.jittered() if self.kinked else self
        rounding = 64 * np.finfo(float).eps * float(np.linalg.norm(np.nan_to_num(at.cotangent * at._centre)))
        # Each derivative of a product brings another factor of the size of the arguments.
        floor = (at.floor + rounding) * np.abs(at.x).max(where=at.scale > 0, initial=1) / (at.scale.max() or 1)
        return dataclasses.replace(at, map=at.map.gradient(at.cotangents), floor=floor)

    def gradient(self, x: Vector) -> Vector:
        return _joined(self.map.pull(_split(x, self.arrays), self.cotangents))

    def _differences(self, line: Vector) -> Slope:
        def along(step: float) -> Vector:
            return _joined(self.map.values(_split(self.x + step * line, self.arrays)))

        return slope(along, self._centre, self.cotangent, self.map.eps, self.floor)

    def _forward(self, line: Vector, x: Vector | None = None) -> tuple[float, float]:
        arrays = self.arrays if x is None else _split(x, self.arrays)
        terms = (self.cotangent * _joined(self.map.push(arrays, _split(line, arrays))))[self.cotangent != 0]
        return float(terms.sum()), float(np.linalg.norm(terms))

    def _is_rounding(self, found: Comparison, line: Vector, *modes: str) -> bool:
        """Whether the rules scatter as widely as the gap among points that differ only in their last digits."""
        line = line * np.isin(np.arange(len(line)), found.span)
        twins = self.x * (1 + 256 * np.finfo(float).eps * self.rng.uniform(-1, 1, (6, len(line))))
        rules = {
            "reverse": lambda x: np.nan_to_num(self.gradient(x))[line != 0] @ line[line != 0],
            "forward": lambda x: self._forward(line, x)[0],
        }
        return any(found.gap < 4 * np.ptp([rules[mode](x) for x in twins]) for mode in modes)

    def _line(self) -> Vector:
        return self.scale * direction(self.rng, len(self.x), np.dtype(float))

    def element(self, index: int) -> tuple[str, str]:
        """The argument's name, and the element with its value."""
        i = next(i for i, span in enumerate(self.spans) if index in span)
        name, element = self.labels[i](np.unravel_index(index - self.spans[i].start, self.arrays[i].shape))
        return name, f"{element} = {self.x[index]:.9g}"

    def _failure(self, kind: str, message: str, index: int, evidence: str) -> dict[str, Any]:
        name, element = self.element(index)
        return {
            "verdict": "fail",
            "kind": kind,
            "message": message,
            "argument": name,
            "evidence": (f"{element}   {evidence}",),
        }

    def _wrong(self, found: Comparison, line: Vector, ours: str, theirs: str) -> dict[str, Any]:
        first = found.span.start
        # For a single output the cotangent is divided out, which leaves the derivative itself.
        factor = (line[first] if len(found.span) == 1 else 1) * (self.cotangent[0] if len(self.cotangent) == 1 else 1)
        numbers = f"{ours} {found.claimed / factor + 0.0:.7g}   {theirs} {found.estimate.value / factor + 0.0:.7g}"
        extent = f" The fault is in this element or the {len(found.span) - 1} after it." if len(found.span) > 1 else ""
        failure = self._failure("inaccurate", f"The {ours} disagrees with the {theirs}.{extent}", first, numbers)
        ratio = found.claimed / found.estimate.value if found.estimate.value else np.nan
        return failure | {"cause": "" if np.isnan(ratio) else f"the rule gives {ratio + 0.0:.6g} times the slope here."}

    def jittered(self) -> "Checker":
        """A point just beside this one, inwards, where no kink is hit."""
        hair = (2.0**-11 if self.map.eps < 1e-12 else 2.0**-4) * self.rng.uniform(0.25, 1, len(self.x))
        moved = (
            self.x + np.where(self.x == 0, self.scale, -np.sign(self.x) * np.minimum(self.scale, np.abs(self.x))) * hair
        )
        return dataclasses.replace(self, arrays=_split(moved, self.arrays), kinked=False)

    def check(self, may_move: bool = True) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the mode and what was found."""
        try:
            claimed = self.gradient(self.x)
        except Unsupported as error:
            yield "reverse", {"verdict": "unsupported", "message": str(error).splitlines()[0]}
            yield "forward", self._forward_mode(None)
            return
        if self.defined and np.isnan(claimed).any():
            message = f"NaN in {np.isnan(claimed).sum()} element(s) of the gradient, though the value is finite."
            yield "reverse", self._failure("nan", message, int(np.isnan(claimed).argmax()), "gradient nan")
            return
        self.scale = np.where(np.isfinite(claimed), self.scale, 0)
        usable = np.where(np.isfinite(claimed), claimed, 0)
        found = self._against_differences(
            lambda line: (float(usable @ line), float(np.linalg.norm(usable * line))), "reverse", may_move
        )
        if self.kinked or (self.defined and np.isinf(claimed).any()):
            self.kinked, self.scale = True, dataclasses.replace(self).scale
            found = self._at_a_kink(claimed)
        yield "reverse", found | {"elements": len(claimed), "unjudged": int((~np.isfinite(claimed)).sum())}
        if found["verdict"] != "fail":
            yield "forward", self._forward_mode(usable) if np.isfinite(claimed).all() else self._no_forward()

    @staticmethod
    def _no_forward() -> dict[str, Any]:
        return {"verdict": "unsupported", "message": "The gradient is not finite, so the modes cannot be compared."}

    def _against_differences(self, claim: Any, mode: str, may_move: bool, careful: bool = False) -> dict[str, Any]:
        second_opinion = Search(claim, functools.partial(confirmed, self._differences), self._line())
        search = second_opinion if careful else dataclasses.replace(second_opinion, estimate=self._differences)
        wholes = [search.compare(span) for span in self.spans if span]
        largest = max(max(w.size, abs(w.estimate.value) if np.isfinite(w.estimate.error) else 0) for w in wholes)
        smooth = [w for w in wholes if w.is_smooth(self.rtol)]
        if may_move and len(smooth) < len(wholes):
            self.kinked = True
            self._proven = [w.span for w in smooth if not w.exceeds(self.rtol / np.sqrt(len(w.span)))]
            return {}
        # Terms that cancel leave their rounding in the rule, even where the values show no slope at all.
        level = all(abs(w.estimate.value) <= w.estimate.error for w in wholes)
        self._residue = self.floor + 64 * self.map.eps * float(np.linalg.norm(search.line)) * level
        negligible = max(1e-3 * self.rtol * largest, self._residue)
        for whole in wholes:
            if whole.gap > negligible and (found := search.culprit(whole, self.rtol)):
                if self._is_rounding(found, search.line, mode):
                    continue
                if careful or second_opinion.compare(found.span).exceeds(self.rtol):
                    return self._wrong(found, search.line, f"{mode}-mode rule", "finite differences")
                return self._against_differences(claim, mode, may_move, careful=True)
        flat = 1e-4 * float(np.linalg.norm(search.line)) + 1e-300  # a slope of zero has no size to be measured against
        resolution = max(
            w.estimate.error
            and w.estimate.error / max(w.size, abs(np.nan_to_num(w.estimate.value)), largest / 100, flat)
            for w in wholes
        )
        if not self.cotangent.any() or not self.scale.any():
            return {
                "verdict": "note",
                "kind": "swamped",
                "message": "No value and gradient are finite, so nothing could be judged.",
            }
        if not resolution < UNRELIABLE * (1 if self.map.eps < 1e-5 else 20):
            message = f"The estimate is unreliable: the differences are {min(resolution, 1):.0%} or more uncertain."
            return {"verdict": "note", "kind": "swamped", "message": message}
        if self.map.eps > 1e-12:
            message = (
                "The function does not run wholly in float64. The gradient is right to "
                f"{max(resolution, self.rtol):.1g} of its norm; a smaller error, as in one element of many, may hide."
            )
            return {"verdict": "note", "kind": "loose", "message": message}
        return {"verdict": "pass"}

    def _at_a_kink(self, claimed: Vector) -> dict[str, Any]:
        nearby = next(self.jittered().check(may_move=False))[1]
        if nearby["verdict"] == "fail":
            return nearby
        hair = np.maximum(
            self.scale * max(2.0**-34, 64 * self.map.eps), np.abs(np.nan_to_num(self.x, neginf=0)) * 64 * self.map.eps
        )
        claimed = claimed.copy()
        for span in self._proven:
            claimed[span.start : span.stop][np.isfinite(claimed[span.start : span.stop])] = np.nan
        if wrong := subgradients.invalid(
            self.gradient, self.x, claimed, hair, [s for s in self.spans if s], max(self.rtol, 8 * self.map.eps)
        ):
            evidence = f"the rule gives {claimed[wrong[0]]:.7g}, but {wrong[1]}"
            return self._failure("invalid_subgradient", "Not a valid derivative or subgradient.", wrong[0], evidence)
        return nearby

    def _forward_mode(self, reverse: Vector | None) -> dict[str, Any]:
        """Forward mode against reverse mode if there is one, else against differences."""
        try:
            pushed = self._forward(self._line())[0]
        except Unsupported as error:
            return {"verdict": "unsupported", "message": str(error).splitlines()[0]}
        if np.isnan(pushed) and self.defined:
            return {"verdict": "fail", "kind": "nan", "message": "Forward mode gives NaN, though the value is finite."}
        if reverse is None or self.kinked:  # at a kink the two modes may each pick their own subgradient
            nearby = self.jittered()
            if reverse is not None:
                return nearby._forward_mode(np.nan_to_num(nearby.gradient(nearby.x)))
            return nearby._against_differences(nearby._forward, "forward", may_move=False)
        # At a stationary point both modes give only rounding, whose size the gradient beside it shows.
        beside = np.nan_to_num(self.gradient(self.jittered().x), posinf=0, neginf=0) * 2**11
        sizes = [reverse * self.scale, beside * self.scale * (self.map.eps < 1e-12), self.cotangent * self._centre]
        noise = self._residue + 64 * self.map.eps * sum(float(np.linalg.norm(np.nan_to_num(size))) for size in sizes)
        search = Search(self._forward, lambda line: Slope(float(reverse @ line), noise), self._line())
        for span in filter(None, self.spans):
            found = search.culprit(search.compare(span), max(self.rtol, 64 * self.map.eps))
            if found and not self._is_rounding(found, search.line, "forward", "reverse"):
                return self._wrong(found, search.line, "forward-mode rule", "reverse-mode rule")
        return {"verdict": "pass", "elements": len(reverse)}
