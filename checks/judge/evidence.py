"""The lines of a finding that show inputs, expected and actual values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.case import families_of
from checks.dtypes import is_floating, narrow
from checks.judge.verdict import Judgement
from checks.truth.expected import Expected

_WHOLE = 16  # arrays up to this size are printed


def number(x: Any, dtype: Any) -> str:
    """With enough digits to tell neighbours in `dtype` apart."""
    x, dtype = np.asarray(x), np.dtype(dtype)
    if not is_floating(x):
        return str(x)
    wide = dtype.name in ("float64", "complex128")
    single = narrow(x, "complex64" if x.dtype.kind == "c" else "float32")
    if wide or np.isfinite(single) != np.isfinite(x) or (single == 0) != (x == 0):
        return str(x) if wide else f"{x.item():.8g}"
    return str(single) if dtype.itemsize > 2 else str(float(f"{x.item():.5g}"))


def listed(x: np.ndarray, dtype: Any) -> str:
    return number(x, dtype) if x.ndim == 0 else f"[{', '.join(listed(row, dtype) for row in x)}]"


def worst_place(judgement: Judgement) -> tuple[int, tuple[int, ...]]:
    """The output and the element that show the verdict best."""
    scores = [np.where(m.marks == judgement.worst, 1 + np.minimum(m.units, 1e30), 0) for m in judgement.marked]
    index = int(np.argmax([score.max(initial=0) for score in scores]))
    return index, tuple(map(int, np.unravel_index(np.argmax(scores[index]), scores[index].shape)))


def show(judgement: Judgement, expected: Expected, results: Mapping[str, Sequence[np.ndarray]]) -> tuple[str, ...]:
    """`results` holds what each device returned."""
    case, names = expected.case, expected.reference.argument_names(len(expected.arrays))
    inputs = list(zip(names, expected.arrays, (x.dtype for x in case.arrays), strict=True))
    if not judgement.marked:
        return (shapes_of(names, case.arrays),)
    index, place = worst_place(judgement)
    dtype, truth = expected.dtypes[index], expected.truth[index]
    found = {"expected": truth[place]} | {
        device: arrays[index][place]
        for device, arrays in results.items()
        if len(arrays) > index and arrays[index].shape == truth.shape
    }
    factors = [("cotangent", g) for g in expected.cotangents] + [
        ("tangent", t) for t in expected.tangents if t is not None
    ]
    if expected.elementwise:
        given = [f"{name} = {number(x[place], kind)}" for name, x, kind in inputs]
        if len(factors) == 1 and not np.iscomplexobj(truth) and not np.iscomplexobj(factors[0][1]):
            found = {label: float(x) / factors[0][1][place] + 0.0 for label, x in found.items()}  # the slope itself
        else:
            given += [f"{name} = {number(x[place], dtype)}" for name, x in factors]
        if not families_of(case.name).isdisjoint(("ragged", "long", "single", "strided", "broadcast")):
            given.insert(0, f"at {list(place)} of {truth.shape}")
        return ("   ".join([*given, *(f"{label} {number(x, dtype)}" for label, x in found.items())]),)
    shown = [*inputs, *((name, x, dtype) for name, x in factors)]
    lines = [f"{name} = {listed(x, kind)}" if x.size <= _WHOLE else f"{name}: {sketch(x)}" for name, x, kind in shown]
    where = f"at {list(place)}   " if place else ""
    lines = ["   ".join(lines)] if sum(map(len, lines)) < 100 else lines
    return (*lines, where + "   ".join(f"{label} {number(x, dtype)}" for label, x in found.items()))


def shapes_of(names: Sequence[str], arrays: Sequence[np.ndarray]) -> str:
    return "   ".join(f"{name}: shape {x.shape}" for name, x in zip(names, arrays, strict=True))


def sketch(x: np.ndarray) -> str:
    values = np.abs(x) if np.iscomplexobj(x) else x.astype(float)
    finite = values[np.isfinite(values)]
    span = [f"from {finite.min():.4g} to {finite.max():.4g}"] if finite.size else []
    odd = [f"{n} {label}" for label, test in (("NaN", np.isnan), ("infinite", np.isinf)) if (n := test(values).sum())]
    return ", ".join([f"shape {x.shape}", *span, *odd])
