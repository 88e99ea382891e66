"""Memory layouts. Every framework builds its arrays from these, so all see the same strides."""

import dataclasses

import numpy as np

_GUARD = 64  # elements after the end, which show a read or write out of bounds
_JUNK = 77


@dataclasses.dataclass(frozen=True)
class Storage:
    buffer: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    def view(self, buffer: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(buffer, self.shape, [s * buffer.itemsize for s in self.strides])

    def differs_from(self, buffer: np.ndarray) -> bool:
        return self.buffer.tobytes() != buffer.tobytes()


def fit_values(x: np.ndarray, layout: str) -> np.ndarray:
    """x with the repeats that a stride of 0 implies."""
    if layout not in ("repeated_first", "repeated_last") or x.ndim == 0:
        return x
    return np.broadcast_to(x[:1] if layout == "repeated_first" else x[..., :1], x.shape).copy()


def lay_out(x: np.ndarray, layout: str = "dense") -> Storage:
    """`transposed` reverses the axes in memory and `swapped` the first two; `sliced` and `stepped` leave gaps."""
    order = list(range(x.ndim))
    if layout == "transposed":
        order.reverse()
    elif layout == "swapped":
        order[:2] = order[:2][::-1]
    strides, step = [0] * x.ndim, 2 if layout == "stepped" else 1
    repeated = {"repeated_first": 0, "repeated_last": x.ndim - 1}.get(layout)
    for axis in reversed(order):
        if axis != repeated:
            strides[axis] = step
            step *= max(x.shape[axis], 1) + (8 if layout == "sliced" and axis == x.ndim - 1 else 0)
    junk = 0 if x.dtype.kind in "iub" else _JUNK  # a wild index would crash the subject rather than mislead it
    storage = Storage(np.full(step + _GUARD, junk, x.dtype), x.shape, tuple(strides))
    storage.view(storage.buffer)[...] = x
    return storage
