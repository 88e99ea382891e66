"""One watched run of a PyTorch model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from checks.core import trees
from checks.core.call import argument_names, name_of
from checks.core.case import Like
from checks.core.errors import is_out_of_memory
from checks.core.references import reachable
from checks.frameworks.layers import WHOLE, Crossing, Port, Side, Visit, Visits, code_of, definition_of
from checks.frameworks.torch import dynamo, patches
from checks.frameworks.torch.call import TorchCall, uncompiled
from checks.frameworks.torch.follower import Follower, frames_of_the_model
from checks.frameworks.torch.guard import Guard
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.steps import tensors_in
from checks.frameworks.torch.tape import Tape
from checks.frameworks.torch.tensors import is_floating_tensor, numpy_dtype
from checks.frameworks.watching import Plan, Rule, Run, Tagged


class _Marker(torch.autograd.Function):
    """Stands at a port, where it shows the run the value on its way forward and the gradient on its way back."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, running: "Running", crossing: Crossing) -> torch.Tensor:
        context.running, context.crossing = running, crossing
        context.set_materialize_grads(False)
        other = running.show(crossing, x)
        return x.data if other is x else other  # a view of `x` could not be overwritten

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        if gradient is not None:
            gradient = context.running.mark_gradient(context.crossing, gradient)
        return gradient, None, None


