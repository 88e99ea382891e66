"""`compare`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.errors import UsageError, needing_room
from checks.core.formats import parse_precision
from checks.frameworks.registry import part_of
from checks.frameworks.subjects import meeting_for, subjects_of
from checks.frameworks.watching import Watchable
from checks.models.comparing import outcome_of
from checks.models.comparison import Comparison, comparison_of
from checks.models.pair import Pair

_ORDERS = (0, 1, 2)


def compare(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    order: int = 1,
    precision: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Comparison:
    """Say whether two models differ by more than rounding explains, and name the first layer that is wrong by itself.

    Each is a PyTorch or JAX function or module, and is called with `*args, **kwargs`. They may differ in dtype, device,
    compilation or fused layers. `order` is 0 for values alone, 1 for gradients too, and 2 for second derivatives.
    `precision` declares reduced precision that the candidate's dtypes do not show, such as "tf32". `names` maps paths
    of the candidate's modules to the reference's, where neither path nor order and shape tell.

    If the candidate runs on several ranks of `torch.distributed`, every rank makes this call, and gets the same answer.
    """
    request = _Request(candidate, reference, args, kwargs, order, precision, names)
    meeting = meeting_for("compare", candidate, args, kwargs, reference)
    if meeting is None:
        return request.alone()
    if ranks := meeting.at_once(order=int(order != 0)):
        return request.on(ranks)
    try:
        found = request.alone()
    except UsageError:
        if ranks := meeting.after_a_failure():
            return request.on(ranks)
        raise
    if not found.ok and (ranks := meeting.after_a_failure(may_lack_a_collective=order < 2)):
        return request.on(ranks)
    return found


@dataclasses.dataclass(frozen=True)
class _Request:
    """The arguments of `compare`, as they were given."""

    candidate: Callable[..., Any]
    reference: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    order: int
    precision: str | None
    names: Mapping[str, str] | None

    def alone(self) -> Comparison:
        ours, theirs = self._subjects()
        with contextlib.closing(ours):
            return self._judged(ours, theirs)

    def on(self, ranks: Any) -> Comparison:
        """Every rank runs the candidate. Rank 0 runs the reference, on the arguments of all, and judges."""
        on_ranks, ours = part_of("torch", "on_ranks"), ranks.each(self._subjects)[0]
        if max(ranks.exchange(self.order)) > 1:
            raise UsageError("Second derivatives cannot be compared on several ranks. Pass order=1.")
        args, kwargs = on_ranks.arguments_of_all(ranks, (self.args, self.kwargs or {}))
        candidate = on_ranks.OnEveryRank(ranks, ours)

        def judge() -> Comparison:
            on_ranks.require_one_process(self.reference, args, kwargs, self.order)
            theirs = dataclasses.replace(self, args=args, kwargs=kwargs)._subjects()[1]
            return self._judged(candidate, theirs)

        with contextlib.closing(ours):
            return candidate.led(judge)

    def _subjects(self) -> list[Watchable]:
        """Raises for a bad argument."""
        parse_precision(self.precision)
        if self.order not in _ORDERS:
            raise UsageError(
                f"`order` must be 0 (values), 1 (gradients too) or 2 (second derivatives), not {self.order!r}."
            )
        if self.names is not None and not _maps_paths(self.names):
            raise UsageError('`names` must map the candidate\'s paths to the reference\'s, as in {"blocks": "h"}.')
        functions = {"The candidate": self.candidate, "The reference": self.reference}
        ours, theirs = subjects_of(functions, self.args, self.kwargs)
        ours.adapt_to(theirs)
        theirs.adapt_to(ours)
        return [ours, theirs]

    def _judged(self, ours: Watchable, theirs: Watchable) -> Comparison:
        with needing_room("The comparison"), np.errstate(all="ignore"):
            pair = Pair(ours, theirs, parse_precision(self.precision), self.names or {})
            outcome = outcome_of(pair, int(self.order))
        return comparison_of(outcome, f"{ours.name} against {theirs.name}")


def _maps_paths(names: Any) -> bool:
    return isinstance(names, Mapping) and all(isinstance(path, str) for pair in names.items() for path in pair)
