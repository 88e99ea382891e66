"""The outcome of one check."""

import dataclasses
from collections.abc import Mapping
from typing import Any

EXTREME = "On an extreme input"
VERDICTS = ("pass", "note", "fail", "error", "unsupported")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One quantity of one op, for one case, dtype and device.

    `verdict` is pass, note, fail, error or unsupported, and `kind` says in a word what was seen. `quantity` is value,
    grad (reverse mode), jvp (forward mode) or grad2. A comparison of two devices has the device "cpu vs gpu".
    """

    op: str
    subject: str
    device: str
    dtype: str
    case: str
    quantity: str
    verdict: str
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kind: str = ""
    message: str = ""
    argument: str = ""  # whose gradient is worst
    at: tuple[int, ...] = ()  # the worst element of the case: which output or gradient, then its position
    elements: int = 0
    wrong: int = 0  # elements that earned the verdict
    unjudged: int = 0  # elements with no defined truth, or too ill-conditioned to judge
    units: float = 0.0  # the largest error, in loose units
    max_ulp: float = 0.0  # of a sweep
    evidence: tuple[str, ...] = ()
    cause: str = ""
    reproduce: str = ""
    known: str = ""  # why a failure does not count: a reason from the known findings, or the baseline
    also: tuple[str, ...] = ()  # of a finding: the other checks that show the same fault

    @property
    def _call(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"{self.op}({params})" if params else self.op

    @property
    def _title(self) -> str:
        quantity = f"{self.quantity} of {self.argument}" if self.argument else self.quantity
        count = [f"{self.wrong} of {self.elements} elements"] if self.wrong else []
        return " · ".join([self._call, quantity, self.subject, self.device, self.dtype, *count])

    @property
    def _details(self) -> list[str]:
        also = ", ".join(self.also[:4]) + (f" and {len(self.also) - 4} more" if len(self.also) > 4 else "")
        labelled = [
            ("Likely cause", self.cause),
            ("Also in", also),
            ("Known", self.known),
            ("Reproduce", self.reproduce),
        ]
        opening = f"Case {self.case}: {self.message}" if self.case and self.message else self.message
        return [*opening.splitlines(), *self.evidence, *(f"{label}: {text}" for label, text in labelled if text)]

    def __str__(self) -> str:
        return "\n  ".join([f"{self.verdict.upper()} {self._title}", *self._details])
