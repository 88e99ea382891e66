"""PyTorch functions and modules over pytrees. A module's parameters count as arguments."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from checks.core import trees
from checks.core.call import Call, Role, argument_names
from checks.core.case import Operands
from checks.core.closures import reachable
from checks.core.errors import Unsupported
from checks.core.layouts import AnyLayout, Layout
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Outcome, host_random_state_kept
from checks.frameworks.model import LeftOut, Model, Rule
from checks.frameworks.torch import autograd, dynamo, hooks, private, sharded, state
from checks.frameworks.torch.bound import TorchBound, can_be_moved
from checks.frameworks.torch.embeddings import TrueSlopes
from checks.frameworks.torch.function import TorchFunction, callable_of
from checks.frameworks.torch.private import pytree
from checks.frameworks.torch.rules import Cuts, is_written_by_hand, rule_of
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain, place_of
from checks.frameworks.torch.widening import WideConstants, doubled, wide_casts
from checks.program.step import Tag
from refops.toolkit import to_numpy


def _dense(x: Any) -> Any:
    return sharded.plain(x) if x is None or x.layout == torch.strided else x.to_dense()


def _parts_of(result: Any) -> list[Any]:
    """Through pytrees, other mappings and dataclasses."""
    return [part for leaf in pytree.tree_leaves(result) for _, part in trees.leaves(leaf)]


def _hides_tensors(part: Any) -> bool:
    return not torch.is_tensor(part) and any(is_floating_tensor(x) for _, x in reachable({"": part}))


class TorchModel(TorchFunction, Model):
    framework = "torch"
    _wide = _through_casts = _eager = _true_slopes = _borrows = False
    _derivative: Quantity | None = None  # which one it is of another model, which puts the stand-ins in their places
    _inert: Sequence[int] = ()  # the positions of the results that are no outputs
    _fixed: Sequence[str] = ()  # the names of what it holds, and cannot differentiate

    @classmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], closed_over: bool) -> Self:
        names = argument_names(TorchBound.forward_of(fn), len(args), "args[{}]")
        call = Call.of(names, args, kwargs, lambda x: Role.DATA if can_be_moved(x) else Role.SETTING)
        bound = TorchBound(callable_of(fn), call.settings, closed_over)
        held = bound.movable([leaf.value for leaf in call.arrays])
        trained = [one for one in held if one.is_trained and can_be_moved(sharded.local(one.value))]
        call = call.with_parameters((one.name, sharded.plain(one.value)) for one in trained)
        tensors = [leaf.value for leaf in call.leaves if torch.is_tensor(leaf.value)]
        model = cls(fn, call, max(map(place_of, tensors), default="cpu"))
        model.bound, model._fixed = bound, [one.name for one in held if one.name not in call.names]
        return model._without_constants()._without_statistics()

    def _without_constants(self) -> Self:
        """An argument that asks for no gradient, and by which an op refuses to be differentiated, is left as it is."""

        def forward(chosen: Sequence[int]) -> None:
            with self, self.scope(), self._settings(), dynamo.in_plain_ops():
                copies = [leaf.value.detach().to(self._device, copy=True) for leaf in self.call.arrays]
                self.flat(*autograd.as_intermediates(copies, chosen))

        idle = [i for i, leaf in enumerate(self.call.arrays) if not leaf.value.requires_grad]
        names = [self.call.names[i] for i in autograd.constants_among(idle, forward)]
        return self.without(names)._variant(_fixed=[*self._fixed, *names])

    def _without_statistics(self) -> Self:
        """A result that its op declares to have no gradient, as a norm's saved mean, is no output.

        One that the user's code has detached, or that a kernel has made out of autograd's sight, still is.
        """
        with contextlib.suppress(Exception), self:  # a real run raises it again
            with self.scope(), self._settings(), dynamo.in_plain_ops():
                copies = [leaf.value.detach().to(self._device, copy=True) for leaf in self.call.arrays]
                with Cuts() as cuts:
                    results = self.flat(*autograd.as_intermediates(copies, range(len(copies))))
            inert = [i for i, y in enumerate(results) if is_floating_tensor(y) and not y.requires_grad]
            if not inert or cuts.found or not any(y.requires_grad for y in results):
                return self
            if autograd.has_own_rule(results) or Tag.UNSEEN not in self.survey(self.given_arrays()).tags:
                return self._variant(_inert=inert)
        return self

    def given_arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(to_numpy(leaf.value).copy() for leaf in self.call.arrays)

    def widened(self) -> Self:
        """It runs eagerly: a program compiled for float64 would not be the user's anyway."""
        return self._variant(_wide=True, _eager=True)

    def through_casts(self) -> Self:
        return self.widened()._variant(_through_casts=True)

    def with_true_slopes(self) -> Self:
        return self._variant(_true_slopes=True, _eager=True)

    def borrowing(self) -> Self:
        return self._variant(_borrows=True)

    def uncompiled(self) -> Self | None:
        return self._variant(_eager=True) if private.is_dynamo_loaded() else None

    def _place(self, x: Any, layout: AnyLayout, may_write: bool = False) -> tuple[Any, Callable[[], bool]]:
        if not self._borrows or layout is not Layout.DENSE:
            return super()._place(x, layout, may_write)
        can_be_shared = x.dtype in (np.float32, np.float64) and x.flags.c_contiguous and x.flags.writeable
        return torch.from_numpy(x).to(self._device) if can_be_shared else self.put(x), lambda: False

    def fetch(self, found: Evaluation, like: Sequence[Any] = ()) -> Outcome:
        if not self._borrows:
            return super().fetch(found, like)
        derivatives = [None if y is None else to_numpy(y) for y in found.derivatives]
        return Outcome([np.array(to_numpy(y)) for y in found.values], derivatives)

    def __enter__(self) -> Self:
        super().__enter__()
        self._cleanup.enter_context(state.small_tensors_kept(self.bound.things))
        return self

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Every call finds the same modules, and draws the same numbers from any generator.

        A backward pass may run the forward pass again, so the stand-ins stay until that is over.
        """
        with super()._settings(), self.bound.around_a_run_apart(), host_random_state_kept():
            yield

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        with dynamo.in_plain_ops() if self._eager else contextlib.nullcontext():
            with wide_casts() if self._through_casts else contextlib.nullcontext():
                values, derivatives = super()._evaluate(quantity, operands, inference)
        return Evaluation(values, list(map(_dense, derivatives)))

    def _result(self, arrays: Sequence[torch.Tensor]) -> Any:
        def copy_of(x: torch.Tensor) -> torch.Tensor:
            return (doubled(x) if self._wide else x).detach().to(self._device, copy=True)

        with WideConstants() if self._wide else contextlib.nullcontext():
            with TrueSlopes() if self._true_slopes else contextlib.nullcontext():
                return self.bound.run_apart(self.call, self._in_their_domains(arrays), copy_of)

    def flat(self, *arrays: torch.Tensor) -> list[torch.Tensor]:
        if self._derivative:
            return self.fn(*arrays)
        results = filter(torch.is_tensor, _parts_of(self._result(arrays)))
        return [_dense(y) for i, y in enumerate(results) if i not in self._inert]

    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        def gradients(*arrays: torch.Tensor) -> list[torch.Tensor]:
            own = [self.put(g).conj() for g in cotangents]
            found = autograd.differentiable_gradients(self.flat, arrays, range(len(arrays)), own).derivatives
            return [torch.zeros_like(x) if g is None else _dense(g).conj() for g, x in zip(found, arrays, strict=True)]

        return self._as_a_derivative(Quantity.GRAD, gradients)

    def pushed(self, tangents: Sequence[np.ndarray]) -> Self:
        def pushed(*arrays: torch.Tensor) -> list[torch.Tensor]:
            operands = Operands([x.clone() for x in arrays], (), list(map(self.put, tangents)))
            try:
                return list(autograd.by_functorch(self.flat, Quantity.JVP, operands, ()).derivatives)
            except Unsupported:  # a Function without `setup_context` has only the other kind of forward mode
                return list(autograd.derive(self.flat, Quantity.JVP, operands, ()).derivatives)

        return self._as_a_derivative(Quantity.JVP, pushed)

    def _as_a_derivative(self, quantity: Quantity, function: Callable[..., Any]) -> Self:
        call = Call.of_arrays({leaf.name: Role.DATA for leaf in self.call.arrays})
        return self._variant(fn=function, call=call, _derivative=quantity)

    def _measure(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        if quantity is self._derivative is Quantity.JVP:
            return autograd.by_functorch(self.flat, quantity, operands, ())
        return super()._measure(quantity, operands, inference)

    def _can_be_varied(self, x: Any) -> bool:
        return torch.is_tensor(x) and is_plain(x) and place_of(x) == self.device

    def left_out(self) -> LeftOut:
        parts, conventions = self._watched()
        strangers = autograd.leaves_behind(parts)
        if strangers:  # those that the function makes itself are new at each call
            again = autograd.leaves_behind(self._watched()[0])
            strangers = [x for x in strangers if any(x is y for y in again)]
        names = {id(x): name for name, x in self.bound.referred_to}
        floats = {name: sharded.local(x) for name, x in self.call.settings.items() if is_floating_tensor(x)}
        sparse = [name for name, x in floats.items() if not can_be_moved(x)]
        return LeftOut(
            fixed=[*self._fixed, *sparse],
            out_of_reach=[names.get(id(x), f"a tensor of shape {list(x.shape)}") for x in strangers],
            results=[type(part).__name__ for part in parts if _hides_tensors(part)],
            conventions=conventions,
            outputs=self._inert,
        )

    def _watched(self) -> tuple[list[Any], list[str]]:
        """The parts of its result where none of its arrays wants a gradient, and the conventions that it follows."""
        with self.scope(), self._settings(), dynamo.in_plain_ops():
            arrays = [leaf.value.detach().to(self._device, copy=True) for leaf in self.call.arrays]
            with TrueSlopes() as slopes:
                parts = _parts_of(self._result(arrays))
        names = {id(x): f"The embedding {name}" for name, x in zip(self.call.names, arrays, strict=True)}
        said = [f"{names.get(id(table), 'An embedding')} {what}" for table, what in slopes.departures]
        return parts, list(dict.fromkeys(said))

    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        users: list[Rule] = []
        others: list[Rule] = []  # a checkpoint is wrong only through a rule inside it, so these come last

        def notice(function: Any, args: Sequence[Any], frame: Any) -> None:
            rule = rule_of(function, args, frame)
            if not rule.wanted:  # in the forward pass of a reentrant checkpoint, nothing shows what will be
                rule = dataclasses.replace(rule, wanted=[i for i, x in enumerate(rule.args) if can_be_moved(x)])
            (users if is_written_by_hand(function) else others).append(rule)

        with self.scope(), self._settings(), dynamo.in_plain_ops():
            own = [self.put(x).requires_grad_().clone() for x in arrays]
            with hooks.custom_functions(notice, under_no_grad=True):
                self.flat(*own)
        return [*users, *others]
