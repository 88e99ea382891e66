"""The one test of whether a derivative at a kink is a valid subgradient.

The valid ones are the convex hull of the derivatives just beside the point. So nothing has to be declared: the
derivative is *probed* a rounding error away, in several directions.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating, join

Arrays = Sequence[np.ndarray]
Direction = Sequence[np.ndarray | None]  # one entry per argument

_RANDOM_PROBES = 8  # each forwards and backwards
_CONFIRMING_PROBES = 32  # each misses the middle place in a tie of three two times in three, so all do once in 400,000
_MOST_ARGUMENTS = 8  # that are also moved by themselves
_FAIR_SHARE = 1 / 4  # of the probes: a slope that fewer of them find is one corner among many
_UNSEEN_IN_A_SUM = 3  # an output that sums many kinks can go this many times further than any probe took it
_SHORT = 2.0**-12  # of a step: far shorter, and yet far above the rounding of float64
_BENT = 2  # times what proportion predicts, for the curvature
_NOISE = (0.02, 0.1)  # added to a direction, to take every element off its kink
_SAME_LENGTH = 1e-3  # gradients whose lengths differ by less than this share are of one length
_LONGER = 1.01
# The slopes beside a convex or concave output lie between those forwards and backwards, up to these shares of their
# distance and of the largest slope.
_BETWEEN, _CURVATURE = 0.51, 0.05


class Invalid(NamedTuple):
    where: list[np.ndarray]  # for each output
    output: int  # an output and an element that show it
    place: tuple[int, ...]
    instead: str  # what the derivative is beside the point


@dataclasses.dataclass
class Neighbourhood:
    """A derivative around the point `arrays`. `limits[i][k]` is its output i at probe k."""

    arrays: Arrays
    steps: Sequence[np.ndarray]  # for each argument, how far a probe goes
    derivative_at: Callable[[Arrays], Arrays]
    owners: Sequence[int]  # for a gradient, the argument of each output; for forward mode, none
    centre: Arrays | None  # the derivative at the point itself, if that is known to be valid
    elementwise: bool = False
    # For a direction: a function from a point to the slope of each output along it, times the output's cotangent.
    slopes_along: Callable[[Direction], Callable[[Arrays], Arrays]] | None = None
    bends: bool = False  # whether a smooth derivative can change by more than is allowed within one step

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._probes: list[Arrays] = [] if self.centre is None else [self.centre]
        self.directions: list[Direction] = []
        self._nearest: list[Any] = [0.0] * len(self.centre or ())  # the spreads within a far shorter step

    def beside(self, direction: Direction, share: float = 1) -> Arrays:
        sizes = [np.abs(d) for d in direction if d is not None]
        longest = np.max(sizes, 0) if self.elementwise else max(size.max(initial=0) for size in sizes)
        return [
            x if d is None else np.where(np.isfinite(x) & (longest > 0), x + share * step * (d / longest), x)
            for x, step, d in zip(self.arrays, self.steps, direction, strict=True)
        ]

    def probe(self, directions: Sequence[Direction]) -> None:
        """Each direction is taken forwards and then backwards."""
        for direction in directions:
            if self.centre is None:  # on the kink itself, the rule would vouch for itself
                direction = [self._off_the_kink(d) for d in direction]
            for signed in (direction, [None if d is None else -d for d in direction]):
                self.directions.append(signed)
                self._probes.append(self.derivative_at(self.beside(signed)))
                if self.bends and self.centre is not None:
                    found = zip(
                        self._nearest, self.derivative_at(self.beside(signed, _SHORT)), self.centre, strict=True
                    )
                    self._nearest = [np.fmax(spread, np.abs(y - centre)) for spread, y, centre in found]
        self.limits = [np.stack(each) for each in zip(*self._probes, strict=True)]
        if self.centre is None:
            self.limits = [np.where(np.isfinite(stack), stack, np.nan) for stack in self.limits]

    def _off_the_kink(self, d: np.ndarray | None) -> np.ndarray | None:
        if d is None:
            return None
        noise = self._rng.uniform(*_NOISE, d.shape) * self._rng.choice([-1, 1], d.shape)
        return d + noise * (np.abs(d).max(initial=0) or 1)

    def random_direction(self) -> Direction:
        def noise(x: np.ndarray) -> np.ndarray:
            parts = self._rng.uniform(-1, 1, (2, *x.shape))
            return join(*parts) if np.iscomplexobj(x) else parts[0, ...]

        return [noise(x) if is_floating(x) else None for x in self.arrays]

    def probe_all_round(self) -> None:
        """All arguments together, each by itself, and at random."""
        floating = [i for i, x in enumerate(self.arrays) if is_floating(x)]
        groups = [floating, *([i] for i in floating[:_MOST_ARGUMENTS] if len(floating) > 1)]
        along_axes = [
            [np.full(x.shape, float(i in group)) if i in floating else None for i, x in enumerate(self.arrays)]
            for group in groups
        ]
        self.probe([*along_axes, *(self.random_direction() for _ in range(_RANDOM_PROBES))])

    def further(self) -> Iterator[Arrays]:
        """The derivative at more probes, which are not kept."""
        for _ in range(_CONFIRMING_PROBES):
            direction = self.random_direction()
            for share in (1, -1):
                yield self.derivative_at(self.beside(direction, share))

    def direction_of(self, outputs: Arrays) -> Direction:
        """The direction in which a gradient like this rises fastest."""
        owned = dict(zip(self.owners, outputs, strict=True))
        return [np.conj(owned[i]) if i in owned else None for i in range(len(self.arrays))]

    def spreads(self) -> list[np.ndarray]:
        return [np.fmax.reduce(np.abs(stack - stack[0]), 0) for stack in self.limits]

    def jumps(self, least: Arrays) -> list[np.ndarray]:
        """Where the derivative changes by more than `least`, and not in proportion to the step as a smooth one does."""
        if not self.bends:
            return [spread > own for spread, own in zip(self.spreads(), least, strict=True)]
        each = zip(self.spreads(), self._nearest, least, strict=True)
        return [(nearest > own) | (spread > own + _BENT * nearest / _SHORT) for spread, nearest, own in each]

    def kinks(self, allowed: Arrays) -> list[np.ndarray]:
        """Where the derivative jumps by more than half of what is allowed."""
        kinked = self.jumps([own / 2 for own in allowed])
        if not self.owners or self.elementwise:
            return kinked
        # Among many tied elements, a few probes leave some untouched.
        return [np.isin(self.arrays[i], self.arrays[i][where]) for i, where in zip(self.owners, kinked, strict=True)]


def invalid(near: Neighbourhood, claimed: Arrays, allowed: Arrays, suspects: Arrays) -> Invalid | None:
    """Which of the `suspects` show that `claimed` is no subgradient. Each element may be off by `allowed`."""
    claim = _Claim(near, claimed, allowed, suspects)
    if not near.owners:
        return claim.outside_the_range()
    if near.elementwise:
        return claim.outside_the_hull() or claim.outside_the_range()
    return claim.outside_the_range() or claim.breaks_a_tie() or claim.too_long() or claim.too_steep()


@dataclasses.dataclass
class _Claim:
    near: Neighbourhood
    claimed: Arrays
    allowed: Arrays
    suspects: Arrays

    def _by_output(self) -> tuple[Arrays, Arrays, Arrays]:
        return self.near.limits, self.claimed, self.allowed

    def _worst(self, scores: Arrays) -> tuple[int, tuple[int, ...]]:
        index = int(np.argmax([score.max(initial=0) for score in scores]))
        return index, tuple(map(int, np.unravel_index(np.argmax(scores[index]), scores[index].shape)))

    def _jointly(self, instead: str) -> Invalid:
        scores = [where * (1 + np.abs(np.nan_to_num(x))) for where, x in zip(self.suspects, self.claimed, strict=True)]
        return Invalid(list(self.suspects), *self._worst(scores), instead)

    def _slack(self, index: int, outside: np.ndarray, kinked: np.ndarray) -> np.ndarray | float:
        """How far beyond the limits that the probes found there may be others. The claim is that far `outside`."""
        if self.near.elementwise:
            return 0.0
        stack, allowed = self.near.limits[index], self.allowed[index]
        widest = np.nan_to_num(np.abs(stack - stack[0])).max(initial=0)
        if not self.near.owners:
            return _UNSEEN_IN_A_SUM * widest
        # At a single kink the probes fall on its two sides alike, and both slopes are known exactly.
        ends = np.fmin.reduce(stack, 0), np.fmax.reduce(stack, 0)
        low, high = (np.abs(stack - end) <= allowed for end in ends)
        is_single = (low ^ high).all(0) & (np.minimum(low.mean(0), high.mean(0)) >= _FAIR_SHARE)
        # Among many ties, a few look like that by chance. So if the verdict rests on it, a third slope is looked for.
        decides = is_single & kinked & self.suspects[index] & (outside > 0) & (outside <= widest)
        if decides.any():
            for beside in self.near.further():
                is_single &= ~np.all([np.abs(beside[index] - end) > allowed for end in ends], 0)
        # Where many meet, the element may take any slope that another one has shown.
        return np.where(is_single | ~kinked, 0, widest)

    def outside_the_range(self) -> Invalid | None:
        excesses, ranges = [], []
        kinks = self.near.kinks(self.allowed)
        for index, (stack, claimed, allowed) in enumerate(zip(*self._by_output(), strict=True)):
            low, high = np.fmin.reduce(stack.real, 0), np.fmax.reduce(stack.real, 0)
            outside = np.maximum(low - claimed.real, claimed.real - high) - allowed
            excess = 0 * low if np.iscomplexobj(stack) else outside - self._slack(index, outside, kinks[index])
            excesses.append(np.nan_to_num(excess, posinf=0))
            ranges.append((low, high))
        excesses = [np.where(suspect, excess, 0) for suspect, excess in zip(self.suspects, excesses, strict=True)]
        if not any((excess > 0).any() for excess in excesses):
            return None
        output, place = self._worst(excesses)
        low, high = (end[place] for end in ranges[output])
        is_smooth = high - low <= self.allowed[output][place]
        instead = f"{low:.7g} on both sides" if is_smooth else f"between {low:.7g} and {high:.7g} beside it"
        return Invalid([excess > 0 for excess in excesses], output, place, instead)

    def outside_the_hull(self) -> Invalid | None:
        """An element's partials are invalid if, in some direction, they rise faster than any derivative beside it."""
        outside = np.zeros(self.claimed[0].shape, bool)
        for direction in self.near.directions:
            parts: list[Any] = [direction[i] for i in self.near.owners]
            terms = list(zip(*self._by_output(), parts, strict=True))
            excess = sum(((claimed - stack) * d).real for stack, claimed, _, d in terms)
            outside |= np.fmin.reduce(excess, 0) > sum(allowed * np.abs(d) for _, _, allowed, d in terms)
        where = [outside & suspect for suspect in self.suspects]
        if not any(own.any() for own in where):
            return None
        return Invalid(where, *self._worst(where), "a slower rise in some direction")

    @functools.cached_property
    def _at_the_kinks(self) -> tuple[np.ndarray, ...]:
        """The arguments, limits, claims and allowances of all the elements at a kink, each joined on the last axis."""
        near, parts = self.near, []
        for i, kinked, stack, claimed, allowed in zip(
            near.owners, near.kinks(self.allowed), *self._by_output(), strict=True
        ):
            where = kinked & np.isfinite(stack).all(0) & np.isfinite(claimed)
            parts.append((near.arrays[i][where], stack[:, where], claimed[where], allowed[where]))
        return tuple(np.concatenate(each, -1) for each in zip(*parts, strict=True))

    def breaks_a_tie(self) -> Invalid | None:
        """Moving equal elements together keeps their ties, so their gradients often have one sum for all probes."""
        values, limits, claimed, allowed = self._at_the_kinks
        group = np.unique(values.real, return_inverse=True)[1]

        def departure(gradient: np.ndarray) -> np.ndarray:
            return np.abs(np.bincount(group, (gradient - limits[0]).real))

        total = np.bincount(group, allowed)
        is_fixed = np.all([departure(probe) <= total / 4 for probe in limits], 0)
        if (is_fixed & (departure(claimed) > total)).any():
            return self._jointly("a different total over the tied elements")
        return None

    def too_long(self) -> Invalid | None:
        """A mixture of vectors of one length is no longer than they are."""
        _, limits, claimed, allowed = self._at_the_kinks
        lengths = np.linalg.norm(limits if self.near.centre is None else limits[1:], axis=1)
        longest = lengths.max()
        is_longer = np.linalg.norm(claimed) > _LONGER * longest + np.linalg.norm(allowed)
        if is_longer and np.ptp(lengths) < _SAME_LENGTH * longest:
            return self._jointly("a shorter gradient in every direction beside it")
        return None

    def too_steep(self) -> Invalid | None:
        """If each output is convex or concave, its slopes forwards and backwards on a line bound every subgradient's.

        The line is the first direction that was probed.
        """
        near = self.near
        if near.slopes_along is None:
            return None
        line, bound = near.directions[0], 0.0
        slopes_at = near.slopes_along(line)
        for each in zip(*(slopes_at(near.beside(d)) for d in near.directions), strict=True):
            rises = np.stack(each).real
            middle, distance = rises[:2].mean(0), np.ptp(rises[:2], 0)
            room = _BETWEEN * distance + _CURVATURE * np.abs(rises).max(initial=0)
            if not np.isfinite(rises).all() or (np.abs(rises - middle) > room).any():
                return None
            bound += rises.max(0).sum()
        rise = 0.0
        for i, claimed, allowed in zip(near.owners, self.claimed, self.allowed, strict=True):
            if (d := line[i]) is not None:
                rise += np.sum((claimed * d).real - allowed * np.abs(d), where=d != 0)
        return self._jointly("a slower rise along one line") if rise > bound else None
