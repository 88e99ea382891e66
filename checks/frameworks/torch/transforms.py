"""PyTorch's transformations of a function. Compiled code is run eagerly for them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from checks.core.case import Case, Operands
from checks.core.errors import Unsupported, mentions
from checks.core.result import Observation
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function
from checks.frameworks.torch import autograd, dynamo, graphs, hooks, opcheck, private, rules
from checks.frameworks.torch.function import CompiledTorchFunction, TorchFunction
from checks.frameworks.transforms import Compute, Flat, Pending, Transforms, Written
from checks.program.step import Frame

_UNSUPPORTED = (
    "functorch",
    "torch.func",
    "vmap: ",  # of data-dependent control flow, randomness and in-place ops
    "vmap support",
    "inside of vmap",
    "batching rule",
    "have storage",  # a kernel, or NumPy, has asked for the memory of a batch
    "cannot access storage",
    "not supported",
    "not implemented",
    "not yet implemented",
    "does not support",
    "don't yet support",
    "use_reentrant=true",
)


class TorchTransforms(Transforms):
    function: TorchFunction
    moveaxis = staticmethod(torch.movedim)

    def __init__(self, function: Function) -> None:
        if isinstance(function, CompiledTorchFunction):
            function = TorchFunction(function.fn, function.call, function.device)
        super().__init__(function)

    def flat(self, *arrays: Any) -> list[Any]:
        """It may write to its arguments."""
        return self.function.flat(*(x.clone() for x in arrays))

    def on_the_same_memory(self, *arrays: Any) -> list[Any]:
        return self.function.flat(*arrays)

    def plainly(self, case: Case, quantity: Quantity) -> Evaluation:
        with dynamo.in_plain_ops():
            return super().plainly(case, quantity)

    def hand_written(self, case: Case) -> list[Written]:
        found: list[Written] = []

        def notice(function: Any, args: Any, frame: Any) -> None:
            found.extend(rules.parts_of(function))

        with contextlib.suppress(Exception), hooks.custom_functions(notice, under_no_grad=True):
            with torch.autograd.set_multithreading_enabled(False):
                self.plainly(case, Quantity.GRAD)
        for call in self._calls_of_custom_ops(case, ()):
            found += rules.parts_of_a_custom_op(call.op)
        return list(dict.fromkeys(found))

    def cuts(self, case: Case) -> list[tuple[str, Frame]]:
        with self._settings():
            arrays = [self.function.put(x).requires_grad_() for x in case.arrays]
            with rules.Cuts() as cuts:
                self.flat(*arrays)
        return cuts.found

    def derive(self, flat: Flat, quantity: Quantity, operands: Operands, chosen: Sequence[int]) -> Evaluation:
        return autograd.derive(flat, quantity, operands, chosen)

    def vmap(self, function: Callable[..., Any], in_axes: tuple[Any, ...]) -> Callable[..., Any]:
        return torch.func.vmap(function, in_axes)

    def for_each_cotangent(self, operands: Operands, axes: Sequence[int], chosen: Sequence[int]) -> list[Any]:
        """Only the backward pass is under `vmap`, which even a Function that `torch.func` refuses allows."""
        backward = autograd.begin(self.flat, operands.arrays, chosen)[1]
        like = [operands.arrays[i] for i in chosen]
        return self.vmap(lambda own: autograd.or_zeros(backward(own), like), (list(axes),))(list(operands.cotangents))

    def checkpoint(self, flat: Flat) -> Flat:
        return functools.partial(torch.utils.checkpoint.checkpoint, flat, use_reentrant=False)

    def is_pure(self, case: Case) -> bool:
        device = self.function._device
        with self._settings():
            arrays = list(map(self.function.put, case.arrays))
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                first = self.flat(*arrays)
            return self.function.are_identical(first, self.flat(*arrays))

    def scan(self, flat: Flat) -> Flat:
        """A loop in Python. Each turn draws the random numbers of a call by itself."""

        def turn(*arrays: Any) -> list[Any]:
            with self.function._settings():
                return flat(*arrays)

        return lambda *stacks: list(map(torch.stack, zip(*map(turn, *stacks), strict=True)))

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """The backward pass stays in this thread, where its lines can be followed and its kernels be captured."""
        with self.function.scope(), self.function._settings(), dynamo.in_plain_ops():
            with torch.autograd.set_multithreading_enabled(False), private.quiet_vmap():
                yield

    def _put(self, operands: Operands) -> Operands:
        own = operands.map(self.function.put)
        return own._replace(cotangents=[g.resolve_conj() for g in self.function.conjugated(own.cotangents)])

    def _fetched(self, found: Evaluation, operands: Operands) -> Evaluation:
        derivatives = self.function.conjugated(found.derivatives) if operands.cotangents else found.derivatives
        outcome = self.function.fetch(Evaluation(found.values, derivatives))
        return Evaluation(outcome.values, outcome.derivatives)

    def prepared(self, compute: Compute, operands: Operands) -> Pending:
        def run() -> Evaluation:
            with self._settings():
                return self._fetched(compute(self._put(operands)), operands)

        return run

    def replayed(self, compute: Compute, first: Operands, second: Operands) -> Pending | None:
        def run() -> Evaluation:
            if self.function.call.on_the_host:
                raise Unsupported("it takes a tensor in the CPU's memory")
            with self._settings():
                return self._fetched(graphs.replayed(compute, self._put(first), self._put(second)), second)

        return run if self.function._device.type == "cuda" else None

    def _calls_of_custom_ops(self, case: Case, chosen: Sequence[int]) -> list[opcheck.OpCall]:
        quantity = Quantity.GRAD if chosen else Quantity.VALUE
        with self._settings():
            operands = self._put(case.operands(quantity))
            return opcheck.calls_in(lambda: self.derive(self.flat, quantity, operands, chosen))

    def custom_ops(self, case: Case, chosen: Sequence[int]) -> Iterator[Observation]:
        for call in self._calls_of_custom_ops(case, chosen):
            with self.function.scope(), self.function._settings():
                seen = opcheck.observation(call)
            if seen:
                yield seen

    def says_unsupported(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or mentions(error, _UNSUPPORTED)
