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
from checks.frameworks.subjects import subjects_of
from checks.frameworks.watching import Observer, Plan, Tagged, Watchable
from checks.models import devices as two_devices
from checks.models.births import Lineage, is_spoiled
from checks.program.origin import Origin, fused, origin_in
from checks.program.step import Frame


class _ResultsOnly(Observer):
    """Looks at the results alone, which costs next to nothing."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self.is_spoiled = False
        self.may_hide_one = False  # integers do not show the NaN that decided them

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        self.is_spoiled |= any(map(is_spoiled, others)) or not all(self._numbers.is_finite(y.array) for y in results)
        has_floats = any(is_floating(y.array) for y in results)
        self.may_hide_one |= not has_floats or not all(is_floating(y.array) for y in results)
        return not self.is_spoiled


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
    comes first; `precision` declares reduced precision that is meant.
    """
    declared = parse_precision(precision)
    (subject,) = subjects_of({"The first argument": fn}, args, kwargs)
    subjects = [subject] if devices is None else two_devices.on_each(subject, devices, (1, 2))
    order = int(subject.wants_gradients())
    with contextlib.closing(subjects[-1]), np.errstate(all="ignore"):
        if len(subjects) == 2 and (origin := two_devices.compared(subjects, order, declared).origin):
            return origin
        return _birth_in(subjects[-1], order, definition_of(fn))


def _birth_in(subject: Watchable, order: int, definition: Frame) -> Origin | None:
    """Only if a plain run shows something is it run again, with every step watched."""
    plain = _ResultsOnly(subject.numbers)
    try:
        run = subject.run(Plan(order, observer=plain, sees_steps=False))
    except UsageError:
        raise
    except Exception as error:
        if origin := watched(subject, order, definition):
            return origin
        raise error
    if (plain.is_spoiled or plain.may_hide_one or run.failure) and (origin := watched(subject, order, definition)):
        return origin
    if run.failure:
        why = first_line(run.failure)
        warnings.warn(f"Only the forward pass of {subject.name} was searched. Its backward raised {why}", stacklevel=3)
    if plain.is_spoiled:
        message = "Its result is not finite, though every array in it is. Look at the arithmetic in Python or NumPy."
        return origin_in("python", (), False, message, definition)
    if compiled := run.visits.outermost_compiled():
        subject.run(Plan(order, compiled=compiled, compiles=True, observer=plain, sees_steps=False))
    if plain.is_spoiled:
        return fused(definition, compiled[0][0] if len(compiled) == 1 else "")
    return None


def watched(subject: Watchable, order: int, definition: Frame) -> Origin | None:
    """The birth that reaches its results, or that ends in an exception."""
    lineage = Lineage(subject.numbers, definition)
    try:
        failure = subject.run(Plan(order, observer=lineage)).failure
    except UsageError:
        raise
    except Exception as error:
        failure = error
    if failure and not lineage.origin:
        return lineage.before_an_exception(first_line(failure))
    return lineage.origin
