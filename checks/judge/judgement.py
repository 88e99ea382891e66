"""What the judge found in one quantity of one case, and how it says so."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import FLOAT64
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.judge import conventions, evidence, statistics
from checks.judge.marking import mark_all, summarise
from checks.judge.marks import MESSAGES, Mark, Marked
from checks.judge.statistics import Pattern, percent
from checks.judge.summary import Summary
from checks.truth.expected import Expected
from checks.truth.stability import Stability

LARGEST_STORED = 1e300  # JSON has no infinity
AS_THE_REFERENCE = "as the reference"  # the name of the allowance that rests on a control
_FAR_OFF = 10  # times the truth; from here on, a percentage says less than the numbers themselves
_IN_DIGITS = 1e-6  # a smaller relative error in float64 is told in ULP and digits


@dataclasses.dataclass
class Judgement:
    expected: Expected
    summaries: Sequence[Summary]  # for each output
    marked: Sequence[Marked] = ()  # for each output, unless a device has judged it and kept no array
    faults: Sequence[Observation] = ()  # of shape and dtype
    first_output: int = 0  # which output `summaries` begins with
    actual: Sequence[Any] = ()  # what was judged
    allowances: tuple[str, ...] = ()  # the names of those that it needed
    is_as_the_reference: bool = False  # it fails, but so does the control
    stabilities: Sequence[Stability] = ()  # for each output, if the reference's formula has been found wanting
    unstable: tuple[Expected, np.ndarray] | None = None  # a case on the host, and elements for which it is far so

    @classmethod
    def of(cls, expected: Expected, marked: Sequence[Marked], first_output: int = 0, **more: Any) -> "Judgement":
        summaries = [summarise(m, expected, first_output + index) for index, m in enumerate(marked)]
        return cls(expected, summaries, marked, first_output=first_output, **more)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """For each mark."""
        return sum((summary.counts for summary in self.summaries), np.zeros(len(Mark), int))

    @property
    def units(self) -> float:
        return max((summary.units for summary in self.summaries), default=0.0)

    @property
    def at_kink(self) -> bool:
        return any(m.at_kink for m in self.marked)

    def needing(self, allowances: Iterable[str]) -> "Judgement":
        return dataclasses.replace(self, allowances=tuple(dict.fromkeys(allowances)))

    def waiving(self, index: int, why: str) -> "Judgement":
        """One output is a note, and no longer inaccurate."""
        summaries = [own.waived(why) if i == index else own for i, own in enumerate(self.summaries)]
        return dataclasses.replace(self, summaries=summaries)

    def without(self, places: Sequence[Any]) -> "Judgement":
        """These elements of each output no longer count for its statistics, unless they miss by themselves."""
        marked = self.marked or mark_all(self.actual, self.expected)
        for m, where in zip(marked, places, strict=True):
            m.remark(where & (m.marks <= int(Mark.LOOSE)), Mark.NOT_HELD)
        return Judgement.of(self.expected, marked)

    def of_output(self, index: int) -> "Judgement":
        own = slice(index, index + 1)
        parts: dict[str, Any] = {"summaries": self.summaries[own], "marked": self.marked[own], "actual": ()}
        return dataclasses.replace(self, first_output=self.first_output + index, **parts)

    def _pattern_of(self, index: int) -> Pattern | None:
        own, expected = self.summaries[index], self.expected
        if own.pattern:
            return own.pattern
        if own.gain:
            return statistics.pattern_of_a_gain(
                own.gain, expected.computation.tolerance(expected.like[self.first_output + index], False)
            )
        return (
            statistics.pattern_of(own.sums, expected.precision.eps, self.at_kink, expected.elementwise)
            if own.sums
            else None
        )

    @functools.cached_property
    def pattern(self) -> tuple[int, Pattern] | None:
        """The output whose statistics are worst, if any are amiss."""
        amiss = [(index, pattern) for index in range(len(self.summaries)) if (pattern := self._pattern_of(index))]
        return max(amiss, key=lambda pair: pair[1][:2], default=None)

    @functools.cached_property
    def inaccurate_outputs(self) -> list[int]:
        """Those that fail for the size of their errors, and for nothing else."""
        if self.worst < Mark.INACCURATE:
            return []
        return [i for i in range(len(self.summaries)) if self.of_output(i).worst is Mark.INACCURATE]

    @functools.cached_property
    def _worst_element(self) -> Mark:
        return Mark(int(np.flatnonzero(self.counts).max(initial=0)))

    @property
    def worst(self) -> Mark:
        if self.pattern is None:
            return self._worst_element
        return max(self._worst_element, Mark.INACCURATE if self.pattern[1].is_fault else Mark.BIASED)

    @property
    def is_rounded_once(self) -> bool:
        """Whether its statistics have found every element to be the nearest number to the truth."""
        return all(own.sums is None or not own.sums.misrounded for own in self.summaries)

    @property
    def has_failures(self) -> bool:
        """Whether any element fails by itself."""
        return bool(self.counts[Mark.INACCURATE :].any())

    @property
    def is_misshapen(self) -> bool:
        return any(fault.kind is Kind.SHAPE for fault in self.faults)

    @property
    def has_signal(self) -> bool:
        """Whether the truth is anything but zeros."""
        return any(summary.has_signal or summary.has_specials for summary in self.summaries)

    def _has_power(self, summary: Summary) -> bool:
        return summary.is_sharp(self.expected.precision.eps)

    @property
    def has_power(self) -> bool:
        """Whether a finite number was held so closely that zero would have failed."""
        return any(map(self._has_power, self.summaries))

    @property
    def _is_powerless(self) -> bool:
        if any(summary.has_specials for summary in self.summaries) or self.has_power:
            return False
        return self.has_signal or not self.counts[Mark.PASS]

    @property
    def verdict(self) -> Verdict | None:
        """Of the numbers. With no truth at all, there is no check."""
        if self.is_as_the_reference:
            return Verdict.NOTE
        if self.worst > Mark.SWAMPED:
            return self.worst.verdict
        if self.counts[Mark.PASS] or self.counts[Mark.SWAMPED]:
            return Verdict.NOTE if self._is_powerless else Verdict.PASS
        if self.counts[Mark.NOT_HELD] or self.is_misshapen:
            return None
        # No element was compared, which is enough only where an empty result is what the case is about.
        return Verdict.PASS if "empty" in self.expected.case.families else Verdict.UNSUPPORTED

    @property
    def only_a_pattern(self) -> bool:
        return self.worst > self._worst_element

    def worst_place(self) -> tuple[int, tuple[int, ...]]:
        """The output and the element that show the verdict best."""
        scores = [own.score + 1 if own.counts.any() else own.score for own in self.summaries]  # an empty one ranks last
        index = int(np.argmax(scores))
        if self.pattern and self.only_a_pattern:
            index = self.pattern[0]
        return index, self.summaries[index].place

    def _sensitivity(self) -> float:
        """Of its least closely held output, or 0 if that is not known."""
        eps = self.expected.precision.eps
        found = max((own.sensitivity(eps) for own in self.summaries if own.has_signal), default=math.inf)
        found += self.expected.stated_error
        return float(f"{found:.2g}") if found < 1 and not self.expected.case.extreme else 0.0

    def _gradients(self, names: Sequence[str]) -> tuple[str, ...]:
        """The arguments whose gradients were really checked."""
        if self.expected.quantity is not Quantity.GRAD:
            return ()
        pairs = zip(self.expected.positions[self.first_output :], self.summaries, strict=False)
        return tuple(names[i] for i, own in pairs if self._has_power(own) or own.counts[Mark.INACCURATE :].any())

    def _accuracy(self, names: Sequence[str]) -> dict[str, float]:
        """The rms error of each output or gradient, over that of one final rounding. None can be better than 1."""
        expected, found = self.expected, dict[str, float]()
        if not expected.reference.is_sharper_than(expected.precision.compute, expected.quantity):
            return found
        for index, (errors, best) in enumerate(own.squares for own in self.summaries):
            name = "value" if len(self.summaries) == 1 else f"value[{index}]"
            if best and expected.quantity in (Quantity.VALUE, Quantity.GRAD):
                ratio = float(f"{min(math.sqrt(errors / best), LARGEST_STORED):.3g}")
                found[names[expected.positions[index]] if expected.positions else name] = max(ratio, 1.0)
        return found

    def observation(self, returned: Mapping[str, Sequence[Any]]) -> Observation | None:
        """Of the numbers. `returned` holds what each device gave, for the evidence."""
        verdict, expected = self.verdict, self.expected
        if verdict is None:
            return None
        if verdict is Verdict.UNSUPPORTED:
            return Observation.unsupported("The result has no elements, so nothing was compared.")
        names = expected.reference.argument_names(len(expected.case.arrays))
        not_due = sum(int(own.counts.sum()) for x, own in zip(self.actual, self.summaries, strict=False) if x is None)
        seen = Observation(
            verdict,
            elements=int(self.counts.sum()) - not_due,
            unjudged=int(self.counts[Mark.NOT_HELD] + self.counts[Mark.SWAMPED]) - not_due,
            units=float(f"{min(self.units, LARGEST_STORED):.3g}"),
            sensitivity=self._sensitivity(),
            gradients=self._gradients(names),
            allowances=(*self.allowances, AS_THE_REFERENCE) if self.is_as_the_reference else self.allowances,
            accuracy=self._accuracy(names),
        )
        if verdict is Verdict.PASS:
            return seen
        own, place = self.worst_place()
        index, worst = own + self.first_output, max(self.worst, Mark.SWAMPED)
        message, *details = self._message(own)
        if expected.spec.output_names:
            message = f"In {expected.spec.output_names[index]}: {message}"
        if self.is_as_the_reference:
            message = f"{message} The reference itself does the same, when it is run as it is written."
        seen = seen.but(
            kind=worst.kind,
            message=message,
            argument=names[expected.positions[index]] if len(expected.positions) > 1 else "",
            at=(index, *place),
            error=_error(self.summaries[own]) if verdict is Verdict.FAIL else 0.0,
            wrong=int(self.counts[Mark.INACCURATE :].sum() if verdict is Verdict.FAIL else self.counts[worst]),
            evidence=(*evidence.show(expected, index, place, self.summaries[own].truth, returned), *details),
        )
        return seen.on_an_extreme_input() if expected.case.extreme else seen

    def _message(self, index: int) -> list[str]:
        """Of one output, in plain words, and then any detail."""
        summary, limit = self.summaries[index], self.expected.precision.limit
        if summary.waiver and self.worst is Mark.LOOSE:
            return [summary.waiver]
        if self.pattern and self.only_a_pattern:
            return [self.pattern[1].message, self.pattern[1].detail]
        if self.worst is Mark.CONVENTION:
            return [
                f"{MESSAGES[Mark.CONVENTION]} {conventions.text(self.marked, self.expected, index, summary.place)}."
            ]
        if self.worst is not Mark.INACCURATE or not summary.error > 0:
            return [MESSAGES[max(self.worst, Mark.SWAMPED)]]
        size = float(abs(summary.truth))
        if self.expected.precision.compute == FLOAT64 and summary.error < _IN_DIGITS * size:
            ulp = float(f"{summary.error / FLOAT64.gap(np, size):.3g}")
            digits = -math.log10(summary.error / size)
            message = f"Off by {ulp:,.0f} ULP at the worst element, which has {digits:.1f} right digits."
        elif summary.error < _FAR_OFF * size:
            message = f"Off by {percent(summary.error / size)} at the worst element."
        else:
            message = f"Off by {summary.error:.3g} at the worst element."
        if summary.units_there <= limit or not size:
            return [message]
        return [message, f"That is {summary.units_there:.3g} units, where rounding explains {limit}."]


def _error(summary: Summary) -> float:
    """A half type can be several per cent off within a few units, and an exact result has no unit at all."""
    if summary.gain and summary.gain.truths and not summary.counts[Mark.INACCURATE :].any():
        found = abs(summary.gain.products[0] / summary.gain.truths)
    elif summary.sums and summary.sums.truths:
        found = statistics.relative_error(summary.sums)
    else:
        found = 0.0 if summary.units else summary.error / (float(abs(summary.truth)) or 1.0)
    return float(f"{found:.3g}") if found < LARGEST_STORED else 0.0
