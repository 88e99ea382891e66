"""What an audit on several ranks adds to those of the single ranks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from checks.audits.findings import result_at
from checks.core.errors import UsageError, first_line
from checks.core.result import Observation, Result
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import definition_of
from checks.frameworks.watching import Watchable
from checks.gradients.on_ranks import Options, judged
from checks.program.origin import origin_in


def merged(ranks: Any, own: Sequence[Result]) -> list[Result]:
    """Those of all ranks. A finding says where it was seen, unless it names a rank already."""
    found = []
    for rank, results in enumerate(ranks.exchange(own)):
        for one in results:
            if one.verdict in (Verdict.FAIL, Verdict.NOTE) and "on rank" not in str(one).lower():
                one = dataclasses.replace(one, evidence=(*one.evidence, f"That is on rank {rank}."))
            found.append(one)
    return found


def misplaced_reductions(ranks: Any, subject: Watchable, fn: Any, args: Sequence[Any], kwargs: Any) -> list[Result]:
    """A rule may be right by itself, and lack a reduction or have one too many for the place where it is used."""
    try:
        _, found, guilty = judged(ranks, fn, args, kwargs, Options(is_thorough=False))
    except (RuntimeError, UsageError) as error:
        remark = f"Its rules were checked only one by one. As a whole it raised {first_line(error)}"
        whole = origin_in(subject.name, (), True, "", definition_of(fn))
        return ranks.exchange([result_at(subject, whole, "", Observation.remark(remark), None)])[0]
    if guilty is None:
        return []
    fault = next(one.seen for one in found if one.seen.verdict.is_fault)
    evidence = f"The gradient of {fault.argument} is wrong. {fault.message}", *fault.evidence
    seen = Observation(Verdict.FAIL, Kind.INACCURATE, str(guilty), evidence=evidence)
    origin = origin_in(guilty.rule.name, guilty.rule.frames, True, "", guilty.rule.written, guilty.rule.module)
    return ranks.exchange([result_at(subject, origin, "", seen, None)])[0]
