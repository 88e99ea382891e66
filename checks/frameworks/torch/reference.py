"""A PyTorch function or module in the part of a reference."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from checks.core.call import Call, Role, the_reference
from checks.core.case import Like, Operands
from checks.core.devices import is_gpu
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.function import Evaluation, Probed
from checks.frameworks.torch import autograd, dynamo, private
from checks.frameworks.torch.backend import TorchBackend
from checks.frameworks.torch.function import TorchFunction
from checks.frameworks.torch.hollow import Hollows, NeedsValues
from checks.frameworks.torch.record import Recorder
from checks.frameworks.torch.replay import Noting, Replay
from checks.frameworks.torch.tensors import like_of, numpy_dtype
from checks.program.program import Recording
from checks.program.step import Interpreter, Value
from checks.program.survey import survey_of

_CPU = torch.device("cpu")
_RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_MOST_REPLAYS = 12  # each quantity at a few shapes. Cases of one shape mostly follow each other.
_UNSEEDED = 0x5EED  # if the generator still has this seed afterwards, the function has set none of its own


def dropout_settings(fn: Any) -> dict[str, float] | None:
    """Of PyTorch's own dropout in training, as a module or a function. None for anything else."""
    if type(fn) is torch.nn.Dropout and fn.training:
        return {"p": fn.p}
    keywords = {}
    if isinstance(fn, functools.partial) and not fn.args:
        fn, keywords = fn.func, fn.keywords
    if fn is not torch.nn.functional.dropout or not keywords.get("training", True):
        return None
    return {"p": keywords["p"]} if "p" in keywords else {}


class _AsAReference(TorchFunctionMode):
    """Shows a recorder what passes the dispatcher by. Under any such mode, modules leave their fused paths."""

    def __init__(self, recorder: Recorder[Any], on_a_gpu: bool) -> None:
        super().__init__()
        self._recorder, self._on_a_gpu = recorder, on_a_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.tolist:
            with private.no_dispatch_modes():
                return func(self._recorder.read(args[0]))
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            with private.no_dispatch_modes():
                self._recorder.hand_to_numpy(args[0])
                return func(*args, **kwargs)
        if func is private.flatten_weights_for_cudnn:
            return None
        with self._recorder.recurrent_layer() if func in _RECURRENT_LAYERS else contextlib.nullcontext():
            if not (self._on_a_gpu and torch.is_autocast_enabled("cuda")):
                return func(*args, **kwargs)
            with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):  # which would pass over the CPU's tensors
                return func(*args, **kwargs)


