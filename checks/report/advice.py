"""The contract under which a kernel's findings would not have come up, as lines that can be pasted into its call."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from checks.core.case import EXAMPLE, PLAIN, SIZE_FAMILIES, families_of
from checks.core.result import OVERRUN, REFUSED, Result
from checks.core.words import Kind, Verdict

TO_PASTE = "To paste"
_OF_ANY_SIZE = (Kind.OVERWRITTEN, Kind.DTYPE)
# In the likely causes that blame a kernel's precision. That error grows with a sum's length, so it shows only at size.
_OF_PRECISION = ("precision=", "accumulator")
Sizes = Mapping[str, int]
Rule = tuple[str, str, Callable[[Sizes], bool]]  # a dimension, what it may be, and whether some sizes keep to that


def lines(results: Sequence[Result]) -> list[str]:
    """Only for the run of one kernel."""
    if len({(r.op, r.subject) for r in results}) != 1:
        return []
    results = [r for r in results if not r.known]
    return [*_about_writes(results), *_about_sizes(results)]


def _about_writes(results: Sequence[Result]) -> Iterator[str]:
    written = [r.symptom for r in results if r.kind == Kind.OVERWRITTEN and r._is_fault and r.symptom != OVERRUN]
    names = [name.removeprefix("the ") for name in dict.fromkeys(written) if " " not in name.removeprefix("the ")]
    if names:
        yield f"{TO_PASTE}, if the kernel is meant to work in place: writes={json.dumps(names)}"


def _is_bad(result: Result) -> bool:
    return result.symptom == REFUSED or (result._is_fault and result.kind not in _OF_ANY_SIZE)


def _about_sizes(results: Sequence[Result]) -> Iterator[str]:
    """A shape is good if any case of it passed wholly, since the others then failed for their values.

    A refusal needs no contract, unless it is of the usual shape, at which the values are varied. A size that the
    user has listed is claimed, so a fault there gets no advice. Nor does one of precision, which smaller sizes would
    only hide.
    """
    if any(r._is_fault and word in r.cause for r in results for word in _OF_PRECISION):
        return
    spoilt = {r.case for r in results if _is_bad(r)}
    if EXAMPLE in spoilt or any("listed" in families_of(name) for name in spoilt):
        return
    bad = [r for r in results if r.sizes and _is_bad(r) and (r.case == PLAIN or families_of(r.case) & SIZE_FAMILIES)]
    if not any(r.case == PLAIN for r in bad):
        bad = [r for r in bad if r._is_fault]
    good = [r.sizes for r in results if r.sizes and r.verdict in (Verdict.PASS, Verdict.NOTE) and r.case not in spoilt]
    if any(r.case == PLAIN and r._is_fault and r.sizes in good for r in bad):
        return  # no choice of sizes mends that
    left = [r.sizes for r in bad if r.sizes not in good and all(r.sizes.keys() == own.keys() for own in good)]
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
        if len(passed) > 2:
            yield name, repr(span), lambda sizes, name=name, span=span: sizes[name] in span  # type: ignore[misc]
    for first, second in itertools.combinations(good[0], 2):
        if all(sizes[first] == sizes[second] for sizes in good) and len({sizes[first] for sizes in good}) > 1:
            yield second, json.dumps(first), lambda sizes, a=first, b=second: sizes[a] == sizes[b]  # type: ignore[misc]
    for name in names:
        passed = sorted({sizes[name] for sizes in good})
        if len(passed) <= 2 or all(n.bit_count() <= 1 for n in passed):
            yield name, repr(tuple(passed)), lambda sizes, name=name, own=passed: sizes[name] in own  # type: ignore[misc]
