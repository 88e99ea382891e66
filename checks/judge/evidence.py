"""The lines of a finding that show inputs, expected and actual values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.case import SHAPE_FAMILIES
from checks.core.formats import is_floating, narrow
from checks.truth.expected import Expected
from refops.toolkit import widen

_WHOLE = 16  # arrays up to this size are printed
_ONE_LINE = 100  # characters; shorter inputs share a line


def number(x: Any, dtype: Any) -> str:
    """With enough digits to tell neighbours in `dtype` apart."""
    x, dtype = widen(np.asarray(x)), np.dtype(dtype)
    if not is_floating(x) or dtype in (np.float64, np.complex128):
        return str(x.item())
    single = narrow(x, "complex64" if x.dtype.kind == "c" else "float32")
    if np.isfinite(single) != np.isfinite(x) or (single == 0) != (x == 0):  # beyond float32's range
        return f"{x.item():.8g}"
    return str(single[()]) if dtype.itemsize > 2 else str(float(f"{x.item().real:.5g}"))


def _listed(x: np.ndarray, dtype: Any) -> str:
    return number(x, dtype) if x.ndim == 0 else f"[{', '.join(_listed(row, dtype) for row in x)}]"


def sketch(x: Any) -> str:
    """An array on a device is not fetched for this."""
    if not isinstance(x, np.ndarray):
        return f"shape {x.shape}"
    values = np.abs(x) if np.iscomplexobj(x) else narrow(x, float)
    finite = values[np.isfinite(values)]
    parts = [f"shape {x.shape}"]
    if finite.size:
        parts.append(f"from {finite.min():.4g} to {finite.max():.4g}")
    for label, count in (("NaN", np.isnan(values).sum()), ("infinite", np.isinf(values).sum())):
        if count:
            parts.append(f"{count} {label}")
    return ", ".join(parts)


def _inputs(expected: Expected) -> list[tuple[str, Any]]:
    arrays = expected.case.arrays
    return list(zip(expected.reference.argument_names(len(arrays)), arrays, strict=True))


def _factors(expected: Expected) -> list[tuple[str, Any]]:
    cotangents = [("cotangent", g) for g in expected.operands.cotangents]
    return cotangents + [("tangent", t) for t in expected.operands.tangents if t is not None]


def shapes_of(expected: Expected) -> str:
    return "   ".join(f"{name}: shape {x.shape}" for name, x in _inputs(expected))


def show(
    expected: Expected, index: int, place: tuple[int, ...], truth: Any, returned: Mapping[str, Sequence[Any]]
) -> tuple[str, ...]:
    """One element of the output `index`, and its truth. `returned` holds what each device gave."""
    outputs = {}
    for device, arrays in returned.items():
        if len(arrays) > index and arrays[index] is not None and arrays[index].shape == expected.like[index].shape:
            outputs[device] = arrays[index]
    with expected.backend.scope():
        found = {"expected": truth} | {label: widen(np.asarray(y[place])) for label, y in outputs.items()}
        if expected.elementwise:
            return (_one_element(expected, index, place, found),)
    lines = [
        f"{name} = {_listed(np.asarray(x), x.dtype)}" if x.size <= _WHOLE else f"{name}: {sketch(x)}"
        for name, x in (*_inputs(expected), *_factors(expected))
    ]
    if sum(map(len, lines)) < _ONE_LINE:
        lines = ["   ".join(lines)]
    where = f"at {list(place)}   " if place else ""
    return (*lines, where + _labelled(found, expected.like[index].dtype))


def _labelled(found: Mapping[str, Any], dtype: Any) -> str:
    return "   ".join(f"{label} {number(x, dtype)}" for label, x in found.items())


def _one_element(expected: Expected, index: int, place: tuple[int, ...], found: Mapping[str, Any]) -> str:
    shown, factors = _inputs(expected), _factors(expected)
    if len(factors) == 1 and not any(map(np.iscomplexobj, (*found.values(), factors[0][1]))):
        found = {label: float(x) / float(factors[0][1][place]) + 0.0 for label, x in found.items()}  # the slope itself
    else:
        shown += factors
    words = [f"{name} = {number(x[place] if x.shape else x, x.dtype)}" for name, x in shown]
    if expected.case.families & SHAPE_FAMILIES:
        words.insert(0, f"at {list(place)} of {expected.like[index].shape}")
    return "   ".join([*words, _labelled(found, expected.like[index].dtype)])
