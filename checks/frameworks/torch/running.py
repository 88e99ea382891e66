"""One watched run of a PyTorch model."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from checks.core import trees
from checks.core.call import name_of
from checks.core.closures import reachable
from checks.core.errors import is_out_of_memory
from checks.frameworks.bound import Stored
from checks.frameworks.layers import WHOLE, Crossing, Key, Port, Side, Visit, Visits, code_of
from checks.frameworks.torch import autograd, dynamo, hooks, private, rules, sharded, state
from checks.frameworks.torch.bound import uncompiled
from checks.frameworks.torch.follower import Follower, module_running_at
from checks.frameworks.torch.guard import Guard
from checks.frameworks.torch.markers import Markers
from checks.frameworks.torch.model_record import ModelRecorder
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.tensors import tensors_in
from checks.frameworks.torch.watched import WatchedTorch
from checks.frameworks.watching import Plan, Run, Tagged
from checks.program.program import Recording


def _recorder_for(plan: Plan, call: WatchedTorch, visits: Visits) -> ModelRecorder[Any] | None:
    on_a_gpu = any(x.is_cuda for _, x in call.tensors)
    if plan.recorded:
        return ModelRecorder(Recording(), call.tensors, on_a_gpu)
    if plan.observer and plan.sees_steps:
        return Follower(plan.observer, visits, call.tensors, on_a_gpu, plan.gates)
    return None


def _cotangent(y: torch.Tensor, number: int, seed: Any) -> torch.Tensor:
    """Where ranks run together, the `seed` is the cotangent already."""
    x = seed.to(y.device) if torch.is_tensor(seed) else TORCH.cotangent(y, number, seed)
    return sharded.as_cotangent_of(y, x)


class Running:
    """For each visit of an earlier run, `compilers` has the one inside whose code it is, and `called` its module."""

    def __init__(
        self, call: WatchedTorch, plan: Plan, compilers: Mapping[Key, Any], called: Mapping[Visit, torch.nn.Module]
    ) -> None:
        self._call, self._plan, self._compilers, self._called_before = call, plan, compilers, called
        self._compiled_as_within = functools.cache(dynamo.compiled_as_within)  # a layer may be called for each token
        self.called: dict[Visit, torch.nn.Module] = {}
        self._visits = Visits(uncompiled(call.fn), name_of(uncompiled(call.fn)))
        self._recorder = _recorder_for(plan, call, self._visits)
        self.run, self.guard = Run(self._visits), Guard(call.tensors, self._recorder)
        self._markers, self._patches = Markers(plan, self.run, self.guard, self._recorder), contextlib.ExitStack()
        self._used_gradients: dict[int, torch.Tensor] = {}  # by an optimiser, under the identity of their parameter

    def finish(self) -> None:
        plan = self._plan
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.guard.restoring())
            stack.enter_context(self._call.around_a_run(plan.trained))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(plan.order > 0))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            if not plan.compiled or any(self._compilers[key] for key in plan.compiled):
                stack.enter_context(dynamo.eagerly())  # else a checkpoint must run its layers again as compiled
            if plan.taps:
                stack.enter_context(self._tapped())
            if plan.finds_rules:
                stack.enter_context(hooks.custom_functions(self._note_rule))
            args, kwargs, arguments = self._call.prepared(plan.trained if plan.order else ())
            watching = stack.enter_context(contextlib.ExitStack())
            if not plan.compiled:  # Dynamo would leave a function uncompiled for good, if it met it under a mode
                watching.enter_context(self.guard.watching())
            buffers = self._call.buffers() if plan.cross else {}
            result = self._call_the_model(args, kwargs)
            sharded.reshard(self._call.engines)
            self.run.leaves = self._call.leaves(arguments)
            outputs, goes_on = self._markers.of_results(result), self._show_results(result)
            del result
            if plan.cross:
                self._show_buffers(buffers)
            if not plan.sees_steps:  # our own backward pass overwrites nothing, and is quicker unwatched
                watching.close()
            seeds = plan.seeds(self.run)
            if self.run.is_a_training_step:
                self._show_its_own_gradients()
            elif goes_on and seeds:
                self._differentiate(outputs, seeds)

    def _tapped(self) -> contextlib.AbstractContextManager[None]:
        from checks.frameworks.torch import taps  # only those who need its ops get them

        return taps.tapped(self._called_before, self._visits, self._markers)

    def _call_the_model(self, args: Any, kwargs: Any) -> Any:
        """The frames of a step end at a function of this name."""
        if self._plan.taps:  # they take the place of the patches, which the compiler must not see
            with hooks.backward_calls(self._note_backward):
                return self._call.fn(*args, **kwargs)
        with self._patches:
            self._patch()
            self._note_autocast()
            return self._call_layer(self._visits.whole, self._call.fn, *args, **kwargs)

    def _patch(self) -> None:
        self._patches.enter_context(hooks.module_calls(self._visit))
        if private.is_dynamo_loaded():
            self._patches.enter_context(hooks.compiled_calls(self._note_compiler))
        self._patches.enter_context(hooks.plain_higher_order_ops())
        self._patches.enter_context(hooks.autocasts(self._note_autocast))
        self._patches.enter_context(hooks.backward_calls(self._note_backward))
        if self._plan.cross:
            self._patches.enter_context(hooks.optimiser_steps(self._note_step))

    def _note_compiler(self, compiler: Any) -> None:
        self._visits.current.compiler = compiler

    def _note_autocast(self) -> None:
        self._visits.current.autocast = hooks.autocast_format() or self._visits.current.autocast

    def _note_backward(self) -> None:
        self.run.is_a_training_step = True

    def _note_step(self, optimiser: torch.optim.Optimizer) -> None:
        """A training step usually clears its gradients before it returns."""
        for x in (x for group in optimiser.param_groups for x in group["params"]):
            if x.grad is not None and id(x) not in self._used_gradients:
                self._used_gradients[id(x)] = x.grad.clone()

    def _note_rule(self, function: Any, args: Sequence[Any], frame: Any) -> None:
        """A reentrant checkpoint switches gradients on only in the backward pass, when it runs its layers again."""
        node, path = private.running_node(), self._visits.current.path
        if not rules.is_written_by_hand(function) or (node and not autograd.is_reentrant_checkpoint(node)):
            return
        if node and (module := module_running_at(frame)) is not None:
            path = self._call.path_of(module, path)
        with self.guard.paused():
            rule = rules.rule_of(function, args, frame, path)
        if rule.wanted:
            self.run.rules.append(rule)

    def _call_layer(self, visit: Visit, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if visit.key not in self._plan.compiled:
            return fn(*args, **kwargs)
        self._patches.close()  # the compiler is to see the user's code and nothing else
        try:
            with torch.compiler.set_stance("default"):
                return self._compiled_as_within(self._compilers[visit.key], fn)(*args, **kwargs)
        finally:
            self._patch()

    def _visit(self, call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        caller = self._visits.current
        path = self._call.path_of(module, caller.path)
        is_recomputed = private.running_node() is not None
        is_the_same = caller.key != WHOLE and path == caller.path  # it is inside the wrapper of `torch.compile`
        if is_recomputed or is_the_same:
            return call(module, *args, **kwargs)
        visit = self._visits.enter(path, uncompiled(module))
        self.called[visit] = uncompiled(module)
        self._note_autocast()
        fn = module if visit.key in self._plan.compiled else functools.partial(call, module)
        recorder = self._recorder if self._plan.recorded and isinstance(module, torch.nn.RNNBase) else None
        try:
            with recorder.recurrent_layer() if recorder else contextlib.nullcontext():
                layer = functools.partial(self._call_layer, visit, fn)
                return self._markers.around(visit, code_of(uncompiled(module)), layer, args, kwargs)
        finally:
            self._visits.leave()

    def _tagged(self, things: Sequence[Any]) -> list[Tagged]:
        tensors = [
            x.coalesce().values() if x.is_sparse else x for x in map(sharded.local, things) if torch.is_tensor(x)
        ]
        tensors = [x.detach() for x in tensors_in(tensors)]
        self.guard.settle(tensors)
        return [self._recorder.tagged(x) if isinstance(self._recorder, Follower) else Tagged(x) for x in tensors]

    def _gradients_stored(self) -> dict[str, torch.Tensor]:
        leaves = [leaf for leaf in self.run.leaves if leaf.value.is_leaf]
        found = {leaf.name: self._used_gradients.get(id(leaf.value), leaf.value.grad) for leaf in leaves}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def _show_results(self, result: Any) -> bool:
        """What a training step changes counts among them."""
        if self._plan.observer is None:
            return True
        with self.guard.paused():
            parts = [part for _, part in trees.leaves(result) if not callable(part)]
            parts = [part for _, part in reachable({str(i): part for i, part in enumerate(parts)})]
            tensors = self._tagged([*parts, *self.guard.changed(), *self._gradients_stored().values()])
            return self._plan.observer.results(tensors, [part for part in parts if not torch.is_tensor(part)])

    def _show_buffers(self, before: Mapping[str, torch.Tensor]) -> None:
        """A forward pass may write to one, or put another in its place."""
        with self.guard.paused():
            changed = {private.storage_address(x) for x in self.guard.changed()}
        for name, x in self._call.buffers().items():
            self.run.buffers.append(Stored(name, x, is_parameter=False, is_trained=False))
            if x is not before.get(name, x) or private.storage_address(sharded.local(x)) in changed:
                self.run.written.add(name)
            self._markers.show(Crossing(Port(WHOLE, Side.BUFFER, name)), x, goes_on=False)

    def _show_its_own_gradients(self) -> None:
        self.run.passes, gradients = 1, {name: x.to_dense() for name, x in self._gradients_stored().items()}
        trained = [leaf.name for leaf in self.run.leaves if leaf.is_trained and leaf.is_parameter]
        with self.guard.paused():
            is_left = any(sharded.local(gradients[name]).any() for name in trained if name in gradients)
        if trained and not is_left:
            self.run.has_cleared_gradients = True
            return
        self.run.differentiable |= {Crossing(Port(WHOLE, Side.LEAF, name)) for name in trained}
        for name, gradient in gradients.items():
            self._markers.show(Crossing(Port(WHOLE, Side.LEAF, name), (1,)), gradient, goes_on=False)

    def _differentiate(self, outputs: dict[Port, torch.Tensor], seeds: Mapping[Port, float]) -> None:
        """The `outputs` are let go, and each pass's gradients take their place."""
        plan, leaves = self._plan, [leaf for leaf in self.run.leaves if leaf.is_trained]
        if not leaves:
            return
        for number in range(1, plan.order + 1):
            self._markers.backward_pass, is_last = number, number == plan.order
            starts = [(y, seeds[port]) for port, y in outputs.items() if port in seeds and y.requires_grad]
            outputs.clear()
            try:
                gradients = self._pull(starts, [leaf.value for leaf in leaves], again=not is_last)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.run.failure = error
                return
            if plan.observer:
                with self.guard.paused():
                    plan.observer.results(self._tagged(gradients), [])
            for leaf, gradient in zip(leaves, gradients, strict=True):
                port = Port(WHOLE, Side.LEAF, leaf.name)
                self.run.differentiable.add(Crossing(port))
                if gradient is not None and plan.cross and is_last:
                    self._markers.show(Crossing(port, (number,)), gradient.to_dense(), goes_on=False)
                elif gradient is not None and plan.cross:
                    outputs[port] = self._markers.mark(Crossing(port, (number,)), gradient.to_dense())
            self.run.passes = number

    def _pull(self, starts: list[tuple[torch.Tensor, float]], leaves: list[torch.Tensor], again: bool) -> Sequence[Any]:
        if not starts:
            return [None] * len(leaves)
        ys = [y for y, _ in starts]
        if self._plan.finds_rules:
            self.run.unseen_rules |= rules.unseen_among(autograd.nodes_behind(ys), self.run.rules)
        with self.guard.paused():
            cotangents = [_cotangent(y, i, seed) for i, (y, seed) in enumerate(starts)]
        with private.no_autocast():
            if again or not (self._plan.runs_hooks or autograd.has_reentrant_checkpoint(ys)):
                return torch.autograd.grad(ys, leaves, cotangents, create_graph=again, allow_unused=True)
            own = set(map(id, leaves))
            with state.gradients_kept(x for x in autograd.leaves_behind(ys) if id(x) not in own):
                torch.autograd.backward(ys, cotangents)
        return [x.grad for x in leaves]
