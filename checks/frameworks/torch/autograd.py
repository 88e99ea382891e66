"""The quantities that are checked, through PyTorch's autograd and in its complex convention."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from checks.core.case import Operands, cotangents_for
from checks.core.errors import Unsupported, mentions, no_rule_if
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import is_floating_tensor

Flat = Callable[..., list[torch.Tensor]]
Key = TypeVar("Key")

# PyTorch's ways of saying that a mode is lacking. Each counts only in the pass that it is about.
_LEAVES_AUTOGRAD = (
    "on tensor that requires grad",
    "tensors that require gradient",
    "variable that requires grad. use",
    "don't support automatic differentiation",
)
_NO_BACKWARD = ("you must implement", "no autograd formula", "derivative for")
_NO_DOUBLE_BACKWARD = (*_NO_BACKWARD, *_LEAVES_AUTOGRAD, "once_differentiable", "double backward", "donated buffers")
_NO_FORWARD_MODE = (*_NO_DOUBLE_BACKWARD, "forward ad", "forward-mode ad", "has no attribute 'jvp'")
_BROKEN_RULE = ("not implemented for '",)  # the rule exists, but gives an op a dtype that the op does not take
_OF_A_CONSTANT = ("is not differentiable with respect to argument",)  # as a loss says of its class weights
_NEEDS_BACKWARD = ("use_reentrant=true",)
_NOT_FOR_FUNCTORCH = ("functorch", "torch.func", "have storage", "cannot access storage")


class Intermediate(torch.autograd.Function):
    """The same memory as the result of an op. A kernel may write to that, where autograd refuses it for a leaf."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent


