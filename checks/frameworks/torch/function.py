"""The adapter for PyTorch functions and modules."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from checks.core.call import Call, Role
from checks.core.case import Case, Operands
from checks.core.errors import Unsupported, mentions
from checks.core.formats import is_floating
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks.backend import Backend
from checks.frameworks.function import Evaluation, Function, Outcome, Pullback, flatten
from checks.frameworks.torch import autograd, dynamo, private, tensors
from checks.frameworks.torch.arrays import TorchArrays
from checks.frameworks.torch.backend import TorchBackend
from checks.frameworks.torch.bound import TorchBound
from checks.frameworks.torch.guard import Guard
from checks.frameworks.torch.model_record import ModelRecorder
from checks.frameworks.torch.poison import Poison
from checks.frameworks.torch.tensors import is_floating_tensor
from checks.program.program import Recording
from checks.program.step import Interpreter, Tag, Value
from checks.program.survey import Survey, survey_of

_USES_AUTOGRAD_ITSELF = ("does not require grad",)
_MOST_CACHED = 2**25  # elements; after a larger case, PyTorch gives its spare memory back for the judge
_DELAY = 10**8  # GPU cycles, some 50 ms: time for the host to queue a whole call behind it
_REPLAY_TOLERANCE = 1e-2  # a replay that lacks a raw kernel is wholly wrong, so this need not be sharp


def _is_autograd_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, torch.autograd.Function)


def callable_of(fn: Any) -> Callable[..., Any]:
    return fn.apply if _is_autograd_class(fn) else fn


def _conjugate(x: Any) -> Any:
    """PyTorch's gradient is the conjugate of JAX's at the conjugate cotangent."""
    if torch.is_tensor(x):
        return x.conj()
    return np.asarray(np.conj(x)) if np.iscomplexobj(x) else x


@contextlib.contextmanager
def _continuing(states: list[torch.Tensor], device: torch.device) -> Iterator[None]:
    """The random generators go on from `states`, which afterwards holds where they got to."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator, own in zip(generators, states, strict=False):
        generator.set_state(own)
    try:
        yield
    finally:
        states[:] = [generator.get_state() for generator in generators]


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """PyTorch's threads spin while they wait for each other. Beside other runs, that costs more than small ops do."""
    before = torch.get_num_threads()
    if before == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class TorchFunction(TorchArrays, Function):
    library = "PyTorch"
    has_inference_mode = True
    bound_class = TorchBound
    bound: TorchBound

    def __init__(self, fn: Any, call: Call, device: str) -> None:
        super().__init__(callable_of(fn), call, device)
        self._compilations = dynamo.Compilations()
        self._poison: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._is_held, self._random_state = False, list[torch.Tensor]()

    def __enter__(self) -> Self:
        super().__enter__()
        self._cleanup.callback(self._compilations.forget)
        return self

    @on_one_thread()
    def unlike(self, first: Evaluation, others: Sequence[Evaluation]) -> list[Evaluation]:
        """With one wait for the device in all."""
        forms = {
            tuple(y if y is None else (y.shape, y.dtype, y.device) for group in own for y in group)
            for own in (first, *others)
        }
        if len(forms) > 1:
            return super().unlike(first, others)
        differs = torch.zeros(len(others), dtype=torch.bool)
        for usual, *each in zip(*([*own.values, *own.derivatives] for own in (first, *others)), strict=True):
            if usual is not None and usual.numel():
                rows: Any = tensors.bits_of(torch.stack([usual, *each])).reshape(len(each) + 1, -1)
                if rows.device.type == "cpu":  # NumPy compares them several times as fast
                    rows = rows.numpy()
                differs |= torch.as_tensor((rows[1:] != rows[0]).any(1), device="cpu")
        return list(itertools.compress(others, differs.tolist()))

    @staticmethod
    def signature(fn: Callable[..., Any]) -> inspect.Signature:
        owner: Any = getattr(fn, "__self__", fn)
        if _is_autograd_class(owner):
            parameters = list(inspect.signature(owner.forward).parameters.values())
            takes_a_context = owner.setup_context is torch.autograd.Function.setup_context
            return inspect.Signature(parameters[1:] if takes_a_context else parameters)
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)

    @staticmethod
    def wants_gradient(thing: Any) -> bool:
        if isinstance(thing, torch.nn.Module):
            return any(parameter.requires_grad for parameter in thing.parameters())
        return torch.is_tensor(thing) and thing.requires_grad

    @staticmethod
    def is_detached(y: Any) -> bool:
        return not y.requires_grad

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        with self._settings(), self._poison:
            found = self._measure(quantity, operands, inference)
            if self._device.type == "cuda" and not self._is_held:
                torch.cuda.synchronize()
        return found

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        if self._is_held:
            yield
            return
        with super().scope(), torch.inference_mode(False):
            yield

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Gradients on and the device current. The caller's random state is put back afterwards."""
        on_gpu = self._device.type == "cuda"
        if self._is_held:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self._device] if on_gpu else []))
            if self.advances_random_state:
                stack.enter_context(_continuing(self._random_state, self._device))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(self._compilations.watched())
            if on_gpu:
                stack.enter_context(torch.cuda.device(self._device))
            if self.is_a_peer:
                stack.enter_context(on_one_thread())
            yield

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Handing each backward pass to autograd's own thread would take longer than a small kernel does."""
        with self.scope(), self._settings(), torch.autograd.set_multithreading_enabled(False):
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False

    def begin(self, arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[list[Any], Pullback]:
        with self.scope(), self._settings():
            values, backward = autograd.begin(self.flat, arrays, chosen)

        def pull(cotangents: Sequence[np.ndarray], layout: Layout) -> Sequence[Any]:
            with self.scope(), self._settings():
                found = backward([self._place(_conjugate(g), layout)[0] for g in cotangents])
            return list(map(_conjugate, found))

        return values, pull

    @property
    def can_be_poisoned(self) -> bool:  # type: ignore[override]
        """Dynamo would run compiled code eagerly under a dispatch mode."""
        return not self.compiles and not self._compilations.codes

    def run_poisoned(self, case: Case, quantity: Quantity) -> Outcome:
        with self.scope(), dynamo.eagerly(), self._with_nan_after_each_argument():
            poison = self._poison = Poison()
            try:
                outcome = self.run(case, quantity)
            finally:
                self._poison = contextlib.nullcontext()
        return dataclasses.replace(outcome, overruns=poison.overruns(), allocations=poison.allocations)

    def flat(self, *arrays: torch.Tensor) -> list[torch.Tensor]:
        """The function from its arrays to a flat list."""
        arrays = tuple(x.T.contiguous().T if i in self.call.column_major else x for i, x in enumerate(arrays))
        moved = {i: arrays[i] for i in self.call.on_the_host if not self.call.may_write(i)}
        arrays = tuple(x.cpu() if i in moved else x for i, x in enumerate(arrays))
        histories = {id(x): x.grad_fn for i, x in enumerate(arrays) if self.call.may_write(i)}
        found = self._results(arrays, lambda result: flatten(result, torch.is_tensor))
        for i, original in moved.items():  # a write to the copy is one to the argument
            if not self.has_same_bits(arrays[i].detach(), original.detach().cpu()):
                original.data.copy_(arrays[i].detach())
        # An argument that was written behind autograd's back has no derivative.
        return [y.detach() if id(y) in histories and histories[id(y)] is y.grad_fn else y for y in found]

    def _result(self, arrays: Sequence[Any]) -> Any:
        """A buffer that has no slot gets a fresh copy of its own value."""
        return self.bound.run(self.call, arrays, lambda x: x.detach().to(self._device, copy=True))

    def gradients_given(self, arrays: Sequence[Any]) -> dict[int, bool]:
        chosen = [i for i, x in enumerate(arrays) if self._is_differentiated(i, x)]
        with self.scope(), self._settings():
            values, backward = autograd.begin(self.flat, arrays, chosen)
            if autograd.has_own_rule(values):
                return dict.fromkeys(chosen, True)
            found = backward([torch.ones_like(y) for y in values if is_floating_tensor(y)])
        return {i: gradient is not None for i, gradient in zip(chosen, found, strict=True)}

    def has_only_a_forward_pass(self, arrays: Sequence[Any]) -> bool:
        chosen = [i for i, x in enumerate(arrays) if is_floating(x) and self.call.arrays[i].role is not Role.FIXED]
        with self.scope(), self._settings():
            values = autograd.begin(self.flat, list(map(self.adopt, arrays)), chosen)[0]
        if autograd.has_own_rule(values):
            return False
        if autograd.has_an_op_without_a_rule(values):
            return True
        returned = [y for y in values if autograd.is_an_argument(y)]
        if not all(any(torch.equal(y, self.adopt(x)) for x in arrays if x.shape == y.shape) for y in returned):
            return True  # it has written to an argument behind autograd's back, as an optimiser's step does
        return not self.compiles and Tag.UNSEEN in self.survey(list(map(np.asarray, arrays))).tags

    def without_waiting(self, stale: Sequence[Any], arrays: Sequence[Any]) -> Evaluation | None:
        """The stream is held up, so that whatever does not wait for it reads stale arguments, or writes too late."""
        if self._device.type != "cuda":
            return None
        with self.scope(), self._settings():
            self.flat(*stale)  # the memory for its result now holds another one
            torch.cuda.synchronize()
            private.keep_the_stream_busy(_DELAY)
            for old, new in zip(stale, arrays, strict=True):
                old.copy_(new)
            found = [y.detach().clone() for y in self.flat(*stale)]
            torch.cuda.synchronize()
        return Evaluation(found)

    def _measure(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        arrays, cotangents, tangents = operands
        if quantity is Quantity.GRAD:
            return self._gradients(arrays, cotangents)
        if quantity is Quantity.JVP:
            return autograd.forward_mode(self.flat, arrays, tangents)
        if quantity is Quantity.GRAD2:
            return autograd.second_order(self.flat, arrays, cotangents, tangents)
        try:
            with torch.set_grad_enabled(not inference):
                return Evaluation(self.flat(*arrays))
        except RuntimeError as error:
            if inference and mentions(error, _USES_AUTOGRAD_ITSELF):
                raise Unsupported("it needs autograd for its value") from error
            raise

    def _is_differentiated(self, position: int, x: torch.Tensor) -> bool:
        return is_floating_tensor(x) and self.call.arrays[position].role is not Role.FIXED

    def _gradients(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> Evaluation:
        floating = [i for i, x in enumerate(arrays) if is_floating_tensor(x)]
        chosen = [i for i in floating if self._is_differentiated(i, arrays[i])]
        needed = [i for i in chosen if self.call.arrays[i].role is not Role.TARGET]
        try:
            values, found = autograd.reverse(self.flat, arrays, chosen, cotangents)
        except (RuntimeError, Unsupported):
            if needed == chosen:
                raise
            chosen = needed  # some losses refuse to differentiate their targets
            values, found = autograd.reverse(self.flat, arrays, chosen, cotangents)
        by_position = dict(zip(chosen, found, strict=True))
        return Evaluation(values, [by_position.get(i) for i in floating])

    @staticmethod
    def conjugated(arrays: Sequence[Any]) -> Sequence[Any]:
        return list(map(_conjugate, arrays))

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome:
        if quantity.takes_cotangents:
            case = dataclasses.replace(case, cotangents=tuple(map(_conjugate, case.cotangents)))
        outcome = super().run(case, quantity, inference)
        if self._device.type == "cuda" and max(x.size for x in (*case.arrays, *outcome.values)) > _MOST_CACHED:
            torch.cuda.empty_cache()
            self._cleanup.callback(torch.cuda.empty_cache)  # the case and its results are still held now
        if not quantity.takes_cotangents:
            return outcome
        return dataclasses.replace(outcome, derivatives=list(map(_conjugate, outcome.derivatives)))

    def backend_for(self, judge: Backend) -> Backend:
        return TorchBackend(self._device, judge)

    def walk(
        self, interpreter: Interpreter[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Value]:
        recorder = ModelRecorder(interpreter, [], self._device.type == "cuda")
        guard = Guard([], recorder)
        with self.scope(), torch.autograd.set_multithreading_enabled(False), dynamo.in_plain_ops():
            own = operands.map(self.put)
            for x, value in zip(own.flat(), values, strict=True):
                recorder.give(x, value)
            with guard.watching():
                results = self._results_of(quantity, own)
            guard.settle(results)
            return list(map(recorder.value_of, results))

    def _results_of(self, quantity: Quantity, operands: Operands) -> list[torch.Tensor]:
        """The values, or else the derivatives in JAX's convention, with zeros for those that it does not give."""
        operands = operands._replace(cotangents=self.conjugated(operands.cotangents))
        found = self._evaluate(quantity, operands, inference=False)
        if quantity is Quantity.VALUE:
            return found.values
        if quantity is Quantity.GRAD2:
            like = [t for t in operands.tangents if t is not None]
        else:
            like = list(filter(is_floating_tensor, found.values if quantity is Quantity.JVP else operands.arrays))
        filled = [torch.zeros_like(x) if y is None else y for y, x in zip(found.derivatives, like, strict=False)]
        return list(map(_conjugate, filled)) if quantity.takes_cotangents else filled

    def survey(self, arrays: Sequence[Any]) -> Survey:
        recording = Recording()
        arguments = list(map(recording.argument, arrays))
        return survey_of(recording, arguments, self.walk(recording, Quantity.VALUE, Operands(arrays), arguments))

    def is_safe_on_cpu(self, case: Case) -> bool:
        """A raw CUDA kernel would fault on host pointers. There is none if replaying the ATen calls does the same."""
        from torch.fx.experimental.proxy_tensor import make_fx

        def both(*arrays: Any) -> list[Any]:
            outputs = self.flat(*(x.clone() for x in arrays))
            wanted = [y for y in outputs if y.requires_grad]
            gradients = autograd.pull(wanted, [x for x in arrays if x.requires_grad], wanted) if wanted else []
            return [*outputs, *(g for g in gradients if g is not None)]

        def inputs(scale: float) -> list[Any]:
            own = [x * scale if is_floating_tensor(x) else x for x in map(self.adopt, case.arrays)]
            return [x.requires_grad_(self._is_differentiated(i, x)) for i, x in enumerate(own)]

        try:
            with self.scope(), self._settings():
                both(*inputs(1))
            if self._compilations.codes:  # what is compiled for the CPU would be another program
                return False
            with self.scope(), self._settings(), dynamo.in_plain_ops():
                graph = make_fx(both)(*inputs(1))
                namespaces = {getattr(node.target, "namespace", "aten") for node in graph.graph.nodes}
                pairs = zip(graph(*(x.detach() for x in inputs(0.5))), both(*inputs(0.5)), strict=True)
                same = all(torch.allclose(a, b, _REPLAY_TOLERANCE, _REPLAY_TOLERANCE, equal_nan=True) for a, b in pairs)
                return same and namespaces <= {"aten", "prims"}
        except Exception:
            return False


class CompiledTorchFunction(TorchFunction):
    compiles = True

    def __init__(self, fn: Callable[..., Any], call: Call, device: str) -> None:
        super().__init__(fn, call, device)
        self.bound.fn = dynamo.compiled(self.fn)

    def _measure(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        if quantity is Quantity.JVP:
            raise Unsupported("torch.compile has no forward mode")
        return super()._measure(quantity, operands, inference)

    # Compiled code has no steps that could be watched.
    backend_for, walk, survey = Function.backend_for, Function.walk, Function.survey
