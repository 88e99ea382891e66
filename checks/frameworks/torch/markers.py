"""Shows the tensors at the edges of a run's layers, and their gradients, and puts others in their places."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from checks.core import trees
from checks.core.call import argument_names
from checks.core.case import Like
from checks.core.closures import reachable
from checks.frameworks.layers import WHOLE, Crossing, Port, Side, Visit
from checks.frameworks.torch import private, sharded
from checks.frameworks.torch.guard import Guard
from checks.frameworks.torch.memory import View, storage_length
from checks.frameworks.torch.model_record import ModelRecorder
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.tensors import numpy_dtype, tensors_in
from checks.frameworks.torch.watched import holds_tensors
from checks.frameworks.watching import Plan, Run


class _Marked(NamedTuple):
    name: str
    given: torch.Tensor
    passed: torch.Tensor  # what the layer gets in its place
    version: int


class _Marker(torch.autograd.Function):
    """Stands at a port, where it meets the value on its way forward and the gradient on its way back."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, markers: "Markers", crossing: Crossing) -> torch.Tensor:
        context.markers, context.crossing = markers, crossing
        context.set_materialize_grads(False)
        other = markers.show(crossing, x)
        return x.data if other is x else other  # a view of `x` could not be overwritten

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        if gradient is not None:
            gradient = context.markers.mark(context.crossing.in_pass(context.markers.backward_pass), gradient)
        return gradient, None, None


class Markers:
    """They do nothing for a plan without `cross`."""

    backward_pass = 1  # the function may start one itself, which then counts as the first

    def __init__(self, plan: Plan, run: Run, guard: Guard, recorder: ModelRecorder[Any] | None) -> None:
        self._cross, self._run, self._guard = plan.cross, run, guard
        self._recorder = recorder if plan.recorded else None
        self._sees_layers = plan.cross is not None and plan.sees_layers
        self._shown: set[Crossing] = set()

    def around(self, visit: Visit, forward: Any, layer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a layer. `forward` is the method that names its arguments."""
        if not self._sees_layers or private.is_inside_a_transform():
            return layer(*args, **kwargs)
        marked: dict[int, _Marked] = {}  # an array that is passed twice stays one

        def mark_output(path: trees.Path, y: Any) -> Any:
            return self._mark_port(Port(visit.key, Side.OUTPUT, trees.name_of_path(path)), y) if _is_plain(y) else y

        with contextlib.ExitStack() as afterwards:
            mark_input = functools.partial(self._mark_input, visit, marked, afterwards)
            args = list(map(mark_input, parameter_names(forward, len(args)), args))
            result = layer(*args, **{name: mark_input(name, x) for name, x in kwargs.items()})
        for name, x, other, version in marked.values():
            if private.version_of(other) != version:
                visit.shared.add(name)
                if other is not x:  # the caller counts on its argument being overwritten
                    x.copy_(other)
        return trees.mapped(result, mark_output)

    def _mark_input(
        self, visit: Visit, marked: dict[int, _Marked], afterwards: contextlib.ExitStack, name: str, x: Any
    ) -> Any:
        """A list or dict stays the caller's own, since the module may fill it. It holds markers during the call."""
        mark_part = functools.partial(self._mark_input, visit, marked, afterwards)
        if type(x) is tuple:
            return tuple(mark_part(f"{name}.{i}", part) for i, part in enumerate(x))
        if type(x) in (list, dict, collections.OrderedDict):
            held = tensors_in(x)
            before: dict[int, tuple[Any, Any]] = {}
            afterwards.callback(_put_back, x, before)
            for key, part in _entries(x):
                x[key] = mark_part(f"{name}.{key}", part)
                before[id(x[key])] = x[key], part
            visit.shared.update(marked[id(part)].name for part in held if id(part) in marked)
            return x
        if not _is_plain(x):
            return x
        if id(x) in marked:
            visit.repeated.add(marked[id(x)].name)
        else:
            other = self._mark_port(Port(visit.key, Side.INPUT, name), x)
            marked[id(x)] = _Marked(name, x, other, private.version_of(other))
        return marked[id(x)].passed

    def of_results(self, result: Any) -> dict[Port, torch.Tensor]:
        """The function's results from which a backward pass can start."""
        found = {}
        for path, y in trees.leaves(result):
            if self._cross and isinstance(y, float | np.ndarray | np.number):
                y = torch.tensor(y, dtype=torch.float64 if type(y) is float else None)
            if torch.is_tensor(y) and tensors_in(sharded.local(y)):
                port = Port(WHOLE, Side.OUTPUT, trees.name_of_path(path))
                found[port] = self._mark_port(port, y)
            elif self._cross and holds_tensors(y):  # such as a cache
                tensors = [x for _, x in reachable({"": y}) if torch.is_tensor(x)]
                for number, x in enumerate(tensors_in(tensors)):
                    self._mark_port(Port(WHOLE, Side.OUTPUT, trees.name_of_path((*path, number))), x.detach())
        return found

    def _mark_port(self, port: Port, x: torch.Tensor) -> torch.Tensor:
        self._run.visits.by_key[port.visit].ports[port] = Like(tuple(x.shape), numpy_dtype(x.dtype))
        return self.mark(Crossing(port), x)

    def mark(self, crossing: Crossing, x: torch.Tensor) -> torch.Tensor:
        """Like `show`, and its gradient will be shown too."""
        if self._cross and x.requires_grad and torch.is_grad_enabled():
            self._run.differentiable.add(crossing)
            return _Marker.apply(x, self, crossing)
        return self.show(crossing, x)

    def show(self, crossing: Crossing, x: torch.Tensor, goes_on: bool = True) -> torch.Tensor:
        """Returns the tensor to go on with."""
        if self._cross is None or crossing in self._shown or not tensors_in(sharded.local(x)):
            return x
        self._shown.add(crossing)
        with self._guard.paused():
            self._guard.settle([sharded.local(x)])
            given = self._cross(crossing, x.detach(), self._recorder and self._recorder.value_of(x))
            if given is None or not goes_on:
                return x
            is_there = View.of(x).is_whole(storage_length(x)) and TORCH.are_equal(x, given)
            other = x if is_there else _with_a_version(x).copy_(given)
            if self._recorder:
                self._recorder.start(other, given)
            return other


def _with_a_version(like: torch.Tensor) -> torch.Tensor:
    """An empty tensor of which it can be told whether a layer overwrites it, even under `torch.inference_mode`."""
    with torch.inference_mode(False):
        return torch.empty_like(like)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _put_back(container: Any, before: dict[int, tuple[Any, Any]]) -> None:
    """`before` has each marker, by its identity, and what it stands for. The module may have moved or removed some."""
    for key, part in _entries(container):
        if id(part) in before:
            container[key] = before[id(part)][1]


def _is_plain(x: Any) -> bool:
    """A parameter, or any other kind of tensor, would not be one behind a marker."""
    if sharded.is_distributed(x):
        return not isinstance(x, torch.nn.Parameter)
    return type(x) is torch.Tensor and bool(tensors_in(x)) and not x.is_quantized


def parameter_names(method: Any, count: int) -> list[str]:
    if inspect.ismethod(method):
        names = _names_in(method.__func__, count + 1)[1:]
        return [str(i) if name.isdigit() else name for i, name in enumerate(names)]
    return argument_names(method, count, "{}")


@functools.lru_cache(maxsize=256)
def _names_in(function: Any, count: int) -> list[str]:
    return argument_names(function, count, "{}")
