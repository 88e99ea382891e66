"""How a finding shows the operands of a step."""

import math
from collections.abc import Sequence
from typing import Any

from checks.core.formats import is_floating
from checks.frameworks.numbers import Numbers
from checks.judge.evidence import number
from checks.program.step import Step, Tag

MOST_OPERANDS = 6  # that are shown


def sketch(numbers: Numbers, x: Any) -> str:
    parts = [f"shape {tuple(x.shape)}"]
    least, largest = numbers.extremes(x)
    if least <= largest:
        parts.append(f"from {least:.4g} to {largest:.4g}")
    if not numbers.is_finite(x):
        nans = numbers.count(numbers.is_nan(x))
        counts = {"NaN": nans, "infinite": numbers.count(numbers.not_finite(x)) - nans}
        parts += [f"{count} {label}" for label, count in counts.items() if count]
    return ", ".join(parts)


def operands_at(
    numbers: Numbers, step: Step, inputs: Sequence[Any], place: tuple[int, ...], shape: Sequence[int]
) -> list[Any]:
    """The elements of a step's inputs that make the one at `place` in an output of this shape."""
    found: list[Any] = []
    for x in inputs[:MOST_OPERANDS]:
        fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
        if not fits or (Tag.MIXES in step.tags and Tag.SELECTS not in step.tags) or not math.prod(x.shape):
            found.append(sketch(numbers, x))
            continue
        element = numbers.on_the_host(numbers.xp.broadcast_to(x, tuple(shape))[place])
        is_real = is_floating(element) and element.dtype.kind != "c"
        found.append(float(number(element, element.dtype)) if is_real else element.item())
    return found
