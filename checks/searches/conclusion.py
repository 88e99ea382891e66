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
from checks.searches.subject import MOST_WORK, Subject
from checks.truth.blame import Seen, blame

_WEIGHT_OF_CONDITION = 4  # against oddness, for each power of two
_MOST_UNSETTLED = 1 / 4  # of the judged inputs. They tend to be the hard ones, so with more nothing is called stable.
_DEPENDS = 2  # times. An error that shrinks by more in a call of its own would not be reproduced.
_MOST_SHOWN = 8  # elements of an array


def concluded(subject: Subject, found: Errors, walked: Function | None, title: str) -> Digits:
    """`walked` is the function with its steps in its own dtypes, if they can be seen."""
    unsettled, found = int(found.is_unknown.sum()), found.take(~np.isnan(found.ulp))
    if unsettled > _MOST_UNSETTLED * len(found.rows) and not (found.unexplained > 1).any():
        raise UsageError(
            f"Only {len(found.rows):,} of {unsettled + len(found.rows):,} inputs could be judged: at the others, "
            "a loop or the truth takes too long. Give narrower bounds with `arg`, or a `reference=`."
        )
    if not len(found.rows):
        raise UsageError(
            f"{subject.function.name} has no finite true result at any input that was tried. "
            "Give an example inside its domain, and bounds with `arg`."
        )
    shown = _distinct([_at_the_worst(subject, found.take(group), walked) for group in _groups(subject, found)])
    first = subject.space.split(found.rows)[0]
    curve = np.stack(
        [first[np.arange(len(first)), abs(first).argmax(1)], _digits(subject, found.relative), _left(subject, found)], 1
    )
    variable = subject.space.variables[0]
    return dataclasses.replace(
        shown[0],
        also=tuple(shown[1:]),
        count=len(np.unique(found.rows, axis=0)),
        largest_ulp=float(found.ulp[np.isfinite(found.ulp)].max(initial=0)),
        _unsettled=unsettled,
        _was_cut_short=subject.work >= MOST_WORK,
        _title=title,
        _curve=curve,
        _axis=variable.name if variable.width == 1 else f"largest number in {variable.name}",
    )


def _groups(subject: Subject, found: Errors) -> list[np.ndarray]:
    """Inputs that are likely bad for different reasons: large and small ones, with and without a finite result."""
    is_unstable, is_finite = found.unexplained > 1, np.isfinite(found.ulp)
    if not is_unstable.any():
        return [~is_unstable]
    is_small = sum(np.log2(abs(own).max(1)) for own in subject.space.split(found.rows)) < 0
    groups = [
        is_unstable & (is_finite == finite) & (is_small == small) for finite in (True, False) for small in (True, False)
    ]
    return [group for group in groups if group.any()]


def _distinct(worst: list[Digits]) -> list[Digits]:
    """One for each step that is to blame, from the fewest right digits on. Of those with none, NaN comes last."""
    by_step: dict[Any, Digits] = {}
    for one in sorted(worst, key=lambda one: (one.digits if one.digits >= 1 else 0, math.isinf(one.ulp))):
        by_step.setdefault(one.origin and (one.origin.file, one.origin.line, one.origin.primitive), one)
    return list(by_step.values())


def _eps(subject: Subject) -> float:
    return max(variable.format.eps for variable in subject.space.variables)


def _digits(subject: Subject, relative: Any) -> Any:
    """No more than the format holds."""
    return -np.log10(np.clip(relative, _eps(subject) / 2, 1)) + 0.0


def _left(subject: Subject, found: Errors) -> np.ndarray:
    """The digits that one rounding of the input leaves. NaN where that was not worked out."""
    return _digits(subject, found.condition * _eps(subject) / 2)


def _at_the_worst(subject: Subject, found: Errors, walked: Function | None) -> Digits:
    is_stable = not found.unexplained.max() > 1
    if found.has_lost_all.any():  # the clearest of them: it has a small condition number, and is not odd
        scores = subject.space.oddness(found.rows) + _WEIGHT_OF_CONDITION * np.log2(1 + found.condition)
        worst = np.where(found.has_lost_all, scores, np.inf).argmin()
    else:
        worst = found.ulp.argmax()
    there = found.take(worst)
    operands = subject.operands_at(there.rows)
    origin = None
    if walked and not is_stable:
        output = subject.outputs[there.output]
        index = np.unravel_index(there.element, subject.shapes[there.output])
        seen = Seen(complex(there.actual), complex(there.truth))
        origin = blame(walked, subject.quantity, operands, output, tuple(map(int, index)), seen)
    text = ""
    if not is_stable and (alone := errors.ulp_alone(subject, there.rows)) < there.ulp / _DEPENDS:
        text = f". That depends on the other numbers in the call: by itself, it is off by {alone:.3g} ULP"
    condition = there.condition
    if np.isnan(condition):
        condition = errors.conditions(subject, there.rows[None])[there.output][0]
    inputs = [operands.arrays[variable.position] for variable in subject.space.variables]
    plain = [x.item() if x.size == 1 else x for x in inputs]
    return Digits(
        stable=is_stable,
        ulp=float(there.ulp),
        digits=float(_digits(subject, there.relative)),
        worst_input=plain[0] if len(plain) == 1 else tuple(plain),
        condition=float(condition),
        origin=origin,
        count=1,
        largest_ulp=float(there.ulp) if math.isfinite(there.ulp) else 0.0,
        _there=_text(subject, inputs, there) + text,
    )


def _text(subject: Subject, inputs: list[np.ndarray], there: Errors) -> str:
    variables = subject.space.variables
    given = ", ".join(f"{variable.name} = {_shown(x)}" for variable, x in zip(variables, inputs, strict=True))
    dtype = next(x.dtype for x in inputs if is_floating(x))
    is_real = not (there.actual.imag or there.truth.imag)
    actual, truth = (number(x.real if is_real else x, dtype) for x in (there.actual, there.truth))
    which = ""
    if len(subject.outputs) > 1:
        is_a_value, output = not subject.quantity.takes_cotangents, int(there.output)
        which = f" in output {subject.outputs[output]}" if is_a_value else f" for {variables[output].name}"
    return f"at {given}: it gives {actual}{which}, and {truth} is right"


def _shown(x: np.ndarray) -> str:
    numbers = [number(one, x.dtype) for one in x.ravel()[:_MOST_SHOWN]]
    if x.size == 1:
        return numbers[0]
    return f"[{', '.join(numbers)}{', ...' if x.size > _MOST_SHOWN else ''}]"
