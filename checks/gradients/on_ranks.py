"""`assert_gradients` of a function with collectives, and the hand-written rule that is to blame if it fails."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from checks.core.case import GIVEN
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import Format
from checks.core.result import Observation, Result, Topic
from checks.core.words import Law, Quantity, Verdict
from checks.differences import rules
from checks.differences.on_ranks import EVERY_CONVENTION, Convention, Joint, check_rule, opened
from checks.differences.orders import Checked, Maps
from checks.differences.runs import topic_of
from checks.frameworks.model import LeftOut, Model, Rule
from checks.frameworks.registry import part_of
from checks.frameworks.subjects import model_of, run_of, subjects_of
from checks.frameworks.watching import Plan
from checks.gradients import described, scope
from checks.judge.due import Due, Item
from checks.program.origin import Origin, origin_in

_MOST_RULES = 64  # each is checked by itself, which costs as much as a small function
_NO_LAWS = "Not checked on several ranks: the laws."
_NO_ENGINES = "Not checked: what DDP and FSDP do with the gradients. `compare` judges that."
_WRONG = "Its rule is wrong by itself"
_DOUBLED = (
    "A reduction is doubled: the ranks get one and the same gradient for its result, and its backward adds them up"
)
_MISSING = "A reduction is missing: the ranks get different gradients for its result, and its backward keeps them apart"


class Options(NamedTuple):
    domains: Mapping[int, Domain] = {}
    skip: str | Iterable[str] = ()
    declared: Format | None = None
    seed: int = 0
    asks_for_more: bool = False  # than the first derivative at the given arguments
    is_thorough: bool = True  # if not, a glance decides where it can


class Guilty(NamedTuple):
    rule: Rule
    why: str

    @property
    def origin(self) -> Origin:
        rule = self.rule
        message = f"{self.why}: backward at {rule.written[0]}:{rule.written[1]}."
        return origin_in(rule.name, rule.frames, True, message, rule.written, rule.module)


def _faults(ranks: Any, rule: Rule, conventions: Sequence[Convention]) -> list[Checked]:
    with contextlib.suppress(Exception):  # a rule that cannot run by itself is not accused
        return [one for one in check_rule(ranks, rule, conventions, is_thorough=False) if one.seen.verdict.is_fault]
    return []


def _are_copies(joint: Joint, each: Sequence[Any]) -> bool:
    """Whether the ranks that work together all have the same."""
    return all(own == each[first] for own, first in zip(each, joint.firsts, strict=True))


def _does_nothing(ranks: Any, call: Any) -> bool:
    """Whether it hands on both its argument and its gradient, as Megatron's f does without its all-reduce."""
    if not all(ranks.exchange(call.gradients == call.cotangents)):
        return False
    with opened(ranks, lambda: rules.as_a_model(call.rule, call.rule.function)) as own:
        return Joint(ranks, own).hands_on_copies()


def _suspects(ranks: Any, joint: Joint) -> Iterator[Guilty]:
    """The surest come first. A rule that is right in some convention must be so in that in which it is used."""
    calls = joint.rule_calls()[:_MOST_RULES]
    if len({tuple(names) for names in ranks.exchange([call.rule.name for call in calls])}) > 1:
        return
    for call in calls:
        if _faults(ranks, call.rule, EVERY_CONVENTION):
            yield Guilty(call.rule, _WRONG)
    for call in reversed(calls):
        counts_once = _are_copies(joint, ranks.exchange(call.cotangents))
        conventions = [one for one in EVERY_CONVENTION if one.joins_results == counts_once]
        if _faults(ranks, call.rule, conventions):
            yield Guilty(call.rule, _DOUBLED if counts_once else _MISSING)
        elif not counts_once and _does_nothing(ranks, call):
            yield Guilty(call.rule, _MISSING)


