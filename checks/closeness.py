"""Judging a result that the user already has."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.api import demand, host_arrays
from checks.cases.case import Case
from checks.devices import jax_device, start_jax_frugally
from checks.dtypes import is_floating, parse_precision
from checks.errors import UsageError
from checks.judge import assertions, evidence
from checks.judge.causes import likely_cause, reduced_product
from checks.judge.marks import MESSAGES, Mark
from checks.judge.summary import details
from checks.judge.verdict import allowed_dtypes, judge
from checks.ondevice.large import Large, large_for
from checks.report import Report
from checks.result import Result
from checks.subjects import adapter, framework_of, place_of
from checks.subjects.base import flatten
from checks.truth.expected import Expected
from checks.truth.reference import Reference, reference_for
from refops._oracle import is_array, to_numpy

_HOST_LIMIT = 2**20  # up to this many elements, a copy to the host is quicker than compiling


def assert_close(
    actual: Any,
    reference: Callable[..., Any],
    *args: Any,
    params: Mapping[str, Any] | None = None,
    strict: bool = False,
    precision: str | None = None,
) -> Report:
    """Raise AssertionError unless `actual` is `reference(*args, **params)` to within rounding.

    The arrays may come from any supported framework, and large ones are judged on their own device. `strict` counts
    notes as failures, and `precision` ("tf32", "float16", "bfloat16") declares that reduced precision is meant.
    """
    __tracebackhide__ = True
    start_jax_frugally()
    truth, precision = reference_for(reference, params), parse_precision(precision)
    try:
        outputs = flatten(actual, is_array)
    except TypeError:
        outputs = []
    if not outputs or not args:
        raise UsageError("Call it as assert_close(result, reference, *arguments), with an array as the result.")
    subject, device = framework_of(outputs[0]) or "array", place_of(outputs[0]) or "cpu"
    result = functools.partial(Result, op=truth.name, params=truth.params, subject=subject, device=device)
    largest = max(math.prod(x.shape) for x in (*outputs, *args) if is_array(x))
    found = None
    if largest > _HOST_LIMIT and len(outputs) == 1 and " and " not in device:
        found = _on_device(outputs[0], truth, args, device, precision, strict)
    if found is None:
        found = _on_host(list(map(to_numpy, outputs)), truth, host_arrays(args), device, precision)
    if truth.elementwise and found.get("at") and not found["evidence"][-1].startswith("at "):
        found["evidence"] = (f"at {list(found['at'][1:])}   {found['evidence'][0]}",)
    return demand(Report([result(case="given", quantity="value", **found)], strict))


def _on_host(
    outputs: Sequence[np.ndarray], truth: Reference, arrays: Sequence[np.ndarray], device: str, precision: str | None
) -> dict[str, Any]:
    expected = Expected(truth, Case("given", tuple(arrays)), "value", precision)
    judgement = judge(outputs, expected, expected)
    found = details(judgement, expected, {device: outputs})
    return found | {
        "verdict": judgement.verdict,
        "dtype": outputs[0].dtype.name,
        "cause": likely_cause(judgement, expected, True),
    }


def _shared_with_jax(x: Any, device: str) -> jax.Array:
    framework = framework_of(x)
    if framework not in (None, "numpy", "jax"):
        x = adapter(str(framework))(print, place_of(x) or device).to_jax(x)
    return jax.device_put(x, jax_device(device))


def _on_device(
    actual: Any, truth: Reference, args: Sequence[Any], device: str, precision: str | None, strict: bool
) -> dict[str, Any] | None:
    """None if only the host's judge can tell."""
    with jax.enable_x64(True):
        y = _shared_with_jax(actual, device)
        scalar = functools.partial(np.asarray, dtype=y.dtype)
        arrays = [_shared_with_jax(scalar(x) if type(x) is float else x, device) for x in args]
    found: dict[str, Any] = {"dtype": y.dtype.name, "verdict": "pass", "elements": y.size}
    due = truth.outputs(arrays)
    if problem := assertions.wrong_shape([y], due):
        return found | {"verdict": "fail", "kind": "shape", "message": problem}
    if problem := assertions.wrong_dtype([y], [allowed_dtypes(due[0].dtype, arrays, truth)]):
        return found | {"verdict": "fail", "kind": "dtype", "message": problem}
    if not is_floating(y) or not y.size:
        return None
    abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (y, *arrays)]
    large = large_for(truth, abstract[0], tuple(abstract[1:]), jax_device(device), precision, strict)
    if large.is_cleared(y, arrays):
        return found
    if large.elementwise:
        return found | _judge_suspects(large, y, arrays, truth, device, precision, strict)
    worst = large.worst(y, arrays)
    if not worst.wrong:
        swamped = {"verdict": "note", "kind": "swamped", "message": MESSAGES[Mark.SWAMPED]}
        return found | {"unjudged": worst.swamped} | (swamped if worst.swamped == y.size else {})
    finite = np.isfinite([worst.actual, worst.truth])
    if truth.op is None or (truth.op._declared.convention and (not finite.all() or not worst.truth)) or strict:
        return None  # conventions, notes and near-ties inside a composition
    mark = Mark.INACCURATE if finite.all() else Mark.NAN if np.isnan(worst.actual) else Mark.INFINITY
    mark = Mark.NAN_DROPPED if np.isnan(worst.truth) else mark
    shown = [evidence.number(x, y.dtype) for x in (worst.truth, worst.actual)]
    return found | {
        "verdict": "fail",
        "kind": mark.name.lower(),
        "message": MESSAGES[mark],
        "at": (0, *worst.place),
        "wrong": worst.wrong,
        "unjudged": worst.swamped,
        "units": min(worst.units, 1e300),
        "evidence": (f"at {list(worst.place)}   expected {shown[0]}   {device} {shown[1]}",),
        "cause": reduced_product(truth, large.wide, large.accuracy.eps, worst.units),
    }


def _judge_suspects(
    large: Large,
    y: jax.Array,
    arrays: Sequence[jax.Array],
    truth: Reference,
    device: str,
    precision: str | None,
    strict: bool,
) -> dict[str, Any]:
    """Stops at the first piece with a failure, so its count is of that piece alone."""
    summary: dict[str, Any] = {"unjudged": 0}
    for places, actual, *given in large.suspects(y, arrays):
        found = _on_host([actual], truth, given, device, precision)
        summary["unjudged"] += found["unjudged"]
        if found["verdict"] != "pass" and found["kind"] != "swamped":
            found["at"] = (0, *map(int, np.unravel_index(places[found["at"][1]], y.shape)))
            summary = found | {"elements": y.size, "unjudged": summary["unjudged"]}
            if found["verdict"] == "fail" or strict:
                summary["message"] += " Later elements were not examined."
                break
    return summary
