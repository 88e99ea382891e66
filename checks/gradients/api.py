"""`assert_gradients`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import checked_seed
from checks.core.case import GIVEN
from checks.core.errors import UsageError
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.registry import model_of
from checks.gradients.culprit import guilty_rule, origin_of_nan
from checks.gradients.orders import Checked, Maps
from checks.gradients.real_map import Arrays, to_real
from checks.models.runs import topic_of
from checks.report.report import Report

_LARGE = 120  # the largest magnitude of the edge case "large": beyond where eˣ overflows in float32
_FEW_ARGUMENTS = 4  # up to so many, each also takes an edge by itself


def assert_gradients(fn: Callable[..., Any], *args: Any, order: int = 1, edges: bool = False, seed: int = 0) -> Report:
    """Raise AssertionError unless the derivatives of `fn(*args)`, up to `order`, agree with its own values.

    `fn` is a JAX function, or a PyTorch function or module, over pytrees. Integer and static arguments are left alone.
    It is run in float64 where it can be; a warning says what was concluded where it cannot. A check that could not be
    made raises too. `edges` also tries zeros, ties and large values in the shapes of `args`.
    """
    __tracebackhide__ = True
    if not isinstance(order, int) or order < 1:
        raise UsageError(f"The order must be 1 or more, not {order!r}.")
    seed = checked_seed(seed)
    with model_of(fn, args) as model, np.errstate(all="ignore"):
        model.require_arrays()
        maps, topic, results, unchecked = Maps(model), topic_of(model), [], []
        if not any(y.size for y in maps.native.values(maps.given)) or not any(x.size for x in maps.given):
            raise UsageError(f"{model.name} takes or returns no floating-point element, so it has no gradient.")
        for case, arrays in {GIVEN: maps.given, **(_edges(maps) if edges else {})}.items():
            checked = list(maps.check(arrays, order, seed))
            for found in checked:
                quantity, seen = found.mode.at_order(found.order), _located(found, maps, arrays, seed)
                results.append(topic.result(case, quantity, model.device, seen))
                if case == GIVEN and _leaves_it_unchecked(found, checked):
                    unchecked.append(results[-1])
    report = Report(results)
    if report.failures:
        raise AssertionError(str(report))
    if unchecked:
        raise AssertionError("\n".join([f"The gradients of {model.name} could not be checked.", *map(str, unchecked)]))
    for note in report.notes:
        warnings.warn(f"{model.name}, case {note.case}: {note.message}", stacklevel=2)
    return report


def _leaves_it_unchecked(found: Checked, checked: Sequence[Checked]) -> bool:
    """One mode is enough for an order."""
    same_order = [other.seen.verdict for other in checked if other.order == found.order]
    return found.seen.kind is Kind.SWAMPED or set(same_order) == {Verdict.UNSUPPORTED}


def _edges(maps: Maps) -> dict[str, Arrays]:
    def large(x: np.ndarray) -> np.ndarray:
        return x * (_LARGE / np.abs(x).max(where=np.isfinite(x), initial=0)) if np.any(x) else x

    given, rng = maps.given, np.random.default_rng(0)
    cases: dict[str, Arrays] = {}
    changes = {
        "zeros": [np.zeros(x.shape) for x in given],
        "zeros.some": [np.where(rng.random(x.shape) < 0.5, x, 0) for x in given],
        "ties": [np.ones(x.shape) for x in given],
        "large": list(map(to_real, maps.native.case(list(map(large, given))).arrays)),
    }
    for name, changed in changes.items():
        cases[name] = changed
        if name in ("zeros", "large") and 1 < len(given) <= _FEW_ARGUMENTS:
            cases |= {f"{name}.arg{i}": [*given[:i], changed[i], *given[i + 1 :]] for i in range(len(given))}
    return cases


def _located(found: Checked, maps: Maps, arrays: Arrays, seed: int) -> Observation:
    mode, order, seen = found
    if seen.verdict is not Verdict.FAIL or mode is Quantity.VALUE or seen.at:  # the judge's findings have their place
        return seen
    if (seen.kind, mode, order) == (Kind.NAN, Quantity.GRAD, 1):
        lines = origin_of_nan(maps, arrays, seed)
    else:
        lines = guilty_rule(maps, arrays, order, seed)
    return seen.but(evidence=(*seen.evidence, *lines))
