"""The inputs of a sweep: bit patterns by their number. These run on the host and on a device."""

from typing import Any

import numpy as np

from checks.cases.numbers import LARGEST, SMALLEST
from checks.core.formats import FLOAT64, Format
from checks.core.spec import Spec

_BIAS = 1023  # of float64's exponent


def bits_of(dtype: np.dtype) -> str:
    return f"uint{8 * dtype.itemsize}"


def patterns(number: Any, dtype: np.dtype, arity: int) -> list[Any]:
    """The arguments with this number. Each has its own share of the bits, and the first has the highest."""
    bits = 8 * dtype.itemsize
    parts = [number >> (bits * later) for later in reversed(range(arity))]  # the cast drops the bits above
    return [part.astype(bits_of(dtype)).view(dtype) for part in parts]


def is_ordinary(xp: Any, spec: Spec, format: Format, arrays: list[Any]) -> Any:
    """Where a miss is a fault, and not only a note. `arrays` are in float64."""
    ordinary = True
    for i, x in enumerate(arrays):
        usual = abs(x) >= format.tiny
        if not spec.c99:
            usual &= (abs(x) >= SMALLEST) & (abs(x) <= LARGEST)
            if spec.declared:
                usual &= (x >= spec.arg_list[i].low) & (x <= spec.arg_list[i].high)
            if spec.maskable:
                usual |= x == -np.inf
        ordinary &= usual | (x == 0) | xp.isnan(x)
    return ordinary


def inverse_ulp(xp: Any, truth: Any, format: Format) -> Any:
    """1 / the spacing of `format` at the truth, read off its exponent."""
    exponent = ((truth.view("int64") >> FLOAT64.fraction_bits) & (2 * _BIAS + 1)) - _BIAS
    exponent = xp.clip(exponent, int(np.log2(format.tiny)), int(np.log2(format.largest)))
    return ((_BIAS + format.fraction_bits - exponent) << FLOAT64.fraction_bits).view("float64")
