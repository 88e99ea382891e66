"""`assert_gradients`."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from checks.api import checked_seed
from checks.dtypes import limits
from checks.errors import UsageError
from checks.functions import wrap
from checks.functions.base import Arrays, Function, from_real, to_real
from checks.gradients.culprit import guilty_rule, origin_of_nan
from checks.gradients.orders import check_orders, quantity_of, widened
from checks.report import Report
from checks.result import Result


def assert_gradients(fn: Callable[..., Any], *args: Any, order: int = 1, edges: bool = False, seed: int = 0) -> Report:
    """Raise AssertionError unless the derivatives of `fn(*args)`, up to `order`, agree with its own values.

    `fn` is a JAX function, or a PyTorch function or module, over pytrees. Integer and static arguments are left alone.
    It is run in float64 where it can be; a warning says what was concluded where it cannot. A check that could not be
    made raises too. `edges` also tries zeros, ties and large values in the shapes of `args`.
    """
    __tracebackhide__ = True
    if not isinstance(order, int) or order < 1:
        raise UsageError(f"The order must be 1 or more, not {order!r}.")
    function = wrap(fn, args)
    function.require_arrays()
    given = list(map(to_real, function.arrays))
    native = function.real_map(wide=False)
    if not any(y.size for y in native.values(given)) or not any(x.size for x in given):
        raise UsageError(f"{function.name} takes or returns no floating-point element, so it has no gradient.")
    wide, results = widened(function, native, given), []
    with np.errstate(all="ignore"):
        for case, arrays in {"given": given, **(_edges(function, given) if edges else {})}.items():
            found = check_orders(function, wide, native, case, arrays, order, checked_seed(seed))
            results += [_located(result, function, arrays, seed) for result in found]
    report = Report(results)
    own = [r for r in results if r.case == "given"]
    unchecked = [r for r in own if r.kind == "swamped"]
    for n in range(1, order + 1):
        modes = [r for r in own if r.quantity in (quantity_of("reverse", n), quantity_of("forward", n))]
        unchecked += modes if all(r.verdict == "unsupported" for r in modes) else []
    if report.failures:
        raise AssertionError(str(report))
    if unchecked:
        raise AssertionError(
            f"The gradients of {function.name} could not be checked.\n" + "\n".join(map(str, unchecked))
        )
    for note in report.notes:
        warnings.warn(f"{function.name}, case {note.case}: {note.message}", stacklevel=2)
    return report


def _edges(function: Function, given: Arrays) -> dict[str, Arrays]:
    def large(x: np.ndarray, like: np.ndarray) -> np.ndarray:
        scaled = x * (120 / np.abs(x).max(where=np.isfinite(x), initial=0) if np.any(x) else 0)
        return to_real(from_real(scaled.clip(-limits(like.dtype)[2], None), like))

    rng = np.random.default_rng(0)
    kinds: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "zeros": lambda x, like: np.zeros(x.shape),
        "zeros.some": lambda x, like: x * (rng.random(x.shape) < 0.5),
        "ties": lambda x, like: np.ones(x.shape),
        "large": large,
    }
    cases = {}
    for name, make in kinds.items():
        changed = list(map(make, given, function.arrays))
        cases[name] = changed
        for i in range(len(given)) if 1 < len(given) <= 4 and name in ("zeros", "large") else ():
            cases[f"{name}.arg{i}"] = [*given[:i], changed[i], *given[i + 1 :]]
    return cases


def _located(result: Result, function: Function, arrays: Arrays, seed: int) -> Result:
    if result.verdict != "fail":
        return result
    if (result.kind, result.quantity) == ("nan", "grad"):
        lines = origin_of_nan(function, arrays, seed)
    else:
        lines = guilty_rule(function, arrays, int(result.quantity.lstrip("gradjvp") or 1), seed)
    return dataclasses.replace(result, evidence=(*result.evidence, *lines))
