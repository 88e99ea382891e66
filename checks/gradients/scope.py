"""What `assert_gradients` leaves out, and how its report says so."""

import fnmatch
from collections.abc import Iterable, Sequence

from checks.core.errors import UsageError, unknown
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences.orders import Checked, Maps
from checks.differences.own_dtype import is_half
from checks.frameworks.model import LeftOut
from checks.judge.due import Due, Item
from checks.judge.statistics import percent

_MOST_LISTED = 6  # names in a sentence


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _dotted(name: str) -> str:
    """`params['w'][0]` is `.params.w.0.` too."""
    return "." + name.replace("[", ".").replace("]", "").replace("'", "").strip(".") + "."


def _matches(name: str, pattern: str) -> bool:
    """A pattern stands for any run of whole parts of a name."""
    return fnmatch.fnmatchcase(_dotted(name), f"*{_dotted(pattern)}*")


def skipped(
    skip: str | Iterable[str], names: Sequence[str], not_checked: Sequence[str], floats: Sequence[str]
) -> list[str]:
    """Those of the arrays' `names`, and of the `floats`, that `skip` matches. It may name what is `not_checked` too."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f'`skip` takes names or patterns, such as "*.bias", not {type(pattern).__name__}.')
        if not any(_matches(name, pattern) for name in (*names, *floats, *not_checked)):
            raise unknown("name in `skip`:", pattern, names, f"It matches none of {listed(names)}")
    found = [name for name in names if any(_matches(name, pattern) for pattern in patterns)]
    if len(found) == len(names):
        raise UsageError(f"`skip` leaves out every array ({listed(names)}), so nothing would be checked.")
    return [*found, *(name for name in floats if any(_matches(name, pattern) for pattern in patterns))]


def _note(kind: Kind, message: str) -> Observation:
    return Observation(Verdict.NOTE, kind, message, symptom=message)


def observations(skipped: Sequence[str], left_out: LeftOut, maps: Maps, laws: Sequence[Law]) -> list[Observation]:
    """A remark for what the user has chosen, and a note for what they may not expect."""
    found, constants = [], maps.format_of_constants
    if skipped:
        found.append(Observation.remark(f"Left out by `skip`: {listed(skipped)}."))
    if omitted := [law.subject for law in Law if law not in laws]:
        found.append(Observation.remark(f"Left out by `laws`: {', '.join(omitted)}."))
    if maps.declared and maps.declared.stated_error:
        error = percent(maps.declared.stated_error)
        found.append(Observation.remark(f"Held only to the relative error that `precision` states: {error}."))
    if left_out.fixed:
        found.append(Observation.remark(f"Taken as constants, and so not checked: {listed(left_out.fixed)}."))
    if left_out.results:
        found.append(Observation.remark(f"Not checked: the arrays inside the result's {listed(left_out.results)}."))
    if left_out.outputs:
        outputs = listed([f"output {i}" for i in left_out.outputs])
        found.append(Observation.remark(f"Declared to have no gradient, and so not checked: {outputs}."))
    if is_half(constants):
        message = f"Its rules have constants in {constants.name}, so an error below {constants.eps:.1%} did not count."
        found.append(Observation.remark(message))
    if left_out.out_of_reach:
        message = (
            f"The gradients of {listed(left_out.out_of_reach)} were not checked: the function holds them where they "
            "cannot be moved, as inside compiled code. Pass them, or their module, as an argument."
        )
        found.append(_note(Kind.MISSING, message))
    for sentence in left_out.conventions:
        found.append(_note(Kind.CONVENTION, f"{sentence}, on purpose. It was checked without that option."))
    return found


def settle(due: Due, orders: Sequence[Item], checked: Sequence[Checked]) -> None:
    """Forward mode will do for a function that has no other, such as a loop."""
    for order, item in enumerate(orders, 1):
        own = [found for found in checked if found.order == order and found.mode is not Quantity.VALUE]
        ran = [found for found in own if found.seen.verdict is not Verdict.UNSUPPORTED]
        if swamped := [found for found in ran if found.seen.kind is Kind.SWAMPED]:
            due.not_judged(item, swamped[0].seen.message)
        elif ran:
            due.judged(item)
        elif own:
            due.not_judged(item, own[0].seen.message)
