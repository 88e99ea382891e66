"""Memory layouts. Every framework builds its arrays from these, so all see the same strides."""

import dataclasses
import enum
import math

import numpy as np

_GUARD = 64  # elements after the end, which show a read or write out of bounds
_JUNK = 77  # in the gaps and the guard: finite in every format, and far from ordinary data
_ROW_GAP = 8  # elements between the rows of a sliced array: rows stay aligned, as in a slice of a fused projection
_SHIFT = 256  # elements before a view that starts inside its buffer and stays aligned
_FAR = 2**31  # elements before the last row of a view, whose offset then needs more than 32 bits


class Layout(enum.StrEnum):
    DENSE = enum.auto()
    STEPPED = enum.auto()  # every other element
    TRANSPOSED = enum.auto()  # the axes reversed in memory
    SLICED = enum.auto()  # a gap after each row
    SWAPPED = enum.auto()  # the first two axes exchanged in memory
    REPEATED_FIRST = enum.auto()  # a stride of 0 on the first axis
    REPEATED_LAST = enum.auto()
    SHIFTED = enum.auto()  # contiguous, and aligned, but not at the start of its buffer
    UNALIGNED = enum.auto()  # contiguous, from the second element of its buffer on
    ODD_ROWS = enum.auto()  # a gap of one element after each row
    FAR = enum.auto()  # rows so far apart that the last is 2^31 elements in


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Strides:
    """The layout of an example that is not dense, in elements."""

    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "Strides | Layout":
        """Of the offset, only the alignment is kept."""
        if (is_dense(shape, strides) and not offset % _SHIFT) or not all(shape) or min(strides, default=0) < 0:
            return Layout.DENSE
        return cls(tuple(strides), offset % _SHIFT)


@dataclasses.dataclass(frozen=True)
class Order:
    """The layout of an example whose axes lie in memory in another order, for any shape."""

    axes: tuple[int, ...]  # from the slowest to the fastest

    @classmethod
    def of(cls, shape: tuple[int, ...], layout: "AnyLayout") -> "Order | Layout":
        if not isinstance(layout, Strides) or 0 in layout.strides:
            return Layout.DENSE
        axes = sorted(range(len(shape)), key=lambda axis: -layout.strides[axis])
        longer = [axis for axis in axes if shape[axis] > 1]
        return Layout.DENSE if longer == sorted(longer) else cls(tuple(axes))

    def strides(self, shape: tuple[int, ...]) -> Strides:
        faster = {axis: self.axes[place + 1 :] for place, axis in enumerate(self.axes)}
        return Strides(tuple(math.prod(max(shape[own], 1) for own in faster[axis]) for axis in range(len(shape))), 0)


AnyLayout = Layout | Strides | Order
_OFFSETS: dict[AnyLayout, int] = {Layout.SHIFTED: _SHIFT, Layout.UNALIGNED: 1}
_ROW_GAPS: dict[AnyLayout, int] = {Layout.SLICED: _ROW_GAP, Layout.ODD_ROWS: 1}


@dataclasses.dataclass(frozen=True)
class Storage:
    buffer: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0

    def view(self, buffer: np.ndarray) -> np.ndarray:
        strides = [s * buffer.itemsize for s in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * buffer.itemsize, strides)

    @property
    def length(self) -> int:
        """Of the shortest buffer that holds the view."""
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def differs_from(self, buffer: np.ndarray, only_around: bool = False) -> bool:
        if only_around:
            buffer = buffer.copy()
            self.view(buffer)[...] = self.view(self.buffer)
        return self.buffer.tobytes() != buffer.tobytes()


def fit_values(x: np.ndarray, layout: AnyLayout) -> np.ndarray:
    """x with the repeats that a stride of 0 implies."""
    if layout not in (Layout.REPEATED_FIRST, Layout.REPEATED_LAST) or x.ndim == 0:
        return x
    return np.broadcast_to(x[:1] if layout is Layout.REPEATED_FIRST else x[..., :1], x.shape).copy()


def far_apart(x: np.ndarray) -> Strides:
    """For Layout.FAR."""
    stride = _SHIFT * math.ceil(_FAR / (len(x) - 1) / _SHIFT)
    return Strides((stride, *lay_out(x, Layout.DENSE).strides[1:]), 0)


def lay_out(x: np.ndarray, layout: AnyLayout, is_poisoned: bool = False) -> Storage:
    """Strides, an Order and Layout.FAR come out dense: their buffers may be too long to fill."""
    order, last = list(range(x.ndim)), x.ndim - 1
    if layout is Layout.TRANSPOSED:
        order.reverse()
    elif layout is Layout.SWAPPED:
        order[:2] = order[:2][::-1]
    strides, step = [0] * x.ndim, 2 if layout is Layout.STEPPED else 1
    repeated = 0 if layout is Layout.REPEATED_FIRST else last if layout is Layout.REPEATED_LAST else None
    for axis in reversed(order):
        if axis != repeated:
            strides[axis] = step
            gap = _ROW_GAPS.get(layout, 0) if axis == last else 0
            step *= max(x.shape[axis], 1) + gap
    junk = 0 if x.dtype.kind in "iub" else _JUNK  # a wild index would crash the subject rather than mislead it
    offset = _OFFSETS.get(layout, 0)
    storage = Storage(np.full(offset + step + _GUARD, junk, x.dtype), x.shape, tuple(strides), offset)
    if is_poisoned and junk:  # what is read past the end then shows even if it is multiplied by zero
        storage.buffer[-_GUARD:] = np.nan
    storage.view(storage.buffer)[...] = x
    return storage
