"""`assert_devices_agree`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import several
from checks.core.case import GIVEN, Case
from checks.core.devices import parse_device
from checks.core.errors import Unsupported, UsageError, describe, first_line
from checks.core.formats import Format, parse_precision
from checks.core.result import Observation, Result, between
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.frameworks.model import Model
from checks.frameworks.registry import model_of
from checks.judge import agreement
from checks.models import divergence, runs
from checks.models.origin import Origin, fused
from checks.report.report import Report, require_ok


def on_devices(model: Model, given: Any, counts: Sequence[int]) -> list[Model]:
    devices = sorted(set(map(parse_device, several(given, "devices"))))
    if len(devices) not in counts:
        raise UsageError(f'`devices` must name two different devices, such as ("cpu", "gpu"), not {given!r}.')
    return [model.on(device) for device in devices]


def run_in_place(model: Model, case: Case, quantity: Quantity) -> Outcome:
    outcome = model.run(case, quantity)
    if case.arrays and outcome.places and model.device not in outcome.places:
        raise UsageError(
            f"{model.name} computed on {outcome.places[0]} when given arrays on {model.device}. Do not pin a device."
        )
    return outcome


@dataclasses.dataclass
class Runs:
    """A model's outcomes on each of its devices, for the value and, if it has one, for the gradient."""

    models: Sequence[Model]
    case: Case
    values: list[Outcome]
    gradients: list[Outcome]
    no_gradient: str = ""  # why there is none, if one was asked for

    @classmethod
    def of(cls, models: Sequence[Model], with_gradients: bool, run: Callable[..., Outcome] = run_in_place) -> "Runs":
        case = Case(GIVEN, models[0].given_arrays())
        found = cls(models, case, [run(model, case, Quantity.VALUE) for model in models], [])
        found.case = runs.case_for(case.arrays, found.values[0].values, seed=0)
        shapes = {tuple(y.shape for y in outcome.values) for outcome in found.values}
        try:
            if with_gradients and len(shapes) == 1:
                found.gradients = [run(model, found.case, Quantity.GRAD) for model in models]
        except Unsupported as error:
            found.no_gradient = first_line(error)
        return found

    @property
    def quantity(self) -> Quantity:
        return Quantity.GRAD if self.gradients else Quantity.VALUE

    def compared(self, declared: Format | None) -> Iterator[Result]:
        """Of two devices."""
        model, devices = self.models[0], [model.device for model in self.models]
        topic, count = runs.topic_of(model), len(self.values[0].values)
        outputs = [f"output {i}" if count > 1 else "" for i in range(count)] or [""]
        found = []
        for quantity, outcomes in ((Quantity.VALUE, self.values), (Quantity.GRAD, self.gradients)):
            names = outputs if quantity is Quantity.VALUE else [leaf.name for leaf in model.call.arrays]
            arrays = [runs.results_of(outcome, self.case, quantity) for outcome in outcomes]
            found += [(quantity, seen.but(argument=names[i])) for i, seen in self._compare(quantity, arrays, declared)]
        if self.gradients and not any(seen.verdict.is_fault for quantity, seen in found if quantity is Quantity.VALUE):
            found += self._in_training(outputs, declared)
        if self.no_gradient:
            found.append((Quantity.GRAD, Observation.unsupported(self.no_gradient)))
        return (topic.result(GIVEN, quantity, between(*devices), seen) for quantity, seen in found)

    def _in_training(self, names: Sequence[str], declared: Format | None) -> list[tuple[Quantity, Observation]]:
        pairs = zip(self.values, self.gradients, strict=True)
        if all(self.models[0].are_identical(plain.values, training.values) for plain, training in pairs):
            return []
        found = self._compare(Quantity.VALUE, [outcome.values for outcome in self.gradients], declared)
        faults = [seen.but(argument=names[i]) for i, seen in found if seen.verdict.is_fault]
        return [(Quantity.VALUE, seen.in_mode(Mode.TRAINING)) for seen in faults]

    def _compare(
        self, quantity: Quantity, arrays: Sequence[Sequence[np.ndarray]], declared: Format | None
    ) -> Iterator[tuple[int, Observation]]:
        if not arrays:
            return
        labelled = {model.device: own for model, own in zip(self.models, arrays, strict=True)}
        for index, seen in runs.compare(self.models[0], self.case, quantity, labelled, declared):
            if seen.verdict is Verdict.FAIL:
                message = seen.message if seen.kind in (Kind.SHAPE, Kind.DTYPE) else agreement.DIFFER
                seen = seen.but(kind=Kind.DEVICES, message=message, evidence=seen.evidence[-1:])
            yield index, seen

    def where_they_part(self, quantity: Quantity, declared: Format | None) -> Origin:
        found = divergence.find(self.models, self.case, quantity, declared)
        return found or fused(self.models[0].definition, "the devices agree")


def _run_or_fail(model: Model, case: Case, quantity: Quantity) -> Outcome:
    try:
        return run_in_place(model, case, quantity)
    except (Unsupported, UsageError):
        raise
    except Exception as error:
        raise AssertionError(f"{model.name} raised on {model.device}: {describe(error)}") from error


def assert_devices_agree(
    fn: Callable[..., Any], *args: Any, devices: Any = ("cpu", "gpu"), precision: str | None = None
) -> Report:
    """Raise AssertionError if the values or gradients of `fn(*args)` differ between two devices by more than rounding.

    `fn` is a JAX function, or a PyTorch function or module; arguments and parameters are copied to each device. The
    failure names the first operation that differs. `precision` declares reduced precision that is meant.
    """
    __tracebackhide__ = True
    declared = parse_precision(precision)
    with model_of(fn, args) as model, np.errstate(all="ignore"):
        model.require_arrays()
        found = Runs.of(on_devices(model.only_where_wanted(), devices, (2,)), True, _run_or_fail)
        report = Report(list(found.compared(declared)))
        if report.failures:
            first = report.failures[0]
            quantity = Quantity.VALUE if first.quantity == Quantity.VALUE and not first.symptom else Quantity.GRAD
            raise AssertionError(f"{report}\nThey first part at {found.where_they_part(quantity, declared)}")
    if not any(result.elements for result in report.results):
        raise UsageError(f"{model.name} returned no array, so there is nothing to compare.")
    return require_ok(report)
