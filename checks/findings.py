"""One fault is one finding: results that show the same thing are folded into the first of them."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from checks.result import EXTREME, Result


def _where(result: Result) -> tuple[Any, ...]:
    return result.subject, result.op, repr(result.params), result.dtype, result.device


def _symptom(result: Result) -> tuple[Any, ...]:
    if result.verdict == "unsupported":
        return result.quantity, result.message
    if result.message.startswith(EXTREME):
        return (EXTREME,)
    kind = result.message.partition(":")[0] if result.kind == "raised" else result.kind
    if result.verdict == "fail" and result.kind in ("nan", "infinity", "inaccurate"):
        kind = "wrong"  # overflow, cancellation and stray reads each show as any of the three
    return result.quantity == "value", kind


def fold(results: Iterable[Result]) -> list[Result]:
    results = list(results)
    broken = [r for r in results if r.verdict in ("fail", "error")]
    # Whatever is wrong on plain input is wrong elsewhere too, and a wrong value makes for a wrong derivative.
    plain = {(*_where(r), r.quantity == "value"): r for r in reversed(broken) if r.case == "random"}
    values = {(*_where(r), r.case): r for r in broken if r.quantity == "value"}
    any_value = {(r.subject, r.op, r.cause): r for r in broken if r.quantity == "value" and r.cause}
    groups: dict[Any, list[Result]] = {}
    for result in results:
        root = result
        if result.verdict in ("fail", "error"):
            root = values.get((*_where(root), root.case)) or any_value.get((root.subject, root.op, root.cause), root)
            root = plain.get((*_where(root), True)) or plain.get((*_where(root), root.quantity == "value"), root)
        groups.setdefault((root.subject, root.op, root.verdict, *_symptom(root)), []).append(result)
    return [_merged(group) for group in groups.values()]


def _merged(group: list[Result]) -> Result:
    values = [r for r in group if r.quantity == "value"] or group
    causes = collections.Counter(r.cause for r in values)
    first = values[0] if values[0].case == "random" else max(values, key=lambda r: bool(r.cause) * causes[r.cause])
    others = [
        str(getattr(r, field))
        for field in ("device", "dtype", "quantity", "case")
        for r in group
        if getattr(r, field) != getattr(first, field)
    ]
    shrunk = next((r.evidence for r in values if r.evidence[:1] == ("Shrunk to:",) and r.case == first.case), None)
    return dataclasses.replace(first, also=tuple(dict.fromkeys(others)), evidence=shrunk or first.evidence)
