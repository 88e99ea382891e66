"""Where a kernel is free to choose signs, a basis or a mask, it is judged on what it chose."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from checks.core.formats import Format, is_floating, only_stores
from checks.core.result import Observation
from checks.core.words import Quantity
from checks.judge import chance
from checks.truth.expected import Expected

Followed = tuple[Sequence[Any], Expected]


def with_cotangents_times(expected: Expected, factors: Mapping[int, Any]) -> Expected:
    """`factors` go by the position of the output."""
    if not factors:
        return expected
    floating = [index for index, y in enumerate(expected.value.like) if is_floating(y)]
    with expected.backend.scope():
        pairs = zip(floating, expected.case.cotangents, strict=True)
        cotangents = tuple((expected.backend.widen(g) * factors.get(i, 1)).astype(g.dtype) for i, g in pairs)
    return expected.for_case(dataclasses.replace(expected.case, cotangents=cotangents))


def with_cotangents_as(expected: Expected, values: Sequence[Any]) -> Expected:
    """A result that is returned in float8 can only be given a cotangent in float8."""
    floating = [y for y, due in zip(values, expected.value.like, strict=False) if is_floating(due)]
    cotangents = list(expected.case.cotangents)
    for i, (y, g) in enumerate(zip(floating, cotangents, strict=False)):
        if y is not None and only_stores(y.dtype) and y.dtype != g.dtype:
            cotangents[i] = g.astype(y.dtype).astype(g.dtype)
    if all(new is old for new, old in zip(cotangents, expected.case.cotangents, strict=True)):
        return expected
    return expected.for_case(dataclasses.replace(expected.case, cotangents=tuple(cotangents)))


def _draws_a_mask(expected: Expected) -> bool:
    return expected.spec.draws_a_mask(len(expected.case.arrays))


def faults(actual: Sequence[Any], expected: Expected) -> list[Observation]:
    """Of the choice itself."""
    if not _draws_a_mask(expected) or expected.quantity is not Quantity.VALUE or actual[0] is None:
        return []
    assert expected.spec.drop_rate is not None
    x, y = expected.wide.arrays[0], expected.backend.widen(actual[0])
    tells = expected.backend.xp.isfinite(x) & (abs(x) >= Format.of(expected.case.arrays[0].dtype).tiny)
    fault = chance.of_the_rate(int((tells & (y != 0)).sum()), int(tells.sum()), expected.spec.drop_rate)
    return [fault] if fault else []


def followed(actual: Sequence[Any], expected: Expected, values: Sequence[Any]) -> Followed:
    """What to judge, and against what. `values` are the kernel's, and are `actual` unless that is a derivative."""
    outputs = expected.spec.outputs
    if not (outputs.signs or _draws_a_mask(expected)):
        return actual, expected
    if [y is not None and y.shape for y in values] != [y.shape for y in expected.value.like]:
        return actual, expected
    if _draws_a_mask(expected):
        return actual, _with_its_mask(actual[0], expected, values[0])
    if expected.quantity is Quantity.VALUE:
        return _in_invariants(actual, expected)
    return _with_its_signs(actual, expected, values)


def _with_its_mask(actual: Any, expected: Expected, value: Any) -> Expected:
    """The reference keeps every element. Where the input is zero, only a derivative shows what was dropped."""
    backend, xp = expected.backend, expected.backend.xp
    value = backend.widen(value)
    shown = value if actual is None else xp.where(expected.wide.arrays[0] == 0, backend.widen(actual), value)
    truth = xp.where(shown != 0, expected.truth[0], shown if expected.quantity is Quantity.VALUE else 0)
    departures = [xp.where(shown != 0, expected.departures[0], 0)]
    return expected.knowing([truth], lambda: departures, expected.tolerances)


def _in_invariants(actual: Sequence[Any], expected: Expected) -> Followed:
    """They are computed in float64, so the kernel is charged with no further error than their last rounding."""
    invariants = expected.spec.outputs.invariants
    assert invariants
    other = expected.for_reference(expected.reference.in_invariants)  # type: ignore[attr-defined]
    found = invariants(*map(expected.backend.widen, actual)).values()
    return [y.astype(actual[0].dtype) for y in found], other


def _with_its_signs(actual: Sequence[Any], expected: Expected, values: Sequence[Any]) -> Followed:
    backend, signs = expected.backend, {}
    for index, axis in expected.spec.outputs.signs.items():
        overlap = (backend.widen(values[index]) * expected.value.truth[index]).sum(axis, keepdims=True)
        signs[index] = backend.xp.where(overlap < 0, -1, 1)
    if expected.quantity.takes_cotangents:
        return actual, with_cotangents_times(expected, signs)
    return [y if y is None else (y * signs.get(i, 1)).astype(y.dtype) for i, y in enumerate(actual)], expected
