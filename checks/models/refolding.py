"""Layers whose work has moved to a neighbour, as when a batch norm is folded into a convolution.

They differ from their namesakes, though their caller is right. Then they are judged only as part of it.
"""

from collections.abc import Sequence

from checks.frameworks.layers import Visit
from checks.models.alignment import Alignment
from checks.models.forcing import Finding, faults_in

_GROSS = 0.1  # a relative error that no rounding gives
_EMPTY = "Identity"  # the class that is left where a layer was folded away


def _is_empty_on_one_side(visit: Visit, alignment: Alignment) -> bool:
    return visit.key in alignment.visits and [visit.kind, alignment.partner_of(visit).kind].count(_EMPTY) == 1


def _is_rebuilt(caller: Visit, alignment: Alignment) -> bool:
    """Whether it calls other layers than its partner does."""
    for visit in caller.children:
        if (
            visit.key not in alignment.visits
            or visit.key in alignment.guessed
            or _is_empty_on_one_side(visit, alignment)
        ):
            return True
    return any(other.key not in alignment.visits.values() for other in alignment.partner_of(caller).children)


def _has_a_norm_after_it(visit: Visit) -> bool:
    siblings = visit.parent.children if visit.parent else [visit]
    return any("BatchNorm" in one.kind for one in siblings[siblings.index(visit) + 1 :][:1])


def with_a_folded_norm(findings: Sequence[Finding], alignment: Alignment) -> list[Visit]:
    """The layers that a batch norm follows on one side only, if they or their callers differ, however little."""
    faulty, found = {finding.visit for finding in faults_in(findings)}, []
    for key in alignment.visits:
        visit = alignment.candidate.visits.by_key[key]
        is_folded = _has_a_norm_after_it(visit) != _has_a_norm_after_it(alignment.partner_of(visit))
        if is_folded and faulty & {visit, alignment.aligned_around(visit.parent)}:
            found.append(visit)
    return found


def suspected(findings: Sequence[Finding], alignment: Alignment, rescaled: Sequence[Visit]) -> list[Visit]:
    """Empty if any gross fault stands alone among layers that are as they were: that one is a bug.

    `rescaled` are those `with_a_folded_norm`.
    """
    gross = [one for one in faults_in(findings) if not one.crossing.passes and one.measured.error > _GROSS]
    visits = [alignment.candidate.visits.by_key[one.crossing.port.visit] for one in gross]
    visits = list(dict.fromkeys([*visits, *rescaled]))
    callers = [alignment.aligned_around(visit.parent) for visit in visits]
    if not all(visit.parent for visit in visits):
        return []
    if not all(callers.count(caller) > 1 or _is_rebuilt(caller, alignment) for caller in callers):
        return []
    empty = [visit for caller in callers for visit in caller.children if _is_empty_on_one_side(visit, alignment)]
    return list(dict.fromkeys([*visits, *empty]))
