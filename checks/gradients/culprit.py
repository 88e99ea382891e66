"""Where in a function a wrong gradient comes from."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.cases.domains import domains_of
from checks.core.case import GIVEN, Case
from checks.core.errors import UsageError, describe
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences import last_places, rules
from checks.differences.orders import Checked, Maps
from checks.differences.own_dtype import OWN_DTYPE, is_half
from checks.differences.real_map import Arrays
from checks.differences.runs import case_for
from checks.differences.solvers import TOLERANCE
from checks.frameworks.model import Rule
from checks.frameworks.registry import transforms_of
from checks.frameworks.subjects import model_of, subjects_of
from checks.frameworks.transforms import Part, Transforms, Written
from checks.gradients.lost import as_lost_to_rounding
from checks.judge.causes import missing_sum
from checks.laws import blame
from checks.models.locate import watched
from checks.program.origin import is_of_a_framework, origin_in

_MOST_RULES = 64  # each is checked by itself, which costs as much as a small function


def located(found: Checked, maps: Maps, arrays: Arrays, seed: int) -> Observation:
    """What was seen, with the place and the cause of a fault."""
    mode, order, seen = found
    if seen.verdict is not Verdict.FAIL or seen.symptom in (Law.LINEARITY, TOLERANCE):
        return seen
    own = maps.native.case(arrays).arrays
    if mode is Quantity.VALUE:
        suspects = blame.suspects(_hand_written(maps, own, seed), Law.MODES, Quantity.VALUE)
        return seen.but(evidence=(*seen.evidence, *blame.sentences(suspects, None)))
    if seen.at:  # the judge's findings have their place
        return seen
    if (seen.kind, mode, order) == (Kind.NAN, Quantity.GRAD, 1):
        return seen.but(evidence=(*seen.evidence, *_origin_of_nan(maps, arrays)))
    if maps.model.mesh_sizes(own):
        operands = case_for(own, maps.model.outputs(own), seed).operands(Quantity.GRAD)
        if cause := missing_sum(maps.model.unsummed_axes(Quantity.GRAD, operands)):
            return seen.but(cause=cause)
    if cause := _a_structure(maps, arrays, seen.argument, order, seed):
        return seen.but(cause=cause)
    if seen.symptom == OWN_DTYPE and (lost := as_lost_to_rounding(seen, maps, arrays, seed)):
        return lost
    lines, cause = guilty_rule(maps, arrays, order, seed)
    return seen.but(evidence=(*seen.evidence, *lines), cause=seen.cause or cause)


def _transforms(maps: Maps) -> Transforms:
    transforms = transforms_of(maps.model)
    assert transforms
    return transforms


def _hand_written(maps: Maps, arrays: Arrays, seed: int) -> list[Written]:
    return _transforms(maps).hand_written(case_for(arrays, maps.model.outputs(arrays), seed))


def _origin_of_nan(maps: Maps, arrays: Arrays) -> tuple[str, ...]:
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


def _a_structure(maps: Maps, arrays: Arrays, name: str, order: int, seed: int) -> str:
    """The cause, if the user's own array has a structure, and the gradient is right for moves that keep it."""
    model = maps.model
    if arrays is not maps.given or name not in model.call.names or maps.is_large:
        return ""
    leaf, x = next(pair for pair in zip(model.call.arrays, model.given_arrays(), strict=True) if pair[0].name == name)
    for domain in (own for own in domains_of(x) if own.structure and not leaf.domain.structure):
        kept = Maps(model.with_domains({id(leaf.value): domain}), declared=maps.declared)
        if not any(one.seen.verdict.is_fault for one in kept.check(kept.given, order, seed)):
            return (
                f"the gradient is right only for moves that keep the structure of {name}. If the function never gets "
                f"another, pass checks.arg({name}, {domain.keywords()})."
            )
    return ""


def _faults_of(rule: Rule, order: int, seed: int) -> list[Checked]:
    with contextlib.suppress(Exception):  # a rule that cannot run by itself is not accused
        return [found for found in rules.check(rule, order, seed) if found.seen.verdict is Verdict.FAIL]
    return []


