"""Where in a function a wrong gradient comes from."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from checks.core.errors import UsageError, describe
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import rules
from checks.differences.orders import Maps
from checks.differences.own_dtype import is_half
from checks.differences.real_map import Arrays
from checks.differences.runs import case_for
from checks.frameworks.model import Rule
from checks.frameworks.subjects import model_of, subjects_of
from checks.models.locate import watched
from checks.models.origin import origin_in

_MOST_RULES = 64  # each is checked by itself, which costs as much as a small function


def origin_of_nan(maps: Maps, arrays: Arrays) -> tuple[str, ...]:
    """Of one in the gradient, as `locate` finds it. These may be other arguments than the user's own."""
    model = maps.model

    def function(**given: Any) -> Any:
        return model.flat(*map(given.get, model.call.names))

    try:
        with model.held():
            given = dict(zip(model.call.names, map(model.put, maps.native.case(arrays).arrays), strict=True))
            origin = watched(subjects_of({"It": function}, (), given)[0], 1, model.definition)
    except UsageError as error:
        return (f"It could not be located: {describe(error)}",)
    return tuple(f"Born in {origin}".splitlines()) if origin else ()


def _faults_of(rule: Rule, order: int, seed: int) -> list[Observation]:
    with contextlib.suppress(Exception):  # a rule that cannot run by itself is not accused
        return [found.seen for found in rules.check(rule, order, seed) if found.seen.verdict is Verdict.FAIL]
    return []


def _without_constants(rule: Rule, seed: int) -> Rule:
    """An argument that it gives no gradient at all is taken as one."""
    with contextlib.suppress(Exception), model_of(lambda *inputs: rule.function(*inputs), rule.args) as model:
        own = model.given_arrays()
        found = model.run(case_for(own, model.outputs(own), seed), Quantity.GRAD).derivatives
        moved = {name for name, g in zip(model.call.names, found, strict=True) if np.any(g)}
        return dataclasses.replace(rule, wanted=[i for i in rule.wanted if f"args[{i}]" in moved])
    return rule


def _located_in(rule: Rule, maps: Maps) -> tuple[str, ...]:
    where = ": backward at {}:{}".format(*rule.written) if rule.written[0] else ""
    origin = origin_in(rule.name, rule.frames, True, f"Its rule is wrong by itself{where}.", maps.model.definition)
    return tuple(f"Located in {origin}".splitlines())


def guilty_rule(maps: Maps, arrays: Arrays, order: int, seed: int) -> tuple[tuple[str, ...], str]:
    """Lines of evidence, and a cause. Each hand-written derivative is checked alone, on the arguments that it got."""
    try:
        found = maps.model.rules(maps.native.case(arrays).arrays)
    except Exception as error:
        return (f"It could not be located: {describe(error)}",), ""
    for rule in found[:_MOST_RULES]:
        if faults := _faults_of(rule, order, seed):
            return _located_in(rule, maps), faults[0].cause
    others = "a long sum in the half type" if is_half(maps.native.format) else "kinks that should cancel"
    advice = f"No custom rule is wrong by itself. Look for a stop_gradient or detach, or for {others}."
    return (advice, "If it is meant, leave the array out with `skip=`."), ""


def rules_of(maps: Maps) -> list[Rule]:
    """One call of each form, on the user's own arguments. None are found in a function that cannot be taken apart."""
    with contextlib.suppress(UsageError):
        return list(
            {rules.form_of(rule): rule for rule in maps.model.rules(maps.native.case(maps.given).arrays)}.values()
        )
    return []


def wrong_in_a_half_type(maps: Maps, seed: int) -> Observation | None:
    """There, a whole function's rounding hides an error of some percent that a rule by itself still shows."""
    for rule in rules_of(maps)[:_MOST_RULES]:
        for seen in _faults_of(_without_constants(rule, seed), 1, seed):
            if seen.kind is Kind.INACCURATE:
                message = "In the arguments' own dtype, a hand-written derivative is not that of its values."
                return Observation(Verdict.FAIL, seen.kind, message, evidence=_located_in(rule, maps), cause=seen.cause)
    return None
