"""Differences need float64 and eager code. These checks hold the code that the user runs to what they have shown."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from checks.core.case import Case
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported
from checks.core.formats import FLOAT32, TF32, Format
from checks.core.result import Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.model import Model
from checks.frameworks.steps import StepKind
from checks.gradients.checker import Checker
from checks.gradients.differences import Vector
from checks.gradients.point import Point
from checks.gradients.real_map import RealMap
from checks.models import runs

_NEAR_OVERFLOW = 1 / 4  # of the largest number: a gradient this large may overflow on its way
# An argument's gradient in its own dtype is looked into if it is this far from that in float64: by so many roundings,
# and at least by what differences in float32 can resolve.
_DEPARTURE, _LEAST_DEPARTURE = 16, 2.0**-12


def _products_format(model: Model, case: Case) -> Format | None:
    """A GPU may use TF32 for float32 products, and `assert_gradients` has no way to be told."""
    return TF32 if is_gpu(model.device) and StepKind.PRODUCT in model.survey(case.arrays).kinds else None


def _faults(model: Model, case: Case, quantity: Quantity, found: dict[str, Sequence[np.ndarray]]) -> list[Observation]:
    if model.are_identical(*found.values()):
        return []
    compared = runs.compare(model, case, quantity, found, _products_format(model, case))
    return [seen.but(evidence=seen.evidence[-1:]) for _, seen in compared if seen.verdict is Verdict.FAIL]


def values_in_other_modes(native: RealMap, point: Point) -> Iterator[Observation]:
    """The gradient is that of the plain value, so each mode must give this value."""
    model, case = native.model, native.case(point.arrays, point.cotangents)
    plain = model.run(case, Quantity.VALUE).values
    modes = {Mode.TRAINING: Quantity.GRAD}
    if model.has_inference_mode:
        modes[Mode.INFERENCE] = Quantity.VALUE
    for mode, quantity in modes.items():
        try:
            values = model.run(case, quantity, inference=mode is Mode.INFERENCE).values
        except Unsupported:
            continue
        faults = _faults(model, case, Quantity.VALUE, {"plain": plain, mode.name.lower(): values})
        if not faults and mode is Mode.TRAINING:
            faults = _faults_in_forward_mode(native, point, plain)
        yield from (seen.in_mode(mode) for seen in faults[:1])


def _faults_in_forward_mode(native: RealMap, point: Point, plain: Sequence[np.ndarray]) -> list[Observation]:
    case = native.case(point.arrays, tangents=[np.ones(x.shape) for x in point.arrays])
    try:
        values = native.model.run(case, Quantity.JVP).values
    except Unsupported:
        return []
    return _faults(native.model, case, Quantity.VALUE, {"plain": plain, "forward mode": values})


def compiled_gradient(native: RealMap, point: Point) -> list[Observation]:
    """Where compiled code gives the eager value, it must give the eager gradient."""
    model, eager, case = native.model, native.model.uncompiled(), native.case(point.arrays, point.cotangents)
    if eager is None:
        return []
    outcomes = {"eager": eager.run(case, Quantity.GRAD), "compiled": model.run(case, Quantity.GRAD)}
    gradients = {label: runs.results_of(outcome, case, Quantity.GRAD) for label, outcome in outcomes.items()}
    faults = _faults(model, case, Quantity.GRAD, dict(gradients))
    if not faults or _faults(model, case, Quantity.VALUE, {label: one.values for label, one in outcomes.items()}):
        return []
    return [faults[0].but(message="The compiled gradient differs from the eager one, which is right.")]


def own_gradient(native: RealMap, point: Point) -> tuple[Vector, Vector]:
    """The gradient in the arguments' own dtypes, and in float64."""
    found = native.pull(point.arrays, point.cotangents)
    return np.concatenate([y.ravel() for y in found]), point.gradient(point.x)


def overflow(native: RealMap, point: Point, own: Vector, wide: Vector) -> list[Observation]:
    """In its own dtype a rule can overflow where in float64 it does not."""
    wrong = ~np.isfinite(own) & (np.abs(wide) < _NEAR_OVERFLOW * min(native.format.largest, FLOAT32.largest))
    if not wrong.any() or not point.is_defined or not all(np.isfinite(y).all() for y in native.values(point.arrays)):
        return []
    index = int(wrong.argmax())
    name, element = point.element(index)
    evidence = (f"{element}   gradient {own[index]}   in float64 {wide[index]:.7g}",)
    message = "The gradient is not finite in the arguments' own dtype, though the value is."
    return [Observation(Verdict.FAIL, Kind.NAN, message, argument=name, evidence=evidence)]


def other_path(native: RealMap, checker: Checker, own: Vector, wide: Vector) -> list[Observation]:
    """A function may take another path in its own dtype. If its gradient says so, differences are taken there too."""
    point = checker.point
    share, finite = max(_DEPARTURE * native.format.eps, _LEAST_DEPARTURE), np.isfinite(own) & np.isfinite(wide)
    gap, size = np.where(finite, own - wide, 0), np.where(finite, wide, 0)
    parts = [slice(span.start, span.stop) for span in point.spans]
    if all(np.linalg.norm(gap[part]) <= share * np.linalg.norm(size[part]) for part in parts):
        return []
    native = native.no_finer_than(_products_format(native.model, native.case(point.arrays)))
    there = Checker(dataclasses.replace(point, map=native), max(checker.rtol, share))
    seen = there.reverse_mode(there.point.gradient(point.x))
    if seen.kind is not Kind.INACCURATE:
        return []
    return [seen.but(message=f"In the arguments' own dtype, as it is run: {seen.message}")]
