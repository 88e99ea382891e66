"""Holds one hand-written derivative to its own forward function, on the arguments that it got."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from checks.core.call import Call, Role
from checks.core.errors import Unsupported, UsageError
from checks.core.formats import FLOAT32, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences.orders import Checked, Maps
from checks.differences.own_dtype import allowed_departure, is_half
from checks.differences.real_map import are_alike
from checks.differences.runs import case_for, results_of
from checks.frameworks.model import Model, Rule
from checks.frameworks.subjects import model_of
from checks.judge.backends import backend_for, is_judged_on_a_gpu
from checks.judge.verdict import judge
from checks.truth.expected import Expected
from checks.truth.reading import reading_of


def form_of(rule: Rule) -> Hashable:
    """Calls of one form run the same code."""
    parts = [(tuple(x.shape), str(x.dtype)) if hasattr(x, "shape") else repr(x) for x in rule.args]
    return rule.name, rule.written, tuple(rule.frames[:1]), tuple(parts)


@contextlib.contextmanager
def as_a_model(rule: Rule, function: Any) -> Iterator[Model]:
    """Its arrays are the arguments whose gradients are wanted."""
    with model_of(lambda *inputs: function(*inputs), rule.args) as model:
        yield model.without({f"args[{i}]" for i in range(len(rule.args)) if i not in rule.wanted})


def one_of_each_form(model: Model) -> list[Rule]:
    """On the user's own arguments. None are found in a function that cannot be taken apart."""
    with contextlib.suppress(UsageError):
        return list({form_of(rule): rule for rule in model.rules(model.given_arrays())}.values())
    return []


def error_in(rule: Rule, function: Any, quantity: Quantity) -> Exception | None:
    """What this derivative of a function raises, which takes the rule's arguments."""
    try:
        with as_a_model(rule, function) as model:
            arrays = model.given_arrays()
            model.run(dataclasses.replace(case_for(arrays, model.outputs(arrays), 0), tangents=arrays), quantity)
    except Exception as error:
        return error
    return None


def has_a_right_forward_mode(rule: Rule, seed: int) -> bool:
    with contextlib.suppress(Exception), as_a_model(rule, rule.function) as model:
        maps = Maps(model, is_one_rule=True)
        seen = maps.checker(maps.given, seed).forward_mode(None)
        return seen.verdict is Verdict.PASS or seen.kind is Kind.LOOSE
    return False


def check(rule: Rule, order: int = 1, seed: int = 0) -> list[Checked]:
    """Raises whatever the rule raises, if it cannot be called by itself."""
    with as_a_model(rule, rule.function) as model:
        maps = Maps(model, is_one_rule=True)
        found = list(maps.check(maps.given, order, seed))
        if rule.plain and is_half(maps.native.format) and not any(one.seen.verdict.is_fault for one in found):
            with contextlib.suppress(Unsupported, UsageError, RuntimeError, TypeError, AttributeError):
                found += [Checked(Quantity.GRAD, 1, seen) for seen in _against_autodiff(rule, maps, seed)]
    return found


def _against_autodiff(rule: Rule, maps: Maps, seed: int) -> Iterator[Observation]:
    """Differences resolve little in a half type. But the forward function may be made of plain ops.

    If autodiff of those gives the gradient that the differences have borne out, it serves as a reference.
    """
    model, arrays = maps.model, maps.model.given_arrays()
    case = case_for(arrays, model.outputs(arrays), seed)
    with as_a_model(rule, rule.plain) as plain:
        given = maps.given, [np.asarray(g, float) for g in case.cotangents]
        by_autodiff, by_the_rule = (own.wide.pull(*given) for own in (Maps(plain), maps))
    if not are_alike(by_autodiff, by_the_rule, allowed_departure(FLOAT32)):
        return
    moved = [i for i in rule.wanted if is_floating(rule.args[i])]

    def forward(*arrays: Any) -> Any:
        assert rule.plain
        return rule.plain(*(dict(zip(moved, arrays, strict=True)).get(i, x) for i, x in enumerate(rule.args)))

    call = Call.of_arrays(dict.fromkeys(model.call.names, Role.DATA))
    reference = reading_of(forward, {}, call, arrays, model.device, model.framework == "torch")
    backend = backend_for(reference, arrays, model.device, is_judged_on_a_gpu(model.device))
    actual = list(map(backend.put, results_of(model.run(case, Quantity.GRAD), case, Quantity.GRAD)))
    judgement = judge(actual, Expected(reference, case.map(backend.put), Quantity.GRAD, backend=backend))
    seen = judgement.observation({model.device: actual})
    if seen and seen.verdict is Verdict.FAIL and seen.kind is Kind.INACCURATE:
        message = f"In {maps.native.format.name} it misses autodiff of its own forward function. {seen.message}"
        yield seen.but(message=message, evidence=seen.evidence[-2:])
