"""The one check of an audit that needs the function as a whole, and not step by step."""

from collections.abc import Sequence
from typing import Any

from checks.audits.findings import result_at
from checks.core.errors import UsageError, first_line
from checks.core.result import Observation, Result
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import definition_of
from checks.frameworks.registry import part_of
from checks.frameworks.watching import Watchable
from checks.gradients.on_ranks import Options, judged
from checks.program.origin import origin_in


def misplaced_reductions(ranks: Any, subject: Watchable, fn: Any, args: Sequence[Any], kwargs: Any) -> list[Result]:
    """A rule may be right by itself, and lack a reduction or have one too many for the place where it is used."""
    try:
        with part_of("torch", "joint_model").without_engines(ranks, fn, args, kwargs):
            _, found, guilty = judged(ranks, fn, args, kwargs, Options(is_thorough=False))
    except (RuntimeError, UsageError) as error:
        remark = f"Its rules were checked only one by one. As a whole it raised {first_line(error)}"
        whole = origin_in(subject.name, (), True, "", definition_of(fn))
        return ranks.exchange([result_at(subject, whole, "", Observation.remark(remark), None)])[0]
    if guilty is None:
        return []
    fault = next(one.seen for one in found if one.seen.verdict.is_fault)
    what = f"The gradient of {fault.argument}" if fault.argument else "The gradient of the whole function"
    evidence = f"{what} is wrong. {fault.message}", *fault.evidence
    seen = Observation(Verdict.FAIL, Kind.INACCURATE, guilty.origin.message, evidence=evidence)
    return ranks.exchange([result_at(subject, guilty.origin, "", seen, None)])[0]
