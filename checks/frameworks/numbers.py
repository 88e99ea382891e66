"""What is done to arrays where they lie, in their own dtypes. It is the half of a backend that needs no device."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from checks.core.formats import is_floating, narrow
from refops.toolkit import to_numpy, widen

_AT_ONCE = 2**17  # elements: a megabyte in float64, which fits into a processor's cache


class Numbers:
    """In NumPy."""

    xp: Any = np  # the array functions
    traces = False  # whether its programs are traced, and so see no values

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The settings that its arrays need."""
        return np.errstate(all="ignore")

    def fused(self, function: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
        """`function(self, *settings, *arrays)` as a function of the arrays. It is compiled if these numbers trace."""
        return functools.partial(function, self, *settings)

    def adopt(self, x: Any, beside: Any) -> Any:
        """Any framework's array as one of these, on the device of another."""
        return to_numpy(x)

    def on_the_host(self, x: Any) -> np.ndarray:
        return to_numpy(x)

    def dtype_of(self, x: Any) -> np.dtype:
        return x.dtype

    def cast(self, x: Any, dtype: Any) -> Any:
        return narrow(x, dtype)

    def wide(self, x: Any) -> Any:
        """In float64 or complex128."""
        return widen(x) if is_floating(x) else narrow(x, float)

    def is_finite(self, x: Any) -> bool:
        return not is_floating(x) or bool(np.isfinite(x).all())

    def not_finite(self, x: Any) -> Any:
        return np.asarray(~np.isfinite(x))

    def is_nan(self, x: Any) -> Any:
        return np.asarray(np.isnan(x))

    def are_equal(self, a: Any, b: Any) -> bool:
        return a.dtype == b.dtype and bool(np.array_equal(a, b))

    def count(self, where: Any) -> int:
        return int(np.count_nonzero(where))

    def first(self, where: Any) -> tuple[int, ...]:
        """The place of the first element that is true."""
        return tuple(map(int, np.unravel_index(int(where.argmax()), where.shape)))

    def extremes(self, x: Any) -> tuple[float, float]:
        """The least and the largest of its finite numbers, or of their sizes if they are complex."""
        x = self.wide(abs(x) if np.iscomplexobj(x) else x)
        finite = x[np.isfinite(x)]
        return float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))

    def with_part(self, x: Any, place: Any, part: Any) -> Any:
        """`x[place] = part`, for an array that nothing else refers to."""
        x[place] = part
        return x

    def at_once(self, x: Any) -> int:
        """How many of its elements to work on together."""
        return _AT_ONCE

    def normal(self, like: Any, seed: int) -> Any:
        """Random numbers of the same shape and dtype."""
        return narrow(np.random.default_rng(seed).normal(size=like.shape), like.dtype)

    def cotangent(self, result: Any, number: int, seed: Any) -> Any:
        """The one from which a backward pass starts. `seed` is a scalar's own, or says where an array's is not zero."""
        random = self.normal(result, number)
        if not result.ndim:
            return self.xp.full_like(random, seed)
        return random * self.adopt(seed, random) if isinstance(seed, np.ndarray) else random


NUMPY = Numbers()
