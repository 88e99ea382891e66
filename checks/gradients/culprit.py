"""Where in a function a wrong gradient comes from."""

import contextlib
import dataclasses
from collections.abc import Iterator

from checks.errors import Unsupported, UsageError, describe
from checks.functions import wrap
from checks.functions.base import Arrays, Function, from_real, to_real
from checks.gradients.orders import check_orders, widened
from checks.tracing.api import where_born
from checks.tracing.origin import blame

_MOST_RULES = 64


@contextlib.contextmanager
def _moved_to(function: Function, arrays: Arrays) -> Iterator[None]:
    given, function.arrays = function.arrays, list(map(from_real, arrays, function.arrays))
    try:
        yield
    finally:
        function.arrays = given


def origin_of_nan(function: Function, arrays: Arrays, seed: int) -> tuple[str, ...]:
    try:
        with _moved_to(function, arrays):
            origin = where_born(function, function.device, seed, [])
    except (UsageError, Unsupported) as error:
        return (f"It could not be located: {describe(error)}",)
    return tuple(f"Born in {origin}".splitlines()) if origin else ()


def guilty_rule(function: Function, arrays: Arrays, order: int, seed: int) -> tuple[str, ...]:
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
            results = check_orders(part, widened(part, native, given), native, "given", given, order, seed)
            if any(result.verdict == "fail" for result in results):
                origin = blame(rule.call, f"Its rule is wrong by itself: {rule.written}.", (), (), function.definition)
                return tuple(f"Located in {dataclasses.replace(origin, phase='backward', operands=())}".splitlines())
    return ("No custom rule is wrong by itself. Look for a stop_gradient or detach, or for kinks that should cancel.",)
