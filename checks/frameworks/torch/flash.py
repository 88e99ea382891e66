"""Where the backward pass of a fused softmax, as in flash attention, rounds and that of autograd does not."""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.steps import Hook, Stack, StepKind, Value
from checks.frameworks.torch.steps import SOFTMAXES, is_in_the_backward_pass, plain_name
from checks.frameworks.torch.wide_steps import Exact


class FusedBackward(Generic[Value]):
    """Sees each op of a reference that is differentiated, and adds these roundings to its draws."""

    def __init__(self, hook: Hook[Value]) -> None:
        self._hook = hook
        self._factors: Any = WeakIdKeyDictionary()  # of each product in the backward pass, and the length of its rows

    def revised(self, func: Any, args: Any, result: Any, inputs: list[Value], values: list[Value]) -> list[Value]:
        """`inputs` and `values` are the hook's own, for the op's operands and results."""
        name, hook = plain_name(func), self._hook
        if name in SOFTMAXES:
            return hook.step(_FromTheLogSum("log" in name), [*values, *inputs, *hook.step(_Scores(), inputs)])
        if name in ("mm", "bmm") and is_in_the_backward_pass():
            self._factors[result.untyped_storage()] = inputs, result.shape[-1]
        elif name == "_to_copy" and self._is_a_product(args[0]):
            self._factors[result.untyped_storage()] = self._factors[args[0].untyped_storage()]
        elif name == "_softmax_backward_data" and self._is_a_product(args[0]) and args[2] in (-1, result.ndim - 1):
            (cotangent, transposed), _ = self._factors[args[0].untyped_storage()]
            output = hook.step(_Output(), [inputs[1], transposed])
            return hook.step(_FromTheOutput(), [*values, inputs[1], cotangent, *output])
        return values

    def _is_a_product(self, x: torch.Tensor) -> bool:
        """The whole of one, with the same rows."""
        storage = x.untyped_storage()
        if storage not in self._factors or not x.is_contiguous() or not 0 < x.nbytes == storage.nbytes():
            return False
        return x.shape[-1:] == (self._factors[storage][1],)


class _Scores(Exact):
    """A softmax's scores, as the backward pass computes them again."""

    name, kind, in_float32 = "scores", StepKind.ARITHMETIC, True

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return list(stacks)


class _FromTheLogSum(Exact):
    """It takes the weights as exp(scores - logsumexp), so the scores' rounding no longer cancels.

    It is given the weights or their logarithms, the scores, and the scores as they are recomputed.
    """

    name = "weights"

    def __init__(self, is_a_logarithm: bool) -> None:
        self._is_a_logarithm = is_a_logarithm

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        weights, scores, recomputed = stacks
        error = (recomputed - scores).nan_to_num_(0, 0, 0).clamp_(-1, 1)
        return [weights + error if self._is_a_logarithm else weights * error.exp_()]


class _Output(Exact):
    """The weights times the values, as the forward pass has stored it. It is given the values transposed."""

    name, kind = "output", StepKind.PRODUCT

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        weights, transposed = stacks[0], stacks[1][:1]
        return [weights.reshape(len(weights), *transposed.shape[1:-2], -1, weights.shape[-1]) @ transposed.mT]


class _FromTheOutput(Exact):
    """It takes each row's mean slope as cotangent · output. Where one weight is near 1, that rounding is all it has.

    It is given the scores' gradient, the weights, the cotangent and the output.
    """

    name = "mean slope"

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        gradient, weights, cotangent, output = stacks
        error = ((output - output[:1]) * cotangent[:1]).sum(-1).reshape(len(output), *weights.shape[1:-1], 1)
        return [torch.where(error.isfinite() & (error != 0), gradient - weights[:1] * error, gradient)]
