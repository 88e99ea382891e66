"""From the errors at all the inputs that were tried to the one input that is shown."""

import dataclasses
import math
from typing import Any

import numpy as np

from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.frameworks.function import Function
from checks.judge.evidence import number
from checks.searches import errors
from checks.searches.errors import Errors
from checks.searches.outcome import Digits
from checks.searches.subject import Subject
from checks.truth.blame import Seen, blame

_ALL_LOST = 0.9  # a relative error from which on one input is as bad as another
_MOST_SHOWN = 8  # elements of an array


def concluded(subject: Subject, found: Errors, walked: Function | None, title: str) -> Digits:
    """`walked` is the function with its steps in its own dtypes, if they can be seen."""
    found = found.take(~np.isnan(found.ulp))
    if not len(found.rows):
        raise UsageError(
            f"{subject.function.name} has no finite true result at any input that was tried. "
            "Give an example inside its domain, and bounds with `arg`."
        )
    is_unstable, is_finite = found.unexplained > 1, np.isfinite(found.ulp)
    groups = [is_unstable & is_finite, is_unstable & ~is_finite] if is_unstable.any() else [~is_unstable]
    shown = [_at_the_worst(subject, found.take(group), walked) for group in groups if group.any()]
    if shown[0].digits >= 1:  # then a NaN is worse
        shown.reverse()
    first = subject.space.split(found.rows)[0]
    curve = np.stack(
        [first[np.arange(len(first)), abs(first).argmax(1)], _digits(subject, found.relative), _left(subject, found)], 1
    )
    variable = subject.space.variables[0]
    return dataclasses.replace(
        shown[0],
        also=shown[1] if len(shown) > 1 else None,
        count=len(np.unique(found.rows, axis=0)),
        largest_ulp=float(found.ulp[is_finite].max(initial=0)),
        _title=title,
        _curve=curve,
        _axis=variable.name if variable.width == 1 else f"largest number in {variable.name}",
    )


def _eps(subject: Subject) -> float:
    return max(variable.format.eps for variable in subject.space.variables)


def _digits(subject: Subject, relative: Any) -> Any:
    """No more than the format holds."""
    return -np.log10(np.clip(relative, _eps(subject) / 2, 1)) + 0.0


def _left(subject: Subject, found: Errors) -> np.ndarray:
    """The digits that one rounding of the input leaves. NaN where that was not worked out."""
    return _digits(subject, found.condition * _eps(subject) / 2)


def _at_the_worst(subject: Subject, found: Errors, walked: Function | None) -> Digits:
    has_lost_all = found.relative >= _ALL_LOST
    is_stable = not found.unexplained.max() > 1
    if has_lost_all.any() and not is_stable:  # the clearest of them: it has a small condition number, and is not odd
        worst = np.where(
            has_lost_all, subject.space.oddness(found.rows) + 4 * np.log2(1 + found.condition), np.inf
        ).argmin()
    else:
        worst = found.ulp.argmax()
    there = found.take(worst)
    operands = subject.operands_at(there.rows)
    origin = None
    if walked and not is_stable:
        output = subject.outputs[there.output]
        index = np.unravel_index(there.element, subject.truth(there.rows[None])[there.output].nearest.shape[1:])
        origin = blame(
            walked, subject.quantity, operands, output, tuple(map(int, index)), Seen(there.actual, there.truth)
        )  # type: ignore[arg-type]
    inputs = [operands.arrays[variable.position] for variable in subject.space.variables]
    plain = [x.item() if x.size == 1 else x for x in inputs]
    return Digits(
        stable=is_stable,
        ulp=float(there.ulp),
        digits=float(_digits(subject, there.relative)),
        worst_input=plain[0] if len(plain) == 1 else tuple(plain),
        condition=float(errors.conditions(subject, there.rows[None])[there.output][0]),
        origin=origin,
        count=1,
        largest_ulp=float(there.ulp) if math.isfinite(there.ulp) else 0.0,
        _there=_text(subject, inputs, there),
    )


def _text(subject: Subject, inputs: list[np.ndarray], there: Errors) -> str:
    variables = subject.space.variables
    given = ", ".join(f"{variable.name} = {_shown(x)}" for variable, x in zip(variables, inputs, strict=True))
    dtype = next(x.dtype for x in inputs if is_floating(x))
    is_real = not (there.actual.imag or there.truth.imag)
    actual, truth = (number(x.real if is_real else x, dtype) for x in (there.actual, there.truth))
    which = ""
    if len(subject.outputs) > 1:
        is_a_value = not subject.quantity.takes_cotangents
        which = f" in output {subject.outputs[there.output]}" if is_a_value else f" for {variables[there.output].name}"
    return f"at {given}: it gives {actual}{which}, and {truth} is right"


def _shown(x: np.ndarray) -> str:
    numbers = [number(one, x.dtype) for one in x.ravel()[:_MOST_SHOWN]]
    if x.size == 1:
        return numbers[0]
    return f"[{', '.join(numbers)}{', ...' if x.size > _MOST_SHOWN else ''}]"
