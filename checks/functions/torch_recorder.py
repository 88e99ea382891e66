"""Keeps what each ATen operation saw and made."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from checks.functions.base import Arrays, Disturb, Event, Frame, Link
from checks.subjects.torch_subject import to_torch
from refops._oracle import to_numpy


def _tensors(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if torch.is_tensor(x) and x.layout == torch.strided]


def _copies(tensors: Sequence[Any]) -> Arrays:
    return [to_numpy(x).copy() for x in tensors]


def _with(tree: Any, arrays: Arrays) -> Any:
    """The same arguments with other values. Strides are kept, since a view may depend on them."""
    given = iter(arrays)

    def replace(x: Any) -> Any:
        if not _tensors(x):
            return x
        new = to_torch(next(given), x.device)
        return (
            new
            if 0 in x.stride()
            else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(new)
        )

    return pytree.tree_map(replace, tree)


def _rerun(func: Any, tree: Any, arrays: Arrays) -> Arrays:
    args, kwargs = _with(tree, arrays)
    with torch.no_grad():
        return _copies(_tensors(func(*args, **kwargs)))


def stack_from(frame: Any) -> list[Frame]:
    """The frames up to where the function, or the backward pass, was called."""
    frames = []
    while frame and frame.f_code.co_name not in ("_flat", "_engine_run_backward"):
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames if frame else []


class Recorder(TorchDispatchMode):
    def __init__(self, disturb: Disturb | None) -> None:
        super().__init__()
        self._disturb = disturb
        self._events: list[Event] = []
        self._alive: list[Any] = []  # so that no address is used twice
        self._made: dict[Any, Link] = {}  # by view
        self._written: dict[int, Link] = {}  # by storage
        self._forward: dict[int, list[Frame]] = {}  # by autograd node

    def begin(self, names: Sequence[str], tensors: Sequence[Any]) -> None:
        for name, x in zip(names, tensors, strict=True):
            self._note(Event(f"input {name}", [], _copies([x]), []), [x], writes=True)

    def finish(self, outputs: Sequence[Any]) -> list[Event]:
        arrays = _copies(outputs)
        sources = list(map(self._source, outputs, arrays))
        return [*self._events, Event("output", arrays, [], sources)]

    @staticmethod
    def _view(x: Any) -> Any:
        return x.data_ptr(), x.shape, x.stride(), x.dtype

    def _source(self, x: Any, now: Any) -> Link | None:
        link = self._made.get(self._view(x))
        if self._disturb or (link and self._events[link[0]].outputs[link[1]].tobytes() == now.tobytes()):
            return link
        writer = self._written.get(x.untyped_storage().data_ptr())
        if writer is None:
            return None
        # It has changed since: through another view, or by a kernel that ATen does not see, such as Triton's.
        earlier = self._events[writer[0]]
        through_a_view = link is not None and writer[0] > link[0]
        inputs = [earlier.outputs[writer[1]]] * through_a_view
        name = earlier.name if through_a_view else "custom kernel"
        self._note(
            Event(name, inputs, [now], [writer] * len(inputs), earlier.frames, earlier.backward), [x], writes=False
        )
        return len(self._events) - 1, 0

    def _note(self, event: Event, outputs: Sequence[Any], writes: bool) -> None:
        if self._disturb:
            for y, old, new in zip(
                outputs, event.outputs, self._disturb.after(event.name, event.inputs, event.outputs), strict=True
            ):
                if writes and new is not old and 0 not in y.stride():
                    y.data.copy_(to_torch(new, y.device))
            return
        self._events.append(event)
        self._alive += outputs
        for i, y in enumerate(outputs):
            self._made[self._view(y)] = len(self._events) - 1, i
            if writes:
                self._written[y.untyped_storage().data_ptr()] = len(self._events) - 1, i

    def _where(self) -> tuple[list[Frame], bool]:
        """A backward operation belongs to the line that made its autograd node."""
        frames, node = stack_from(sys._getframe(2)), torch._C._current_autograd_node()
        if node is None:
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, frames)
            return frames, False
        return [*frames, *self._forward.get(node._sequence_nr(), [])], True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tree, name = (
            (args, kwargs or {}),
            f"aten.{func.overloadpacket.__name__}" if func.namespace == "aten" else str(func),
        )
        tensors = _tensors(tree)
        inputs = _copies(tensors)
        sources = list(map(self._source, tensors, inputs))
        if (
            self._disturb
            and not func._schema.is_mutable
            and (moved := self._disturb.before(name, inputs)) is not inputs
        ):
            args, kwargs = _with(tree, moved)
        result = func(*args, **kwargs or {})
        outputs = _tensors(result)
        if "empty" in name:  # whatever it holds would look like a result
            for y in outputs:
                y.zero_()
        frames, backward = self._where()
        event = Event(name, inputs, _copies(outputs), sources, frames, backward, functools.partial(_rerun, func, tree))
        self._note(event, outputs, writes=not func.is_view)
        return result
