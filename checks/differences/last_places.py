"""Holds a hand-written derivative in float64 to the last digits, which the search among differences leaves open.

A small function is differenced in exact arithmetic, and its rule is run so too. Neither rounds then, so only a formula
or a constant can make a gap. Any other function is held to what differences in float64 resolve.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from checks.core.case import Case, Operands
from checks.core.errors import NoExactForm, Unsupported, loses_the_device
from checks.core.formats import FLOAT64, UNITS_IN_WIDER, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import rules
from checks.differences.blocks import usual_size
from checks.differences.orders import Maps
from checks.differences.point import Point, split
from checks.differences.search import along, only
from checks.differences.slopes import confirmed
from checks.frameworks.model import Rule
from checks.program.step import Tag
from checks.truth.draws import finite_part
from checks.truth.exact import Known, exact_truth
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference

# Gaps that fail, as shares of a slope's terms. The exact slope of a polynomial that stands for a function to the last
# place is hundreds of ULP from that function's. Libraries have float64 functions with no more than ten digits.
_LEAST_IF_EXACT, _LEAST = 2.0**-42, 2.0**-30
_LARGEST = 2.0**-18  # a larger gap is no lack of digits. The whole function has passed, so its callers make up for it.
_MOST_WORK = 2**14  # of a function that is run in exact arithmetic
_STEPS = (2.0**-32, 2.0**-40)  # of the exact differences, as shares of each element
_POINTS, _ALIKE = 3, 1 / 2  # a gap must show at so many points nearby, within this share. Rounding would not.
_RULES = {Quantity.GRAD: "reverse-mode rule", Quantity.JVP: "forward-mode rule"}


class Gap(NamedTuple):
    """Along a line that moves one argument."""

    mode: Quantity
    claimed: float
    slope: float  # by differences
    size: float  # of the slope's terms, added in quadrature
    doubt: float  # what the differences, and the rounding of constants, may explain

    @property
    def share(self) -> float:
        return (self.claimed - self.slope) / max(self.size, abs(self.slope), FLOAT64.tiny)

    def is_beyond(self, least: float) -> bool:
        return abs(self.claimed - self.slope) > self.doubt + least * self.size and abs(self.share) < _LARGEST


def check(rule: Rule, seed: int) -> Observation | None:
    """The fault, if it has one. A rule that cannot be run by itself is not accused."""
    try:
        with rules.as_a_model(rule, rule.function) as model:
            survey = model.survey(model.given_arrays())
            may_be_a_solver = Tag.BRANCHES in survey.tags or survey.reads_values  # its tolerance would be a gap
            gap = None if may_be_a_solver else _gap_in(Maps(model, is_one_rule=True), seed)
    except Exception as error:
        if loses_the_device(error):
            raise
        return None
    if gap is None:
        return None
    ulp, digits = float(f"{abs(gap.share) / FLOAT64.eps:.2g}"), -math.log10(abs(gap.share))
    return Observation(
        Verdict.FAIL,
        Kind.INACCURATE,
        f"The {_RULES[gap.mode]} has only {digits:.1f} right digits in float64: it is off by about {ulp:,.0f} ULP.",
        evidence=(f"along a random direction   {_RULES[gap.mode]} {gap.claimed!r}   differences {gap.slope!r}",),
        cause="a constant with too few digits, such as a float32 one, or an approximation. If that is meant, say so "
        "with `precision=`.",
    )


def _gap_in(maps: Maps, seed: int) -> Gap | None:
    if maps.native.format != FLOAT64 or maps.wide.format != FLOAT64:
        return None
    point, survey = maps.checker(maps.given, seed).point, maps.native.survey
    if survey.work <= _MOST_WORK:
        least = _LEAST if survey.turns else _LEAST_IF_EXACT  # a loop may stop short of the last place
        with contextlib.suppress(NoExactForm):
            gaps = (gap for span in filter(None, point.spans) for gap in _exact_gaps(maps, point, span))
            return next((gap for gap in gaps if gap.is_beyond(least)), None)
    gaps = (gap for span in filter(None, point.spans) for gap in _lasting_gaps(point, span))
    return next(gaps, None)


def _lasting_gaps(point: Point, span: range) -> Iterator[Gap]:
    """By differences in float64."""
    line = only(point.line_for(point.gradient(point.x)), span)

    def gap_at(own: Point, mode: Quantity) -> Gap:
        slope = confirmed(own.differences, line)
        claimed, size = along(own.gradient(own.x), line) if mode is Quantity.GRAD else own.forward(line)
        return Gap(mode, claimed, slope.value, size, slope.error + slope.kink)

    for mode in _RULES:
        with contextlib.suppress(Unsupported):
            if (first := gap_at(point, mode)).is_beyond(_LEAST):
                others = (gap_at(_nearby(point), mode) for _ in range(1, _POINTS))
                if all(abs(other.share - first.share) < _ALIKE * abs(first.share) for other in others):
                    yield first


def _nearby(point: Point) -> Point:
    """With the same cotangent."""
    other = point.beside()
    other.cotangent = point.cotangent
    return other


def _moves(x: np.ndarray, line: np.ndarray, share: float) -> np.ndarray:
    """Moves along the line that can be added to x, and taken from it, without rounding."""
    size = np.where(x == 0, share * usual_size(x), abs(x))
    return np.nan_to_num(np.sign(line) * ((abs(x) + share * size * abs(line)) - abs(x)), posinf=0, neginf=0)


def _total(weights: Sequence[np.ndarray], arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """Of their products, and the size of its terms. A gap must be told to the last place, so the sum is exact."""
    terms = np.concatenate([(w * y)[w != 0].real for w, y in zip(weights, arrays, strict=True)])
    return math.fsum(terms) if np.isfinite(terms).all() else math.nan, float(np.linalg.norm(terms))


def _settled(known: Sequence[Known]) -> list[Known]:
    """The floating ones, with NaN where they are not known."""
    floating = [y for y in known if is_floating(y.nearest)]
    return [y._replace(nearest=np.where(y.is_known, y.nearest, np.nan)) for y in floating]


def _exact_gaps(maps: Maps, point: Point, span: range) -> Iterator[Gap]:
    native, reference = maps.native, OwnReference(maps.model)
    case = native.case(point.arrays, point.cotangents)
    line = only(point.line_for(point.gradient(point.x)), span) / np.where(point.scale > 0, point.scale, 1)
    moves = [_moves(point.x, line, share) for share in _STEPS]
    ends = [point.x, *(point.x + sign * move for move in moves for sign in (1, -1))]
    stacks = [np.stack(each) for each in zip(*(native.case(split(x, point.arrays)).arrays for x in ends), strict=True)]
    values = _settled(exact_truth(reference, Quantity.VALUE, Operands(case.arrays), stacks, FLOAT64.eps))
    rises = [[(y.nearest[i] - y.nearest[0]) + (y.rest[i] - y.rest[0]) for y in values] for i in range(1, len(ends))]
    of_the_values = _total(case.cotangents, [y.nearest[0] for y in values])[1]
    for mode in _RULES:
        gaps = []
        for move, share, ahead, behind in zip(moves, _STEPS, rises[::2], rises[1::2], strict=True):
            moved = native.case(point.arrays, point.cotangents, split(move / share, point.arrays))
            up, down = (_total(case.cotangents, own)[0] / share for own in (ahead, behind))
            try:
                claimed, size, wobble = _exact_claim(reference, moved, mode)
            except Unsupported:
                break
            doubt = UNITS_IN_WIDER * wobble + _LEAST_IF_EXACT * of_the_values
            gaps.append(Gap(mode, claimed, (up - down) / 2, size, doubt))
            if not gaps[-1].is_beyond(_LEAST_IF_EXACT):
                break
        else:  # the gap of a kink, or of differences that have too few digits, would change with the step
            if abs(gaps[1].share - gaps[0].share) < _ALIKE * abs(gaps[0].share):
                yield gaps[0]


def _exact_claim(reference: OwnReference, case: Case, mode: Quantity) -> tuple[float, float, float]:
    """The slope along the case's tangents by the rule, the size of its terms, and how far rounding could move it."""
    weights = case.tangents if mode is Quantity.GRAD else case.cotangents
    found = _settled(exact_truth(reference, mode, case.operands(mode), eps=FLOAT64.eps))
    wobble = [finite_part(np, own) for own in Expected(reference, case, mode).wobble]
    return *_total(weights, [y.nearest[0] for y in found]), _total(list(map(abs, weights)), wobble)[1]
