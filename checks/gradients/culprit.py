"""Where in a function a wrong gradient comes from."""

import contextlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.errors import Unsupported, UsageError, describe
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.model import Model, Rule
from checks.frameworks.numbers import NUMPY
from checks.frameworks.registry import model_of
from checks.frameworks.steps import Hook, Step
from checks.frameworks.watching import Observer, Tagged
from checks.gradients.orders import Maps
from checks.gradients.own_dtype import is_half
from checks.gradients.real_map import Arrays
from checks.gradients.runs import case_for
from checks.models.births import Lineage
from checks.models.origin import Origin, origin_in
from refops.toolkit import is_key

_MOST_RULES = 64  # each is checked by itself, which costs as much as a small function


class _Tagging(Hook[Tagged]):
    """Shows the steps of a walk to an observer."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def constant(self, x: Any) -> Tagged:
        return Tagged(x)

    def integer(self, value: Tagged) -> int:
        return int(value.array)

    def step(self, step: Step, inputs: list[Tagged]) -> list[Tagged]:
        results = step.results([x.array for x in inputs])
        if any(map(is_key, (*results, *(x.array for x in inputs)))):
            return list(map(Tagged, results))
        return list(map(Tagged, results, self._observer.step(step, inputs, results)))


def _where_born(model: Model, case: Case) -> Origin | None:
    """Of a NaN in the gradient. Unlike `locate`, this takes other arguments than the user's own."""
    lineage, operands = Lineage(NUMPY, model.definition), case.operands(Quantity.GRAD)
    names = [f"argument {leaf.name}" for leaf in model.call.arrays] + ["cotangent"] * len(operands.cotangents)
    values = [Tagged(x, name=name) for x, name in zip(operands.flat(), names, strict=True)]
    with np.errstate(all="ignore"):
        lineage.results(model.walk(_Tagging(lineage), Quantity.GRAD, operands, values, whole=True), [])
    return lineage.origin


def origin_of_nan(maps: Maps, arrays: Arrays, seed: int) -> tuple[str, ...]:
    own = maps.native.case(arrays).arrays
    try:
        origin = _where_born(maps.model, case_for(own, maps.model.outputs(own), seed))
    except (UsageError, Unsupported) as error:
        return (f"It could not be located: {describe(error)}",)
    return tuple(f"Born in {origin}".splitlines()) if origin else ()


def _faults_of(rule: Rule, order: int, seed: int, moved_only: bool = False) -> list[Observation]:
    """With `moved_only`, an argument that it gives no gradient at all is taken as a constant."""
    with contextlib.suppress(Exception), model_of(rule.function, rule.args) as model:
        if moved_only:
            own = model.given_arrays()
            found = model.run(case_for(own, model.outputs(own), seed), Quantity.GRAD).derivatives
            model = model.without({name for name, g in zip(model.call.names, found, strict=True) if not np.any(g)})
        maps = Maps(model, is_one_rule=True)
        return [found.seen for found in maps.check(maps.given, order, seed) if found.seen.verdict is Verdict.FAIL]
    return []  # a rule that cannot run by itself is not accused


def _located_in(rule: Rule, maps: Maps) -> tuple[str, ...]:
    message = f"Its rule is wrong by itself: {rule.written}."
    origin = origin_in(rule.name, rule.frames, True, message, maps.model.definition)
    return tuple(f"Located in {origin}".splitlines())


def guilty_rule(maps: Maps, arrays: Arrays, order: int, seed: int) -> tuple[str, ...]:
    """Each hand-written derivative is checked by itself, on the arguments that it got."""
    try:
        rules = maps.model.rules(maps.native.case(arrays).arrays)
    except Exception as error:
        return (f"It could not be located: {describe(error)}",)
    for rule in rules[:_MOST_RULES]:
        if _faults_of(rule, order, seed):
            return _located_in(rule, maps)
    others = "a long sum in the half type" if is_half(maps.native.format) else "kinks that should cancel"
    return (
        f"No custom rule is wrong by itself. Look for a stop_gradient or detach, or for {others}.",
        "If it is meant, leave the array out with `skip=`.",
    )


def _form(rule: Rule) -> Hashable:
    """Calls of one form run the same code."""
    parts = [(tuple(x.shape), str(x.dtype)) if hasattr(x, "shape") else repr(x) for x in rule.args]
    return rule.name, rule.written, tuple(rule.frames[:1]), tuple(parts)


def wrong_in_a_half_type(maps: Maps, seed: int) -> Observation | None:
    """There, a whole function's rounding hides an error of some percent that a rule by itself still shows."""
    try:
        rules = maps.model.rules(maps.native.case(maps.given).arrays)
    except UsageError:  # it cannot be taken apart
        return None
    for rule in list({_form(rule): rule for rule in rules}.values())[:_MOST_RULES]:
        for seen in _faults_of(rule, 1, seed, moved_only=True):
            if seen.kind is Kind.INACCURATE:
                message = "In the arguments' own dtype, a hand-written derivative is not that of its values."
                return Observation(Verdict.FAIL, seen.kind, message, evidence=_located_in(rule, maps), cause=seen.cause)
    return None
