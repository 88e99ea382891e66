"""Differences need plain, eager code. These checks hold the other modes in which the user runs it to that."""

from collections.abc import Iterator, Sequence

import numpy as np

from checks.core.case import Case
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported
from checks.core.formats import TF32, Format, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.differences import runs
from checks.differences.own_dtype import allowed_departure
from checks.differences.real_map import Arrays, RealMap, to_real
from checks.program.step import StepKind

_FURTHER = 4  # two sound runs are at most so many times as far apart as the plain one is from float64


def products_format(native: RealMap) -> Format | None:
    """The format of its matrix products: a GPU may use TF32 for those of float32 without being asked."""
    return TF32 if is_gpu(native.model.device) and StepKind.PRODUCT in native.survey.kinds else None


class Modes:
    """The judge compares them. It would keep nine copies of a large model, which is held to `wide` by norms instead."""

    def __init__(self, native: RealMap, wide: RealMap | None, arrays: Arrays, cotangents: Arrays) -> None:
        self._native, self._wide, self._arrays, self._cotangents = native, wide, arrays, cotangents

    def _case(self) -> Case:
        return self._native.case(self._arrays, self._cotangents)

    def _values(self, quantity: Quantity, inference: bool = False) -> list[np.ndarray] | None:
        tangents = [np.ones_like(x) for x in self._arrays] if quantity is Quantity.JVP else []
        case = self._native.case(self._arrays, self._cotangents, tangents)
        try:
            return self._native.model.borrowing().run(case, quantity, inference).values
        except Unsupported:
            return None

    def values(self) -> Iterator[Observation]:
        """The gradient is that of the plain value, so each mode must give this value."""
        plain = self._values(Quantity.VALUE)
        others = [(Mode.TRAINING, "training", Quantity.GRAD), (Mode.TRAINING, "forward mode", Quantity.JVP)]
        if self._native.model.has_inference_mode:
            others.append((Mode.INFERENCE, "inference", Quantity.VALUE))
        wrong: set[Mode] = set()
        for mode, label, quantity in others:
            values = None if mode in wrong else self._values(quantity, inference=mode is Mode.INFERENCE)
            if plain and values and (fault := self._fault(Quantity.VALUE, {"plain": plain, label: values})):
                wrong.add(mode)
                yield fault.in_mode(mode)

    def compiled_gradient(self) -> Observation | None:
        """Where compiled code gives the eager value, it must give the eager gradient."""
        model, eager = self._native.model, self._native.model.uncompiled()
        if eager is None or self._wide:  # a large model's gradient, compiled or not, is held to that in float64
            return None
        case = self._case()
        outcomes = {"eager": eager.run(case, Quantity.GRAD), "compiled": model.run(case, Quantity.GRAD)}
        gradients = {label: runs.results_of(outcome, case, Quantity.GRAD) for label, outcome in outcomes.items()}
        fault = self._fault(Quantity.GRAD, dict(gradients))
        if not fault or self._fault(Quantity.VALUE, {label: one.values for label, one in outcomes.items()}):
            return None
        return fault.but(message="The compiled gradient differs from the eager one, which is right.")

    def _fault(self, quantity: Quantity, found: dict[str, Sequence[np.ndarray]]) -> Observation | None:
        model, (first, second) = self._native.model, found.values()
        if model.are_identical(first, second):
            return None
        if self._wide and [y.shape for y in first] == [y.shape for y in second]:
            return self._by_norms(self._wide, first, second)
        compared = runs.compare(model, self._case(), quantity, found, products_format(self._native))
        return next(
            (seen.but(evidence=seen.evidence[-1:]) for _, seen in compared if seen.verdict is Verdict.FAIL), None
        )

    def _by_norms(self, wide: RealMap, first: Arrays, second: Arrays) -> Observation | None:
        share = allowed_departure(self._native.no_finer_than(products_format(self._native)).format)
        plain, other = ([to_real(y) for y in group if is_floating(y)] for group in (first, second))
        for i, (a, b, truth) in enumerate(zip(plain, other, wide.values(self._arrays), strict=True)):
            gap, size, rounding = (float(np.linalg.norm(y[np.isfinite(a)])) for y in (a - b, a, a - truth))
            if not gap <= share * size + _FURTHER * rounding:
                message = f"Output {i} differs from the plain one by {gap / size if size else np.inf:.2g} of its norm."
                return Observation(Verdict.FAIL, Kind.INACCURATE, message)
        return None