class TorchAsReference(TorchFunction):
    """It is run on the device of a backend, so it may loop. If it branches on values, it runs anew for each walk.

    `home` is the device on which its user would run it.
    """

    def __init__(self, fn: Callable[..., Any], call: Call, home: str) -> None:
        super().__init__(fn, call, "cpu")
        self._home = home
        self._replays: dict[Hashable, Replay] = {}  # the latest last

    def with_call(self, call: Call) -> Self:
        """For a call that differs in its plain values."""
        return self._variant(call=call.with_keywords(self.call.keywords), _replays={})

    def backend_on(self, device: str, judge: Backend) -> Backend:
        """One that takes the arrays of `judge`, and hands its results back to it."""
        try:
            return TorchBackend(self.find_device(device), judge)
        except UsageError:  # a build of PyTorch without CUDA, beside a JAX that has it
            return TorchBackend(_CPU, judge)

    @contextlib.contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        """Eagerly, with attention as its plain formula, and with nothing left of it afterwards."""
        with self.scope(), contextlib.ExitStack() as stack:
            self._device = device
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self.bound.kept())
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
            stack.enter_context(dynamo.in_plain_ops())
            yield

    @contextlib.contextmanager
    def _watched_by(self, recorder: Recorder[Any]) -> Iterator[None]:
        with recorder.recording(), _AsAReference(recorder, is_gpu(self._home)):
            yield

    def constants(self, arrays: Sequence[Any], backend: Backend) -> list[int]:
        """The arrays by which one of its ops refuses to be differentiated."""
        moved = [i for i, x in enumerate(arrays) if is_floating(x) and self.call.arrays[i].role is not Role.FIXED]
        return autograd.constants_among(moved, functools.partial(self.probe, arrays, backend, math.inf))

    def probe(
        self, arrays: Sequence[Any], backend: Backend, patience: float = math.inf, leaves: Collection[int] = ()
    ) -> Probed | None:
        """None if it reads the values of an array that is only a Like. After `patience` steps it raises TooLarge.

        The arrays at the positions `leaves` ask for a gradient.
        """
        assert isinstance(backend, TorchBackend)
        device = _CPU if any(isinstance(x, Like) for x in arrays) else backend.device
        recording, hollows = Recording(), Hollows()
        recorder = Recorder(recording, is_gpu(self._home))
        recorder.hollows, recorder.patience, recorder.finds_loops = hollows if device == _CPU else None, patience, True
        with self._running(device), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_UNSEEDED)
            own = [
                hollows.make(x.shape, getattr(torch, x.dtype.name))
                if isinstance(x, Like)
                else backend.put(x).to(device, copy=True)
                for x in arrays
            ]
            arguments = [recording.argument(like_of(x)) for x in own]
            for x, source in zip(own, arguments, strict=True):
                recorder.give(x, source)
            try:
                with self._watched_by(recorder), torch.enable_grad():
                    outputs = self.flat(*autograd.as_intermediates(own, leaves))
            except NeedsValues:
                return None
            if recorder.random and torch.initial_seed() == _UNSEEDED:
                raise UsageError(
                    f"{the_reference(self.name)} draws random numbers ({recorder.random}), so it has no one true "
                    "result. Switch dropout off with `.eval()`, pass the random numbers as an argument, or check the "
                    "dropout alone, against refops.dropout."
                )
            now = [self._as_it_is_now(i, x) for i, x in enumerate(own)]
        written = {i for i, x in enumerate(own) if now[i] is not x or recorder.memory.was_overwritten(x)}
        survey = survey_of(recording, arguments, [recorder.value_of(y) for y in (*outputs, *(now[i] for i in written))])
        return Probed([Like(tuple(y.shape), numpy_dtype(y.dtype)) for y in outputs], survey, written)

    @contextlib.contextmanager
    def _interpreted(
        self, interpreter: Interpreter[Value], backend: Backend, given: Operands, values: Sequence[Value]
    ) -> Iterator[tuple[Recorder[Value], Operands]]:
        assert isinstance(backend, TorchBackend)
        with self._running(backend.device):
            own, recorder = given.map(lambda x: backend.put(x).clone()), Recorder(interpreter, is_gpu(self._home))
            for x, value in zip(own.flat(), values, strict=True):
                recorder.give(x, value)
            yield recorder, own

    def walk_on(
        self,
        backend: Backend,
        interpreter: Interpreter[Value],
        quantity: Quantity,
        operands: Operands,
        values: Sequence[Value],
    ) -> list[Value]:
        assert isinstance(backend, TorchBackend)
        key = quantity, operands.signature(), backend.device, interpreter.wants_frames
        if replay := self._replays.pop(key, None):
            self._replays[key] = replay
            with self.scope(), private.no_function_modes(), private.no_autocast(), torch.no_grad():
                return replay.run(interpreter, values)
        noting = Noting(interpreter)
        given = [noting.given(Like(x.shape, x.dtype), value) for x, value in zip(operands.flat(), values, strict=True)]
        with self._interpreted(noting, backend, operands, given) as (recorder, own):
            with self._watched_by(recorder):
                results = self._results_of(quantity, own)
            found = list(map(recorder.value_of, results))
        if not recorder.follows_values and (replay := noting.replay(found)):
            self._replays = dict([*self._replays.items(), (key, replay)][-_MOST_REPLAYS:])
        return [y.value for y in found]

    def walk_whole(
        self, backend: Backend, interpreter: Interpreter[Value], arrays: Sequence[Any], values: Sequence[Value]
    ) -> tuple[list[Value], Callable[[Sequence[Any]], Any]]:
        """The values of all tensors that it returns, and a function that puts arrays in their places in its result."""
        with self._interpreted(interpreter, backend, Operands(arrays), values) as (recorder, own), self._settings():
            args, kwargs = self.call.rebuild(own.arrays)
            with self._watched_by(recorder):
                result = self.fn(*args, **kwargs)
            found = [recorder.value_of(y) for y in private.pytree.tree_leaves(result) if torch.is_tensor(y)]

        def filled(arrays: Sequence[Any]) -> Any:
            given = iter(arrays)
            return private.pytree.tree_map_only(torch.Tensor, lambda y: next(given), result)

        return found, filled

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        """Without a wait for the device, which a dispatch mode has no need of."""
        with self._settings():
            return self._measure(quantity, operands, inference)
