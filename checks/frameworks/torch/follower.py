"""Shows each step of a run to an observer, on the tensors themselves. It keeps their tags, and no copies."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.layers import Visits
from checks.frameworks.torch import ops, private
from checks.frameworks.torch.collectives import Collective, Gates, Kind, entry_of
from checks.frameworks.torch.model_record import ModelRecorder
from checks.frameworks.torch.received import received
from checks.frameworks.torch.steps import operands_of
from checks.frameworks.torch.tensors import like_of, tensors_in
from checks.frameworks.watching import NO_TAG, Observer, Tagged
from checks.program.step import UNSEEN_KERNEL, At, Frame, Interpreter, Step, Tag

_ENGINE = torch.autograd.graph.__file__
_CALLERS = ("_call_the_model", "run_apart")  # the functions of refops that call the user's
_TORCH, _OWN_CODE = f"{torch.__path__[0]}/", __file__.rpartition("/frameworks/")[0] + "/"


def frames_of_the_model(frame: Any) -> list[Frame]:
    """Innermost first, up to where refops called the model or PyTorch started the backward pass.

    The walk ends sooner, at the first layer that is not one of PyTorch's own, since no line beyond that is blamed.
    """
    frames: list[Frame] = []
    while frame:
        code = frame.f_code
        if code.co_name in _CALLERS or code.co_filename == _ENGINE:
            break
        if code is private.CALL_OF_A_LAYER and frames and not frames[-1][0].startswith(_TORCH):
            break
        if not code.co_filename.startswith(_OWN_CODE):
            frames.append((code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def module_running_at(frame: Any) -> torch.nn.Module | None:
    """The innermost one."""
    while frame and frame.f_code is not private.CALL_OF_A_LAYER:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class _Tags(Interpreter[Tagged]):
    """Carries tags through the views of a storage. Only the form of each array is kept."""

    def constant(self, x: torch.Tensor) -> Tagged:
        return Tagged(like_of(x))

    def step(self, step: Step, inputs: list[Tagged]) -> list[Tagged]:
        (like,), tags = step.outputs, [x.tag for x in inputs if x.tag is not None]
        if len(inputs) == 1 and not any(map(torch.is_tensor, tags)):
            return [inputs[0]._replace(array=like)]
        if not any(map(torch.is_tensor, tags)) and len(set(tags)) < 2:
            return [
                Tagged(like, int(tags[0]) if tags else None)
            ]  # an observer's own kind of number speaks of the whole
        each = [torch.as_tensor(NO_TAG if x.tag is None else x.tag, dtype=torch.int32) for x in inputs]
        stacks = [tag.cpu().expand(x.array.shape)[None] for tag, x in zip(each, inputs, strict=True)]
        return [Tagged(like, step.run_wide(stacks, torch)[0][0])]


class Follower(ModelRecorder[Tagged]):
    models_rounding = False

    def __init__(
        self,
        observer: Observer,
        visits: Visits,
        tensors: Sequence[tuple[str, torch.Tensor]],
        on_a_gpu: bool,
        gates: Gates | None = None,
    ) -> None:
        super().__init__(_Tags(), tensors, on_a_gpu)
        self._observer, self._visits, self._gates = observer, visits, gates
        self._forward: dict[int, At] = {}  # where each autograd node was made
        self._allocated: Any = WeakIdKeyDictionary()  # where, for each storage that no op has written
        self._launch = At()

    def tagged(self, x: torch.Tensor) -> Tagged:
        _, tag, name = self.value_of(x)
        return Tagged(x, tag.to(x.device) if torch.is_tensor(tag) else tag, name)

    def op(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._gates and (entry := entry_of(func)):
            return self._collective(self._gates, Collective(entry, func, args, kwargs))
        try:
            result = super().op(func, args, kwargs)
        except Exception:
            self._observer.raised(list(map(self.tagged, operands_of(func, args, kwargs))))
            raise
        if ops.allocates(func):
            self._allocated.update({y.untyped_storage(): self._place() for y in tensors_in(result)})
        return result

    def _collective(self, gates: Gates, call: Collective) -> Any:
        sent = [(x.to("cpu", copy=True), self._observer.shared(self.tagged(x))) for x in call.sent]
        place, result = self._place(), call.func(*call.args, **call.kwargs)
        if call.entry.kind is not Kind.BARRIER:
            gates.share(call, sent, functools.partial(self._receive, call, result, place))
        return result

    def _receive(self, call: Collective, result: Any, place: At, sent: Sequence[Sequence[tuple[Any, Any]]]) -> None:
        """`sent` has each member's tensors, with what its observer knows of them."""
        found = received(call, result, [sum(x.numel() for x, _ in own) for own in sent])
        pairs = [(x.to(found[0].array.device), shared) for own in sent for x, shared in own if found]
        if not pairs:
            return
        pool = torch.cat([x.flatten() for x, _ in pairs])
        tags = torch.cat([self._observer.adopted(x, shared).flatten() for x, shared in pairs])
        for y, positions, reduction in found:
            terms, step = pool[positions].to(y.dtype), UNSEEN_KERNEL
            if reduction:  # a ring of ranks rounds each partial sum
                step = self._step_of(reduction, (terms, [0]), {}, y)
                step = step._replace(tags=step.tags | {Tag.IN_A_TREE} if step.kind.adds_up else step.tags)
            given = Tagged(terms, tags[positions] if (tags != NO_TAG).any() else None)
            (tag,) = self._observer.step(step._replace(name=f"c10d.{call.entry.kind}", place=place), [given], [y])
            self._write(y, Tagged(like_of(y), tag), is_new=False)

    def read(self, x: torch.Tensor) -> torch.Tensor:
        for before in map(self.tagged, tensors_in(x)):
            if (tag := self._observer.read(before)) is not before.tag:
                self._write(x, Tagged(like_of(x), tag), is_new=False)
        return x

    def hand_out(self, x: torch.Tensor, is_the_first: bool) -> None:
        if is_the_first:
            place = self._place()
            inside = max((i + 1 for i, (file, _) in enumerate(place.frames) if "/triton/" in file), default=0)
            self._launch = place._replace(frames=place.frames[inside:])
        self.read(x)

    def kernel(self, tensors: Sequence[torch.Tensor]) -> None:
        """It belongs to the line that allocated its output, or else to the line that launched it."""
        places = [self._allocated.pop(x.untyped_storage(), None) for x in tensors]
        step = UNSEEN_KERNEL._replace(place=next(filter(None, places), self._launch))
        tags = self._observer.step(step, [self.tagged(x)._replace(name="") for x in tensors], tensors)
        for x, tag in zip(tensors, tags, strict=True):
            if tag is not self.value_of(x).tag:
                self._write(x, Tagged(like_of(x), tag), is_new=False)

    def _inputs(self, func: Any, args: Any, kwargs: Any) -> list[Tagged]:
        """One that the op overwrites is copied, for as long as the op is looked at."""
        written, inputs = ops.written_by(func, args, kwargs), map(self.tagged, operands_of(func, args, kwargs))
        return [x._replace(array=x.array.clone()) if any(x.array is y for y in written) else x for x in inputs]

    def _take(self, step: Step, inputs: list[Tagged], outputs: Sequence[torch.Tensor]) -> list[Tagged]:
        return list(map(Tagged, step.outputs, self._observer.step(step, inputs, outputs)))

    def _place(self) -> At:
        """A backward op belongs to the line that made its autograd node."""
        frames, node = frames_of_the_model(sys._getframe(1)), private.running_node()
        place = At(frames, self._visits.current.path)
        if node is not None:
            made = self._forward.get(private.number_of(node), At())
            place = At([*frames, *made.frames], made.module, backward=True)
        self._forward.setdefault(private.next_node_number() - 1, place)
        return place

    def first_met(self, whole: torch.Tensor) -> Tagged:
        return Tagged(like_of(whole), name=self._names.get(private.storage_address(whole), ""))

    def never_written(self, whole: torch.Tensor) -> Tagged:
        return Tagged(like_of(whole))
