"""Shows each ATen op of a run to an observer, on the tensors themselves. It keeps their tags, and no copies."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.layers import Visits
from checks.frameworks.steps import Frame, Stack, Step, StepKind
from checks.frameworks.torch import steps
from checks.frameworks.torch.guard import Guard, address_of
from checks.frameworks.torch.memory import View, storage_length
from checks.frameworks.torch.modes import ALLOCATIONS, mapped
from checks.frameworks.torch.steps import plain_name, tensors_in
from checks.frameworks.watching import Observer, Opaque, Tagged

Place = tuple[Sequence[Frame], str, bool]  # frames, the module's path, and whether it is in the backward pass
_NO_TAG = -1  # in a tag for each element
_ENGINE, _CALL_OF_A_LAYER = torch.autograd.graph.__file__, torch.nn.Module._call_impl.__code__
_TORCH, _OWN_CODE = f"{torch.__path__[0]}/", __file__.rpartition("/frameworks/")[0] + "/"


def frames_of_the_model(frame: Any) -> list[Frame]:
    """Innermost first, up to where refops called the model or PyTorch started the backward pass.

    The walk ends sooner, at the first layer that is not one of PyTorch's own, since no line beyond that is blamed.
    """
    frames: list[Frame] = []
    while frame:
        code = frame.f_code
        if code.co_name == "_call_the_model" or code.co_filename == _ENGINE:
            break
        if code is _CALL_OF_A_LAYER and frames and not frames[-1][0].startswith(_TORCH):
            break
        if not code.co_filename.startswith(_OWN_CODE):
            frames.append((code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def module_running_at(frame: Any) -> torch.nn.Module | None:
    """The innermost one."""
    while frame and frame.f_code is not _CALL_OF_A_LAYER:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class _Name(str):
    def __repr__(self) -> str:
        return self


class LiveStep(Step):
    """An op that has just run. It holds its operands, so it must not be kept."""

    def __init__(self, func: Any, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor], place: Place) -> None:
        self.func, self.args, self.kwargs, self.outputs = func, args, kwargs, outputs
        self.frames, self.module, self.backward = place

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return steps.shown_name(self.func)

    @functools.cached_property
    def kind(self) -> StepKind:  # type: ignore[override]
        return steps.kind_of(self.func, self.outputs)

    def with_operands(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(arrays)
        return mapped(self.args, self.kwargs, lambda x: next(given) if torch.is_tensor(x) and tensors_in(x) else x)

    def call_text(self, count: int) -> str:
        args, kwargs = self.with_operands([_Name(f"input{i}") for i in range(count)])
        given = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
        return f"torch.ops.{self.func}({', '.join(given)})"

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if steps.is_random(self.func):  # it would disturb the run's own random numbers
            raise NotImplementedError
        args, kwargs = self.with_operands(arrays)
        written = steps.outputs_of(self.func, args, kwargs, None)
        args, kwargs = mapped(args, kwargs, lambda x: x.clone() if any(x is y for y in written) else x)
        return steps.outputs_of(self.func, args, kwargs, self.func(*args, **kwargs))

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        raise NotImplementedError


class Follower(Guard):
    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]], observer: Observer, visits: Visits) -> None:
        super().__init__(tensors)
        self._observer, self._visits = observer, visits
        self._tags: dict[int, tuple[Any, Any]] = {}  # by address: the storage, weakly, and its tag
        self._forward: dict[int, Place] = {}  # where each autograd node was made
        self._allocated: Any = WeakIdKeyDictionary()  # where, for each storage that no op has written
        self._launch: Place = ((), "", False)
        self._changed: set[int] = set()

    def _tag_of(self, x: torch.Tensor) -> Any:
        storage, tag = self._tags.get(address_of(x), (None, None))
        if storage is None or storage.expired():
            return None
        if not torch.is_tensor(tag):
            return tag
        if len(tag) * x.itemsize != x.untyped_storage().nbytes():  # it is viewed as another dtype
            return int(tag.max())
        return tag.as_strided(x.shape, x.stride(), x.storage_offset())

    def tagged(self, x: torch.Tensor) -> Tagged:
        address = address_of(x)
        name = self._users[address][0] if address in self._users and address not in self._changed else ""
        return Tagged(x, self._tag_of(x), name)

    def _set_tag(self, x: torch.Tensor, tag: Any, is_new: bool) -> None:
        address, length = address_of(x), storage_length(x)
        rest = None
        if not is_new and x.numel() < length:  # the rest of the storage keeps what it has
            rest = self._tag_of(x.as_strided((length,), (1,), 0))
        is_mixed = (
            rest is not None
            and tag is not None
            and not (isinstance(rest, int) and isinstance(tag, int) and rest == tag)
        )
        if torch.is_tensor(tag) or is_mixed:
            each = torch.full((length,), _NO_TAG, dtype=torch.int32, device=x.device)
            each[:] = _NO_TAG if rest is None else rest
            view = View.of(x)
            once = tuple(slice(None if stride else 1) for stride in view.strides)
            each.as_strided(view.shape, view.strides, view.offset)[once] = tag[once] if torch.is_tensor(tag) else tag
            tag = each
        if x.numel() < length and isinstance(tag, int):  # an observer's own kind of number speaks of the whole
            tag = int(tag)
        if tag is not None:
            self._tags[address] = StorageWeakRef(x.untyped_storage()), tag
        elif rest is None:
            self._tags.pop(address, None)

    def place(self) -> Place:
        """A backward op belongs to the line that made its autograd node."""
        frames, node = frames_of_the_model(sys._getframe(1)), torch._C._current_autograd_node()
        if node is None:
            place = frames, self._visits.current.path, False
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
            return place
        made, module, _ = self._forward.get(node._sequence_nr(), ((), "", False))
        place = [*frames, *made], module, True
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place

    def _op(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], written: list[torch.Tensor]) -> Any:
        name, place = plain_name(func), self.place()
        inputs = list(map(self.tagged, operands))
        if written:
            inputs = [self._as_it_is_now(x) if any(x.array is y for y in written) else x for x in inputs]
        if steps.ignores_its_first_operand(name):
            inputs[0] = Tagged(inputs[0].array.new_zeros(()).expand(inputs[0].array.shape))
        if name == "_local_scalar_dense":
            self._read(operands[0])
        try:
            result = super()._op(func, args, kwargs, operands, written)
        except Exception:
            self._observer.raised(inputs)
            raise
        outputs = steps.outputs_of(func, args, kwargs, result)
        if name in ALLOCATIONS:
            for y in outputs:
                self._allocated[y.untyped_storage()] = place
        elif outputs and not any(y._is_zerotensor() for y in outputs):
            tags = self._observer.step(LiveStep(func, args, kwargs, outputs, place), inputs, outputs)
            self._changed.update(map(address_of, written))
            for y, tag in zip(outputs, tags, strict=True):
                if tag is not None or written:
                    self._set_tag(y, tag, is_new=not any(y is x for x in written))
        return result

    @staticmethod
    def _as_it_is_now(x: Tagged) -> Tagged:
        """Only for as long as the op that overwrites it is looked at."""
        return x._replace(array=x.array.clone())

    def _read(self, x: torch.Tensor) -> None:
        if not self._handed:
            frames, module, backward = self.place()
            inside_triton = max((i + 1 for i, (file, _) in enumerate(frames) if "/triton/" in file), default=0)
            self._launch = frames[inside_triton:], module, backward
        before = self.tagged(x)
        tag = self._observer.read(before)
        if tag is not before.tag:
            self._set_tag(x, tag, is_new=False)

    def _kernel(self, tensors: list[torch.Tensor]) -> None:
        """It belongs to the line that allocated its output, or else to the line that launched it."""
        places = [self._allocated.pop(x.untyped_storage(), None) for x in tensors]
        step = Opaque()
        step.frames, step.module, step.backward = next(filter(None, places), self._launch)
        tags = self._observer.step(step, [Tagged(x, self._tag_of(x)) for x in tensors], tensors)
        for x, tag in zip(tensors, tags, strict=True):
            self._set_tag(x, tag, is_new=False)
