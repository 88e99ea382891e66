"""The outcome of one check, and the one place where it is built."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from checks.core.case import reach_of
from checks.core.text import printable
from checks.core.words import Kind, Mode, Quantity, Reach, Verdict

EXTREME = "On an extreme input"
REFUSED = "refused"  # the symptom of a case that the kernel turned down
OUTSIDE = "outside"  # the symptom of a case that is outside the reference's domain
OVERRUN = "overrun"  # the symptom of a write past the end of an array
TOO_LARGE = "too large"  # the symptom of a case for which there was no memory
REMARK = "remark"  # the symptom of a row that is no check, and only says something about the run
FATAL = "fatal"  # the symptom of an error that killed the device, which is never folded into a milder one
ABANDONED = "abandoned"  # the symptom of the cases that were left after too many crashes
UNJUDGED = "unjudged"  # the symptom of something that was due and could not be judged. The run is then not ok.
WHILE_TUNING = "while tuning"  # the symptom of a fault that only the call shows in which Triton's tuner chooses
NO_LONGER_MADE = "no longer made"  # the symptom of a check that passed in the baseline
_MOST_ALSO = 4  # further checks that a printed finding names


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
    kind: str = Kind.NONE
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
    extreme: bool = False  # a miss that is only a note because the input is extreme
    symptom: str = ""  # what tells two faults of one kind apart: an exception's class, an argument or a mode
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # of the case's dimensions, by name
    gradients: tuple[str, ...] = ()  # the arguments whose gradients were held so closely that zeros would have failed
    sensitivity: float = 0.0  # a uniform relative error this large would have failed; 0 if that was not measured
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # about the bits, such as "deterministic"
    module: str = ""  # of an audit: the path of the layer that the op is in
    error: float = 0.0  # of a failure, where `units` says little: in a half type as a whole, and in an exact op
    allowances: tuple[str, ...] = ()  # the names of those that this check needed
    reach: str = ""  # of a fault or a note: example, ordinary or edge
    kernel: str = ""  # its own name, if it is the user's
    accuracy: Mapping[str, float] = dataclasses.field(default_factory=dict)  # this check's share of `Report.accuracy`
    fixed: tuple[str, ...] = ()  # the arguments and dimensions that its case has left as the examples have them
    skipped: tuple[str, ...] = ()  # of a fault: the cases that the user has left out of its run
    configs: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of each tuned Triton kernel that it launched
    blamed: str = ""  # of a fault: the one of these kernels with another configuration that does not show it

    def __post_init__(self) -> None:
        if not self.reach and (self._is_fault or self.verdict == Verdict.NOTE):
            object.__setattr__(self, "reach", reach_of(self.case, self.sizes.values()))
        for name, words in (("verdict", Verdict), ("kind", Kind), ("quantity", Quantity), ("reach", Reach)):
            with contextlib.suppress(ValueError):  # a user's own word stays as it is
                object.__setattr__(self, name, words(getattr(self, name)))

    @property
    def _is_fault(self) -> bool:
        return self.verdict in (Verdict.FAIL, Verdict.ERROR)

    @property
    def _compares_devices(self) -> bool:
        return " vs " in self.device

    @property
    def _call(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        name = self.kernel or self.op
        return f"{name}({params})" if params else name

    @property
    def _title(self) -> str:
        quantity = f"{self.quantity} of {self.argument}" if self.argument else self.quantity
        count = [f"{self.wrong} of {self.elements} elements"] if self.wrong else []
        return " · ".join(
            filter(None, [self._call, self.module, quantity, self.subject, self.device, self.dtype, *count])
        )

    @property
    def _blamed_config(self) -> str:
        return f"{self.blamed} with {self.configs.get(self.blamed)}" if self.blamed else ""

    @property
    def _details(self) -> list[str]:
        also = ", ".join(self.also[:_MOST_ALSO])
        if len(self.also) > _MOST_ALSO:
            also += f" and {len(self.also) - _MOST_ALSO} more"
        configs = self._blamed_config or "; ".join(f"{name} with {label}" for name, label in self.configs.items())
        labelled = {"Faulty configuration" if self.blamed else "Configuration": configs, "Likely cause": self.cause}
        labelled |= {"Also in": also, "Known": self.known, "Reproduce": self.reproduce}
        opening = f"Case {self.case}: {self.message}" if self.case and self.message else self.message
        return [*opening.splitlines(), *self.evidence, *(f"{name}: {text}" for name, text in labelled.items() if text)]

    def __str__(self) -> str:
        return printable("\n  ".join([f"{self.verdict.upper()} {self._title}", *self._details]))


@dataclasses.dataclass(frozen=True)
class Observation:
    """What a check saw, without where. Result explains the fields."""

    verdict: Verdict
    kind: Kind = Kind.NONE
    message: str = ""
    argument: str = ""
    at: tuple[int, ...] = ()
    elements: int = 0
    wrong: int = 0
    unjudged: int = 0
    units: float = 0.0
    max_ulp: float = 0.0
    evidence: tuple[str, ...] = ()
    cause: str = ""
    extreme: bool = False
    symptom: str = ""
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    gradients: tuple[str, ...] = ()
    sensitivity: float = 0.0
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    error: float = 0.0
    allowances: tuple[str, ...] = ()
    reach: str = ""
    accuracy: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    configs: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def unsupported(cls, message: str) -> "Observation":
        return cls(Verdict.UNSUPPORTED, message=message)

    @classmethod
    def remark(cls, message: str) -> "Observation":
        return cls(Verdict.UNSUPPORTED, message=message, symptom=REMARK)

    def but(self, **changes: Any) -> "Observation":
        return dataclasses.replace(self, **changes)

    def on_an_extreme_input(self) -> "Observation":
        """There, a fault is only a note."""
        if not self.verdict.is_fault:
            return self
        return self.but(verdict=Verdict.NOTE, message=f"{EXTREME}: {self.message}", extreme=True)

    def beside_a_gpu(self) -> "Observation":
        """The CPU that refops adds runs another kernel than the one that was asked about, so its fault is a note."""
        if not self.verdict.is_fault:
            return self.but(accuracy={})
        message = f"On the CPU, which was not asked for: {self.message}"
        return self.but(verdict=Verdict.NOTE, message=message, accuracy={})

    def in_mode(self, mode: Mode) -> "Observation":
        symptom = self.symptom if self.symptom in (REFUSED, FATAL) else mode.value
        return self.but(message=f"{mode[0].upper()}{mode[1:]}: {self.message}", symptom=symptom)


@dataclasses.dataclass(frozen=True)
class Topic:
    """What the results of a run are about."""

    op: str
    subject: str
    dtype: str
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kernel: str = ""

    def result(self, case: str, quantity: Quantity, device: str, seen: Observation, reproduce: str = "") -> Result:
        return Result(**vars(self), case=case, quantity=quantity, device=device, **vars(seen), reproduce=reproduce)


def between(first: str, second: str) -> str:
    """The device of a result that compares two."""
    return f"{first} vs {second}"
