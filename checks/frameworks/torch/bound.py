"""A user's PyTorch function with its modules and tensors, their names, and runs on stand-ins for them.

In a module, tensors are exchanged in place, and `kept` puts the user's own back. Any other holder is copied.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from checks.core.call import Call
from checks.core.closures import leaves_in, reachable, rebound
from checks.core.errors import UsageError
from checks.frameworks.bound import Bound, Change, Stored, unchanged, with_distinct_names
from checks.frameworks.layers import joined
from checks.frameworks.torch import private, sharded, state
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_WRAPPED = (private.COMPILED_PART, private.CHECKPOINTED_PART)


def uncompiled(fn: Any) -> Any:
    """The module inside any wrappers: those of the compiler, of a checkpoint and of DDP."""
    while inner := _wrapped_in(fn):
        fn = getattr(fn, inner)
    return fn


def _wrapped_in(module: Any) -> str | None:
    """The attribute in which a wrapper holds the user's module."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in _WRAPPED if isinstance(module, torch.nn.Module) and hasattr(module, name)), None)


def plain_path(root: torch.nn.Module, path: str) -> str:
    """As it would be if no module were wrapped."""
    kept, holder = [], root
    for part in path.split("."):
        if part not in _WRAPPED and not (part == "module" and _wrapped_in(holder) == part):
            kept.append(part)
        holder = getattr(holder, part, holder)
    return joined(*kept)


def can_be_moved(x: Any) -> bool:
    return is_floating_tensor(x) and is_plain(x)


def _is_leaf(thing: Any) -> bool:
    """A copy of a compiled function would run the programs that were compiled for the original's variables."""
    return private.is_compiled(thing) or isinstance(thing, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)


