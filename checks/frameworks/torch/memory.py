"""A tensor is a view of a storage, which several operations may have written. This works out what a view holds."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Generic, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.core.case import Like
from checks.core.layouts import is_dense
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import is_floating_tensor, like_of
from checks.program.step import Interpreter, Place, Stack, Step, StepKind, Tag, Value, depth_of

_OF_A_VIEW = frozenset([Tag.VIEW, Tag.ARRANGES, Tag.LINEAR, Tag.KEEPS_MASKS])
_OF_A_SLICE = _OF_A_VIEW | {Tag.SLICES}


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

    def is_whole(self, length: int) -> bool:
        """Whether it shows a storage of this length as it is, element by element."""
        is_plain = not (self.offset or self.conjugated or self.negated)
        return is_plain and math.prod(self.shape) == length and is_dense(self.shape, self.strides)

    def within(self, storages: Stack) -> Stack:
        """Its elements in a stack of flat storages."""
        strides = (storages.shape[1], *self.strides)
        return storages.as_strided((len(storages), *self.shape), strides, storages.storage_offset() + self.offset)

    def signed(self, x: Stack) -> Stack:
        x = x.conj_physical() if self.conjugated else x
        return -x if self.negated else x


class Owner(Protocol):
    """What a Memory asks of its recorder."""

    def first_met(self, whole: torch.Tensor) -> Any:
        """The value of a whole storage that no op has made."""

    def never_written(self, whole: torch.Tensor) -> Any:
        """The value of one that was only allocated."""

    def place_of_a_view(self) -> Place: ...


class Memory(Generic[Value]):
    """The interpreter's value for what was written through each view of each storage. Reading another is a step."""

    def __init__(self, interpreter: Interpreter[Value], owner: Owner) -> None:
        self._interpreter, self._owner = interpreter, owner
        self._storages: Any = WeakIdKeyDictionary()  # for each dtype, a list of views with their values
        self._overwritten: Any = WeakIdKeyDictionary()

    def knows(self, x: torch.Tensor) -> bool:
        return x.untyped_storage() in self._storages

    def was_overwritten(self, x: torch.Tensor) -> bool:
        return x.untyped_storage() in self._overwritten

    def allocate(self, x: torch.Tensor) -> None:
        self._storages[x.untyped_storage()] = {x.dtype: []}

    def write(self, x: torch.Tensor, value: Value, is_new: bool) -> None:
        """`is_new` says that the rest of its storage holds nothing that could be read."""
        if private.is_all_zeros(x):
            return
        if not is_new:
            self._overwritten[x.untyped_storage()] = True
        if not x.numel():
            return
        view = View.of(x)
        if is_new or view.is_whole(storage_length(x)):
            self._storages.setdefault(x.untyped_storage(), {})[x.dtype] = [(view, value)]
            return
        writes = self._writes_to(x)
        if writes and writes[-1][0] == view:
            writes.pop()
        writes.append((view, value))

    def _writes_to(self, x: torch.Tensor) -> list[tuple[View, Value]]:
        by_dtype = self._storages.setdefault(x.untyped_storage(), {})
        if x.dtype not in by_dtype:
            whole = whole_storage(x)
            by_dtype[x.dtype] = [(View.of(whole), self._owner.first_met(whole))]
        return by_dtype[x.dtype]

    def value_of(self, x: torch.Tensor) -> Value:
        if not x.numel() or private.is_all_zeros(x):
            return self._interpreter.constant(torch.zeros(x.shape, dtype=x.dtype))
        writes, view, length = self._writes_to(x), View.of(x), storage_length(x)
        flat = View((length,), (1,), 0, False, False)
        if not writes:
            writes.append((flat, self._owner.never_written(whole_storage(x))))
        if writes[-1][0] == view:
            return writes[-1][1]
        if len(writes) > 1 or writes[0][0] != flat:
            views, values = zip(*writes, strict=True)
            gather = functools.partial(_gathered, views, length)
            writes[:] = [(flat, self._step(gather, Like(flat.shape, x.dtype), _OF_A_VIEW, values))]
        tags = _OF_A_SLICE if x.numel() < length else _OF_A_VIEW
        return self._step(functools.partial(_viewed, view), like_of(x), tags, [writes[0][1]])

    def _step(self, run_wide: Any, like: Like, tags: frozenset[Tag], inputs: Sequence[Value]) -> Value:
        step = Step("view", StepKind.EXACT, run_wide, [like], None, tags, self._owner.place_of_a_view())
        return self._interpreter.step(step, list(inputs))[0]


def _gathered(views: Sequence[View], length: int, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    """The whole of a storage, from what was written through these views, in this order."""
    first = stacks[0]
    if len(stacks) == 1 and views[0].is_whole(length):
        return [first.reshape(len(first), length)]
    storages = first.new_full((depth_of(stacks), length), torch.nan if is_floating_tensor(first) else 0)
    for view, stack in zip(views, stacks, strict=True):
        once = [slice(None if stride else 1) for stride in view.strides]
        view.within(storages)[:, *once] = view.signed(stack)[:, *once]
    return [storages]


def _viewed(view: View, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    return [view.signed(view.within(stacks[0].contiguous()))]
