"""How a black box is called: on whole float64 arrays, or on one element at a time."""

import contextlib
import copy
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from checks.core.call import Call
from checks.core.formats import FLOAT64, is_floating
from checks.frameworks.function import ONE_AT_A_TIME, flatten, host_random_state_kept
from refops.toolkit import widen

Arrays = Sequence[np.ndarray]
Point = tuple[Any, ...]  # one Python number for each argument

_FIRST_BITS, _MORE_BITS, _MOST_BITS = 128, 64, 4096  # of mpmath. A result counts once more bits no longer change it.
_SETTLED = 2.0**-96  # a relative change that counts as none. Differences need the digits beyond float64's.
# A formula that cancels near zero loses the argument's exponent so many times, and may then look settled.
_CANCELLING_TERMS = 3
_BITS_BEHIND_A_ZERO = 1280  # 1 - tanh(x) is zero with fewer, though float64 could hold it
_REMEMBERED = 2**16  # points


class NoArrays(TypeError):
    """A result is not made of NumPy's arrays or of numbers."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """NaN and overflow are put in on purpose, so neither is cause for a warning."""
    with ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), host_random_state_kept():
        yield


def with_bits(bits: int) -> contextlib.AbstractContextManager[Any]:
    """Raises the precision of mpmath for a while, if the user has imported that. It is never lowered."""
    mpmath = sys.modules.get("mpmath")
    return mpmath.workprec(max(bits, mpmath.mp.prec)) if mpmath else contextlib.nullcontext()


def is_of_mpmath(y: Any) -> bool:
    return hasattr(y, "_mpf_") or hasattr(y, "_mpc_")


def _is_a_result(y: Any) -> bool:
    is_a_matrix = type(y).__module__.startswith("mpmath") and hasattr(y, "tolist")
    return isinstance(y, np.ndarray | np.generic | int | float | complex) or is_of_mpmath(y) or is_a_matrix


def _as_an_array(y: Any) -> np.ndarray:
    """Numbers of mpmath are rounded to float64."""
    found = np.asarray(y if isinstance(y, np.ndarray | np.generic) or not hasattr(y, "tolist") else y.tolist())
    if found.dtype != object:
        return found
    is_complex = any(isinstance(one, complex) or hasattr(one, "_mpc_") for one in found.flat)
    return found.astype(complex if is_complex else float)


class Calls:
    """Calls a function on whole arrays."""

    eps = FLOAT64.eps  # of the numbers that `rises` subtracts

    def __init__(self, function: Callable[..., Any], call: Call, uses_mpmath: bool = False) -> None:
        self.function, self.call, self.uses_mpmath = function, call, uses_mpmath

    def with_call(self, call: Call) -> Self:
        other = copy.copy(self)
        other.call = call
        return other

    def results(self, arguments: Sequence[Any]) -> list[Any]:
        """As the function returns them, in one list."""
        args, kwargs = self.call.rebuild(arguments)
        result = self.function(*args, **kwargs)
        result = self.call.canonical(result) if self.call.canonical else result
        try:
            return flatten(result, _is_a_result)
        except TypeError:
            raise NoArrays(f"it returns {type(result).__name__}, which is not made of arrays or numbers") from None

    def as_returned(self, arrays: Arrays) -> list[np.ndarray]:
        """In the dtypes that it gives them. It gets copies, since it may write to its arguments."""
        projected = self.call.projected
        given = [projected[i].project(np, x) if i in projected else np.array(x) for i, x in enumerate(arrays)]
        with with_bits(_FIRST_BITS + _MORE_BITS) if self.uses_mpmath else contextlib.nullcontext():
            return list(map(_as_an_array, self.results(given)))

    def values(self, arrays: Arrays) -> list[np.ndarray]:
        return list(map(widen, self.as_returned(arrays)))

    def rises(self, arrays: Arrays, centre: Arrays, moved: Arrays) -> list[np.ndarray]:
        """How far each floating result moves from `centre`, its value for `arrays`. NaN outside the domain."""
        try:
            found = self.values(moved)
        except Exception:
            found = []
        if [y.shape for y in found] != [y.shape for y in centre]:
            return [np.full(y.shape, np.nan, y.dtype) for y in centre if is_floating(y)]
        return [new - old for new, old in zip(found, centre, strict=True) if is_floating(old)]


class CallsByElement(Calls):
    """Calls a function once for each element. Where it raises, or leaves the real numbers, the result is NaN.

    `argument` turns a Python number into what the function takes, and `dtypes` are those of its results.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        uses_mpmath: bool,
        argument: Callable[[Any], Any],
        dtypes: Sequence[np.dtype],
        has_more_digits: bool,
    ) -> None:
        super().__init__(function, call, uses_mpmath)
        self._argument, self._dtypes = argument, dtypes
        self.eps = _SETTLED if has_more_digits else FLOAT64.eps
        self._known: dict[str, tuple[list[Any] | None, int]] = {}

    def with_call(self, call: Call) -> Self:
        other = super().with_call(call)
        other._known = {}
        return other

    def _at(self, point: Point, bits: int) -> list[Any] | None:
        """None outside its domain."""
        try:
            with with_bits(bits) if bits else contextlib.nullcontext():
                found = [one_number(y) for y in self.results(list(map(self._argument, point)))]
        except Exception:
            return None
        pairs = zip(found, self._dtypes, strict=False)
        is_inside = len(found) == len(self._dtypes) and all(dtype.kind == "c" or not y.imag for y, dtype in pairs)
        return found if is_inside else None

    def _settled(self, point: Point) -> tuple[list[Any] | None, int]:
        """The results, and the precision that they took. mpmath may never return from a NaN or an infinity."""
        if not self.uses_mpmath:
            return self._at(point, 0), 0
        if not all(math.isfinite(abs(x)) for x in point):
            return None, 0
        key = repr(point)  # it tells the two zeros apart
        if key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            self._known[key] = self._with_enough_bits(point)
        return self._known[key]

    def is_defined_at(self, point: Point) -> bool:
        return self._settled(point)[0] is not None

    def _with_enough_bits(self, point: Point) -> tuple[list[Any] | None, int]:
        """Where a series gives up at the user's own precision, it would only take longer with more."""
        try:
            self.results(list(map(self._argument, point)))
        except sys.modules["mpmath"].libmp.NoConvergence:
            return None, 0
        except Exception as error:
            if "converge" in str(error):
                return None, 0
        lost = max(-math.frexp(abs(x))[1] for x in (*point, 0))
        bits = _FIRST_BITS + _CANCELLING_TERMS * lost // _MORE_BITS * _MORE_BITS
        found, step = self._at(point, bits), _MORE_BITS
        while found is not None and bits < _MOST_BITS:
            bits = bits + step if all(found) else max(bits + step, _BITS_BEHIND_A_ZERO)
            before, found, step = found, self._at(point, bits), 2 * step
            if found is not None and all(map(_is_settled, before, found)):
                return found, bits
        return None, 0

    def _tabled(self, rows: Sequence[Sequence[Any] | None], shape: tuple[int, ...]) -> list[np.ndarray]:
        """From the results of each element to an array for each result."""
        found = []
        for i, dtype in enumerate(self._dtypes):
            missing = math.nan if dtype.kind in "fc" else 0
            column = [missing if row is None else row[i] if dtype.kind == "c" else row[i].real for row in rows]
            found.append(np.array(column, dtype).reshape(shape))
        return found

    def as_returned(self, arrays: Arrays) -> list[np.ndarray]:
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        return self._tabled([self._settled(point)[0] for point in points_of(arrays)], shape)

    def rises(self, arrays: Arrays, centre: Arrays, moved: Arrays) -> list[np.ndarray]:
        """mpmath subtracts them, before they are rounded to float64."""
        if not self.uses_mpmath:
            return super().rises(arrays, centre, moved)
        rows = list(map(self._rise, points_of(arrays), points_of(moved)))
        return list(filter(is_floating, self._tabled(rows, centre[0].shape)))

    def _rise(self, point: Point, moved: Point) -> list[Any] | None:
        old, bits = self._settled(point)
        if old is None or not all(math.isfinite(abs(x)) for x in moved) or (new := self._at(moved, bits)) is None:
            return None
        with with_bits(bits):
            return [b - a for a, b in zip(old, new, strict=True)]


def _is_settled(before: Any, now: Any) -> bool:
    return before == now or now != now or abs(now - before) <= _SETTLED * abs(now)


def points_of(arrays: Arrays) -> Iterator[Point]:
    return zip(*(x.ravel().tolist() for x in np.broadcast_arrays(*arrays)), strict=True)


def one_number(y: Any) -> Any:
    """Of Python or of mpmath. Raises for an array of several."""
    return y.item() if isinstance(y, np.ndarray | np.generic) else y


def as_it_is(x: Any) -> Any:
    return x


def in_mpmath(x: Any) -> Any:
    """Then the function's own arithmetic on it is precise too."""
    return x if isinstance(x, int) else sys.modules["mpmath"].mpmathify(x)


in_an_array = functools.partial(np.array, ndmin=1)
