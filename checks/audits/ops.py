"""Judges one op of a run against float64, on the inputs that it got."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from checks.core.formats import Format, formats_of
from checks.core.result import Observation
from checks.core.words import Verdict
from checks.frameworks.steps import Step
from checks.frameworks.watching import CUSTOM_KERNEL, VALUES_OF_A_DECOMPOSITION, Subject
from checks.models.measured import Measured, Suspect, precision_of
from checks.models.segments import SegmentJudge

_UNSEEN = "What a kernel computes outside the framework has no float64 form to be held to; `verify` takes a reference."
_NO_FLOAT64 = "It has no float64 form to be held to."
_VECTORS = "Its vectors may have either sign, so only its singular values or eigenvalues were judged."
_GENERAL_EIGENVALUES = ("eig", "aten.linalg_eig", "aten.linalg_eigvals", "aten._linalg_eigvals")
_UNORDERED = "The eigenvalues of a general matrix come in no fixed order, so no position has one right value."


def measure(
    subject: Subject, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], declared: Format | None
) -> list[Measured]:
    """One for each output that can be judged. An op on integers alone has none, and nor has a random one."""
    formats = formats_of([*inputs, *outputs])
    if step.name == CUSTOM_KERNEL:
        return [Measured.unsupported(_UNSEEN)]
    if step.name in _GENERAL_EIGENVALUES:
        return [Measured.unsupported(_UNORDERED)]
    found = subject.segment_of_step(step, inputs, outputs) if formats and inputs else None
    if found is None:
        return []
    (segment, positions), numbers = found, subject.numbers
    precision = precision_of([*formats, declared if step.kind.adds_up else None])
    suspects = [Suspect(outputs[i], is_value=not step.backward) for i in positions]
    measured = SegmentJudge(segment, precision, numbers).judge(suspects)
    if segment.lacks_float64:
        return [Measured.unsupported(_NO_FLOAT64)]
    if step.name in VALUES_OF_A_DECOMPOSITION and sum(math.prod(y.shape) > 0 for y in outputs) > 1:
        return [*measured, Measured.unsupported(_VECTORS)]
    return measured


def observation(measured: Measured) -> Observation:
    seen = measured.seen
    if not seen.verdict.is_fault:
        return seen
    where = f"at {list(measured.place)}   " if measured.place else ""
    numbers = f"{where}expected {measured.numbers[1]}   got {measured.numbers[0]}"
    return seen.but(evidence=(numbers, *seen.evidence), at=(0, *measured.place))


def shrunk(
    subject: Subject, step: Step, inputs: Sequence[Any], wrong: Measured, declared: Format | None
) -> Sequence[Any]:
    """The inputs of a wrong op, cut down along each axis of its result to the worst element, while it stays wrong."""
    shape = wrong.shape
    for axis, position in enumerate(wrong.place):
        fitting = [i for i, x in enumerate(inputs) if x.ndim == len(shape) and x.shape[axis] == shape[axis] > 1]
        if not fitting:
            continue
        for cut in (fitting, fitting[:1], fitting[-1:]):
            part = (*[slice(None)] * axis, slice(position, position + 1))
            smaller = [x[part] if i in cut else x for i, x in enumerate(inputs)]
            if _is_wrong(subject, step, smaller, declared):
                inputs = smaller
                break
    return inputs


def _is_wrong(subject: Subject, step: Step, inputs: Sequence[Any], declared: Format | None) -> bool:
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):  # the shapes no longer fit
        found = measure(subject, step, inputs, step.run(inputs), declared)
        return any(one.seen.verdict is Verdict.FAIL for one in found)
    return False
