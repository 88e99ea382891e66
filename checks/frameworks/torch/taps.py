"""Makes code under `torch.compile` hand out the tensors at its layers' ports, and their gradients.

Hooks on the layers call the ops of this file, and Dynamo traces them into its graphs. A compiler cannot see into these
ops. So it rounds each tensor to its dtype there, and the next layer gets exactly what was shown.

Importing this file registers the ops.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from checks.core.case import Like
from checks.core.errors import Unsupported
from checks.frameworks.layers import Crossing, Port, Side, Visit, Visits, code_of
from checks.frameworks.torch import private
from checks.frameworks.torch.markers import Markers, parameter_names
from checks.frameworks.torch.tensors import numpy_dtype

_MOST_ARGUMENTS = 64  # positional ones of a layer. Their names are looked up beforehand, as Dynamo could not do it.
_HAS_PYTHON_IN_IT = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would replay only the op's kernels


class _Listener:
    """What the ops tell, as they run."""

    current: ClassVar["_Listener"]

    def __init__(self, modules: Mapping[str, torch.nn.Module], visits: Visits, markers: Markers) -> None:
        self._modules, self._visits, self._markers = modules, visits, markers

    def enter(self, path: str) -> None:
        if not _is_recomputed():
            self._visits.enter(path, self._modules[path])

    def leave(self) -> None:
        if not _is_recomputed():
            self._visits.leave()

    def value(self, x: torch.Tensor, path: str, side: Side, name: str) -> int:
        """Returns which call of the layer this is."""
        if _is_recomputed():
            if (path, 1) in self._visits.by_key:
                raise Unsupported(f"a checkpoint runs {path} again, and it is not known which of its calls that is")
            return 0
        visit = self._visits.current
        port = Port(visit.key, side, name)
        visit.ports[port] = Like(tuple(x.shape), numpy_dtype(x.dtype))
        self._markers.show(Crossing(port), x, goes_on=False)
        return visit.key[1]

    def gradient(self, x: torch.Tensor, port: Port) -> None:
        self._markers.show(Crossing(port, (self._markers.backward_pass,)), x, goes_on=False)


def _is_recomputed() -> bool:
    return private.running_node() is not None


@torch.library.custom_op("refops::enter_layer", mutates_args=(), tags=_HAS_PYTHON_IN_IT)
def _enter(path: str) -> None:
    _Listener.current.enter(path)


@torch.library.custom_op("refops::leave_layer", mutates_args=(), tags=_HAS_PYTHON_IN_IT)
def _leave() -> None:
    _Listener.current.leave()


@torch.library.custom_op("refops::tap_value", mutates_args=(), tags=_HAS_PYTHON_IN_IT)
def _value(x: torch.Tensor, path: str, side: str, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy, and the number of the call. One graph may serve many calls, so that number cannot be a constant."""
    call = _Listener.current.value(x, path, Side[side], name)
    return x.clone(), torch.tensor(call, device="cpu")


@torch.library.custom_op("refops::tap_gradient", mutates_args=(), tags=_HAS_PYTHON_IN_IT)
def _gradient(x: torch.Tensor, call: torch.Tensor, path: str, side: str, name: str) -> torch.Tensor:
    _Listener.current.gradient(x, Port((path, int(call)), Side[side], name))
    return x.clone()


def _keep_the_place(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.place = inputs[1:]
    ctx.save_for_backward(output[1])


def _pull(context: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor, None, None, None]:
    return _gradient(gradient, *context.saved_tensors, *context.place), None, None, None


_enter.register_fake(lambda path: None)
_leave.register_fake(lambda: None)
_value.register_fake(lambda x, *place: (x.clone(), torch.empty((), dtype=torch.int64, device="cpu")))
_gradient.register_fake(lambda x, *place: x.clone())
_value.register_autograd(_pull, setup_context=_keep_the_place)
private.keep_in_order([_enter, _leave, _value])


class _Hooks:
    """Those of one layer. Dynamo traces them, so they hold only the plainest Python.

    They tap the ports that its plain `visits` had, except the inputs for which a copy would not do.
    """

    def __init__(self, module: torch.nn.Module, visits: Sequence[Visit]) -> None:
        self.path = visits[0].path
        self.names = tuple(parameter_names(code_of(module), _MOST_ARGUMENTS))
        shared = {name for visit in visits for name in visit.shared}
        self.inputs = tuple({name for visit in visits for name in visit.on(Side.INPUT)} - shared)
        self.outputs = tuple({name for visit in visits for name in visit.on(Side.OUTPUT)})

    @private.unbroken
    def before(self, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        _enter(self.path)
        tapped: list[tuple[torch.Tensor, torch.Tensor]] = []
        args = tuple([self._input(x, self.names[i], tapped) for i, x in enumerate(args)])
        return args, {name: self._input(x, name, tapped) for name, x in kwargs.items()}

    @private.unbroken
    def after(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        result = self._output(result, "")
        _leave()
        return result

    def _input(self, x: Any, name: str, tapped: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """A tensor that is passed twice stays one."""
        if type(x) is tuple:
            return tuple([self._input(part, f"{name}.{i}", tapped) for i, part in enumerate(x)])
        if not isinstance(x, torch.Tensor):
            return x
        for given, passed in tapped:
            if given is x:
                return passed
        if name not in self.inputs:
            return x
        tapped.append((x, _value(x, self.path, "INPUT", name)[0]))
        return tapped[-1][1]

    def _output(self, y: Any, name: str) -> Any:
        """Any other container is left as it is. What is in it is then judged at the next port that it reaches."""
        prefix = f"{name}." if name else ""
        if type(y) is tuple or type(y) is list:
            return type(y)([self._output(part, f"{prefix}{i}") for i, part in enumerate(y)])
        if isinstance(y, torch.Tensor) and name in self.outputs:
            return _value(y, self.path, "OUTPUT", name)[0]
        return y


@contextlib.contextmanager
def tapped(plain: Mapping[Visit, torch.nn.Module], visits: Visits, markers: Markers) -> Iterator[None]:
    """The layers that a `plain` run has called build `visits` again, and show their ports to `markers`."""
    calls: dict[torch.nn.Module, list[Visit]] = {}
    for visit, module in plain.items():
        calls.setdefault(module, []).append(visit)
    with contextlib.ExitStack() as stack:
        _Listener.current = _Listener({visit.path: module for visit, module in plain.items()}, visits, markers)
        stack.callback(delattr, _Listener, "current")
        stack.enter_context(private.programs_of_its_own())
        for module, its_visits in calls.items():
            hooks = _Hooks(module, its_visits)
            stack.enter_context(module.register_forward_pre_hook(hooks.before, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(hooks.after))
        yield