def refuses_a_constant(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and mentions(error, _OF_A_CONSTANT)


def constants_among(arguments: Sequence[Key], forward: Callable[[Sequence[Key]], object]) -> list[Key]:
    """Those by which an op refuses to be differentiated. `forward` runs a function with some of them as leaves."""

    def is_refused(chosen: Sequence[Key]) -> bool:
        try:
            forward(chosen)
        except Exception as error:  # a real run will raise any other again
            return refuses_a_constant(error)
        return False

    return [one for one in arguments if is_refused([one])] if arguments and is_refused(arguments) else []


def as_intermediates(arrays: Sequence[torch.Tensor], chosen: Collection[int]) -> list[torch.Tensor]:
    return [Intermediate.apply(x.detach().requires_grad_()) if i in chosen else x for i, x in enumerate(arrays)]


def nodes_behind(outputs: Sequence[Any]) -> Iterator[Any]:
    waiting, seen = [y.grad_fn for y in outputs], {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def has_own_rule(outputs: Sequence[Any]) -> bool:
    """Whether a backward pass from these would run a rule that is not PyTorch's."""
    rules = [(private.function_of(node), node.name()) for node in nodes_behind(outputs)]
    return any((rule and rule is not Intermediate) or "CppNode" in name for rule, name in rules)


def has_an_op_without_a_rule(outputs: Sequence[Any]) -> bool:
    """For a custom op that has none, PyTorch only warns, and passes no gradient on."""
    return any("WarnNotImplemented" in node.name() for node in nodes_behind(outputs))


def is_an_argument(y: Any) -> bool:
    """Whether autograd takes a result of `begin` for one of the arguments, unchanged."""
    return torch.is_tensor(y) and y.grad_fn is not None and private.function_of(y.grad_fn) is Intermediate


def is_reentrant_checkpoint(node: Any) -> bool:
    return node.name() == "CheckpointFunctionBackward"


def has_reentrant_checkpoint(outputs: Sequence[Any]) -> bool:
    """That works only under `backward`."""
    return any(map(is_reentrant_checkpoint, nodes_behind(outputs)))


def leaves_behind(results: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that a backward pass from these would give a `.grad`."""
    return [node.variable for node in nodes_behind(list(filter(torch.is_tensor, results))) if hasattr(node, "variable")]


def pull(outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], again: bool = False) -> list[Any]:
    """With `again`, the gradients can be differentiated themselves."""
    ys, gs = _connected(outputs, cotangents)
    return list(torch.autograd.grad(ys, inputs, gs, create_graph=again, allow_unused=True))


def _connected(outputs: Sequence[Any], cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    cotangents = cotangents_for(outputs, cotangents)
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y is not None and y.requires_grad]
    if not pairs:
        raise Unsupported("the result is not connected to its inputs by autograd")
    return [y for y, _ in pairs], [g if y.is_complex() else g.real for y, g in pairs]


def reverse(function: Flat, arrays: Sequence[Any], chosen: Sequence[int], cotangents: Sequence[Any]) -> Evaluation:
    """The gradients for the arrays at the positions `chosen`."""
    leaves = [x.detach().requires_grad_(i in chosen) for i, x in enumerate(arrays)]
    inputs = [leaves[i] for i in chosen]

    def forward() -> tuple[list[Any], list[Any]]:
        with no_rule_if(_LEAVES_AUTOGRAD, _BROKEN_RULE):
            values = function(*(Intermediate.apply(x) if x.requires_grad else x for x in leaves))
        return values, list(filter(is_floating_tensor, values))

    with no_rule_if(_NO_BACKWARD, _BROKEN_RULE):
        values, floating = forward()
        try:
            return Evaluation(values, pull(floating, inputs, cotangents))
        except RuntimeError as error:
            if not mentions(error, _NEEDS_BACKWARD):
                raise
        # Reentrant checkpointing works only under `backward`.
        values, floating = forward()
        torch.autograd.backward(*_connected(floating, cotangents))
        return Evaluation(values, [x.grad for x in inputs])


def begin(function: Flat, arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[list[Any], Callable[..., list[Any]]]:
    """The values, and a function from cotangents to gradients that can be called more than once."""
    leaves = [x.detach().requires_grad_(i in chosen) for i, x in enumerate(arrays)]
    with no_rule_if(_LEAVES_AUTOGRAD, _BROKEN_RULE):
        values = function(*(Intermediate.apply(x) if x.requires_grad else x for x in leaves))

    def backward(cotangents: Sequence[Any]) -> list[Any]:
        ys, gs = _connected(list(filter(is_floating_tensor, values)), cotangents)
        pull_back = functools.partial(torch.autograd.grad, ys, [leaves[i] for i in chosen], gs, allow_unused=True)
        with no_rule_if(_NEEDS_BACKWARD, _BROKEN_RULE):
            try:
                return list(pull_back(retain_graph=True))
            except RuntimeError as error:
                if not mentions(error, ["donated buffers"]):
                    raise
            return list(pull_back())  # it was compiled to be run once

    return values, backward


def differentiable_gradients(
    function: Flat, arrays: Sequence[Any], chosen: Sequence[int], cotangents: Sequence[Any]
) -> Evaluation:
    """Like `reverse`, but the gradients stay connected to `arrays` themselves."""
    inputs = [arrays[i] if arrays[i].requires_grad else arrays[i].requires_grad_() for i in chosen]
    with no_rule_if((*_NO_DOUBLE_BACKWARD, *_NEEDS_BACKWARD), _BROKEN_RULE):
        values = function(*(x.clone() for x in arrays))
        cotangents = [g.detach().requires_grad_() for g in cotangents]  # or a linear rule looks disconnected
        return Evaluation(values, pull(list(filter(is_floating_tensor, values)), inputs, cotangents, again=True))


def second_order(
    function: Flat, arrays: Sequence[Any], cotangents: Sequence[Any], tangents: Sequence[Any]
) -> Evaluation:
    chosen = [i for i, t in enumerate(tangents) if t is not None]
    values, first = differentiable_gradients(function, arrays, chosen, cotangents)
    with no_rule_if(_NO_DOUBLE_BACKWARD, _BROKEN_RULE):
        return Evaluation(values, pull(first, [arrays[i] for i in chosen], [tangents[i] for i in chosen]))


def forward_mode(function: Flat, arrays: Sequence[Any], tangents: Sequence[Any]) -> Evaluation:
    with forward_ad.dual_level(), no_rule_if(_NO_FORWARD_MODE, _BROKEN_RULE):
        # A tangent must share its primal's layout, which a stride of 0 makes impossible.
        duals = [
            x if t is None else forward_ad.make_dual(x.contiguous() if 0 in x.stride() else x, t)
            for x, t in zip(arrays, tangents, strict=True)
        ]
        pairs = [forward_ad.unpack_dual(y) for y in function(*duals)]
        pushed = [t for y, t in pairs if is_floating_tensor(y)]
        if all(t is None for t in pushed):
            raise Unsupported("the result carries no forward-mode derivative")
        return Evaluation([y for y, _ in pairs], [t if t is None else t.clone() for t in pushed])


def by_functorch(function: Flat, quantity: Quantity, operands: Operands, chosen: Sequence[int]) -> Evaluation:
    """Through `torch.func`, which alone can be nested. GRAD is for the `chosen` arrays, and JVP for those that move."""
    arrays, cotangents, tangents = operands
    if quantity is Quantity.JVP:
        chosen = [i for i, t in enumerate(tangents) if t is not None]
    primals = tuple(arrays[i] for i in chosen)

    def floating_and_all(*moved: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(chosen, moved, strict=True))
        outputs = function(*(replaced.get(i, x) for i, x in enumerate(arrays)))
        return list(filter(is_floating_tensor, outputs)), outputs

    if quantity is Quantity.JVP:
        with no_rule_if((*_NO_FORWARD_MODE, *_NOT_FOR_FUNCTORCH), _BROKEN_RULE):
            _, pushed, values = torch.func.jvp(
                floating_and_all, primals, tuple(tangents[i] for i in chosen), has_aux=True
            )
        return Evaluation(values, pushed)
    with no_rule_if((*_NO_BACKWARD, *_NOT_FOR_FUNCTORCH), _BROKEN_RULE):
        floating, pull_back, values = torch.func.vjp(floating_and_all, *primals, has_aux=True)
        return Evaluation(values, list(pull_back(list(cotangents_for(floating, cotangents)))))


def or_zeros(derivatives: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    pairs = zip(derivatives, like, strict=True)
    return [torch.zeros_like(x) if y is None else y if y.layout == torch.strided else y.to_dense() for y, x in pairs]


def derive(function: Flat, quantity: Quantity, operands: Operands, chosen: Sequence[int]) -> Evaluation:
    """A value or a first derivative, with zeros for one that is missing. It may be called inside `torch.func`."""
    arrays, cotangents, tangents = operands
    if quantity is Quantity.VALUE:
        return Evaluation(function(*arrays), [])
    if private.is_inside_a_transform():
        return by_functorch(function, quantity, operands, chosen)
    if quantity is Quantity.GRAD:
        values, gradients = reverse(function, arrays, chosen, cotangents)
        return Evaluation(values, or_zeros(gradients, [arrays[i] for i in chosen]))
    values, pushed = forward_mode(function, arrays, tangents)
    return Evaluation(values, or_zeros(pushed, list(filter(is_floating_tensor, values))))
