"""The laws that need to take a function apart into its hand-written rules, and all laws on a user's own arguments."""

import math
from collections.abc import Collection, Iterator, Sequence

from checks.core.errors import Unsupported, first_line, loses_the_device
from checks.core.formats import Format
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences import rules
from checks.differences.runs import case_for
from checks.frameworks.model import Model, Rule
from checks.frameworks.registry import transforms_of
from checks.laws.check import Laws
from checks.laws.findings import Found, broken, not_checked
from checks.laws.own_trial import trial_of
from checks.laws.trial import Trial

_MOST_RULES = 16  # each is tried by itself, which costs as much as a small function
_MOST_ELEMENTS_IN_A_RULE = 2**24  # the laws keep about twenty copies of them
_OF_ONE_RULE = (Law.LINEARITY, Law.WANTED, Law.BATCHING, Law.STAGING)


def untransposable(model: Model) -> Found | None:
    """For a function whose gradient raises. Is a rule why, which has forward mode but cannot be run backwards?"""
    for rule in rules.one_of_each_form(model)[:_MOST_RULES] if model.transposes else ():
        error = rules.error_in(rule, rule.function, Quantity.GRAD)
        if error is None or rules.error_in(rule, rule.function, Quantity.JVP):
            continue
        if isinstance(error, Unsupported) and (not rule.plain or rules.error_in(rule, rule.plain, Quantity.GRAD)):
            continue  # it has no reverse mode without its rule either
        message = (
            f"The rule of {rule} cannot be transposed, so there is no gradient: as JAX reads it, it is not "
            "linear in its tangent. A tangent may be scaled, added and rearranged, but not tested, and not be given "
            "to a callback or a `while_loop`."
        )
        seen = Observation(Verdict.FAIL, Kind.MISSING, evidence=(f"JAX raised {first_line(error)}",))
        return Found(Law.LINEARITY, Quantity.GRAD, broken(Law.LINEARITY, message, seen))
    return None


def _on(trial: Trial, laws: Sequence[Law]) -> list[Found]:
    tried = Laws(trial, laws)
    return [found for law in laws for found in tried.results(law)]


def _is_quick(model: Model, seed: int) -> bool:
    """A rule that holds a whole solver has been tried as much as can be afforded, with the function around it."""
    transforms, arrays = transforms_of(model), model.given_arrays()
    return not (transforms and transforms.is_slow_to_compile(case_for(arrays, model.outputs(arrays), seed)))


def _of_each_rule(
    model: Model, laws: Collection[Law], declared: Format | None, seed: int
) -> Iterator[tuple[Rule, Found]]:
    """The faults that its hand-written rules have by themselves, on the arguments that they get."""
    own_laws = [law for law in _OF_ONE_RULE if law in laws]
    for rule in rules.one_of_each_form(model)[:_MOST_RULES] if own_laws else ():
        if sum(math.prod(rule.args[i].shape) for i in rule.wanted) > _MOST_ELEMENTS_IN_A_RULE:
            continue
        try:
            with rules.as_a_model(rule, rule.function) as own:
                found = _on(trial_of(own, declared, seed), own_laws) if _is_quick(own, seed) else []
        except Exception as error:  # a rule that cannot run by itself is not accused
            if loses_the_device(error):
                raise
            continue
        faults = [one for one in found if one.seen.verdict.is_fault]
        # A library's inner rule may rely on its callers to prepare a batch or a loop for it, and raise without that.
        yield from ((rule, one) for one in faults if one.seen.kind is not Kind.RAISED or one.law is Law.WANTED)


def _with_the_line(found: Found, line: str) -> Found:
    return found._replace(seen=found.seen.but(evidence=(*found.seen.evidence, line)))


def narrowed(found: Found, model: Model, declared: Format | None, seed: int) -> Found:
    """If a fault concerns several rules, the first that has it by itself is named."""
    for rule, _ in _of_each_rule(model, [found.law], declared, seed) if found.has_several_suspects else ():
        return _with_the_line(found, f"Located in {rule.name}, which breaks the law when it is called by itself too.")
    return found


def results(model: Model, laws: Sequence[Law], is_large: bool, declared: Format | None, seed: int) -> list[Found]:
    """A function with many arrays or a long program is not tried in every way. So its rules are, by themselves."""
    has_had_every_way = False
    if is_large:
        reason = Unsupported("its arrays are too large")
        found = [Found(laws[0], Quantity.VALUE, not_checked("the laws of the function as a whole", reason))]
    else:
        trial = trial_of(model, declared, seed)
        found = [narrowed(one, model, declared, seed) for one in _on(trial, laws)]
        has_had_every_way = not trial.hand_written or trial.tries_every_way
    if not has_had_every_way:
        unbroken = set(laws) - {one.law for one in found if one.seen.verdict.is_fault}
        faults: dict[Law, Found] = {}
        for rule, one in _of_each_rule(model, unbroken, declared, seed):
            faults.setdefault(one.law, _with_the_line(one, f"This is {rule.name}, called by itself."))
        found = [*(one for one in found if one.law not in faults), *faults.values()]
    return found
