"""One fault is one finding: results that show the same thing are folded into the one that most users would meet."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from checks.core.case import EXAMPLE, PLAIN, RULES, SHAPE_FAMILIES, SIZE_FAMILIES, WAYS_OF_CALLING, families_of
from checks.core.result import Result
from checks.core.words import Kind, Law, Mode, Quantity, Reach, Verdict

_WRONG = (Kind.INACCURATE, Kind.INFINITY, Kind.NAN)  # overflow, cancellation and stray reads each show as any of these
OF_THE_NUMBERS = (*_WRONG, Kind.NAN_DROPPED, Kind.INVALID_SUBGRADIENT)
_OF_THE_FORM = (Kind.SHAPE, Kind.DTYPE, Kind.DEVICE, Kind.OVERWRITTEN)
_FAR_WORSE = 10  # times the error on the plain case
_OF_PRECISION = ("precision=", "accumulator")  # in the likely causes that blame a kernel's precision
_LONG_SUMS = {"long", "tall", "huge", "full"}
_APART = (*Mode, *Law, RULES)  # the symptoms of faults that a plain call does not have
_REACHES: list[str] = list(Reach)


def _is_value(result: Result) -> bool:
    return result.quantity == Quantity.VALUE


def _family(result: Result) -> Any:
    """One fault may show as several kinds of a family. A finding never stands for a result of another family."""
    mode = result.symptom if result.symptom in _APART else ""
    if result.kind in OF_THE_NUMBERS:
        return "numbers", mode
    return result.kind, result.symptom


def _where(result: Result) -> tuple[Any, ...]:
    return result.subject, result.op, repr(result.params), result.dtype, result.device, _family(result)


def is_alike(first: Result, second: Result) -> bool:
    """Whether two faults, of different cases, may be the same one."""
    return (_where(first), first.quantity) == (_where(second), second.quantity)


def is_as_bad(first: Result, second: Result) -> bool:
    """Whether two faults are alike, and the error of the second is not far larger."""
    errors = (first.error, second.error) if first.error and second.error else (first.units, second.units)
    return is_alike(first, second) and not errors[1] > _FAR_WORSE * errors[0] > 0


def trigger_of(case: str) -> str:
    """What is unusual about a case. Faults that different things bring out are different faults."""
    families = families_of(case)
    if families & WAYS_OF_CALLING:
        return "calls"
    if families & (SHAPE_FAMILIES - SIZE_FAMILIES):
        return "layout"
    if "one_sign" in families and families & _LONG_SUMS:
        return "precision"
    return "size" if families & (SIZE_FAMILIES - {"full"}) else "values"


def blames_precision(result: Result) -> bool:
    return any(word in result.cause for word in _OF_PRECISION)


def _trigger(result: Result) -> str:
    return "precision" if blames_precision(result) else trigger_of(result.case)


def _is_far_worse(result: Result, usual: Result) -> bool:
    """Hard values and long sums magnify a fault that the `usual` case has. Another layout, size or call does not."""
    if usual.kind != Kind.INACCURATE:
        return False
    if result.kind != Kind.INACCURATE:  # nor does a loss of precision make NaN
        return blames_precision(usual) and result.kind in OF_THE_NUMBERS
    if _trigger(result) not in ("layout", "size", "calls"):
        return False
    if result.error and usual.error:
        return result.error > _FAR_WORSE * usual.error
    return result.units > _FAR_WORSE * usual.units > 0


def _symptom(result: Result) -> tuple[Any, ...]:
    if result.verdict == Verdict.UNSUPPORTED:
        return result.quantity, result.message
    if result.extreme:
        return ("extreme",)
    if result.kind in _OF_THE_FORM:
        return result.kind, result.symptom
    kind = _WRONG if result.verdict == Verdict.FAIL and result.kind in _WRONG else result.kind
    if not result._is_fault:
        return _is_value(result), kind, result.symptom
    is_an_edge = result.reach == Reach.EDGE and bool(families_of(result.case) & {"empty", "nan", "offset"})
    is_an_edge = is_an_edge and not blames_precision(result)  # that cause was found on evidence, and is no edge's
    trigger = _trigger(result)
    if kind is not _WRONG and (kind != Kind.RAISED or trigger != "layout"):
        trigger = ""
    return _is_value(result), kind, result.symptom, trigger, is_an_edge


class _Roots:
    """Whatever is wrong on plain input is wrong elsewhere too, and a wrong value makes for a wrong derivative."""

    def __init__(self, faults: Sequence[Result]) -> None:
        values = [r for r in faults if _is_value(r)]
        self._plain = {(_where(r), _is_value(r)): r for r in reversed(faults) if r.case == PLAIN}
        self._examples = {(_where(r), _is_value(r)): r for r in reversed(faults) if r.case == EXAMPLE}
        self._by_case = {(_where(r), r.case): r for r in values}
        at_the_usual_shape = [r for r in faults if trigger_of(r.case) == "values"]
        self._by_values = {(_where(r), _is_value(r), one): r for r in at_the_usual_shape for one in families_of(r.case)}
        at_a_size = [r for r in reversed(faults) if trigger_of(r.case) == "size"]
        at_a_size += [r for r in reversed(faults) if "accumulator" in r.cause]  # with few terms, it is right there
        self._by_sizes = {(_where(r), _is_value(r), *r.sizes.items()): r for r in at_a_size if r.sizes}
        self._by_layout = {(_where(r), _is_value(r)): r for r in reversed(faults) if _trigger(r) == "layout"}
        # A kind of failure is explained only once.
        self._causes = {(_where(r), _is_value(r), r.kind, trigger_of(r.case)): r.cause for r in faults[::-1] if r.cause}
        self._by_cause = {(r.subject, r.op, r.cause): r for r in reversed(values) if r.cause}

    def of(self, result: Result) -> Result:
        root = self._by_case.get((_where(result), result.case))
        cause = result.cause or self._causes.get((_where(result), _is_value(result), result.kind, _trigger(result)))
        root = root or self._by_cause.get((result.subject, result.op, cause or ""), result)
        key = _where(root), _is_value(root)
        if trigger_of(root.case) != "values":  # the same hard values may fail without this size or layout
            alike = (self._by_values.get((*key, one)) for one in sorted(families_of(root.case)))
            root = next((own for own in alike if own and not _is_far_worse(root, own)), root)
        if trigger_of(root.case) in ("size", "precision") and not blames_precision(root):  # or the size without them
            root = self._by_sizes.get((*key, *root.sizes.items()), root)
        if "repeated" in families_of(root.case):  # its arrays may fail at any launch
            once = self._by_sizes.get((*key, *root.sizes.items()), root)
            root = root if _is_far_worse(root, once) else once
        if "offset" in families_of(root.case) or root.case.startswith("twice+strided"):  # a stride is ignored anywhere
            other = self._by_layout.get(key, root)
            root = other if root.kind in OF_THE_NUMBERS or other.message.startswith(root.message) else root
        for usual in (self._plain, self._examples):
            found = usual.get((_where(root), True)) or usual.get((_where(root), _is_value(root)))
            if found and not _is_far_worse(root, found) and (usual is self._plain or _trigger(root) == "values"):
                root = found
        return root


def _with_its_blame(result: Result, blamed: Sequence[Result]) -> Result:
    """A configuration that is faulty at some size, or on plain input, is so in the other cases that have had it."""
    for other in blamed if result._is_fault and not result.blamed else ():
        has_it = result.configs.get(other.blamed) == other.configs.get(other.blamed) and _where(result) == _where(other)
        if has_it and (other.case in (result.case, EXAMPLE, PLAIN) or _trigger(result) == _trigger(other) == "size"):
            return dataclasses.replace(result, blamed=other.blamed)
    return result


def fold(results: Iterable[Result]) -> list[Result]:
    """Those that the examples show come first, and those at an edge last. A write may be meant, so it waits."""
    results = list(results)
    blamed = [r for r in results if r.blamed]
    results = [_with_its_blame(r, blamed) for r in results]
    roots = _Roots([r for r in results if r._is_fault and not r.blamed])
    groups: dict[Any, list[Result]] = {}
    for result in results:
        root = roots.of(result) if result._is_fault and not result.blamed else result
        symptom = (root._blamed_config, _family(root)) if root.blamed else _symptom(root)
        groups.setdefault((root.subject, root.op, root.verdict, *symptom), []).append(result)
    return sorted(map(_merged, groups.values()), key=lambda result: (_rank(result), result.kind == Kind.OVERWRITTEN))


def is_news(result: Result, earlier: Sequence[Result]) -> bool:
    """Whether a fault would be a finding of its own beside these."""
    return len(fold([*earlier, result])) > len(fold(earlier))


def _rank(result: Result) -> int:
    return _REACHES.index(result.reach) if result.reach in _REACHES else 0


def _merged(group: list[Result]) -> Result:
    """The examples stand for the group, or else the plain case, or else the first result with the commonest cause."""
    nearest = [r for r in group if _rank(r) == min(map(_rank, group))]
    values = [r for r in nearest if _is_value(r)] or nearest
    causes = collections.Counter(r.cause for r in values if r.cause)
    first = values[0] if values[0].case == PLAIN else max(values, key=lambda r: causes[r.cause])
    others = [
        str(getattr(r, field))
        for field in ("device", "dtype", "quantity", "case", "module")
        for r in group
        if getattr(r, field) != getattr(first, field)
    ]
    cause = first.cause or next((r.cause for r in group if r.case == PLAIN and r.quantity == first.quantity), "")
    return dataclasses.replace(first, cause=cause, also=tuple(dict.fromkeys(filter(None, others))))
