"""A call of an `autograd.Function` or a custom op, kept so that it can be made again by itself."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from checks.frameworks.layers import definition_of
from checks.frameworks.torch.follower import frames_of_the_model
from checks.frameworks.torch.steps import tensors_in
from checks.frameworks.torch.tensors import is_floating_tensor
from checks.frameworks.watching import RuleCall

_PLUMBING = ("torch.", f"{__package__}.")  # checkpoints, hooks and markers
_CUSTOM_OPS = "torch._library.autograd"  # it makes a Function of the backward that a user registers
_TRANSFORMS = "torch._functorch.autograd_function"


def _without_vmap(function: Any) -> Any:
    """The user's own Function, if this is one that `vmap` has made of it."""
    while function.__module__ == _TRANSFORMS and function.__name__.startswith("Vmapped"):
        function = inspect.getclosurevars(function.backward).nonlocals["autograd_function"]
    return function


def is_written_by_hand(function: Any) -> bool:
    function = _without_vmap(function)
    return function.__module__.startswith(_CUSTOM_OPS) or not function.__module__.startswith(_PLUMBING)


class RuleAndArguments(NamedTuple):
    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    args: Sequence[Any]

    def copied_args(self) -> list[Any]:
        """As they are now, since the model may overwrite them."""
        return [x.detach().clone() if torch.is_tensor(x) else x for x in self.args]


def _of_a_custom_op(function: Any, frame: Any) -> RuleAndArguments:
    """What the user wrote, from the Function that PyTorch made of it. That one runs only inside its dispatcher."""
    held = inspect.getclosurevars(function.backward).nonlocals
    if "orig_backward" in held:  # it is wrapped once more if the op takes or returns a list
        held = inspect.getclosurevars(held["orig_backward"]).nonlocals
    while frame.f_code.co_name != "autograd_impl":
        frame = frame.f_back
    flat, structure = pytree.tree_flatten((frame.f_locals["args"], frame.f_locals["keyword_only_args"]))

    def forward(*leaves: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return held["op"](*args, **kwargs)

    return RuleAndArguments(str(held["op"]), forward, held["info"]._backward_fn, flat)


def as_written(function: Any, args: Sequence[Any], frame: Any) -> RuleAndArguments:
    """Of a Function that is being applied at this frame."""
    if function.__module__.startswith(_CUSTOM_OPS):
        return _of_a_custom_op(function, frame)
    own = _without_vmap(function)
    return RuleAndArguments(own.__name__, function.apply, own.backward, args)


def kept(function: Any, args: Sequence[Any], frame: Any, module: str) -> list[RuleCall]:
    """Empty if no argument needs a gradient."""
    call = as_written(function, args, frame)
    wanted = [i for i, x in enumerate(call.args) if is_floating_tensor(x) and x.requires_grad]
    if not wanted:
        return []
    copies = call.copied_args()
    place = frames_of_the_model(frame), module, definition_of(call.backward)
    evaluate = functools.partial(_evaluate, call.forward, copies, wanted)
    return [RuleCall(call.name, *place, [copies[i] for i in wanted], evaluate)]


def _evaluate(forward: Callable[..., Any], args: list[Any], wanted: list[int], arrays: Sequence[torch.Tensor]) -> Any:
    """The other floating arguments get the dtype that the `wanted` ones now have, if they shared one before."""
    dtypes = {args[i].dtype: x.dtype for i, x in zip(wanted, arrays, strict=True)}
    leaves = dict(zip(wanted, (x.detach().requires_grad_() for x in arrays), strict=True))
    with torch.enable_grad(), torch.random.fork_rng(list({x.device for x in arrays if x.is_cuda})):
        own = [leaves.get(i, x) for i, x in enumerate(args)]
        own = [x.to(dtypes.get(x.dtype, x.dtype), copy=True) if torch.is_tensor(x) else x for x in own]
        outputs = [y for y in tensors_in(forward(*own)) if y.requires_grad]

    def pull(cotangents: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = [g.to(y.dtype, copy=True) for g, y in zip(cotangents, outputs, strict=True)]
        found = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]

    return [y.detach().clone() for y in outputs], pull
