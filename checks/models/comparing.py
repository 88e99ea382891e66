"""The runs that a comparison is made of."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from checks.core.errors import UsageError, describe, first_line, is_out_of_memory
from checks.core.formats import Format
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, Visit, trained_on
from checks.frameworks.watching import Observer, Plan, Run, Subject
from checks.models import blame
from checks.models.alignment import Alignment, align
from checks.models.closeness import closeness
from checks.models.forcing import Finding, Forcing, Recording
from checks.models.origin import Origin
from checks.models.parameters import Weights
from checks.models.segments import Measured, precision_of

_GROSS = 0.1  # a relative error that no rounding gives, but a layer does whose work has moved to its neighbour


class Raised(UsageError):
    """One of the two did."""

    def __init__(self, subject: Subject, role: str, error: Exception) -> None:
        super().__init__(f"The {role} {subject.name} raised {describe(error)}\nBoth must run on these arguments.")
        self.subject, self.error = subject, error


@dataclasses.dataclass
class Outcome:
    findings: list[Finding]
    alignment: Alignment
    compiled: list[Finding] = dataclasses.field(default_factory=list)  # of the code as it is run
    origin: Origin | None = None
    gaps: list[str] = dataclasses.field(default_factory=list)  # what was asked for, and did not run
    remarks: list[str] = dataclasses.field(default_factory=list)
    whole: dict[str, float] = dataclasses.field(default_factory=dict)  # each result's relative difference, end to end


def _faults(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.verdict.is_fault]


@dataclasses.dataclass
class Comparing:
    """`is_mutual` is for one function on two devices, of which neither is the reference, and which is jitted."""

    candidate: Subject
    reference: Subject
    declared: Format | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_mutual: bool = False
    labels: tuple[str, str] = ("here", "in the reference")

    def _run(self, subject: Subject, plan: Plan) -> Run:
        try:
            return subject.run(plan)
        except Exception as error:
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise Raised(subject, "candidate" if subject is self.candidate else "reference", error) from error

    def _outline(self, order: int) -> tuple[Run, dict[Crossing, Any]]:
        """The reference's layers, and its results when it runs by itself."""
        results = {}

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            if crossing.port.visit == WHOLE and not crossing.passes:
                results[crossing] = self.reference.snapshot(x)

        return self._run(self.reference, Plan(order, seeds=lambda run: (), cross=keep)), results

    def _record(self, order: int, outline: Run, compiled: Collection[Key] = ()) -> Recording:
        """The backward pass starts only from what the reference has too, so the two are aligned before it."""
        arrays: dict[Crossing, Any] = {}
        aligned: list[Alignment] = []

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            arrays[crossing] = self.candidate.snapshot(x)

        def seeds(run: Run) -> Collection[Port]:
            if not aligned:
                aligned.append(align(run, outline, self.names, Weights(self.candidate.numbers, self.reference.numbers)))
            return _seeds(aligned[0])

        plan = Plan(order, seeds=seeds, cross=keep, compiled=compiled, compiles=self.is_mutual)
        run = self._run(self.candidate, plan)
        return Recording(arrays, aligned[0], {key: visit.formats() for key, visit in run.visits.by_key.items()}, order)

    def _force(self, recording: Recording) -> tuple[list[Finding], Run]:
        return Forcing(self.reference, recording, self.declared, self.is_mutual).findings()

    def outcome(self, order: int) -> Outcome:
        found, results = self._at_order(order)
        if order and not found.origin and self._differs_without_gradients(found, results):
            plain = self._at_order(0)[0]
            if plain.origin:
                message = f"With gradients switched off: {plain.origin.message}"
                plain.origin = dataclasses.replace(plain.origin, message=message)
                return plain
        return found

    def _at_order(self, order: int) -> tuple[Outcome, dict[Crossing, Any]]:
        """With the candidate's results, as it is run."""
        outline, own_results = self._outline(order)
        recording = self._record(order, outline)
        whole = self._end_to_end(recording, own_results)
        del own_results
        findings, run = self._force(recording)
        found = Outcome([*_misshapen(recording.alignment), *findings], recording.alignment, whole=whole)
        found.remarks += [*outline.remarks, *recording.alignment.candidate.remarks]
        for role, one in (("candidate", recording.alignment.candidate), ("reference", run)):
            if one.failure:
                topic = "Second derivatives" if one.passes else "Gradients"
                found.gaps.append(f"{topic} were not compared. The {role} raised {first_line(one.failure)}")
        recording = self._with_moved_work_dissolved(found, recording)
        if faults := _faults(found.findings):
            found.origin = self._origin(faults[0], recording, order)
        elif compiled := recording.alignment.candidate.visits.outermost_compiled():
            recording.arrays = {key: x for key, x in recording.arrays.items() if key.port.visit == WHOLE}
            recording = self._as_compiled(found, recording, outline, order, compiled)
        return found, {key: x for key, x in recording.arrays.items() if key.port.visit == WHOLE and not key.passes}

    def _end_to_end(self, recording: Recording, own_results: dict[Crossing, Any]) -> dict[str, float]:
        numbers, found = self.reference.numbers, {}
        for crossing, own in own_results.items():
            if port := recording.alignment.ports.get(crossing.port):
                given = numbers.adopt(recording.arrays[Crossing(port)], own)
                is_equal = numbers.are_equal(given, own)
                found[port.name] = 0.0 if is_equal else closeness(numbers, precision_of([]), given, own).error
        return found

    def _differs_without_gradients(self, found: Outcome, results: dict[Crossing, Any]) -> bool:
        """Code often takes another path for inference."""
        numbers, plain = self.candidate.numbers, {}

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            if crossing in results:
                plain[crossing] = numbers.are_equal(x, results[crossing])

        compiled = found.alignment.candidate.visits.outermost_compiled()
        self._run(self.candidate, Plan(0, cross=keep, compiled=compiled, compiles=self.is_mutual))
        return not all(plain.values())

    def _with_moved_work_dissolved(self, found: Outcome, recording: Recording) -> Recording:
        """Where layers were fused or folded, namesakes differ and their caller does not. Then that is judged whole."""
        alignment = recording.alignment
        gross = [one for one in _faults(found.findings) if not one.crossing.passes and one.measured.error > _GROSS]
        callers = [
            alignment.aligned_around(alignment.candidate.visits.by_key[one.crossing.port.visit].parent) for one in gross
        ]
        dissolved = {one.key for one in callers if callers.count(one) > 1 or _is_rebuilt(one, alignment)}
        if not dissolved or any(one.key not in dissolved for one in callers):
            return recording
        other = dataclasses.replace(recording, alignment=alignment.without(dissolved))
        findings = [*_misshapen(alignment), *self._force(other)[0]]
        if any(
            one.verdict is not Verdict.PASS
            for one in findings
            if one.visit.key in dissolved and not one.crossing.passes
        ):
            return recording
        found.findings, found.alignment = findings, other.alignment
        paths = ", ".join(sorted({key[0] or "the model" for key in dissolved}))
        found.remarks.append(f"Layers inside {paths} differ from their namesakes, but the differences cancel there.")
        return other

    def _as_compiled(
        self, found: Outcome, eager: Recording, outline: Run, order: int, compiled: list[Key]
    ) -> Recording:
        """Judges the compiled parts as they run. A wrong one is taken apart, for as long as its fault still shows."""
        whole = self._record_compiled(eager, outline, order, compiled)
        if failure := whole.alignment.candidate.failure:
            found.gaps.append(f"The compiled code's derivatives were not compared. It raised {first_line(failure)}")
        found.compiled = self._findings_in(whole, compiled, eager)
        faults, visits = _faults(found.compiled), eager.alignment.candidate.visits.by_key
        alignment = whole.alignment
        while faults and self.candidate.can_compile_parts and (parts := visits[faults[0].visit.key].children):
            compiled = [part.key for part in parts]
            recording = self._record_compiled(eager, outline, order, compiled)
            narrower = _faults(self._findings_in(recording, compiled, None))
            if not narrower or narrower[0].visit.key not in compiled:
                break
            faults, alignment = narrower, recording.alignment
            found.compiled += narrower
        if faults:
            found.origin = blame.origin_of_finding(
                faults[0], alignment, (self.candidate, self.reference), None, self.labels
            )
        return whole

    def _record_compiled(self, eager: Recording, outline: Run, order: int, compiled: list[Key]) -> Recording:
        """Its layers work in the formats that the plain run showed inside them, and are aligned as they were there."""
        recording = self._record(order, outline, compiled)
        seen = recording.alignment.candidate.visits.by_key
        visits = {key: other for key, other in eager.alignment.visits.items() if key in seen}
        ports = {other: port for other, port in eager.alignment.ports.items() if port.visit in visits}
        alignment = dataclasses.replace(
            recording.alignment, visits=visits, ports=ports, layouts=eager.alignment.layouts
        )
        return Recording(recording.arrays, alignment, recording.formats | eager.formats, order)

    def _findings_in(self, recording: Recording, compiled: list[Key], eager: Recording | None) -> list[Finding]:
        """There is nothing to judge if compiling has changed no bit."""
        numbers = self.candidate.numbers
        results = [key for key in recording.arrays if key.port.visit == WHOLE]
        if eager and all(
            key in eager.arrays and numbers.are_equal(recording.arrays[key], eager.arrays[key]) for key in results
        ):
            return []
        if eager:
            eager.arrays.clear()
        return [one for one in self._force(recording)[0] if one.visit.key in compiled or one.verdict.is_fault]

    def _origin(self, finding: Finding, recording: Recording, order: int) -> Origin:
        def watch_the_candidate(observer: Observer) -> None:
            passes = order if finding.crossing.passes else min(order, 1)
            seeds = _seeds(recording.alignment) if finding.crossing.passes else ()
            self._run(self.candidate, Plan(passes, seeds=lambda run: seeds, observer=observer))

        def watch_the_reference(observer: Observer) -> None:
            Forcing(self.reference, recording, self.declared, self.is_mutual).watch(observer, finding.crossing.order)

        subjects, watch = (self.candidate, self.reference), (watch_the_candidate, watch_the_reference)
        return blame.origin_of_finding(finding, recording.alignment, subjects, watch, self.labels)


