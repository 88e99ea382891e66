"""The contract under which a kernel's findings would not have come up, as lines that can be pasted into its call."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from checks.core.case import EDGE_FAMILIES, EXAMPLE, PLAIN, SIZE_FAMILIES, families_of
from checks.core.result import FATAL, OVERRUN, REFUSED, Result
from checks.core.words import Kind, Reach
from checks.report.findings import OF_THE_NUMBERS, blames_precision, fold, trigger_of

TO_PASTE = "To paste"
_LOUD = (Kind.RAISED, Kind.CRASHED, Kind.HUNG, Kind.SHAPE)  # a kernel that fails so gives nobody wrong numbers
_MOST_NAMED = 2  # cases of one family in a line. For more, the family is named.
Sizes = Mapping[str, int]
Rule = tuple[str, str, Callable[[Sizes], bool]]  # a dimension, what it may be, and whether some sizes keep to that


def lines(results: Sequence[Result]) -> list[str]:
    """Only for the run of one kernel."""
    if len({(r.op, r.subject) for r in results}) != 1:
        return []
    results = [r for r in results if not r.known]
    return [*_about_writes(results), *_about_sizes(results), *_about_edges(results)]


def _about_writes(results: Sequence[Result]) -> Iterator[str]:
    """A write that only a rarer case shows has gone astray, and gets no line."""
    usual = [r for r in results if r.case in (EXAMPLE, PLAIN)]
    written = [r.symptom for r in usual if r.kind == Kind.OVERWRITTEN and r._is_fault and r.symptom != OVERRUN]
    names = [name.removeprefix("the ") for name in dict.fromkeys(written) if " " not in name.removeprefix("the ")]
    if names:
        yield f"{TO_PASTE}, if the kernel is meant to work in place: writes={json.dumps(names)}"


def _about_edges(results: Sequence[Result]) -> Iterator[str]:
    """It skips the edge cases that fail for a reason of their own, and whatever was skipped already."""
    faults = [r for r in results if r._is_fault]
    usual = [r for r in faults if r.reach != Reach.EDGE]
    edges = [r for r in faults if r.reach == Reach.EDGE and r.kind != Kind.INTERNAL]
    count = len(fold(usual))
    edges = [r for r in edges if len(fold([*usual, *(own for own in edges if own.case == r.case)])) > count]
    if any(r.kind in OF_THE_NUMBERS and trigger_of(r.case) in ("size", "precision") for r in usual):
        edges = [r for r in edges if _edge_of(r) not in ("huge", "long") or r.kind in _LOUD]  # the rest may be the same
    edges = [r for r in edges if not blames_precision(r)]  # a smaller size would only hide that
    if not edges:
        return
    names: list[str] = list(dict.fromkeys(name for r in faults for name in r.skipped))
    for family in dict.fromkeys(map(_edge_of, edges)):
        own = [r for r in edges if _edge_of(r) == family]
        cases = list(dict.fromkeys(r.case for r in own))
        all_cases = {r.case for r in results if family in families_of(r.case)}
        is_whole = family != "huge" and len(cases) > _MOST_NAMED or all_cases == set(cases)
        is_whole |= any(r.symptom == FATAL for r in own)  # the others of its family never ran
        is_only_edges = family not in ("long", "offset") or any(r.symptom == FATAL for r in own)
        names += [family] if is_whole and is_only_edges else cases
    yield f"{TO_PASTE}, to accept the findings at an edge and go on checking all else: skip={json.dumps(names)}"


def _edge_of(result: Result) -> str:
    """The family that makes its case an edge."""
    families = families_of(result.case)
    return next((name for name in EDGE_FAMILIES if name in families), min(families))


def _about_sizes(results: Sequence[Result]) -> Iterator[str]:
    """For ordinary sizes at which the kernel raises. Wrong numbers get no line, and nor does a size that is listed."""
    at_a_size = [r for r in results if r.sizes and (r.case == PLAIN or families_of(r.case) & SIZE_FAMILIES)]
    # A contract that the rest of the run was given may have other dimensions.
    at_a_size = [r for r in at_a_size if r.sizes.keys() == at_a_size[-1].sizes.keys()]
    faults = [r for r in at_a_size if r._is_fault and r.reach == Reach.ORDINARY]
    bad = [r for r in faults if r.kind in _LOUD]
    if any(r._is_fault and r.kind in _LOUD and families_of(r.case) & {EXAMPLE, "listed"} for r in results):
        return
    spoilt = [r.sizes for r in at_a_size if r.symptom == REFUSED or (r._is_fault and r.kind in _LOUD)]
    good = [r.sizes for r in results if r.sizes and r.elements and r.sizes not in spoilt]
    good = [sizes for sizes in good if bad and sizes.keys() == bad[0].sizes.keys()]
    left = [r.sizes for r in bad]
    rules, chosen = list(_rules(good)) if good else [], {}
    while left and rules:
        name, text, holds = max(rules, key=lambda rule: sum(not rule[2](sizes) for sizes in left))
        if all(map(holds, left)):
            break
        chosen[name] = text
        left = list(filter(holds, left))
        rules = [rule for rule in rules if rule[0] != name]
    if chosen:
        listed = ", ".join(f"{json.dumps(name)}: {text}" for name, text in chosen.items())
        yield f"{TO_PASTE}, if the kernel is meant only for the sizes that passed: sizes={{{listed}}}"


def _rules(good: Sequence[Sizes]) -> Iterator[Rule]:
    """What all the good shapes have in common. Of two rules that exclude as much, the first is the milder."""
    batch, *others = good[0]
    names = [*others, batch]  # a kernel is least likely to restrict its batch
    for name in names:
        passed = sorted({sizes[name] for sizes in good} - {0}) or [0]
        span = range(passed[0], passed[-1] + 1, math.gcd(*passed) or 1)
        if len(passed) > 2 and not _are_powers_of_two(passed):
            yield name, repr(span), lambda sizes, name=name, span=span: sizes[name] in span  # type: ignore[misc]
    for first, second in itertools.combinations(good[0], 2):
        if all(sizes[first] == sizes[second] for sizes in good) and len({sizes[first] for sizes in good}) > 1:
            yield second, json.dumps(first), lambda sizes, a=first, b=second: sizes[a] == sizes[b]  # type: ignore[misc]
    for name in names:
        passed = sorted({sizes[name] for sizes in good})
        if len(passed) <= 2 or _are_powers_of_two(passed):
            yield name, repr(tuple(passed)), lambda sizes, name=name, own=passed: sizes[name] in own  # type: ignore[misc]


def _are_powers_of_two(sizes: Sequence[int]) -> bool:
    return all(n.bit_count() <= 1 for n in sizes)
