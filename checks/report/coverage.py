"""The scope of a verdict: what a run covered, and how small an error it would have seen."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from checks.core.case import families_of
from checks.core.formats import ONLY_IN_FLOAT64, in_ulp
from checks.core.result import OUTSIDE, REFUSED, Result
from checks.core.text import printable
from checks.core.words import Kind, Law, Quantity, Verdict

_MOST_DIMENSIONS, _MOST_NAMES, _MOST_FIXED = 8, 6, 12  # in a printed line


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Of the checks that ran. None stands for something that was not measured."""

    sizes: Mapping[str, tuple[int, ...]]  # what each dimension was
    dtypes: tuple[str, ...]
    gradients: tuple[str, ...]  # the arguments whose gradients were checked
    sensitivity: float | None  # a uniform relative error this large, in value or in any gradient, would have failed
    deterministic: bool | None  # every launch on one input gave the same bits
    batch_invariant: bool | None  # a row gave the same bits alone as in a batch
    launches: int  # the fewest on which `deterministic` rests
    refused: Mapping[str, str]  # cases that the kernel turned down, and its reason for each
    outside: Mapping[str, str] = dataclasses.field(default_factory=dict)  # cases outside the reference's domain
    fixed: tuple[str, ...] = ()  # the arguments and dimensions that never varied
    laws: tuple[str, ...] = ()  # those that were tried

    @classmethod
    def _of(cls, results: Sequence[Result]) -> "Coverage":
        ran = [r for r in results if r.verdict not in (Verdict.UNSUPPORTED, Verdict.ERROR) and r.kind != Kind.SWAMPED]
        sizes: dict[str, set[int]] = {}
        for name, size in (pair for r in ran for pair in r.sizes.items()):
            sizes.setdefault(name, set()).add(size)
        facts = [r.facts for r in results if r.facts]
        return cls(
            sizes={name: tuple(sorted(found)) for name, found in sizes.items()},
            dtypes=_distinct(r.dtype for r in ran),
            gradients=_distinct(name for r in ran for name in r.gradients),
            sensitivity=_sensitivity(ran),
            deterministic=_always(facts, "deterministic"),
            batch_invariant=_always(facts, "batch_invariant"),
            launches=min((own["launches"] for own in facts if "launches" in own), default=0),
            refused={r.case: r.message for r in results if r.symptom == REFUSED},
            outside={r.case: r.message for r in results if r.symptom == OUTSIDE},
            fixed=_in_all([r.fixed for r in ran if r.elements]),
            laws=tuple(law.value for law in Law if any(law in families_of(r.case) for r in ran)),
        )

    def _lines(self) -> list[str]:
        outside = []
        if self.outside:
            cases, reason = list(self.outside), next(iter(self.outside.values()))
            outside = [f"Outside the reference's domain, and so not checked: {len(cases)} ({_listed(cases)}). {reason}"]
        if not self.dtypes:
            return outside
        scope = [", ".join(self.dtypes)]
        if self.sizes:
            spans = [_span(name, sizes) for name, sizes in self.sizes.items()]
            scope.append(", ".join(spans) if len(spans) <= _MOST_DIMENSIONS else f"{len(spans)} dimensions")
        if self.gradients:
            scope.append(f"gradients of {_listed(self.gradients)}")
        if self.laws:
            scope.append(f"laws of {', '.join(Law(law).subject for law in self.laws)}")
        lines = [f"Covered: {'; '.join(scope)}.", " ".join(self._power())]
        if self.fixed:
            lines.append(f"Never varied: {_listed(self.fixed, _MOST_FIXED)}.")
        if self.refused:
            reason = next(iter(self.refused.values()))
            lines.append(
                f"Refused by the kernel, and so not checked as planned: {_listed(list(self.refused))}. {reason}"
            )
        return [*filter(None, lines), *outside]

    def _power(self) -> Iterable[str]:
        if self.sensitivity is not None:
            is_tiny = self.sensitivity < ONLY_IN_FLOAT64
            error = in_ulp(self.sensitivity) if is_tiny else f"{100 * self.sensitivity:.2g}%"
            yield f"A uniform error of {error} would have failed."
        if self.deterministic is not None:
            yield f"{'The same bits' if self.deterministic else 'The bits vary'} in {self.launches:,} launches."
        if self.batch_invariant is not None:
            yield f"A row's bits {'do not depend' if self.batch_invariant else 'depend'} on its batch."

    def __str__(self) -> str:
        return printable("\n".join(self._lines()))


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))


def _in_all(groups: Sequence[Sequence[str]]) -> tuple[str, ...]:
    common = set(groups[0]).intersection(*groups) if groups else set()
    return _distinct(name for group in groups[:1] for name in group if name in common)


def _always(facts: Sequence[Mapping[str, Any]], name: str) -> bool | None:
    found = [own[name] for own in facts if name in own]
    return all(found) if found else None


def _sensitivity(ran: Sequence[Result]) -> float | None:
    """Each quantity counts with its sharpest case, and the run with its bluntest quantity."""
    best: dict[tuple[Any, ...], float] = {}
    for r in ran:
        if r.sensitivity and r.quantity in (Quantity.VALUE, Quantity.GRAD):
            for argument in r.gradients or [""]:
                key = r.op, repr(r.params), r.dtype, r.device, argument
                best[key] = min(best.get(key, r.sensitivity), r.sensitivity)
    return max(best.values(), default=None)


def _span(name: str, sizes: Sequence[int]) -> str:
    return f"{name} {sizes[0]:,}" if len(sizes) == 1 else f"{name} {sizes[0]:,} to {sizes[-1]:,}"


def _listed(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
