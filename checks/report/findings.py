"""One fault is one finding: results that show the same thing are folded into the first of them."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from checks.core.case import PLAIN, SHAPE_FAMILIES, SIZE_FAMILIES, families_of
from checks.core.result import Result
from checks.core.words import Kind, Mode, Quantity, Verdict

_WRONG = (Kind.INACCURATE, Kind.INFINITY, Kind.NAN)  # overflow, cancellation and stray reads each show as any of these
_OF_THE_NUMBERS = (*_WRONG, Kind.NAN_DROPPED, Kind.INVALID_SUBGRADIENT)
_OF_THE_FORM = (Kind.SHAPE, Kind.DTYPE, Kind.DEVICE, Kind.OVERWRITTEN)
_FAR_WORSE = 10  # times the error on the plain case


def _is_value(result: Result) -> bool:
    return result.quantity == Quantity.VALUE


def _family(result: Result) -> Any:
    """One fault may show as several kinds of a family. A finding never stands for a result of another family."""
    mode = result.symptom if result.symptom in list(Mode) else ""
    if result.kind in _OF_THE_NUMBERS:
        return "numbers", mode
    return result.kind, result.symptom


def _where(result: Result) -> tuple[Any, ...]:
    return result.subject, result.op, repr(result.params), result.dtype, result.device, _family(result)


def _trigger(result: Result) -> str:
    """What is unusual about its case. Faults that different things bring out are different faults."""
    families = families_of(result.case)
    if families & (SHAPE_FAMILIES - SIZE_FAMILIES):
        return "layout"
    return "size" if families & SIZE_FAMILIES else "values"


def _is_far_worse(result: Result, plain: Result) -> bool:
    """Hard values and long sums magnify a fault that the plain case has, but another layout does not."""
    if _trigger(result) != "layout" or plain.kind != Kind.INACCURATE:
        return False
    if result.error and plain.error:
        return result.error > _FAR_WORSE * plain.error
    return result.units > _FAR_WORSE * plain.units > 0


def _symptom(result: Result) -> tuple[Any, ...]:
    if result.verdict == Verdict.UNSUPPORTED:
        return result.quantity, result.message
    if result.extreme:
        return ("extreme",)
    if result.kind in _OF_THE_FORM:
        return result.kind, result.symptom
    kind = _WRONG if result.verdict == Verdict.FAIL and result.kind in _WRONG else result.kind
    return _is_value(result), kind, result.symptom, _trigger(result) if kind is _WRONG else ""


class _Roots:
    """Whatever is wrong on plain input is wrong elsewhere too, and a wrong value makes for a wrong derivative."""

    def __init__(self, faults: Sequence[Result]) -> None:
        values = [r for r in faults if _is_value(r)]
        self._plain = {(_where(r), _is_value(r)): r for r in reversed(faults) if r.case == PLAIN}
        self._by_case = {(_where(r), r.case): r for r in values}
        at_the_usual_shape = [r for r in faults if _trigger(r) == "values"]
        self._by_values = {(_where(r), _is_value(r), one): r for r in at_the_usual_shape for one in families_of(r.case)}
        self._by_cause = {(r.subject, r.op, r.cause): r for r in values if r.cause}

    def of(self, result: Result) -> Result:
        root = self._by_case.get((_where(result), result.case))
        root = root or self._by_cause.get((result.subject, result.op, result.cause), result)
        if _trigger(root) != "values":  # the same hard values may fail without this size or layout
            keys = [(_where(root), _is_value(root), one) for one in sorted(families_of(root.case))]
            root = next((self._by_values[key] for key in keys if key in self._by_values), root)
        plain = self._plain.get((_where(root), True)) or self._plain.get((_where(root), _is_value(root)))
        return plain if plain and not _is_far_worse(root, plain) else root


def fold(results: Iterable[Result]) -> list[Result]:
    results = list(results)
    roots = _Roots([r for r in results if r._is_fault])
    groups: dict[Any, list[Result]] = {}
    for result in results:
        root = roots.of(result) if result._is_fault else result
        groups.setdefault((root.subject, root.op, root.verdict, *_symptom(root)), []).append(result)
    return [_merged(group) for group in groups.values()]


def _merged(group: list[Result]) -> Result:
    """The plain case stands for the group, or else the first result with the commonest cause."""
    values = [r for r in group if _is_value(r)] or group
    causes = collections.Counter(r.cause for r in values if r.cause)
    first = values[0] if values[0].case == PLAIN else max(values, key=lambda r: causes[r.cause])
    others = [
        str(getattr(r, field))
        for field in ("device", "dtype", "quantity", "case", "module")
        for r in group
        if getattr(r, field) != getattr(first, field)
    ]
    return dataclasses.replace(first, also=tuple(dict.fromkeys(filter(None, others))))
