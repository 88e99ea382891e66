"""`assert_gradients`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from checks.api import checked_seed
from checks.dtypes import limits
from checks.errors import Unsupported, UsageError, describe
from checks.functions import wrap
from checks.functions.base import Arrays, Function, RealMap, from_real, to_real
from checks.gradients.checker import Checker
from checks.report import Report
from checks.result import Result
from checks.tracing.api import where_born
from checks.tracing.origin import blame

_MOST_RULES = 64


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
    wide, results = _widened(function, native, given), []
    with np.errstate(all="ignore"):
        for case, arrays in {"given": given, **(_edges(function, given) if edges else {})}.items():
            results += _check(function, wide, native, case, arrays, order, checked_seed(seed))
    report = Report(results)
    own = [r for r in results if r.case == "given"]
    unchecked = [r for r in own if r.kind == "swamped"]
    for n in range(1, order + 1):
        modes = [r for r in own if r.quantity in (_quantity("reverse", n), _quantity("forward", n))]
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


def _quantity(mode: str, order: int) -> str:
    return {"reverse": "grad", "forward": "jvp"}[mode] + (str(order) if order > 1 else "")


def _widened(function: Function, native: RealMap, given: Arrays) -> RealMap:
    try:
        wide = function.real_map(wide=True)
        centre = wide.values(given)
        nearby = wide.values([x * (1 + 2.0**-34) for x in given])
        coarse = wide.values([x * (1 + 2.0**-10) for x in given])
        try:
            wide.pull(given, centre)
        except Unsupported:
            wide.values(given)
    except Exception:
        return native

    def moved(outputs: Arrays) -> int:
        return sum(
            np.count_nonzero(np.abs(y - c) > 2.0**-14 * np.abs(c)) if outputs is coarse else np.count_nonzero(y != c)
            for y, c in zip(outputs, centre, strict=True)
        )

    if moved(nearby) < moved(coarse) / 4:  # it narrows its arguments out of sight, in a callback or a custom kernel
        wide.eps = max(wide.eps, 2.0**-23)
    return wide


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


def _label(name: str, complex_: bool, place: tuple[int, ...]) -> tuple[str, str]:
    index = list(map(int, place[:-1] if complex_ else place))
    return name, f"{name}{index or ''}{('.real', '.imag')[place[-1]] if complex_ else ''}"


def _check(
    function: Function,
    wide: RealMap,
    native: RealMap,
    case: str,
    arrays: Arrays,
    order: int,
    seed: int,
    locate: bool = True,
) -> Iterator[Result]:
    labels = [
        functools.partial(_label, name, x.dtype.kind == "c")
        for name, x in zip(function.names, function.arrays, strict=True)
    ]
    # A rule that is meant for float32 may carry constants and approximations that are good to float32 only.
    rtol = 1e-7 if native.eps < 1e-12 else 2e-5
    where = {"op": function.name, "subject": function.framework, "device": function.device, "case": case}
    result = functools.partial(Result, **where, dtype=function.arrays[0].dtype.name)
    checker = Checker(wide, arrays, labels, rtol, np.random.default_rng(seed))
    for n in range(1, order + 1):
        findings = [*(_overflow(checker, native) if n == 1 and native is not wide else []), *checker.check()]
        for mode, found in findings:
            if locate and found["verdict"] == "fail" and found["kind"] == "nan" and (mode, n) == ("reverse", 1):
                found["evidence"] += _origin(function, arrays, seed)
            elif locate and found["verdict"] == "fail":
                found["evidence"] = (*found.get("evidence", ()), *_guilty_rule(function, arrays, n, seed))
            yield result(quantity=_quantity(mode, n), **found)
        if n == order or any(found["verdict"] == "fail" for _, found in findings):
            return
        try:  # there is no higher derivative at a kink, so it is taken beside one
            checker = checker.jittered() if checker.kinked else checker
            checker = dataclasses.replace(checker, map=checker.map.gradient(checker.cotangents))
        except Unsupported as error:
            yield result(
                quantity=_quantity("reverse", n + 1), verdict="unsupported", message=str(error).splitlines()[0]
            )
            return


def _overflow(checker: Checker, native: RealMap) -> list[tuple[str, dict[str, Any]]]:
    """In its own dtype a rule can overflow where in float64 it does not."""
    own = dataclasses.replace(checker, map=native, rng=np.random.default_rng(0))
    try:
        own.cotangent = checker.cotangent
        narrow, wide = own.gradient(own.x), checker.gradient(checker.x)
    except Unsupported:
        return []
    wrong = ~np.isfinite(narrow) & (np.abs(wide) < (6e4 if native.eps == 2.0**-10 else 1e38) / 4)
    if not own.defined or not wrong.any():
        return []
    name, element = own.element(index := int(wrong.argmax()))
    evidence = (f"{element}   gradient {narrow[index]}   in float64 {wide[index]:.7g}",)
    message = "The gradient is not finite in the arguments' own dtype, though the value is."
    return [("reverse", {"verdict": "fail", "kind": "nan", "message": message, "argument": name, "evidence": evidence})]


@contextlib.contextmanager
def _moved_to(function: Function, arrays: Arrays) -> Iterator[None]:
    given, function.arrays = function.arrays, list(map(from_real, arrays, function.arrays))
    try:
        yield
    finally:
        function.arrays = given


def _origin(function: Function, arrays: Arrays, seed: int) -> tuple[str, ...]:
    try:
        with _moved_to(function, arrays):
            origin = where_born(function, function.device, seed, [])
    except (UsageError, Unsupported) as error:
        return (f"It could not be located: {describe(error)}",)
    return tuple(f"Born in {origin}".splitlines()) if origin else ()


def _guilty_rule(function: Function, arrays: Arrays, order: int, seed: int) -> tuple[str, ...]:
    """Each hand-written derivative is checked by itself, on the arguments that it got."""
    try:
        with _moved_to(function, arrays):
            rules = function.rules()
    except Exception as error:
        return (f"It could not be located: {describe(error)}",)
    for rule in rules[:_MOST_RULES]:
        with contextlib.suppress(Exception):  # a rule that cannot run by itself is not accused
            part = wrap(rule.function, rule.args)
            native, given = part.real_map(wide=False), list(map(to_real, part.arrays))
            results = _check(part, _widened(part, native, given), native, "given", given, order, seed, locate=False)
            if any(result.verdict == "fail" for result in results):
                origin = blame(rule.call, f"Its rule is wrong by itself: {rule.written}.", (), (), function.definition)
                return tuple(f"Located in {dataclasses.replace(origin, phase='backward', operands=())}".splitlines())
    return ("No custom rule is wrong by itself. Look for a stop_gradient or detach, or for kinks that should cancel.",)
