"""What `digits` returns."""

import base64
import dataclasses
import importlib.util
import math
import textwrap
from typing import Any

import numpy as np

from checks.core.text import printable
from checks.program.origin import Origin
from checks.report import fragments

_MANY = 16  # ULP, or times as many. Fewer are not worth a word on conditioning.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Digits:
    """The worst input that a search has found, for a function's value or for its gradient.

    If the function is unstable, that is the worst input whose error the condition number does not explain.
    """

    stable: bool  # at every input that was tried, the error is what the condition number explains
    ulp: float  # infinite for a NaN or an infinity where a number is due
    digits: float  # the right decimal ones
    worst_input: Any  # a number or an array; a tuple of them for several arguments
    condition: float
    origin: Origin | None  # None if it is stable, or if its steps cannot be seen
    count: int  # of the inputs that were judged
    largest_ulp: float  # among all finite results, whether or not the condition number explains it
    grad: "Digits | None" = None  # None if there is none; the text then says why
    also: tuple["Digits", ...] = ()  # further unstable inputs, for which other steps are to blame
    _unsettled: int = 0  # inputs whose truth no precision has settled
    _was_cut_short: bool = False
    _title: str = ""
    _there: str = ""  # the input, the result and the truth
    _scope: tuple[str, ...] = ()
    # For each input that was judged: its first argument, its right digits, and those that its conditioning leaves.
    _curve: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))
    _axis: str = ""

    def __bool__(self) -> bool:
        """Whether value and gradient are both stable."""
        return self.stable and (self.grad is None or self.grad.stable)

    @property
    def _verdict(self) -> str:
        amount = f"{self.digits:.1f} right digits" if self.digits >= 0.1 else "no right digit"
        amount += f" ({self.ulp:.3g} ULP)" if math.isfinite(self.ulp) else ""
        if not self.stable:
            return f"UNSTABLE: {amount}, where the condition number is only {self.condition:.2g}."
        if self.ulp > _MANY and self.condition > _MANY:
            return (
                f"stable, but ill-conditioned: {amount} at worst, where the condition number is {self.condition:.2g}."
            )
        return f"stable: {amount} at worst."

    def _lines(self, name: str) -> list[str]:
        lines = [f"{name}: {self._verdict}", f"  {self._there}"]
        if self.origin:
            lines.append(textwrap.indent(str(self.origin), "  "))
        for other in self.also:
            lines += other._lines("  also")[:1] + [textwrap.indent(line, "  ") for line in other._lines(name)[1:]]
        if self.largest_ulp > _MANY * self.ulp and self.digits >= 1:
            lines.append(
                f"  Where the problem itself is ill-conditioned, it is off by up to {self.largest_ulp:.3g} ULP."
            )
        if self._unsettled:
            lines.append(f"  Not judged: {self._unsettled:,} inputs, at which a loop or the truth takes too long.")
        if self._was_cut_short:
            lines.append("  The search was cut short, as the function takes so many steps. Narrow the bounds for more.")
        return lines

    def __str__(self) -> str:
        is_a_gradient = not self._scope
        lines = self._lines("gradient" if is_a_gradient else "value") + (
            self.grad._lines("gradient") if self.grad is not None else []
        )
        return printable("\n".join([self._title, *lines, *self._scope]))

    def __repr__(self) -> str:
        return f"<Digits of {self._title}: {self._verdict}>"

    def plot(self) -> Any:
        """A matplotlib Figure of the right digits against the first argument, or against the size of an array."""
        from checks.report import figures  # matplotlib is an extra

        rows = {"value" if self._scope else "gradient": self, "gradient": self.grad if self._scope else self}
        curves = {name: own._curve for name, own in rows.items() if own is not None}
        return figures.digits(self._title, self._axis, curves)

    def _repr_html_(self) -> str:
        text = f'<pre style="white-space: pre-wrap">{fragments.text(self)}</pre>'
        if not importlib.util.find_spec("matplotlib"):
            return text
        png = base64.b64encode(self.plot()._repr_png_()).decode()
        return f'{text}<img alt="Right digits by input" src="data:image/png;base64,{png}">'
