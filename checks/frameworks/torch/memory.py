"""A tensor is a view of a storage, which several operations may have written. This works out what a view holds."""

import dataclasses
import math

import numpy as np
import torch

from checks.core.layouts import is_dense
from checks.frameworks.steps import Stack


def whole_storage(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())


def storage_length(x: torch.Tensor) -> int:
    """In elements of the tensor's own dtype."""
    return x.untyped_storage().nbytes() // x.itemsize


@dataclasses.dataclass(frozen=True)
class View:
    """Where a tensor's elements lie in its storage, and the signs that it applies lazily."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "View":
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.is_conj(), x.is_neg())

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def is_whole(self, length: int) -> bool:
        """Whether it shows a storage of this length as it is, element by element."""
        is_plain = not (self.offset or self.conjugated or self.negated)
        return is_plain and math.prod(self.shape) == length and is_dense(self.shape, self.strides)

    def within(self, storages: Stack) -> Stack:
        """Its elements in a stack of flat storages."""
        size = storages.itemsize
        strides = (storages.strides[0], *(stride * size for stride in self.strides))
        return np.ndarray((len(storages), *self.shape), storages.dtype, storages, self.offset * size, strides)

    def signed(self, x: Stack) -> Stack:
        x = np.conj(x) if self.conjugated else x
        return -x if self.negated else x
