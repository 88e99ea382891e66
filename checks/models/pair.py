"""A candidate and its reference, and the runs that a comparison of them is made of."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from checks.core.errors import UsageError, describe, is_out_of_memory
from checks.core.formats import FLOAT16, Format, formats_of
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, is_within, trained_on
from checks.frameworks.watching import Observer, Plan, Run, Watchable
from checks.models.alignment import Alignment, align
from checks.models.forcing import CandidateRun, Finding, Forcing
from checks.models.parameters import Weights

_LOSS_SCALE = 256  # as in float16 training. Without one, a mean over many tokens has gradients that underflow.


class Raised(UsageError):
    """One of the two did."""

    def __init__(self, subject: Watchable, role: str, error: Exception) -> None:
        super().__init__(f"The {role} {subject.name} raised {describe(error)}\nBoth must run on these arguments.")
        self.subject, self.error = subject, error


def _seeds(alignment: Alignment, loss_scale: float) -> Mapping[Port, float]:
    """A backward pass starts only from what the reference has too."""
    ports = [port for port in alignment.partnered() if port.visit == WHOLE]
    results = trained_on([port for port in ports if port.side is Side.OUTPUT])
    scale = loss_scale if FLOAT16 in _formats(alignment.candidate)[WHOLE] else 1
    return dict.fromkeys(results, scale) | {port: 1 for port in ports if port.side is Side.LEAF}


def _formats(run: Run) -> dict[Key, list[Format]]:
    """Those of each layer's arrays and parameters."""
    stored: dict[Format, list[str]] = {}
    for leaf in run.leaves:
        if leaf.is_parameter:
            stored.setdefault(formats_of([leaf.value])[0], []).append(leaf.name)
    return {
        key: visit.formats() + [one for one, names in stored.items() if any(is_within(name, key[0]) for name in names)]
        for key, visit in run.visits.by_key.items()
    }


@dataclasses.dataclass
class Pair:
    """`is_mutual` is for one function on two devices, of which neither is the reference, and which is jitted."""

    candidate: Watchable
    reference: Watchable
    declared: Format | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_mutual: bool = False
    loss_scale: float = _LOSS_SCALE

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
        return self._run(subject, plan), results

    def record(self, order: int, outline: Run, compiled: Collection[Key] = (), taps: bool = False) -> CandidateRun:
        """Runs the candidate. Between its two passes, it is aligned with the reference's `outline`."""
        arrays: dict[Crossing, Any] = {}
        aligned: list[Alignment] = []

        def keep(crossing: Crossing, x: Any, source: Any) -> None:
            arrays[crossing] = self.candidate.snapshot(x)

        def seeds(run: Run) -> Mapping[Port, float]:
            if not aligned:
                aligned.append(align(run, outline, self.names, self.weights))
            return _seeds(aligned[0], self.loss_scale)

        run = self._run(
            self.candidate, Plan(order, seeds=seeds, cross=keep, compiled=compiled, taps=taps, compiles=self.is_mutual)
        )
        recording = CandidateRun(arrays, aligned[0], _formats(run), order)
        if self.loss_scale != 1 and FLOAT16 in recording.formats[WHOLE]:
            gradients = (x for crossing, x in arrays.items() if crossing.passes)
            if not all(map(self.candidate.numbers.is_finite, gradients)):  # the scale may be to blame
                self.loss_scale = 1
                arrays.clear()
                return self.record(order, outline, compiled, taps)
        return recording

    def forcing(self, recording: CandidateRun) -> Forcing:
        return Forcing(self.reference, recording, self.declared, self.is_mutual)

    def force(self, recording: CandidateRun) -> tuple[list[Finding], Run]:
        return self.forcing(recording).findings()

    def watch(self, recording: CandidateRun, passes: int, ours: Observer, theirs: Observer) -> None:
        """Runs both as they were run for this recording, to see their steps."""
        seeds = _seeds(recording.alignment, self.loss_scale) if passes else {}
        self._run(self.candidate, Plan(passes or min(recording.order, 1), seeds=lambda run: seeds, observer=ours))
        self.forcing(recording).watch(theirs, passes)
