"""Switches JAX's 64-bit types on or off for a while, also for a function that closes over NumPy arrays.

JAX remembers to which dtype it has brought a NumPy array for as long as any trace holds the result, and does not look
at the switch again. A function such as `lambda x: x[index]` would then mix both widths, and no longer compile: here,
or later in the caller's own code. So while the switch is not the caller's, JAX gets a new view of each such array.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import dtypes

_canonical = dtypes.canonicalize_value
_lock = threading.Lock()
_switches = 0  # that are in force, in all threads


def _of_a_new_view(x: Any) -> Any:
    return _canonical(x.view() if type(x) is np.ndarray else x)


def _count(change: int) -> None:
    global _switches
    with _lock:
        _switches += change
        dtypes.canonicalize_value = _of_a_new_view if _switches else _canonical


@contextlib.contextmanager
def enable_x64(on: bool) -> Iterator[None]:
    """As `jax.enable_x64`."""
    change = int(bool(on) != jax.enable_x64.value)
    _count(change)
    try:
        with jax.enable_x64(on):
            yield
    finally:
        _count(-change)
