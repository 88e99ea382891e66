"""What a finding says of pieces and ranks: the first call that differs, the rank, and a sum that is missing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from checks.frameworks.layers import WHOLE, Crossing, Side, Visit, is_within
from checks.models.alignment import Alignment
from checks.models.forcing import CandidateRun, Finding, blamed, faults_in
from checks.models.gathering.options import CLOSE, Held
from checks.models.gathering.sighting import Seen, Sighting

_BEYOND_ROUNDING = 3  # times what rounding explains of a whole array. One token or one shard scatters more.
_NEARLY_ALL = 3 / 4  # of a block's layers. A small fault of the block may pass for rounding in the others.
_NO_SUM = "it is one rank's share of a sum, and nothing adds the shares up, as an all-reduce would"


def _ranks(ranks: Sequence[int], count: int) -> str:
    if len(ranks) == count:
        return f"every rank (0 to {count - 1})"
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def _limit(finding: Finding, errors: Sequence[float]) -> float:
    """The relative error from which a token or a rank counts as wrong."""
    return min(_BEYOND_ROUNDING * finding.measured.explained, max(errors) / 2)


def _where(finding: Finding, recording: CandidateRun) -> list[str]:
    """Sentences on the call and the ranks."""
    seen, ranks = recording.seen and recording.seen.sightings.get(finding.crossing), recording.alignment.candidate.ranks
    if not seen:
        return []
    found = []
    if seen.tokens and not finding.crossing.passes and (seen.calls > 1 or ranks == 1):
        limit = _limit(finding, [token.error for token in seen.tokens])
        first = next(token for token in seen.tokens if token.error >= limit)
        call = f"in step {first.call} of the candidate's {seen.calls} (counted from 0)" if seen.calls > 1 else ""
        token = f"at token {list(first.place)} of the reference" if first.place else ""
        if call or token:
            found.append(f"It first differs {', '.join(filter(None, (call, token)))}.")
    if ranks > 1 and seen.held is Held.SHARES:
        found.append(f"Here {_ranks(range(ranks), ranks)} has only a share, and that is what their sum would be.")
    elif ranks > 1 and seen.ranks:
        limit = _limit(finding, list(seen.ranks.values()))
        found.append(
            f"It is wrong on {_ranks([rank for rank in sorted(seen.ranks) if seen.ranks[rank] >= limit], ranks)}."
        )
    return found


def _multiple(seen: Sighting, recording: CandidateRun) -> str:
    if not seen.is_a_multiple or seen.slope <= 0:
        return ""
    ranks, factor = recording.alignment.candidate.ranks, max(seen.slope, 1 / seen.slope)
    count = round(factor)
    if count < 2 or abs(factor - count) > CLOSE * count:
        return ""
    size = f"it is {count} times too {'large' if seen.slope > 1 else 'small'}"
    if ranks % count == 0:
        group = "the world size" if count == ranks else "the size of a group of ranks"
        mistake = "a sum too many, or a sum in place of a mean" if seen.slope > 1 else "a mean in place of a sum"
        return f"{size}, so it is off by {group}, as after {mistake}"
    return f"{size}, which is the number of pieces" if recording.seen and count == recording.seen.pieces else ""


def _cause(finding: Finding, recording: CandidateRun) -> str:
    if recording.seen is None:
        return ""
    seen, alignment = recording.seen.sightings.get(finding.crossing, Sighting()), recording.alignment
    for name, ranks in recording.seen.wrong_shards.items():
        if alignment.owner_of(name).path == finding.visit.path and len(ranks) < alignment.candidate.ranks:
            return f"on {_ranks(ranks, alignment.candidate.ranks)}, {name} holds other numbers than the reference's"
    if seen.is_a_share:
        return _NO_SUM
    if seen.has_another_bias:
        return "every token is off by the same numbers, as when each rank adds a bias before the sum over the ranks"
    return _multiple(seen, recording) or _other_integers(finding.visit, recording.seen, alignment)


def _other_integers(visit: Visit, seen: Seen, alignment: Alignment) -> str:
    """Those of the layer itself, or else the first of all."""
    path = alignment.visits[visit.key][0]
    own = [sentence for key, sentence in seen.other_integers.items() if is_within(key[0], path)]
    return next(iter([*own, *seen.other_integers.values()]), "")


def _taker(crossing: Crossing, alignment: Alignment) -> Visit:
    """The layer whose own code goes on with an array."""
    visit = alignment.candidate.visits.by_key[crossing.port.visit]
    return alignment.aligned_around(visit.parent) if blamed(crossing, alignment) is visit else visit


def _open_share(crossing: Crossing, maker: Visit, seen: Seen, alignment: Alignment) -> Crossing | None:
    """The last share of a sum that a layer had taken when it made this array, unless it had made a whole one since."""
    earlier = list(seen.sightings)[: list(seen.sightings).index(crossing)]
    for other in reversed([one for one in earlier if one.passes == crossing.passes and one.port.visit != WHOLE]):
        is_a_share = seen.sightings[other].held is Held.SHARES
        if is_a_share and _taker(other, alignment).path == maker.path:
            return other
        if not is_a_share and blamed(other, alignment).path == maker.path:
            return None
    return None


def _traced_to_a_missing_sum(finding: Finding, recording: CandidateRun) -> Finding:
    """Where ranks differ because a layer has been given shares of a sum, the fault lies where those were made.

    A layer of the reference's own class knows nothing of ranks, so the sum was due from the first one that is not.
    """
    seen, alignment = recording.seen, recording.alignment
    if seen is None or not seen.sightings.get(finding.crossing, Sighting()).ranks_differ:
        return finding
    shares: list[Crossing] = []
    crossing, maker = finding.crossing, finding.visit
    while share := _open_share(crossing, maker, seen, alignment):
        crossing, maker = share, blamed(share, alignment)
        shares.insert(0, share)
    if not shares:
        return finding
    makers = {share: blamed(share, alignment) for share in shares}
    first = next((one for one in shares if makers[one].kind != alignment.partner_of(makers[one]).kind), shares[0])
    ranks = alignment.candidate.ranks
    shown = finding.visit.path or "the top level"
    message = f"{_ranks(range(ranks), ranks).capitalize()} has other numbers, and so has what {shown} makes of them."
    measured = _with(finding, message=message, evidence=(), cause=_NO_SUM).measured
    return Finding(first, makers[first], dataclasses.replace(measured, numbers=()))


def _is_at_a_parameter(finding: Finding) -> bool:
    """A result is blamed on a layer only if it is the gradient of one of its parameters."""
    is_returned = finding.crossing.is_a_result and finding.visit.key != WHOLE
    return is_returned or finding.crossing.port.side is Side.LEAF


def _of_a_whole_block(finding: Finding, faults: Sequence[Finding], alignment: Alignment) -> Finding:
    """Where the parameters of nearly all layers in a block have wrong gradients, that is the fault of the block."""
    if not _is_at_a_parameter(finding):
        return finding
    wrong = {one.visit.path for one in faults if _is_at_a_parameter(one)}
    owners = {alignment.owner_of(leaf.name).path for leaf in alignment.candidate.leaves if leaf.is_parameter}
    block, caller = finding.visit, finding.visit.parent
    while caller:
        inside = {path for path in owners if is_within(path, caller.path)}
        if len(inside & wrong) < _NEARLY_ALL * len(inside):
            break
        block, caller = caller if len(inside) > 1 else block, caller.parent
    if block is finding.visit:
        return finding
    also = f"Most other layers in {block.path or 'the model'} have wrong gradients of their parameters too."
    return dataclasses.replace(_with(finding, evidence=(*finding.measured.seen.evidence, also)), visit=block)


def _with(finding: Finding, **changes: Any) -> Finding:
    measured = dataclasses.replace(finding.measured, seen=finding.measured.seen.but(**changes))
    return dataclasses.replace(finding, measured=measured)


def _placed(fault: Finding, recording: CandidateRun) -> Finding:
    seen = fault.measured.seen
    return _with(
        fault, evidence=(*_where(fault, recording), *seen.evidence), cause=_cause(fault, recording) or seen.cause
    )


def explained(findings: list[Finding], recording: CandidateRun) -> list[Finding]:
    """Each fault says where among the pieces and ranks it is. Where the first has its cause elsewhere, that leads."""
    found = [_placed(one, recording) if one.verdict.is_fault else one for one in findings]
    if faults := faults_in(found):
        first = _of_a_whole_block(_traced_to_a_missing_sum(faults[0], recording), faults, recording.alignment)
        if first is not faults[0]:
            found.insert(found.index(faults[0]), first)
    return found


def remarks(seen: Seen) -> list[str]:
    found = []
    if seen.padding:
        found.append(f"{seen.padding} tokens of the reference's result are padding, and were not compared.")
    if seen.averaged > 1:
        found.append(f"The ranks return {seen.averaged} parts of the result, and average their gradients over those.")
    return found
