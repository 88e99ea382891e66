"""What the screen knows of an array, and the errors that follow from it."""

import math
from typing import Any, NamedTuple

from checks.core.formats import is_floating
from checks.frameworks.backend import Backend
from checks.program.step import Stack, Step
from checks.truth.draws import finite_part

# The draw is off by so many roundings at each step. With fewer, two nudges would often cancel to the last bit. With
# more, a function that flattens out would hide more of the departure.
GAIN = 2**12
LARGEST, TINY = 1.7976931348623157e308, 2.0**-1022
_AT_ONCE = 2**16  # elements, which stay in a processor's cache
_LEAST_SIZE = 2.0**-850  # a result below this underflows or nearly so, and its error is taken relative to this


class Blame(NamedTuple):
    """The step that has raised the relative error of its operands the most, and by which factor."""

    step: Step
    gain: float


class Screened(NamedTuple):
    """One array. Both stacks have one layer."""

    value: Stack
    draw: Stack | None = None  # None if nothing has been rounded on the way
    is_mixed: bool = False  # its elements were computed from many positions each, so some cancel by chance
    is_a_gradient: bool = False
    varies: bool = False  # with a floating argument
    is_random: bool = False  # it was made of random bits, and is what it is
    is_a_difference: bool = False  # of two mixed arrays, or a multiple of one. A guard on it may hide a loss.
    is_zero: Any = False  # but for the rounding of a large sum. It is then right as a whole, with no right digit.
    blame: Blame | None = None

    @property
    def moved(self) -> Stack:
        return self.value if self.draw is None else self.draw


class Errors(NamedTuple):
    """The estimates for one array."""

    relative: Any = 0.0  # the largest of any element
    absolute: Any = 0.0
    mean_size: Any = _LEAST_SIZE

    @property
    def overall(self) -> float:
        """An element that is small by chance does not count here."""
        return min(self.relative, self.absolute / self.mean_size)


def departure(backend: Backend, x: Screened) -> Stack:
    """How far its draw is from its value. It is infinite where only one of them is a number."""
    xp, value, draw = backend.xp, x.value, x.moved
    if not is_floating(value):
        return xp.where(draw != value, math.inf, 0.0)
    found = _absolute(backend, draw - value)
    if not backend.traces and xp.isfinite(found.sum()):
        return found
    agrees = (draw == value) | (xp.isnan(draw) & xp.isnan(value)) | (xp.isinf(value) & (abs(draw) > LARGEST / 2))
    return xp.where(agrees, 0.0, xp.where(xp.isnan(found), math.inf, found))


def _absolute(backend: Backend, spare: Stack) -> Stack:
    """In the same memory, if that can be done."""
    return abs(spare) if backend.traces or backend.xp.iscomplexobj(spare) else backend.xp.abs(spare, out=spare)


def _size(backend: Backend, value: Stack) -> Stack:
    xp = backend.xp
    found = abs(value) if is_floating(value) else xp.ones_like(value, dtype=xp.float64)
    if backend.traces or not xp.isfinite(found.sum()):
        found = finite_part(xp, found)
    found += _LEAST_SIZE
    return found


def parts_of(backend: Backend, stack: Stack) -> list[Stack]:
    """On the host, new memory for a whole array costs more than the arithmetic does."""
    count = math.prod(stack.shape)
    if not backend.is_in_host_memory or count <= _AT_ONCE:
        return [stack]
    flat = stack.reshape(-1)
    return [flat[first : first + _AT_ONCE] for first in range(0, count, _AT_ONCE)]


def _in_parts(backend: Backend, x: Screened) -> list[Screened]:
    return list(map(Screened, parts_of(backend, x.value), parts_of(backend, x.moved)))


def share_of(backend: Backend, x: Screened) -> Any:
    """The departure of a whole array, relative to its size."""
    parts = _in_parts(backend, x)
    return sum(departure(backend, one).sum() for one in parts) / sum(_size(backend, one.value).sum() for one in parts)


def relative_errors(backend: Backend, x: Screened) -> Stack:
    """The estimate for each element."""
    return departure(backend, x) / _size(backend, x.value) / GAIN


def errors_of(backend: Backend, x: Screened) -> Errors:
    count = math.prod(x.value.shape)
    if not count or (x.draw is None and not is_floating(x.value)):
        return Errors()
    found = []
    for part in _in_parts(backend, x):
        errors, size = departure(backend, part), _size(backend, part.value)
        more = (errors.max(), size.sum()) if x.is_mixed or x.is_a_gradient else (math.inf, _LEAST_SIZE)
        found.append(((errors / size).max(), *more))
    relative, absolute, sizes = zip(*found, strict=True)
    counted = max(absolute) if x.is_zero is False else backend.xp.where(x.is_zero, 0.0, max(absolute))
    return Errors(max(relative) / GAIN, counted / GAIN, sum(sizes) / count)
