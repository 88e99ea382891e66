"""The giant case of a reference whose rows have no truth by themselves. An offset that wraps shows even so.

It points before its array, which kills the device, or leaves the end of the result unwritten.
"""

from typing import Any

from checks.core.case import Case
from checks.core.formats import is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.backend import Backend
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import judging_device
from checks.judge.backends import placed
from checks.kernels.subject import Subject, shapes_line

_NOT_JUDGED = (
    "Not checked: the numbers of more than 2^31 elements, since the reference's rows cannot be judged apart. "
    "The kernel ran at that size, and left no NaN."
)


def _has_nan(backend: Backend, settings: None, y: Any) -> Any:
    return backend.xp.isnan(y).any()


def without_a_truth(subject: Subject, case: Case) -> Observation:
    """Only results about as large as the arguments are looked at. A smaller one may be a sum, which can overflow."""
    backend, function = Device(judging_device(subject.device)), subject.function
    case = placed(case, backend, with_tangents=False)
    outcome = subject.run(case, Quantity.VALUE, Mode.POISONED if function.can_be_poisoned else None)
    if isinstance(outcome, Observation):
        return outcome
    large = [y for y in outcome.values if is_floating(y) and 2 * y.size >= max(x.size for x in case.arrays)]
    if not any(backend.run(_has_nan, None, y) for y in large):
        return Observation.remark(_NOT_JUDGED)
    message = "NaN from plain numbers, as if a part of the result were never written."
    evidence = shapes_line(function.call.names, tuple(x.shape for x in case.arrays))
    return Observation(Verdict.FAIL, Kind.NAN, message, evidence=(evidence,))
