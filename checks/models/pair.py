"""A candidate and its reference, and the runs that a comparison of them is made of."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from checks.core.errors import UsageError, describe, is_out_of_memory
from checks.core.formats import FLOAT16, Format, formats_of
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, by_rank, is_within, trained_on
from checks.frameworks.watching import Observer, Plan, Run, Seeds, Watchable
from checks.models.alignment import Alignment, align
from checks.models.forcing import CandidateRun, Finding, Forcing
from checks.models.gathering.gather import Gathering
from checks.models.parameters import Weights

_LOSS_SCALE = 256  # as in float16 training. Without one, a mean over many tokens has gradients that underflow.


class Raised(UsageError):
    """One of the two did."""

    def __init__(self, subject: Watchable, role: str, error: Exception) -> None:
        super().__init__(f"The {role} {subject.name} raised {describe(error)}\nBoth must run on these arguments.")
        self.subject, self.error = subject, error


def _formats(run: Run, keys: Iterable[Key]) -> dict[Key, list[Format]]:
    """Those of these layers' arrays and parameters."""
    stored: dict[Format, list[str]] = {}
    for leaf in run.leaves:
        if leaf.is_parameter:
            stored.setdefault(formats_of([leaf.value])[0], []).append(leaf.name)
    return {
        key: run.visits.by_key[key].formats()
        + [one for one, names in stored.items() if any(is_within(name, key[0]) for name in names)]
        for key in keys
    }


def _has_float16(run: Run) -> bool:
    return FLOAT16 in _formats(run, [WHOLE])[WHOLE]


@dataclasses.dataclass
class Pair:
    """`is_mutual` is for one function on two devices, of which neither is the reference, and which is jitted."""

    candidate: Watchable
    reference: Watchable
    declared: Format | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_mutual: bool = False
    loss_scale: float = _LOSS_SCALE

    def __post_init__(self) -> None:
        self._gathering = Gathering(self.reference, self.names, self.weights)

    @property
    def weights(self) -> Weights:
        return Weights(self.candidate.numbers, self.reference.numbers)

    @property
    def labels(self) -> tuple[str, str]:
        """Whose a wrong number is, and whose the right one."""
        if self.is_mutual:
            return f"on {self.candidate.device}", f"on {self.reference.device}"
        return "here", "in the reference"

    def _run(self, subject: Watchable, plan: Plan) -> Run:
        try:
            return subject.run(plan)
        except Exception as error:
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise Raised(subject, "candidate" if subject is self.candidate else "reference", error) from error

    def results_of(self, subject: Watchable, order: int, compiled: Collection[Key] = ()) -> tuple[Run, dict[Port, Any]]:
        """A forward pass by itself, as for training if `order` is not 0."""
        results = {}

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            if crossing.is_a_result:
                results[crossing.port] = subject.snapshot(x)

        plan = Plan(order, seeds=lambda run: {}, cross=keep, compiled=compiled, compiles=self.is_mutual)
        plan = dataclasses.replace(plan, sees_layers=subject is self.reference)  # for its outline
        return self._run(subject, plan), results

    def record(self, order: int, outline: Run, compiled: Collection[Key] = (), taps: bool = False) -> CandidateRun:
        """Runs the candidate, and lays its arrays out as the reference's. Only then are its results' seeds known."""
        seeded = set(self._gathering.seeds)
        recording = self._gathering.of(self._as_it_runs(order, outline, compiled, taps))
        if order and self._gathering.seeds.keys() != seeded:
            del recording
            recording = self._gathering.of(self._as_it_runs(order, outline, compiled, taps))
        return dataclasses.replace(
            recording, formats=_formats(recording.alignment.candidate, recording.alignment.visits)
        )

    def _as_it_runs(self, order: int, outline: Run, compiled: Collection[Key], taps: bool) -> CandidateRun:
        """Between its two passes, the candidate is aligned with the reference's `outline`."""
        arrays: dict[Crossing, Any] = {}
        aligned: list[Alignment] = []

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            arrays[crossing] = self.candidate.snapshot(x)

        def seeds(run: Run) -> Seeds:
            if not aligned:
                aligned.append(align(run, outline, self.names, self.weights))
            return self._seeds(aligned[0])

        plan = Plan(order, seeds=seeds, cross=keep, compiled=compiled, taps=taps, compiles=self.is_mutual)
        run = self._run(self.candidate, dataclasses.replace(plan, by_rank=outline.ranks == 1))
        if self.loss_scale != 1 and _has_float16(run):
            gradients = (y for crossing, x in arrays.items() if crossing.passes for y in by_rank(x, 1) if y is not None)
            if not all(map(self.candidate.numbers.is_finite, gradients)):  # the scale may be to blame
                self.loss_scale = 1
                arrays.clear()
                return self._as_it_runs(order, outline, compiled, taps)
        results = {crossing.port: x for crossing, x in arrays.items() if crossing.is_a_result}
        return CandidateRun(arrays, aligned[0], {}, order, results=results)

    def _seeds(self, alignment: Alignment) -> Seeds:
        """A backward pass starts only from what the reference has too."""
        ports = [port for port in alignment.partnered() if port.visit == WHOLE]
        results = trained_on(list({port: 1 for port in ports if port.side is Side.OUTPUT} | self._gathering.seeds))
        scale = self.loss_scale if _has_float16(alignment.candidate) else 1
        masks = {port: seed for port, seed in self._gathering.seeds.items() if port in results and seed is not None}
        return dict.fromkeys(results, scale) | masks | {port: 1 for port in ports if port.side is Side.LEAF}

    def forcing(self, recording: CandidateRun) -> Forcing:
        return Forcing(self.reference, recording, self.declared, self.is_mutual)

    def force(self, recording: CandidateRun) -> tuple[list[Finding], Run]:
        return self.forcing(recording).findings()

    def watch(self, recording: CandidateRun, passes: int, ours: Observer, theirs: Observer) -> None:
        """Runs both as they were run for this recording, to see their steps."""
        seeds = self._seeds(recording.alignment) if passes else {}
        self._run(self.candidate, Plan(passes or min(recording.order, 1), seeds=lambda run: seeds, observer=ours))
        self.forcing(recording).watch(theirs, passes)