def _without_constants(rule: Rule, seed: int) -> Rule:
    """An argument that it gives no gradient at all is taken as one."""
    with contextlib.suppress(Exception), model_of(lambda *inputs: rule.function(*inputs), rule.args) as model:
        own = model.given_arrays()
        found = model.run(case_for(own, model.outputs(own), seed), Quantity.GRAD).derivatives
        moved = {name for name, g in zip(model.call.names, found, strict=True) if np.any(g)}
        return dataclasses.replace(rule, wanted=[i for i in rule.wanted if f"args[{i}]" in moved])
    return rule


def _guilty_part(rule: Rule, fault: Checked, written: Sequence[Written], seed: int) -> Written | None:
    """A primitive's gradient is its forward mode, transposed. If that mode is right, the transpose is to blame."""
    parts = {one.part: one for one in written if one.name == rule.name}
    if fault.mode is Quantity.VALUE:
        return parts.get(Part.FORWARD) or parts.get(Part.FORWARD_MODE)
    if fault.mode is Quantity.GRAD and Part.TRANSPOSE in parts and rules.has_a_right_forward_mode(rule, seed):
        return parts[Part.TRANSPOSE]
    return parts.get(Part.FORWARD_MODE) if fault.mode is Quantity.JVP or Part.BACKWARD not in parts else None


def _located_in(rule: Rule, part: Written | None, maps: Maps) -> tuple[str, ...]:
    what, place = (part.part, part.place) if part else ("backward", rule.written)
    where = f": {what} at {place[0]}:{place[1]}" if place[0] else ""
    is_backward = not part or part.part is not Part.FORWARD
    message, otherwise = f"Its rule is wrong by itself{where}.", place if place[0] else maps.model.definition
    return tuple(f"Located in {origin_in(rule.name, rule.frames, is_backward, message, otherwise)}".splitlines())


def guilty_rule(maps: Maps, arrays: Arrays, order: int, seed: int) -> tuple[tuple[str, ...], str]:
    """Lines of evidence, and a cause. Each hand-written derivative is checked alone, on the arguments that it got."""
    own = maps.native.case(arrays).arrays
    try:
        found = maps.model.rules(own)
    except Exception as error:
        return (f"It could not be located: {describe(error)}",), ""
    for rule in found[:_MOST_RULES]:
        if faults := _faults_of(rule, order, seed):
            part = _guilty_part(rule, faults[0], _hand_written(maps, own, seed), seed)
            return _located_in(rule, part, maps), faults[0].seen.cause
    opening = "No custom rule is wrong by itself." if found else "It has no hand-written rule."
    if cuts := _transforms(maps).cuts(Case(GIVEN, own)):
        name, (file, line) = cuts[0]
        return (opening, f"It has a {name} at {file}:{line}. If that is meant, leave the array out with `skip=`."), ""
    others = "a long sum in the half type" if is_half(maps.native.format) else "kinks that should cancel"
    return (f"{opening} Look for {others}, or for a built-in op whose derivative is not its slope.",), ""


def wrong_in_a_half_type(maps: Maps, seed: int) -> Observation | None:
    """There, a whole function's rounding hides an error of some percent that a rule by itself still shows."""
    for rule in rules.one_of_each_form(maps.model)[:_MOST_RULES]:
        for _, _, seen in _faults_of(_without_constants(rule, seed), 1, seed):
            if seen.kind is Kind.INACCURATE:
                message = "In the arguments' own dtype, a hand-written derivative is not that of its values."
                evidence = _located_in(rule, None, maps)
                return Observation(Verdict.FAIL, seen.kind, message, evidence=evidence, cause=seen.cause)
    return None


def short_of_digits(maps: Maps, seed: int) -> Observation | None:
    """In float64, a hand-written rule may be right to the digits that differences show, and still lack many."""
    found: Sequence[Rule] = []
    with contextlib.suppress(Exception):  # a function that cannot be taken apart has passed as a whole
        found = [] if maps.is_large else rules.one_of_each_form(maps.model)
    for rule in found[:_MOST_RULES]:
        if not is_of_a_framework(rule.written) and (seen := last_places.check(rule, seed)):
            return seen.but(evidence=(*seen.evidence, *_located_in(rule, None, maps)))
    return None
