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
from checks.frameworks.numbers import Numbers
from checks.frameworks.steps import StepKind
from checks.frameworks.watching import Segment
from checks.judge import evidence, jumps
from checks.judge.judgement import Judgement
from checks.judge.marking import mark
from checks.judge.statistics import percent
from checks.models.allowances import Allowances, error_and_slope
from checks.models.closeness import Closeness, closeness, explained_alone
from checks.models.equal_terms import lost_to_equal_terms
from checks.models.measured import Measured, Suspect
from checks.models.sample import ExpectedOfSamples, Sample, Sampled
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS, Noise, noise_for
from checks.truth.products import with_reduced_products
from checks.truth.rounding import Rounding, Rules
from refops.toolkit import TEXTBOOK, widen

_SLOPE_MARGIN = 7  # standard deviations of the draws' slopes
_FEWEST_FOR_A_SLOPE = 256  # elements. Fewer are held to their own tolerance alone.
_ALIKE = 1 / 4  # the share that two arrays of errors have in common. By chance, it is 1 / √elements.
# Elements in one array, such as the logits of a long text. Each copy in float64 takes a gigabyte or more.
_VAST = 2**26
# A loop over n squares drops the smallest, and so a batch norm's result grows by 0.006 (n eps)^1.5 for normal numbers.
_DROPPED_SQUARES = 1 / 64
_NO_KEY = "a query that sees no key, as after padding on the left. Some kinds of attention give zeros there"
_TF32 = 'TF32 in a product. If that is meant, declare it: precision="tf32"'
_UNSTABLE = "Rounding alone can move it by as much as its size, so it could not be judged."


