"""The host's side of a sweep: the worst input of each row goes before the judge."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from checks.core.case import SWEEP, Case
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.frameworks.function import Function
from checks.judge import unstable
from checks.judge.causes import likely_cause
from checks.judge.controls import AsWritten
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark
from checks.judge.verdict import judge
from checks.kernels.job import Job
from checks.sweeps.outcome import Errors
from checks.sweeps.passes import Passes
from checks.sweeps.patterns import bits_of, inverse_ulp, is_ordinary, patterns
from checks.sweeps.screen import COTANGENT, COUNTS, PLACE, SUSPECT, Line, counts_of
from checks.truth.expected import Expected
from refops.toolkit import widen

_EXCUSED = (Mark.NOT_HELD, Mark.STEEP, Mark.CONVENTION, Mark.SUBGRADIENT)
_FIRST_BATCH = 512  # rows; a fault nearly always shows among these, and the rest need not be judged
_STAND_INS = 3  # a binade's worst input may be a kink; then its next row stands in, so many times
_CANDIDATES, _SAMPLE = 2**20, 2**13  # patterns that are drawn for the statistics, and the most that are judged
_MODERATE = 2**-4, 2**3  # where most functions bend. Among all bit patterns, a fault there would be drowned.
_SAME_TRUTH = 1 / 16  # ULP between the device's truth and the exact one
_BY_SEVERITY = [Verdict.PASS, Verdict.NOTE, Verdict.FAIL]


class _Judged(NamedTuple):
    """One input of each of some rows."""

    marks: np.ndarray
    ulps: np.ndarray
    is_lost: np.ndarray  # float64 has lost digits of its truth, so what the device has counted there says nothing


@dataclasses.dataclass
class Confirmer:
    """Keeps the worst observation so far, for the value or for the gradients. `output` counts as the table does."""

    job: Job
    passes: Passes
    seen: Observation = Observation(Verdict.PASS)
    unjudged: int = 0
    remark: Observation | None = None  # that the reference is unstable

    def _patterns(self, rows: np.ndarray, places: np.ndarray | int) -> list[np.ndarray]:
        screen = self.passes.screen
        return patterns(
            self.passes.span.start + rows.astype("uint64") * screen.width + places, screen.dtype, screen.arity
        )

    def _judge(self, table: np.ndarray, output: int, rows: np.ndarray, line: Line) -> _Judged:
        """The input that `line` picks in each row."""
        screen, arrays = self.passes.screen, self._patterns(rows, table[line, rows] & PLACE)
        actual = table[Line.RESULTS + line, rows].astype(bits_of(screen.dtype)).view(screen.dtype)
        ordinary = is_ordinary(np, self.job.truth.spec, screen.format, list(map(widen, arrays)))
        marks, ulps, index = np.zeros(len(rows), int), np.zeros(len(rows)), max(output - 1, 0)
        is_lost = np.zeros(len(rows), bool)
        for part, extreme in ((ordinary, False), (~ordinary, True)):
            if not part.any():
                continue
            cotangent = np.full(part.sum(), COTANGENT, screen.dtype)
            case = Case(SWEEP, tuple(x[part] for x in arrays), (cotangent,), extreme=extreme)
            expected = Expected(self.job.truth, case, Quantity.GRAD if output else Quantity.VALUE, self.job.precision)
            # The other partial of a pair is taken as right, so joint validity is left to `verify`.
            outputs = [actual[part] if i == index else None for i in range(len(expected.truth))]
            judgement = unstable.reviewed(judge(outputs, expected), AsWritten(self.job.truth, self.job.devices[0]))
            truth = np.ascontiguousarray(judgement.expected.truth[index])
            judgement.pattern = None  # these are the worst inputs, and no fair sample
            marks[part] = judgement.marked[index].marks
            ulps[part] = np.abs(widen(actual[part]) - truth) * inverse_ulp(np, truth, screen.format)
            if judgement.stabilities:
                is_in_doubt = judgement.stabilities[index].doubt > 0
                ulps[np.flatnonzero(part)[is_in_doubt]] = 0
                is_near = abs(expected.truth[index] - truth) * inverse_ulp(np, truth, screen.format) <= _SAME_TRUTH
                is_lost[part] = is_in_doubt | judgement.stabilities[index].is_exact & ~is_near
            self.remark = self.remark or unstable.remark_on(judgement)
            self._keep_if_worse(judgement, outputs)
        return _Judged(marks, ulps, is_lost)

    def judge_fair_samples(self, function: Function, quantity: Quantity) -> None:
        """In a half type, all results can be off and each be within its tolerance. Only statistics show that."""
        screen, span = self.passes.screen, self.passes.span
        if not screen.value.precision.has_statistics:
            return
        rng = np.random.default_rng(0)
        numbers = span.start + rng.choice(len(span), min(len(span), _CANDIDATES), replace=False)
        arrays = patterns(numbers, screen.dtype, screen.arity)
        wide = list(map(widen, arrays))
        sizes, ordinary = abs(np.stack(wide)), is_ordinary(np, self.job.truth.spec, screen.format, wide)
        for among in (np.isfinite(sizes), (sizes > _MODERATE[0]) & (sizes < _MODERATE[1])):
            chosen = np.flatnonzero(ordinary & among.all(0))[:_SAMPLE]
            if len(chosen) and self.seen.verdict is not Verdict.FAIL:
                case = Case(SWEEP, tuple(x[chosen] for x in arrays), (np.full(len(chosen), COTANGENT, screen.dtype),))
                outputs = function.run(case, quantity).of(quantity)[: 1 if quantity is Quantity.VALUE else None]
                judgement = judge(outputs, Expected(self.job.truth, case, quantity, self.job.precision))
                if judgement.pattern and judgement.pattern[1].is_fault:
                    self._keep_if_worse(judgement, outputs)

    def _keep_if_worse(self, judgement: Judgement, outputs: Sequence[np.ndarray | None]) -> None:
        seen = judgement.observation({self.job.devices[0]: outputs})
        if seen is None or seen.kind is Kind.SWAMPED:
            return
        if _BY_SEVERITY.index(seen.verdict) > _BY_SEVERITY.index(self.seen.verdict):
            # The inputs are no family of cases, so only the kinds that need none have a cause.
            cause = likely_cause(judgement) if judgement.worst > Mark.INACCURATE else ""
            self.seen = seen.but(cause=cause, at=())

    def open_rows(self, table: np.ndarray, output: int) -> np.ndarray:
        """Judges the likeliest failures. Returns the rows in which an excused input may hide a wrong one."""
        keys = table[Line.SCORE]
        ranked = np.flatnonzero(keys >= SUSPECT)
        ranked = ranked[np.argsort(~keys[ranked], kind="stable")]
        noted = self._best_of_each_binade(table, np.where(keys < SUSPECT, keys >> np.uint64(32), 0))
        still_open = [np.empty(0, int)]
        for rows in (np.concatenate([ranked[:_FIRST_BATCH], noted]), ranked[_FIRST_BATCH:]):
            if self.seen.verdict is not Verdict.FAIL and len(rows):
                marks = self._judge(table, output, rows, Line.SCORE).marks
                hiding = np.isin(marks, (*_EXCUSED, Mark.SWAMPED)) & (counts_of(table)["suspect"][rows] > 1)
                still_open.append(rows[hiding])
        return np.empty(0, int) if self.seen.verdict is Verdict.FAIL else np.concatenate(still_open)

    def _binades(self, table: np.ndarray) -> np.ndarray:
        """For each row, the first pattern of its first argument's binade."""
        screen, first = self.passes.screen, self._patterns(np.arange(table.shape[1]), 0)[0]
        return first.view(bits_of(screen.dtype)) >> screen.format.fraction_bits << screen.format.fraction_bits

    def _best_of_each_binade(self, table: np.ndarray, scores: np.ndarray, least: int = 1) -> np.ndarray:
        binades = self._binades(table)
        blocks = scores.reshape(-1, np.count_nonzero(binades == binades[0]))
        best = np.where(blocks.any(1), blocks.argmax(1), blocks.shape[1] - 1)  # the first may be a zero
        rows = np.arange(len(blocks)) * blocks.shape[1] + best
        return rows[scores[rows] >= least]

    def _largest_errors(self, table: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each binade that has an error: the row of its largest, that error in ULP, and whether its truth is lost.

        A kernel may agree with a truth that is lost. So with a user's reference, each binade is looked at.
        """
        scores = table[Line.ULP] >> np.uint64(32)
        for _ in range(_STAND_INS):
            rows = self._best_of_each_binade(table, scores, least=int(self.job.truth.spec.declared))
            marks, ulps, is_lost = self._judge(table, output, rows, Line.ULP)
            excused = np.isin(marks, _EXCUSED) & (scores[rows] > 0)
            is_measured = (scores[rows] > 0) | is_lost & (counts_of(table)["measured"][rows] > 0)
            ulps[np.isin(marks, _EXCUSED) | ~is_measured] = 0
            scores[rows[excused]] = 0
            if not excused.any():
                break
        return rows, np.where(is_lost & ~np.isfinite(ulps), 0, ulps), is_lost

    def errors(self, tables: np.ndarray, first: int) -> Errors:
        """`tables` are those of the outputs from `first` on. A binade whose truth is lost adds to no count."""
        binades, worst, worst_input = self._binades(tables[0]), 0.0, [np.float64("nan")]
        starts, counted = np.unique(binades), []
        by_binade = np.stack([widen(starts.view(self.passes.screen.dtype)), np.zeros(len(starts))], 1)
        for output, table in enumerate(tables, first):
            rows, ulps, is_lost = self._largest_errors(table, output)
            counted.append(table[:, ~np.isin(binades, binades[rows[is_lost]])])
            places = np.searchsorted(starts, binades[rows])
            by_binade[places, 1] = np.maximum(by_binade[places, 1], ulps)
            if len(rows) and ulps.max() > worst:
                row = rows[[ulps.argmax()]]
                worst, worst_input = ulps.max(), [x[0] for x in self._patterns(row, table[Line.ULP, row] & PLACE)]
        total = {name: total_of(counted, name) for name in COUNTS}
        return Errors(
            max_ulp=float(worst),
            worst_input=float(worst_input[0]) if len(worst_input) == 1 else tuple(map(float, worst_input)),
            correctly_rounded=total["rounded"] / max(total["measured"], 1),
            wrong_zero_sign=total["wrong_zero"],
            by_binade=by_binade[np.isfinite(by_binade[:, 0])],
            **{name: total[name] for name in ("wrong_nan", "wrong_inf", "subnormal", "subnormal_wrong")},
        )


def total_of(tables: Iterable[np.ndarray], count: str) -> int:
    return sum(int(counts_of(table)[count].sum(dtype=int)) for table in tables)
