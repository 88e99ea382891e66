"""What a watched run needs of a PyTorch function: the paths of its layers, and arguments that can get gradients."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from checks.core import trees
from checks.core.closures import reachable
from checks.frameworks.bound import Stored
from checks.frameworks.function import host_random_state_kept
from checks.frameworks.layers import joined
from checks.frameworks.torch import autograd, private, sharded, state
from checks.frameworks.torch.bound import TorchBound, plain_path, stored_in
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain

_SHARED = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)  # kept as they are, and put back afterwards


class WatchedTorch(TorchBound):
    """A layer that nothing refers to joins its modules when it is first called."""

    def __init__(self, fn: Any, arguments: Mapping[str, Any], closed_over: bool = False) -> None:
        super().__init__(fn, arguments, closed_over)
        self.constants: Collection[str] = ()  # the arguments that must get no gradient
        self._paths: dict[int, tuple[str, str]] = {}  # of each layer, with the key of the module that it is in
        self._used: set[str] = set()
        self.engines = list(filter(sharded.averages, state.parts_of(self.things)))  # its modules of DDP and FSDP
        sharded.reshard(self.engines)
        modules, self.modules = self.modules, {}
        for name, module in modules.items():
            self._add(name if len(modules) > 1 else "", module)
        given = {id(x) for _, x in self.tensor_arguments()}
        self._others = [(name, x) for name, x in self.referred_to if torch.is_tensor(x) and id(x) not in given]

    def _add(self, prefix: str, root: torch.nn.Module) -> None:
        self.modules[prefix] = root
        vars(self).pop("tensors", None)
        for name, module in root.named_modules():
            self._paths.setdefault(id(module), (joined(prefix, plain_path(root, name)), prefix))

    def path_of(self, module: torch.nn.Module, caller: str) -> str:
        """Of a module that is being called. One that nothing holds is called after its class."""
        if id(module) not in self._paths:
            self._add(joined(caller, type(module).__name__) if self.modules else "", module)
        path, prefix = self._paths[id(module)]
        self._used.add(prefix)
        return path

    def tensor_arguments(self) -> list[tuple[str, torch.Tensor]]:
        return [(trees.name_of_path(path), x) for path, x in trees.leaves(self.arguments) if torch.is_tensor(x)]

    def stored(self, prefixes: Collection[str] | None = None) -> list[Stored]:
        """As they are now, in the modules with these keys. A lazy module has none before its first call."""
        modules = {prefix: x for prefix, x in self.modules.items() if prefixes is None or prefix in prefixes}
        return [one for one in stored_in(modules) if not torch.nn.parameter.is_lazy(one.value)]

    def buffers(self) -> dict[str, torch.Tensor]:
        """The floating state of its modules, as it is now."""
        found = {}
        for prefix, root in self.modules.items():
            for path, module in root.named_modules():
                for name, x in module.named_buffers(recurse=False):
                    if is_floating_tensor(x) and private.is_saved(module, name) and not torch.nn.parameter.is_lazy(x):
                        found[joined(prefix, plain_path(root, path), name)] = x
        return {name: x for name, x in found.items() if is_plain(sharded.local(x))}

    def _named_tensors(self) -> list[tuple[str, torch.Tensor]]:
        found = [(f"argument {name}", x) for name, x in self.tensor_arguments()]
        found += [(f"{'parameter' if one.is_parameter else 'buffer'} {one.name}", one.value) for one in self.stored()]
        return found + [(f"tensor {name}", x) for name, x in self._others]

    @functools.cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """All that are the user's, each with what a message calls it. Of a DTensor, this rank's part."""
        return [(name, sharded.local(x)) for name, x in self._named_tensors() if is_plain(sharded.local(x))]

    def wants_gradients(self) -> bool:
        return any(x.requires_grad for _, x in self._named_tensors() if is_plain(sharded.local(x)))

    def leaves(self, arguments: Mapping[str, torch.Tensor]) -> list[Stored]:
        """After a run. Modules that it only refers to are left out, unless it calls none."""
        used = [prefix for prefix in self.modules if prefix in self._used or not self._used or not prefix]
        parameters = [(one.name, one.value) for one in self.stored(used) if one.is_parameter]
        parameters += [(name, x) for name, x in self._others if x.requires_grad]
        found: dict[int, Stored] = {}
        for name, x in (*parameters, *arguments.items()):
            if is_floating_tensor(x) and (x.requires_grad or not private.is_a_wrapper(type(sharded.local(x)))):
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
            if not is_floating_tensor(x) or (type(x) is not torch.Tensor and not is_plain(sharded.local(x))):
                return _copied(x, lambda part: part) if holds_tensors(x) else x
            if id(x) not in passed:
                leaves[name] = passed[id(x)] = x
                is_wanted = is_for_all or x.requires_grad or name in (trained or ())
                if is_wanted and name not in self.constants and not (x.requires_grad and x.is_leaf):
                    leaves[name] = x.data.requires_grad_()
                    passed[id(x)] = autograd.Intermediate.apply(leaves[name])
            return passed[id(x)]

        return *self.split(trees.mapped(self.arguments, prepare)), leaves

    def changed(self, change: Callable[[Any], Any], fn: Any) -> "WatchedTorch":
        """Another function, with each leaf of the arguments passed through `change`."""
        own = trees.mapped(self.arguments, lambda path, x: _copied(x, change) if holds_tensors(x) else change(x))
        return self.of_call(fn, *self.split(own))

    @contextlib.contextmanager
    def around_a_run(self, trained: Collection[str] | None) -> Iterator[None]:
        """The parameters in `trained` need a gradient for it, even if they are frozen."""
        tensors = [x for _, x in self.tensors]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(list({x.device for x in tensors if x.is_cuda})))
            stack.enter_context(host_random_state_kept())
            stack.enter_context(sharded.engines_kept(self.engines, self.kept()))
            stack.enter_context(
                state.gradients_kept(x for _, x in (*self.tensor_arguments(), *self._others) if x.requires_grad)
            )
            for one in self.stored():
                if trained and one.name in trained and not one.is_trained:
                    stack.callback(one.value.requires_grad_, False)
                    one.value.requires_grad_()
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
