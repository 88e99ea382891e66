"""Judges one op of a run against float64, on the inputs that it got."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from checks.core.formats import Format, formats_of
from checks.core.result import Observation
from checks.core.words import Verdict
from checks.frameworks.watching import Watchable
from checks.models.measured import Measured, Suspect, precision_of
from checks.models.sample import Segment
from checks.models.segments import SegmentJudge
from checks.program.program import Program, Recording
from checks.program.step import Step, Tag

_UNSEEN = "What a kernel computes outside the framework has no float64 form to be held to; `verify` takes a reference."
_NO_FLOAT64 = "It has no float64 form to be held to."
_VECTORS = "Its vectors may have either sign, so only its singular values or eigenvalues were judged."
_UNORDERED = "The eigenvalues of a general matrix come in no fixed order, so no position has one right value."


def measure(
    subject: Watchable, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], declared: Format | None
) -> list[Measured]:
    """One for each output that can be judged. An op on integers alone has none, and nor has a random one."""
    formats = formats_of([*inputs, *outputs])
    if Tag.UNSEEN in step.tags:
        return [Measured.unsupported(_UNSEEN)]
    if Tag.UNORDERED in step.tags:
        return [Measured.unsupported(_UNORDERED)]
    filled = [i for i, y in enumerate(outputs) if math.prod(y.shape)]
    positions = [i for i in filled if i not in step.scratch]
    if not (formats and inputs and positions and step.op) or Tag.RANDOM in step.tags:
        return []
    recording = Recording()
    sources = recording.step(step, list(map(recording.argument, inputs)))
    segment = Segment(Program([sources[i] for i in positions]), subject.backend_beside(outputs[0]))
    precision = precision_of([*formats, declared if step.kind.adds_up else None])
    suspects = [Suspect(outputs[i], is_value=not step.place.backward) for i in positions]
    measured = SegmentJudge(segment, precision).judge(suspects)
    if segment.narrow_steps:
        return [Measured.unsupported(_NO_FLOAT64)]
    return (
        [*measured, Measured.unsupported(_VECTORS)]
        if Tag.HAS_VECTORS in step.tags and filled != positions
        else measured
    )


def observation(measured: Measured) -> Observation:
    seen = measured.seen
    if not seen.verdict.is_fault:
        return seen
    where = f"at {list(measured.place)}   " if measured.place else ""
    numbers = f"{where}expected {measured.numbers[1]}   got {measured.numbers[0]}"
    return seen.but(evidence=(numbers, *seen.evidence), at=(0, *measured.place))


def shrunk(
    subject: Watchable, step: Step, inputs: Sequence[Any], wrong: Measured, declared: Format | None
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


def _is_wrong(subject: Watchable, step: Step, inputs: Sequence[Any], declared: Format | None) -> bool:
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):  # the shapes no longer fit
        step, outputs = subject.again(step, inputs)
        found = measure(subject, step, inputs, outputs, declared)
        return any(one.seen.verdict is Verdict.FAIL for one in found)
    return False
