"""A call of an `autograd.Function` or a custom op, kept so that it can be made again by itself."""

import functools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from checks.frameworks.layers import definition_of
from checks.frameworks.model import Rule, Unseen
from checks.frameworks.torch import collectives, private
from checks.frameworks.torch.follower import frames_of_the_model
from checks.frameworks.torch.tensors import is_floating_tensor
from checks.frameworks.transforms import Part, Written
from checks.program.step import Frame

_PLUMBING = ("torch.", f"{__package__}.")  # checkpoints, hooks and markers
_CUTS = ("detach", "detach_", "data", "item", "tolist", "__float__")
_METHODS = {Part.FORWARD: "forward", Part.BACKWARD: "backward", Part.FORWARD_MODE: "jvp", Part.BATCHING: "vmap"}


def is_written_by_hand(function: Any) -> bool:
    function = private.without_vmap(function)
    if private.is_of_a_custom_op(function):
        return not collectives.is_functional(private.custom_op_of(function)[0])
    return not function.__module__.startswith(_PLUMBING)


def _name_and_place(function: Any) -> tuple[str, Frame]:
    function = private.without_vmap(function)
    if private.is_of_a_custom_op(function):
        op, backward = private.custom_op_of(function)
        return str(op), definition_of(backward)
    return function.__name__, definition_of(function.backward)


def parts_of(function: Any) -> list[Written]:
    """The hand-written ones of a Function. A custom op's are listed by `parts_of_a_custom_op`."""
    function = private.without_vmap(function)
    if not is_written_by_hand(function) or private.is_of_a_custom_op(function):
        return []
    own = {part: getattr(function, name) for part, name in _METHODS.items()}
    if function.generate_vmap_rule:  # that is a claim that its forward can be batched
        own[Part.BATCHING] = function.forward
    places = {part: definition_of(method) for part, method in own.items()}
    return [Written(function.__name__, part, place) for part, place in places.items() if _is_by_hand(place)]


def parts_of_a_custom_op(op: Any) -> list[Written]:
    """One that is not defined in Python has none that could be pointed at."""
    parts = dict(zip((Part.FORWARD, Part.BACKWARD, Part.BATCHING), private.functions_of_a_custom_op(op), strict=True))
    return [Written(str(op), part, definition_of(function)) for part, function in parts.items() if function]


def _is_by_hand(place: Frame) -> bool:
    return bool(place[0]) and not place[0].startswith(tuple(torch.__path__))


def _forward_of(function: Any) -> Callable[..., Any]:
    """Without its backward, so that autograd sees the ops inside it."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        return function.forward

    def forward(*args: Any) -> Any:
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = tuple(map(is_floating_tensor, args))
        return function.forward(context, *args)

    return forward


def _call_of_a_custom_op(op: Any, structure: Any, *leaves: Any) -> Any:
    args, kwargs = private.pytree.tree_unflatten(leaves, structure)
    return op(*args, **kwargs)


def rule_of(function: Any, args: Sequence[Any], frame: Any, module: str = "") -> Rule:
    """The rule of a Function that this frame applies. Its arguments are copied: the model may overwrite them."""
    plain: Callable[..., Any] | None
    call, plain = function.apply, _forward_of(function)
    if private.is_of_a_custom_op(function):  # the Function that PyTorch has made of it runs only inside the dispatcher
        args, structure = private.pytree.tree_flatten(private.custom_op_arguments(frame))
        call, plain = functools.partial(_call_of_a_custom_op, private.custom_op_of(function)[0], structure), None
    wanted = [i for i, x in enumerate(args) if is_floating_tensor(x) and x.requires_grad and x.numel()]
    copies = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
    return Rule(*_name_and_place(function), frames_of_the_model(frame), module, call, plain, copies, wanted)


def unseen_among(nodes: Iterable[Any], seen: Sequence[Rule]) -> Unseen:
    """The hand-written rules in an autograd graph of which no call was seen."""
    found: Unseen = {}
    for node in nodes:
        function = private.function_of(node)
        if function and is_written_by_hand(function):
            found[_name_and_place(function)] = "its call could not be seen."
        elif "CppNode" in node.name():
            found[node.name(), ("", 0)] = "it is written in C++. Check the op with `assert_gradients`."
    return {key: why for key, why in found.items() if not any(key == (rule.name, rule.written) for rule in seen)}


class Cuts(torch.overrides.TorchFunctionMode):
    """Notes where code outside PyTorch takes a tensor that needs a gradient out of autograd's sight."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[str, Frame]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None) if func.__name__ == "__get__" else func, "__name__", "")
        if torch.is_grad_enabled():
            if name in _CUTS and args[0].requires_grad:
                self._note(name)
            elif name == "_set_grad_enabled" and not args[0]:
                self._note("no_grad")
        return func(*args, **(kwargs or {}))

    def _note(self, name: str) -> None:
        callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name != "__torch_function__")
        caller = next(
            frame
            for frame in callers
            if _is_by_hand((frame.f_code.co_filename, 0)) and frame.f_globals is not globals()
        )
        if not caller.f_globals["__name__"].startswith("checks."):
            self.found.append((name, (caller.f_code.co_filename, caller.f_lineno)))
