"""`assert_devices_agree`: a comparison of a function with itself."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import several
from checks.core.devices import parse_device
from checks.core.errors import UsageError, describe, needing_room
from checks.core.formats import Format, is_floating, parse_precision
from checks.core.result import Result, Topic, between
from checks.core.words import Kind, Verdict
from checks.frameworks.layers import WHOLE, Side
from checks.frameworks.subjects import subjects_of
from checks.frameworks.watching import Watchable
from checks.judge import agreement
from checks.models.comparing import Compared, outcome_of
from checks.models.owed import results_of
from checks.models.pair import Pair, Raised
from checks.report.report import Report, require_ok


def on_each(subject: Watchable, given: Any, counts: Sequence[int]) -> list[Watchable]:
    devices = sorted(set(map(parse_device, several(given, "devices"))))
    if len(devices) not in counts:
        raise UsageError(f'`devices` must name two different devices, such as ("cpu", "gpu"), not {given!r}.')
    return [subject.on(device) for device in devices]


def compared(subjects: Sequence[Watchable], order: int, declared: Format | None) -> Compared:
    first, second = subjects
    with contextlib.closing(second), needing_room("The comparison"), np.errstate(all="ignore"):
        return outcome_of(Pair(second, first, declared, is_mutual=True), order)


def _results(outcome: Compared, subjects: Sequence[Watchable]) -> Iterator[Result]:
    """One for each result and gradient, and for whatever else did not pass."""
    run, devices = outcome.alignment.reference, between(*(subject.device for subject in subjects))
    dtypes = [subjects[0].numbers.dtype_of(leaf.value).name for leaf in run.leaves if is_floating(leaf.value)]
    topic = Topic(subjects[0].name, subjects[0].framework, dtypes[0] if dtypes else "")
    outputs = list(run.visits.whole.on(Side.OUTPUT))
    for finding, result in results_of(outcome, topic, devices):
        if finding is None or result.verdict is Verdict.UNSUPPORTED:
            yield result
            continue
        port = finding.crossing.port
        is_left_out = port.visit != WHOLE or (finding in outcome.compiled and result.verdict is Verdict.PASS)
        if is_left_out and result.verdict is not Verdict.FAIL:
            continue
        name = port.visit[0] or port.name
        if port.visit == WHOLE and port.name in outputs and port.side is Side.OUTPUT:
            name = f"output {outputs.index(port.name)}" if len(outputs) > 1 else ""
        if result.verdict is Verdict.FAIL:
            message = result.message if result.kind in (Kind.SHAPE, Kind.DTYPE) else agreement.DIFFER
            result = dataclasses.replace(result, kind=Kind.DEVICES, message=message, evidence=(), cause="")
        yield dataclasses.replace(result, argument=name, at=(0, *result.at) if result.at else ())


def assert_devices_agree(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    devices: Any = ("cpu", "gpu"),
    precision: str | None = None,
) -> Report:
    """Raise AssertionError if the values or gradients of `fn(*args)` differ between two devices by more than rounding.

    `fn` is a JAX function, or a PyTorch function or module; arguments and parameters are copied to each device. The
    failure names the first layer and operation that differ. `precision` declares reduced precision that is meant.
    """
    __tracebackhide__ = True
    declared = parse_precision(precision)
    (subject,) = subjects_of({"The first argument": fn}, args, kwargs)
    subjects = on_each(subject, devices, (2,))
    try:
        outcome = compared(subjects, 1, declared)
    except Raised as raised:
        raise AssertionError(
            f"{subject.name} raised on {raised.subject.device}: {describe(raised.error)}"
        ) from raised.error
    report = Report(list(_results(outcome, subjects)))
    if outcome.origin:
        raise AssertionError(f"{report}\nThey first part at {outcome.origin}")
    if not any(one.measured.seen.elements or one.verdict is Verdict.UNSUPPORTED for one in outcome.findings):
        raise UsageError(f"{subject.name} returned no array, so there is nothing to compare.")
    return require_ok(report)
