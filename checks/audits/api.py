"""`audit`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.audits import on_ranks, ops, ranges, rules
from checks.audits.findings import Inputs, dtype_of, result_at
from checks.core.errors import UsageError, describe, is_out_of_memory, needing_room
from checks.core.formats import Format, parse_precision
from checks.core.result import Observation, Result
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import definition_of
from checks.frameworks.subjects import meeting_for, of_all, on_each, run_of, subjects_of
from checks.frameworks.watching import Plan, Tagged, Watchable
from checks.gradients.on_ranks import merged
from checks.judge.causes import missing_sum
from checks.models.births import Birth, Lineage
from checks.program.origin import Origin, origin_in, origin_of
from checks.program.step import Frame, Step
from checks.report.report import Report

_MOST_BIRTHS = 8  # of a NaN or infinity, whose inputs are kept in case it reaches the output
_SHARDS_DIFFER = "A result or gradient of a shard_map depends on which shard it is read from."
_COMPILED = "Its compiled code was run as plain ops. `compare` judges it as it is compiled."


class _Auditor(Lineage):
    def __init__(self, subject: Watchable, definition: Frame, declared: Format | None, rank: int | None) -> None:
        super().__init__(subject.numbers, definition, rank)
        self._subject, self._precision = subject, declared
        self._swallowed: set[Birth] = set()
        self.found: list[Result] = []
        self.inputs_at_birth: dict[Birth, Inputs | None] = {}

    def step(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Any]:
        arrays, seen = [x.array for x in inputs], []
        for measured in ops.measure(self._subject, step, arrays, outputs, self._precision):
            kept = arrays
            if measured.seen.verdict.is_fault:
                kept = list(ops.shrunk(self._subject, step, arrays, measured, self._precision))
            if measured.seen.kind is not Kind.SWAMPED:
                seen.append((ops.observation(measured), kept))
        notes = [ranges.near_overflow(self._numbers, step, arrays, y) for y in outputs]
        for birth in set(ranges.swallowed(self._numbers, self, inputs, outputs)) - self._swallowed:
            self._swallowed.add(birth)
            notes.append(_swallowed(birth.origin))
        seen += [(note, arrays) for note in notes if note]
        origin = origin_of(step, "", self._definition)
        for one, kept in seen:
            is_a_finding = one.verdict in (Verdict.FAIL, Verdict.NOTE)
            given = Inputs.of(self._subject, _call_text(step, len(kept)), kept) if is_a_finding else None
            self.found.append(result_at(self._subject, origin, dtype_of([*arrays, *outputs]), one, given))
        before, tags = len(self.births), super().step(step, inputs, outputs)
        for birth in self.births[before:]:
            if not birth.is_meant and len(self.inputs_at_birth) < _MOST_BIRTHS:
                self.inputs_at_birth[birth] = Inputs.of(self._subject, _call_text(step, len(arrays)), arrays)
        return tags

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        super().results(results, others)
        return True


def _call_text(step: Step, count: int) -> str:
    return step.op.call_text(count) if step.op else f"{step.name}({', '.join(f'input{i}' for i in range(count))})"


def _swallowed(birth: Origin) -> Observation:
    where = f" in {birth.module}" if birth.module else ""
    message = f"It swallows an infinity that {birth.primitive}{where} made, at {birth.file}:{birth.line}."
    return Observation(Verdict.NOTE, Kind.SWALLOWED, message, symptom=birth.primitive)


def audit(
    fn: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, precision: str | None = None
) -> Report:
    """Run `fn(*args, **kwargs)` forward and backward once, and judge each step on the inputs that it got.

    Every op of the library is held to float64, and every hand-written backward to its own forward. Values near their
    dtype's overflow and swallowed infinities are notes. A finding has `.module`, and `.save(path)` for its inputs.
    `precision` declares reduced precision that is meant for products, such as "tf32". If `fn` uses collectives, every
    rank makes this call, and gets the findings of all.
    """
    meeting = meeting_for("audit", fn, args, kwargs)
    ranks = meeting and meeting.at_once()
    (subject,) = on_each(ranks, lambda: subjects_of({"The first argument": fn}, args, kwargs))
    declared = on_each(ranks, lambda: parse_precision(precision))
    with contextlib.closing(subject), needing_room("The audit"), np.errstate(all="ignore"):
        found, has_rules = _audited(subject, definition_of(fn), declared, ranks)
        if not ranks:
            return Report(found)
        found = merged(ranks, found)
        if any(of_all(ranks, has_rules)) and not Report(found).failures:
            found += on_ranks.misplaced_reductions(ranks, subject, fn, args, kwargs)
    return Report(found)


def _audited(subject: Watchable, definition: Frame, declared: Format | None, ranks: Any) -> tuple[list[Result], bool]:
    """What is found in this process, and whether it has met a hand-written rule."""
    auditor = _Auditor(subject, definition, declared, ranks and ranks.rank)
    try:
        run = run_of(subject, Plan(1, observer=auditor, finds_rules=True, compares_shards=True), ranks)
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        return [*auditor.found, _raised(subject, auditor, error, definition, backward=False)], False
    has_rules = bool(run.rules)
    found = [*auditor.found, *rules.results_of(subject, run, definition, ranks)]
    if run.failure:
        found.append(_raised(subject, auditor, run.failure, definition, backward=True))
    if (birth := auditor.arrived) and auditor.origin and not birth.is_meant:
        seen = Observation(Verdict.FAIL, Kind.INFINITY if birth.is_infinite else Kind.NAN, auditor.origin.message)
        found.append(result_at(subject, auditor.origin, "", seen, auditor.inputs_at_birth.get(birth)))
    remarks = list(run.remarks)
    if subject.can_compile_parts and run.visits.outermost_compiled():
        remarks.append(_COMPILED)
    if not run.passes and not run.failure:
        remarks.append("Nothing in it needs a gradient, so there was no backward pass.")
    whole = origin_in(subject.name, (), False, "", definition)
    if run.unsummed_axes:
        seen = Observation(Verdict.FAIL, Kind.INACCURATE, _SHARDS_DIFFER, cause=missing_sum(run.unsummed_axes))
        found.append(result_at(subject, whole, "", seen, None))
    return [*found, *(result_at(subject, whole, "", Observation.remark(text), None) for text in remarks)], has_rules


def _raised(subject: Watchable, auditor: _Auditor, error: Exception, definition: Frame, backward: bool) -> Result:
    origin = auditor.before_an_exception(type(error).__name__)
    seen = Observation(Verdict.ERROR, Kind.RAISED, describe(error), evidence=(origin.message,) if origin else ())
    return result_at(subject, origin or origin_in(subject.name, (), backward, "", definition), "", seen, None)