def _tensors_in(things: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Those that a copy of these things could do without."""
    found = (pair for name, thing in things.items() for pair in leaves_in(name, thing, _is_leaf))
    return [(name, x) for name, x in found if torch.is_tensor(x)]


def _is_state(name: str, value: Any) -> bool:
    """Whether a forward pass could change this attribute of a module in place."""
    if name in _OF_EVERY_MODULE or callable(value):
        return False
    return type(value) in (list, dict, set) or bool(_tensors_in({name: value}))


def _outermost_modules(things: Iterable[tuple[str, Any]]) -> dict[str, torch.nn.Module]:
    found = [(name, thing) for name, thing in things if isinstance(thing, torch.nn.Module)]
    inner = {id(part) for _, module in found for part in module.modules() if part is not module}
    modules: dict[str, torch.nn.Module] = {}
    for name, module in found:
        if id(module) not in inner:
            modules[f"{name}{len(modules)}" if name in modules else name] = module
    return modules


def stored_in(modules: Mapping[str, torch.nn.Module]) -> list[Stored]:
    """Each tensor once. A module's key opens the names of its own."""
    found: dict[int, Stored] = {}
    for prefix, module in modules.items():
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            one = Stored(
                joined(prefix, plain_path(module, name)), x, isinstance(x, torch.nn.Parameter), x.requires_grad
            )
            found.setdefault(id(x), one)
    return list(found.values())


class TorchBound(Bound):
    """Make it while its modules hold their own tensors."""

    def __init__(self, fn: Any, arguments: Mapping[str, Any], closed_over: bool = False) -> None:
        super().__init__(fn, arguments, closed_over)
        self.things = [thing for _, thing in self.referred_to]
        given = [*self.arguments.items(), ("", getattr(fn, "__self__", fn))]
        self.modules = _outermost_modules(self.referred_to if closed_over else given)
        self._stored, self._places = stored_in(self.modules), state.places_in(self.modules.values())

    @staticmethod
    def forward_of(fn: Any) -> Any:
        return Bound.forward_of(uncompiled(fn))

    def stored(self) -> list[Stored]:
        for one in self._stored:
            if torch.nn.parameter.is_lazy(one.value):
                raise UsageError(f"{one.name} has no shape yet, as its module is lazy. Call the module once first.")
        return self._stored

    def kept(self) -> contextlib.AbstractContextManager[None]:
        return state.kept(self.things)

    def attributes_kept(self) -> contextlib.AbstractContextManager[None]:
        return state.attributes_kept(self.things)

    def now_in(self, name: str) -> Any:
        """A forward pass may assign a new buffer."""
        original = next(one.value for one in self._stored if one.name == name)
        return next(table[key] for table, key, x in self._places if x is original)

    def _fill(self, held: Sequence[Stored], call: Call, arrays: Sequence[Any], other: Change) -> Change:
        """Puts the stand-ins into its modules, and returns a function that gives the one for any tensor or optimiser.

        They stay until the next run, since a backward pass may run the forward pass again.
        """
        originals = {one.name: one.value for one in held}
        made = {
            id(originals[slot.name]): sharded.like(
                x.permute(slot.axes).contiguous() if slot.axes else x, originals[slot.name]
            )
            for slot, x in call.in_slots(arrays)
        }

        def stand_in(x: Any) -> Any:
            if isinstance(x, torch.optim.Optimizer):
                return copy.deepcopy(x, made)
            if torch.is_tensor(x) and id(x) not in made:
                made[id(x)] = other(x)
            return made.get(id(x), x)

        for table, key, x in self._places:
            table[key] = stand_in(x)
        return stand_in

    def run(self, call: Call, arrays: Sequence[Any], other: Change = unchanged) -> Any:
        """Without slots, its modules keep their own tensors. What they cache is there for the next run."""
        if call.slots:
            self._fill(self._stored, call, arrays, other)
        return super().run(call, arrays)

    # A run that leaves nothing for the next one, and in which every tensor has a stand-in.

    @functools.cached_property
    def _containers(self) -> dict[str, Any]:
        """The arguments that are no pytrees, such as a dataclass or a processor's output."""
        return {name: x for name, x in self.arguments.items() if not callable(x) and not _is_leaf(x)}

    @functools.cached_property
    def _loose(self) -> list[tuple[str, torch.Tensor]]:
        """The parameters that it refers to outside any module."""
        functions = {name: x for name, x in {"": self.fn, **self.arguments}.items() if callable(x)}
        found = _tensors_in(functions) if self.closed_over else []
        return [(name, x) for name, x in found if x.requires_grad and x.is_leaf]

    @functools.cached_property
    def _state(self) -> list[tuple[torch.nn.Module, str, Any]]:
        parts = state.parts_of(self.modules.values())
        return [(part, name, x) for part in parts for name, x in vars(part).items() if _is_state(name, x)]

    @functools.cached_property
    def _empty(self) -> list[Any]:
        """A container without a tensor is not copied, but may be filled, as an empty cache of keys and values is."""
        empty = {name: x for name, x in self._containers.items() if not leaves_in(name, x, _is_leaf)}
        inside = [x for _, x in reachable(empty) if not callable(x) and not inspect.ismodule(x)]
        return [*(x for x in inside if type(x) is list), *(vars(x) for x in inside if hasattr(x, "__dict__"))]

    @functools.cached_property
    def _movable(self) -> list[Stored]:
        parameters = {id(one.value): one for one in self.stored() if one.is_parameter}
        for name, x in self._loose:
            parameters.setdefault(id(x), Stored(name, x, True, True))
        inside = [(name, x) for name, x in _tensors_in(self._containers) if can_be_moved(x) and id(x) not in parameters]
        inside += [(name, x) for name, x in self.arguments.items() if sharded.is_dtensor(x) and is_floating_tensor(x)]
        return with_distinct_names([*(Stored(name, x, False, True) for name, x in inside), *parameters.values()])

    def movable(self, given: Sequence[Any]) -> list[Stored]:
        """What a slot can be made for, beside the `given` arguments: the tensors in containers, and each parameter."""
        twice = {id(x) for _, x in self._loose} & set(map(id, given))
        return [one for one in self._movable if id(one.value) not in twice]

    def around_a_run_apart(self) -> contextlib.AbstractContextManager[None]:
        return state.attributes_kept(self.things, self._empty)

    def run_apart(self, call: Call, arrays: Sequence[Any], other: Change) -> Any:
        attributes, loose = self._state, {id(x) for _, x in self._loose}
        stand_in = self._fill(self._movable, call, arrays, other)

        def own(thing: Any) -> Any:
            if not callable(thing):
                return rebound("", thing, _is_leaf, lambda name, x: stand_in(x))
            if not loose:
                return thing
            return rebound("", thing, _is_leaf, lambda name, x: stand_in(x) if id(x) in loose else x)

        for part, name, value in attributes:
            vars(part)[name] = copy.copy(own(value)) if type(value) in (list, dict, set) else own(value)
        args, kwargs = call.rebuild(arrays, own)
        return own(self.fn)(*args, **kwargs)
