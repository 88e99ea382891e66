"""Memory layouts. Every framework builds its arrays from these, so all see the same strides."""

import dataclasses
import enum

import numpy as np

_GUARD = 64  # elements after the end, which show a read or write out of bounds
_JUNK = 77  # in the gaps and the guard: finite in every format, and far from ordinary data
_ROW_GAP = 8  # elements between the rows of a sliced array: rows stay aligned, as in a slice of a fused projection


class Layout(enum.StrEnum):
    DENSE = enum.auto()
    STEPPED = enum.auto()  # every other element
    TRANSPOSED = enum.auto()  # the axes reversed in memory
    SLICED = enum.auto()  # a gap after each row
    SWAPPED = enum.auto()  # the first two axes exchanged in memory
    REPEATED_FIRST = enum.auto()  # a stride of 0 on the first axis
    REPEATED_LAST = enum.auto()


@dataclasses.dataclass(frozen=True)
class Storage:
    buffer: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    def view(self, buffer: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, buffer.dtype, buffer, strides=[s * buffer.itemsize for s in self.strides])

    def differs_from(self, buffer: np.ndarray) -> bool:
        return self.buffer.tobytes() != buffer.tobytes()


def fit_values(x: np.ndarray, layout: Layout) -> np.ndarray:
    """x with the repeats that a stride of 0 implies."""
    if layout not in (Layout.REPEATED_FIRST, Layout.REPEATED_LAST) or x.ndim == 0:
        return x
    return np.broadcast_to(x[:1] if layout is Layout.REPEATED_FIRST else x[..., :1], x.shape).copy()


def lay_out(x: np.ndarray, layout: Layout) -> Storage:
    order, last = list(range(x.ndim)), x.ndim - 1
    if layout is Layout.TRANSPOSED:
        order.reverse()
    elif layout is Layout.SWAPPED:
        order[:2] = order[:2][::-1]
    strides, step = [0] * x.ndim, 2 if layout is Layout.STEPPED else 1
    repeated = {Layout.REPEATED_FIRST: 0, Layout.REPEATED_LAST: last}.get(layout)
    for axis in reversed(order):
        if axis != repeated:
            strides[axis] = step
            gap = _ROW_GAP if layout is Layout.SLICED and axis == last else 0
            step *= max(x.shape[axis], 1) + gap
    junk = 0 if x.dtype.kind in "iub" else _JUNK  # a wild index would crash the subject rather than mislead it
    storage = Storage(np.full(step + _GUARD, junk, x.dtype), x.shape, tuple(strides))
    storage.view(storage.buffer)[...] = x
    return storage
