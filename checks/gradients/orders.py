"""Checks one point at every order, in float64 where the function allows it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from checks.errors import Unsupported
from checks.functions.base import Arrays, Function, RealMap
from checks.gradients.checker import Checker
from checks.result import Result


def quantity_of(mode: str, order: int) -> str:
    return {"reverse": "grad", "forward": "jvp"}[mode] + (str(order) if order > 1 else "")


def widened(function: Function, native: RealMap, given: Arrays) -> RealMap:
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

    def moved(outputs: Arrays, by: float) -> int:
        return sum(int(np.sum(np.abs(y - c) > by * np.abs(c))) for y, c in zip(outputs, centre, strict=True))

    if moved(nearby, 0) < moved(coarse, 2.0**-14) / 4:  # it narrows its arguments in a callback or a custom kernel
        wide.eps = max(wide.eps, 2.0**-23)
    return wide


def _label(name: str, complex_: bool, place: tuple[int, ...]) -> tuple[str, str]:
    index = list(map(int, place[:-1] if complex_ else place))
    return name, f"{name}{index or ''}{('.real', '.imag')[place[-1]] if complex_ else ''}"


def check_orders(
    function: Function,
    wide: RealMap,
    native: RealMap,
    case: str,
    arrays: Arrays,
    order: int,
    seed: int,
) -> Iterator[Result]:
    labels = [
        functools.partial(_label, name, x.dtype.kind == "c")
        for name, x in zip(function.names, function.arrays, strict=True)
    ]
    # A rule that is meant for float32 may carry constants and approximations that are good to float32 only.
    rtol = 1e-7 if native.eps < 1e-12 else 2e-5
    result = functools.partial(Result, op=function.name, subject=function.framework, device=function.device, case=case)
    result = functools.partial(result, dtype=function.arrays[0].dtype.name)
    checker = Checker(wide, arrays, labels, rtol, np.random.default_rng(seed))
    for n in range(1, order + 1):
        findings = [*(_overflow(checker, native) if n == 1 and native is not wide else []), *checker.check()]
        for mode, found in findings:
            yield result(quantity=quantity_of(mode, n), **found)
        if n == order or any(found["verdict"] == "fail" for _, found in findings):
            return
        try:
            checker = checker.next_order()
        except Unsupported as error:
            yield result(
                quantity=quantity_of("reverse", n + 1), verdict="unsupported", message=str(error).splitlines()[0]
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
