"""Arrays that are made up from the examples, to try a reference at another shape."""

from typing import Any

import numpy as np

LARGEST_STAND_IN = 2**21  # elements. A larger one would take long.


def cut_or_repeated(example: Any, shape: tuple[int, ...]) -> np.ndarray:
    corner = np.asarray(example[tuple(map(slice, shape))])
    return corner[np.ix_(*(np.arange(n) % m for n, m in zip(shape, corner.shape, strict=True)))]


def stand_in_for(example: Any, shape: tuple[int, ...]) -> Any:
    """An example, cut or repeated to this shape. None if that would take long."""
    if tuple(example.shape) == shape:
        return example
    if np.prod(shape, dtype=float) > LARGEST_STAND_IN or not example.size:
        return None
    return cut_or_repeated(example, shape)
