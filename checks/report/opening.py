"""The first lines of a report: the verdict on the user's own arguments, and how accurate the results were."""

from collections.abc import Mapping, Sequence

from checks.core.case import EXAMPLE
from checks.core.result import Result
from checks.core.words import Kind, Quantity, Verdict

QUANTITIES: dict[str, str] = {
    Quantity.VALUE: "values",
    Quantity.GRAD: "gradients",
    Quantity.JVP: "forward mode",
    Quantity.GRAD2: "second derivatives",
}
_MOST_NAMES = 8  # in the line of the accuracy


def on_the_examples(results: Sequence[Result]) -> list[str]:
    """One line, if the results are those of one kernel that was given examples."""
    own = [r for r in results if r.case == EXAMPLE]
    if len({(r.op, r.subject) for r in own}) != 1:
        return []
    parts = []
    for quantity, word in QUANTITIES.items():
        seen = [r for r in own if r.quantity == quantity]
        faults = [r for r in seen if r._is_fault]
        if faults and all(r.kind == Kind.OVERWRITTEN for r in faults):
            parts.append(f"{word} right, but FAIL ({_first_sentence(faults[0].message)})")
        elif faults:
            worst = max(faults, key=lambda r: (r.verdict == Verdict.ERROR, r.wrong > 0 or r.error > 0))
            whose = f" of {worst.argument}" if worst.argument else ""
            parts.append(f"{worst.verdict.upper()} in {word}{whose} ({_first_sentence(worst.message)})")
        elif any(r.verdict != Verdict.UNSUPPORTED and r.unjudged < max(r.elements, 1) for r in seen):
            parts.append(f"{word} right")
        elif seen:
            parts.append(f"{word} not judged")
    return [f"{own[0].kernel or own[0].op} on your example: {'; '.join(parts)}."]


def _first_sentence(message: str) -> str:
    return message.partition("\n")[0].partition(". ")[0].removesuffix(".")


def accuracy_of(results: Sequence[Result]) -> dict[str, float]:
    """On the examples, or without any on the plain case. Of several dtypes or devices, the worst counts."""
    found: dict[str, float] = {}
    for result in [r for r in results if r.case == EXAMPLE] or results:
        for name, ratio in result.accuracy.items():
            found[name] = max(found.get(name, 0), ratio)
    return found


def accuracy_line(accuracy: Mapping[str, float]) -> list[str]:
    if not accuracy:
        return []
    worst = sorted(accuracy, key=lambda name: -accuracy[name])[:_MOST_NAMES]
    listed = ", ".join(f"{name} {_ratio(accuracy[name])}" for name in accuracy if name in worst)
    more = f" and {len(accuracy) - len(worst)} closer" if len(accuracy) > len(worst) else ""
    return [f"Error of the value and of each gradient, where 1 is the best that its dtype allows: {listed}{more}."]


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 100 else f"{ratio:,.0f}"
