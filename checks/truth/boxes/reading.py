"""Finds out, by trying, how a black box is to be called and whether it is elementwise."""

import concurrent.futures
import contextlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.call import Call, name_of, the_reference
from checks.core.errors import UsageError, describe
from checks.core.formats import is_floating
from checks.truth.boxes import noise
from checks.truth.boxes.box import BlackBox, spread_over
from checks.truth.boxes.calls import (
    Arrays,
    Calls,
    CallsByElement,
    as_it_is,
    in_an_array,
    in_mpmath,
    one_number,
    points_of,
    quietly,
    with_bits,
)
from checks.truth.boxes.elementwise import ElementwiseBox
from checks.truth.boxes.mixing import MixingBox
from refops.toolkit import is_array, widen

_TRIED = 8  # elements
_ALIKE = 1e-11  # a library's loops for one number and for many may differ by so much
_OUTLIER = 1e6  # beside which a function that scales or clips by a norm would change the other elements
_TRIAL_BITS, _BEYOND_FLOAT64 = 128, 96  # of mpmath while it is tried, and of a result that has kept them


class NoTruth(UsageError):
    """It can be called as a black box, but it is not good to float64."""


def _few_elements(examples: Arrays) -> list[np.ndarray] | None:
    """Flat arrays with some elements of the examples, and with some others near them. None if they do not broadcast."""
    try:
        arrays = np.broadcast_arrays(*examples)
    except ValueError:
        return None
    chosen, rng = np.resize(spread_over(arrays[0].size, _TRIED, 0), _TRIED), np.random.default_rng(0)
    found = [x.flat[chosen] if x.size else np.ones(_TRIED, x.dtype) for x in arrays]
    for x in filter(is_floating, found):
        own = x[_TRIED // 2 :]
        own[:] = np.where(np.isfinite(own) & (own != 0), own, 0.5) * rng.uniform(0.75, 1, len(own))
    return found


def _runs_mpmath(trial: Callable[[], Any]) -> bool:
    """Watches one call, in a thread of its own so that no profiler of the user's is disturbed."""
    seen = set()

    def watched() -> None:
        sys.setprofile(lambda frame, *_: seen.add(frame.f_globals.get("__package__") or ""))
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            trial()
        sys.setprofile(None)

    if "mpmath" in sys.modules:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(watched).result()
    return any(package.partition(".")[0] == "mpmath" for package in seen)


def _are_alike(first: Arrays, second: Arrays) -> bool:
    if [y.shape for y in first] != [y.shape for y in second]:
        return False
    return all(np.allclose(a, b, _ALIKE, 0, True) for a, b in zip(first, second, strict=True))


def _is_elementwise(calls: Calls, few: Arrays, examples: Arrays) -> bool:
    """Whether each element gets the same result alone, beside others, and in the examples' own shape."""
    try:
        together = calls.values(few)
        if any(y.shape != (_TRIED,) for y in together) or not any(np.isfinite(y).any() for y in together):
            return False
        alone = [calls.values([x[i : i + 1] for x in few]) for i in range(_TRIED)]
        corners = [np.asarray(x[(slice(2),) * x.ndim]) for x in examples]
        spread = np.broadcast_arrays(*corners)
        flat = [y.reshape(spread[0].shape) for y in calls.values([x.ravel() for x in spread])]
        found = _are_alike(together, list(map(np.concatenate, zip(*alone, strict=True))))
        found = found and _are_alike(flat, calls.values(corners))
    except Exception:
        return False
    if found and not calls.uses_mpmath:  # which may take very long over a large number
        with contextlib.suppress(Exception):
            beside = calls.values([np.append(x, _OUTLIER if is_floating(x) else x[0]) for x in few])
            return _are_alike(together, [y[:-1] for y in beside])
    return found


def _results_by_element(calls: Calls, few: Arrays, argument: Callable[[Any], Any]) -> list[list[Any]]:
    """For those elements that it takes."""
    found = []
    for point in points_of(few):
        with contextlib.suppress(Exception), with_bits(_TRIAL_BITS):
            results = calls.results(list(map(argument, point)))
            if all(np.size(y) == 1 and not hasattr(y, "rows") for y in results):
                found.append(results)
    return found


def _dtype_of(column: Sequence[Any], is_given_complex: bool) -> np.dtype:
    """Of one result. For real arguments, it is complex only if it never is real."""
    numbers = list(map(one_number, column))
    if (any if is_given_complex else all)(isinstance(y, complex) or hasattr(y, "_mpc_") for y in numbers):
        return np.dtype(complex)
    if all(isinstance(y, bool) for y in numbers):
        return np.dtype(bool)
    return np.dtype(float)  # `max(x, 0)` may have given only Python's integers so far


def _by_element(function: Callable[..., Any], call: Call, few: Arrays, in_arrays: bool) -> CallsByElement | None:
    """None if it takes no single numbers. With `in_arrays`, each is given to it as an array."""
    calls, argument = Calls(function, call), in_an_array if in_arrays else as_it_is
    uses_mpmath = in_arrays or _runs_mpmath(lambda: _results_by_element(calls, few, as_it_is))
    rows = _results_by_element(calls, few, argument)
    if uses_mpmath and not in_arrays:
        precise = _results_by_element(calls, few, in_mpmath)
        if len(precise) >= len(rows):
            rows, argument = precise, in_mpmath
    if not rows or not rows[0]:
        return None
    _require_float64(function, [np.asarray(y) for y in rows[0] if is_array(y)])
    dtypes = [_dtype_of(column, any(map(np.iscomplexobj, few))) for column in zip(*rows, strict=False)]
    numbers = [one_number(y) for row in rows for y in row]
    has_more_digits = any(hasattr(y.real, "bc") and y.real.bc >= _BEYOND_FLOAT64 for y in numbers)
    return CallsByElement(function, call, uses_mpmath, argument, dtypes, has_more_digits)


def _require_float64(function: Any, results: Arrays) -> None:
    for y in filter(is_floating, results):
        if y.dtype.itemsize < (16 if y.dtype.kind == "c" else 8):
            raise NoTruth(
                f"{the_reference(name_of(function))} returns {y.dtype} for float64 arguments, and so gives no truth. "
                "Let it compute in float64, and leave the rounding to refops."
            )


def _require_its_digits(source: Any, calls: Calls, arrays: Arrays) -> None:
    if noise.has_few_digits(calls, arrays):
        raise NoTruth(
            f"{the_reference(name_of(source))} keeps far fewer digits than float64 has, and so gives no truth: its "
            "results for the examples scatter when these move slightly. Take out any cast to a narrower dtype. If its "
            "formula cancels, write it with mpmath."
        )


def _inside(function: Any) -> Any:
    """The function of numbers that `np.vectorize` was given, unless that changes what it means."""
    if not isinstance(function, np.vectorize) or function.signature or function.excluded:
        return None
    return (
        function.pyfunc if set(map(np.dtype, function.otypes or ())) <= {np.dtype(float), np.dtype(complex)} else None
    )


def _wants_numbers(error: Exception) -> bool:
    """Whether this is what a function of single numbers raises for an array."""
    return isinstance(error, TypeError) or "truth value of an" in str(error)


def _made_up(x: Any) -> np.ndarray:
    """In float64. For an example that is only a shape, numbers that nearly every function takes."""
    if is_array(x):
        return widen(np.asarray(x))
    return widen(np.linspace(0.3, 1.9, math.prod(x.shape)).reshape(x.shape).astype(x.dtype))


def black_box_of(
    function: Any, params: Mapping[str, Any], call: Call, examples: Sequence[Any], is_whole: bool
) -> BlackBox:
    """Raises NoTruth if it has too few digits, and UsageError if it does not run. `is_whole` is ElementwiseBox's."""
    arrays, own_call = list(map(_made_up, examples)), call.with_keywords(params)
    few = None if call.projected else _few_elements(arrays)

    def elementwise(calls: Calls) -> BlackBox:
        assert few
        _require_its_digits(function, calls, few)
        dtypes = [y.dtype for y in calls.values(few)]
        return ElementwiseBox(function, params, call, calls, arrays, dtypes=dtypes, is_whole=is_whole)

    with quietly():
        if few and _inside(function) and (by_element := _by_element(_inside(function), own_call, few, False)):
            return elementwise(by_element)
        calls = Calls(function, own_call)
        calls.uses_mpmath = bool(few) and _runs_mpmath(lambda: calls.as_returned(few or ()))
        if few and _is_elementwise(calls, few, arrays):
            _require_float64(function, calls.as_returned(few))
            by_element = _by_element(function, own_call, few, True) if calls.uses_mpmath else None
            return elementwise(by_element or calls)
        has_one_element = all(x.size <= 1 for x in arrays)  # which a function of numbers takes too
        try:
            returned = calls.as_returned(few if few and has_one_element and _takes_no_arrays(calls, few) else arrays)
        except Exception as error:
            if few and _wants_numbers(error) and (by_element := _by_element(function, own_call, few, False)):
                return elementwise(by_element)
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
            nor = ", nor on single elements of them" if few and _wants_numbers(error) else ""
            raise UsageError(
                f"{the_reference(name_of(function))} cannot be run on ({given}){nor}.\n{describe(error)}"
            ) from error
        if not returned:
            raise UsageError(f"{the_reference(name_of(function))} returns no array.")
        _require_float64(function, returned)
        calls.uses_mpmath = calls.uses_mpmath or _runs_mpmath(lambda: calls.as_returned(arrays))
        if not _are_alike(calls.values(arrays), calls.values(arrays)):
            raise NoTruth(f"{the_reference(name_of(function))} gives other results at each call, and so no truth.")
        _require_its_digits(function, calls, arrays)
        return MixingBox(function, params, call, calls, arrays, returned=list(map(widen, returned)))


def _takes_no_arrays(calls: Calls, few: Arrays) -> bool:
    try:
        calls.as_returned(few)
    except Exception as error:
        return _wants_numbers(error)
    return False
