"""Writes down the ops of a run without their results, so that any part of it can be run again in float64."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.core.formats import Format
from checks.frameworks.backend import HOST
from checks.frameworks.steps import Hook, StepKind, Value
from checks.frameworks.torch import attention, grouped, steps
from checks.frameworks.torch.backend import TorchBackend
from checks.frameworks.torch.guard import Guard
from checks.frameworks.torch.memory import View, whole_storage
from checks.frameworks.torch.modes import ALLOCATIONS, mapped
from checks.frameworks.torch.shadow import Shadow
from checks.frameworks.torch.steps import plain_name, tensors_in
from checks.frameworks.torch.tensors import is_floating_tensor, numpy_dtype
from checks.frameworks.watching import Opaque, Segment, leading_to

_WHOLE_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")  # one op each, with many roundings
_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class _Memory:
    """Stands for a storage, which may be long gone."""

    size: int
    device: torch.device


@dataclasses.dataclass(frozen=True)
class _Ref:
    """Stands for a tensor."""

    memory: _Memory
    dtype: torch.dtype
    view: View

    def within(self, storages: dict[_Memory, Any]) -> torch.Tensor:
        if self.memory not in storages:
            storages[self.memory] = torch.UntypedStorage(self.memory.size, device=self.memory.device)
        x = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        x.set_(storages[self.memory], self.view.offset, self.view.shape, self.view.strides)
        x = x.conj() if self.view.conjugated else x
        return torch._neg_view(x) if self.view.negated else x


@dataclasses.dataclass(eq=False)
class _Entry:
    """An op, or else the `contents` with which a memory starts."""

    outputs: list[_Ref]
    inputs: Sequence[_Ref] = ()
    needs: Sequence["_Entry"] = ()
    func: Any = None
    args: Any = ()
    kwargs: Any = None
    name: str = ""
    kind: StepKind = StepKind.EXACT
    is_backward: bool = False
    contents: Any = None
    is_opaque: bool = False  # its contents were computed in this run, by something that cannot be repeated
    is_random: bool = False
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))


class Source(NamedTuple):
    ref: _Ref
    entry: _Entry  # the last that wrote to it


class Tape(Guard):
    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        super().__init__(tensors)
        self._last: Any = WeakIdKeyDictionary()  # for each storage, its memory and the last entry that wrote to it

    def _ref(self, x: torch.Tensor, is_new: bool) -> _Ref:
        storage = x.untyped_storage()
        memory = _Memory(storage.nbytes(), x.device) if is_new else self._last[storage][0]
        return _Ref(memory, x.dtype, View.of(x))

    def start(self, x: torch.Tensor, contents: torch.Tensor, **more: Any) -> None:
        """From here on, `x` has no history. It holds `contents`, which never change."""
        ref = self._ref(x, is_new=True)
        self._last[x.untyped_storage()] = ref.memory, _Entry([ref], contents=contents, **more)

    def source_of(self, x: torch.Tensor) -> Source:
        if x.untyped_storage() not in self._last:
            whole = whole_storage(x)
            self.start(whole, whole)
        return Source(self._ref(x, is_new=False), self._last[x.untyped_storage()][1])

    def _start_as_it_is(self, x: torch.Tensor, is_random: bool) -> None:
        whole = whole_storage(x)
        self.start(whole, whole.clone(), is_opaque=not is_random, is_random=is_random)

    def _kernel(self, tensors: list[torch.Tensor]) -> None:
        for x in tensors:
            entry = self.source_of(x).entry
            if entry.contents is None or not self._still_holds(entry, x):
                self._start_as_it_is(x, is_random=False)

    @staticmethod
    def _still_holds(entry: _Entry, x: torch.Tensor) -> bool:
        (ref,) = entry.outputs
        return torch.equal(ref.within({ref.memory: x.untyped_storage()}), entry.contents.to(ref.dtype))

    def _op(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], written: list[torch.Tensor]) -> Any:
        for x in written:
            last = self.source_of(x).entry
            if last.contents is not None and torch._C._is_alias_of(last.contents, x):
                last.contents = last.contents.clone()
        if plain_name(func) in ALLOCATIONS:  # a write to some of its elements reads the others
            result = func(*args, **kwargs)
            for y in tensors_in(result):
                self.start(y, y.new_zeros(()).expand(y.shape))
            return result
        entry = self.entry_for(func, args, kwargs)
        result = super()._op(func, args, kwargs, operands, written)
        outputs = steps.outputs_of(func, args, kwargs, result)
        if entry is None:
            is_random = steps.is_random(func) or attention.has_dropout(func, args, kwargs)
            for y in outputs:
                self._start_as_it_is(y, is_random)
        else:
            self.finish(entry, outputs)
        return result

    def entry_for(self, func: Any, args: Any, kwargs: Any) -> _Entry | None:
        """Before the op runs. None if it cannot be run again."""
        if not hasattr(func, "_schema") or steps.is_random(func) or attention.has_dropout(func, args, kwargs):
            return None
        if plain_name(func) in _WHOLE_LAYERS:
            return None
        if any(torch.is_tensor(x) and (not tensors_in(x) or x._is_zerotensor()) for x in args):
            return None
        name, kind = plain_name(func), steps.kind_of(func, tensors_in(args))
        if formula := attention.as_formula(func, args, kwargs) or grouped.as_formula(func, args, kwargs):
            (func, args), kwargs = formula, {}
        sources: list[Source] = []

        def noted(x: Any) -> Any:
            if not torch.is_tensor(x):
                return x
            sources.append(self.source_of(x))
            return sources[-1].ref

        args, kwargs = mapped(args, kwargs, noted)
        inputs, needs = [one.ref for one in sources], [one.entry for one in sources]
        return _Entry([], inputs, needs, func, args, kwargs, name, kind, steps.is_in_the_backward_pass())

    def finish(self, entry: _Entry, outputs: Sequence[torch.Tensor]) -> None:
        entry.number = next(_numbers)
        for y in outputs:
            is_new = y.untyped_storage() not in self._last
            entry.outputs.append(self._ref(y, is_new))
            self._last[y.untyped_storage()] = entry.outputs[-1].memory, entry


class TapeSegment(Segment):
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        found = self._entries = leading_to([source.entry for source in sources], lambda entry: entry.needs)
        self.names = {entry.name for entry in found}
        refs = [ref for entry in found for ref in entry.outputs]
        self._device = sources[0].ref.memory.device
        self.backend = TorchBackend(self._device, HOST)
        self.kinds = frozenset(entry.kind for entry in found)
        self.formats = {Format.of(numpy_dtype(ref.dtype)) for ref in refs if ref.dtype.is_floating_point}
        self.largest = max(math.prod(ref.view.shape) for ref in refs)
        self.has_unseen_steps = any(entry.is_opaque for entry in found)
        self.is_random = any(entry.is_random for entry in found)

    def walk(self, hook: Hook[Value], argument: Callable[[Any], Value]) -> Iterator[tuple[int, Value]]:
        shadow = Shadow(hook, [], self._device, on_a_gpu=self._device.type == "cuda")
        shadow.is_differentiated = any(entry.is_backward for entry in self._entries)
        last_use = {ref.memory: entry for entry in self._entries for ref in (*entry.inputs, *entry.outputs)}
        storages: dict[_Memory, Any] = {}
        for entry in self._entries:
            with torch.no_grad(), torch._C._DisableAutocast():
                if entry.contents is None:
                    _repeat(entry, storages, shadow)
                else:
                    _fill(entry, storages, shadow, hook, argument)
            self.lacks_float64 = shadow.lacks_float64
            for index, source in enumerate(self._sources):
                if source.entry is entry:
                    yield index, shadow.value_of(source.ref.within(storages))
            for ref in (*entry.inputs, *entry.outputs):
                if last_use[ref.memory] is entry:
                    storages.pop(ref.memory, None)


def _fill(
    entry: _Entry, storages: Any, shadow: Shadow[Value], hook: Hook[Value], argument: Callable[[Any], Value]
) -> None:
    x = entry.outputs[0].within(storages).copy_(entry.contents)
    value = argument(entry.contents)
    if entry.is_opaque and is_floating_tensor(x):
        (value,) = hook.step(Opaque(), [value])
    shadow.give(x, value)


def _repeat(entry: _Entry, storages: Any, shadow: Shadow[Any]) -> None:
    args, kwargs = mapped(entry.args, entry.kwargs, lambda x: x.within(storages) if isinstance(x, _Ref) else x)
    with steps.in_the_backward_pass(entry.is_backward), shadow:
        result = entry.func(*args, **kwargs)
    outputs = steps.outputs_of(entry.func, args, kwargs, result)
    for ref, y in zip(entry.outputs, outputs, strict=False):
        if ref.memory not in storages and View.of(y) == ref.view and y.dtype == ref.dtype:
            storages[ref.memory] = y.untyped_storage()
        elif storages.get(ref.memory) is not y.untyped_storage():  # it is laid out otherwise this time
            x = ref.within(storages)
            shadow.give(x.copy_(y), shadow.value_of(y))