def _check(options: Options, skipped: Sequence[str], left_out: LeftOut, model: Model) -> list[Checked]:
    maps = Maps(model, bool(left_out.conventions), declared=options.declared)
    found, items = list(maps.check(maps.given, 1, options.seed)), [Item(Quantity.GRAD, "its derivative of order 1")]
    scope.settle(due := Due(items), items, found)
    for i, (mode, order, seen) in enumerate(found):
        if seen.elements and not seen.verdict.is_fault:
            found[i] = Checked(mode, order, seen.but(gradients=tuple(model.call.names)))
    said = [*(seen for _, seen in due.left()), *scope.observations(skipped, left_out, maps, list(Law))]
    return [*found, *(Checked(Quantity.GRAD, 1, seen) for seen in said)]


class Judged(NamedTuple):
    model: Model
    found: Sequence[Checked]
    guilty: Guilty | None


def judged(ranks: Any, fn: Any, args: Sequence[Any], kwargs: Any, options: Options) -> Judged:
    """Every rank must ask, without its engines, and gets the same."""
    (subject,) = ranks.each(lambda: subjects_of({"The first argument": fn}, args, kwargs))
    run_of(subject, Plan(1, seeds=lambda run: {}), ranks)  # making the model would hide an exception on one rank
    with opened(ranks, lambda: model_of(fn, args, kwargs, closed_over=True)) as whole:
        ranks.each(whole.require_arrays)
        left_out = part_of("torch", "joint_model").with_gates(ranks, whole.left_out)
        not_checked = [*left_out.fixed, *left_out.out_of_reach]
        skipped = ranks.each(lambda: scope.skipped(options.skip, whole.call.names, not_checked, []))
        joint = Joint(ranks, ranks.each(lambda: described.inside(whole, options.domains).without(set(skipped))))
        check = functools.partial(_check, options, skipped, left_out)
        found, guilty = joint.checked(check, is_thorough=options.is_thorough), None
        if any(one.seen.verdict.is_fault for one in found):
            with contextlib.suppress(RuntimeError):  # it cannot be taken apart
                guilty = next(_suspects(ranks, joint), None)
    return Judged(whole, found, guilty)


def _joint_results(ranks: Any, fn: Any, args: Sequence[Any], kwargs: Any, options: Options) -> list[Result]:
    if any(ranks.exchange(options.asks_for_more)):
        raise UsageError("With collectives, only the first derivative is checked. Leave out `order` and `edges`.")
    model, found, guilty = judged(ranks, fn, args, kwargs, options)
    topic, results = topic_of(model), []
    for mode, _, seen in [*found, Checked(Quantity.GRAD, 1, Observation.remark(_NO_LAWS))]:
        if guilty and seen.verdict.is_fault:
            seen = seen.but(evidence=(*seen.evidence, *f"Located in {guilty.origin}".splitlines()))
        results.append(topic.result(GIVEN, mode, model.device, seen))
    return ranks.exchange(results)[0]


def results_of(
    ranks: Any, fn: Any, args: Sequence[Any], kwargs: Any, options: Options, alone: Callable[[], list[Result]]
) -> list[Result]:
    """If only DDP or FSDP connects the ranks, each checks its own model `alone`."""
    torch = part_of("torch", "joint_model")
    with torch.without_engines(ranks, fn, args, kwargs) as has_engines:
        if has_engines and not any(ranks.exchange(ranks.each(lambda: torch.needs_ranks(fn, args, kwargs)))):
            results = merged(ranks, ranks.each(alone))
        else:
            results = _joint_results(ranks, fn, args, kwargs, options)
    first = results[0]
    remark = Topic(first.op, first.subject, first.dtype).result(
        GIVEN, Quantity.GRAD, first.device, Observation.remark(_NO_ENGINES)
    )
    return [*results, remark] if has_engines else results


def merged(ranks: Any, own: Sequence[Result]) -> list[Result]:
    """Those of all ranks. A finding says where it was seen, unless it names a rank already."""
    found = []
    for rank, results in enumerate(ranks.exchange(own)):
        for one in results:
            if one.verdict in (Verdict.FAIL, Verdict.NOTE) and "on rank" not in str(one).lower():
                one = dataclasses.replace(one, evidence=(*one.evidence, f"That is on rank {rank}."))
            found.append(one)
    return found