class Running:
    """`overwritten` are the user's tensors that an earlier run wrote to. `compilers` is what that run found."""

    def __init__(self, call: TorchCall, plan: Plan, overwritten: Sequence[torch.Tensor], compilers: Any) -> None:
        self._call, self._plan, self._compilers = call, plan, compilers
        self._visits = Visits(uncompiled(call.fn), name_of(uncompiled(call.fn)))
        self.run = Run(self._visits)
        self._pass = 0
        self._shown: set[Crossing] = set()
        self._patches = contextlib.ExitStack()
        self.guard: Guard
        if plan.taped:
            self.guard = Tape(call.tensors)
        elif plan.observer and plan.sees_steps:
            self.guard = Follower(call.tensors, plan.observer, self._visits)
        else:
            self.guard = Guard(call.tensors)
        for x in overwritten if plan.compiled else ():
            self.guard.save(x)

    def finish(self) -> None:
        plan = self._plan
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.guard.restoring())
            stack.enter_context(self._call.kept(plan.trained))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(plan.order > 0))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            args, kwargs, arguments = self._call.prepared(plan.trained if plan.order else ())
            stack.enter_context(dynamo.eagerly(differentiating=False))
            watching = stack.enter_context(contextlib.ExitStack())
            if not plan.compiled:  # Dynamo would leave a function uncompiled for good, if it met it under a mode
                watching.enter_context(self.guard.watching())
            with self._patches:
                self._patch()
                self._note_autocast()
                result = self._call_the_model(self._visits.whole, self._call.fn, args, kwargs)
            self.run.leaves = self._call.leaves(arguments)
            outputs = self._mark_results(result)
            goes_on = self._show_results(result)
            del result
            if not plan.sees_steps:  # our own backward pass overwrites nothing, and is quicker unwatched
                watching.close()
            if self._has_run_backward():
                self._take_its_own_gradients()
            elif goes_on:
                self._differentiate(outputs)

    def _patch(self) -> None:
        self._patches.enter_context(patches.module_calls(self._visit))
        self._patches.enter_context(patches.compiled_calls(self._note_compiler))
        self._patches.enter_context(patches.plain_branches())
        self._patches.enter_context(patches.autocasts(self._note_autocast))
        if self._plan.finds_rules:
            self._patches.enter_context(patches.custom_functions(self._note_rule))

    def _note_compiler(self, compiler: Any) -> None:
        self._visits.current.compiler = compiler

    def _note_autocast(self) -> None:
        self._visits.current.autocast = patches.autocast_format() or self._visits.current.autocast

    def _note_rule(self, function: Any, args: Sequence[Any], frame: Any) -> None:
        wanted = [i for i, x in enumerate(args) if is_floating_tensor(x) and x.requires_grad]
        is_plumbing = (
            function.__module__.startswith(("torch.", f"{__package__}.")) and "_library" not in function.__module__
        )
        if wanted and torch.is_grad_enabled() and not is_plumbing:
            with self.guard.paused():
                copies = [x.clone() if torch.is_tensor(x) else x for x in args]
            place = frames_of_the_model(frame), self._visits.current.path, definition_of(function.backward)
            evaluate = functools.partial(_apply_alone, function, copies, wanted)
            self.run.rules.append(Rule(function.__name__, *place, [copies[i] for i in wanted], evaluate))

    def _call_the_model(self, visit: Visit, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The frames of a step end at a function of this name."""
        return self._call_layer(visit, fn, args, kwargs)

    def _call_layer(self, visit: Visit, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if visit.key not in self._plan.compiled:
            return fn(*args, **kwargs)
        self._patches.close()  # the compiler is to see the user's code and nothing else
        try:
            with torch.compiler.set_stance("default"):
                return dynamo.compiled_as_within(self._compilers[visit.key], fn)(*args, **kwargs)
        finally:
            self._patch()

    def _visit(self, call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        caller = self._visits.current
        path = self._call.path_of(module, caller.path)
        is_recomputed = torch._C._current_autograd_node() is not None
        is_the_same = caller.key != WHOLE and path == caller.path  # it is inside the wrapper of `torch.compile`
        if is_recomputed or is_the_same:
            return call(module, *args, **kwargs)
        visit = self._visits.enter(path, uncompiled(module))
        self._note_autocast()
        if self._plan.taped and isinstance(module, torch.nn.RNNBase):
            call = _in_plain_ops(call)
        try:
            if self._plan.cross is None or torch._C._are_functorch_transforms_active():
                return self._call_layer(
                    visit, module if self._is_compiled(visit) else _bound(call, module), args, kwargs
                )
            return self._between_markers(visit, call, module, args, kwargs)
        finally:
            self._visits.leave()

    def _is_compiled(self, visit: Visit) -> bool:
        return visit.key in self._plan.compiled

    def _between_markers(self, visit: Visit, call: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        marked: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}  # an array that is passed twice stays one

        def mark(name: str, x: Any) -> Any:
            """A list or dict is passed on as it is, since the module may fill it."""
            if type(x) is tuple:
                return tuple(mark(f"{name}.{i}", part) for i, part in enumerate(x))
            if not _can_be_marked(x) or isinstance(x, torch.nn.Parameter):
                return x
            if id(x) not in marked:
                other = self._mark_port(Port(visit.key, Side.INPUT, name), x)
                marked[id(x)] = x, other, other._version
            return marked[id(x)][1]

        names = _parameter_names(code_of(uncompiled(module)), len(args))
        args, kwargs = list(map(mark, names, args)), {name: mark(name, x) for name, x in kwargs.items()}
        result = self._call_layer(visit, module if self._is_compiled(visit) else _bound(call, module), args, kwargs)
        for x, other, version in marked.values():
            if other is not x and other._version != version:  # the caller counts on its argument being overwritten
                x.copy_(other)
        return self._mark_outputs(visit, result)

    def _mark_outputs(self, visit: Visit, result: Any) -> Any:
        def mark(path: trees.Path, y: Any) -> Any:
            if not _can_be_marked(y) or isinstance(y, torch.nn.Parameter):
                return y
            return self._mark_port(Port(visit.key, Side.OUTPUT, trees.name_of_path(path)), y)

        return trees.mapped(result, mark)

    def _mark_results(self, result: Any) -> dict[Port, torch.Tensor]:
        found = {}
        for path, y in trees.leaves(result):
            if isinstance(y, float | np.ndarray | np.number) and self._plan.cross:
                y = torch.tensor(y, dtype=torch.float64 if type(y) is float else None)
            if torch.is_tensor(y) and tensors_in(y):
                port = Port(WHOLE, Side.OUTPUT, trees.name_of_path(path))
                found[port] = self._mark_port(port, y)
        return found

    def _mark_port(self, port: Port, x: torch.Tensor) -> torch.Tensor:
        self._visits.by_key[port.visit].ports[port] = Like(tuple(x.shape), numpy_dtype(x.dtype))
        return self._mark(Crossing(port), x)

    def _mark(self, crossing: Crossing, x: torch.Tensor) -> torch.Tensor:
        if self._plan.cross is None:
            return x
        if x.requires_grad and torch.is_grad_enabled():
            self.run.differentiable.add(crossing)
            return _Marker.apply(x, self, crossing)
        return self.show(crossing, x)

    def mark_gradient(self, crossing: Crossing, gradient: torch.Tensor) -> torch.Tensor:
        """The function may start a backward pass itself, which then counts as the first."""
        return self._mark(crossing.in_pass(max(self._pass, 1)), gradient)

    def show(self, crossing: Crossing, x: torch.Tensor, goes_on: bool = True) -> torch.Tensor:
        """The tensor to go on with."""
        if self._plan.cross is None or crossing in self._shown or not tensors_in(x):
            return x
        self._shown.add(crossing)
        tape = self.guard if isinstance(self.guard, Tape) else None
        with self.guard.paused():
            self.guard.settle([x])
            given = self._plan.cross(crossing, x.detach(), tape and tape.source_of(x))
            if given is None or not goes_on:
                return x
            other = torch.empty_like(x).copy_(given)
            if tape:
                tape.start(other, given)
            return other

    def _tagged(self, tensors: Sequence[Any]) -> list[Tagged]:
        tensors = [x.coalesce().values() if x.is_sparse else x for x in tensors if torch.is_tensor(x)]
        tensors = [x.detach() for x in tensors_in(tensors)]
        self.guard.settle(tensors)
        return [self.guard.tagged(x) if isinstance(self.guard, Follower) else Tagged(x) for x in tensors]

    def _show_results(self, result: Any) -> bool:
        """What a training step changes counts among them."""
        if self._plan.observer is None:
            return True
        with self.guard.paused():
            parts = [part for _, part in trees.leaves(result)]
            parts += [inner for _, inner in reachable({"": [x for x in parts if not callable(x)]})]
            parts = list({id(part): part for part in parts}.values())
            changed = [*self.guard.overwritten, *(leaf.value.grad for leaf in self.run.leaves if leaf.value.is_leaf)]
            others = [part for part in parts if not torch.is_tensor(part)]
            return self._plan.observer.results(self._tagged([*parts, *changed]), others)

    def _has_run_backward(self) -> bool:
        has_gradients = any(leaf.value.is_leaf and leaf.value.grad is not None for leaf in self.run.leaves)
        return has_gradients or any(crossing.passes for crossing in self._shown)

    def _take_its_own_gradients(self) -> None:
        self._plan.seeds(self.run)
        self.run.passes = self._plan.order
        for leaf in self.run.leaves:
            if leaf.value.is_leaf and leaf.value.grad is not None:
                self.show(Crossing(Port(WHOLE, Side.LEAF, leaf.name), (1,)), _dense(leaf.value.grad), goes_on=False)

    def _differentiate(self, outputs: dict[Port, torch.Tensor]) -> None:
        plan, seeds = self._plan, self._plan.seeds(self.run)
        leaves = [leaf for leaf in self.run.leaves if leaf.is_trained]
        for self._pass in range(1, plan.order + 1):
            ys = [y for port, y in outputs.items() if port in seeds and y.requires_grad]
            outputs.clear()
            if not leaves or not seeds:
                return
            is_last = self._pass == plan.order
            try:
                gradients = self._pull(ys, [leaf.value for leaf in leaves], again=not is_last)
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
                    self.show(Crossing(port, (self._pass,)), _dense(gradient), goes_on=False)
                elif gradient is not None and plan.cross:
                    outputs[port] = self._mark(Crossing(port, (self._pass,)), _dense(gradient))
            self.run.passes = self._pass

    def _pull(self, ys: list[torch.Tensor], leaves: list[torch.Tensor], again: bool) -> Sequence[Any]:
        if not ys:
            return [None] * len(leaves)
        with self.guard.paused():  # a loss gets the cotangent that training gives it
            cotangents = [TORCH.normal(y, seed) if y.ndim else torch.ones_like(y) for seed, y in enumerate(ys)]
        with torch._C._DisableAutocast():
            return torch.autograd.grad(ys, leaves, cotangents, create_graph=again, allow_unused=True)


def _in_plain_ops(call: Callable[..., Any]) -> Callable[..., Any]:
    """The vendors' recurrent layers are single ops, which cannot be run again in float64."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        before = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
        torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False
        try:
            return call(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled = before

    return plain


def _bound(call: Callable[..., Any], module: torch.nn.Module) -> Callable[..., Any]:
    return functools.partial(call, module)


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.to_dense() if x.is_sparse else x


def _can_be_marked(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and bool(tensors_in(x)) and not x.is_quantized


def _parameter_names(method: Any, count: int) -> list[str]:
    if inspect.ismethod(method):
        return _names_in(method.__func__, count + 1)[1:]
    return argument_names(method, count, "{}")


@functools.lru_cache(maxsize=256)
def _names_in(function: Any, count: int) -> list[str]:
    return argument_names(function, count, "{}")


@contextlib.contextmanager
def _same_random_numbers(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    with torch.random.fork_rng(list({x.device for x in tensors if x.is_cuda})):
        yield


def _apply_alone(function: Any, args: list[Any], wanted: list[int], arrays: Sequence[torch.Tensor]) -> Any:
    """The other floating arguments get the dtype that the `wanted` ones now have, if they shared one before."""
    dtypes = {args[i].dtype: x.dtype for i, x in zip(wanted, arrays, strict=True)}
    leaves = dict(zip(wanted, (x.detach().requires_grad_() for x in arrays), strict=True))
    with torch.inference_mode(False), torch.enable_grad(), _same_random_numbers(arrays):
        own = [leaves.get(i, x) for i, x in enumerate(args)]
        own = [x.to(dtypes.get(x.dtype, x.dtype), copy=True) if torch.is_tensor(x) else x for x in own]
        outputs = [y for y in tensors_in(function.apply(*own)) if y.requires_grad]

    def pull(cotangents: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = [g.to(y.dtype, copy=True) for g, y in zip(cotangents, outputs, strict=True)]
        found = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
        return list(map(_dense, found))

    return [y.detach().clone() for y in outputs], pull
