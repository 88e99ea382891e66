"""Gathers and scatters in NumPy, on one draw. XLA would compile each anew for every shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def _places(shape: Sequence[int], indices: np.ndarray, spread: Sequence[int], numbers: Any) -> np.ndarray | None:
    """For each element of an array of the shape `spread`, its flat position in the operand. None if any is outside.

    Gathers and scatters have the same five `numbers`, under other names.
    """
    window_axes, collapsed, indexed, operand_batch, index_batch = numbers
    batch_axes = [axis for axis in range(len(spread)) if axis not in window_axes]
    counting = np.indices(spread, sparse=True)
    windows = (counting[axis] for axis in window_axes)
    places = np.zeros([1] * len(spread), int)
    for axis, length in enumerate(shape):
        if axis in operand_batch:
            own = counting[batch_axes[index_batch[operand_batch.index(axis)]]]
        else:
            own = np.zeros((), int) if axis in collapsed else next(windows)
        if axis in indexed:
            own = own + np.expand_dims(indices[..., indexed.index(axis)].astype(int), tuple(window_axes))
        if own.min(initial=0) < 0 or own.max(initial=0) >= length:
            return None
        places = places + own * math.prod(shape[axis + 1 :])
    return np.broadcast_to(places, spread)


def gather(x: np.ndarray, indices: np.ndarray, *, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Any:
    offset_axes, collapsed, _indexed, batching, _index_batching = dimension_numbers
    windows = (n for axis, n in enumerate(slice_sizes) if axis not in (*collapsed, *batching))
    batch = iter(indices.shape[:-1])
    spread = [next(windows if axis in offset_axes else batch) for axis in range(indices.ndim - 1 + len(offset_axes))]
    places = _places(x.shape, indices, spread, dimension_numbers)
    return None if places is None else [np.asarray(x.ravel()[places])]


def scatter_add(x: np.ndarray, indices: np.ndarray, terms: np.ndarray, *, dimension_numbers: Any, **_: Any) -> Any:
    places = _places(x.shape, indices, terms.shape, dimension_numbers)
    if places is None:
        return None
    total = x.flatten()
    np.add.at(total, places.ravel(), terms.ravel())
    return [total.reshape(x.shape)]
