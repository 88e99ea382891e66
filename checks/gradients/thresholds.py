"""Finds the values of an argument at which a comparison in the function, or in its rules, comes out the other way.

The argument is filled with one number. Each comparison's *margin*, its one side less its other, is then a function of
that number, and its roots are the thresholds. So they are found through `abs`, squares and norms too.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from checks.core.call import Role
from checks.core.errors import loses_the_device
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.differences.orders import Maps
from checks.frameworks.backend import Backend
from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference

_MAGNITUDES = 4.0 ** np.arange(-15, 8) * 1.1  # from 1e-9 to 2e4. None is a round number, where a margin could be zero.
_DIGITS = 1e-9  # to which a threshold is found
_ALIKE = 1e-6  # two that are this close, for their size, are one
_BESIDE = 2.0**-6  # how far from a threshold its sides are tried, as a share of its size
_MOST_RUNS = 600  # of the function, step by step, for one argument
_MOST_ARGUMENTS, _MOST_ELEMENTS = 4, 2**16  # of a function that is run so often

Margins = dict[Hashable, float]


def arguments_of(maps: Maps) -> tuple[list[int], list[int]]:
    """Those whose thresholds are looked for, and those for which that would take too long.

    A module's parameters, and complex numbers, are not compared with any.
    """
    leaves = enumerate(maps.model.call.arrays)
    found = [i for i, leaf in leaves if leaf.role is not Role.PARAMETER and not leaf.domain.fixed]
    found = [i for i in found if maps.given[i].size and not maps.names[i][1]]
    count = _MOST_ARGUMENTS if sum(x.size for x in maps.given) <= _MOST_ELEMENTS else 0
    return found[:count], found[count:]


class _Watcher:
    """A rewrite of the steps that changes none, and notes the first margin of each comparison."""

    def __init__(self) -> None:
        self.margins: Margins = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def __call__(self, backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
        picks_one = Tag.SELECTS in step.tags and Tag.MIXES not in step.tags  # a maximum or a minimum
        are_real = all(is_floating(x) and math.prod(x.shape) and "complex" not in str(x.dtype) for x in stacks)
        if (step.kind is StepKind.COMPARISON or picks_one) and len(stacks) == 2 and are_real:
            key = step.name, Tag.TESTS in step.tags
            self._counts[key] += 1
            self.margins[*key, self._counts[key]] = float(stacks[0].reshape(-1)[0]) - float(stacks[1].reshape(-1)[0])
        return step.run_wide(stacks, backend.xp)


def _margins(maps: Maps, position: int, number: float) -> Margins:
    """Those of the value's steps and of the gradient's. A function that raises there has only those before."""
    arrays = [np.full(x.shape, number) if i == position else x for i, x in enumerate(maps.given)]
    case = maps.wide.case(arrays, [np.ones_like(y) for y in maps.wide.centre])
    watcher = _Watcher()
    for quantity in (Quantity.VALUE, Quantity.GRAD):
        try:
            Expected(OwnReference(maps.wide.model), case, quantity).as_variant(watcher)
        except Exception as error:
            if loses_the_device(error):
                raise
            break
    return watcher.margins


def _roots(margin: Callable[[float], float], grid: Sequence[float]) -> Iterator[float]:
    """Where it changes its sign between two points of the grid, or dips through zero between three."""
    from scipy import optimize  # it would add a fifth to the start of every process

    points = list(grid)
    for before, at, after in zip(grid, grid[1:], grid[2:], strict=False):
        sign = math.copysign(1, margin(at))
        if 0 < sign * margin(at) < (1 - _ALIKE) * min(sign * margin(before), sign * margin(after)):
            points.append(
                optimize.fminbound(lambda x, sign=sign: sign * margin(x), before, after, xtol=_DIGITS * abs(at))
            )
    for low, high in itertools.pairwise(sorted(points)):
        if margin(low) * margin(high) < 0:
            with contextlib.suppress(ValueError, RuntimeError):  # it is not defined all the way
                yield optimize.brentq(margin, low, high, xtol=_DIGITS * min(abs(low), abs(high)))


def _thresholds(maps: Maps, position: int) -> dict[float, bool]:
    """Each with whether it is tested for equality. Zero is left to the cases of zeros and of small values."""
    margins = functools.cache(functools.partial(_margins, maps, position))
    found: dict[float, bool] = {}
    for grid in (list(_MAGNITUDES), list(-_MAGNITUDES[::-1])):
        for key in dict.fromkeys(key for number in grid for key in margins(number)):
            if margins.cache_info().currsize > _MOST_RUNS:
                break
            for root in _roots(lambda number, key=key: margins(number).get(key, math.nan), grid):  # type: ignore[misc]
                known = next((own for own in found if math.isclose(own, root, rel_tol=_ALIKE)), float(f"{root:.8g}"))
                found[known] = found.get(known, False) or key[1]  # type: ignore[index]
    return found


def sides(maps: Maps, position: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Arrays for this argument that lie just below and just above each threshold, each with a name."""
    found, shape = _thresholds(maps, position), maps.given[position].shape
    for threshold, is_tested in sorted(found.items()):
        room = min([_BESIDE * abs(threshold), *(abs(other - threshold) / 2 for other in found if other != threshold)])
        yield f"below.{threshold:.6g}", threshold - room * rng.uniform(0.5, 1, shape)
        yield f"above.{threshold:.6g}", threshold + room * rng.uniform(0.5, 1, shape)
        if is_tested:
            yield f"at.{threshold:.6g}", np.full(shape, threshold)
