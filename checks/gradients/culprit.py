"""Where in a function a wrong gradient comes from."""

import contextlib

from checks.core.errors import Unsupported, UsageError, describe
from checks.core.words import Quantity, Verdict
from checks.frameworks.model import Rule
from checks.frameworks.registry import model_of
from checks.gradients.orders import Maps
from checks.gradients.real_map import Arrays
from checks.models.locate import where_born
from checks.models.origin import origin_in
from checks.models.runs import case_for

_MOST_RULES = 64  # each is checked by itself, which costs as much as a small function


def origin_of_nan(maps: Maps, arrays: Arrays, seed: int) -> tuple[str, ...]:
    own = maps.native.case(arrays).arrays
    try:
        origin = where_born(maps.model, case_for(own, maps.model.outputs(own), seed), Quantity.GRAD, [])
    except (UsageError, Unsupported) as error:
        return (f"It could not be located: {describe(error)}",)
    return tuple(f"Born in {origin}".splitlines()) if origin else ()


def _is_wrong(rule: Rule, order: int, seed: int) -> bool:
    with contextlib.suppress(Exception), model_of(rule.function, rule.args) as model:
        maps = Maps(model)
        return any(found.seen.verdict is Verdict.FAIL for found in maps.check(maps.given, order, seed))
    return False  # a rule that cannot run by itself is not accused


def guilty_rule(maps: Maps, arrays: Arrays, order: int, seed: int) -> tuple[str, ...]:
    """Each hand-written derivative is checked by itself, on the arguments that it got."""
    try:
        rules = maps.model.rules(maps.native.case(arrays).arrays)
    except Exception as error:
        return (f"It could not be located: {describe(error)}",)
    for rule in rules[:_MOST_RULES]:
        if _is_wrong(rule, order, seed):
            message = f"Its rule is wrong by itself: {rule.written}."
            origin = origin_in(rule.name, rule.frames, True, message, maps.model.definition)
            return tuple(f"Located in {origin}".splitlines())
    return ("No custom rule is wrong by itself. Look for a stop_gradient or detach, or for kinks that should cancel.",)
