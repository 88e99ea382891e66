"""Holds arrays to the segment of a reference that should have made them.

One draw of the rounding model clears most of them, where they lie. Some rows of the others go to the judge.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.errors import describe, is_out_of_memory
from checks.core.formats import FLOAT32, TF32, Precision
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.judge import evidence
from checks.judge.allowances import MASK
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.verdict import judge
from checks.models.closeness import Closeness, closeness
from checks.models.measured import Measured, Suspect
from checks.models.sample import ExpectedOfSamples, Sample, Sampled, Segment
from checks.program.program import Program
from checks.program.step import StepKind, Tag
from checks.truth.draws import Rules
from checks.truth.expected import Control, Expected
from checks.truth.noise import Noise, noise_for
from checks.truth.rounding import InFloat64, Rounding
from checks.truth.variants import reduced_products
from refops.toolkit import TEXTBOOK, widen

_ALIKE = 1 / 4  # the share that two arrays of errors have in common. By chance, it is 1 / √elements.
# Elements in one array, such as the logits of a long text. Each copy in float64 takes a gigabyte or more.
_VAST = 2**26
_NO_KEY = "a query that sees no key, as after padding on the left. Some kinds of attention give zeros there"
_TF32 = 'TF32 in a product. If that is meant, declare it: precision="tf32"'
_UNSTABLE = "Rounding alone can move it by as much as its size, so it could not be judged."


@dataclasses.dataclass(frozen=True)
class SegmentJudge:
    """If `is_mutual`, neither side is the reference: being right is no excuse for differing from the other."""

    segment: Segment
    precision: Precision
    is_mutual: bool = False

    def judge(self, suspects: Sequence[Suspect]) -> list[Measured]:
        """One for each of the segment's arrays."""
        try:
            with np.errstate(all="ignore"):
                return self._judge(suspects)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            why = f"Its steps could not be run again in float64. {describe(error)}"
            return [Measured.unsupported(why)] * len(suspects)

    def _judge(self, suspects: Sequence[Suspect]) -> list[Measured]:
        """Without the reference's own result, nothing has been tried yet. The truth alone is cheaper than a draw."""
        near = self.closeness(suspects, with_a_draw=False) if suspects[0].own is None else []
        if not near or not all(one.is_close for one in near):
            near = self.closeness(suspects, with_a_draw=True)
        found = [Measured.cleared(one, suspect.actual) for one, suspect in zip(near, suspects, strict=True)]
        samples = {
            index: Sample(suspect, near[index], self.segment.backend)
            for index, suspect in enumerate(suspects)
            if self.is_mutual or not near[index].is_close or suspect.must_be_exact(self.segment.program)
        }
        if samples:
            for index, measured in zip(samples, self._judge_samples(samples), strict=True):
                found[index] = measured
        return found

    def _walk(self, noise: Noise | None) -> Iterator[tuple[int, Any]]:
        backend, in_a_gradient = self.segment.backend, self.segment.is_differentiated
        rules = Rules(self.precision, gates=True, fused_softmax=in_a_gradient, narrow_loops=False, as_a_model=True)

        def stacks(program: Program, noise: Noise | None) -> Iterator[tuple[int, Any]]:
            interpreter = Rounding(backend, rules, noise) if noise else InFloat64(backend, rules)
            with TEXTBOOK(True):
                for index, y in dataclasses.replace(self.segment, program=program).stream(interpreter):
                    yield index, y.stack

        return backend.walk(self.segment.program, stacks, rules, noise)

    def closeness(self, suspects: Sequence[Suspect], with_a_draw: bool) -> list[Closeness]:
        """A vast segment is walked for its draw first, with no truth beside it and each fused op as one step."""
        backend, found, drawn = self.segment.backend, {}, {}
        noise = noise_for(self.precision).on(backend).some(backend, 0, 1) if with_a_draw else None
        if noise and self.segment.program.largest > _VAST:
            drawn, noise = dict(self._walk(Noise(noise.u[1:], noise.rounds_constants[1:]))), None
        for index, stack in self._walk(noise):
            actual, place = backend.adopt(suspects[index].actual, stack), suspects[index].place
            layers = (x[place] for x in (stack[0], *drawn.pop(index, stack[1:])))
            found[index] = closeness(backend, self.precision, actual, *layers)
        return [found[index] for index in range(len(suspects))]

    def _judge_samples(self, samples: Mapping[int, Sample]) -> list[Measured]:
        expected = ExpectedOfSamples(Sampled(self.segment, samples), self.precision)
        truths, own = list(expected.truth), [sample.own for sample in samples.values()]
        if self.is_mutual:
            self._hold_to_each_other(expected, own)
        elif any(x is not None for x in own):
            are_gradients = not any(sample.suspect.is_value for sample in samples.values())
            expected.control = Control(own, are_gradients, self.segment.has_unseen_steps)
        judgement, found = judge([sample.actual for sample in samples.values()], expected), []
        in_tf32 = functools.cache(functools.partial(expected.as_variant, reduced_products, TF32))  # one walk serves all
        for position, sample in enumerate(samples.values()):
            seen, worst = _observation(judgement.of_output(position)), judgement.summaries[position].place
            if seen.kind is Kind.INACCURATE and self._looks_like_tf32(in_tf32, position, sample, truths[position]):
                seen = seen.but(cause=_TF32)
            if seen.verdict is Verdict.FAIL and self._is_a_row_without_keys(sample, truths[position], worst[0]):
                seen = seen.but(cause=_NO_KEY)
            place, pair = sample.place_in_the_whole(*worst), (sample.actual[worst], expected.truth[position][worst])
            shown = tuple(evidence.number(x, sample.actual.dtype) for x in pair)
            needed = (*judgement.allowances, MASK) if sample.masks.any() else judgement.allowances
            seen = seen.but(elements=math.prod(sample.shape), at=place, allowances=needed)
            found.append(Measured(seen, sample.near.error, sample.near.explained, sample.shape, place, shown))
        return found

    @staticmethod
    def _hold_to_each_other(expected: Expected, results: Sequence[Any]) -> None:
        """Where the other side misses the truth, it takes the truth's place."""
        for position, own in enumerate(results):
            if own is not None:
                expected.truth[position] = np.where(
                    mark(own, expected, position).failing, own, expected.truth[position]
                )

    def _is_a_row_without_keys(self, sample: Sample, truth: np.ndarray, row: int) -> bool:
        """PyTorch's fused attention leaves such a row at zero, and a plain softmax does not."""
        is_attention = Tag.EXPONENTIAL in self.segment.program.tags
        return is_attention and sample.suspect.is_value and sample.actual[row].any() != truth[row].any()

    def _looks_like_tf32(self, in_tf32: Callable[[bool], Any], position: int, sample: Sample, truth: Any) -> bool:
        """Whether its errors are those of shortened factors, element by element. Only some products may have them."""
        if self.precision.compute != FLOAT32 or StepKind.PRODUCT not in self.segment.program.kinds:
            return False
        errors = np.nan_to_num(widen(sample.actual) - truth, posinf=0, neginf=0)
        for truncates in (False, True):
            due = np.nan_to_num(in_tf32(truncates)[position] - truth, posinf=0, neginf=0)
            if np.vdot(due, errors).real > _ALIKE * max(np.linalg.norm(errors), np.linalg.norm(due)) ** 2:
                return True
        return False


def _observation(judgement: Judgement) -> Observation:
    """Of one output. Only a fault, a waiver or having no power sets it apart from those that were cleared."""
    seen = judgement.observation({}) or Observation(Verdict.PASS)
    if seen.verdict is Verdict.FAIL:
        return Observation(Verdict.FAIL, seen.kind, seen.message, units=seen.units, evidence=seen.evidence[2:])
    if seen.kind is Kind.SWAMPED:
        return Observation(Verdict.NOTE, Kind.SWAMPED, _UNSTABLE)
    if waiver := judgement.summaries[0].waiver:
        return Observation(Verdict.NOTE, Kind.LOOSE, waiver)
    return Observation(Verdict.PASS, unjudged=seen.unjudged)
