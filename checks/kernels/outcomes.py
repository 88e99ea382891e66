"""Reads what a kernel has returned: the arrays that are to be judged, and what it did wrong besides computing them."""

from collections.abc import Sequence
from typing import Any

from checks.core.call import Role
from checks.core.formats import is_floating
from checks.core.result import OVERRUN, Observation
from checks.core.words import Kind, Quantity
from checks.frameworks.function import Outcome, zeros_for_missing
from checks.judge import assertions
from checks.judge.verdict import fault_of_form
from checks.kernels.subject import Subject, is_blank
from checks.truth.expected import Expected


def side_effects(subject: Subject, outcome: Outcome, expected: Expected) -> list[Observation]:
    """Results on the wrong device, and writes to memory that is not the kernel's to write to."""
    found = []
    if problem := assertions.wrong_place(outcome.places, subject.device):
        found.append(fault_of_form(Kind.DEVICE, problem, expected))
    call = subject.function.call
    names = {call.names[i] if i < len(call.arrays) else "the cotangent": i for i in outcome.overwritten}
    for name, position in names.items():
        message, symptom = f"The subject wrote to {name}, or just past it.", name
        if call.may_write(position):
            message, symptom = f"The subject wrote just past {name}, or between its rows.", OVERRUN
        found.append(fault_of_form(Kind.OVERWRITTEN, message, expected).but(symptom=symptom))
    for shape in outcome.overruns[:1]:
        message = f"The subject wrote past the end of an array of shape {shape} that it had allocated."
        found.append(fault_of_form(Kind.OVERWRITTEN, message, expected).but(symptom=OVERRUN))
    return found


def values_of(outcome: Outcome, value: Expected) -> list[Any]:
    """With None for the outputs that a kernel may leave out, if it does."""
    found: list[Any] = list(outcome.values)
    optional = value.spec.outputs.optional
    if len(found) + len(optional) == len(value.like):
        for index in sorted(optional):
            found.insert(index, None)
    return found


def without_gradient(subject: Subject, values: Sequence[Any], value: Expected) -> list[int]:
    """The optional outputs that the kernel leaves out, or gives without a gradient."""
    optional = value.spec.outputs.optional
    if not optional or len(values) != len(value.like):
        return []
    if any(y is None for y in values):
        return list(optional)
    detached = subject.detached_values()
    return [index for index in optional if index in detached]


def derivatives_of(subject: Subject, outcome: Outcome, expected: Expected) -> list[Any]:
    """One that is left out counts as zero. It is None for a target that the kernel never differentiates."""
    if expected.quantity is Quantity.JVP and expected.spec.outputs.optional:
        return _tangents(subject, outcome, expected)
    if len(outcome.derivatives) != len(expected.like):
        return list(outcome.derivatives)
    found: list[Any] = list(zeros_for_missing(outcome.derivatives, expected.like))
    projected, backend = subject.job.truth.projected, expected.backend
    for index, position in enumerate(expected.positions):
        if position in projected and found[index].shape == expected.like[index].shape:
            with backend.scope():
                found[index] = projected[position].project(backend.xp, found[index]).astype(found[index].dtype)
        if expected.quantity is Quantity.GRAD:
            is_fixed = subject.function.call.arrays[position].role is Role.FIXED
            is_never_given = not subject.differentiates(position) and is_blank(outcome.derivatives[index])
            if is_fixed or is_never_given or position in outcome.left_out:
                found[index] = None
    return found


def _tangents(subject: Subject, outcome: Outcome, expected: Expected) -> list[Any]:
    """One for each floating output of an op with optional ones. It is None where the kernel gives none."""
    values, given = values_of(outcome, expected.value), iter(outcome.derivatives)
    left_out = without_gradient(subject, values, expected.value)
    found: list[Any] = []
    for index, y in enumerate(values):
        if y is None and is_floating(expected.value.like[index]):
            found.append(None)
        elif y is not None and is_floating(y):
            own = next(given)
            found.append(None if index in left_out else zeros_for_missing([own], [y])[0])
    return found
