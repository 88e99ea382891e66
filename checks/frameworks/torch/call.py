"""A user's PyTorch function with its arguments: the modules and tensors that it involves, and their names."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from checks.core import trees
from checks.core.call import argument_names
from checks.core.closures import reachable
from checks.frameworks.function import host_random_state_kept
from checks.frameworks.layers import code_of, joined
from checks.frameworks.modules import Stored
from checks.frameworks.torch import private
from checks.frameworks.torch.bound import Bound, plain_path, tensors_of
from checks.frameworks.torch.modules import uncompiled
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain, require_unsharded

_SHARED = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)  # kept as they are, and put back afterwards


class _Computed(torch.autograd.Function):
    """The same memory as the result of an op, which may be overwritten where a leaf may not."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.data

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent


class TorchCall:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.fn = fn
        names = argument_names(code_of(uncompiled(fn)), len(args), "args[{}]")
        self.arguments, self._positional = dict(zip(names, args, strict=True)) | dict(kwargs), names
        self.constants: set[str] = set()  # the arguments that must get no gradient
        self._paths: dict[int, str] = {}
        self._roots: dict[str, torch.nn.Module] = {}  # by prefix
        self._used: set[str] = set()
        self._prefixes: dict[int, str] = {}
        self._bound = Bound(fn, self.arguments)
        for name, module in self._bound.modules.items():
            self._add(name if len(self._bound.modules) > 1 else "", module)
        given = {id(x) for _, x in self.tensor_arguments()}
        self._closed_over = [(name, x) for name, x in self._bound.of_kind(torch.Tensor) if id(x) not in given]

    def _add(self, prefix: str, root: torch.nn.Module) -> None:
        self._roots[prefix] = root
        vars(self).pop("tensors", None)
        for name, module in root.named_modules():
            self._paths.setdefault(id(module), joined(prefix, plain_path(name)))
            self._prefixes.setdefault(id(module), prefix)

    def path_of(self, module: torch.nn.Module, caller: str) -> str:
        """Of a module that is being called. One that nothing holds is called after its class."""
        if id(module) not in self._paths:
            self._add(joined(caller, type(module).__name__) if self._roots else "", module)
        self._used.add(self._prefixes[id(module)])
        return self._paths[id(module)]

    def tensor_arguments(self) -> list[tuple[str, torch.Tensor]]:
        return [(trees.name_of_path(path), x) for path, x in trees.leaves(self.arguments) if torch.is_tensor(x)]

    def _in_modules(self, prefixes: Collection[str]) -> list[tuple[str, torch.Tensor]]:
        found = tensors_of({prefix: self._roots[prefix] for prefix in prefixes})
        return [(name, x) for name, x in found if not torch.nn.parameter.is_lazy(x)]

    def buffers(self) -> dict[str, torch.Tensor]:
        """The floating state of its modules, as it is now."""
        found = {}
        for prefix, root in self._roots.items():
            for path, module in root.named_modules():
                for name, x in module.named_buffers(recurse=False):
                    if is_floating_tensor(x) and private.is_saved(module, name) and not torch.nn.parameter.is_lazy(x):
                        found[joined(prefix, plain_path(path), name)] = x
        return {name: x for name, x in found.items() if is_plain(x)}

    def parameters(self) -> list[torch.Tensor]:
        return [x for _, x in self._in_modules(self._roots) if isinstance(x, torch.nn.Parameter)]

    @functools.cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """All that are the user's, each with what a message calls it."""
        found = [(f"argument {name}", x) for name, x in self.tensor_arguments()]
        for name, x in self._in_modules(self._roots):
            found.append((f"parameter {name}" if isinstance(x, torch.nn.Parameter) else f"buffer {name}", x))
        found += [(f"tensor {name}", x) for name, x in self._closed_over]
        require_unsharded(type(x) for _, x in found)
        return [(name, x) for name, x in found if is_plain(x)]

    def wants_gradients(self) -> bool:
        return any(x.requires_grad for _, x in self.tensors)

    def leaves(self, arguments: Mapping[str, torch.Tensor]) -> list[Stored]:
        """After a run. Modules that it only refers to are left out, unless it calls none."""
        used = [prefix for prefix in self._roots if prefix in self._used or not self._used or not prefix]
        parameters = [(name, x) for name, x in self._in_modules(used) if isinstance(x, torch.nn.Parameter)]
        parameters += [(name, x) for name, x in self._closed_over if x.requires_grad]
        found: dict[int, Stored] = {}
        for name, x in (*parameters, *arguments.items()):
            if is_floating_tensor(x) and (x.requires_grad or not private.is_a_wrapper(type(x))):
                found.setdefault(id(x), Stored(name, x, arguments.get(name) is not x, x.requires_grad))
        return list(found.values())

    def prepared(self, trained: Collection[str] | None) -> tuple[list[Any], dict[str, Any], dict[str, torch.Tensor]]:
        """The arguments of one run, and the leaves among them. If nothing asks for a gradient, every float gets one."""
        leaves: dict[str, torch.Tensor] = {}
        passed: dict[int, torch.Tensor] = {}
        is_for_all = trained is None and not self.wants_gradients()

        def prepare(path: trees.Path, x: Any) -> Any:
            name = trees.name_of_path(path)
            if torch.is_tensor(x) and x.is_inference():  # autograd could not keep it
                x = x.clone()
            if not is_floating_tensor(x) or (type(x) is not torch.Tensor and not is_plain(x)):
                return _copied(x, lambda part: part) if holds_tensors(x) else x
            if id(x) not in passed:
                leaves[name] = passed[id(x)] = x
                is_wanted = is_for_all or x.requires_grad or name in (trained or ())
                if is_wanted and name not in self.constants and not (x.requires_grad and x.is_leaf):
                    leaves[name] = x.data.requires_grad_()
                    passed[id(x)] = _Computed.apply(leaves[name])
            return passed[id(x)]

        own = dict(trees.mapped(self.arguments, prepare))
        return [own.pop(name) for name in self._positional], own, leaves

    def changed(self, change: Callable[[Any], Any], fn: Any) -> "TorchCall":
        """Another function, with each leaf of the arguments passed through `change`."""
        own = dict(trees.mapped(self.arguments, lambda path, x: _copied(x, change) if holds_tensors(x) else change(x)))
        return TorchCall(fn, [own.pop(name) for name in self._positional], own)

    @contextlib.contextmanager
    def kept(self, trained: Collection[str] | None) -> Iterator[None]:
        """Around a run. The parameters in `trained` need a gradient for it, even if they are frozen."""
        tensors = [x for _, x in self.tensors]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(list({x.device for x in tensors if x.is_cuda})))
            stack.enter_context(host_random_state_kept())
            stack.enter_context(self._bound.kept())
            for _, x in (*self.tensor_arguments(), *self._closed_over):
                if x.is_leaf and x.requires_grad:
                    stack.callback(setattr, x, "grad", x.grad)
                    x.grad = None
            for name, x in self._in_modules(self._roots):
                if trained and name in trained and not x.requires_grad:
                    stack.callback(x.requires_grad_, False)
                    x.requires_grad_()
            yield


def holds_tensors(x: Any) -> bool:
    """Of an object such as a cache of keys and values, which a run may extend."""
    if isinstance(x, _SHARED) or callable(x) or not hasattr(x, "__dict__"):
        return False
    parts = [part for _, part in reachable({"": x})]
    if any(isinstance(part, torch.nn.Module | torch.optim.Optimizer) for part in parts):
        return False
    return any(map(torch.is_tensor, parts)) or hasattr(x, "update")  # it may be empty as yet


def _copied(holder: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    tensors = [x for _, x in reachable({"": holder}) if torch.is_tensor(x)]
    return copy.deepcopy(holder, {id(x): change(x).detach().clone() for x in tensors})
