"""What a sweep returns."""

import base64
import dataclasses
import importlib.util
from typing import Any

import numpy as np

from checks.core.result import Result
from checks.report import fragments
from checks.report.report import Report


@dataclasses.dataclass(frozen=True)
class Errors:
    """The errors of the value or of the gradient.

    ULP figures cover finite results whose arguments and truth are not subnormal, and leave out valid subgradients.
    `by_binade` has a row for each sign and exponent of the first argument: its first number, and the largest error.
    """

    max_ulp: float
    worst_input: Any  # a float, or a pair of them
    correctly_rounded: float  # a share, from 0 to 1
    wrong_nan: int
    wrong_inf: int
    wrong_zero_sign: int
    subnormal: int  # inputs with a subnormal argument or truth
    subnormal_wrong: int
    by_binade: np.ndarray = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        counts = {"NaN": self.wrong_nan, "infinity": self.wrong_inf, "zero sign": self.wrong_zero_sign}
        wrong = ", ".join(f"{n:,} {name}" for name, n in (counts | {"subnormal": self.subnormal_wrong}).items() if n)
        at = ", ".join(f"{x:.9g}" for x in np.atleast_1d(self.worst_input))
        error = f"at most {self.max_ulp:.3g} ULP (at {at})" if self.max_ulp else "exact"
        return f"{error}, {self.correctly_rounded:.2%} correctly rounded" + (f"; wrong: {wrong}" if wrong else "")


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """`count` inputs were tried. `grad` is None if the subject has no gradient, and both are if it did not run."""

    count: int
    value: Errors | None
    grad: Errors | None
    report: Report

    @property
    def ok(self) -> bool:
        return self.report.ok

    @property
    def failures(self) -> list[Result]:
        return self.report.failures

    @property
    def _title(self) -> str:
        first = self.report.results[0]
        return " · ".join([first.op, first.subject, first.device, first.dtype])

    def _repr_html_(self) -> str:
        rows = [(name, str(errors)) for name, errors in (("value", self.value), ("grad", self.grad)) if errors]
        parts = [fragments.table([f"{self.count:,} inputs", self._title], rows)]
        if self.value and importlib.util.find_spec("matplotlib"):
            from checks.report import figures  # matplotlib is an extra

            png = base64.b64encode(figures.ulp({self._title: (self.value, self.grad)})._repr_png_()).decode()
            parts.append(f'<img alt="Error in ULP by input, the worst marked" src="data:image/png;base64,{png}">')
        return "".join([*parts, self.report._fragment(counts={})])

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"  {name}: {errors}" for name, errors in (("value", self.value), ("grad", self.grad)) if errors]
        return "\n".join([f"{self._title} · {self.count:,} inputs", *lines, str(self.report)])

    def __repr__(self) -> str:
        return f"<Sweep of {self._title}: {self.report._headline()}>"
