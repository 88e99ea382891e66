"""What a run owes its user. Each item ends as judged, or with the reason why it was not.

An item that is left becomes a result with the symptom UNJUDGED, and `Report.ok` is false for a run that has one.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from checks.core.result import UNJUDGED, Observation
from checks.core.words import Quantity, Verdict
from checks.judge.marks import Mark
from checks.judge.summary import Summary

NO_POWER = "rounding alone can move it so far that all zeros would have passed."
_NO_TRUTH = "it has no stable truth, as where a value is not finite, or rounding decides which score is largest."
_NOT_REACHED = "no check reached it."


class Item(NamedTuple):
    """An output, a gradient, a buffer that is written, or a hand-written rule."""

    quantity: Quantity
    name: str  # as a sentence calls it
    device: str = ""


class Due:
    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._reasons: dict[Item, str] = dict.fromkeys(items, _NOT_REACHED)  # of those that are still open
        self._zero: set[Item] = set()  # their truth was zero where it was looked at
        self._kept_away: dict[Item, str] = {}

    def judged(self, item: Item) -> None:
        """It was held so closely that all zeros would have failed, or a fault was found in it."""
        self._reasons.pop(item, None)

    def not_wanted(self, item: Item) -> None:
        """It turns out that nobody has asked for it. The report states the gap."""
        self._reasons.pop(item, None)

    def not_judged(self, item: Item, reason: str) -> None:
        """A later check may still judge it."""
        if item in self._reasons:
            self._reasons[item] = reason

    def unless_judged(self, item: Item, reason: str) -> None:
        """One case has not run. That is the reason only if nothing else is known."""
        if self._reasons.get(item) == _NOT_REACHED:
            self._kept_away[item] = reason

    def note(self, item: Item, summary: Summary, eps: float, specials_count: bool = True) -> None:
        """What the judge has made of it in one case. With `specials_count`, a NaN or an infinity is a signal too."""
        is_held = summary.counts[Mark.NOT_HELD] < summary.counts.sum() or not summary.counts.any()
        if summary.is_sharp(eps) or summary.counts[Mark.INACCURATE :].any():
            self.judged(item)
        elif summary.has_signal:
            self.not_judged(item, NO_POWER)
        elif is_held and not summary.is_erratic:
            if specials_count or not summary.has_specials:
                self._zero.add(item)
        elif self._reasons.get(item) == _NOT_REACHED:
            self.not_judged(item, _NO_TRUTH)

    def forget_unreached(self) -> None:
        """For a run of a few cases that the user has picked. Those need not reach everything."""
        self._reasons = {item: why for item, why in self._reasons.items() if why not in (_NOT_REACHED, _NO_TRUTH)}

    def left(self) -> Iterator[tuple[Item, Observation]]:
        """A truth of zeros settles an item, unless another case has shown that it is not always zero."""
        for item, reason in self._reasons.items():
            if item not in self._zero or reason not in (_NOT_REACHED, _NO_TRUTH):
                reason = self._kept_away.get(item, reason) if reason == _NOT_REACHED else reason
                message = f"{item.name[0].upper()}{item.name[1:]} could not be judged: {reason}"
                yield item, Observation(Verdict.UNSUPPORTED, message=message, symptom=UNJUDGED)


def outputs(count: int, device: str = "") -> list[Item]:
    return [Item(Quantity.VALUE, "the value" if count == 1 else f"output {i}", device) for i in range(count)]


def gradient_of(name: str, device: str = "") -> Item:
    return Item(Quantity.GRAD, f"the gradient of {name}", device)