def _seeds(alignment: Alignment) -> Collection[Port]:
    ports = [port for port in alignment.ports.values() if port.visit == WHOLE]
    results = trained_on([port for port in ports if port.side is Side.OUTPUT])
    return {*results, *(port for port in ports if port.side is Side.LEAF)}


def _is_rebuilt(visit: Visit, alignment: Alignment) -> bool:
    """Whether it calls other layers than its partner does, or an empty one in the place of one."""
    other, theirs = alignment.reference.visits.by_key[alignment.visits[visit.key]], set(alignment.visits.values())
    if any(one.key not in alignment.visits or one.key in alignment.guessed for one in visit.children):
        return True
    empty = [[one.kind for one in each.children].count("Identity") for each in (visit, other)]
    return empty[0] != empty[1] or any(one.key not in theirs for one in other.children)


def _misshapen(alignment: Alignment) -> list[Finding]:
    """The results that both return under one name, in different shapes."""
    whole, found = alignment.candidate.visits.whole, []
    theirs = alignment.reference.visits.whole.on(Side.OUTPUT)
    for port, like in whole.ports.items():
        other = theirs.get(port.name)
        if other and port not in alignment.ports.values():
            message = f"It is {like.dtype}{list(like.shape)}, where {other.dtype}{list(other.shape)} is due."
            seen = Observation(Verdict.FAIL, Kind.SHAPE if like.shape != other.shape else Kind.DTYPE, message)
            found.append(Finding(Crossing(port), whole, Measured(seen, math.inf, 0.0)))
    return found