@dataclasses.dataclass(frozen=True)
class SegmentJudge:
    """If `is_mutual`, neither side is the reference: being right is no excuse for differing from the other."""

    segment: Segment
    precision: Precision
    numbers: Numbers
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
        near = self._closeness(suspects, with_a_draw=False) if suspects[0].own is None else []
        if not near or not all(one.is_close for one in near):
            near = self._closeness(suspects, with_a_draw=True)
        found = [Measured.cleared(one, suspect.actual) for one, suspect in zip(near, suspects, strict=True)]
        samples = {
            index: Sample(suspect, near[index], self.numbers)
            for index, suspect in enumerate(suspects)
            if self.is_mutual or not near[index].is_close or suspect.must_be_exact(self.segment)
        }
        if samples:
            for index, measured in zip(samples, self._judge_samples(samples), strict=True):
                found[index] = measured
        return found

    def _walk(self, noise: Noise | None) -> Iterator[tuple[int, Any]]:
        hook = Rounding(self.segment.backend, Rules(self.precision, gates=True), noise)
        hook.is_for_a_model, hook.draws = True, bool(noise and noise.draws)
        with TEXTBOOK(True):
            for index, y in self.segment.walk(hook, hook.argument):
                yield index, y.stack

    def _closeness(self, suspects: Sequence[Suspect], with_a_draw: bool) -> list[Closeness]:
        """A vast segment is walked for its draw first, with no truth beside it and each fused op as one step."""
        backend, found, drawn = self.segment.backend, {}, {}
        noise = noise_for(self.precision).on(backend).some(backend, 0, 1) if with_a_draw else None
        if noise and self.segment.largest > _VAST:
            drawn, noise = dict(self._walk(Noise(noise.u[1:], noise.rounds_constants[1:]))), None
        for index, stack in self._walk(noise):
            actual, place = self.numbers.adopt(suspects[index].actual, stack), suspects[index].place
            layers = (x[place] for x in (stack[0], *drawn.pop(index, stack[1:])))
            found[index] = closeness(self.numbers, self.precision, actual, *layers)
        return [found[index] for index in range(len(suspects))]

    def _judge_samples(self, samples: Mapping[int, Sample]) -> list[Measured]:
        sampled = Sampled(self.segment, samples)
        expected = ExpectedOfSamples(sampled, self.precision)
        truths, marked, found = list(expected.truth), {}, []
        losses = [] if self.precision.is_half else lost_to_equal_terms(sampled, self.precision)
        for position, sample in enumerate(samples.values()):
            self._yield_to_the_reference(expected, position, sample)
            if losses:
                self._allow(expected, position, sample, losses[position])
            marked[position] = mark(sample.actual, expected, position)
        jumps.excuse(marked, expected)
        jumps.excuse_integers(marked, expected)
        allowances = Allowances(sampled, truths, self.precision, self.numbers)
        in_tf32 = functools.cache(functools.partial(with_reduced_products, expected, TF32))  # one walk serves all
        for position, sample in enumerate(samples.values()):
            judgement = Judgement.of(expected, [marked[position]], position)
            seen = self._observation(judgement, sample)
            if seen.kind is Kind.INACCURATE and not self.is_mutual and (why := allowances.reason_for(position, sample)):
                seen = Observation(Verdict.NOTE, Kind.LOOSE, why)
            elif seen.kind is Kind.INACCURATE and self._looks_like_tf32(in_tf32, position, sample, truths[position]):
                seen = seen.but(cause=_TF32)
            worst = judgement.summaries[0].place
            if seen.verdict is Verdict.FAIL and self._is_a_row_without_keys(sample, truths[position], worst[0]):
                seen = seen.but(cause=_NO_KEY)
            place, pair = sample.place_in_the_whole(*worst), (sample.actual[worst], expected.truth[position][worst])
            shown = tuple(evidence.number(x, sample.actual.dtype) for x in pair)
            seen = seen.but(elements=math.prod(sample.shape), at=place)
            found.append(Measured(seen, sample.near.error, sample.near.explained, sample.shape, place, shown))
        return found

    def _yield_to_the_reference(self, expected: Expected, position: int, sample: Sample) -> None:
        """Where the reference itself misses the truth, as when it overflows, doing as it does is no difference."""
        if sample.own is None:
            return
        truth, actual, own = expected.truth[position], widen(sample.actual), sample.own
        misses = mark(own, expected, position).failing
        if not self.is_mutual:
            misses &= (actual == own) | (np.isnan(actual) & np.isnan(own)) | (abs(actual - own) < abs(actual - truth))
        expected.truth[position] = np.where(misses, own, truth)

    @staticmethod
    def _allow(expected: Expected, position: int, sample: Sample, allowance: np.ndarray) -> None:
        """Moves the truth towards the sample, by no more than the allowance."""
        if sample.actual.dtype.kind == "f":
            errors = np.nan_to_num(widen(sample.actual) - expected.truth[position], posinf=0, neginf=0)
            expected.truth[position] = expected.truth[position] + np.clip(errors, -allowance, allowance)

    def _observation(self, judgement: Judgement, sample: Sample) -> Observation:
        """Only a fault, or having no power, sets an array apart from those that were cleared."""
        seen = judgement.observation({}) or Observation(Verdict.PASS)
        if seen.verdict is Verdict.FAIL:
            return Observation(Verdict.FAIL, seen.kind, seen.message, units=seen.units, evidence=seen.evidence[2:])
        if seen.kind is Kind.SWAMPED:
            return Observation(Verdict.NOTE, Kind.SWAMPED, _UNSTABLE)
        if slope := self._bias_in_float32(judgement.expected, judgement.first_output, sample):
            message = f"On average {percent(abs(slope))} too {'large' if slope > 0 else 'small'}."
            return Observation(Verdict.FAIL, Kind.INACCURATE, message)
        return Observation(Verdict.PASS, unjudged=seen.unjudged)

    def _bias_in_float32(self, expected: Expected, position: int, sample: Sample) -> float:
        """A wrong eps moves every element one way by a few roundings. Only a norm is held so closely.

        A product's accumulator may be biased as much, and so may a softmax's, which drops its smallest terms.
        """
        is_a_norm = any(word in name for name in self.segment.names for word in ("norm", "sqrt"))
        is_a_norm &= StepKind.PRODUCT not in self.segment.kinds
        if self.precision.is_half or not is_a_norm or sample.actual.dtype.kind != "f":
            return 0.0
        truth = expected.truth[position]
        slope = error_and_slope(sample.actual, truth)[1]
        errors, slopes = zip(
            *(error_and_slope(truth + move, truth) for move in expected.departures[position][:DRAWS]), strict=True
        )
        # Equal inputs round alike, so a sound error may be all slope. It is then no larger than a draw's.
        limit = explained_alone(self.precision) + errors[0] + _SLOPE_MARGIN * math.sqrt(np.mean(np.square(slopes)))
        if len(sample.shape) > 1 and any("batch_norm" in name for name in self.segment.names):
            limit += _DROPPED_SQUARES * (math.prod(sample.shape) / sample.shape[1] * self.precision.eps) ** 1.5
        return slope if truth.size >= _FEWEST_FOR_A_SLOPE and abs(slope) > limit else 0.0

    def _is_a_row_without_keys(self, sample: Sample, truth: np.ndarray, row: int) -> bool:
        """PyTorch's fused attention leaves such a row at zero, and a plain softmax does not."""
        is_attention = any("softmax" in name or "attention" in name for name in self.segment.names)
        return is_attention and sample.suspect.is_value and sample.actual[row].any() != truth[row].any()

    def _looks_like_tf32(self, in_tf32: Callable[[bool], Any], position: int, sample: Sample, truth: Any) -> bool:
        """Whether its errors are those of shortened factors, element by element. Only some products may have them."""
        if self.precision.compute != FLOAT32 or StepKind.PRODUCT not in self.segment.kinds:
            return False
        errors = np.nan_to_num(widen(sample.actual) - truth, posinf=0, neginf=0)
        for truncates in (False, True):
            due = np.nan_to_num(in_tf32(truncates)[position] - truth, posinf=0, neginf=0)
            if np.vdot(due, errors).real > _ALIKE * max(np.linalg.norm(errors), np.linalg.norm(due)) ** 2:
                return True
        return False
