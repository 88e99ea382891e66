"""The host's side of a sweep: the worst input of each row goes before the ordinary judge."""

import dataclasses
from typing import Any

import numpy as np

from checks.cases.case import Case
from checks.job import Job
from checks.judge.causes import likely_cause
from checks.judge.marks import Mark
from checks.judge.summary import details
from checks.judge.verdict import judge
from checks.sweeps.kernel import COUNTS, SUSPECT, inverse_ulp, is_ordinary, patterns
from checks.sweeps.outcome import Errors
from checks.sweeps.passes import Passes
from checks.truth.expected import Expected
from refops._oracle import widen

ULP, SCORE = 0, 1
_EXCUSED = (Mark.NOT_HELD, Mark.STEEP, Mark.CONVENTION, Mark.SUBGRADIENT)
_FIRST_BATCH = 512
_RANKS = {"": -1, "pass": 0, "note": 1, "fail": 2}


def counts_of(table: np.ndarray) -> dict[str, np.ndarray]:
    """For one quantity, each count by row."""
    return {name: np.ascontiguousarray(table[2 + i // 4]).view("uint16")[i % 4 :: 4] for i, name in enumerate(COUNTS)}


@dataclasses.dataclass
class Confirmer:
    """Keeps the worst verdict so far for the value (position 0) or the gradients."""

    job: Job
    passes: Passes
    quantity: str
    found: dict[str, Any] = dataclasses.field(default_factory=lambda: {"verdict": "pass"})

    def arguments(self, table: np.ndarray, rows: np.ndarray, which: int) -> list[np.ndarray]:
        kernel = self.passes.kernel
        index = self.passes.span.start + rows.astype("uint64") * kernel.width + (table[which, rows] & 0xFFFF)
        return patterns(index, kernel.dtype, kernel.arity, np.ndarray.view)

    def _judge(self, table: np.ndarray, position: int, rows: np.ndarray, which: int) -> tuple[np.ndarray, np.ndarray]:
        """The mark and the ULP error of each row's chosen input."""
        dtype, reference = self.passes.kernel.dtype, self.job.truth
        arrays = self.arguments(table, rows, which)
        actual = table[4 + which, rows].astype(f"uint{8 * dtype.itemsize}").view(dtype)
        ordinary = is_ordinary(np, reference, dtype, list(map(widen, arrays)))
        marks, ulps = np.zeros(len(rows), int), np.zeros(len(rows))
        for part in (part for part in (ordinary, ~ordinary) if part.any()):
            cotangent = np.full(part.sum(), -1, dtype)
            case = Case("sweep", tuple(x[part] for x in arrays), (cotangent,), extreme=not ordinary[part][0])
            value = Expected(reference, case, "value")
            expected = Expected(reference, case, "grad") if position else value
            # The other partial of a pair is taken as right, so joint validity is left to `verify`.
            index, others = (
                max(position - 1, 0),
                [i for i in range(len(expected.truth)) if i != position - 1 and position],
            )
            outputs = [actual[part] if i == index else y.astype(dtype) for i, y in enumerate(expected.truth)]
            judgement = judge(outputs, expected, value, others)
            marks[part] = judgement.marked[index].marks
            truth = np.ascontiguousarray(expected.truth[index])
            ulps[part] = np.abs(widen(actual[part]) - truth) * inverse_ulp(np, truth, dtype, np.ndarray.view)
            if _RANKS[judgement.verdict] > _RANKS[self.found["verdict"]] and judgement.worst != Mark.SWAMPED:
                self.found = details(judgement, expected, {self.job.devices[0]: outputs})
                cause = likely_cause(judgement, expected, True) if judgement.worst > Mark.INACCURATE else ""
                self.found |= {"verdict": judgement.verdict, "cause": cause, "at": ()}
        return marks, ulps

    def suspects(self, table: np.ndarray, position: int) -> np.ndarray:
        """Judges the likeliest failures. Returns the rows in which an excused input may hide a wrong one."""
        keys = table[SCORE]
        ranked = np.flatnonzero(keys >= SUSPECT)
        ranked = ranked[np.argsort(~keys[ranked], kind="stable")]
        noted = self._best_of_each_binade(table, np.where(keys < SUSPECT, keys >> np.uint64(32), 0))
        still_open = [np.empty(0, int)]
        for rows in (np.concatenate([ranked[:_FIRST_BATCH], noted]), ranked[_FIRST_BATCH:]):
            if self.found["verdict"] != "fail" and len(rows):
                marks, _ = self._judge(table, position, rows, SCORE)
                hiding = np.isin(marks, (*_EXCUSED, Mark.SWAMPED)) & (counts_of(table)["suspect"][rows] > 1)
                still_open.append(rows[hiding])
        return np.concatenate(still_open)

    def _binades(self, table: np.ndarray) -> np.ndarray:
        """For each row, the first pattern of its first argument's binade."""
        kernel = self.passes.kernel
        first = patterns(
            self.passes.span.start + np.arange(table.shape[1], dtype="uint64") * kernel.width,
            kernel.dtype,
            kernel.arity,
            np.ndarray.view,
        )[0]
        fraction = {"float32": 23, "float16": 10, "bfloat16": 7}[kernel.dtype.name]
        return first.view(f"uint{8 * kernel.dtype.itemsize}") >> fraction << fraction

    def _best_of_each_binade(self, table: np.ndarray, scores: np.ndarray) -> np.ndarray:
        binades = self._binades(table)
        blocks = scores.reshape(-1, np.count_nonzero(binades == binades[0]))
        rows = np.arange(len(blocks)) * blocks.shape[1] + blocks.argmax(1)
        return rows[scores[rows] > 0]

    def errors(self, tables: np.ndarray, first: int) -> Errors:
        """`tables` are those of the quantities from position `first` on."""
        dtype, worst, worst_input = self.passes.kernel.dtype, 0.0, [np.float64("nan")]
        starts = np.unique(self._binades(tables[0]))
        by_binade = np.stack([widen(starts.view(dtype)), np.zeros(len(starts))], 1)
        for position, table in enumerate(tables, first):
            scores = table[ULP] >> np.uint64(32)
            for _ in range(3):  # a binade's worst input may be a kink; then its next row stands in
                rows = self._best_of_each_binade(table, scores)
                marks, ulps = self._judge(table, position, rows, ULP)
                excused = np.isin(marks, _EXCUSED)
                scores[rows[excused]], ulps[excused] = 0, 0
                if not excused.any():
                    break
            places = np.searchsorted(starts, self._binades(table)[rows])
            by_binade[places, 1] = np.maximum(by_binade[places, 1], ulps)
            if len(rows) and ulps.max() > worst:
                worst, worst_input = ulps.max(), [x[0] for x in self.arguments(table, rows[[ulps.argmax()]], ULP)]
        total = {name: sum(int(counts_of(table)[name].sum(dtype=int)) for table in tables) for name in COUNTS}
        return Errors(
            max_ulp=float(worst),
            worst_input=float(worst_input[0]) if len(worst_input) == 1 else tuple(map(float, worst_input)),
            correctly_rounded=total["rounded"] / max(total["measured"], 1),
            wrong_zero_sign=total["wrong_zero"],
            by_binade=by_binade[np.isfinite(by_binade[:, 0])],
            **{name: total[name] for name in ("wrong_nan", "wrong_inf", "subnormal", "subnormal_wrong")},
        )
