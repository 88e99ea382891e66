"""Where truth, tolerance and verdict are computed. The same code runs on the host, in NumPy, and on a device."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from checks.core.formats import Format, join
from refops.toolkit import widen


class Backend:
    """The host. `jax.backend.Device` is the other one."""

    xp: Any = np  # the array functions
    fuses = False  # whether a chain of elementwise steps stores none of its intermediate results

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def widen(self, x: Any) -> Any:
        """Floats as float64, exactly."""
        return widen(x)

    def round(self, x: Any, format: Format) -> Any:
        return format.round(x)

    def join(self, real: Any, imag: Any) -> Any:
        return join(real, imag)

    def piece(self, x: Any, start: Any, size: int) -> Any:
        """Of the flattened array."""
        return x.ravel()[start : start + size]

    def count(self, x: Any, length: int) -> Any:
        """How often each of the whole numbers below `length` occurs."""
        return np.bincount(x.ravel(), minlength=length)

    def largest_over(self, count: int, function: Callable[[Any], list[Any]]) -> list[Any]:
        """The elementwise maxima of `function(0)` to `function(count - 1)`, which are lists of arrays."""
        return functools.reduce(lambda a, b: list(map(np.maximum, a, b)), map(function, range(count)))

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """`function(self, settings, *arrays)`. A device compiles it once for each (hashable) `settings`."""
        with self.scope():
            return function(self, settings, *arrays)


HOST = Backend()
