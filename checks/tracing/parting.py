"""The first operation at which two devices part.

The two runs need not consist of the same operations, so they are aligned like two versions of a text.
"""

import difflib
from collections.abc import Iterator, Sequence

import numpy as np

from checks.dtypes import SINGLE_EPS
from checks.functions.base import Event, Function, Link
from checks.judge.causes import TF32
from checks.judge.evidence import number
from checks.tracing import noise
from checks.tracing.origin import Origin, blame
from refops._oracle import widen

_PRODUCTS = ("dot_general", "conv", "mm", "attention")


def _aligned(first: Sequence[Event], second: Sequence[Event]) -> Iterator[tuple[Event, Event, int]]:
    keys = [
        [(e.name, e.backward, *e.frames[-1:], *(y.shape for y in (*e.inputs, *e.outputs))) for e in run[:-1]]
        for run in (first, second)
    ]
    blocks = (
        [(0, 0, len(keys[0]))]
        if keys[0] == keys[1]
        else difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
    )
    for i, j, length in blocks:
        yield from ((first[i + k], second[j + k], i + k) for k in range(length))
    yield first[-1], second[-1], len(first) - 1


def find(function: Function, devices: Sequence[str], seed: int | None, precision: str | None) -> Origin | None:
    """None if, run one operation at a time, the devices agree."""
    first, second = (function.record(device, seed) for device in devices)
    spreads = noise.Spreads([e.name for e in first], [e.outputs for e in first])
    noise.measure(function, devices[0], seed, precision, noise.Spreads([], []), spreads)

    def distance(a: np.ndarray, b: np.ndarray, source: Link | None) -> np.ndarray:
        spread = spreads.of[source[0]][source[1]] if source else np.zeros(a.shape)
        return noise.apart(a, b, noise.tolerance(a, spread, precision)) if a.shape == b.shape else np.array(np.inf)

    worst = max(
        (
            distance(*each).max(initial=0)
            for each in zip(first[-1].inputs, second[-1].inputs, first[-1].sources, strict=False)
        ),
        default=0,
    )
    if worst <= 1:
        return None
    # If the outputs differ in a NaN, an earlier difference in rounding is not the cause.
    least = 1e301 if np.isinf(worst) else 1
    for a, b, at in _aligned(first, second):
        suspects = [
            (x, y, ours, theirs) for x, y, ours, theirs in zip(a.inputs, b.inputs, a.sources, b.sources, strict=False)
        ]
        here = second.index(b)
        suspects += [
            (x, y, (at, i), (here, i))
            for i, (x, y) in enumerate(zip(a.outputs, b.outputs, strict=True))
            if x.dtype.kind not in "iub"
        ]
        for x, y, ours, theirs in suspects:
            gaps = distance(x, y, ours)
            if gaps.max(initial=0) > least and theirs and (x.dtype.kind not in "iub" or a.name == "output"):
                return _describe(_maker(second, theirs), x, y, gaps, devices, function)
    return None


def _maker(events: Sequence[Event], link: Link) -> Event:
    """The operation that computed an array, looking through those that only rearrange one."""
    event = events[link[0]]
    while (
        len(event.inputs) == 1
        and event.sources[0]
        and event.outputs
        and _same_elements(event.inputs[0], event.outputs[0])
    ):
        event = events[event.sources[0][0]]
    return event


def _same_elements(x: np.ndarray, y: np.ndarray) -> bool:
    return x.size == y.size and np.array_equal(np.sort(widen(x), None), np.sort(widen(y), None), equal_nan=True)


def _describe(
    event: Event, a: np.ndarray, b: np.ndarray, gaps: np.ndarray, devices: Sequence[str], function: Function
) -> Origin:
    if a.shape != b.shape:
        return blame(
            event,
            f"It gives shape {a.shape} on {devices[0]} and {b.shape} on {devices[1]}.",
            (),
            (),
            function.definition,
        )
    place = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    shown = [number(widen(x)[place], x.dtype) for x in (a, b)]
    message = f"At {list(place)} it gives {shown[0]} on {devices[0]} and {shown[1]} on {devices[1]}."
    if np.isnan(widen(a)[place]) != np.isnan(widen(b)[place]) and (
        not event.inputs or any(np.isnan(widen(x)).any() for x in event.inputs)
    ):
        message += " Likely cause: one device drops a NaN, as an fmax-style maximum does."
    elif a.dtype == "float32" and any(word in event.name for word in _PRODUCTS):
        relative = np.nanmax(np.abs(a - b)) / np.nanmax(np.abs(a))
        message += f" Likely cause: {TF32}" if 32 * SINGLE_EPS < relative < 2**-6 else ""
    return blame(event, message, place, a.shape, function.definition)
