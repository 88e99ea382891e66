"""A tensor is a view of a storage, which several operations may have written. This works out what a view holds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from checks.core.layouts import is_dense
from checks.frameworks.steps import Stack, Step, StepKind, depth_of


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


class Rearrangement(Step):
    """From what was written through some views, in that order, to what another one shows."""

    name, kind = "view", StepKind.EXACT

    def __init__(self, written: Sequence[View], read: View) -> None:
        self._written, self._read = written, read

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.run_wide([x[None] for x in arrays], np)[0][0, ...]]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        storages = np.zeros((depth_of(stacks), max(view.end for view in (*self._written, self._read))), stacks[0].dtype)
        for view, stack in zip(self._written, stacks, strict=True):
            view.within(storages)[...] = view.signed(stack)
        return [self._read.signed(self._read.within(storages).copy())]
