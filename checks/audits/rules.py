"""The hand-written derivatives of an audit. Each is due, and is checked as `assert_gradients` checks a function."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from checks.audits.findings import Inputs, dtype_of, result_at
from checks.core.errors import first_line, is_out_of_memory
from checks.core.result import Observation, Result
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import rules
from checks.differences.on_ranks import check_alone, check_rule
from checks.differences.orders import Checked
from checks.frameworks.model import Rule
from checks.frameworks.subjects import of_all
from checks.frameworks.watching import Run, Watchable
from checks.judge.due import Due, Item
from checks.program.origin import origin_in
from checks.program.step import Frame

# Elements. Differences take some forty calls, so later calls of a rule, in the same shapes, stop being checked here.
_MOST_FOR_ONE_FORM = 2**24


def _item(name: str, written: Frame) -> Item:
    return Item(
        Quantity.GRAD, f"the hand-written derivative of {name}" + (" at {}:{}".format(*written) if written[0] else "")
    )


def _checked(rule: Rule, due: Due, check: Callable[[Rule], list[Checked]]) -> list[Observation]:
    """Its faults, or else one pass."""
    item = _item(rule.name, rule.written)
    try:
        found = check(rule)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        due.not_judged(item, f"it does not run by itself. {first_line(error)}")
        return []
    faults = [one.seen for one in found if one.seen.verdict.is_fault]
    reverse = [one.seen for one in found if one.mode is Quantity.GRAD][-1]
    if not faults and (reverse.verdict is Verdict.UNSUPPORTED or reverse.kind is Kind.SWAMPED):
        due.not_judged(item, reverse.message)
        return []
    due.judged(item)
    where = "Its backward is at {}:{}.".format(*rule.written)
    names = {f"args[{position}]": f"input{i}" for i, position in enumerate(rule.wanted)}  # as they are saved
    faults = [
        seen.but(
            message=f"Its backward is not the derivative of its forward. {seen.message}",
            evidence=(*seen.evidence, where),
            argument=names.get(seen.argument, seen.argument),
            at=(),
        )
        for seen in faults
    ]
    return faults or [Observation(Verdict.PASS, elements=reverse.elements)]


def results_of(subject: Watchable, run: Run, definition: Frame, ranks: Any = None) -> Iterator[Result]:
    """Ranks that have met the same rules check each together. Otherwise a rule with a collective is not judged."""
    due = Due([*(_item(rule.name, rule.written) for rule in run.rules), *(_item(*key) for key in run.unseen_rules)])
    for key, reason in run.unseen_rules.items():
        due.not_judged(_item(*key), reason)
    are_in_step = len({tuple(names) for names in of_all(ranks, [rule.name for rule in run.rules])}) == 1
    check: Callable[[Rule], list[Checked]] = rules.check
    if ranks:
        check = functools.partial(check_rule, ranks) if are_in_step else check_alone
    spent: collections.Counter[Hashable] = collections.Counter()
    passed_over: collections.Counter[str] = collections.Counter()
    while run.rules:
        rule = run.rules.pop(0)
        arrays, form = [rule.args[i] for i in rule.wanted], rules.form_of(rule)
        if all(of_all(ranks if are_in_step else None, spent[form] >= _MOST_FOR_ONE_FORM)):
            passed_over[rule.name] += 1
            continue
        spent[form] += sum(math.prod(x.shape) for x in arrays)
        origin = origin_in(rule.name, rule.frames, True, "", definition, rule.module)
        call = f"{rule.name}({', '.join(f'input{i}' for i in range(len(arrays)))})"
        for seen in _checked(rule, due, check):
            inputs = Inputs.of(subject, call, arrays) if seen.verdict.is_fault else None
            yield result_at(subject, origin, dtype_of(arrays), seen, inputs)
    whole = origin_in(subject.name, (), True, "", definition)
    for name, count in passed_over.items():
        remark = f"The derivative of {name} was checked on its first calls, and not on {count} more in the same shapes."
        yield result_at(subject, whole, "", Observation.remark(remark), None)
    yield from (result_at(subject, whole, "", seen, None) for _, seen in due.left())
