"""`locate`."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.errors import UsageError, first_line
from checks.core.formats import is_floating, parse_precision
from checks.frameworks.layers import definition_of
from checks.frameworks.numbers import Numbers
from checks.frameworks.subjects import meeting_for, of_all, on_each, run_of, subjects_of
from checks.frameworks.watching import Observer, Plan, Tagged, Watchable
from checks.models import devices as two_devices
from checks.models.births import Lineage, is_spoiled
from checks.program.origin import Origin, fused, origin_in
from checks.program.step import Frame


class _ResultsOnly(Observer):
    """Looks at the results alone, which costs next to nothing."""

    def __init__(self, numbers: Numbers, always_goes_on: bool) -> None:
        self._numbers, self._always_goes_on = numbers, always_goes_on
        self.is_spoiled = False
        self.may_hide_one = False  # integers do not show the NaN that decided them

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        self.is_spoiled |= any(map(is_spoiled, others)) or not all(self._numbers.is_finite(y.array) for y in results)
        has_floats = any(is_floating(y.array) for y in results)
        self.may_hide_one |= not has_floats or not all(is_floating(y.array) for y in results)
        return self._always_goes_on or not self.is_spoiled


def locate(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    devices: Any = None,
    precision: str | None = None,
) -> Origin | None:
    """Find the operation that makes a NaN or infinity which reaches the output of `fn(*args, **kwargs)`, or None.

    For a JAX gradient, pass `jax.grad(loss)`. For PyTorch, the backward pass is searched too if an argument or a
    parameter requires a gradient. With two `devices`, the first operation at which they part by more than rounding
    comes first; `precision` declares reduced precision that is meant. If `fn` uses collectives, every rank
    makes this call.
    """
    meeting = meeting_for("locate", fn, args, kwargs)
    ranks = meeting and meeting.at_once(order=None)
    declared = on_each(ranks, lambda: parse_precision(precision))
    (subject,) = on_each(ranks, lambda: subjects_of({"The first argument": fn}, args, kwargs))
    if ranks and any(of_all(ranks, devices is not None)):
        raise UsageError("A function that runs on several ranks cannot be moved to other devices. Leave `devices` out.")
    subjects = [subject] if devices is None else two_devices.on_each(subject, devices, (1, 2))
    order = int(any(of_all(ranks, subject.wants_gradients())))
    with contextlib.closing(subjects[-1]), np.errstate(all="ignore"):
        if len(subjects) == 2 and (origin := two_devices.compared(subjects, order, declared).origin):
            return origin
        return _birth_in(subjects[-1], order, definition_of(fn), ranks)


def _birth_in(subject: Watchable, order: int, definition: Frame, ranks: Any) -> Origin | None:
    """Only if a plain run shows something is it run again, with every step watched."""
    plain = _ResultsOnly(subject.numbers, always_goes_on=bool(ranks))
    try:
        run = run_of(subject, Plan(order, observer=plain, sees_steps=False), ranks)
    except UsageError:
        raise
    except Exception as error:
        if origin := watched(subject, order, definition, ranks):
            return origin
        raise error
    is_suspect = any(of_all(ranks, plain.is_spoiled or plain.may_hide_one or bool(run.failure)))
    if is_suspect and (origin := watched(subject, order, definition, ranks)):
        return origin
    if run.failure:
        why = first_line(run.failure)
        warnings.warn(f"Only the forward pass of {subject.name} was searched. Its backward raised {why}", stacklevel=3)
    if any(of_all(ranks, plain.is_spoiled)):
        message = "Its result is not finite, though every array in it is. Look at the arithmetic in Python or NumPy."
        return origin_in("python", (), False, message, definition)
    compiled = run.visits.outermost_compiled()
    if any(of_all(ranks, compiled)):
        run_of(subject, Plan(order, compiled=compiled, compiles=True, observer=plain, sees_steps=False), ranks)
    if any(of_all(ranks, plain.is_spoiled)):
        return fused(definition, compiled[0][0] if len(compiled) == 1 else "")
    return None


def watched(subject: Watchable, order: int, definition: Frame, ranks: Any = None) -> Origin | None:
    """The birth that reaches its results, or that ends in an exception. Of several ranks', a forward one is first."""
    lineage = Lineage(subject.numbers, definition, ranks and ranks.rank)
    try:
        failure = run_of(subject, Plan(order, observer=lineage), ranks).failure
    except UsageError:
        raise
    except Exception as error:
        failure = error
    own = lineage.origin or (lineage.before_an_exception(first_line(failure)) if failure else None)
    return min(filter(None, of_all(ranks, own)), key=lambda origin: origin.phase == "backward", default=None)
