"""One order of derivative at one point: reverse mode against differences, and forward mode against reverse mode."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from checks.core.errors import Unsupported, first_line
from checks.core.formats import FLOAT32, FLOAT64
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences import at_a_kink, solvers
from checks.differences.groups import FEW_ARRAYS, Groups
from checks.differences.point import BESIDE_IN_FLOAT64, Point
from checks.differences.search import NEGLIGIBLE, SMALL_SHARE, Search, Trial, along, only
from checks.differences.slopes import ROUNDINGS, Slope, Vector, confirmed
from checks.judge.causes import factor_of_a_mesh

_RULES = {Quantity.GRAD: "reverse-mode rule", Quantity.JVP: "forward-mode rule"}
# Differences that resolve less than this share of the gradient decide nothing.
_UNRELIABLE, _UNRELIABLE_IN_HALF = 0.01, 0.2
_FLAT = 1e-4  # a slope of zero has no size to be measured against, so this share of the line's length stands in
_TWINS, _TWIN_DISTANCE = 6, 256  # points that differ only in their last digits, and by how many roundings
_SCATTER = 4  # a gap within this many times the rule's scatter over those points is rounding
_KINK_ROUNDINGS = 8  # the least tolerance at a kink


class _IsKinked(Exception):
    """The differences are not smooth. `proven` finds the arguments that they bear out nevertheless."""

    def __init__(self, proven: Callable[[], Sequence[range]]) -> None:
        self.proven = proven


@dataclasses.dataclass
class Checker:
    point: Point
    rtol: float
    mesh: Mapping[str, int] = dataclasses.field(default_factory=dict)  # the sizes of the function's mesh axes
    stated_error: float = 0.0  # that the function's values are meant to have
    may_be_a_solver: bool = False  # it has a loop that runs until its values say that it is done
    is_kinked: bool = False
    _residue: float = 0.0  # the rounding that cancelling terms leave in the rule

    def next_order(self) -> "Checker":
        """There is no higher derivative at a kink, so it is taken beside one."""
        return self.at((self.point.beside() if self.is_kinked else self.point).next_order())

    def at(self, point: Point) -> "Checker":
        return dataclasses.replace(self, point=point, is_kinked=False)

    def _beside(self) -> "Checker":
        return self.at(self.point.beside())

    def check(self) -> Iterator[tuple[Quantity, Observation]]:
        """What was found of reverse mode, and then of forward mode."""
        try:
            claimed = self.point.gradient(self.point.x)
        except Unsupported as error:
            yield Quantity.GRAD, Observation.unsupported(first_line(error))
            yield Quantity.JVP, self.forward_mode(None)
            return
        seen = self.reverse_mode(claimed)
        yield Quantity.GRAD, seen
        if seen.verdict is Verdict.FAIL:
            return
        if np.isfinite(claimed).all():
            yield Quantity.JVP, self.forward_mode(claimed)
        else:
            yield Quantity.JVP, Observation.unsupported("The gradient is not finite, so the modes cannot be compared.")

    def reverse_mode(self, claimed: Vector, may_move: bool = True) -> Observation:
        point, finite = self.point, np.isfinite(claimed)
        if point.is_defined and np.isnan(claimed).any():
            count = f"{np.isnan(claimed).sum()} element(s) of " if point.has_elements else ""
            message = f"NaN in {count}the gradient, though the value is finite."
            return self._failure(Kind.NAN, message, int(np.isnan(claimed).argmax()), "gradient nan")
        usable, scale = np.where(finite, claimed, 0), point.scale
        point.scale = np.where(finite, scale, 0)
        proven: Callable[[], Sequence[range]] = list
        try:
            seen = self._against_differences(usable, may_move)
            self.is_kinked = may_move and point.is_defined and bool(np.isinf(claimed).any())
        except _IsKinked as kink:
            self.is_kinked, proven = True, kink.proven
        if self.is_kinked:
            point.scale = scale
            seen = self._at_a_kink(claimed, proven)
        return seen.but(elements=len(claimed), unjudged=int((~finite).sum()))

    def _at_a_kink(self, claimed: Vector, proven: Callable[[], Sequence[range]]) -> Observation:
        beside = self._beside()
        nearby = beside.reverse_mode(beside.point.gradient(beside.point.x), may_move=False)
        if nearby.verdict is Verdict.FAIL:
            return nearby
        rtol = max(self.rtol, _KINK_ROUNDINGS * self.point.format.eps)
        if len(self.point.spans) > FEW_ARRAYS and not at_a_kink.invalid(self.point, claimed, [], rtol):
            return nearby  # which spares a comparison for each of them
        wrong = at_a_kink.invalid(self.point, claimed, proven(), rtol)
        if wrong is None:
            return nearby
        index, instead = wrong
        evidence = f"the rule gives {claimed[index]:.7g}, but {instead}"
        return self._failure(Kind.INVALID_SUBGRADIENT, "Not a valid derivative or subgradient.", index, evidence)

    def _groups(self, search: Search, gradient: Vector | None) -> Groups | None:
        """Only float64 has the digits to spare."""
        spans = list(filter(None, self.point.spans))
        if gradient is None or len(spans) <= FEW_ARRAYS or self.point.format != FLOAT64:
            return None
        return Groups(search, spans, gradient, self.rtol)

    def _against_differences(self, gradient: Vector | None, may_move: bool, careful: bool = False) -> Observation:
        """Without a gradient, forward mode makes the claims.

        A `careful` search confirms every estimate, and not only the one that convicts.
        """
        point, mode = self.point, Quantity.JVP if gradient is None else Quantity.GRAD
        claim = point.forward if gradient is None else functools.partial(along, gradient)
        second_opinion = Search(claim, functools.partial(confirmed, point.differences), point.line_for(gradient))
        search = second_opinion if careful else dataclasses.replace(second_opinion, estimate=point.differences)
        groups, compare = self._groups(search, gradient), functools.cache(search.compare)
        batches = ([span] for span in groups.doubtful()) if groups else [filter(None, point.spans)]
        largest, length = groups.largest if groups else 0, float(np.linalg.norm(search.line))
        self._residue = point.floor
        # A saturated output does not move at all, though the rule counts its slope.
        unseen = FLOAT64.eps * float(np.abs(np.nan_to_num(point.cotangent * point.centre)).max())
        wholes: list[Trial] = []
        for batch in batches:
            fresh = list(map(compare, batch))
            wholes += fresh
            if may_move and not all(whole.is_smooth(self.rtol) for whole in fresh):
                raise _IsKinked(functools.partial(self._proven, compare))
            largest = max(largest, *(whole.magnitude for whole in fresh))
            if all(abs(whole.estimate.value) <= whole.estimate.error for whole in wholes):
                # Terms that cancel leave their rounding in the rule, even where the values show no slope at all.
                self._residue = point.floor + ROUNDINGS * point.format.eps * length
            for whole in fresh:
                is_negligible = not whole.gap > max(NEGLIGIBLE * self.rtol * largest, self._residue, unseen)
                found = None if is_negligible else search.culprit(whole, self.rtol)
                if found is None or self._is_rounding(found, search.line, [mode]):
                    continue
                if not careful and not second_opinion.compare(found.span).exceeds(self.rtol):
                    return self._against_differences(gradient, may_move, careful=True)
                if fault := self._unless_a_tolerance(found, whole, search.line, mode):
                    return fault
        return self._as_far_as_resolved(wholes, max(SMALL_SHARE * largest, _FLAT * length, FLOAT64.tiny))

    def _unless_a_tolerance(self, found: Trial, whole: Trial, line: Vector, mode: Quantity) -> Observation | None:
        """The fault. None if the stated error of the values explains it, and any gap of the `whole` array too."""

        def long_step(trial: Trial) -> solvers.LongStep | None:
            own = only(line, trial.span)
            return solvers.long_step(self.point, trial, own, functools.partial(self._claimed, mode, own))

        seen = self._wrong(found, line, _RULES[mode], "finite differences")
        if self.stated_error:
            steps = map(long_step, [found, whole] if whole.exceeds(self.rtol) else [found])
            explained = (step and step.is_explained_by(self.stated_error, self.may_be_a_solver) for step in steps)
            return None if all(explained) else seen
        step = long_step(found) if self.may_be_a_solver else None
        return seen.but(cause=step.advice, symptom=solvers.TOLERANCE) if step and step.has_shrunk else seen

    def _claimed(self, mode: Quantity, line: Vector, x: Vector) -> float:
        """The slope along a line by the rule, at any point."""
        if mode is Quantity.JVP:  # a rule is linear in its tangent, and its rounding is not
            length = self.point.rng.uniform(0.5, 1.5)
            return self.point.forward(length * line, x)[0] / length
        return np.nan_to_num(self.point.gradient_nearby(x))[line != 0] @ line[line != 0]

    def _proven(self, compare: Callable[[range], Trial]) -> list[range]:
        smooth = [whole for whole in map(compare, filter(None, self.point.spans)) if whole.is_smooth(self.rtol)]
        return [whole.span for whole in smooth if not whole.exceeds(self.rtol / np.sqrt(len(whole.span)))]

    def _as_far_as_resolved(self, wholes: Sequence[Trial], least_size: float) -> Observation:
        """Nothing is wrong. That is a pass only if the differences could have shown it."""
        point = self.point
        resolution = max(
            (w.estimate.error / max(w.size, abs(np.nan_to_num(w.estimate.value)), least_size) for w in wholes),
            default=0,
        )
        if not point.cotangent.any() or not point.scale.any():
            return Observation(
                Verdict.NOTE, Kind.SWAMPED, "No value and gradient are finite, so nothing could be judged."
            )
        if not resolution < (_UNRELIABLE_IN_HALF if point.format.eps > FLOAT32.eps else _UNRELIABLE):
            message = f"The estimate is unreliable: the differences are {min(resolution, 1):.0%} or more uncertain."
            return Observation(Verdict.NOTE, Kind.SWAMPED, message)
        if point.format != FLOAT64:
            message = (
                "The function does not run wholly in float64. The gradient is right to "
                f"{max(resolution, self.rtol):.1g} of its norm; a smaller error, as in one element of many, may hide."
            )
            return Observation(Verdict.NOTE, Kind.LOOSE, message)
        return Observation(Verdict.PASS)

    def forward_mode(self, reverse: Vector | None) -> Observation:
        """Against reverse mode if there is one, else against differences."""
        try:
            pushed = self.point.forward(self.point.random_line())[0]
        except Unsupported as error:
            return Observation.unsupported(first_line(error))
        if np.isnan(pushed) and self.point.is_defined:
            return Observation(Verdict.FAIL, Kind.NAN, "Forward mode gives NaN, though the value is finite.")
        if reverse is not None and not self.is_kinked:
            return self._against_reverse_mode(reverse)
        beside = self._beside()  # at a kink the two modes may each pick their own subgradient
        if reverse is None:
            return beside._against_differences(None, may_move=False)
        return beside.forward_mode(np.nan_to_num(beside.point.gradient(beside.point.x)))

    def _against_reverse_mode(self, reverse: Vector) -> Observation:
        point = self.point
        sizes = [reverse * point.scale, point.cotangent * point.centre]
        if point.format == FLOAT64:
            # At a stationary point both modes give only rounding, whose size the gradient beside it shows.
            beside = np.nan_to_num(point.gradient(point.beside().x), posinf=0, neginf=0)
            sizes.append(beside / BESIDE_IN_FLOAT64 * point.scale)
        rounding = ROUNDINGS * point.format.eps
        noise = self._residue + rounding * sum(float(np.linalg.norm(np.nan_to_num(size))) for size in sizes)
        line = point.line_for(reverse)
        search = Search(point.forward, lambda line: Slope(float(reverse @ line), noise), line)
        groups = self._groups(search, reverse)
        for span in groups.doubtful() if groups else filter(None, point.spans):
            rtol = max(self.rtol, rounding, solvers.BEYOND_THE_TOLERANCE * self.stated_error)
            found = search.culprit(search.compare(span), rtol)
            if found and not self._is_rounding(found, line, list(_RULES)):
                seen = self._wrong(found, line, _RULES[Quantity.JVP], _RULES[Quantity.GRAD])
                return seen.but(message=f"{Law.MODES.is_broken} {seen.message}")
        return Observation(Verdict.PASS, elements=len(reverse))

    def _is_rounding(self, found: Trial, line: Vector, modes: Sequence[Quantity]) -> bool:
        """Whether the rules scatter as widely as the gap among points that differ only in their last digits."""
        point, line = self.point, only(line, found.span)
        twins = point.x * (1 + _TWIN_DISTANCE * FLOAT64.eps * point.rng.uniform(-1, 1, (_TWINS, len(line))))

        return any(found.gap < _SCATTER * np.ptp([self._claimed(mode, line, x) for x in twins]) for mode in modes)

    def _failure(self, kind: Kind, message: str, index: int, evidence: str) -> Observation:
        name, element = self.point.element(index)
        return Observation(Verdict.FAIL, kind, message, argument=name, evidence=(f"{element}   {evidence}",))

    def _wrong(self, found: Trial, line: Vector, ours: str, theirs: str) -> Observation:
        first, cotangent, estimate = found.span.start, self.point.cotangent, found.estimate.value
        # For a single output the cotangent is divided out, which leaves the derivative itself.
        factor = (line[first] if len(found.span) == 1 else 1) * (cotangent[0] if len(cotangent) == 1 else 1)
        numbers = f"{ours} {found.claimed / factor + 0.0:.7g}   {theirs} {estimate / factor + 0.0:.7g}"
        others = len(found.span) - 1 if self.point.has_elements else 0
        extent = f" The fault is in this element or the {others} after it." if others else ""
        seen = self._failure(Kind.INACCURATE, f"The {ours} disagrees with the {theirs}.{extent}", first, numbers)
        if not estimate or np.isnan(found.claimed / estimate):
            return seen
        times = found.claimed / estimate + 0.0
        cause = factor_of_a_mesh("gradient", times, self.mesh) or f"the rule gives {times:.6g} times the slope here."
        return seen.but(cause=cause)
